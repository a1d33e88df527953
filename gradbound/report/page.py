"""index.html: one self-contained page, with the verdicts first."""

import base64
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import jinja2

from gradbound.report.comparison import NOT_REPRODUCED, NOT_TESTED, REPRODUCED, RULE
from gradbound.report.plotting import Plate
from gradbound.report.study import Study, profile_tag
from gradbound.report.table import Table

VERDICT_CLASSES = {REPRODUCED: "yes", NOT_REPRODUCED: "no", NOT_TESTED: "untested"}


def provenance_rows(study: Study) -> list[dict[str, Any]]:
    """Each stage counted once, however many runs use it."""
    stages = {origin["key"]: origin for run in study.runs for origin in run["origins"]}
    grouped = defaultdict(list)
    for origin in stages.values():
        versions = ", ".join(f"{name} {number}" for name, number in origin["versions"].items())
        hardware = f"{origin['hardware']} ({origin['device']}, threads: {origin['threads']})"
        grouped[origin["stage"], hardware, origin["commit"] or "", versions].append(
            origin["seconds"]
        )
    return [
        dict(zip(("stage", "hardware", "commit", "versions"), key, strict=True))
        | {"count": len(seconds), "minutes": round(sum(seconds) / 60, 1)}
        for key, seconds in sorted(grouped.items())
    ]


def render_page(
    study: Study,
    claims: list[dict[str, str]],
    figures: list[tuple[Plate, list[bytes]]],
    tables: list[Table],
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["verdict_class"] = lambda text: VERDICT_CLASSES.get(text, "partly")
    order = ["yes", "partly", "no", "untested"]
    counts = sorted(
        Counter(claim["verdict"] for claim in claims).items(),
        key=lambda item: order.index(VERDICT_CLASSES.get(item[0], "partly")),
    )
    return environment.get_template("page.html.j2").render(
        study=study,
        tag=profile_tag(study.all_cells),
        claims=claims,
        counts=counts,
        rule=RULE,
        figures=figures,
        tables=tables,
        provenance=provenance_rows(study),
        incomplete=[cell for cell in study.all_cells if cell.missing_seeds],
        finished=max(run["finished"] for run in study.runs)[:10],
    )
