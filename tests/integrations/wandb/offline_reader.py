"""Reads offline runs with W&B's own reader."""

import json
import subprocess
from pathlib import Path

from .stand_in import Run


def read_run(path):
    """Return the run in a .wandb file, with the files that lie beside it."""
    from wandb.util import get_core_path

    command = [get_core_path(), "leet", "inspect", "--no-observability", "--json"]
    run, summary = Run(), {}
    for line in subprocess.check_output([*command, "--run-file", path]).splitlines():
        record = json.loads(line)
        record_type = record["type"]
        run.lines["records"].append(record_type)
        if record_type == "header":
            run.oldest_reader = record[record_type]["version_info"]["min_consumer"]
        elif record_type == "run":
            run.fields, run.config = record[record_type], record[record_type]["config"]["update"]
        elif record_type == "history":
            run.lines["wandb-history.jsonl"].append(json.dumps(record[record_type]["item"]))
            summary |= record[record_type]["item"]
        elif record_type == "summary":
            summary |= record[record_type].get("update", {})
        elif record_type == "exit":
            run.exit_code = record[record_type]["exit_code"]
    run.lines["wandb-summary.json"].append(json.dumps(summary))
    files = path.parent / "files"
    run.files = {str(file.relative_to(files)): file.read_bytes() for file in files.rglob("*.*")}
    return run


def read_offline_runs(results_directory):
    return [read_run(path) for path in Path(results_directory).glob("wandb/*/*.wandb")]
