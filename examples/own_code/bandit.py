"""A bandit experiment that Hydra configures. It needs `pip install hydra-core`."""

import json

import hydra
import numpy as np


@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(config):
    rng = np.random.default_rng(config.seed)
    means = rng.normal(size=config.arms)
    estimates = np.zeros(config.arms)
    for step in range(1, config.steps + 1):
        explores = rng.random() < config.agent.epsilon
        arm = rng.integers(config.arms) if explores else estimates.argmax()
        reward = rng.normal(means[arm])
        estimates[arm] += config.agent.step_size * (reward - estimates[arm])
        print(json.dumps({"step": step, "regret": means.max() - means[arm]}))


if __name__ == "__main__":
    main()
