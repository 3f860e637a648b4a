"""The Tune trainable for TD."""

from typing import Any, ClassVar

from ray_experiments.execution.ray.trainable import InstanceTrainable


class TDTrainable(InstanceTrainable):
    """Runs a TD instance on all of its runs, and reports once.

    The config holds `algorithm`, its parameters, and any keys of a study file, such as `task`,
    `runs` and `steps`. The result holds `auc`, `final`, their standard errors, and `diverged`.
    """

    FAMILY_NAME = "td"
    DEFAULTS: ClassVar[dict[str, Any]] = {"algorithm": "TD", "task": "collision", "rerun": False}
