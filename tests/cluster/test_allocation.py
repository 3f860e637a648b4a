"""The job scripts that `rlsweep slurm` writes."""

import re
import shlex
import subprocess
import sys

import pytest

from ray_experiments.cli import flags, parser
from ray_experiments.execution.options import RunOptions

STUDY = ("collision", "--set", "runs=1", "--set", "steps=10", "--set", "algorithms=[TD]")


def test_a_job_script_keeps_users_text_as_text(rlsweep, tmp_path):
    out = tmp_path / "it's $(touch x) 100%"
    job_flags = ("--account", "a b", "--sbatch", "qos=long", "--sbatch=--exclusive", "--cpus", 4)
    result = rlsweep("slurm", *STUDY, "--out", out, *job_flags, "--print")
    lines = result.out.splitlines()
    directives = {shlex.split(line)[1] for line in lines if line.startswith("#SBATCH")}
    assert {"--account=a b", "--qos=long", "--exclusive", "--cpus-per-task=4"} <= directives
    assert f"--output={tmp_path}/it's $(touch x) 100%%/slurm-%j.log" in directives
    echoing = result.out.replace(f"exec {shlex.quote(sys.executable)}", r"printf '%s\n'")
    assert str(out) in subprocess.check_output(["sh", "-c", echoing], text=True).splitlines()
    assert (out / "study.json").is_file() and not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("job_flags", "expected"),
    [
        ([], ["--mem=11G"]),
        (["--mem", "2G"], ["--mem=2G"]),
        (["--mem", "none"], []),
        (["--sbatch", "mem-per-cpu=2G"], ["--mem-per-cpu=2G"]),
        (["--sbatch", "mem-per-gpu=9G"], ["--mem-per-gpu=9G"]),
    ],
)
def test_a_job_asks_for_memory_in_one_way_at_most(rlsweep, job_flags, expected):
    script = rlsweep("slurm", *STUDY, *job_flags, "--print").out
    assert re.findall(r"--mem\S*", script) == expected


def test_a_job_with_a_dependency_still_waits_for_the_directorys_earlier_job(rlsweep):
    script = rlsweep("slurm", *STUDY, "--sbatch", "dependency=afterok:7", "--print").out
    assert "--dependency=singleton,afterok:7" in script


def test_a_job_gets_every_option_of_run(rlsweep):
    run_flags = [
        "--engine",
        "ray",
        "--reuse",
        "--wandb",
        "online",
        "--no-figures",
        "--instances-per-trial",
        "3",
    ]
    command = shlex.split(rlsweep("slurm", *STUDY, *run_flags, "--print").out.splitlines()[-1])
    options = flags.build_options(parser.parse_arguments(command[command.index("run") :]))
    assert options == RunOptions(
        engine="ray", reuse=True, wandb="online", figures=False, instances_per_trial=3
    )


def test_two_ways_of_asking_for_memory_are_rejected(rlsweep):
    result = rlsweep("slurm", *STUDY, "--mem", "8G", "--sbatch", "mem-per-cpu=1G", "--print")
    assert result.status == 2 and "not both" in result.err


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--nodes", "0", "at least 1"),
        ("--cpus", "0", "at least 1"),
        ("--time", "2h", "--time should be like"),
        ("--mem", "16", "a unit"),
        ("--account", "lab\nrm x", "line break"),
        ("--sbatch", "C fast", "long option"),
    ],
)
def test_a_bad_job_is_rejected_before_anything_is_written(rlsweep, tmp_path, flag, value, cause):
    result = rlsweep("slurm", *STUDY, flag, value, "--print")
    assert result.status == 2 and cause in result.err
    assert not list(tmp_path.iterdir())
