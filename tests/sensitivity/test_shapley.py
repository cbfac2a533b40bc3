"""Shapley values against closed forms, brute force and the shap library. All data here are synthetic."""

import io
import itertools
import math

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import fit_runs, inside, make_runs

import emulators as em
from emulators.emulator import FunctionPredictor
from emulators.report import plots, shapley
from emulators.sensitivity.shapley import to_explanation

NAMES = list("abcdef")
GROUPS = {"ad": ["a", "d"], "ce": ["c", "e"]}
COLUMNS = [[0, 3], [2, 4], [1], [5]]


def tangled(x):
    a, b, c, d, e, f = x.T
    return torch.stack([torch.sin(3 * a * b + c * f) + d * e * a, torch.exp(a * c - b * d * e) + f], dim=1)


def wrap(function=tangled, names=NAMES, outputs=("y", "z")):
    return em.from_function(function, dict.fromkeys(names, (0, 1)), outputs)


def draw(n, seed, names=NAMES):
    return pd.DataFrame(np.random.default_rng(seed).random((n, len(names))), columns=names)


def brute_force(emulator, rows, background, players):
    """The definition: each player's gain, averaged over every order."""
    rows, background = np.asarray(rows), np.asarray(background)

    def worth(coalition):
        points = np.tile(background, (len(rows), 1, 1))
        columns = [column for player in coalition for column in players[player]]
        points[:, :, columns] = rows[:, None, columns]
        y = emulator.moments(torch.tensor(points.reshape(-1, rows.shape[1])))[0].detach().numpy()
        return y.reshape(len(rows), len(background), -1).mean(axis=1)

    everyone = range(len(players))
    worths = {
        frozenset(c): worth(c) for size in range(len(players) + 1) for c in itertools.combinations(everyone, size)
    }
    values = np.zeros((len(rows), len(players), len(emulator.outputs)))
    for order in itertools.permutations(everyone):
        for i, player in enumerate(order):
            values[:, player] += worths[frozenset(order[: i + 1])] - worths[frozenset(order[:i])]
    return values / math.factorial(len(players))


def assert_adds_up(values):
    gap = values["prediction"] - values["base_value"]
    np.testing.assert_allclose(values.sum("group"), gap, atol=1e-12 * max(1, float(abs(gap).max())))


@pytest.fixture
def tile(monkeypatch):
    return lambda size: monkeypatch.setattr("emulators.sensitivity.shapley.tile_size", lambda *_: size)


@pytest.mark.parametrize(("method", "expected"), [("players", [3, 3]), ("sums", [4, 2])])
def test_groups_as_players_differ_from_sums(method, expected):
    emulator = wrap(lambda x: 6 * x.prod(dim=1), "bcd", "y")
    values = em.shapley(emulator, [1, 1, 1], background=[0, 0, 0], groups={"bc": ["b", "c"]}, method=method)
    assert values.dims == ("row", "group", "output")
    assert list(values["group"]) == ["bc", "d"]
    np.testing.assert_allclose(values.squeeze(), expected)


@pytest.mark.parametrize("size", [1, 5, 40, 10_000])
@pytest.mark.parametrize("overlap", ["none", "same", "includes", "part"])
def test_exact_values_equal_brute_force(tile, size, overlap):
    tile(size)
    background = draw(6, 0).iloc[[0, 1, 2, 2, 3, 4, 5]]
    rows = {
        "none": draw(3, 1).iloc[[0, 1, 0, 2]],
        "same": background[::-1],
        "includes": pd.concat([draw(2, 1), background]),
        "part": pd.concat([background[:2], draw(2, 1)]),
    }[overlap]
    values = em.shapley(wrap(), rows, background=background, groups=GROUPS)
    np.testing.assert_allclose(values, brute_force(wrap(), rows, background, COLUMNS), atol=1e-13)
    np.testing.assert_allclose(values["base_value"], tangled(torch.tensor(background.to_numpy())).mean(dim=0))
    np.testing.assert_array_equal(values["feature_value"], rows[["a", "c", "b", "f"]])
    assert list(values["row"]) == list(rows.index)
    assert not values["standard_error"].any()
    assert_adds_up(values)


def test_both_methods_equal_shap(emulator):
    import shap

    rows, background = inside(3).to_numpy(), inside(8, 2).to_numpy()
    explainer = shap.KernelExplainer(lambda x: emulator.predict(x).mean.to_dataframe().to_numpy(), background)
    expected = explainer.shap_values(rows, l1_reg=False, silent=True)
    single = em.shapley(emulator, rows, background=background)
    np.testing.assert_allclose(single, expected, atol=1e-8)
    np.testing.assert_allclose(single["base_value"], explainer.expected_value)
    sums = em.shapley(emulator, rows, background=background, groups={"ac": ["a", "c"]}, method="sums")
    np.testing.assert_allclose(sums.sel(group="ac"), expected[:, 0] + expected[:, 2], atol=1e-8)

    rows, background = draw(3, 1).to_numpy(), draw(8, 2).to_numpy()
    grouped = shap.utils._legacy.DenseData(background, list("pqrs"), [np.array(columns) for columns in COLUMNS])
    explainer = shap.KernelExplainer(lambda x: tangled(torch.tensor(x)).numpy(), grouped)
    expected = explainer.shap_values(rows, l1_reg=False, silent=True)
    np.testing.assert_allclose(em.shapley(wrap(), rows, background, GROUPS), expected, atol=1e-8)


def test_no_point_is_predicted_twice():
    seen = []
    emulator = wrap(lambda x: seen.append(x) or tangled(x))
    rows = draw(10, 0).assign(f=0.5)
    values = em.shapley(emulator, rows, background=rows, groups=GROUPS, tolerance=0)
    # Three players vary. Beside the rows and the background, half of the six mixed coalitions are needed.
    assert sum(map(len, seen)) == 2 * 10 + 3 * 10 * 10
    assert not values.sel(group="f").any()
    np.testing.assert_allclose(values, brute_force(wrap(), rows, rows, COLUMNS), atol=1e-13)


def test_a_linear_model_of_many_inputs_is_sampled_without_error():
    names = [f"x{i}" for i in range(30)]
    slopes = np.linspace(-1, 2, 30)
    rows, background = draw(4, 0, names), draw(9, 1, names)
    values = em.shapley(wrap(lambda x: x @ torch.tensor(slopes), names, "y"), rows, background)
    assert values.attrs["permutations"] == 1008
    np.testing.assert_allclose(values.squeeze(), (rows - background.mean()) * slopes, atol=1e-12)
    assert values["standard_error"].max() < 1e-12


@pytest.mark.parametrize(("method", "size"), [("players", 1), ("players", 20), ("sums", 20)])
def test_standard_errors_cover_the_exact_values(method, size):
    rows, background = draw(5, 1), draw(size, 2).iloc[[0, *range(size)]]
    options = {"background": background, "groups": GROUPS if method == "sums" else {}, "method": method}
    exact = em.shapley(wrap(), rows, **options).to_numpy()
    z = []
    for seed in range(40):
        values = em.shapley(wrap(), rows, **options, exact_up_to=3, seed=seed)
        assert_adds_up(values)
        errors = values["standard_error"].to_numpy()
        np.testing.assert_allclose(values.to_numpy()[errors < 1e-12], exact[errors < 1e-12], atol=1e-11)
        z.extend((values.to_numpy() - exact)[errors >= 1e-12] / errors[errors >= 1e-12])
    assert 0.925 < np.mean(np.abs(z) < 1.96) < 0.975
    assert 0.9 < np.std(z) < 1.1


def test_sampled_values_depend_on_the_seed_alone(tile):
    rows, background = draw(5, 1), draw(7, 2)
    options = {"groups": GROUPS, "exact_up_to": 1, "permutations": 100}
    values = em.shapley(wrap(), rows, background, **options)
    assert not np.allclose(values, em.shapley(wrap(), rows, background, **options, seed=1))
    backwards = wrap(lambda x: tangled(x.flip(1)), NAMES[::-1])
    tile(30)
    other = em.shapley(backwards, rows.iloc[[3, 1]], background[::-1], **options)
    xr.testing.assert_allclose(other, values.sel(row=[3, 1], group=other["group"]), rtol=0, atol=1e-13)


@pytest.mark.parametrize("exact_up_to", [12, 2])
@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1, 1e6)])
def test_units_do_not_matter(exact_up_to, scale, offset):
    rows, background = draw(4, 1), draw(9, 2)
    other = wrap(lambda x: tangled((x - offset) / scale) * scale + offset)
    values = em.shapley(other, rows * scale + offset, background * scale + offset, exact_up_to=exact_up_to)
    expected = em.shapley(wrap(), rows, background, exact_up_to=exact_up_to)
    np.testing.assert_allclose(values / scale, expected, atol=1e-8)
    np.testing.assert_allclose(values["standard_error"] / scale, expected["standard_error"], atol=1e-8)


@pytest.mark.parametrize(("scale", "offset", "quick"), [(1, 0, True), (1e4, 0, False), (1e-9, 1e-5, False)])
def test_float32_is_used_only_where_it_is_close_enough(scale, offset, quick):
    class Rounding(FunctionPredictor):
        def mean(self, x, *, exact=True):
            counts[exact] += len(x)
            return self(x)[0] if exact else self(x)[0].float().double()

    counts = {True: 0, False: 0}
    emulator = wrap()
    emulator.predictor = Rounding(lambda x: tangled(x) * scale + offset, 2)
    rows, background = draw(4, 1), draw(9, 2)
    values = em.shapley(emulator, rows, background, GROUPS)
    assert (counts[False] > counts[True]) == quick
    np.testing.assert_allclose(values, brute_force(emulator, rows, background, COLUMNS), 0, 1e-6 * min(scale, 1))
    assert_adds_up(values)


def test_the_default_background_is_a_seeded_sample(emulator):
    rows = inside(2)
    whole = em.shapley(emulator, rows)
    xr.testing.assert_identical(whole, em.shapley(emulator, rows, background=emulator.data))
    np.testing.assert_allclose(whole["prediction"], emulator.predict(rows).mean.to_dataframe())
    some = em.shapley(emulator, rows, background=10)
    assert some.attrs["background_rows"] == 10
    xr.testing.assert_identical(some, em.shapley(emulator, rows, background=10))
    assert not np.allclose(some, em.shapley(emulator, rows, background=10, seed=1))
    assert em.shapley(wrap(lambda x: x[:, 0], "ab", "y"), [1, 1])["base_value"].item() == pytest.approx(0.5, abs=0.01)


def test_groups_come_from_the_space_or_patterns():
    space = {name: {"lower": 0, "upper": 1, "group": "ad" * (name in "ad")} for name in NAMES}
    emulator = em.from_function(tangled, space, ["y", "z"])

    def found(groups):
        return em.shapley(emulator, draw(1, 0), 3, groups)["inputs"].to_series().to_dict()

    assert found(None) == {"ad": "a, d", "b": "b", "c": "c", "e": "e", "f": "f"}
    assert list(found({})) == NAMES
    assert found({"a": "a:c", "rest": ["*", "!a:c"]}) == {"a": "a, b, c", "rest": "d, e, f"}
    everything = em.shapley(emulator, draw(3, 0), groups={"all": "*"}, outputs="z")
    assert everything.shape == (3, 1, 1)
    assert_adds_up(everything)


def test_correlated_inputs_are_grouped_by_rank():
    x = draw(200, 0)
    x = x.assign(d=-np.exp(20 * x.a) * 1e-9, e=x.c + 0.6 * x.e, f=3.0)

    def found(names, **options):
        values = em.shapley(wrap(lambda x: x[:, 0], names, "y"), x[:1], x, "correlated", **options)
        return set(values["group"].to_numpy())

    assert found(NAMES) == found(NAMES[::-1]) == {"a + d", "c + e", "b", "f"}
    assert found(NAMES, correlation=1) == {"a + d", "c", "e", "b", "f"}


def test_missing_values_spoil_only_their_own_rows_and_outputs():
    rows, background = draw(4, 1), draw(6, 2)
    expected = em.shapley(wrap(), rows, background)
    spoiled = rows.copy()
    spoiled.loc[1, "b"], spoiled.loc[2, "c"] = np.nan, np.inf
    with pytest.warns(em.EmulatorWarning, match="NaN in 2 rows"):
        values = em.shapley(wrap(), spoiled, background)
    assert values[1:3].isnull().all()
    np.testing.assert_allclose(values[[0, 3]], expected[[0, 3]], atol=1e-13)
    with pytest.warns(em.EmulatorWarning, match="NaN in 2 rows"):
        assert em.shapley(wrap(), spoiled[1:3], background).isnull().all()
    with pytest.warns(em.EmulatorWarning, match="Left out 2 background rows"):
        xr.testing.assert_allclose(em.shapley(wrap(), rows, pd.concat([background, spoiled[1:3]])), expected)

    # The root is defined at both rows and the background, but not where the first row is mixed with it.
    root = wrap(lambda x: torch.stack([(x[:, 0] - x[:, 1]).sqrt(), x[:, 2]], dim=1), "abc")
    for exact_up_to in (12, 1):
        with pytest.warns(em.EmulatorWarning, match="of y are NaN in 1 row"):
            values = em.shapley(root, [[1, 0.9, 0], [0.6, 0.1, 1]], [0.5, 0.2, 0], exact_up_to=exact_up_to)
        assert values.isnull().sum("group").to_numpy().tolist() == [[3, 0], [0, 0]]


def test_extrapolation_is_counted_once(emulator):
    rows = inside(4).assign(b=[0.5, 3, 4, 0.5])
    with pytest.warns(em.EmulatorWarning, match="extrapolates in 2 rows: outside the training range of b") as caught:
        em.shapley(emulator, rows, background=rows)
    assert len(caught) == 1


def test_a_constant_output_gets_zeros():
    values = em.shapley(fit_runs(make_runs(30).assign(z=0.1)), inside(3))
    assert not values.sel(output="z").any()
    assert values["base_value"].sel(output="z") == 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": {"p": ["a", "b"], "q": "b:c"}}, "'b' is in two groups"),
        ({"groups": {"a": ["b", "c"]}}, "name of an input"),
        ({"groups": {"p": ["a", "bb"]}}, "Did you mean 'b'"),
        ({"groups": {"p": []}}, "at least one input"),
        ({"groups": {"p": None}}, "at least one input"),
        ({"groups": {"p": "a", "p ": "b"}}, "repeat"),
        ({"groups": [["a", "b"]]}, "mapping"),
        ({"groups": "correlation"}, "'correlated'"),
        ({"groups": "correlated", "background": 5}, "at least 20 rows"),
        ({"groups": "correlated", "correlation": 70}, "at most 1"),
        ({"method": "sum"}, "Did you mean 'sums'"),
        ({"outputs": "w"}, "no output 'w'"),
        ({"outputs": []}, "No output"),
        ({"background": np.zeros((10_001, 6))}, "limit is 10,000"),
        ({"background": np.zeros((0, 6))}, "no row"),
        ({"background": np.full((2, 6), np.nan)}, "no row"),
        ({"background": 0}, "whole number"),
        ({"rows": np.zeros((0, 6))}, "no rows"),
        ({"rows": np.broadcast_to(0.0, (5_000_000, 6))}, "50,000,000 values"),
        ({"rows": draw(20_000, 0), "background": draw(10_000, 1)}, "predictions"),
        ({"permutations": 4}, "permutations"),
        ({"tolerance": np.nan}, "tolerance"),
    ],
)
def test_faults_are_named(options, message):
    with pytest.raises(em.EmulatorError, match=message):
        em.shapley(wrap(), **{"rows": draw(2, 0)} | options)


def test_the_result_survives_netcdf(tmp_path):
    rows = draw(4, 0).set_index(pd.MultiIndex.from_product([["north", "süd"], [2000, 2001]]))
    values = em.shapley(wrap(), rows, 5, GROUPS, exact_up_to=2)
    values.to_netcdf(tmp_path / "shapley.nc")
    xr.testing.assert_identical(xr.load_dataarray(tmp_path / "shapley.nc"), values)


def test_shap_draws_the_explanation():
    matplotlib.use("agg")
    import shap
    from matplotlib import pyplot

    values = em.shapley(wrap(), draw(20, 0), 5, GROUPS)
    explanation = to_explanation(values, "z")
    assert explanation.feature_names == ["ad", "ce", "b", "f"]
    np.testing.assert_allclose(explanation.base_values + explanation.values.sum(axis=1), values["prediction"][:, 1])
    for other in (to_explanation(values)[:, :, "z"], to_explanation(values.sel(output=["z"]))):
        np.testing.assert_array_equal(other.values, explanation.values)
        np.testing.assert_array_equal(other.base_values, explanation.base_values)
    shap.plots.beeswarm(explanation, show=False)
    shap.plots.bar(explanation, show=False)
    for row in (explanation[3], to_explanation(values[3], "z")):
        shap.plots.waterfall(row, show=False)
    pyplot.close("all")
    with pytest.raises(em.EmulatorError, match="no output 'w'"):
        to_explanation(values, "w")


def test_the_plots_show_the_values():
    names = [f"x{i}" for i in range(14)]
    emulator = wrap(lambda x: torch.stack([x @ torch.arange(14.0).double(), x[:, 0] * torch.nan], dim=1), names)
    rows = np.array([[1.0], [-1.0], [0.5]]).repeat(14, axis=1)
    with pytest.warns(em.EmulatorWarning, match="of z are NaN"):
        values = em.shapley(emulator, rows, np.zeros(14))
    with matplotlib.rc_context(plots.STYLE):
        bars, swarm = shapley.bars(values), shapley.beeswarm(values)
        for figure in (bars, swarm):
            figure.savefig(io.BytesIO())
            assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == [*names[:2:-1], "3 others"]
    slopes = np.array([*range(13, 2, -1), 0 + 1 + 2])
    np.testing.assert_allclose([bar.get_width() for bar in bars.axes[0].patches], slopes * 2.5 / 3)
    dots = swarm.axes[0].collections[0].get_offsets()[:, 0].reshape(12, 3)
    np.testing.assert_allclose(np.sort(dots), slopes[:, None] * [-1, 0.5, 1])
    assert shapley.leaders(values, 2)[0]["groups"][0] == ("x13", pytest.approx(13 / 91))
