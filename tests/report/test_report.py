import csv
import io
import math
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, SMALL, forbid_networks

from gradbound.cli import report, run
from gradbound.report import comparison, text
from gradbound.report.build import write_tables
from gradbound.report.claims import claim_rows
from gradbound.report.spread import Spread
from gradbound.report.study import Study, caveats
from gradbound.store.records import Records

REFERENCE = ROOT / "outputs/reference"
ODD = r"=<b>&100%_$x^|\input{y}"


def test_the_demo_writes_every_figure_and_table(out, monkeypatch):
    smaller = [
        "seed=[0,1]",
        "prior.draws=1",
        "model.width=2",
        "dataset.train_size=60",
        "train.epochs=1",
    ]
    assert run.reproduce(["profile=demo", "device=cpu", f"output_dir={out}", *smaller]) == 0
    folder = out / "report"
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    for name in ("figure_1", "figure_2", "figure_chain", "figure_draws"):
        assert before[f"{name}.png"].startswith(b"\x89PNG") and before[f"{name}.pdf"].startswith(
            b"%PDF"
        )
    for panel in ("1a", "1b", "1c", "1d", "2a", "2b", "2c"):
        pdf = before[f"figure_{panel}.pdf"]
        assert b"/FontFile2" in pdf and b"/Type3" not in pdf
        assert set(pd.read_csv(folder / f"figure_{panel}.csv").seeds) == {2}
    for name in ("table_1", "table_c1", "table_c2", "label_balance", "posterior_bound"):
        for suffix in ("csv", "md", "tex"):
            assert b"demo profile, reduced, not the paper's data" in before[f"{name}.{suffix}"]
    assert set(pd.read_csv(folder / "claims.csv").verdict) == {"not tested at this profile"}
    page = before["index.html"].decode()
    assert page.index('id="verdicts"') < page.index('id="figures"') < page.index('id="provenance"')
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    results = pd.read_csv(folder / "results.csv")
    assert results.kind.notna().all() and not results.duplicated(["run_id", "lam", "bound"]).any()

    shutil.rmtree(folder), shutil.rmtree(out / "store")
    forbid_networks(monkeypatch)
    assert report.main([f"output_dir={out}"]) == 0
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_the_reference_tables_follow_from_the_reference_results(tmp_path):
    write_tables(Study(REFERENCE), tmp_path)
    redrawn = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert {"table_1.tex", "table_c1.md", "table_c2.csv", "claims.csv"} < set(redrawn)
    assert redrawn == {name: (REFERENCE / "report" / name).read_text() for name in redrawn}


def test_verdicts_are_computed_from_the_results(tmp_path):
    """Moving the stored numbers of one cell of Table C.2 moves its verdict."""
    claim, paper = (
        "Table C.2, MNIST, depth 1: mean ‖∇ₓℓ‖",
        comparison.printed("table_c2", "mnist", 1),
    )
    printed = float(paper["mean_grad_norm"])
    cells = Study(REFERENCE).cells("table_c2", dataset="mnist", depth=1)

    def verdict(stated, matched, reduced=None):
        for cell in cells:
            value = {"stated": stated, "matched": 256 * matched}[cell.at["reading"]]
            for record in cell.runs:
                record["statistics"]["mean_grad_norm"] = value * printed
                record["labels"]["reduced"] = reduced or {"prior.draws": [1, 2]}
                Records(tmp_path).done.write(record["run_id"], record)
        return next(row["verdict"] for row in claim_rows(Study(tmp_path)) if row["claim"] == claim)

    assert verdict(1.19, 5) == "reproduced"
    assert verdict(1.21, 0.81) == "only under matched"
    assert verdict(1.21, 0.79) == "not reproduced"
    assert verdict(1, 1, {"model.width": [1, 2]}) == "not tested at this profile"


def test_the_tolerance_rule():
    assert comparison.agrees(0.0149, "0.01 ± 3") and not comparison.agrees(0.0149, "0.010")
    assert comparison.at_most(2.49, "2") and not comparison.at_most(2.51, "2")


def test_only_the_comparison_reads_the_printed_values():
    readers = [p.name for p in (ROOT / "gradbound").rglob("*.py") if "paper.yaml" in p.read_text()]
    assert readers == ["comparison.py"]


def test_spread_matches_numpy_and_survives_huge_values():
    spread = Spread.of([1.0, 2.0, 6.0])
    assert (spread.mean, spread.std) == pytest.approx((3, np.std([1, 2, 6], ddof=1)))
    assert (str(spread), str(Spread.of([0.0, 0.0])), str(Spread.of([5]))) == (
        "3 ± 2.6",
        "0 ± 0",
        "5",
    )
    huge = Spread((1e6, 3e6))
    assert huge.log10_mean == pytest.approx(3e6 - math.log10(2), abs=1e-6)
    assert str(huge) == "10^(2e6 ± 1.4e6)"


def test_different_settings_are_never_averaged_and_missing_seeds_are_named(gradbound_cli, out):
    gradbound_cli("experiment=table_c2", "model=mlp", "model.depth=1", "seed=[0,1]")
    gradbound_cli("experiment=table_c2", "model=mlp", "model.depth=1", "seed=2", "prior.draws=1")
    (cell,) = Study(out).cells("table_c2")
    assert [record["config"]["seed"] for record in cell.runs] == [0, 1]
    assert "Missing seeds [2]" in caveats([cell]) and "Other settings" in caveats([cell])
    assert report.main([f"output_dir={out}"]) == 0
    assert sorted(pd.read_csv(out / "report/summary.csv").seeds) == [1, 2]


def test_a_plot_of_any_column_against_another(gradbound_cli, out, capsys):
    gradbound_cli("-m", "train=none", "model.depth=1,2", "prior.variance=[1e-4,1e-2]", "seed=[0,1]")
    plot = [f"output_dir={out}", "x=prior_variance", "y=mean_loss", "by=depth"]
    assert report.main(plot) == 0 and report.main([f"output_dir={out}"]) == 0
    path = out / "report/mean_loss_vs_prior_variance_by_depth.csv"
    runs = pd.read_csv(out / "report/results.csv").drop_duplicates("run_id")
    expected = runs.groupby(["depth", "prior_variance"]).mean_loss.agg(["mean", "std"])
    assert pd.read_csv(path)[["mean", "std"]].to_numpy() == pytest.approx(expected.to_numpy())
    gradbound_cli("train=none", "model.depth=1", "loss=hinge")
    assert report.main(plot) == 0
    assert set(pd.read_csv(path).line) == {
        "depth=1, loss=nll",
        "depth=2, loss=nll",
        "depth=1, loss=hinge",
    }
    assert report.main([*plot, "y=complexity", "bound=direct", "loss=nll"]) == 0
    assert report.main([*plot, "y=complexity"]) == report.main([*plot, "y=nothing"]) == 2
    assert "also differ in bound" in capsys.readouterr().err


def test_odd_names_stay_text(gradbound_cli, out):
    base = [*SMALL, "dataset=gaussian_mixture", "model=mlp", "model.depth=1", "seed=0"]
    gradbound_cli("-m", "experiment=table_c2,figure_1", f"dataset.name='{ODD}'", base=base)
    assert report.main([f"output_dir={out}"]) == 0
    page, latex, table, results = (
        (out / "report" / name).read_text()
        for name in ("index.html", "table_c2.tex", "table_c2.md", "results.csv")
    )
    assert "=&lt;b&gt;&amp;100%" in page and "=<b>" not in page + table
    assert r"=$<$b$>$\&100\%\_\$x\textasciicircum{}$|$\textbackslash{}input\{y\}" in latex
    assert len({line.replace(r"\|", "").count("|") for line in table.splitlines()[2:]}) == 1
    assert {row["dataset"] for row in csv.DictReader(io.StringIO(results))} == {f"'{ODD}"}
    assert text.csv_text([{"a": -1.5, "b": "-1+1"}]) == "a,b\n-1.5,'-1+1\n"
