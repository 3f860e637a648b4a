"""Lets a test see where episodes run, and slow them or break them, without changing a result."""

import json
import socket
import sys
import time
from pathlib import Path

SHARED = Path("/run/shared")


def check_in():
    ray = sys.modules.get("ray")
    if not (SHARED.is_dir() and ray and ray.is_initialized()):
        return
    visit = {
        "host": socket.gethostname(),
        "node": ray.get_runtime_context().get_node_id(),
        "actor": ray.get_runtime_context().get_actor_id(),
        "code": sys.modules["ray_experiments"].__file__,
    }
    with (SHARED / "episodes").open("a") as file:
        file.write(json.dumps(visit) + "\n")
    if (SHARED / "broken").exists():
        raise RuntimeError("the corridor is closed")
    if (SHARED / "slow").exists():
        time.sleep(1)
