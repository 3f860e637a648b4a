"""A command's template, and the argv that it gives for one run. No shell is involved."""

import glob
import io
import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from ray_experiments.errors import InputError, make_unknown_name_error
from ray_experiments.families.environments import exact_json
from ray_experiments.families.user_code.seeds import shrink_seed

# What rlsweep fills in. Any other name in braces is a parameter.
STUDY_FIELDS = ("seed", "env", "env_kwargs", "total_steps", "folder")
CATCH_ALL_FIELDS = ("flags", "overrides")
# A YAML file with all parameters. A parameter of this name takes precedence.
CONFIG_FIELD = "config"
PYTHON_NAMES = ("python", "python3")
# The macros of W&B's sweep agent, each a whole word, and their arguments for one parameter.
WANDB_ARGUMENT_FORMATS = {
    "${args}": ["--{}={}"],
    "${args_no_equals}": ["--{0}", "{1}"],
    "${args_no_hyphens}": ["{}={}"],
    "${args_no_boolean_flags}": ["--{}={}"],
    "${args_append_hydra}": ["+{}={}"],
    "${args_override_hydra}": ["++{}={}"],
}
WANDB_MACROS = (*WANDB_ARGUMENT_FORMATS, "${args_json}", "${args_json_file}")

SMALL_SEED = "{seed:small}"

# `{{` and `}}` are plain braces, and Hydra's `${...}` is left as it is. Only `flags` and `seed`
# take a format specification, so that a Hydra dict such as `{a:1}` is not a placeholder.
_FIELD = re.compile(
    r"\{\{|\}\}|\$\{[^{}]*\}"
    r"|\{(?P<name>[^\W\d][\w./-]*)(?:(?:(?<=\{flags)|(?<=\{seed)):(?P<spec>[^\W\d][^{}:]*))?\}"
)
_SEED_RANGE_ERROR = re.compile(r"(?i)seed must be between|overflow.*seed|seed.*overflow")
_SHELL_OPERATORS = ("|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1")
# Each style sets some of three independent aspects.
DEFAULT_STYLE = {"booleans": "no-", "lists": "json", "names": "verbatim"}
STYLES = {
    "store_true": {"booleans": "store_true"},
    "str2bool": {"booleans": "str2bool"},
    "nargs": {"lists": "nargs"},
    "comma": {"lists": "comma"},
    "json": {"lists": "json"},
    "hyphens": {"names": "hyphens"},
    "absl": {"booleans": "no", "lists": "comma"},
    "tyro": {"booleans": "nested no-", "lists": "nargs", "names": "hyphens"},
}

# YAML reads 1e6 as a float, which `type=int` rejects. So integral floats from these magnitudes are
# written as integers. Hydra infers a value's type from its text, so there 100.0 must stay a float.
MIN_INTEGER_IN_FLAGS = 10
MIN_INTEGER_IN_OVERRIDES = 1000
MAX_EXACT_INTEGER = 2**53

_PLAIN_FOR_HYDRA = re.compile(r"[A-Za-z_/][A-Za-z0-9_./-]*")
_HYDRA_KEYWORDS = ("true", "false", "null", "inf", "nan")
_LIST_DECLARATIONS = {
    "nargs": r"""add_argument\([^()]*["']--{name}["'][^()]*\bnargs\s*=\s*(["'][+*]|\d)""",
    "absl": r"""DEFINE_list\(\s*["']{name}["']""",
}


def split_template(template: str | Sequence[str]) -> list[str]:
    """Return a template's words.

    Quotes group words as in a shell, and nothing else of a shell applies.
    """
    try:
        words = shlex.split(template) if isinstance(template, str) else list(template)
    except ValueError as error:
        raise InputError(f"the command cannot be split into words: {error}") from None
    if not words:
        raise InputError("the command is empty")
    if re.match(r"\w+=", words[0]):
        raise InputError(f"there is no shell to set {words[0]}. Start the command with `env`")
    for word in words:
        if word in _SHELL_OPERATORS:
            raise InputError(f"there is no shell, so {word} cannot be used. Put it in a script")
        if re.fullmatch(r"\{flags:[^{}]*", word):
            raise InputError(f"{word} is not closed. Write its styles without spaces")
        for match in _FIELD.finditer(word):
            if match["name"] in CATCH_ALL_FIELDS and word != match[0]:
                raise InputError(f"{match[0]} should be a word by itself, not part of {word!r}")
            if match["name"] == "flags":
                resolve_style(_get_style_names(match))
            elif match["spec"] and match[0] != SMALL_SEED:
                raise InputError(f"{match[0]} should be {{seed}} or {SMALL_SEED}")
    return words


def list_fields(words: Sequence[str]) -> list[str]:
    """Return the names that stand in braces, each once."""
    names = (match["name"] for word in words for match in _FIELD.finditer(word))
    return list(dict.fromkeys(name for name in names if name))


def list_placeholder_parameters(words: Sequence[str]) -> list[str]:
    """Return the parameters that have a placeholder of their own."""
    names = [name for name in list_fields(words) if not name.startswith("env_kwargs.")]
    return [name for name in names if name not in (*STUDY_FIELDS, *CATCH_ALL_FIELDS, CONFIG_FIELD)]


def list_omitted_parameters(words: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return those of the parameters `names` that the command does not pass to the script."""
    fields = list_fields(words)
    has_config_file = CONFIG_FIELD in fields and CONFIG_FIELD not in names
    if has_config_file or {*fields} & {*CATCH_ALL_FIELDS} or {*words} & {*WANDB_MACROS}:
        return []
    return list(_get_remaining_parameters(words, dict.fromkeys(names)))


def describe_omitted_parameter(name: str) -> str:
    return (
        f"{name} reaches the script nowhere. Put {{flags}}, {{overrides}}, {{config}} or the "
        "parameter's name in braces in the command"
    )


def get_study_fields(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of `{env}` and the like, from a setting's inputs."""
    raw_value = {name: inputs[name] for name in ("env", "total_steps") if inputs[name] is not None}
    arguments = exact_json.decode(inputs["env_kwargs"])
    raw_value |= {f"env_kwargs.{name}": value for name, value in arguments.items()}
    return raw_value | {"env_kwargs": arguments}


def fill_template(
    words: Sequence[str],
    study: Mapping[str, Any],
    parameters: Mapping[str, Any],
    directory: Path = Path(),
) -> list[str]:
    """Return the argv of one run. Text never becomes more than one argument.

    The files for `{config}` and `${args_json_file}` are written to `directory`.
    """
    values = {**parameters, **study}
    remaining = _get_remaining_parameters(words, parameters)
    if CONFIG_FIELD in list_fields(words) and CONFIG_FIELD not in parameters:
        values[CONFIG_FIELD] = str(directory / "config.yaml")
        (directory / "config.yaml").write_text(format_config_file(parameters), "utf-8")

    argv = []
    for word in words:
        if (style_names := _find_style_names([word])) is not None:
            argv += format_flags(remaining, style_names)
        elif word == "{overrides}":
            argv += [f"{name}={format_override(value)}" for name, value in remaining.items()]
        elif word in WANDB_MACROS:
            argv += _expand_wandb_macro(word, remaining, directory)
        else:
            argv.append(_FIELD.sub(lambda match: _format_field(match, values), word))
    return argv


def fill_glob(template: str, values: Mapping[str, Any] | None = None) -> str:
    """Return a glob for the paths that end with `template`. Without `values`, a field is `*`."""

    def replace(match: re.Match[str]) -> str:
        return "*" if values is None else glob.escape(_format_field(match, values))

    path = Path(_FIELD.sub(replace, template))
    parts = [part for part in path.parts if part != ".."]
    return str(path if path.is_absolute() else Path("**", *parts))


def format_config_file(parameters: Mapping[str, Any]) -> str:
    """Format `parameters` as YAML. A name with dots is a key in a nested mapping."""
    root: dict[str, Any] = {}
    for name, value in sorted(convert_config_values(parameters).items()):
        *parents, key = name.split(".")
        mapping = root
        for parent in parents:
            mapping = mapping.setdefault(parent, {})
            if not isinstance(mapping, dict):
                raise InputError(f"{{config}} cannot hold {name}, since {parent} is not a mapping")
        mapping[key] = value
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    # PyYAML reads version 1.1, in which `1e-05` is text and `on` is a boolean.
    yaml.version, yaml.default_flow_style = (1, 1), False
    yaml.dump(root, text)
    return text.getvalue()


def convert_config_values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Copy `parameters` for a script that takes each value's type as it is."""
    return dict(_convert_integral_floats(dict(parameters), MIN_INTEGER_IN_OVERRIDES))


def _format_field(match: re.Match[str], values: Mapping[str, Any]) -> str:
    if match[0] == SMALL_SEED:
        return str(shrink_seed(values["seed"]))
    if match["name"]:
        return format_value(values[match["name"]])
    return {"{{": "{", "}}": "}"}.get(match[0], match[0])


def _expand_wandb_macro(macro: str, parameters: Mapping[str, Any], directory: Path) -> list[str]:
    """Return the arguments that W&B's sweep agent substitutes for `macro`."""
    if macro == "${args_json}":
        return [json.dumps(parameters)]
    if macro == "${args_json_file}":
        (directory / "config.json").write_text(json.dumps(parameters))
        return [str(directory / "config.json")]
    argv = []
    for name, value in parameters.items():
        if macro == "${args_no_boolean_flags}" and isinstance(value, bool):
            argv += _format_boolean(name, value, "store_true")
        else:
            argv += [text.format(name, value) for text in WANDB_ARGUMENT_FORMATS[macro]]
    return argv


def check_list_style(
    words: Sequence[str], parameters: Mapping[str, Any], sources: Iterable[bytes]
) -> None:
    """Reject `{flags}` if the parser in the Python `sources` would misread a list."""
    if (style_names := _find_style_names(words)) is not None:
        _check_list_flags(_get_remaining_parameters(words, parameters), style_names, sources)


def suggest_fix(words: Sequence[str], parameters: Mapping[str, Any], output: str) -> str:
    """Return a line that suggests a placeholder for the error in `output`, or an empty string."""
    if _SEED_RANGE_ERROR.search(output) and any("{seed}" in word for word in words):
        return f"\nIf the script multiplies its seed, write {SMALL_SEED} instead of {{seed}}."
    if (style_names := _find_style_names(words)) is not None:
        remaining = _get_remaining_parameters(words, parameters)
        if placeholder := suggest_style(remaining, style_names, output):
            return f"\nIts parser may expect another style of flags. Try {placeholder}."
    return ""


def _get_remaining_parameters(
    words: Sequence[str], parameters: Mapping[str, Any]
) -> dict[str, Any]:
    """Select the parameters that have no placeholder of their own."""
    placed = set(list_fields(words)) - {*STUDY_FIELDS, *CATCH_ALL_FIELDS}
    return {name: value for name, value in parameters.items() if name not in placed}


def _find_style_names(words: Sequence[str]) -> list[str] | None:
    """Return the styles of the first `{flags}` in `words`, or None if there is none."""
    for word in words:
        if (match := _FIELD.fullmatch(word)) and match["name"] == "flags":
            return _get_style_names(match)
    return None


def _get_style_names(match: re.Match[str]) -> list[str]:
    return [name.strip() for name in match["spec"].split(",")] if match["spec"] else []


def resolve_style(style_names: Sequence[str]) -> dict[str, str]:
    """Combine the styles of `{flags:NAME,NAME}` into a value for each aspect."""
    style: dict[str, str] = {}
    for name in style_names:
        if name not in STYLES:
            raise make_unknown_name_error("style of {flags}", name, STYLES)
        for aspect, value in STYLES[name].items():
            if style.setdefault(aspect, value) != value:
                raise InputError(f"the styles {', '.join(style_names)} conflict on {aspect}")
    return DEFAULT_STYLE | style


def format_flags(parameters: Mapping[str, Any], style_names: Sequence[str]) -> list[str]:
    """Return the arguments that replace `{flags}`. A parameter that is None is omitted."""
    style, argv = resolve_style(style_names), []
    for name, value in parameters.items():
        flag = name.replace("_", "-") if style["names"] == "hyphens" else name
        if isinstance(value, bool):
            argv += _format_boolean(flag, value, style["booleans"])
        elif isinstance(value, list) and style["lists"] != "json":
            argv += _format_list(flag, value, style["lists"])
        elif value is not None:
            argv.append(f"--{flag}={format_value(value)}")
    return argv


def format_value(value: Any) -> str:
    """Format text verbatim, and any other value as JSON."""
    if not isinstance(value, dict):
        value = _convert_integral_floats(value, MIN_INTEGER_IN_FLAGS)
    if isinstance(value, str | float):
        return str(value)
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)


def format_override(value: Any) -> str:
    """Format a value in Hydra's grammar. Text is quoted where Hydra would parse another type."""
    value = _convert_integral_floats(value, MIN_INTEGER_IN_OVERRIDES)
    if isinstance(value, list):
        return "[" + ",".join(map(format_override, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{format_override(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return str(value) if isinstance(value, float) else format_value(value)
    if _PLAIN_FOR_HYDRA.fullmatch(value) and value.lower() not in _HYDRA_KEYWORDS:
        return value
    # In a quoted string, backslashes are escapes only before a quote and at the end.
    value = re.sub(r"(\\*)'", r"\1\1\\'", value)
    return "'" + re.sub(r"(\\+)\Z", r"\1\1", value) + "'"


def _check_list_flags(
    parameters: Mapping[str, Any], style_names: Sequence[str], sources: Iterable[bytes]
) -> None:
    """Reject a list in the default style if Python `sources` declare its flag in another style.

    Such a parser accepts the JSON as ordinary text, so the script itself reports no error.
    """
    names = [name for name, value in parameters.items() if isinstance(value, list)]
    if not names or any("lists" in STYLES[style_name] for style_name in style_names):
        return
    text = b"\n".join(sources).decode(errors="replace")
    for name in names:
        for style_name, pattern in _LIST_DECLARATIONS.items():
            if re.search(pattern.format(name=_make_name_pattern(name)), text):
                raise InputError(
                    f"the script declares --{name} in the {style_name} style, so it would misread "
                    f"a JSON list. Write {_format_placeholder(style_names, [style_name])} in the "
                    "command, or the style `json` if it does expect JSON"
                )


def suggest_style(
    parameters: Mapping[str, Any], style_names: Sequence[str], output: str
) -> str | None:
    """Return the `{flags:...}` that fits the parser's error in `output`, if it is another one."""
    if "Flags parsing error" in output:
        inferred = ["absl"]
    elif re.search(r"(Unrecognized|Required) options?|Parsing error", output):
        inferred = ["tyro"]
    elif re.search(r"^usage: ", output, re.MULTILINE | re.IGNORECASE):
        inferred = [
            style_name
            for name, value in parameters.items()
            for style_name in _infer_styles_from_usage(name, value, output)
        ]
    else:
        return None
    if set(inferred) <= set(style_names):
        return None
    return _format_placeholder(style_names, inferred)


def _infer_styles_from_usage(name: str, value: Any, output: str) -> list[str]:
    """Infer styles from the flag's entry in argparse's usage, or from click's suggestion."""
    styles = []
    if "_" in name and re.search(rf"--{re.escape(name.replace('_', '-'))}(?![\w-])", output):
        styles.append("hyphens")
    entry = rf"--{_make_name_pattern(name)}"
    if isinstance(value, bool):
        if re.search(rf"\[{entry}\]", output):
            styles.append("store_true")
        elif re.search(rf"{entry}\s+\[?[A-Z{{]", output):
            styles.append("str2bool")
    elif isinstance(value, list) and re.search(rf"{entry}\s+\[?(\w+)\s+\[?(\1|\.\.\.)", output):
        styles.append("nargs")
    return styles


def _format_placeholder(current: Sequence[str], inferred: Sequence[str]) -> str:
    """Format `{flags:...}` with the `inferred` styles, and those of `current` that still apply."""
    selected: list[str] = []
    for name in [*inferred, *current]:
        if not any(STYLES[name].keys() & STYLES[other].keys() for other in selected):
            selected.append(name)
    return "{flags:" + ",".join(name for name in STYLES if name in selected) + "}"


def _make_name_pattern(name: str) -> str:
    return re.escape(name).replace("_", "[_-]")


def _format_boolean(flag: str, value: bool, style: str) -> list[str]:
    if style == "str2bool":
        return [f"--{flag}={value}"]
    if value:
        return [f"--{flag}"]
    if style == "store_true":
        return []
    if style == "nested no-":
        parent, dot, name = flag.rpartition(".")
        return [f"--{parent}{dot}no-{name}"]
    return [f"--{style}{flag}"]


def _format_list(flag: str, items: list[Any], style: str) -> list[str]:
    texts = [str(item) if isinstance(item, bool) else format_value(item) for item in items]
    for item, text in zip(items, texts, strict=True):
        is_option = isinstance(item, str) and text.startswith("-")
        if isinstance(item, list) or (is_option if style == "nargs" else "," in text):
            raise InputError(f"--{flag}: the {style} style cannot express the element {item!r}")
    return [f"--{flag}", *texts] if style == "nargs" else [f"--{flag}={','.join(texts)}"]


def _convert_integral_floats(value: Any, min_magnitude: float) -> Any:
    if isinstance(value, list):
        return [_convert_integral_floats(item, min_magnitude) for item in value]
    if isinstance(value, dict):
        return {key: _convert_integral_floats(item, min_magnitude) for key, item in value.items()}
    is_integral = isinstance(value, float) and value.is_integer()
    return int(value) if is_integral and min_magnitude <= abs(value) <= MAX_EXACT_INTEGER else value
