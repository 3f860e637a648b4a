import shutil
from pathlib import Path

import pytest


@pytest.fixture
def data():
    """The directory of what release 0.1 stored and computed. record.py wrote it."""
    return Path(__file__).parent / "data"


@pytest.fixture
def copy_released(data, tmp_path):
    """Return a function that copies one of the release's results directories."""

    def copy(name):
        return shutil.copytree(data / "stored" / name, tmp_path / "released" / name)

    return copy
