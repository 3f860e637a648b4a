"""Trial configs for a user's own Tuner: building them from a study, and resolving one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray_experiments.config.raw_config import RawConfig
from ray_experiments.config.resolver import resolve_plan
from ray_experiments.core.plan import Plan
from ray_experiments.core.registry import REGISTRY, get_family
from ray_experiments.core.schema import CommonConfig
from ray_experiments.core.work import RunBatch, WorkerContext
from ray_experiments.errors import InputError

DIRECTORIES_KEY = "study_folders"  # The base directories of a study's relative paths
# These keys apply to a whole study, so a trial's config omits them.
STUDY_LEVEL_FIELDS = (
    *("name", "description", "descriptions", "algorithms", "override", "select", "race"),
    *("normalize", "pip", "rerun", "sub_sample", "constraints"),
)


def build_shared_config(raw_config: RawConfig) -> dict[str, Any]:
    """Return the config values that all of a study's trials share."""
    config = {
        key: value for key, value in raw_config.fields.items() if key not in STUDY_LEVEL_FIELDS
    }
    directories = {"": raw_config.directory} | raw_config.directories
    return config | {
        DIRECTORIES_KEY: {key: str(directory) for key, directory in directories.items()}
    }


def build_instance_configs(plan: Plan) -> list[dict[str, Any]]:
    """Return each instance's algorithm and parameters, for a config's `instance` entry."""
    return [
        {"algorithm": sweep.setting.algorithm} | instance.active_parameters
        for sweep in plan.sweeps
        for instance in sweep.list_instances()
    ]


def resolve_trial_config(
    config: Mapping[str, Any], family_name: str, directory: Path
) -> tuple[RunBatch, WorkerContext]:
    """Resolve a trial's `config` into its one run batch and worker context.

    A config holds study keys, `run`, `algorithm` and that algorithm's parameters. The last two may
    also be in a mapping under `instance`, where a parameter may be named like a study key.
    """
    family, remaining = get_family(family_name), dict(config)
    run = int(remaining.pop("run", 0))
    directories = {key: Path(path) for key, path in remaining.pop(DIRECTORIES_KEY, {}).items()}
    field_names = [*CommonConfig.model_fields, *family.config_model.model_fields]
    if directories:  # It came from a study, which may also have had other families' keys.
        field_names += remaining.keys() - {"instance", "algorithm"}
    study_config = {key: remaining.pop(key) for key in list(remaining) if key in field_names}

    instance = remaining.pop("instance", {})
    parameters = remaining | instance
    algorithm = parameters.pop("algorithm", None) or _get_only_algorithm(study_config, family_name)
    # Here a list is one value, where in a study it would be an axis.
    study_config["algorithms"] = {algorithm: {name: [value] for name, value in parameters.items()}}
    plan = resolve_plan(
        RawConfig(study_config, "config", directories.get("", directory), directories)
    )

    sweep = plan.sweeps[0]
    if len(plan.sweeps) > 1 or plan.search:
        raise InputError("a trial is one instance on one task: give several with tune.grid_search")
    if sweep.setting.kind not in (family_name, REGISTRY[family_name].gpu_family):
        raise InputError(f"{algorithm} needs another trainable than this one")
    runs = range(run, run + 1) if family.logs_runs else range(plan.runs)
    data, objects = plan.data.get(sweep.setting.data or "", {}), plan.objects.get(sweep.setting.key)
    return RunBatch(sweep.setting, sweep.list_instances(), runs), WorkerContext(data, objects)


def _get_only_algorithm(study_config: dict[str, Any], family_name: str) -> str:
    family = get_family(family_name)
    names = family.list_algorithms(family.config_model.from_own_fields(study_config))
    if len(names) != 1:
        required_key = REGISTRY[family_name].study_keys[0]
        raise InputError(
            f"the config needs `{required_key}`, and `algorithm` to choose among several"
        )
    return names[0]
