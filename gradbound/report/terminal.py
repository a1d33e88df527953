"""A run's record as text for the terminal."""

import math
from pathlib import Path
from typing import Any

from gradbound.bounds.logspace import format_log10
from gradbound.bounds.risk import rounded_up
from gradbound.store.records import Record


def reductions(reduced: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        return "all" if value is None else str(value)

    return ", ".join(
        f"{key}={shown(used)}"
        + ("" if key.endswith("width") and full is None else f" (full: {shown(full)})")
        for key, (used, full) in sorted(reduced.items())
    )


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _cells(row: dict[str, Any]) -> list[str]:
    def plain(key: str) -> str:
        return f"{row[key]:.5g}" if key in row else "-"

    def from_log(key: str, shift: float = 0.0) -> str:
        return format_log10(row[key] + shift) if key in row else "-"

    per_lam = from_log("log10_complexity", -math.log10(row.get("lam", 1)))
    value = rounded_up(row["value"]) if row["kind"] == "certificate" else from_log("log10_value")
    notes = [row.get("note", "")]
    if "largest_share" in row:
        notes.append(f"largest draw {row['largest_share']:.0%}")
    if row.get("loss") == "0-1":
        notes.append(f"0-1 risk, confidence {row['confidence']:.12g}")
    if "held_out" in row:
        notes.append(f"held-out {row['held_out']:.4g}")
    parts = [plain("empirical"), from_log("log10_complexity"), per_lam, plain("kl")]
    last = [plain("confidence_term"), value, "; ".join(filter(None, notes))]
    return [row["bound"], row["kind"], plain("lam"), *parts, *last]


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


def format_record(record: Record, output_dir: Path) -> str:
    lines = _measurements(record)
    if reduced := record["labels"]["reduced"]:
        lines.insert(0, f"REDUCED (profile {record['labels']['profile']}): {reductions(reduced)}")
    if record["note"]:
        lines.append(record["note"])
    if record["certificate"]:
        key = next(
            origin["key"] for origin in record["origins"] if origin["stage"] == "certificate"
        )
        path = output_dir / "store" / "certificate" / f"{key}.safetensors"
        lines += [*record["certificate"].splitlines(), f"Saved with its posterior in {path}"]
    header = [
        "bound",
        "kind",
        "λ",
        "empirical",
        "complexity C",
        "C/λ",
        "KL",
        "confidence",
        "value",
        "",
    ]
    table = aligned([header, *map(_cells, record["rows"])]) if record["rows"] else []
    title = (
        f"{record['description']}  [run {record['run_id']}, {record['parameters']:,} parameters]"
    )
    return "\n".join(["", title, *(f"  {line}" for line in lines), *table])
