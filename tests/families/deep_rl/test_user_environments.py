"""Studies of users' own environments, from files and from Python."""

import gymnasium as gym
import numpy as np
import pytest

from ray_experiments import InputError, TrialsFailed, load
from ray_experiments.runner import load_plans

TINY = {"iterations": 2, "algorithms": {"PG": {"batch_size": 10, "size": 4}}}
RESCALE = "gymnasium.wrappers.RescaleAction"
MODULE = '''
import gymnasium as gym, numpy as np

class OneStep(gym.Env):
    """Has episodes of one step."""
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = {actions}

    def __init__(self, **kwargs):
        self.kwargs = kwargs

    def reset(self, *, seed=None, options=None):
        return np.float32([1]), {{}}

    def step(self, action):
        {before}
        return np.float32([1]), {reward}, True, False, {{}}

gym.register("OneStep-v0", OneStep)
'''


@pytest.fixture
def write_study(tmp_path):
    """Return a function that writes an environment and its study, and returns the study's path."""

    def write(
        reward, config="", actions="gym.spaces.Discrete(2)", before="", directory=tmp_path / "study"
    ):
        (tmp_path / "study").mkdir(exist_ok=True)
        directory.mkdir(exist_ok=True)
        (directory / "one_step.py").write_text(
            MODULE.format(reward=reward, actions=actions, before=before)
        )
        study = tmp_path / "study" / "study.yaml"
        grid = "{batch_size: 100, size: 4, learning_rate: 0.1}"
        study.write_text(
            f"env: one_step:OneStep-v0\niterations: 15\nalgorithms: {{PG: {grid}}}\n{config}\n"
        )
        return study

    return write


def get_final(results):
    return results.best["final"].item()


def test_integer_keys_reach_the_environment(write_study, stored):
    study = write_study("self.kwargs['table'].get(4, 0)", "env_kwargs: {table: {4: 13, 5: .inf}}")
    results = load(stored(study).folder)
    assert get_final(results) == 13
    assert results.evaluate(episodes=1)["return"].item() == 13


def test_box_actions_are_clipped_to_the_space(write_study, stored):
    results = stored(write_study("action[0]", actions="gym.spaces.Box(0, 1, (1,))"))
    assert results.curves()["MaxReturn"].max() == 1
    assert results.policy()([1]) == 1


def test_a_policy_gives_the_environments_own_action(write_study, stored):
    study = write_study("action == -1", actions="gym.spaces.Discrete(3, start=-1)")
    results = load(stored(study).folder)
    assert results.policy()(np.float32([1])) == -1

    [setting] = results.settings.values()
    for space in ("observation_space", "action_space"):  # which the first release did not store
        del setting.notes["environment"][space]
    assert results.policy()(np.float32([1])) == -1


@pytest.mark.parametrize("path", ["self.kwargs['path']", "'value.txt'"])
def test_a_data_file_is_sent_along_and_is_part_of_the_key(write_study, stored, path):
    config = "env_kwargs: {path: value.txt}" if "kwargs" in path else ""
    study = write_study(f"float(open({path}).read())", config)
    for value in (1, 7):
        study.with_name("value.txt").write_text(str(value))
        assert get_final(stored(study)) == value


def test_a_module_outside_the_study_directory_is_part_of_the_key(
    write_study, stored, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path / "library")
    for reward in (1, 7):
        assert get_final(stored(write_study(reward, directory=tmp_path / "library"))) == reward
    assert "OneStep-v0" not in gym.registry


def test_a_file_that_only_training_reaches_is_an_input(write_study, stored):
    count = "self.steps = getattr(self, 'steps', 0) + 1"
    study = write_study("float(open('late.txt').read()) if self.steps > 500 else 0", before=count)
    with pytest.raises(TrialsFailed, match=r"late\.txt"):
        stored(study)
    for value in (3, 4):
        study.with_name("late.txt").write_text(str(value))
        assert get_final(stored(study)) == value


def test_a_variable_and_an_optional_hidden_file_are_inputs(write_study, stored, monkeypatch):
    reward = "float(os.getenv('REWARD', 1)) + os.path.exists('.bonus')"
    study = write_study(reward, before="import os")
    assert get_final(stored(study)) == 1
    monkeypatch.setenv("REWARD", "5")
    assert get_final(stored(study)) == 5
    study.with_name(".bonus").touch()
    assert get_final(stored(study)) == 6


@pytest.mark.parametrize(
    ("config", "clips"),
    [
        ({"env": "MountainCarContinuous-v0"}, True),
        ({"env": "LunarLanderContinuous-v3"}, False),
        ({"env": "Reacher-v5"}, False),
        ({"env": "Reacher-v5", "wrappers": [{RESCALE: {"min_action": 0, "max_action": 1}}]}, True),
    ],
)
def test_a_key_mentions_clipping_only_where_that_can_change_numbers(config, clips):
    [plan] = load_plans(TINY | config)
    assert ("clips_actions" in plan.sweeps[0].setting.inputs) == clips


def test_wrappers_apply_in_order(write_study, stored):
    clip = "gymnasium.wrappers.ClipReward: {max_reward: 1}"
    study = write_study(5, f"wrappers: [{clip}, extras.double]")
    study.with_name("extras.py").write_text(
        "import gymnasium\n"
        "def double(env): return gymnasium.wrappers.TransformReward(env, lambda r: 2 * r)\n"
    )
    assert get_final(stored(study)) == 2
    assert get_final(stored(write_study(5, f"wrappers: ['extras:double', {clip}]"))) == 1


def test_the_time_limit_counts_the_steps_inside_a_wrapper(stored):
    skipping = {"gymnasium.wrappers.MaxAndSkipObservation": {"skip": 4}}
    results = stored(TINY | {"env": "MountainCar-v0", "wrappers": [skipping]})
    assert (results.curves()["EpLenMean"].max(), get_final(results)) == (50, -200)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"wrappers": ["gymnasium.wrappers.ClipRewards"]},
            "wrapper gymnasium.wrappers.ClipRewards",
        ),
        ({"wrappers": [{"gymnasium.wrappers.ClipReward": 1}]}, "each of wrappers should be"),
        ({"env": 7}, "env should be a Gymnasium id"),
        ({"env": lambda: "CartPole-v1"}, "must inherit from the gymnasium.Env"),
    ],
)
def test_a_bad_config_is_rejected(stored, config, message):
    with pytest.raises(InputError, match=message):
        stored(TINY | {"env": "CartPole-v1"} | config)


def create_env_class(reward):
    class Steps(gym.Env):
        observation_space = gym.spaces.Dict(cell=gym.spaces.Discrete(6))
        action_space = gym.spaces.MultiBinary(2)

        def __init__(self, bonus=lambda: 0):
            self.bonus = bonus

        def reset(self, *, seed=None, options=None):
            self.cell = 0
            return {"cell": 0}, {}

        def step(self, action):
            self.cell += 1
            return {"cell": self.cell}, reward + self.bonus(), self.cell == 5, False, {}

    return Steps


@pytest.mark.slow_except("class", "factory", "id")
@pytest.mark.parametrize("form", ["class", "factory", "id", "__main__:id", "factory of an id"])
def test_an_environment_of_a_script_runs_and_is_keyed_by_its_code(form, stored, monkeypatch):
    for reward in (1, 2):
        env_class = create_env_class(reward)
        spec = gym.envs.registration.EnvSpec("Steps-v0", env_class)
        monkeypatch.setitem(gym.registry, spec.id, spec)
        env = {
            "class": env_class,
            "factory": lambda env_class=env_class: env_class(),
            "id": "Steps-v0",
            "__main__:id": "__main__:Steps-v0",
            "factory of an id": lambda: gym.make("Steps-v0"),
        }[form]
        results = stored(TINY | {"env": env})
        del gym.registry[spec.id]
        assert get_final(results) == 5 * reward
        assert results.evaluate(episodes=1)["return"].item() == 5 * reward
    loaded = load(results.folder)
    assert loaded.policy()({"cell": 3}) in env_class.action_space
    with pytest.raises(InputError, match="defined in a script or notebook"):
        loaded.evaluate()


def test_a_scripts_id_for_one_of_gymnasiums_classes_is_keyed_by_its_arguments(stored, monkeypatch):
    for limit in (3, 4):
        entry_point = "gymnasium.envs.classic_control:CartPoleEnv"
        spec = gym.envs.registration.EnvSpec("Short-v0", entry_point, max_episode_steps=limit)
        monkeypatch.setitem(gym.registry, spec.id, spec)
        assert get_final(stored(TINY | {"env": "Short-v0"})) == limit


def test_an_argument_may_be_any_object(stored):
    study = TINY | {"env": create_env_class(1)}
    assert get_final(stored(study | {"env_kwargs": {"bonus": lambda: 1}})) == 10
    assert get_final(stored(study | {"env_kwargs": {"bonus": lambda: 2}})) == 15


def test_pixel_observations_get_their_render_mode(stored):
    def shrink(env):
        space = gym.spaces.Box(0, 255, (4, 6, 3), np.uint8)
        return gym.wrappers.TransformObservation(env, lambda image: image[::100, ::100], space)

    wrappers = [gym.wrappers.AddRenderObservation, shrink]
    env_kwargs = {"render_mode": "rgb_array", "max_episode_steps": 2}
    config = {"env": "CartPole-v1", "env_kwargs": env_kwargs, "wrappers": wrappers}
    assert stored(TINY | config).policy().widths[0] == 72


def test_a_run_that_carries_state_starts_over_and_says_why(stored, interrupt_at, tmp_path, caplog):
    study = {"env": "CartPole-v1", "wrappers": ["gymnasium.wrappers.NormalizeObservation"]}
    study |= {"iterations": 6, "algorithms": {"PG": {"batch_size": 100}}, "rollout_actors": 2}
    expected = stored(study, tmp_path / "uninterrupted").runs["auc"].item()
    assert caplog.text.count("starts over if it is interrupted") == 1
    iterations = interrupt_at(3)
    with pytest.raises(KeyboardInterrupt):
        stored(study)
    assert stored(study).runs["auc"].item() == expected
    assert iterations == [0, 1, 2, *range(6)]


@pytest.mark.slow
def test_rollout_actors_give_the_same_curve_and_print_only_to_the_log(
    write_study, stored, tmp_path, ray_session, capfd
):
    study = write_study(
        "action + self.kwargs['extra']", "env_kwargs: {extra: 2}", before="print('env_output')"
    )
    alone = stored(study, tmp_path / "alone").curves()["AverageReturn"].tolist()
    capfd.readouterr()
    study.write_text(study.read_text() + "rollout_actors: 2\n")
    shared = stored(study, engine="ray")
    assert shared.curves()["AverageReturn"].tolist() == alone
    assert "env_output" not in "".join(capfd.readouterr())
    logs = "".join(path.read_text() for path in shared.folder.rglob("*.log"))
    assert logs.count("env_output") >= 1500


def test_an_environment_that_stalls_at_start_up_is_named_and_its_prints_are_dropped(
    write_study, monkeypatch, caplog, capsys
):
    monkeypatch.setattr(
        "ray_experiments.families.environments.resolver.STALL_TIMEOUT_SECONDS", 0.01
    )
    load_plans(write_study(1, before="print('env_output'); __import__('time').sleep(0.002)"))
    assert "one_step:OneStep-v0 has not finished its first steps" in caplog.text
    assert "env_output" not in capsys.readouterr().out
