"""The files that `ray up` needs: a cluster file from `templates`, and pinned requirements."""

import json
import shlex
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import NormalizedName, canonicalize_name
from packaging.version import Version

from ray_experiments.errors import InputError

TEMPLATES = Path(__file__).with_name("templates")
FILE_NAMES = {"aws": "cluster.yaml", "lab": "lab-cluster.yaml"}
# The templates are the checkout's own cluster files, and name its other files by these paths.
REQUIREMENTS_IN_CHECKOUT = "./requirements.txt"
ACCOUNT_IN_CHECKOUT = "./ray_experiments/cluster/templates/aws-account.yaml"

LINUX_MARKERS = {"os_name": "posix", "platform_system": "Linux", "sys_platform": "linux"}
GPU_ONLY_PREFIXES = ("nvidia-", "cuda-", "triton")  # The node's build of PyTorch selects these.


def write_cluster_files(provider: str, cluster_file: Path) -> list[Path]:
    """Write a cluster file and, beside it, the files that it names, without overwriting any.

    Args:
        provider: "aws" or "lab".
        cluster_file: An absolute path.

    Returns:
        The files that were written.
    """
    if cluster_file.is_dir():
        raise InputError(f"{cluster_file} is a directory; give --out a file's name")
    requirements = cluster_file.with_name(f"{cluster_file.stem}-requirements.txt")
    account = cluster_file.with_name(f"{cluster_file.stem}-account.yaml")

    text = (TEMPLATES / FILE_NAMES[provider]).read_text("utf-8")
    # Ray would look for a relative path in its working directory.
    text = text.replace(REQUIREMENTS_IN_CHECKOUT, json.dumps(str(requirements), ensure_ascii=False))
    text = text.replace(ACCOUNT_IN_CHECKOUT, shlex.quote(account.name))
    files = {cluster_file: text, requirements: format_requirements()}
    if provider == "aws":
        files[account] = (TEMPLATES / "aws-account.yaml").read_text("utf-8")

    for path in files:
        if path.exists():
            raise InputError(f"{path} exists already. Move it, or choose another name with --out")
    cluster_file.parent.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        path.write_text(content, "utf-8")
    return list(files)


def format_requirements() -> str:
    """Return rlsweep's own requirements, and then a pin for each installed library."""
    direct = [
        requirement
        for requirement in _list_requirements("rlsweep")
        if "extra" not in str(requirement.marker)
    ]
    markers = {canonicalize_name(requirement.name): requirement.marker for requirement in direct}
    lines = ["# What rlsweep needs", *map(str, direct), ""]
    lines.append("# The versions where this file was written")
    for name in sorted(_find_installed_dependencies()):
        pin = f"{name}=={Version(metadata.version(name)).public}"
        lines.append(f"{pin}; {marker}" if (marker := markers.get(name)) else pin)
    return "\n".join(lines) + "\n"


def _list_requirements(name: str) -> list[Requirement]:
    return [Requirement(line) for line in metadata.requires(name) or []]


def _find_installed_dependencies() -> set[NormalizedName]:
    """Return the installed libraries that rlsweep needs on Linux, directly or transitively."""
    pending = [("rlsweep", "")]
    visited: set[tuple[str, str]] = set()
    while pending:
        name, extra = pending.pop()
        if (name, extra) in visited or name.startswith(GPU_ONLY_PREFIXES):
            continue
        try:
            requirements = _list_requirements(name)
        except metadata.PackageNotFoundError:  # Only Linux needs it, and this is not Linux.
            continue
        visited.add((name, extra))
        for requirement in requirements:
            if requirement.marker is None or requirement.marker.evaluate(
                LINUX_MARKERS | {"extra": extra}
            ):
                pending += [
                    (canonicalize_name(requirement.name), extra_name)
                    for extra_name in ("", *requirement.extras)
                ]
    return {NormalizedName(name) for name, _ in visited if name != "rlsweep"}
