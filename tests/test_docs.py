import re

import pandas as pd
import pytest
from helpers import ROOT

import gradbound

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
REFERENCE = ROOT / "outputs/reference/report"


@pytest.mark.parametrize("name", ["certificates.md", "library.md"])
def test_the_examples_run(name):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL):
        exec(code, names)
    if name == "certificates.md":
        assert names["test_error"] < names["certificate"].risk_bound < 0.3
    else:
        assert 0 < names["terms"].gradient < names["terms"].jensen


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_manual_counts_the_references_verdicts():
    page = (ROOT / "docs/reproduction.md").read_text()
    counts = re.findall(r"^\| ([a-z ]+) \|.*\| (\d+) \|$", page, re.MULTILINE)
    claims = pd.read_csv(REFERENCE / "claims.csv")
    verdicts = claims.verdict.str.removesuffix(" at a quarter of the width")
    assert {verdict: int(n) for verdict, n in counts} == verdicts.value_counts().to_dict()
    assert "not tested at this profile" not in set(verdicts)


def test_the_manuals_narrow_resnets_are_the_references():
    page = (ROOT / "docs/reproduction.md").read_text()
    rows = re.findall(r"^\| `(resnet18\w*)` \| (\S+) \|.*?\| (\S+) \|.*\| (\S+) \|$", page, re.M)
    table = (REFERENCE / "table_c1_narrow.md").read_text()
    assert (
        rows == re.findall(r"(\w+) \| last, all examples \| (\S+) \| (\S+) \| (\S+)", table) != []
    )


def test_the_readmes_certificates_are_the_references():
    section = (ROOT / "README.md").read_text().split("## Certificates")[1].split("\n## ")[0]
    rows = "".join(line for line in section.splitlines() if line.startswith("|"))
    stored = set(re.findall(r"0\.\d+", (REFERENCE / "certificates.csv").read_text()))
    assert set() < set(re.findall(r"0\.\d+", rows)) <= stored


def test_the_studys_scores_are_the_references():
    page = (ROOT / "docs/study.md").read_text()
    rows = re.findall(r"^\| `(\w+)`.* \| (−?0\.\d\d) \| (−?0\.\d\d) \|$", page, re.MULTILINE)
    for column, dataset in enumerate(("mnist", "cifar10"), 1):
        scores = pd.read_csv(REFERENCE / f"ranking_study_{dataset}.csv", index_col="measure")["τ"]
        assert [row[column] for row in rows] == [scores[row[0]].split()[0] for row in rows] != []


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: .*\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(gradbound.__all__) - set(listed) == {"GradboundError"} and "errors" in listed
