"""Each run's seed, and the global random generators that are seeded with it."""

import hashlib
import importlib.util
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

SEEDS = 2**31
# The step between seeds. It is odd, so that no two runs get the same seed. It is large, so that
# code which also uses `seed + 1`, `seed + 2` and so on does not meet another run's seed.
STRIDE = 1_327_217_885
# A power of two, so that the odd STRIDE keeps seeds distinct. 65,535 times it is below SEEDS.
SMALL_SEEDS = 2**15


def compute_run_seed(study_seed: int, run: int, fresh: bool) -> int:
    """Return the seed of a run of any instance.

    Reruns take the odd indices, and sweeps the even ones.
    """
    start = int.from_bytes(hashlib.sha256(str(study_seed).encode()).digest()[:4])
    index = 2 * run + 1 if fresh else 2 * run
    return (start + index * STRIDE) % SEEDS


def shrink_seed(seed: int) -> int:
    """Map a `compute_run_seed` to 1..SMALL_SEEDS, injectively for SMALL_SEEDS / 2 runs and their
    reruns.
    """
    return seed % SMALL_SEEDS + 1


@contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """Seeds `random`, `numpy.random` and torch, even if torch is first imported inside."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 - users' code may well draw from the global generator
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
        yield
        return
    seeder = _TorchSeeder(seed)
    sys.meta_path.insert(0, seeder)
    try:
        yield
    finally:
        sys.meta_path.remove(seeder)


class _TorchSeeder:
    """An import hook that seeds torch as soon as it has been imported."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_seed(module: ModuleType) -> None:
            execute(module)
            module.manual_seed(self._seed)

        spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec
