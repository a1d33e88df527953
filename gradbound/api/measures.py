"""Generalisation measures of one trained model, and of a folder of checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from gradbound.adapt.copying import dtype_of, private_copy
from gradbound.adapt.examples import Examples
from gradbound.adapt.interface import interface_of, set_interface
from gradbound.adapt.losses import Loss
from gradbound.api.arguments import LOSS, public
from gradbound.checks import SEED, Rule, one_of, some
from gradbound.errors import ModelError, SettingError, user_code
from gradbound.measure.catalogue import MEASURES, our_measures
from gradbound.measure.checkpoints import Checkpoint, Paths, find_checkpoints
from gradbound.measure.computing import (
    Measures,
    OwnMeasure,
    measure_net,
    measured_for_table,
    some_held_out,
)
from gradbound.measure.trained_net import TrainedNet
from gradbound.models.weights import load_weights
from gradbound.progress import progress
from gradbound.runtime import device_of
from gradbound.safeguards.task import Needs
from gradbound.safeguards.validation import checked_task
from gradbound.train.loop import evaluate

if TYPE_CHECKING:
    import pandas as pd


def _check_initial(net: TrainedNet) -> None:
    with user_code(ModelError, "The model or initial fails on the training data"):
        trained, initial = filter(None, net.unfolded)
    now, start = trained.weights(), trained.weights_in(initial)
    if [weight.shape for weight in now] != [weight.shape for weight in start]:
        raise ModelError("initial must have the same parameters as the model, by their shapes.")
    if now and all(map(torch.equal, now, start)):
        raise ModelError(
            "initial has the same weights as the model. Keep copy.deepcopy(model) before training."
        )


def _wanted(measures: object) -> tuple[list[str], dict[str, OwnMeasure]]:
    rule = some(one_of("all", *MEASURES) | Rule("a function", callable))
    wanted = rule.check("measures", measures)
    functions = [each for each in wanted if callable(each)]
    own = {getattr(function, "__name__", repr(function)): function for function in functions}
    ours = our_measures(wanted)
    if len({*ours, *own}) < len(ours) + len(functions):
        raise SettingError("Two measures have the same name. Rename your function.")
    return ours, own


def _trained_net(
    model: nn.Module,
    train: Any,
    initial: nn.Module | None,
    held_out: Any,
    loss: str | Loss,
    seed: int,
) -> TrainedNet:
    task = checked_task(
        model, train, Needs.GRADIENTS | Needs.OWN_WEIGHTS, held_out=held_out, loss=loss
    )
    if initial is not None:
        initial = private_copy(initial).to(device_of(task.model), dtype_of(task.model))
        set_interface(initial, interface_of(task.model))
    net = TrainedNet.of(task, initial, SEED.check("seed", seed))
    if initial is not None:
        _check_initial(net)
    return net


@public
def measure_model(
    model: nn.Module,
    train: Any,
    initial: nn.Module | None = None,
    held_out: Any = None,
    measures: str | Sequence[str | OwnMeasure] = "all",
    loss: str | Loss = LOSS,
    seed: int = 0,
) -> Measures:
    """Compute generalisation measures of a trained model. A larger value predicts a larger gap.

    They are the 24 of Dziugaite et al. 2020 (norms, margins, flatness and PAC-Bayes), the paper's
    E‖∇ₓℓ‖², and margins and others that have led since. docs/study.md lists them. None is a bound.

    Args:
        model: Any classifier. A copy of it runs in eval mode. For token IDs, the gradients are by
            their embeddings.
        train: Its training data: a Dataset, a DataLoader, a pair (x, y), or a dict of tensors.
        initial: The model before training, for the measures of how far the weights have moved.
        held_out: Other examples. Only the measures whose names start with `held_out` read them.
        measures: Our names, "all", or your own functions from (model, initial, x, y) to a number.
        loss: "nll", "hinge", or a function from (outputs, labels) to one loss ≥ 0 for each example.
        seed: Decides the noise with which flatness is measured, and the pairs of `mixup_error`.

    Returns:
        A dict from names to numbers. Its `reads` says what each measure read, and its
        `not_applicable` says why a measure has no number.

    Examples:
        >>> import torch, gradbound
        >>> data = torch.randn(50, 5), torch.arange(50) % 2
        >>> found = gradbound.measure_model(torch.nn.Linear(5, 2), data)
        >>> found["parameters"], found.reads["grad_sq"], found.not_applicable["pacbayes_init"]
        (12.0, 'training data', 'it needs the initial weights')
    """
    ours, own = _wanted(measures)
    return measure_net(_trained_net(model, train, initial, held_out, loss, seed), ours, own)


def _loaded(make_model: Callable[..., nn.Module], checkpoint: Checkpoint, path: Path) -> nn.Module:
    with user_code(ModelError, f"make_model failed for {checkpoint.name}"):
        model = make_model(**checkpoint.arguments_of(make_model))
    load_weights(model, path)
    return model


def _initial_of(
    model: nn.Module, make_model: Callable[..., nn.Module], checkpoint: Checkpoint
) -> nn.Module | None:
    """A checkpoint from before the first step has moved nowhere."""
    if not checkpoint.initial:
        return None
    initial = _loaded(make_model, checkpoint, checkpoint.initial)
    return None if all(map(torch.equal, model.parameters(), initial.parameters())) else initial


def _scores(net: TrainedNet, test: Examples) -> dict[str, float]:
    splits = {
        "train": evaluate(net.given, net.train, net.loss),
        "test": evaluate(net.given, test, net.loss),
    }
    return {f"{name}_{key}": v for name, score in splits.items() for key, v in vars(score).items()}


@public
def measure_checkpoints(
    make_model: Callable[..., nn.Module],
    paths: Paths,
    train: Any,
    held_out: Any,
    measures: str | Sequence[str | OwnMeasure] = "all",
    loss: str | Loss = LOSS,
    seed: int = 0,
) -> "pd.DataFrame":
    """Measure nets that you trained, and return the table that `rank_measures` takes.

    A file `checkpoints.csv` beside them may have a row for each. Its column `file` names the
    checkpoint, `initial` the weights before training, and `seed` tells repeats of one setting
    apart. Every other column is a setting, and goes to `make_model` if that has such a parameter.

    Args:
        make_model: Builds the architecture, on the device that is to measure it.
        paths: A folder, a pattern such as "runs/*.pt", or a list of files. Two files of one net
            count once.
        train: The training data of them all, as for `measure_model`.
        held_out: Labelled test examples, which give each net's gap.
        measures: Our names, "all", or your own functions from (model, initial, x, y) to a number.
        loss: "nll", "hinge", or a function from (outputs, labels) to one loss ≥ 0 for each example.
        seed: Decides the noise with which flatness is measured, and the pairs of `mixup_error`.

    Returns:
        A row for each net, with its `file`, settings, `train_error`, `train_loss`, `gap` and
            measures. `fitted` is false if it diverged, or errs on its training data over half as
            often as guessing.

    Examples:
        >>> import tempfile, torch, gradbound
        >>> folder, data = tempfile.mkdtemp(), (torch.randn(50, 5), torch.arange(50) % 2)
        >>> torch.save(torch.nn.Linear(5, 2).state_dict(), f"{folder}/a.pt")
        >>> test = torch.randn(50, 5), data[1]
        >>> nets = gradbound.measure_checkpoints(lambda: torch.nn.Linear(5, 2), folder, data, test)
        >>> nets[["file", "fitted", "parameters"]].values.tolist()
        [['a.pt', False, 12.0]]
    """
    from gradbound.report.nets import net_row, net_table

    if isinstance(make_model, nn.Module) or not callable(make_model):
        raise SettingError("make_model must build a model, as its class or a lambda does.")
    if held_out is None:
        raise SettingError(
            "held_out is needed, as the gap is the test error less the training error."
        )
    (ours, own), found = _wanted(measures), find_checkpoints(paths)
    rows, reads = list[dict[str, Any]](), dict[str, str]()
    for checkpoint in progress(found, "measuring", "net"):
        model = _loaded(make_model, checkpoint, checkpoint.path)
        row = {"file": checkpoint.name} | checkpoint.settings
        if not all(tensor.isfinite().all() for tensor in model.parameters()):
            rows.append(row | net_row({}, None, 0, None))
            continue
        initial = _initial_of(model, make_model, checkpoint)
        net = _trained_net(model, train, initial, held_out, loss, seed)
        test = net.held_out
        assert test is not None
        measured = measured_for_table(replace(net, held_out=some_held_out(test)), test, ours, own)
        classes, reads = int(net.train.y.max()) + 1, reads | measured["reads"]
        row["m"] = len(net.train)
        rows.append(row | net_row(_scores(net, test), measured, classes, None))
    settings = (
        [key for key in found[0].settings if key != "seed"] if found[0].settings else ["file"]
    )
    return net_table(rows, settings, reads)
