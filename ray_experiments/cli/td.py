"""`rlsweep td`: a TD study from flags, which are those of the Collision authors' code."""

from argparse import ArgumentParser, Namespace

from ray_experiments import runner
from ray_experiments.cli import flags, run
from ray_experiments.core.schema import extract_parameters
from ray_experiments.families.td import authors
from ray_experiments.families.td.config import TDParameters
from ray_experiments.reporting.outputs import save_values

PARAMETERS = extract_parameters(TDParameters)
SHORT_FLAGS = {
    "alpha": ["-a"],
    "lmbda": ["-l", "--lambda"],
    "eta": ["-et"],
    "beta": ["-b"],
    "zeta": ["-z"],
    "tdrc_beta": ["-tb"],
}


def add_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--algorithm", "-alg", nargs="+", default=["TD"], metavar="NAME", help="default: TD")
    add("--task", "-t", help="default: collision")
    add("--environment", "-e", help="Chain or FourRoomGridWorld; the task implies it")
    add("--num_of_runs", "--runs", "-nr", dest="runs", metavar="N", help="default: 50")
    add("--num_steps", "--steps", "-ns", dest="steps", metavar="N", help="default: the task's")
    add("--seed", help="default: 0")
    add("--sub_sample", "-ss", metavar="N", help="the stride of exported curves")
    add(
        "--rerun",
        "-rrn",
        type=flags.parse_boolean,
        metavar="BOOL",
        help="rerun winners (default: true)",
    )
    add(
        "--save_value_function",
        "-svf",
        type=flags.parse_boolean,
        metavar="BOOL",
        help="also write the best instances' values to values.csv",
    )
    flags.add_parameter_flags(command, PARAMETERS, SHORT_FLAGS)
    flags.add_run_flags(command, "--save_path", "-sp")


def main(arguments: Namespace) -> int:
    config = {
        "name": "td",
        "task": authors.resolve_task_name(arguments.task, arguments.environment),
        "algorithms": arguments.algorithm,
        "override": flags.get_supplied_axes(arguments, *PARAMETERS),
    }
    config |= flags.get_supplied_values(arguments, "runs", "steps", "seed", "sub_sample", "rerun")
    plan = run.resolve_flag_config(config, arguments)
    finished, exit_status = run.execute_studies(
        runner.assign_directories([plan], arguments.out), arguments
    )
    if arguments.save_value_function and finished:
        save_values(finished[0])
    return exit_status
