"""tests/fixtures/format_1 was written by the commands below, and is never written again."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, stored

import gradbound
from gradbound import models
from gradbound.data.builtin import mnist_sample
from gradbound.pipeline.prior_stage import PRIOR_VERSION
from gradbound.pipeline.training import TRAIN_VERSION
from gradbound.posteriors.registry import POSTERIORS
from gradbound.store.files import load_artifact
from gradbound.store.records import Records

FIXTURE = ROOT / "tests/fixtures/format_1"
BASE = ("profile=paper", "device=cpu", "dataset=mnist_sample", "model.depth=2", "model.width=3")
SHORT = ("prior=none", "train.epochs=1", "posterior.epochs=1", "posterior.draws=2")
COMMANDS = (
    ("train.epochs=1", "prior.draws=2", "prior.examples=50", "posterior.draws=2"),
    ("posterior=dziugaite_roy", *SHORT),
    ("posterior=gradient", "posterior.centre=initialisation", *SHORT),
    ("experiment=certify", "posterior.prior=learnt", "posterior.prior_epochs=1", *SHORT),
)
LATER_COMMANDS = (("posterior=checkpoint", *SHORT),)
FORMAT_1_STAGES = ("train", "prior", "isotropic", "dziugaite_roy", "gradient", "certificate")
STAGE_VERSIONS = {"train": TRAIN_VERSION, "prior": PRIOR_VERSION} | {
    name: kind.version for name, kind in POSTERIORS.items()
}
# If one of these changes, the stage measures something else: raise its version,
# and put the new value here under the new number.
KNOWN_VALUES = {
    ("train", 1): ("theorem_3_6", "test_loss", 2.18098),
    ("prior", 1): ("theorem_3_6", "mean_s", 0.00393084),
    ("isotropic", 1): ("theorem_3_6", "empirical", 2.24674),
    ("dziugaite_roy", 2): ("dziugaite_roy", "kl", 1467.31),
    ("gradient", 1): ("posterior_gradient", "value", 2.48106),
    ("certificate", 2): ("pac_bayes_kl", "kl", 1.61949),
    ("checkpoint", 1): ("checkpoint", "empirical", 0.9365),
}


def test_each_stage_version_gives_its_known_value(gradbound_cli, out):
    for command in (*COMMANDS, *LATER_COMMANDS):
        gradbound_cli(*command, base=BASE)
    results = gradbound.load_results(out)
    # A checkpoint's run has a row for its second network too.
    second = results.posterior.eq("checkpoint") & results.bound.ne("checkpoint")
    results = results[~second].set_index("bound")
    for stage, version in STAGE_VERSIONS.items():
        bound, column, value = KNOWN_VALUES[stage, version]
        assert results.loc[bound, column] == pytest.approx(value, rel=2e-3), stage


def test_format_1_opens_whole():
    expected = pd.read_csv(FIXTURE / "results.csv")
    found = gradbound.load_results(FIXTURE)
    for column in expected.dropna(axis=1, how="all"):
        pd.testing.assert_series_equal(found[column], expected[column], check_dtype=False)
    assert len(list(Records(FIXTURE).done.items())) == len(COMMANDS)
    for stage in FORMAT_1_STAGES:
        assert load_artifact(stored(FIXTURE, stage)[0]).info["origin"]["stage"] == stage
    (checkpoint,) = map(load_artifact, stored(FIXTURE, "checkpoints"))
    assert np.isfinite(checkpoint.arrays["momentum/1.weight"]).all()
    model, train = models.mlp((1, 28, 28), 10, depth=2, width=3), mnist_sample().split("train")
    certificate = gradbound.Certificate.load(stored(FIXTURE, "certificate")[0], model)
    assert certificate.verify((train.floats(), train.y), seed=0).draws == certificate.draws


def test_format_1_is_reused_and_resumed(gradbound_cli, out):
    shutil.copytree(FIXTURE, out)
    for command in COMMANDS:
        gradbound_cli(*command, base=BASE)
    # Certificates of version 1 were made without today's checks, so they alone are made again.
    again = [stage for stage in FORMAT_1_STAGES if len(stored(out, stage)) > 1]
    assert again == ["dziugaite_roy", "certificate"]
    gradbound_cli("prior=none", "train.epochs=2", base=BASE)
    assert not stored(out, "checkpoints")


def test_a_run_stored_before_a_setting_existed_shows_the_value_that_it_used():
    used = gradbound.load_results(FIXTURE).query("train == 'sgd'")
    newer = used[["model.activation", "train.optimizer", "train.weight_decay"]].drop_duplicates()
    assert newer.to_numpy().tolist() == [["relu", "torch.optim.SGD", 0]]
