"""A model as its settings describe it: checked, built and fingerprinted."""

import hashlib
import pickle
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gradbound.checks import COUNT, FLAG, TEXT, Rule, list_of, whole
from gradbound.errors import GradboundError, ModelError
from gradbound.store.files import digest
from gradbound.targets import check_arguments, instantiate, locate, source_digest

BUILT_IN = "gradbound.models."
LIBRARIES = ("torch", "torchvision", "gradbound", "builtins")
RULES: dict[str, Rule] = {
    "depth": whole(1, 5),
    "parameters": COUNT,
    "width": COUNT,
    "hidden": COUNT,
    "skip": FLAG,
    "batchnorm": FLAG,
    "layers": Rule("one of 11, 13, 16, 19", lambda value: value in (11, 13, 16, 19), int),
    "channels": list_of(COUNT),
    "kernel_size": Rule("an odd number", lambda value: COUNT.accepts(value) and value % 2, int),
    "padded": FLAG,
    "repeats": COUNT,
}


@dataclass(frozen=True)
class ModelSpec:
    name: str
    arguments: dict[str, Any]
    weights: str | None = None

    @classmethod
    def from_mapping(cls, values: dict[str, Any]) -> "ModelSpec":
        arguments = dict(values)
        target = TEXT.check("model._target_", arguments.get("_target_"))
        name, weights = str(arguments.pop("name", target)), arguments.pop("weights", None)
        check_arguments(arguments, "model", ("input_shape", "num_classes"))
        if target.startswith(BUILT_IN):
            rules = RULES | ({"hidden": list_of(COUNT)} if target.endswith("convnet") else {})
            arguments = {
                key: rules[key].check(f"model.{key}", value) if key in rules else value
                for key, value in arguments.items()
                if (key, value) != ("width", None)
            }
        if weights is not None:
            weights = str(Path(TEXT.check("model.weights", weights)).expanduser().absolute())
        return cls(name, arguments, weights)

    @property
    def built_in(self) -> bool:
        return bool(self.arguments["_target_"].startswith(BUILT_IN))

    def build(self, input_shape: Sequence[int], num_classes: int) -> nn.Module:
        """A newly initialised model, by torch's global generator, without `weights`."""
        offered = {"input_shape": tuple(input_shape), "num_classes": num_classes}
        taken = {key: offered[key] for key in check_arguments(self.arguments, "model", offered)}
        try:
            model = instantiate(self.arguments | taken, "model")
        except GradboundError:
            raise
        except Exception as error:  # The user's code can raise anything.
            raise ModelError(
                f"Building {self.arguments['_target_']} failed: {type(error).__name__}: {error}"
            ) from error
        if not isinstance(model, nn.Module):
            raise ModelError(f"{self.arguments['_target_']} gives no nn.Module.")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            with torch.no_grad():
                model.eval()(torch.zeros(2, *input_shape))
        # The user's forward method may call view(), which channels-last would break.
        return model.to(memory_format=torch.channels_last) if self.built_in else model  # type: ignore

    def load_weights(self, model: nn.Module) -> None:
        if self.weights is None:
            return
        try:
            if self.weights.endswith(".safetensors"):
                safetensors.torch.load_model(model, self.weights)
            else:
                model.load_state_dict(torch.load(self.weights, "cpu", weights_only=True))
        except pickle.UnpicklingError as error:
            raise ModelError(
                f"{self.weights} is not a plain state dict, and other pickles are not loaded. "
                "Save model.state_dict(), or use safetensors."
            ) from error
        except (OSError, EOFError, RuntimeError, TypeError, safetensors.SafetensorError) as error:
            raise ModelError(f"Cannot load {self.weights} into the model: {error}") from error

    def identity(self, input_shape: Sequence[int], num_classes: int) -> dict[str, Any]:
        """Built-in models change only with a stage's version; the user's are fingerprinted."""
        identity = dict(self.arguments)
        if not self.built_in:
            target = locate(self.arguments["_target_"], "model")
            model = self.build(input_shape, num_classes)
            identity["fingerprint"] = _fingerprint(model, target, input_shape)
        if self.weights is not None:
            self.load_weights(self.build(input_shape, num_classes))
            with Path(self.weights).open("rb") as file:
                identity["weights"] = hashlib.file_digest(file, "sha256").hexdigest()
        return identity


class _Calls(TorchFunctionMode):
    """The torch functions that a pass calls, with their plain arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        values = (*args, *(kwargs or {}).values())
        plain = [value for value in values if isinstance(value, int | float | str)]
        self.seen.append(f"{getattr(func, '__name__', '')}{plain}")
        return func(*args, **(kwargs or {}))


def _fingerprint(model: nn.Module, target: Any, input_shape: Sequence[int]) -> str:
    """Source files, layers and shapes, and a trace that catches helpers in other files."""
    classes = {base for module in model.modules() for base in type(module).__mro__}
    own = [
        c for c in (target, *classes) if getattr(c, "__module__", "").split(".")[0] not in LIBRARIES
    ]
    x = torch.zeros(2, *input_shape)
    try:
        with torch.no_grad(), _Calls() as calls:
            model.eval()(x)
    except Exception as error:  # The user's code can raise anything.
        raise ModelError(
            f"The model fails on a batch of shape {tuple(x.shape)}: {type(error).__name__}: {error}"
        ) from error
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    layers = re.sub(r"0x[0-9a-f]+", "", repr(model))
    return digest([sorted({source_digest(c) or "" for c in own}), layers, shapes, calls.seen])[:20]
