"""The study keys for users' own code."""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from ray_experiments.core.schema import ConfigModel, Integer, Number
from ray_experiments.core.setting import Resources
from ray_experiments.errors import InputError, prefix_input_errors
from ray_experiments.families.environments.config import EnvConfig
from ray_experiments.families.user_code.script_options import ScriptOptions
from ray_experiments.families.user_code.vectorized.batches import VectorOptions

SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


class ResourceConfig(ConfigModel):
    """`resources`: what each run needs. A fraction shares a CPU or GPU between runs."""

    cpus: Number = Field(1, ge=0.01, le=10_000)
    gpus: Number = Field(0, ge=0, le=1000)


class RunConfig(ConfigModel):
    """The keys that a study gives for all its code, and that an entry may give for itself."""

    score: str = Field("return", min_length=1)
    goal: Literal["max", "min"] = "max"
    horizon: Literal["total_steps", "own"] | None = None
    resources: dict[str, Any] = Field(default_factory=dict)
    timeout: Any = None


class CodeEntryConfig(RunConfig):
    """One entry of `functions` or `commands`. `run` is the function or the command."""

    run: Any

    def parse_resources(self) -> Resources:
        with prefix_input_errors("resources"):
            requested = ResourceConfig.from_raw(self.resources)
            for name, amount in requested:
                if amount > 1 and amount != int(amount):
                    raise InputError(f"{name} should be a whole number or below 1, not {amount:g}")
        return Resources(cpus=requested.cpus, gpus=requested.gpus)

    def parse_timeout(self) -> float | None:
        if self.timeout is None:
            return None
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(s|min|m|h|d|)", str(self.timeout).strip())
        seconds = float(match[1]) * SECONDS_PER_UNIT[match[2]] if match else 0
        if not 0 < seconds < math.inf:
            raise InputError(
                f"timeout should be a time such as 30m, 90s or 2h, not {self.timeout!r}"
            )
        return seconds


class FunctionEntryConfig(VectorOptions, CodeEntryConfig):
    """One entry of `functions`."""


class CommandEntryConfig(ScriptOptions, CodeEntryConfig):
    """One entry of `commands`."""


class UserCodeConfig(EnvConfig, RunConfig):
    """The keys of a study with `functions` or `commands`. docs/own-code.md explains them."""

    functions: dict[str, Any] = Field(default_factory=dict)
    commands: dict[str, Any] = Field(default_factory=dict)
    total_steps: Integer | None = Field(None, ge=1, le=10**11)
    seed_parameter: str | None = Field(None, min_length=1)

    def parse_entry(self, name: str) -> CodeEntryConfig:
        """Return the entry `name` as it was written, completed by the study's own keys."""
        raw_value = (self.functions | self.commands)[name]
        shared = {key: getattr(self, key) for key in RunConfig.model_fields}
        model: type[CodeEntryConfig] = FunctionEntryConfig
        if name not in self.functions:
            model, shared["seed_parameter"] = CommandEntryConfig, self.seed_parameter
        return model.from_raw(
            shared | (dict(raw_value) if isinstance(raw_value, Mapping) else {"run": raw_value})
        )
