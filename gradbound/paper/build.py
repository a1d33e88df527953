"""Writing <output_dir>/report/ from the stored runs, with the paper's outputs where it has any."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gradbound.errors import StoreError
from gradbound.paper import figures, tables
from gradbound.paper.comparison import AGREES, CLOSE, published
from gradbound.paper.findings import claim_rows, conclusion, finding_rows, findings, headline
from gradbound.paper.label_budget import label_budget
from gradbound.paper.quantities import EARLY, NARROW
from gradbound.paper.study import STUDIES, answer, study_outputs, write_study
from gradbound.report import bound_tables
from gradbound.report.curves import figure_curves
from gradbound.report.objectives import objectives
from gradbound.report.page import Page, provenance_page, write_pages
from gradbound.report.plotting import Figure
from gradbound.report.query import Columns, Results
from gradbound.report.requests import Request, add_request, requested
from gradbound.report.results import write_results
from gradbound.report.runs import read_results, unfinished_runs
from gradbound.report.table import Table
from gradbound.report.text import csv_text
from gradbound.store.files import write_atomically

log = logging.getLogger(__name__)

Output = Figure | Table
Makers = dict[Callable[[Results], Iterator[Output]], str]

# What each page shows, in its order, with the experiment that `make` runs for it.
FRONT: Makers = {
    figures.figure_1: "figure_1",
    figures.figure_2: "figure_2",
    figures.figure_chain: "figure_1",
    tables.table_1: "table_1",
    tables.table_c1: "table_c1",
    tables.table_c2: "table_c2",
}
DETAILS: Makers = {
    tables.table_1_parts: "table_1",
    figures.figure_draws: "draws",
    figures.figure_2_more: "figure_2",
    tables.label_balance: "label_balance",
    figures.figure_c1: NARROW,
    tables.posterior_bound: "posterior_bound",
}
# The posteriors that an experiment's outputs show. Runs with another go in the table of bounds.
POSTERIORS = {
    "figure_2": ("isotropic",),
    "table_1": ("isotropic", "dziugaite_roy"),
    "posterior_bound": ("gradient",),
}
CSV_FILES = "results summary curves provenance findings claims measures ranking"
PRETRAINED = (
    "A certificate that rests on a pretrained backbone, such as CLIP or ConvNeXt, is invalid if "
    "that backbone saw the data."
)


def _is_drawn(row: Columns) -> bool:
    posteriors = ("none", *POSTERIORS.get(row["experiment"], ()))
    is_shown = row["experiment"] in (*FRONT.values(), *DETAILS.values(), EARLY)
    return row["experiment"] in STUDIES or (is_shown and row["posterior"] in posteriors)


def _made(makers: Makers, results: Results) -> list[Output]:
    return [output for make in makers for output in make(results)]


def report_pages(results: Results) -> list[Page]:
    """Make every figure and table that has runs, each on its page. A page may be empty."""
    own: list[Figure | Table] = [
        *bound_tables.bounds(results.filter(lambda row: not _is_drawn(row))),
        *figure_curves(results.filter(lambda row: row["experiment"] not in (NARROW, EARLY))),
    ]
    front = Page("index", "Results", [*_made(FRONT, results), *own])
    if len(front.outputs) > len(own) or results.where(experiment="label_balance"):
        found = findings(results)
        context = {"findings": found, "conclusion": conclusion(found), "factors": (AGREES, CLOSE)}
        template = Path(__file__).with_name("findings.html.j2")
        front = Page("index", "Reproduction", front.outputs, [headline(found)], template, context)
    singly = results.filter(lambda row: row["experiment"] != "objectives")
    certificates = [*bound_tables.certificates(singly, published), *label_budget(results)]
    certificates += objectives(results, published)
    is_pretrained = results.having("model.backbone").where(kind="certificate")
    return [
        front,
        Page("details", "Details", _made(DETAILS, results)),
        Page("certificates", "Certificates", certificates, [PRETRAINED] if is_pretrained else []),
        Page("study", "Generalisation measures", study_outputs(results), answer(results)),
    ]


def write_findings(pages: Sequence[Page], folder: Path) -> None:
    """Write findings.csv and claims.csv, if any run belongs to the paper's experiments."""
    if found := pages[0].context.get("findings"):
        write_atomically(folder / "findings.csv", csv_text(finding_rows(found)))
        write_atomically(folder / "claims.csv", csv_text(claim_rows(found)))


def _write_pages(results: Results, pages: list[Page], own: list[Output], folder: Path) -> None:
    """The user's `own` outputs open index.html. If that is empty, the next page takes its place."""
    every = [replace(pages[0], outputs=[*own, *pages[0].outputs]), *pages[1:]]
    filled = [page for page in every if page.outputs or page.context] + [provenance_page(results)]
    filled[0] = replace(filled[0], name="index")
    for name in {page.name for page in every} - {page.name for page in filled}:
        (folder / f"{name}.html").unlink(missing_ok=True)
    counts = {
        "Planned runs that have not finished": len(unfinished_runs(folder.parent, results.runs)),
        "Settings with missing seeds": sum(bool(s["missing_seeds"]) for s in results.by_setting()),
    }
    write_pages(filled, " ".join(f"{words}: {n}." for words, n in counts.items() if n), folder)


def _open(output_dir: Path) -> tuple[Results, list[Page], set[str]]:
    """Return the results, the report's pages, and the stems of all the files that it writes."""
    if not (results := read_results(output_dir)):
        raise StoreError(f"No run in {output_dir} has finished; gradbound-status says why.")
    pages = report_pages(results)
    outputs = [output for page in pages for output in page.outputs]
    panels = [stem for o in outputs if isinstance(o, Figure) for stem in o.panel_names]
    return results, pages, {"index", *CSV_FILES.split(), *panels, *(o.name for o in outputs)}


def build_report(output_dir: Path, panels: bool = False) -> Path:
    """Write every file of the report, with single `panels` on request, and return its folder."""
    (results, pages, taken), folder = _open(output_dir), output_dir / "report"
    own = list(requested(results, folder, taken))
    write_results(results, folder)
    write_findings(pages, folder)
    write_study(results, folder)
    for output in (*own, *(output for page in pages for output in page.outputs)):
        output.write(folder, panels) if isinstance(output, Figure) else output.write(folder)
    _write_pages(results, pages, own, folder)
    if incomplete := sum(bool(seeds["missing_seeds"]) for seeds in results.by_setting()):
        log.warning("Settings with missing seeds: %d. summary.csv lists them.", incomplete)
    return folder


def build_request(output_dir: Path, request: Request, out: str | None) -> Output:
    """Write one table or plot of the user's own, and put it on the page."""
    (results, pages, taken), folder = _open(output_dir), output_dir / "report"
    output = add_request(results, folder, request, out, taken)
    _write_pages(results, pages, list(requested(results, folder, taken)), folder)
    return output


def build_output(output_dir: Path, experiment: str) -> list[Path]:
    """Write only what shows one of the paper's experiments, and return a file of each output."""
    makers = {make: name for make, name in (FRONT | DETAILS).items() if name == experiment}
    return [o.write(output_dir / "report") for o in _made(makers, read_results(output_dir))]
