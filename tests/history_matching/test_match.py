import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import fit_runs, inside, make_runs, precision
from helpers.reference import dense_implausibility
from hypothesis import given, strategies as st
from scipy import stats

import emulators as em
from emulators.design.unit_cube import UniformSampler, _splitmix64
from emulators.history_matching.candidates import Candidates

pytestmark = pytest.mark.filterwarnings("ignore:The emulator extrapolates")

SQUARE = em.Space({"a": (0, 1), "b": (0, 1)})
IDENTITY = em.from_function(lambda x: x, SQUARE, ["u", "v"])
# With a cutoff of 3, u must be in [0.2, 0.8] and v in [0.35, 0.65].
BOX = pd.DataFrame({"name": ["u", "v"], "value": [0.5, 0.5], "sd": [0.1, 0.05]})


def test_equation_3():
    emulator = em.from_function(lambda x: (10 * x[:, :1], torch.full_like(x[:, :1], 2)), SQUARE, ["y"])
    observed = {"name": ["y"], "value": [1.0], "sd": [3.0], "discrepancy": [6.0]}
    np.testing.assert_allclose(em.implausibility(emulator, observed, [[0.8, 0], [0.1, 0]]), [7 / 7, 0])


def test_fractions_match_the_geometry():
    result = em.history_match(IDENTITY, BOX, 200_000, cutoff=3)
    assert result["nroy_fraction_error"] == pytest.approx((0.18 * 0.82 / 200_000) ** 0.5, rel=0.02)
    assert abs(result["nroy_fraction"] - 0.18) < 3 * result["nroy_fraction_error"]
    np.testing.assert_allclose(result["ruled_out"], [0.4, 0.7], atol=0.01)
    np.testing.assert_allclose(result["ruled_out_alone"], [0.4 * 0.3, 0.7 * 0.6], atol=0.01)
    points = result["points"].to_numpy()
    assert len(points) == result["nroy"].sum()
    np.testing.assert_allclose([points.min(axis=0), points.max(axis=0)], [[0.2, 0.35], [0.8, 0.65]], atol=1e-3)


def test_second_maximum_cutoff_space_and_keep():
    def fraction(**options):
        return em.history_match(IDENTITY, BOX, 100_000, **options)["nroy_fraction"]

    assert fraction(nth=2) == pytest.approx(1 - 0.4 * 0.7, abs=0.01)
    assert fraction(cutoff=1) == pytest.approx(0.2 * 0.1, abs=0.003)
    assert fraction(cutoff=3, space={"b": (0.4, 0.6)}) == pytest.approx(0.6, abs=0.01)
    few, every = (em.history_match(IDENTITY, BOX, 5000, keep=keep) for keep in (7, None))
    np.testing.assert_array_equal(few["points"], every["points"][:7])
    assert few["nroy_count"] == every["nroy_count"]


def test_mean_within_limits_ignores_the_emulators_error():
    vague = em.from_function(lambda x: (x, torch.ones_like(x)), SQUARE, ["u", "v"])
    limits = {"name": ["u", "v"], "lower": [0.1, 0.0], "upper": [0.6, 0.5]}
    assert em.within_limits(vague, limits, 100_000)["within_fraction"] == pytest.approx(0.25, abs=0.005)
    assert em.within_limits(vague, limits, [[0.1, 0.5], [0.6, 0], [0.61, 0.2]])["within"].to_numpy().tolist() == [
        True,
        True,
        False,
    ]
    assert em.history_match(vague, limits, 1000)["nroy_fraction"] == 1


def test_limits_may_be_open_ended():
    limits = {"name": ["u"], "lower": [0.7], "upper": [np.inf]}
    assert em.within_limits(IDENTITY, limits, 50_000)["within_fraction"] == pytest.approx(0.3, abs=0.01)
    with pytest.raises(em.DataError, match="Open-ended"):
        em.history_match(IDENTITY, limits, 10)


def test_other_ranges_keep_the_scale():
    emulator = em.from_function(lambda x: x, {"a": {"lower": 1e-4, "upper": 1e4, "scale": "log"}})
    points = em.history_match(emulator, {"name": ["y"], "value": [0], "sd": [99]}, 9000, space={"a": (0.01, 100)})[
        "points"
    ]
    assert points.median() == pytest.approx(1, abs=0.2)


def test_a_table_keeps_its_labels_and_any_order():
    rows = pd.DataFrame({"b": [0.5, 0.9], "a": [0.5, 0.5]}, index=["good", "bad"])
    result = em.history_match(IDENTITY, BOX[::-1], rows)
    assert result["nroy"].to_series().to_dict() == {"good": True, "bad": False}
    assert result["ruled_out"].to_series().to_dict() == {"u": 0, "v": 0.5}


@pytest.mark.parametrize("nth", [1, 2])
def test_nan_is_never_plausible(nth):
    holed = em.from_function(lambda x: torch.stack([(x[:, 0] - 0.5).sqrt() * 0 + 0.5, x[:, 1]], 1), SQUARE, ["u", "v"])
    with pytest.warns(em.EmulatorWarning, match="NaN in 1 row"):
        result = em.history_match(holed, BOX, [[0.2, 0.5], [0.7, 0.5]], nth=nth)
    assert (result["nroy"].to_numpy().tolist(), result["undefined"]) == ([False, True], 1)


def test_nan_rows_among_many(emulator, observed):
    rows = inside(6000)
    rows.loc[::3, "b"] = np.nan
    with pytest.warns(em.EmulatorWarning, match="NaN in 2,000 rows"):
        values = em.implausibility(emulator, observed, rows)
    np.testing.assert_array_equal(np.isinf(values), rows.b.isna())


def test_nothing_plausible_names_the_observation():
    with pytest.warns(em.EmulatorWarning, match="No candidate is plausible.*'v'"):
        result = em.history_match(IDENTITY, BOX.assign(value=[0.5, 2]), 20_000)
    assert (result["nroy_fraction"], result.sizes["point"], result["responsible"]) == (0, 0, "v")
    assert result["least_implausibility"] == pytest.approx(20, abs=0.01)
    assert result["nroy_fraction_error"] > 0


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"name": ["y", "zz"]}, {}, "Did you mean 'z'"),
        ({}, {"nth": 3}, "from 1 to 2"),
        ({}, {"cutoff": -1}, "above 0"),
        ({}, {"candidates": [[0, 0, 0]], "space": {"a": (0, 1)}}, "cannot go with a table"),
        ({}, {"candidates": 0}, "whole number"),
        ({}, {"candidates": 1e12}, "to 2,000,000,000"),
        ({}, {"space": {"aa": (0, 1)}}, "Did you mean 'a'"),
    ],
)
def test_bad_request_is_explained(emulator, observed, change, options, message):
    with pytest.raises(em.EmulatorError, match=message):
        em.history_match(emulator, observed.assign(**change), **options)


@pytest.mark.parametrize("tolerance", [None, "0.1", -1])
def test_a_bad_tolerance_is_explained(emulator, observed, runs, tolerance):
    with pytest.raises(em.EmulatorError, match="tolerance must be a number"):
        em.implausibility(emulator, observed, runs, tolerance=tolerance)


def test_observations_in_other_units_are_refused(runs, observed):
    emulator = em.fit(em.read(runs, "a:c", ["y", "z"], units={"y": "GtC"}), "gp")
    with pytest.raises(em.DataError, match="given in 'kgC' but emulated in 'GtC'"):
        em.history_match(emulator, observed.assign(units=["kgC", ""]), 10)


def test_real_runs_that_would_be_lost_are_counted():
    runs = make_runs(100, noise=0.01)
    runs.loc[11, "y"] = 3.0
    result = em.history_match(fit_runs(runs), {"name": ["y"], "value": [3.0], "sd": [0.3]}, runs.assign(a=0.4, b=2))
    assert (result["runs_meeting"], result["wrongly_ruled_out"].to_numpy().tolist()) == (1, ["11"])


def synthetic(inputs, runs, noise, **options):
    rng = np.random.default_rng(inputs)
    x = pd.DataFrame(rng.random((runs, inputs))).add_prefix("x")
    t = x.to_numpy() @ rng.normal(size=(inputs, 3)) / inputs**0.5
    y = pd.DataFrame(np.exp(np.sin(3 * t) + noise * rng.normal(size=t.shape)), columns=["p", "q", "r"])
    y.loc[:5, "q"] = np.nan
    with pytest.warns(em.EmulatorWarning, match="missing some"):
        return em.fit(em.read(x.join(y), "x*", ["p", "q", "r"]), **{"model": "gp"} | options)


CASES = {
    "noisy, many inputs": (20, 300, 0.1, {}),
    "nearly singular": (2, 260, 0, {}),
    "kriging": (6, 260, 0, {"model": "kriging"}),
    "rbf": (4, 150, 0.001, {"kernel": "rbf"}),
    "rough": (1, 250, 0.02, {"kernel": "matern32"}),
    "transformed": (
        5,
        250,
        0.02,
        {"transforms": {"p": "log", "q": "sqrt", "r": "logit"}, "bounds": {"r": (0, 4)}},
    ),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    *size, options = CASES[request.param]
    emulator = synthetic(*size, **options)
    rng, x = np.random.default_rng(0), emulator.data.x
    shape = (3000, x.shape[1])
    beside = x[rng.integers(len(x), size=3000)] + rng.normal(size=shape) * 10 ** rng.uniform(-9, -1, (3000, 1))
    return emulator, np.vstack([rng.random(shape), rng.random(shape), beside, rng.uniform(-2, 3, shape), x])


def test_every_shortcut_brackets_the_exact_value(case):
    emulator, rows = case
    x = emulator.tensor(rows)
    mean, variance = emulator.moments(x)
    for j in range(3):
        # float64 has its own rounding, which a nearly singular covariance magnifies.
        slack, share = 1e-7 * (1 + mean[:, j].abs()), 1e-3
        for shortcut in emulator.predictor.shortcuts(j):
            bracket = shortcut.bracket(emulator.predictor.prepare(x))
            assert not ((bracket.mean_low > mean[:, j] + slack) | (bracket.mean_high < mean[:, j] - slack)).any()
            assert not (bracket.variance_low > variance[:, j] * (1 + share)).any()
            assert not (bracket.variance_high < variance[:, j] * (1 - share)).any()


@pytest.mark.parametrize(("sd", "nth"), [(0.3, 1), (0.05, 2), (0.01, 3), (0.0, 2)])
def test_shortcuts_change_no_verdict(case, sd, nth):
    emulator, rows = case
    observed = {"name": ["r", "p", "q"], "value": [1.0, 1.2, 0.9], "sd": [sd] * 3}
    mean, error = (part[observed["name"]].to_dataarray().to_numpy().T for part in emulator.predict(rows))
    each = np.abs(mean - observed["value"]) / np.sqrt(error**2 + sd**2)
    exact = np.sort(each)[:, -nth]
    values = em.implausibility(emulator, observed, rows, nth=nth)
    np.testing.assert_allclose(values, exact, atol=1e-3, rtol=1e-3 if sd == 0 else 0)
    result = em.history_match(emulator, observed, rows, nth=nth)
    np.testing.assert_array_equal(result["nroy"], exact <= 3)
    np.testing.assert_array_equal(values <= 3, exact <= 3)
    np.testing.assert_allclose(result["ruled_out"], (each > 3).mean(axis=0))
    within = (np.abs(mean - observed["value"]) <= 2 * sd).all(axis=1)
    np.testing.assert_array_equal(em.within_limits(emulator, observed, rows)["within"], within)


def test_close_calls_are_settled_in_float64(emulator, observed):
    observations, line = em.Observations.read(observed[:1]), np.array([[0.0, 0.2, 0.5]]).repeat(6000, axis=0)
    low, high = 0.02, 0.35
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if dense_implausibility(emulator, observations, [[middle, 0.2, 0.5]]) > 3 else (low, middle)
        )
    line[:, 0] = low + np.linspace(-1e-6, 1e-6, 6000)
    verdicts = em.history_match(emulator, observations, np.vstack([line, inside(20_000)]), cutoff=3)["nroy"][:6000]
    np.testing.assert_array_equal(verdicts, np.arange(6000) >= 3000)


def test_chunk_size_and_callers_precision_change_nothing(emulator, observed, monkeypatch):
    expected = em.history_match(emulator, observed, 30_000, seed=4)
    monkeypatch.setattr(Candidates, "chunk_rows", 7001)
    with torch.autocast("cpu"), precision(torch.backends.mkldnn.matmul, "bf16"):
        xr.testing.assert_equal(em.history_match(emulator, observed, 30_000, seed=4), expected)
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    assert not em.history_match(emulator, observed, 30_000, seed=5)["nroy"].equals(expected["nroy"])


def test_generator_is_splitmix64():
    # The published first outputs for the state 1234567.
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert _splitmix64(torch.arange(1, 4), 1234567).numpy().view(np.uint64).tolist() == expected


def test_candidates_are_uniform_on_each_scale():
    space = em.Space(
        {
            "a": (2, 5),
            "b": {"lower": 1e-3, "upper": 10, "scale": "log"},
            "c": {"lower": 0, "upper": 2, "scale": "switch"},
            "d": (7, 7),
            "e": (0, 1),
        }
    )
    x = UniformSampler(space, 0, torch.device("cpu"))(torch.arange(60_000)).numpy()
    assert stats.kstest((x[:, 0] - 2) / 3, "uniform").pvalue > 0.001
    assert stats.kstest((np.log10(x[:, 1]) + 3) / 4, "uniform").pvalue > 0.001
    np.testing.assert_allclose(np.bincount(x[:, 2].astype(int)), 20_000, rtol=0.03)
    assert (x[:, 3] == 7).all()
    assert np.abs(np.corrcoef(x[:, [0, 1, 2, 4]].T) - np.eye(4)).max() < 0.02


@given(st.integers(1, 50), st.integers(0, 99))
def test_latin_hypercube_fills_every_stratum(n, seed):
    design = em.latin_hypercube(SQUARE, n, seed).to_numpy()
    assert (np.sort(np.floor(design * n), axis=0) == np.arange(n)[:, None]).all()
