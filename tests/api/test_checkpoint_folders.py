"""A folder of the user's checkpoints, from Python and from the shell."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blobs, stored
from torch import nn

import gradbound
from gradbound.errors import DataError, SettingError
from gradbound.measure.checkpoints import find_checkpoints

X, Y = blobs(400, separation=1.5)
TRAIN, TEST = (X[:100], Y[:100]), (X[100:], Y[100:])
FEW = ["frobenius_distance", "disagreement", "grad_sq"]
SHELL = ("profile=paper", "device=cpu", "dataset=npz", "dataset.path=data.npz", "prior=none")
SHELL += ("model=mlp", "model.depth=2", "train.epochs=0", f"measures=[{','.join(FEW)}]")


def make(width=4):
    return gradbound.models.mlp((5,), 3, depth=2, width=width)


@pytest.fixture
def nets():
    """Two widths with two seeds each, a dead net and a diverged one."""
    Path("runs").mkdir()
    np.savez("data.npz", x_train=X[:100], y_train=Y[:100], x_test=X[100:], y_test=Y[100:])
    rows, found = ["file,initial,width,seed"], {}
    for index, (width, seed) in enumerate([(4, 0), (4, 1), (9, 0), (9, 1), (4, 2), (4, 3)]):
        found[f"{index}.pt"] = net = make(width)
        torch.save(net.state_dict(), f"runs/start{index}.pt")
        optimiser = torch.optim.Adam(net.parameters(), 0.1)
        for _ in range(20):
            optimiser.zero_grad()
            nn.functional.cross_entropy(net(TRAIN[0]), TRAIN[1]).backward()
            optimiser.step()
        if index > 3:
            net[1].bias.data.fill_(-1e3 if index == 4 else torch.nan)
        torch.save({"epoch": 20, "model": net.state_dict()}, f"runs/{index}.pt")
        rows.append(f"{index}.pt,start{index}.pt,{width},{seed}")
    Path("runs/checkpoints.csv").write_text("\n".join(rows))
    return found


def test_the_table_has_each_nets_gap_distance_and_disagreement(nets):
    table = gradbound.measure_checkpoints(make, "runs", TRAIN, TEST, FEW).set_index("file")
    assert table.fitted.to_dict() == {name: name < "4" for name in nets}
    assert table.attrs["settings"] == ["width"] and table.notna().any().all()
    predicted = {name: net(X).argmax(1) for name, net in nets.items()}
    for name, twin in {"0.pt": "1.pt", "1.pt": "0.pt", "2.pt": "3.pt"}.items():
        wrong, start = (predicted[name] != Y).double(), torch.load(f"runs/start{name}")
        moves = [w - start[key] for key, w in nets[name].state_dict().items() if w.dim() > 1]
        expected = [
            wrong[100:].mean() - wrong[:100].mean(),
            sum(move.square().sum() for move in moves),
            (predicted[name] != predicted[twin])[100:].double().mean(),
        ]
        found = table.loc[name, ["gap", "frobenius_distance", "disagreement"]]
        assert list(found) == pytest.approx(list(map(float, expected)), rel=1e-5)
    assert table.disagreement[["4.pt", "5.pt"]].isna().all()
    assert set(gradbound.rank_measures(table).nets) == {4}


def test_the_shell_gives_the_same_table_and_follows_an_edited_one(nets, gradbound_cli, out):
    def both():
        printed = gradbound_cli("model.weights=runs/*.pt", base=SHELL)
        own = gradbound.measure_checkpoints(make, "runs/*.pt", TRAIN, TEST, FEW)
        shell = pd.read_csv(out / "report/measures.csv")
        pd.testing.assert_frame_equal(
            shell[own.columns.drop("m")], own.drop(columns="m"), check_dtype=False
        )
        ranked, expected = pd.read_csv(out / "report/ranking.csv"), gradbound.rank_measures(own)
        pd.testing.assert_frame_equal(
            ranked[expected.columns], expected, check_dtype=False, atol=1e-4
        )
        return printed

    assert "did not fit their training data: 2 nets" in both()
    assert (out / "report/figure_ranking.pdf").read_bytes().startswith(b"%PDF")
    measured = stored(out, "measures")
    table = pd.read_csv("runs/checkpoints.csv").assign(rate=[1, 2, 3, 4, 5, 6])
    table.to_csv("runs/checkpoints.csv")
    both()
    assert stored(out, "measures") == measured


def test_the_shell_ranks_what_the_folder_now_holds(nets, gradbound_cli, out):
    def gaps(*more):
        gradbound_cli("model.weights=runs", *more, base=(*SHELL[:-1], "measures=disagreement"))
        return pd.read_csv(out / "report/measures.csv").set_index("file").gap.dropna().to_dict()

    first, table = gaps(), pd.read_csv("runs/checkpoints.csv")
    saved = Path("runs/0.pt").read_bytes()
    Path("runs/1.pt").rename("runs/0.pt")
    Path("runs/start1.pt").rename("elsewhere.pt")
    table.drop(1).assign(seed=table.seed + 5).to_csv("runs/checkpoints.csv")
    others = {name: gap for name, gap in first.items() if name > "1.pt"}
    assert gaps("train.stop_loss=9") == others | {"0.pt": first["1.pt"]} and len(others) == 3
    Path("runs/0.pt").write_bytes(saved)
    assert gaps() == others | {"0.pt": first["0.pt"]}
    gaps("train.stop_loss=1e-9")
    assert not list(out.glob("report/figure_ranking.*"))


def test_without_a_table_each_distinct_file_is_a_setting(nets, gradbound_cli, out):
    Path("runs/checkpoints.csv").unlink()
    torch.save(nets["0.pt"].state_dict(), "runs/7.pt")
    paths = [f"runs/{index}.pt" for index in (7, 1, 0)]
    table = gradbound.measure_checkpoints(make, paths, TRAIN, TEST, FEW)
    gradbound_cli("model.weights='runs/[017].pt'", "model.width=4", "seed=[0,1]", base=SHELL)
    for found in (table, pd.read_csv(out / "report/measures.csv")):
        assert list(found.file) == ["0.pt", "1.pt"] and "disagreement" not in found


@pytest.mark.parametrize(
    "text",
    [
        "file,rate,tuned,note\na/1.pt,0.001,true,\na/10.pt,2.500,false,x\n",
        "\ufefffile;rate;tuned;note\r\n.\\a\\1.pt;0,001;TRUE;\r\na\\10.pt;2,5;FALSE;x\r\n;;;\r\n",
        ',"file","rate","tuned","note"\n0,"a/1.pt",1e-3,True,\n1,"a/10.pt", 2.5,False,"x"',
    ],
)
def test_the_table_is_read_however_it_was_saved(text):
    Path("runs/a").mkdir(parents=True)
    for name in ("10.pt", "1.pt", "._1.pt"):
        Path("runs/a", name).write_text(name)
    Path("runs/checkpoints.csv").write_bytes(text.encode())
    assert [(c.name, c.settings) for c in find_checkpoints("runs/*/*.pt")] == [
        ("a/1.pt", {"rate": 0.001, "tuned": True, "note": None}),
        ("a/10.pt", {"rate": 2.5, "tuned": False, "note": "x"}),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,rate\nb.pt,1", "has no row for a.pt"),
        ("file,rate\na.pt,1\na.pt,2", "a file of its own"),
        ("file,gap\na.pt,1", "column 'gap'"),
        ("file,parameters\na.pt,1", "column 'parameters'"),
        ("name,rate\na.pt,1", "no header with the column 'file'"),
        ("file;size\na.pt;1.000", "decimals or thousands"),
    ],
)
def test_an_unclear_table_is_refused(text, message):
    Path("a.pt").touch()
    Path("checkpoints.csv").write_text(text)
    with pytest.raises(DataError, match=message) as refusal:
        find_checkpoints(".")
    assert "dataset." not in str(refusal.value)


def test_other_bad_arguments_are_named(nets):
    with pytest.raises(DataError, match="no checkpoint in"):
        gradbound.measure_checkpoints(make, "run/*.pt", TRAIN, TEST)
    with pytest.raises(SettingError, match="make_model must build"):
        gradbound.measure_checkpoints(make(), "runs", TRAIN, TEST)
    with pytest.raises(gradbound.GradboundError, match=r"Cannot load .*2\.pt"):
        gradbound.measure_checkpoints(lambda: make(), "runs", TRAIN, TEST, "parameters")
