"""Any column of results.csv as a table of means over seeds, with settings as rows and columns."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from gradbound.bounds.kinds import CERTIFICATE
from gradbound.bounds.risk import rounded_up
from gradbound.errors import SettingError
from gradbound.report.captions import caveats
from gradbound.report.runs import Settings, StoredRuns
from gradbound.report.selection import Entry, Selection, described, select, shown_value, sort_key
from gradbound.report.table import Table, Value
from gradbound.report.text import file_stem, listing


def _number(entry: Entry, column: str) -> Value:
    """One certificate must not be shown rounded down."""
    (first, *rest), is_bound = entry.rows, column == "value"
    if is_bound and not rest and first.get("kind") == CERTIFICATE:
        return rounded_up(first[column])
    return entry.spread(column)


def _caption(found: Selection, column: str, keep: dict[str, str]) -> str:
    kind = f" ({listing(found.kinds)})" if found.kinds else ""
    kept = f" at {', '.join(f'{key}={value}' for key, value in keep.items())}" if keep else ""
    sentences = [f"{column}{kind}{kept}."]
    if others := [key for key in found.others if key != "kind"]:
        sentences.append(f"The runs also differ in {listing(others)}, so the rows name that too.")
    if CERTIFICATE in found.kinds and any(len(entry.rows) > 1 for entry in found.entries):
        sentences.append("A mean of certificates is no certificate.")
    counts = [len(entry.rows) for entry in found.entries]
    return " ".join([*sentences, caveats(found.groups, seeds=counts)])


def sweep_table(
    output_dir: Path, column: str, rows: Sequence[str], columns: Sequence[str], keep: dict[str, str]
) -> Table:
    """Mean ± std of `column` over seeds. Any other setting that differs becomes a row heading."""
    axes = [*rows, *columns]
    if len(set(axes)) < len(axes):
        raise SettingError(f"rows and columns name a setting twice: {', '.join(axes)}.")
    found = select(StoredRuns(output_dir), column, axes, keep)

    def row_of(entry: Entry) -> list[object]:
        return [*(entry.at[key] for key in rows), *entry.others.values()]

    def column_of(entry: Entry) -> Settings:
        return {key: entry.at[key] for key in columns}

    # A bound can put its own value in the column of a setting, as it does with `loss`.
    headings = [*rows, *(f"{key} (setting)" if key in axes else key for key in found.others)]
    by_column = sorted(found.entries, key=lambda entry: sort_key(column_of(entry).values()))
    titles = {repr(column_of(e)): described(column_of(e)) or column for e in by_column}
    lines: dict[tuple[object, ...], dict[str, Value]] = defaultdict(dict)
    for entry in sorted(found.entries, key=lambda entry: sort_key(row_of(entry))):
        lines[tuple(row_of(entry))][repr(column_of(entry))] = _number(entry, column)
    body: list[list[Value]] = [
        [*map(shown_value, headings, values), *map(cells.get, titles)]
        for values, cells in lines.items()
    ]
    name = file_stem("_by_".join([f"table_{column}", *axes]))
    return Table(name, column, _caption(found, column, keep), [*headings, *titles.values()], body)
