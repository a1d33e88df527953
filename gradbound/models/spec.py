"""A model as its settings describe it: checked and built."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from gradbound.checks import COUNT, FLAG, FRACTION, TEXT, Rule, list_of, whole
from gradbound.errors import ModelError, user_code
from gradbound.models.parts import ACTIVATION
from gradbound.targets import check_arguments, instantiate, locate

BUILT_IN = "gradbound.models."
# 8 GB of weights. The widest nets in use stay far below.
MOST_PARAMETERS, WIDTH = 2_000_000_000, whole(1, 1_000_000)
# The modules whose nets have a size that the settings can raise without limit.
SCALABLE = [BUILT_IN + name for name in ("budgeted", "cifar_nets", "fixup", "resnet", "small")]
RULES: dict[str, Rule] = {
    "depth": whole(1, 5),
    "activation": ACTIVATION,
    "dropout": FRACTION,
    "parameters": whole(1, MOST_PARAMETERS),
    "width": WIDTH,
    "hidden": WIDTH,
    "skip": FLAG,
    "batchnorm": FLAG,
    "layers": Rule("one of 11, 13, 16, 19", lambda value: value in (11, 13, 16, 19), int),
    "channels": list_of(WIDTH),
    "kernel_size": Rule("an odd number", lambda value: COUNT.accepts(value) and value % 2, int),
    "padded": FLAG,
    "pooled": FLAG,
    "mirror": FLAG,
    "repeats": whole(1, 100),
    "blocks": whole(1, 100),
    "stride": whole(1, 2),
}


@contextlib.contextmanager
def other_generators_seeded() -> Iterator[None]:
    """Python's and NumPy's global generators follow torch's seed, and are then put back."""
    states = random.getstate(), np.random.get_state()
    random.seed(torch.initial_seed())
    np.random.seed(torch.initial_seed() % 2**32)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@dataclass(frozen=True)
class ModelSpec:
    """`arguments` hold `_target_` and what it is called with. `weights` is a checkpoint's path."""

    name: str
    arguments: dict[str, Any]
    weights: str | None = None

    @classmethod
    def from_mapping(cls, values: dict[str, Any]) -> "ModelSpec":
        """Check the keys of the `model` group, and make the spec from them."""
        arguments = dict(values)
        target = TEXT.check("model._target_", arguments.get("_target_"))
        name, weights = str(arguments.pop("name", target)), arguments.pop("weights", None)
        check_arguments(arguments, "model", ("input_shape", "num_classes"))
        if target.startswith(BUILT_IN):
            rules = RULES | ({"hidden": list_of(WIDTH)} if target.endswith("convnet") else {})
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
        """It is one of ours, unless its backbone comes from "local-dir:…" or "hf-hub:…"."""
        borrowed = ":" in str(self.arguments.get("backbone"))
        return bool(self.arguments["_target_"].startswith(BUILT_IN)) and not borrowed

    def keyed(self) -> dict[str, Any]:
        """Return the arguments as they enter a key, without those that change no earlier net."""
        unkeyed: list[tuple[str, object]] = []
        if self.built_in:
            unkeyed += [("activation", "relu"), ("dropout", 0.0)]
        if self.arguments["_target_"] == f"{BUILT_IN}convnet":
            unkeyed += [("pooled", False), ("mirror", False)]
        return {key: value for key, value in self.arguments.items() if (key, value) not in unkeyed}

    @contextlib.contextmanager
    def _building(self, input_shape: Sequence[int], num_classes: int) -> Iterator[dict[str, Any]]:
        """Yield the arguments that the data supplies, and name the target if it fails."""
        offered = {"input_shape": tuple(input_shape), "num_classes": num_classes}
        taken = {key: offered[key] for key in check_arguments(self.arguments, "model", offered)}
        with user_code(ModelError, f"Building {self.arguments['_target_']} failed"):
            yield taken

    def refuse_oversized(self, input_shape: Sequence[int], num_classes: int) -> None:
        """Raise for a built-in net with too many parameters, without taking their memory."""
        named = dict(self.arguments)
        target = locate(named.pop("_target_"), "model")
        if not self.built_in or target.__module__ not in SCALABLE:
            return
        # The meta device takes no memory and no random number.
        with self._building(input_shape, num_classes) as taken, torch.device("meta"):
            model = target(**named, **taken)
        if (count := sum(parameter.numel() for parameter in model.parameters())) > MOST_PARAMETERS:
            raise ModelError(
                f"This model would have {count:,} parameters, and the limit is "
                f"{MOST_PARAMETERS:,}. Make it narrower."
            )

    def build(self, input_shape: Sequence[int], num_classes: int) -> nn.Module:
        """Build the model with torch's global generator, and leave `weights` unloaded."""
        self.refuse_oversized(input_shape, num_classes)
        with self._building(input_shape, num_classes) as taken, other_generators_seeded():
            model = instantiate(self.arguments, "model", **taken)
        if not isinstance(model, nn.Module):
            raise ModelError(f"{self.arguments['_target_']} gives no nn.Module.")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            with torch.no_grad():
                model.eval()
                model(torch.zeros(2, *input_shape))
        # The user's forward method may call view(), which channels-last would break.
        return model.to(memory_format=torch.channels_last) if self.built_in else model  # type: ignore
