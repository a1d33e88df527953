import re

import pytest
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", ["certificates.md", "library.md"])
def test_the_examples_run(name):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL):
        exec(code, names)
    if name == "certificates.md":
        assert names["test_error"] < names["certificate"].risk_bound < 0.6
    else:
        assert 0 < names["terms"].gradient < names["terms"].jensen


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
