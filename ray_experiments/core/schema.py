"""The schema of a study: its config models, and the parameters of its algorithms.

Each key and parameter is declared once, as a type annotation. Study files, flags, `rlsweep list`
and the advice about a grid's edges all read that declaration.
"""

import enum
import math
import re
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from ray_experiments.errors import InputError, make_unknown_name_error

MAX_RUNS = 10_000

ALTERNATIVE_SPELLINGS = {
    "lambda": "lmbda",
    "λ": "lmbda",
    "α": "alpha",
    "η": "eta",
    "β": "beta",
    "ζ": "zeta",
}
# Names that other libraries use for one hyperparameter. They are suggested, never substituted.
SYNONYMS = (
    ("discount", "gamma", "γ", "discount_factor"),
    ("learning_rate", "alpha", "lr", "step_size"),
    ("gae_lambda", "lmbda", "lambda", "lam", "lambda_"),
    ("clip", "clip_range", "clip_coef", "clip_param", "clip_eps"),
    ("entropy", "ent_coef", "entropy_coef", "entropy_coeff"),
    ("value_coef", "vf_coef", "vf_loss_coeff"),
    ("epochs", "n_epochs", "num_epochs", "update_epochs"),
    ("n_envs", "num_envs"),
    ("size", "hidden_size", "hidden_dim"),
    ("anneal", "anneal_lr"),
    ("normalize_advantages", "norm_adv"),
)
SEED_ADVICE = (
    "Each run gets its own seed: set the study key `runs` to the number of seeds, as in `runs: 3`"
)

Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]

# Marks a parameter that was added after a release: `Annotated[float, ADDED_LATER]`. At its
# default it is left out of keys, so that stored results still count.
ADDED_LATER = "added later"


def reject_boolean(value: Any) -> Any:
    """Reject a boolean, which pydantic would convert to 0 or 1."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def parse_exponent_notation(value: Any) -> Any:
    """Accept an integer written as "2e4", which pydantic would reject."""
    if isinstance(value, str) and "e" in value.lower():
        return float(value)
    return reject_boolean(value)


def ensure_list(value: Any) -> Any:
    """Wrap `value` in a list, unless it is a list or a tuple."""
    return value if isinstance(value, list | tuple) else [value]


Integer = Annotated[int, BeforeValidator(parse_exponent_notation)]
Number = Annotated[float, BeforeValidator(reject_boolean)]
ListOfText = Annotated[list[str], BeforeValidator(ensure_list)]
ListOfAnything = Annotated[list[Any], BeforeValidator(ensure_list)]


class ConfigModel(BaseModel):
    """A group of study keys. Each algorithm family declares its own in a subclass."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @classmethod
    def from_raw(cls, raw_value: Any) -> Self:
        """Validate `raw_value`, and raise an InputError for its first validation error."""
        if isinstance(raw_value, dict):
            for key in raw_value:
                if key not in cls.model_fields:
                    raise make_unknown_name_error("key", key, cls.model_fields)
        try:
            return cls.model_validate(raw_value)
        except ValidationError as error:
            raise InputError(format_validation_error(error)) from None

    @classmethod
    def from_own_fields(cls, config: Mapping[str, Any]) -> Self:
        """Validate the entries of `config` that this model declares, and ignore the others."""
        return cls.from_raw({key: config[key] for key in config if key in cls.model_fields})


class ReachConfig(ConfigModel):
    """`select: {reach: ...}`: the best instance is one in which most runs reach a score.

    Attributes:
        prefer: Chooses among those, by the smallest or largest value of each named parameter.
    """

    reach: Number
    prefer: dict[str, Literal["min", "max"]] = {}


class SearchConfig(ConfigModel):
    """`search`: sample each algorithm's instances, in place of its whole grid.

    Attributes:
        method: Chooses the instances. With `budget`, the default is a Gaussian process.
        samples: The number of instances.
        budget: Each algorithm's compute on each task, in full-length runs.
        initial: The instances to try first. Each may omit parameters.
        early_stopping: Whether a search with `budget` may pause runs.
    """

    method: Literal["random", "optuna"] | None = None
    samples: Integer | None = Field(None, ge=1, le=100_000)
    budget: Integer | None = Field(None, ge=1, le=100_000)
    initial: Annotated[list[dict[str, Any]], BeforeValidator(ensure_list)] = []
    early_stopping: bool | None = None

    @property
    def size(self) -> int:
        """`samples` or `budget`, which is the number of instances within a factor of about 2."""
        return self.samples or self.budget or 0


class RaceConfig(ConfigModel):
    """`race: {steps: [...]}`: a race that compares first runs at these steps, and then on seeds."""

    steps: Annotated[
        list[Annotated[Integer, Field(ge=1)]], BeforeValidator(ensure_list), Field(min_length=1)
    ]


Select = Literal["auc", "final"] | ReachConfig
# Either a method's name, or each task's worst and best score.
Normalize = Literal["percentile", "rank", "none"] | dict[str, tuple[Number, Number]]


class CommonConfig(ConfigModel):
    """The study keys that all algorithm families share. docs/study-files.md explains them."""

    name: str = Field("study", min_length=1, max_length=200)
    description: str = Field("", max_length=2000)
    descriptions: dict[str, str] = {}  # of algorithms, by name
    algorithms: dict[str, Any]
    override: dict[str, Any] = {}
    ablate: dict[str, Any] = {}
    from_best: Any = None  # `TuningResults` validates and applies it.
    runs: Integer | None = Field(None, ge=1, le=MAX_RUNS)
    seed: Integer | None = Field(None, ge=0, lt=2**62)
    select: Select = "auc"
    search: SearchConfig | None = None
    race: bool | RaceConfig = False
    rerun: Annotated[int, Field(strict=True, ge=0, le=MAX_RUNS)] | bool | None = None
    constraints: ListOfText = []
    env_grid: dict[str, ListOfAnything] = {}
    normalize: Normalize = "percentile"
    files: ListOfAnything = []
    pip: ListOfText = []


def format_validation_error(error: ValidationError) -> str:
    """Format the first of pydantic's validation errors as a sentence for the user."""
    detail = error.errors()[0]
    # Pydantic also lists the member of a union that it tried, as in "literal['auc','final']".
    union_markers = ("[", "constrained-")
    names = [
        str(part)
        for part in detail["loc"]
        if not any(marker in str(part) for marker in union_markers)
    ]
    location = ".".join(names)
    if detail["type"] == "missing":
        return f"the key {location!r} is missing"
    message = detail["msg"].removeprefix("Input ").removeprefix("Value error, ")
    message = message.partition(", unable to")[0]
    message = re.sub(r"\d{13,}", lambda limit: f"{int(limit[0]):.3g}", message)
    formatted_input = repr(detail["input"])[:80]
    sentence = f"{location} {message}, not {formatted_input}".strip()
    if isinstance(detail["input"], str) and "," in formatted_input:
        sentence += ". Write one half as 0.5, and several values as [1, 2]"
    return sentence


class NoDefault(enum.Enum):
    """Sentinels for the default of a parameter that has no default value."""

    REQUIRED = "the study must give a value"
    SUPPLIED = "the task or the user's code supplies the value, unless the study gives one"


class Bounds(BaseModel):
    """A parameter's valid range: greater than `gt`, at most `le`, and so on.

    Attributes:
        whole: Whether only integers are valid. The name is stored in study.json.
    """

    gt: float | None = None
    ge: float | None = None
    lt: float | None = None
    le: float | None = None
    whole: bool = False

    def contains(self, value: float) -> bool:
        too_low = (self.gt is not None and value <= self.gt) or (
            self.ge is not None and value < self.ge
        )
        too_high = (self.lt is not None and value >= self.lt) or (
            self.le is not None and value > self.le
        )
        return not (too_low or too_high or (self.whole and value != int(value)))


@dataclass(frozen=True)
class Parameter:
    """One parameter of an algorithm.

    Attributes:
        annotation: Its type, such as `float` or `Annotated[int, Field(ge=1)]`. `Any` accepts every
            JSON value.
        description: One line for `--help`.
    """

    annotation: Any = Any
    default: Any = NoDefault.REQUIRED
    description: str = ""

    def validate_value(self, value: Any) -> Any:
        """Convert `value` to the parameter's type. Raise an InputError if it is invalid."""
        if value is None and self.default is None:
            return None
        try:
            value = to_json_value(value)
            if self.type is int:
                value = parse_exponent_notation(value)
            elif self.type is float:
                value = reject_boolean(value)
            return to_json_value(self._validator.validate_python(value))
        except ValidationError as error:
            raise InputError(format_validation_error(error)) from None
        except InputError:
            raise
        except ValueError:
            raise InputError(f"should be a number, not {value!r}") from None

    @property
    def type(self) -> Any:
        """The annotation without its bounds, and without `| None`."""
        return self._type_and_metadata[0]

    @property
    def added_later(self) -> bool:
        return ADDED_LATER in self._type_and_metadata[1]

    @property
    def bounds(self) -> Bounds | None:
        """The annotation's bounds, or None if it states none and so no range is known."""
        limits = {}
        for item in self._type_and_metadata[1]:
            for name in ("gt", "ge", "lt", "le"):
                if getattr(item, name, None) is not None:
                    limits[name] = getattr(item, name)
        return Bounds(**limits, whole=self.type is int) if limits else None

    @cached_property
    def _validator(self) -> TypeAdapter[Any]:
        config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
        return TypeAdapter(self.annotation, config=config)

    @cached_property
    def _type_and_metadata(self) -> tuple[Any, list[Any]]:
        """The bare type, and all of the metadata that `Annotated` attaches to it."""
        bare_type, metadata = self.annotation, []
        while True:
            origin, arguments = typing.get_origin(bare_type), typing.get_args(bare_type)
            non_null_types = [argument for argument in arguments if argument is not type(None)]
            if origin is Annotated:
                bare_type = arguments[0]
                for item in arguments[1:]:
                    metadata += item.metadata if isinstance(item, FieldInfo) else [item]
            elif origin in (typing.Union, types.UnionType) and len(non_null_types) == 1:
                bare_type = non_null_types[0]
            else:
                return bare_type, metadata


def extract_parameters(model: type[BaseModel]) -> dict[str, Parameter]:
    """Return the parameters that the pydantic `model` declares as its fields."""
    parameters = {}
    for name, field in model.model_fields.items():
        default = NoDefault.REQUIRED if field.is_required() else field.default
        parameters[name] = Parameter(field.rebuild_annotation(), default, field.description or "")
    return parameters


def to_json_value(value: Any) -> Any:
    """Convert `value` to JSON's types. Raise an InputError for NaN or any other object."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise InputError(f"the keys of a mapping should be text, not as in {value!r:.80}")
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, float):
        if math.isnan(value):
            raise InputError("should be a number, not nan")
        return value + 0.0  # This turns −0 into 0.
    if value is None or isinstance(value, str | int):
        return value
    raise InputError(
        f"should be a number, text, true, false, null, a list or a mapping, not {value!r:.80}"
    )


def make_unknown_parameter_error(category: str, name: object, choices: Iterable[str]) -> InputError:
    """Build the error for a parameter `name` that is not among `choices`."""
    lowercase = str(name).lower()
    if lowercase in ("seed", "seeds", "random_seed"):
        return InputError(f"unknown {category} {name!r}. {SEED_ADVICE}")
    synonyms = next((group for group in SYNONYMS if lowercase in group), ())
    return make_unknown_name_error(category, name, choices, synonyms)


def find_canonical_name(name: Any, choices: Mapping[str, Any]) -> str | None:
    """Return the choice that `name` spells, in any case or as a Greek letter, or else None."""
    if name in choices:
        return str(name)
    lowercase = str(name).strip().lower()
    by_lowercase = {choice.lower(): choice for choice in choices}
    return by_lowercase.get(lowercase) or by_lowercase.get(ALTERNATIVE_SPELLINGS.get(lowercase, ""))
