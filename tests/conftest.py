import gc
import importlib
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

import ray_experiments
from ray_experiments.cli import parser
from ray_experiments.core.registry import REGISTRY, load_family

TOY_FAMILY_FILE = Path(__file__).parent / "families/toy_family.py"
LOOKUP = """
def lookup(
    run, *, level=0.0, noise=1.0, rows=4, slope=1, kind="plain", net=(8,), flag=False, cap=None
):
    for row in range(1, rows + 1):
        yield {"return": level + slope * row + noise * run.rng.normal()}
"""

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")
os.environ["WANDB_ERROR_REPORTING"] = "false"
# A Ray that started by itself would lack the product's guards against reaching the network.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(obj):
    """Mark as slow each case of a test whose id its `slow_except` marker does not list."""
    items = yield
    if isinstance(items, list) and items and (marker := items[0].get_closest_marker("slow_except")):
        if unknown_ids := set(marker.args) - {item.callspec.id for item in items}:
            raise ValueError(f"slow_except: {obj.__name__} has no case with id in {unknown_ids}")
        for item in items:
            if item.callspec.id not in marker.args:
                item.add_marker("slow")
    return items


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection scans every library that the tests import.
    threadpool_limits(1)  # Idle BLAS threads spin on the cores that other xdist workers need.


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton's bindings report their frozen objects as leaks at exit.


@pytest.fixture(scope="module")
def ray_session():
    """A real Ray with two CPUs, which `run` and plain Tuners then use."""
    with ray_experiments.local_ray(cpus=2):
        yield


@pytest.fixture
def without_ray(monkeypatch):
    """Make `auto` select the inline engine, and return the list of the batches that it starts."""
    from ray_experiments.execution import engines
    from ray_experiments.execution.trial_runner import TrialRunner

    run_batches, start_batch = [], TrialRunner.start_batch

    def record_and_start_batch(runner, run_batch):
        run_batches.append(run_batch)
        return start_batch(runner, run_batch)

    def should_run_inline(run_batches, plan, estimator, options, inline_seconds=0):
        return options.engine != "ray"

    monkeypatch.setattr(TrialRunner, "start_batch", record_and_start_batch)
    monkeypatch.setattr(engines, "should_run_inline", should_run_inline)
    return run_batches


@pytest.fixture(scope="module")
def toy_family():
    """The toy family's module, which is registered here and importable in child processes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(TOY_FAMILY_FILE.parent)
        patch.setenv("PYTHONPATH", str(TOY_FAMILY_FILE.parent), prepend=os.pathsep)
        yield importlib.import_module(TOY_FAMILY_FILE.stem)
    del REGISTRY["toy"], sys.modules[TOY_FAMILY_FILE.stem]
    load_family.cache_clear()


@pytest.fixture
def stored(without_ray, tmp_path):
    """A function that runs a study without Ray, figures or W&B, and returns its Results."""

    def run_study(study, out=tmp_path / "results", **options):
        return ray_experiments.run(study, out, **{"wandb": "off", "figures": False} | options)

    return run_study


@pytest.fixture
def td(stored):
    """A function that stores a small Collision study."""

    def run_study(algorithms, *out, **config):
        study = {"name": "small", "task": "collision", "runs": 5, "steps": 500}
        return stored(study | {"algorithms": algorithms} | config, *out)

    return run_study


@pytest.fixture
def store_lookup_study(stored, tmp_path):
    """Store a study of a function whose mean return is its `level` plus 2.5."""
    path = tmp_path / "lookup.py"
    path.write_text(LOOKUP)

    def run_study(algorithms, **config):
        functions = dict.fromkeys(algorithms, f"{path}:lookup")
        study = {"name": "own", "runs": 5, "functions": functions, "algorithms": algorithms}
        return stored(study | config)

    return run_study


@pytest.fixture
def no_figures(monkeypatch):
    """Reports leave out the matplotlib figures, which take most of their time."""
    monkeypatch.setattr("ray_experiments.reporting.report.get_report_images", lambda *_: [])


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def rlsweep(capsys, monkeypatch, tmp_path):
    """The command, in this process and in an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def run_command(*argv):
        logger, handler = logging.getLogger("ray_experiments"), logging.StreamHandler()
        logger.addHandler(handler)
        try:
            status = parser.execute_command([str(argument) for argument in argv])
        except SystemExit as stop:
            status = stop.code
        finally:
            logger.removeHandler(handler)
        return CommandResult(status, *capsys.readouterr())

    return run_command


def wait_until(condition, seconds):
    """Return whether `condition` became true within `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


class MarkedProcess(subprocess.Popen):
    """A process whose descendants all inherit a marker variable and a private TMPDIR.

    Other Ray sessions may be running, so processes are never looked up by name alone.
    """

    def __init__(self, argv, directory, temp_directory, variables):
        self.marker = uuid.uuid4().hex
        # SPT_NOENV keeps the marker visible in processes that set their title, as Ray's do.
        markers = {"TEST_MARK": self.marker, "SPT_NOENV": "1", "TMPDIR": str(temp_directory)}
        environment = os.environ | markers | variables
        self.temp_directory = Path(environment["TMPDIR"])
        # Files, since a process that is left behind would hold a pipe open.
        self._out, self._err = (
            temp_directory.parent / f"{self.marker}.{name}" for name in ("out", "err")
        )
        with self._out.open("w") as out, self._err.open("w") as err:
            super().__init__(
                [str(argument) for argument in argv],
                cwd=directory,
                env={name: value for name, value in environment.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    @property
    def messages(self):
        """The lines of stderr, other than progress and the paths of outputs."""
        routine = re.compile(r"\S+: \d+%|(Figures|Report|W&B): ")
        return [line for line in self.err.splitlines() if not routine.match(line)]

    def wait_for(self, condition, seconds=120):
        wait_until(lambda: condition() or self.poll() is not None, seconds)
        assert condition(), self.err

    def list_processes(self):
        """Return the live processes that have the marker."""
        matches = []
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.environ().get("TEST_MARK") == self.marker:
                    matches.append(process)
        return matches

    def find_processes(self, prefix):
        """Return its processes whose program name starts with `prefix`."""
        matches = []
        for process in self.list_processes():
            with suppress(psutil.Error, IndexError):
                if Path(process.cmdline()[0]).name.startswith(prefix):
                    matches.append(process)
        return matches

    def send_group_signal(self, signal_number):
        """Terminals and `timeout` signal the whole process group."""
        os.killpg(self.pid, signal_number)

    def wait_for_no_process(self, seconds):
        wait_until(lambda: not self.list_processes(), seconds)
        assert [process.cmdline() for process in self.list_processes()] == []

    def wait_for_process_count(self, count, seconds=30):
        assert wait_until(lambda: len(self.list_processes()) == count, seconds), (
            self.list_processes()
        )

    def find_leaks(self, timeout=0, ignored=()):
        """Return its processes and temporary files that remain after `timeout` seconds."""

        def list_leaks():
            matches = [*self.list_processes(), *self.temp_directory.iterdir()]
            return [leak for leak in matches if leak not in ignored]

        wait_until(lambda: not list_leaks(), timeout)
        return list_leaks()


@pytest.fixture
def launch(tmp_path):
    """A function that starts any program as a MarkedProcess. A variable that is None is unset."""
    commands = []
    # TMPDIR is short, or Ray's sockets would go elsewhere.
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as parent:
        temp_directory = Path(parent) / "tmp"
        temp_directory.mkdir()

        def start_process(*argv, **variables):
            commands.append(MarkedProcess(argv, tmp_path, temp_directory, variables))
            return commands[-1]

        yield start_process
        for command in commands:
            for process in command.list_processes():
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
            command.wait()


@pytest.fixture
def python(launch):
    """A function that starts Python source code in a new process."""
    return lambda program, **variables: launch(sys.executable, "-uc", program, **variables)


@pytest.fixture
def command(launch):
    """A function that starts the rlsweep command in a new process."""
    return lambda *argv, **variables: launch(
        sys.executable, "-m", "ray_experiments", *argv, **variables
    )


@pytest.fixture(scope="session")
def checkpoint_benchmark():
    """The module benchmarks.checkpoints, which is in the repository but not in the package."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1])
        return importlib.import_module("benchmarks.checkpoints")
