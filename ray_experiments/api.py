"""The Python interface: `run`, `load`, `param_space`, and the `Results` that users get."""

import dataclasses
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from ray_experiments.core.family import SupportsPolicies, require_capability
from ray_experiments.core.registry import get_family
from ray_experiments.core.work import RunId
from ray_experiments.errors import InputError
from ray_experiments.execution.options import RunOptions
from ray_experiments.results import results
from ray_experiments.results.instances import Chosen
from ray_experiments.results.results import load_results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from ray_experiments.config.loader import StudySource


class Results(results.StudyResults):
    """A study's stored results: its tables, and also its figures, policies and files."""

    def _repr_html_(self) -> str:
        from ray_experiments.reporting.tables import format_html

        return format_html(self)

    def policy(self, chosen: Chosen = None, run: int = 0, fresh: bool = False) -> Any:
        """Return a run's final policy, a function of an observation. Default: the best one's."""
        key = self.get_keys_or_best(chosen)[0]
        return require_capability(self.get_instance_family(key), SupportsPolicies).load_policy(
            self, RunId(key, run, fresh)
        )

    def evaluate(
        self, chosen: Chosen = None, episodes: int = 100, fresh: bool = False
    ) -> pd.DataFrame:
        """Evaluate each run's final policy on new seeds. Default: those of the best instances.

        `fresh` selects the winners' reruns, in place of the sweep's runs.

        Returns:
            A row for each run and episode, with `run`, `episode` and `return`.
        """
        if episodes < 1:
            raise InputError(f"episodes must be at least 1, not {episodes}")
        runs = self.build_run_table(self.labels.loc[self.get_keys_or_best(chosen)], fresh)["run"]
        tables = []
        for key, run in zip(runs.index.tolist(), runs.tolist(), strict=True):
            family = require_capability(self.get_instance_family(key), SupportsPolicies)
            returns = family.evaluate_policy(self, RunId(key, run, fresh), episodes)
            columns = {"run": run, "episode": range(episodes), "return": returns}
            tables.append(pd.DataFrame(columns, [key] * episodes))
        if not tables:
            raise InputError(f"no {'rerun' if fresh else 'run'} of the chosen instances is stored")
        return self.add_labels(pd.concat(tables))

    def files(self, chosen: Chosen = None, run: int = 0, fresh: bool = False) -> Path:
        """Return a copy of the files that a run wrote. Default: the best instance's run.

        The copy is temporary, and lasts until Python exits.
        """
        key = self.get_keys_or_best(chosen)[0]
        if run not in self.build_run_table(self.labels.loc[[key]], fresh)["run"].tolist():
            raise InputError(f"run {run} of that instance is not stored")
        directory = Path(tempfile.mkdtemp(prefix="rlsweep_files_"))
        weakref.finalize(Results, shutil.rmtree, directory, ignore_errors=True)
        path = self.store.run_files.get_archive_path(RunId(key, run, fresh))
        if path.exists():
            with zipfile.ZipFile(path) as archive:
                archive.extractall(directory)
        return directory

    def figures(self, size: str = "screen") -> dict[str, Figure]:
        """Return the study's figures by name, as matplotlib figures.

        `size` is "screen", "paper" (one column) or "double-column".
        """
        from ray_experiments.reporting.plots import build_figures

        return build_figures(self, size)

    def plot(self, chosen: Chosen = None, ax: Axes | None = None, **options: Any) -> Figure:
        """Draw the chosen instances' learning curves. Default: those of the best.

        The options are `value`, `x`, `legend`, `fresh`, `smooth`, `xlim`, `ylim`, `log_x`, `log_y`
        and `size`, as docs/figures.md describes them.
        """
        from ray_experiments.reporting.plots import plot_curves

        return plot_curves(self, chosen, ax, **options)


def run(
    study: StudySource, out: str | Path | None = None, set: Sequence[str] = (), **keywords: Any
) -> Results:
    """Compute the missing runs of one study, and return all its results.

    Args:
        study: A built-in study's name, a study file, or a mapping with a study file's fields.
        out: The results directory. Default: results/NAME.
        set: Changes to the study, as `--set` takes them: `["alpha=[0.1, 0.2]"]`.
        keywords: Fields to replace in the study, such as `runs=2`, and the options `cpus`,
            `address`, `instances_per_trial`, `engine`, `wandb`, `figures` and `reuse`. If trials
            go to Ray and a session is already running, it is used as it is.

    Raises:
        InputError: Before anything is run or changed.
        TrialsFailed: After every other trial has been run and stored.
    """
    from ray_experiments import runner  # Imported lazily, since `load` does not need it.

    option_names = [field.name for field in dataclasses.fields(RunOptions)]
    options = RunOptions(**{name: keywords.pop(name) for name in option_names if name in keywords})
    plans = runner.load_plans(study, [set] if isinstance(set, str) else set, keywords)
    if len(plans) > 1:
        raise InputError(f"{study} holds {len(plans)} studies; run its files one by one")
    [finished], failures = runner.run_studies(runner.assign_directories(plans, out), options)
    public_results = Results(finished.store, finished.plan)
    if failures:
        failures[0].results = public_results
        raise failures[0]
    return public_results


def load(folder: str | Path, all: bool = False) -> Results:
    """Load the study last run in `folder`, or with `all` everything that is stored there."""
    loaded = load_results(folder, all)
    return Results(loaded.store, loaded.plan, loaded.is_last_study)


def param_space(study: StudySource) -> dict[str, Any]:
    """Return a study's config for Tune, with a grid of all its instances under `instance`.

    Where a trial is one run, as in policy gradient, the space also has a grid over `run`.
    """
    from ray import tune

    from ray_experiments.config.loader import load_raw_configs
    from ray_experiments.config.resolver import resolve_plan
    from ray_experiments.config.trial_config import build_instance_configs, build_shared_config

    raw_configs = load_raw_configs(study)
    if "from_best" in raw_configs[0].fields:
        raise InputError("param_space takes a study that lists its instances, not `from_best`")
    plan = resolve_plan(raw_configs[0])
    if len(raw_configs) > 1 or plan.search or len(plan.tasks) > 1:
        raise InputError("param_space takes one study, with one task, a grid and no `search`")
    space = build_shared_config(raw_configs[0])
    space["instance"] = tune.grid_search(build_instance_configs(plan))
    if get_family(plan.sweeps[0].setting.kind).logs_runs:
        space["run"] = tune.grid_search(list(range(plan.runs)))
    return space
