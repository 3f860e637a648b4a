"""Follows the report's own instructions in an empty directory, after the originals are gone."""

import base64
import html
import importlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import ray_experiments
from ray_experiments.reporting import reproduction

EXAMPLES = Path(__file__).parents[2] / "examples"
RELEASED = Path(__file__).parents[1] / "release" / "data" / "stored"
QUICK = ("--wandb", "off", "--no-figures")
SMALL_TD = "task: collision, runs: 3, steps: 100"

FILES = {
    "code/helper.py": "def scaled(x):\n    return 0.5 * x\n",
    "code/rule.py": """
from helper import scaled

def Half(step, w, *, alpha):
    return {"w": w + scaled(alpha) * step.rho * step.td_error(w) * step.x}
""",
    "code/agent.py": """
from pathlib import Path
from helper import scaled

def agent(run, *, answer, net=(1,)):
    bonus = float(Path("bonus.txt").read_text())
    return scaled(bonus) + len(str(answer)) + sum(net) + run.rng.normal()
""",
    "../outside.py": "def agent(run):\n    return run.rng.normal()\n",
    "bonus.txt": "7",
    "script.py": """
import json, random, sys
random.seed(sys.argv[1])
print(json.dumps({"return": random.random() + len(sys.argv[2])}))
""",
    "parent.yaml": f"{{{SMALL_TD}, algorithms: {{TD: {{alpha: [0.01, 0.1]}}, GTD: {{}}}}}}",
}
STUDIES = {
    "extends": "{extends: parent.yaml, override: {lmbda: 0.5}, algorithms: {ETD: {}}}",
    "own rule": f"{{{SMALL_TD}, rules: {{Half: code/rule.py}}, algorithms: [Half]}}",
    "own task": "{task: ring.py, runs: 2, steps: 100, algorithms: [TD]}",
    "features": f"{{{SMALL_TD}, features: ../features.npy, algorithms: [TD]}}",
    "search": f"""{{{SMALL_TD}, search: {{method: random, samples: 4}},
        algorithms: {{TD: {{alpha: {{log2: [-8, -2]}}, lmbda: {{uniform: [0, 1]}}}}}}}}""",
    "tasks and a race": """{task: [collision, {task: ring.py, steps: 50}], runs: 3, steps: 100,
        race: true, algorithms: {TD: {alpha: [0.001, 0.01, 0.1]}}}""",
    "own environment": """{env: 'corridor:Corridor-v0', env_grid: {slip: [0, 0.2]},
        files: [corridor], iterations: 2, algorithms: {PG: {batch_size: 40, size: 4}}}""",
    "ppo": "{env: CartPole-v1, total_steps: 512, algorithms: {PPO: {batch_size: 256}}}",
    "function": """{runs: 3, files: [bonus.txt], functions: {A: 'code/agent.py:agent'},
        algorithms: {A: {answer: ['no', false, null, '1e3'], net: [[1, 2]]}}}""",
    "listed outside": """{runs: 2, files: [../outside.py], functions: {A: '../outside.py:agent'},
        algorithms: [A]}""",
    "script": """{runs: 2, commands: {S: 'python script.py {seed} {word}'},
        algorithms: {S: {word: [a, 'b c']}}}""",
}


@pytest.fixture
def author(tmp_path, monkeypatch, without_ray, no_figures, rlsweep):
    """The working directory of the study's author, with their files."""
    directory = tmp_path / "author" / "project"
    for name, text in FILES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    shutil.copy(EXAMPLES / "ring.py", directory)
    shutil.copytree(EXAMPLES / "corridor", directory / "corridor")
    np.save(directory.parent / "features.npy", np.random.default_rng(0).random((8, 3)))
    monkeypatch.chdir(directory)
    return directory


class Instructions:
    """What a page's Reproduce section offers and says."""

    def __init__(self, page):
        self.page = page
        section = page.partition('<section class="reproduce">')[2].partition("</section>")[0]
        name, content = re.search(
            r'download="(.*?)"\s+href="data:.*?base64,(.*?)"', section
        ).groups()
        self.file_name, self.content = html.unescape(name), base64.b64decode(content)
        commands = re.search(r'<pre class="commands">(.*?)</pre>', section, re.DOTALL)[1]
        self.commands = [shlex.split(line) for line in html.unescape(commands).splitlines()]
        self.missing = html.unescape(" ".join(re.findall(r'"notice">(.*?)</p>', section)))


def assert_succeeded(ended):
    assert ended.status == 0, ended.err
    return ended.out


@pytest.fixture
def instructions(rlsweep):
    def read(directory, *flags):
        path = assert_succeeded(rlsweep("report", directory, *flags)).strip()
        return Instructions(Path(path).read_text("utf-8"))

    return read


@pytest.fixture
def check(author, instructions, rlsweep, tmp_path, monkeypatch):
    """Checks that a colleague who follows the page gets the export that the author has."""

    def run_in_process(words):
        assert_succeeded(rlsweep(*words, *QUICK) if words[0] == "run" else rlsweep(*words))

    def run_instructions(*flags, run=run_in_process):
        expected = assert_succeeded(rlsweep("export", "out", "--runs", *flags))
        told = instructions("out", *flags)
        assert told.missing == ""
        assert str(tmp_path) not in told.page
        (empty := tmp_path / "colleague").mkdir()
        monkeypatch.chdir(empty)
        shutil.rmtree(author.parent)

        Path(told.file_name).write_bytes(told.content)
        for program, *words in told.commands:
            if program == "rlsweep":
                run(words)
            else:
                assert program == "python"
                subprocess.run([sys.executable, *words], check=True)
        [plan] = empty.glob("results/**/study.json")
        assert assert_succeeded(rlsweep("export", plan.parent, "--runs", *flags)) == expected
        return expected.splitlines()[1:]

    return run_instructions


@pytest.mark.slow_except("extends", "own rule", "function", "script", "tasks and a race")
@pytest.mark.parametrize("name", STUDIES)
def test_a_study_file(name, rlsweep, check):
    Path("study.yaml").write_text(STUDIES[name])
    assert_succeeded(rlsweep("run", "study.yaml", "--out", "out", *QUICK))
    assert check()


def test_a_built_in_study_with_changes(rlsweep, check):
    changes = ["runs=2", "steps=50", "algorithms=[TD]", "lmbda=0"]
    assert_succeeded(
        rlsweep("run", "collision", "--out", "out", *QUICK, *(f"--set={c}" for c in changes))
    )
    assert len(check()) == 19 * 2


def test_pg_commands_that_add_up(rlsweep, check):
    for flags in (["-rtg"], ["-dna"], ["-lr", 0.1]):
        small = ["CartPole-v1", "-n", 2, "-b", 40, "-s", 4]
        assert_succeeded(rlsweep("pg", *small, *flags, "--out", "out", *QUICK))
    assert len(check()) == 3


def test_all_that_a_directory_holds_with_two_versions_of_a_rule(rlsweep, check):
    Path("study.yaml").write_text(STUDIES["own rule"])
    assert_succeeded(rlsweep("run", "study.yaml", "--out", "out", *QUICK))
    Path("code/helper.py").write_text(FILES["code/helper.py"].replace("0.5", "0.25"))
    assert_succeeded(rlsweep("run", "study.yaml", "--out", "out", *QUICK))
    assert_succeeded(rlsweep("td", "--runs", 2, "--steps", 60, "--out", "out", *QUICK))
    assert len(check("--all")) == 3 + 3 + 2


def test_a_run_from_python_with_absolute_paths(author, stored, check):
    study = {
        "task": "collision",
        "runs": 2,
        "steps": 50,
        "rules": {"Half": author / "code/rule.py"},
    }
    stored(study | {"algorithms": {"Half": {"alpha": np.logspace(-3, -1, 3)}}}, "out")
    assert len(check()) == 6


TRAINING_SCRIPT = """
import numpy as np
from math import sqrt as root
from helper import scaled

SIZES = (4, 9)
API_KEY = "hunter2hunter2"

class Noise:
    def draw(self, run):
        return np.float64(run.rng.normal())

def agent(run, *, rate=1.0):
    return rate * sum(map(root, SIZES)) + scaled(1) + Noise().draw(run)

def needs_the_key(run):
    return len(API_KEY)

SIZES += (16,)
"""


@pytest.fixture
def script(author, monkeypatch):
    """A module that has run as the author's script would have."""
    shutil.copy(author / "code" / "helper.py", author)
    (author / "training.py").write_text(TRAINING_SCRIPT)
    monkeypatch.syspath_prepend(author)
    yield importlib.import_module("training")
    for name in ("training", "helper"):
        sys.modules.pop(name, None)


@pytest.mark.slow_except("CartPole-v1")
@pytest.mark.parametrize("env", ["CartPole-v1", ["CartPole-v1", "Acrobot-v1"]])
def test_a_function_given_from_python(env, script, stored, check, instructions):
    study = {"env": env, "functions": {"A": script.agent}, "algorithms": {"A": {"rate": [1, 2]}}}
    stored(study, "out")
    archive = zipfile.ZipFile(io.BytesIO(instructions("out").content))
    assert b"hunter2" not in b"".join(map(archive.read, archive.namelist()))
    assert check()


def test_a_function_that_reaches_a_credential_is_not_shared(script, stored, instructions):
    stored({"functions": {"A": script.needs_the_key}, "algorithms": ["A"]}, "out")
    told = instructions("out")
    assert "needs_the_key from a Python script" in told.missing
    assert told.file_name.endswith(".yaml")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["own rule", "own environment", "function", "script", "rllib"])
def test_the_commands_work_as_they_stand_in_new_processes(name, rlsweep, check):
    rllib = STUDIES["ppo"].replace("PPO", "RLlibPPO")
    Path("study.yaml").write_text(STUDIES.get(name, rllib))
    environment = os.environ | {"PYTHONPATH": str(Path(ray_experiments.__file__).parents[1])}

    def run(words):
        command = [sys.executable, "-m", "ray_experiments", *words]
        subprocess.run(command, check=True, env=environment)

    run(["run", "study.yaml", "--out", "out", *QUICK])
    assert check(run=run)


def test_a_function_that_no_file_holds_is_said_to_be_missing(author, stored, instructions):
    namespace = {"__name__": "__main__"}
    exec("def typed_in(run):\n    return run.seed", namespace)
    stored({"functions": {"A": namespace["typed_in"]}, "algorithms": ["A"]}, "out")
    assert "typed_in from a Python script or notebook" in instructions("out").missing


def test_files_past_the_limit_are_named(author, rlsweep, instructions, monkeypatch):
    Path("bonus.txt").write_text("7" + " " * 5000)
    monkeypatch.setattr(reproduction, "MAX_FILE_BYTES", 4000)
    Path("study.yaml").write_text(STUDIES["function"])
    assert_succeeded(rlsweep("run", "study.yaml", "--out", "out", *QUICK))
    told = instructions("out")
    assert "Ask the author for bonus.txt" in told.missing
    assert "code/agent.py" in zipfile.ZipFile(io.BytesIO(told.content)).namelist()


def test_a_directory_of_the_first_release_says_which_file_it_lacks(author, instructions):
    missing = {
        name: instructions(shutil.copytree(RELEASED / name, author / name)).missing
        for name in ("own_rule", "own_environment", "cartpole")
    }
    assert re.match(r"Ask the author for \w+\.py", missing["own_rule"])
    assert missing["own_environment"].startswith("Ask the author for")
    assert missing["cartpole"] == ""


def test_the_page_holds_no_credential_and_no_home_directory(
    author, store_lookup_study, instructions, rlsweep
):
    secret = "hunter2hunter2"
    results = store_lookup_study(
        {"A": {"kind": [str(author / "a" / "x"), str(author / "b" / "x")]}},
        env="CartPole-v1",
        env_kwargs={"token": secret},
        files=[author.parents[1] / "lookup.py"],
        pip=[f"git+https://me:{secret}@example.org/thing.git"],
    )
    told = instructions(results.folder)
    archive = zipfile.ZipFile(io.BytesIO(told.content))
    everything = [told.page, *(archive.read(name).decode() for name in archive.namelist())]
    for packed in re.findall(r'"table": "(.*?)"', told.page):
        everything.append(zlib.decompress(base64.b64decode(packed)).decode())
    everything.append(rlsweep("export", results.folder, "--latex").out)
    assert len(everything) == 5
    assert not any(secret in text or str(author.parent) in text for text in everything)
    assert "Credentials in env_kwargs.token and pip" in told.missing
