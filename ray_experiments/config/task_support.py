"""Restricts each algorithm of a study to the tasks that it can run on."""

from collections.abc import Sequence

from ray_experiments.core.plan import Plan
from ray_experiments.core.resolution import Resolution
from ray_experiments.errors import InputError


def remove_unsupported_sweeps(plan: Plan, resolutions: Sequence[Resolution]) -> Plan:
    """Return `plan` without the sweeps that have an unmet requirement, and with notices of them.

    Raises:
        InputError: An algorithm can run on none of the tasks.
    """
    requirements = {
        algorithm.setting.key: algorithm.unmet_requirement
        for resolution in resolutions
        for algorithm in resolution.algorithms.values()
        if algorithm.unmet_requirement
    }
    if not requirements:
        return plan
    supported = plan.replace(sweeps=[x for x in plan.sweeps if x.setting.key not in requirements])
    algorithms, tasks = supported.group_sweeps_by_algorithm(), supported.tasks
    notices: dict[str, list[str]] = {}
    for setting in (sweep.setting for sweep in plan.sweeps if sweep.setting.key in requirements):
        name, reason = setting.algorithm, f"it {requirements[setting.key]}"
        if name not in algorithms:
            scope = "any task of the study, such as " if len(plan.tasks) > 1 else ""
            raise InputError(f"{name} cannot run on {scope}{setting.task}: {reason}")
        if setting.task in tasks:
            notices.setdefault(setting.task, []).append(f"{name} is skipped, since {reason}.")
        else:  # A task on which nothing runs has no table of its own.
            notice = f"{name} skips the task {setting.task}, since {reason}."
            notices.setdefault(tasks[0], []).append(notice)
    return supported.replace(skip_notices=notices)
