"""The config fields of a TD study, and the ranges and defaults of its rules' parameters."""

import dataclasses
import inspect
import math
from annotationlib import Format, ForwardRef
from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from ray_experiments.algos.td.symbols import locate_errors
from ray_experiments.algos.td.tracing import Rule, get_declared_parameters, read_signature
from ray_experiments.core.schema import (
    Bounds,
    ConfigModel,
    Integer,
    NoDefault,
    NonNegative,
    Parameter,
    Positive,
    UnitInterval,
    extract_parameters,
)
from ray_experiments.errors import InputError

MAX_STEPS = 10_000_000


class TDConfig(ConfigModel):
    """The fields in docs/study-files.md. Those of type Any may be paths or Python objects."""

    task: Any
    steps: Integer | None = Field(None, ge=1, le=MAX_STEPS)
    features: Any = None
    trajectories: Any = None
    metric: Literal["rmsve", "rmspbe"] = "rmsve"
    rules: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies it
    sub_sample: Integer | None = Field(None, ge=1)


class TDParameters(BaseModel):
    """The standard parameters. A rule's parameter of the same name gets its range and default."""

    alpha: Positive = Field(2.0**-9, description="the step size")
    lmbda: UnitInterval = Field(0.0, description="how slowly the eligibility trace decays")
    eta: Positive = Field(16.0, description="the second weights' step size, as a multiple of alpha")
    beta: UnitInterval = Field(0.9, description="how slowly the follow-on trace decays")
    zeta: UnitInterval = Field(0.9, description="how little ABTD bootstraps, in lmbda's place")
    tdrc_beta: NonNegative = Field(1.0, description="how strongly the second weights shrink")
    rho_bar: float = Field(math.inf, gt=0, description="the cap on an update's importance ratio")


STANDARD_PARAMETERS = extract_parameters(TDParameters)
# A parameter is a column of TD's exports, beside these.
_RESERVED_NAMES = {
    *TDConfig.model_fields,
    *("error", "error_stderr", "subtask", "state", "feature", "weight", "value", "true_value"),
    *("seed", "data", "rule"),
}


def get_rule_parameters(rule: Rule, supplied_by_task: Collection[str]) -> dict[str, Parameter]:
    """Return the parameters of `rule`, by name.

    A default comes from the task, or else from the rule, or else from `TDParameters`.
    """
    parameters = {}
    with locate_errors(rule):
        for name, default in get_declared_parameters(rule).items():
            if name in _RESERVED_NAMES:
                raise InputError(f"{name!r} is taken, and cannot name a parameter")
            parameter = STANDARD_PARAMETERS.get(name, Parameter(float))
            if name in supplied_by_task:
                parameter = dataclasses.replace(parameter, default=NoDefault.SUPPLIED)
            elif default is not None:
                parameter = dataclasses.replace(parameter, default=default)
            rule_bounds = Parameter(_get_annotation(rule, name)).bounds
            parameters[name] = _apply_bounds(parameter, rule_bounds) if rule_bounds else parameter
    return parameters


def _get_annotation(rule: Rule, name: str) -> Any:
    """Return the annotation of `name`, or Any if it is defined only under TYPE_CHECKING."""
    annotation = read_signature(rule).parameters[name].annotation
    if isinstance(annotation, str):  # It is quoted, or the file imports `__future__.annotations`.
        annotation = ForwardRef(annotation, owner=inspect.unwrap(rule))
        annotation = annotation.evaluate(format=Format.FORWARDREF)
    if isinstance(annotation, ForwardRef):
        has_undefined_bounds = "Annotated" in annotation.__forward_arg__
    else:
        has_undefined_bounds = "ForwardRef(" in repr(getattr(annotation, "__metadata__", ()))
    if has_undefined_bounds:
        raise InputError(
            f"the bounds in the annotation of {name} use a name that is not defined at run time. "
            "Import it outside `if TYPE_CHECKING:`"
        )
    return Any if isinstance(annotation, ForwardRef) else annotation


def _apply_bounds(parameter: Parameter, rule_bounds: Bounds) -> Parameter:
    """Return `parameter` with its lower or upper bound replaced by that in `rule_bounds`."""
    standard = parameter.bounds or Bounds()
    lower = standard if rule_bounds.gt is None and rule_bounds.ge is None else rule_bounds
    upper = standard if rule_bounds.lt is None and rule_bounds.le is None else rule_bounds
    finite = parameter.default != math.inf and parameter.bounds is not None
    limits = Field(gt=lower.gt, ge=lower.ge, lt=upper.lt, le=upper.le)
    annotation: Any = Annotated[float, limits, Field(allow_inf_nan=not finite)]
    if rule_bounds.whole:
        annotation = Annotated[int, limits]
    return dataclasses.replace(parameter, annotation=annotation)
