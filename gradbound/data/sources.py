"""Every data source by name, with the options that it takes."""

import inspect
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any

from gradbound.checks import (
    COUNT,
    FLAG,
    NULL,
    POSITIVE,
    PROBABILITY,
    SEED,
    TEXT,
    Rule,
    list_of,
    one_of,
    refuse_unknown,
    whole,
)
from gradbound.data.labelled import Reading
from gradbound.data.split import Source

# The source's function has its name, in this module of gradbound.data.
MODULES = {
    "mnist": "idx",
    "mnist_binary": "idx",
    "fashion_mnist": "idx",
    "cifar10": "cifar",
    "cifar100": "cifar",
    "mnist_sample": "builtin",
    "gaussian_mixture": "builtin",
    "npz": "npz",
    "folder": "folder",
    "custom": "custom",
}
READING_KEYS = [field.name for field in fields(Reading)]
RULES: dict[str, Rule] = {
    "test_share": PROBABILITY,
    "split_seed": SEED,
    "stratify": FLAG,
    "max_bytes": COUNT,
    "path": TEXT,
    "channels": one_of("auto", "first", "last"),
    "pixels": FLAG | one_of("auto"),
    "size": COUNT | NULL,
    "classes": whole(2),
    "shape": list_of(COUNT),
    "spread": POSITIVE,
    "std": POSITIVE,
    "train_size": whole(2),
    "test_size": whole(2),
    "data_seed": SEED,
}


def _function(source: str) -> Any:
    module = MODULES[one_of(*MODULES).check("dataset.source", source)]
    return getattr(import_module(f"gradbound.data.{module}"), source)


def check_options(source: str, options: dict[str, Any]) -> dict[str, Any]:
    """A custom Dataset's own arguments pass through as they are."""
    known = [key for key in inspect.signature(_function(source)).parameters if key != "data_dir"]
    if "reading" in known:
        known = [key for key in known if key != "reading"] + READING_KEYS
    if source != "custom":
        refuse_unknown(options, known, "dataset.")
    checked = {
        key: RULES[key].check(f"dataset.{key}", value) if key in known and key in RULES else value
        for key, value in options.items()
    }
    if "path" in known:
        path = TEXT.check("dataset.path", checked.get("path"))
        checked["path"] = str(Path(path).expanduser().absolute())
    return checked


def open_source(source: str, options: dict[str, Any], data_dir: Path) -> Source:
    function, arguments = _function(source), dict(options)
    parameters = inspect.signature(function).parameters
    if "data_dir" in parameters:
        arguments["data_dir"] = data_dir
    if "path" in parameters:
        arguments["path"] = Path(arguments["path"])
    if "reading" in parameters:
        arguments["reading"] = Reading(
            **{k: arguments.pop(k) for k in READING_KEYS if k in options}
        )
    return function(**arguments)
