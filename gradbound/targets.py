"""The user's own classes and functions, named by `_target_`."""

import hashlib
import inspect
import pkgutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from gradbound.checks import refuse_unknown
from gradbound.errors import SettingError


def locate(target: Any, key: str) -> Callable[..., Any]:
    try:
        found = pkgutil.resolve_name(target)
    except Exception as error:  # Importing the user's module can raise anything.
        raise SettingError(
            f"{key}._target_={target!r} cannot be imported ({type(error).__name__}: {error}). "
            "It must be module.name, in the current folder or on PYTHONPATH."
        ) from error
    if not callable(found):
        raise SettingError(f"{key}._target_={target!r} is not a class or a function.")
    return found


def check_arguments(spec: dict[str, Any], key: str, supplied: Collection[str] = ()) -> list[str]:
    """Refuse missing and unknown arguments. Returns those of `supplied` that the target takes."""
    parameters = inspect.signature(locate(spec["_target_"], key)).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    given = [name for name in spec if name not in ("_target_", "_args_")]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        refuse_unknown(given, [p.name for p in named], f"{key}.")
    for parameter in named[len(spec.get("_args_", ())) :]:
        if parameter.default is parameter.empty and parameter.name not in (*given, *supplied):
            raise SettingError(f"{spec['_target_']} needs {key}.{parameter.name}=…")
    return [p.name for p in named if p.name in supplied and p.name not in given]


def instantiate(spec: Any, key: str) -> Any:
    """Nested `_target_`s, such as a data set's transform, are built first."""
    if isinstance(spec, list | tuple):
        return [instantiate(item, key) for item in spec]
    if not isinstance(spec, dict):
        return spec
    arguments = {k: instantiate(v, f"{key}.{k}") for k, v in spec.items() if k != "_target_"}
    if "_target_" not in spec:
        return arguments
    return locate(spec["_target_"], key)(*arguments.pop("_args_", ()), **arguments)


def source_digest(thing: Any) -> str | None:
    """Of the whole file that defines a class or function, as helpers beside it matter too."""
    try:
        path = inspect.getsourcefile(thing)
        return hashlib.sha256(Path(path).read_bytes()).hexdigest() if path else None
    except (TypeError, OSError):
        return None
