"""The TD trainable in an ordinary Tuner, one instance a trial."""

from pathlib import Path

from ray import tune

import ray_experiments


def main():
    tuner = tune.Tuner(
        ray_experiments.TDTrainable,
        param_space={
            "task": "collision",
            "algorithm": "GTD",
            "alpha": tune.grid_search([2**-10, 2**-8, 2**-6]),
            "lmbda": tune.grid_search([0, 0.9]),
            "eta": 4,
        },
        # Without reuse_actors, each trial starts a process, which takes far longer than it runs.
        tune_config=tune.TuneConfig(metric="auc", mode="min", reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(Path("results/tune").absolute()), verbose=0),
    )
    return tuner.fit().get_best_result()


if __name__ == "__main__":
    with ray_experiments.local_ray():  # A bare ray.init() works too, but listens on the network.
        best = main()
    print(best.config, best.metrics["auc"])
