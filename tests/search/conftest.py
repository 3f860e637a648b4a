"""Users' functions that record every step they compute, and a way to run them out of order."""

import random
from contextlib import closing
from pathlib import Path

import pytest

from ray_experiments import runner
from ray_experiments.execution.ray.session import RaySession
from ray_experiments.execution.scheduler import Scheduler
from ray_experiments.execution.trial_runner import TrialRunner
from ray_experiments.results.results import load_results
from ray_experiments.storage.store import Store

FUNCTIONS = """
import numpy as np

def compute_row(run, step, x, y, kind):
    print(x, y, kind, run.seed, step, file=TRACE_FILE, flush=True)
    rng = np.random.default_rng([run.seed, step, int(abs(x) * 1e6)])
    quality = 1 - (x - 0.7) ** 2 - (y - 0.2) ** 2 + {"a": 0, "b": -0.3, "c": 0.5}[kind]
    return {"step": step, "return": quality * step / 100 + 0.05 * rng.normal()}

def resumable(run, *, x=0.5, y=0.5, kind="a"):
    saved = run.folder / "step"
    for step in range(int(saved.read_text()) + 10 if run.resumed else 10, 101, 10):
        yield compute_row(run, step, x, y, kind)
        saved.write_text(str(step))
        run.checkpoint()

def restarting(run, *, x=0.5, y=0.5, kind="a"):
    for step in range(10, 101, 10):
        yield compute_row(run, step, x, y, kind)

def logging_rarely(run, *, x=0.5, y=0.5, kind="a"):
    for step in range(10, 101, 10):
        row = compute_row(run, step, x, y, kind)
        if step in (70, 100):
            yield row

def logging_once(run, *, x=0.5, y=0.5, kind="a"):
    yield [compute_row(run, step, x, y, kind) for step in range(10, 101, 10)][-1]

def failing(run, *, x=0.5, y=0.5, kind="a"):
    for step in range(10, 101, 10):
        if x < 0.2 or (y < 0.2 and step > 50):
            raise ValueError("unstable")
        yield compute_row(run, step, x, y, kind)
"""


class Agent:
    """Builds studies of the functions above, whose runs are 100 steps in 10 rows."""

    def __init__(self, directory: Path) -> None:
        self._path, self._trace_path = directory / "agents.py", directory / "trace.txt"
        self._trace_path.touch()
        opening = f"TRACE_FILE = open({str(self._trace_path)!r}, 'a')\n"
        self._path.write_text(opening + FUNCTIONS)

    def create_study(self, function="resumable", space=None, **config):
        space = {"x": {"uniform": [0, 1]}, "y": {"uniform": [0, 1]}} | (space or {})
        functions = {"Agent": f"{self._path}:{function}"}
        defaults = {"total_steps": 100, "runs": 3, "rerun": False}
        return defaults | {"functions": functions, "algorithms": {"Agent": space}} | config

    def read_trace(self):
        """Return a line for each tenth of a run that has been computed."""
        return self._trace_path.read_text().splitlines()


@pytest.fixture
def agent(tmp_path):
    return Agent(tmp_path)


@pytest.fixture
def run_shuffled():
    """A function that runs a study on simulated workers, whose trials end in a random order.

    With `max_trials`, it abandons the study after that many trials, as a killed process would.
    """

    def run_study(study, directory, worker_count, seed, max_trials=10**9):
        [(plan, _)] = runner.assign_directories(runner.load_plans(study), directory)
        rng, store, running = random.Random(seed), Store(directory), {}
        with store.hold_lock(), closing(TrialRunner(is_inline=True)) as worker:
            scheduler = Scheduler(runner.prepare_store(plan, store), store, RaySession(), 1)
            for index in range(max_trials):
                while len(running) < worker_count and scheduler.has_work():
                    trial_id = f"{index}-{len(running)}"
                    running[trial_id] = scheduler.start_trial(trial_id)
                if not running:
                    break
                trial = running.pop(trial_id := rng.choice(list(running)))
                worker.start_trial(trial, store.read_data(trial.setting), None)
                while not worker.is_done:
                    scheduler.handle_reports(trial_id, worker.run_step())
                scheduler.finish_trial(trial_id)
        return load_results(directory)

    return run_study
