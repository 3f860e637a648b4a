"""The shell blocks of docs/tutorial.md run as they are written, in an empty directory."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ray_experiments as rx

TUTORIAL = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_tutorial_runs_from_the_template_to_the_paper(tmp_path):
    script = "".join(re.findall(r"^```sh\n(.*?)^```$", TUTORIAL, re.MULTILINE | re.DOTALL))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True
    )

    assert (tmp_path / "paper.pdf").read_bytes().startswith(b"%PDF")
    final = rx.load(tmp_path / "results/final")
    assert final.instances["runs"].tolist() == [8] * 4
    ablation = rx.load(tmp_path / "results/ablation").ablation
    assert ablation["change"].tolist() == ["penalty = 0", "n_step = 1"] * 2
    assert (ablation["difference"] != 0).all()
