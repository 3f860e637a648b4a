"""The keys that only an entry of `commands` has. docs/scripts.md explains them."""

import re
from typing import Literal

from pydantic import Field

from ray_experiments.core.schema import ConfigModel
from ray_experiments.errors import InputError, prefix_input_errors

WANDB_LOG = "wandb"


class ScriptOptions(ConfigModel):
    """How a script gets its seed, and where its rows are read from.

    Attributes:
        log: A glob for the end of the log file's path, or `WANDB_LOG`.
        pattern: Regular expressions with named groups, for the log file or the script's output.
        step: The metric that is the x axis. False numbers the score's values instead.
        seed_parameter: The name under which the run's seed is passed with the parameters.
        rename: For a parameter, the name under which the script gets it.
        capture_wandb: Whether the script's W&B client is redirected to rlsweep.
    """

    log: str | None = Field(default=None, min_length=1)
    pattern: str | list[str] | None = None
    step: Literal[False] | str | None = None
    seed_parameter: str | None = Field(default=None, min_length=1)
    rename: dict[str, str] = Field(default_factory=dict)
    capture_wandb: bool = True

    @property
    def log_file(self) -> str | None:
        return None if self.log == WANDB_LOG else self.log

    @property
    def patterns(self) -> list[str]:
        return [self.pattern] if isinstance(self.pattern, str) else self.pattern or []

    @property
    def step_name(self) -> str | None:
        return self.step or None

    def check_consistency(self, score: str) -> None:
        """Raise an InputError if the keys conflict, or cannot give `score`."""
        if self.log == WANDB_LOG and (self.patterns or not self.capture_wandb):
            raise InputError("`log: wandb` conflicts with `pattern` and `capture_wandb: false`")
        if self.log and self.log.startswith(("/", "~")):
            raise InputError(
                f"log: {self.log} would be shared by all runs. Make the script write under its "
                "working directory or {folder}"
            )
        if self.step == score:
            raise InputError(f"{score!r} is `step`, so it cannot be the score")
        if self.pattern is not None:
            with prefix_input_errors("pattern"):
                self._check_patterns(score)

    def _check_patterns(self, score: str) -> None:
        groups: set[str] = set()
        for pattern in self.patterns:
            try:
                groups.update(re.compile(pattern).groupindex)
            except re.PatternError as error:
                raise InputError(f"{error}, in {pattern}. A group is (?P<NAME>...)") from None
        for key, name in (("score", score), ("step", self.step_name)):
            if name is not None and name not in groups:
                raise InputError(f"`{key}` is {name!r}, but there is no group (?P<{name}>...)")
