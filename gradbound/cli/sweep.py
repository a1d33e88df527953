"""A whole command: check every setting, print the plan, run what is missing, list what failed."""

import contextlib
import logging
import sys
from pathlib import Path

import torch

from gradbound.cli.hydra_output import record_command, with_record_folder
from gradbound.cli.machine import is_remote, launcher_kind, launcher_settings
from gradbound.cli.progress import JobLines, format_plan, list_failures
from gradbound.cli.terminal import format_record
from gradbound.config.expand import Config, Expander
from gradbound.config.own_files import OwnFiles
from gradbound.errors import SettingError
from gradbound.pipeline.inputs import CommandCache
from gradbound.pipeline.launch import Launcher
from gradbound.pipeline.plan import Failure, Finished, Plan, Started, make_plan
from gradbound.pipeline.resolve import runs_from

log = logging.getLogger(__name__)

# An experiment with more runs than this is read from its report.
MOST_RUNS_PRINTED = 40


def _print(finished: Finished) -> None:
    task = finished.task
    print(format_record(finished.record, task.description, task.run.output_dir), flush=True)


def _carry_out(
    plan: Plan, launcher: Launcher, cache: CommandCache, logs: Path, show: bool
) -> list[Failure]:
    for finished in plan.stored if show else []:
        _print(finished)
    jobs, failures = plan.jobs(), []
    workers = launcher.workers(jobs)
    if jobs and launcher.is_plugin:
        print(f"Launching {len(jobs)} jobs with {launcher.kind}; logs in {logs}", flush=True)
    elif workers > 1:
        print(f"Running {workers} jobs at once, the longest first.", flush=True)
    lines = JobLines(jobs, one_at_a_time=workers == 1)
    with contextlib.closing(launcher.run(jobs, cache, logs)) as events:
        for event in events:
            if isinstance(event, Started):
                lines.show(event)
            elif isinstance(event, Failure):
                failures.append(event)
            elif show or event.record["status"] != "done":
                _print(event)
    return failures


def run_sweep(expander: Expander, configs: list[Config], plan_only: bool) -> tuple[int, list[Path]]:
    """The exit status and the output folders. `configs` were expanded before torch was asked."""
    composer, remote = expander.composer, is_remote(expander.composer)
    # A console script does not import from the current folder, where the user's model lives.
    sys.path += [str(p) for p in (Path.cwd(), *composer.files.folders) if str(p) not in sys.path]
    if not expander.names_profile:
        has_gpu = remote or torch.cuda.is_available()
        log.info(
            "profile=paper (the full protocol)" if has_gpu else "profile=cpu (no CUDA device found)"
        )
        configs = expander.configs("paper") if has_gpu else configs
    for note in expander.notes:
        log.info(note)
    runs = [run for config in configs for run in runs_from(expander.resolved(config), remote)]
    if not runs:
        raise SettingError("Nothing to run: every stage is none.")
    whole = with_record_folder(expander, configs[0], runs[0].output_dir)
    launcher = Launcher(launcher_kind(composer), launcher_settings(composer, whole))
    cache = CommandCache()
    plan = make_plan(runs, cache, remember=not plan_only)
    print(format_plan(plan), flush=True)
    failures = list(plan.failures)
    if not plan_only:
        record_command(whole, configs)
        if failures and plan.to_do:
            list_failures(failures, "cannot start, and the others go on")
        show = len(runs) <= MOST_RUNS_PRINTED or not runs[0].labels.experiment
        failures += _carry_out(plan, launcher, cache, Path(whole.hydra.sweep.dir).absolute(), show)
    if failures:
        list_failures(failures, "failed")
    return int(bool(failures)), [] if plan_only else sorted({run.output_dir for run in runs})


def sweep(overrides: list[str], files: OwnFiles | None, multirun: bool) -> tuple[int, list[Path]]:
    """The same from a list of overrides, with errors raised and the logging left as it is."""
    expander = Expander(overrides, files, multirun)
    return run_sweep(expander, expander.configs("cpu"), plan_only=False)
