"""Ctrl-C and SIGTERM in the scenarios where a plain KeyboardInterrupt goes wrong."""

import os
import signal
import textwrap
import threading

import pytest

from ray_experiments.core import interrupts

PROGRAM = """
import atexit, os, sys, time
from ray_experiments.core import interrupts

def send():
    os.kill(os.getpid(), {number})
    time.sleep(0.01)

def command():
{body}
    time.sleep(60)

interrupts.run_command(command)
"""
# Each scenario has the command's body, and what it must print.
SCENARIOS = {
    "at work": ("send()\nprint('too far')", ""),
    "in a destructor": (
        "class Doomed:\n    def __del__(self): send()\nDoomed()",
        "",
    ),
    "swallowed by a library": ("try: send()\nexcept BaseException: pass", ""),
    "turned into another error": ("try: send()\nexcept BaseException: raise ImportError", ""),
    "turned into an exit status": ("try: send()\nexcept BaseException: return 1", ""),
    "in an import": ("import slow_module", "imported whole\n"),
    "in a deferred block": (
        "with interrupts.defer_interrupts():\n    send()\n    time.sleep(0.3)\n"
        "    print('written')\nprint('too far')",
        "written\n",
    ),
    "again in the clean-up": (
        "try: send()\nfinally:\n    send()\n    time.sleep(0.3)\n    print('cleaned')",
        "cleaned\n",
    ),
    "with a clean-up that hangs": (
        "interrupts.SHUTDOWN_TIMEOUT_SECONDS = 0.2\ntry: send()\nfinally: time.sleep(60)",
        "",
    ),
}


def build_program(body, number):
    return PROGRAM.format(number=int(number), body=textwrap.indent(body, "    "))


@pytest.mark.parametrize("number", interrupts.SIGNALS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_signal_gives_130_and_one_line(scenario, number, python, tmp_path):
    module = "import __main__, time\n__main__.send()\ntime.sleep(0.3)\nprint('imported whole')"
    (tmp_path / "slow_module.py").write_text(module)
    body, printed = SCENARIOS[scenario]
    process = python(build_program(body, number))
    assert process.wait(30) == 130
    assert (process.out, process.err) == (printed, interrupts.MESSAGE + "\n")


def test_a_signal_after_the_command_has_finished_changes_nothing(python):
    process = python(build_program("atexit.register(send)\nreturn 2", signal.SIGTERM))
    assert (process.wait(30), process.err) == (2, "")


def test_a_command_that_forgets_a_signal_goes_on_until_the_next(python):
    body = "interrupts.SHUTDOWN_TIMEOUT_SECONDS = 0.3\ntry: send()\n"
    body += "except KeyboardInterrupt: interrupts.clear_interrupt()\n"
    body += "time.sleep(1)\nprint('went on')\nsend()"
    process = python(build_program(body, signal.SIGINT))
    assert (process.wait(30), process.out) == (130, "went on\n")


def test_without_a_signal_an_error_keeps_its_traceback(python):
    process = python(build_program("raise ZeroDivisionError", signal.SIGTERM))
    assert process.wait(30) == 1
    assert "ZeroDivisionError" in process.err


@pytest.mark.parametrize("number", interrupts.SIGNALS)
def test_a_python_caller_is_interrupted_once_and_keeps_its_handlers(number):
    handlers, steps = [signal.getsignal(signal_number) for signal_number in interrupts.SIGNALS], []
    with pytest.raises(KeyboardInterrupt), interrupts.defer_interrupts():
        with interrupts.defer_interrupts():
            os.kill(os.getpid(), number)
        steps.append(interrupts.is_interrupted())
    with interrupts.defer_interrupts():
        steps.append(interrupts.is_interrupted())
    assert steps == [True, False]
    assert [signal.getsignal(signal_number) for signal_number in interrupts.SIGNALS] == handlers


def test_a_thread_may_defer_though_it_cannot_set_handlers():
    steps = []

    def run_in_thread():
        with interrupts.defer_interrupts():
            steps.append("done")

    thread = threading.Thread(target=run_in_thread)
    thread.start()
    thread.join()
    assert steps == ["done"]
