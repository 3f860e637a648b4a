"""The commands that present stored results: `show`, `report`, `watch` and `publish`.

Each imports its own heavy dependencies, such as Matplotlib, only when it runs.
"""

import io
import math
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

import pandas as pd

from ray_experiments.analysis.formatting import format_number, pluralize
from ray_experiments.cli import flags
from ray_experiments.core.family import SupportsRunLogs, SupportsVideo, require_capability
from ray_experiments.core.stored import Video
from ray_experiments.core.work import RunId
from ray_experiments.errors import EXIT_FAILURE, EXIT_SUCCESS, InputError
from ray_experiments.results.instances import filter_instances
from ray_experiments.results.results import StudyResults, load_results
from ray_experiments.storage.checkpoints import Checkpoint
from ray_experiments.storage.filesystem import open_atomically

MAX_UNFINISHED_RUNS = 20  # runs that get a line each

DEFAULT_VIDEO_NAME = "watch.gif"
MAX_FPS = {".gif": 25, ".mp4": 60}


def add_show_flags(command: ArgumentParser) -> None:
    flags.add_directory_arguments(command)


def show_results(arguments: Namespace) -> None:
    """Print the best instances, and the progress of the unfinished runs."""
    from ray_experiments.reporting.tables import print_summary

    results = load_results(arguments.directory, arguments.all, warn=False)  # The summary warns.
    print_summary(results)
    keys = results.planned.keys() - results.stop_steps.keys()
    runs = [run for run in results.store.checkpoints.list_runs() if run.instance in keys]
    for run in runs[:MAX_UNFINISHED_RUNS]:
        _print_progress(results, run)
    if len(runs) > MAX_UNFINISHED_RUNS:
        print(f"... and {pluralize(len(runs) - MAX_UNFINISHED_RUNS, 'more unfinished run')}")


def _print_progress(results: StudyResults, run: RunId) -> None:
    with results.store.checkpoints.open(run) as checkpoint:
        if checkpoint:  # Otherwise it has just finished.
            print(_format_progress(results, run, checkpoint))


def _format_progress(results: StudyResults, run: RunId, checkpoint: Checkpoint) -> str:
    setting, family = results.planned[run.instance][0], results.get_instance_family(run.instance)
    name = (
        f"{results.instance_names[run.instance]}, {'fresh run' if run.fresh else 'run'} {run.run}"
    )
    line = f"{name}: {checkpoint.share:.0%}"
    if isinstance(family, SupportsRunLogs):
        log = family.read_partial_log(setting, checkpoint.state)
        column = log.get(family.get_log_columns(setting).score, ())
        if scores := [score for score in column if not math.isnan(score)]:
            line += f", {setting.measure.name} {format_number(scores[-1])}"
    return line


def add_report_flags(command: ArgumentParser) -> None:
    flags.add_directory_arguments(command, multiple=True)
    command.add_argument(
        "--out",
        metavar="FILE",
        help="default: DIR/report.html, or report.html for several directories",
    )


def write_report(arguments: Namespace) -> None:
    """Write one page about one or more results directories."""
    directories = dict.fromkeys(arguments.directories)
    studies = [load_results(directory, arguments.all) for directory in directories]
    from ray_experiments.reporting import (
        report,
    )  # after `load_results`, so that bad input fails quickly

    if len(studies) == 1 and not arguments.out:
        print(report.write_report(studies[0]))
        return
    path = Path(arguments.out or ".").expanduser()
    if path.is_dir() or not path.suffix:
        path /= report.get_report_name(studies[0])
    page = report.render_report(studies)
    with open_atomically(path) as file:
        file.write(page)
    print(path)


def add_watch_flags(command: ArgumentParser) -> None:
    flags.add_directory_arguments(command)
    flags.add_where_flag(command)
    command.add_argument("--run", type=int, default=0, metavar="N", help="default: 0")
    command.add_argument("--out", metavar="FILE", help="a .gif or .mp4 (default: DIR/watch.gif)")


def watch_run(arguments: Namespace) -> None:
    """Record a video of a trained policy, or of a value function being learned."""
    results = load_results(arguments.directory, arguments.all)
    path = (
        Path(arguments.out).expanduser() if arguments.out else results.folder / DEFAULT_VIDEO_NAME
    )
    record_video(results, filter_instances(results, arguments.where), arguments.run, path)


def record_video(results: StudyResults, chosen: pd.DataFrame, run: int, path: Path) -> None:
    """Record `run` of the best `chosen` instance, or of the first if none can be best."""
    from ray_experiments.reporting.views import write_view

    path = path.absolute()  # A user's own environment runs in another working directory.
    suffix = path.suffix.lower()
    if suffix not in MAX_FPS:
        raise InputError(f"{path}: a film is a .gif or an .mp4")
    ranked = results.ranking.index.intersection(chosen.index, sort=False)
    keys = (ranked if len(ranked) else chosen.index)[:1].tolist()
    if run not in results.build_run_table(chosen.loc[keys])["run"].tolist():
        raise InputError(f"{results.folder} holds no run {run} of that instance")
    title = f"{results.instance_names[keys[0]]}, run {run}"
    family = require_capability(results.get_instance_family(keys[0]), SupportsVideo)
    video = family.render_video(results, keys[0], run, title, MAX_FPS[suffix])

    if path == results.folder / DEFAULT_VIDEO_NAME:
        path = write_view(results, DEFAULT_VIDEO_NAME, _encode_gif(video))
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        if suffix == ".gif":
            path.write_bytes(_encode_gif(video))
        else:
            _write_mp4(video, path)
    if video.rewards is not None:
        episode_return = format_number(float(sum(video.rewards)))
        title += f": a return of {episode_return} in {pluralize(len(video.rewards), 'step')}"
    print(f"{path}: {title}", file=sys.stderr)


def _encode_gif(video: Video) -> bytes:
    from PIL import Image

    images = (
        Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in video.frames
    )
    file, first = io.BytesIO(), next(images)
    first.save(file, "gif", save_all=True, append_images=images, duration=1000 / video.fps, loop=0)
    return file.getvalue()


def _write_mp4(video: Video, path: Path) -> None:
    import imageio.v2 as imageio

    with imageio.get_writer(path, fps=video.fps, macro_block_size=2) as writer:
        for frame in video.frames:
            writer.append_data(frame)


def add_publish_flags(command: ArgumentParser) -> None:
    flags.add_directory_arguments(command, multiple=True)
    add = command.add_argument
    add("--project", metavar="P", help="one project for them all (default: one for each study)")
    add("--entity", metavar="E", help="the W&B team or user (default: your account's)")
    add("--replace", action="store_true", help="build the report again, losing edits made to it")
    add("--share", action="store_true", help="make a public link, which opens the whole project")
    add("--yes", action="store_true", help="with --share: do not ask first")


def publish_results(arguments: Namespace) -> int:
    """Upload results directories to W&B, and build a W&B report."""
    from ray_experiments.integrations.wandb.process import publish_results as publish

    directories = [Path(directory).expanduser().resolve() for directory in arguments.directories]
    published = publish(
        list(dict.fromkeys(directories)),
        project=_resolve_wandb_name("project", arguments.project),
        entity=_resolve_wandb_name("entity", arguments.entity),
        everything=arguments.all,
        replace=arguments.replace,
        should_share=lambda projects: arguments.share and _confirm_sharing(projects, arguments.yes),
    )
    for link in published.links:
        print(link)
    if published.error:
        message = f"cannot publish: {published.error}. The same command uploads what is missing."
        print(f"rlsweep: {message}", file=sys.stderr)
        return EXIT_FAILURE
    return EXIT_SUCCESS


def _resolve_wandb_name(category: str, flag_value: str | None) -> str | None:
    """Return the project or entity from `flag_value`, or else from W&B's environment variable."""
    name = flag_value
    if name is None:
        name = os.environ.get(f"WANDB_{category.upper()}") or None
    if name is None:
        return None
    if not re.fullmatch(r"[^/\\#?%:]{1,128}", name.strip()):
        raise InputError(
            f"the W&B {category} {name!r} must have 1 to 128 characters, and none of / \\ # ? % :"
        )
    return name.strip()


def _confirm_sharing(projects: list[str], is_preconfirmed: bool) -> bool:
    """Explain what a share link exposes, and ask whether to create one."""
    print(
        "Anyone with a share link can read the whole W&B project, with every run that is in it "
        f"now or later, not only the report. That would open: {', '.join(projects)}",
        file=sys.stderr,
    )
    if is_preconfirmed:
        return True
    if not sys.stdin.isatty():
        raise InputError("--share asks first, and there is no terminal to ask on; add --yes")
    print("Make the link? [y/N] ", end="", file=sys.stderr, flush=True)
    with suppress(EOFError):
        if input().strip().lower() in ("y", "yes"):
            return True
    print("Publishing without a share link.", file=sys.stderr)
    return False
