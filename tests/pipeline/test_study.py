"""Subsamples, label noise, the stopping loss and measures, from the shell to the report."""

import json
import lzma
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, stored
from scipy.stats import kendalltau

import gradbound
from gradbound.cli import report
from gradbound.data.sources import open_source
from gradbound.data.split import Source, Split
from gradbound.data.subsample import subsampled
from gradbound.errors import SettingError, StoreError
from gradbound.paper.build import build_report
from gradbound.report.runs import merged_runs, read_results
from gradbound.report.selection import current
from gradbound.store.files import read_info
from gradbound.store.records import Records

DIGITS = ("profile=paper", "device=cpu", "dataset=mnist_sample", "dataset.train_size=60")
DIGITS += ("model.depth=2", "model.width=8", "train.learning_rate=0.05", "prior=none")


@pytest.fixture
def own_module(monkeypatch):
    """Writes study_own.py anew, as a user who edits it between two commands."""

    def write(source):
        Path("study_own.py").write_text(source)
        sys.modules.pop("study_own", None)

    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    sys.modules.pop("study_own", None)


def test_a_subsample_is_random_nested_and_has_the_share_of_wrong_labels():
    whole = Split(np.arange(1000.0)[:, None], np.arange(1000) // 250, np.arange(1000))
    source = Source.of(whole, whole, 4)
    small, large = (subsampled(source, size, 0.25).split("train") for size in (100, 400))
    assert len(set(small.groups)) == 100 and set(small.groups) < set(large.groups)
    assert (large.x[:, 0] == large.groups).all() and 450 < large.groups.mean() < 550
    shifts = (large.y - whole.y[large.groups]) % 4
    assert (shifts != 0).sum() == 100 and set(shifts) == {0, 1, 2, 3}
    assert subsampled(source, 100, 0.25).split("test") is whole and whole.y.sum() == 1500


def test_training_stops_at_the_first_epoch_that_reaches_the_loss(gradbound_cli, out):
    gradbound_cli("train.stop_loss=0.5", base=DIGITS)
    info = read_info(stored(out, "train")[0])
    epochs = len(info["history"])
    assert info["scores"]["train_loss"] <= 0.5 and 1 < epochs < 50
    printed = gradbound_cli("train.stop_loss=0.5", f"train.epochs={epochs - 1}", base=DIGITS)
    assert "train.stop_loss was not reached" in printed and "m = 60" in printed
    gradbound_cli(f"train.epochs={epochs}", base=DIGITS)
    losses = sorted(gradbound.load_results(out).train_loss)
    assert losses[0] == losses[1] <= 0.5 < losses[2]


def test_a_new_or_edited_measure_trains_nothing_again(gradbound_cli, own_module, out):
    gradbound_cli("measures=path_norm", base=DIGITS)
    for factor in (2, 30, 2):
        own_module(f"def size(model, initial, x, y):\n    return {factor} * len(x)\n")
        printed = gradbound_cli("measures=[grad_sq,study_own.size]", base=DIGITS)
        (run,) = merged_runs(out)
        values = run["measures"]["values"]
        assert values["study_own.size"] == 60 * factor and f" {60 * factor} " in printed
        assert set(values) == {"path_norm", "grad_sq", "study_own.size"}
    assert len(stored(out, "train")) == 1 and len(stored(out, "measures")) == 4


def test_after_an_undone_edit_the_report_shows_the_restored_run(gradbound_cli, own_module, out):
    shown = []
    for factor in (1, 9, 1):
        loss = f"{factor} * cross_entropy(z, y, reduction='none')"
        own_module(f"from torch.nn.functional import cross_entropy\nloss = lambda z, y: {loss}\n")
        printed = gradbound_cli("loss=study_own.loss", "train.epochs=1", base=DIGITS)
        shown += current(read_results(out)).values("test_loss")
    assert shown[0] == shown[2] != shown[1] and len(shown) == 3 and "0 models to train" in printed
    assert "0 runs to do" in gradbound_cli("loss=study_own.loss", "train.epochs=1", base=DIGITS)


def test_a_loaded_model_takes_raw_inputs_and_gives_the_stored_numbers(gradbound_cli, out):
    gradbound_cli("dataset.standardise=true", "measures=[frobenius_norm]", base=DIGITS)
    (run,) = merged_runs(out)
    model = gradbound.load_model(out, run["run_id"])
    test = open_source("mnist_sample", {}, out).split("test")
    x, y = torch.tensor(test.floats()), torch.tensor(test.y)
    loss = torch.nn.functional.cross_entropy(model(x), y).item()
    assert loss == pytest.approx(run["scores"]["test_loss"], rel=1e-5)
    found = gradbound.measure_model(model, (x, y), measures="frobenius_norm")
    assert found == pytest.approx(run["measures"]["values"])
    with pytest.raises(StoreError, match="no finished run"):
        gradbound.load_model(out, run["run_id"][:8])
    stored(out, "train")[0].unlink()
    with pytest.raises(StoreError, match="are gone"):
        gradbound.load_model(out, run["run_id"])


def test_loading_refuses_an_edited_forward_but_not_an_edited_comment(
    gradbound_cli, own_module, out
):
    code = (
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def __init__(self):\n        super().__init__(16, 3)\n"
        "    def forward(self, x):\n        return super().forward(x.flatten(1)).softmax(1)\n"
    )
    own_module(code)
    data = "dataset=gaussian_mixture", "dataset.shape=[1,4,4]", "dataset.classes=3"
    data += ("dataset.train_size=50", "dataset.test_size=50", "dataset.standardise=true")
    own = "model=custom", "model._target_=study_own.Net", "prior=none", "train.epochs=1"
    gradbound_cli("profile=paper", "device=cpu", base=(*data, *own))
    (run,) = merged_runs(out)
    own_module(code + "# A remark.\n")
    assert gradbound.load_model(out, run["run_id"]).weight.shape == (3, 16)
    # This changes no prediction.
    own_module(code.replace(".softmax", ".div(2).softmax"))
    with pytest.raises(StoreError, match="has changed since the run"):
        gradbound.load_model(out, run["run_id"])


def test_loading_calls_the_users_code_but_no_other_that_a_record_names(
    gradbound_cli, own_module, out
):
    own_module(
        "from torch import nn\n"
        "class Rows(list):\n"
        "    def __init__(self, train_size):\n"
        "        super().__init__(([i % 2, i / 50], i % 2) for i in range(train_size))\n"
        "def net():\n    return nn.Linear(2, 2)\n"
    )
    own = ("model=custom", "model._target_=study_own.net", "dataset=custom", "prior=none")
    own += ("dataset._target_=study_own.Rows", "dataset.train_size=50", "train.epochs=1")
    assert "m = 40" in gradbound_cli("profile=paper", "device=cpu", base=own)
    ((name, record),) = Records(out).done.items()
    assert gradbound.load_model(out, record["run_id"]).weight.shape == (2, 2)
    record["config"]["model"]["arguments"] = {"_target_": "os.mkdir", "path": "made"}
    Records(out).done.write(name, record)
    with pytest.raises(SettingError, match="trust=True"):
        gradbound.load_model(out, record["run_id"])
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("settings", "status", "message"),
    [
        ("dataset.label_noise=0.1 posterior=certificate", 2, "needs the true labels"),
        ("dataset.label_noise=0.1 posterior=gradient", 2, "needs the true labels"),
        ("dataset.label_noise=1", 2, "dataset.label_noise=1 is not allowed"),
        ("dataset.train_size=4001", 1, "more than the 4,000"),
        ("dataset=npz dataset.path=a.npz dataset.group=id posterior=certificate", 2, "groups"),
        ("measures=pathnorm", 2, "path_norm"),
        ("measures=all train=none", 2, "needs a trained net"),
    ],
)
def test_what_would_mislead_is_refused(gradbound_cli, settings, status, message):
    assert message in gradbound_cli(*settings.split(), status=status, base=DIGITS)


def test_the_report_ranks_the_nets_that_reached_the_loss(gradbound_cli, out):
    sweep = ("-m", "train.learning_rate=1e-6,0.1,0.3", "dataset.label_noise=0,0.1", "seed=0,1")
    sizes = ("train.epochs=8", "train.batch_size=50", "model.depth=1", "dataset.std=0.2")
    gradbound_cli(*sweep, *sizes, "train.stop_loss=1.05", "measures=[grad_sq,path_norm]")
    folder = build_report(out)
    nets, ranking = (pd.read_csv(folder / f"{name}.csv") for name in ("measures", "ranking"))
    results = gradbound.load_results(out).groupby("run_id").first().loc[nets.run_id]
    assert list(nets.gap) == pytest.approx(list(results.train_accuracy - results.test_accuracy))
    assert list(nets.fitted) == list(nets["train.learning_rate"] > 1e-6)
    clean = nets[nets.fitted & (nets["dataset.label_noise"] == 0)]
    scores = ranking.query("part == 'm = 200, clean labels'").set_index("measure")
    tau = kendalltau(clean.grad_sq, clean.gap)[0]
    assert scores.tau["grad_sq"] == pytest.approx(tau, abs=1e-4) and set(scores.nets) == {4}
    by_loss = abs(kendalltau(results.train_loss[clean.run_id], clean.gap)[0])
    assert list(scores.tau.filter(like="train_loss")) == pytest.approx([by_loss], abs=1e-4)
    assert scores.tau["log10_complexity_term"] == 0 and "log10_whole_bound" in scores.index
    page = (folder / "study.html").read_text()
    assert f"the gap is {tau:z.2f},".replace("-", "−") in page
    assert "For 4 mlp nets" in page and "Of all 12 nets, 4 did not fit" in page
    assert nets.notna().any().all()
    plots = folder / "figure_measures_gaussian_mixture.png"
    assert not plots.exists() and report.main([f"output_dir={out}", "scatter=true"]) == 0
    drawn = plots.read_bytes()
    plots.write_bytes(b"out of date")
    (of_nets_that_are_gone := folder / "figure_measures_old.pdf").touch()
    build_report(out)
    assert not of_nets_that_are_gone.exists()
    assert drawn.startswith(b"\x89PNG") and plots.read_bytes() == drawn


def test_packed_records_are_read_like_the_others(gradbound_cli, out):
    gradbound_cli("seed=[0,1]", "prior=none", base=TINY)
    before, files = merged_runs(out), list((out / "runs").iterdir())
    (out / "runs/all.jsonl.xz").write_bytes(lzma.compress(b"".join(map(Path.read_bytes, files))))
    for path in files:
        path.unlink()
    assert json.dumps(merged_runs(out)) == json.dumps(before) != "[]"
