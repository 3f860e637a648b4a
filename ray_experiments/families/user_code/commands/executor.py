"""Runs a user's script in a working copy, and reads its rows while it runs."""

import math
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray_experiments.core.setting import Resources
from ray_experiments.errors import InputError
from ray_experiments.families.user_code import processes
from ray_experiments.families.user_code.commands import templates
from ray_experiments.families.user_code.commands.logs import LogReader, number_score_values
from ray_experiments.families.user_code.commands.text_logs import TextLogReader, list_files
from ray_experiments.families.user_code.commands.wandb_log import WandbLog, build_client_variables
from ray_experiments.families.user_code.processes import (
    RunOutput,
    archive_directory,
    reset_directory,
)
from ray_experiments.families.user_code.protocol import (
    ProgressTimer,
    RunEvent,
    RunFailed,
    RunFinished,
    RunRequest,
)
from ray_experiments.families.user_code.rows import Rows
from ray_experiments.families.user_code.rungs import ScriptPause
from ray_experiments.families.user_code.scoring import score_rows
from ray_experiments.families.user_code.script_options import ScriptOptions
from ray_experiments.provenance import bundle
from ray_experiments.provenance.observer import Observer
from ray_experiments.provenance.startup.sitecustomize import DEBUG_VARIABLE, STARTUP_DIRECTORY

CHECK_SECONDS = 0.05


@dataclass(frozen=True)
class CommandSpec:
    """All that the runs of one script on one task have in common.

    Attributes:
        words: The template.
        study: The values of `{env}` and the like.
    """

    bundle: bundle.Bundle
    directory: str | None
    words: list[str]
    study: dict[str, Any]
    score: str
    options: ScriptOptions = field(default_factory=ScriptOptions)


class ScriptExecutor:
    """An `Executor` that starts a process for each run."""

    def __init__(self, command: CommandSpec, resources: Resources) -> None:
        self._command = command
        self._workspace = processes.Workspace()
        self._directory = self._workspace.run_directory
        self.observer = Observer(command.bundle, command.directory, self._workspace.directory)
        if command.words[0].removeprefix("./") in bundle.read_files(command.bundle):
            (self.observer.working_directory / command.words[0]).chmod(0o755)
        self._variables = processes.build_child_variables(resources) | self._build_search_paths()
        self._variables["PYTHONUNBUFFERED"] = "1"  # Or rows would arrive only at the end.
        self._exchange_directory = self._workspace.directory / "exchange"
        if command.options.capture_wandb:
            self._variables |= build_client_variables(self._exchange_directory)
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, request: RunRequest, output: RunOutput) -> None:
        self.observer.begin_run()
        reset_directory(self._directory)
        study = self._command.study | {"seed": request.seed, "folder": str(self._directory)}
        command = self._command
        rename = command.options.rename
        parameters = {rename.get(name, name): value for name, value in request.parameters.items()}
        self._parameters = parameters
        if command.options.seed_parameter:
            parameters[command.options.seed_parameter] = request.seed
        self._wandb = WandbLog(
            self._exchange_directory,
            templates.convert_config_values(parameters),
            command.score,
            command.options.step_name,
        )
        templates.check_list_style(command.words, parameters, self._read_sources())
        words = templates.fill_template(command.words, study, parameters, self._exchange_directory)
        self._log = self._create_log_reader(parameters | study)
        if words[0] in templates.PYTHON_NAMES:
            words[0] = sys.executable
        self.observer.record_command(words)
        try:
            self._process = self._workspace.start(
                self.observer,
                words,
                env=self._variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except (OSError, ValueError) as error:
            raise InputError(f"the command cannot be started: {error}") from None
        assert self._process.stdout and self._process.stderr
        self._pipes = [self._process.stdout, self._process.stderr]
        self._open = [pipe.fileno() for pipe in self._pipes]
        self._output = output
        self._pause = ScriptPause(request.stop_rule, self._read_rows)
        self._progress, self._rows_reported = ProgressTimer(self._command.score), 0

    def is_loading(self) -> bool:
        return False

    def wait(self, seconds: float) -> list[RunEvent]:
        process, deadline = self._process, time.monotonic() + seconds
        assert process is not None
        while process.poll() is None:
            if paused := self._pause_if_due(has_exited=False):
                return paused
            if time.monotonic() >= deadline:
                return self._report(seconds)
            if self._open:
                self._read_pipes()
            else:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(CHECK_SECONDS)
        self._workspace.stop()
        for descriptor in self._open:
            for printed in processes.drain_output(descriptor):
                self._take(descriptor, printed)
        self.abort()
        if paused := self._pause_if_due(has_exited=True):
            return paused
        if process.returncode != 0:
            advice = templates.suggest_fix(self._command.words, self._parameters, self._output.tail)
            return [RunFailed(f"the script {processes.describe_exit(process.returncode)}{advice}")]
        self._check_config_was_read()
        rows = self._apply_step_option(self._log.read_final_rows())
        scored = score_rows(rows, self._command.score)
        return [
            RunFinished(scored, rows.last, archive_directory(self._directory)),
        ]

    def abort(self) -> None:
        if self._process is not None:
            self._workspace.stop()
            for pipe in self._pipes:
                pipe.close()
        self._process = None

    def close(self) -> None:
        self.abort()
        self.observer.close()
        self._workspace.close()

    def _create_log_reader(self, fields: dict[str, Any]) -> LogReader | TextLogReader:
        """Return the run's reader. A log file that an earlier run has left is hidden from it."""
        copy, score, options = self.observer.copy, self._command.score, self._command.options
        assert copy is not None
        directories = [copy.root, self._directory, self._exchange_directory]
        if options.log_file:
            copy.output_pattern = templates.fill_glob(options.log_file, fields)
            for path in list_files([copy.root]):
                if copy.is_output(str(path)):
                    path.unlink()
        if options.log_file or options.patterns:
            return TextLogReader(score, options, copy.output_pattern, directories)
        return LogReader(score, directories, copy.is_original, self._wandb, options)

    def _check_config_was_read(self) -> None:
        """Raise an InputError if the parameters that only `wandb.config` has were all ignored."""
        self._wandb.read_events()
        omitted = templates.list_omitted_parameters(self._command.words, list(self._parameters))
        if omitted and not any(map(self._wandb.has_read_config, omitted)):
            raise InputError(
                f"the script did not read {omitted[0]} from wandb.config, so "
                + templates.describe_omitted_parameter(omitted[0])
            )

    def _apply_step_option(self, rows: Rows) -> Rows:
        is_numbered = self._command.options.step is False
        return number_score_values(rows, self._command.score) if is_numbered else rows

    def _pause_if_due(self, has_exited: bool) -> list[RunEvent]:
        if (rows := self._pause.find_paused_rows(has_exited)) is None:
            return []
        self.abort()
        return [RunFinished(score_rows(rows, self._command.score), rows.last, None, is_paused=True)]

    def _read_rows(self) -> Rows:
        self._log.read_events(math.inf)
        return self._apply_step_option(self._log.merge_rows())

    def _read_sources(self) -> Iterator[bytes]:
        files = bundle.read_files(self._command.bundle)
        yield from (content for name, content in files.items() if name.endswith(".py"))

    def _read_pipes(self) -> None:
        for descriptor in processes.wait_readable(self._open, CHECK_SECONDS):
            printed = os.read(descriptor, processes.PIPE_BYTES)
            self._take(descriptor, printed)
            if not printed:
                self._open.remove(descriptor)

    def _take(self, descriptor: int, printed: bytes) -> None:
        self._output.add(printed)
        if DEBUG_VARIABLE in self._variables:  # The prompt would pass for the next row's label.
            printed = printed.replace(b"(Pdb) ", b"")
        if descriptor == self._pipes[0].fileno():
            self._log.add_stdout(printed)
        else:
            self._log.add_stderr(printed)

    def _report(self, seconds: float) -> list[RunEvent]:
        self._log.read_events(seconds)
        count = self._log.row_count
        if count == self._rows_reported or not self._progress.is_due():
            return []
        self._rows_reported = count
        rows = self._apply_step_option(self._log.merge_rows())
        return [self._progress.report(rows, rows.last)]

    def _build_search_paths(self) -> dict[str, str]:
        """Return the environment variables by which a script finds modules and programs.

        The copy's modules come first. A shell script's `python` is rlsweep's own, and is observed
        even if the script replaces PYTHONPATH.
        """
        launchers = self._workspace.directory / "bin"
        launchers.mkdir()
        for name in templates.PYTHON_NAMES:
            (launchers / name).write_text(
                f"#!/bin/sh\nexport PYTHONPATH={shlex.quote(STARTUP_DIRECTORY)}"
                f'"${{PYTHONPATH:+:$PYTHONPATH}}"\nexec {shlex.quote(sys.executable)} "$@"\n'
            )
            (launchers / name).chmod(0o755)
        first = {
            "PYTHONPATH": self.observer.import_directories,
            "PATH": [launchers, Path(sys.executable).parent],
        }
        return {
            name: os.pathsep.join(filter(None, [*map(str, directories), os.environ.get(name)]))
            for name, directories in first.items()
        }
