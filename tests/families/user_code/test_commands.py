"""Unchanged scripts: what reaches them, what is read from them, and what their faults cost."""

import json
import sys
from pathlib import Path

import pytest

from ray_experiments.errors import InputError


def make_study(command="python train.py {seed} {flags}", grid=None, **keys):
    return {"commands": {"S": command}, "algorithms": {"S": grid or {}}} | keys


def test_values_reach_a_script_as_text(write, work, tmp_path):
    write(
        {"train.py": "import json, sys\nprint(json.dumps(sys.argv[1:]))\nprint('{\"return\": 1}')"}
    )
    texts = ["two words", 'it\'s "so"', f"$(touch {tmp_path}/made)", "`id`; *", "{seed}", "a\nb"]
    results = work(**make_study("python train.py {a} {flags}", {"a": texts, "b": "$HOME y"}))
    arguments = [json.loads(end.output.splitlines()[0]) for end in results]
    assert arguments == [[text, "--b=$HOME y"] for text in texts]
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("tag", "damage", "fails"),
    [
        ("return", "whole[:-3]", True),
        ("return", "whole[:-60] + bytes([whole[-60] ^ 1]) + whole[-59:]", True),
        ("return", "whole", False),
        ("loss", "whole[:-3]", False),  # The score is printed, so nothing of it is lost.
    ],
)
def test_a_damaged_event_file_never_shortens_a_score(tag, damage, fails, write, work):
    script = f"""
        import tempfile
        from pathlib import Path
        import sys; sys.modules["torch"] = None  # tensorboardX would import it, slowly.
        from tensorboardX import SummaryWriter

        with tempfile.TemporaryDirectory() as unwatched:
            with SummaryWriter(unwatched) as writer:
                for step in range(5):
                    writer.add_scalar("{tag}", step, step + 1)
            whole = next(Path(unwatched).iterdir()).read_bytes()
        Path("events.out.tfevents.1").write_bytes({damage})
        if "{tag}" != "return":
            print('{{"return": 2}}')
    """
    write({"train.py": script})
    [end] = work(**make_study())
    if fails:
        assert "is cut short or damaged" in end.failure
    else:
        assert end.auc == 2


def test_each_run_has_its_own_copy_and_its_own_events(write, work):
    script = """
        import os, helper
        import sys; sys.modules["torch"] = None  # tensorboardX would import it, slowly.
        from tensorboardX import SummaryWriter
        assert not os.path.exists("runs") and os.path.exists("data/x")
        os.remove("data/x")
        with SummaryWriter("runs/deep") as writer:
            for step, value in [(10, 1), (40, 2), (95, 3), (100, helper.LAST)]:
                writer.add_scalar("charts/r", value, step)
    """
    write({"src/train.py": script, "src/helper.py": "LAST = 5", "data/x": ""})
    results = work(
        **make_study("python src/train.py {seed}", runs=2, score="charts/r", files=["data"])
    )
    assert [end.auc for end in results] == pytest.approx([2.6, 2.6])


def test_modules_on_an_extended_search_path_come_along(write, work):
    script = "import sys; sys.path.append('lib'); import far; print('{\"return\": %d}' % far.N)"
    write({"train.py": script, "lib/far.py": "N = 4"})
    assert work(**make_study())[0].auc == 4


def test_a_shell_script_runs_with_our_python(write, work):
    write(
        {"go.sh": "#!/bin/sh\npython -c 'import sys; print(sys.prefix)'\nprintf '{\"return\": 2}'"}
    )
    [end] = work(**make_study("./go.sh"))
    assert end.auc == 2
    assert end.output.decode().splitlines()[0] == sys.prefix


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("sys.exit(3)", "exited with status 3"),
        ("os.abort()", "signal 6"),
        ("time.sleep(60)", "longer than its timeout"),
        ("open('missing.txt')", "exited with status 1"),
        ("sys.exit(0)", "logged no rows"),
    ],
)
def test_a_fault_costs_only_its_own_run(write, work, body, cause, wait_until, has_ended):
    script = f"""
        import os, subprocess, sys, time
        print(subprocess.Popen(["sleep", "60"]).pid)
        if sys.argv[1] == "bad":
            {body}
        print('{{"return": 1}}')
    """
    write({"train.py": script})
    timeout = "1.5s" if "timeout" in cause else "1m"  # It includes the script's start-up.
    results = work(**make_study("python train.py {x}", {"x": ["bad", "good"]}, timeout=timeout))
    assert [end.auc for end in results] == [None, 1]
    assert cause in results[0].failure
    assert "Its last lines" in results[0].failure
    wait_until(lambda: all(has_ended(end.output.split()[0]) for end in results), seconds=10)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (make_study("python train.py", {"lr": 1}), "lr reaches the script nowhere"),
        (make_study("python train.py", runs=2), "one run repeated"),
        (make_study("python train.py {lr}"), "lr has no default"),
        (make_study("python train.py {total_steps}"), "gives no total_steps"),
        (make_study("python train.py", env="A", env_kwargs={"wind": 1}), "wind reaches the script"),
        (make_study("python train.py {seed}", {"seed": [1, 2]}), "`runs: 3`"),
        (make_study("python train.py --seed {seed} {flags}", {"seed": [1, 2]}), "`runs: 3`"),
        (make_study("python trian.py"), "no such file"),
        (make_study("train.py"), "python train.py"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(write, resolve, keys, cause):
    write({"train.py": ""})
    with pytest.raises(InputError, match=cause):
        resolve(**keys)


def test_parser_error_suggests_a_style_that_works(write, work):
    script = """
        import argparse, json
        parser = argparse.ArgumentParser()
        parser.add_argument("--buffer-size", type=int)
        parser.add_argument("--double", action="store_true")
        arguments = parser.parse_args()
        print(json.dumps({"return": arguments.buffer_size * (1 + arguments.double)}))
    """
    write({"train.py": script})
    [failed] = work(**make_study("python train.py {flags}", {"buffer_size": 1e6, "double": False}))
    assert "Try {flags:store_true,hyphens}" in failed.failure
    grid = {"buffer_size": 1e6, "double": [False, True]}
    results = work(**make_study("python train.py {flags:store_true,hyphens}", grid))
    assert [result.auc for result in results] == [1e6, 2e6]


def test_list_that_the_parser_would_misread_is_rejected(write, work):
    script = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--levels", nargs="+")
        print({"return": len(parser.parse_args().levels)})
    """
    write({"train.py": script})
    grid = {"levels": [["a", "b", "c"]]}
    with pytest.raises(InputError, match=r"\{flags:nargs\}"):
        work(**make_study("python train.py {flags}", grid))
    assert work(**make_study("python train.py {flags:nargs}", grid))[0].auc == 3


def test_small_seed_survives_multiplication(write, work):
    script = """
        import sys, numpy
        numpy.random.seed(int(sys.argv[1]) * 50_000)
        print({"return": int(sys.argv[1])})
    """
    write({"train.py": script})
    assert "write {seed:small}" in work(**make_study("python train.py {seed}"))[0].failure
    first, second = work(**make_study("python train.py {seed:small}", runs=2))
    assert 0 < first.auc != second.auc > 0


@pytest.mark.parametrize("gpus", [0.25, 1])
def test_gpu_fraction_limits_preallocation(gpus, write, work, monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.75")
    script = """
        import json, os
        print(json.dumps([{k: v for k, v in os.environ.items() if k.startswith(("XLA_", "TF_F"))}]))
        print({"return": 1})
    """
    write({"train.py": script})
    [result] = work(**make_study(resources={"gpus": gpus}))
    [variables] = json.loads(result.output.splitlines()[0])
    if gpus == 1:
        assert variables == {"XLA_CLIENT_MEM_FRACTION": "0.75"}
    else:
        assert 0.2 <= float(variables.pop("XLA_PYTHON_CLIENT_MEM_FRACTION")) <= 0.25
        assert variables == {
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        }
