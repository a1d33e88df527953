"""Expensive stages, stored under a hash of just what they depend on (docs/store.md)."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from gradbound.pipeline.provenance import provenance
from gradbound.store.files import (
    Artifact,
    DamagedFileError,
    digest,
    load_artifact,
    save_artifact,
    writing,
)

log = logging.getLogger(__name__)

# Raise a version whenever the stage's numbers change; tests/pipeline/test_versions.py notices.
STAGE_VERSIONS = {
    "train": 1,
    "track": 1,
    "prior": 1,
    "isotropic": 1,
    "dziugaite_roy": 1,
    "gradient": 1,
    "certificate": 1,
}


@dataclass(frozen=True)
class Stage:
    name: str
    inputs: dict[str, Any]

    @cached_property
    def key(self) -> str:
        return digest([self.name, STAGE_VERSIONS[self.name], self.inputs])[:20]


class Store:
    def __init__(self, output_dir: Path, device: str = "cpu") -> None:
        self.root = output_dir / "store"
        self.device = device

    def path(self, stage: Stage) -> Path:
        return self.root / stage.name / f"{stage.key}.safetensors"

    def checkpoint_path(self, stage: Stage) -> Path:
        return self.root / "checkpoints" / f"{stage.key}.safetensors"

    def momentum_path(self, stage: Stage) -> Path:
        return self.root / "momentum" / f"{stage.key}.safetensors"

    def load(self, stage: Stage) -> Artifact | None:
        return load_if_whole(self.path(stage))

    def get(self, stage: Stage, compute: Callable[[], Artifact]) -> Artifact:
        """The stored result, computed first if need be."""
        (stored,) = self.ensure([stage], lambda _: [compute()])
        return stored or load_artifact(self.path(stage))

    def ensure(
        self, stages: Sequence[Stage], compute: Callable[[list[int]], Sequence[Artifact]]
    ) -> list[Artifact | None]:
        """Compute the stages not yet stored, together: `compute` gets their positions.

        Returns what was stored already.
        """
        with self._locked(stages):
            stored = [self.load(stage) for stage in stages]
            missing = [i for i, artifact in enumerate(stored) if artifact is None]
            if not missing:
                return stored
            start = time.perf_counter()
            artifacts = compute(missing)
            seconds = (time.perf_counter() - start) / len(missing)
            for position, artifact in zip(missing, artifacts, strict=True):
                stage = stages[position]
                origin = {
                    "stage": stage.name,
                    "version": STAGE_VERSIONS[stage.name],
                    "inputs": stage.inputs,
                    "seconds": seconds,
                    **provenance(self.device),
                }
                info = artifact.info | {"origin": origin}
                save_artifact(self.path(stage), Artifact(artifact.arrays, info))
                self.checkpoint_path(stage).unlink(missing_ok=True)
        return stored

    @contextlib.contextmanager
    def _locked(self, stages: Sequence[Stage]) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            # Everyone locks in the same order, so jobs with overlapping stages cannot deadlock.
            for key in sorted({stage.key for stage in stages}):
                path = self.root / "locks" / f"{key}.lock"
                with writing(path):
                    held.enter_context(FileLock(path))
            yield


def load_if_whole(path: Path) -> Artifact | None:
    if not path.exists():
        return None
    try:
        return load_artifact(path)
    except DamagedFileError as error:
        log.warning("%s; it will be computed again.", error)
        return None
