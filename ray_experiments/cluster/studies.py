"""Prepares studies for `submit` and `slurm`, which transfer a study as its results directory.

If an earlier Slurm job holds that directory's lock, the study is staged in a subdirectory. The new
job's script then runs this module, which moves the study into the results directory.
"""

import json
import shutil
import sys
import uuid
from pathlib import Path

from ray_experiments import runner
from ray_experiments.cluster import allocation
from ray_experiments.core.plan import Plan
from ray_experiments.errors import InputError, StoreError
from ray_experiments.execution.planner import Planner
from ray_experiments.hashing import compute_digest
from ray_experiments.storage.store import Store


def prepare_study(plan: Plan, directory: Path, reuse: bool = False) -> bool:
    """Write a study into its results directory, and return whether any run is missing."""
    store = Store(directory)
    with store.hold_lock():
        plan = runner.prepare_store(plan, store, reuse)
        planner = Planner(plan, store)
        is_incomplete = any(planner.plan_rounds())
        if planner.plan is not plan:  # A search has been replayed, as far as the results go.
            store.update_plan(planner.plan)
    return is_incomplete


def prepare_studies(studies: runner.Studies, reuse: bool = False) -> runner.Studies:
    """Prepare each study, and return those with missing runs."""
    return [study for study in studies if prepare_study(*study, reuse)]


def compute_fingerprint(plan: Plan) -> str:
    """Return a digest of the results that `plan` requests, independent of its progress."""
    fields = plan.model_dump(mode="json", include={"runs", "select", "search", "race", "normalize"})
    sweeps = [
        (sweep.setting.key, sweep.model_dump(include={"grids", "fresh_runs"}))
        for sweep in plan.sweeps
    ]
    fields["race_steps"] = plan.race_steps
    # A measure is in no key, but it decides which instances a search, a race or a rerun selects.
    fields["measures"] = [sweep.setting.measure.model_dump() for sweep in plan.sweeps]
    return compute_digest(json.dumps([fields, sweeps], sort_keys=True))


def stage_study(plan: Plan, directory: Path, reuse: bool) -> list[str]:
    """Store `plan` in a subdirectory of `directory`, and return the argv that unstages it."""
    staging_directory = directory / f".queued-{uuid.uuid4().hex[:8]}"
    Store(staging_directory).write_plan(plan)
    argv = [*allocation.PYTHON, __name__, str(staging_directory)]
    return [*argv, "--reuse"] if reuse else argv


def _unstage_study(staging_directory: Path, reuse: bool) -> None:
    if not staging_directory.exists():  # Slurm has requeued a job that had already done this.
        return
    [plan] = runner.load_plans(staging_directory)
    prepare_study(plan, staging_directory.parent, reuse)
    shutil.rmtree(staging_directory)


if __name__ == "__main__":
    try:
        _unstage_study(Path(sys.argv[1]), reuse="--reuse" in sys.argv[2:])
    except (InputError, StoreError) as error:
        sys.exit(f"rlsweep: {error}")
