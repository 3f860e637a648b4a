"""`rlsweep status`. While a study runs, it imports nothing but the standard library."""

import os
import shlex
import shutil
import sys
import time
from argparse import ArgumentParser, Namespace
from datetime import timedelta
from pathlib import Path

from ray_experiments.storage.status_file import (
    COMPLETE,
    FAILED,
    FINISHED,
    PAUSED,
    PRUNED,
    REPORTING,
    RUN_STATES,
    RUNNING,
    STARTING,
    STOPPED,
    RunStatus,
    StudyStatus,
    is_driver_running,
    read_status,
)

WATCH_SECONDS = 1.0  # between refreshes
STALE_SECONDS = 15  # An older snapshot gets a notice.
CLEAR_SCREEN = "\x1b[H\x1b[J"
STATE_DESCRIPTIONS = {
    STARTING: "starting",
    RUNNING: "running",
    REPORTING: "computed, and writing its figures and report",
    COMPLETE: "complete",
    FAILED: "ended with failures. Running it again retries them",
    STOPPED: "not running, and incomplete. Running it again resumes it",
}


def add_flags(command: ArgumentParser) -> None:
    command.add_argument("directory", metavar="DIR", help="of results")
    command.add_argument(
        "--watch", action="store_true", help="refresh every second, until the study stops running"
    )


def main(arguments: Namespace) -> None:
    directory = Path(arguments.directory).expanduser()
    clear_screen = CLEAR_SCREEN if arguments.watch and sys.stdout.isatty() else ""
    last_lines = None
    while True:
        status = load_status(directory)
        lines = format_status(status, directory)
        is_last = not arguments.watch or status.state not in (STARTING, RUNNING, REPORTING)
        if clear_screen and not is_last:
            width, height = shutil.get_terminal_size()
            lines = [line[:width] for line in lines[: height - 1]]
        if lines != last_lines:
            separator = clear_screen or ("\n" if last_lines else "")
            print(separator + "\n".join(lines), flush=True)
        if is_last:
            return
        last_lines = lines
        try:
            time.sleep(WATCH_SECONDS)
        except KeyboardInterrupt:  # The usual message would suggest that the study has stopped.
            os._exit(0)


def load_status(directory: Path) -> StudyStatus:
    """Return the snapshot of a live driver, or else the status of what is stored."""
    if is_driver_running(directory) and (status := read_status(directory)):
        return status
    from ray_experiments.execution.status import compute_stored_status

    return compute_stored_status(directory)


def format_status(status: StudyStatus, directory: Path) -> list[str]:
    """Return the lines to print."""
    lines = [f"{status.name}: {STATE_DESCRIPTIONS[status.state]}"]
    if status.seconds_left is not None:
        lines[0] += f", about {timedelta(seconds=round(status.seconds_left))} left"
    if counts := status.run_counts:
        states = [state for state in RUN_STATES if counts[state] or state not in (PAUSED, PRUNED)]
        lines.append("Runs: " + ", ".join(f"{counts[state]:,} {state}" for state in states))
        lines[-1] += " (results may add more)" if status.may_grow else ""
    age_seconds = time.time() - status.timestamp
    if status.state == RUNNING and age_seconds > STALE_SECONDS:
        lines.append(f"This is {age_seconds:.0f} s old: the study's process is suspended or busy.")
    for state in (RUNNING, FAILED, PAUSED, PRUNED, FINISHED):
        if rows := status.runs.get(state):
            listed_count = sum(row.run_count for row in rows)
            part = f" ({listed_count:,} of {counts[state]:,})" * (listed_count < counts[state])
            lines += ["", f"{state.capitalize()}{part}:"]
            lines += _format_rows(rows, directory, with_logs=state in (RUNNING, FAILED))
        if rows and state == FAILED:
            argv = ["rlsweep", "debug", str(directory), *rows[0].debug_flags]
            lines.append(f"  To debug the first: {shlex.join(argv)}")
    return ["".join(c if c.isprintable() else " " for c in line) for line in lines]


def _format_rows(rows: list[RunStatus], directory: Path, with_logs: bool) -> list[str]:
    lines, width = [], max(len(row.name) for row in rows)
    for row in rows:
        details = [f"{name} {score:.6g}" for name, score in row.scores.items()]
        if details and row.run_count > 1:
            details[-1] += " in the first run"
        if row.step is not None:
            total = f" of {row.total_steps:,.0f}" if row.total_steps else ""
            details.insert(0, f"step {row.step:,.0f}{total}")
        lines.append(f"  {row.name:{width}}  {', '.join(details)}".rstrip())
        if row.message:
            lines.append(f"    {row.message}")
        if with_logs and row.log_path:
            lines.append(f"    log: {directory / row.log_path}")
    return lines
