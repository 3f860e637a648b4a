"""Calls a user's function for one run, and defines `Run`, its first argument."""

import copy
import inspect
import math
import multiprocessing
import os
import sys
import threading
import traceback
from annotationlib import Format
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ray_experiments.errors import InputError
from ray_experiments.families.environments import exact_json
from ray_experiments.families.environments.evaluation import (
    DEFAULT_EPISODES,
    EVAL_RETURN,
    EvaluationSchedule,
    compute_eval_return,
    compute_evaluation_seeds,
)
from ray_experiments.families.user_code.processes import archive_directory
from ray_experiments.families.user_code.protocol import (
    FunctionSpec,
    ProgressTimer,
    RowCallback,
    RunCheckpoint,
    RunEvent,
    RunFailed,
    RunFinished,
    RunRequest,
)
from ray_experiments.families.user_code.rows import STEP, Rows, to_number
from ray_experiments.families.user_code.rungs import FunctionPause, RunPaused, truncate_rows
from ray_experiments.families.user_code.scoring import score_rows
from ray_experiments.families.user_code.seeds import seed_global_generators
from ray_experiments.provenance import receive
from ray_experiments.provenance.importing import get_attribute, run_file, split_reference
from ray_experiments.provenance.startup.sitecustomize import start_post_mortem

if TYPE_CHECKING:
    from ray_experiments.envs.control.factory import EnvDefinition

_LOCK = threading.Lock()  # A function may log from several threads.


class StudyEnv(NamedTuple):
    """The study's `env` and `env_kwargs`, and its definition, or why there is none."""

    name: str | None
    kwargs: dict[str, Any]
    definition: EnvDefinition | None = None
    error: str | None = None


@contextmanager
def open_study_env(spec: FunctionSpec) -> Iterator[StudyEnv]:
    """Inside, the environment's id is registered. The spec's files must be in place already."""
    name = spec.inputs["env"]
    if spec.env_error:
        yield StudyEnv(name, exact_json.decode(spec.inputs["env_kwargs"]), error=spec.env_error)
        return
    # Gymnasium is slow to import, and a function without an environment does without it.
    from ray_experiments.envs.control.factory import get_spec
    from ray_experiments.families.environments.config import EnvInputs
    from ray_experiments.families.environments.source import EnvSource

    with EnvSource(
        EnvInputs(**spec.inputs, data=None), objects=spec.env_objects
    ).open_definition() as definition:
        get_spec(definition)  # This imports the module that the id names.
        yield StudyEnv(name, dict(definition.kwargs), definition)


class Run:
    """One run of a training function: its seed, its environment and where its results go.

    Attributes:
        seed: Below 2³¹. It depends only on the study's seed and the run's index.
        rng: A NumPy generator from `seed`.
        env, env_kwargs, total_steps: The study's keys of those names.
        evaluation: None, or the study's schedule, with the attributes `every` and `episodes`.
        folder: Empty at first. Whatever is left in it is stored with the run.
        resumed: Whether the run goes on after an interruption. `folder` then holds what it held
            at the last `checkpoint()`, and the rows logged before that still count.
    """

    def __init__(
        self,
        spec: FunctionSpec,
        env: StudyEnv,
        request: RunRequest,
        directory: Path,
        rows: Rows,
        send_event: Callable[[RunEvent], None],
        on_row: RowCallback = lambda row: None,
    ) -> None:
        self.seed = request.seed
        self.rng = np.random.default_rng(request.seed)
        self.env = env.name
        self.env_kwargs = copy.deepcopy(env.kwargs)
        self.total_steps = spec.total_steps
        schedule = spec.inputs.get("evaluation")
        self.evaluation = EvaluationSchedule(**schedule) if schedule else None
        self.folder = directory
        self.resumed = request.checkpoint is not None

        self._score, self._env, self._rows, self._send_event = spec.score, env, rows, send_event
        self._values_saved, self._on_row = rows.value_count, on_row
        self._progress = ProgressTimer(spec.score)
        self._pause = FunctionPause(request.stop_rule, rows)
        self._envs_made = 0
        self._control_seed = request.control_seed
        self._evaluation_count = _count_values(rows, EVAL_RETURN)
        self._has_unnamed_score = False
        self._process = os.getpid()
        self._first_child = _get_process_number(multiprocessing.Process())

    def make_env(self) -> Any:
        """Return a new copy of the study's environment, with its arguments, wrappers and time
        limit.

        Its generator and its spaces are seeded from `seed`, differently for each copy.
        """
        definition = self._get_env_definition("make_env")
        from ray_experiments.envs.control.factory import make_env

        env = make_env(definition)
        self._envs_made += 1
        entropy = [self.seed, self._envs_made]
        if os.getpid() != self._process:  # A vector environment's processes all count from 1.
            child = _get_process_number(multiprocessing.current_process()) - self._first_child
            entropy.append(max(0, child))
        seeds = np.random.SeedSequence(entropy).generate_state(3).tolist()
        env.unwrapped.np_random = np.random.default_rng(seeds[0])
        env.action_space.seed(seeds[1])
        env.observation_space.seed(seeds[2])
        return env

    def log(self, row: Mapping[str, Any] | float) -> None:
        """Add a row of metrics, such as `{"step": 200, "return": 21.0}`, or the score alone."""
        self._require_same_process("log")
        if not isinstance(row, dict | Mapping):
            if to_number(row) is None:
                raise InputError(f"a row should be a mapping or a number, not {row!r:.80}")
            row, self._has_unnamed_score = {self._score: row}, True
        with _LOCK:
            if self._pause.check_stopped():
                return
            row_count = self._rows.count
            self._rows.add(row)
            if EVAL_RETURN in self._rows.last and self._rows.count > row_count:
                self._evaluation_count += 1
            if self._rows.count > row_count:
                self._on_row(self._rows.last)
                self._pause.handle_row()
            if self._progress.is_due():
                self._send_event(self._progress.report(self._rows, self._rows.last))

    def evaluate(self, policy: Callable[[Any], Any], step: int) -> float:
        """Log `eval_return` at `step`, and return it: the mean return of `policy(observation)`.

        The episodes are those of a built-in algorithm's evaluation with the same index in the same
        run. They use their own environment, and leave the global random generators as they were.
        """
        self._require_same_process("evaluate")
        definition, step_number = self._get_env_definition("evaluate"), to_number(step)
        if not callable(policy) or step_number is None or not 0 <= step_number < math.inf:
            raise InputError(
                "run.evaluate(policy, step) needs a function from an observation to an action, "
                f"and a step of 0 or more, not {policy!r:.60} and {step!r:.60}"
            )
        from ray_experiments.envs.control.episodes import compute_episode_returns

        episode_count = self.evaluation.episodes if self.evaluation else DEFAULT_EPISODES
        seeds = compute_evaluation_seeds(self._control_seed, self._evaluation_count, episode_count)
        eval_return = compute_eval_return(compute_episode_returns(policy, definition, seeds))
        self.log({STEP: step_number, EVAL_RETURN: eval_return})
        return eval_return

    def checkpoint(self) -> None:
        """Store `folder` and the rows so far. After an interruption, the run gets them back."""
        self._require_same_process("checkpoint")
        with _LOCK:
            if self._pause.check_stopped():
                return
            new_rows = self._rows.get_values(start=self._values_saved)
            self._send_event(RunCheckpoint(archive_directory(self.folder), new_rows))
            self._values_saved = self._rows.value_count
            self._pause.handle_checkpoint()

    def __getstate__(self) -> dict[str, Any]:
        """Let `make_env` be sent to a vector environment's processes, or saved with a model."""
        return vars(self) | {"_rows": None, "_send_event": None, "_on_row": None}

    def __deepcopy__(self, memo: object) -> Run:
        """Return a library that copies a callback must still log to this run."""
        return self

    def _get_env_definition(self, method: str) -> EnvDefinition:
        if self._env.definition is None:
            raise InputError(f"run.{method}(): {self._env.error}")
        return self._env.definition

    def _require_same_process(self, method: str) -> None:
        if os.getpid() != self._process or self._rows is None:
            raise InputError(f"run.{method}() works only in the process that runs the function")


def _count_values(rows: Rows, metric: str) -> int:
    if metric not in rows.names:
        return 0
    return int((rows.get_values().metrics == rows.names.index(metric)).sum())


def _get_process_number(process: Any) -> int:
    """Python numbers the processes that `multiprocessing` creates, in order."""
    return process._identity[-1] if process._identity else 0


class UserFunction:
    """The function that a `FunctionSpec` names, loaded and ready to be called for each run.

    The spec's files must be in the working directory, and importable.
    What it has registered with Gymnasium is forgotten when `stack` closes.
    `on_row` is called with each row that it logs.
    """

    def __init__(self, spec: FunctionSpec, stack: ExitStack, on_row: RowCallback) -> None:
        self.spec, self._on_row = spec, on_row
        # Whatever a module draws at random while it is imported is the same in every process.
        with seed_global_generators(0):
            self.env = stack.enter_context(open_study_env(spec))
            self.function = _load(spec)
        parameters = inspect.signature(
            self.function, annotation_format=Format.FORWARDREF
        ).parameters.values()
        self._tuples = {item.name for item in parameters if isinstance(item.default, tuple)}

    def run(
        self, request: RunRequest, directory: Path, send_event: Callable[[RunEvent], None]
    ) -> Generator[None]:
        """Execute one run, pausing after each row that the function yields.

        `request` has the run's seed and parameters. `send_event` is called with each event of
        the run, of which the last is `RunFinished` or `RunFailed`.
        The caller prepares and archives `folder`.
        """
        rows = Rows(self.spec.score)
        if request.checkpoint:
            rows.extend(request.checkpoint.rows)
        run = Run(self.spec, self.env, request, directory, rows, send_event, self._on_row)
        event: RunEvent | None = None
        try:
            with seed_global_generators(request.seed), fork_by_default():
                run._pause.check_stopped()
                returned = self.function(run, **self._build_arguments(request))
                if isinstance(returned, Iterator):
                    returned = yield from log_yielded_rows(returned, run.log)
            if returned is not None and (not rows.count or _is_row(returned)):
                run.log(returned)
            rows.check_step_order()
            scored = score_rows(rows, self.spec.score)._replace(is_unnamed=run._has_unnamed_score)
            event = RunFinished(scored, rows.last, archive=None)
        except (Exception, SystemExit, RunPaused) as error:
            if run._pause.stop_row is None:
                event = describe_error(error)
        if event is None or run._pause.is_stopped:  # The function may have caught `RunPaused`.
            assert run._pause.stop_row is not None
            rows = truncate_rows(rows.get_values(), run._pause.stop_row)
            scored = score_rows(rows, self.spec.score)._replace(is_unnamed=run._has_unnamed_score)
            event = RunFinished(scored, rows.last, archive=None, is_paused=True)
        send_event(event)

    def _build_arguments(self, request: RunRequest) -> dict[str, Any]:
        """Return the function's keyword arguments for a run.

        Studies know only lists, so a parameter whose default is a tuple gets a tuple again.
        """
        arguments = copy.deepcopy(request.parameters)
        for name in self._tuples:
            if isinstance(arguments.get(name), list):
                arguments[name] = tuple(arguments[name])
        return arguments


def describe_error(error: BaseException) -> RunFailed:
    """Describe an error of the user's code, and prints its traceback to the run's output."""
    if isinstance(error, InputError):
        start_post_mortem(error)
        return RunFailed(str(error))
    frames = error.__traceback__
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(frames)]
    if modules[-1:] in (["pdb"], ["bdb"]):
        return RunFailed("the debugger quit")
    traceback.print_exception(type(error), error, frames and frames.tb_next, file=sys.stderr)
    start_post_mortem(error)
    if isinstance(error, SystemExit):
        return RunFailed(f"the function called sys.exit({error.code!r})")
    return RunFailed(f"{type(error).__name__}: {error!s:.1000}")


@contextmanager
def fork_by_default() -> Iterator[None]:
    """On Linux, makes `multiprocessing` fork, so that its children inherit the seeded generators.

    `set_start_method` would make the user's own call of it fail.
    """
    default: Any = multiprocessing.context._default_context
    before = default._default_context, default._actual_context
    if sys.platform == "linux":
        default._default_context = multiprocessing.get_context("fork")
        if default._actual_context is before[0]:
            default._actual_context = None
    try:
        yield
    finally:
        default._default_context, default._actual_context = before


def _load(spec: FunctionSpec) -> Any:
    if spec.reference is None:
        assert spec.pickled_function is not None
        return receive(spec.pickled_function)
    path, name = split_reference(spec.reference, "")
    return get_attribute(run_file(path), name, path)


def log_yielded_rows(rows: Iterator[Any], log: Callable[[Any], None]) -> Generator[None, None, Any]:
    """Log what a generator yields, and return what it returns."""
    while True:
        try:
            row = next(rows)
        except StopIteration as end:
            return end.value
        log(row)
        yield


def _is_row(value: Any) -> bool:
    """Return whether a function's return value is a row of metrics, and not, say, its model."""
    return isinstance(value, Mapping) or to_number(value) is not None
