"""`from_best`: a study of the winners of an earlier one, on seeds that that one never used."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray_experiments.analysis.formatting import format_list
from ray_experiments.config.raw_config import SELECTION_FIELDS, RawConfig, merge_config
from ray_experiments.core.axes import Conditional
from ray_experiments.core.masking import MASK
from ray_experiments.core.plan import Plan
from ray_experiments.core.registry import get_family
from ray_experiments.core.schema import CommonConfig, find_canonical_name
from ray_experiments.errors import InputError, make_unknown_name_error, prefix_input_errors
from ray_experiments.execution.planner import Planner
from ray_experiments.results.labels import find_swept_columns
from ray_experiments.results.results import StudyResults, load_results

# A built-in algorithm's seeds are `seed` + 10 × the run's index, so they span less than this.
SEED_STEP = 1_000_000
MAX_SEED_CANDIDATES = 1000
# Percentiles of a few winners' scores scale each task by their difference, which may be noise.
NORMALIZATION = "rank"

log = logging.getLogger(__name__)


class TuningResults:
    """The results directory that a study's `from_best` names."""

    def __init__(self, raw_config: RawConfig) -> None:
        self._location = f"{raw_config.origin}: from_best"
        with prefix_input_errors(self._location):
            path = raw_config.fields["from_best"]
            if not isinstance(path, str | Path):
                raise InputError(f"should be a results directory, not {path!r:.80}")
            directory = raw_config.directories.get("from_best", raw_config.directory)
            self.results = load_results(directory / Path(path).expanduser())
            self._winners = _find_winners(self.results)

    def apply_winners(self, raw_config: RawConfig) -> RawConfig:
        """Return the tuning study with its winners as its grids, and then `raw_config` applied."""
        plan = self.results.plan
        fields = raw_config.fields
        excluded = (*SELECTION_FIELDS, "name", "description", "algorithms", "rerun", "override")
        inherited = {key: value for key, value in plan.study.items() if key not in excluded}
        inherited.setdefault("normalize", NORMALIZATION)
        directories = [sweep.setting.directory for sweep in plan.sweeps if sweep.setting.directory]
        directory = next(filter(Path.is_dir, map(Path, directories)), raw_config.directory)
        empty = RawConfig({"name": f"{plan.name}-best"}, raw_config.origin, raw_config.directory)
        merged = merge_config(merge_config(empty, inherited, directory), fields, directory)

        missing_files = [name for name in plan.sources if not (directory / name).exists()]
        markers = (MASK, " given from Python>", *missing_files)
        with prefix_input_errors(self._location):
            for key, value in merged.fields.items():
                if key not in fields and any(marker in repr(value) for marker in markers):
                    raise InputError(
                        f"the tuning's {key} had a credential, an object from Python, or a file "
                        f"that is not in {directory}. Give {key} in this study"
                    )
            algorithms = self._build_grids(fields.get("algorithms"))
        for name in self._winners.keys() & algorithms.keys():  # The tuning may have fixed the seed.
            algorithms[name].pop(str(merged.fields.get("seed_parameter")), None)
        return dataclasses.replace(
            raw_config,
            fields=merged.fields | {"algorithms": algorithms},
            directories=merged.directories | raw_config.directories,
        )

    def assign_unused_seed(self, raw_config: RawConfig) -> RawConfig:
        """Advance the study's `seed` until no run shares a seed with any study in the directory."""
        with prefix_input_errors(raw_config.origin):
            common = CommonConfig.from_own_fields(raw_config.fields)
        settings = [sweep.setting for sweep in self.results.plan.sweeps]
        used_seeds = {
            (sweep.setting.kind, seed)
            for plan in self.results.store.read_history()
            for sweep in plan.sweeps
            for seed in get_family(sweep.setting.kind).list_run_seeds(
                sweep.setting, sweep.setting.seed, max(plan.runs, sweep.fresh_runs)
            )
        }
        run_count = max(common.runs or self.results.plan.runs, common.rerun or 0)
        base = settings[0].seed if common.seed is None else common.seed
        for seed in range(base + SEED_STEP, base + MAX_SEED_CANDIDATES * SEED_STEP, SEED_STEP):
            if used_seeds.isdisjoint(
                (setting.kind, run_seed)
                for setting in settings
                for run_seed in get_family(setting.kind).list_run_seeds(setting, seed, run_count)
            ):
                return dataclasses.replace(raw_config, fields=raw_config.fields | {"seed": seed})
        raise InputError(
            f"{self._location}: {self.results.folder} leaves no {run_count:,} unused seeds"
        )

    def annotate_plan(self, plan: Plan) -> Plan:
        """Return `plan` with the tuning's directory, and the parameters that it varied."""
        swept = find_swept_columns(self.results.labels)
        tuned_parameters = {
            name: [parameter for parameter in swept[name] if parameter in winner]
            for name, winner in self._winners.items()
            if winner is not None
        }
        return plan.replace(tuning_directory=self.results.folder, tuned_parameters=tuned_parameters)

    def warn_of_edits(self, plan: Plan) -> None:
        """Warn if `plan` runs other versions of the user's files than those that were tuned."""
        tuned = self.results.plan.sources
        edited = [
            name for name, digest in plan.sources.items() if tuned.get(name, digest) != digest
        ]
        if edited:
            log.warning(
                "%s changed after the tuning in %s.", format_list(edited), self.results.folder
            )

    def _build_grids(self, entries: Mapping[str, Any] | None) -> dict[str, Any]:
        """Return each algorithm's winner, updated with its entry in the study's `algorithms`."""
        grids = {}
        for raw_name, entry in (entries or dict.fromkeys(self._winners)).items():
            name = find_canonical_name(raw_name, self._winners)
            if name is None and entry is None:
                raise make_unknown_name_error("tuned algorithm", raw_name, self._winners)
            grids[name or raw_name] = entry if name is None else self._build_grid(name, entry or {})
        return grids

    def _build_grid(self, name: str, entry: Any) -> dict[str, Any]:
        winner = self._winners[name]
        if winner is None:
            raise InputError(
                f"{name} has no winner, because all its instances failed or diverged. Leave it "
                "out by listing the others in `algorithms`"
            )
        if not isinstance(entry, Mapping):
            raise InputError(f"algorithms.{name} should give the parameters to change, if any")
        labels = self.results.labels
        tuned = labels[labels["algorithm"] == name]
        grid: dict[str, Any] = {parameter: [value] for parameter, value in winner.items()}
        # A `when` still applies if `ablate` or `override` changes the parameter that it names.
        tuned_grids = self.results.plan.group_sweeps_by_algorithm()[name][0].grids
        for parameter, axis in tuned_grids[0].items() if len(tuned_grids) == 1 else ():
            if isinstance(axis, Conditional) and parameter in winner:
                grid[parameter] = {"values": grid[parameter], "when": dict(axis.when)}
        for raw_name, value in entry.items():
            parameter = find_canonical_name(raw_name, winner) or raw_name
            is_sweep = isinstance(value, Mapping) or (isinstance(value, list) and len(value) > 1)
            if is_sweep and parameter in winner and tuned[parameter].map(repr).nunique() > 1:
                raise InputError(
                    f"the winner gives {name} its {parameter}. Remove that from `algorithms`, or "
                    "put it in `override` to sweep it again"
                )
            grid[parameter] = value
        return grid


def _find_winners(results: StudyResults) -> dict[str, dict[str, Any] | None]:
    """Map each algorithm to the parameters of its best instance over all tasks, if it has one."""
    rounds = Planner(results.plan, results.store).plan_rounds()
    failed_runs = {failure.run_id for failure in results.store.failures}
    for run_batch in (run_batch for run_batches in rounds for run_batch in run_batches):
        runs = (
            (instance.key, run, False) for instance in run_batch.instances for run in run_batch.runs
        )
        if not run_batch.fresh and not failed_runs.issuperset(runs):
            raise InputError(
                f"{results.folder} is incomplete, so its winners may change. "
                f"`rlsweep run {results.folder}` finishes it"
            )
    if len(results.plan.tasks) > 1 and results.comparison:
        keys = [key for row in results.comparison.leaderboard for key in row.winner_keys[:1]]
    else:
        keys = results.best.index.tolist()
    winners: dict[str, Any] = dict.fromkeys(results.plan.group_sweeps_by_algorithm())
    for setting, instance in (results.planned[key] for key in keys):
        winners[setting.algorithm] = instance.active_parameters
    return winners
