"""The names of our generalisation measures, and what each one reads. It needs no torch.

generalisation.py or sensitivity.py has a function of each name.
"""

from collections.abc import Collection

WEIGHTS, TRAINING, HELD_OUT_INPUTS = "weights", "training data", "held-out inputs"
DISAGREEMENT = "disagreement"
# "all" leaves these out. They hold every layer's values at once, which a large net has no room for.
ON_REQUEST = ("noise_to_signal",)

_PRODUCTS = ("frobenius_product", "spectral_product", "frobenius_sum", "spectral_sum")
_OVER_MARGIN = tuple(f"{name}_over_margin" for name in _PRODUCTS)
# These are the logarithm of their published quantity.
LOGARITHMS = (*_PRODUCTS, *_OVER_MARGIN, "spectral_origin", "spectral_init")
# The 24 of Dziugaite et al. 2020, who report each Q as √(Q/m).
STANDARD = {
    **dict.fromkeys(("parameters", "frobenius_norm", "frobenius_distance"), WEIGHTS),
    **dict.fromkeys(("spectral_distance", *_PRODUCTS), WEIGHTS),
    **dict.fromkeys(("frobenius_over_spectral", "path_norm"), WEIGHTS),
    **dict.fromkeys(("inverse_margin", "path_norm_over_margin", *_OVER_MARGIN), TRAINING),
    **dict.fromkeys(("spectral_origin", "spectral_init"), TRAINING),
    **dict.fromkeys(("flatness", "pacbayes_init", "pacbayes_origin"), TRAINING),
    **dict.fromkeys(("magnitude_flatness", "magnitude_pacbayes_init"), TRAINING),
    "magnitude_pacbayes_origin": TRAINING,
}
MEASURES = STANDARD | {
    **dict.fromkeys(("grad_sq", "jacobian", "input_margin", "flip_rate"), TRAINING),
    **dict.fromkeys(("constrained_margin", "hidden_margin", "mixup_error", *ON_REQUEST), TRAINING),
    **dict.fromkeys((DISAGREEMENT, "held_out_flip_rate"), HELD_OUT_INPUTS),
    "held_out_grad_sq": "held-out data",
}


def our_measures(wanted: Collection[object]) -> list[str]:
    """Return those of our measures that these names, or "all" among them, ask for."""
    usual = MEASURES.keys() - ON_REQUEST if "all" in wanted else ()
    return [name for name in MEASURES if name in wanted or name in usual]
