import textwrap
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from ray_experiments.config.loader import load_raw_configs
from ray_experiments.config.resolver import resolve_plan
from ray_experiments.core.registry import get_family
from ray_experiments.core.work import RunBatch, WorkerContext


class RunResult(NamedTuple):
    """How one run ended: `auc` and `log` are None if it failed."""

    auc: float | None
    log: dict | None
    failure: str | None
    output: bytes


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def write_files(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(textwrap.dedent(text))

    return write_files


@pytest.fixture
def resolve():
    """The plan of a study that is given as keys."""
    return lambda **keys: resolve_plan(load_raw_configs(keys)[0])


@pytest.fixture
def work(resolve):
    """Does every run of a study with one worker, in child processes as under Ray."""
    worker = get_family("own_code").create_worker()

    def finish(run_batch, context):
        output = b""
        worker.start_batch(run_batch, context)
        while True:
            update = worker.advance_batch()
            output += update.output
            if update.outcome or update.failure:
                break
        worker.end_batch()
        if update.failure:
            return RunResult(None, None, update.failure, output)
        log = {name: column[0] for name, column in update.outcome.arrays.items()}
        return RunResult(update.outcome.auc.item(), log, None, output)

    def run_all(inline=False, **keys):
        plan, results = resolve(**keys), []
        for sweep in plan.sweeps:
            setting = sweep.setting
            data, objects = plan.data.get(setting.data, {}), plan.objects.get(setting.key)
            for instance in sweep.list_instances():
                for run in range(plan.runs):
                    run_batch = RunBatch(setting, [instance], range(run, run + 1))
                    results.append(
                        finish(run_batch, WorkerContext(data, objects, is_inline=inline))
                    )
        return results

    yield run_all
    worker.close()


@pytest.fixture
def wait_until():
    """Waits until a condition holds, and fails if it does not."""

    def wait(condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(0.02)

    return wait


@pytest.fixture
def has_ended():
    def is_terminated(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return is_terminated
