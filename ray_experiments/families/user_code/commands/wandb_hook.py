"""Redirects the W&B client in a script's process to files that rlsweep reads.

`sitecustomize` calls `patch_client` when the script imports `wandb`. The client then runs in its
`disabled` mode, which starts no service process and opens no connection. Each call that logs
appends one event to `EVENTS_FILE`, which `wandb_log` reads.

This module may run in another interpreter than rlsweep's, so it is written for Python 3.9 and
imports only the standard library. It holds every private access to the script's client.
"""

from __future__ import annotations

import copy
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

PARAMETERS_FILE, EVENTS_FILE = "parameters.json", "events.jsonl"
# An event is a JSON list on one line: one of these types, the W&B run's id, and the arguments.
LOG, DEFINE_METRIC, SUMMARY, CONFIG_READ = "log", "define_metric", "summary", "config_read"
MAX_TEXT_LENGTH = 100
_CONFIG_READERS = {"_items", "__dict__", "_as_dict", "as_dict", "get", "items"}


def patch_client(wandb: Any, directory_name: str) -> None:
    """Patch the module `wandb`. The directory has `PARAMETERS_FILE`, and gets `EVENTS_FILE`."""
    directory = Path(directory_name)
    parameters = json.loads((directory / PARAMETERS_FILE).read_bytes())
    descriptor = os.open(directory / EVENTS_FILE, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    original_init, original_setup = wandb.init, wandb.setup

    def write_event(*event: Any) -> None:
        os.write(descriptor, json.dumps(event).encode() + b"\n")

    @functools.wraps(original_init)
    def init(*arguments: Any, **options: Any) -> Any:
        reinit = options.get("reinit")
        if wandb.run is not None and reinit not in (True, "finish_previous", "create_new"):
            return wandb.run
        run = original_init(*arguments, **{**options, "mode": "disabled"})
        run._settings.root_dir, run._settings.sweep_id = directory_name, "rlsweep"
        Path(run.dir).mkdir(parents=True, exist_ok=True)
        run.config.merge_locked(copy.deepcopy(parameters), user="sweep", _allow_val_change=True)
        _patch_run(wandb, run, write_event)
        return run

    def refuse_service(*arguments: Any, **options: Any) -> NoReturn:
        raise wandb.Error(
            "this call needs W&B's service, and rlsweep runs a script without it. To let the "
            "script use W&B itself, set `capture_wandb: false` in its entry of `commands`"
        )

    wandb.init = wandb.sdk.init = wandb.sdk.wandb_init.init = init
    wandb.login = wandb.sdk.login = wandb.sdk.wandb_login.login = lambda *args, **kwargs: True
    wandb.setup = lambda settings=None: original_setup(wandb.Settings(mode="disabled"))
    wandb.Api = wandb.sweep = wandb.agent = refuse_service
    wandb.sdk.wandb_setup._WandbSetup.ensure_service = refuse_service
    _report_config_reads(wandb.sdk.wandb_config.Config, write_event)


def _patch_run(wandb: Any, run: Any, write_event: Callable[..., None]) -> None:
    """Make `run`, and the functions of `wandb` that refer to it, write events."""
    run_id = run.id
    summary = _create_summary(type(run.summary), functools.partial(write_event, SUMMARY, run_id))

    def log(data: Any, step: Any = None, commit: Any = None, sync: Any = None) -> None:
        if not isinstance(data, Mapping):
            raise TypeError("wandb.log must be passed a dictionary")
        commit = step is None if commit is None else bool(commit)
        step = None if step is None else int(step)
        write_event(LOG, run_id, time.time(), _to_json_value(data), step, commit)
        dict.update(summary, data)
        run._step = max(run._step, step or 0) + commit

    def define_metric(name: str, step_metric: Any = None, *arguments: Any, **options: Any) -> Any:
        if step_metric is not None:
            write_event(DEFINE_METRIC, run_id, name, getattr(step_metric, "name", step_metric))
        return wandb.sdk.wandb_metric.Metric(name)

    run.log, run.define_metric, run.summary, run._finish = log, define_metric, summary, run.finish
    # A run that is sent to another process logs from there to the same series.
    run.__reduce_ex__ = lambda protocol: (functools.partial(wandb.init, id=run_id), ())
    type(run).step = property(lambda self: self._step)
    for name in ("log", "define_metric", "summary", "log_model", "link_model", "mark_preempting"):
        setattr(wandb, name, getattr(run, name))


def _create_summary(base_class: Any, write_values: Callable[[Any], None]) -> Any:
    """Return an instance of `base_class` that passes each assignment to `write_values`."""

    class Summary(base_class):
        def update(self, values: Any = (), **others: Any) -> None:
            values = dict(values, **others)
            dict.update(self, values)
            write_values(_to_json_value(values))

        def __setitem__(self, name: str, value: Any) -> None:
            self.update({name: value})

        def __getitem__(self, name: str) -> Any:
            value: Any = dict.__getitem__(self, name)
            if not isinstance(value, dict):
                return value
            nested = _create_summary(base_class, lambda new: self.update({name: {**value, **new}}))
            dict.update(nested, value)
            return nested

        def _as_dict(self) -> dict[str, Any]:
            return dict(self)

        __setattr__ = __setitem__

    return Summary()


def _report_config_reads(config_class: Any, write_event: Callable[..., None]) -> None:
    """Report each key that the script reads from a config, or None if it reads them together."""
    get_item = config_class.__getitem__
    report = functools.cache(lambda name: write_event(CONFIG_READ, None, name))

    def __getitem__(self: Any, name: str) -> Any:
        report(str(name))
        return get_item(self, name)

    def __getattribute__(self: Any, name: str) -> Any:
        if name in _CONFIG_READERS:
            module = str(sys._getframe(1).f_globals.get("__name__"))
            if module.partition(".")[0] != "wandb":
                report(None)
        return object.__getattribute__(self, name)

    config_class.__getitem__, config_class.__getattribute__ = __getitem__, __getattribute__


def _to_json_value(value: Any) -> Any:
    """Keep numbers, text and mappings. Media and arrays become the name of their type."""
    if value is None or isinstance(value, (int, float)):
        return value
    if isinstance(value, str):
        return value[:MAX_TEXT_LENGTH]
    if isinstance(value, Mapping):
        return {str(name): _to_json_value(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)) and len(value) <= 1:
        return _to_json_value(value[0]) if value else None
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        return f"<{type(value).__name__}>"
