"""Repeats one run in this process, with the user's code loaded from its original files.

The working directory is still a working copy, so the run writes nothing to the study's directory.
"""

import os
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ray_experiments.core.builtin_source import list_mismatched_files
from ray_experiments.core.family import SupportsGpuBatches
from ray_experiments.core.registry import get_family
from ray_experiments.core.setting import Arrays, Setting
from ray_experiments.core.work import RunBatch, WorkerContext, WorkerUpdate
from ray_experiments.errors import InputError
from ray_experiments.execution.invalidation import find_changed_inputs
from ray_experiments.families.user_code.code_files import LaunchSpec
from ray_experiments.families.user_code.family import UserCodeFamily
from ray_experiments.provenance import bundle
from ray_experiments.provenance.importing import make_absolute
from ray_experiments.provenance.inputs import compute_state, hash_source
from ray_experiments.provenance.observer import restore_environment
from ray_experiments.provenance.startup.sitecustomize import DEBUG_VARIABLE, start_post_mortem
from ray_experiments.storage.store import Store


def list_changed_files(setting: Setting, store: Store) -> list[str]:
    """Return the names of the files and variables that differ from those of the stored runs."""
    changed = list(list_mismatched_files(setting))
    if has_original_files(setting):
        files = store.read_data(setting)
        originals = read_original_files(setting, files)
        changed += [
            name
            for name, content in bundle.read_files(files).items()
            if name in originals
            and hash_source(name, content) != hash_source(name, originals[name])
        ]
        changed += [
            name
            for name, state in bundle.get_outside_states(files).items()
            if compute_state(name, setting.directory, os.environ) != state
        ]
        changed += find_changed_inputs(setting, [store])
    return list(dict.fromkeys(changed))


def list_missing_files(setting: Setting, store: Store) -> list[str]:
    """Return the names of the user's files of which only the stored copy exists."""
    files = store.read_data(setting) if setting.runs_user_code else {}
    originals = read_original_files(setting, files)
    return [name for name in bundle.read_files(files) if name not in originals]


def has_original_files(setting: Setting) -> bool:
    return setting.directory is not None and Path(setting.directory).is_dir()


def read_original_files(setting: Setting, files: Arrays) -> dict[str, bytes]:
    """Return the present content of each file of the bundle that the study's directory has."""
    if setting.directory is None:
        return {}
    paths = {
        name: make_absolute(Path(setting.directory, name)) for name in bundle.read_files(files)
    }
    return {name: path.read_bytes() for name, path in paths.items() if path.is_file()}


def check_repeatable(setting: Setting) -> None:
    """Raise an InputError if this process cannot compute a run of `setting`."""
    family = get_family(setting.kind)
    if not family.runs_inline:
        raise InputError(f"{setting.algorithm} needs Ray, so it cannot run in this process")
    if setting.version != family.results_version:
        raise InputError("another rlsweep planned this study; run its study file again")
    if isinstance(family, SupportsGpuBatches):
        family.check_local_gpu()


def repeat_run(run_batch: RunBatch, store: Store) -> WorkerUpdate:
    """Compute a batch from its start, and return its last update. Nothing is stored.

    An exception starts a post-mortem, and is then returned as a failure.
    """
    setting, data = run_batch.setting, store.read_data(run_batch.setting)
    family = get_family(setting.kind)
    originals = read_original_files(setting, data)
    if has_original_files(setting):
        data = bundle.link_to_originals(data, Path(setting.directory or ""), originals)
    if isinstance(family, UserCodeFamily):
        setting = _refer_to_originals(setting, set(originals))
    run_batch = RunBatch(setting, run_batch.instances, run_batch.runs, run_batch.fresh)
    with _enable_debugging(), closing(family.create_worker()) as worker:
        try:
            worker.start_batch(run_batch, WorkerContext(data=data, is_inline=True))
            while (update := worker.advance_batch()).outcome is None and update.failure is None:
                continue
        except Exception as error:
            if isinstance(error, InputError) and error.__cause__ is None:
                raise
            traceback.print_exception(error)
            start_post_mortem(error)
            return WorkerUpdate(failure=f"{type(error).__name__}: {error}")
        finally:
            worker.end_batch()
    return update


def _refer_to_originals(setting: Setting, names: set[str]) -> Setting:
    """Return a function's or script's setting with no timeout, and absolute paths to its code."""

    def resolve_name(name: str) -> str:
        is_original = name.endswith(".py") and os.path.normpath(name) in names
        return str(make_absolute(Path(setting.directory or "", name))) if is_original else name

    notes = LaunchSpec(**setting.notes)
    changes: dict[str, object] = {"timeout": None}
    if notes.reference:
        file, _, function_name = notes.reference.rpartition(":")
        changes["reference"] = f"{resolve_name(file)}:{function_name}"
    if notes.words:  # The program stays the copy, which is executable.
        changes["words"] = [notes.words[0], *map(resolve_name, notes.words[1:])]
    return setting.model_copy(update={"notes": setting.notes | changes})


@contextmanager
def _enable_debugging() -> Iterator[None]:
    with restore_environment():
        os.environ.update({DEBUG_VARIABLE: "1", "PYTHONDONTWRITEBYTECODE": "1"})
        yield
