"""How good a winner each search method finds with equal environment steps, on fresh seeds.

    python -m benchmarks.search_quality synthetic
    python -m benchmarks.search_quality tables arlbench.npz
    python -m benchmarks.search_quality live --cache live.jsonl

It measures returns, not time. With `--cache`, it can be interrupted and continued.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from threadpoolctl import threadpool_limits

from benchmarks.search_methods import RIVALS, Problem, find_winners, run_rlsweep
from benchmarks.search_problems import LIVE_TASKS, LiveProblem, SyntheticProblem, TableProblem

DEFAULT = "rlsweep"
VARIANTS = {DEFAULT: {}, "rlsweep, early_stopping: false": {"early_stopping": False}}

type Problems = dict[str, Callable[[int], Problem]]


def create_problems(suite: str, table_path: Path | None) -> Problems:
    if suite == "tables":
        return {name: partial(TableProblem, table) for name, table in np.load(table_path).items()}
    if suite == "live":
        return {f"{task.algorithm} {task.env}": partial(LiveProblem, task) for task in LIVE_TASKS}
    return {
        "low noise": partial(SyntheticProblem, 0.03, False),
        "high noise": partial(SyntheticProblem, 0.25, False),
        "slow starts": partial(SyntheticProblem, 0.1, True),
    }


def measure_scores(
    create_problem: Callable[[int], Problem], method: str, budgets: Sequence[int], seed: int
) -> dict[int, float]:
    """Return the winner's score at each budget. A rival also gets twice the largest."""
    if method in RIVALS:
        problem, budgets = create_problem(seed), [*budgets, 2 * budgets[-1]]
        winners = find_winners(RIVALS[method](problem, seed), budgets)
        return dict(zip(budgets, map(problem.score_winner, winners), strict=True))
    scores = {}
    for budget in budgets if method == DEFAULT else budgets[-1:]:
        problem = create_problem(seed)
        scores[budget] = problem.score_winner(
            run_rlsweep(problem, budget, seed, **VARIANTS[method])
        )
    return scores


def format_interval(scores: pd.Series) -> str:
    """Format the mean over problems, with a 95% interval. The index is problem and seed."""
    by_problem = scores.dropna().groupby("problem")
    stderr = np.sqrt((by_problem.sem() ** 2).sum(skipna=False)) / by_problem.ngroups
    half_width = stats.t.ppf(0.975, scores.count() - by_problem.ngroups) * stderr
    mean = f"{by_problem.mean().mean():.2f}"
    return mean if np.isnan(half_width) else f"{mean} ± {half_width:.2f}"


def print_tables(rows: pd.DataFrame) -> None:
    table = rows.pivot_table("score", ["problem", "seed"], ["method", "budget"], sort=False)
    print(table.apply(format_interval).unstack().fillna("").to_string(), end="\n\n")
    if DEFAULT not in table:
        return
    differences = {}
    for budget, scores in table[DEFAULT].items():
        for label, rival_budget in (("equal", budget), ("twice the", 2 * budget)):
            rivals = table.xs(rival_budget, axis=1, level="budget").filter(RIVALS)
            name = f"{budget} less the best rival with {label} budget"
            differences[name] = scores - rivals[rivals.mean().idxmax()]
    for variant in table.columns.unique("method").intersection(list(VARIANTS)[1:]):
        for budget, scores in table[variant].items():
            differences[f"{budget} less {variant}"] = table[DEFAULT][budget] - scores
    for name, difference in differences.items():
        print(f"{DEFAULT} at {name}: {format_interval(difference)}")
        for problem, part in difference.groupby("problem", sort=False):
            print(f"    {problem:<28}{format_interval(part)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", nargs="?", choices=("synthetic", "tables", "live"))
    parser.add_argument("table_path", nargs="?", type=Path, help="an .npz of learning curves")
    parser.add_argument("--budgets", nargs="+", type=int, default=[16, 32])
    parser.add_argument("--seeds", type=int, default=8, help="searches for each problem")
    parser.add_argument("--methods", nargs="+", default=[*VARIANTS, *RIVALS])
    parser.add_argument("--cache", type=Path, help="a JSON Lines file of one suite's scores")
    arguments = parser.parse_args()
    problems, rows = create_problems(arguments.suite, arguments.table_path), []
    if arguments.cache and arguments.cache.exists():
        rows = [json.loads(line) for line in arguments.cache.read_text().splitlines()]
    cached = {(row["problem"], row["method"], row["seed"]) for row in rows}
    for seed in range(arguments.seeds):
        for name, create_problem in problems.items():
            for method in arguments.methods:
                if (name, method, seed) in cached:
                    continue
                scores = measure_scores(create_problem, method, arguments.budgets, seed)
                identity = {"problem": name, "method": method, "seed": seed}
                new_rows = [identity | {"budget": key, "score": scores[key]} for key in scores]
                rows += new_rows
                if arguments.cache:
                    with arguments.cache.open("a") as file:
                        file.write("".join(json.dumps(row) + "\n" for row in new_rows))
    print_tables(pd.DataFrame(rows).query(f"seed < {arguments.seeds}"))


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
