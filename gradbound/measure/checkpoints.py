"""A folder of the user's checkpoints, and the table of their settings beside them."""

import glob
import hashlib
import inspect
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradbound.data.numerals import TRUTH_VALUES, decimal_mark, is_ambiguous, to_number
from gradbound.errors import DataError
from gradbound.measure.catalogue import MEASURES

TABLE = "checkpoints.csv"
SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar")
MOST_TABLE_BYTES = 2**28
# The table of nets has columns of these names.
SCORES = ("gap", "fitted", "train_error", "train_loss")
MEASURED = ("m", *SCORES, "test_examples", "not_applicable", *MEASURES)
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Checkpoint:
    """`name` is its path within the folder. `settings` are the further cells of its row."""

    path: Path
    name: str
    initial: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    def arguments_of(self, build: Callable[..., Any]) -> dict[str, Any]:
        """Pick the settings that the model's constructor takes by name."""
        taken = inspect.signature(build).parameters
        return {k: v for k, v in self.settings.items() if k in taken and v is not None}


def _is_pattern(text: str) -> bool:
    return bool(re.search(r"[*?[]", text))


def names_several(text: str) -> bool:
    """Tell a folder or a pattern from one file, whose name may hold any character."""
    path = Path(text).expanduser()
    return path.is_dir() or (_is_pattern(text) and not path.exists())


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _listed(paths: Paths) -> tuple[Path, list[Path]]:
    """Return the folder that may hold the table, and the files."""
    if not isinstance(paths, str | os.PathLike):
        files = list(map(_absolute, paths))
        return Path(os.path.commonpath([file.parent for file in files] or [Path()])), files
    if (path := _absolute(paths)).is_dir():
        return path, [file for file in path.iterdir() if file.suffix.lower() in SUFFIXES]
    if path.exists():
        return path.parent, [path]
    folder = next(parent for parent in path.parents if parent.is_dir())
    found = glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
    return folder, [folder / name for name in found if (folder / name).is_file()]


def _values(texts: list[str], mark: str | None, where: str) -> list[Any]:
    """Read a column as numbers or flags if all its cells are. An empty cell is None."""
    filled = [text for text in texts if text]
    if all(text.lower() in TRUTH_VALUES for text in filled):
        return [text.lower() == "true" if text else None for text in texts]
    numbers = {text: to_number(text, mark or ".") for text in filled}
    if not all(map(math.isfinite, numbers.values())):
        return [text or None for text in texts]
    if unclear := [text for text in filled if is_ambiguous(text) and not mark]:
        raise DataError(f"{where} has {unclear[0]}, which may have decimals or thousands.")
    is_whole = all(number.is_integer() for number in numbers.values())
    return [(int if is_whole else float)(numbers[text]) if text else None for text in texts]


def _rows(path: Path) -> dict[Path, dict[str, Any]]:
    from gradbound.data.table import PANDAS_INDEX, read_table

    try:
        table = read_table(path, "file", None, "utf-8-sig", MOST_TABLE_BYTES)
    except DataError as error:
        # The settings of a data set are no remedy here.
        raise DataError(re.sub(r"(, or set| Correct) dataset\..*", "", str(error))) from error
    codes, texts = table.distinct()
    if taken := [name for name in table.names if name in MEASURED or table.names.count(name) > 1]:
        raise DataError(f"{path} has a column {taken[0]!r} that the results have too. Rename it.")
    mark, columns = decimal_mark(texts) or ("." if table.separator == "," else None), {}
    for name, column in zip(table.names, codes.T, strict=True):
        cells, is_path = [texts[code] for code in column], name in ("file", "initial")
        paths = [cell and _absolute(path.parent / cell.replace("\\", "/")) for cell in cells]
        columns[name] = paths if is_path else _values(cells, mark, f"The column {name!r} of {path}")
    columns.pop(PANDAS_INDEX, None)
    files = columns.pop("file")
    if len(set(files)) < len(files) or not all(files):
        raise DataError(f"Each row of {path} must name a file of its own.")
    return {file: {k: cells[i] for k, cells in columns.items()} for i, file in enumerate(files)}


def _natural_order(path: Path) -> list[tuple[str, int]]:
    return [(text, int(digits or 0)) for text, digits in re.findall(r"(\D*)(\d*)", str(path))]


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error


def find_checkpoints(paths: Paths) -> list[Checkpoint]:
    """List a folder, a pattern or the given files, without initial weights and exact copies."""
    folder, files = _listed(paths)
    rows = _rows(folder / TABLE) if (folder / TABLE).is_file() else {}
    if isinstance(paths, str | os.PathLike) and _absolute(paths) == folder:
        files += rows
    others = {folder / TABLE, *(row.get("initial") for row in rows.values())} - rows.keys()
    visible = itertools.filterfalse(lambda file: file.name.startswith("."), set(files) - others)
    if not (files := sorted(visible, key=_natural_order)):
        raise DataError(
            f"There is no checkpoint in {paths}. Those of a folder end in {', '.join(SUFFIXES)}."
        )
    if rows and (unlisted := [file for file in files if file not in rows]):
        raise DataError(
            f"{folder / TABLE} has no row for {unlisted[0].relative_to(folder)}. Its paths start "
            "at its own folder, and a file of initial weights must stand in its column `initial`."
        )
    found: dict[bytes, Checkpoint] = {}
    for file in files:
        settings = dict(rows.get(file, {}))
        initial = settings.pop("initial", None) or None
        name = file.relative_to(folder).as_posix()
        found.setdefault(_content(file), Checkpoint(file, name, initial, settings))
    return list(found.values())
