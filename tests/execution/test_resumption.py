"""A race and a study of several tasks end the same after kills, and on any number of cores."""

import pandas as pd
import pytest

from ray_experiments import load

pytestmark = pytest.mark.slow

# Each call adds a byte to `calls`. Calls past RLSWEEP_CALL_LIMIT wait. That name is no input,
# so it changes no key.
FUNCTION = """
import os, time

def climb(run, *, x, y):
    directory = os.environ["DIRECTORY"]
    with open(f"{directory}/calls", "a") as calls:
        calls.write(".")
        number = calls.tell()
    while number > int(os.environ["RLSWEEP_CALL_LIMIT"]):
        time.sleep(0.1)
    time.sleep(0.05)
    peak = {"near": 1, "far": 2}[run.env]
    return -((x - peak) ** 2) - y + run.rng.normal(size=9)[3 * x + y]
"""
OWN_CODE = {
    "env": ["near", "far"],
    "runs": 9,
    "functions": {"climb": "climb.py"},
    "algorithms": {"climb": {"x": [0, 1, 2], "y": [0, 1, 2]}},
}
BUILT_IN = {
    "task": ["collision", "four_rooms"],
    "runs": 27,
    "steps": 20_000,
    "algorithms": {
        "GTD": {"alpha": {"log2": [-12, 0]}, "eta": {"log2": [-4, 4]}, "lmbda": [0, 0.5, 0.9]}
    },
}


@pytest.fixture
def start(command, tmp_path):
    def start_study(study, out, *flags, call_limit=10_000):
        (tmp_path / "study.yaml").write_text(str(study))
        argv = ["run", "study.yaml", "--out", out, "--no-figures", "--wandb", "off", *flags]
        return command(*argv, DIRECTORY=str(tmp_path), RLSWEEP_CALL_LIMIT=str(call_limit))

    return start_study


def finish(process):
    assert process.wait(300) == 0, process.err


def kill(process):
    process.kill()
    process.wait()
    process.wait_for_no_process(10)


def assert_same(directory, other):
    first, second = load(directory), load(other)
    assert len(first.reruns)
    for table in ("runs", "reruns", "best", "across"):
        pd.testing.assert_frame_equal(
            getattr(first, table), getattr(second, table), check_exact=True
        )


@pytest.mark.parametrize("race", [True, False])
def test_own_code_killed_in_every_round(race, start, tmp_path):
    study, calls = OWN_CODE | {"race": race}, tmp_path / "calls"
    (tmp_path / "climb.py").write_text(FUNCTION)
    finish(start(study, "uninterrupted", "--engine", "inline"))
    # The race's rounds have 18, 12 and 12 runs, and the winners' reruns follow.
    total = calls.stat().st_size
    assert len(load(tmp_path / "uninterrupted").runs) == (42 if race else 162)

    calls.write_text("")
    for count, cpus in [(10, 1), (28, 2), (44, 1), (total - 3, 2)]:
        process = start(study, "killed", "--cpus", cpus, call_limit=count)
        process.wait_for(lambda count=count: calls.stat().st_size > count)
        kill(process)
    finish(start(study, "killed", "--cpus", 2))
    assert_same(tmp_path / "uninterrupted", tmp_path / "killed")


@pytest.mark.parametrize("race", [True, False])
def test_built_in_algorithms_killed_and_on_other_cores(race, start, tmp_path):
    study = BUILT_IN | {"race": race}
    finish(start(study, "uninterrupted", "--engine", "inline"))
    for cpus in (1, 2):
        out = tmp_path / f"killed-on-{cpus}"
        flags = ["--engine", "ray", "--cpus", cpus, "--instances-per-trial", 40 // cpus]
        process = start(study, out, *flags)
        process.wait_for(lambda out=out: any(out.glob("scores/*.parquet")))
        kill(process)
        assert len(load(out).runs) < len(load(tmp_path / "uninterrupted").runs)
        finish(start(study, out, "--engine", "ray", "--cpus", cpus))
        assert_same(tmp_path / "uninterrupted", out)
