"""What a race saves and loses, beside the full grid, one run of each setting, and Optuna.

python -m benchmarks.races [td|ppo] [FIRST_SEED [SEEDS]]

Each method selects a winner, and all the winners then get the same fresh seeds. The methods share a
results directory, so a run that two of them need is computed once. Optuna's own time grows with
the square of its samples, so `td` takes an hour.
"""

import sys
import tempfile

import pandas as pd
from scipy import stats

import ray_experiments as rx

FRESH_RUNS = 30
PPO_SHAPE = {"n_envs": 4, "batch_size": 512, "minibatch_size": 128}
# Each has a study with a grid, and the same ranges as a search would be given them.
CASES = {
    "td": (
        {"extends": "collision", "algorithms": ["GTD"]},
        {"alpha": {"log2": [-18, 0]}, "lmbda": {"uniform": [0, 1]}, "eta": {"log2": [-6, 8]}},
    ),
    "ppo": (
        {
            "env": "CartPole-v1",
            "runs": 9,
            "total_steps": 20_480,
            "algorithms": {
                "PPO": PPO_SHAPE
                | {
                    "epochs": 4,
                    "learning_rate": {"log2": [-13, -5]},
                    "gae_lambda": [0.5, 0.8, 0.95, 1],
                    "clip": [0.1, 0.2, 0.4],
                }
            },
        },
        {
            "learning_rate": {"log2": [-13, -5]},
            "gae_lambda": {"uniform": [0.5, 1]},
            "clip": {"log_uniform": [0.1, 0.4]},
        },
    ),
}


def compare_methods(study: dict, ranges: dict, seed: int) -> list[dict]:
    """Return each method's share of the full grid's runs, and its winner's score on fresh seeds."""
    with tempfile.TemporaryDirectory() as directory:

        def run(**config: object) -> rx.Results:
            options = {"engine": "inline", "wandb": "off", "figures": False, "rerun": False}
            # PPO's run i has the seed SEED + 10 i, so the seeds 0 to 9 share no run.
            return rx.run(study, directory, seed=seed, **options | config)

        results_by_method = {
            "full grid": run(),
            "race": run(race=True),
            "one run each": run(runs=1),
        }
        search = {"method": "optuna", "samples": len(results_by_method["race"].runs)}
        results_by_method["Optuna, one run each"] = run(runs=1, search=search, override=ranges)

        rows = []
        for method, results in results_by_method.items():
            winner = results.planned[results.best.index[0]][1].parameters
            fresh = run(override=winner, rerun=FRESH_RUNS).best["fresh_auc"].item()
            share = len(results.runs) / len(results_by_method["full grid"].runs)
            rows.append({"method": method, "seed": seed, "share of runs": share, "auc": fresh})
        return rows


def summarize_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Return means over the seeds, and each method's paired difference from the full grid."""
    table = rows.groupby("method", sort=False)[["share of runs", "auc"]].mean()
    scores = rows.pivot(index="seed", columns="method", values="auc")
    differences = scores.sub(scores["full grid"], axis=0)
    table["minus full grid"] = differences.mean()
    table["± (95%)"] = differences.sem() * stats.t.ppf(0.975, len(scores) - 1)
    return table


def main(names: list[str], first_seed: int = 0, seeds: int = 10) -> None:
    for name in names:
        rows = []
        for seed in range(first_seed, first_seed + seeds):
            rows += compare_methods(*CASES[name], seed)
            print(name, *rows[-4:], sep="\n  ", flush=True)
        print(summarize_rows(pd.DataFrame(rows)).to_string())


if __name__ == "__main__":
    main(sys.argv[1:2] or list(CASES), *map(int, sys.argv[2:]))
