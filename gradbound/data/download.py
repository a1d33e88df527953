"""Downloads through torchvision: checked, from any mirror that works, once for all jobs."""

import http.client
import socket
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from gradbound.errors import DataError
from gradbound.store.files import writing

TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Archive:
    urls: Sequence[str]
    md5: str


def _fetch(archive: Archive, folder: Path) -> Path:
    """Download and unpack into `folder`. The MD5 sum rejects error pages and cut-off files."""
    from torchvision.datasets.utils import download_and_extract_archive

    causes = []
    for attempt, url in enumerate(archive.urls):
        unpacked = folder / f"unpacked-{attempt}"
        unpacked.mkdir()
        try:
            download_and_extract_archive(url, folder / str(attempt), unpacked, md5=archive.md5)
            return unpacked
        except (OSError, RuntimeError, http.client.HTTPException) as error:
            causes.append(f"{url}: {error}")
    raise ConnectionError("; ".join(causes))


def ensure_files(
    wanted: Sequence[Path], root: Path, archives: Callable[[], Sequence[Archive]]
) -> None:
    """Make sure that the `wanted` files exist, by unpacking the archives into `root`."""
    if all(path.exists() for path in wanted):
        return
    lock = root / ".download.lock"
    with writing(lock), FileLock(lock):
        if all(path.exists() for path in wanted):
            return
        previous_timeout = socket.getdefaulttimeout()
        socket.setdefaulttimeout(TIMEOUT_SECONDS)
        try:
            for archive in archives():
                with tempfile.TemporaryDirectory(dir=root, prefix=".download-") as folder:
                    _move_files(_fetch(archive, Path(folder)), root)
        except ConnectionError as error:
            missing = ", ".join(path.name for path in wanted if not path.exists())
            raise DataError(
                f"{missing} not found in {wanted[0].parent}, and the download failed ({error}). "
                "Put the files there, or point data_dir or $GRADBOUND_DATA at their folder. "
                "`make demo` (gradbound-reproduce profile=demo) needs no data."
            ) from error
        finally:
            socket.setdefaulttimeout(previous_timeout)


def _move_files(source: Path, target: Path) -> None:
    for path in sorted(source.rglob("*")):
        if path.is_file():
            destination = target / path.relative_to(source)
            destination.parent.mkdir(parents=True, exist_ok=True)
            path.replace(destination)
