"""Calls a vectorized function for one batch, and defines `VectorizedRun`, its first argument."""

import copy
import functools
import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ray_experiments.errors import InputError
from ray_experiments.families.user_code.functions.run import (
    Run,
    StudyEnv,
    UserFunction,
    describe_error,
    fork_by_default,
    log_yielded_rows,
)
from ray_experiments.families.user_code.protocol import (
    MIN_INTERVAL_SECONDS,
    FunctionSpec,
    RowCallback,
    RunEvent,
    RunFinished,
    RunProgress,
    RunRequest,
)
from ray_experiments.families.user_code.rows import Rows
from ray_experiments.families.user_code.rungs import RunPaused
from ray_experiments.families.user_code.scoring import score_values
from ray_experiments.families.user_code.seeds import seed_global_generators
from ray_experiments.families.user_code.vectorized.batch_rows import BatchRows

# A batch is padded to a length that JAX has compiled, if that is at most this many times its own.
MAX_PADDING_FACTOR = 2
_SINGLE_RUN_ATTRIBUTES = {
    "seed": "Use run.seeds",
    "rng": "Use run.rngs",
    "folder": "Its runs store no files",
    "checkpoint": "An interrupted batch starts over",
    "evaluate": "Log `eval_return` as a metric",
}


class VectorizedRun:
    """A batch of runs of a vectorized function.

    Attributes:
        seeds: An integer array with the `Run.seed` of each run.
        env, env_kwargs, total_steps: The study's keys of those names.
    """

    def __init__(
        self,
        spec: FunctionSpec,
        env: StudyEnv,
        seeds: np.ndarray,
        add_rows: Callable[[Any], None],
    ) -> None:
        self.seeds = seeds
        self.env, self.env_kwargs = env.name, copy.deepcopy(env.kwargs)
        self.total_steps = spec.total_steps
        self._add_rows = add_rows
        self._get_run = functools.cache(
            lambda index: Run(spec, env, RunRequest(int(seeds[index]), {}), Path(), Rows(), print)
        )

    @functools.cached_property
    def rngs(self) -> list[np.random.Generator]:
        """The `Run.rng` of each run."""
        return [np.random.default_rng(seed) for seed in self.seeds.tolist()]

    def make_env(self, index: int) -> Any:
        """Return what `Run.make_env` would for the run at `index`."""
        return self._get_run(index).make_env()

    def log(self, rows: Any) -> None:
        """Add a mapping of metrics, or the score alone, as arrays of (runs,) or (runs, rows)."""
        self._add_rows(rows)

    def __getattr__(self, name: str) -> NoReturn:
        advice = _SINGLE_RUN_ATTRIBUTES.get(name, "")
        raise AttributeError(f"a vectorized function has no run.{name}. {advice}".strip())


class VectorizedFunction(UserFunction):
    """A `UserFunction` that is called once for each batch, and keeps its compiled code."""

    def __init__(self, spec: FunctionSpec, stack: ExitStack, on_row: RowCallback) -> None:
        super().__init__(spec, stack, on_row)
        self._used_lengths: defaultdict[str, set[int]] = defaultdict(set)  # by the scalars

    def run(
        self, request: RunRequest, directory: Path, send_event: Callable[[RunEvent], None]
    ) -> Generator[None]:
        """Execute the batch of `request.seeds`, pausing after each row that the function yields."""
        assert request.seeds is not None
        arguments = self._build_arguments(request)
        indices = np.arange(self._select_length(request)) % len(request.seeds)
        arguments |= {
            name: x[indices] for name, x in arguments.items() if isinstance(x, np.ndarray)
        }
        log = _BatchLog(self.spec.score, request, len(indices), send_event, self._on_row)
        run = VectorizedRun(self.spec, self.env, request.seeds[indices], log.add_rows)
        try:
            with suppress(RunPaused), seed_global_generators(request.seed), fork_by_default():
                returned = self.function(run, **arguments)
                if isinstance(returned, Iterator):
                    returned = yield from log_yielded_rows(returned, run.log)
                is_row = (
                    isinstance(returned, Mapping) or getattr(returned, "shape", 0) == indices.shape
                )
                if returned is not None and (is_row or not log.rows.count):
                    log.add_rows(returned, is_last=True)
            send_event(log.build_final_event())
        except (Exception, SystemExit) as error:
            send_event(describe_error(error))

    def _select_length(self, request: RunRequest) -> int:
        """Return the length of the call's arrays, which JAX has compiled already if possible."""
        assert request.seeds is not None
        count = len(request.seeds)
        if "jax" not in self.spec.modules:
            return count
        scalars = json.dumps(request.parameters, default=lambda array: array.dtype.name)
        lengths = self._used_lengths[scalars]
        length = min(
            (x for x in lengths if count <= x <= MAX_PADDING_FACTOR * count), default=count
        )
        lengths.add(length)
        return length


class _BatchLog:
    """Collects a batch's rows, reports its progress, and pauses it once all runs reach the rung."""

    def __init__(
        self,
        score: str,
        request: RunRequest,
        length: int,
        send_event: Callable[[RunEvent], None],
        on_row: RowCallback,
    ) -> None:
        assert request.seeds is not None
        self.rows = BatchRows(score, len(request.seeds), length)
        self._score, self._stop_rule, self._send_event = score, request.stop_rule, send_event
        self._on_row = on_row
        self._is_unnamed = self._is_paused = False
        self._lock, self._thread = threading.Lock(), threading.get_ident()
        self._report_time = time.monotonic() + MIN_INTERVAL_SECONDS

    def add_rows(self, rows: Any, is_last: bool = False) -> None:
        """Add `rows`. At a pause, raise `RunPaused` if this is the function's own thread."""
        if not isinstance(rows, Mapping):
            if isinstance(rows, tuple):
                raise InputError("rows should be a mapping of arrays or one array, not a tuple")
            rows, self._is_unnamed = {self._score: rows}, True
        with self._lock:
            if not self._is_paused:
                self.rows.add(rows)
                self._on_row(self.rows.last)
                if (rule := self._stop_rule) and not is_last:
                    steps = self.rows.score_steps
                    self._is_paused = rule.stop_step <= steps.min() < rule.total_steps
            if time.monotonic() >= self._report_time:
                self._report_time = time.monotonic() + MIN_INTERVAL_SECONDS
                self._send_event(RunProgress(self.rows.last))
        if self._is_paused and threading.get_ident() == self._thread:
            raise RunPaused

    def build_final_event(self) -> RunFinished:
        groups = [
            (indices, score_values(values, self._score)._replace(is_unnamed=self._is_unnamed))
            for indices, values in self.rows.group_runs()
        ]
        return RunFinished(
            groups[0][1], self.rows.last, None, is_paused=bool(self._is_paused), groups=groups
        )
