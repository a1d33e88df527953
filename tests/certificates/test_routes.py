import dataclasses
import math

import pytest
import torch
from helpers import TINY, blobs, small_mlp, stored
from scipy.stats import beta
from torch import nn

import gradbound
from gradbound.certificates.routes import FROM_GIVEN_WEIGHTS, FROM_SCRATCH
from gradbound.cli.verify import main as verify
from gradbound.errors import VerificationError
from gradbound.store.files import load_artifact, save_artifact

DATA = blobs(n=600, separation=1.5)
QUICK = {"prior_epochs": 5, "prior_learning_rate": 0.1, "epochs": 3, "candidates": 2}


def held_out_errors(method, **settings):
    seen = []

    def trainer(model, x, y):
        seen.append(x)
        model.weight.data = torch.stack([x[y == label].mean(0) for label in range(3)])

    certificate = gradbound.certify(nn.Linear(5, 3), DATA, 0, trainer, method=method, **settings)
    ((share,), (x, y)) = seen, DATA
    rest = ~torch.isin(x[:, 0], share[:, 0])
    return certificate, (certificate.network(x).argmax(1) != y)[rest], y[rest]


@pytest.mark.parametrize(("method", "share"), [("hold_out", 1), ("tightest", 0.8)])
def test_holding_out_is_the_binomial_limit_at_its_share_of_delta(method, share):
    certificate, wrong, y = held_out_errors(method, choices=3, **QUICK)
    errors, delta = int(wrong.sum()), share * 0.035 / 3
    assert (certificate.n, len(wrong), certificate.confidence) == (300, 300, pytest.approx(0.965))
    assert certificate.risk_bound == pytest.approx(beta.isf(delta, errors + 1, 300 - errors))
    errors, n = int(wrong[y == 0].sum()), int((y == 0).sum())
    assert certificate.per_class[0] == pytest.approx(beta.isf(delta / 3, errors + 1, n - errors))
    assert sum(FROM_SCRATCH.values()) == sum(FROM_GIVEN_WEIGHTS.values()) == 1


def test_groups_are_held_out_whole():
    certificate, wrong, _ = held_out_errors("hold_out", groups=torch.arange(600) // 2)
    expected = gradbound.kl_inverse(wrong.double().mean().item(), math.log(1 / 0.035) / 150)
    assert (certificate.n, certificate.risk_bound) == (150, pytest.approx(expected))


def test_a_pac_bayes_route_that_wins_keeps_its_own_prior(tmp_path):
    def spoil(model, x, y):
        nn.init.zeros_(model.weight)
        model.bias.data = torch.tensor([1e4, 0, 0])

    fit = {"epochs": 20, "learning_rate": 0.3}
    best = gradbound.certify(nn.Linear(5, 3), DATA, 0, spoil, method="tightest", **fit)
    nats = best.drawn.log_ratio + math.log(33 * 16 * 2 * math.sqrt(600) / (0.1 * 0.035))
    assert best.risk_bound == pytest.approx(gradbound.kl_inverse(best.empirical_risk, nats / 600))
    best.save(tmp_path / "saved")
    loaded = gradbound.Certificate.load(tmp_path / "saved", nn.Linear(5, 3))
    assert loaded.verify(DATA).empirical_risk == best.empirical_risk


def test_good_weights_from_elsewhere_are_tested_on_all_the_data():
    x, model = torch.randn(200, 3), nn.Linear(3, 3, bias=False)
    model.weight.data = torch.eye(3)
    best = gradbound.certify(
        model, (x, x.argmax(1)), method="tightest", prior="independent", **QUICK
    )
    assert best.risk_bound == pytest.approx(1 - (0.35 * 0.035) ** (1 / 200))
    assert torch.equal(best.network.weight, model.weight)


def test_all_routes_share_one_pass_of_a_frozen_backbone():
    rows = []

    class Backbone(nn.Linear):
        def forward(self, x):
            rows.append(len(x))
            return super().forward(x.repeat(1, 40))

    model = nn.Sequential(Backbone(200, 6).requires_grad_(False), nn.Linear(6, 3))
    gradbound.certify(model, DATA, method="tightest", independent="0", **QUICK)
    assert [count for count in rows if count > 100] == [600]


def test_it_is_verified_and_neither_a_tuned_network_nor_a_cheaper_route_is(tmp_path):
    path = tmp_path / "saved"
    gradbound.certify(small_mlp(), DATA, method="hold_out", **QUICK).save(path)
    loaded = gradbound.Certificate.load(path, small_mlp())
    assert loaded.verify(DATA).empirical_risk == loaded.empirical_risk
    tuned = {name: 2 * weight for name, weight in loaded.drawn.weights.items()}
    with pytest.raises(VerificationError, match="not one of the draws"):
        dataclasses.replace(loaded, drawn=dataclasses.replace(loaded.drawn, weights=tuned)).verify(
            DATA
        )
    saved = load_artifact(path)
    saved.info["certificate"]["settings"] |= {"method": "tightest", "route": "learnt_prior"}
    save_artifact(path, saved)
    with pytest.raises(VerificationError, match="do not belong together"):
        gradbound.Certificate.load(path, small_mlp())


def test_the_shell_takes_the_method(gradbound_cli, out):
    fit = ("posterior.method=tightest", "posterior.epochs=2", "posterior.prior_epochs=5")
    gradbound_cli("experiment=certify", *fit)
    assert sorted(gradbound.load_results(out).bound) == ["test_set", "tightest"]
    data = [setting for setting in TINY if setting.startswith("dataset")]
    assert verify([str(stored(out, "certificate")[0]), *data]) == 0


def test_python_verifies_the_held_out_part_or_says_that_it_has_not():
    (x, y), model = blobs(600, separation=2), small_mlp()
    train, test = (x[:300], y[:300]), (x[300:], y[300:])
    honest = gradbound.certify(model, train, method="hold_out", prior_epochs=2, held_out=test)
    assert honest.verify(train, held_out=test).unchecked == ()
    fewer = dataclasses.replace(honest.test_set_bound, errors=0, classes=())
    edited = dataclasses.replace(honest, test_set_bound=fewer, held_out_error=0.0).restated()
    assert edited.verify(train).unchecked == ("held_out_error", "test_set_bound")
    with pytest.raises(VerificationError, match="differs from the labels"):
        edited.verify(train, held_out=test)


def test_a_later_route_does_not_count_errors_with_an_earlier_routes_fixed_tensors():
    frozen = nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 8)).requires_grad_(False)
    model = nn.Sequential(frozen, nn.utils.parametrizations.spectral_norm(nn.Linear(8, 3)))
    settings = QUICK | {"centre": "zero", "independent": "0"}
    found = gradbound.certify(model, DATA, method="tightest", **settings)
    assert found.verify(DATA).empirical_risk == found.empirical_risk
    assert (found.network(DATA[0]).argmax(1) != DATA[1]).float().mean() < found.risk_bound
