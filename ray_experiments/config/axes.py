"""Parses the value that a study gives one parameter into an axis, and writes an axis back."""

import difflib
import math
import re
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from ray_experiments.core.axes import (
    Axis,
    Conditional,
    Derived,
    Distribution,
    Leaf,
    Nested,
    Range,
    WeightedChoices,
    get_value_identity,
)
from ray_experiments.core.expressions import Expression, list_expression_names
from ray_experiments.core.schema import (
    Finite,
    NonNegative,
    Parameter,
    Positive,
    ensure_list,
    find_canonical_name,
    make_unknown_parameter_error,
    to_json_value,
)
from ray_experiments.core.space import MAX_COMBINATIONS, count_grid_points, iterate_grid_points
from ray_experiments.errors import InputError, make_unknown_name_error, prefix_input_errors

# The keys that make a mapping an axis, each with the options that it takes besides `when`.
FORMS = {
    "log2": (),
    "uniform": ("step", "round"),
    "log_uniform": ("step", "round"),
    "int_uniform": ("step",),
    "int_log_uniform": ("step",),
    "logit_uniform": (),
    "normal": ("round",),
    "log_normal": ("round",),
    "beta_shapes": ("round",),
    "values": ("weights",),
    "expression": (),
}
# Other tools describe a distribution with these keys, so a mapping of only these is no value.
FOREIGN_KEYS = (
    *("min", "max", "low", "high", "lower", "upper", "log", "q", "step", "mu", "sigma"),
    *("distribution", "grid_search", "choice", "choices", "range", "randint", "expr"),
)
MAPPING_ADVICE = "To pass the mapping itself, put it in a list: [{...}]"

_SEQUENCE_TYPES = (list, tuple, range, np.ndarray)
_TYPE_NAMES: dict[Any, Any] = {int: "int", float: "float", str: "str"}


def parse_axis(
    raw_value: Any, parameter: Parameter, parameters: Mapping[str, Parameter], is_search: bool
) -> Axis:
    """Parse one parameter's `raw_value`, whose `when` and `expression` may name `parameters`."""
    if not isinstance(raw_value, Mapping):
        return _parse_choices(raw_value, parameter)
    options = {key: value for key, value in raw_value.items() if key != "when"}
    if "when" in raw_value and not options:
        raise InputError("`when` needs values too, as in {values: [0.9], when: {optimizer: sgd}}")
    axis: Leaf | Nested | Derived
    if "expression" in options:
        _find_form(options)
        expression = parse_expression(options["expression"], parameters)
        value_type = _TYPE_NAMES.get(parameter.type)
        axis = Derived(expression=expression, value_type=value_type, bounds=parameter.bounds)
    else:
        axis = _parse_mapping(options, parameter, is_search)
    if "when" not in raw_value:
        return axis
    with prefix_input_errors("when"):
        return Conditional(axis=axis, when=_parse_condition(raw_value["when"], parameters))


def parse_expression(raw_value: Any, parameters: Mapping[str, Any]) -> Expression:
    """Parse an expression, every name of which must be among `parameters`."""
    if not isinstance(raw_value, str | int | float):
        raise InputError(f"an expression should be text, such as 4 * size, not {raw_value!r:.80}")
    text, names = str(raw_value), {}
    for written_name in list_expression_names(text):
        if (name := find_expression_name(written_name, parameters)) is None:
            error = make_unknown_parameter_error("parameter", written_name, parameters)
            raise InputError(f"`{text}`: {error} Text needs quotes")
        names[written_name] = name
    return Expression(text=text, names=names)


def find_expression_name(written_name: str, parameters: Mapping[str, Any]) -> str | None:
    """Return the parameter that an expression means. There, _ stands for - and / too."""
    if name := find_canonical_name(written_name, parameters):
        return name
    spellings = {re.sub(r"[^\w.]", "_", name): name for name in parameters}
    return spellings.get(find_canonical_name(written_name, spellings) or "")


def list_referenced_names(raw_value: Any) -> list[str]:
    """Return the names in the `when` and the `expression` of `raw_value`, as they are written."""
    if not isinstance(raw_value, Mapping):
        return []
    when, text = raw_value.get("when"), raw_value.get("expression")
    names = [str(name) for name in when] if isinstance(when, Mapping) else []
    return names + (list_expression_names(text) if isinstance(text, str) else [])


def serialize_axis(axis: Axis) -> Any:
    """Convert `axis` to the form that it has in a study file."""
    if not isinstance(axis, list):
        return _serialize_as_mapping(axis)
    return axis[0] if len(axis) == 1 and not isinstance(axis[0], list | dict) else axis


def _serialize_as_mapping(axis: Axis) -> dict[str, Any]:
    match axis:
        case Range():
            form = "logit_uniform" if axis.logit else "log_uniform" if axis.log else "uniform"
            form = f"int_{form}" if isinstance(axis.low, int) else form
            return {form: [axis.low, axis.high]} | ({"step": axis.step} if axis.step else {})
        case Distribution():
            return {axis.name: list(axis.arguments)} | ({"round": axis.round} if axis.round else {})
        case WeightedChoices():
            return {"values": axis.values, "weights": axis.weights}
        case Derived():
            return {"expression": axis.expression.text}
        case Nested():
            return {key: _serialize_as_mapping(entry) for key, entry in axis.entries.items()}
        case Conditional():
            return _serialize_as_mapping(axis.axis) | {"when": axis.when}
    return {"values": axis}


def _parse_condition(raw_value: Any, parameters: Mapping[str, Parameter]) -> dict[str, list[Any]]:
    if not isinstance(raw_value, Mapping) or not raw_value:
        raise InputError("should map parameters to values, as in {optimizer: [sgd, rmsprop]}")
    condition = {}
    for raw_name, raw_values in raw_value.items():
        if (name := find_canonical_name(raw_name, parameters)) is None:
            raise make_unknown_parameter_error("parameter", raw_name, parameters)
        if name in condition:
            raise InputError(f"{name} is given twice")
        with prefix_input_errors(name):
            if isinstance(raw_values, Mapping):
                raise InputError(f"should be a value or a list of values. {MAPPING_ADVICE}")
            condition[name] = _parse_choices(raw_values, parameters[name])
    return condition


def _parse_choices(raw_value: Any, parameter: Parameter) -> list[Any]:
    if not isinstance(raw_value, _SEQUENCE_TYPES):
        return [parameter.validate_value(raw_value)]
    if len(raw_value) == 0:
        raise InputError("the list of values is empty")
    has_lists = any(isinstance(value, list | tuple | np.ndarray | None) for value in raw_value)
    if isinstance(parameter.default, list | tuple) and not has_lists:
        raise InputError(
            f"its values are lists, and the outer list is the axis. Write [{list(raw_value)}]"
        )
    unique_values: dict[Any, Any] = {}
    for value in map(parameter.validate_value, raw_value):
        unique_values.setdefault(get_value_identity(value), value)
    return list(unique_values.values())


def _find_form(options: Mapping[Any, Any]) -> str | None:
    """Return the key of FORMS in `options`, if there is one, and check the keys beside it."""
    form = next((key for key in options if key in FORMS), None)
    for key in options if form else ():
        if form and key != form and key not in FORMS[form]:
            choices = ", ".join([*FORMS[form], "when"])
            raise InputError(
                f"{form} cannot go with {key!r}, only with {choices}. {MAPPING_ADVICE}"
            )
    return form


def _parse_mapping(
    options: Mapping[Any, Any], parameter: Parameter, is_search: bool
) -> Leaf | Nested:
    form = _find_form(options)
    if form is None:
        return _parse_entries(options, parameter, is_search)
    if form == "values":
        values = _parse_choices(options[form], parameter)
        if "weights" not in options:
            return values
        if not is_search:
            raise InputError("weights need the study's `search` key")
        return _parse_weights(options, values)

    arguments = options[form]
    is_interval = form == "log2" or form.endswith("uniform")
    if not isinstance(arguments, list | tuple) or len(arguments) != 2:
        pair = "low, high" if is_interval else "a, b" if form == "beta_shapes" else "mean, std"
        raise InputError(f"a range is written {{{form}: [{pair}]}}")
    first, second = map(Parameter(int if "int_" in form else Finite).validate_value, arguments)
    if is_interval and first > second:
        raise InputError(f"the range's low end, {first:g}, is above its high end, {second:g}")
    if form == "log2":
        return _parse_powers_of_two(first, second, parameter, is_search)
    if not is_search and "step" not in options:
        advice = ", or a `step`" if form.removeprefix("int_") == "uniform" else ""
        raise InputError(
            f"{form} is a continuous range, which needs the study's `search` key{advice}"
        )
    if "log_uniform" in form and first <= 0:
        raise InputError("a logarithmic range must begin above 0")
    if not is_interval or "round" in options:
        return _parse_distribution(form, first, second, options, parameter)
    if form == "logit_uniform" and not 0 < first <= second < 1:
        raise InputError("a logit range must lie strictly between 0 and 1")
    axis = _build_range(first, second, parameter, "log_" in form, form == "logit_uniform")
    return _add_step(axis, options["step"], parameter, is_search) if "step" in options else axis


def _parse_entries(
    options: Mapping[Any, Any], parameter: Parameter, is_search: bool
) -> list[Any] | Nested:
    """Parse a mapping value. An entry is an axis if it is written as one, and a list is a value."""
    accepts_mapping = parameter.type is Any and not isinstance(parameter.default, int | float)
    if not accepts_mapping:
        raise make_unknown_name_error("range", next(iter(options), None), FORMS)
    if options and all(_resembles_axis_key(key, value) for key, value in options.items()):
        raise InputError(
            f"{make_unknown_name_error('range', next(iter(options)), FORMS)} {MAPPING_ADVICE}"
        )
    to_json_value(dict.fromkeys(options))  # It checks the keys.
    entries: dict[str, Any] = {}
    for key, value in options.items():
        with prefix_input_errors(key):
            if not isinstance(value, Mapping):
                entries[key] = [to_json_value(value)]
            elif "when" in value or "expression" in value:
                raise InputError("`when` and `expression` apply only to a whole parameter")
            else:
                entries[key] = _parse_mapping(value, Parameter(), is_search)
    if is_search and not all(
        isinstance(axis, list) and len(axis) == 1 for axis in entries.values()
    ):
        return Nested(entries=entries)
    _check_value_count(count_grid_points(entries))
    return list(iterate_grid_points(entries))


def _resembles_axis_key(key: Any, value: Any) -> bool:
    is_similar = key in FOREIGN_KEYS or difflib.get_close_matches(str(key).lower(), FORMS, 1, 0.8)
    return bool(is_similar) and not isinstance(value, Mapping)


def _parse_weights(options: Mapping[str, Any], values: list[Any]) -> WeightedChoices:
    with prefix_input_errors("weights"):
        raw_weights = ensure_list(options["weights"])
        weights = [Parameter(NonNegative).validate_value(weight) for weight in raw_weights]
        if not len(weights) == len(values) == len(ensure_list(options["values"])):
            raise InputError("there should be one for each of the values, which must differ")
        if not 0 < sum(weights) < math.inf:
            raise InputError("their sum should be positive and finite")
    return WeightedChoices(
        values=[value for value, weight in zip(values, weights, strict=True) if weight],
        weights=[weight for weight in weights if weight],
    )


def _parse_powers_of_two(low: float, high: float, parameter: Parameter, is_search: bool) -> Leaf:
    if not (low.is_integer() and high.is_integer() and -1000 <= low <= high <= 1000):
        raise InputError(f"log2 takes whole exponents within ±1000, not [{low:g}, {high:g}]")
    # Sizes such as 64 stay integers for a parameter whose type is not declared.
    base = 2 if low >= 0 and high < 63 else 2.0
    if is_search:
        return _build_range(base ** int(low), base ** int(high), parameter, log=True)
    return [parameter.validate_value(base**power) for power in range(int(low), int(high) + 1)]


def _build_range(
    low: float, high: float, parameter: Parameter, log: bool, logit: bool = False
) -> Range:
    low, high = _validate_number(low, parameter), _validate_number(high, parameter)
    if abs(high - low) > 1e308 or (log and high / low > 1e308):
        raise InputError("the range is too wide for floating-point numbers")
    return Range(low=low, high=high, log=log, logit=logit)


def _validate_number(number: float, parameter: Parameter) -> int | float:
    value = parameter.validate_value(number)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InputError("it is not a number, so list its choices in place of a range")
    return value


def _add_step(axis: Range, raw_step: Any, parameter: Parameter, is_search: bool) -> Leaf:
    with prefix_input_errors("step"):
        step = Parameter(Positive).validate_value(raw_step)
        if isinstance(axis.low, int):
            step = Parameter(int).validate_value(step)
    axis = axis.model_copy(update={"step": step})
    step_count = axis.count_steps(axis.high)
    if is_search:
        return axis.model_copy(update={"high": axis.add_steps(step_count)})
    _check_value_count(step_count + 1)
    return [parameter.validate_value(axis.add_steps(count)) for count in range(step_count + 1)]


def _parse_distribution(
    form: str, first: float, second: float, options: Mapping[str, Any], parameter: Parameter
) -> Distribution:
    if "step" in options:
        raise InputError("give `step` or `round`, not both")
    if form.endswith("uniform"):
        if first == second:
            raise InputError("the ends of a rounded range must differ")
    elif second <= 0 or (form == "beta_shapes" and first <= 0):
        kind = "both shapes" if form == "beta_shapes" else "the standard deviation"
        raise InputError(f"{form}: {kind} must be above 0")
    multiple = options.get("round", 1 if parameter.type is int else None)
    if multiple is not None:
        with prefix_input_errors("round"):
            number = Parameter(Positive).validate_value(multiple)
            is_integer = parameter.type is int or (
                isinstance(multiple, int) and parameter.type is not float
            )
            multiple = Parameter(int).validate_value(number) if is_integer else number
    axis = Distribution(name=cast(Any, form), arguments=(first, second), round=multiple)
    with prefix_input_errors(f"the extreme values of {form}"):
        try:
            for fraction in (0, 1):
                extreme = axis.compute_quantile(fraction)
                Parameter(Finite).validate_value(extreme)
                _validate_number(extreme, parameter)
        except OverflowError:
            raise InputError("too large for floating-point numbers") from None
    return axis


def _check_value_count(count: int) -> None:
    if count > MAX_COMBINATIONS:
        raise InputError(f"its values are past the limit of {MAX_COMBINATIONS:,} for one axis")
