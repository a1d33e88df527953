"""What files of earlier releases lack. Every other module reads only today's layout."""

import math
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from gradbound.store.facts import search_of
from gradbound.store.files import Artifact

# The value of each entry in a certificate that was saved before the entry existed.
CERTIFICATE_DEFAULTS: dict[str, Any] = {
    "interface": {},
    "drawn": None,
    "held_out_error": None,
    "repeats": None,
    "discounted": 0,
    "grouped": False,
    "classes": [],
    "baseline_error": None,
}
SETTINGS_DEFAULTS = {"method": "pac_bayes", "deterministic": False, "natural_repeats": False}
# Each route's share of δ under "tightest", before the ledger was saved.
FROM_SCRATCH = {"pac_bayes": 0.1, "hold_out": 0.8, "learnt_prior": 0.1}
FROM_GIVEN_WEIGHTS = {"pac_bayes": 0.15, "as_given": 0.35, "hold_out": 0.5}
# The value of each of our models' buffers in a file that was saved before the buffer existed.
ADDED_BUFFERS = {"squashes": True}


def added_buffers(names: Iterable[str]) -> dict[str, bool]:
    """Return the values of those among a model's tensors that an older file may lack."""
    return {
        n: ADDED_BUFFERS[last] for n in names if (last := n.rpartition(".")[2]) in ADDED_BUFFERS
    }


def _declared(artifact: Artifact, settings: dict[str, Any]) -> dict[str, int]:
    """The first release kept every tensor that a pattern covered, and did not list them."""
    patterns = ["*"] if settings["prior"] == "independent" else settings["independent"]
    return {
        name: array.size
        for key, array in artifact.arrays.items()
        if (name := key.removeprefix("prior/")) != key
        and any(fnmatchcase(name, p) or name.startswith(f"{p}.") for p in patterns)
    }


def _counted(old: dict[str, Any], entry: dict[str, Any], natural_repeats: bool) -> dict[str, Any]:
    """State a test-set bound that kept only its counts. Groups had Hoeffding's inequality."""
    old = CERTIFICATE_DEFAULTS | old
    counts = [[c["errors"], c["n"], c["discounted"]] for c in (old, *old["classes"])]
    return {
        "risk_bound": old["risk_bound"],
        "inequality": "hoeffding" if old["grouped"] else "binomial",
        "natural_repeats": natural_repeats,
        "seed": old.get("seed", 0),
        "evidence": {"counts": counts} | {key: old[key] for key in ("grouped", "baseline_error")},
        "ledger": [{"purpose": "the held-out sample"} | entry],
    }


def _ledger(old: dict[str, Any], settings: dict[str, Any], route: str) -> list[dict[str, Any]]:
    """Write out the ledger that followed from a certificate's settings."""
    shares = FROM_GIVEN_WEIGHTS if settings["prior"] == "independent" else FROM_SCRATCH
    family, bits = old["family"], sum(old["accounts"].get("paid_bits", {}).values())
    grid = len(set(family["groups"].values())) * math.log(family["high"] - family["low"] + 1)
    if settings["prior"] == "initialisation":
        grid = math.log((math.pi * old["prior_indices"][0]) ** 2 / 6)
    of_route = -math.log(shares[route]) if settings["method"] == "tightest" else 0.0
    prices = {"the routes that were tried": of_route, "the grid of prior scales": grid}
    prices["the values of undeclared constants"] = bits * math.log(2)
    delta, delta_mc, choices = (settings[key] for key in ("delta", "delta_mc", "choices"))
    first = {"purpose": "the sample", "delta": delta, "choices": choices, "prices": prices}
    if not settings["deterministic"]:
        return [first, {"purpose": "the weight draws", "delta": delta_mc, "choices": choices}]
    if route not in ("hold_out", "as_given"):
        prices[f"{settings['candidates']} drawn networks"] = math.log(settings["candidates"])
        first["purpose"] = "the sample and the draw"
    return [first | {"delta": delta + delta_mc}]


def _checkpoint(artifact: Artifact, total: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's parts of the file. `total` is its certificate's δ and choices."""
    old, hashes = artifact.info["checkpoint"], artifact.arrays["unlabelled_hashes"]
    declared, repeats = old["natural_repeats"], len(hashes) - len(np.unique(hashes))
    copies = repeats if repeats <= max(5, 0.01 * len(hashes)) and not declared else 0
    counts = old | {"errors": old["disagreements"], "discounted": copies, "risk_bound": None}
    entry = {"purpose": "the unlabelled inputs", "delta": old["delta"]}
    entry["choices"] = old["choices"] * total["choices"]
    network = {"interface": {}, "trainable": [], "scaled": False}
    parts = {"checkpoint": network | {key: old[key] for key in ("types", "risk_bound")}}
    parts["disagreement"] = _counted(counts, entry, declared)
    if beside := artifact.info.get(name := "checkpoint_test_set_bound"):
        parts[name] = _counted(beside, total | {"delta": total["delta"] + old["delta"]}, declared)
    return parts


def upgraded_certificate(artifact: Artifact) -> Artifact:
    """Return a saved bound of any release as a predictor, its evidence and a ledger."""
    if "predictor" in artifact.info:
        return artifact
    old, arrays = CERTIFICATE_DEFAULTS | artifact.info["certificate"], dict(artifact.arrays)
    settings, drawn = SETTINGS_DEFAULTS | old["settings"], old["drawn"]
    route, declared = settings.pop("route", "pac_bayes"), settings["natural_repeats"]
    old["accounts"] = old.get("accounts") or {"declared": _declared(artifact, settings)}
    errors = old["empirical_risk"] * old["n"]
    old["errors"] = round(errors) if drawn and not old["grouped"] else errors
    main: dict[str, Any] = _counted(old, {}, declared) | {"ledger": _ledger(old, settings, route)}
    trainable = [name.removeprefix("mean/") for name in arrays if name.startswith("mean/")]
    predictor = {"interface": old["interface"], "trainable": trainable, "types": {}}
    predictor["scaled"] = "input_mean" in arrays
    if route in ("hold_out", "as_given"):
        # It was saved as a Gaussian that had not moved from its prior.
        del settings["inequality"]
        of_prior = [name for name in arrays if name.startswith("prior/")]
        arrays = {name.replace("prior/", "network/", 1): arrays[name] for name in of_prior} | arrays
    else:
        predictor |= {"family": old["family"], "indices": old["prior_indices"]}
        predictor["draw"], main["inequality"] = drawn and drawn["number"], settings["inequality"]
        main["evidence"]["divergence"] = drawn["log_ratio"] if drawn else old["kl"]
        main["evidence"]["draws"] = 0 if drawn else old["draws"]
    if settings["prior"] != "learnt" and route != "hold_out":
        settings["prior_share"] = None
    procedure = {key: old[key] for key in ("accounts", "repeats", "held_out_error")}
    info = {
        "certificate": main,
        "predictor": predictor,
        "procedure": procedure | {"settings": settings},
    }
    total = {"delta": settings["delta"] + settings["delta_mc"], "choices": settings["choices"]}
    for name in ("test_set_bound", "prior_test_set_bound"):
        if old.get(name):
            info[name] = _counted(old[name], total, declared)
    arrays["certificate/hashes"] = arrays["example_hashes"]
    if "checkpoint" in artifact.info:
        info |= _checkpoint(artifact, total)
        arrays["disagreement/hashes"] = arrays["unlabelled_hashes"]
    return Artifact(arrays, artifact.info | info)


def _paper_recipe(row: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """Its C is λ² e^L G/(2m), from the stored means, and its other parts are Theorem 3.6's."""
    means = record["statistics"]
    new = {key: v for key, v in row.items() if key != "largest_share"} | {"bound": "paper_recipe"}
    if "log10_complexity" not in row:
        return new
    with np.errstate(divide="ignore", over="ignore"):
        log_c = np.log(row["lam"] ** 2 * means["mean_s"] / (2 * record["m"])) + means["mean_loss"]
        new["log10_complexity"] = float(log_c / np.log(10))
        if "value" in row:
            others = np.log(row["kl"] + row["confidence_term"])
            log_gap = np.logaddexp(log_c, others) - np.log(row["lam"])
            log_value = np.logaddexp(log_gap, np.log(row["empirical"]))
            new["value"] = float(np.exp(log_value))
            new["log10_value"] = float(log_value / np.log(10))
            new["log10_gap"] = float(log_gap / np.log(10))
    return new


def with_paper_recipe(record: dict[str, Any]) -> dict[str, Any]:
    """Add Table 1's recipe to a run that was asked for every bound before that one existed."""
    rows, upgraded = record["rows"], []
    if record["config"]["bounds"] or any(row["bound"] == "paper_recipe" for row in rows):
        return record
    for row in rows:
        upgraded += [_paper_recipe(row, record), row] if row["bound"] == "theorem_3_6" else [row]
    return record | {"rows": upgraded}


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return a finished run of any release with every entry that today's records have."""
    config = record["config"]
    posterior = config["posterior"] or {}
    for row in record["rows"]:
        if row["kind"] == "certificate" and "search" not in row:
            row.setdefault("choices", posterior.get("choices") or 1)
            row["search"] = search_of(record, row)
            if row["bound"] in ("test_set", "prior_test_set") and "empirical" in row:
                row.setdefault("held_out", row["empirical"])
            if config["dataset"]["options"].get("group"):
                row["grouped"] = True
    if record["certificate"] and "certificate_file" not in record:
        for origin in record["origins"]:
            if origin["stage"] == posterior.get("name"):
                record["certificate_file"] = f"store/{origin['stage']}/{origin['key']}.safetensors"
    return with_paper_recipe(record)


def upgraded_settings(flat: dict[str, Any]) -> dict[str, Any]:
    """Add the values that a run used if it was stored before these settings existed."""
    implied: dict[str, Any] = {"dataset.train_size": None, "dataset.label_noise": 0.0}
    if flat.get("model._target_") in ("gradbound.models.mlp", "gradbound.models.cnn"):
        implied |= {"model.activation": "relu", "model.dropout": 0.0}
    if flat.get("model._target_") == "gradbound.models.resnet18":
        implied["model.dropout"] = 0.0
    if "train.epochs" in flat:
        implied |= {"train.optimizer": "torch.optim.SGD", "train.weight_decay": 0.0}
        implied["train.stop_loss"] = None
    if "posterior.sharpness" in flat:
        implied["posterior.objective"] = "smooth_error"
    return flat | {key: value for key, value in implied.items() if key not in flat}


def state_key(state: Artifact, expected: str) -> str:
    """Return the key of the stage that wrote a checkpoint. The first release did not record it."""
    return str(state.info.get("key", expected))
