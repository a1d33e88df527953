"""The stage that probes the prior, stored for each variance in blocks of draws."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cache, partial

from gradbound.measure.losses import LOSSES
from gradbound.measure.prior import PriorProber, draw_blocks
from gradbound.pipeline.workbench import Workbench
from gradbound.store.files import Artifact, load_artifact
from gradbound.store.stages import Stage, Store


def prior_stages(bench: Workbench) -> list[Stage]:
    """A block does not depend on the number of draws, so asking for more reuses the first ones."""
    run = bench.run
    if run.prior is None:
        return []
    settings = asdict(run.prior) | {"variance": run.variance}
    inputs = bench.identity(run.prior.split)
    return [
        Stage("prior", inputs | {"prior": settings | {"draws": [block.start, block.stop]}})
        for block in draw_blocks(run.prior.draws)
    ]


def probe_together(benches: Sequence[Workbench], store: Store) -> None:
    """For runs that differ only in the prior's variance."""
    by_variance = {bench.run.variance: prior_stages(bench) for bench in benches}
    variances, bench, run = list(by_variance), benches[0], benches[0].run
    assert run.prior is not None
    settings = run.prior

    @cache
    def prober() -> PriorProber:
        data = bench.examples(settings.split)
        return PriorProber(
            bench.model(), data, LOSSES[run.loss], settings, run.seed, bench.new_model
        )

    def compute(block: range, missing: list[int]) -> list[Artifact]:
        return prober().probe([variances[position] for position in missing], block)

    for number, block in enumerate(draw_blocks(settings.draws)):
        store.ensure([stages[number] for stages in by_variance.values()], partial(compute, block))


def probed_blocks(bench: Workbench, store: Store) -> Iterator[Artifact]:
    probe_together([bench], store)
    return (load_artifact(store.path(stage)) for stage in prior_stages(bench))
