"""Writing <output_dir>/report/ from the stored runs."""

import logging
import string
from pathlib import Path

from joblib import Parallel, cpu_count, delayed

from gradbound.errors import StoreError
from gradbound.report import figures, own_tables, paper_tables
from gradbound.report.claims import claim_rows
from gradbound.report.page import provenance_rows, render_page
from gradbound.report.plotting import Panel, Plate, draw, rendered, styled
from gradbound.report.results import COLUMNS, result_rows, summary_rows
from gradbound.report.study import Study
from gradbound.report.table import Table
from gradbound.report.text import csv_text
from gradbound.store.files import write_atomically

log = logging.getLogger(__name__)

FIGURES = (figures.figure_1, figures.figure_2, figures.figure_chain, figures.figure_draws)
TABLES = (
    paper_tables.table_1,
    paper_tables.table_1_parts,
    paper_tables.table_c1,
    paper_tables.table_c2,
    paper_tables.label_balance,
    own_tables.diagnostics,
    own_tables.posterior_bound,
    own_tables.certificates,
)
PANELS_FOR_A_WORKER = 5
PAPER_EXPERIMENTS = ("figure_1", "figure_2", "table_1", "table_c1", "table_c2", "label_balance")


def write_tables(study: Study, folder: Path) -> tuple[list[Table], list[dict[str, str]]]:
    tables = [table for make in TABLES for table in make(study)]
    for table in tables:
        for suffix, text in (
            ("csv", table.csv()),
            ("md", table.markdown()),
            ("tex", table.latex()),
        ):
            write_atomically(folder / f"{table.name}.{suffix}", text)
    claims = claim_rows(study) if any(map(study.cells, PAPER_EXPERIMENTS)) else []
    if claims:
        write_atomically(folder / "claims.csv", csv_text(claims))
    return tables, claims


def _write_whole(plate: Plate, letters: list[str], folder: Path) -> None:
    with styled():
        whole = draw(plate.panels, letters, plate.columns, plate.caption)
        for extension in ("pdf", "png"):
            write_atomically(folder / f"{plate.name}.{extension}", rendered(whole, extension))


def _write_panel(name: str, panel: Panel, letter: str, folder: Path) -> bytes:
    """Returns the panel as a picture for the page."""
    stem = f"{name}{'_' * name[-1].isalpha()}{letter}"
    write_atomically(folder / f"{stem}.csv", csv_text(panel.numbers()))
    with styled():
        alone = draw([panel], [letter], 1)
        write_atomically(folder / f"{stem}.pdf", rendered(alone, "pdf"))
        return rendered(alone, "png", 190)


def _write_figures(plates: list[Plate], folder: Path) -> list[tuple[Plate, list[bytes]]]:
    """Each figure whole, and each panel on its own. Embedding the fonts is slow, so in parallel."""
    wholes, panels = [], []
    for plate in plates:
        letters = [string.ascii_lowercase[i % 26] * (i // 26 + 1) for i in range(len(plate.panels))]
        wholes.append(delayed(_write_whole)(plate, letters, folder))
        for panel, letter in zip(plate.panels, letters, strict=True):
            panels.append(delayed(_write_panel)(plate.name, panel, letter, folder))
    workers = max(1, min(cpu_count(), len(panels) // PANELS_FOR_A_WORKER))
    pictures = iter(Parallel(workers, batch_size=1)(wholes + panels)[len(wholes) :])
    return [(plate, [next(pictures) for _ in plate.panels]) for plate in plates]


def build_report(output_dir: Path) -> Path:
    study, folder = Study(output_dir), output_dir / "report"
    if not study.runs:
        raise StoreError(f"No run in {output_dir} has finished; gradbound-status says why.")
    results = (row for run in study.runs for row in result_rows(run))
    write_atomically(folder / "results.csv", csv_text(results, COLUMNS))
    summaries = (row for cell in study.all_cells for row in summary_rows(cell))
    write_atomically(folder / "summary.csv", csv_text(summaries))
    write_atomically(folder / "provenance.csv", csv_text(provenance_rows(study)))
    tables, claims = write_tables(study, folder)
    # Absolute, as a reused worker keeps the working directory that it started in.
    drawn = _write_figures([plate for make in FIGURES for plate in make(study)], folder.absolute())
    write_atomically(folder / "index.html", render_page(study, claims, drawn, tables))
    if incomplete := sum(bool(cell.missing_seeds) for cell in study.all_cells):
        log.warning("Seeds are missing for %d settings; summary.csv lists them.", incomplete)
    return folder
