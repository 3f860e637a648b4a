"""Timing whole commands, and printing figures beside their targets."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

RLSWEEP = [sys.executable, "-m", "ray_experiments"]
BARE = ["--no-figures", "--wandb", "off"]


class Cost(NamedTuple):
    seconds: float
    all_gigabytes: float  # the peak over all processes, with shared pages counted once
    driver_gigabytes: float


def print_row(
    label: str,
    value: float,
    unit: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
) -> None:
    verdict = ""
    if minimum is not None:
        verdict = f"target at least {minimum:g}: {'met' if value >= minimum else 'MISSED'}"
    if maximum is not None:
        verdict = f"target at most {maximum:g}: {'met' if value <= maximum else 'MISSED'}"
    formatted = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    print(f"{label:<68}{formatted:>10} {unit:<8}{verdict}", flush=True)


def measure_min_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    """Seconds, after one call to warm up."""
    function()
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def measure_command(argv: list[str], directory: str | Path, **variables: str) -> Cost:
    """From start to exit. Memory is sampled every two seconds, so as not to slow it."""
    start, peaks = time.perf_counter(), [(0, 0)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(argv, cwd=directory, env=os.environ | variables, **quiet)
    while True:
        with suppress(psutil.TimeoutExpired):
            status = process.wait(timeout=2)
            break
        with suppress(psutil.Error):
            sizes = [member.memory_full_info().pss for member in [process, *process.children(True)]]
            peaks.append((sum(sizes), sizes[0]))
    seconds = time.perf_counter() - start
    if status:
        raise subprocess.CalledProcessError(status, argv)
    return Cost(seconds, *(max(column) / 1e9 for column in zip(*peaks, strict=True)))
