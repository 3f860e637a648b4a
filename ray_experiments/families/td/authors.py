"""Read the experiment files of Ghiassian and Sutton's OffpolicyAlgorithms as study configs."""

import logging
from collections import Counter
from typing import Any

from ray_experiments.algos.td.rules import RULES
from ray_experiments.algos.td.tracing import get_declared_parameters
from ray_experiments.core.schema import find_canonical_name
from ray_experiments.errors import InputError, make_unknown_name_error

# The authors' task names mapped to rlsweep's, and the tasks of each of their environments.
TASKS = {
    "EightStateCollision": "collision",
    "EightStateOffPolicyRandomFeat": "collision",
    "LearnEightPoliciesTileCodingFeat": "four_rooms",
    "HighVarianceLearnEightPoliciesTileCodingFeat": "high_variance_four_rooms",
}
ENVIRONMENTS = {
    "Chain": ("collision",),
    "FourRoomGridWorld": ("four_rooms", "high_variance_four_rooms"),
}
PARAMETERS = dict.fromkeys(("alpha", "lmbda", "eta", "beta", "zeta", "tdrc_beta"))
_RENAMED = {"number_of_runs": "runs", "number_of_steps": "steps", "sub_sample": "sub_sample"}
_KEYS = ("agent", "environment", "task", "meta_parameters", *_RENAMED)

log = logging.getLogger(__name__)


def matches_config(raw_config: dict[str, Any]) -> bool:
    """Return whether `raw_config` is one of the authors' experiment files."""
    return "agent" in raw_config or "meta_parameters" in raw_config


def resolve_task_name(task: str | None, environment: str | None) -> str:
    """Return rlsweep's name for the authors' `task`, after checking it against `environment`."""
    task = TASKS.get(find_canonical_name(task, TASKS) or "", task)
    if environment is None:
        return task or "collision"
    known = find_canonical_name(environment, ENVIRONMENTS)
    if known is None:
        raise make_unknown_name_error("environment", environment, ENVIRONMENTS)
    if task in TASKS.values() and task not in ENVIRONMENTS[known]:
        raise InputError(f"the task {task} does not run in the environment {environment}")
    return task or ENVIRONMENTS[known][0]


def translate(raw_config: dict[str, Any], origin: str) -> dict[str, Any]:
    """Convert one experiment file to a study config. `origin` names the file in warnings."""
    for key in raw_config:
        if key not in _KEYS:
            raise make_unknown_name_error("key", key, _KEYS)
    agent = find_canonical_name(str(raw_config.get("agent")), RULES)
    if agent is None:
        raise make_unknown_name_error("agent", raw_config.get("agent"), RULES)
    raw_parameters = raw_config.get("meta_parameters", {})
    if not isinstance(raw_parameters, dict) or not isinstance(raw_config.get("task", ""), str):
        raise InputError("task should be a name, and meta_parameters should map names to values")
    declared = get_declared_parameters(RULES[agent])
    grid = {}
    for name, values in raw_parameters.items():
        if find_canonical_name(name, PARAMETERS) and not find_canonical_name(name, declared):
            log.warning("%s: %s has no %s, so it is ignored.", origin, agent, name)
        else:
            grid[name] = values
    if "eta" in declared and not any(find_canonical_name(name, declared) == "eta" for name in grid):
        grid["eta"] = 16  # The authors' default for every algorithm; rlsweep's is 1 for TDRC.
    study = {field: raw_config[key] for key, field in _RENAMED.items() if key in raw_config}
    task = resolve_task_name(raw_config.get("task"), raw_config.get("environment"))
    return study | {"task": task, "algorithms": {agent: [grid]}}


def merge(studies: list[dict[str, Any]], directory_name: str) -> list[dict[str, Any]]:
    """Merge `studies` into one for each combination of task, runs and steps."""
    merged: dict[str, dict[str, Any]] = {}
    for study in studies:
        group = repr([study.get(key) for key in ("task", "runs", "steps")])
        union = merged.setdefault(group, study | {"algorithms": {}})["algorithms"]
        for agent, grids in study["algorithms"].items():
            union.setdefault(agent, []).extend(grids)
    per_task = Counter(study["task"] for study in merged.values())
    for study in merged.values():
        study["name"] = f"{directory_name}-{study['task']}"
        if per_task[study["task"]] > 1:
            study["name"] += f"-{study.get('runs')}x{study.get('steps')}"
    return list(merged.values())
