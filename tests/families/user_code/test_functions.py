"""What a function is given, what it may give back, and what its faults cost."""

import os
import random

import numpy as np
import pytest

from ray_experiments.errors import InputError
from ray_experiments.families.user_code import worker
from ray_experiments.families.user_code.processes import MAX_BYTES_PER_END
from ray_experiments.families.user_code.seeds import compute_run_seed


def make_study(grid=None, **keys):
    return {"functions": {"F": "code.py:train"}, "algorithms": {"F": grid or {}}} | keys


def test_rows_may_be_yielded_logged_or_returned(write, work):
    code = """
        def train(run, *, way):
            if way == "log":
                run.log({"return": 1})
                run.log(3)
                return object()
            rows = ({"return": value} for value in (1, 3))
            return {"yield": rows, "row": {"return": 2}, "number": 2}[way]
    """
    write({"code.py": code})
    assert [end.auc for end in work(**make_study({"way": ["log", "yield", "row", "number"]}))] == [
        2
    ] * 4


@pytest.mark.parametrize("inline", [False, True])
def test_instances_are_paired_and_the_global_generators_seeded(write, work, inline):
    code = """
        import os, random
        import numpy as np
        def train(run, *, x):
            draws = {"rng": run.rng.random(), "random": random.random(), "np": np.random.rand()}
            return {"return": run.seed, "pid": os.getpid()} | draws
    """
    write({"code.py": code})
    results = work(inline, **make_study({"x": [1, 2]}, runs=2, seed=5))
    assert [end.auc for end in results] == [compute_run_seed(5, run, False) for run in (0, 1, 0, 1)]
    for end in results:
        seed = int(end.auc)
        assert end.log["rng"] == np.random.default_rng(seed).random()
        assert end.log["random"] == random.Random(seed).random()
        assert end.log["np"] == np.random.RandomState(seed).rand()
        assert (end.log["pid"] == os.getpid()) == inline


@pytest.mark.slow
def test_torch_is_seeded_even_if_the_function_imports_it(write, work):
    write({"code.py": "def train(run):\n import torch\n return torch.initial_seed() - run.seed"})
    assert [end.auc for end in work(**make_study(runs=3))] == [0, 0, 0]


def test_the_environment_has_its_arguments_wrappers_and_seed(write, work):
    code = """
        def train(run, *, x):
            env = run.make_env()
            start, steps, total, done = env.reset()[0][0], 0, 0, False
            while not done:
                _, reward, _, done, _ = env.step(env.action_space.sample())
                total += reward
            return {"return": total, "start": start}
    """
    write({"code.py": code})
    keys = {"env": "CartPole-v1", "env_kwargs": {"max_episode_steps": 4}, "runs": 2}
    keys["wrappers"] = [{"gymnasium.wrappers.ClipReward": {"max_reward": 0.5}}]
    results = work(**make_study({"x": [1, 2]}, **keys))
    assert [end.auc for end in results] == [2] * 4
    starts = [end.log["start"].item() for end in results]
    assert starts[:2] == starts[2:]
    assert starts[0] != starts[1]


def test_a_vector_environments_processes_get_different_seeds(write, work):
    code = """
        import gymnasium as gym
        def train(run, *, x):
            envs = gym.vector.AsyncVectorEnv([run.make_env] * 2)
            starts = envs.reset()[0]
            envs.close()
            return starts[0, 0] - starts[1, 0]
    """
    write({"code.py": code})
    for inline in (False, True):
        first, second = work(inline, **make_study({"x": [1, 2]}, env="CartPole-v1"))
        assert first.auc == second.auc != 0


def test_env_is_only_a_label_until_it_is_made(write, work):
    write({"code.py": "def train(run, *, make):\n return make and run.make_env() or len(run.env)"})
    label, made = work(**make_study({"make": [False, True]}, env="my maze"))
    assert label.auc == 7
    assert "my maze" in made.failure


@pytest.mark.parametrize("body", ["run.make_env()", "run.env"])
def test_a_completed_id_is_announced_only_if_it_is_made(write, resolve, caplog, body):
    write({"code.py": f"def train(run): {body}"})
    resolve(**make_study(env="cartpole"))
    assert ("runs as CartPole-v1" in caplog.text) == ("make_env" in body)


STATE_MUTATIONS = {
    "a global": "global COUNT; COUNT += 1; return COUNT",
    "a list": "SEEN.append(1); return len(SEEN)",
    "an array": "TABLE[0] += 1; return TABLE[0]",
    "a default": "memory.append(1); return len(memory)",
    "a class": "Agent.made += 1; return Agent.made",
    "a helper": "helper.count += 1; return helper.count",
    "a library": "np.count = getattr(np, 'count', 0) + 1; return np.count",
    "a late import": "import math; math.n = getattr(math, 'n', 0) + 1; return math.n",
    "a variable": "os.environ['N'] = os.environ.get('N', '') + 'x'; return len(os.environ['N'])",
    "a cache": "cached().append(1); return len(cached())",
    "a new file": "print(file=open('new', 'a'), flush=True); return os.path.getsize('new')",
    "a listed file": "n = open('n').read(); print(1, file=open('n', 'w')); return int(n) + 1",
    "its folder": "(run.folder / str(run.seed)).touch(); return len(os.listdir(run.folder))",
    "its parameter": "items.append(1); return len(items) - 1",
}


@pytest.mark.slow_except(
    "a global", "a class", "a library", "a variable", "a new file", "its folder"
)
@pytest.mark.parametrize("body", STATE_MUTATIONS.values(), ids=STATE_MUTATIONS)
def test_one_run_leaves_nothing_to_the_next(write, work, body):
    code = f"""
        import functools, os
        import numpy as np
        import helper
        COUNT, SEEN, TABLE = 0, [], np.zeros(2)
        cached = functools.cache(lambda: [])
        class Agent:
            made = 0
        def train(run, memory=[], *, items=[0]):
            {body}
    """
    write({"code.py": code, "helper.py": "count = 0", "n": "0"})
    assert [end.auc for end in work(**make_study(runs=3, files=["n"]))] == [1, 1, 1]


def test_where_forking_is_unsafe_runs_still_start_afresh(write, work):
    code = """
        import threading
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        SEEN = []
        def train(run):
            SEEN.append(1)
            return len(SEEN) * threading.active_count()
    """
    write({"code.py": code})
    assert [end.auc for end in work(**make_study(runs=3))] == [2, 2, 2]


FAULTS = {
    "raise ValueError('no good')": "ValueError: no good",
    "sys.exit(0)": "sys.exit(0)",
    "os._exit(0)": "exited with status 0",
    "os._exit(113)": "exited with status 113",
    "ctypes.string_at(0)": "Segmentation fault",
    "time.sleep(60)": "longer than its timeout",
    "return {'reward': 1}": "Choices: reward",
    "open('missing.txt')": "No such file or directory: 'missing.txt'",
}


@pytest.mark.slow_except(
    "raise ValueError('no good')", "os._exit(113)", "ctypes.string_at(0)", "time.sleep(60)"
)
@pytest.mark.parametrize(("body", "cause"), FAULTS.items(), ids=list(FAULTS))
def test_a_fault_costs_only_its_own_run(write, work, body, cause):
    code = f"""
        import ctypes, os, sys, time
        def train(run, *, x):
            if x == 2:
                print("last words")
                {body}
            return x
    """
    write({"code.py": code})
    results = work(**make_study({"x": [1, 2, 3]}, timeout=1))
    assert [end.auc for end in results] == [1, None, 3]
    assert cause in results[1].failure
    assert [b"last words" in end.output for end in results] == [False, True, False]


def test_the_timeout_excludes_a_restart_of_the_host(write, work):
    """The thread rules out a fork, so the host imports the code again for the second run."""
    code = """
        import threading, time
        threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        time.sleep(1.2)
        SEEN = []
        def train(run):
            SEEN.append(1)
            return len(SEEN)
    """
    write({"code.py": code})
    assert [end.auc for end in work(**make_study(runs=2, timeout=1))] == [1, 1]


def test_what_a_run_forks_ends_with_it(write, work, wait_until, has_ended):
    code = """
        import os, subprocess, time
        def train(run):
            detached = subprocess.Popen(["sleep", "60"], start_new_session=True)
            if os.fork() == 0:
                return 99
            sleeper = os.fork()
            if sleeper == 0:
                time.sleep(60)
            return {"return": 1, "sleeper": sleeper, "detached": detached.pid}
    """
    write({"code.py": code})
    results = work(**make_study(runs=2))
    assert [end.auc for end in results] == [1, 1]
    pids = [end.log[name].item() for end in results for name in ("sleeper", "detached")]
    wait_until(lambda: all(map(has_ended, pids)), seconds=10)


@pytest.mark.parametrize("megabytes", [40, pytest.param(1024, marks=pytest.mark.slow)])
def test_a_flood_of_output_keeps_its_two_ends(write, work, megabytes):
    code = f"""
        def train(run):
            print("first")
            for _ in range({megabytes}):
                print("x" * 2**20)
            print("last")
            return 1
    """
    write({"code.py": code})
    [end] = work(**make_study())
    assert end.auc == 1
    assert end.output.startswith(b"first")
    assert end.output.endswith(b"last\n")
    assert len(end.output) < 2 * MAX_BYTES_PER_END + 100


@pytest.mark.slow
def test_a_million_rows_are_scored_whole_and_stored_thinned(write, work):
    write({"code.py": "def train(run):\n for i in range(10**6): yield {'return': float(i)}"})
    [end] = work(**make_study())
    assert end.auc == 499_999.5
    assert len(end.log["return"]) == 1000


def test_threads_are_limited(write, work):
    write({"code.py": "import os\ndef train(run): return int(os.environ['OMP_NUM_THREADS'])"})
    assert work(**make_study())[0].auc == 1
    assert work(**make_study(resources={"cpus": 2}))[0].auc == 2


def test_a_function_from_python_brings_what_it_reaches(write, work):
    write({"helper.py": "N = 10"})
    seen = []

    def train(run, *, net=(1, 2), **others):
        import helper

        seen.append(1)
        return helper.N * len(seen) + hash(net) - hash((3, 4)) + others["optim.lr"]

    keys = {"functions": {"F": train}, "algorithms": {"F": {"net": [[3, 4]], "optim.lr": 0.5}}}
    assert [end.auc for end in work(runs=2, **keys)] == [10.5, 10.5]
    assert seen == []


def test_a_name_bound_to_a_global_generator_is_seeded_too(write, work, resolve):
    draw, numpy_draw = random.random, np.random.rand
    keys = {"functions": {"F": lambda run: draw() + numpy_draw()}, "algorithms": {"F": {}}}
    key = resolve(**keys).sweeps[0].setting.key
    seeds = [compute_run_seed(1, run, False) for run in (0, 1)]
    expected = [random.Random(s).random() + np.random.RandomState(s).rand() for s in seeds]
    assert [end.auc for end in work(runs=2, **keys)] == expected
    draw()
    assert resolve(**keys).sweeps[0].setting.key == key


def test_quick_runs_that_leave_nothing_share_a_process(write, work):
    write({"code.py": "import os, sys\nimport numpy as np\ndef train(run): return os.getpid()"})
    assert len({end.auc for end in work(**make_study(runs=20))}) < 10


@pytest.mark.parametrize(("memory_limit", "is_kept"), [(2**60, True), (1, False)])
def test_code_stays_loaded_between_tasks_unless_memory_is_short(
    write, work, monkeypatch, memory_limit, is_kept
):
    monkeypatch.setattr(worker, "get_memory_limit", lambda: memory_limit)
    write({"code.py": "import os\nPID = os.getpid()\ndef train(run): return PID"})
    first, other, again = (work(**make_study(env=name))[0].auc for name in "aba")
    assert first != other
    assert (first == again) == is_kept


def test_a_function_in_a_package_may_import_relatively(write, work):
    files = {"agents/__init__.py": "", "agents/n.py": "N = 4"}
    write(files | {"agents/q.py": "from .n import N\ndef F(run): return N"})
    assert work(functions={"F": "agents/q.py"}, algorithms={"F": {}})[0].auc == 4


def test_annotations_may_name_what_only_a_type_checker_imports(write, work):
    code = """
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            from ray_experiments import Run
            from numpy.typing import ArrayLike
        def train(run: Run, *, x: int = 2, y: ArrayLike = 3) -> Run:
            return x * y
    """
    write({"code.py": code})
    assert work(**make_study())[0].auc == 6


@pytest.mark.parametrize("inline", [False, True])
def test_a_process_pool_draws_from_the_seeded_generator(write, work, inline):
    code = """
        import multiprocessing
        import numpy as np
        def draw(_):
            return np.random.rand()
        def train(run):
            with multiprocessing.Pool(1) as pool:
                return pool.map(draw, [0])[0]
    """
    write({"code.py": code})
    expected = [np.random.RandomState(compute_run_seed(1, run, False)).rand() for run in (0, 1)]
    assert [end.auc for end in work(inline, **make_study(runs=2))] == expected


@pytest.mark.parametrize(
    ("signature", "keys", "cause"),
    [
        ("run, alpha", {}, r"after a `\*`"),
        ("*, alpha=1", {}, "first argument"),
        ("run, *, alpha", {}, "needs a value"),
        ("run, *, alpha=1", {"grid": {"alhpa": 1}}, "Did you mean 'alpha'"),
        ("run, *, p: Annotated[float, Field(le=1)]", {"grid": {"p": 2}}, "less than or equal to 1"),
        ("run, *, auc=1", {}, "These are taken"),
        ("run", {"timeout": "soon"}, "such as 30m"),
        ("run", {"resources": {"gpu": 1}}, "Did you mean 'gpus'"),
        ("run", {"functions": {"F": {"run": "code.py:train", "scoer": "x"}}}, "Did you mean"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(write, resolve, signature, keys, cause):
    imports = "from typing import Annotated\nfrom pydantic import Field\n"
    write({"code.py": f"{imports}def train({signature}): return 1"})
    with pytest.raises(InputError, match=cause):
        resolve(**make_study(**keys))
