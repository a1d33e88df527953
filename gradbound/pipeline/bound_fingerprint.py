"""A hash of the user's own bound, from its code and from what it returns."""

import numpy as np

from gradbound.bounds.catalogue import BoundFunction, evaluate_bounds
from gradbound.bounds.draws import Draw, pack, summarise
from gradbound.bounds.evidence import Candidate, Evidence
from gradbound.errors import GradboundError
from gradbound.store.files import digest
from gradbound.targets import code_fingerprint, modules_run


def _made_up_evidence() -> Evidence:
    values, m = np.linspace(0.1, 0.8, 8), 1000
    draws = [Draw(values, values / 10, values / 5), Draw(values / 2, values / 20, values / 10)]
    block = pack(draws, np.arange(8) % 2, {"largest_variance": 1e-3, "full_over_diagonal": 1.0})
    posterior = Candidate(0.01, 10.0, 0.2, 0.9, 0.2, 0.01, 0.9)
    return Evidence(summarise([block], [m], m), m, m, 0.01, 20, 0.01, [posterior])


def _answer(function: BoundFunction, evidence: Evidence) -> list[str]:
    """To nine digits, which every machine agrees on."""
    try:
        found = evaluate_bounds(evidence, {"own": function}).values()
    except GradboundError:  # If it fails on the real evidence too, its run says so.
        return []
    return [f"{bound.kind} {bound.log10_value or 0:.9g}" for bound in found]


def bound_fingerprint(function: BoundFunction) -> str:
    """Its answer covers the constants that it reads from a file or from the environment."""
    evidence = _made_up_evidence()
    first = _answer(function, evidence)
    with modules_run() as ran:
        second = _answer(function, evidence)
    # A bound that draws random numbers enters by its code alone.
    return digest([code_fingerprint(function, ran=ran), first if first == second else []])[:20]
