"""Writing <output_dir>/report/ from the stored runs, with the paper's outputs where it has any."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from joblib import Parallel, cpu_count, delayed

from gradbound.errors import StoreError
from gradbound.paper import diagnostics, figures, tables, verdicts
from gradbound.paper.comparison import RULE, best_published
from gradbound.paper.findings import Finding, findings
from gradbound.paper.label_budget import label_budget
from gradbound.paper.quantities import NARROW
from gradbound.paper.study import QUESTION, answer, ranked_families, ranking_tables, write_study
from gradbound.report import bound_tables
from gradbound.report.curves import figure_curves
from gradbound.report.page import render_page
from gradbound.report.plotting import Figure
from gradbound.report.requests import Request, add_request, requested
from gradbound.report.results import write_results
from gradbound.report.runs import SeedGroup, StoredRuns, current
from gradbound.report.table import Table
from gradbound.report.text import csv_text
from gradbound.store.files import write_atomically

log = logging.getLogger(__name__)

Output = Figure | Table

# The outputs under the experiment whose runs they show, in the order of the page.
OUTPUTS: dict[str, tuple[Callable[[StoredRuns], Iterator[Output]], ...]] = {
    "figure_1": (figures.figure_1, figures.figure_chain, diagnostics.diagnostics),
    "figure_2": (figures.figure_2,),
    "draws": (figures.figure_draws,),
    "table_1": (tables.table_1, tables.table_1_parts),
    "table_c1": (tables.table_c1,),
    NARROW: (tables.table_c1_narrow, figures.figure_curves_narrow),
    "table_c1_early": (tables.table_c1_early,),
    "table_c2": (tables.table_c2,),
    "label_balance": (tables.label_balance,),
    "posterior_bound": (diagnostics.posterior_bound,),
}
# The posteriors that an experiment's outputs show. Runs with another go in the table of bounds.
POSTERIORS = {
    "figure_2": ("isotropic",),
    "table_1": ("isotropic", "dziugaite_roy"),
    "posterior_bound": ("gradient",),
}
STUDIES = ("study", "study_paper", "study_demo")
OPENING = ("figure_1", "table_1")
CSV_FILES = (
    "results",
    "summary",
    "curves",
    "provenance",
    "findings",
    "claims",
    "measures",
    "ranking",
)
PANELS_FOR_A_WORKER = 10


def _is_drawn(group: SeedGroup) -> bool:
    if group["experiment"] in STUDIES:
        return True
    posteriors = ("none", *POSTERIORS.get(group["experiment"], ()))
    return group["experiment"] in OUTPUTS and group["posterior"] in posteriors


def all_outputs(runs: StoredRuns) -> list[Output]:
    """Make every figure and table that has runs, in the order of the page."""
    budgets = [group for group in runs.groups if group["posterior"] == "label_budget"]
    others = [group for group in runs.groups if group["posterior"] != "label_budget"]
    return [
        *(output for makers in OUTPUTS.values() for make in makers for output in make(runs)),
        *figure_curves([group for group in runs.groups if group["experiment"] != NARROW]),
        *ranking_tables(runs),
        *bound_tables.bounds([group for group in runs.groups if not _is_drawn(group)]),
        *label_budget(current(budgets)),
        *bound_tables.certificates(others, best_published),
    ]


def _findings(runs: StoredRuns) -> list[Finding]:
    of_the_paper = OUTPUTS.keys() - {"draws", "posterior_bound"}
    return findings(runs) if any(map(runs.shown, of_the_paper)) else []


def write_findings(runs: StoredRuns, folder: Path) -> None:
    """Write findings.csv and claims.csv, if any run belongs to the paper's experiments."""
    if found := _findings(runs):
        claims = [j.row(runs.readings) for finding in found for j in finding.judgements]
        write_atomically(folder / "findings.csv", csv_text(finding.row() for finding in found))
        write_atomically(folder / "claims.csv", csv_text(claims))


def _write_outputs(outputs: Sequence[Output], folder: Path) -> list[Path]:
    """Embedding the fonts of many figures is slow, so they are written in parallel."""
    panels = sum(len(output.panels) for output in outputs if isinstance(output, Figure))
    workers = max(1, min(cpu_count(), panels // PANELS_FOR_A_WORKER))
    # The path is absolute because a reused worker keeps the working directory that it started in.
    paths = Parallel(workers)(delayed(output.write)(folder.absolute()) for output in outputs)
    return [folder / path.name for path in paths]


def _write_page(runs: StoredRuns, outputs: list[Output], own: list[Output], folder: Path) -> None:
    page = render_page(
        runs,
        [output for output in outputs if output.name in OPENING],
        own,
        [output for output in outputs if output.name not in OPENING],
        Path(__file__).with_name("findings.html.j2"),
        findings=_findings(runs),
        verdicts=verdicts,
        rule=RULE,
        study={"question": QUESTION, "answer": answer(runs), "families": ranked_families(runs)},
    )
    write_atomically(folder / "index.html", page)


def _open(output_dir: Path) -> tuple[StoredRuns, list[Output], set[str]]:
    """Return the runs, the report's own outputs, and the stems of all the files that it writes."""
    runs = StoredRuns(output_dir)
    if not runs.runs:
        raise StoreError(f"No run in {output_dir} has finished; gradbound-status says why.")
    outputs = all_outputs(runs)
    panels = [stem for o in outputs if isinstance(o, Figure) for stem in o.panel_names]
    panels += [family.figure().name for family in ranked_families(runs)]
    return runs, outputs, {"index", *CSV_FILES, *panels, *(output.name for output in outputs)}


def build_report(output_dir: Path) -> Path:
    """Write every file of the report, and return its folder."""
    (runs, outputs, taken), folder = _open(output_dir), output_dir / "report"
    own = list(requested(runs, folder, taken))
    write_results(runs, folder)
    write_findings(runs, folder)
    write_study(runs, folder)
    _write_outputs([*outputs, *own], folder)
    _write_page(runs, outputs, own, folder)
    if incomplete := sum(bool(group.missing_seeds) for group in runs.groups):
        log.warning("Settings with missing seeds: %d. summary.csv lists them.", incomplete)
    return folder


def build_request(output_dir: Path, request: Request, out: str | None) -> Output:
    """Write one table or plot of the user's own, and put it on the page."""
    (runs, outputs, taken), folder = _open(output_dir), output_dir / "report"
    output = add_request(runs, folder, request, out, taken)
    _write_page(runs, outputs, list(requested(runs, folder, taken)), folder)
    return output


def build_output(output_dir: Path, experiment: str) -> list[Path]:
    """Write only what shows one of the paper's experiments, and return a file of each output."""
    runs = StoredRuns(output_dir)
    outputs = [output for make in OUTPUTS[experiment] for output in make(runs)]
    return _write_outputs(outputs, output_dir / "report")
