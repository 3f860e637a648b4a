"""This host's resources: the CPUs and memory that rlsweep may use, and temporary directories.

Each temporary directory holds a file that its process keeps locked. The kernel releases the lock
when the process exits or is killed, and the next command removes every unlocked directory.
"""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CONTAINER_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")
CONTAINER_MEMORY_FILE = Path("/sys/fs/cgroup/memory.max")
CPU_INFO_FILE = Path("/proc/cpuinfo")
SLOWDOWN_WITHOUT_AVX512 = 2.5  # of TD and of PPO, on a Zen 3 against a Zen 5

TEMP_DIRECTORY_PREFIX = "rlsweep-"
# On a shared disk, another machine's locks may be invisible, so each machine clears only its own.
LOCK_FILE = f".in-use-on-{socket.gethostname()}"
# A socket's path may have 103 characters, and Ray adds 65 to its directory's path for its sockets.
MAX_SHORT_BASE_LENGTH = 20


def count_available_cpus(limit: int | None = None) -> int:
    """Count the CPUs that the affinity mask, a container's quota, Slurm and `limit` all allow.

    `limit` is the user's `--cpus`. It may be meant for a cluster, and so exceed this host's count.
    """
    counts = [os.cpu_count() or 1]
    if limit:
        counts.append(limit)
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    if os.environ.get("SLURM_CPUS_PER_TASK", "").isdecimal():
        counts.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    if CONTAINER_QUOTA_FILE.exists():
        quota, period = CONTAINER_QUOTA_FILE.read_text().split()
        if quota != "max":
            counts.append(int(quota) // int(period))
    return max(1, min(counts))


def get_memory_limit() -> int:
    """Return the bytes of memory that this host, a container's limit and Slurm all allow."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if CONTAINER_MEMORY_FILE.exists() and (text := CONTAINER_MEMORY_FILE.read_text()) != "max\n":
        limits.append(int(text))
    mebibytes = os.environ.get("SLURM_MEM_PER_NODE", "")
    if mebibytes.isdecimal() and int(mebibytes):  # Slurm's 0 means all of the node's memory.
        limits.append(int(mebibytes) * 2**20)
    return min(limits)


def estimate_kernel_slowdown() -> float:
    """Return the run time of compiled kernels here, relative to a processor with AVX-512.

    This does not import Numba, so that cost estimates stay fast.
    """
    has_avx512 = CPU_INFO_FILE.exists() and "avx512f" in CPU_INFO_FILE.read_text()
    return 1.0 if has_avx512 else SLOWDOWN_WITHOUT_AVX512


@contextmanager
def create_temp_directory(short: bool = False) -> Iterator[Path]:
    """Create a directory that only this user can read, and remove it when the block exits.

    Args:
        short: Whether its path must be short enough for sockets. If TMPDIR is not, /tmp is used.
    """
    directory = Path(tempfile.mkdtemp(prefix=TEMP_DIRECTORY_PREFIX, dir=_get_base_directory(short)))
    try:
        # Lock before renaming, or another command might remove the directory as abandoned.
        with (directory / ".new").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (directory / ".new").rename(directory / LOCK_FILE)
            yield directory
    finally:
        _remove_temp_directory(directory)


def remove_abandoned_temp_directories() -> None:
    """Remove this user's temporary directories whose processes have exited."""
    for base in {_get_base_directory(short=False), _get_base_directory(short=True)}:
        for directory in base.glob(f"{TEMP_DIRECTORY_PREFIX}*"):
            with suppress(OSError):  # It is locked, gone, or not a temporary directory.
                if directory.is_symlink() or directory.stat().st_uid != os.getuid():
                    continue
                with (directory / LOCK_FILE).open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove_temp_directory(directory)


def is_in_temp_directory(path: Path) -> bool:
    """Whether `path` is inside a directory from `create_temp_directory`."""
    candidates = (
        directory for directory in path.parents if directory.name.startswith(TEMP_DIRECTORY_PREFIX)
    )
    return any((directory / LOCK_FILE).exists() for directory in candidates)


def _remove_temp_directory(directory: Path) -> None:
    """Remove subdirectories first, so that the lock file remains if this process is killed."""
    with suppress(OSError):
        for path in directory.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
    shutil.rmtree(directory, ignore_errors=True)


def _get_base_directory(short: bool) -> Path:
    base = tempfile.gettempdir()
    if short and len(os.fsencode(base)) > MAX_SHORT_BASE_LENGTH:
        return Path("/tmp")
    return Path(base)
