"""What `make` does on a machine that lacks the required Python."""

import shutil
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("found_version", [None, "3.15.0"])
def test_make_without_the_required_python_says_how_to_get_it(tmp_path, found_version):
    for name in ("Makefile", ".python-version", "requirements.txt", "pyproject.toml"):
        shutil.copy(CHECKOUT / name, tmp_path)
    (bin_directory := tmp_path / "bin").mkdir()
    for program in ("make", "cat", "grep"):
        (bin_directory / program).symlink_to(shutil.which(program))
    environment = {"PATH": str(bin_directory)}
    if found_version:
        (bin_directory / "python3").write_text(f"#!/bin/sh\necho Python {found_version}\n")
        (bin_directory / "python3").chmod(0o755)
        environment["PYTHON"] = "python3"

    process = subprocess.run(
        ["make", "study"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )

    [message] = [line for line in process.stderr.splitlines() if not line.startswith("make")]
    assert process.returncode != 0 and process.stdout == ""
    assert "needs Python 3.14" in message and "uv python install 3.14" in message
    assert not (tmp_path / ".venv").exists()
