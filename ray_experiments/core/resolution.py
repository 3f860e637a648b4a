"""The request that an algorithm family receives when a study is resolved, and its response."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from ray_experiments.core.axes import Grid
from ray_experiments.core.packing import StudyFiles
from ray_experiments.core.schema import CommonConfig, Parameter
from ray_experiments.core.setting import Arrays, Setting


@dataclass(frozen=True)
class ResolvedAlgorithm:
    """One of a study's algorithms on one task, as its family has resolved it.

    Attributes:
        parameters: The parameters that it declares.
        other_parameters: If it accepts parameters of any name, the declaration that they share.
        has_own_defaults: Whether it runs without a value for an inactive parameter.
        check: Raises an InputError for a grid of lists and ranges that it cannot run.
        data: The arrays whose digest is `setting.data`.
        objects: Its entry in `Plan.objects`.
        unmet_requirement: If it cannot run on this task, why not, as in "needs discrete actions".
    """

    setting: Setting
    parameters: Mapping[str, Parameter]
    other_parameters: Parameter | None = None
    has_own_defaults: bool = False
    check: Callable[[Grid], None] = lambda grid: None
    data: Arrays = field(default_factory=dict)
    objects: bytes | None = None
    unmet_requirement: str | None = None


@dataclass(frozen=True)
class Resolution:
    """A family's algorithms on one task.

    Attributes:
        algorithms: The requested algorithms, by name.
        runs: `ResolutionRequest.common.runs` if the study sets it, or else the family's default.
        keys: The config values that the family has defaulted or corrected, such as `steps`. They
            are written into the shared copy of the study.
        can_rerun: Whether there are fresh seeds on which to rerun winners.
        sub_sample, rollout_actors: The study keys of those names, if the family has them.
    """

    algorithms: dict[str, ResolvedAlgorithm]
    runs: int
    keys: dict[str, Any] = field(default_factory=dict)
    can_rerun: bool = True
    sub_sample: int | None = None
    rollout_actors: int | None = None


@dataclass(frozen=True)
class ResolutionRequest:
    """Asks a family to resolve some of its algorithms on one task.

    Attributes:
        names: The algorithms, in the family's spelling.
        common: The config that all families share. `seed` and `runs` are None unless they are set.
        memo: A cache that all families on this task share, so that the task is loaded only once.
    """

    names: list[str]
    common: CommonConfig
    files: StudyFiles
    memo: dict[str, Any] = field(default_factory=dict)


class ForeignFormat(Protocol):
    """Another project's experiment file format, which a family can read as studies."""

    def matches_config(self, config: dict[str, Any]) -> bool:
        """Whether `config`, a file's parsed content, is in this format."""

    def translate(self, config: dict[str, Any], origin: str) -> dict[str, Any]:
        """Translate one file's `config` into a study's. `origin` names the file in warnings."""

    def merge(self, studies: list[dict[str, Any]], directory_name: str) -> list[dict[str, Any]]:
        """Merge the translated files of one directory into as few studies as possible."""
