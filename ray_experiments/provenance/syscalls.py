"""Reports the paths that a child process and its descendants pass to system calls.

This sees what Python's hooks cannot: compiled libraries, shells and other programs. It uses Linux's
seccomp notifications (`man 2 seccomp_unotify`), which pause a call until it has been handled. They
need no privileges, but the traced processes cannot gain any through setuid programs such as `sudo`.
"""

import ctypes
import fcntl
import os
import platform
import re
import select
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ray_experiments.provenance.startup.sitecustomize import (
    LIST,
    MKDIR,
    MODIFY,
    MOVE,
    READ,
    REMOVE,
    WRITE,
    classify_open_flags,
    is_system_path,
)

DISABLE_VARIABLE = "RLSWEEP_NO_SYSCALL_TRACING"
OPEN = "open"  # The operation depends on the flags, which follow the path.


class Syscall(NamedTuple):
    """A traced system call.

    Attributes:
        x86_64, aarch64: Its number on that architecture, if it exists there.
        operations: What it does to each of its paths.
        has_directory_fd: Whether each path follows a descriptor to which it is relative.
        flags_index: The argument in which AT_EMPTY_PATH means that the call has no path.
    """

    x86_64: int
    aarch64: int | None
    operations: tuple[str, ...]
    has_directory_fd: bool = False
    flags_index: int | None = None


SYSCALLS = {
    "open": Syscall(2, None, (OPEN,)),
    "openat": Syscall(257, 56, (OPEN,), True),
    "creat": Syscall(85, None, (WRITE,)),
    "stat": Syscall(4, None, (READ,)),
    "lstat": Syscall(6, None, (READ,)),
    "newfstatat": Syscall(262, 79, (READ,), True, 3),
    "statx": Syscall(332, 291, (READ,), True, 2),
    "access": Syscall(21, None, (READ,)),
    "faccessat": Syscall(269, 48, (READ,), True),
    "faccessat2": Syscall(439, 439, (READ,), True),
    "execve": Syscall(59, 221, (READ,)),
    "chdir": Syscall(80, 49, (READ,)),
    "truncate": Syscall(76, 45, (MODIFY,)),
    "chmod": Syscall(90, None, (MODIFY,)),
    "fchmodat": Syscall(268, 53, (MODIFY,), True),
    "mkdir": Syscall(83, None, (MKDIR,)),
    "mkdirat": Syscall(258, 34, (MKDIR,), True),
    "rmdir": Syscall(84, None, (REMOVE,)),
    "unlink": Syscall(87, None, (REMOVE,)),
    "unlinkat": Syscall(263, 35, (REMOVE,), True),
    "rename": Syscall(82, None, (MOVE, WRITE)),
    "renameat": Syscall(264, 38, (MOVE, WRITE), True),
    "renameat2": Syscall(316, 276, (MOVE, WRITE), True),
}
# By architecture: its AUDIT_ARCH constant, and the number of the seccomp call.
_ARCHITECTURES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
_MACHINE = platform.machine()
_KERNEL = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
_BY_NUMBER = {
    number: call for call in SYSCALLS.values() if (number := getattr(call, _MACHINE, None))
}

# From linux/seccomp.h, linux/filter.h, linux/prctl.h and fcntl.h.
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 4, 8, 32
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_CONTINUE = _SYNC_WAKE_UP = 1
_AT_FDCWD, _AT_EMPTY_PATH, _PATH_MAX = -100, 0x1000, 4096
_NOTIFICATION = struct.Struct("QIIiIQ6Q")  # id, pid, flags, call, architecture, address, arguments
_RESPONSE = struct.Struct("QqiI")  # id, value, error, flags

_libc = ctypes.CDLL(None)


def is_available() -> bool:
    """Return whether tracing is worth trying. A container may still refuse it."""
    is_supported = sys.platform == "linux" and _MACHINE in _ARCHITECTURES and _KERNEL >= (5, 8)
    return is_supported and not os.environ.get(DISABLE_VARIABLE)


def prepare_filter(channel: socket.socket) -> Callable[[], None]:
    """Return a `preexec_fn` that starts tracing, and sends the listener's descriptor over
    `channel`.

    If the kernel refuses the filter, nothing is sent, and the process runs untraced.
    """
    instructions = _build_filter()
    buffer = ctypes.create_string_buffer(instructions)
    flags = _SPEC_ALLOW | _NEW_LISTENER | (_WAIT_KILLABLE_RECV if _KERNEL >= (5, 19) else 0)

    def install_filter() -> None:
        program = struct.pack("HP", len(instructions) // 8, ctypes.addressof(buffer))
        _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        listener = _libc.syscall(_ARCHITECTURES[_MACHINE][1], _SET_MODE_FILTER, flags, program)
        if listener >= 0:
            socket.send_fds(channel, [b"."], [listener])

    return install_filter


def serve_listener(listener: int, on_access: Callable[[str, str, int], None]) -> None:
    """Call `on_access(operation, path, pid)` for each traced call, until all processes end."""
    with suppress(OSError):  # Since Linux 6.6, this halves the cost of a call.
        fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    while poller.poll()[0][1] & select.POLLIN:
        try:
            notification = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
        except OSError:  # The caller was interrupted or killed.
            continue
        call_id, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
        try:
            accesses = _decode_call(_BY_NUMBER[number], pid, arguments)
        except OSError, OverflowError:  # The caller has died, or its arguments are invalid.
            accesses = []
        for operation, path in accesses:
            on_access(operation, path, pid)
        with suppress(OSError):
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(call_id, 0, 0, _CONTINUE))


def _build_filter() -> bytes:
    """Return a BPF program that notifies of the calls in SYSCALLS, and allows all others."""
    allow, notify = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)
    architecture = _ARCHITECTURES[_MACHINE][0]
    program = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 1, 0, architecture), allow, (_LOAD, 0, 0, 0)]
    for number, call in _BY_NUMBER.items():
        body = [notify]
        if call.flags_index is not None:
            load_flags = (_LOAD, 0, 0, 16 + 8 * call.flags_index)
            body = [load_flags, (_JUMP_IF_SET, 0, 1, _AT_EMPTY_PATH), allow, notify]
        program += [(_JUMP_IF_EQUAL, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, allow])


def _decode_call(call: Syscall, pid: int, arguments: list[int]) -> list[tuple[str, str]]:
    """Return the operation and the absolute path of each access of a user's file."""
    accesses, remaining = [], iter(arguments)
    for operation in call.operations:
        base = ctypes.c_int(next(remaining)).value if call.has_directory_fd else _AT_FDCWD
        path = _read_string(pid, next(remaining))
        if not path.startswith("/"):
            link = "cwd" if base == _AT_FDCWD else f"fd/{base}"
            path = f"{os.readlink(f'/proc/{pid}/{link}')}/{path}"  # noqa: PTH115
        path = os.path.normpath(path)
        operations: tuple[str, ...] = (operation,)
        if operation == OPEN:
            flags = next(remaining)
            is_listing = flags & os.O_DIRECTORY and not flags & (
                os.O_PATH | os.O_RDWR | os.O_WRONLY
            )
            operations = (LIST,) if is_listing else classify_open_flags(flags)
        if not is_system_path(path):
            accesses += [(operation, path) for operation in operations]
    return accesses


def _read_string(pid: int, address: int) -> str:
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.fsdecode(os.pread(memory, _PATH_MAX, address).partition(b"\0")[0])
    finally:
        os.close(memory)
