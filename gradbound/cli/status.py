"""The command `gradbound-status`."""

from collections.abc import Sequence
from pathlib import Path

from gradbound.cli.common import exit_status, parser_for, plain_options, stored_folders

EXAMPLES = """examples:
  gradbound-status
  gradbound-status output_dir=outputs/cpu --all"""


def _show(folder: Path, list_done: bool) -> None:
    from gradbound.config.differences import told_apart
    from gradbound.store.records import Records

    records = Records(folder)
    finished = dict(records.done.items())
    failed = {name: run for name, run in records.failed.items() if name not in finished}
    known = dict(records.planned.items()) | finished
    headings = [(r["description"], r["labels"]["profile"], r["config"]) for r in known.values()]
    # A run whose data or model could not be loaded was never planned.
    lines = {name: run["description"] for name, run in failed.items()}
    lines |= dict(zip(known, told_apart(headings), strict=True))
    states = {
        "done": [lines[name] for name, run in finished.items() if run["status"] == "done"],
        "diverged": [lines[name] for name, run in finished.items() if run["status"] == "diverged"],
        "failed": [f"{lines[name]}: {run['cause']}" for name, run in failed.items()],
        "missing": [lines[name] for name in known.keys() - finished.keys() - failed.keys()],
    }
    print(f"{folder}: " + ", ".join(f"{len(runs)} {state}" for state, runs in states.items()))
    for state, runs in states.items():
        for line in sorted(runs) if list_done or state != "done" else []:
            print(f"  {state:<8}  {line}")


def main(argv: Sequence[str] | None = None) -> int:
    """The command `gradbound-status`."""
    parser = parser_for("gradbound-status", "Show done, failed and missing runs.", EXAMPLES)
    parser.add_argument("--all", action="store_true", help="list the done runs too")
    arguments = parser.parse_intermixed_args(argv)

    def command() -> int:
        for folder in stored_folders(plain_options(arguments.overrides, ("output_dir", "profile"))):
            _show(folder, arguments.all)
        return 0

    return exit_status(command)
