import json
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_experiments import InputError, get_task
from ray_experiments.config.loader import BUILT_IN_STUDIES
from ray_experiments.runner import load_plans
from ray_experiments.storage.filesystem import to_directory_name

VALID_STUDY = (
    "task: collision\nsteps: 20000\nalgorithms:\n  GTD2: {alpha: [0.001, 0.5], lmbda: 0}\n"
)
AUTHORS_CONFIG = {
    "agent": "TD",
    "environment": "Chain",
    "task": "EightStateCollision",
    "number_of_runs": 2,
    "number_of_steps": 100,
    "sub_sample": 1,
    "meta_parameters": {"alpha": [0.25, 0.000003814], "lmbda": 0.1},
}


def list_instances(source, *assignments):
    [plan] = load_plans(source, assignments)
    return [instance for sweep in plan.sweeps for instance in sweep.list_instances()]


def write_file(directory, content, name="study.yaml"):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        VALID_STUDY.replace("0.001", "1e-3"),
        VALID_STUDY.replace("20000", "2e4"),
        VALID_STUDY.replace("20000", "20_000"),
        VALID_STUDY.replace("20000", '"20000"').replace("0.5", "'0.5'"),
        VALID_STUDY.replace("\n", "\r\n").encode("utf-8-sig"),
        VALID_STUDY.encode("utf-16"),
        VALID_STUDY.replace("GTD2", "gtd2").replace("collision", "Collision"),
        VALID_STUDY.replace("lmbda", "lambda"),
        VALID_STUDY.replace("lmbda", "λ").replace("alpha", "α"),
        VALID_STUDY.replace("0.5]", "0.5, 0.50, 1e-3]").replace(
            "lmbda: 0", "lmbda: [0, 0.0, -0.0]"
        ),
        json.dumps(
            {"task": "collision", "algorithms": {"GTD2": {"alpha": [0.001, 0.5]}}}, indent="\t"
        ),
        "task: collision\nalgorithms:\n  GTD2:\n    - alpha: 0.001\n    - alpha: [0.001, 0.5]\n",
    ],
)
def test_equivalent_spellings_and_encodings_give_the_same_instances(content, tmp_path):
    clean = list_instances(write_file(tmp_path, VALID_STUDY))
    assert len(clean) == 2
    assert list_instances(write_file(tmp_path, content)) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("alpha", "alhpa", "algorithms.GTD2: unknown parameter 'alhpa'. Did you mean 'alpha'"),
        ("GTD2: {", "TD: {zeta: 0.5, ", "unknown parameter 'zeta'"),
        ("lmbda: 0", "lmbda: 1.5", "lmbda: should be less than or equal to 1, not 1.5"),
        ("0.001", "-1", "alpha: should be greater than 0"),
        ("0.001", ".nan", "alpha: should be .*, not nan"),
        ("0.001", "true", "alpha: should be a number"),
        ("[0.001, 0.5]", "[]", "alpha: the list of values is empty"),
        ("lmbda: 0", "lmbda: 0, lmbda: 1", 'line 4: duplicate key "lmbda"'),
        ("lmbda: 0", "lmbda: 0, lambda: 1", "lmbda is given twice"),
        ("lmbda: 0", "lmbda: 0,5", "lmbda: a comma stands before 5. Write one half as 0.5"),
        ("{alpha: [0.001, 0.5], lmbda: 0}", "\n    lmbda: 0,5", "Write one half as 0.5"),
        ("lmbda: 0", "eta: [1,5, 2]", "decimal commas"),
        ("[0.001, 0.5]", "[0,5]", "alpha: should be greater than 0"),
        ("[0.001, 0.5]", "{log2: [0, -3]}", "above its high end"),
        ("[0.001, 0.5]", "{uniform: [0.1, 1]}", "needs the study's `search` key"),
        ("steps", "step", "unknown key 'step'. Did you mean 'steps'"),
        ("steps: 20000", "steps: 2.5", "steps should be a valid integer"),
        ("steps: 20000", "steps: 1e12", "less than or equal to 10000000"),
        ("steps", "iterations", "iterations applies only to a study with `env`"),
        ("steps: 20000", "select: best", "select should be 'auc' or 'final'"),
        ("steps: 20000", "features: missing.npy", "missing.npy: No such file"),
        ("steps: 20000", "extends: study.yaml", "extends itself"),
        ("collision", "colision", "Did you mean 'collision'"),
        ("GTD2", "GDT2", "Did you mean 'GTD2'"),
        ("  GTD2", "\tGTD2", "line 4: .* indent with spaces"),
        ("steps: ", "steps:\N{NO-BREAK SPACE}", "no-break spaces"),
        ("task: collision\n", "", "give either `task`"),
        (VALID_STUDY, "", "a study is a mapping"),
        (VALID_STUDY, "task: !!python/name:os.system", "could not determine a constructor"),
    ],
)
def test_bad_input_exits_2_naming_the_file_and_the_cause(old, new, message, rlsweep, tmp_path):
    path = write_file(tmp_path, VALID_STUDY.replace(old, new))
    result = rlsweep("run", path)
    assert (result.status, result.out) == (2, "")
    with pytest.raises(InputError, match=message) as raised:
        load_plans(path)
    assert str(path) in result.err
    assert result.err == f"rlsweep: {raised.value}\n"
    assert list(tmp_path.iterdir()) == [path]


def test_a_billion_instances_are_rejected_without_listing_them():
    thousand = np.linspace(0.001, 1, 1000)
    grid = dict.fromkeys(("alpha", "lmbda", "eta"), thousand)
    with pytest.raises(InputError, match="1,000,000,000 instances are past the limit of 1,000,000"):
        load_plans({"task": "collision", "algorithms": {"GTD": grid}})


@pytest.mark.parametrize("name", [name for name in BUILT_IN_STUDIES if not name.startswith("p")])
def test_built_in_studies_have_their_published_sizes(name):
    sizes = {"cartpole": 6, "inverted-pendulum": 42, "lunar-lander": 1, "half-cheetah": 9}
    sizes |= {"half-cheetah-ablation": 4, "gae": 4, "multi-step": 5}
    sizes |= {"baird": 165, "boyan": 429, "random_walk": 429}
    sizes |= {"dqn-acrobot": 1, "dqn-cartpole": 1, "dqn-mountain-car": 1, "sac-pendulum": 1}
    sizes["classic-control"] = 3 * (5 + 3 + 2)  # learning rates × tasks of PPO, DQN and SAC
    assert len(list_instances(name)) == sizes.get(name, 16_416)


def test_set_reaches_keys_parameters_and_single_algorithms():
    selected = list_instances(
        "collision", "algorithms=[td, GTD]", "alpha=0.5", "lambda=0", "GTD.eta=[1,2]"
    )
    assert [list(instance.parameters.values()) for instance in selected] == [
        [0.5, 0],
        [0.5, 0, 1],
        [0.5, 0, 2],
    ]
    [plan] = load_plans("cartpole", ["total_steps=5_000", "runs=2", "name=1e3"])
    assert (plan.name, plan.runs, plan.sweeps[0].setting.inputs["total_steps"]) == ("1e3", 2, 5000)
    with pytest.raises(InputError, match="Did you mean 'steps'"):
        load_plans("collision", ["stepz=5"])


def test_the_resolved_study_gives_the_same_instances_again():
    for name in ("baird", "multi-step"):
        assert list_instances(load_plans(name)[0].study) == list_instances(name)


def test_paths_are_relative_to_the_file_that_gives_them(tmp_path):
    write_file(tmp_path, VALID_STUDY + "features: data\\x.npy\n", "a/base.yaml")
    (tmp_path / "a/data").mkdir()
    np.save(tmp_path / "a/data/x.npy", np.eye(8))
    child = write_file(tmp_path, "extends: ../a/base.yaml\n", "b/child.yaml")
    assert list_instances(child) == list_instances(tmp_path / "a/base.yaml")
    assert list_instances(child) != list_instances(write_file(tmp_path, VALID_STUDY))


def test_the_authors_files_and_directory_trees(tmp_path, rlsweep, without_ray):
    rooms = {"environment": "FourRoomGridWorld", "task": "LearnEightPoliciesTileCodingFeat"}
    files = {
        "Chain/TD/TD.json": AUTHORS_CONFIG
        | {"meta_parameters": AUTHORS_CONFIG["meta_parameters"] | {"eta": [1, 2]}},
        "Chain/TDRC/TDRC.json": AUTHORS_CONFIG | {"agent": "TDRC", "meta_parameters": {}},
        "Rooms/HTD/HTD.json": AUTHORS_CONFIG | rooms | {"agent": "HTD"},
    }
    for name, config in files.items():
        write_file(tmp_path / "Experiments", json.dumps(config), name)
    result = rlsweep("run", "Experiments", "--no-figures", "--wandb", "off")
    assert result.status == 0
    assert "TD has no eta, so it is ignored" in result.err
    rows = rlsweep("export", "results/Experiments-collision").out.splitlines()
    assert [row.split(",")[:6] for row in rows[1:]] == [
        ["TD", "0.25", "0.1", "", "", "2"],
        ["TD", "0.000003814", "0.1", "", "", "2"],
        ["TDRC", "0.001953125", "0", "16", "1", "2"],
    ]
    curves = rlsweep("export", "results/Experiments-four_rooms", "--curves").out
    assert len(curves.splitlines()) == 1 + 2 * 100


@given(name=st.text(min_size=1))
def test_any_name_is_one_visible_part_of_a_path(name):
    directory = to_directory_name(name)
    assert directory and "/" not in directory and not directory.startswith(".")
    assert len(directory.encode()) <= 255


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {"states": [[0, 1, 3]], "actions": [[0, 0]]},
            "run 0, step 1: .* from state 1 by action 0",
        ),
        (
            {"states": [[4, 5], [0, 1]], "actions": [[0], [1]]},
            "run 1, step 0: the behaviour cannot",
        ),
        ({"states": [[0, 1, 9]], "actions": [[0, 0]]}, "run 0, step 2: state 9"),
        ({"states": [[0, 1]], "actions": [[0, 0]]}, r"states must be \(runs, steps \+ 1\)"),
        ({"states": [[0, 1]]}, "needs the arrays"),
        ({"states": np.array([{}]), "actions": [[0]]}, "an array holds object values"),
    ],
)
def test_wrong_trajectories_are_rejected(arrays, message, tmp_path):
    np.savez(tmp_path / "logged.npz", **arrays)
    with pytest.raises(InputError, match=f"logged.npz: {message}"):
        load_plans(
            {"task": "collision", "trajectories": tmp_path / "logged.npz", "algorithms": ["TD"]}
        )


def test_loading_never_unpickles(tmp_path):
    class Tripwire:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    np.savez(
        tmp_path / "task.npz", **get_task("boyan").arrays() | {"start": np.array([Tripwire()])}
    )
    np.save(tmp_path / "features.npy", np.array([Tripwire()]))
    for config in (
        {"task": tmp_path / "task.npz"},
        {"task": "boyan", "features": tmp_path / "features.npy"},
    ):
        with pytest.raises(InputError, match="object values"):
            load_plans(config | {"algorithms": ["TD"]})
    assert not (tmp_path / "unpickled").exists()


def test_a_task_file_past_the_limit_is_rejected_from_its_header(tmp_path):
    arrays = get_task("boyan").arrays() | {"transitions": np.zeros((3000, 1, 3000), bool)}
    np.savez_compressed(tmp_path / "task.npz", **arrays)
    with pytest.raises(InputError, match=r"task\.npz: .* limit of 2,048 states"):
        get_task(tmp_path / "task.npz")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def Own(step, w):\n    return {'w': w\n", "own.py, line 2: SyntaxError"),
        ("x = 1\nimport missing_module\n", "own.py, line 2: ModuleNotFoundError"),
        ("def Onw(step, w): return {'w': w}", "Did you mean 'Onw'"),
        ("def Own(step, w, *, kappa): return {'w': w}", "kappa has no default"),
        ("def Own(step, w, *, auc=1): return {'w': w}", "Own: a parameter cannot be called 'auc'"),
    ],
)
def test_wrong_rule_files_are_rejected(source, message, tmp_path):
    write_file(tmp_path, textwrap.dedent(source), "own.py")
    with pytest.raises(InputError, match=message):
        load_plans(write_file(tmp_path, "task: boyan\nrules: {Own: own.py}\nalgorithms: [Own]"))
