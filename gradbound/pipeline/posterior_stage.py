"""The stages that fit and probe a posterior."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from gradbound.measure.losses import LOSSES
from gradbound.measure.runtime import isolated, to_tensors
from gradbound.pipeline.run import NEED_SGD
from gradbound.pipeline.training import trained, training_stage
from gradbound.pipeline.workbench import Workbench
from gradbound.posteriors.certifying.procedure import certify_examples
from gradbound.posteriors.dziugaite_roy import measure_dziugaite_roy
from gradbound.posteriors.gaussian.monte_carlo import estimate_risk
from gradbound.posteriors.gradient import fit_gradient_posterior
from gradbound.posteriors.isotropic import probe_isotropic
from gradbound.store.files import Artifact
from gradbound.store.stages import Stage, Store


def posterior_stage(bench: Workbench) -> Stage:
    run = bench.run
    assert run.posterior is not None
    inputs = bench.identity("train", "test") | {"posterior": asdict(run.posterior)}
    if run.posterior_name in NEED_SGD:
        inputs["solution"] = training_stage(bench).key
    if run.posterior_name == "isotropic":
        inputs["variance"] = run.variance
    return Stage(run.posterior_name, inputs)


def _solution(bench: Workbench, store: Store) -> nn.Module:
    model = bench.initial_model()
    model.load_state_dict(to_tensors(trained(bench, store).arrays))
    return model.eval()


def _isotropic(bench: Workbench, store: Store, settings: Any) -> Artifact:
    run, train = bench.run, bench.examples("train")
    assert run.variance is not None
    solution = _solution(bench, store)
    return probe_isotropic(solution, train, LOSSES[run.loss], run.variance, settings, run.seed)


def _dziugaite_roy(bench: Workbench, store: Store, settings: Any) -> Artifact:
    nets = bench.initial_model(), _solution(bench, store)
    data = bench.examples("train"), bench.examples("test")
    return Artifact(info=measure_dziugaite_roy(*nets, *data, settings, bench.run.seed))


def _gradient(bench: Workbench, store: Store, settings: Any) -> Artifact:
    run, data = bench.run, (bench.examples("train"), bench.examples("test"))
    fit = fit_gradient_posterior(bench.model().eval(), *data, LOSSES[run.loss], settings, run.seed)
    # Standardising uses the held-out split, which has then helped to fit q.
    held_out = fit.measurement.plug_ins_held_out and not run.dataset.standardise
    measurement = replace(fit.measurement, plug_ins_held_out=held_out)
    return Artifact(info={"measurement": asdict(measurement), "held_out": fit.further_loss})


def _certificate(bench: Workbench, store: Store, settings: Any) -> Artifact:
    seed, test = bench.run.seed, bench.examples("test")
    certificate = certify_examples(bench.model(), bench.examples("train"), settings, seed)
    held_out = estimate_risk(
        certificate.posterior, test, min(len(test), certificate.draws), seed, "test"
    )
    saved = certificate.to_artifact()
    extra = {
        "held_out": held_out.risk,
        "confidence": certificate.confidence,
        "log_prior_choices": certificate.prior_family.log_size,
        "text": str(certificate),
    }
    return Artifact(saved.arrays, saved.info | extra)


MEASURE: dict[str, Callable[[Workbench, Store, Any], Artifact]] = {
    "isotropic": _isotropic,
    "dziugaite_roy": _dziugaite_roy,
    "gradient": _gradient,
    "certificate": _certificate,
}


def measured_posterior(bench: Workbench, store: Store) -> Artifact:
    def compute() -> Artifact:
        with isolated():
            return MEASURE[bench.run.posterior_name](bench, store, bench.run.posterior)

    return store.get(posterior_stage(bench), compute)
