"""The subprocess in which W&B's client runs. `process.JobProcess` starts and supervises it."""

import gc
import json
import os
import pkgutil
import select
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, NoReturn

import psutil

from ray_experiments.core.supervisor import kill_descendants

POLL_SECONDS = 0.2


class ParentConnection:
    """The pipes to the command that started this process, and a thread that enforces the timeout.

    Attributes:
        timeout: The seconds that one W&B operation may take, once `finish_requested` is set.
        finish_requested: Set when the command has stored its last result.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.finish_requested = threading.Event()
        self._operation_start_time: float | None = None
        # Standard output is kept for messages. Whatever a library prints goes to standard error.
        self._messages = os.fdopen(os.dup(sys.stdout.fileno()), "w")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        threading.Thread(target=self._poll_requests, daemon=True).start()

    def send(self, message_type: Literal["notice", "link", "error"], text: str) -> None:
        with suppress(OSError):
            print(json.dumps([message_type, text]), file=self._messages, flush=True)

    @contextmanager
    def enforce_timeout(self) -> Iterator[None]:
        """Apply `timeout` to the W&B operation in the `with` block."""
        self._operation_start_time = time.monotonic()
        try:
            yield
        finally:
            self._operation_start_time = None

    def exit(self, error: str | None = None) -> NoReturn:
        """Kill W&B's service and exit, skipping W&B's exit hooks, which may block."""
        if error:
            key = os.environ.get("WANDB_API_KEY", "").strip()
            self.send("error", error.replace(key, "***") if key else error)
        kill_descendants(os.getpid())
        psutil.wait_procs(psutil.Process().children(), timeout=0.3)
        os._exit(1 if error else 0)

    def _poll_requests(self) -> None:
        """Read standard input, where a byte requests the job to finish and EOF cancels it."""
        request_time = None
        while True:
            if select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
                if not os.read(sys.stdin.fileno(), 1):
                    self.exit("interrupted")
                request_time = time.monotonic()
                self.finish_requested.set()
            start_time = self._operation_start_time
            if request_time is None or start_time is None:
                continue
            if time.monotonic() - max(start_time, request_time) > self.timeout:
                self.exit(f"W&B made no progress for {self.timeout:g} s")


def main(request: dict[str, Any]) -> NoReturn:
    """Run the job in `request`, which `process.JobProcess` built."""
    parent = ParentConnection(request["timeout"])
    gc.set_threshold(100_000)  # A large study has millions of small objects to scan.
    try:
        from ray_experiments.core.registry import REGISTRY, Registration

        # The parent may have registered its own families, from directories on its `sys.path`.
        for name, fields in request["families"].items():
            REGISTRY[name] = Registration(*fields)
        sys.path += [directory for directory in request["import_path"] if directory not in sys.path]
        job = pkgutil.resolve_name(request["job"])
        job(parent, **request["arguments"])
    except Exception as error:
        parent.exit(str(error).strip().rstrip(".") or repr(error))
    parent.exit()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
