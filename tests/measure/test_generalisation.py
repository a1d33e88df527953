"""Each measure against a slow and obvious implementation."""

import copy
import math

import numpy as np
import pytest
import torch
from helpers import Transformer, blobs
from scipy.stats import norm
from torch import nn
from torch.autograd.functional import jacobian
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import gradbound
from gradbound.errors import ModelError, SettingError
from gradbound.fast import Sgd
from gradbound.measure.catalogue import MEASURES, our_measures

NOISY = [name for name in MEASURES if "flatness" in name or "pacbayes" in name]
# test_sensitivity.py has their oracles.
NEWER = ["constrained_margin", "hidden_margin", "mixup_error"]


def fit(model, x, y, steps=60):
    initial, optimiser = copy.deepcopy(model), Sgd(model.parameters(), 0.05, momentum=0.9)
    for _ in range(steps):
        optimiser.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    return model.eval(), initial.eval()


def images():
    x, y = blobs(40, 72)
    return x.view(40, 2, 6, 6), y


def convnet(*after_convolution, **options):
    convolution = nn.Conv2d(2, 4, 3, padding=1, **options)
    pooled = nn.Sequential(
        convolution, *after_convolution, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    )
    return pooled.append(nn.Linear(pooled(images()[0]).shape[1], 3))


NETS = {
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(72, 9), nn.ReLU(), nn.Linear(9, 3)),
    "cnn": convnet,
    "strided": lambda: convnet(stride=2, padding_mode="circular"),
}


@pytest.fixture(scope="module", params=NETS)
def trained(request):
    torch.manual_seed(0)
    (x, y), (model, initial) = images(), fit(NETS[request.param](), *images())
    held_out = x.flip(2), y
    return model, initial, x, y, gradbound.measure_model(model, (x, y), initial, held_out)


def matrix(layer, shape):
    """The layer as a dense matrix, which for a convolution is far larger than its kernel."""
    return jacobian(layer, torch.zeros(1, *shape), vectorize=True).reshape(-1, math.prod(shape))


def margin(logits, label):
    return logits[label] - max(value for i, value in enumerate(logits) if i != label)


def test_the_measures_without_noise_equal_their_formulas(trained):
    model, initial, x, y, found = trained
    at = [i for i, layer in enumerate(model) if hasattr(layer, "weight")]
    now, start = ([matrix(n[i], n[:i](x).shape[1:]) for i in at] for n in (model, initial))
    spectral = np.array([np.linalg.norm(w, 2) ** 2 for w in now])
    frobenius = np.array([model[i].weight.square().sum().item() for i in at])
    moved = np.array([(model[i].weight - initial[i].weight).square().sum().item() for i in at])
    squared = copy.deepcopy(model)
    squared.load_state_dict({name: w**2 for name, w in model.state_dict().items()})
    path = squared(torch.ones(1, 2, 6, 6)).sum().item()

    def sizes(function, inputs=x):
        each = zip(inputs, y, strict=True)
        slopes = [jacobian(lambda v, k=k: function(model(v[None])[0], k), v) for v, k in each]
        return np.array([slope.norm().item() for slope in slopes])

    def flip_rate(inputs, labels):
        within = torch.cat([x[y == k] - x[y == k].mean(0) for k in range(3)]).flatten(1)
        covariance, chances = within.T.cov(correction=3), []
        for v, k in zip(inputs, labels, strict=True):
            slope = jacobian(lambda v, k=k: margin(model(v[None])[0], k), v).flatten()
            std = (slope @ covariance @ slope / 4).sqrt().item()
            chances.append(norm.cdf(0, margin(model(v[None])[0], k).item(), std))
        return np.mean(chances)

    margins = np.array([margin(*pair).item() for pair in zip(model(x), y, strict=True)])
    gamma_sq, d = np.percentile(margins, 10) ** 2, len(at)
    expected = {
        "parameters": sum(w.numel() for w in model.parameters()),
        "frobenius_norm": frobenius.sum(),
        "frobenius_distance": moved.sum(),
        "spectral_distance": sum(
            np.linalg.norm(w - v, 2) ** 2 for w, v in zip(now, start, strict=True)
        ),
        "frobenius_over_spectral": (frobenius / spectral).sum(),
        "path_norm": path,
        "path_norm_over_margin": path / gamma_sq,
        "inverse_margin": 1 / gamma_sq,
        "spectral_origin": np.log(spectral.prod() * (frobenius / spectral).sum() / gamma_sq),
        "spectral_init": np.log(spectral.prod() * (moved / spectral).sum() / gamma_sq),
        "grad_sq": np.mean(sizes(lambda z, k: -z.double().log_softmax(0)[k]) ** 2),
        "held_out_grad_sq": np.mean(sizes(functional.cross_entropy, x.flip(2)) ** 2),
        "flip_rate": flip_rate(x, y),
        "held_out_flip_rate": flip_rate(x.flip(2), model(x.flip(2)).argmax(1)),
        "jacobian": sizes(lambda logits, _: logits).mean(),
        "input_margin": 1 / np.median(margins / sizes(margin)),
    }
    for name, norms in {"frobenius": frobenius, "spectral": spectral}.items():
        for suffix, product in {"": norms.prod(), "_over_margin": norms.prod() / gamma_sq}.items():
            expected[f"{name}_product{suffix}"] = np.log(product)
            expected[f"{name}_sum{suffix}"] = np.log(d * product ** (1 / d))
    assert {k: v for k, v in found.items() if k not in (*NOISY, *NEWER)} == pytest.approx(
        expected, rel=1e-3
    )


def test_flatness_finds_the_noise_that_adds_a_tenth_to_the_error(trained):
    model, initial, x, y, found = trained
    w, w0 = (nn.utils.parameters_to_vector(n.parameters()).detach() for n in (model, initial))
    noisy = copy.deepcopy(model)

    def error(std):
        nn.utils.vector_to_parameters(w + std * torch.randn(len(w)), noisy.parameters())
        return (noisy(x).argmax(1) != y).float().mean().item()

    sigma, relative = found["flatness"] ** -0.5, found["magnitude_flatness"] ** -0.5
    # Ten draws fix σ to within about a quarter.
    for std in (sigma, (relative**2 * w**2 + 1e-6).sqrt()):
        below, above = (np.mean([error(c * std) for _ in range(100)]) for c in (0.7, 1.4))
        assert below < error(0) + 0.1 < above
    for name, offset in {"init": w - w0, "origin": w}.items():
        kl = offset.square().sum().item() / (4 * sigma**2)
        assert found[f"pacbayes_{name}"] == pytest.approx(kl + math.log(40 / sigma) + 10, rel=1e-4)
        prior = 1e-6 + (relative**2 + 1) * offset.square().mean()
        kl = (prior / (1e-6 + relative**2 * (w - w0) ** 2)).log().sum().item() / 4
        bound = kl + math.log(40 / relative) + 10
        assert found[f"magnitude_pacbayes_{name}"] == pytest.approx(bound, rel=1e-4)


def test_flatness_is_found_where_some_draws_leave_only_the_commonest_class():
    y = (torch.rand(600) < 0.04).long()
    x = torch.rand(600, 10) + 0.6 * y[:, None]
    layers = nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)
    model, _ = fit(nn.Sequential(*layers), x, y)
    for seed in range(12):
        assert gradbound.measure_model(model, (x, y), measures="magnitude_flatness", seed=seed)


def test_flatness_of_a_linear_model_has_a_closed_form():
    """With orthonormal inputs, each margin of 1 gets its own noise N(0, 2σ²)."""
    model, y = nn.Linear(600, 2, bias=False), torch.arange(600) % 2
    model.weight.data = functional.one_hot(y).T.float()
    found = gradbound.measure_model(model, (torch.eye(600), y), measures="flatness")
    assert found["flatness"] == pytest.approx(2 * 1.28155**2, rel=0.15)


@pytest.mark.parametrize(
    ("bias", "affine", "pruned"), [(False, True, False), (True, True, True), (False, False, False)]
)
def test_batchnorm_is_folded_in(bias, affine, pruned):
    nets = fit(convnet(nn.BatchNorm2d(4, affine=affine), bias=bias), *images())
    fused = copy.deepcopy(nets)
    if pruned:
        mask = prune.l1_unstructured(nets[0][0], "weight", 0.2).weight_mask
        fused[0][0].weight.data *= mask
    fused = [nn.Sequential(nn.utils.fuse_conv_bn_eval(n[0], n[1]), *n[2:]) for n in fused]
    found, expected = (gradbound.measure_model(n, images(), n0) for n, n0 in (nets, fused))
    assert found.pop("parameters") == expected.pop("parameters") + 8 * affine - 4 * (not bias)
    assert found == pytest.approx(expected, rel=1e-3)
    assert list(found.not_applicable) == ["disagreement", "held_out_flip_rate", "held_out_grad_sq"]


class Inline(nn.Module):
    """A convnet of bare parameters, a mask that is no buffer, and a head that nothing calls."""

    def __init__(self, net):
        super().__init__()
        self.unused, self.mask = nn.Linear(9, 9), net[0].weight != 0
        self.halved = nn.Parameter(net[0].weight.data.masked_fill(~self.mask, 7) / 2)
        self.shift, self.last_shift = net[0].bias, net[-1].bias
        self.last = net[-1].weight

    def forward(self, x):
        x = functional.conv2d(x, 2 * self.halved * self.mask, self.shift, padding=1)
        return functional.max_pool2d(x.relu(), 2).flatten(1) @ self.last.T + self.last_shift


def pruned(net):
    mask = net[0].weight != 0
    net[0].weight.data.masked_fill_(~mask, 7)
    prune.custom_from_mask(net[0], "weight", mask)
    return net


def normed(norm):
    return lambda net: nn.Sequential(norm(net[0]), *net[1:-1], norm(net[-1]))


def spectrally_normed(norm):
    def written(net):
        layer = norm(net[-1], n_power_iterations=99)
        layer.train()(torch.zeros(1, layer.in_features))
        for weight in layer.parameters():
            weight.data *= 5 if weight.dim() > 1 else 1
        return net.eval()

    return written


@pytest.fixture(scope="module")
def sparse():
    """A net with zeros in its first layer and a last one of norm 1, and its measures."""
    torch.manual_seed(0)
    model, initial = fit(convnet(), *images())
    prune.remove(prune.l1_unstructured(model[0], "weight", 0.2), "weight")
    model[-1].weight.data /= torch.linalg.matrix_norm(model[-1].weight.data, 2)
    return model, initial, gradbound.measure_model(model, images(), initial)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "written",
    [
        pruned,
        Inline,
        *map(normed, (nn.utils.weight_norm, parametrizations.weight_norm)),
        *map(spectrally_normed, (nn.utils.spectral_norm, parametrizations.spectral_norm)),
    ],
)
def test_every_measure_reads_the_weights_that_a_pass_uses(sparse, written):
    model, initial, expected = sparse
    found = gradbound.measure_model(written(copy.deepcopy(model)), images(), initial)
    assert len(found) == 31
    assert found | {"parameters": 0} == pytest.approx(expected | {"parameters": 0}, rel=2e-3)


@pytest.mark.parametrize("kind", [nn.GRU, nn.MultiheadAttention])
def test_a_pruned_weight_of_any_layer_counts_as_it_is_used(kind):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.start = kind(4, 4), nn.Parameter(torch.randn(1, 1, 4))

        def forward(self, x):
            x = torch.cat([x[None], 2 * self.start.expand(1, len(x), 4)])
            return self.layer(*[x] * (1 if kind is nn.GRU else 3))[0][-1]

    model = Net()
    name, weight = next(model.layer.named_parameters())
    mask = prune.random_unstructured(model.layer, name, 0.5).get_buffer(f"{name}_mask")
    whole = sum(w.square().sum() for w in model.layer.parameters() if w.dim() > 1)
    found = gradbound.measure_model(model, blobs(d=4), measures="frobenius_norm")["frobenius_norm"]
    assert found == pytest.approx((whole - (weight * (1 - mask)).square().sum()).item())


def test_a_layer_that_only_a_late_example_reaches_counts():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.common, self.rare = nn.Linear(5, 3), nn.Linear(5, 3)

        def forward(self, x):
            rare = x[:, :1] > 50
            return self.common(x) + (self.rare(x) * rare if rare.any() else 0)

    model, (x, y) = Routed(), blobs()
    x[77, 0] = 99
    found = gradbound.measure_model(model, (x, y), measures="frobenius_norm")["frobenius_norm"]
    assert found == pytest.approx(sum(m.weight.square().sum().item() for m in model.children()))


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Skip(nn.Linear):
    def forward(self, x):
        return x + functional.relu(super().forward(x))


@pytest.mark.parametrize(
    ("middle", "refused", "why", "kept"),
    [
        (nn.Tanh, "path_norm", "applies tanh", "spectral_product"),
        (nn.LeakyReLU, "path_norm", "applies leaky_relu", "spectral_product"),
        (nn.ReLU6, "path_norm", "applies hardtanh", "spectral_product"),
        (lambda: Applies(functional.relu6), "path_norm", "applies relu6", "spectral_product"),
        (lambda: Applies(lambda x: x.relu() + 3), "path_norm", "applies add", "frobenius_norm"),
        (lambda: Skip(6, 6), "spectral_sum", "merges paths", "path_norm"),
        (lambda: nn.LayerNorm(6), "spectral_product", "1.weight belongs to no", "frobenius_norm"),
        (
            lambda: nn.LayerNorm(6, elementwise_affine=False),
            "spectral_sum",
            "layer_norm",
            "flatness",
        ),
        (
            lambda: nn.Sequential(nn.ReLU(), nn.BatchNorm1d(6)),
            "path_norm",
            "fold",
            "pacbayes_init",
        ),
    ],
)
def test_a_measure_that_does_not_apply_says_why_and_gives_no_number(middle, refused, why, kept):
    model, initial = fit(nn.Sequential(nn.Linear(5, 6), middle(), nn.Linear(6, 3)), *blobs(), 20)
    found = gradbound.measure_model(model, blobs(), initial, measures=[refused, kept])
    assert list(found) == [kept] and why in found.not_applicable[refused]
    with pytest.raises(KeyError, match=why):
        found[refused]


def test_every_measure_has_a_number_or_a_reason_for_any_model():
    for model in (
        Transformer(),
        nn.Identity(),
        nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)),
    ):
        found = gradbound.measure_model(model, blobs(30))
        assert {*found, *found.not_applicable} == set(our_measures(["all"])) and "jacobian" in found
        assert "tenth" in found.not_applicable["inverse_margin"]
        assert "flatness" in found.not_applicable


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_has_a_norm_unless_it_hides_a_batchnorm():
    model = convnet()
    plain, normalised = (
        gradbound.measure_model(torch.jit.script(net.eval()), images(), measures="frobenius_norm")
        for net in (model, convnet(nn.BatchNorm2d(4)))
    )
    expected = sum(model[i].weight.square().sum().item() for i in (0, -1))
    assert plain["frobenius_norm"] == pytest.approx(expected) and not normalised


def own_loss(outputs, labels):
    return outputs.square().sum(1)


@pytest.mark.parametrize("loss", ["nll", own_loss])
@pytest.mark.parametrize(
    "end",
    [
        nn.Softmax(1),
        nn.LogSoftmax(1),
        Applies(lambda z: z - z.logsumexp(1, keepdim=True)),
        Applies(lambda z: (e := (z - z.amax(1, keepdim=True)).exp()) / e.sum(1, keepdim=True)),
    ],
)
def test_a_last_softmax_leaves_the_measures_of_the_logits_alone(end, loss):
    # The last hidden layer is as wide as the logits.
    model = fit(nn.Sequential(nn.Linear(5, 3), nn.ReLU(), nn.Linear(3, 3)), *blobs())[0]
    names = ["jacobian", "input_margin", "flip_rate", *["path_norm"] * (type(end) is not Applies)]
    found, expected = (
        gradbound.measure_model(net, blobs(), measures=names, loss=loss)
        for net in (nn.Sequential(model, end), model)
    )
    assert len(found) == len(names) and found == pytest.approx(expected, rel=1e-4)


def test_flip_rate_with_two_examples_in_each_of_many_classes():
    """The classes have the covariance I, so the distance to the boundary says all."""
    means, y = torch.randn(1000, 32), torch.arange(2000) % 1000
    model, x = nn.Linear(32, 1000).requires_grad_(False), means[y] + torch.randn(2000, 32)
    model.weight.copy_(means), model.bias.copy_(-means.square().sum(1) / 2)
    best, (first, second) = (each.T for each in model(x).topk(2))
    distances = (best[0] - best[1]) / (means[first] - means[second]).norm(dim=1)
    names = ["held_out_flip_rate"]
    found = gradbound.measure_model(model, (x, y), held_out=(x, y), measures=names)
    assert found[names[0]] == pytest.approx(norm.cdf(-2 * distances).mean(), rel=0.05)
    alone = gradbound.measure_model(model, (x[:1000], y[:1000]), measures="flip_rate")
    assert "no class has two" in alone.not_applicable["flip_rate"]


def test_token_ids_are_measured_at_their_embeddings():
    ids = torch.randint(30, (300, 4))
    y, model = (ids[:, 0] < 15).long(), [nn.Embedding(30, 5), nn.Flatten(), nn.Linear(20, 2)]
    model, initial = fit(nn.Sequential(*model), ids, y, 150)
    found = gradbound.measure_model(model, (ids, y), initial)
    names = ["grad_sq", "jacobian", "input_margin", "flip_rate"]
    expected = gradbound.measure_model(model[1:], (model[0](ids), y), measures=names)
    expected["frobenius_norm"] = sum(model[i].weight.square().sum().item() for i in (0, 2))
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert len(expected) == 5 and "pacbayes_init" in found and "path_norm" in found.not_applicable


def test_an_own_measure_gets_copies_and_may_not_fail_silently():
    def destroys(model, initial, x, y):
        x.zero_(), model.weight.data.zero_()
        return math.nan

    def total(model, initial, x, y):
        return model(x).sum()

    model, (x, y) = nn.Linear(5, 3), blobs()
    found = gradbound.measure_model(model, (x, y), measures=[destroys, total])
    assert found == {"total": pytest.approx(model(x).sum().item())} and x.any()
    assert found.not_applicable == {"destroys": "its value is nan"}
    with pytest.raises(ModelError, match="must return one number"):
        gradbound.measure_model(model, (x, y), measures=[lambda model, initial, x, y: x])
    with pytest.raises(SettingError, match="same name"):
        gradbound.measure_model(model, (x, y), measures=[lambda *_: 1, lambda *_: 2])


def test_a_wrong_initial_model_is_refused():
    model = nn.Linear(5, 3)
    with pytest.raises(ModelError, match="deepcopy"):
        gradbound.measure_model(model, blobs(), initial=model)
    with pytest.raises(ModelError, match="same parameters"):
        gradbound.measure_model(model, blobs(), initial=nn.Linear(5, 4))
