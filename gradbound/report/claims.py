"""Every empirical claim of the paper's sections 4, C.1 and C.2, with its verdict."""

from collections.abc import Callable, Iterator
from typing import Any

from gradbound.bounds.kinds import ESTIMATE
from gradbound.report import quantities, statements
from gradbound.report.comparison import NOT_REPRODUCED, Claim, Finding, agrees, printed, verdict
from gradbound.report.paper_tables import Lookup, kind_of
from gradbound.report.study import Study

DATASETS = {"mnist": "MNIST", "cifar10": "CIFAR-10"}
UNEXPLAINED = "unexplained"
AT_LEAST_LN_K = "Under a symmetric prior the expected loss is at least ln 10 = 2.30."
NEVER_FALLS = "C and C/λ never decrease in λ."
OTHER_LOSS = "The two bound different losses."
OWN_POSTERIOR = "It depends on how the posterior is optimised, which the paper does not say."


def _cell_claim(
    study: Study, section: str, title: str, paper: str, lookup: Lookup, quantity: str, **at: Any
) -> Claim:
    def finding(reading: str) -> Finding | None:
        found = lookup(study, reading, quantity, **at)
        if found is None:
            return None
        return Finding(str(found.spread), agrees(found.spread.mean, paper), [found.cell])

    findings = {reading: finding(reading) for reading in study.readings}
    note = OWN_POSTERIOR if quantity == "dziugaite_roy" else UNEXPLAINED
    return Claim(section, title, paper, findings, kind_of(quantity), note)


def _table_cells(study: Study) -> Iterator[Claim]:
    for dataset, name in DATASETS.items():
        for bound, paper in printed("table_1", dataset).items():
            title = f"Table 1, {name}: {quantities.TABLE_1_BOUNDS[bound]}"
            yield _cell_claim(
                study, "4", title, paper, quantities.table_1_value, bound, dataset=dataset
            )
    for model, row in printed("table_c1", "cifar10").items():
        for quantity, paper in row.items():
            title = f"Table C.1, {model}: {quantities.TABLE_C1_QUANTITIES[quantity]}"
            at = {"dataset": "cifar10", "model": model}
            yield _cell_claim(study, "C.1", title, paper, quantities.table_c1_value, quantity, **at)
    for dataset, name in DATASETS.items():
        for depth, row in printed("table_c2", dataset).items():
            for quantity, paper in row.items():
                title = (
                    f"Table C.2, {name}, depth {depth}: {quantities.TABLE_C2_QUANTITIES[quantity]}"
                )
                at = {"dataset": dataset, "depth": depth}
                yield _cell_claim(
                    study, "C.2", title, paper, quantities.table_c2_value, quantity, **at
                )


def _statements(study: Study) -> Iterator[Claim]:
    def claim(
        section: str,
        title: str,
        test: Callable[..., Finding | None],
        *arguments: str,
        paper: str = "yes",
        kind: str = "",
        note: str = "",
    ) -> Claim:
        findings = {reading: test(study, reading, *arguments) for reading in study.readings}
        return Claim(section, title, paper, findings, kind, note)

    s, balance = statements, printed("label_balance")
    yield claim("4", "Labels are balanced: largest std", s.label_std, paper=balance["largest_std"])
    yield claim("4", "Mean loss over labels, CIFAR-100", s.label_mean, paper=balance["mean"])
    for dataset, name in DATASETS.items():
        for entry, words, note in (
            ("loss_at_most", "at most", ""),
            ("loss_about", "about", AT_LEAST_LN_K),
        ):
            said = printed("figure_1", entry)
            title = f"{name}: the average loss up to σ_p² = {said['up_to']}"
            yield claim(
                "4",
                title,
                s.average_loss,
                dataset,
                entry,
                paper=f"{words} {said['value']}",
                note=note,
            )
        for title, test, kind, note in (
            (
                "the largest loss is much larger than the average (twice or more)",
                s.largest_loss,
                "",
                "",
            ),
            (
                "the linear model has the largest gradient norm",
                s.linear_has_largest_gradient,
                "",
                "",
            ),
            ("deeper nets have a smaller gradient norm", s.deeper_has_smaller_gradient, "", ""),
            ("deeper nets can use a larger λ", s.deeper_allows_larger_lambda, ESTIMATE, ""),
            (
                "deeper nets have a smaller complexity term",
                s.deeper_has_smaller_complexity,
                ESTIMATE,
                "",
            ),
            (
                "the complexity term is least near λ = m",
                s.complexity_least_at_m,
                ESTIMATE,
                NEVER_FALLS,
            ),
            (
                "the whole gap is least near λ = m (if that was meant)",
                s.gap_least_at_m,
                ESTIMATE,
                "",
            ),
        ):
            yield claim("4", f"{name}: {title}", test, dataset, kind=kind, note=note)
        for baseline in [
            bound for bound in printed("table_1", dataset) if bound != quantities.OURS
        ]:
            title = (
                f"{name}: ours is tighter than the baseline {quantities.TABLE_1_BOUNDS[baseline]}"
            )
            kind = " against ".join(dict.fromkeys((ESTIMATE, kind_of(baseline))))
            note = OTHER_LOSS if baseline == "dziugaite_roy" else ""
            yield claim("4", title, s.tighter_than, dataset, baseline, kind=kind, note=note)
        title = f"{name}: the maximum gradient norm is under twice the mean"
        yield claim("C.2", title, s.maximum_under_twice_mean, dataset)
    for model, name in (("resnet18_noskip", "NoSkip"), ("resnet18_nobn", "NoBN")):
        title = f"{name} is comparable to ResNet in test loss, train loss and C"
        yield claim("C.1", title, s.comparable_to_resnet, model, kind=ESTIMATE)
    yield claim(
        "C.1", "NoSkipNoBN does not fit: its loss is that of guessing", s.plain_net_does_not_fit
    )
    title = "NoSkipNoBN reaches the rate λ = m: C/λ is below the loss of guessing"
    yield claim("C.1", title, s.plain_net_reaches_rate_m, kind=ESTIMATE)
    yield claim("C.1", "ResNet's bound is close to its gap", s.bound_is_close_to_gap, kind=ESTIMATE)


def claim_rows(study: Study) -> list[dict[str, str]]:
    """The rows of claims.csv. A note explains a failure, so only failures show theirs."""
    rows = []
    for claim in sorted([*_statements(study), *_table_cells(study)], key=lambda c: c.section):
        decided = verdict(claim, study)
        found = [finding for finding in claim.findings.values() if finding]
        rows.append(
            {
                "section": claim.section,
                "claim": claim.claim,
                "paper": claim.paper,
                **{reading: f.text if f else "" for reading, f in claim.findings.items()},
                "verdict": decided,
                "kind": claim.kind,
                "reduced": "reduced" if any(c.reduced for f in found for c in f.cells) else "",
                "note": claim.note if decided == NOT_REPRODUCED else "",
            }
        )
    return rows
