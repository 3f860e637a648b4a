"""Lets a test see where runs are, and keep them waiting, without changing a result."""

import json
import socket
import time
from pathlib import Path

SHARED = Path("/run/shared")


def check_in(algorithm, resumed=False):
    if not SHARED.is_dir():
        return
    visit = {"algorithm": algorithm, "resumed": resumed, "host": socket.gethostname()}
    with (SHARED / "episodes").open("a") as file:
        file.write(json.dumps(visit) + "\n")
    while (SHARED / "slow").exists():
        time.sleep(0.2)
