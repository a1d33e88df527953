"""A Griffe extension: the API reference shows each default's value, not where it is written."""

import inspect
from pkgutil import resolve_name
from typing import Any

import griffe


class DefaultValues(griffe.Extension):
    """The public functions take their defaults from conf/, which only an import can read."""

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        """Replace each default's expression by its value."""
        if func.path.startswith("gradbound.api.") and func.parent and func.parent.is_module:
            actual = inspect.signature(resolve_name(func.path)).parameters
            for parameter in func.parameters:
                if isinstance(parameter.default, griffe.Expr):
                    parameter.default = repr(actual[parameter.name].default)
