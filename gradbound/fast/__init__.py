"""The entry point to the fast paths (docs/performance.md). Import nothing else from this package.

A caller says what it wants a model for, and gets a faster equivalent, or the model itself where no
fast path applies. GRADBOUND_KERNELS=off turns them all off.
"""

from typing import Literal

from torch import nn
from torch.optim import Optimizer

from gradbound.fast import cuda_graph
from gradbound.fast.accelerate import accelerated, repays_compiling
from gradbound.fast.allocator import keep_freed_memory, return_freed_memory
from gradbound.fast.cnn_sweep import CnnSweep, is_relu_cnn
from gradbound.fast.cuda_graph import Step
from gradbound.fast.fusion import fuse
from gradbound.fast.mlp import mlp_layers
from gradbound.fast.mlp_sgd import MlpSgd, Sgd, is_plain_sgd
from gradbound.fast.mlp_sweep import MlpSweep, dense
from gradbound.fast.native import HAS_AMX
from gradbound.fast.switch import enabled, recording

__all__ = [
    "CnnSweep",
    "MlpSweep",
    "Sgd",
    "Step",
    "Use",
    "dense",
    "keep_freed_memory",
    "prepare",
    "prepare_epoch",
    "prepare_step",
    "prepare_sweep",
    "recording",
    "return_freed_memory",
    "rounds_alike",
]

Use = Literal["losses", "training", "autocast", "probing", "fitting", "penalty"]


def prepare(model: nn.Module, use: Use, examples: int = 0) -> nn.Module:
    """Return a module that computes the model's function from the same parameters and buffers.

    "losses" allows no derivative, "training" and "fitting" one by the weights, "probing" one by
    the inputs, and "penalty" one by the weights of that by the inputs. "autocast" is training in
    bfloat16. "fitting" and "penalty" keep the parameters' names, for `functional_call`. The
    others use more kernels if the module will see enough `examples` to repay compiling them.
    """
    if not enabled() or (use == "autocast" and HAS_AMX):
        return model
    if use in ("fitting", "penalty"):
        return fuse(model, "weights" if use == "fitting" else "twice")
    return accelerated(model, examples, by_inputs=use == "probing")


def rounds_alike(model: nn.Module, examples: int, other_examples: int) -> bool:
    """Tell whether `prepare` takes the same kernels, and so the same rounding, for both counts."""
    alike = repays_compiling(model, examples) == repays_compiling(model, other_examples)
    return alike or not enabled()


def prepare_sweep(model: nn.Module) -> MlpSweep | CnnSweep | None:
    """Prepare to probe a ReLU MLP or CNN at several multiples of its weights. Others give None."""
    if not enabled():
        return None
    if layers := mlp_layers(model):
        return MlpSweep(layers)
    return CnnSweep(model) if is_relu_cnn(model) else None


def prepare_epoch(model: nn.Module, optimiser: Optimizer) -> MlpSgd | None:
    """Prepare steps on the mean cross-entropy in float32, at the optimiser's present settings.

    Anything but plain SGD of a ReLU MLP on a CPU gives None.
    """
    layers = mlp_layers(model) if enabled() else None
    return MlpSgd(layers, optimiser) if layers and is_plain_sgd(layers, optimiser) else None


def prepare_step(step: Step, model: nn.Module, batch_size: int) -> Step:
    """Wrap a training step of `model`, so that it may be replayed as a CUDA graph.

    `step` must launch the same kernels each time, and must not wait for the device.
    """
    replays = enabled() and cuda_graph.can_replay(model)
    return cuda_graph.Replayed(step, batch_size) if replays else step
