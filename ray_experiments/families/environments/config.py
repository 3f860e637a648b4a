"""The config fields that name an environment, and the `Setting.inputs` that they resolve to."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from ray_experiments.core.schema import ConfigModel, Integer, ListOfAnything
from ray_experiments.errors import InputError, prefix_input_errors
from ray_experiments.families.environments.evaluation import (
    DEFAULT_EPISODES,
    MAX_EPISODES,
    EvaluationSchedule,
)

DEFAULT_ITERATIONS = 100
DEFAULT_SCORE = "return"
DEFAULT_SEED = 1
MAX_ITERATIONS = 1_000_000

# Added to the seed of a winner's rerun, so that it differs from every seed of a sweep, which stay
# below 2**63. The 2**31 keeps the two apart where only the low 32 bits are used.
FRESH_SEED_OFFSET = 2**63 + 2**31


class EvaluationConfig(ConfigModel):
    """`evaluation`: the fields of an `EvaluationSchedule`."""

    every: Integer = Field(ge=1, le=10**11)
    episodes: Integer = Field(DEFAULT_EPISODES, ge=1, le=MAX_EPISODES)


class EnvConfig(ConfigModel):
    """The config fields that name an environment.

    Attributes:
        env: A Gymnasium id or, from Python, a class or a function that makes an environment.
        env_kwargs: Its arguments.
        wrappers: Each is a wrapper's name, class or function, or a mapping from that to its
            arguments.
        evaluation: When runs play evaluation episodes, and how many.
    """

    env: Any = None
    env_kwargs: dict[str, Any] = Field(default_factory=dict)
    wrappers: ListOfAnything = Field(default_factory=list)
    evaluation: EvaluationConfig | None = None

    @classmethod
    def from_raw(cls, raw_value: Any) -> Self:
        """Validate `evaluation` first, so that a misspelled key in it gets a suggestion."""
        if (evaluation := raw_value.get("evaluation")) is not None:
            with prefix_input_errors("evaluation"):
                if not isinstance(evaluation, dict):
                    example = "{every: 5000, episodes: 10}"
                    raise InputError(f"expected a mapping such as {example}, not {evaluation!r}")
                EvaluationConfig.from_raw(evaluation)
        return super().from_raw(raw_value)

    def get_evaluation_schedule(self) -> EvaluationSchedule | None:
        return EvaluationSchedule(**self.evaluation.model_dump()) if self.evaluation else None


class DeepRLConfig(EnvConfig):
    """The config fields of a deep-RL study, which sets `iterations` or `total_steps`."""

    iterations: Integer | None = Field(None, ge=1, le=MAX_ITERATIONS)
    total_steps: Integer | None = Field(None, ge=1, le=10**11)
    score: str = Field(DEFAULT_SCORE, min_length=1)
    goal: Literal["max", "min"] = "max"
    device: Literal["cpu", "cuda"] = "cpu"
    rollout_actors: Integer | None = Field(None, ge=0, le=1024)


class EnvInputs(BaseModel):
    """The inputs that identify an environment.

    A field with a default is omitted from keys while it has that default, so that one can be added
    without losing stored results.

    Attributes:
        env: The id, or the name of a class or factory.
        env_kwargs: Its arguments, in `exact_json`.
        data: The digest of the bundle of the user's files, if it needs any.
        wrappers: Each wrapper's name, and its arguments in `exact_json`.
        env_objects: The fingerprint of what a script or notebook defined for it, if anything.
    """

    env: str
    env_kwargs: dict[str, Any]
    data: str | None
    wrappers: list[tuple[str, dict[str, Any]]] = []
    env_objects: str | None = None

    @property
    def is_unmodified(self) -> bool:
        """Whether the environment is just an id, without arguments, wrappers or script objects."""
        return not (self.env_kwargs or self.wrappers or self.env_objects)

    def to_json(self) -> dict[str, Any]:
        """Return the entries for `Setting.inputs`."""
        entries = self.model_dump(exclude_defaults=True)
        if self.wrappers:
            entries["wrappers"] = [list(wrapper) for wrapper in entries["wrappers"]]
        return entries


class ControlInputs(EnvInputs):
    """The inputs that determine a deep-RL run, other than its parameters and its index.

    Attributes:
        simulator: The libraries behind the environment, with their earliest equivalent versions.
        version: The family's results version.
        clips_actions: Box actions are clipped to the space, and that can change the numbers.
        compiled_task: The task runs compiled, which rounds differently from Gymnasium.
    """

    seed: int
    iterations: int | None
    total_steps: int | None
    simulator: str
    version: int
    clips_actions: bool = False
    compiled_task: bool = False
    evaluation: EvaluationSchedule | None = None

    def get_run_seed(self, run: int, fresh: bool = False) -> int:
        return compute_control_seed(self.seed, run, fresh)


def compute_control_seed(study_seed: int, run: int, fresh: bool) -> int:
    """Return the seed of a built-in algorithm's run, by the rule of the CS294-112 homework.

    A winner's reruns, which are `fresh`, get seeds that no sweep has.
    """
    seed = study_seed + 10 * run
    return seed + FRESH_SEED_OFFSET if fresh else seed
