"""A complete family in one module: noisy gradient ascent on a parabola with its peak at `hill`."""

import numpy as np
from pydantic import BaseModel

from ray_experiments.core.registry import REGISTRY, Registration
from ray_experiments.core.resolution import Resolution, ResolvedAlgorithm
from ray_experiments.core.schema import ConfigModel, Integer, UnitInterval, extract_parameters
from ray_experiments.core.setting import Measure, Setting, compute_setting_key
from ray_experiments.core.work import Worker, WorkerUpdate
from ray_experiments.execution.ray.trainable import InstanceTrainable
from ray_experiments.families.logged_runs import LoggedRunFamily, create_run_outcome


class ToyConfig(ConfigModel):
    hill: float
    moves: Integer = 20


class ClimberParameters(BaseModel):
    rate: UnitInterval = 0.1
    noise: UnitInterval = 0.1


class ToyWorker(Worker):
    def start_batch(self, run_batch, context):
        self.run_batch = run_batch
        self.positions = context.checkpoint["positions"].tolist() if context.checkpoint else [0.0]

    def advance_batch(self):
        run_batch, inputs = self.run_batch, self.run_batch.setting.inputs
        parameters = ClimberParameters(**run_batch.instances[0].parameters)
        step = len(self.positions)
        rng = np.random.default_rng([inputs["seed"], run_batch.runs.start, run_batch.fresh, step])
        gradient = inputs["hill"] - self.positions[-1] + parameters.noise * rng.normal()
        self.positions.append(self.positions[-1] + parameters.rate * gradient)

        heights = -((inputs["hill"] - np.array(self.positions[1:])) ** 2)
        scores = {"auc": heights.mean(), "final": heights[-1]}
        if step < inputs["moves"]:
            return WorkerUpdate(progress=step / inputs["moves"], metrics=scores)
        log = {"step": np.arange(1, step + 1), "height": heights}
        return WorkerUpdate(metrics=scores, outcome=create_run_outcome(**scores, arrays=log))

    def get_checkpoint(self):
        return {"positions": np.array(self.positions)}


class ToyFamily(LoggedRunFamily):
    config_model = ToyConfig
    task_field = "hill"
    length_fields = ("moves",)

    def list_algorithms(self, config):
        return ["Climber"]

    def resolve(self, config, request):
        inputs = config.model_dump() | {"seed": request.common.seed or 0}
        inputs["version"] = self.results_version
        setting = Setting(
            key=compute_setting_key("toy", "Climber", inputs),
            kind="toy",
            algorithm="Climber",
            inputs=inputs,
            measure=Measure(name="height", higher_is_better=True),
            task=f"hill at {config.hill:g}",
            length=f"{config.moves} moves",
        )
        climber = ResolvedAlgorithm(setting, extract_parameters(ClimberParameters))
        return Resolution({"Climber": climber}, runs=request.common.runs or 1)

    def create_worker(self):
        return ToyWorker()


class ToyTrainable(InstanceTrainable):
    FAMILY_NAME = "toy"


REGISTRY["toy"] = Registration(f"{__name__}:ToyFamily", study_keys=("hill",))
