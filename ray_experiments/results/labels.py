"""The columns and names that distinguish instances. Every view derives its labels from these."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ray_experiments.analysis.formatting import format_value
from ray_experiments.core.axes import Nested, list_names_by_type
from ray_experiments.core.masking import mask_credentials, mask_value
from ray_experiments.core.plan import Sweep
from ray_experiments.core.setting import Instance, Setting
from ray_experiments.core.space import iterate_leaf_values
from ray_experiments.hashing import compute_digest

PlannedInstances = Mapping[int, tuple[Setting, Instance]]


def build_label_table(planned: PlannedInstances, with_settings: bool) -> pd.DataFrame:
    """Return each instance's algorithm, its task if there are several, and its parameters.

    With `with_settings`, there is also a column for each input in which the settings differ.
    """
    index = pd.Index(list(planned), dtype="int64", name="instance")
    if not planned:
        return pd.DataFrame({"algorithm": pd.Series([], dtype="str")}, index)
    settings = {setting.key: setting for setting, _ in planned.values()}
    leading = _get_setting_labels(settings, with_settings)
    rows = [
        leading[setting.key] | instance.active_parameters for setting, instance in planned.values()
    ]
    table = pd.DataFrame(rows, index, dtype=object)

    for key, setting in settings.items():
        for name in setting.later_defaults.keys() & set(table.columns):
            is_missing = [s.key == key and name not in i.parameters for s, i in planned.values()]
            table.loc[is_missing, name] = setting.later_defaults[name]
    return table.apply(_infer_column_type)


def build_entry_table(planned: PlannedInstances, sweeps: Sequence[Sweep]) -> pd.DataFrame:
    """Return a column called NAME.ENTRY for each entry of a mapping that a search varies."""
    axes = {
        sweep.setting.key: {name: sweep.grids[0][name] for name in names}
        for sweep in sweeps
        if (names := list_names_by_type(sweep.grids, Nested))
    }
    rows = {
        key: dict(
            entry
            for name, axis in axes[setting.key].items()
            for entry in iterate_leaf_values(name, axis, instance.parameters.get(name))
        )
        for key, (setting, instance) in planned.items()
        if setting.key in axes
    }
    if not rows:
        return pd.DataFrame()
    table = pd.DataFrame(rows.values(), list(rows), dtype=object).apply(_infer_column_type)
    return table.loc[:, table.nunique() > 1]


def find_swept_columns(labels: pd.DataFrame) -> dict[str, list[str]]:
    """Map each algorithm to the columns of `labels` in which its instances differ."""
    counts = labels.groupby("algorithm", sort=False).nunique(dropna=False)
    return {str(name): list(row.index[row > 1]) for name, row in counts.iterrows()}


def format_instance_names(
    labels: pd.DataFrame,
    planned: PlannedInstances,
    with_algorithm: bool = True,
    only: list[int] | None = None,
) -> dict[int, str]:
    """Map each instance key to its algorithm and swept values, such as "TD alpha=0.1".

    Inactive parameters are omitted. `only` gives the keys of the instances to name. Default: all.
    """
    swept, names = find_swept_columns(labels), {}
    rows = labels if only is None else labels.loc[only]
    for key, row in zip(rows.index.tolist(), rows.to_dict("records"), strict=True):
        tokens = [
            f"{name}={_format_cell(row[name])}"
            for name in swept[row["algorithm"]]
            if pd.isna(row[name]) is not True or name in planned[key][1].active_parameters
        ]
        names[key] = " ".join([row["algorithm"], *tokens] if with_algorithm else tokens)
    return names


def _format_cell(cell: Any) -> str:
    is_json = isinstance(cell, str) and cell.startswith(("[", "{"))
    return cell if is_json else format_value(cell)


def _get_setting_labels(
    settings: Mapping[str, Setting], with_inputs: bool
) -> dict[str, dict[str, Any]]:
    """Map each setting key to its algorithm and the values that distinguish the setting."""
    rows = []
    for setting in settings.values():
        row = {"algorithm": setting.algorithm, "task": setting.task}
        rows.append(row | _format_inputs(setting) if with_inputs else row)
    table = pd.DataFrame(rows, list(settings), dtype=object)
    differs = table.nunique(dropna=False) > 1
    # An algorithm's own inputs, such as its rule, always differ between two algorithms. So they get
    # a column only if they differ between versions of one.
    differs_within = table.groupby("algorithm").nunique(dropna=False).max() > 1
    own_inputs = {name for setting in settings.values() for name in setting.algorithm_inputs}
    columns = [
        name
        for name in table.columns
        if name == "algorithm" or (differs_within if name in own_inputs else differs)[name]
    ]
    return table[columns].to_dict("index")


def _format_inputs(setting: Setting) -> dict[str, Any]:
    formatted = {}
    for name, value in mask_value(setting.inputs).items():
        if isinstance(value, dict | list):
            value = json.dumps(value, sort_keys=True)
            if (
                name in setting.algorithm_inputs
            ):  # such as a traced rule, which is too long for a label
                value = compute_digest(value, 8)
        formatted[name] = value
    return formatted


def _infer_column_type(column: pd.Series) -> pd.Series:
    """Convert an object `column` to its inferred type. Lists become strings, for grouping."""
    inferred_type = pd.api.types.infer_dtype(column)
    if inferred_type == "string" or inferred_type.startswith("mixed"):
        column = _mask_column(column)
    if inferred_type.startswith("mixed") and inferred_type != "mixed-integer-float":
        return column.map(_normalize_mixed_cell, na_action="ignore").infer_objects()
    if column.hasnans and inferred_type in ("integer", "boolean"):
        return column.astype("Int64" if inferred_type == "integer" else "boolean")
    return column.astype(float) if column.isna().all() else column.infer_objects()


def _mask_column(column: pd.Series) -> pd.Series:
    """Mask the credentials in `column`, numbering the values that masking would make equal."""
    cells = {repr(cell): cell for cell in column.dropna() if isinstance(cell, str | list | dict)}
    replacements: dict[str, str] = {}
    used_labels = set()
    for identity, cell in cells.items():
        masked_cell = mask_credentials(cell, column.name)
        if masked_cell != cell:
            label = masked_cell if isinstance(masked_cell, str) else json.dumps(masked_cell)
            number = f" #{len(replacements) + 1}" if label in used_labels else ""
            replacements[identity] = label + number
            used_labels.add(label)
    if not replacements:
        return column
    return column.map(lambda cell: replacements.get(repr(cell), cell)).astype(object)


def _normalize_mixed_cell(value: Any) -> Any:
    """Convert lists, mappings and booleans to strings. Otherwise True would be grouped with 1."""
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, sort_keys=True)
    return value
