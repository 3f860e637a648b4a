"""One entry of `functions` or `commands`, resolved: its files, their digests, and how to run it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, Field

from ray_experiments.core.resolution import ResolutionRequest
from ray_experiments.core.schema import Parameter
from ray_experiments.core.syntax import parse_source
from ray_experiments.errors import InputError
from ray_experiments.families.user_code.script_options import ScriptOptions
from ray_experiments.families.user_code.vectorized.batches import VectorOptions
from ray_experiments.hashing import compute_digest
from ray_experiments.provenance import Bundle, bundle
from ray_experiments.provenance.collecting import FileCollection, iterate_imported_modules
from ray_experiments.provenance.importing import make_absolute
from ray_experiments.provenance.inputs import hash_source


class LaunchSpec(BaseModel):
    """The part of `Setting.notes` that says how to run the code.

    Attributes:
        reference: A function's `FILE.py:NAME`, within the copy of its files.
        words, script_options: A script's command, and the other keys of its entry.
        modules: What the code imports. The versions of the installed ones are recorded.
        timeout: In seconds.
        env_error: Why the study's `env` is only a label, if it is.
        has_checkpoints: Whether a function's code calls `run.checkpoint()`.
        vector_options: Those of a vectorized function.
    """

    reference: str | None = None
    words: list[str] | None = None
    script_options: ScriptOptions = Field(default_factory=ScriptOptions)
    modules: list[str] = []
    timeout: float | None = None
    env_error: str | None = None
    has_checkpoints: bool = False
    vector_options: VectorOptions | None = None


@dataclass(frozen=True)
class ResolvedCode:
    """One entry of `functions` or `commands`, read.

    Attributes:
        directory: The study's directory, in which the code would run without rlsweep.
        parts: A digest of each definition or file that results depend on, by name.
        takes_any: Whether it takes parameters of other names than `parameters`.
        sent: A function from a script or notebook, ready for workers.
    """

    bundle: Bundle
    directory: Path
    parts: dict[str, str]
    notes: LaunchSpec
    parameters: dict[str, Parameter] = field(default_factory=dict)
    accepts_any_parameter: bool = False
    pickled_function: bytes | None = None
    description: str = ""


def collect_listed_files(request: ResolutionRequest, directory: Path) -> FileCollection:
    """Return a collection that starts with the study's `files`, each where the study says it is."""
    collection = FileCollection(directory)
    for written in request.common.files:
        path = make_absolute(request.files.resolve_path(written, "files"))
        if not path.exists():
            raise InputError(f"files: {written}: no such file or directory")
        is_relative = not Path(str(written)).expanduser().is_absolute()
        if is_relative and not path.is_relative_to(collection.directory):
            collection.add(path)  # The code will look for it under `..` too.
        else:
            collection.add_listed(path)
    return collection


def compute_file_digests(files: bundle.Bundle, excluded: Collection[str] = ()) -> dict[str, str]:
    """Return a digest of each file by its name.

    That of a Python file ignores comments and layout.
    """
    value = {
        name: hash_source(name, content)[:16]
        for name, content in bundle.read_files(files).items()
        if name not in excluded
    }
    outside = bundle.get_outside_states(files)
    return value | {path: compute_digest(digest) for path, digest in outside.items()}


def iterate_imported_names(files: bundle.Bundle) -> Iterator[str]:
    """Return the top-level modules that a bundle's Python files import."""
    for name, content in bundle.read_files(files).items():
        tree = parse_source(name, content)
        if tree is not None:
            yield from iterate_imported_modules(tree)


def offer_files(files: bundle.Bundle, request: ResolutionRequest) -> None:
    """List a bundle's files among those that someone else needs in order to run the study."""
    for name, content in bundle.read_files(files).items():
        request.files.offer_file(name, content)
