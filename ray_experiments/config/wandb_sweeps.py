"""Translates a W&B sweep file into a study with one command. docs/wandb-sweeps.md has the rules."""

import difflib
import logging
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from ray_experiments.config.grids import TABLE_COLUMNS
from ray_experiments.config.wandb_parameters import list_grid_values, translate_parameters
from ray_experiments.core.masking import is_secret
from ray_experiments.core.schema import ConfigModel, Integer, Number
from ray_experiments.errors import InputError, make_unknown_name_error, prefix_input_errors

DEFAULT_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
# The command's template expands these.
ARGUMENT_MACROS = (
    *("args", "args_no_equals", "args_no_hyphens", "args_no_boolean_flags"),
    *("args_json", "args_json_file", "args_append_hydra", "args_override_hydra"),
)
# `--set` changes these keys of the sweep itself, before it is translated.
SETTABLE_KEYS = (
    *("program", "command", "method", "metric"),
    *("run_cap", "early_terminate", "seed_parameter"),
)
SCRIPT_SUFFIXES = (".py", ".sh")
RUNS_FOR_SEED_RANGE = 3  # where a search draws `seed` from a range
MAX_RUNGS = 3

log = logging.getLogger(__name__)


class MetricConfig(ConfigModel):
    name: str = Field(min_length=1)
    goal: Literal["minimize", "maximize"] = "minimize"
    target: Any = None
    impute: Any = None
    impute_while_running: Any = None


class HyperbandConfig(ConfigModel):
    """`early_terminate`. An iteration is one logged value of the metric."""

    type: Literal["hyperband"]
    min_iter: Integer | None = Field(None, ge=1, le=10**9)
    max_iter: Integer | None = Field(None, ge=1, le=10**9)
    s: Integer | None = Field(None, ge=1, le=100)
    eta: Number = Field(3, gt=1, le=1000)
    strict: bool = False

    def compute_rungs(self) -> list[int]:
        """Return the iterations at which runs are compared, in increasing order."""
        if self.max_iter and self.s:
            rungs = [self.max_iter / self.eta**power for power in range(1, self.s + 1)]
        elif self.min_iter:
            rungs = [self.min_iter * self.eta**power for power in range(MAX_RUNGS)]
        else:
            raise InputError("give either `min_iter`, or `max_iter` and `s`")
        return sorted({max(1, int(rung)) for rung in rungs})


class SweepConfig(ConfigModel):
    """The keys of a sweep file that affect its study."""

    method: Literal["grid", "random", "bayes"]
    parameters: Any
    program: str | None = None
    command: Annotated[list[Any], Field(min_length=1)] | None = None
    metric: Any = None
    run_cap: Integer | None = Field(None, ge=1, le=100_000)
    early_terminate: Any = None
    seed_parameter: str | None = Field(None, pattern=r"[^-]")
    name: Any = None
    description: Any = None


def is_wandb_sweep(config: Mapping[str, Any]) -> bool:
    """Return whether a parsed file is a W&B sweep, and not a study."""
    has_sweep_keys = len({"method", "parameters", "program", "metric"}.intersection(config)) > 1
    return has_sweep_keys and not {"algorithms", "extends"}.intersection(config)


def translate_sweep(
    config: Mapping[str, Any], origin: str, directory: Path, changes: Mapping[str, Any]
) -> tuple[dict[str, Any], Path]:
    """Return a sweep's study, and the directory in which its command runs. Log one notice.

    Args:
        origin: The file's name in the notice.
        directory: The file's directory.
        changes: The values that `--set` gives, by key.
    """
    notices: list[str] = []
    sweep = _validate_sweep(_apply_changes(config, changes), notices)
    with prefix_input_errors("command"):
        words = _translate_command(sweep)
    command_directory = _find_command_directory(sweep, words, directory)
    with prefix_input_errors("parameters"):
        axes = translate_parameters(sweep.parameters, sweep.method == "grid", notices)

    entry: dict[str, Any] = {"run": words, "log": "wandb"}
    study: dict[str, Any] = {"select": "final"}
    study |= {key: str(config[key]) for key in ("name", "description") if config.get(key)}
    study |= _translate_metric(sweep.metric, notices)
    if seed_parameter := _find_seed_parameter(sweep, axes, notices):
        study["seed_parameter"] = seed_parameter
        study["runs"] = _count_runs(sweep, seed_parameter, axes.pop(seed_parameter, None), notices)
    if rungs := _translate_early_termination(
        sweep.early_terminate, changes.get("total_steps"), notices
    ):
        entry["step"] = False
        study["race"] = {"steps": rungs}

    if renamed := {f"{name}_": name for name in axes if name in TABLE_COLUMNS}:
        if taken := renamed.keys() & axes.keys():
            raise InputError(f"parameters: {min(taken)} is needed for tables, so rename it")
        entry["rename"] = renamed
        axes = {f"{name}_" if name in TABLE_COLUMNS else name: axes[name] for name in axes}
        notices.append(f"Tables and --set call {', '.join(renamed.values())} {', '.join(renamed)}.")
    grids = [axes]
    if sweep.method == "grid":
        grids = _cap_grid(axes, sweep.run_cap, study.get("runs", 1), notices)
    else:
        study["search"] = _translate_search(sweep, study, notices)

    name = _get_algorithm_name(sweep)
    log.warning("%s is read as a W&B sweep file.%s", origin, "".join(f"\n  {n}" for n in notices))
    return study | {"commands": {name: entry}, "algorithms": {name: grids}}, command_directory


def check_translated_sweep(fields: Mapping[str, Any]) -> None:
    """Ask for what W&B does not need but a study does, unless a later layer has supplied it."""
    if "score" not in fields:
        raise InputError(
            "the sweep has no `metric` to rank its runs by. Add one, or pass "
            "--set metric.name=NAME --set metric.goal=maximize"
        )
    search = fields.get("search")
    if isinstance(search, Mapping) and not {"samples", "budget"}.intersection(search):
        raise InputError(
            "the sweep has no `run_cap`, so it would never end. Add the number of runs, or pass "
            "--set run_cap=50"
        )


def _apply_changes(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    updated = dict(config)
    for key, value in changes.items():
        field_name, _, entry = key.partition(".")
        if field_name in SETTABLE_KEYS:
            current = updated.get(field_name)
            entries = current if isinstance(current, Mapping) else {}
            updated[field_name] = {**entries, entry: value} if entry else value
    return updated


def _validate_sweep(config: Mapping[str, Any], notices: list[str]) -> SweepConfig:
    if {"job", "image_uri"}.intersection(config) and not config.get("program"):
        raise InputError(
            "the sweep runs a W&B Launch job, which only W&B's service can fetch. "
            "Name a local script with --set program=train.py"
        )
    ignored = [str(key) for key in config if key not in SweepConfig.model_fields]
    for key in ignored:
        if difflib.get_close_matches(key.lower(), SweepConfig.model_fields, 1, 0.8):
            raise make_unknown_name_error("key of a W&B sweep", key, SweepConfig.model_fields)
    if ignored:
        notices.append(f"Ignored: {', '.join(ignored)}.")
    return SweepConfig.from_own_fields(config)


def _translate_metric(raw_metric: Any, notices: list[str]) -> dict[str, str]:
    if raw_metric is None:
        return {}
    with prefix_input_errors("metric"):
        if not isinstance(raw_metric, dict):
            raise InputError("should be a mapping, such as {name: loss, goal: minimize}")
        metric = MetricConfig.from_raw(raw_metric)
    if ignored := sorted(raw_metric.keys() - {"name", "goal"}):
        notices.append(f"Ignored: {', '.join(f'metric.{key}' for key in ignored)}.")
    default = "" if "goal" in raw_metric else ", as W&B does without `goal`"
    notices.append(
        f"It {metric.goal}s {metric.name}{default}. The score is the mean over the last tenth of "
        "a run, not its last value."
    )
    return {"score": metric.name, "goal": metric.goal[:3]}


def _translate_command(sweep: SweepConfig) -> list[str]:
    """Return the words of the command's template."""
    words = []
    for item in sweep.command or DEFAULT_COMMAND:
        if not isinstance(item, str | int | float):
            raise InputError(f"{item!r:.80} should be text, so quote it")
        word = re.sub(r"\$\{envvar:(\w*)\}", lambda match: _read_variable(match[1]), str(item))
        macro = match[1] if (match := re.fullmatch(r"\$\{([^{}]*)\}", word)) else None
        if macro in ARGUMENT_MACROS:
            words.append(word)
        elif macro == "program":
            if not sweep.program:
                raise InputError("the sweep has no `program`. Pass --set program=train.py")
            words.append(_escape_braces(sweep.program))
        elif macro in ("env", "interpreter"):
            words.append("python" if macro == "interpreter" else macro)
        elif macro is None:
            words.append(_escape_braces(word))
        else:
            choices = ["env", "interpreter", "program", *ARGUMENT_MACROS]
            raise make_unknown_name_error("macro", macro, choices)
    # Without `env` in front of it, `python` is the interpreter that runs rlsweep.
    if words[0] in ("env", "/usr/bin/env") and not re.match(r"-|\w+=", "".join(words[1:2])):
        del words[0]
    return words


def _read_variable(name: str) -> str:
    if name not in os.environ:
        raise InputError(f"${{envvar:{name}}}: the environment variable {name} is not set")
    if is_secret(name, os.environ[name]):
        raise InputError(
            f"${{envvar:{name}}} would store a credential with the study's command. The script "
            "inherits the variable, so read it there"
        )
    return os.environ[name]


def _escape_braces(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _find_command_directory(sweep: SweepConfig, words: list[str], file_directory: Path) -> Path:
    """Return the file's directory or the working directory, whichever has the script.

    W&B's agent starts the command in its own working directory, which the file does not name.
    """
    modules = words[words.index("-m") + 1 :][:1] if "-m" in words else []
    paths = [
        module.replace(".", "/") + suffix
        for module in modules
        for suffix in (".py", "/__main__.py")
    ]
    scripts = [word for word in words if word.endswith(SCRIPT_SUFFIXES) and "=" not in word]
    paths += [sweep.program] if sweep.program in words else scripts[:1]
    directories = list({path.resolve(): path for path in (Path.cwd(), file_directory)}.values())
    for path in paths:
        candidates = {directory: directory / path for directory in directories}
        matches = {
            str(candidate.resolve()): directory
            for directory, candidate in candidates.items()
            if candidate.is_file()
        }
        if len(matches) > 1:
            raise InputError(
                f"program: both {' and '.join(matches)} exist. Run rlsweep in the directory of the "
                "one that you mean, or pass its absolute path with --set program=PATH"
            )
        if matches:
            return matches.popitem()[1]
    if sweep.program in scripts and not sweep.program.startswith("~"):
        raise InputError(
            f"program: {sweep.program} is neither beside the sweep file nor in the working "
            "directory. Run rlsweep where you would run `wandb agent`, or pass --set program=PATH"
        )
    return file_directory


def _get_algorithm_name(sweep: SweepConfig) -> str:
    stem = Path(sweep.program or "").name.removesuffix(".py").removesuffix(".sh")
    return re.sub(r"\W", "_", stem)[:40] or "script"


def _find_seed_parameter(
    sweep: SweepConfig, axes: Mapping[str, Mapping[str, Any]], notices: list[str]
) -> str | None:
    """Return the parameter that is to receive each run's seed, if there is one."""
    if sweep.seed_parameter:
        return sweep.seed_parameter.lstrip("-")
    swept = [name for name, axis in axes.items() if len(axis.get("values", (0, 1))) > 1]
    if "seed" in swept:
        return "seed"
    example = next(
        (name for name in axes if name.lower().endswith("seed") and name in swept), "NAME"
    )
    notices.append(
        "Each instance runs once. To run several seeds, name the script's flag for the seed: "
        f"--set seed_parameter={example} --set runs=3."
    )
    return None


def _count_runs(
    sweep: SweepConfig, name: str, axis: Mapping[str, Any] | None, notices: list[str]
) -> int:
    if axis is None:
        return 1
    run_count = len(axis["values"]) if "values" in axis else RUNS_FOR_SEED_RANGE
    run_count = min(run_count, sweep.run_cap or run_count)
    notices.append(
        f"{name} becomes `runs: {run_count}`. The script gets rlsweep's seeds in place of the "
        "file's, and an instance's score is the mean over its runs."
    )
    return run_count


def _translate_early_termination(raw_value: Any, total_steps: Any, notices: list[str]) -> list[int]:
    """Return the step rungs, which count the metric's logged values, below any `total_steps`."""
    if not raw_value:
        return []
    with prefix_input_errors("early_terminate"):
        rungs = HyperbandConfig.from_raw(raw_value).compute_rungs()
    if isinstance(total_steps, int | float):  # The resolver reports any other value.
        rungs = [rung for rung in rungs if rung < total_steps]
    if not rungs:
        notices.append("Ignored: early_terminate, since it has no rung below total_steps.")
        return []
    notices.append(
        f"early_terminate becomes `race: {{steps: {rungs}}}`, in logged values of the metric. "
        "A run that is promoted starts over."
    )
    return rungs


def _translate_search(
    sweep: SweepConfig, study: Mapping[str, Any], notices: list[str]
) -> dict[str, Any]:
    """Return the `search` key for the rest of the `study`. Without `run_cap` it has no size."""
    search: dict[str, Any] = {"method": "random"} if sweep.method == "random" else {}
    size_key, size = "budget", sweep.run_cap
    if "race" in study:  # A budget cannot charge a stopped run, since a run's length is unknown.
        search.setdefault("method", "optuna")
        size_key, size = "samples", size and size // study.get("runs", 1)
    elif sweep.method == "random" and "runs" not in study:
        size_key = "samples"
    else:
        search["early_stopping"] = False
    if sweep.method == "bayes":
        sampler = "Optuna's TPE" if "method" in search else "rlsweep's Gaussian process"
        notices.append(f"bayes uses {sampler}, so it tries other points than W&B.")
    return search | ({size_key: size} if size else {})


def _cap_grid(
    axes: dict[str, Any], run_cap: int | None, run_count: int, notices: list[str]
) -> list[dict[str, Any]]:
    """Return grids of as many of the first instances, in W&B's order, as fit in `run_cap` runs."""
    if run_cap is None:
        return [axes]
    with prefix_input_errors("parameters"):
        values = {name: list_grid_values(axes[name]) for name in sorted(axes)}
    size, remaining = math.prod(map(len, values.values())), run_cap // run_count
    if size <= remaining:
        return [axes]
    notices.append(f"run_cap keeps the first {remaining:,} of the grid's {size:,} instances.")
    grids = []
    fixed: dict[str, list[Any]] = {}
    for name, choices in values.items():
        size //= len(choices)
        complete_count, remaining = divmod(remaining, size)
        if complete_count:
            grids.append(axes | fixed | {name: choices[:complete_count]})
        fixed[name] = [choices[complete_count]]
    return grids
