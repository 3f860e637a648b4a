"""The machine code cache: it is reused, and a corrupt or unwritable one never fails a run."""

import importlib
import subprocess
import sys

import pytest

from ray_experiments import jit

SOURCE = """
from ray_experiments.jit import njit

@njit
def scaled(x):
    return {factor} * x
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RLSWEEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def import_and_call(tmp_path, monkeypatch):
    """Return a function that imports `scaled` as a new process would, and calls it with 1."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def call(factor=2):
        (tmp_path / "compiled_module.py").write_text(SOURCE.format(factor=factor))
        jit._compute_source_digest.cache_clear()
        importlib.invalidate_caches()
        scaled = importlib.import_module("compiled_module").scaled
        assert scaled(1) == factor
        del sys.modules["compiled_module"]
        return "loaded" if scaled.stats.cache_hits else "compiled"

    return call


def test_code_is_compiled_once_for_each_source(cache, import_and_call):
    outcomes = [import_and_call(factor) for factor in (2, 2, 3, 2)]
    assert outcomes == ["compiled", "loaded", "compiled", "loaded"]


@pytest.mark.parametrize(
    ("definition", "use"),
    [("{}", "FACTOR"), ("(1, {})", "FACTOR[1]"), ("np.full(2000, {})", "FACTOR[1000]")],
    ids=["number", "tuple", "array"],
)
def test_code_is_compiled_again_after_an_imported_constant_changes(
    definition, use, cache, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = "from constants_module import FACTOR\n" + SOURCE.format(factor=use)
    (tmp_path / "importing_module.py").write_text(source)
    for factor, cache_hit_count in [(2, 0), (3, 0), (2, 1)]:
        constants = f"import numpy as np\nFACTOR = {definition.format(factor)}"
        (tmp_path / "constants_module.py").write_text(constants)
        importlib.invalidate_caches()
        scaled = importlib.import_module("importing_module").scaled
        result = scaled(1)
        del sys.modules["importing_module"], sys.modules["constants_module"]
        assert (result, len(scaled.stats.cache_hits)) == (factor, cache_hit_count)


@pytest.mark.parametrize(
    "corrupt",
    [lambda code: b"", lambda code: code[:200], lambda code: code[:900] + b"oops" + code[904:]],
    ids=["emptied", "truncated", "altered"],
)
def test_a_corrupt_file_is_replaced(corrupt, cache, import_and_call):
    import_and_call()
    [file] = cache.iterdir()
    file.write_bytes(corrupt(file.read_bytes()))
    assert [import_and_call(), import_and_call()] == ["compiled", "loaded"]


def test_it_runs_where_no_directory_is_writable(cache, import_and_call, tmp_path):
    # A file at the directory's path blocks even root, unlike permissions.
    cache.touch()
    (tmp_path / "__pycache__").touch()
    assert [import_and_call(), import_and_call()] == ["compiled", "compiled"]


def test_the_key_covers_the_modules_from_which_a_function_is_imported():
    from ray_experiments.algos.td import driver

    assert "ray_experiments.envs.prediction.task" in jit._find_used_modules(driver.__name__)


NEEDS_NUMBAS_HELPERS = """
import sys
import numpy as np
from ray_experiments.jit import njit

@njit
def numeric(x):
    np.random.seed(0)
    return np.tanh(x @ x) + np.random.random() + np.sort(x)[0]

@njit
def hashing(word):
    return hash(word)

x = np.array([0.3, 0.1])
assert abs(numeric(x) - numeric.py_func(x)) < 1e-12
# One of its modules that is not used here. A Boolean global would be in the cache's key.
sys.had_compiler = "numba.cpython.heapq" in sys.modules
assert hashing("word") == hash("word")
print(len(numeric.stats.cache_hits), len(hashing.stats.cache_hits), sys.had_compiler)
"""


@pytest.mark.slow
def test_a_new_process_runs_cached_code_without_numbas_compiler(cache, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(NEEDS_NUMBAS_HELPERS)
    outputs = [subprocess.check_output([sys.executable, script], text=True) for _ in range(2)]
    assert outputs == ["0 0 True\n", "1 1 False\n"]
