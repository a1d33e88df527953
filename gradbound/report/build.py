"""Writing <output_dir>/report/ from the stored runs."""

import logging
import string
from pathlib import Path

from gradbound.errors import StoreError
from gradbound.files import write_atomically
from gradbound.report import figures, own_tables, paper_tables
from gradbound.report.claims import claim_rows
from gradbound.report.page import provenance_rows, render_page
from gradbound.report.plotting import Plate, draw, rendered, styled
from gradbound.report.results import COLUMNS, result_rows, summary_rows
from gradbound.report.study import Study
from gradbound.report.table import Table
from gradbound.report.text import csv_text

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


def _write_figure(plate: Plate, folder: Path) -> list[bytes]:
    """The whole figure and each panel on its own. Returns the panels as pictures for the page."""
    letters = [string.ascii_lowercase[i % 26] * (i // 26 + 1) for i in range(len(plate.panels))]
    whole, pictures = draw(plate.panels, letters, plate.columns, plate.caption), []
    for extension in ("pdf", "png"):
        write_atomically(folder / f"{plate.name}.{extension}", rendered(whole, extension))
    for panel, letter in zip(plate.panels, letters, strict=True):
        alone, stem = (
            draw([panel], [letter], 1),
            f"{plate.name}{'_' * plate.name[-1].isalpha()}{letter}",
        )
        write_atomically(folder / f"{stem}.pdf", rendered(alone, "pdf"))
        write_atomically(folder / f"{stem}.csv", csv_text(panel.numbers()))
        pictures.append(rendered(alone, "png", 190))
    return pictures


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
    with styled():
        drawn = [(plate, _write_figure(plate, folder)) for make in FIGURES for plate in make(study)]
    write_atomically(folder / "index.html", render_page(study, claims, drawn, tables))
    if incomplete := sum(bool(cell.missing_seeds) for cell in study.all_cells):
        log.warning("Seeds are missing for %d settings; summary.csv lists them.", incomplete)
    return folder
