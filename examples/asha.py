"""Early stopping with Tune's ASHA, on the InvertedPendulum search.

Which trials are stopped depends on timing, so this uses a plain Tuner and not the store.
"""

from pathlib import Path

from ray import tune
from ray.tune.schedulers import ASHAScheduler

import ray_experiments


def main(study="inverted-pendulum", iterations=100):
    space = ray_experiments.param_space(study) | {"iterations": iterations, "rollout_actors": 0}
    scheduler = ASHAScheduler(max_t=iterations, grace_period=iterations // 5, reduction_factor=2)
    tuner = tune.Tuner(
        ray_experiments.PGTrainable,
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="auc", mode="max", scheduler=scheduler, reuse_actors=True
        ),
        run_config=tune.RunConfig(storage_path=str(Path("results/tune").absolute()), verbose=0),
    )
    return tuner.fit()


if __name__ == "__main__":
    with ray_experiments.local_ray():
        trials = main()
    best = trials.get_best_result()
    print(best.config["instance"], "run", best.config["run"], "auc", best.metrics["auc"])
    for column in ("training_iteration", "TimestepsSoFar"):
        print(f"{column}: {sum(trial.metrics[column] for trial in trials):,} in all")
