"""Which edits give an algorithm a new key, so that it is computed again."""

from pathlib import Path

import pytest

AGENTS = '''
"""Two agents."""
import math
import os
import numpy as np
import helper
from pathlib import Path

SCALE: int = 2
LIMIT: int = 7
OFFSET = float(Path("offset.txt").read_text())
FACTOR = float(os.environ.get("FACTOR", 1))
TABLE = {"a": 1}
TABLE["b"] = 2
alpha = np.linspace(0, 1, 5)
STUDY = {"algorithms": {"F": {"alpha": [1, 2]}}}

class Agent:
    rate = 3

def inner(x):
    import late
    return x * SCALE + late.N

def train(run, *, alpha=0.5):
    """Trains."""
    return inner(alpha) + helper.value() + Agent.rate + TABLE["a"] + OFFSET * FACTOR  # the score

def neighbour(run):
    import unused
    return math.pi

if __name__ == "__main__":
    print("by hand")
'''
FILES = {
    "agents.py": AGENTS,
    "helper.py": "def value():\n    return 1\n",
    "late.py": "N = 1",
    "unused.py": "N = 1",
    "offset.txt": "1",
    "listed.txt": "1",
    "train.py": "import helper\nprint(1)\n",
    "maze.py": "import gymnasium as gym\n"
    "gym.register('OwnMaze-v0', 'gymnasium.envs.toy_text:FrozenLakeEnv', max_episode_steps=5)",
}
STUDY = {
    "functions": {"F": "agents.py:train"},
    "commands": {"S": "python train.py"},
    "files": ["listed.txt"],
    "algorithms": {"F": {}, "S": {}},
}


@pytest.fixture
def find_changed_parts(write, resolve):
    """The algorithms whose keys an edit changes, with the parts that it changes."""
    write(FILES)

    def compare_keys(edit, before=STUDY, after=None):
        old = [sweep.setting for sweep in resolve(**before).sweeps]
        edit()
        new = [sweep.setting for sweep in resolve(**after or before).sweeps]
        return {
            a.algorithm: {part for part in a.code | b.code if a.code.get(part) != b.code.get(part)}
            for a, b in zip(old, new, strict=True)
            if a.key != b.key
        }

    return compare_keys


def make_replacement(file, old, new):
    assert old in Path(file).read_text()
    return lambda: Path(file).write_text(Path(file).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("agents.py", "# the score", "# what it earns"),
        ("agents.py", "Trains.", "Learns."),
        ("agents.py", "inner(alpha)", "inner(\n        alpha,\n    )"),
        ("agents.py", "math.pi", "math.e"),
        ("agents.py", "import math", "import json, math"),
        ("agents.py", "[1, 2]", "[1, 2, 3]"),
        ("agents.py", "0, 1, 5", "0, 1, 9"),
        ("agents.py", "LIMIT: int = 7", "LIMIT: int = 8"),
        ("agents.py", "by hand", "directly"),
        ("helper.py", "return 1", "return 1  # one"),
        ("unused.py", "1", "2"),
        ("train.py", "print", "# It prints.\nprint"),
    ],
)
def test_these_edits_do_not_count(find_changed_parts, file, old, new):
    assert find_changed_parts(make_replacement(file, old, new)) == {}


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("agents.py", "inner(alpha) +", "inner(alpha) -", {"F": {"train in agents.py"}}),
        ("agents.py", "x * SCALE", "x / SCALE", {"F": {"inner in agents.py"}}),
        ("agents.py", "SCALE: int = 2", "SCALE: int = 3", {"F": {"SCALE in agents.py"}}),
        ("agents.py", "rate = 3", "rate = 4", {"F": {"Agent in agents.py"}}),
        ("agents.py", '["b"] = 2', '["a"] = 2', {"F": {"top-level code in agents.py"}}),
        ("late.py", "1", "2", {"F": {"late.py"}}),
        ("offset.txt", "1", "2", {"F": {"offset.txt"}}),
        ("helper.py", "1", "2", {"F": {"helper.py"}, "S": {"helper.py"}}),
        ("listed.txt", "1", "2", {"F": {"listed.txt"}, "S": {"listed.txt"}}),
        ("train.py", "1", "2", {"S": {"train.py"}}),
    ],
)
def test_these_edits_count(find_changed_parts, file, old, new, expected):
    assert find_changed_parts(make_replacement(file, old, new)) == expected


@pytest.mark.parametrize(
    "code",
    [
        "def train(run): return globals()['other']()",
        "ALL = []\ndef add(f): ALL.append(f)\ndef train(run): return ALL[0]()\n@add",
        "import sys\ndef train(run): return sys.modules[__name__].other()",
    ],
)
def test_a_neighbour_counts_if_it_might_be_reached(find_changed_parts, write, code):
    write({"agents.py": f"{code}\ndef other(): return 1"})
    assert "F" in find_changed_parts(make_replacement("agents.py", "return 1", "return 2"))


def test_the_environments_code_counts(find_changed_parts):
    study = STUDY | {"env": "maze:OwnMaze-v0"}
    assert list(find_changed_parts(make_replacement("maze.py", "=5", "=6"), study)) == ["F", "S"]


@pytest.mark.parametrize(
    ("keys", "counts"),
    [
        *[(keys, True) for keys in ({"seed": 9}, {"total_steps": 9}, {"env": "B"})],
        *[(keys, False) for keys in ({"timeout": "2h"}, {"resources": {"cpus": 2}})],
        ({"score": "x", "goal": "min"}, False),
    ],
)
def test_which_study_keys_count(find_changed_parts, keys, counts):
    assert list(find_changed_parts(lambda: None, after=STUDY | keys)) == (
        ["F", "S"] if counts else []
    )
