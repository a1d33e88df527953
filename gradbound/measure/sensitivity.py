"""Generalisation measures of how a trained net's output moves with its input.

Each is a function of the net, and a larger value predicts a larger gap. An example's margin is its
label's logit, less the largest other one.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
from scipy.linalg import eigh
from scipy.special import ndtr
from torch import Tensor
from torch.nn import functional

from gradbound.adapt.examples import Examples
from gradbound.adapt.interface import interface_of
from gradbound.data.split import members_by_class, proportional_subset
from gradbound.errors import ModelError
from gradbound.measure.covariance import Isotropic
from gradbound.measure.gradients import measure_draw
from gradbound.measure.trained_net import SOME_EXAMPLES, NotApplicableError, TrainedNet
from gradbound.seeds import numpy_generator

PRINCIPAL_DIRECTIONS = 5


def _mean_grad_sq(net: TrainedNet, examples: Examples) -> float:
    model, parts = net.differentiable
    try:
        draws = [measure_draw(model, part, net.loss, Isotropic(1.0)) for part in parts(examples)]
    except ModelError as error:
        raise NotApplicableError(str(error)) from error
    return np.concatenate([draw.grad_sq for draw in draws if draw.grad_sq is not None]).mean()


def grad_sq(net: TrainedNet) -> float:
    """The paper's E‖∇ₓℓ‖², at the trained weights."""
    return _mean_grad_sq(net, net.train)


def jacobian(net: TrainedNet) -> float:
    """The mean Frobenius norm of the logits' Jacobian in the input (after Novak et al. 2018)."""
    return np.sqrt(_sizes(net.gradients(net.some, lambda logits, _: logits))).mean()


def _sizes(gradients: Iterable[Tensor], along: Tensor | None = None) -> np.ndarray:
    """Return each example's sum of squares, of its gradients or their products `along` rows."""
    parts = (part if along is None else part @ along.T.to(part) for part in gradients)
    return torch.cat([part.square().sum((1, 2)) for part in parts]).cpu().numpy()


def _inverse(distance: float) -> float:
    if not distance > 0:
        raise NotApplicableError("half of the training examples have no positive margin")
    return 1 / distance


def input_margin(net: TrainedNet) -> float:
    """One over the median of margin/‖∇ₓ margin‖ (Elsayed et al. 2018; Jiang et al. 2019)."""
    return _inverse(np.median(net.margins / np.sqrt(_sizes(net.margin_gradients(net.train)))))


def _flat(net: TrainedNet, examples: Examples) -> Tensor:
    return torch.cat([part.x.flatten(1) for part in net.differentiable[1](examples)])


def constrained_margin(net: TrainedNet) -> float:
    """`input_margin`, with the gradient projected on the data's first five principal directions.

    It is the first-order form of the margin of Mouton et al. 2024, who go on to iterate.
    """
    x = _flat(net, net.some).double()
    x = x - x.mean(0)
    last = len(x) - 1
    top = max(0, last + 1 - PRINCIPAL_DIRECTIONS), last
    variances, vectors = eigh((x @ x.T).cpu().numpy(), subset_by_index=top)
    # Data of a lower rank has fewer directions.
    spanning = torch.tensor(vectors[:, variances > 1e-13 * variances[-1]]).to(x)
    directions = functional.normalize(spanning.T @ x, eps=0)
    sizes = _sizes(net.margin_gradients(net.train), directions)
    return _inverse(np.median(net.margins / np.sqrt(sizes)))


def hidden_margin(net: TrainedNet) -> float:
    """One over the mean, over the hidden layers h, of the median of margin/(‖∇ₕ margin‖·√v).

    v is the layer's total variance over the examples (Jiang et al. 2019). The hidden layers are the
    inputs of each dense or convolutional layer but the first.
    """
    distances, means, mean_squares = [], [], []
    for found, layers in net.hidden_gradients(net.some):
        distances.append(torch.stack([found / g.flatten(1).norm(dim=1) for _, g in layers]))
        values = [h.flatten(1).double() for h, _ in layers]
        means.append([h.sum(0) / len(net.some) for h in values])
        mean_squares.append([float(h.square().sum()) / len(net.some) for h in values])
    squared_means = [
        float(torch.stack(parts).sum(0).square().sum()) for parts in zip(*means, strict=True)
    ]
    spreads = np.sqrt(np.sum(mean_squares, 0) - squared_means)
    return _inverse((np.median(torch.cat(distances, 1).cpu().numpy(), 1) / spreads).mean())


def _signal_to_noise(values: Tensor, gradients: Tensor, labels: Tensor) -> float:
    """Return the mean of √(gᵀBg / gᵀWg) over the gradients g that are not zero."""
    members = functional.one_hot(labels.unique(return_inverse=True)[1]).to(values)
    counts, projected = members.sum(0), gradients @ (values - values.mean(0)).T
    means = projected @ members / counts
    between, within = means.square() @ counts, (projected - means @ members.T).square().sum(1)
    return float((between / within).sqrt().nanmean())


def noise_to_signal(net: TrainedNet) -> float:
    """One over the mean, over layers h and examples, of √(gᵀBg / gᵀWg), with g = ∇ₕ margin.

    B and W are the scatter of h between and within classes. So this takes each gradient for a
    linear classifier, and asks how well it tells the classes of all the examples apart. The layers
    are the inputs of each dense or convolutional layer but the last. It is our own measure, and
    one layer with almost no scatter within classes decides it.
    """
    some = net.some
    if some.y.bincount().max() < 2:
        raise NotApplicableError("no class has two examples, so there is no scatter within one")
    by_input = torch.cat(list(net.margin_gradients(some)))[:, 0]
    ratios = [_signal_to_noise(_flat(net, some), by_input, some.y)]
    for chunks in zip(*(layers[:-1] for _, layers in net.hidden_gradients(some)), strict=True):
        values, gradients = (torch.cat(parts).flatten(1) for parts in zip(*chunks, strict=True))
        ratios.append(_signal_to_noise(values, gradients, some.y))
    if not np.isfinite(ratios).all():
        raise NotApplicableError("a layer has no gradient, or no scatter within classes along one")
    return 1 / np.mean(ratios)


def mixup_error(net: TrainedNet) -> float:
    """The error on the midpoints of two training inputs of one class (Natekar and Sharma 2020)."""
    x, y = net.train.x, net.train.y
    if not x.is_floating_point() or interface_of(net.model).whole_columns(x) is not None:
        raise NotApplicableError("whole numbers, such as token IDs, have no midpoint")
    generator = numpy_generator(net.seed, "mixup")
    classes = [generator.permutation(rows) for rows in members_by_class(y.cpu().numpy())]
    if not (classes := [rows for rows in classes if len(rows) > 1]):
        raise NotApplicableError("no class has two examples")
    first = net.train.take(np.concatenate(classes))
    second = net.train.take(np.concatenate([np.roll(rows, 1) for rows in classes]))
    return 1 - (net.margins_of(Examples(first.x.lerp_(second.x, 0.5), first.y)) > 0).mean()


def disagreement(net: TrainedNet) -> float:
    """How often two seeds of one setting differ on new inputs (Jiang et al. 2022)."""
    raise NotApplicableError("it needs two seeds of one setting, as in measure_checkpoints")


def _deviations(net: TrainedNet) -> Tensor:
    """Return some inputs less the means of their classes, scaled so that Σ has no bias."""
    train, parts = net.train, net.differentiable[1]
    counts = train.y.bincount()
    if not len(rows := (counts[train.y] > 1).nonzero()[:, 0]):
        raise NotApplicableError("no class has two examples, so there is no covariance")
    chosen = proportional_subset(train.y[rows].cpu().numpy(), SOME_EXAMPLES, 0)
    some = train.take(rows[chosen])
    x = _flat(net, some)
    sums = x.new_zeros(len(counts), x.shape[1])
    for part in parts(train):
        sums.index_add_(0, part.y, part.x.flatten(1))
    freedom = len(train) - int(counts.count_nonzero())
    return (x - sums[some.y] / counts[some.y, None]) * math.sqrt(len(rows) / freedom)


def _flip_rate(net: TrainedNet, examples: Examples) -> float:
    deviations = _deviations(net)
    s = _sizes(net.margin_gradients(examples), deviations) / len(deviations)
    found = net.margins if examples is net.train else net.margins_of(examples)
    return ndtr(-2 * found / np.sqrt(s)).mean()


def flip_rate(net: TrainedNet) -> float:
    """The mean of P(Z > 2·margin/√s), with Z standard normal and s = ∇ₓmarginᵀ Σ ∇ₓmargin.

    Σ is the covariance within classes. To first order, this is the chance that noise N(0, Σ/4) on
    an input makes the runner-up win. It is our own measure. It weighs the gradient by the data's
    covariance as the paper's Lemma 3.3 does, and is close to the margins of Mouton et al. 2024.
    """
    return _flip_rate(net, net.train)


def held_out_flip_rate(net: TrainedNet) -> float:
    """`flip_rate` on held-out inputs, with the net's own predictions in place of their labels."""
    return _flip_rate(net, net.predicted(_held_out(net)))


def _held_out(net: TrainedNet) -> Examples:
    if net.held_out is None:
        raise NotApplicableError("it needs held-out data")
    return net.held_out


def held_out_grad_sq(net: TrainedNet) -> float:
    """E‖∇ₓℓ‖² on held-out examples. It is large just where the net errs, so it predicts nothing."""
    return _mean_grad_sq(net, _held_out(net))
