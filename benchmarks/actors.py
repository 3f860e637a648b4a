"""One HalfCheetah run through the command, with and without rollout actors."""

import tempfile
from pathlib import Path

from benchmarks.measuring import BARE, RLSWEEP, measure_command, print_row
from ray_experiments import load

ARGUMENTS = "pg HalfCheetah-v4 -n 40 -b 50000 -lr 0.02 -ep 150 --discount 0.9 -s 32 -rtg -bl"


def main(directory: Path) -> None:
    costs, logs = {}, {}
    for actors in (0, 2):
        flags = ["--rollout-actors", str(actors), "--cpus", str(actors or 1), "--out", str(actors)]
        costs[actors] = measure_command([*RLSWEEP, *ARGUMENTS.split(), *flags, *BARE], directory)
        logs[actors] = load(directory / str(actors)).curves()
    assert logs[0]["AverageReturn"].tolist() == logs[2]["AverageReturn"].tolist()
    single_rate, actor_rate = (
        log["TimestepsSoFar"].iloc[-1] / log["Time"].iloc[-1] for log in logs.values()
    )
    label = f"HalfCheetah, 2 actors: {actor_rate:,.0f} steps/s; one core: {single_rate:,.0f}"
    print_row(label, actor_rate / single_rate, "×", minimum=1.7)
    print_row("  from start to exit, for 40 iterations", costs[0].seconds / costs[2].seconds, "×")
    for actors, cost in costs.items():
        trial_gigabytes = cost.all_gigabytes - cost.driver_gigabytes
        print_row(
            f"  memory at batch 50,000, {actors} actors, Ray's daemons included",
            trial_gigabytes,
            "GB",
            maximum=1,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory))
