"""Every documented name, command and config key of the first release keeps working."""

import csv
import inspect
import json
import re
import sys
import tomllib
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml
from helpers import ROOT, blobs, small_mlp

import gradbound
import gradbound.models
from gradbound.config.expand import Expander
from gradbound.pipeline.resolve import runs_from
from gradbound.store.records import flat_settings

RELEASE = yaml.safe_load((ROOT / "tests/fixtures/first_release.yaml").read_text())
REFERENCE = ROOT / "outputs/reference"
OWN_MODULE = """
import torch
class Net(torch.nn.Linear):
    def __init__(self, hidden=1):
        super().__init__(hidden, 2)
class MyData(torch.utils.data.Dataset):
    def __init__(self, root=".", train=True):
        pass
"""


@pytest.fixture
def runs_of(monkeypatch):
    """The checked runs of a command line, with the user's module at hand."""
    Path("my_module.py").write_text(OWN_MODULE)
    monkeypatch.syspath_prepend(Path.cwd())

    def expand(*arguments):
        expander = Expander([a for a in arguments if a != "-m"], multirun="-m" in arguments)
        configs = expander.configs("paper")
        return [run for config in configs for run in runs_from(expander.resolved(config))]

    yield expand
    sys.modules.pop("my_module", None)


def typed(value):
    return value if isinstance(value, str) else json.dumps(value)


@pytest.mark.parametrize(("name", "arguments"), RELEASE["functions"].items())
def test_arguments_keep_their_names_and_places(name, arguments):
    parameters = inspect.signature(attrgetter(name)(gradbound)).parameters.values()
    ordinary = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert [name for name in ordinary if name != "self"][: len(arguments)] == arguments


@pytest.mark.parametrize(
    ("function", "posterior"), [("certify", "certificate"), ("gradient_bound", "gradient")]
)
def test_a_posteriors_settings_are_still_keywords(function, posterior):
    keywords = inspect.signature(getattr(gradbound, function)).parameters
    assert RELEASE["settings"]["posterior"][posterior].keys() <= keywords.keys()


def test_results_keep_their_attributes():
    model, data, held_out = small_mlp(), blobs(), blobs(seed=1)
    probe, prior = gradbound.probe(model, data), gradbound.probe_prior(model, data, draws=2)
    certificate = gradbound.certify(model, data, epochs=1, draws=120)
    result = gradbound.gradient_bound(model, data, held_out, epochs=1, draws=2)
    results = {
        **{"probe": probe, "terms": probe.terms(lam=10, m=100), "prior": prior},
        "complexity": prior.bounds(lam=10, m=100)["theorem_3_6"],
        **{"gradient_result": result, "gradient_bound": result.bound},
        "test_set_bound": gradbound.test_set_bound(model, held_out),
        **{"certificate": certificate, "posterior": certificate.posterior},
    }
    for name, attributes in RELEASE["attributes"].items():
        assert [a for a in attributes if not hasattr(results[name], a)] == [], name
    assert isinstance(certificate, gradbound.Certificate)
    with pytest.raises(gradbound.GradboundError):
        gradbound.probe(model, data, loss="none of ours")


@pytest.mark.parametrize("group", RELEASE["settings"])
def test_every_key_is_there_and_keeps_its_default(group):
    options = RELEASE["settings"][group]
    composer = Expander([]).composer
    for option, settings in options.items():
        found = composer.compose({group: option})[0][group]
        assert {key: found[key] for key in settings} == settings, option


def test_the_other_keys_and_options(runs_of):
    (run,) = runs_of(*(f"{key}={typed(value)}" for key, value in RELEASE["top_level"].items()))
    assert run.config() == runs_of()[0].config()
    for group, options in RELEASE["options"].items():
        assert set(options) <= {path.stem for path in (ROOT / "conf" / group).iterdir()}


@pytest.mark.parametrize("command", RELEASE["commands"])
def test_documented_commands_give_runs(command, runs_of):
    arguments = command.split()
    found = [flat_settings(run.config()) for run in runs_of(*arguments)]
    chosen = dict(a.split("=") for a in arguments if re.match("(dataset|model)=", a))
    assert found and all(chosen.items() <= settings.items() for settings in found)


def test_programs_and_make_targets():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert all(callable(resolve_name(scripts[name])) for name in RELEASE["programs"])
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(RELEASE["make_targets"]) <= set(targets)


def test_the_report_keeps_its_files_and_columns():
    assert set(RELEASE["report_files"]) <= {path.name for path in (REFERENCE / "report").iterdir()}
    for name, columns in RELEASE["columns"].items():
        with (REFERENCE / "report" / name).open(encoding="utf-8") as file:
            assert set(columns) <= set(next(csv.reader(file))), name
