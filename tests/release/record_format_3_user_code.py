"""Writes data_format_3_user_code/stored. Run it only with release 0.3, commit 757a2a4."""

import shutil
import subprocess
import sys
from pathlib import Path

DATA = Path(__file__).resolve().parent / "data_format_3_user_code"
WORKING_DIRECTORY = Path("/tmp/rlsweep_format_3")  # The stored settings name this path.

if __name__ == "__main__":
    shutil.copytree(DATA / "studies", WORKING_DIRECTORY)
    for name in ("short", "long"):
        options = ["--out", name, "--engine", "inline", "--wandb", "off", "--no-figures"]
        argv = [sys.executable, "-m", "ray_experiments", "run", f"{name}.yaml", *options]
        subprocess.run(argv, cwd=WORKING_DIRECTORY, check=True)
        ignore = shutil.ignore_patterns(".*")
        shutil.copytree(WORKING_DIRECTORY / name, DATA / "stored" / name, ignore=ignore)
    shutil.rmtree(WORKING_DIRECTORY)
