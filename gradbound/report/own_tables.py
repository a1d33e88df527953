"""Tables that the paper does not have: diagnostics, the finite bound and certificates."""

import math
from collections.abc import Iterator

from gradbound.bounds.risk import rounded_up
from gradbound.report.quantities import OURS
from gradbound.report.spread import Spread
from gradbound.report.study import Study, caveats
from gradbound.report.table import Table, Value

DIAGNOSED_VARIANCES = (1e-4, 1e-2)


def _share(spread: Spread | None) -> str | None:
    return f"{spread.mean:.0%}" if spread else None


def diagnostics(study: Study) -> Iterator[Table]:
    cells = [c for c in study.cells("figure_1") if c.at["prior_variance"] in DIAGNOSED_VARIANCES]
    rows: list[list[Value]] = [
        [
            *(cell.at["dataset"], cell.label, f"{cell.at['prior_variance']:g}"),
            *map(cell.statistic, ("label_std", "label_sampling_std", "full_over_diagonal")),
            *(
                _share(cell.part(OURS, column, cell.first["m"]))
                for column in ("phi_over_t", "phi_over_t_plus_r", "largest_share")
            ),
            str(cell.first["statistics"]["draws"]),
        ]
        for cell in cells
    ]
    if rows:
        header = ["dataset", "model", "σ_p²", "label std", "noise", "full/diagonal G"]
        header += ["Φ > T", "Φ > T + R", "largest draw", "draws"]
        caption = (
            "The assumptions behind Theorem 3.6 at λ = m: the std of the loss over labels and its "
            "sampling noise; the share of prior draws at which Lemma 3.3 fails, without and with "
            f"the label term; and the largest draw's share of the estimate. {caveats(cells)}"
        )
        yield Table("diagnostics", "Diagnostics", caption, header, rows)


def posterior_bound(study: Study) -> Iterator[Table]:
    bound = "posterior_gradient"
    cells = [cell for cell in study.cells("posterior_bound") if cell.rows(bound)]
    rows: list[list[Value]] = []
    for cell in cells:
        found = cell.rows(bound)
        per_lam = [
            Spread.of(row[column] / row["lam"] for row in found)
            for column in ("posterior_t", "posterior_r", "posterior_phi", "kl")
        ]
        rows.append(
            [
                *(cell.at["dataset"], cell.label, found[0]["kind"]),
                *(cell.part(bound, column) for column in ("value", "held_out")),
                f"{math.log(cell.first['classes']):.4g}",
                cell.part(bound, "empirical"),
                *per_lam,
                Spread.of(row["lam"] / cell.first["m"] for row in found),
            ]
        )
    if rows:
        header = ["dataset", "model", "kind", "bound", "held-out", "guessing"]
        header += ["E_q L_S", "T/λ", "R/λ", "Φ/λ", "KL/λ", "λ/m"]
        caption = (
            "The finite bound on the expected loss, in nats, beside the loss on more "
            "held-out examples and the loss of guessing. Φ is what T + R stands in for, and would "
            f"be below it if the classes were Gaussian. {caveats(cells)}"
        )
        yield Table("posterior_bound", "The posterior gradient bound", caption, header, rows)


def certificates(study: Study) -> Iterator[Table]:
    """A row for each run: a mean of certificates is no certificate."""
    cells = [cell for cell in study.all_cells if cell.at["posterior"] == "certificate"]
    rows: list[list[Value]] = [
        [
            *(cell.at["experiment"], cell.at["dataset"], cell.label, str(run["config"]["seed"])),
            *(row["bound"], row["kind"], rounded_up(row["value"]), f"{row['confidence']:.12g}"),
            *(f"{row[key]:.4g}" if key in row else None for key in ("held_out", "empirical")),
            *(f"{row[key]:.0f}" if key in row else None for key in ("kl", "m", "posterior_draws")),
        ]
        for cell in cells
        for run in cell.runs
        for row in run["rows"]
        if row["kind"] == "certificate"
    ]
    if rows:
        header = ["experiment", "dataset", "model", "seed", "bound", "kind", "risk bound"]
        header += ["confidence", "held-out", "empirical", "KL", "n", "N"]
        reduced = f" {caveats(cells)}" if any(cell.reduced for cell in cells) else ""
        caption = (
            "Certificates on the 0-1 risk of a stochastic net; prior_test_set is for the prior's "
            f"mean network. Each holds on its own: choosing the best of them has a cost.{reduced}"
        )
        yield Table("certificates", "Risk certificates", caption, header, rows)
