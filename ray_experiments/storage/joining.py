"""Joins whole results directories, for `rlsweep merge`. The sources are only read."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from ray_experiments.core.plan import Plan, Sweep
from ray_experiments.errors import InputError
from ray_experiments.storage.filesystem import is_results_directory, open_atomically
from ray_experiments.storage.merging import merge_stores
from ray_experiments.storage.store import Store

# The entries of a new directory into which a merge was interrupted. study.json is written last.
_MERGED_NAMES = {
    *("data", "sources", "settings", "history", "outside", "scores", "curves", "files"),
    *("paused", "failures", "progress", "logs", ".lock"),
}
# Two studies can be one if their configs differ only in these fields.
_LABEL_FIELDS = ("name", "description")
_ALGORITHM_FIELDS = ("rules", "functions", "commands")


class JoinedStudy(NamedTuple):
    """A merged directory's study, and the directories whose study is no part of it."""

    plan: Plan
    other_directories: list[Path]


def join_directories(sources: Sequence[Path], target_directory: Path) -> JoinedStudy:
    """Add all that `sources` hold to `target_directory`. After a kill, a second call completes it.

    Raises:
        InputError: Before any result is copied, if a directory is in use or unsuitable.
    """
    target_directory = target_directory.resolve()
    directories = list(dict.fromkeys(map(Path.resolve, sources)))
    if is_results_directory(target_directory):
        directories = list(dict.fromkeys([target_directory, *directories]))
    elif target_directory.is_dir() and not _is_empty_or_partly_merged(target_directory):
        raise InputError(f"{target_directory} is neither empty nor a results directory")
    stores = {directory: Store(directory) for directory in directories}
    for store in stores.values():
        store.read_plan()  # Locking would create a directory that does not exist.
    with ExitStack() as stack:
        for store in stores.values():
            if os.access(store.directory, os.W_OK) or store.directory == target_directory:
                stack.enter_context(store.hold_lock())
        plans = {directory: store.read_plan() for directory, store in stores.items()}
        _check_inputs_agree(list(stores.values()))
        if (target := stores.pop(target_directory, None)) is None:
            target = Store(target_directory)
            stack.enter_context(target.hold_lock())
        for source in stores.values():
            _join_diverged_logs(source.directory, target.directory)
            merge_stores(source, target)
        for plan in plans.values():
            target.add_to_history(plan)
        joined = _join_plans(plans)
        target.add_to_history(joined.plan)
        target.update_plan(joined.plan)
    return joined


def _is_empty_or_partly_merged(directory: Path) -> bool:
    names = {path.name for path in directory.iterdir() if not path.name.startswith(".")}
    return not names or (names <= _MERGED_NAMES and (directory / ".lock").exists())


def _check_inputs_agree(stores: list[Store]) -> None:
    """Raise an InputError if runs with one key have read different inputs in two stores."""
    for index, store in enumerate(stores):
        for key in store.inputs.list_settings():
            for earlier in stores[:index]:
                if names := earlier.inputs.find_conflicts(key, store.inputs.read(key).digests):
                    raise InputError(
                        f"the runs of {store.read_setting(key).algorithm} read another {names[0]} "
                        f"in {earlier.directory} than in {store.directory}, so they cannot share "
                        "a results directory"
                    )


def _join_diverged_logs(source: Path, target: Path) -> None:
    """Append each log that differs from the target's log of the same run, so that both are kept."""
    for path in source.glob("logs/[!.]*.log"):
        target_path = target / path.relative_to(source)
        if target_path.exists():
            existing, added = target_path.read_bytes(), path.read_bytes()
            if added not in existing and not added.startswith(existing):
                with open_atomically(target_path) as file:
                    file.writelines([existing, added])


def _join_plans(plans: dict[Path, Plan]) -> JoinedStudy:
    """Return the first plan, with the instances of each plan that can be one study with it."""
    (_, joined), *others = plans.items()
    other_directories = []
    for directory, plan in others:
        if union := _compute_union(joined, plan):
            joined = union
        else:
            other_directories.append(directory)
    return JoinedStudy(joined, other_directories)


def _compute_union(first: Plan, second: Plan) -> Plan | None:
    """Return a plan with the instances and runs of both, or None if no study has just those."""
    keys = {(item.setting.task, item.setting.algorithm): item.setting.key for item in first.sweeps}
    if any(
        keys.get((item.setting.task, item.setting.algorithm), item.setting.key) != item.setting.key
        for item in second.sweeps
    ):
        return None
    if _get_config(first, "runs") == _get_config(second, "runs"):
        return max(first, second, key=lambda plan: (plan.runs, _count_decisions(plan)))
    variable_fields = ("algorithms", *_ALGORITHM_FIELDS)
    is_adaptive = first.search or first.race or first.is_ablation
    if is_adaptive or _get_config(first, *variable_fields) != _get_config(second, *variable_fields):
        return None
    if any(first.sources.get(name, digest) != digest for name, digest in second.sources.items()):
        return None

    sweeps: dict[str, Sweep] = {}
    for sweep in [*first.sweeps, *second.sweeps]:
        earlier = sweeps.get(sweep.setting.key, sweep)
        sweeps[sweep.setting.key] = earlier.replace(
            grids=_concatenate_unique(earlier.grids, sweep.grids),
            fresh_runs=max(earlier.fresh_runs, sweep.fresh_runs),
            bounds=sweep.bounds | earlier.bounds,
            descriptions=sweep.descriptions | earlier.descriptions,
        )
    algorithms = dict(first.study["algorithms"])
    for name, grids in second.study["algorithms"].items():
        algorithms[name] = _concatenate_unique(algorithms.get(name, []), grids)
    study = first.study | {"algorithms": algorithms}
    for name in second.study.keys() & _ALGORITHM_FIELDS:
        study[name] = second.study[name] | first.study.get(name, {})
    return first.replace(
        sweeps=list(sweeps.values()),
        study=study,
        sources=second.sources | first.sources,
        excluded_sources=second.excluded_sources | first.excluded_sources,
        from_python=_concatenate_unique(first.from_python, second.from_python),
        command="",
    )


def _get_config(plan: Plan, *ignored_fields: str) -> dict[str, object]:
    ignored = {*_LABEL_FIELDS, *ignored_fields}
    return {name: value for name, value in plan.study.items() if name not in ignored}


def _count_decisions(plan: Plan) -> int:
    return sum(len(sweep.points or ()) + len(sweep.stages) for sweep in plan.sweeps)


def _concatenate_unique[Item](first: list[Item], second: list[Item]) -> list[Item]:
    # 1, 1.0 and True are equal, but are different parameter values.
    return list({repr(item): item for item in [*first, *second]}.values())
