"""Builds each task's `Summary`, which is the input of findings, tables and figures."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ray_experiments.analysis.formatting import format_assignments, format_list, pluralize
from ray_experiments.analysis.report.explanations import MEASURES
from ray_experiments.analysis.statistics.summary import Summary
from ray_experiments.core.axes import Conditional, Derived, Nested, list_names_by_type
from ray_experiments.core.family import SupportsRunLogs
from ray_experiments.core.masking import mask_entry
from ray_experiments.core.schema import ReachConfig
from ray_experiments.results.ablation import label_ablation_instances
from ray_experiments.results.instances import InstanceTables
from ray_experiments.results.labels import build_entry_table
from ray_experiments.results.results import StudyResults, describe_outdated_runs

MAX_FAILURE_CAUSES = 3  # in a notice


def build_summary(results: StudyResults, title: str | None = None) -> Summary:
    """Return the summary of results on one task, as each part of `StudyResults.split` is.

    `title`, from `get_part_titles`, replaces the task's name.
    """
    plan, settings = results.plan, list(results.settings.values())
    first, names = settings[0], _get_algorithm_names(results)
    entries = build_entry_table(results.planned, plan.sweeps)
    parameters = [*results.parameters, *entries]
    instances = _mask_parameters(results.scored_instances.join(entries), parameters)
    instances["algorithm"] = instances["setting"].map(names)
    fresh_columns = results.winners.drop(columns=instances.columns, errors="ignore")
    winners = instances.loc[results.winners.index].join(fresh_columns)
    keys, winner_keys = instances.index.tolist(), winners.index.tolist()
    fresh_scores = plan.select_ranking_scores(results.scores(winner_keys, fresh=True))
    measure = " or ".join(dict.fromkeys(setting.measure.name for setting in settings))
    first_error = first.measure.before_learning
    summary = Summary(
        name=plan.name,
        task=title or first.task,
        measure=measure,
        score=plan.score,
        higher_is_better=first.measure.higher_is_better,
        parameters=parameters,
        derived=_map_names_by_type(results, names, Derived | Nested),
        conditional=_map_names_by_type(results, names, Conditional),
        instances=instances,
        ranking=results.ranking.index,
        winners=winners,
        scores=pd.DataFrame(plan.select_ranking_scores(results.scores(keys)), instances.index),
        fresh=pd.DataFrame(fresh_scores, winners.index),
        planned_runs=results.count_full_length_runs(),
        planned_instances=len(results.planned),
        first_error=np.nan if first_error is None else first_error,
        tuned=plan.tuned_parameters,
        changes=label_ablation_instances(results),
        searched=plan.search is not None,
        raced=plan.race,
        has_budget=plan.has_budget,
        length=describe_run_length(results, keys),
        description=plan.description,
        task_description=first.task_description,
        measure_description=MEASURES.get(measure, ""),
        algorithm_descriptions={
            names[setting.key]: setting.description.rstrip(".")
            for setting in settings
            if setting.description
        },
        parameter_descriptions=_get_parameter_descriptions(results),
        notices=[
            *plan.skip_notices.get(first.task, []),
            *results.horizon_conflicts.values(),
            *_describe_pruned_runs(results),
            *_describe_failed_runs(results),
            *_describe_early_exits(instances),
            *describe_outdated_runs(plan),
            *_describe_mixed_versions(results.get_package_versions()),
        ],
    )
    if not results.pruned_instances.empty:
        summary.pruned = _build_pruned_table(results, entries, names)
    if isinstance(plan.select, ReachConfig):
        summary.goal, summary.prefer = plan.select.reach, plan.select.prefer
        summary.reached = pd.DataFrame(
            results.compute_goal_attainment(keys, summary.goal).reached, instances.index
        )
    return summary


def _map_names_by_type(
    results: StudyResults, algorithm_names: Mapping[str, str], axis_type: Any
) -> dict[str, list[str]]:
    return {
        algorithm_names[sweep.setting.key]: list_names_by_type(sweep.grids, axis_type)
        for sweep in results.plan.sweeps
        if sweep.setting.key in algorithm_names
    }


def get_part_titles(results: StudyResults, parts: Sequence[StudyResults]) -> list[str]:
    """Return the title of each of `parts`: its task, and the conditions that distinguish it."""
    if len(parts) == 1:
        return [next(iter(results.settings.values())).task]
    tasks = [next(iter(part.settings.values())).task for part in parts]
    not_settings = {"algorithm", "task", *results.parameters}
    for setting in results.settings.values():
        not_settings.update(setting.algorithm_inputs)
    columns = [name for name in results.labels if name not in not_settings]
    conditions = results.labels.loc[[next(iter(part.planned)) for part in parts], columns]
    titles = []
    for index, task in enumerate(tasks):
        on_this_task = conditions[[other == task for other in tasks]]
        own = conditions.iloc[index].dropna()
        differing = {n: own[n] for n in own.index if on_this_task[n].nunique(dropna=False) > 1}
        titles.append(f"{task} ({format_assignments(differing)})" if differing else task)
    return titles


def build_summaries(
    results: StudyResults, parts: Sequence[StudyResults] | None = None
) -> list[Summary]:
    """Return a summary for each task, whose `task` includes any distinguishing conditions.

    `parts` is `results.split()`, if the caller already has it.
    """
    parts = results.split() if parts is None else parts
    return [
        build_summary(*pair) for pair in zip(parts, get_part_titles(results, parts), strict=True)
    ]


def _get_algorithm_names(results: StudyResults) -> dict[str, str]:
    """Map each setting key to its algorithm, plus the inputs in which its versions differ."""
    counts = Counter(setting.algorithm for setting in results.settings.values())
    names = {key: setting.algorithm for key, setting in results.settings.items()}
    if max(counts.values()) == 1:
        return names
    one_instance = {setting.key: key for key, (setting, _) in results.planned.items()}
    inputs = results.labels.drop(columns=["algorithm", *results.parameters])
    for key, instance in one_instance.items():
        if counts[names[key]] > 1:
            versions = inputs[results.labels["algorithm"] == names[key]]
            differing = inputs.loc[instance, versions.nunique(dropna=False) > 1]
            names[key] += f" [{format_assignments(differing.to_dict()) or key[:4]}]"
    return names


def _mask_parameters(instances: pd.DataFrame, parameters: list[str]) -> pd.DataFrame:
    """Copy `instances`, with credentials and home directories masked in `parameters`."""
    shared = instances.copy()
    for name in parameters:
        texts = [value for value in instances[name].unique() if isinstance(value, str)]
        replacements: dict[str, Any] = {}
        for text in texts:
            masked = mask_entry(name, text)
            if masked != text:  # Values that were different must stay so.
                is_taken = masked in texts or masked in replacements.values()
                replacements[text] = f"{masked} #{len(replacements) + 1}" if is_taken else masked
        if replacements:
            shared[name] = instances[name].replace(replacements)
    return shared


def _get_parameter_descriptions(results: StudyResults) -> dict[str, str]:
    """Map each parameter to its description by the first algorithm that has one."""
    descriptions: dict[str, str] = {}
    for sweep in results.plan.sweeps:
        descriptions = sweep.descriptions | descriptions
    return descriptions


def _build_pruned_table(
    results: StudyResults, entries: pd.DataFrame, names: Mapping[str, str]
) -> pd.DataFrame:
    table = _mask_parameters(results.instances.join(entries), [*results.parameters, *entries])
    table = table.loc[results.pruned_instances.index]
    table["algorithm"] = table["setting"].map(names)
    sign = -1 if results.higher_is_better else 1
    rungs = [-results.stop_steps[key] for key in table.index]
    return table.iloc[np.lexsort([sign * table[f"pruned_{results.score}"], rungs])]


def _describe_pruned_runs(results: StudyResults) -> list[str]:
    rungs = Counter(results.stop_steps[key] for key in results.pruned_instances.index)
    if not rungs:
        return []
    counts = format_list(f"{count:,} at step {step:,}" for step, count in sorted(rungs.items()))
    where = f": {counts}" if len(rungs) > 1 else f" at step {next(iter(rungs)):,}"
    return [
        f"Early stopping pruned {pluralize(rungs.total(), 'instance')}{where}. A pruned run's "
        "scores cover only the steps that it took, so it is not ranked with the full-length runs."
    ]


def _describe_failed_runs(results: StudyResults) -> list[str]:
    messages = results.failures["failure_message"]
    if messages.empty:
        return []
    cause_counts = messages.value_counts()
    causes = [f"{cause} ({pluralize(count, 'run')})" for cause, count in cause_counts.items()]
    if len(causes) > MAX_FAILURE_CAUSES:
        causes[MAX_FAILURE_CAUSES:] = [f"and {len(causes) - MAX_FAILURE_CAUSES:,} more"]
    return [
        f"{pluralize(len(messages), 'run')} failed, in "
        f"{pluralize(messages.index.nunique(), 'instance')}. A failed run ranks worst, and running "
        f"the study again retries it. Causes: {'; '.join(causes)}."
    ]


def _describe_early_exits(instances: pd.DataFrame) -> list[str]:
    if "early_exits" not in instances:
        return []
    return [
        f"{instances['early_exits'].sum():,} of {pluralize(instances['runs'].sum(), 'run')} ended "
        "early. Each holds its last score until `total_steps`."
    ]


def _describe_mixed_versions(versions: Mapping[str, list[str]]) -> list[str]:
    mixed = [
        f"{package} {format_list(values)}"
        for package, values in versions.items()
        if len(values) > 1
    ]
    if not mixed:
        return []
    return [f"These runs were computed with different versions of packages: {'; '.join(mixed)}."]


def describe_run_length(results: InstanceTables, keys: list[int]) -> str:
    """Return the length of these instances' runs, such as "100 iterations" or "5,000 to 5,120
    steps".
    """
    step_counts: list[int] = []
    planned_lengths = []
    for family, family_keys in results.group_by_family(keys or results.planned).items():
        if isinstance(family, SupportsRunLogs) and (
            counts := family.count_run_steps(results, family_keys)
        ):
            step_counts += counts
        else:
            planned_lengths += [results.planned[key][0].length for key in family_keys]
    lengths = [length for length in planned_lengths if length]
    if step_counts:
        extremes = sorted({min(step_counts), max(step_counts)})
        lengths.insert(0, " to ".join(f"{count:,}" for count in extremes) + " steps")
    return " or ".join(dict.fromkeys(lengths))
