"""Refuses runs that cannot fit in this host's memory, alone or beside the concurrent runs."""

import heapq
from collections.abc import Iterable
from itertools import accumulate

from rich.filesize import decimal

from ray_experiments.core.family import SupportsMemoryEstimate
from ray_experiments.core.host import get_memory_limit
from ray_experiments.core.registry import get_family
from ray_experiments.core.work import RunBatch
from ray_experiments.errors import InputError


def check_memory(run_batches: Iterable[RunBatch], cpu_count: int) -> None:
    """Raise InputError if the largest runs that `cpu_count` CPUs compute at once do not fit."""
    runs = [
        (family.estimate_memory_bytes(batch.setting, instance), batch.setting, family)
        for batch in run_batches
        if isinstance(family := get_family(batch.setting.kind), SupportsMemoryEstimate)
        for instance in batch.instances
        for _ in batch.runs[:cpu_count]
    ]
    if not runs:
        return
    concurrency = max(1, int(cpu_count / min(setting.resources.cpus for _, setting, _ in runs)))
    largest_runs = heapq.nlargest(concurrency, runs, key=lambda run: run[0])
    totals, limit = list(accumulate(run[0] for run in largest_runs)), get_memory_limit()
    if totals[-1] <= limit:
        return
    _, setting, family = largest_runs[0]
    message = (
        f"a run of {setting.algorithm} on {setting.task} needs {decimal(totals[0])} of memory, "
    )
    if totals[0] > limit:
        raise InputError(f"{message}but this machine has {decimal(limit)}. {family.memory_advice}.")
    max_run_count = sum(total <= limit for total in totals)
    raise InputError(
        f"{message}and {len(totals)} runs at once need {decimal(totals[-1])}, but this machine has "
        f"{decimal(limit)}. {family.memory_advice}, or use --cpus {max_run_count}."
    )
