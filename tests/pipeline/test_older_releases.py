"""Earlier releases wrote the folders in tests/fixtures, which are never written again."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, stored

import gradbound
from gradbound import models
from gradbound.cli.verify import main as verify
from gradbound.data.builtin import mnist_sample
from gradbound.errors import SettingError, VerificationError
from gradbound.store.features import FeatureStore
from gradbound.store.files import load_artifact, save_artifact
from gradbound.store.migrate import upgraded_settings
from gradbound.store.records import Records

FIRST, SECOND, THIRD = (ROOT / "tests/fixtures" / n for n in ("format_1", "version_2", "version_3"))
MIXTURE = ("dataset=gaussian_mixture", "dataset.shape=[1,4,4]", "dataset.classes=3")
MIXTURE += ("dataset.train_size=200", "dataset.test_size=90")
ROWS = ("dataset=csv", "dataset.label=y", f"dataset.path={THIRD / 'rows.csv'}")
VISITS = (*ROWS[:2], f"dataset.path={THIRD / 'visits.csv'}", "dataset.group=patient")


@pytest.mark.parametrize(("folder", "runs"), [(FIRST, 4), (SECOND, 5), (THIRD, 9)])
def test_a_folder_opens_whole(folder, runs):
    expected, found = pd.read_csv(folder / "results.csv"), gradbound.load_results(folder)
    found = found.query("bound != 'paper_recipe'").reset_index()
    assert len(found) == len(expected)
    for column in expected.dropna(axis=1, how="all"):
        known = expected[column].dropna()
        pd.testing.assert_series_equal(found[column][known.index], known, check_dtype=False)
    assert found.query("kind == 'certificate'")[["choices", "search"]].notna().all(axis=None)
    assert all(load_artifact(path).info for path in folder.glob("store/*/*.safetensors"))
    records = [record for _, record in Records(folder).done.items()]
    assert len(records) == runs
    assert all((folder / r["certificate_file"]).exists() for r in records if r["certificate"])


def test_a_run_stored_before_a_setting_existed_shows_the_value_that_it_used():
    used = gradbound.load_results(FIRST).query("train == 'sgd'")
    newer = used[["model.activation", "train.optimizer", "train.weight_decay"]].drop_duplicates()
    assert newer.to_numpy().tolist() == [["relu", "torch.optim.SGD", 0]]
    assert upgraded_settings({"model._target_": "gradbound.models.resnet18"})["model.dropout"] == 0


def test_stored_measures_and_features_are_read():
    (record,) = (r for _, r in Records(THIRD).done.items() if "measures" in r)
    assert record["measures"]["values"]["frobenius_norm"] == pytest.approx(3.61, abs=0.005)
    x, asked = np.arange(12, dtype="f").reshape(4, 3), []
    store = FeatureStore(THIRD / "features/tiny")
    assert (store.features(x, lambda at: asked.extend(at) or 2 * x[at]) == 2 * x).all()
    assert len(asked) < 4


def saved_bounds():
    for folder in (FIRST, SECOND, THIRD):
        for stage in ("certificate", "checkpoint", "restated"):
            yield from stored(folder, stage)


@pytest.mark.parametrize("path", list(saved_bounds()), ids=lambda path: path.stem[:6])
def test_a_runs_file_verifies_with_every_bound_that_it_stated(path, capsys):
    info = load_artifact(path).info
    data = {FIRST: ["dataset=mnist_sample"], SECOND: MIXTURE, THIRD: ROWS}[path.parents[2]]
    data = VISITS if info["certificate"].get("grouped") else data
    assert verify([str(path), *data, "--seed=0"]) == 0
    printed = capsys.readouterr().out
    lines = [line.strip() for line in info["text"].splitlines()]
    stated = [line[: line.index(" with ")] for line in lines if line.startswith("0-1 risk ≤")]
    stated += [line for line in lines if line.startswith(("The error is at most", "δ = 0.01"))]
    assert stated and [line for line in stated if line not in printed] == []


def test_the_first_releases_certificate_verifies_from_python():
    model, train = models.mlp((1, 28, 28), 10, depth=2, width=3), mnist_sample().split("train")
    certificate = gradbound.Certificate.load(stored(FIRST, "certificate")[0], model)
    found = certificate.verify((train.floats(), train.y), seed=0)
    assert found.draws >= 2000 and "discounted" in found.unchecked


@pytest.mark.parametrize(("route", "share"), [("learnt_prior", 0.1), ("as_given", 0.35)])
def test_a_route_of_tightest_keeps_the_share_of_delta_that_it_had(route, share, tmp_path):
    table, path = pd.read_csv(THIRD / "rows.csv"), THIRD / f"{route}.safetensors"
    data = torch.tensor(table.iloc[:, :4].to_numpy()).float(), torch.tensor(table.y)
    model, saved = torch.nn.Linear(4, 3, bias=route != "as_given"), load_artifact(path)
    certificate, old = gradbound.Certificate.load(path, model), saved.info["certificate"]
    assert certificate.ledger[0].prices["the routes that were tried"] == pytest.approx(
        -np.log(share)
    )
    for name in (
        "risk_bound",
        "kl",
        "n",
        "empirical_risk",
        "empirical_upper",
        "draws",
        "discounted",
    ):
        assert getattr(certificate, name) == pytest.approx(old[name], rel=1e-12)
    certificate.save(tmp_path / "again")
    again = gradbound.Certificate.load(tmp_path / "again", model)
    assert str(again) == str(certificate)
    assert again.verify(data).empirical_risk == pytest.approx(old["empirical_risk"])
    with pytest.raises(SettingError, match=r"fitted on|without its predictions"):
        again.metrics()
    old["classes"][1]["errors"] = 0
    save_artifact(tmp_path / "edited", saved)
    with pytest.raises(VerificationError, match="times in class 1"):
        gradbound.Certificate.load(tmp_path / "edited", model).verify(data)
