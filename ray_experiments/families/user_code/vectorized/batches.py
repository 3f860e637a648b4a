"""Which runs share a call of a vectorized function, and the arguments of that call."""

import dataclasses
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import Field, field_validator

from ray_experiments.core.schema import ConfigModel, Integer, Parameter
from ray_experiments.core.work import RunBatch
from ray_experiments.errors import InputError, make_unknown_name_error
from ray_experiments.families.user_code.seeds import compute_run_seed

# An instance's runs are split further only if that saves more than this fraction of the batches.
BATCH_COUNT_TOLERANCE = 0.1


class VectorOptions(ConfigModel):
    """The keys that only an entry of `functions` has. docs/vectorized.md explains them.

    Attributes:
        vectorize: The parameters that are passed as arrays. None for a function of one run.
        batch_size: The maximum number of runs in one call.
    """

    vectorize: list[str] | None = None
    batch_size: Integer = Field(256, ge=1, le=10**6)

    @field_validator("vectorize", mode="before")
    @classmethod
    def _wrap_single_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def check_names(self, parameters: Mapping[str, Parameter], accepts_any: bool) -> None:
        """Raise an InputError unless the keys fit a function with these `parameters`."""
        if self.vectorize is None and "batch_size" in self.model_fields_set:
            raise InputError(
                "`batch_size` needs `vectorize`, which may be []. A parameter of that name "
                "belongs under `algorithms`"
            )
        for name in self.vectorize or []:
            if name not in parameters and not accepts_any:
                raise InputError(
                    f"vectorize: {make_unknown_name_error('parameter', name, parameters)}"
                )

    def check_values(self, grid: Mapping[str, Any]) -> None:
        """Raise an InputError if `grid` lists a value of `vectorize` that is not a number."""
        for name in self.vectorize or []:
            if isinstance(values := grid.get(name), list):
                _create_parameter_array(name, values, default=None)


def split_batch(
    run_batch: RunBatch, options: VectorOptions, max_instances: int | None
) -> list[RunBatch]:
    """Split into batches of nearly equal size, within each of which the scalars are equal."""
    groups = defaultdict(list)
    for instance in run_batch.instances:
        scalars = [
            x for name, x in instance.parameters.items() if name not in (options.vectorize or ())
        ]
        groups[json.dumps(scalars)].append(instance)
    batches = []
    for instances in groups.values():
        instance_count, run_count = _select_shape(
            len(instances), len(run_batch.runs), options.batch_size, max_instances
        )
        for part, runs in itertools.product(
            itertools.batched(instances, instance_count, strict=False),
            range(0, len(run_batch.runs), run_count),
        ):
            run_range = run_batch.runs[runs : runs + run_count]
            batches.append(dataclasses.replace(run_batch, instances=list(part), runs=run_range))
    return batches


def _select_shape(
    instance_count: int, run_count: int, batch_size: int, max_instances: int | None
) -> tuple[int, int]:
    """Return the numbers of instances and of runs per instance in each batch."""
    runs = np.arange(min(run_count, batch_size), 0, -1)
    instances = np.minimum(batch_size // runs, max_instances or batch_size)
    instance_parts, run_parts = -(-instance_count // instances), -(-run_count // runs)
    batch_counts = instance_parts * run_parts
    best = (batch_counts <= (1 + BATCH_COUNT_TOLERANCE) * batch_counts.min()).argmax()
    return math.ceil(instance_count / instance_parts[best]), math.ceil(run_count / run_parts[best])


def build_arguments(
    run_batch: RunBatch, options: VectorOptions
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the seeds and the parameters of one call. Runs are ordered instance by instance."""
    setting, instances, runs = run_batch.setting, run_batch.instances, run_batch.runs
    seeds = [compute_run_seed(setting.seed, run, run_batch.fresh) for run in runs]
    parameters = dict(instances[0].parameters)
    for name in options.vectorize or []:
        if name in parameters or name in setting.defaults:
            default = setting.defaults.get(name)
            values = [instance.parameters.get(name, default) for instance in instances]
            parameters[name] = _create_parameter_array(name, values, default).repeat(len(runs))
    return np.tile(seeds, len(instances)), parameters


def _create_parameter_array(name: str, values: list[Any], default: Any) -> np.ndarray:
    for value in values:
        if not isinstance(value, int | float):
            raise InputError(
                f"vectorize: {name} has the value {value!r:.60}, and only numbers and booleans "
                "form an array. Remove it from `vectorize` to pass it as a scalar"
            )
    return np.array(values, float if isinstance(default, float) else None)
