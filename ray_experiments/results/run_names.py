"""Names single runs and run batches, without building a table of all of a study's instances."""

from collections.abc import Iterable

from ray_experiments.analysis.formatting import format_value, pluralize
from ray_experiments.core.masking import mask_credentials
from ray_experiments.core.plan import Plan, Sweep
from ray_experiments.core.work import RunBatch


class RunNames:
    """Names the runs of `plan` by their algorithm, task and swept parameters, which are masked."""

    def __init__(self, plan: Plan) -> None:
        self._has_several_tasks = len(plan.tasks) > 1
        self._has_several_algorithms = len(plan.group_sweeps_by_algorithm()) > 1
        self._fixed_names = {sweep.setting.key: _find_fixed_names(sweep) for sweep in plan.sweeps}

    def format_batch(self, run_batch: RunBatch) -> str:
        """Return a name such as "PG learning_rate=0.1, run 2". It omits parameters that differ."""
        tokens = [run_batch.setting.algorithm, *self._list_assignments(run_batch)]
        return f"{' '.join(tokens)}, {_format_runs(run_batch)}"

    def list_debug_flags(self, run_batch: RunBatch) -> list[str]:
        """Return the flags of `rlsweep debug` that select the batch's first run."""
        first = RunBatch(run_batch.setting, run_batch.instances[:1], run_batch.runs)
        conditions = [f"algorithm={run_batch.setting.algorithm}"] * self._has_several_algorithms
        conditions += self._list_assignments(first)
        flags = [token for condition in conditions for token in ("--where", condition)]
        return [*flags, "--run", str(run_batch.runs.start), *["--fresh"] * run_batch.fresh]

    def _list_assignments(self, run_batch: RunBatch) -> list[str]:
        fixed_names = self._fixed_names[run_batch.setting.key]
        tasks = [f"task={run_batch.setting.task}"] * self._has_several_tasks
        return [*tasks, *_format_shared_parameters(run_batch, fixed_names)]


def format_log_header(run_batch: RunBatch) -> str:
    """Return the first line of a log: the run, its task and all its parameters."""
    setting, parameters = run_batch.setting, " ".join(_format_shared_parameters(run_batch))
    line = f"# {setting.algorithm} on {setting.task}, {_format_runs(run_batch)}: {parameters}"
    return " ".join(line.removesuffix(": ").splitlines())


def _find_fixed_names(sweep: Sweep) -> set[str]:
    """Return the parameters that have one value throughout the sweep's grids."""
    first = sweep.grids[0] if sweep.grids else {}
    return {
        name
        for name, axis in first.items()
        if isinstance(axis, list) and len(axis) == 1
        if all(grid.get(name) == axis for grid in sweep.grids)
    }


def _format_shared_parameters(run_batch: RunBatch, omitted: Iterable[str] = ()) -> list[str]:
    """Return `name=value` for each parameter on which the batch's instances agree."""
    return [
        f"{name}={format_value(mask_credentials(value, name))}"
        for name, value in run_batch.instances[0].active_parameters.items()
        if name not in omitted
        if all(other.parameters[name] == value for other in run_batch.instances[1:])
    ]


def _format_runs(run_batch: RunBatch) -> str:
    noun, runs = "rerun" if run_batch.fresh else "run", run_batch.runs
    text = f"{noun} {runs.start}" if len(runs) == 1 else f"{noun}s {runs.start} to {runs[-1]}"
    instance_count = len(run_batch.instances)
    return text if instance_count == 1 else f"{text} of {pluralize(instance_count, 'instance')}"
