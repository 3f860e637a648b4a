"""A run sees what the code would see in the study's directory, and all of that is in its key."""

import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import ray_experiments as rx
from ray_experiments.families.user_code import worker
from ray_experiments.families.user_code.functions.executors import HostedExecutor
from ray_experiments.provenance import syscalls
from ray_experiments.provenance.inputs import Manifest
from ray_experiments.runner import load_plans
from ray_experiments.storage.store import Store

IMPORTS = "import ctypes, glob, importlib.util, os, pathlib, runpy, subprocess, sys"
RUN_PYTHON = "int(subprocess.check_output({}))"
# Each case: statements that end in an expression, the files before, and the edit. A name that
# starts with $ is an environment variable, and None deletes.
CASES = {
    "relative file": ("int(open('a/n.txt').read())", {"a/n.txt": "1"}, {"a/n.txt": "2"}),
    "parent's file": ("int(open('../n.txt').read())", {"../n.txt": "1"}, {"../n.txt": "2"}),
    "hidden file": ("int(open('.c/.n').read())", {".c/.n": "1"}, {".c/.n": "2"}),
    "created file": ("1 + os.path.exists('override.json')", {}, {"override.json": ""}),
    "deleted file": ("2 - pathlib.Path('x').is_file()", {"x": ""}, {"x": None}),
    "file size": ("os.path.getsize('x')", {"x": "a"}, {"x": "ab"}),
    "listing": ("len(glob.glob('levels/*.txt'))", {"levels/a.txt": ""}, {"levels/b.txt": ""}),
    "recursive listing": (
        "len(list(pathlib.Path().rglob('*.txt')))",
        {"a/b/c.txt": ""},
        {"a/b/d.txt": ""},
    ),
    "file in a new directory": (
        "os.makedirs('cache', exist_ok=True); 1 + os.path.exists('cache/x')",
        {},
        {"cache/x": ""},
    ),
    "thread pool": (
        "from concurrent.futures import ThreadPoolExecutor as Pool;"
        "int(Pool().submit(pathlib.Path('n').read_text).result())",
        {"n": "1"},
        {"n": "2"},
    ),
    "variable": ("int(os.environ.get('FACTOR', 1))", {}, {"$FACTOR": "2"}),
    "unset variable": ("int(os.getenv('FACTOR', 2))", {"$FACTOR": "1"}, {"$FACTOR": None}),
    "copied variables": ("int(dict(os.environ)['FACTOR'])", {"$FACTOR": "1"}, {"$FACTOR": "2"}),
    "variable in a shell": (
        RUN_PYTHON.format("'echo $FACTOR', shell=True"),
        {"$FACTOR": "1"},
        {"$FACTOR": "2"},
    ),
    "subprocess": (
        RUN_PYTHON.format("[sys.executable, 'sub/main.py'], env={}"),
        {"sub/main.py": "import n; print(n.N)", "sub/n.py": "N = 1"},
        {"sub/n.py": "N = 2"},
    ),
    "shell script": (
        RUN_PYTHON.format("['sh', 'go.sh']"),
        {"go.sh": ". ./settings.sh; echo $N", "settings.sh": "N=1"},
        {"settings.sh": "N=2"},
    ),
    "runpy": ("runpy.run_path('n.py')['N']", {"n.py": "N = 1"}, {"n.py": "N = 2"}),
    "spec_from_file_location": (
        "spec = importlib.util.spec_from_file_location('n', 'p/n.py');"
        "n = importlib.util.module_from_spec(spec); spec.loader.exec_module(n); n.N",
        {"p/n.py": "N = 1"},
        {"p/n.py": "N = 2"},
    ),
    "computed sys.path": (
        "sys.path.append(os.path.abspath('li' + 'b')); importlib.import_module('f' + 'ar').N",
        {"lib/far.py": "N = 1"},
        {"lib/far.py": "N = 2"},
    ),
    "optional module": (
        "1 + bool(importlib.util.find_spec('lo' + 'cal'))",
        {},
        {"local.py": ""},
    ),
}
# Only system calls show these.
NATIVE_CASES = {
    "compiled library": (
        "libc = ctypes.CDLL(None); len(os.read(libc.open(b'd/n', 0), 9))",
        {"d/n": "a"},
        {"d/n": "ab"},
    ),
    "compiled library, absolute path": (
        "libc = ctypes.CDLL(None); len(os.read(libc.open(b'STUDY/../n', 0), 9))",
        {"../n": "a"},
        {"../n": "ab"},
    ),
    "shell glob": (
        RUN_PYTHON.format("'ls d/*.txt | wc -l', shell=True"),
        {"d/a.txt": ""},
        {"d/b.txt": ""},
    ),
}
needs_tracing = pytest.mark.skipif(not syscalls.is_available(), reason="needs Linux's seccomp")
FUNCTION_STUDY = {"functions": {"A": "agent.py:train"}, "algorithms": ["A"]}
SCRIPT_STUDY = {"commands": {"A": "python agent.py"}, "algorithms": ["A"]}


@pytest.fixture
def apply(tmp_path, monkeypatch):
    """Changes the files of a study directory, which is the working directory, and variables."""
    (tmp_path / "study").mkdir()
    monkeypatch.chdir(tmp_path / "study")

    def apply_changes(changes):
        for name, text in changes.items():
            if name.startswith("$"):
                monkeypatch.setenv(name[1:], text) if text else monkeypatch.delenv(name[1:])
            elif text is None:
                Path(name).unlink()
            else:
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                Path(name).write_text(textwrap.dedent(text))

    return apply_changes


@pytest.fixture
def score(stored, without_ray):
    """Runs a study, and gives its score and whether anything was computed."""

    def run_study(study, **options):
        without_ray.clear()
        return stored(study, **options).runs["auc"].item(), bool(without_ray)

    return run_study


def write_agent(statements):
    """Writes a file that is both a function and a script."""
    *setup, expression = statements.replace("STUDY", str(Path.cwd())).split(";")
    body = "".join(f"    {statement.strip()}\n" for statement in setup)
    Path("agent.py").write_text(
        f"{IMPORTS}\ndef train(run):\n{body}    return {expression}\n"
        "if __name__ == '__main__':\n    print('{\"return\": %d}' % train(None))\n"
    )


def check_edit(case, study, apply, score):
    statements, files, edit = case
    apply(files)
    write_agent(statements)
    assert score(study) == (1, True)
    apply({"notes.md": "unrelated", "$UNRELATED": "1"} if "rglob" not in statements else {})
    assert score(study) == (1, False)
    apply(edit)
    assert score(study) == (2, True)


@pytest.mark.parametrize("name", CASES)
def test_inline_function_follows_edit(name, apply, score):
    check_edit(CASES[name], FUNCTION_STUDY, apply, score)


@pytest.mark.slow_except(
    "relative file",
    "listing",
    "variable",
    "subprocess",
    "shell script",
    "compiled library",
    "shell glob",
)
@needs_tracing
@pytest.mark.parametrize("name", CASES | NATIVE_CASES)
def test_script_follows_edit(name, apply, score):
    check_edit((CASES | NATIVE_CASES)[name], SCRIPT_STUDY, apply, score)


@pytest.mark.parametrize("name", ["listing", "variable", "subprocess", "shell script"])
def test_untraced_script_follows_edit(name, apply, score, monkeypatch):
    monkeypatch.setenv(syscalls.DISABLE_VARIABLE, "1")
    check_edit(CASES[name], SCRIPT_STUDY, apply, score)


@pytest.mark.slow_except("compiled library")
@needs_tracing
@pytest.mark.parametrize("name", ["created file", "variable", "compiled library"])
def test_hosted_function_follows_edit(name, apply, score, monkeypatch):
    def create_hosted_executor(spec, on_row):
        return HostedExecutor(spec, rx.core.setting.Resources(), on_row)

    monkeypatch.setattr(worker, "create_inline_executor", create_hosted_executor)
    check_edit((CASES | NATIVE_CASES)[name], FUNCTION_STUDY, apply, score)


def test_image_and_parquet_files_are_inputs(apply, score):
    import matplotlib.image
    import pandas as pd

    write_agent(
        "import matplotlib.image, pandas as pd;"
        "matplotlib.image.imread('map.png').shape[0] * int(pd.read_parquet('t.parquet').n[0])"
    )
    for rows, factor in [(1, 1), (2, 1), (2, 3)]:
        matplotlib.image.imsave("map.png", [[0.0]] * rows)
        pd.DataFrame({"n": [factor]}).to_parquet("t.parquet")
        assert score(FUNCTION_STUDY) == (rows * factor, True)


@pytest.mark.parametrize(
    "command", ["sh go.sh", "bash -c 'PYTHONPATH=lib python main.py'", "./go.sh"]
)
def test_python_behind_a_shell_is_observed(command, apply, score):
    main = "import os, far; print('{\"return\": %d}' % (far.N * int(os.getenv('FACTOR', 1))))"
    go = "#!/bin/sh\nPYTHONPATH=lib python main.py"
    apply({"go.sh": go, "main.py": main, "lib/far.py": "N = 1"})
    study = {"commands": {"A": command}, "algorithms": ["A"]}
    assert score(study) == (1, True)
    apply({"lib/far.py": "N = 1  # a comment", "notes.md": ""})
    assert score(study) == (1, False)
    apply({"lib/far.py": "N = 2"})
    assert score(study) == (2, True)
    apply({"$FACTOR": "3"})
    assert score(study) == (6, True)


@pytest.mark.parametrize("study", [FUNCTION_STUDY, SCRIPT_STUDY])
def test_runs_never_change_the_study_directory(study, apply, stored):
    files = {"log.txt": "a", "model.txt": "old", "old/x": "", "from/y": "yy"}
    apply(files)
    write_agent(
        "import shutil; print('b', file=open('log.txt', 'a'), end='', flush=True);"
        "pathlib.Path('model.txt').write_text('n'); shutil.rmtree('old'); os.rename('from', 'to');"
        "os.path.exists('old/x') + sum(len(open(n).read()) for n in ('log.txt','model.txt','to/y'))"
    )
    commands = {"commands": {"A": "python agent.py {seed}"}} if "commands" in study else {}
    assert stored(study | commands, runs=2).runs["auc"].tolist() == [5, 5]
    assert {name: Path(name).read_text() for name in files} == files


def test_output_directories_are_no_inputs(apply, score):
    write_agent("os.makedirs('runs/a', exist_ok=True); open('runs/a/log', 'w').write('x')")
    assert score(SCRIPT_STUDY) == (1, True)
    subprocess.run([sys.executable, "agent.py"], check=True, capture_output=True)
    assert score(SCRIPT_STUDY) == (1, False)


def test_variable_values_are_never_stored(apply, stored):
    apply({"$API_SECRET": "s3cret-value"})
    write_agent("len(os.environ['API_SECRET'])")
    results = stored(FUNCTION_STUDY)
    files = [path for path in results.folder.rglob("*") if path.is_file()]
    assert any(b"$API_SECRET" in path.read_bytes() for path in files)
    assert not any(b"s3cret-value" in path.read_bytes() for path in files)


def test_variables_that_an_import_sets_do_not_outlive_it(apply, score):
    code = "import os\nos.environ.setdefault('FACTOR', open('.env').read())\n"
    apply({"agent.py": code + "def train(run): return int(os.environ['FACTOR'])", ".env": "1"})
    assert score(FUNCTION_STUDY) == (1, True)
    apply({".env": "2"})
    assert score(FUNCTION_STUDY) == (2, True)


def test_workers_of_a_running_ray_get_the_present_variables(apply, stored, ray_session):
    write_agent("int(os.environ.get('FACTOR', 1))")
    apply({"$FACTOR": "2"})
    assert stored(FUNCTION_STUDY, engine="ray").runs["auc"].item() == 2


REGISTRIES = {
    "base class": (
        "AGENTS = []\nclass Base:\n    def __init_subclass__(cls): AGENTS.append(cls)",
        "class Greedy(library.Base):",
    ),
    "decorator": ("AGENTS = []\nadd = AGENTS.append", "@library.add\nclass Greedy:"),
}


@pytest.mark.parametrize(("library", "header"), REGISTRIES.values(), ids=REGISTRIES)
def test_registered_definition_is_in_the_key(library, header, apply, score):
    for reward in (1, 2):
        agent = f"import library\n{header}\n    N = {reward}\n"
        agent += "def train(run): return library.AGENTS[0].N"
        apply({"library.py": library, "agent.py": agent})
        assert score(FUNCTION_STUDY) == (reward, True)


NOTEBOOK = """
    import gymnasium as gym, helper, ray_experiments as rx
    from gymnasium.envs.classic_control import cartpole

    def look_up(run):
        return globals().get("BO" + "NUS", 0)
    def use_helper(run):
        import helper
        return helper.get_total()
    def use_library(run):
        return gym.make("CartPole-v1").unwrapped.extra

    def print_scores():
        functions = {"a": look_up, "b": use_helper, "c": use_library}
        study = {"functions": functions, "algorithms": list(functions)}
        results = rx.run(study, wandb="off", figures=False, engine="inline")
        print(*results.runs.sort_values("algorithm")["auc"].astype(int))

    for BONUS in (1, 2):
        helper.N = BONUS
        helper.TABLE["x"] = 10 * BONUS
        cartpole.CartPoleEnv.extra = BONUS
        print_scores()
"""


def test_state_that_a_notebook_sets_reaches_runs(apply):
    helper = "N, TABLE = 0, {}\ndef get_total(): return N + sum(TABLE.values())"
    apply({"notebook.py": NOTEBOOK, "helper.py": helper})
    variables = os.environ | {"PYTHONPATH": str(Path(rx.__file__).parents[1])}
    printed = subprocess.check_output([sys.executable, "notebook.py"], env=variables, text=True)
    assert [line for line in printed.splitlines() if line[:1].isdigit()] == ["1 11 1", "2 22 2"]


def test_unpicklable_global_is_refused(stored):
    namespace = {"__name__": "__main__"}
    exec("import threading\nLOCK = threading.Lock()\ndef train(run): return id(LOCK)", namespace)
    with pytest.raises(rx.InputError, match="cannot be sent to a worker"):
        stored({"functions": {"A": namespace["train"]}, "algorithms": ["A"]})


@pytest.mark.parametrize(
    ("name", "cause"),
    [("file size", "read x,"), ("listing", "read levels"), ("unset variable", "variable FACTOR")],
)
def test_run_on_another_machine_fails_if_it_lacks_an_input(name, cause, apply, stored, tmp_path):
    """The stored study runs as on a cluster's head: with a manifest, and without its directory."""
    statements, files, _ = CASES[name]
    apply(files)
    write_agent(statements)
    [plan] = load_plans(FUNCTION_STUDY)
    head = Store(tmp_path / "head")
    head.write_plan(plan)
    head.inputs.write_manifests({str(Path.cwd()): Manifest.from_directory(str(Path.cwd()))})
    os.chdir(tmp_path)
    Path("study").rename("out of reach")
    os.environ.pop("FACTOR", None)
    with pytest.raises(rx.TrialsFailed, match=cause):
        stored(head.directory, head.directory)


def test_reuse_keeps_runs_after_adding_a_parameter(apply, score):
    apply({"agent.py": "def train(run, *, x=1): return x"})
    assert score(FUNCTION_STUDY) == (1, True)
    apply({"agent.py": "def train(run, *, x=1, y=0): return x + y"})
    assert score(FUNCTION_STUDY, reuse=True) == (1, False)


def test_package_upgrade_is_announced_on_reuse(apply, score, caplog, monkeypatch):
    write_agent("importlib.import_module('file' + 'lock') and 1")
    apply({"agent.py": "import filelock\n" + Path("agent.py").read_text()})
    score(FUNCTION_STUDY)
    score(FUNCTION_STUDY)
    assert "reuses runs" not in caplog.text
    get_version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata,
        "version",
        lambda name: "99" if name == "filelock" else get_version(name),
    )
    assert score(FUNCTION_STUDY) == (1, False)
    assert f"filelock {get_version('filelock')} (now 99)" in caplog.text


def test_record_of_format_2_still_detects_an_edit(apply, score, tmp_path):
    apply({"../n": "1"})
    write_agent("int(open('STUDY/../n').read())")
    score(FUNCTION_STUDY)
    [path] = (tmp_path / "results/outside").glob("*.json")
    digests = {str(tmp_path / "n"): hashlib.sha256(b"1").hexdigest()}
    path.write_text(json.dumps({"rlsweep_format": 2, "digests": digests}))
    assert score(FUNCTION_STUDY) == (1, False)
    apply({"../n": "2"})
    assert score(FUNCTION_STUDY) == (2, True)
