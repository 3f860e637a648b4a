"""What evaluation episodes cost, and how long it takes to rank stored runs by another metric.

python -m benchmarks.evaluation [RUNS]
"""

import sys
import tempfile

import ray_experiments as rx
from benchmarks.measuring import measure_min_seconds, print_row
from ray_experiments.algos.common.evaluation import compute_greedy_returns
from ray_experiments.envs.control.factory import EnvDefinition

OPTIONS = {"engine": "inline", "wandb": "off", "figures": False}
EPISODE_COUNT, EPISODE_STEPS = 100, 200


def measure_episodes() -> None:
    with tempfile.TemporaryDirectory() as directory:
        study = {"env": "Pendulum-v1", "total_steps": 4000, "algorithms": ["PPO"]}
        policy = rx.run(study, directory, **OPTIONS).policy()
    definition, seeds = EnvDefinition("Pendulum-v1"), range(EPISODE_COUNT)
    seconds = measure_min_seconds(lambda: compute_greedy_returns(policy, definition, seeds))
    print_row("Evaluation on Pendulum, 2 × 64", EPISODE_COUNT * EPISODE_STEPS / seconds, "steps/s")


def measure_rescoring(run_count: int) -> None:
    parameters = {"batch_size": 32, "minibatch_size": 32, "epochs": 1}
    study = {"env": "CartPole-v1", "iterations": 100, "algorithms": {"PPO": parameters}}
    with tempfile.TemporaryDirectory() as directory:
        for score in ("return", "Entropy"):
            rx.run(study, directory, runs=run_count, score=score, **OPTIONS)
            seconds = measure_min_seconds(lambda: rx.load(directory).instances)
            print_row(f"Load {run_count:,} runs of 100 rows, and score by {score}", seconds, "s")


if __name__ == "__main__":
    measure_episodes()
    measure_rescoring(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
