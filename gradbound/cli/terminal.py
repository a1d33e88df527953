"""A run's record as text for the terminal."""

import math
from pathlib import Path

from gradbound.bounds.logspace import format_log10
from gradbound.bounds.risk import rounded_up
from gradbound.report.terminal import reductions
from gradbound.store.records import Record, Row

HEADER = ["bound", "kind", "λ", "empirical", "complexity C", "C/λ", "KL", "confidence", "value", ""]


def aligned(rows: list[list[str]]) -> list[str]:
    """The rows as indented lines, with their cells in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _plain(value: float | None) -> str:
    return "-" if value is None else f"{value:.5g}"


def _from_log(log10: float | None, divisor: float = 1.0) -> str:
    return "-" if log10 is None else format_log10(log10 - math.log10(divisor))


def _cells(row: Row) -> list[str]:
    is_certificate = row["kind"] == "certificate"
    value = rounded_up(row["value"]) if is_certificate else _from_log(row.get("log10_value"))
    notes = [row.get("note", "")]
    if "largest_share" in row:
        notes.append(f"largest draw {row['largest_share']:.0%}")
    if row.get("loss") == "0-1":
        notes.append(f"0-1 risk, confidence {row['confidence']:.12g}")
    if "held_out" in row:
        notes.append(f"held-out {row['held_out']:.4g}")
    return [
        row["bound"],
        row["kind"],
        _plain(row.get("lam")),
        _plain(row.get("empirical")),
        _from_log(row.get("log10_complexity")),
        _from_log(row.get("log10_complexity"), row.get("lam", 1)),
        _plain(row.get("kl")),
        _plain(row.get("confidence_term")),
        value,
        "; ".join(filter(None, notes)),
    ]


def _measurements(record: Record) -> list[str]:
    lines, scores, found = [], record["scores"], record["statistics"]
    if scores:
        lines.append(
            "SGD solution: train loss {train_loss:.4g}, test loss {test_loss:.4g}, "
            "test accuracy {test_accuracy:.2%}".format(**scores)
        )
    if found:
        gradients = f", E‖∇ₓℓ‖² = {found['mean_grad_sq']:.4g}" if "mean_grad_sq" in found else ""
        ratio = found["full_over_diagonal"]
        lines += [
            f"prior, {found['draws']} draws: L = {found['mean_loss']:.4g}{gradients}"
            + (f", full over diagonal G = {ratio:.3g}" if ratio else ""),
            "std of the loss over labels {label_std:.3g} "
            "(from sampling alone {label_sampling_std:.3g})".format(**found),
        ]
    for row in [row for row in record["rows"] if "phi_over_t" in row][-1:]:
        lines.append(
            "at λ = {lam:.5g}: Φ > T in {phi_over_t:.0%} of draws, "
            "Φ > T + R in {phi_over_t_plus_r:.0%}".format(**row)
        )
    return lines


def format_record(record: Record, description: str, output_dir: Path) -> str:
    """A finished run: what was measured, and a table of its bounds."""
    lines = _measurements(record)
    if reduced := record["labels"]["reduced"]:
        lines.insert(0, f"REDUCED (profile {record['labels']['profile']}): {reductions(reduced)}")
    if record["note"]:
        lines.append(record["note"])
    if record["certificate"]:
        lines += record["certificate"].splitlines()
        stage = (record["config"]["posterior"] or {}).get("name")
        for origin in record["origins"]:
            if origin["stage"] == stage:
                path = output_dir / "store" / origin["stage"] / f"{origin['key']}.safetensors"
                lines.append(f"Saved with its posterior in {path}")
    table = aligned([HEADER, *map(_cells, record["rows"])]) if record["rows"] else []
    title = f"{description}  [run {record['run_id']}, {record['parameters']:,} parameters]"
    return "\n".join(["", title, *(f"  {line}" for line in lines), *table])
