"""Decides which stored runs stay valid after a change to their inputs, their code or rlsweep.

| Change | Detected | Effect |
|---|---|---|
| An input that runs have read | before the study | The setting gets a new key |
| The same | while the study runs | `InputChecker` rejects the run |
| The user's code | before the study | Its runs are computed again, or kept with `--reuse` |
| A revision of an algorithm family | before the study | Unaffected runs are copied to new keys |
"""

import importlib.metadata
import json
import logging
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from ray_experiments.analysis.formatting import format_list, pluralize
from ray_experiments.core.plan import Plan, Sweep
from ray_experiments.core.registry import get_family
from ray_experiments.core.revisions import REVISIONS
from ray_experiments.core.setting import OUTSIDE_FILES, Instance, Setting, compute_setting_key
from ray_experiments.core.work import Outcome, RunBatch
from ray_experiments.errors import StoreError
from ray_experiments.hashing import compute_digest
from ray_experiments.provenance.inputs import ABSENT, OUTPUT, Inputs, compute_state
from ray_experiments.provenance.recorder import describe_change
from ray_experiments.storage import merging
from ray_experiments.storage.parts import FinishedBatch
from ray_experiments.storage.run_records import InputRecord, InputRecords
from ray_experiments.storage.store import Store

log = logging.getLogger(__name__)


# Inputs that runs have read


def rekey_changed_inputs(plan: Plan, stores: list[Store]) -> Plan:
    """Return `plan` with a new key for each setting whose stored runs read a changed input.

    The new key depends on the inputs' states, so undoing an edit finds the old runs again.
    """
    sweeps, objects = [], dict(plan.objects)
    for sweep in plan.sweeps:
        setting = sweep.setting
        while changed := find_changed_inputs(setting, stores):
            setting = _rekey_setting(setting, changed)
        sweeps.append(sweep if setting is sweep.setting else sweep.replace(setting=setting))
        if sweep.setting.key in plan.objects:
            objects[setting.key] = plan.objects[sweep.setting.key]
    return plan.replace(sweeps=sweeps, objects=objects)


def find_changed_inputs(setting: Setting, stores: list[Store]) -> Inputs:
    """Return the current states of the inputs that differ from the setting's records."""
    changed = {}
    for store in stores:
        record = store.inputs.read(setting.key)
        for name, state in _compute_current_states(record, setting).items():
            if state != record.digests[name]:
                changed[name] = state
    return changed


def _compute_current_states(record: InputRecord, setting: Setting) -> Inputs:
    """Return each recorded input's state. One that only a cluster has keeps its recorded state."""
    states = {}
    for name, recorded in record.digests.items():
        is_remote = name.startswith(("$", "/")) and name not in record.local
        if recorded == OUTPUT or (is_remote and recorded == ABSENT and name.startswith("/")):
            states[name] = recorded
        else:
            state = compute_state(name, setting.directory, os.environ)
            states[name] = recorded if is_remote and state == ABSENT else state
    return states


def _rekey_setting(setting: Setting, digests: dict[str, str]) -> Setting:
    identity = compute_digest(json.dumps([setting.key, digests], sort_keys=True))
    inputs = setting.inputs | {OUTSIDE_FILES: identity}
    changes = {
        "key": compute_setting_key(setting.kind, setting.algorithm, inputs),
        "inputs": inputs,
        "algorithm_inputs": [*setting.algorithm_inputs, OUTSIDE_FILES],
        "code": setting.code | {path: compute_digest(digest) for path, digest in digests.items()},
    }
    return setting.model_copy(update=changes)


class InputChecker:
    """Compares the inputs that workers report with the driver's view, and records them.

    The driver's view is the study's directory and its own environment variables. On a cluster's
    head, which has neither, it is the manifest that `submit` sent.
    """

    def __init__(self, records: InputRecords) -> None:
        self._records = records
        self._manifests = records.read_manifests()
        self._variables = dict(os.environ)  # An inline run may change them.
        self._is_users_machine = not self._manifests and "SLURM_JOB_ID" not in os.environ

    def check_inputs(self, setting: Setting, inputs: Inputs) -> str | None:
        """Return why a run that has read `inputs` cannot be stored, or None if it can."""
        if not inputs:
            return None
        for name in self._records.find_conflicts(setting.key, inputs):
            if inputs[name] != ABSENT or name.startswith("/"):
                return describe_change(name)
            return _describe_mismatch(name)
        for name in self._find_new_names(setting, inputs):
            if self._differs_from_driver(setting, name, inputs[name]):
                return _describe_mismatch(name)
        return None

    def record_inputs(self, setting: Setting, inputs: Inputs) -> None:
        """Add checked inputs to the setting's record."""
        if not inputs:
            return
        new_names = self._find_new_names(setting, inputs)
        local = [name for name in new_names if self._is_local(name, inputs[name])]
        self._records.add(setting.key, inputs, local)

    def _find_new_names(self, setting: Setting, inputs: Inputs) -> list[str]:
        recorded = self._records.get(setting.key).digests
        return [name for name in inputs if name not in recorded]

    def _differs_from_driver(self, setting: Setting, name: str, state: str) -> bool:
        directory = setting.directory
        if directory in self._manifests:
            return self._manifests[directory].contradicts(name, state)
        if name.startswith("$"):  # A cluster's nodes may have variables that the driver lacks.
            return compute_state(name, None, self._variables) not in (state, ABSENT)
        if name.startswith("/") or directory is None or not Path(directory).is_dir():
            return False
        return compute_state(name, directory, {}) != state

    def _is_local(self, name: str, state: str) -> bool:
        """Return whether `name` is an absolute path or variable that the user's machine has."""
        if not self._is_users_machine or not name.startswith(("$", "/")):
            return False
        if name.startswith("$"):
            return compute_state(name, None, self._variables) == state
        return os.path.exists(name) == (state != ABSENT)  # noqa: PTH110


def _describe_mismatch(name: str) -> str:
    if name.startswith("$"):
        return (
            f"the run read the environment variable {name[1:]}, which has another value on its "
            "worker than where the study was started. Give it the same value on both, or unset it "
            "where you start the study"
        )
    return (
        f"the run read {name}, and did not find it as it is in the study's directory. If the run "
        "is on another machine, list it in `files`. If it has just been edited, run the study again"
    )


# Edits to the user's code


def find_edited_settings(plan: Plan, store: Store) -> list[tuple[Setting, Setting]]:
    """Return (stored, planned) pairs of settings that differ only by an edit to the user's code.

    Of several stored versions, the one that was run last is used.
    """
    editable = [sweep.setting for sweep in plan.sweeps if sweep.setting.code_inputs]
    if not editable:
        return []
    stored, editable_keys = [], {setting.key for setting in editable}
    for key in set(store.join_score_tables()["setting"].to_pylist()) - editable_keys:
        with suppress(StoreError):
            stored.append(store.read_setting(key))
    stored.sort(key=lambda setting: store.get_setting_path(setting.key).stat().st_mtime_ns)

    pairs = []
    for new in editable:
        earlier = [old for old in stored if new.is_version_of(old) and new.version == old.version]
        if earlier:
            pairs.append((earlier[-1], new))
    return pairs


def warn_of_edits(pairs: list[tuple[Setting, Setting]], store: Store) -> None:
    """Warn that each edited algorithm is computed again, unless it already has new runs."""
    stored_keys = set(store.join_score_tables()["setting"].to_pylist()) if pairs else set()
    changes = {
        new.algorithm: _describe_edits(old, new) for old, new in pairs if new.key not in stored_keys
    }
    for algorithm, changed in changes.items():
        log.warning(
            "%s is computed again, because of changes to %s. If those change no result, "
            "add --reuse to keep its stored runs.",
            algorithm,
            changed,
        )


def reuse_stored_runs(pairs: list[tuple[Setting, Setting]], plan: Plan, store: Store) -> None:
    """Copy the runs of each pair's stored setting to its edited setting."""
    sweeps = {sweep.setting.key: sweep for sweep in plan.sweeps}
    for old, new in pairs:
        record = store.inputs.read(old.key)
        store.inputs.add(new.key, _compute_current_states(record, new), record.local)
        store.inputs.save()
        count = merging.copy_setting_runs(store, old, new)
        keys = [instance.key for instance in sweeps[new.key].list_instances()]
        # A search samples its instances only later.
        if count and keys and np.isnan(store.get_scores(keys, plan.runs)).all():
            log.warning("%s is computed again: no stored run has its parameters.", new.algorithm)
        elif count:
            runs, changed = pluralize(count, "stored run"), _describe_edits(old, new)
            log.warning("%s keeps %s from before the changes to %s.", new.algorithm, runs, changed)


def warn_of_package_changes(plan: Plan, store: Store) -> None:
    """Warn if stored runs of the user's code are reused although a package has another version."""
    settings = {
        sweep.setting.key: sweep.setting for sweep in plan.sweeps if sweep.setting.runs_user_code
    }
    if not settings:
        return
    changes: dict[str, set[str]] = {}
    stored = store.parts.get_score_table().group_by(["setting", "versions"]).aggregate([])
    for row in stored.to_pylist():
        if row["setting"] in settings:
            for package, version in json.loads(row["versions"] or "{}").items():
                with suppress(importlib.metadata.PackageNotFoundError):
                    installed = importlib.metadata.version(package)
                    # What follows a + names only the build.
                    if installed.partition("+")[0] != version.partition("+")[0]:
                        change = f"{package} {version} (now {installed})"
                        changes.setdefault(settings[row["setting"]].algorithm, set()).add(change)
    for algorithm, packages in changes.items():
        log.warning(
            "%s reuses runs that were computed with %s. To compute them again, use another --out.",
            algorithm,
            format_list(sorted(packages), max_count=6),
        )


def _describe_edits(old: Setting, new: Setting) -> str:
    names = [name for name in old.code | new.code if old.code.get(name) != new.code.get(name)]
    return (
        format_list(names, max_count=6) if names and (old.code or new.code) else "its code or files"
    )


# Revisions of an algorithm family


def apply_revisions(plan: Plan) -> Plan:
    """Return a plan that was read from a results directory, with the revisions of this release."""
    sweeps = []
    for sweep in plan.sweeps:
        changes = {"revisions": list(get_family(sweep.setting.kind).revisions)}
        sweeps.append(sweep.replace(setting=sweep.setting.model_copy(update=changes)))
    return plan.replace(sweeps=sweeps)


def migrate_superseded_runs(plan: Plan, store: Store) -> None:
    """Copy each superseded run that no revision changes to its new key, and log the others."""
    outdated: dict[str, list[list[str]]] = defaultdict(list)
    for sweep in plan.sweeps:
        unchanged, reasons = classify_superseded_runs(sweep, store)
        if unchanged:
            store.add(unchanged)
        if reasons:
            outdated[sweep.setting.algorithm] += reasons
    for algorithm, reasons in outdated.items():
        log.warning(
            "%s computes %s of an earlier release again, because %s.",
            algorithm,
            pluralize(len(reasons), "stored run"),
            ", and ".join(dict.fromkeys(reason for run in reasons for reason in run)),
        )


def classify_superseded_runs(
    sweep: Sweep, store: Store
) -> tuple[list[FinishedBatch], list[list[str]]]:
    """Find the stored runs whose instance has a new key because of a revision.

    Families with revisions store one run in each row.

    Returns:
        The runs that no revision changes, under their new keys, and for each other run the
        descriptions of the revisions that change it.
    """
    if not sweep.setting.revisions:
        return [], []
    setting, scores = sweep.setting, store.parts.get_score_table()
    rows = scores.filter(scores["setting"].to_numpy() == setting.key).to_pylist()
    stored_runs = {(row["instance"], row["fresh"], row["first_run"]) for row in rows}
    # A search has yet to sample its instances, so any stored instance may be one of them.
    planned_keys = (
        {instance.key for instance in sweep.list_instances()} if sweep.points is None else None
    )

    superseded = []
    for row in rows:
        instance = Instance.from_parameters(setting, json.loads(row["parameters"]))
        is_planned = planned_keys is None or instance.key in planned_keys
        if is_planned and (instance.key, row["fresh"], row["first_run"]) not in stored_runs:
            stored_runs.add((instance.key, row["fresh"], row["first_run"]))
            superseded.append((row, instance))
    if not superseded:
        return [], []
    arrays_by_run = {
        (stored.instance, fresh, stored.runs.start): stored.arrays
        for fresh in (False, True)
        for stored in store.parts.read_run_ranges([row["instance"] for row, _ in superseded], fresh)
    }

    unchanged, outdated = [], []
    for row, instance in superseded:
        run, parameters = row["first_run"], instance.parameters
        arrays = arrays_by_run[row["instance"], row["fresh"], run]
        reasons = [
            REVISIONS[name].description
            for name in setting.select_revisions(parameters)
            if REVISIONS[name].affects_run(setting.inputs, parameters, arrays)
        ]
        if reasons:
            outdated.append(reasons)
            continue
        outcome = Outcome(
            np.array([row["auc"]]),
            np.array([row["final"]]),
            {name: array[np.newaxis] for name, array in arrays.items()},
            versions=json.loads(row["versions"] or "{}"),
            metric=row["metric"],
        )
        run_batch = RunBatch(setting, [instance], range(run, run + 1), row["fresh"])
        unchanged.append(FinishedBatch(run_batch, outcome, row["seconds"] or np.nan))
    return unchanged, outdated
