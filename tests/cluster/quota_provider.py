"""Ray's one-machine provider, which fails as AWS does while the file ~/over-quota exists."""

from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException


class QuotaProvider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *arguments):
        if Path("~/over-quota").expanduser().exists():
            cause = "MaxSpotInstanceCountExceeded", "Max spot instance count exceeded"
            raise NodeLaunchException(*cause, None)
        return super().create_node_with_resources_and_labels(*arguments)
