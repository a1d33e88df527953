"""What callers may rely on, whichever fast path they get."""

import subprocess
from typing import get_args

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torchvision.transforms.v2 import Lambda

import gradbound
from gradbound import fast, models
from gradbound.errors import SettingError
from gradbound.fast import batchnorm
from gradbound.store.records import Records

MANY = 10**9
USES = get_args(fast.Use)
X, Y = torch.randn(60, 1, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(60) % 2


def pooled(inputs=1):
    return nn.Conv2d(inputs, 8, 3), nn.ReLU(), nn.MaxPool2d(2)


class View(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


def fast_paths(out):
    ((_, record),) = Records(out).done.items()
    return {origin["stage"]: origin["fast_paths"] for origin in record["origins"]}


@pytest.mark.parametrize("use", ["fitting", "penalty"])
def test_prepared_nets_take_other_weights_under_the_models_names(use):
    model = nn.Sequential(*pooled(), nn.Flatten(), nn.Linear(72, 2))
    weights = {name: torch.randn_like(value) for name, value in model.named_parameters()}
    found = functional_call(fast.prepare(model, use), weights, (X,), strict=True)
    torch.testing.assert_close(found, functional_call(model, weights, (X,)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    "after",
    [
        [View(), nn.Linear(72, 2)],
        [nn.BatchNorm2d(8), View()],
        [Lambda(lambda x: x.view(len(x), -1)), nn.Linear(72, 2)],
        [nn.Conv2d(8, 4, 3, padding=1)],
    ],
    ids=["own layer", "own layer further on", "own function", "own loss"],
)
def test_the_users_code_can_view_what_it_gets(use, after):
    model = nn.Sequential(*pooled(), *after)
    found = fast.prepare(model, use, MANY)(X)
    torch.testing.assert_close(found.view(60, -1), model(X).view(60, -1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("use", ["training", "probing", "penalty"])
def test_the_users_backward_code_can_view_its_gradient(use):
    seen = []
    model = nn.Sequential(nn.Conv2d(1, 3, 1), *pooled(3), nn.Flatten())
    model[0].register_full_backward_pre_hook(lambda _, given: seen.append(given[0].view(60, -1)))
    for network in (model, fast.prepare(model, use, MANY)):
        network(X.clone().requires_grad_()).square().sum().backward()
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)


def test_every_function_takes_a_model_with_its_own_view():
    model = nn.Sequential(*pooled(), View(), nn.Linear(72, 2))
    twin, data = nn.Sequential(*model[:3], nn.Flatten(), model[4]), (X, Y)
    for measure in (
        lambda net: gradbound.probe(net, data).mean_grad_sq,
        lambda net: gradbound.test_set_bound(net, data).risk_bound,
        lambda net: gradbound.certify(net, data, epochs=2, draws=60).risk_bound,
        lambda net: gradbound.gradient_bound(net, data, (X + 1, Y), epochs=2, draws=2).bound.value,
    ):
        assert measure(model) == pytest.approx(measure(twin), rel=1e-4)


def test_a_backward_pre_hook_is_kept():
    model = nn.Sequential(*pooled(), nn.Flatten(), nn.Linear(72, 2))
    before = gradbound.probe(model, (X, Y)).mean_grad_sq
    model[0].register_full_backward_pre_hook(lambda _, gradients: (gradients[0] / 2,))
    assert gradbound.probe(model, (X, Y)).mean_grad_sq == pytest.approx(before / 4, rel=1e-3)


def test_a_hook_on_all_modules_sees_every_layer():
    model, seen = nn.Sequential(*pooled(), nn.Flatten()), []
    with nn.modules.module.register_module_forward_pre_hook(lambda layer, _: seen.append(layer)):
        fast.prepare(model, "probing")(X)
    assert seen == [model, *model]


def test_turning_the_kernels_off_gives_the_model_itself_and_compiles_nothing(monkeypatch):
    monkeypatch.setenv("GRADBOUND_KERNELS", "off")
    monkeypatch.setattr(subprocess, "run", None)
    model = models.cnn((1, 8, 8), 2, width=7)
    assert all(fast.prepare(model, use, MANY) is model for use in USES)
    assert fast.prepare_sweep(models.mlp((4,), 2, width=3)) is None
    with fast.recording() as ran:
        gradbound.probe_prior(model, (X, Y), draws=1)
    assert not ran
    monkeypatch.setenv("GRADBOUND_KERNELS", "0")
    with pytest.raises(SettingError, match="GRADBOUND_KERNELS='0' is not allowed"):
        fast.prepare(model, "probing")


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("mlp", {"train": ["mlp_sgd"], "prior": ["mlp_sweep"], "isotropic": []}),
        (
            "cnn",
            {
                "train": ["conv_pool"],
                "prior": ["cnn_sweep", "conv_pool"],
                "isotropic": ["conv_pool"],
            },
        ),
    ],
)
def test_a_record_names_the_paths_that_ran(model, expected, gradbound_cli, out, monkeypatch):
    if batchnorm.compiled_kernel() is None:
        pytest.skip("no C compiler with OpenMP")
    gradbound_cli(f"model={model}")
    assert fast_paths(out) == expected
    with_paths = gradbound.load_results(out.rename(out.with_name("fast")))
    monkeypatch.setenv("GRADBOUND_KERNELS", "off")
    gradbound_cli(f"model={model}")
    assert fast_paths(out) == {stage: [] for stage in expected}
    for column in ("train_loss", "mean_s"):
        found = gradbound.load_results(out)[column][0]
        assert found == pytest.approx(with_paths[column][0], rel=1e-3, abs=0)


def test_a_stage_inside_another_keeps_its_paths_to_itself():
    with fast.recording() as outer, fast.recording() as inner:
        gradbound.probe_prior(models.mlp((1, 8, 8), 2, width=3), (X, Y), draws=1)
    assert (outer, inner) == (set(), {"mlp_sweep"})
