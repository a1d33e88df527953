"""The sweep of a CNN over prior variances, against float64 autograd at each variance."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from gradbound import fast, models
from gradbound.adapt.examples import Examples
from gradbound.adapt.losses import hinge, nll
from gradbound.config.settings import PriorSettings
from gradbound.measure.covariance import measure_covariance
from gradbound.measure.gradients import measure_draw
from gradbound.measure.prior import PriorProber
from gradbound.measure.swept import swept_rows

NETS = {
    "built in": lambda: models.cnn((1, 8, 8), 3, depth=2, width=5, hidden=7),
    "one convolution": lambda: nn.Sequential(nn.Conv2d(1, 3, 8), nn.Flatten()),
    "other layers": lambda: nn.Sequential(
        *(nn.ReLU(inplace=True), nn.ZeroPad2d(1), nn.Conv2d(1, 4, 3, 2), nn.ReLU(inplace=True)),
        *(nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", groups=2), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(16, 3)),
    ),
}


def examples():
    return Examples(torch.randn(30, 1, 8, 8), torch.arange(30) % 3)


@pytest.mark.parametrize(("loss", "covariance"), [(nll, "diagonal"), (hinge, "full")])
@pytest.mark.parametrize("name", NETS)
def test_each_swept_example_matches_float64(name, loss, covariance):
    model, data, stds = NETS[name]().requires_grad_(False), examples(), [0.03, 0.3]
    precise = data.double()
    for parameter in model.parameters():
        parameter.normal_()
    sweep = fast.prepare_sweep(model)
    found = swept_rows(sweep, stds, data, loss, measure_covariance(covariance, data))
    assert torch.equal(data.x.double(), precise.x)
    for std, rows in zip(stds, found, strict=True):
        scaled = copy.deepcopy(model).double()
        for parameter in scaled.parameters():
            parameter.mul_(std)
        draw = measure_draw(scaled, precise, loss, measure_covariance(covariance, precise))
        np.testing.assert_allclose(rows, [draw.loss, draw.s, draw.grad_sq], rtol=2e-4)


@pytest.mark.parametrize("kernels", ["on", "off"])
@pytest.mark.parametrize(("depth", "variance"), [(20, 1e-7), (45, 1.0)])
def test_a_deep_net_that_leaves_float32s_range(depth, variance, kernels, monkeypatch):
    monkeypatch.setenv("GRADBOUND_KERNELS", kernels)
    layers = [part for _ in range(depth) for part in (nn.Conv2d(16, 16, 3, padding=1), nn.ReLU())]
    model = nn.Sequential(nn.Conv2d(1, 16, 5), *layers, nn.Flatten(), nn.Linear(256, 3))
    prober = PriorProber(model, examples(), nll, PriorSettings(compare_full=False), 0)
    (block,) = prober.probe([variance], range(1))
    precise = copy.deepcopy(prober.model_at(variance, 0)).double()
    expected = measure_draw(precise, prober.examples.double(), nll, prober.covariance)
    assert block.arrays["mean_grad_sq"] == pytest.approx([expected.grad_sq.mean()], rel=1e-4, abs=0)


def test_zero_gradients_of_a_model_that_needs_float32():
    class Dead(nn.Module):
        def forward(self, x):
            return x.flatten(1) @ torch.zeros(64, 3)

    draw = measure_draw(Dead(), examples(), nll, measure_covariance(1.0, examples()))
    assert not draw.s.any() and draw.loss == pytest.approx(np.log(3))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.insert(4, nn.Tanh()),
        lambda model: model.insert(2, nn.BatchNorm2d(5)),
        lambda model: model.insert(4, nn.Conv2d(5, 5, 1, bias=False)),
        lambda model: model.insert(4, model[4]),
        lambda model: model[2].register_forward_hook(lambda _, x, y: y + 1),
    ],
    ids=["tanh", "BatchNorm", "no bias", "a layer used twice", "a hook"],
)
def test_nets_that_scale_otherwise_are_not_swept(change):
    model = NETS["built in"]()
    assert fast.prepare_sweep(model)
    change(model)
    assert fast.prepare_sweep(model) is None
