"""`gradbound.certify` as a stage of a run. Its stored file is the saved certificate."""

from collections.abc import Iterator

from gradbound.bounds.kinds import CERTIFICATE
from gradbound.bounds.rows import value_row
from gradbound.posteriors.certifying.procedure import certify_examples
from gradbound.posteriors.certifying.settings import CertifySettings
from gradbound.posteriors.gaussian.monte_carlo import estimate_risk
from gradbound.posteriors.kind import Posterior, Problem
from gradbound.store.files import Artifact
from gradbound.store.records import Row


class CertifiedPosterior(Posterior[CertifySettings]):
    """A certificate on the 0-1 risk, with the error on the test split beside it."""

    name, settings_type = "certificate", CertifySettings
    needs_iid_sample = has_own_delta = True

    def measure(self, problem: Problem) -> Artifact:
        seed, test = problem.seed, problem.examples("test")
        certificate = certify_examples(
            problem.model(), problem.examples("train"), self.settings, seed
        )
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

    def rows(self, measured: Artifact, m: int, delta: float) -> Iterator[Row]:
        found = measured.info["certificate"]
        name = f"pac_bayes_{self.settings.inequality}"
        row = value_row(name, CERTIFICATE, found["risk_bound"], found["empirical_risk"])
        row |= {
            "loss": "0-1",
            "m": found["n"],
            "delta": self.settings.delta,
            "empirical_upper": found["empirical_upper"],
            "kl": found["kl"],
            "confidence": measured.info["confidence"],
            "posterior_draws": found["draws"],
            "held_out": measured.info["held_out"],
        }
        yield row
        if beside := found["prior_test_set_bound"]:
            error = beside["errors"] / beside["n"]
            row = value_row("prior_test_set", CERTIFICATE, beside["risk_bound"], error)
            row |= {
                "loss": "0-1",
                "m": found["n"],
                "note": "for the prior's mean network, with its own δ",
                "delta": beside["delta"],
                "confidence": 1 - beside["delta"],
            }
            yield row
