"""Users' text stays text, in every format that the report writes."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

LATEX = {
    **{symbol: "\\" + symbol for symbol in "&%$#_{}"},
    **{symbol: f"{{{symbol}}}" for symbol in "[]*"},
    **{symbol: f"${symbol}$" for symbol in "<>|"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "\n": " ",
    "\r": " ",
    "±": r"$\pm$",
    "−": "$-$",
    "≤": r"$\le$",
    "²": "$^2$",
    "√": r"$\surd$",
    "‖": r"$\|$",
    "∇": r"$\nabla$",
    "ₓ": "$_x$",
    "ℓ": r"$\ell$",
    "λ": r"$\lambda$",
    "δ": r"$\delta$",
    "σ": r"$\sigma$",
    "Σ": r"$\Sigma$",
    "Φ": r"$\Phi$",
}
_NOTATION = re.compile(r"10\^\(([-\d.e ±]+)\)|σ_([pqy])(²?)|E_q\b|L_([SD])\b")


def _latex_notation(match: re.Match[str]) -> str:
    exponent, index, squared, loss = match.groups()
    if exponent:
        return "$10^{" + exponent.replace("±", r"\pm").replace("e", r"\mathrm{e}") + "}$"
    if index:
        return rf"$\sigma_{index}{'^2' if squared else ''}$"
    return f"$L_{loss}$" if loss else "$E_q$"


def latex(text: str) -> str:
    def escaped(plain: str) -> str:
        # pdflatex stops at a letter for which it has no glyph.
        return "".join(LATEX.get(c, c if ord(c) < 0x100 else f"U+{ord(c):04X}") for c in plain)

    parts, position = [], 0
    for match in _NOTATION.finditer(text):
        parts += [escaped(text[position : match.start()]), _latex_notation(match)]
        position = match.end()
    return "".join([*parts, escaped(text[position:])])


def markdown(text: str) -> str:
    text = re.sub(r"[\\`*\[\]|$~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.splitlines()))
    return text.replace("&", "&amp;").replace("<", "&lt;")


def plot_label(text: str) -> str:
    return text.replace("$", r"\$")


def _csv_value(value: Any) -> Any:
    if isinstance(value, str):
        # A spreadsheet would run such a text as a formula.
        return (
            f"'{value}" if value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else value
        )
    if isinstance(value, float):
        return "" if math.isnan(value) else repr(float(value))
    return value


def csv_text(rows: Iterable[Mapping[str, Any]], columns: Sequence[str] | None = None) -> str:
    rows = list(rows)
    columns = columns or list(dict.fromkeys(key for row in rows for key in row))
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_csv_value(row.get(column)) for column in columns] for row in rows)
    return output.getvalue()
