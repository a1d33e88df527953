"""Stored runs, gathered over seeds. Runs of different settings are never put together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradbound.report.spread import Spread
from gradbound.report.terminal import reductions
from gradbound.store.records import Record, Records

USUAL_READINGS = ("stated", "matched")
DATASET_ORDER = ("mnist", "mnist_sample", "cifar10", "gaussian_mixture")
# With fewer of these a run measures the same thing less precisely. With any other reduction it
# measures something else.
SAMPLE_SIZES = ("seed", "prior.draws", "prior.examples", "posterior.draws", "posterior.examples")


def merged_runs(output_dir: Path) -> list[Record]:
    """One record for each run, with the rows of all its sets of λ."""
    runs: dict[str, Record] = {}
    for _, record in Records(output_dir).done.items():
        run = runs.setdefault(record["run_id"], record | {"rows": {}})
        run["rows"].update({(row.get("lam", 0), row["bound"]): row for row in record["rows"]})
        run["finished"] = max(run["finished"], record["finished"])
        if record.get("by_draws", {}).get("lam") == record["m"]:
            run["by_draws"] = record["by_draws"]
    for run in runs.values():
        run["rows"] = sorted(run["rows"].values(), key=lambda row: row.get("lam", 0))
    return sorted(runs.values(), key=lambda run: (run["description"], run["run_id"]))


def coordinates(record: Record) -> dict[str, Any]:
    """Where a run stands in a figure or a table."""
    config, labels = record["config"], record["labels"]
    return {
        "experiment": labels["experiment"],
        "reading": labels["reading"]["name"],
        "dataset": config["dataset"]["name"],
        "model": config["model"]["name"],
        "depth": config["model"]["arguments"].get("depth"),
        "prior_variance": (config["prior"] or {}).get("variance"),
        "posterior": (config["posterior"] or {}).get("name", "none"),
    }


@dataclass(frozen=True)
class Cell:
    """One setting, with a run for each seed. `rivals` counts other settings at the same place."""

    at: dict[str, Any]
    runs: list[Record]
    missing_seeds: list[int]
    rivals: int = 0

    @property
    def first(self) -> Record:
        return self.runs[0]

    @property
    def reduced(self) -> dict[str, Any]:
        return {k: v for run in self.runs for k, v in run["labels"]["reduced"].items()}

    @property
    def follows_protocol(self) -> bool:
        return all(key in SAMPLE_SIZES for key in self.reduced)

    @property
    def label(self) -> str:
        depth = self.at["depth"]
        if (self.at["model"], depth) == ("mlp", 1):
            return "linear"
        return self.at["model"] + (f", depth {depth}" if depth else "")

    def statistic(self, name: str) -> Spread | None:
        found = [(run["statistics"] | run["scores"]).get(name) for run in self.runs]
        values = [value for value in found if value is not None]
        return Spread.of(values) if values else None

    def rows(self, bound: str, lam: float | None = None) -> list[dict[str, Any]]:
        return [
            row
            for run in self.runs
            for row in run["rows"]
            if row["bound"] == bound and (lam is None or row.get("lam") == lam)
        ]

    def part(self, bound: str, column: str, lam: float | None = None) -> Spread | None:
        values = [row[column] for row in self.rows(bound, lam) if column in row]
        if not values:
            return None
        return Spread(tuple(values)) if column.startswith("log10_") else Spread.of(values)

    def complexity_over_m(self, bound: str) -> Spread | None:
        """C/λ at λ = m."""
        m = self.first["m"]
        complexity = self.part(bound, "log10_complexity", m)
        return complexity and complexity.scaled(1 / m)

    def lambdas(self, bound: str) -> list[float]:
        return sorted({row["lam"] for row in self.rows(bound) if "log10_complexity" in row})


def all_cells(runs: list[Record], planned: Iterable[Record]) -> list[Cell]:
    """A seed is missing if it was planned or run elsewhere in the experiment, or for the model."""
    by_setting, expected = defaultdict(list), defaultdict(set)

    def scope(record: Record) -> Any:
        at = coordinates(record)
        return record["labels"]["profile"], at["experiment"] or (at["dataset"], at["model"])

    for run in runs:
        by_setting[run["setting_id"]].append(run)
    for record in (*runs, *planned):
        expected[scope(record)].add(record["config"]["seed"])
    cells = []
    for members in by_setting.values():
        members.sort(key=lambda run: run["config"]["seed"])
        missing = expected[scope(members[0])] - {run["config"]["seed"] for run in members}
        cells.append(Cell(coordinates(members[0]), members, sorted(missing)))
    return cells


def _preference(cell: Cell) -> tuple[Any, ...]:
    newest = max(run["finished"] for run in cell.runs)
    return cell.follows_protocol, -len(cell.reduced), len(cell.runs), newest


def _order(cell: Cell) -> tuple[Any, ...]:
    at = cell.at
    rank = (
        DATASET_ORDER.index(at["dataset"]) if at["dataset"] in DATASET_ORDER else len(DATASET_ORDER)
    )
    depth = at["depth"] if isinstance(at["depth"], int) else 0
    return rank, at["dataset"], depth, at["model"], at["prior_variance"] or 0, at["posterior"]


class Study:
    """Where several settings stand at one place, the one closest to the protocol is shown."""

    def __init__(self, output_dir: Path) -> None:
        self.runs = merged_runs(output_dir)
        done = {run["run_id"] for run in self.runs}
        planned = [record for _, record in Records(output_dir).planned.items()]
        self.unfinished = [record for record in planned if record["run_id"] not in done]
        self.all_cells = all_cells(self.runs, planned)
        places = defaultdict(list)
        for cell in self.all_cells:
            places[repr(cell.at)].append(cell)
        self._shown = defaultdict(list)
        for rivals in places.values():
            best = max(rivals, key=_preference)
            shown = Cell(best.at, best.runs, best.missing_seeds, len(rivals) - 1)
            self._shown[best.at["experiment"]].append(shown)
        self.conventions = {
            r["labels"]["reading"]["name"]: r["labels"]["reading"] for r in self.runs
        }
        self.readings = [*USUAL_READINGS, *sorted(set(self.conventions) - set(USUAL_READINGS))]

    def cells(self, experiment: str, **at: Any) -> list[Cell]:
        return sorted(cells_at(self._shown[experiment], **at), key=_order)


def cells_at(cells: Iterable[Cell], **at: Any) -> list[Cell]:
    return [cell for cell in cells if all(cell.at[key] == value for key, value in at.items())]


def distinct(cells: Iterable[Cell], *keys: str) -> list[dict[str, Any]]:
    places = dict.fromkeys(tuple(cell.at[key] for key in keys) for cell in cells)
    return [dict(zip(keys, place, strict=True)) for place in places]


def profile_tag(cells: Sequence[Cell]) -> str:
    """Short enough for the corner of a panel."""
    profiles = ", ".join(sorted({cell.first["labels"]["profile"] for cell in cells}))
    built_in = any("dataset" in cell.reduced for cell in cells)
    marks = ["reduced"] * any(cell.reduced for cell in cells) + ["not the paper's data"] * built_in
    marks += ["seeds missing"] * any(cell.missing_seeds for cell in cells)
    return ", ".join([f"{profiles} profile", *marks])


def caveats(cells: Sequence[Cell]) -> str:
    """The end of every caption: the seeds, and all that departs from the full protocol."""
    counts = sorted({len(cell.runs) for cell in cells})
    seeds = " to ".join(map(str, dict.fromkeys((counts[0], counts[-1]))))
    sentences = ["One seed." if counts == [1] else f"Mean ± std over {seeds} seeds."]
    sentences.append(f"From the {profile_tag(cells)}.")
    where = defaultdict(set)
    for cell in cells:
        for key, pair in cell.reduced.items():
            where[reductions({key: pair})].add((cell.at["dataset"], cell.at["model"]))
    everywhere, by_place = {(c.at["dataset"], c.at["model"]) for c in cells}, defaultdict(list)
    for text, places in sorted(where.items()):
        by_place[_places(places, everywhere)].append(text)
    sentences += [
        f"Reduced{place}: {', '.join(texts)}." for place, texts in sorted(by_place.items())
    ]
    for cell in cells:
        name = f"{cell.at['dataset']} {cell.label} ({cell.at['reading']})"
        diverged = [run["config"]["seed"] for run in cell.runs if run["status"] == "diverged"]
        if cell.missing_seeds:
            sentences.append(f"Missing seeds {cell.missing_seeds} for {name}.")
        if diverged:
            sentences.append(f"Training diverged for seeds {diverged} of {name}.")
        if cell.rivals:
            sentences.append(f"Other settings of {name} are stored, and are only in results.csv.")
    return " ".join(dict.fromkeys(sentences))


def _places(places: set[tuple[str, str]], everywhere: set[tuple[str, str]]) -> str:
    if places == everywhere:
        return ""
    datasets = {dataset for dataset, _ in places}
    if places == {place for place in everywhere if place[0] in datasets}:
        return f" for {', '.join(sorted(datasets))}"
    return " for " + ", ".join(" ".join(place) for place in sorted(places))
