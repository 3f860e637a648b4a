"""The commands that run studies elsewhere: `submit` on a Ray cluster, and `slurm`."""

import dataclasses
import shlex
import shutil
import sys
from argparse import ArgumentParser, Namespace

from ray_experiments import runner
from ray_experiments.cli import flags
from ray_experiments.cli.run import load_studies
from ray_experiments.cluster import allocation
from ray_experiments.cluster.allocation import (
    SlurmJobRequest,
    format_directives,
    format_job_script,
    submit_job_script,
)
from ray_experiments.cluster.studies import prepare_studies, prepare_study, stage_study
from ray_experiments.cluster.submission import HeadConnection, JobState, Submission
from ray_experiments.core import interrupts
from ray_experiments.errors import EXIT_FAILURE, EXIT_SUCCESS, DirectoryInUseError, InputError
from ray_experiments.execution.options import RunOptions
from ray_experiments.reporting.tables import print_summary
from ray_experiments.results.results import StudyResults
from ray_experiments.storage.store import Store

STILL_RUNNING_MESSAGE = (
    "The results so far have been fetched, and the cluster goes on. The same command attaches "
    "again; with --stop, it ends the job."
)
INCOMPLETE_MESSAGES = {
    JobState.RUNNING: STILL_RUNNING_MESSAGE,
    JobState.INTERRUPTED: STILL_RUNNING_MESSAGE,
    JobState.STOPPED: "The job has stopped. Its results are here; submitting again runs the rest.",
    JobState.FAILED: "The job has failed. Its results are here; submitting again runs the rest.",
    JobState.SUCCEEDED: (
        "rlsweep: the job has ended, but results are missing. A search picks other instances if "
        "the cluster's libraries differ from this machine's."
    ),
}


def add_submit_flags(command: ArgumentParser) -> None:
    command.add_argument("cluster", metavar="CLUSTER.yaml", help="the file given to `ray up`")
    flags.add_study_arguments(command)
    flags.add_study_flags(command)
    flags.add_cpus_flag(command)
    add = command.add_mutually_exclusive_group().add_argument
    add("--detach", action="store_true", help="do not wait: fetch the results so far")
    add("--stop", action="store_true", help="stop these studies, and fetch the results so far")


def submit_studies(arguments: Namespace) -> int:
    """Run studies on a cluster that `ray up` started, and fetch their results."""
    connection, options = HeadConnection(arguments.cluster), flags.build_options(arguments)
    studies = load_studies(arguments)
    incomplete = prepare_studies(studies, options.reuse)
    if incomplete or arguments.stop:
        submission = Submission(connection, studies)
        if arguments.stop:
            state = submission.stop()
        else:
            state = submission.run(incomplete, options, wait=not arguments.detach)
        submission.fetch_results()
        if prepare_studies(studies):
            for _, directory in studies:
                store = Store(directory)  # Its plan has the points that a search has sampled.
                print_summary(StudyResults(store, store.read_plan()))
            print(INCOMPLETE_MESSAGES[state], file=sys.stderr)
            if state is JobState.INTERRUPTED:
                return interrupts.INTERRUPTED
            return EXIT_SUCCESS if arguments.stop or arguments.detach else EXIT_FAILURE
    # Nothing is left to compute, so this only shows the results, draws them and records them.
    runner.run_studies(studies, options, print_summary)
    return EXIT_SUCCESS


def add_slurm_flags(command: ArgumentParser) -> None:
    flags.add_study_arguments(command)
    flags.add_study_flags(command)
    add = command.add_argument_group("the job").add_argument
    add("--nodes", type=int, default=1, metavar="N", help="default: 1")
    add(
        "--cpus",
        dest="cpus_per_node",
        type=int,
        default=8,
        metavar="N",
        help="on each node (default: 8)",
    )
    add("--mem", metavar="SIZE", help="on each node: 16G, or none (default: 3G, and 1G a CPU)")
    add("--time", default="3:00:00", metavar="LIMIT", help="as Slurm takes it (default: 3:00:00)")
    add("--account", metavar="NAME", help="default: the site's")
    add("--partition", metavar="NAME", help="default: the site's")
    add(
        "--sbatch",
        action="append",
        default=[],
        metavar="OPTION",
        help="any other option of sbatch, as in --sbatch qos=long or --sbatch exclusive",
    )
    add("--print", action="store_true", help="print the job's script, and do not submit it")


def submit_slurm_job(arguments: Namespace) -> int:
    """Run what is missing of the studies as a Slurm job."""
    options = flags.build_options(arguments)
    studies = [(plan, directory.absolute()) for plan, directory in load_studies(arguments)]
    directories = [directory for _, directory in studies]
    directives = format_directives(_build_job_request(arguments), directories[0])
    if not arguments.print and not shutil.which("sbatch"):
        raise InputError("there is no sbatch here. Run this on a login node, or add --print")

    commands, needs_job = [], False
    for plan, directory in studies:
        try:
            needs_job |= prepare_study(plan, directory, options.reuse)
        except DirectoryInUseError:  # An earlier job holds the lock. This job will wait for it.
            commands.append(stage_study(plan, directory, options.reuse))
            needs_job = True
    commands.append([*allocation.PROGRAM, "run", *map(str, directories), *_format_options(options)])
    script = format_job_script(directives, commands)

    if arguments.print:
        print(script, end="")
    elif needs_job:
        job_id = submit_job_script(script, directories[0] / "job.sh")
        print(f"Submitted job {job_id}. If it ends early, the same command runs the rest.")
        print(f"  log:      {directories[0] / f'slurm-{job_id}.log'}")
        for directory in directories:
            print(f"  progress: rlsweep show {shlex.quote(str(directory))}")
    else:
        print("Every result is stored already, so no job is needed.", file=sys.stderr)
        runner.run_studies(studies, options, print_summary)
    return EXIT_SUCCESS


def _build_job_request(arguments: Namespace) -> SlurmJobRequest:
    return SlurmJobRequest(
        nodes=arguments.nodes,
        cpus=arguments.cpus_per_node,
        time=arguments.time,
        memory=arguments.mem,
        account=arguments.account,
        partition=arguments.partition,
        other_options=arguments.sbatch,
    )


def _format_options(options: RunOptions) -> list[str]:
    """Convert `options` to the flags of `rlsweep run`, each of which is named after its field."""
    argv = []
    for field in dataclasses.fields(options):
        value, name = getattr(options, field.name), field.name.replace("_", "-")
        if value == field.default:
            continue
        if isinstance(value, bool):
            argv.append(f"--{name}" if value else f"--no-{name}")
        else:
            argv += [f"--{name}", str(value)]
    return argv
