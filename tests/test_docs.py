import re

import pandas as pd
import pytest
import torch
from helpers import ROOT

import gradbound

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
REFERENCE = ROOT / "outputs/reference/report"
# In the report's order, which decides the resampling.
STUDY_SETTINGS = [f"model.{key}" for key in ("depth", "width", "blocks", "dropout")]
STUDY_SETTINGS += [f"train.{key}" for key in ("batch_size", "learning_rate", "weight_decay")]


@pytest.mark.parametrize("name", ["certificates.md", "library.md", "workbench.md"])
def test_the_examples_run(name):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL):
        exec(code, names)
    if name == "certificates.md":
        assert names["test_error"] < names["certificate"].risk_bound < 0.3
    elif name == "workbench.md":
        (x, y), net = names["data"], names["certificate"].posterior
        votes = torch.stack([net.predict(x) for _ in range(51)]).mode(0).values
        twice = 2 * names["certificate"].risk_bound
        assert (votes != y).float().mean() < twice < names["vote_bound"] < 1
        assert names["table"].value.iloc[0] < names["table"].value.iloc[-1] < 0.3
    else:
        assert 0 < names["terms"].gradient < names["terms"].jensen


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_manuals_findings_are_the_references():
    def cell(row, reading):
        star = "\\*" if row.reduced and row[reading] else ""
        return f"**{row[f'{reading}_verdict'].capitalize()}.**{star} {row[reading]}".strip()

    table = "".join(
        f"| {index + 1} | {row.paper} | {cell(row, 'stated')} | {cell(row, 'matched')} |\n"
        for index, row in pd.read_csv(REFERENCE / "findings.csv").fillna("").iterrows()
    )
    page = (ROOT / "docs/reproduction.md").read_text()
    assert f"| --- |\n{table}\n" in page, f"The table of findings should read:\n{table}"


def test_the_readmes_certificates_are_the_references():
    section = (ROOT / "README.md").read_text().split("## Certificates")[1].split("\n## ")[0]
    rows = "".join(line for line in section.splitlines() if line.startswith("|"))
    stored = set(re.findall(r"0\.\d+", (REFERENCE / "certificates.csv").read_text()))
    assert set() < set(re.findall(r"0\.\d+", rows)) <= stored


def study_families():
    nets = pd.read_csv(REFERENCE / "measures.csv").query("fitted")
    return [nets[nets.model == model] for model in ("mlp", "cnn", "narrow_resnet")]


def study_cell(nets, measure, against=None, difference="tau_difference"):
    """A τ, or a difference of two, from each net's values. `narrow` is the baseline of width."""
    settings = [key for key in STUDY_SETTINGS if nets[key].nunique() > 1]
    nets = nets.assign(narrow=-nets["model.width"])
    row = gradbound.rank_measures(nets, [measure], settings, against=against).iloc[0]
    score = difference if against else "tau"
    cell = "{:z.2f} [{:z.2f}, {:z.2f}]".format(*row[[score, f"{score}_low", f"{score}_high"]])
    return cell.replace("-", "−") if row.nets else "none"


def test_the_studys_scores_are_the_references():
    page, families = (ROOT / "docs/study.md").read_text(), study_families()
    pattern = r"^\| `([\w. ]+)`( less `[\w. ]+`)?([^|]*) \| (.*\d\].*) \|$"
    rows = list(re.finditer(pattern, page, re.MULTILINE))
    assert len(rows) > 30
    for row in rows:
        measure, less, note, cells = row.groups("")
        names = [name.replace("lower model.width", "narrow") for name in (measure, less[7:-1])]
        score = "somers" if row.start() > page.index("| Difference in Somers' D") else "tau"
        width = {"narrower nets": "min", "wider nets": "max"}.get(note.split(", ")[-1])
        parts = [
            n[n["model.width"] == n["model.width"].agg(width)] if width else n for n in families
        ]
        assert cells == " | ".join(study_cell(n, *names, f"{score}_difference") for n in parts), row
    unseen = families[1][families[1]["model.width"] == 32]
    for against in (None, "frobenius_norm", "train.learning_rate"):
        assert study_cell(unseen, "noise_to_signal", against) in page
    assert study_cell(unseen, "noise_to_signal") in (REFERENCE / "study.html").read_text()


def test_the_readmes_answer_is_the_references():
    answer = (ROOT / "README.md").read_text().split("**Does the gradient")[1].split("\n## ")[0]
    page = (REFERENCE / "study.html").read_text()
    assert "generalisation? Only in part." in page and "generalisation?** Only in part" in answer
    cells = re.findall(r"−?0\.\d\d \[.*?\]", answer)
    assert [cell for cell in cells if cell not in page] == [] != cells
    assert [len(nets) for nets in study_families()] == [192, 128, 93]


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: .*\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(gradbound.__all__) - set(listed) == {"GradboundError"} and "errors" in listed
