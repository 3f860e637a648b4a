"""Checks that the keys `search` and `race` agree with themselves and with each other."""

import itertools

from ray_experiments.core.plan import Sweep
from ray_experiments.core.schema import CommonConfig, RaceConfig
from ray_experiments.errors import InputError

# The columns that tables gain where runs are pruned.
PRUNING_COLUMNS = ("status", "pruned_step", "pruned_auc", "pruned_final")


def check_pruning_columns(common: CommonConfig, sweeps: list[Sweep]) -> None:
    """Reject a parameter that a table would overwrite, if the study may prune runs."""
    if isinstance(common.race, RaceConfig) or (common.search and common.search.budget):
        for name in PRUNING_COLUMNS:
            if any(name in grid for sweep in sweeps for grid in sweep.grids):
                raise InputError(
                    f"a parameter cannot be called {name!r} in a study that stops runs early, "
                    "because its tables have a column of that name"
                )


def check_search_keys(common: CommonConfig) -> None:
    """Raise an InputError for the first contradiction within or between `search` and `race`."""
    steps = common.race.steps if isinstance(common.race, RaceConfig) else []
    if any(earlier >= later for earlier, later in itertools.pairwise(steps)):
        raise InputError(f"race: steps should increase, not {steps}")
    if (search := common.search) is None:
        return
    if (search.samples is None) == (search.budget is None):
        raise InputError(
            "search: give either `budget`, the compute in full-length runs, "
            "or `samples`, the number of instances"
        )
    if search.samples and search.method is None:
        raise InputError(
            "search: the key 'method' is missing. With `samples`, it is random or optuna. "
            "A search with `budget` needs none"
        )
    if search.samples and search.early_stopping:
        raise InputError(
            "search: `early_stopping: true` needs `budget`. With `samples`, give the steps "
            "at which to stop as `race: {steps: [...]}`"
        )
    if steps and search.early_stopping is False:
        raise InputError(
            "`race: {steps: ...}` stops runs early, but search.early_stopping is false"
        )
    if len(steps) > 1 and search.budget:
        raise InputError(
            f"race: a search with `budget` pauses runs at one step, so give one, not {steps}"
        )
    if len(search.initial) > search.size:
        raise InputError(
            f"search: `initial` has {len(search.initial)} instances, but "
            f"`{'budget' if search.budget else 'samples'}` is only {search.size}"
        )
