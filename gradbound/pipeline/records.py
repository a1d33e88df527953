"""The small JSON files that say which runs are planned, done and failed. No torch."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradbound.files import FORMAT_VERSION, DamagedFileError, check_format, digest, write_atomically

log = logging.getLogger(__name__)
Record = dict[str, Any]


class Shelf:
    """A folder with a checksummed file for each name, so that two folders merge by copying."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.json"

    def write(self, name: str, record: Record) -> None:
        record = json.loads(json.dumps(record))
        content = {"format": FORMAT_VERSION, "sha256": digest(record), "record": record}
        write_atomically(self.path(name), json.dumps(content, separators=(",", ":")) + "\n")

    def read(self, name: str) -> Record | None:
        """None if there is none, or if it is damaged."""
        path = self.path(name)
        try:
            content = json.loads(path.read_bytes())
            check_format(content["format"], path)
            if content["sha256"] != digest(content["record"]):
                raise ValueError("its checksum differs")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError, DamagedFileError) as error:
            log.warning("%s is damaged (%s); its command will compute it again.", path, error)
            return None
        return dict(content["record"])

    def remove(self, name: str) -> None:
        if self.path(name).exists():
            self.path(name).unlink(missing_ok=True)

    def items(self) -> Iterator[tuple[str, Record]]:
        for path in sorted(self.folder.glob("[!.]*.json")):
            if (record := self.read(path.stem)) is not None:
                yield path.stem, record


class Records:
    def __init__(self, output_dir: Path) -> None:
        self.planned = Shelf(output_dir / "planned")
        self.done = Shelf(output_dir / "runs")
        self.failed = Shelf(output_dir / "failures")
