"""The Winograd and BatchNorm kernels, and the nets that use them, against float64 autograd."""

import copy
import functools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from gradbound import models
from gradbound.adapt.examples import Examples
from gradbound.adapt.losses import nll
from gradbound.fast import batchnorm, prepare, recording, winograd
from gradbound.fast.accelerate import Normalisation
from gradbound.fast.trunk import Trunk
from gradbound.measure.covariance import Isotropic
from gradbound.measure.gradients import measure_draw
from gradbound.models.fixup import FixupBlock, Shift
from gradbound.models.resnet import Block

MANY = 10**9


@pytest.fixture(autouse=True)
def needs_a_compiler():
    if batchnorm.compiled_kernel() is None:
        pytest.skip("no C compiler with OpenMP")


def half_a_resnet(**options):
    """The first two stages have every kind of block, and half the shapes to compile."""
    whole = models.resnet18((3, 32, 32), 10, width=4, **options)
    return nn.Sequential(*whole[:7], *whole[-3:-1], nn.Linear(8, 10))


def with_gradients(y, inputs):
    weights = torch.arange(y.numel()).view(y.shape).double().sin()
    return [y, *torch.autograd.grad((y * weights).sum(), inputs)]


def assert_near(found, expected, tolerance=2e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (1, 2)])
def test_the_matrices_compute_a_convolution(tile, size, stride):
    inputs, weights, outputs = winograd.filter_matrices(tile, size, stride)
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=inputs.shape[1]), rng.normal(size=size)
    found = outputs.T @ ((weights @ w) * (inputs @ x))
    np.testing.assert_allclose(found, np.correlate(x, w)[::stride])


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "stride", "padding", "side", "pool", "lanes"),
    [
        (36, 36, 3, 1, 1, 8, True, 8),
        (3, 13, 3, 1, 0, 9, True, 16),
        (9, 13, 3, 1, 0, 5, True, 16),
        (19, 1, 3, 1, 1, 2, True, 4),
        (4, 4, 3, 1, 7, 3, True, 4),
        (16, 32, 3, 1, 1, 7, False, 8),
        (5, 9, 3, 2, 1, 10, False, 4),
        (9, 17, 1, 2, 0, 5, False, 8),
    ],
)
def test_convolution(inputs, outputs, size, stride, padding, side, pool, lanes, monkeypatch):
    monkeypatch.setattr(winograd, "LANES", lanes)
    kernels = functools.cache(winograd.compiled_kernel.__wrapped__)
    monkeypatch.setattr(winograd, "compiled_kernel", kernels)
    shapes = (23, inputs, side, side), (outputs, inputs, size, size), (outputs,)
    ours = [torch.randn(shape, requires_grad=True) for shape in shapes]
    precise = [tensor.detach().double().requires_grad_() for tensor in ours]

    def reference(x):
        y = functional.conv2d(x, *precise[1:], stride, padding)
        return functional.max_pool2d(y.relu(), 2) if pool else y

    expected = with_gradients(reference(precise[0]), precise)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert_near(with_gradients(winograd.convolve(*ours, stride, padding, pool), ours), expected)
    spoilt = winograd.convolve(ours[0] * math.nan, *ours[1:], stride, padding, pool)
    assert spoilt[reference(precise[0] * math.nan).isnan()].isnan().all()


def test_flat_patches_keep_their_input_gradients():
    """The winner of a tie decides where the gradient goes, and tiles of 4×4 would move it."""
    x = torch.ones(40, 3, 32, 32)
    x[:, :, 11:18, 13:19] = torch.rand(40, 3, 7, 6)
    model, examples = (
        models.cnn((3, 32, 32), 4, depth=2, width=36),
        Examples(x, torch.arange(40) % 4),
    )
    found = measure_draw(model, examples, nll, Isotropic(1.0))
    expected = measure_draw(model.double(), examples.double(), nll, Isotropic(1.0))
    assert found.s.mean() == pytest.approx(expected.s.mean(), rel=1e-4, abs=0)


@pytest.mark.parametrize("kind", ["trunk", "trunk without BatchNorm", "chain"])
def test_exact_zeros_keep_their_input_gradients(kind):
    """ReLU passes no gradient at 0, and tiles of 4×4 would round some zeros up."""
    model = small_trunk(batchnorm=kind == "trunk").eval()
    if kind == "chain":
        model = nn.Sequential(
            *model[:3], nn.Conv2d(5, 19, 3, 2, 1, bias=False), nn.ReLU(), model[6]
        )
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.zeros_(layer.bias)
    x = torch.zeros(7, 5, 9, 9)
    x[:, :, 3:5, 2:4] = torch.randn(7, 5, 2, 2)
    precise = x.double().requires_grad_()
    expected = with_gradients(copy.deepcopy(model).double()(precise), [precise])
    with recording() as ran:
        found = with_gradients(prepare(model, "probing", MANY)(x.requires_grad_()), [x])
    assert "winograd" in ran
    assert_near(found, expected)


def test_probes_keep_pytorchs_convolutions_before_overlapping_pooling_windows():
    model = nn.Sequential(nn.Conv2d(5, 5, 3), nn.MaxPool2d(3, 1), nn.Flatten())
    assert list(prepare(model, "probing", MANY)) == list(model)


@pytest.mark.parametrize(("relu", "adds"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("shape", [(5, 3, 7, 6), (9, 40, 1, 1)])
def test_batchnorm(shape, relu, adds):
    torch.set_num_threads(3)
    layer = nn.BatchNorm2d(shape[1], momentum=0.3)
    nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
    precise, x, residual = (
        copy.deepcopy(layer).double(),
        50 + torch.randn(shape),
        torch.randn(shape),
    )

    def results(layer, dtype):
        given = [tensor.to(dtype).requires_grad_() for tensor in (x, residual)[: 1 + adds]]
        y = batchnorm.normalise(layer, *given, relu=relu)
        assert ("Normalise" in y.grad_fn.name()) == (dtype == torch.float32)
        found = with_gradients(y, [*given, *layer.parameters()])
        with torch.no_grad():
            return [*found, *layer.buffers(), batchnorm.normalise(layer.eval(), *given, relu=relu)]

    assert_near(results(layer, torch.float32), results(precise, torch.float64))


def small_trunk(skip=True, batchnorm=True, stride=1):
    """Odd sides, and channels that fill no whole vector, meet every edge of the kernel."""
    norm = nn.BatchNorm2d(5, momentum=0.3) if batchnorm else nn.Identity()
    stem = nn.Conv2d(5, 5, 3, stride, padding=1, bias=False), norm, nn.ReLU()
    blocks = [Block(*sizes, skip, batchnorm) for sizes in ((5, 5, 1), (5, 19, 2), (19, 19, 1))]
    model = nn.Sequential(*stem, *blocks, nn.Flatten())
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
    return model


def assert_same_net(model, x, tolerance=1e-4):
    """Compare outputs, gradients and running statistics in training mode, and then in eval mode."""
    precise, fast = copy.deepcopy(model).double(), prepare(model, "training", MANY)

    def results(network, owner, x):
        weights = [weight for weight in owner.parameters() if weight.requires_grad]
        return [*with_gradients(network(x.requires_grad_()), [x, *weights]), *owner.buffers()]

    for _ in ("training", "eval"):
        expected = results(precise, precise, x.detach().double())
        assert_near(results(fast, model, x), expected, tolerance)
        model.eval(), precise.eval()
    return any(isinstance(module, Trunk) for module in fast.modules())


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("batchnorm", [True, False])
@pytest.mark.parametrize("skip", [True, False])
def test_a_trunk_is_the_same_net(skip, batchnorm, threads):
    torch.set_num_threads(threads)
    with recording() as ran:
        assert assert_same_net(small_trunk(skip, batchnorm), torch.randn(7, 5, 9, 9))
    assert "winograd" in ran


def test_a_trunk_with_a_strided_stem_is_the_same_net():
    assert assert_same_net(small_trunk(stride=2), torch.randn(7, 5, 18, 18))


@pytest.mark.parametrize("lacking", [(5, 5), (5, 19), (19, 19)])
def test_a_trunk_mixes_kernels_with_pytorchs_layers(lacking, monkeypatch):
    def suits(shape, images):
        return (shape.channels_in, shape.channels_out) != lacking

    monkeypatch.setattr(winograd, "_suits", suits)
    assert assert_same_net(small_trunk(), torch.randn(7, 5, 9, 9))


@pytest.mark.parametrize("variant", ["as built", "no kernel for one layer", "a replaced part"])
def test_fixups_trunk_is_the_same_net(variant, monkeypatch):
    blocks = [FixupBlock(*sizes, 3) for sizes in ((5, 5, 1), (5, 19, 2), (19, 19, 1))]
    stem = nn.Conv2d(5, 5, 3, padding=1, bias=False), Shift(), nn.ReLU()
    model = nn.Sequential(*stem, *blocks, nn.Flatten())
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    if variant == "no kernel for one layer":
        monkeypatch.setattr(winograd, "_suits", lambda shape, _: shape.stride == 1)
    if variant == "a replaced part":
        blocks[1].body[2] = nn.Tanh()
    assert assert_same_net(model, torch.randn(7, 5, 9, 9))


def test_a_trunk_with_frozen_parts():
    model = small_trunk()
    model[:4].requires_grad_(False), model[4].body[1].eval()
    assert assert_same_net(model, torch.randn(7, 5, 9, 9))


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("1", lambda: nn.BatchNorm2d(5, momentum=None)),
        ("2", nn.Tanh),
        ("3.body.0", lambda: nn.Conv2d(5, 5, 3, padding=1, padding_mode="reflect", bias=False)),
        ("3.shortcut", nn.Tanh),
        ("4.body.1", lambda: nn.BatchNorm2d(19, affine=False)),
        ("4.body.2", nn.GELU),
        ("4.shortcut.0", lambda: nn.Conv2d(5, 19, 3, 2, 1, bias=False)),
        ("5.body.4", lambda: nn.GroupNorm(1, 19)),
    ],
)
def test_a_replaced_part_of_a_resnet_keeps_its_meaning(name, part):
    model = small_trunk()
    model.set_submodule(name, part())
    assert assert_same_net(model, torch.randn(7, 5, 9, 9)) == (name[0] in "45")


def test_a_convolutions_variance_does_not_drown_in_its_mean():
    weight, x = torch.zeros(5, 5, 3, 3), 1000 + torch.randn(7, 5, 9, 9)
    weight[:, :, 1, 1] = torch.eye(5)
    y, moments, _ = winograd.activating_convolution(x, weight, 1)(None, None, (True, False))
    assert_near(moments, torch.var_mean(y.double(), (0, 2, 3), correction=0)[::-1])


def test_a_trunk_spreads_nan():
    model, x = small_trunk(batchnorm=False), torch.randn(7, 5, 9, 9)
    x[2, 0, 4, 4] = math.nan
    assert prepare(model, "losses", MANY)(x).isnan().any(1).tolist() == [i == 2 for i in range(7)]


def test_a_training_step_of_resnet18():
    model, x = half_a_resnet(), torch.rand(4, 3, 32, 32)
    precise, labels = copy.deepcopy(model).double(), torch.arange(4)
    fast = prepare(model, "training", MANY)
    assert any(isinstance(module, Trunk) for module in fast)
    losses = nll(fast(x), labels), nll(precise(x.double()), labels)

    def results(net, loss):
        gradients = torch.autograd.grad(loss.mean(), list(net.parameters()))
        return [loss, torch.cat([gradient.flatten() for gradient in gradients]), *net.buffers()]

    assert_near(results(model, losses[0]), results(precise, losses[1]), 1e-3)
    assert losses[0].mean().item() == pytest.approx(losses[1].mean().item(), rel=1e-4)


@pytest.mark.parametrize("amx", [False, True])
@pytest.mark.parametrize("options", [{}, {"batchnorm": False}], ids=["whole", "no BatchNorm"])
def test_bfloat16_keeps_the_kernels_and_is_no_less_exact_than_autocast(options, amx, monkeypatch):
    monkeypatch.setattr("gradbound.fast.HAS_AMX", amx)
    model, x = half_a_resnet(**options), torch.rand(4, 3, 32, 32)
    precise = copy.deepcopy(model).double()

    def gradient(network, owner, x):
        with torch.autocast("cpu", torch.bfloat16):
            logits = network(x)
        loss = nll(logits.double(), torch.arange(4)).mean()
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(owner.parameters()))])

    with recording() as ran:
        ours = gradient(prepare(model, "autocast", MANY), model, x)
    expected, plain = gradient(precise, precise, x.double()), gradient(model, model, x)
    assert ("winograd" in ran) != amx
    assert 0 < (ours - expected).norm() <= 1.5 * (plain - expected).norm()


@pytest.mark.parametrize(
    "name", ["preact_resnet18", "googlenet", "vgg", "densenet121", "mobilenet", "efficientnet_b0"]
)
def test_the_prepared_net_is_the_same_function_and_leaves_the_model_alone(name, monkeypatch):
    # The kernel has its own tests, and these nets have some fifty shapes to compile.
    monkeypatch.setattr(winograd, "compiled_kernel", lambda *arguments, **named: None)
    model, x = getattr(models, name)((3, 32, 32), 10, width=8), torch.rand(6, 3, 32, 32)
    before, twin = repr(model), copy.deepcopy(model)
    fast = prepare(model, "training", MANY)
    assert any(isinstance(module, Normalisation) for module in fast.modules())
    outputs = []
    for network in (fast, twin):
        torch.manual_seed(0)
        outputs.append([network(x)])
    assert_near(*outputs, 1e-3)
    assert repr(model) == before


def test_hooks_and_unknown_modules_keep_their_own_code():
    class Doubled(nn.Sequential):
        def forward(self, x):
            return 2 * super().forward(x) + self[0].weight.sum()

    hooked = nn.Conv2d(2, 2, 3)
    hooked.register_forward_hook(lambda module, x, y: -y)
    model = nn.Sequential(hooked, Doubled(nn.Conv2d(2, 2, 3)), nn.Conv2d(2, 2, 3), nn.Flatten())
    assert list(prepare(model, "training", MANY)) == list(model)
