"""Scripts that use the installed W&B client, and the macros of W&B's sweep agent."""

import json
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_experiments.core.registry import get_family
from ray_experiments.core.work import RunBatch, WorkerContext
from ray_experiments.errors import InputError
from ray_experiments.families.user_code.commands import templates
from ray_experiments.families.user_code.seeds import compute_run_seed


@pytest.fixture
def run_script(write, work):
    """Run `body` after `import wandb`. Keywords that are not a study's go into the entry."""

    def run(body, grid=None, command="python train.py", study=None, **entry):
        write({"train.py": "import wandb\n" + textwrap.dedent(body)})
        commands = {"S": {"run": command} | entry}
        return work(commands=commands, algorithms={"S": grid or {}}, **study or {})

    return run


def get_points(result, metric):
    is_logged = ~np.isnan(result.log[metric])
    return np.column_stack([result.log["step"], result.log[metric]])[is_logged].tolist()


def test_an_online_script_gets_its_parameters_and_uses_no_service(
    run_script, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    script = """
        import json, os, sys, psutil
        targets = []
        sys.addaudithook(lambda event, args: event == "socket.connect" and targets.append(args[1]))
        assert wandb.login(key="0" * 40)
        defaults = {"rate": 9, "epochs": 2, "size": 1, "seed": 0}
        with wandb.init(project="p", mode="online", config=defaults) as run:
            wandb.config.update({"rate": 7}, allow_val_change=True)
            wandb.config.rate = 8
            print(json.dumps([dict(wandb.config)]))
            open(os.path.join(run.dir, "model"), "w").close()
            wandb.save("train.py")
            artifact = wandb.Artifact("model", type="model")
            artifact.add_file("train.py")
            run.log_artifact(artifact)
            for epoch in range(run.config.size // 1000):
                wandb.log({"return": wandb.config["rate"] * epoch})
            assert run.step == 3 and run.summary["return"] == 1
        assert wandb.run is None and not psutil.Process().children()
        assert all(isinstance(target, str) for target in targets)  # Only Unix sockets.
        try:
            wandb.Api()
        except wandb.Error as error:
            print(error)
    """
    [result] = run_script(
        script, {"rate": 0.5, "size": 3e3}, study={"seed": 4}, seed_parameter="seed"
    )
    assert result.failure is None
    [config] = json.loads(next(x for x in result.output.splitlines() if x.startswith(b"[")))
    assert config == {"rate": 0.5, "epochs": 2, "size": 3000, "seed": compute_run_seed(4, 0, False)}
    assert get_points(result, "return") == [[1, 0], [2, 0.5], [3, 1]]
    assert b"capture_wandb: false" in result.output
    assert not (tmp_path / ".netrc").exists()


def test_rows_follow_the_rules_of_the_client(run_script):
    script = """
        import numpy as np
        run = wandb.init()
        wandb.define_metric("eval/*", step_metric=wandb.define_metric("frames"))
        wandb.log({"val": {"loss": 9}, "image": wandb.Html("<p>"), "array": np.ones(3)}, step=10)
        wandb.log({"val": {"loss": np.float32(1)}, "train": {"loss": 5}}, step=10)
        run.log({"frames": 500}, step=20, commit=False)
        wandb.log({"val": {"loss": np.array([2.0])}, "text": "x"})
        wandb.log({"eval/return": 7})
        wandb.log({"val": {"loss": 3}}, step=30)
        run.summary["best"] = 1
        wandb.summary.update({"val.loss": 0.5})
        wandb.finish()
    """
    [result] = run_script(script, score="val.loss")
    assert get_points(result, "val.loss") == [[10, 1], [20, 2], [30, 3]]
    assert get_points(result, "train/loss") == [[10, 5]]
    assert get_points(result, "eval/return") == [[500, 7]]
    assert get_points(result, "best") == [[30, 1]]
    assert get_points(result, "summary/val.loss") == [[30, 0.5]]
    assert not {"image", "array", "text"} & result.log.keys()
    assert result.auc == pytest.approx((34 * 1 + 33 * 2 + 33 * 3) / 100, abs=0.02)


def test_a_parameter_that_the_script_ignores_fails_the_run(run_script):
    script = (
        'wandb.init(config={"rate": 1})\nwandb.config.update({"x": 1})\nwandb.log({"return": 1})'
    )
    [result] = run_script(script, {"rate": 2})
    assert "did not read rate from wandb.config" in result.failure


def test_rows_arrive_while_the_script_runs(write, resolve):
    script = """
        import time, wandb
        wandb.init()
        wandb.log({"return": 3}, step=50)
        wandb.log({"return": 9}, step=60)  # A later call could still change this row.
        time.sleep(600)
    """
    write({"train.py": script})
    commands = {"S": {"run": "python train.py", "timeout": 120}}
    plan = resolve(commands=commands, algorithms={"S": {}}, total_steps=100)
    [sweep] = plan.sweeps
    worker = get_family("own_code").create_worker()
    try:
        batch = RunBatch(sweep.setting, sweep.list_instances(), range(1))
        worker.start_batch(batch, WorkerContext(plan.data[sweep.setting.data]))
        while not (update := worker.advance_batch()).metrics:
            assert update.failure is None
    finally:
        worker.close()
    assert (update.progress, update.metrics["return"]) == (0.5, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "entry", "expected"),
    [
        ("wandb.summary['return'] = 4", {}, [[1, 4]]),
        ("wandb.summary['a'] = {}; wandb.summary['a']['b'] = 4", {"score": "a.b"}, [[1, 4]]),
        ("log(1); log(5); log(2)", {"score": "return.max"}, [[1, 5]]),
        ("log(1); wandb.summary['return'] = 4", {"log": "wandb"}, [[1, 4]]),
        ("log(1, n=10); log(2, n=30)", {"step": "n"}, [[10, 1], [30, 2]]),
        ("log(1, global_step=10); log(2, global_step=30)", {}, [[10, 1], [30, 2]]),
        ("log(1, step=90); log(2, step=30)", {"step": False}, [[1, 1], [2, 2]]),
        ('log(1); print(\'{"return": 1, "step": 8}\')', {}, [[8, 1]]),
        ("log(1, step=8); print('{\"return\": 1}')", {}, [[8, 1]]),
        ("log(1); print('{\"return\": 2}')", {"log": "wandb"}, [[1, 1]]),
        ("log(1); print('{\"return\": 2}')", {}, "return/stdout, return/wandb"),
        ("log(1); wandb.init(); log(2)", {}, [[1, 1], [2, 2]]),
        ("log(1); wandb.finish(); wandb.init(); log(2)", {}, "in several W&B runs"),
        ("log([1, 2])", {}, "should be one number"),
        ("log(1)", {"step": "n"}, "did not log `step`"),
        ("[log(1, step=n) for n in (1, 50, 99, 1, 50)]", {}, "restarts"),
    ],
)
def test_score_sources(run_script, body, entry, expected):
    prefix = "wandb.init()\nlog = lambda value, **row: wandb.log({'return': value} | row)\n"
    [result] = run_script(prefix + body, **entry)
    if isinstance(expected, str):
        assert expected in result.failure
    else:
        assert get_points(result, entry.get("score", "return")) == expected


@pytest.mark.slow
def test_a_spawned_process_logs_to_the_same_run(run_script):
    script = """
        import multiprocessing

        def evaluate(run):
            run.log({"return": run.config.rate, "step": 20})

        if __name__ == "__main__":
            run = wandb.init()
            run.log({"return": 1, "step": 10})
            process = multiprocessing.get_context("spawn").Process(target=evaluate, args=[run])
            process.start()
            process.join()
    """
    [result] = run_script(script, {"rate": 2})
    assert get_points(result, "return") == [[10, 1], [20, 2]]


@pytest.mark.slow
def test_stable_baselines3_with_its_wandb_callback(run_script):
    script = """
        from stable_baselines3 import A2C
        from wandb.integration.sb3 import WandbCallback
        run = wandb.init(config={"steps": 1}, sync_tensorboard=True, monitor_gym=True)
        model = A2C("MlpPolicy", "CartPole-v1", tensorboard_log=run.dir, seed=0)
        callback = WandbCallback(gradient_save_freq=10, model_save_path=f"models/{run.id}")
        model.learn(run.config.steps, callback=callback, log_interval=20)
        run.finish()
    """
    [result] = run_script(script, {"steps": 300}, score="rollout/ep_rew_mean", log="wandb")
    assert result.log["step"].tolist() == [100, 200, 300]


def test_without_capture_a_parameter_needs_a_placeholder(run_script):
    with pytest.raises(InputError, match="rate reaches the script nowhere"):
        run_script("", {"rate": 2}, capture_wandb=False)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda items: st.lists(items, max_size=2) | st.dictionaries(st.text(), items, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def create_agent_arguments():
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    return create_sweep_command_args


@given(parameters=st.dictionaries(st.sampled_from(["a", "b.c", "d_e", "seed"]), JSON_VALUES))
def test_macros_equal_those_of_the_agent(parameters, create_agent_arguments, tmp_path_factory):
    command = {"args": {name: {"value": value} for name, value in parameters.items()}}
    expected = create_agent_arguments(command)
    for name in expected.keys() - {"args_dict"}:
        assert templates.fill_template([f"${{{name}}}"], {}, parameters) == expected[name]
    directory = tmp_path_factory.getbasetemp()
    [path] = templates.fill_template(["${args_json_file}"], {}, parameters, directory)
    assert [(directory / path).read_text()] == expected["args_json"]
