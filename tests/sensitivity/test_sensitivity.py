"""The global methods, against analytic answers, SALib and scipy."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from SALib.analyze import fast as their_fast, morris as their_morris, sobol as their_sobol
from SALib.sample import fast_sampler, morris as morris_sampler, sobol as sobol_sampler
from scipy.stats import ks_2samp

import emulators as em
from emulators.sensitivity.fast import fast
from emulators.sensitivity.morris import morris, one_at_a_time
from emulators.sensitivity.ranking import rank_inputs
from emulators.sensitivity.regional import kolmogorov_smirnov, monte_carlo_filter, nroy_sensitivity
from emulators.sensitivity.sobol import sobol

UNIT = dict.fromkeys("abc", (0, 1))
A = np.array([0, 1, 4.5, 9, 99, 99, 99, 99])
PARTS = 1 / 3 / (1 + A) ** 2


def ishigami(x):
    return x[:, 0].sin() * (1 + 0.1 * x[:, 2] ** 4) + 7 * x[:, 1].sin() ** 2


def g_function(x):
    return (((4 * x - 2).abs() + torch.tensor(A)) / torch.tensor(1 + A)).prod(dim=1)


ISHIGAMI = em.from_function(ishigami, dict.fromkeys("abc", (-math.pi, math.pi)))
G = em.from_function(g_function, dict.fromkeys("abcdefgh", (0, 1)))
WHOLE = np.prod(1 + PARTS) - 1
KNOWN = {
    "ishigami": (ISHIGAMI, [0.3139, 0.4424, 0], [0.5576, 0.4424, 0.2437]),
    "g": (G, PARTS / WHOLE, PARTS * (1 + WHOLE) / (1 + PARTS) / WHOLE),
}
MEASURED = [(sobol, "total"), (fast, "total"), (morris, "mu_star"), (one_at_a_time, "share")]


def problem(emulator):
    bounds = np.stack([emulator.space.lower, emulator.space.upper], axis=1).tolist()
    return {"num_vars": len(bounds), "names": emulator.inputs, "bounds": bounds}


def run(emulator, x):
    return emulator.means(torch.tensor(x))[:, 0].numpy()


def limits(**ends):
    return pd.DataFrame([(name, *pair) for name, pair in ends.items()], columns=["name", "lower", "upper"])


@pytest.mark.parametrize("method", [sobol, fast])
@pytest.mark.parametrize("case", KNOWN)
def test_defaults_are_within_a_hundredth_of_the_analytic_indices(method, case):
    emulator, first, total = KNOWN[case]
    for seed in range(4):
        result = method(emulator, seed=seed)
        assert result["first"].dims == result["total"].dims == ("output", "input")
        np.testing.assert_allclose([result["first"][0], result["total"][0]], [first, total], atol=0.01)
        assert result["converged"].all()


def product_of(factor, ratio):
    """A product of one factor for each input, and its indices from each factor's mean square over its squared mean."""
    emulator = em.from_function(lambda x: factor(x).prod(dim=1), {f"x{i}": (0, 1) for i in range(len(ratio))})
    return emulator, (ratio - 1) / (ratio.prod() - 1), (ratio - 1) * ratio.prod() / ratio / (ratio.prod() - 1)


RATES = 0.75 * np.array([6, 4, 3, 2, 1, 1, 0.5, 0.5, 0.1, 0.1])
HARD = {
    "skewed": product_of(
        lambda x: (x * torch.tensor(RATES)).exp(), np.expm1(2 * RATES) / (2 * RATES) / (np.expm1(RATES) / RATES) ** 2
    ),
    "interacting": product_of(lambda x: (4 * x - 2).abs(), np.full(4, 4 / 3)),
}


@pytest.mark.parametrize(("case", "seeds"), [("skewed", 3), ("interacting", 20)])
def test_sobols_sample_grows_until_hard_indices_are_right(case, seeds):
    emulator, first, total = HARD[case]
    for seed in range(seeds):
        result = sobol(emulator, seed=seed)
        np.testing.assert_allclose([result["first"][0], result["total"][0]], [first, total], atol=0.02)
        assert result["converged"].all()


@pytest.mark.parametrize("second_order", [False, True])
def test_a_grown_sample_reuses_its_rows_and_leaves_easy_outputs_alone(second_order):
    rows = []

    def function(x):
        rows.append(len(x))
        return torch.stack([x.sum(dim=1), (6 * x).sum(dim=1).exp()], dim=1)

    emulator, options = (
        em.from_function(function, UNIT, ["easy", "hard"]),
        {"second_order": second_order, "exact": True},
    )
    rows.clear()
    grown = sobol(emulator, **options)
    assert sum(rows) == grown.attrs["predictions"] == grown.attrs["samples"] * (8 if second_order else 5)
    assert grown["base_rows"][0] == 4096 < grown["base_rows"][1] == grown.attrs["samples"]
    for name in ("easy", "hard"):
        given = sobol(emulator, int(grown["base_rows"].sel(output=name)), **options)
        own, same = (found.drop_vars(["variance", "converged"]).sel(output=name) for found in (grown, given))
        xr.testing.assert_allclose(own, same, atol=1e-3)


def test_a_growing_sample_starts_with_its_initial_rows():
    model = em.from_function(lambda x: x[:, 0] + 2 * x[:, 1], {"a": (0, 1), "b": (0, 1)})
    assert sobol(model, initial=2000).attrs["samples"] == 2048
    with pytest.raises(em.EmulatorError, match="initial must be"):
        sobol(model, initial=1)


@pytest.mark.parametrize(("limit", "value"), [("MOST_GROWN", 8192), ("MOST_PREDICTED", 12 * 10_000)])
def test_sobol_warns_at_its_limit_and_keeps_to_a_given_size(monkeypatch, limit, value):
    monkeypatch.setattr(f"emulators.sensitivity.sobol.{limit}", value)
    with pytest.warns(em.EmulatorWarning, match="have not converged at the limit of 8,192 base rows"):
        assert not sobol(HARD["skewed"][0])["converged"].any()
    assert sobol(HARD["skewed"][0], 4096).attrs["samples"] == 4096


@pytest.mark.parametrize("case", KNOWN)
def test_indices_agree_with_salib(case):
    emulator = KNOWN[case][0]
    asked = problem(emulator)
    y = run(emulator, sobol_sampler.sample(asked, 8192, seed=1))
    theirs, ours = their_sobol.analyze(asked, y, num_resamples=2, seed=1), sobol(emulator, second_order=True)
    upper = np.triu_indices(len(emulator.inputs), 1)
    np.testing.assert_allclose([ours["first"][0], ours["total"][0]], [theirs["S1"], theirs["ST"]], atol=0.01)
    np.testing.assert_allclose(ours["second"][0].to_numpy()[upper], theirs["S2"][upper], atol=0.01)
    with pytest.warns(UserWarning):
        y = run(emulator, fast_sampler.sample(asked, 20_001, M=6, seed=1))
        theirs = their_fast.analyze(asked, y, M=6, num_resamples=2, seed=1)
    ours = fast(emulator)
    np.testing.assert_allclose([ours["first"][0], ours["total"][0]], [theirs["S1"], theirs["ST"]], atol=0.02)


def test_morris_agrees_with_salib():
    asked = problem(G)
    x = morris_sampler.sample(asked, 1000, seed=1)
    theirs, ours = their_morris.analyze(asked, x, run(G, x), num_resamples=2, seed=1), morris(G)
    for name in ("mu_star", "sigma"):
        np.testing.assert_allclose(ours[name][0], theirs[name], rtol=0.1)


def test_second_order_and_groups():
    second = sobol(ISHIGAMI, second_order=True)["second"][0]
    np.testing.assert_allclose(second, [[np.nan, 0, 0.2437], [0, np.nan, 0], [0.2437, 0, np.nan]], atol=0.01)
    grouped = sobol(ISHIGAMI, groups={"outer": ["a", "c"]})
    assert grouped["members"].to_numpy().tolist() == ["a, c", "b"]
    np.testing.assert_allclose([grouped["first"][0], grouped["total"][0]], [[0.5576, 0.4424]] * 2, atol=0.01)
    space = {p.name: {"lower": p.lower, "upper": p.upper, "group": "outer" * (p.name != "b")} for p in ISHIGAMI.space}
    xr.testing.assert_equal(sobol(em.from_function(ishigami, space), groups="space"), grouped)


def test_intervals_cover_and_a_small_sample_has_not_converged():
    _, first, total = KNOWN["ishigami"]
    results = [sobol(ISHIGAMI, 256, seed=seed).isel(output=0) for seed in range(30)]
    for name, true in {"first": first, "total": total}.items():
        assert np.mean([(found[f"{name}_low"] <= true) & (found[f"{name}_high"] >= true) for found in results]) > 0.9
    assert not any(found["converged"] for found in results)


@pytest.mark.parametrize("method", [sobol, fast, morris, one_at_a_time])
def test_log_scales_switches_fixed_and_idle_inputs_and_a_constant_output(method):
    space = {
        "log": {"lower": 1, "upper": math.e**2, "scale": "log"},
        "switch": {"lower": 0, "upper": 1, "scale": "switch"},
        "fixed": (3, 3),
        "idle": (0, 1),
    }

    def function(x):
        return torch.stack([x[:, 0].log() + x[:, 1] + x[:, 2], x[:, 3].sin() ** 2 + x[:, 3].cos() ** 2], dim=1)

    result = method(em.from_function(function, space, ["y", "one"]))
    measure = result[dict(MEASURED)[method]]
    np.testing.assert_allclose(measure[0], [2, 1, 0, 0] if method is morris else [4 / 7, 3 / 7, 0, 0], atol=0.005)
    assert not measure[1].any() and not measure[0, 2:].any()
    if method in (sobol, fast):
        np.testing.assert_allclose(result["first"], measure, atol=0.005)
        assert all((result[f"{k}_low"][0, 3] <= 0 <= result[f"{k}_high"][0, 3]) for k in ("first", "total"))
    assert rank_inputs([result])["inactive"].to_series().to_dict() == {
        name: name in ("fixed", "idle") for name in space
    }


@pytest.mark.parametrize(("method", "measure"), MEASURED)
def test_units_and_the_order_of_inputs_change_nothing(method, measure):
    def moved(x):
        y = ishigami((x.flip(1) - 1e3) * 1e3)
        return torch.stack([1e-9 * y, y + 1e6], dim=1)

    space = dict.fromkeys("cba", (1e3 - math.pi / 1e3, 1e3 + math.pi / 1e3))
    result = method(em.from_function(moved, space, ["small", "offset"]))[measure].sel(input=list("abc"))
    result[0] *= 1e9 if method is morris else 1
    np.testing.assert_allclose(result, np.repeat(method(ISHIGAMI)[measure], 2, axis=0), atol=1e-6)


@pytest.mark.parametrize(
    "method", [sobol, fast, morris, one_at_a_time, lambda emulator: monte_carlo_filter(emulator, limits(bad=(0, 1)))]
)
def test_a_nan_is_an_error_that_names_the_output(method):
    emulator = em.from_function(lambda x: torch.stack([x[:, 0], (x[:, 1] - 0.01).log()], 1), UNIT, ["good", "bad"])
    with pytest.raises(em.EmulatorError, match="of bad is NaN"):
        method(emulator)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fast(ISHIGAMI, 65), "at least 432 points"),
        (lambda: sobol(ISHIGAMI, 10), "from 64"),
        (lambda: fast(ISHIGAMI, 10**12), "the limits are"),
        (lambda: sobol(ishigami), "of type Emulator"),
        (lambda: sobol(ISHIGAMI, outputs="yy"), "Did you mean 'y'"),
        (lambda: sobol(ISHIGAMI, groups="space"), "No parameter has a group"),
        (lambda: sobol(ISHIGAMI, groups=["a"]), "groups must be"),
        (lambda: sobol(ISHIGAMI, space={"d": (0, 1)}), "no parameter 'd'"),
        (lambda: morris(ISHIGAMI, levels=5), "must be even"),
        (lambda: one_at_a_time(ISHIGAMI, at={"a": "high"}), "must be a number"),
        (lambda: nroy_sensitivity(ISHIGAMI, np.zeros((5, 3))), "at least 200"),
        (lambda: nroy_sensitivity(ISHIGAMI, np.zeros((500, 3)), inside=len), "true or false"),
        (lambda: rank_inputs([]), "takes a list"),
        (lambda: rank_inputs([morris(G), morris(G)]), "same method"),
        (lambda: rank_inputs([morris(G), sobol(ISHIGAMI)]), "same inputs"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(em.EmulatorError, match=message):
        call()


def test_curves_hold_the_others_at_given_values_then_defaults_then_the_middle():
    space = UNIT | {"b": {"lower": 0, "upper": 1, "default": 0.25}}
    emulator = em.from_function(lambda x: (x.prod(dim=1), 0.1 + x[:, 0]), space)
    result = one_at_a_time(emulator, at={"c": 0.8}).isel(output=0)
    np.testing.assert_allclose(result["held"], [0.5, 0.25, 0.8])
    slopes = 0.1 / result["held"]
    np.testing.assert_allclose(result["mean"], slopes * result["value"])
    np.testing.assert_allclose(result["sd"][0], 0.1 + result["value"][0])
    np.testing.assert_allclose(result["variance"], slopes**2 / 12, rtol=0.003)


def test_ks_statistic_equals_scipys_with_ties():
    rng = np.random.default_rng(0)
    for values in (rng.random(500), rng.integers(3, size=500).astype(float)):
        within = values + rng.normal(size=500) > 0.5
        ours = kolmogorov_smirnov(torch.tensor(values), torch.tensor(within)[:, None]).item()
        assert ours == pytest.approx(ks_2samp(values[within], values[~within]).statistic)


def test_filtering_against_known_distributions():
    emulator = em.from_function(lambda x: torch.stack([x[:, 0] + x[:, 1], x[:, 0], x[:, 2]], 1), UNIT, list("yzw"))
    with pytest.warns(em.EmulatorWarning, match="says nothing of w"):
        result = monte_carlo_filter(emulator, limits(z=(0.25, 0.75), y=(-np.inf, 1), w=(-1, 2)))
    np.testing.assert_allclose(result["ks"], [[0.5, 0, 0], [0.5, 0.5, 0], [np.nan] * 3], atol=0.005)
    np.testing.assert_allclose([*result["within_fraction"], result["joint_fraction"]], [0.5, 0.5, 1, 0.25], atol=0.002)
    assert result["p_value"][0, 0] < 1e-10 and result["p_value"][0, 2] > 0.05
    assert rank_inputs(result)["inactive"].to_series().to_dict() == {"a": False, "b": False, "c": True}


def test_indices_within_a_triangle_never_leave_it():
    """Over a + b < 1, y = a + c has variance 5/36. Knowing b takes 1/72 from it, and knowing b and c leaves 1/24."""
    total = em.from_function(lambda x: x[:, 0] + x[:, 1], UNIT | {"d": (0, 1)}, "sum")
    match = em.within_limits(total, limits(sum=(0, 1)), 40_000)
    emulator = em.from_function(lambda x: x[:, 0] + x[:, 2] + 0 * (1 - x[:, 0] - x[:, 1]).sqrt(), total.space)
    result = nroy_sensitivity(emulator, match, inside=lambda x: x[:, 0] + x[:, 1] <= 1).isel(output=0)
    for name, true in {"first": [0.4, 0.1, 0.6, 0], "total": [0.3, 0, 0.6, 0]}.items():
        np.testing.assert_allclose(result[name], true, atol=0.015 if name == "first" else 0.04)
        assert (result[f"{name}_low"] <= true).all() and (result[f"{name}_high"] >= true).all()
    alone = nroy_sensitivity(emulator, match["points"].to_pandas()[list("dcba")])
    np.testing.assert_allclose(alone["first"][0], result["first"])
    assert "total" not in alone


def test_a_region_too_thin_to_draw_in_is_named():
    points = np.random.default_rng(0).random((400, 3)) * [1, 1e-4, 1]
    with pytest.warns(em.EmulatorWarning, match="too thin along b for"):
        nroy_sensitivity(em.from_function(lambda x: x.sum(dim=1), UNIT), points, inside=lambda x: x[:, 1] < 1e-4)


def test_an_input_that_leads_one_output_is_never_inactive():
    weights = torch.tensor([[3, 2, 0.1, 0.1], [3, 2, 0.1, 0.1], [3, 2, 0.1, 0.1], [0, 0, 1, 0]]).double()
    emulator = em.from_function(lambda x: x @ weights.T, dict.fromkeys("abcd", (0, 1)), list("wxyz"))
    table = rank_inputs({"curves": one_at_a_time(emulator), "indices": sobol(emulator)}, top=2)
    assert table["rank"].to_pandas().to_dict("list") == {"curves": [1, 2, 3, 4], "indices": [1, 2, 3, 4]}
    assert table["inactive"].to_numpy().tolist() == [False, False, False, True]
    np.testing.assert_allclose(table["largest"], [1, 4 / 9, 1, 0.01 / 9], rtol=0.01)
