"""The trained nets with their generalisation measures, and how well each measure ranks them."""

from functools import cached_property, lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from gradbound.measure.catalogue import STANDARD
from gradbound.report.bound_tables import filled_table
from gradbound.report.captions import profile_tag
from gradbound.report.nets import net_row, net_table
from gradbound.report.query import Results
from gradbound.report.ranking import BASELINE, rank_measures
from gradbound.report.ranking_figure import RankingFigure, ranking_figure
from gradbound.report.scatter import write_scatter_grid
from gradbound.report.scores import SCORES
from gradbound.report.selection import current
from gradbound.report.table import Table
from gradbound.report.text import csv_text, file_stem, listing
from gradbound.store.files import write_atomically

QUESTION = "Does the gradient norm predict generalisation?"
STUDIES = ("study", "study_paper", "study_demo")
NOISE = "dataset.label_noise"
BOUND, COMPLEXITY = "log10_whole_bound", "log10_complexity_term"
GRADIENT_NORM = "grad_sq"
# Our own measure, and the nets from which it was chosen.
OURS, DEVELOPED_ON = "noise_to_signal", {"experiment": "study", "model": "cnn", "model.width": 16}
HEADINGS = dict(zip(SCORES, ("τ", "granulated τ", "sign error", "CMI"), strict=True))
# From this τ on, a measure is said to predict the gap.
GOOD_TAU = 0.75


def _paper_measures(run: Results, seeds: Results, suffix: str) -> dict[str, float]:
    """Read Theorem 3.6 at λ = m. Its complexity term is the prior's, so it is pooled over seeds."""
    at = {"bound": "theorem_3_6", "lam": run.m}
    found = {}
    if whole := run.where(at).values("log10_value"):
        found[BOUND + suffix] = whole[0]
    if term := seeds.where(at).spread("complexity"):
        found[COMPLEXITY + suffix] = fmean(term.scaled(1 / run.m).log10_values)
    return {name: float(f"{value:.7g}") for name, value in found.items() if np.isfinite(value)}


def _settings(run: Results) -> dict[str, Any]:
    """Return what decides a trained net. A checkpoint's table speaks for its file and its model."""
    found = {
        key: value
        for key, value in run["settings"].items()
        if key.partition(".")[0] in ("dataset", "model", "train", "loss")
        and not key.startswith("train.track")
    }
    row = dict(run["run"]["config"].get("checkpoint", {}))
    own = {key: value for key, value in row.items() if key not in ("file", "initial", "_set")}
    own = own or {key: row[key] for key in row.keys() & {"file"}}
    covered = {f"model.{key}" for key in (*own, "weights")} if row else set()
    own.pop("seed", None)
    return {key: value for key, value in found.items() if key not in covered} | own


class Family:
    """The trained nets of one experiment on one data set. `settings` are those that vary.

    `model` tells it from any other family of that experiment and data set.
    """

    def __init__(self, results: Results, model: str = "") -> None:
        self.results, self.model = results, model
        self.problem = f"{results['experiment']} {results['dataset']}".strip()
        self.name = f"{self.problem} {model}".strip()
        self._rankings: dict[str, pd.DataFrame] = {}
        self.reads: dict[str, str] = {}
        variances = results.distinct("prior.variance")
        nets: dict[str, dict[str, Any]] = {}
        for seeds in results.by_setting():
            suffix = f"_at_{seeds['prior.variance']}" if len(variances) > 1 else ""
            for run in seeds.by("run_id"):
                # Runs that differ only in their prior or their posterior share one net.
                stages = {origin["stage"]: origin["key"] for origin in run["run"]["origins"]}
                key = stages.get("train", run["run_id"])
                if run["model.weights"] and not run["train.epochs"]:
                    # A checkpoint that is only scored is the same net under every seed.
                    key = repr([run["model.weights"], *_settings(run).values()])
                of_paper = _paper_measures(run, seeds, suffix)
                nets[key] = nets.get(key, {}) | self._row(run) | of_paper
                self.reads |= dict.fromkeys(of_paper, "prior draws")
        keys = (key for seeds in results.by_setting() for key in _settings(seeds))
        self.all_settings = list(dict.fromkeys(keys))
        rows = sorted(nets.values(), key=lambda row: row["file"] or "")
        self.nets = net_table(rows, self.all_settings, self.reads)
        self.settings: list[str] = self.nets.attrs["settings"]
        self.ranked = self.nets[self.nets.fitted & self.nets.test_examples.notna()]

    def _row(self, run: Results) -> dict[str, Any]:
        record, measured = run["run"], run["run"].get("measures")
        self.reads |= measured["reads"] if measured else {}
        row = {
            "run_id": run["run_id"],
            "experiment": run["experiment"],
            "file": run["checkpoint.file"],
        }
        # A checkpoint's table may give the seed of its training.
        row |= _settings(run) | {
            "seed": run.rows[0].get("checkpoint.seed", run["seed"]),
            "m": run.m,
        }
        return row | net_row(record["scores"], measured, record["classes"], run["train.stop_loss"])

    @cached_property
    def parts(self) -> dict[str, pd.DataFrame]:
        """The sets of nets that are scored. Size and noise alone make most measures look good."""
        parts = (
            {"all nets": self.ranked} if len(self.ranked) > 1 and self.nets.attrs["reads"] else {}
        )
        for m, nets in self.ranked.groupby("m") if parts and self.settings else ():
            clean = nets[nets[NOISE] == 0]
            fixed = {f"m = {m}, with label noise": nets} if len(clean) < len(nets) else {}
            for name, part in (fixed | {f"m = {m}, clean labels": clean}).items():
                if len(part) < len(self.ranked) and len(part[self.settings].drop_duplicates()) > 1:
                    parts[name] = part
        return parts

    @property
    def main(self) -> str:
        """The strictest part: the largest training size, with clean labels if there are any."""
        return list(self.parts)[-1]

    @property
    def main_nets(self) -> str:
        dataset, nets = self.results["dataset"], self.parts[self.main]
        models = listing(sorted(self.results.distinct("model")))
        part = f" ({self.main})" if len(self.parts) > 1 else ""
        return f"{len(nets)} {models} nets on {dataset}{part}"

    def ranking(self, part: str) -> pd.DataFrame:
        """Score each measure on one part of the nets, once."""
        if part not in self._rankings:
            nets = self.parts[part]
            has_norm = GRADIENT_NORM in nets and nets[GRADIENT_NORM].notna().any()
            against = GRADIENT_NORM if has_norm and part == self.main else None
            found = rank_measures(nets, against=against)
            self._rankings[part] = found.set_index("measure", drop=False)
        return self._rankings[part]

    def about(self) -> str:
        text = f"{self.main_nets}."
        if left_out := (~self.nets.fitted).sum():
            text += (
                f" Of all {len(self.nets)} nets, {left_out} did not fit the training data. "
                "No score counts them."
            )
        return text

    @property
    def shown_parts(self) -> list[str]:
        """The main part, and after it the same training size with label noise."""
        noisy = self.main.replace("clean labels", "with label noise")
        noisy = "all nets" if self.ranked.m.nunique() == 1 else noisy
        return [part for part in dict.fromkeys((self.main, noisy)) if part in self.parts]

    def write_scatter_plots(self, folder: Path) -> Path:
        nets = self.parts[self.main]
        scored = self.ranking(self.main).loc[lambda r: r.reads != BASELINE].tau.dropna()
        panels = {f"{name}\nτ = {tau:.2f}": nets[name] for name, tau in scored.items()}
        stem, y_label = file_stem(f"figure_measures_{self.name}"), "test less training error"
        tag = ", ".join(filter(None, (self.main_nets, profile_tag(self.results))))
        return write_scatter_grid(folder, stem, panels, nets.gap, y_label, tag)


def _cell(ranking: pd.DataFrame, measure: str, score: str) -> str | None:
    row = ranking.loc[measure] if measure in ranking.index else {}
    value, low, high = (row.get(score + end, np.nan) for end in ("", "_low", "_high"))
    interval = "" if np.isnan(low) else f" [{low:z.2f}, {high:z.2f}]"
    return None if np.isnan(value) else f"{value:z.2f}{interval}".replace("-", "−")


def _table(siblings: list[Family]) -> Table:
    """Tabulate the families of one experiment and data set side by side."""
    rankings = {
        f"{suffix}, {family.model}" if family.model else suffix: family.ranking(part)
        for family in siblings
        for part, suffix in zip(family.shown_parts, ("", " with noise"), strict=False)
    }
    mains = [family.ranking(family.main) for family in siblings]
    reads = {name: what for ranking in mains for name, what in ranking.reads.items()}
    rows = [
        {"measure": name, "reads": what}
        | {"nets": " + ".join(str(ranking.nets.get(name, 0)) for ranking in mains)}
        | {
            heading + suffix: _cell(ranking, name, score)
            for suffix, ranking in rankings.items()
            for score, heading in HEADINGS.items()
        }
        for name, what in sorted(reads.items(), key=lambda item: item[1].startswith("held"))
    ]
    caption = (
        f"How well each measure orders the nets by their gap. {_about(siblings)} A τ or a CMI of 1 "
        "is perfect, and a guess gives 0. In brackets are 95% intervals."
    )
    if any(counts := [ranking.environments.max() for ranking in rankings.values()]):
        caption += (
            " A sign error of 0 is perfect, and a guess gives 0.5. Pairs of grid points that count "
            f"in it, column by column: {listing([str(count) for count in counts if count])}."
        )
    if "prior draws" in reads.values():
        caption += " The whole bound and its complexity term are Theorem 3.6's estimates."
    if len(rankings) > len(siblings):
        caption += " The columns with noise add the nets of that size that had label noise."
    name = siblings[0].problem
    stem, title = file_stem(f"ranking_{name}"), f"Ranking of the measures: {name}"
    return filled_table(stem, title, caption, rows)


def _about(found: list[Family]) -> str:
    tag = profile_tag(Results.joined(family.results for family in found))
    notes = [f"{note}." for family in found for note in _without_development_nets(family)]
    return " ".join([*(f.about() for f in found), *notes, *[f"Runs: {tag}."] * bool(tag)])


def _of_latest_set(results: Results) -> Results:
    """Earlier commands' checkpoints may since have been overwritten, deleted or described anew."""
    sets = results.having("checkpoint._set")
    last = max(sets, key=lambda row: row["run"]["finished"], default={}).get("checkpoint._set")
    return results.filter(lambda row: row.get("checkpoint._set", last) == last)


@lru_cache(1)
def families(results: Results) -> list[Family]:
    """Gather the trained nets by experiment and data set, wherever one of them was measured."""
    trained = results.filter(lambda row: row["train"] != "none")
    found: list[Family] = []
    for nets in map(current, map(_of_latest_set, trained.by("experiment", "dataset"))):
        # In our studies each model has a grid of its own. Elsewhere it is one setting among others.
        own = nets.by("model") if nets["experiment"] in STUDIES else [nets]
        measured = (each for each in own if any("measures" in run for run in each.runs))
        found += [Family(each, each["model"] if len(own) > 1 else "") for each in measured]
    return sorted(found, key=lambda family: -len(family.nets))


def ranked_families(results: Results) -> list[Family]:
    return [family for family in families(results) if family.parts]


def study_outputs(results: Results) -> list[RankingFigure | Table]:
    """Make the one figure of all the rankings, and a table for each experiment and data set."""
    if not (found := ranked_families(results)):
        return []
    rankings = {family.main_nets: family.ranking(family.main) for family in found}
    tag = profile_tag(Results.joined(family.results for family in found))
    problems = dict.fromkeys(family.problem for family in found)
    tables = (_table([family for family in found if family.problem == name]) for name in problems)
    return [ranking_figure(rankings, _about(found), tag), *tables]


def _without_development_nets(family: Family) -> list[str]:
    """A measure's score is too high on the nets from which it was chosen."""
    nets = family.parts[family.main]
    is_seen = nets.run_id.isin(family.results.where(DEVELOPED_ON).distinct("run_id"))
    if OURS not in nets or not is_seen.any():
        return []
    text = f"We developed {OURS} on {is_seen.sum()} of the {family.results['model']} nets"
    if is_seen.all():
        return [text]
    others = rank_measures(nets[~is_seen], [OURS]).set_index("measure")
    return [f"{text}, and on the others it has {_cell(others, OURS, 'tau')}"]


def _lead(ranking: pd.DataFrame, rival: str) -> str:
    text = f"a difference of {_cell(ranking, rival, 'tau_difference')}"
    if abs(ranking.tau_difference[rival] - ranking.somers_difference[rival]) >= 0.01:
        text += f", or {_cell(ranking, rival, 'somers_difference')} if ties count as guesses"
    return text


def loses_to_a_baseline(ranking: pd.DataFrame) -> bool:
    """A setting has few values, so its lead must hold however its ties are counted."""
    free = ranking[ranking.reads == BASELINE]
    return bool(((free.tau_difference_low > 0) & (free.somers_difference_low > 0)).any())


def _standing(family: Family) -> str:
    """Give the gradient norm's rank, and its distance from the best of each kind of rival."""
    ranking = family.ranking(family.main).dropna(subset="tau")
    # A measure that only some of the nets have is no rival.
    ranking = ranking[ranking.nets >= ranking.nets[GRADIENT_NORM]]
    free = ranking[ranking.reads == BASELINE]
    fair = ranking[~ranking.reads.str.startswith("held")].drop(free.index)
    rivals = {
        "the best measure": fair,
        "the best of the 24 standard ones": fair[fair.index.isin(STANDARD)],
        "the best baseline that costs nothing": free,
    }
    leaders = {rows.index[0]: words for words, rows in reversed(rivals.items()) if len(rows)}
    leads = [
        f"{words}, {name}, has {_cell(ranking, name, 'tau')}, {_lead(ranking, name)}"
        for name, words in reversed(leaders.items())
        if name != GRADIENT_NORM
    ]
    if BOUND in ranking.index:
        tau = _cell(ranking, BOUND, "tau")
        leads.append(f"the estimate of Theorem 3.6's whole bound has {tau}")
    leads += _without_development_nets(family)
    rank = 1 + (fair.tau > fair.tau[GRADIENT_NORM]).sum()
    own = (
        f"For {family.main_nets}, the gradient norm's Kendall τ with the gap is "
        f"{_cell(ranking, GRADIENT_NORM, 'tau')}, which is rank {rank} of the {len(fair)} measures "
        "that read no held-out data"
    )
    return " ".join(f"{text[0].upper()}{text[1:]}." for text in (own, *leads))


def answer(results: Results) -> list[str]:
    """Answer the question in a few paragraphs, if the gradient norm was ranked."""
    found = [f for f in ranked_families(results) if GRADIENT_NORM in f.ranking(f.main).tau.dropna()]
    if not found:
        return []
    rankings = [family.ranking(family.main) for family in found]
    own = pd.DataFrame([ranking.loc[GRADIENT_NORM] for ranking in rankings])
    verdict = "Not measurably"
    if (own.tau_high < 0).all():
        verdict = "No, it orders these nets backwards"
    elif (own.tau_low > 0).any():
        verdict = "Yes" if (own.tau >= GOOD_TAU).all() else "Only in part"
        if all(map(loses_to_a_baseline, rankings)):
            verdict = "Worse than a baseline that costs nothing"
    caution = "In brackets are 95% intervals. They do not allow for choosing the best afterwards."
    return [f"{QUESTION} {verdict}.", *map(_standing, found), caution]


def write_study(results: Results, folder: Path) -> None:
    """Write measures.csv and ranking.csv, if any net was measured."""
    if not (found := families(results)):
        return
    nets = pd.DataFrame([row for family in found for row in family.nets.to_dict("records")])
    kept = {"dataset", "model", "dataset.train_size", NOISE}.union(*(f.settings for f in found))
    settings = {key for family in found for key in family.all_settings}
    columns = [key for key in nets if key in kept or key not in settings or key == "file"]
    write_atomically(folder / "measures.csv", csv_text(nets.to_dict("records"), columns))
    rows = [
        row | {"family": family.name, "part": part}
        for family in found
        for part in family.parts
        for row in family.ranking(part).round(4).to_dict("records")
    ]
    write_atomically(folder / "ranking.csv", csv_text(rows, None if rows else ["measure", *SCORES]))
    # An older ranking must not stand beside nets that now give none.
    for name in {f.problem for f in found} - {f.problem for f in found if f.parts}:
        for path in folder.glob(f"{file_stem(f'ranking_{name}')}.*"):
            path.unlink()
    for path in () if rows else folder.glob("figure_ranking.*"):
        path.unlink()
    if earlier := list(folder.glob("figure_measures_*.p[nd][gf]")):
        drawn = {path.stem for path in write_scatter_plots(results, folder)}
        for path in (path for path in earlier if path.stem not in drawn):
            path.unlink()


def write_scatter_plots(results: Results, folder: Path) -> list[Path]:
    """Plot the gap against each measure. Once the plots are there, every report redraws them."""
    return [family.write_scatter_plots(folder) for family in ranked_families(results)]


def write_ranking(results: Results, folder: Path) -> list[Path]:
    """Write just the study's files, and return the figure's and the tables' paths."""
    write_study(results, folder)
    return [output.write(folder) for output in study_outputs(results)]
