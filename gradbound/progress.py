"""Progress with the time left: a bar on a terminal, a line now and then in a log."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def progress(items: Iterable[Item], description: str, unit: str) -> Iterable[Item]:
    """The items, with a progress bar if they take long."""
    wait = 0.5 if sys.stderr.isatty() else 30
    return tqdm(items, description, unit=unit, leave=False, delay=wait, mininterval=wait)
