"""Matching, sampling, next waves and conflicts for combined and freed emulators."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.block_problem import BlockProblem
from helpers.pfts import PFT, fit_pfts, leaf_area, make_pfts
from scipy import stats
from scipy.spatial.distance import pdist

import emulators as em
from emulators.history_matching.rule import Region, RuleOptions

SMALL = BlockProblem(blocks=5, sd=0.02, folded=True)


def observed(values, sd):
    return {"name": list(values), "value": list(values.values()), "sd": [sd] * len(values)}


def freed_function(function, space, own, blocks):
    """`function` gives one output, which every block has."""
    names = [f"y{k}" for k in range(blocks)]
    tied = em.from_function(lambda x: function(x)[:, None].expand(-1, blocks), space, names)
    return em.free(tied, own, {"pft": {name: k for k, name in enumerate(names)}})


def agrees(sample, reference, kept):
    """Whether a sample has the volume and the means of those `reference` rows that are `kept`."""
    share, rows = kept.mean(), reference[kept]
    error = np.hypot(sample["nroy_fraction_error"], (share * (1 - share) / len(kept)) ** 0.5)
    sd = rows.std(axis=0) * (1 / len(rows) + 1 / float(sample["effective_points"])) ** 0.5
    gaps = abs(sample["points"].to_numpy().mean(axis=0) - rows.mean(axis=0))
    return bool(abs(sample["nroy_fraction"] - share) < 4 * error and (gaps <= 4 * sd).all())


@pytest.fixture(scope="module")
def small_match():
    return em.history_match(SMALL.emulator, SMALL.observed, cutoff=3)


def test_a_match_of_blocks_has_the_known_volume_and_marginals(small_match):
    assert small_match.attrs["candidates"] == "sampled" and SMALL.volume < 1e-5
    assert small_match["nroy_fraction_error"] < 0.03 * SMALL.volume
    assert abs(SMALL.z_scores(small_match)).max() < 3.5
    assert small_match["block_fraction"].values == pytest.approx(SMALL.fractions.mean(axis=1), abs=0.015)
    assert (em.implausibility(SMALL.emulator, SMALL.observed, small_match["points"].values) <= 3).all()


def test_a_sampled_match_gives_parameter_sets_and_is_stored(small_match, tmp_path):
    small_match.to_netcdf(tmp_path / "match.nc")
    sets = em.parameter_sets(xr.load_dataset(tmp_path / "match.nc"), 200)
    assert len(sets.drop_duplicates()) == 200
    assert (em.implausibility(SMALL.emulator, SMALL.observed, sets) <= 3).all()


@pytest.mark.long
@pytest.mark.parametrize(
    ("problem", "seeds"),
    [
        (SMALL, 40),
        (BlockProblem(blocks=3, sd=0.001), 20),
        (BlockProblem(idle_shared=19, idle_own=10, folded=True), 12),
    ],
)
def test_stated_errors_hold_over_many_seeds(problem, seeds):
    samples = (
        em.sample_nroy(problem.emulator, problem.observed, 500, cutoff=3, candidates=1, seed=seed)
        for seed in range(seeds)
    )
    z = np.array([problem.z_scores(sample) for sample in samples])
    assert (abs(z.mean(axis=0)) < 3.5 / seeds**0.5).all()
    assert ((z**2).sum(axis=0) < stats.chi2(seeds).isf(0.001)).all()
    assert z[:, 0].std() > 0.5


def test_a_next_wave_is_plausible_spread_out_and_in_both_pieces(small_match):
    wave = em.next_wave(SMALL.emulator, SMALL.observed, 60, cutoff=3)
    assert (em.implausibility(SMALL.emulator, SMALL.observed, wave) <= 3).all()
    assert 15 < (wave["s"] > 0.6).sum() < 45
    assert pdist(wave).min() > 1.5 * pdist(em.parameter_sets(small_match, 60)).min()


def test_distributions_constraints_and_categories_are_honoured():
    parameters = [
        em.Parameter("s", 0, 1, distribution="beta(2, 4)"),
        em.Parameter("scheme", categories=["a", "b", "c"]),
        em.Parameter("low", 0, 1),
        em.Parameter("high", 0, 1, distribution="normal(0.7, 0.2)"),
    ]
    space = em.Space(parameters, ["low < high"])
    freed = freed_function(lambda x: x[:, 0] + 0.2 * (x[:, 1] == 1) + x[:, 3] - x[:, 2], space, ["low", "high"], 3)
    observations = observed({"y0": 0.5, "y1": 0.7, "y2": 1.0}, 0.025)
    sample = em.sample_nroy(freed, observations, 3000, cutoff=3)
    random, count = np.random.default_rng(0), 1_000_000
    low, high = random.random((count, 3)), random.normal(0.7, 0.2, (count, 3))
    x = np.column_stack([random.beta(2, 4, count), random.integers(3, size=count), low, high])
    x = x[((low < high) & (high < 1)).all(axis=1)]
    y = (x[:, 0] + 0.2 * (x[:, 1] == 1))[:, None] + x[:, 5:] - x[:, 2:5]
    assert sample.attrs["method"] == "blocks" and freed.space.allows(sample["points"].values).all()
    assert agrees(sample, x, (abs(y - observations["value"]) <= 0.075).all(axis=1))


@pytest.mark.parametrize("terms", [{"y0": 1, "y1": 1, "y2": 1}, {"y2": 2}])
def test_an_observed_sum_keeps_the_blocks(terms):
    freed = em.derive(freed_function(lambda x: x.sum(dim=1), {"s": (0, 1), "u": (0, 1)}, ["u"], 3), {"sum": terms})
    weights, values = np.array([terms.get(f"y{k}", 0) for k in range(3)]), np.array([0.6, 0.9, 1.2])
    total = weights @ values + 0.1
    observations = observed({"y0": 0.6, "y1": 0.9, "y2": 1.2, "sum": total}, 0.03)
    sample = em.sample_nroy(freed, observations, 2500, cutoff=3)
    x = np.random.default_rng(0).random((1_000_000, 4))
    y = x[:, :1] + x[:, 1:]
    assert sample.attrs["method"] == "blocks"
    assert (em.implausibility(freed, observations, sample["points"].values) <= 3).all()
    assert agrees(sample, x, (abs(y - values) <= 0.09).all(axis=1) & (abs(y @ weights - total) <= 0.09))


def test_a_later_wave_over_all_the_inputs_cuts_the_sample():
    later = em.from_function(lambda x: x[:, :1] + 0 * x[:, 1:2], SMALL.emulator.space, ["z"])
    observations = pd.concat([pd.DataFrame(SMALL.observed), pd.DataFrame(observed({"z": 0.0}, 0.2))])
    sample = em.sample_nroy([SMALL.emulator, later], observations, 500, cutoff=3)
    volume = SMALL.fractions.prod(axis=0)[:2400].sum() / 4000
    assert sample.attrs["method"] == "blocks" and sample["points"].sel(input="s").max() <= 0.6
    assert abs(sample["nroy_fraction"] - volume) < 3.5 * sample["nroy_fraction_error"] < 0.15 * volume


def test_combined_emulators_with_no_shared_input_multiply_their_volumes():
    parts = [em.from_function(lambda x: x, {f"x{k}": (0, 1)}, [f"y{k}"]) for k in range(4)]
    sample = em.sample_nroy(em.combine(parts), observed({f"y{k}": 0.3 for k in range(4)}, 1e-4), 300, cutoff=3)
    assert sample.attrs["method"] == "blocks"
    assert abs(sample["nroy_fraction"] - 6e-4**4) < 3.5 * sample["nroy_fraction_error"] < 0.15 * 6e-4**4
    assert stats.kstest(sample["points"][:, 0], stats.uniform(0.2997, 6e-4).cdf).pvalue > 0.001


def test_blocks_that_need_different_shared_values_are_in_conflict():
    freed = freed_function(lambda x: x[:, 0] + 0.3 * x[:, 1], {"s": (0, 1), "u": (0, 1)}, ["u"], 4)
    observations = observed({"y0": 0.5, "y1": 0.3, "y2": 0.45, "y3": 0.72}, 0.01)
    with pytest.warns(UserWarning, match="'pft=1' and 'pft=3' need different values"):
        match = em.history_match(freed, observations, cutoff=3)
    assert match["nroy_fraction"] == 0
    assert match["conflicting"].values.tolist() == [[False, True, False, True]]
    with pytest.raises(em.EmulatorError, match="no next wave"):
        em.next_wave(freed, observations, 5, cutoff=3)


def test_local_minima_in_many_blocks_are_not_taken_for_a_conflict():
    """Each block has five hollows, and only the last is deep enough. One start in 5¹² lies in all of those."""
    freed = freed_function(
        lambda x: x[:, 0] + x[:, 1] * torch.sin(30 * x[:, 1]), {"s": (0, 0.05), "u": (0, 1)}, ["u"], 12
    )
    observations = observed({f"y{k}": 0.87 for k in range(12)}, 0.01)
    found = em.conflicts(freed, observations, cutoff=3)
    assert not found.sizes["conflict"]
    assert em.implausibility(freed, observations, found["best"].values[None]) <= 3


def lai_observations(values, sd):
    table = pd.DataFrame({"cell": np.arange(len(values)), "value": values, "sd": sd})
    return em.Observations.read(table, output="lai", along="cell")


@pytest.mark.filterwarnings("ignore::emulators.errors.EmulatorWarning")
def test_a_fitted_field_is_matched_as_its_candidates_are_and_the_next_wave_avoids_failures():
    runs = make_pfts(50)
    runs["lai"] = runs["lai"].where(runs["root"] < 0.7)
    freed = em.free(fit_pfts(runs), ["sla", "root"], "pft")
    observations = lai_observations(leaf_area(0.2, 0.3, 0.5), 0.03)
    match = em.history_match(freed, observations, 20_000)
    x = freed.space.lower + np.random.default_rng(0).random((100_000, 7)) * (freed.space.upper - freed.space.lower)
    plain = em.history_match(freed, observations, x)
    assert match.attrs["candidates"] == "sampled" and match["block"].values.tolist() == ["pft=7", "pft=1", "pft=13"]
    assert match["truth_kept"] >= 0.95 and agrees(match, x, plain["nroy"].values)
    assert match["likely_to_fail"].any()
    assert em.next_wave(freed, observations, 30).filter(like="root").max(axis=None) < 0.8


def test_a_large_field_is_pooled_within_each_block():
    x, place = np.random.default_rng(0).random((2, 25, 1)), np.linspace(0, 1, 600)
    variables = {"s": ("member", x[0, :, 0]), "u": ("member", x[1, :, 0])}
    variables["lai"] = (("member", "cell"), x[0] * np.sin(5 * place) + x[1] * place)
    runs = xr.Dataset(variables, {"cell": np.arange(600), "pft": ("cell", np.arange(600) % 2)})
    freed = em.free(em.fit(em.read(runs, ["s", "u"], ["lai"], {"s": (0, 1), "u": (0, 1)}), "gp"), ["u"], "pft")
    values = 0.5 * np.sin(5 * place) + np.where(runs["pft"], 0.3, 0.7) * place
    match = em.history_match(freed, lai_observations(values, 0.02), [[0.5, 0.7, 0.3], [0.5, 0.7, 0.7], [0.5, 0.3, 0.3]])
    assert match["nroy"].values.tolist() == [True, False, False]
    best = em.conflicts(freed, lai_observations(values, 0.02))["best"]
    assert best.values == pytest.approx([0.5, 0.7, 0.3], abs=0.02)


def kept_truths(runs, truths, confidence, seed):
    """Twin experiments on a fitted field, with a value of `sla` and `root` for each PFT."""
    freed = em.free(fit_pfts(make_pfts(runs, seed)), ["sla", "root"], "pft")
    random, kept = np.random.default_rng(seed), []
    for x in random.random((truths, len(freed.inputs))):
        truth = dict(zip(freed.inputs, x, strict=True))
        sla, root = (np.array([truth[f"{name}[pft={pft}]"] for pft in PFT]) for name in ("sla", "root"))
        values = leaf_area(truth["q10"], sla, root) + 0.002 * random.normal(size=len(PFT))
        region = Region.of(freed, lai_observations(values, 0.002), RuleOptions(confidence))
        kept.append(bool(region.contains(torch.tensor(x[None]))))
    return kept


def test_the_default_rule_keeps_the_truth_with_blocks():
    assert stats.binomtest(sum(kept_truths(20, 25, None, 0)), 25, 0.95, "less").pvalue > 0.01


@pytest.mark.long
@pytest.mark.parametrize(("runs", "confidence"), [(20, 0.95), (40, 0.8)])
def test_the_stated_confidence_holds_over_many_ensembles(runs, confidence):
    kept = [kept_truths(runs, 20, confidence, seed) for seed in range(10)]
    assert np.mean(kept) >= confidence
