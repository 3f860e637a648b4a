"""A plan: a study resolved into plain data, which needs none of the user's files or code."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_serializer, field_validator

from ray_experiments.core.axes import Grid
from ray_experiments.core.expressions import Expression
from ray_experiments.core.masking import mask_text
from ray_experiments.core.packing import Exclusion
from ray_experiments.core.schema import Bounds, Normalize, SearchConfig, Select
from ray_experiments.core.setting import Instance, Setting
from ray_experiments.core.space import (
    CartesianGrid,
    ParameterSpace,
    count_grid_points,
    iterate_grid_points,
)


class _PlanModel(BaseModel):
    """A base for the parts of a plan, which are never changed after construction."""

    model_config = ConfigDict(frozen=True)

    def replace(self, **changes: Any) -> Self:
        """Return a shallow copy with `changes` to its fields. Only those fields are validated."""
        copy = self.model_copy()
        for name, value in changes.items():
            self.__pydantic_validator__.validate_assignment(copy, name, value)
        return copy


_PAIRS = "rlsweep_pairs"


class Promotion(NamedTuple):
    """A search's decision to give an instance its first `run_count` runs.

    Attributes:
        point_index: The instance's index in `Sweep.points`.
        stop_step: The step at which its only run is paused, or None for full-length runs.
        cost: The instance's compute in all, in full-length runs. For a paused run it is nominal.
    """

    point_index: int
    run_count: int
    stop_step: int | None
    cost: float


class Sweep(_PlanModel):
    """One algorithm on one task, with the instances to try.

    Attributes:
        grids: The instances are the union of these grids.
        constraints: Those of the study's constraints that apply to this algorithm.
        defaults: For a search, the defaults of the parameters that have one.
        points: For a search, the points sampled so far. Only the store's and the planner's
            copies of a plan have any.
        stages: For a search, its decisions so far. The first stage has the leading `points`, which
            were stored before the search began. Only a search with `budget` has further stages.
        fresh_runs: How many runs on fresh seeds each of its winners gets.
        bounds: The valid values of those parameters for which they are known.
        descriptions: What each parameter is, where its algorithm says.
    """

    setting: Setting
    grids: list[Grid]
    constraints: list[Expression] = []
    defaults: dict[str, Any] = {}
    points: list[dict[str, Any]] | None = None
    stages: list[list[Promotion]] = []
    fresh_runs: int = 0
    bounds: dict[str, Bounds] = {}
    descriptions: dict[str, str] = {}

    # Hashing many instances is slow, so they are cached with the list that they came from.
    _hashed: tuple[list[Any], list[Instance]] | None = None
    _expanded: tuple[list[Grid], list[CartesianGrid]] | None = None

    @field_validator("setting")
    @classmethod
    def _mask_description(cls, setting: Setting) -> Setting:
        return setting.model_copy(update={"description": mask_text(setting.description)})

    @property
    def size(self) -> int:
        """The number of grid points, computed without listing them."""
        return sum(
            map(count_grid_points, self.expand_grids() if self.points is None else self.grids)
        )

    def expand_grids(self) -> list[CartesianGrid]:
        """Return a grid study's valid points as Cartesian grids, whose axes are all lists."""
        if self._expanded is None or self._expanded[0] is not self.grids:
            spaces = (ParameterSpace(grid, self.constraints) for grid in self.grids)
            self._expanded = self.grids, [grid for space in spaces for grid in space.expand_grid()]
        return self._expanded[1]

    def replace(self, **changes: Any) -> Self:
        copy = super().replace(**changes)
        if "setting" in changes:
            copy._hashed = None
        return copy

    def append_points(self, points: list[dict[str, Any]]) -> Self:
        """Return a copy of a search's sweep with further `points`. Only those are hashed."""
        all_points = [*(self.points or []), *points]
        new_instances = [Instance.from_parameters(self.setting, point) for point in points]
        copy = self.model_copy(update={"points": all_points})
        copy._hashed = all_points, self._hash_points() + new_instances
        return copy

    def list_instances(self) -> list[Instance]:
        """Return each instance once, in the same order on every task."""
        return list({instance.key: instance for instance in self._hash_points()}.values())

    def _hash_points(self) -> list[Instance]:
        source = self.grids if self.points is None else self.points
        if self._hashed is None or self._hashed[0] is not source:
            points = self._iterate_grid_points() if self.points is None else self.points
            self._hashed = (
                source,
                [Instance.from_parameters(self.setting, point) for point in points],
            )
        return self._hashed[1]

    def _iterate_grid_points(self) -> Iterator[dict[str, Any]]:
        for grid in self.expand_grids():
            yield from iterate_grid_points(grid)


class Plan(_PlanModel):
    """A resolved study. Most fields are the config fields of the same name.

    Attributes:
        sweeps: One for each task and algorithm.
        race: Whether instances get unequal compute: in a race, or in a search with `budget`.
        race_steps: The `steps` of `race`, in increasing order.
        is_ablation: Whether each sweep is a base instance, followed by the changes of `ablate`.
        tuned_parameters: With `from_best`, by algorithm, the parameters that the tuning varied.
        ranks_rounds_by_reach: False if format 1 or 2 stored the plan. Its race or search then
            ranked by `auc`, even if `select` has `reach`.
        env_grid: For each task that `env_grid` made, by name, its values of the arguments.
        skip_notices: By task, sentences on the algorithms that cannot run on it.
        extends: The names of the studies whose stored results it may reuse.
        study: The complete config, with credentials masked. Saved beside `sources`, it runs.
        sources: The user's files that the study needs, by the relative paths at which `study`
            looks for them. Each has the digest of its stored copy, or None if it is too large.
        excluded_sources: The files that it needs but that must not be shared, with the reason.
        from_python: The names of the objects that came from Python, which no file holds.
        command: The rlsweep command line that ran it, if one did. Credentials are masked.
        versions: The versions of the driver's libraries.

    The remaining fields are not part of study.json:
        data: The arrays that the settings name, by digest.
        source_contents: The contents of `sources`, by digest.
        objects: By setting key, pickled objects from the user's script or notebook. They go to
            workers, and are never stored.
        home: The results directory that the plan was read from, if it was.
        tuning_directory: The results directory that `from_best` names, if any.
    """

    name: str
    description: str = ""
    runs: int
    sweeps: list[Sweep]
    select: Select = "auc"
    search: SearchConfig | None = None
    race: bool = False
    race_steps: list[int] = []
    is_ablation: bool = False
    tuned_parameters: dict[str, list[str]] = {}
    ranks_rounds_by_reach: bool = True
    normalize: Normalize = "percentile"
    env_grid: dict[str, dict[str, Any]] = {}
    skip_notices: dict[str, list[str]] = {}
    sub_sample: int | None = None
    rollout_actors: int | None = None
    pip: list[str] = []
    extends: list[str] = []
    study: dict[str, Any] = {}
    sources: dict[str, str | None] = {}
    excluded_sources: dict[str, Exclusion] = {}
    from_python: list[str] = []
    command: str = ""
    versions: dict[str, str] = {}

    data: dict[str, Any] = Field({}, exclude=True, repr=False)
    source_contents: dict[str, bytes] = Field({}, exclude=True, repr=False)
    objects: dict[str, bytes] = Field({}, exclude=True, repr=False)
    home: Path | None = Field(None, exclude=True)
    tuning_directory: Path | None = Field(None, exclude=True)

    @field_validator("description", "command")
    @classmethod
    def _mask_text(cls, text: str) -> str:
        return mask_text(text)

    @field_serializer("study")
    def _serialize_study(self, study: dict[str, Any]) -> Any:
        return _encode_keys(study)

    @field_validator("study")
    @classmethod
    def _deserialize_study(cls, study: dict[str, Any]) -> Any:
        return _decode_keys(study)

    @property
    def tasks(self) -> list[str]:
        """The tasks' names, in the study's order."""
        return list(dict.fromkeys(sweep.setting.task for sweep in self.sweeps))

    @property
    def has_budget(self) -> bool:
        """Whether the study is a search with `budget`."""
        return self.search is not None and self.search.budget is not None

    @property
    def score(self) -> str:
        """The score that ranks instances: "auc" or "final"."""
        return "final" if self.select == "final" else "auc"

    def select_ranking_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the score that ranks instances, from `auc` and `final` as (2, instances, runs)."""
        auc, final = scores
        return final if self.score == "final" else auc

    @property
    def fresh_runs(self) -> int:
        """The maximum number of runs on fresh seeds that a winner gets."""
        return max((sweep.fresh_runs for sweep in self.sweeps), default=0)

    def count_final_runs(self, sweep: Sweep) -> int:
        """Return the runs that an instance of `sweep` needs to win a race."""
        if self.search is None or self.search.budget is None:
            return self.runs
        return max((item.run_count for stage in sweep.stages for item in stage), default=self.runs)

    def group_sweeps_by_algorithm(self) -> dict[str, list[Sweep]]:
        """Return each algorithm's sweeps, one for each task."""
        grouped: dict[str, list[Sweep]] = {}
        for sweep in self.sweeps:
            grouped.setdefault(sweep.setting.algorithm, []).append(sweep)
        return grouped


def _encode_keys(value: Any) -> Any:
    """Convert each mapping with a non-string key into pairs, since JSON would turn 2 into "2"."""
    if isinstance(value, list):
        return [_encode_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    if all(isinstance(key, str) for key in value):
        return {key: _encode_keys(inner) for key, inner in value.items()}
    return {_PAIRS: [[key, _encode_keys(inner)] for key, inner in value.items()]}


def _decode_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {key: _decode_keys(inner) for key, inner in value.get(_PAIRS, value.items())}
