"""Settings and instances, and the keys under which their results are stored."""

import hashlib
import json
import os
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from ray_experiments.core.revisions import REVISIONS
from ray_experiments.hashing import compute_digest

Arrays = dict[str, np.ndarray]

OUTSIDE_FILES = "outside_files"  # the input that distinguishes a setting after its inputs changed

# `json.dumps` would make a new encoder for each of a study's many instances.
_encode_sorted_json = json.JSONEncoder(sort_keys=True).encode


class Measure(BaseModel):
    """What an algorithm's scores measure.

    Attributes:
        name: Such as "RMSVE" or "return".
        before_learning: The score of an algorithm that learns nothing, where that is known. An
            instance whose `auc` is no better counts as unstable.
        horizon: The study's `horizon`, if it states one: the steps that the scores cover.
        is_declared_comparable: Whether the study chose this measure for this algorithm alone, which
            states that it compares with the other algorithms' measures.
    """

    name: str
    higher_is_better: bool
    before_learning: float | None = None
    horizon: Literal["total_steps", "own"] | None = None
    is_declared_comparable: bool = False

    @property
    def goal(self) -> str:
        return "max" if self.higher_is_better else "min"

    @property
    def worst_score(self) -> float:
        """The score of a run that has diverged or failed."""
        return -np.inf if self.higher_is_better else np.inf


class Resources(BaseModel):
    """The CPUs and GPUs that one run needs."""

    cpus: float = 1
    gpus: float = 0


def get_device_resources(device: str | None) -> Resources:
    """Return what a trial needs for the study key `device`. Triton's interpreter needs no GPU."""
    return Resources(gpus=int(device == "cuda" and os.environ.get("TRITON_INTERPRET") != "1"))


class Setting(BaseModel):
    """One algorithm on one task: all that determines a run, except its parameters and its index.

    Attributes:
        key: From `compute_setting_key`. It covers `kind`, `algorithm` and `inputs` only.
        kind: The algorithm family's name in the registry.
        former_name: If the algorithm has been renamed, the name that its key and its searches use.
        inputs: Everything that results depend on, as JSON. Only the family interprets it, through a
            model of its own. It must hold `seed` and `version`.
        data: The digest of the arrays that workers need, if any. Default: `data` in the inputs.
        algorithm_inputs: The names of the inputs that belong to the algorithm. The others are the
            conditions that it shares with the other algorithms on its task.
        code: The digest of each user file or definition that results depend on, by its user-facing
            name. After an edit, it identifies what has changed.
        code_inputs: The names of the inputs that change when `code` does. `--reuse` carries runs
            over from a setting that differs only in these.
        notes: Values that the family has derived from the inputs and stores, as JSON.
        later_defaults: The defaults of the parameters that are marked ADDED_LATER.
        inactive_defaults: The values that the algorithm runs with where parameters are inactive.
            It is empty for users' code, to which an inactive parameter is not passed.
        revisions: The family's revisions when the setting was planned, oldest first.
        superseded_key: For a setting from `as_superseded`, the key that its runs are stored under.
        task: The task's name in tables. The study may replace the family's default.
        length: The formatted length of a run, such as "20,000 steps".
        runs_user_code: Whether workers run the user's own code, which might crash or hang.
        directory: If so, the study's directory, from which runs fetch the files that they access.
        defaults: The defaults of the user's own parameters, by which `--reuse` matches instances.
    """

    key: str
    kind: str
    algorithm: str
    former_name: str | None = None
    inputs: dict[str, Any]
    data: str | None = Field(default_factory=lambda fields: fields["inputs"].get("data"))
    algorithm_inputs: list[str] = ["version"]
    code: dict[str, str] = {}
    code_inputs: list[str] = []
    notes: dict[str, Any] = {}
    later_defaults: dict[str, Any] = {}
    inactive_defaults: dict[str, Any] = {}
    revisions: list[str] = []
    superseded_key: str | None = Field(default=None, exclude=True)
    measure: Measure
    task: str
    length: str = ""
    description: str = ""
    task_description: str = ""
    resources: Resources = Resources()
    runs_user_code: bool = False
    directory: str | None = None
    defaults: dict[str, Any] = {}

    @property
    def seed(self) -> int:
        return int(self.inputs["seed"])

    @property
    def version(self) -> int:
        """The family's results version when the setting was created."""
        return int(self.inputs["version"])

    @property
    def conditions(self) -> dict[str, Any]:
        """The inputs that algorithms on one task share. Mask them before showing them."""
        inputs = self.inputs.items()
        return {name: value for name, value in inputs if name not in self.algorithm_inputs}

    def is_version_of(self, other: Setting) -> bool:
        """Return whether `other` differs at most in its code, its input files or its `version`."""
        ignored = dict.fromkeys([*self.code_inputs, OUTSIDE_FILES, "version"])
        is_same_algorithm = (self.kind, self.algorithm) == (other.kind, other.algorithm)
        return is_same_algorithm and self.inputs | ignored == other.inputs | ignored

    def select_revisions(self, parameters: dict[str, Any]) -> list[str]:
        """Return the revisions that can change the results of the instance with `parameters`."""
        return [
            name
            for name in self.revisions
            if REVISIONS[name].affects_instance(self.inputs, parameters)
        ]

    def find_stored_revisions(self, instance: Instance) -> list[str]:
        """Return the revisions that the stored `instance` was computed with, given its key."""
        for count in range(len(self.revisions), 0, -1):
            candidate = self.model_copy(update={"revisions": self.revisions[:count]})
            if Instance.from_parameters(candidate, instance.parameters).key == instance.key:
                return candidate.revisions
        return []

    def as_superseded(self, revisions: list[str]) -> Setting:
        """Return a separate setting for stored runs that were computed with only `revisions`."""
        if revisions == self.revisions:
            return self
        inputs = self.inputs | {"superseded_by": self.revisions[len(revisions)]}
        changes = {
            "key": compute_setting_key(self.kind, self.algorithm, inputs),
            "superseded_key": self.key,
            "inputs": inputs,
            "algorithm_inputs": [*self.algorithm_inputs, "superseded_by"],
            "revisions": revisions,
        }
        return self.model_copy(update=changes)


def compute_setting_key(family_name: str, algorithm: str, inputs: dict[str, Any]) -> str:
    return compute_digest(_encode_sorted_json([family_name, algorithm, inputs]))


class Instance(NamedTuple):
    """One value for each of an algorithm's parameters, and the key of its results on one task.

    Parameters that are marked ADDED_LATER are there only if the study mentions them.

    Attributes:
        inactive: The parameters that have their value from `Setting.inactive_defaults`.
    """

    key: int
    parameters: dict[str, Any]
    inactive: tuple[str, ...] = ()

    @property
    def active_parameters(self) -> dict[str, Any]:
        """The parameters without those in `inactive`."""
        if not self.inactive:
            return self.parameters
        return {name: value for name, value in self.parameters.items() if name not in self.inactive}

    @classmethod
    def from_parameters(cls, setting: Setting, parameters: dict[str, Any]) -> Instance:
        inactive: tuple[str, ...] = ()
        if setting.inactive_defaults:
            inactive = tuple(name for name in setting.inactive_defaults if name not in parameters)
            parameters = parameters | {name: setting.inactive_defaults[name] for name in inactive}
        hashed_parameters = parameters
        if setting.later_defaults:
            at_default = setting.later_defaults.items()
            hashed_parameters = {
                name: value for name, value in parameters.items() if (name, value) not in at_default
            }
        text = (setting.superseded_key or setting.key) + _encode_sorted_json(hashed_parameters)
        if setting.revisions:
            text += "".join(f"+{name}" for name in setting.select_revisions(parameters))
        digest = hashlib.sha256(text.encode()).digest()
        return cls(int.from_bytes(digest[:8], signed=True), parameters, inactive)
