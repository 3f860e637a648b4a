"""`ablate`: adds a grid for each change to an algorithm's base instance, and checks the result."""

from collections.abc import Mapping

from ray_experiments.config.grids import RawGrids, find_override_targets
from ray_experiments.config.raw_config import RawConfig
from ray_experiments.core.plan import Sweep
from ray_experiments.core.resolution import ResolvedAlgorithm
from ray_experiments.core.schema import CommonConfig
from ray_experiments.errors import InputError, prefix_input_errors


class Ablation:
    """The changes of a study's `ablate`. Its keys are read as those of `override` are.

    Attributes:
        raw_grids: Each algorithm's base grid, followed by one grid for each of its changes.
    """

    def __init__(
        self,
        common: CommonConfig,
        raw_grids: RawGrids,
        algorithms: Mapping[str, ResolvedAlgorithm],
        raw_config: RawConfig,
    ) -> None:
        self.raw_grids = {name: list(grids) for name, grids in raw_grids.items()}
        self._base_grid_counts = {name: len(grids) for name, grids in raw_grids.items()}
        self._grid_indices: dict[str, dict[str, int]] = {}  # by key, and then by algorithm
        if common.ablate and (common.search or common.race):
            raise InputError(
                "ablate gives every instance the same runs, so it cannot have `search` or `race`. "
                "Tune first, and take the winner with `from_best`"
            )
        for key, value in common.ablate.items():
            with prefix_input_errors("ablate"):
                targets = find_override_targets(key, raw_grids, algorithms, raw_config)
            self._grid_indices[key] = {name: len(self.raw_grids[name]) for name in targets}
            for name, parameter in targets.items():
                self.raw_grids[name].append(raw_grids[name][0] | {parameter: value})

    def check_sweeps(self, sweeps: list[Sweep]) -> None:
        """Raise an InputError unless each base is one instance, and each change adds another."""
        if not self._grid_indices:
            return
        by_name = {sweep.setting.algorithm: sweep for sweep in sweeps}
        for name, sweep in by_name.items():
            base = sweep.replace(grids=sweep.grids[: self._base_grid_counts[name]])
            if base.size != 1:
                raise InputError(
                    f"ablate changes one base instance, but {name} has {base.size:,}. Give each "
                    "parameter one value, or take a tuned instance with `from_best`"
                )
        for key, indices in self._grid_indices.items():
            if not any(_adds_instance(by_name[name], index) for name, index in indices.items()):
                raise InputError(
                    f"ablate: {key} adds no instance. The base has that value already, or a "
                    "condition or a constraint rules it out"
                )


def _adds_instance(sweep: Sweep, grid_index: int) -> bool:
    grids = [sweep.grids[0], sweep.grids[grid_index]]
    return len(sweep.replace(grids=grids).list_instances()) > 1
