"""Whether Stable-Baselines3's DQN and SAC learn more than ours, over ten seeds at equal settings.

The score is the final policy's mean return in 20 episodes, with its most likely actions.
Stable-Baselines3 needs about an hour, so its scores are kept in DIRECTORY, with our results:

    python -m benchmarks.off_policy_learning [DIRECTORY [STUDY...]]
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import ray_experiments
from ray_experiments.config.loader import BUILT_IN_STUDIES, parse_yaml_file

EPISODE_COUNT = 20
# Each built-in study's changes. Smaller networks save Stable-Baselines3 about two hours.
OVERRIDES: dict[str, dict[str, Any]] = {
    "dqn-cartpole": {},
    "dqn-mountain-car": {"size": 64},
    "dqn-acrobot": {"size": 64},
    "sac-pendulum": {"size": 64},
}
SB3_NAMES = {
    "discount": "gamma",
    "train_frequency": "train_freq",
    "final_epsilon": "exploration_final_eps",
}


def compute_scores(name: str, directory: Path) -> np.ndarray:
    results = ray_experiments.run(
        name, directory / name, override=OVERRIDES[name], figures=False, wandb="off"
    )
    return results.evaluate(episodes=EPISODE_COUNT).groupby("run")["return"].mean().to_numpy()


def compute_sb3_score(name: str, run: int) -> float:
    import stable_baselines3
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    study = parse_yaml_file(BUILT_IN_STUDIES[name])
    [(algorithm, parameters)] = study["algorithms"].items()
    parameters |= OVERRIDES[name]
    arguments = {SB3_NAMES.get(key, key): value for key, value in parameters.items()}
    policy = {"net_arch": [arguments.pop("size")] * 2, "optimizer_kwargs": {"fused": True}}
    model = getattr(stable_baselines3, algorithm)(
        "MlpPolicy", study["env"], policy_kwargs=policy, seed=run, device="cpu", **arguments
    )
    model.learn(study["total_steps"])
    env = make_vec_env(study["env"], seed=10_000 + run)
    return float(np.mean(evaluate_policy(model, env, EPISODE_COUNT)[0]))


def load_sb3_score(name: str, run: int, directory: Path) -> float:
    path = directory / f"{name}-{run}.json"
    if not path.exists():
        path.write_text(json.dumps(compute_sb3_score(name, run)))
    return json.loads(path.read_text())


def main(directory: str = "results/off-policy-learning", *names: str) -> None:
    for name in names or OVERRIDES:
        scores = compute_scores(name, Path(directory))
        sb3_scores = [load_sb3_score(name, run, Path(directory)) for run in range(len(scores))]
        low, high = stats.ttest_ind(scores, sb3_scores, equal_var=False).confidence_interval()
        print(
            f"{name}: {np.mean(scores):.1f} ± {stats.sem(scores):.1f}, and Stable-Baselines3's "
            f"{np.mean(sb3_scores):.1f} ± {stats.sem(sb3_scores):.1f}. The difference is {low:.1f} "
            f"to {high:.1f} (95%). Target not clearly below 0: {'met' if high >= 0 else 'MISSED'}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
