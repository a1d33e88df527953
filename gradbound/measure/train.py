"""SGD as in the paper's appendix D, resumable from the last whole epoch."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradbound.config.settings import TrainSettings
from gradbound.fast import prepare, prepare_step
from gradbound.measure.examples import Examples
from gradbound.measure.losses import LOSSES, Loss
from gradbound.measure.runtime import (
    eval_mode,
    full_precision,
    seeded,
    to_arrays,
    to_tensors,
    torch_generator,
)
from gradbound.progress import progress
from gradbound.store.files import Artifact

# A ResNet18's checkpoint is 90 MB, and a GPU finishes its epoch in seconds.
CHECKPOINT_SECONDS = 60.0


@dataclass(frozen=True)
class Score:
    loss: float
    accuracy: float


@torch.no_grad()
def evaluate(model: nn.Module, examples: Examples, loss: Loss) -> Score:
    totals = torch.zeros(2, dtype=torch.float64, device=examples.x.device)
    with eval_mode(model), full_precision():
        network = prepare(model, "losses", len(examples))
        for chunk in examples.chunks(examples.chunk_size):
            logits = network(chunk.x).double()
            totals[0] += loss(logits, chunk.y).sum()
            totals[1] += (logits.argmax(1) == chunk.y).sum()
    return Score(*(totals / len(examples)).tolist())


def _snapshot(model: nn.Module, optimiser: torch.optim.SGD, history: list[float]) -> Artifact:
    momentum = {
        name: buffer
        for name, parameter in model.named_parameters()
        if (buffer := optimiser.state[parameter].get("momentum_buffer")) is not None
    }
    arrays = to_arrays(model.state_dict(), "model/") | to_arrays(momentum, "momentum/")
    return Artifact(arrays, {"history": history})


def _restore(model: nn.Module, optimiser: torch.optim.SGD, checkpoint: Artifact) -> list[float]:
    model.load_state_dict(to_tensors(checkpoint.arrays, "model/"))
    parameters = dict(model.named_parameters())
    for name, buffer in to_tensors(checkpoint.arrays, "momentum/").items():
        parameter = parameters[name]
        optimiser.state[parameter]["momentum_buffer"] = torch.empty_like(parameter).copy_(buffer)
    return list(checkpoint.info["history"])


def train(
    model: nn.Module,
    examples: Examples,
    loss: Loss,
    settings: TrainSettings,
    seed: int,
    resume_from: Artifact | None = None,
    save_checkpoint: Callable[[Artifact], None] | None = None,
    observe: Callable[[int], None] = lambda epochs_done: None,
) -> list[float]:
    """Train in place and return each epoch's mean loss. Stops after an epoch that diverges.

    `observe` is called before the first step and after each epoch. `save_checkpoint` is called
    after the last epoch, and after any other that ends long enough after the last checkpoint.
    """
    optimiser = torch.optim.SGD(
        model.parameters(), lr=settings.learning_rate, momentum=settings.momentum, fused=True
    )
    history = _restore(model, optimiser, resume_from) if resume_from else []
    reduced = settings.precision == "bfloat16"
    model.train()
    network = model if reduced else prepare(model, "training", settings.epochs * len(examples))
    device = examples.x.device

    def sgd_step(x: Tensor, y: Tensor) -> Tensor:
        optimiser.zero_grad()
        # A CUDA graph cannot hold autocast's cache.
        with torch.autocast(device.type, torch.bfloat16, enabled=reduced, cache_enabled=False):
            logits = network(x)
        batch_loss = loss(logits.float(), y).mean()
        batch_loss.backward()
        optimiser.step()
        return batch_loss.detach()

    replays = loss in LOSSES.values()
    step = prepare_step(sgd_step, model, settings.batch_size) if replays else sgd_step
    observe(len(history))
    saved_at = time.monotonic()
    for epoch in progress(range(len(history), settings.epochs), "training", "epoch"):
        total = torch.zeros((), dtype=torch.float64, device=device)
        order = torch_generator(seed, "order", epoch)
        with seeded(seed, "dropout", epoch):
            for batch in examples.shuffled_batches(settings.batch_size, order):
                total.add_(step(batch.x, batch.y), alpha=len(batch))
        history.append(total.item() / len(examples))
        if not math.isfinite(history[-1]):
            break
        due = time.monotonic() - saved_at >= CHECKPOINT_SECONDS or len(history) == settings.epochs
        if save_checkpoint and due:
            save_checkpoint(_snapshot(model, optimiser, history))
            saved_at = time.monotonic()
        observe(len(history))
    return history
