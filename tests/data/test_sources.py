import pytest

from gradbound.data import builtin
from gradbound.data.sources import check_options, open_source
from gradbound.errors import SettingError

OWN = {
    "npz": {"path": "/a"},
    "folder": {"path": "/a"},
    "csv": {"path": "/a", "label": "y"},
    "custom": {"_target_": "a.B"},
}


@pytest.mark.parametrize(("source", "options"), OWN.items())
def test_a_made_split_is_by_class_except_for_certificates(source, options):
    assert check_options(source, options) == options | {"stratify": True}
    assert check_options(source, options, certifying=True) == options | {"stratify": False}
    with pytest.raises(SettingError, match=r"not i\.i\.d"):
        check_options(source, options | {"stratify": True}, certifying=True)


def test_stored_options_gain_no_key():
    assert check_options("mnist", {}, certifying=True) == {}
    given = {"path": "/a", "size": None, "stratify": True}
    assert check_options("folder", given | {"splits": None, "pixel_bits": None}) == given


def test_a_missing_option_is_named():
    with pytest.raises(SettingError, match=r"needs dataset\.label"):
        check_options("csv", {"path": "/a"})


@pytest.mark.parametrize(
    "options",
    [{"train_size": 1e12}, {"classes": 10**9}, {"shape": [10**5] * 2}, {"test_size": 10**7}],
)
def test_an_oversized_mixture_is_refused_before_it_is_made(options):
    with pytest.raises(SettingError, match=f"dataset.*{next(iter(options))}"):
        check_options("gaussian_mixture", options)


def test_a_mixture_as_large_as_cifar_is_allowed_and_made_in_pieces(monkeypatch):
    large = {"shape": [3, 32, 32], "train_size": 50_000, "test_size": 10_000, "classes": 1000}
    assert check_options("gaussian_mixture", large) == large
    whole = open_source("gaussian_mixture", {}, None).split("test")
    monkeypatch.setattr(builtin, "NUMBERS_AT_ONCE", 5000)
    assert open_source("gaussian_mixture", {}, None).split("test").fingerprint == whole.fingerprint
