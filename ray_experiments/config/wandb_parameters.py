"""Translates the `parameters` of a W&B sweep file into a study's axes."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ray_experiments.config.axes import FORMS, parse_axis
from ray_experiments.core.axes import get_value_identity
from ray_experiments.core.schema import Finite, NonNegative, Parameter, Positive
from ray_experiments.errors import InputError, make_unknown_name_error, prefix_input_errors

_BOUNDS = {"min": None, "max": None}
_MOMENTS = {"mu": 0, "sigma": 1}
_SHAPES = {"a": 1, "b": 1}
_QUANTUM = {"q": 1.0}
# Each distribution's keys with their defaults. None marks a required key.
DISTRIBUTIONS: dict[str, dict[str, Any]] = {
    "constant": {"value": None},
    "categorical": {"values": None},
    "categorical_w_probabilities": {"values": None, "probabilities": None},
    "int_uniform": _BOUNDS,
    "uniform": _BOUNDS,
    "q_uniform": _BOUNDS | _QUANTUM,
    "log_uniform": _BOUNDS,
    "log_uniform_values": _BOUNDS,
    "q_log_uniform": _BOUNDS | _QUANTUM,
    "q_log_uniform_values": _BOUNDS | _QUANTUM,
    "inv_log_uniform": _BOUNDS,
    "inv_log_uniform_values": _BOUNDS,
    "normal": _MOMENTS,
    "q_normal": _MOMENTS | _QUANTUM,
    "log_normal": _MOMENTS,
    "q_log_normal": _MOMENTS | _QUANTUM,
    "beta": _SHAPES,
    "q_beta": _SHAPES | _QUANTUM,
}
GRID_DISTRIBUTIONS = ("constant", "categorical", "int_uniform", "q_uniform")
MAX_LOGARITHM = 700  # Beyond it, exp overflows or gives 0.


def translate_parameters(
    parameters: Any, is_grid: bool, notices: list[str], prefix: str = ""
) -> dict[str, dict[str, Any]]:
    """Return each of a sweep's `parameters` as an axis in a study file's mapping form.

    Args:
        is_grid: Whether `method` is grid. Every leaf then has the form {"values": [...]}.
        notices: Receives a sentence for anything that the user may not expect.
        prefix: For nested `parameters`, the enclosing names, each followed by a dot.
    """
    if not isinstance(parameters, Mapping) or not parameters:
        raise InputError("should map each name to its values, as in `lr: {values: [0.1, 0.01]}`")
    axes = {}
    for name, config in parameters.items():
        with prefix_input_errors(name):
            if not isinstance(config, Mapping):
                key = "values" if isinstance(config, list) else "value"
                raise InputError(f"should be a mapping, such as {{{key}: {config!r:.80}}}")
            if prefix and name in (*FORMS, "when"):
                raise InputError("a nested parameter cannot have this name, which marks an axis")
            if list(config) == ["parameters"]:
                axis = translate_parameters(
                    config["parameters"], is_grid, notices, f"{prefix}{name}."
                )
            else:
                axis = _translate_distribution(f"{prefix}{name}", config, is_grid, notices)
            axes[str(name)] = axis
    return axes


def list_grid_values(axis: Mapping[str, Any]) -> list[Any]:
    """Return the distinct values of a translated `axis` of a grid."""
    values = parse_axis(axis, Parameter(), {}, is_search=False)
    assert isinstance(values, list)
    return values


def _translate_distribution(
    name: str, config: Mapping[str, Any], is_grid: bool, notices: list[str]
) -> dict[str, Any]:
    distribution, arguments = _read_distribution(config)
    if is_grid and distribution not in GRID_DISTRIBUTIONS:
        raise InputError(
            f"`method: grid` cannot sample {distribution}. List its `values`, or change `method`"
        )
    if distribution == "constant":
        return {"values": [arguments["value"]]}
    if "values" in arguments:
        return _translate_choices(arguments, is_grid)

    numbers = {}
    for key, value in arguments.items():
        with prefix_input_errors(key):
            number = Parameter(Positive if key == "q" else Finite).validate_value(value)
            numbers[key] = int(value) if _is_integer(value) else number
    quantum = numbers.pop("q", None)
    first, second = numbers.values()
    if "min" in numbers and first > second:
        raise InputError(f"min, {first:g}, is above max, {second:g}")
    if is_grid:
        return {"values": _list_range_values(first, second, quantum)}

    form = distribution.removeprefix("q_").removeprefix("inv_")
    if form == "log_uniform":
        first, second = _exponentiate_bounds(first, second, distribution)
        notices.append(
            f"{name} is drawn from {first:g} to {second:g}, since the bounds of {distribution} "
            f"are natural logarithms. {distribution}_values takes the values themselves."
        )
    form = {"beta": "beta_shapes", "log_uniform_values": "log_uniform"}.get(form, form)
    return {form: [first, second]} | ({"round": quantum} if quantum else {})


def _read_distribution(config: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the name of a parameter's distribution, and its arguments with their defaults."""
    distribution = str(config.get("distribution") or _infer_distribution(config))
    if distribution == "categorical" and "probabilities" in config:
        distribution = "categorical_w_probabilities"
    if distribution not in DISTRIBUTIONS:
        raise make_unknown_name_error("distribution", distribution, DISTRIBUTIONS)
    defaults = DISTRIBUTIONS[distribution]
    for key in config:
        if key != "distribution" and key not in defaults:
            raise make_unknown_name_error(f"key of {distribution}", key, defaults)
    for key, default in defaults.items():
        if default is None and key not in config:
            raise InputError(f"{distribution} needs `{key}`")
    return distribution, {key: config.get(key, default) for key, default in defaults.items()}


def _infer_distribution(config: Mapping[str, Any]) -> str:
    if "values" in config:
        return "categorical"
    if "value" in config:
        return "constant"
    if "min" in config or "max" in config:
        is_integer = all(_is_integer(config.get(key)) for key in ("min", "max"))
        return "int_uniform" if is_integer else "uniform"
    raise InputError("needs `value`, `values`, `min` and `max`, `distribution` or `parameters`")


def _is_integer(value: Any) -> bool:
    """Return whether `value` is written as an integer, with or without quotes."""
    return re.fullmatch(r"[-+]?\d+", str(value)) is not None


def _translate_choices(arguments: Mapping[str, Any], is_grid: bool) -> dict[str, Any]:
    values = arguments["values"]
    if not isinstance(values, list) or not values:
        raise InputError(f"`values` should be a list of at least one value, not {values!r:.80}")
    values = [Parameter().validate_value(value) for value in values]
    probabilities = arguments.get("probabilities", [1] * len(values))
    if not isinstance(probabilities, list) or len(probabilities) != len(values):
        raise InputError(f"`probabilities` should be a list of {len(values)}, as `values` is")

    # A repeated value is drawn more often.
    choices: dict[Any, Any] = {}
    weights: dict[Any, float] = {}
    for value, probability in zip(values, probabilities, strict=True):
        identity = get_value_identity(value)
        choices.setdefault(identity, value)
        with prefix_input_errors("probabilities"):
            weights[identity] = weights.get(identity, 0) + _validate_weight(probability)
    axis = {"values": list(choices.values())}
    if is_grid or set(weights.values()) == {1}:
        return axis
    return axis | {"weights": list(weights.values())}


_validate_weight = Parameter(NonNegative).validate_value


def _list_range_values(low: float, high: float, quantum: float | None) -> list[Any]:
    """List a range as W&B's grid does. `int_uniform` includes `high`, and `q_uniform` does not."""
    is_integer = quantum is None or all(isinstance(item, int) for item in (low, high, quantum))
    form = "int_uniform" if is_integer else "uniform"
    values = list_grid_values({form: [low, high], "step": quantum or 1})
    return [value for value in values if quantum is None or value < high]


def _exponentiate_bounds(low: float, high: float, distribution: str) -> tuple[float, float]:
    if max(abs(low), abs(high)) > MAX_LOGARITHM:
        raise InputError(
            f"the bounds of {distribution} are natural logarithms, and these are too large. "
            f"For values, write {distribution}_values"
        )
    if distribution.startswith("inv_"):  # The bounds are those of log(1 / x).
        low, high = -high, -low
    # Rounding keeps a machine's last digits out of the keys of instances at a bound.
    return float(f"{math.exp(low):.12g}"), float(f"{math.exp(high):.12g}")
