"""Resolve a TD study: load its task, trajectories and rules, and make a setting for each rule."""

import dataclasses
import inspect
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ray_experiments.algos.td.problem import Problem, TransitionTable
from ray_experiments.algos.td.program import Program
from ray_experiments.algos.td.purity import trace_pure_rule
from ray_experiments.algos.td.rules import RULES
from ray_experiments.algos.td.symbols import locate_errors
from ray_experiments.algos.td.tracing import Rule, trace_rule
from ray_experiments.core.packing import StudyFiles
from ray_experiments.core.resolution import Resolution, ResolutionRequest, ResolvedAlgorithm
from ray_experiments.core.schema import MAX_RUNS, NoDefault, find_canonical_name
from ray_experiments.core.setting import Measure, Setting, compute_setting_key
from ray_experiments.envs.prediction.builtin import DEFAULT_STEPS, TASKS
from ray_experiments.envs.prediction.files import build_task, read_array, read_arrays
from ray_experiments.envs.prediction.model import SolvedTask
from ray_experiments.envs.prediction.task import Task, compute_array_digest
from ray_experiments.errors import InputError, make_unknown_name_error, prefix_input_errors
from ray_experiments.families.td import authors
from ray_experiments.families.td.config import MAX_STEPS, TDConfig, get_rule_parameters
from ray_experiments.families.td.setting import (
    RESULTS_VERSION,
    TRAJECTORIES_ARRAY,
    TDInputs,
    estimate_cost,
)
from ray_experiments.provenance.collecting import FileCollection
from ray_experiments.provenance.importing import make_absolute, open_reference, split_reference
from ray_experiments.provenance.observer import observe_in_place

DEFAULT_RUNS = 50
UNNAMED_TASK = "own task"

log = logging.getLogger(__name__)


def list_rule_names(config: TDConfig) -> list[str]:
    """List the built-in rules, and then those in `config.rules`."""
    for name in config.rules:
        if find_canonical_name(name, RULES) or not re.fullmatch(r"\w[\w ()+-]{0,39}", name):
            raise InputError(
                f"rules: {name!r} cannot name a rule. Use up to 40 letters, digits and ()+-_, "
                "and not a built-in rule's name"
            )
    return [*RULES, *config.rules]


def _get_description(rule: Rule) -> str:
    """Return the first line of the docstring of `rule`."""
    return (inspect.getdoc(rule) or "").partition("\n")[0]


def resolve_study(config: TDConfig, request: ResolutionRequest) -> Resolution:
    named_task = _load_task(config.task, config.features, request.files)
    with prefix_input_errors("task"):
        task = named_task.task.solve()
    arrays, logged = task.arrays(), None
    if config.trajectories is not None:
        logged = _load_trajectories(config.trajectories, task, request.files)
        arrays[TRAJECTORIES_ARRAY] = logged
        if request.common.rerun not in (False, 0):
            log.warning("The trajectories are supplied, so winners are not rerun on fresh seeds.")
    runs, steps = _resolve_runs_and_steps(
        request.common.runs, config.steps, named_task.steps, task, logged
    )
    problem = Problem(task, steps, request.common.seed or 0, config.metric, logged)
    data, initial_error = compute_array_digest(arrays), problem.compute_initial_error(runs)

    algorithms = {}
    for name in request.names:
        rule, program = _load_rule(name, config.rules.get(name), request.files)
        hashed = TDInputs(
            seed=problem.seed,
            steps=steps,
            metric=config.metric,
            data=data,
            version=RESULTS_VERSION,
            rule=program.to_json(),
        ).model_dump()
        setting = Setting(
            key=compute_setting_key("td", name, hashed),
            kind="td",
            algorithm=name,
            inputs=hashed,
            algorithm_inputs=["rule", "version"],
            notes=estimate_cost(program, problem).model_dump(),
            measure=Measure(
                name=config.metric.upper(), higher_is_better=False, before_learning=initial_error
            ),
            task=named_task.name,
            length=f"{steps:,} steps",
            description=_get_description(rule),
            task_description=named_task.description,
        )
        parameters = get_rule_parameters(rule, task.get_parameter_defaults(task.subtasks[0]))
        algorithms[name] = ResolvedAlgorithm(setting, parameters, data=arrays)
    return Resolution(
        algorithms,
        runs,
        keys={"steps": steps, "seed": problem.seed},
        can_rerun=logged is None,
        sub_sample=config.sub_sample,
    )


def _load_rule(name: str, reference: Any, files: StudyFiles) -> tuple[Rule, Program]:
    """Return the rule `name` and its trace. `reference` is its entry in `rules`, if any."""
    if name in RULES:
        return RULES[name], trace_rule(RULES[name])  # The tests verify their purity.
    loader: Any = nullcontext(reference)
    if isinstance(reference, str | Path):
        loader = _import_object(str(reference), name, files, "rules", name)
    with loader as rule:
        return rule, trace_pure_rule(rule)


def _resolve_runs_and_steps(
    runs: int | None,
    steps: int | None,
    default_steps: int,
    task: SolvedTask,
    logged: np.ndarray | None,
) -> tuple[int, int]:
    """Default `runs` and `steps` to the supplied arrays' sizes, and check them against those."""
    supplied_runs, supplied_steps = {}, {}
    if task.features.ndim == 3:
        supplied_runs["features"] = task.features.shape[2]
    if logged is not None:
        supplied_runs["trajectories"], supplied_steps["trajectories"] = logged.shape
    if runs is None:
        runs = min(*supplied_runs.values(), MAX_RUNS) if supplied_runs else DEFAULT_RUNS
    if steps is None:
        steps = min(*supplied_steps.values(), MAX_STEPS) if supplied_steps else default_steps

    limits = [("runs", runs, supplied_runs), ("steps", steps, supplied_steps)]
    for key, requested, supplied in limits:
        for source, count in supplied.items():
            if not 0 < requested <= count:
                raise InputError(f"{key} is {requested:,}, but {source} holds only {count:,}")
    return runs, steps


def build_catalog() -> Mapping[str, Sequence[Sequence[str]]]:
    """Return the rows that `rlsweep list` prints for the built-in tasks and rules."""
    from ray_experiments.analysis.formatting import (
        format_value,
        pluralize,  # Imports pandas.
    )

    tasks = []
    for name, built_in in TASKS.items():
        task = built_in.make()
        states, features = task.features.shape
        size = f"{states} states, {features} features, {pluralize(len(task.subtasks), 'subtask')}"
        tasks.append((name, size, built_in.description))

    rules = []
    for name, rule in RULES.items():
        defaults = []
        for parameter, declared in get_rule_parameters(rule, ("xi_zero", "xi_max")).items():
            from_task = declared.default is NoDefault.SUPPLIED
            formatted = "(task's)" if from_task else format_value(declared.default)
            defaults.append(f"{parameter}={formatted}")
        rules.append((name, " ".join(defaults), _get_description(rule)))
    return {"Prediction tasks": tasks, "TD algorithms, with their defaults": rules}


class NamedTask(NamedTuple):
    """A task with its display name, its description and its default run length."""

    task: Task
    name: str
    description: str = ""
    steps: int = DEFAULT_STEPS


def get_task(task: Any, features: Any = None) -> Task:
    """Return an independent copy of the task that a study's `task` and `features` would give."""
    return dataclasses.replace(_load_task(task, features, StudyFiles(Path())).task)


def _load_task(raw_task: Any, features: Any, files: StudyFiles) -> NamedTask:
    """Load `raw_task`, and replace its features unless `features` is None."""
    named_task = _parse_task(str(raw_task) if isinstance(raw_task, Path) else raw_task, files)
    if features is None:
        return named_task
    with prefix_input_errors(features if isinstance(features, str | Path) else "features"):
        start = named_task.task.solve().initial_weights
        task = dataclasses.replace(
            named_task.task,
            features=_load_array(features, files, "features"),
            initial_weights=start if start.any() else None,
            shuffle_features=False,
        )
    return named_task._replace(task=task)


def _load_trajectories(raw_value: Any, task: SolvedTask, files: StudyFiles) -> np.ndarray:
    """Load the supplied trajectories as transition indices, (runs, steps)."""
    is_path = isinstance(raw_value, str | Path)
    with prefix_input_errors(raw_value if is_path else "trajectories"):
        arrays = (
            read_arrays(files.resolve_path(raw_value, "trajectories")) if is_path else raw_value
        )
        if not isinstance(arrays, Mapping) or not {"states", "actions"} <= arrays.keys():
            raise InputError("needs the arrays `states` and `actions`")
        return TransitionTable(task).encode_trajectories(
            np.atleast_2d(arrays["states"]), np.atleast_2d(arrays["actions"])
        )


@contextmanager
def _import_object(
    reference: str, default_name: str, files: StudyFiles, key: str, entry: str | None = None
) -> Iterator[Any]:
    """Yield the object that `FILE.py` or `FILE.py:NAME` names, reimported with its siblings.

    The modules that it imports and the files that it reads are added to `files`. `key` and
    `entry` locate `reference` in the study's config.
    """
    raw_path, name = split_reference(reference, default_name)
    path = files.resolve_path(raw_path, key, entry)
    with (
        observe_in_place(path.parent) as observed,
        open_reference(f"{path}:{name}", name) as imported,
    ):
        yield imported
    collection = FileCollection(path.parent)
    collection.add_module(make_absolute(path))
    for data_file in collection.select_data_files(observed):
        if data_file.is_relative_to(collection.directory):
            collection.add(data_file)
    shared_directory = Path(files.renamed.get(str(raw_path), raw_path)).parent
    for relative, file in collection.files.items():
        if file.is_relative_to(collection.directory):
            files.offer_file((shared_directory / relative).as_posix(), file)


def _parse_task(raw_task: Any, files: StudyFiles) -> NamedTask:
    if isinstance(raw_task, Task):
        return NamedTask(raw_task, UNNAMED_TASK)
    if isinstance(raw_task, Mapping):
        with prefix_input_errors("task"):
            if "env" in raw_task:
                return _load_gymnasium_task(raw_task, files)
            arrays = {name: _load_array(value, files, "task") for name, value in raw_task.items()}
            return NamedTask(build_task(arrays), UNNAMED_TASK)
    if not isinstance(raw_task, str):
        raise InputError(f"task should be a name, a file or a mapping, not {raw_task!r}")
    if raw_task.lower().endswith(".npz"):
        with prefix_input_errors(raw_task):
            arrays = read_arrays(files.resolve_path(raw_task, "task"))
            return NamedTask(build_task(arrays), Path(raw_task).stem)
    if re.search(r"\.py(:|$)", raw_task):
        return _load_python_task(raw_task, files)
    name = find_canonical_name(authors.resolve_task_name(raw_task, None).replace("-", "_"), TASKS)
    if name is None:
        raise make_unknown_name_error("task", raw_task, TASKS)
    return NamedTask(TASKS[name].make(), name, TASKS[name].description, TASKS[name].steps)


def _load_python_task(reference: str, files: StudyFiles) -> NamedTask:
    with _import_object(reference, "task", files, "task") as task:
        if inspect.isfunction(task):
            with locate_errors(task):
                task = task()
        elif callable(task):
            task = task()
    if not isinstance(task, Task):
        raise InputError(f"{reference}: should give a Task, not {type(task).__name__}")
    return NamedTask(task, split_reference(reference, "task")[0].stem)


def _load_gymnasium_task(raw_task: Mapping[str, Any], files: StudyFiles) -> NamedTask:
    from ray_experiments.envs.prediction.gym_env import build_tabular_task  # Imports Gymnasium.

    accepted = inspect.signature(build_tabular_task).parameters
    arguments = {}
    for key, value in raw_task.items():
        name = "behaviour" if key == "behavior" else key
        if name not in accepted:
            raise make_unknown_name_error("key", name, accepted)
        if name in ("target", "behaviour", "features") and str(value) != "uniform":
            with prefix_input_errors(name):
                value = _load_array(value, files, "task")
        arguments[name] = value
    for name in ("target", "discount"):
        if name not in arguments:
            raise InputError(f"the key {name!r} is missing")
    return NamedTask(build_tabular_task(**arguments), str(arguments["env"]))


def _load_array(raw_value: Any, files: StudyFiles, key: str) -> np.ndarray:
    """Return an inline array, or read the .npy file that is named under `key`."""
    if isinstance(raw_value, str | Path):
        return read_array(files.resolve_path(raw_value, key))
    try:
        return np.asarray(raw_value)
    except ValueError:
        raise InputError("the rows differ in length") from None
