"""Runs the tests that launch kernels under Triton's interpreter, in subprocesses."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

DIRECTORY = Path(__file__).parent


def run_pytest(*arguments):
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("markers", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_kernels_and_studies_pass_under_the_interpreter(markers):
    run_pytest(DIRECTORY / "kernels", DIRECTORY / "studies", "-m", markers)


@pytest.mark.slow
def test_the_family_keeps_the_contract_under_the_interpreter():
    run_pytest(DIRECTORY.parent / "families/test_contract.py", "-k", "gpu_ppo")
