"""One command's Ray session, which starts on demand, and the resources that it offers trials."""

import functools
import logging
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

from ruamel.yaml import YAML

from ray_experiments.core.host import count_available_cpus
from ray_experiments.errors import InputError
from ray_experiments.execution.ray.connection import (
    SessionLost,
    Watchdog,
    join_cluster,
    local_ray,
    start_watched_ray,
)

__all__ = ["RaySession", "is_running", "local_ray"]

AUTOSCALER_FILE = "~/ray_bootstrap_config.yaml"  # which `ray up` writes on the head node
NODE_CACHE_SECONDS = 1.0

log = logging.getLogger(__name__)
_warn_once = functools.cache(log.warning)


def is_running() -> bool:
    """Return whether this process is connected to Ray, without importing Ray."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


class NodeResources(NamedTuple):
    """The CPUs and GPUs that one node offers to trials."""

    cpus: int
    gpus: int

    @classmethod
    def from_mapping(cls, resources: dict[str, float]) -> NodeResources:
        """Convert Ray's resource mapping, such as {"CPU": 8.0}."""
        return cls(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


class AutoscalerLimits(NamedTuple):
    """The nodes that a cluster's autoscaler may start. Ray has no API for this.

    Attributes:
        head: The head node.
        workers: Each type of worker, as many times as that type may be started.
        max_workers: The limit on workers of all types together.
    """

    head: NodeResources
    workers: list[NodeResources]
    max_workers: int

    @classmethod
    def read_file(cls) -> AutoscalerLimits:
        """Read AUTOSCALER_FILE. Without that file, no node can be started."""
        path = Path(AUTOSCALER_FILE).expanduser()
        config = (YAML(typ="safe").load(path) if path.is_file() else None) or {}
        head, workers, max_workers = NodeResources(0, 0), [], config.get("max_workers", 0)
        for name, node_type in config.get("available_node_types", {}).items():
            node = NodeResources.from_mapping(node_type.get("resources", {}))
            if name == config.get("head_node_type"):
                head = node
            else:
                workers += [node] * min(max_workers, node_type.get("max_workers", max_workers))
        return cls(head, workers, max_workers)

    def count_max_resources(self) -> NodeResources:
        """Return the maximum total of CPUs, and separately that of GPUs."""
        cpus = sorted((node.cpus for node in self.workers), reverse=True)[: self.max_workers]
        gpus = sorted((node.gpus for node in self.workers), reverse=True)[: self.max_workers]
        return NodeResources(self.head.cpus + sum(cpus), self.head.gpus + sum(gpus))


class RaySession:
    """Ray for one command. Use it in a `with` block, or call `close`.

    It is the caller's Ray if that is running, the cluster at `address` if there is one, and
    otherwise a private session on this machine.

    Attributes:
        cpu_limit: The maximum number of CPUs to use at once, or None for all.
        address: The cluster to join.
        is_private: Whether it starts a Ray of its own.
    """

    def __init__(self, cpus: int | None = None, address: str | None = None) -> None:
        self.cpu_limit = cpus
        self.address = address
        self.is_private = address is None and not is_running()
        self._connection = ExitStack()
        self._pip_packages: list[str] | None = None
        self._watchdog: Watchdog | None = None
        self._nodes: list[NodeResources] = []
        self._nodes_expiry_time = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self, pip: Sequence[str] = ()) -> None:
        """Start or join Ray, unless it is running. A cluster's workers get the `pip` packages."""
        if self._pip_packages not in (None, list(pip)):
            self.close()  # A connection has one set of packages.
        if is_running():
            return
        if self.address is None:
            self._watchdog = self._connection.enter_context(start_watched_ray(self.count_cpus()))
            return
        self._connection.enter_context(join_cluster(self.address, pip))
        self._pip_packages = list(pip)
        if not self.count_cpus():
            log.info("The cluster has no CPUs yet, so trials wait for workers to join.")

    def close(self) -> None:
        """Undo `start`, which may then be called again. The caller's own Ray keeps running."""
        self._watchdog = self._pip_packages = None
        self._connection.close()

    def is_lost(self) -> bool:
        """Return whether one of a private session's daemons has died."""
        return self._watchdog is not None and self._watchdog.has_lost_daemon()

    def is_callers_single_node(self) -> bool:
        """Return whether this is a single-node Ray that the caller started before this command."""
        return not self.is_private and self.address is None and len(self._get_live_nodes()) == 1

    def check_alive(self) -> None:
        """Raise SessionLost if a Ray that this session did not start has no live node."""
        if not self.is_private and not self._get_live_nodes():
            raise SessionLost

    def count_cpus(self) -> int:
        """Count the current CPUs, up to `cpu_limit`. An autoscaler may add more."""
        if self.is_private or not is_running():
            return self.cpu_limit or count_available_cpus()
        return self._apply_cpu_limit(sum(node.cpus for node in self._get_live_nodes()))

    def count_max_cpus(self) -> int:
        """Count the CPUs after an autoscaler has added all nodes that it may, up to `cpu_limit`."""
        if self.is_private:
            return self.count_cpus()
        max_cpus = AutoscalerLimits.read_file().count_max_resources().cpus
        return max(1, self.count_cpus(), self._apply_cpu_limit(max_cpus))

    def count_max_gpus(self) -> int:
        """Count the current or possible GPUs. This imports Ray, and a cluster must be joined."""
        if self.is_private:
            from ray_experiments.execution.ray import internals

            return internals.count_gpus()
        current = sum(node.gpus for node in self._get_live_nodes())
        return max(current, AutoscalerLimits.read_file().count_max_resources().gpus)

    def limit_actor_count(self, requested_count: int) -> int:
        """Cap `requested_count` at the CPUs, since a trial with more actors would wait forever."""
        cpus = self.count_max_cpus()
        if requested_count > cpus:
            _warn_once(
                f"{requested_count} rollout actors do not fit on {cpus} CPUs, so {cpus} run."
            )
        return min(requested_count, cpus)

    def check_resources(self, cpus: float, gpus: float = 0) -> None:
        """Reject a run that no node can ever hold, since it would wait forever.

        A private session need not have started. A cluster that is not joined yet, or that may get
        workers of unknown size, rejects only what exceeds `cpu_limit`.

        Raises:
            InputError: If no one machine has `cpus` CPUs and `gpus` GPUs.
        """
        if self.cpu_limit and cpus > self.cpu_limit:
            raise InputError(f"each run asks for {cpus:g} CPUs, but --cpus is {self.cpu_limit}")
        if not self.is_private and not is_running():
            return

        def can_hold_run(nodes: set[NodeResources]) -> bool:
            return any(cpus <= node.cpus and gpus <= node.gpus for node in nodes)

        requested = _format_resources(cpus, gpus, with_gpus=gpus > 0)
        if self.is_private:
            nodes = {NodeResources(self.count_cpus(), self.count_max_gpus() if gpus else 0)}
        else:
            nodes = {node for node in self._get_live_nodes() if node.cpus}
        if can_hold_run(nodes):
            return
        if not self.is_private:
            from ray_experiments.execution.ray import internals

            workers = AutoscalerLimits.read_file().workers
            nodes |= {node for node in workers if node.cpus}
            if can_hold_run(nodes) or (not workers and internals.has_autoscaler()):
                if gpus or self.count_cpus():  # `start` has reported a cluster without any CPU.
                    _warn_once(f"No node has {requested} yet, so runs wait for the autoscaler.")
                return
            if not nodes:
                return
        offered = ", or ".join(
            _format_resources(*node, with_gpus=gpus > 0) for node in sorted(nodes)
        )
        owner = "this machine has" if self.is_private else "the cluster's machines each have"
        raise InputError(f"each run asks for {requested}, but {owner} {offered}")

    def _get_live_nodes(self) -> list[NodeResources]:
        """Return a joined cluster's live nodes. The list is cached, since each trial needs it."""
        import ray

        if time.monotonic() > self._nodes_expiry_time:
            live_nodes = [node for node in ray.nodes() if node["Alive"]]
            self._nodes = [NodeResources.from_mapping(node["Resources"]) for node in live_nodes]
            self._nodes_expiry_time = time.monotonic() + NODE_CACHE_SECONDS
        return self._nodes

    def _apply_cpu_limit(self, cpus: int) -> int:
        return min(cpus, self.cpu_limit) if self.cpu_limit else cpus


def _format_resources(cpus: float, gpus: float, with_gpus: bool) -> str:
    text = "1 CPU" if cpus == 1 else f"{cpus:g} CPUs"
    if with_gpus:
        text += " and 1 GPU" if gpus == 1 else f" and {gpus:g} GPUs"
    return text
