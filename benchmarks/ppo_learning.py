"""Whether Stable-Baselines3's PPO learns faster than ours, over ten seeds at equal settings.

The published returns are checked by the built-in studies `ppo-*`.
"""

import tempfile

import numpy as np
from scipy import stats

import ray_experiments
from benchmarks.ppo_rivals import create_sb3_model
from ray_experiments.algos.ppo.config import PPOConfig

RUNS = 10
CHECKS = {  # iterations, parameters
    "CartPole-v1": (20, {"n_envs": 8, "batch_size": 2048, "minibatch_size": 64}),
    "Pendulum-v1": (
        25,
        {"n_envs": 4, "batch_size": 4096, "minibatch_size": 64, "discount": 0.9}
        | {"learning_rate": 0.001},
    ),
}


def compute_aucs(env_id: str) -> np.ndarray:
    iterations, parameters = CHECKS[env_id]
    study = {"env": env_id, "iterations": iterations, "runs": RUNS}
    with tempfile.TemporaryDirectory() as directory:
        results = ray_experiments.run(
            study | {"algorithms": {"PPO": parameters}}, out=directory, figures=False, wandb="off"
        )
        return results.runs["auc"].to_numpy()


def compute_sb3_auc(env_id: str, run: int) -> float:
    """Return the mean, over iterations, of the mean return of the episodes that ended in each."""
    iterations, parameters = CHECKS[env_id]
    config = PPOConfig(**parameters)
    model = create_sb3_model(env_id, config, seed=1 + 10 * run)
    returns: list[float] = []

    def record_returns(variables: dict, _: dict) -> bool:
        returns.extend(info["episode"]["r"] for info in variables["infos"] if "episode" in info)
        return True

    curve: list[float] = []
    for _ in range(iterations):
        model.learn(config.steps_per_iteration, record_returns, reset_num_timesteps=False)
        curve.append(np.mean(returns) if returns else curve[-1])
        returns.clear()
    return float(np.mean(curve))


def main() -> None:
    for env_id in CHECKS:
        aucs, sb3_aucs = compute_aucs(env_id), [compute_sb3_auc(env_id, run) for run in range(RUNS)]
        low, high = stats.ttest_ind(aucs, sb3_aucs, equal_var=False).confidence_interval()
        print(
            f"{env_id}: auc {np.mean(aucs):.1f} ± {stats.sem(aucs):.1f}, and Stable-Baselines3's "
            f"{np.mean(sb3_aucs):.1f} ± {stats.sem(sb3_aucs):.1f}. The difference is {low:.1f} to "
            f"{high:.1f} (95%). Target not clearly below 0: {'met' if high >= 0 else 'MISSED'}"
        )


if __name__ == "__main__":
    main()
