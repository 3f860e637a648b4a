"""Builds the report's reproduction bundle: the files and commands that rerun a study elsewhere."""

import io
import posixpath
import re
import shlex
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from ray_experiments.analysis.formatting import format_list, pluralize
from ray_experiments.analysis.report.contents import ReproductionBundle
from ray_experiments.config.loader import BOOLEAN_WORDS
from ray_experiments.core.masking import MASK, mask_value
from ray_experiments.core.packing import Exclusion, find_exclusion, iter_listed_names
from ray_experiments.core.plan import Plan
from ray_experiments.results.results import StudyResults
from ray_experiments.storage.filesystem import to_directory_name
from ray_experiments.storage.store import Store

MAX_FILE_BYTES = 5 * 2**20  # of the user's files on one page. The largest are left out first.
_FILE_NAME_PATTERN = re.compile(r"\S+\.(?:py|np[yz]|json|ya?ml)\b")
_NON_FILE_KEYS = ("name", "description", "descriptions", "algorithms")
EXCLUSION_TEXTS = {
    Exclusion.OUTSIDE: "outside the study's directory, and not listed in `files`",
    Exclusion.HIDDEN: "hidden, and not listed in `files`",
    Exclusion.NOT_SOURCE: "not source code, and not listed in `files`",
    Exclusion.CREDENTIAL: "contains a credential",
}


def build_reproduction_bundle(results: StudyResults) -> ReproductionBundle:
    """Return the study file, the user's files that it needs, and the commands that run it."""
    stem = to_directory_name(results.plan.name)
    if results.is_last_study:
        plans = {PurePosixPath(): results.plan}
    else:  # Two studies may need different versions of one file, so each gets a directory.
        plans = {
            PurePosixPath(f"study-{n}"): p for n, p in enumerate(results.store.read_history(), 1)
        }
    plans = {directory: _sanitize_plan(plan, results.store) for directory, plan in plans.items()}
    texts, contents = {}, {}
    excluded: dict[str, Exclusion] = {}
    for root, plan in plans.items():
        # The study is nested deep enough for paths that start with `..` to stay in the archive.
        depth = max((name.split("/").count("..") for name in plan.sources), default=0)
        directory = root.joinpath(*["study"] * depth)
        texts[str(directory / _get_study_file_name(plan))] = _dump_yaml(plan.study)
        for name, digest in plan.sources.items():
            contents[posixpath.normpath(directory / name)] = plan.source_contents.get(digest or "")
        excluded |= {str(root / name): reason for name, reason in plan.excluded_sources.items()}
    files = _limit_total_size(contents)

    missing = [sentence for plan in plans.values() for sentence in _describe_missing_inputs(plan)]
    for reason, text in EXCLUSION_TEXTS.items():
        if names := sorted(name for name in excluded if excluded[name] == reason):
            missing.append(f"Ask the author for {format_list(names)} (left out: {text}).")
    if skipped := [name for name in contents if name not in files]:
        missing.append(
            f"Ask the author for {format_list(skipped)}, to put in the same directory. A "
            "report carries "
            f"only the files that were stored with the results, up to {MAX_FILE_BYTES >> 20} MB."
        )
    missing += _describe_uncovered_instances(results, list(plans.values()))

    commands = []
    if packages := list(dict.fromkeys(name for plan in plans.values() for name in plan.pip)):
        commands.append(shlex.join(["pip", "install", *mask_value(packages)]))
    if results.is_last_study:
        commands += [shlex.join(["rlsweep", "run", name]) for name in texts]
    else:
        commands += [shlex.join(["rlsweep", "run", name, "--out", "results"]) for name in texts]
        commands.append("rlsweep report results --all")

    if files or not results.is_last_study:
        file_name = f"{stem}.zip"
        content = _build_archive({name: text.encode() for name, text in texts.items()} | files)
        commands.insert(0, shlex.join(["python", "-m", "zipfile", "-e", file_name, "."]))
    else:
        [(file_name, text)] = texts.items()
        content = text.encode()
    missing = list(dict.fromkeys(missing))
    omitted = {name: EXCLUSION_TEXTS[reason] for name, reason in sorted(excluded.items())}
    omitted |= dict.fromkeys(skipped, "too large, or not stored")
    versions = _get_versions(results)
    return ReproductionBundle(
        file_name, content, commands, texts, list(files), missing, versions, omitted
    )


def _sanitize_plan(plan: Plan, store: Store) -> Plan:
    """Copy `plan` with its sources loaded, and with the masking and packing policies applied.

    Store format 2 holds every file that the study's code read, and a less thoroughly masked study.
    """
    listed_names = set(iter_listed_names(plan.study))
    # That format dropped the `../` from a source's name, but not from the names in `Setting.code`.
    code_names = {name.partition(":")[0] for sweep in plan.sweeps for name in sweep.setting.code}
    outside_names = [name for name in code_names if name.startswith(("../", "/"))]
    sources, contents, excluded = {}, {}, dict(plan.excluded_sources)
    for name, digest in plan.sources.items():
        content = store.read_source(digest) if digest else None
        is_outside = name not in code_names and any(
            path.endswith(f"/{name}") for path in outside_names
        )
        if reason := find_exclusion(name, content or b"", listed_names, is_outside):
            excluded[name] = reason
            continue
        sources[name] = digest
        if digest and content is not None:
            contents[digest] = content
    update = {"sources": sources, "source_contents": contents, "excluded_sources": excluded}
    return plan.model_copy(update=update | {"study": mask_value(plan.study)})


def _get_study_file_name(plan: Plan) -> str:
    name = f"{to_directory_name(plan.name)}.yaml"
    return f"study-{name}" if name in plan.sources else name


def _dump_yaml(study: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.width = _StudyRepresenter, 100
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(dict(study), text)
    return text.getvalue()


class _StudyRepresenter(SafeRepresenter):
    """Writes no aliases, and quotes the words that a study file would read as switches."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_data(self, data: Any) -> Any:
        if isinstance(data, str) and data.lower() in BOOLEAN_WORDS:
            return self.represent_scalar("tag:yaml.org,2002:str", data, style="'")
        return super().represent_data(data)


def _limit_total_size(contents: Mapping[str, bytes | None]) -> dict[str, bytes]:
    stored = {name: content for name, content in contents.items() if content is not None}
    fitting, remaining_capacity = {}, MAX_FILE_BYTES
    for name in sorted(stored, key=lambda name: len(stored[name])):
        remaining_capacity -= len(stored[name])
        if remaining_capacity >= 0:
            fitting[name] = stored[name]
    return dict(sorted(fitting.items()))


def _build_archive(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():  # A ZipInfo has a fixed date, so reports do not vary.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _describe_missing_inputs(plan: Plan) -> Iterator[str]:
    """Sentence about what the study needs, but neither its file nor its sources hold."""
    if plan.from_python:
        yield (
            f"The study was given {format_list(plan.from_python)} from a Python script or "
            "notebook, "
            "which this page does not hold. Ask the author for that code, and name it in the "
            "study file as FILE.py:NAME."
        )
    if hidden := [location for location, text in _iterate_strings(plan.study) if MASK in text]:
        locations = format_list(dict.fromkeys(hidden))
        yield f"Credentials in {locations} were replaced by {MASK}. Put in your own."
    if not (plan.sources or plan.excluded_sources or plan.from_python):  # as in store format 1
        config = {key: value for key, value in plan.study.items() if key not in _NON_FILE_KEYS}
        named = [
            name
            for _, text in _iterate_strings(config)
            for name in _FILE_NAME_PATTERN.findall(text)
        ]
        settings = [sweep.setting for sweep in plan.sweeps]
        if named or any(setting.data and setting.runs_user_code for setting in settings):
            missing_names = format_list(dict.fromkeys(named)) or "the task's code"
            yield f"Ask the author for {missing_names}. The results were stored without a copy."


def _describe_uncovered_instances(results: StudyResults, plans: list[Plan]) -> list[str]:
    """Describe the stored instances that none of `plans` covers."""
    if results.is_last_study:
        return []
    covered = {
        instance.key
        for plan in plans
        for sweep in plan.sweeps
        for instance in sweep.list_instances()
    }
    if count := len(results.planned.keys() - covered):
        return [
            f"These commands leave out {pluralize(count, 'instance')}, from studies of which the "
            "results directory kept no copy. Ask the author for those."
        ]
    return []


def _iterate_strings(value: Any, location: str = "") -> Iterator[tuple[str, str]]:
    """Yield every string in the nested `value`, with its location, such as "env_kwargs.token"."""
    if isinstance(value, str):
        yield location, value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _iterate_strings(inner, f"{location}.{key}" if location else str(key))
    elif isinstance(value, list):
        for inner in value:
            yield from _iterate_strings(inner, location)


def _get_versions(results: StudyResults) -> dict[str, str]:
    run_versions = {
        package: format_list(versions)
        for package, versions in results.get_package_versions().items()
    }
    return results.plan.versions | run_versions
