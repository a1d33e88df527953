"""What a figure or table must say about its runs: their seeds, and all that was reduced."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from gradbound.report.runs import STAGES, SeedGroup
from gradbound.report.terminal import reductions


def profile_tag(groups: Sequence[SeedGroup], stages: Collection[str] = STAGES) -> str:
    """Short enough for the corner of a panel."""
    profiles = " and ".join(sorted({group["profile"] for group in groups}))
    marks = {
        "reduced": any(group.reduced(stages) for group in groups),
        "not the paper's data": any("dataset" in group.reduced() for group in groups),
        "seeds missing": any(group.missing_seeds for group in groups),
    }
    return ", ".join([f"{profiles} profile", *(mark for mark, true in marks.items() if true)])


def caveats(
    groups: Sequence[SeedGroup], stages: Collection[str] = STAGES, seeds: Collection[int] = ()
) -> str:
    """The end of every caption: the seeds, and all that departs from the full protocol.

    `seeds` says how many seeds each shown number has, where that is not all of its group's.
    """
    counts = sorted(set(seeds) or {len(group.runs) for group in groups})
    span = " to ".join(map(str, dict.fromkeys((counts[0], counts[-1]))))
    over = "One seed." if counts == [1] else f"Mean ± std over {span} seeds."
    return f"{over} {departures(groups, stages)}"


def departures(groups: Sequence[SeedGroup], stages: Collection[str] = STAGES) -> str:
    """The profile, what was reduced, and the seeds that are missing or diverged."""
    sentences = [f"From the {profile_tag(groups, stages)}."]
    where = defaultdict(set)
    for group in groups:
        for key, pair in group.reduced(stages).items():
            where[reductions({key: pair})].add((group["dataset"], group["model"]))
    everywhere, by_place = {(g["dataset"], g["model"]) for g in groups}, defaultdict(list)
    for text, places in sorted(where.items()):
        by_place[_places(places, everywhere)].append(text)
    sentences += [
        f"Reduced{place}: {', '.join(texts)}." for place, texts in sorted(by_place.items())
    ]
    for group in groups:
        name = f"{group['dataset']} {group.label} ({group['reading']})"
        diverged = [run["config"]["seed"] for run in group.runs if run["status"] == "diverged"]
        if group.missing_seeds:
            sentences.append(f"Missing seeds {group.missing_seeds} for {name}.")
        if diverged:
            sentences.append(f"Training diverged for seeds {diverged} of {name}.")
        if group.rivals:
            sentences.append(f"Other settings or older runs of {name} are only in results.csv.")
    return " ".join(dict.fromkeys(sentences))


def _places(places: set[tuple[str, str]], everywhere: set[tuple[str, str]]) -> str:
    if places == everywhere:
        return ""
    datasets = {dataset for dataset, _ in places}
    if places == {place for place in everywhere if place[0] in datasets}:
        return f" for {', '.join(sorted(datasets))}"
    return " for " + ", ".join(" ".join(place) for place in sorted(places))
