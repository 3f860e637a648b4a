"""The command of each deep-RL algorithm, such as `rlsweep pg`: one study, given by flags."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from typing import cast

from ray_experiments import runner
from ray_experiments.cli import flags, run
from ray_experiments.config.resolver import count_fresh_runs
from ray_experiments.core.plan import Plan
from ray_experiments.core.registry import REGISTRY, get_family
from ray_experiments.errors import EXIT_SUCCESS, InputError, StoreError
from ray_experiments.families.deep_rl.family import DeepRLFamily
from ray_experiments.storage.filesystem import is_results_directory
from ray_experiments.storage.store import Store

# As in the CS294-112 homework
SHORT_FLAGS = {
    "batch_size": ["-b"],
    "learning_rate": ["-lr"],
    "ep_len": ["-ep"],
    "n_layers": ["-l"],
    "size": ["-s"],
}


class DeepRLCommand:
    """The command that is registered as `name`. It has the members of a command's module."""

    def __init__(self, name: str) -> None:
        [family_name] = [key for key, entry in REGISTRY.items() if entry.command == name]
        family = cast(DeepRLFamily, get_family(family_name))
        self._algorithm, self._switches = family.spec.name, family.spec.command.switches
        self._study_name = family.spec.command.study_name or name
        self._parameters = {
            key: value for key, value in family.parameters.items() if key not in self._switches
        }
        self.foreign_flags = family.spec.command.foreign_flags

    def add_flags(self, command: ArgumentParser) -> None:
        add = command.add_argument
        add("env", metavar="ENV", help="a Gymnasium id, or module:Name-v0")
        add(
            "--exp_name",
            default=self._study_name,
            help="commands with one name add up to one study",
        )
        add("--n_iter", "-n", dest="iterations", metavar="N", help="default: 100")
        add("--total_steps", metavar="N", help="stop after this many steps, in place of -n")
        add("--n_experiments", "--runs", "-e", dest="runs", metavar="N", help="default: 1")
        add("--seed", help="run i uses SEED + 10 i (default: 1)")
        add("--eval_every", dest="every", metavar="STEPS", help="log eval_return at this interval")
        add("--eval_episodes", dest="episodes", metavar="N", help="per evaluation (default: 10)")
        add("--score", metavar="METRIC", help="the metric that ranks instances (default: return)")
        add("--goal", choices=["max", "min"], help="which scores are better (default: max)")
        add("--render", action="store_true", help="afterwards, film the best policy")
        flags.add_run_flags(command)
        for name, switch in self._switches.items():
            action = "store_true" if switch.value else "store_false"
            add(*switch.flags, dest=name, action=action, help=switch.help)
        flags.add_parameter_flags(command, self._parameters, SHORT_FLAGS)

    def main(self, arguments: Namespace) -> int:
        """Run the grid of `arguments`, together with the grids of earlier matching commands."""
        grid = flags.get_supplied_axes(arguments, *self._parameters)
        grid |= {name: getattr(arguments, name) for name in self._switches}
        config = {"name": arguments.exp_name, "algorithms": {self._algorithm: grid}}
        config |= flags.get_supplied_values(
            arguments, "env", "iterations", "total_steps", "runs", "seed", "score", "goal"
        )
        if evaluation := flags.get_supplied_values(arguments, "every", "episodes"):
            if "every" not in evaluation:
                raise InputError("--eval_episodes needs --eval_every")
            config["evaluation"] = evaluation
        plan = run.resolve_flag_config(config, arguments)
        [(plan, directory)] = runner.assign_directories([plan], arguments.out)
        plan = _merge_earlier_grids(plan, directory)

        finished, exit_status = run.execute_studies([(plan, directory)], arguments)
        if arguments.render and finished and exit_status == EXIT_SUCCESS:
            from ray_experiments.cli.results import record_video  # It imports the video libraries.

            record_video(finished[0], finished[0].instances, run=0, path=directory / "watch.gif")
        return exit_status


def _merge_earlier_grids(plan: Plan, directory: Path) -> Plan:
    """Add the grids of the plan stored in `directory`, if it differs only in its grids."""
    earlier = None
    with suppress(StoreError):  # A damaged study.json is replaced by this command's.
        earlier = Store(directory).read_plan() if is_results_directory(directory) else None
    if earlier is None or plan.search or _get_identity(earlier) != _get_identity(plan):
        return plan
    sweeps = []
    for old, new in zip(earlier.sweeps, plan.sweeps, strict=True):
        merged = new.replace(
            grids=_merge_grids(old.grids, new.grids),
            bounds=old.bounds | new.bounds,
            descriptions=old.descriptions | new.descriptions,
        )
        rerun_count = count_fresh_runs(merged, plan.study.get("rerun"), None, plan.runs)
        sweeps.append(merged.replace(fresh_runs=rerun_count))
    algorithms = {
        name: _merge_grids(earlier.study["algorithms"][name], grids)
        for name, grids in plan.study["algorithms"].items()
    }
    return plan.replace(sweeps=sweeps, study=plan.study | {"algorithms": algorithms})


def _merge_grids[T](old: list[T], new: list[T]) -> list[T]:
    return [grid for grid in old if grid not in new] + new


def _get_identity(plan: Plan) -> list[object]:
    """Return what two plans must share for their grids to be merged."""
    return [plan.name, plan.runs, plan.search, [sweep.setting.key for sweep in plan.sweeps]]
