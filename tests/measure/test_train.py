import copy
import math

import pytest
import torch
from helpers import blobs, small_mlp
from torch import nn
from torch.nn import functional

from gradbound.config.settings import TrainSettings
from gradbound.measure.examples import Examples
from gradbound.measure.layers import calibrate
from gradbound.measure.losses import nll
from gradbound.measure.runtime import torch_generator
from gradbound.measure.train import evaluate, train
from gradbound.posteriors.isotropic import IsotropicSettings, probe_isotropic
from gradbound.store.files import load_artifact, save_artifact


def test_training_is_sgd_with_momentum():
    (x, y), model = blobs(n=300), small_mlp()
    slow = copy.deepcopy(model)
    train(model, Examples(x, y), nll, TrainSettings(epochs=3), seed=4)
    velocities = [torch.zeros_like(p) for p in slow.parameters()]
    for epoch in range(3):
        for rows in torch.randperm(300, generator=torch_generator(4, "order", epoch)).split(128):
            loss = functional.cross_entropy(slow(x[rows]), y[rows])
            gradients = torch.autograd.grad(loss, list(slow.parameters()))
            for weight, velocity, g in zip(slow.parameters(), velocities, gradients, strict=True):
                weight.data -= 0.01 * velocity.mul_(0.9).add_(g)
    torch.testing.assert_close(model.state_dict(), slow.state_dict())


def test_resumed_training_equals_unbroken_training(tmp_path):
    examples, path = Examples(*blobs(n=300)), tmp_path / "checkpoint"
    unbroken = nn.Sequential(small_mlp(), nn.BatchNorm1d(3), nn.Dropout(0.2))
    broken, resumed = copy.deepcopy(unbroken), copy.deepcopy(unbroken)
    history = train(unbroken, examples, nll, TrainSettings(epochs=4), 0)
    train(broken, examples, nll, TrainSettings(epochs=2), 0, None, lambda a: save_artifact(path, a))
    assert train(resumed, examples, nll, TrainSettings(epochs=4), 0, load_artifact(path)) == history
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_bfloat16_gives_the_same_loss_within_the_spread_of_seeds():
    examples, losses = Examples(*blobs(n=600)), {"float32": [], "bfloat16": []}
    for precision, found in losses.items():
        for seed in range(3):
            torch.manual_seed(seed)
            model = small_mlp()
            train(model, examples, nll, TrainSettings(epochs=8, precision=precision), seed)
            found.append(evaluate(model, examples, nll).loss)
    full, reduced = map(torch.tensor, losses.values())
    assert 0 < abs(full.mean() - reduced.mean()) < full.std()


def test_calibration_normalises_its_batch():
    x, model = 5 + 3 * blobs(n=2000)[0], nn.Sequential(nn.BatchNorm1d(5)).eval()
    calibrate(model, x)
    assert not model[0].training
    torch.testing.assert_close(model(x), (x - x.mean(0)) / x.std(0), atol=1e-4, rtol=0)


def test_posterior_loss_is_averaged_over_draws_and_not_taken_at_the_mean():
    # Zero inputs and weights: the logits are the biases' noise, so E ℓ is a simple integral.
    model = nn.Linear(1, 2)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    examples = Examples(torch.zeros(400, 1), torch.arange(400) % 2)
    found = probe_isotropic(model, examples, nll, 4.0, IsotropicSettings(draws=200), seed=0)
    widest = found.info["candidates"][0]
    expected = functional.softplus(math.sqrt(8) * torch.randn(200_000)).mean().item()
    assert (widest["std"], widest["kl"]) == (2.0, 0.0)
    assert widest["loss"] == pytest.approx(expected, abs=3 * widest["loss_error"])
    assert widest["loss"] > math.log(2) + 3 * widest["loss_error"]
    assert widest["loss"] != widest["selection_loss"]
