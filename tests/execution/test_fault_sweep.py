"""Kills and signals at seeded random moments. After each, the same command must finish the study.

RLSWEEP_SWEEP_CASES chooses the cases: a count such as 40, or a range such as 40-80. Each case
takes ten seconds or more, and has the same fault and relative moment whenever it is run.
"""

import itertools
import os
import random
import signal
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest

from ray_experiments import load

pytestmark = pytest.mark.slow

STUDIES = {
    "td": {
        "task": "collision",
        "runs": 50,
        "algorithms": {"GTD": {"alpha": {"log2": [-18, 0]}, "eta": {"log2": [-4, 4]}}},
        "override": {"lmbda": [0, 0.3, 0.6, 0.9]},
    },
    "pg": {
        "env": "CartPole-v1",
        "runs": 2,
        "iterations": 60,
        "algorithms": {"PG": {"batch_size": 3000, "learning_rate": [0.005, 0.02]}},
    },
}
SIGNALS = {"Ctrl-C": signal.SIGINT, "SIGTERM": signal.SIGTERM, "SIGKILL": signal.SIGKILL}
RAY_PROCESSES = {"worker": "ray::", "raylet": "raylet", "GCS": "gcs_server"}
FAULTS = [(engine, fault) for engine in ("ray", "inline") for fault in SIGNALS]
FAULTS += [("ray", fault) for fault in RAY_PROCESSES]
PHASES = ("start-up", "learning", "writing", "figures")
COMBINATIONS = [
    (study, engine, fault, phase)
    for study, (engine, fault), phase in itertools.product(STUDIES, FAULTS, PHASES)
    if not (fault in RAY_PROCESSES and phase == "figures")  # Ray has ended by then.
]
random.Random(0).shuffle(COMBINATIONS)

_references = {}


def generate_cases():
    first, _, last = os.environ.get("RLSWEEP_SWEEP_CASES", str(len(COMBINATIONS))).rpartition("-")
    for number in range(int(first or 0), int(last)):
        combination = COMBINATIONS[number % len(COMBINATIONS)]
        yield pytest.param(number, *combination, id="-".join([str(number), *combination]))


def has_sigterm_handler(process):
    """Until Python has loaded a program's first lines, no program can handle a signal."""
    with open(f"/proc/{process.pid}/status") as lines:  # noqa: PTH123
        [caught] = [line.split()[1] for line in lines if line.startswith("SigCgt")]
    return int(caught, 16) >> (signal.SIGTERM - 1) & 1


def has_stored(out):
    return any(out.glob("scores/*.parquet")) or any(out.glob("progress/[!.]*"))


def is_writing(out):
    return any(out.glob("*/.*.unfinished"))


def has_table(process):
    return bool(process.out)


def measure_wait(process, condition, pause=0.01):
    """Return the seconds until the condition holds or the command has ended."""
    began = time.monotonic()
    while process.poll() is None and not condition():
        assert time.monotonic() - began < 300, process.err
        time.sleep(pause)
    return time.monotonic() - began


def run_uninterrupted(start, out):
    """Return the scores of a run with no fault, and the length of each of its phases."""
    process = start(out)
    seconds = {"start-up": measure_wait(process, lambda: has_stored(out))}
    seconds["learning"] = measure_wait(process, lambda: has_table(process))
    seconds["figures"] = measure_wait(process, lambda: False)
    assert process.returncode == 0, process.err
    return load(out).runs, seconds


def wait_for_injection_time(process, out, phase, fraction, seconds):
    measure_wait(process, lambda: has_sigterm_handler(process), pause=0.001)
    if phase == "figures":
        measure_wait(process, lambda: has_table(process))
    elif phase != "start-up":
        measure_wait(process, lambda: has_stored(out))
    if phase == "writing":
        time.sleep(0.5 * fraction * seconds["learning"])
        measure_wait(process, lambda: is_writing(out), pause=0)
    else:
        time.sleep(fraction * seconds[phase])


def inject_fault(process, fault, rng):
    """Return whether the target process was still alive."""
    if fault in SIGNALS:
        if process.poll() is not None:
            return False
        # The kernel kills one process. Terminals signal the group, and schedulers do either.
        to_group = fault == "Ctrl-C" or rng.random() < 0.5
        (os.killpg if to_group else os.kill)(process.pid, SIGNALS[fault])
        return True
    targets = []

    def find_targets():
        named = process.find_processes(RAY_PROCESSES[fault])
        with suppress(psutil.Error, IndexError):
            targets[:] = [child for child in named if "Agent" not in child.cmdline()[0]]
        return targets

    measure_wait(process, find_targets)
    with suppress(psutil.NoSuchProcess, IndexError):
        rng.choice(targets).kill()
        return True
    return False


@pytest.mark.parametrize(("number", "study", "engine", "fault", "phase"), list(generate_cases()))
def test_fault(number, study, engine, fault, phase, command, tmp_path, record_property):
    def start(out):
        return command("run", "study.yaml", "--out", out, "--engine", engine, "--cpus", 2)

    (tmp_path / "study.yaml").write_text(str(STUDIES[study]))
    if (study, engine) not in _references:
        _references[study, engine] = run_uninterrupted(start, tmp_path / "uninterrupted")
    expected, seconds = _references[study, engine]

    rng, out = random.Random(number), tmp_path / "out"
    process = start(out)
    wait_for_injection_time(process, out, phase, rng.random(), seconds)
    was_injected = inject_fault(process, fault, rng)
    # After a fault in Ray the study may go on, and that takes its usual time.
    status = process.wait(30 if fault in SIGNALS else 30 + 3 * sum(seconds.values()))
    record_property("outcome", f"{engine}, {fault}: {status if was_injected else 'too late'}")

    assert "Traceback" not in process.err + process.out, process.err
    if status == 0:  # Either it recovered, or it had finished all but Python's own exit.
        assert (out / "report.html").exists()
        assert "Ray" not in process.out
    elif fault == "SIGKILL":
        assert status == -signal.SIGKILL
    elif fault in SIGNALS:
        assert status == 130, process.err
        assert process.err.endswith("the same command goes on.\n")
    else:
        assert (fault, status) in [("raylet", 1), ("GCS", 1)], process.err
        assert len(process.messages) == 1, process.err
    process.wait_for_no_process(10)
    if fault != "SIGKILL":
        assert process.find_leaks(timeout=2) == []

    if status != 0:
        process = start(out)
        assert process.wait(600) == 0, process.err
        assert "Traceback" not in process.err
        assert process.find_leaks(timeout=2) == []
    pd.testing.assert_frame_equal(load(out).runs, expected, check_exact=True)
    assert (out / "report.html").exists()
    assert not list(out.rglob("*.unfinished"))
