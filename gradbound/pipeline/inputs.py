"""A run's data and model, loaded when first needed and shared between runs."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

from torch import nn

from gradbound.bounds.catalogue import BOUNDS, BoundFunction
from gradbound.data.sources import open_source
from gradbound.data.split import Source, Split
from gradbound.errors import DataError, ModelError
from gradbound.measure.examples import Examples
from gradbound.measure.losses import LOSSES, Loss
from gradbound.measure.runtime import seeded
from gradbound.pipeline.run import Run
from gradbound.store.files import digest

log = logging.getLogger(__name__)
Value = TypeVar("Value")


class CommandCache:
    """Lasts for one command. It keeps failures too, so that a download is tried only once."""

    def __init__(self) -> None:
        self._kept: dict[str, Any] = {}
        self.on_device: dict[str, Examples] = {}

    def clear(self) -> None:
        self._kept.clear()
        self.on_device.clear()

    def get(self, key: Any, compute: Callable[[], Value]) -> Value:
        name = digest(key)
        if name not in self._kept:
            try:
                self._kept[name] = compute()
            except (DataError, ModelError) as error:
                self._kept[name] = error
        if isinstance(self._kept[name], Exception):
            raise self._kept[name].with_traceback(None)
        return self._kept[name]


class RunInputs:
    def __init__(self, run: Run, cache: CommandCache, device: str = "cpu") -> None:
        self.run, self.cache, self.device = run, cache, device
        self._data_key = [run.dataset.source, run.dataset.options, str(run.data_dir)]

    @property
    def source(self) -> Source:
        def read() -> Source:
            dataset = self.run.dataset
            source = open_source(dataset.source, dataset.options, self.run.data_dir)
            if source.note:
                log.info("dataset %s: %s.", dataset.name, source.note)
            return source

        return self.cache.get(self._data_key, read)

    def split(self, name: str) -> Split:
        return self.cache.get([self._data_key, name], lambda: self.source.split(name))

    @property
    def m(self) -> int:
        """Runs on the prior alone never read the training split, and go by its known size."""
        trains = self.run.train or self.run.posterior
        return len(self.split("train")) if trains else self.source.train_size

    @property
    def loss(self) -> Loss:
        """The function that `loss` names."""
        return LOSSES[self.run.loss]

    @property
    def bounds(self) -> dict[str, BoundFunction]:
        """The functions that `bounds` names."""
        wanted = self.run.bounds or BOUNDS
        return {name: function for name, function in BOUNDS.items() if name in wanted}

    @property
    def _shapes(self) -> tuple[tuple[int, ...], int]:
        return self.split("test").x.shape[1:], self.source.num_classes

    def examples(self, name: str) -> Examples:
        """Standardised by the held-out split, so that no statistic comes from the sample."""
        split, standardise = self.split(name), self.run.dataset.standardise
        key = f"{split.fingerprint} {standardise} {self.device}"
        if key not in self.cache.on_device:
            like = self.split("test") if standardise else None
            self.cache.on_device[key] = Examples.from_split(split, like).to(self.device)
        return self.cache.on_device[key]

    def new_model(self) -> nn.Module:
        """By torch's global generator."""
        return self.run.model.build(*self._shapes).to(self.device)

    def initial_model(self) -> nn.Module:
        with seeded(self.run.seed, "initialisation"):
            return self.new_model()

    def model(self) -> nn.Module:
        """The initial model, with the user's weights if there are any."""
        model = self.initial_model()
        self.run.model.load_weights(model)
        return model

    def model_fact(self, name: str, find: Callable[[], Value]) -> Value:
        with seeded(0, "model fact"):
            return self.cache.get([name, asdict(self.run.model), self._shapes], find)

    def identity(self, *splits: str) -> dict[str, Any]:
        """What every stage depends on: the content of the data, never its name or path."""
        run = self.run
        needed = {*splits, "test"} if run.dataset.standardise else set(splits)
        return {
            "data": {name: self.split(name).fingerprint for name in sorted(needed)},
            "standardise": run.dataset.standardise,
            "classes": self.source.num_classes,
            "model": self.model_fact("identity", lambda: run.model.identity(*self._shapes)),
            "loss": run.loss,
            "seed": run.seed,
        }
