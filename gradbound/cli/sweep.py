"""A whole command: check every setting, print the plan, run what is missing, list what failed."""

import sys
from collections import defaultdict
from pathlib import Path

import yaml

from gradbound.config.composer import Composer
from gradbound.config.expand import Expander
from gradbound.config.overrides import parse_command_line
from gradbound.pipeline.inputs import CommandCache
from gradbound.pipeline.launch import Launcher
from gradbound.pipeline.plan import Failure, make_plan
from gradbound.report.terminal import format_record
from gradbound.store.records import Records

# An experiment with more runs than this is read from its report.
MOST_RUNS_PRINTED = 40


def _list_failures(failures: list[Failure], title: str) -> None:
    by_cause = defaultdict(list)
    for failure in failures:
        by_cause[failure.cause].append(failure.description)
    print(f"\n{len(failures)} runs {title}:", file=sys.stderr)
    for cause, runs in by_cause.items():
        more = (
            [f"… and {len(runs) - 10} more; gradbound-status lists all"] if len(runs) > 10 else []
        )
        print("\n".join(f"  {run}" for run in [*runs[:10], *more]), file=sys.stderr)
        print(f"    error: {cause}", file=sys.stderr)


def sweep(
    arguments: list[str],
    config_dir: Path | None,
    multirun: bool,
    reproduce: bool = False,
    only: str | None = None,
) -> tuple[int, list[Path]]:
    """The exit status and the output folders. `only` is "config" or "plan" to stop after that."""
    # A console script does not import from the current folder, where the user's model lives.
    sys.path += [str(p) for p in (Path.cwd(), config_dir) if p and str(p) not in sys.path]
    with Composer.open(config_dir) as composer:
        if reproduce:
            defaults = composer.file("reproduce").items()
            arguments = [f"{key}={','.join(values)}" for key, values in defaults] + arguments
        command = parse_command_line(arguments, composer, multirun)
        launcher = Launcher(command.for_hydra, config_dir)
        runs = Expander(composer, command, launcher.is_remote).runs()
        if only == "config":
            configs = [{**run.config(), "device": run.device} for run in runs]
            print(yaml.safe_dump_all(configs, sort_keys=False, allow_unicode=True))
            return 0, []
        cache = CommandCache()
        plan = make_plan(runs, cache, remember=only is None)
        print(plan, flush=True)
        if plan.failures and plan.to_do and not only:
            _list_failures(plan.failures, "cannot start, and the others go on")
        failures = list(plan.failures)
        if not only:
            show = len(runs) <= MOST_RUNS_PRINTED or not runs[0].labels.experiment
            for run, record in plan.stored if show else []:
                print(format_record(record, run.output_dir))
            failures += launcher.run(plan.jobs(), cache, show)
            for task in plan.to_do if show and not launcher.is_in_process else []:
                if finished := Records(task.run.output_dir).done.read(task.record_name):
                    print(format_record(finished, task.run.output_dir))
    if failures:
        _list_failures(failures, "failed")
    return int(bool(failures)), [] if only else sorted({run.output_dir for run in runs})
