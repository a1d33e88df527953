"""The command `gradbound-status`."""

from collections.abc import Sequence
from pathlib import Path

from gradbound.cli.common import exit_status, parser_for, plain_options, stored_folders

EXAMPLES = """examples:
  gradbound-status
  gradbound-status output_dir=outputs/cpu --all"""


def _show(folder: Path, list_done: bool) -> None:
    from gradbound.store.records import Records

    records = Records(folder)
    finished = dict(records.done.items())
    failed = {name: r for name, r in records.failed.items() if name not in finished}
    known = {*finished, *failed}
    states = {
        "done": [r for r in finished.values() if r["status"] == "done"],
        "diverged": [r for r in finished.values() if r["status"] == "diverged"],
        "failed": list(failed.values()),
        "missing": [r for name, r in records.planned.items() if name not in known],
    }
    print(f"{folder}: " + ", ".join(f"{len(runs)} {state}" for state, runs in states.items()))
    for state, runs in states.items():
        for run in sorted(runs, key=lambda r: r["description"]):
            if list_done or state != "done":
                cause = f": {run['cause']}" if "cause" in run else ""
                print(f"  {state:<8}  {run['description']}{cause}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = parser_for("gradbound-status", "Show done, failed and missing runs.", EXAMPLES)
    parser.add_argument("--all", action="store_true", help="list the done runs too")
    arguments = parser.parse_intermixed_args(argv)

    def command() -> int:
        for folder in stored_folders(plain_options(arguments.overrides, ("output_dir", "profile"))):
            _show(folder, arguments.all)
        return 0

    return exit_status(command)
