import itertools
import math
import tracemalloc
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy.stats import kendalltau, somersd

from gradbound import rank_measures
from gradbound.errors import DataError
from gradbound.paper.study import loses_to_a_baseline

SCORES = ["tau", "granulated_tau", "sign_error", "worst_sign_error"]


def grid(**values):
    return pd.DataFrame(itertools.product(*values.values()), columns=list(values))


def test_a_planted_ranking_gives_the_scores_worked_out_by_hand():
    nets = grid(depth=[1, 2, 3], rate=[0, 1], seed=range(4))
    nets["gap"] = 0.2 * nets.depth + 0.1 * nets.rate
    planted = {
        "right": nets.gap**2,
        "wrong": -nets.gap,
        "constant": 1.0,
        "blind_to_rate": nets.depth,
        "wrong_on_rate": nets.depth - 0.1 * nets.rate,
    }
    found = rank_measures(nets.assign(**planted), list(planted), ["depth", "rate"])
    # Of the 15 pairs of grid points, 3 differ in the rate alone and 6 in the depth alone.
    expected = [
        [1, 1, 0, 0],
        [-1, -1, 1, 1],
        [0, 0, 0.5, 0.5],
        [12 / math.sqrt(12 * 15), (1 + 0) / 2, 3 * 0.5 / 9, 0.5],
        [(12 - 3) / 15, (1 - 1) / 2, 3 / 9, 1],
    ]
    assert found[SCORES].to_numpy() == pytest.approx(np.array(expected))
    assert list(found.measure) == list(planted) and set(found.environments) == {9}
    assert found.filter(regex="_low|_high").isna().all(axis=None)


def test_noisy_scores_equal_those_of_plain_loops():
    generator, settings = np.random.default_rng(0), ["depth", "rate", "optimiser"]
    nets = grid(depth=[1, 2, 3], rate=[0.0, 1.0], optimiser=["sgd", None], seed=range(5))
    nets["gap"] = (0.03 * nets.depth + 0.04 * nets.rate + generator.normal(0, 0.01, 60)).round(3)
    nets["norm"] = (nets.gap + generator.normal(0, 0.03, 60)).round(2)
    nets.loc[7, "norm"] = np.nan
    (found,) = rank_measures(nets.sample(frac=1, random_state=0), ["norm"], settings).itertuples()

    nets, taus, errors = nets.fillna({"optimiser": "none"}).dropna(), [], []
    for setting in settings:
        lines = [line for _, line in nets.groupby([s for s in settings if s != setting])]
        means = [line.groupby(setting)[["norm", "gap"]].mean().round(10) for line in lines]
        taus.append(np.mean([kendalltau(line.norm, line.gap)[0] for line in means]))
        for line in lines:
            for (_, first), (_, second) in itertools.combinations(line.groupby(setting), 2):
                weights, wrong = [], []
                for a, b in itertools.product(first.itertuples(), second.itertuples()):
                    chi = max(0, 1 - 2 * math.exp(-10_000 * (a.gap - b.gap) ** 2 / 2)) ** 2
                    weights.append(max(0, chi - 0.5))
                    wrong.append(0.5 if a.norm == b.norm else (a.norm > b.norm) != (a.gap > b.gap))
                if sum(weights) and sum(weights) ** 2 / sum(w**2 for w in weights) >= 12:
                    errors.append(np.average(wrong, weights=weights))
    expected = [kendalltau(nets.norm, nets.gap)[0], np.mean(taus), np.mean(errors), max(errors)]
    assert [getattr(found, score) for score in SCORES] == pytest.approx(expected)
    assert found.nets == 59 and 0 < found.environments == len(errors) < 24


def test_the_interval_of_tau_covers_the_truth_although_seeds_are_alike():
    generator, covered = np.random.default_rng(0), []
    for _ in range(40):
        points = generator.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], 20).repeat(4, 0)
        nets = pd.DataFrame(points / 10, columns=["norm", "gap"]).assign(id=np.arange(80) // 4)
        (found,) = rank_measures(nets, ["norm"], ["id"]).itertuples()
        covered.append(found.tau_low < 2 / math.pi * math.asin(0.5) < found.tau_high)
        assert found.tau_high - found.tau_low < 0.9
    assert np.mean(covered) >= 0.85


def test_seeds_neither_lower_a_perfect_granulated_tau_nor_make_it_certain():
    generator, nets = np.random.default_rng(0), grid(a=[0, 1], b=[0, 1], c=[0, 1], seed=range(4))
    gap, norm = (nets @ [0.1, 0.2, 0.4, 0] + generator.normal(0, 1e-3, 32) for _ in range(2))
    nets = nets.assign(gap=gap, norm=norm, constant=0.1, exact=gap).drop([0, 9])
    found = rank_measures(nets, ["norm", "constant", "exact"], list("abc"))
    assert found.granulated_tau.tolist() == [1, 0, 1] and found.granulated_tau_low[0] < 0.5
    assert found.tau_low[2] < 0.95 < found.tau_high[2] == 1
    assert found.sign_error_low[2] == 0 and 0.1 < found.sign_error_high[2] < 0.7


@pytest.mark.parametrize(("shape", "signal"), [((2, 2, 2), 0), ((2, 2, 2, 2), 3), ((4, 6), 1)])
def test_each_interval_covers_the_score_that_the_grid_has_on_average(shape, signal):
    generator, settings = np.random.default_rng(0), list("abcd"[: len(shape)])
    nets = grid(**dict(zip(settings, map(range, shape), strict=True)), seed=range(4))

    def drawn():
        of_point = generator.normal(size=len(nets) // 4).repeat(4)
        return signal * nets[settings].sum(axis=1) + of_point + generator.normal(0, 0.1, len(nets))

    tables = (nets.assign(gap=drawn() / 25, norm=drawn()) for _ in range(40))
    found = pd.concat(rank_measures(table, ["norm"], settings) for table in tables)
    for score in SCORES[:3]:
        low, high, truth = found[f"{score}_low"], found[f"{score}_high"], found[score].mean()
        assert ((low <= truth) & (truth <= high)).mean() >= 0.85, score


def test_a_thousand_nets_on_one_line_take_little_memory_and_get_no_granulated_interval():
    nets = pd.DataFrame(np.random.default_rng(0).random((1000, 3)), columns=["rate", "norm", "gap"])
    tracemalloc.start()
    (found,) = rank_measures(nets, ["norm"], ["rate"]).itertuples()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.granulated_tau == pytest.approx(kendalltau(nets.norm, nets.gap)[0])
    assert math.isnan(found.granulated_tau_low) and found.tau_high - found.tau_low < 0.1
    assert peak < 100e6


def test_a_missing_setting_is_one_value_however_it_is_written():
    nets = grid(schedule=["cosine", "None", "none"], sizes=[[1], [1, 2]], seed=range(4))
    nets[["norm", "gap"]] = np.random.default_rng(0).random((24, 2))
    missing = pd.Series(
        ["cosine"] * 8 + ["None"] * 8 + [None, np.nan, pd.NA, None] * 2, dtype=object
    )
    tables = nets, nets.assign(schedule=missing)
    named, found = (rank_measures(table, ["norm"], ["schedule", "sizes"]) for table in tables)
    pd.testing.assert_frame_equal(found, named)


def test_what_cannot_be_scored_has_no_number():
    nets = grid(depth=[1, 2], seed=range(3)).assign(gap=lambda t: t.depth / 10, absent=np.nan)
    found = rank_measures(nets, ["depth", "absent"], ["depth"])
    assert found.tau[0] == 1 and found.sign_error.isna().all() and math.isnan(found.tau[1])
    assert rank_measures(nets.assign(gap=0.1), ["depth"], ["depth"])[SCORES].isna().all(axis=None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gap": 12.0}, "error rates"),
        ({"norm": "big"}, "numbers"),
        ({"norm": math.inf}, "infinite"),
    ],
)
def test_a_wrong_table_is_refused(change, message):
    nets = grid(depth=[1, 2]).assign(gap=0.1, norm=1.0)
    with pytest.raises(DataError, match=message):
        rank_measures(nets.assign(**change), ["norm"], ["depth"])
    with pytest.raises(DataError, match="no column 'width'"):
        rank_measures(nets, ["norm"], ["width"])
    with pytest.raises(DataError, match="no rows"):
        rank_measures(nets[:0], ["norm"], ["depth"])


def slow_cmi(points, settings):
    def entropy(items):
        return -sum(n * math.log(n / len(items)) for n in Counter(items).values()) / len(items)

    ratios, pairs = [], list(itertools.permutations(points.to_dict("records"), 2))
    for given in (s for size in range(3) for s in itertools.combinations(settings, size)):
        u = [tuple((a[key], b[key]) for key in given) for a, b in pairs]
        mu, g = ([np.sign(a[key] - b[key]) for a, b in pairs] for key in ("norm", "gap"))
        h = [entropy(list(zip(u, *more, strict=True))) for more in ([], [mu], [g], [mu, g])]
        if h[2] - h[0] > 1e-9:
            ratios.append((h[1] + h[2] - h[3] - h[0]) / (h[2] - h[0]))
    return min(ratios)


@pytest.mark.parametrize("shape", [(3, 2, 2, 2), (4, 3), (9,)])
def test_cmi_equals_its_definition(shape):
    generator, settings = np.random.default_rng(0), list("abcd"[: len(shape)])
    nets = grid(**dict(zip(settings, map(range, shape), strict=True)), seed=range(2))
    nets["gap"] = nets.a / 16 + generator.integers(12, size=len(nets)) / 64
    nets["norm"] = (8 * nets.gap + generator.normal(0, 0.2, len(nets))).round()
    found = rank_measures(nets, ["norm", "gap", "a"], settings).cmi
    points = nets.groupby(settings, as_index=False).mean()
    assert found[0] == pytest.approx(slow_cmi(points, settings)) and 0 < found[0] < 1
    # A measure that only repeats a setting explains nothing once that is given.
    assert found[1] == pytest.approx(1) and (len(shape) == 1 or found[2] == pytest.approx(0))


def measured(nets, settings, **reads):
    nets.attrs = {"settings": settings, "reads": reads}
    return nets


def test_a_whole_ranking_has_baselines_and_leaves_out_nets_that_did_not_fit():
    nets = grid(rate=[1, 2, 3], optimiser=["sgd", "adam"], seed=range(2)).assign(fitted=True)
    nets["gap"] = 0.5 - 0.1 * nets.rate + 0.01 * (nets.optimiser == "sgd")
    nets = nets.assign(grad_sq=nets.gap, parameters=nets.rate, train_error=nets.rate / 100)
    nets.loc[0, ["fitted", "gap", "grad_sq"]] = False, 0.0, 9.0
    nets = measured(nets, ["rate", "optimiser"], grad_sq="training data", parameters="weights")
    found = rank_measures(nets, against="grad_sq").set_index("measure")
    kept = nets[1:]
    assert found.index[0] == "grad_sq" and found.tau["grad_sq"] == 1 and set(found.nets) == {11}
    by_rate = -kendalltau(kept.rate, kept.gap)[0]
    assert list(found.tau[["lower rate", "fewer parameters"]]) == pytest.approx([by_rate] * 2)
    assert found.tau["the choice of optimiser"] > 0 and "lower train_error" in found.index
    assert list(found.tau_difference) == pytest.approx(list(found.tau - 1))
    assert found.attrs["unfitted"] == 1
    with pytest.raises(DataError, match="None of the 12 nets fitted"):
        rank_measures(nets.assign(fitted=False))


@pytest.mark.parametrize(("noise", "loses"), [(0.3, False), (5.0, True)])
def test_a_baselines_lead_must_hold_when_its_ties_count_as_guesses(noise, loses):
    generator = np.random.default_rng(0)
    nets = grid(width=[0, 1], rate=range(100))
    nets["gap"] = ((nets.width + generator.random(200)) / 2).round(2)
    nets["grad_sq"] = nets.gap + noise * generator.normal(size=200)
    nets = measured(nets, ["width", "rate"], grad_sq="training data")
    found = rank_measures(nets, against="grad_sq").set_index("measure")
    width, norm = (somersd(nets.gap, nets[name]).statistic for name in ("width", "grad_sq"))
    assert found.somers_difference["higher width"] == pytest.approx(width - norm)
    assert found.tau_difference_low["higher width"] > 0
    assert loses_to_a_baseline(found) is loses


def test_standard_measures_are_divided_by_the_training_size_and_others_are_not():
    nets = grid(m=[100, 1000, 10_000], width=[1, 2]).assign(gap=lambda t: t.width / t.m)
    nets = nets.assign(
        path_norm=nets.width, spectral_product=np.log(nets.width), grad_sq=nets.width
    )
    reads = dict.fromkeys(["path_norm", "spectral_product", "grad_sq"], "weights")
    tau = rank_measures(measured(nets, ["m", "width"], **reads)).set_index("measure").tau
    nets.attrs = {}
    assert list(rank_measures(nets, list(reads), ["m", "width"]).tau) == list(tau[list(reads)])
    assert list(tau[list(reads)]) == pytest.approx([1, 1, kendalltau(nets.width, nets.gap)[0]])


def test_the_interval_of_a_difference_covers_and_uses_the_pairing():
    generator, covered, widths = np.random.default_rng(0), [], []
    covariance = np.array([[1, 0.95, 0.6], [0.95, 1, 0.4], [0.6, 0.4, 1]])
    truth = 2 / math.pi * (math.asin(0.6) - math.asin(0.4))
    for _ in range(30):
        points = generator.multivariate_normal([0, 0, 0], covariance, 30) / 10
        nets = pd.DataFrame(points, columns=["norm", "other", "gap"]).assign(id=range(30))
        (found,) = rank_measures(nets, ["norm"], ["id"], against="other").itertuples()
        covered.append(found.tau_difference_low < truth < found.tau_difference_high)
        widths.append(
            (found.tau_difference_high - found.tau_difference_low)
            / (found.tau_high - found.tau_low)
        )
    assert np.mean(covered) >= 0.85
    # Without the pairing it would be √2 times as wide as one τ's.
    assert np.mean(widths) < 0.9
