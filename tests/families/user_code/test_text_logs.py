"""Scripts that write a table or print plain text, and those that read a YAML file."""

import json
import shutil

import numpy as np
import pytest
import yaml

from ray_experiments.errors import InputError
from ray_experiments.families.user_code.commands.text_logs import TextLogReader
from ray_experiments.families.user_code.scoring import score_rows
from ray_experiments.families.user_code.script_options import ScriptOptions
from ray_experiments.families.user_code.seeds import compute_run_seed

POINTS = [[100, 1.5], [2000, -2]]
PATTERN = r"step (?P<step>\S+) return (?P<return>\S+)"


def get_points(log, metric="return"):
    return np.column_stack([log["step"], log[metric]])[~np.isnan(log[metric])].tolist()


@pytest.fixture
def read_log(tmp_path):
    """Read `text` as the log file of a finished run."""

    def read(text, score="return", **options):
        (tmp_path / "log.csv").write_bytes(text.encode())
        reader = TextLogReader(
            score, ScriptOptions(log="log.csv", **options), "**/log.csv", [tmp_path]
        )
        return get_points(score_rows(reader.read_final_rows(), score).log, score)

    return read


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("step,return\n100,1.5\n2000,-2", {}),
        ('\ufeff"Step", "return"\r\n"100", "1.5"\r\n\r\n"2,000", "-2e0"\r\n', {}),
        ("Run 4, DQN\n\n# a comment\nreturn;step;\n1.5;100;\n;150;\nNA;170;\n-2;2000;\n", {}),
        ("# step,return\n100,1.5\n# resumed\nstep,return\n2000,-2\n", {}),
        (',step,return,note\n0,100,1.5,"a,\nb"\n1,2000,-2,\n', {}),
        ("Epoch\treturn\tTotalEnvInteracts\n0\t1.5\t100\n1\t-2\t2000\n", {}),
        ("step,frames,return\n1,100,1.5\n2,2000,-2\n", {"step": "frames"}),
        ('#{"t_start": 1.0, "env_id": "A"}\nr,l,t\r\n1.5,100,0.1\r\n-2,1900,0.2\r\n', {}),
        ("step 100 return 1.5, ok\rstep 2,000 return \x1b[31m-2\x1b[0m.\n", {"pattern": PATTERN}),
        (
            "| rew | 1.5 |\n| n | 100 |\n| rew | -2 |\n| n | 2000 |\n",
            {"pattern": r"rew \| (?P<return>\S+) \|\n\| n \| (?P<step>\d+)"},
        ),
        (
            "n=100\nreturn=1.5\nn=2000\nreturn=-2\n",
            {"pattern": [r"^return=(?P<return>.+)", r"^n=(?P<n>.+)"], "step": "n"},
        ),
    ],
)
def test_forms_of_one_log(read_log, text, options):
    assert read_log(text, **options) == POINTS


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("step;return\n100;1,5\n", {}, "log.csv: line 2: 'return' should be one number"),
        ("step,return\n100,1,5\n", {}, "line 2 has 3 values, but the header has 2"),
        ("step,return,loss\n100,1,5\n200,2", {}, "line 3 has 2 values"),
        ("step,returns\n100,1\n", {}, "Did you mean 'returns'"),
        ("return,return\n1,2\n", {}, "several columns are named 'return'"),
        ("step,return\n,1\n", {}, "line 2: 'return' has a value, but 'step' has none"),
        ("step,return\n1,\n", {}, "log.csv has no value of 'return'"),
        ("step,return\n1,1\n", {"step": "frames"}, "unknown column 'frames'"),
        ("step,return\n1,1\n50,1\n99,1\n1,1\n50,1\n", {}, "restarts"),
        ("return 1e-05\n", {"pattern": r"return (?P<return>[\d.]+)"}, "only '1' of '1e-05'"),
        ("r 1\nn 5\n", {"pattern": ["r (?P<return>.+)", "n (?P<step>.+)"]}, "precedes the first"),
        ("nothing\n", {"pattern": PATTERN}, "`pattern` matched no value of 'return'"),
    ],
)
def test_an_unreadable_log_names_the_cause(read_log, text, options, expected):
    with pytest.raises(InputError, match=expected):
        read_log(text, **options)


def test_a_table_is_followed_while_it_grows(tmp_path):
    (tmp_path / "log.csv").write_text("step,return\n100,1.5\n2000,-")
    reader = TextLogReader("return", ScriptOptions(log="log.csv"), "**/log.csv", [tmp_path])
    reader.read_events(1)
    assert reader.merge_rows().last == {"step": 100, "return": 1.5}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"pattern": "(?<return>.*)"}, "A group is"),
        ({"pattern": "(?P<reward>.*)"}, "`score` is 'return', but there is no group"),
        ({"log": "/tmp/progress.csv"}, "would be shared by all runs"),
        ({"log": "{rate}.csv"}, "`log` has {rate}, but the command does not"),
        ({"logs": "a.csv"}, "Did you mean 'log'"),
        ({"seed_parameter": "seed"}, "seed reaches the script nowhere"),
    ],
)
def test_bad_options_are_refused(write, resolve, entry, expected):
    write({"train.py": ""})
    with pytest.raises(InputError, match=expected):
        resolve(commands={"S": {"run": "python train.py"} | entry}, algorithms={"S": {}})


def test_a_run_does_not_see_the_log_of_an_earlier_run(write, work):
    script = """
        import os, sys
        is_new = not os.path.exists(sys.argv[1])
        with open(sys.argv[1], "a") as file:
            file.write("step,return\\n" * is_new + f"100,{sys.argv[2]}\\n")
    """
    write({"train.py": script, "logs/progress.csv": "step,return\n50,99\n"})
    entry = {"run": "python train.py logs/progress.csv {rate}", "log": "progress.csv"}
    results = work(commands={"S": entry}, algorithms={"S": {"rate": [1, 2]}})
    assert [get_points(result.log) for result in results] == [[[100, 1]], [[100, 2]]]


def test_a_pattern_reads_standard_error(write, work):
    script = """
        import logging
        logging.warning("step 100 return 1.5")
        logging.warning("step 2000 return -2")
    """
    write({"train.py": script})
    [result] = work(
        commands={"S": {"run": "python train.py", "pattern": PATTERN}}, algorithms={"S": {}}
    )
    assert get_points(result.log) == POINTS


def test_config_is_a_yaml_file_that_pyyaml_reads(write, work):
    write(
        {"train.py": "import sys\nprint(repr(open(sys.argv[1]).read()))\nprint('{\"return\": 1}')"}
    )
    grid = {"optimizer.rate": 1e-5, "optimizer.name": "on", "size": 1e6, "text": "1:2 é", "x": None}
    keys = {"commands": {"S": "python train.py {config}"}, "seed_parameter": "run.seed"}
    results = work(**keys, algorithms={"S": grid}, runs=2, seed=3)
    config = yaml.safe_load(eval(results[1].output.splitlines()[0]))
    expected = {
        "optimizer": {"name": "on", "rate": 1e-5},
        "size": 10**6,
        "text": "1:2 é",
        "x": None,
    }
    expected["run"] = {"seed": compute_run_seed(3, 1, False)}
    assert json.dumps(config, sort_keys=True) == json.dumps(expected, sort_keys=True)


def test_a_parameter_named_config_keeps_its_placeholder(write, work):
    write({"train.py": "import sys\nprint('{\"return\": %s}' % sys.argv[1], *sys.argv[2:])"})
    commands = {"S": "python train.py {config} {flags}"}
    [result] = work(commands=commands, algorithms={"S": {"config": 3}})
    assert result.auc == 3


@pytest.mark.slow
def test_files_of_stable_baselines3(write, work, tmp_path):
    import pandas as pd
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import configure

    episodes = {}

    class EpisodeRecorder(BaseCallback):
        def _on_step(self):
            for info in self.locals["infos"]:
                if "episode" in info:
                    episodes.setdefault(self.num_timesteps, []).append(info["episode"]["r"])
            return True

    env = make_vec_env("CartPole-v1", n_envs=2, seed=0, monitor_dir="data")
    model = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0)
    model.set_logger(configure("data", ["csv"]))
    model.learn(512, callback=EpisodeRecorder())
    shutil.make_archive("logs", "zip", "data")
    write({"train.py": "import shutil, sys\nshutil.unpack_archive('logs.zip', sys.argv[1])"})
    command = {"run": "python train.py {folder}"}
    monitor, progress, ambiguous = work(
        commands={
            "A": command | {"log": "*.monitor.csv"},
            "B": command | {"log": "{folder}/progress.csv", "score": "rollout/ep_rew_mean"},
            "C": command | {"log": "*.csv"},
        },
        algorithms={"A": {}, "B": {}, "C": {}},
    )
    assert get_points(monitor.log) == [[step, np.mean(x)] for step, x in episodes.items()]
    table = pd.read_csv(tmp_path / "data/progress.csv")
    for name in ("rollout/ep_rew_mean", "train/loss"):
        expected = table[["time/total_timesteps", name]].dropna().to_numpy().tolist()
        assert get_points(progress.log, name) == expected
    assert "matches several files: 0.monitor.csv, 1.monitor.csv, progress.csv" in ambiguous.failure
