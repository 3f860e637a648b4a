import pytest

from ray_experiments.execution import scheduler, trial_runner
from ray_experiments.families.deep_rl.worker import DeepRLWorker


@pytest.fixture
def interrupt_at(monkeypatch):
    """Raise KeyboardInterrupt once, before an iteration. Return the computed iterations."""

    def set_interrupt(iteration):
        computed, advance_batch, pending = [], DeepRLWorker.advance_batch, [iteration]

        def advance_or_interrupt(worker):
            if len(worker.run.log) in pending:
                pending.clear()
                raise KeyboardInterrupt
            computed.append(len(worker.run.log))
            return advance_batch(worker)

        monkeypatch.setattr(scheduler, "REPORT_SECONDS", 0)
        monkeypatch.setattr(trial_runner, "CHECKPOINT_SECONDS", 0)
        monkeypatch.setattr(DeepRLWorker, "advance_batch", advance_or_interrupt)
        return computed

    return set_interrupt
