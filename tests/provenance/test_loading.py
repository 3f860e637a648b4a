"""The one loader of users' code and data."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ray_experiments import provenance
from ray_experiments.errors import InputError


def write(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def price():
    return importlib.import_module("shop").price()


def test_each_file_gets_its_own_helper(tmp_path):
    for name, number in (("a", 1), ("b", 2)):
        write(tmp_path / name, {"rule.py": "from helper import N", "helper.py": f"N = {number}"})
    assert [provenance.load(f"{tmp_path}/{name}/rule.py:N", "") for name in "aba"] == [1, 2, 1]
    assert "helper" not in sys.modules


def test_an_edit_of_the_same_size_and_time_counts(tmp_path, monkeypatch):
    write(tmp_path, {"rule.py": "from edited import N", "edited.py": "N = 1"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    earlier = importlib.import_module("edited")
    stamp = (tmp_path / "edited.py").stat().st_mtime_ns
    write(tmp_path, {"edited.py": "N = 2"})
    os.utime(tmp_path / "edited.py", ns=(stamp, stamp))
    assert provenance.load(f"{tmp_path}/rule.py", "N") == 2
    assert sys.modules.pop("edited") is earlier


@pytest.mark.parametrize("package", ["envs", "analysis"])
def test_a_package_may_be_named_like_one_of_ours(tmp_path, package):
    files = {"rule.py": f"def f():\n from {package}.mine import N\n return N"}
    write(tmp_path, files | {f"{package}/__init__.py": "", f"{package}/mine.py": "N = 3"})
    with provenance.open_reference(f"{tmp_path}/rule.py:f", "") as function:
        assert function() == 3


def test_errors_name_the_line_or_the_nearest_name(tmp_path):
    write(tmp_path, {"bad.py": "\n1 / 0", "good.py": "train = 1"})
    with pytest.raises(InputError, match=r"bad\.py, line 2: ZeroDivisionError"):
        provenance.load(f"{tmp_path}/bad.py", "f")
    with pytest.raises(InputError, match="Did you mean 'train'"):
        provenance.load(f"{tmp_path}/good.py:trian", "f")


def test_a_bundle_keeps_the_released_format(tmp_path):
    files = {"shop.py": "import tax\nprice = int\n", "tax/rate.txt": "2", "tax/__init__.py": ""}
    write(tmp_path, files | {"unused.py": "", "notes.txt": "n"})
    listed = [str(tmp_path / "notes.txt")]
    bundle, _ = provenance.gather(price, tmp_path, files=listed, modules=["shop"])
    expected = dict(sorted((files | {"notes.txt": "n"}).items()))
    sizes = json.dumps({name: len(text) for name, text in expected.items()})
    assert {name: array.tobytes().decode() for name, array in bundle.items()} == {
        "sizes": sizes,
        "contents": "".join(expected.values()),
    }


@pytest.mark.parametrize("path", ["'../data/p.txt'", "Path(__file__).parent / '../data/p.txt'"])
def test_outside_modules_and_their_data_travel(tmp_path, monkeypatch, path):
    code = f"from pathlib import Path\ndef price(): return Path({path}).read_text()"
    write(tmp_path, {"lib/shop.py": code, "data/p.txt": "1", "study/study.yaml": ""})
    monkeypatch.syspath_prepend(tmp_path / "lib")
    bundle, result = provenance.gather(price, tmp_path / "study")
    assert result == "1"
    assert set(provenance.read_files(bundle)) == {"../lib/shop.py", "../data/p.txt"}
    write(tmp_path, {"lib/shop.py": "", "data/p.txt": "7"})
    with provenance.open_working_copy(bundle, None):
        assert price() == "1"


def test_a_file_read_by_its_absolute_path_is_checked(tmp_path):
    code = f"def price(): return open({str(tmp_path / 'p.txt')!r}).read()"
    write(tmp_path, {"shop.py": code, "p.txt": "1"})
    before, _ = provenance.gather(price, tmp_path)
    write(tmp_path, {"p.txt": "7"})
    after, result = provenance.gather(price, tmp_path)
    assert result == "7"
    assert before["outside"].tobytes() != after["outside"].tobytes()
    with pytest.raises(InputError, match="has changed"), provenance.open_working_copy(before, None):
        pass


def test_a_stored_name_cannot_lead_out(tmp_path):
    sizes = json.dumps({str(tmp_path / "escaped"): 0}).encode()
    bundle = {"sizes": np.frombuffer(sizes, np.uint8), "contents": np.zeros(0, np.uint8)}
    with pytest.raises(InputError, match="leads out"):
        provenance.write_copy(bundle, tmp_path / "copy")


NOTEBOOK = """
import dataclasses, enum, functools, pydantic, typing
import numpy as np
import gymnasium as gym
SCALE = 2
TABLE = np.arange(3)
NAMES = {"a", "b", "c"}
GRID = [1, 2]
class Colour(enum.Enum):
    RED = 1
    def weight(self):
        return 0
@dataclasses.dataclass
class Point:
    x: int = 1
    y: list = dataclasses.field(default_factory=list)
class Optimizer(pydantic.BaseModel):
    momentum: float = 0.9
class Config(pydantic.BaseModel):
    bonus: int = 0
    optimizer: Optimizer = pydantic.Field({}, validate_default=True)
class Walk(gym.Env):
    action_space = gym.spaces.Discrete(2)
    def __init__(self):
        super().__init__()
    @property
    def size(self):
        return 4
@functools.cache
def helper(x):
    return x * SCALE + Config().bonus
class Scaled:
    def __init__(self, function, factor):
        functools.update_wrapper(self, function)
        self.factor = factor
    def __call__(self):
        return self.factor * self.__wrapped__()
zero = Scaled(lambda: 0, factor=7)
class Pair(typing.NamedTuple):
    first: int = 0
@functools.singledispatch
def convert(value):
    return 1
@convert.register
def _(value: int):
    return value * 11
UNRELATED: int = 8
def neighbour():
    return 5
def train():
    "Trains."
    return helper(int(TABLE.sum())) + len(NAMES) + Walk().size + Point().x + (
        Colour.RED.value + Colour.RED.weight() + zero() + convert(Pair().first)
    )
"""


def define_function(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["train"]


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("def train", "# A comment.\n\ndef train", set()),
        ('"Trains."', '"Learns."', set()),
        ("return 5", "return 6", set()),
        ("[1, 2]", "[1, 3]", set()),
        ("SCALE = 2", "SCALE = 3", {"SCALE"}),
        ("arange(3)", "arange(4)", {"TABLE"}),
        ("x * SCALE", "x + SCALE", {"helper"}),
        ("return 4", "return 3", {"Walk"}),
        ("int = 1", "int = 2", {"Point"}),
        ("bonus: int = 0", "bonus: int = 5", {"Config"}),
        ("float = 0.9", "float = 0.5", {"Config"}),
        ("return 0", "return 2", {"Colour"}),
        ("factor=7", "factor=6", {"zero"}),
        ("first: int = 0", "first: int = 3", {"Pair"}),
        ("value * 11", "value * 12", {"convert"}),
        ("int = 8", "int = 9", set()),
        ("RED = 1", "RED = 2", {"Colour"}),
    ],
)
def test_a_fingerprint_covers_what_is_reached(old, new, changed):
    before = provenance.compute_fingerprint(define_function(NOTEBOOK)).parts
    after = provenance.compute_fingerprint(define_function(NOTEBOOK.replace(old, new))).parts
    assert {name for name in before if before[name] != after[name]} == changed


def test_another_process_gets_the_same_function_and_fingerprint(tmp_path):
    (tmp_path / "sent").write_bytes(provenance.send(define_function(NOTEBOOK)))
    program = NOTEBOOK + (
        "from ray_experiments import provenance\n"
        "print(provenance.compute_fingerprint(train).digest)\n"
        "del helper, Walk\n"
        f"print(provenance.receive(open({str(tmp_path / 'sent')!r}, 'rb').read())())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=Path.cwd(), text=True)
    assert printed.split() == [
        provenance.compute_fingerprint(define_function(NOTEBOOK)).digest,
        "15",
    ]
