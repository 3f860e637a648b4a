"""Writes data_format_2/own_code. Run it only with release 0.2, commit ebfc584.

Usage: python record_own_code.py
"""

import shutil
import subprocess
import sys
from pathlib import Path

DATA = Path(__file__).resolve().parent / "data_format_2" / "own_code"
WORKING_DIRECTORY = Path("/tmp/rlsweep_format_2")  # The studies and the data name this path.
EXPORT_FLAGS = {
    "files": ["", "--runs", "--runs --fresh", "--curves"],
    "race": ["", "--runs", "--runs --fresh"],
    "search": ["", "--runs", "--runs --fresh"],
    "tasks": ["", "--runs", "--runs --fresh", "--across"],
}


def run_command(*arguments):
    return subprocess.check_output(
        [sys.executable, "-m", "ray_experiments", *arguments], cwd=WORKING_DIRECTORY / "studies"
    )


def main():
    shutil.copytree(DATA / "studies", WORKING_DIRECTORY / "studies")
    (WORKING_DIRECTORY / "target.txt").write_text("5\n")
    study_files = [f"{name}.yaml" for name in EXPORT_FLAGS]
    run_command("run", *study_files, "--out", "../stored", "--wandb", "off", "--no-figures")
    (DATA / "exports").mkdir()
    for name, variants in EXPORT_FLAGS.items():
        for flags in variants:
            stem = ".".join([name, *flags.replace("--", "").split()])
            csv = run_command("export", f"../stored/{name}", *flags.split())
            (DATA / "exports" / f"{stem}.csv").write_bytes(csv)
    ignore = shutil.ignore_patterns(".*")
    shutil.copytree(WORKING_DIRECTORY / "stored", DATA / "stored", ignore=ignore)


if __name__ == "__main__":
    main()
