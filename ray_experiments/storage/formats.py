"""Reads and writes the store's versioned JSON records, and migrates those of older formats.

Migration happens in memory. Old files are never rewritten just to upgrade them.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ray_experiments.core.masking import mask_text, mask_value
from ray_experiments.core.setting import compute_setting_key
from ray_experiments.errors import InputError, StoreError
from ray_experiments.storage.filesystem import open_atomically

FORMAT = 4
FORMAT_FIELD = "rlsweep_format"
# Why stored runs are not reused, by their setting's family and results version.
OUTDATED_RESULTS = {
    ("own_code", 1): "scored under rlsweep 0.2's rules, which mishandle tied steps, early exits "
    "and some logs, and do not track every input"
}


def check_format(format_version: int, path: Path) -> None:
    if format_version > FORMAT:
        raise InputError(f"{path} has store format {format_version}, which needs a newer rlsweep")


def upgrade_setting(fields: dict[str, Any], format_version: int) -> dict[str, Any]:
    return _upgrade_format_1_setting(fields) if format_version == 1 else fields


def upgrade_plan(fields: dict[str, Any], format_version: int) -> dict[str, Any]:
    if format_version == 1:
        fields = _upgrade_format_1_plan(fields)
    if format_version <= 2:
        fields = fields | {"ranks_rounds_by_reach": False}
    return fields


def _upgrade_format_1_setting(old: dict[str, Any]) -> dict[str, Any]:
    """Add the descriptive fields that format 1 left implicit in `trainable` and `inputs`."""
    trainable, inputs, notes = old["trainable"], old["inputs"], old["notes"]
    new = {
        "key": compute_setting_key(trainable, old["algorithm"], inputs),
        "kind": trainable,
        "algorithm": old["algorithm"],
        "inputs": inputs,
        "notes": notes,
    }
    if trainable == "td":
        return new | {
            "algorithm_inputs": ["rule", "version"],
            "task": notes["task"],
            "length": f"{inputs['steps']:,} steps",
            "measure": {
                "name": inputs["metric"].upper(),
                "higher_is_better": False,
                "before_learning": notes["first_error"],
            },
        }
    if trainable == "ppo":
        new |= {"kind": "rllib_ppo", "algorithm": "RLlibPPO", "former_name": "PPO"}
    steps, iterations = inputs["total_steps"], inputs["iterations"]
    return new | {
        "algorithm_inputs": ["simulator", "version"],
        "code_inputs": ["data"],
        "task": inputs["env"],
        "length": f"{steps:,} steps" if steps else f"{iterations:,} iterations",
        "measure": {"name": "return", "higher_is_better": True},
        "runs_user_code": inputs["data"] is not None or ":" in inputs["env"],
    }


def _upgrade_format_1_plan(old: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the sweeps, and mask `study` and `command`, which format 1 stored verbatim."""
    fresh_runs = old["runs"] if old["rerun"] else 0
    sweeps = [
        sweep | {"setting": _upgrade_format_1_setting(sweep["setting"]), "fresh_runs": fresh_runs}
        for sweep in old["sweeps"]
    ]
    study = mask_value(old["study"])
    if old["kind"] == "pg":
        study["rerun"] = False
        study["algorithms"] = {
            "RLlibPPO" if name == "PPO" else name: grids
            for name, grids in study["algorithms"].items()
        }
    program, _, arguments = old["command"].partition(" ")
    command = mask_text(f"rlsweep {arguments}") if program == "rlsweep" else ""
    return old | {"sweeps": sweeps, "study": study, "command": command}


def write_record(path: Path, record: BaseModel) -> None:
    fields = {FORMAT_FIELD: FORMAT} | record.model_dump()
    with open_atomically(path) as file:
        file.write(json.dumps(fields).encode())


def read_record[Record: BaseModel](
    path: Path,
    model: type[Record],
    upgrade: Callable[[dict[str, Any], int], dict[str, Any]] = lambda fields, _: fields,
) -> Record:
    try:
        fields = json.loads(path.read_bytes())
        format_version = fields.pop(FORMAT_FIELD)
        check_format(format_version, path)
        return model.model_validate(upgrade(fields, format_version))
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StoreError(f"{path} is damaged or missing. Running the study restores it") from error
