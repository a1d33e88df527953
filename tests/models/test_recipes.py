import json
import re

import pytest
from helpers import ROOT

from gradbound.bounds.risk import rounded_up
from gradbound.cli.verify import main as verify

DATA = ("dataset=gaussian_mixture", "dataset.train_size=200", "dataset.test_size=60")
SHORT = ("posterior.epochs=1", "posterior.candidates=2")
LEARNT = ("posterior.prior_epochs=1", "model.channels=[4]")


@pytest.mark.parametrize(
    ("name", "shape", "changes"),
    [
        ("mnist_scattering", "[1,10,14]", ()),
        ("mnist_scattering", "[1,8,8]", ("model.deskew=false",)),
        ("cifar10_scattering", "[3,8,8]", ("model.bands=1",)),
        ("cifar10_network", "[3,8,8]", LEARNT),
        ("mnist_checkpoint", "[1,8,8]", (*LEARNT, "train.epochs=1")),
    ],
)
def test_a_recipe_takes_other_data_and_its_file_is_verified(
    gradbound_cli, out, name, shape, changes
):
    data = (*DATA, f"dataset.shape={shape}")
    printed = gradbound_cli(f"experiment=certify_{name}", *data, *SHORT, *changes, base=())
    assert "with confidence 0.965 (certificate" in printed
    assert "as it is" in printed
    (file,) = out.glob("store/c*/*.safetensors")
    assert verify([str(file), *data]) == 0


def test_the_manuals_table_is_the_references():
    files = (ROOT / "outputs/reference/runs").glob("*.json")
    runs = (json.loads(file.read_text())["record"] for file in files)
    stored = {run["labels"]["experiment"]: run["rows"] for run in runs}
    line = r"^\| `(\w+)` \|.*\*\*(.+)\*\* \|.*\| (\S+) \| (\S+) \|$"
    table = re.findall(line, (ROOT / "docs/records.md").read_text(), re.MULTILINE)
    assert len(table) == 5
    for name, bound, error, beside in table:
        ours, *others = stored[f"certify_{name}"]
        (test_set,) = (row for row in others if row["bound"] == "test_set")
        assert (bound, beside) == (rounded_up(ours["value"]), rounded_up(test_set["value"]))
        assert (float(error), ours["confidence"]) == pytest.approx((ours["held_out"], 0.965))
