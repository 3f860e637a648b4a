"""Cluster files and their requirements, as `rlsweep cluster init` writes them."""

import re
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from ray.autoscaler._private.util import prepare_config, validate_config

from ray_experiments.cluster.cluster_files import format_requirements

CHECKOUT = Path(__file__).parents[2]

INSTALLED = {
    "rlsweep": [
        "Requires-Dist: numpy>=2.3",
        "Requires-Dist: box2d>=2.3; platform_machine != 'sparc'",
        "Requires-Dist: loom[fast]>=1",
        "Requires-Dist: pytest; extra == 'dev'",
    ],
    "numpy": [],
    "box2d": [],
    "loom": [
        "Requires-Dist: shuttle; extra == 'fast'",
        "Requires-Dist: for-macs; sys_platform == 'darwin'",
        "Requires-Dist: not-installed-here; sys_platform == 'linux'",
    ],
    "shuttle": [],
    "for_macs": [],
}


@pytest.mark.parametrize("name", ["cluster.yaml", "examples/lab-cluster.yaml"])
def test_cluster_files_pass_rays_validation_and_inherit_no_poor_default(name):
    config = prepare_config(yaml.safe_load((CHECKOUT / name).read_text()))
    validate_config(config)
    commands = " ".join(
        command for key in config if key.endswith("_commands") for command in config[key]
    )
    assert "--dashboard-host=127.0.0.1" in commands and "0.0.0.0" not in commands
    assert "ray-wheels/latest" not in commands
    assert config.get("auth_mode", "token") == "token"
    assert all((CHECKOUT / path).is_file() for path in config["file_mounts"].values())


@pytest.mark.parametrize("name", ["cluster.yaml", "examples/lab-cluster.yaml"])
@pytest.mark.parametrize("is_current", [False, True])
def test_setup_gives_a_node_our_python_and_a_torch_for_its_gpu(name, is_current, tmp_path):
    version = (CHECKOUT / ".python-version").read_text().strip()
    programs = {
        ".rlsweep/bin/uv": 'echo "$@" >> ~/uv.log',
        ".rlsweep/venv/bin/python": f"echo Python {version if is_current else '3.12'}.1",
        "bin/cloud-init": "exit 2",  # its status after a recoverable error
    }
    for relative_path, script in programs.items():
        path = tmp_path / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
    environment = {"HOME": str(tmp_path), "PATH": f"{tmp_path}/bin:/usr/bin:/bin"}
    for command in yaml.safe_load((CHECKOUT / name).read_text())["setup_commands"]:
        subprocess.run(["bash", "-c", command], env=environment, check=True)

    *creations, installation = (tmp_path / "uv.log").read_text().splitlines()
    assert [f"--python {version} " in line for line in creations] == ([] if is_current else [True])
    assert installation.startswith("pip install") and "--torch-backend auto" in installation


@pytest.mark.parametrize("provider", ["aws", "lab"])
def test_init_pins_what_is_installed(rlsweep, tmp_path, provider):
    path = tmp_path / "a #1: 'ü'" / "mine.yaml"
    result = rlsweep("cluster", "init", provider, "--out", path)
    assert result.status == 0 and "ray up --no-config-cache" in result.out
    config = yaml.safe_load(path.read_text())
    validate_config(prepare_config(config))
    [mounted] = config["file_mounts"].values()
    pins = dict(re.findall(r"^([\w.-]+)==([^;\n]+)", Path(mounted).read_text(), re.MULTILINE))
    for name in ("ray", "numba", "mujoco", "llvmlite", "aiohttp"):  # The last two are indirect.
        assert pins[name] == metadata.version(name)
    assert pins["torch"] == metadata.version("torch").partition("+")[0]
    assert not {"rlsweep", "pytest"} & pins.keys()


def test_init_overwrites_nothing(rlsweep, tmp_path):
    (tmp_path / "cluster-account.yaml").write_text("mine")
    result = rlsweep("cluster", "init")
    assert result.status == 2 and "cluster-account.yaml exists" in result.err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_submit_names_a_wrong_cluster_file(rlsweep, tmp_path):
    assert "cluster init" in rlsweep("submit", "cluster.yaml", "collision").err
    (tmp_path / "study.yaml").write_text("task: collision")
    result = rlsweep("submit", "study.yaml", "collision")
    assert result.status == 2 and "not a cluster file" in result.err


@pytest.fixture
def select_requirements(tmp_path, monkeypatch):
    for name, lines in INSTALLED.items():
        dist_info = tmp_path / f"{name}-9.0.dist-info"
        dist_info.mkdir()
        (dist_info / "METADATA").write_text(
            "\n".join([f"Name: {name}", "Version: 9.0+cpu", *lines])
        )
    monkeypatch.syspath_prepend(tmp_path)

    def select(machine):
        node = {"platform_machine": machine}
        lines = format_requirements().splitlines()
        requirements = [Requirement(line) for line in lines if line and not line.startswith("#")]
        applicable = [
            requirement
            for requirement in requirements
            if not requirement.marker or requirement.marker.evaluate(node)
        ]
        return {f"{requirement.name}{requirement.specifier}" for requirement in applicable}

    return select


def test_a_node_like_this_machine_gets_every_pin(select_requirements):
    exact = {line for line in select_requirements("x86_64") if "==" in line}
    assert exact == {"numpy==9.0", "box2d==9.0", "loom==9.0", "shuttle==9.0"}


def test_a_node_is_not_asked_for_what_has_no_build_there(select_requirements):
    assert not any("box2d" in line for line in select_requirements("sparc"))
