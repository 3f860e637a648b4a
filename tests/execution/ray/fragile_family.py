"""The toy family, with workers that misbehave in run 1 as the files in $FAULTS tell them to.

Each file is named for a fault, and holds the number of times that it is still to happen.
"""

import os
import signal
import time
from pathlib import Path

import numpy as np
from toy_family import ToyFamily, ToyWorker

from ray_experiments.core.registry import REGISTRY, Registration
from ray_experiments.execution import trial_runner


def consume_fault(fault):
    path = Path(os.environ["FAULTS"], fault)
    if not path.exists() or path.read_text() == "0":
        return False
    path.write_text(str(int(path.read_text()) - 1))
    return True


class FragileWorker(ToyWorker):
    def start_batch(self, run_batch, context):
        super().start_batch(run_batch, context)
        self.initial_length = len(self.positions)
        with Path(os.environ["FAULTS"], "starts").open("a") as file:
            print(run_batch.runs.start, os.getpid(), file=file)

    def advance_batch(self):
        if self.run_batch.runs.start != 1:
            update = super().advance_batch()
            if update.outcome and Path(os.environ["FAULTS"], "large").exists():
                update.outcome.arrays["padding"] = np.zeros((1, 100_000))
            return update
        if consume_fault("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if consume_fault("kill raylet"):
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(60)
        if consume_fault("hang"):
            time.sleep(10)
        if consume_fault("interrupt"):
            os.kill(int(os.environ["DRIVER"]), signal.SIGINT)
            time.sleep(60)
        if len(self.positions) > self.initial_length and consume_fault("die after a checkpoint"):
            os.kill(os.getpid(), signal.SIGKILL)
        if Path(os.environ["FAULTS"], "die after a checkpoint").exists():
            trial_runner.CHECKPOINT_SECONDS = 0
            time.sleep(1.1)  # so that a report is due
        return super().advance_batch()


class FragileFamily(ToyFamily):
    def create_worker(self):
        return FragileWorker()


REGISTRY["toy"] = Registration(f"{__name__}:FragileFamily", study_keys=("hill",))
