"""Signal handling: Ctrl-C and SIGTERM both raise KeyboardInterrupt, at a safe point.

Python raises KeyboardInterrupt at an arbitrary statement. That can abort the import of an extension
module, interrupt a clean-up, or be swallowed by a destructor. Here a signal sets a flag, and is
raised once none of those applies. This module imports nothing slow.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn

INTERRUPTED = 130  # the exit status
MESSAGE = "Interrupted. Finished work is kept; the same command goes on."
SIGNALS = (signal.SIGINT, signal.SIGTERM)
RETRY_SIGNAL = signal.SIGURG  # which nothing else uses, and which is ignored by default
RETRY_INTERVAL_SECONDS = 0.1  # between attempts to raise a pending signal
# A command that has not ended this long after a signal exits without cleaning up. Slurm usually
# allows 30 s between SIGTERM and SIGKILL.
SHUTDOWN_TIMEOUT_SECONDS = 15
SHOW_CURSOR = "\x1b[?25h"

_is_interrupted = False
_is_deferring = False
_command_is_running = False


def run_command(command: Callable[[], int]) -> NoReturn:
    """Call `command`, and exit with the status that it returns, or with 130 after a signal."""
    global _command_is_running
    sys.unraisablehook = _report_unless_interrupted
    threading.Thread(
        target=_retry_pending_interrupt, name="rlsweep-interrupts", daemon=True
    ).start()
    try:
        try:
            _command_is_running = True
            for signal_number in (*SIGNALS, RETRY_SIGNAL):
                signal.signal(signal_number, _handle_signal)
            status = command()
        finally:
            _command_is_running = False
            for signal_number in SIGNALS:  # Nothing is left to interrupt but Python's own exit.
                signal.signal(signal_number, signal.SIG_IGN)
    except KeyboardInterrupt:
        _exit_interrupted()
    except BaseException:
        if not _is_interrupted:
            raise
        _exit_interrupted()  # A library turned the KeyboardInterrupt into an error of its own.
    if _is_interrupted and status != INTERRUPTED:
        _exit_interrupted()
    sys.exit(status)


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Delay the KeyboardInterrupt from a signal until the block exits.

    A long block should poll `is_interrupted()`, and exit early.
    """
    global _is_deferring, _is_interrupted
    if _is_deferring or threading.current_thread() is not threading.main_thread():
        yield
        return
    _is_deferring = True
    handlers = {
        signal_number: signal.signal(signal_number, _handle_signal) for signal_number in SIGNALS
    }
    try:
        yield
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)
        _is_deferring = False
        if _is_interrupted:
            # A command exits after one signal, but a notebook may run another study.
            _is_interrupted = _command_is_running
            raise KeyboardInterrupt


def is_interrupted() -> bool:
    """Whether a signal has arrived, in a command or in a `defer_interrupts` block."""
    return _is_interrupted


def clear_interrupt() -> None:
    """Let a command that has caught the KeyboardInterrupt continue until the next signal."""
    global _is_interrupted
    _is_interrupted = False


def exit_immediately(message: str, status: int) -> NoReturn:
    """Print `message` and exit without any clean-up, for when the main thread is blocked.

    This is equivalent to SIGKILL, which the store and the Ray session are designed to survive.
    """
    if _is_interrupted:
        message, status = MESSAGE, INTERRUPTED
    if os.isatty(2):
        message = f"\n{SHOW_CURSOR}{message}"  # A progress bar may occupy the line.
    with suppress(OSError):
        os.write(2, f"{message}\n".encode())  # The blocked thread may hold sys.stderr's lock.
    os._exit(status)


def _handle_signal(signal_number: int, frame: FrameType | None) -> None:
    global _is_interrupted
    if signal_number != RETRY_SIGNAL:
        _is_interrupted = True
    is_safe = not (_is_deferring or _is_importing(frame) or _is_cleaning_up())
    if _is_interrupted and _command_is_running and is_safe:
        raise KeyboardInterrupt


def _is_importing(frame: FrameType | None) -> bool:
    files = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    return "<frozen importlib._bootstrap>" in files


def _is_cleaning_up() -> bool:
    """Whether an `except`, `finally` or `__exit__` is handling an earlier KeyboardInterrupt."""
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _retry_pending_interrupt() -> None:
    """After a signal, send RETRY_SIGNAL to the main thread until it exits or times out."""
    deadline = float("inf")
    while time.monotonic() < deadline:
        time.sleep(RETRY_INTERVAL_SECONDS)
        if _is_interrupted:
            deadline = min(deadline, time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS)
            signal.pthread_kill(threading.main_thread().ident or 0, RETRY_SIGNAL)
        else:
            deadline = float("inf")
    exit_immediately(MESSAGE, INTERRUPTED)


def _report_unless_interrupted(unraisable: Any) -> None:
    """Suppress unraisable errors after a signal, such as a KeyboardInterrupt in a destructor."""
    if not _is_interrupted:
        sys.__unraisablehook__(unraisable)


def _exit_interrupted() -> NoReturn:
    print(MESSAGE, file=sys.stderr)
    sys.exit(INTERRUPTED)
