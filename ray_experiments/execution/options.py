"""The options of a run. This module imports nothing heavy, so that the CLI starts quickly."""

from dataclasses import dataclass

from ray_experiments.errors import InputError

ENGINES = ("auto", "ray", "inline")
WANDB_MODES = ("off", "offline", "online")


@dataclass(frozen=True)
class RunOptions:
    """The options of `run`, which are also the command's flags. Only `reuse` affects results.

    Attributes:
        cpus: The maximum number of CPUs. Default: all that are available.
        address: The address of a Ray cluster to join.
        instances_per_trial: A trial's size. By default it is chosen by cost.
        engine: Where trials run: "ray", "inline" (in this process) or "auto".
        wandb: "off", "offline" or "online".
        figures: Whether to draw the figures and write the report.
        reuse: The user asserts that their edits change no result, so stored runs are kept.
    """

    cpus: int | None = None
    address: str | None = None
    instances_per_trial: int | None = None
    engine: str = "auto"
    wandb: str = "offline"
    figures: bool = True
    reuse: bool = False

    def __post_init__(self) -> None:
        for name, value in (("cpus", self.cpus), ("instances_per_trial", self.instances_per_trial)):
            if value is not None and value < 1:
                raise InputError(f"{name} must be at least 1, not {value}")
        if self.wandb not in WANDB_MODES:
            raise InputError(f"wandb must be off, offline or online, not {self.wandb!r}")
        if self.engine not in ENGINES:
            raise InputError(f"engine must be auto, ray or inline, not {self.engine!r}")
        if self.engine == "inline" and self.address:
            raise InputError("the inline engine runs in this process, so it takes no address")
