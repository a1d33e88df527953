"""The newer margins, mixup and the norms of residual nets, against slow and obvious versions."""

import math

import numpy as np
import pytest
import torch
from helpers import Transformer, blobs
from torch import nn

import gradbound
from gradbound import models


def margin(logits, label):
    return logits[label] - max(value for i, value in enumerate(logits) if i != label)


def slope(function, at, label):
    at = at.clone().requires_grad_()
    value = margin(function(at[None])[0], label)
    return value.item(), torch.autograd.grad(value, at)[0].flatten()


def self_labelled(model, shape, n=60):
    x = torch.randn(n, *shape) * torch.rand(shape) + 1
    with torch.no_grad():
        model[-1].bias -= model(x).mean(0)
        return x, model(x).argmax(1)


def chain():
    first = nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*first, nn.Linear(12, 7), nn.ReLU(inplace=True), nn.Linear(7, 3))


@pytest.mark.parametrize("n", [60, 4])
def test_constrained_margin_follows_the_first_five_principal_directions(n):
    x, y = self_labelled(model := chain(), (2, 6, 6), n)
    flat = x.flatten(1).double().numpy()
    directions = np.linalg.eigh(np.cov(flat.T))[1][:, -min(5, n - 1) :]
    slopes = [slope(model, *pair) for pair in zip(x, y, strict=True)]
    distances = [value / np.linalg.norm(g.numpy() @ directions) for value, g in slopes]
    found = gradbound.measure_model(model, (x, y), measures="constrained_margin")
    assert found["constrained_margin"] == pytest.approx(1 / np.median(distances), rel=1e-3)


@pytest.mark.parametrize("n", [40, 119])
def test_hidden_margin_is_in_units_of_each_layers_spread(n, monkeypatch):
    # Several chunks, of which the last has one example.
    monkeypatch.setattr("gradbound.measure.trained_net.chunk_size", lambda *_: 59)
    x, y = self_labelled(model := chain(), (2, 6, 6), n)
    medians = []
    for cut in (4, 6):
        hidden = model[:cut](x).detach()
        slopes = [slope(model[cut:], *pair) for pair in zip(hidden, y, strict=True)]
        spread = hidden.var(0, correction=0).sum().sqrt().item()
        medians.append(np.median([value / g.norm().item() for value, g in slopes]) / spread)
    for given in (model, nn.Sequential(model, nn.Softmax(1))):
        found = gradbound.measure_model(given, (x, y), measures="hidden_margin")
        assert found["hidden_margin"] == pytest.approx(1 / np.mean(medians), rel=1e-4)


@pytest.mark.parametrize("n", [40, 119])
def test_noise_to_signal_weighs_each_gradient_by_the_two_scatter_matrices(n, monkeypatch):
    monkeypatch.setattr("gradbound.measure.trained_net.chunk_size", lambda *_: 59)
    x, y = self_labelled(model := chain(), (2, 6, 6), n)
    ratios = []
    for cut in (0, 4):
        hidden = model[:cut](x).detach()
        flat = hidden.flatten(1)
        means = torch.stack([flat[y == label].mean(0) for label in y])
        between, within = means.T.cov(), (flat - means).T.cov()
        slopes = [slope(model[cut:], *pair)[1] for pair in zip(hidden, y, strict=True)]
        ratios.append([(g @ between @ g / (g @ within @ g)).sqrt() for g in slopes if g.any()])
    found = gradbound.measure_model(model, (x, y), measures=["all", "noise_to_signal"])
    expected = 1 / np.mean([np.mean(own) for own in ratios])
    assert found["noise_to_signal"] == pytest.approx(expected, rel=1e-4)
    assert "noise_to_signal" not in gradbound.measure_model(model, (x, y))


def test_constrained_margin_keeps_its_directions_beside_a_column_in_a_large_unit():
    x, y = self_labelled(model := nn.Sequential(nn.Linear(8, 2)), (8,))
    model[0].weight.data[:, 0] /= 1e4
    x[:, 0] *= 1e4
    directions = torch.linalg.svd((x - x.mean(0)).double())[2][:5].float()
    size = (directions @ (model[0].weight[1] - model[0].weight[0])).norm()
    expected = size / model(x).diff().abs().quantile(0.5)
    found = gradbound.measure_model(model, (x, y), measures="constrained_margin")
    assert found["constrained_margin"] == pytest.approx(expected.item(), rel=1e-3)


def test_mixup_error_is_the_error_on_midpoints_within_a_class():
    model, x = (
        nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.Linear(2, 2)),
        torch.randn(600, 2),
    )
    # Class 1 is where |x₀| is above 0.5, so its midpoints often lie in class 0.
    model[0].weight.data = torch.tensor([[1.0, 0], [-1, 0]])
    model[2].weight.data, model[2].bias.data = (
        torch.tensor([[0.0, 0], [1, 1]]),
        torch.tensor([0.5, 0]),
    )
    y = model(x).argmax(1)
    wrong = []
    for label in (0, 1):
        own = x[y == label]
        midpoints = (own[:, None] + own[None]).flatten(0, 1) / 2
        wrong.append((model(midpoints).argmax(1) != label).sum().item() / (len(own) - 1))
    found = [
        gradbound.measure_model(model, (x, y), measures="mixup_error", seed=s) for s in range(9)
    ]
    assert sum(wrong) / 600 > 0.2
    assert np.mean([f["mixup_error"] for f in found]) == pytest.approx(sum(wrong) / 600, abs=0.02)


def test_what_the_newer_measures_cannot_say_has_a_reason():
    tokens = torch.randint(7, (30, 5)), torch.arange(30) % 3
    found = gradbound.measure_model(
        Transformer(True), tokens, measures=["mixup_error", "disagreement"]
    )
    assert "no midpoint" in found.not_applicable["mixup_error"]
    assert "two seeds" in found.not_applicable["disagreement"]
    linear = gradbound.measure_model(nn.Linear(5, 3), blobs(), measures="hidden_margin")
    assert "no hidden layer" in linear.not_applicable["hidden_margin"]
    one_each = torch.randn(3, 2, 6, 6), torch.arange(3)
    lonely = gradbound.measure_model(chain(), one_each, measures="noise_to_signal")
    assert "no class has two" in lonely.not_applicable["noise_to_signal"]


class Branching(nn.Module):
    def __init__(self, merge):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(5, 5) for _ in range(4))
        self.merge, self.head = merge, nn.LazyLinear(3)

    def forward(self, x):
        x = self.a(x).relu()
        y = self.c(self.b(x).relu())
        y += x
        logits = self.head(self.merge(y, self.d(y)))
        self.features = y.detach()
        return logits


@pytest.mark.parametrize(("order", "name"), [(2, "spectral_product"), ("fro", "frobenius_product")])
def test_a_residual_nets_product_is_summed_over_its_paths(order, name):
    data = blobs()
    for merge, joined in (
        (torch.add, lambda d: 1 + d),
        (lambda y, branch: y / 4 + 5 * branch, lambda d: 1 / 4 + 5 * d),
        (lambda *h: torch.cat(h, 1), lambda d: math.hypot(1, d)),
    ):
        (model := Branching(merge))(data[0])
        a, b, c, d, head = (np.linalg.norm(m.weight.detach(), order) for m in model.children())
        found = gradbound.measure_model(model, data, measures=[name, "spectral_sum"])
        assert found[name] == pytest.approx(2 * math.log(a * (1 + b * c) * joined(d) * head))
        assert "merges paths" in found.not_applicable["spectral_sum"]
    (gated := Branching(torch.mul))(data[0])
    assert "applies mul" in gradbound.measure_model(gated, data, measures=name).not_applicable[name]


def test_a_resnets_spectral_product_bounds_its_slope():
    model = models.resnet18((1, 32, 32), 3, width=1)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_var.uniform_(0.2, 1)
    x, y = self_labelled(model.eval(), (1, 32, 32), 12)
    names = ["spectral_product", "spectral_origin", "frobenius_over_spectral", "jacobian"]
    found = gradbound.measure_model(model, (x, y), measures=names)
    assert set(found) == set(names) and found["spectral_product"] > 2 * math.log(found["jacobian"])
