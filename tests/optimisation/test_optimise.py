import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.common import ROOT, cube
from helpers.manual import blocks

import emulators as em
from emulators.optimisation import objectives
from emulators.optimisation.asmo import sce_ua
from emulators.optimisation.bayesian_optimisation import log_expected_improvement
from emulators.optimisation.objectives import Goal, ObservedOutput, Tally
from emulators.optimisation.state import History, pareto_set
from emulators.optimisation.strategy import Search
from emulators.optimisation.surrogates import _reduced

TIME = np.linspace(0, 10, 60)
TRUTH = np.array([0.3, 0.2, 0.6])


def bowl(x):
    return ((x - 0.7) ** 2).sum()


def wave(x):
    return 3 * x[0] * np.exp(-x[1] * TIME) * np.sin((1 + x[2]) * TIME) + 1


def test_it_finds_a_minimum_and_reports_every_run(tmp_path):
    space, seen = {name: {"lower": 0, "upper": 1, "default": 0.1} for name in "ab"}, []
    result = em.optimise(lambda x: seen.append(x) or bowl(x), space, budget=20)
    assert result["best_value"] < 1e-5
    np.testing.assert_array_equal(result["x"], seen)
    np.testing.assert_array_equal(result["value"], [bowl(x) for x in seen])
    np.testing.assert_array_equal(result["best_so_far"], np.minimum.accumulate(result["value"].values))
    assert len(seen) == 20 and result["default_value"] == bowl(np.array([0.1, 0.1]))
    assert bowl(result["best_x"].values) == result["best_value"]
    result.to_netcdf(tmp_path / "result.nc")
    assert xr.load_dataset(tmp_path / "result.nc").equals(result)


def test_proposals_depend_only_on_the_history_and_the_seed():
    result = em.optimise(bowl, cube(2), budget=14, seed=3, batch=2, initial=6)
    history = History(result["x"].values[:10], result["value"].values[:10, None], (), 6)
    again = Search(em.Space(cube(2)), 14, seed=3, batch=2).propose(history)
    np.testing.assert_array_equal(again, result["x"][10:12])
    assert result["batch"].values.tolist() == [0] * 6 + [1, 1, 2, 2, 3, 3, 4, 4]
    assert len(np.unique(result["x"], axis=0)) == 14


def test_a_longer_budget_goes_on_from_the_runs_in_the_folder(tmp_path):
    seen = []

    def simulator(x):
        seen.append(x)
        return bowl(x)

    em.optimise(simulator, cube(2), budget=8, initial=6, folder=tmp_path / "study")
    longer = em.optimise(simulator, cube(2), budget=11, initial=6, folder=tmp_path / "study")
    assert len(seen) == 11
    np.testing.assert_array_equal(longer["x"], em.optimise(bowl, cube(2), budget=11, initial=6)["x"])


def test_logs_switches_and_held_parameters():
    space = {
        "rate": {"lower": 1e-5, "upper": 10, "scale": "log"},
        "scheme": {"lower": 1, "upper": 4, "scale": "switch"},
        "held": (2, 2),
    }
    result = em.optimise(lambda x: (np.log10(x[0]) + 3) ** 2 + [1, 3, 0, 2][int(x[1]) - 1], space, budget=24)
    np.testing.assert_allclose(result["best_x"], [1e-3, 3, 2], rtol=0.1)
    assert set(result["x"][:, 1].values) <= {1, 2, 3, 4}


@pytest.mark.parametrize("method", ["gp", "asmo"])
def test_switches_alone_are_each_run_once(method):
    space = {name: {"lower": 0, "upper": 2, "scale": "switch"} for name in "ab"}
    result = em.optimise(bowl, space, budget=50, method=method, initial=5)
    assert len(np.unique(result["x"], axis=0)) == result.sizes["run"] == 9
    assert "Every combination" in result.attrs["stopped"]


@pytest.mark.parametrize("fault", [np.nan, -9999.0, None])
def test_failed_runs_are_recorded_and_avoided(fault):
    def simulator(x):
        if x[0] > 0.3 and fault is None:
            raise RuntimeError("the soil froze")
        return fault if x[0] > 0.3 else ((x - 0.2) ** 2).sum()

    result = em.optimise(simulator, cube(2), budget=24, initial=10)
    failed = result["failure"].values != ""
    np.testing.assert_array_equal(failed, result["x"][:, 0] > 0.3)
    assert result["value"][failed].isnull().all() and result["best_value"] < 1e-4
    assert failed[:10].sum() == 7 and failed[10:].sum() <= 3
    assert fault is not None or "the soil froze" in str(result["failure"][failed][0].item())


def test_a_blow_up_does_not_hide_the_minimum():
    assert em.optimise(lambda x: 1e12 * x[0] if x[1] < 0.3 else bowl(x), cube(2), budget=20)["best_value"] < 1e-4


def test_a_flat_function_and_tiny_budgets():
    assert len(np.unique(em.optimise(lambda x: 1.0, cube(2), budget=12)["x"], axis=0)) == 12
    for method, budget in [("gp", 1), ("gp", 4), ("asmo", 2), ("asmo", 5)]:
        assert em.optimise(bowl, cube(6), budget, method=method).sizes["run"] == budget


def test_emulating_a_series_beats_emulating_its_error():
    observed = wave(TRUTH)
    series = em.optimise(wave, cube(3), budget=22, observed=observed)
    error = em.optimise(lambda x: np.sqrt(np.mean((wave(x) - observed) ** 2)), cube(3), budget=22)
    np.testing.assert_allclose(series["best_x"], TRUTH, atol=0.01)
    assert series["best_value"] < error["best_value"] / 5


def test_nse_rmse_and_other_units_give_the_same_optimum():
    observed = wave(TRUTH) + np.random.default_rng(0).normal(0, 0.1, len(TIME))
    rmse = em.optimise(wave, cube(3), budget=22, observed=observed)
    nse = em.optimise(wave, cube(3), budget=22, observed=observed, objective="nse")
    np.testing.assert_array_equal(nse["x"], rmse["x"])
    assert nse["best_value"].item() == pytest.approx(1 - rmse["best_value"].item() ** 2 / observed.var())
    assert nse["maximise"] and (np.diff(nse["best_so_far"]) >= 0).all()
    for gain, shift in [(1e-9, 0), (1, 1e6)]:
        other = em.optimise(lambda x, g=gain, s=shift: wave(x) * g + s, cube(3), 22, observed=observed * gain + shift)
        np.testing.assert_allclose(other["best_x"], rmse["best_x"], atol=1e-3)


def test_a_score_of_ones_own_can_be_maximised_in_any_units():
    low = em.optimise(bowl, cube(2), budget=10)
    high = em.optimise(lambda x: -1e-9 * bowl(x), {"x0": (0, 1), "x1": (0, 1)}, budget=10, maximise=True)
    np.testing.assert_allclose(high["x"], low["x"], atol=1e-3)
    assert high["best_value"] == high["value"].max()


@pytest.mark.parametrize("objective", ["kge", "mae", lambda simulated, observed: np.abs(simulated - observed).max()])
def test_other_objectives_find_the_truth(objective):
    result = em.optimise(wave, cube(3), budget=28, observed=wave(TRUTH), objective=objective)
    np.testing.assert_allclose(result["best_x"], TRUTH, atol=0.03)


def test_an_objective_may_refuse_an_emulated_output_that_no_run_gives():
    def strict(simulated, observed):
        assert (simulated > 0).all()
        return np.mean(np.log(simulated / observed) ** 2)

    def decay(x):
        return np.exp(-x[0] * TIME)

    result = em.optimise(decay, cube(1), budget=12, observed=decay([0.6]), objective=strict)
    assert result["best_x"].item() == pytest.approx(0.6, abs=0.02)


def test_scores_match_their_definitions_with_gaps_and_weights():
    from sklearn import metrics

    simulated, observed = np.random.default_rng(0).normal(3, 1, (2, 40))
    counts = np.arange(40) % 4
    a, b = np.repeat(simulated, counts), np.repeat(observed, counts)
    expected = {
        "rmse": metrics.root_mean_squared_error(b, a),
        "mae": metrics.mean_absolute_error(b, a),
        "nse": metrics.r2_score(b, a),
        "kge": 1 - np.linalg.norm(np.array([np.corrcoef(a, b)[0, 1], a.std() / b.std(), a.mean() / b.mean()]) - 1),
    }
    for name, value in expected.items():
        assert objectives.OBJECTIVES[name].score(simulated, observed, counts / counts.sum()) == pytest.approx(value)
    assert "vary" in objectives.OBJECTIVES["nse"].fault(np.array([3.0, 3.0]), np.array([0.5, 0.5]))


@pytest.mark.parametrize("cells", [2, 500])
def test_the_reduced_outputs_give_the_true_losses(cells):
    rng = np.random.default_rng(0)
    simulated, weights = 5 + rng.normal(size=(12, 3)) @ rng.normal(size=(3, cells)), rng.dirichlet(np.ones(cells))
    stream = ObservedOutput(
        simulated, rng.normal(4, 1, cells), weights, [objectives.OBJECTIVES[n] for n in ("rmse", "kge")]
    )
    scores, losses = _reduced(stream)
    np.testing.assert_allclose(losses(scores), stream.losses(simulated))


def test_maps_are_aligned_and_weighted_by_area():
    coords = {"lat": [0.0, 60.0], "lon": [10.0, 20.0, 30.0]}
    observed = xr.DataArray([[1, 1, -9999], [4, 4, 4]], coords, name="et")

    def simulator(x):
        field = xr.DataArray([[x[0]] * 3, [x[0], x[0], np.nan]], coords).astype("float64")
        return {"unused": 1.0, "et": field.isel(lat=[1, 0]).T}

    result = em.optimise(simulator, {"level": (0, 5)}, budget=10, observed=observed, weights="area")
    assert result["best_x"].item() == pytest.approx(2, abs=0.01)
    assert result["best_value"].item() == pytest.approx(np.sqrt(2), abs=1e-4)


def test_named_numbers_make_one_objective_in_any_order():
    result = em.optimise(lambda x: {"a": x[0], "b": x[1]}, cube(2), budget=12, observed={"b": 0.2, "a": 0.9})
    np.testing.assert_allclose(result["best_x"], [0.9, 0.2], atol=0.01)


@pytest.mark.parametrize("cut", [lambda y: y[:30], lambda y: np.where(TIME < 5, y, np.nan)])
def test_a_series_that_ends_early_is_a_failure_and_never_the_best(cut):
    observed = pd.Series(wave(TRUTH), name="flux")
    result = em.optimise(lambda x: cut(wave(TRUTH)) if x[0] > 0.7 else wave(x), cube(3), budget=10, observed=observed)
    np.testing.assert_array_equal(result["failure"] != "", result["x"][:, 0] > 0.7)
    assert (result["failure"] != "").any() and result["best_value"] > 0


ROWS, DAYS = pd.RangeIndex(60), pd.date_range("2001", periods=60)


@pytest.mark.parametrize(
    ("simulated", "observed", "rows"),
    [
        (ROWS + 1950, ROWS + 1950, slice(None, None, -1)),
        (ROWS.rename("year") + 1950, ROWS + 1950, slice(10, None)),
        (ROWS, ROWS, slice(40, None, -1)),
        (ROWS, ROWS + 12, slice(None)),
        (ROWS + 1, ROWS, slice(None)),
        (DAYS, ROWS, slice(None)),
        (ROWS, DAYS, slice(None)),
        (DAYS, DAYS.rename("date"), slice(10, None)),
        (DAYS.rename("time"), DAYS.rename("date"), slice(None, None, -1)),
    ],
)
def test_series_are_lined_up_by_their_index_unless_it_only_numbers_the_rows(simulated, observed, rows):
    observed = pd.Series(wave(TRUTH), observed).iloc[rows]
    result = em.optimise(lambda x: pd.Series(wave(TRUTH) + 1, simulated), cube(1), budget=1, observed=observed)
    assert result["best_value"] == pytest.approx(1)


def test_dates_that_were_dropped_are_refused_with_the_remedy():
    series = pd.Series(TIME, DAYS)
    with pytest.raises(em.DataError, match=r"more\. Give both the same dates, with NaN"):
        em.optimise(lambda x: series, cube(1), budget=1, observed=series[::2])


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize(("index", "order"), [(ROWS, 1), (ROWS + 1950, -1), (DAYS, -1)])
def test_a_series_of_weights_is_lined_up_as_the_observations_are(index, order, by_name):
    weights = pd.Series(TIME, index)[::order]
    observed, weights = pd.Series(0.0, index, name="y"), {"y": weights} if by_name else weights
    result = em.optimise(lambda x: TIME, cube(1), budget=1, observed=observed, weights=weights)
    assert result["best_value"] == pytest.approx(np.average(TIME**2, weights=TIME) ** 0.5)


def test_two_observed_outputs_give_their_pareto_set():
    observed = {"a": [0.2, 0.2], "b": [7e5, 7e5]}
    result = em.optimise(lambda x: {"a": x, "b": 1e6 * x}, cube(2), budget=26, observed=observed)
    assert result["objective"].values.tolist() == ["a rmse", "b rmse"]
    front = result["x"][result["pareto"]].values
    assert len(front) >= 10 and np.median(np.abs(front[:, 0] - front[:, 1])) < 0.02
    np.testing.assert_allclose([front.mean(axis=1).min(), front.mean(axis=1).max()], [0.2, 0.7], atol=0.03)
    np.testing.assert_allclose(result["best_x"], 0.45, atol=0.06)


def test_pareto_set():
    losses = np.array([[1, 3], [2, 2], [2, 3], [np.nan, 0], [3, 1], [2, 2]])
    assert pareto_set(losses).tolist() == [True, True, False, False, True, True]


def test_pareto_set_matches_its_definition_among_ties():
    losses = np.random.default_rng(0).integers(5, size=(300, 3)).astype(float)
    losses = losses[losses.sum(axis=1) > 4]
    dominated = [((losses <= row).all(axis=1) & (losses < row).any(axis=1)).any() for row in losses]
    np.testing.assert_array_equal(~pareto_set(losses), dominated)


def test_each_run_is_scored_once():
    scored = []

    def worst(simulated, observed):
        scored.append(simulated)
        return np.abs(simulated - observed).max()

    tally = Tally(Goal(worst, np.zeros(3)))
    for i in range(40):
        tally.add([np.full(3, float(i))])
    assert tally.values[:, 0].tolist() == list(range(40))
    assert len(scored) == 2 * 40  # Once as it is quoted, and once as a loss.


def test_earlier_runs_are_scored_again_when_a_later_one_fills_a_gap():
    tally = Tally(Goal("mae", {"p": np.zeros(2), "q": np.zeros(1)}))
    for vector in (None, [np.nan, 2, 5], None, [np.nan, 4, 6]):
        tally.add([None if vector is None else np.array(vector)])
    np.testing.assert_array_equal(tally.values, [[np.nan] * 2, [2, 5], [np.nan] * 2, [4, 6]])
    tally.add([np.array([1.0, 2, 7])])
    np.testing.assert_array_equal(tally.values, [[np.nan] * 2] * 4 + [[1.5, 7]])
    np.testing.assert_array_equal(tally.streams[0].simulated[[1, 3, 4]], [[np.nan, 2], [np.nan, 4], [1, 2]])
    assert tally.faults[3:] == ["It lacks 1 of the 3 observed values.", ""]


def test_own_scores_may_begin_after_a_batch_that_failed():
    tally = Tally(goal := Goal())
    tally.add([None])
    tally.add([goal.vector(xr.Dataset({"p": 1.0, "q": 2.0})), None])
    np.testing.assert_array_equal(tally.values, [[np.nan] * 2, [1, 2], [np.nan] * 2])


def test_expected_improvement_matches_quadrature_far_into_the_tail():
    from scipy import integrate, stats

    for z in (-30.0, -3.0, 0.0, 4.0):
        area = integrate.quad(lambda t, z=z: t * np.exp(z * t - t**2 / 2), 0, 20)[0]
        expected = np.log(2 * area) + stats.norm.logpdf(z)
        assert log_expected_improvement(np.array([1 - 2 * z]), np.array([2.0]), 1.0)[0] == pytest.approx(expected)


def test_sce_ua_finds_the_global_minimum_of_goldstein_and_price():
    def f(unit):
        a, b = (4 * unit - 2).T
        first = 1 + (a + b + 1) ** 2 * (19 - 14 * a + 3 * a**2 - 14 * b + 6 * a * b + 3 * b**2)
        return np.log(first * (30 + (2 * a - 3 * b) ** 2 * (18 - 32 * a + 12 * a**2 + 48 * b - 36 * a * b + 27 * b**2)))

    np.testing.assert_allclose(4 * sce_ua(f, 2, np.random.default_rng(0)) - 2, [0, -1], atol=0.01)


def test_asmo_starts_from_a_lattice_and_stops_by_the_papers_rule():
    result = em.optimise(lambda x: np.abs(x - 0.7).sum(), cube(2), budget=133, method="asmo")
    first = result["x"][result["initial"]].values
    np.testing.assert_allclose(np.sort(first, axis=0), np.tile((np.arange(30)[:, None] + 0.5) / 30, 2))
    assert result["best_value"] < result["value"][:30].min()
    assert result.sizes["run"] == result["best_run"] + 1 + 10 and "no improvement" in result.attrs["stopped"]
    assert Search(em.Space(cube(7)), 133, "asmo").initial == 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "amso"}, "Did you mean 'asmo'"),
        ({"budget": 0}, "budget must be"),
        ({"budget": 10**9}, "budget must be"),
        ({"initial": 50}, "initial must be"),
        ({"space": {"a": (1, 1)}}, "nothing to search"),
        ({}, "Give `observed`"),
        ({"objective": "nse"}, "need `observed`"),
        ({"observed": np.ones(60), "objective": "nse"}, "observations that vary"),
        ({"observed": TIME - 5, "objective": "kge"}, "mean is not zero"),
        ({"observed": TIME, "objective": "rsme"}, "Did you mean 'rmse'"),
        ({"observed": TIME, "objective": lambda a, b: a - b}, "must give one number"),
        ({"observed": TIME, "objective": lambda a, b: 0, "weights": TIME}, "argument called weights"),
        ({"observed": TIME[:5]}, "has shape"),
        ({"observed": TIME * np.nan}, "only gaps"),
        ({"observed": ["low", "high"]}, "must be numbers"),
        ({"observed": TIME, "weights": -TIME}, "not negative"),
        ({"observed": TIME, "weights": "area"}, "need a latitude"),
        ({"observed": {"et": TIME, "gpp": TIME}}, "no simulated output 'et'"),
        ({"f": lambda x: -9999.0}, "None of the 3 runs gave a score"),
        (
            {
                "f": lambda x: xr.DataArray(x, attrs={"units": "mm/day"}),
                "observed": xr.DataArray([1, 2, 3], attrs={"units": "W/m2"}),
            },
            "Convert one",
        ),
    ],
)
def test_faults_are_named(options, message):
    with pytest.raises(em.EmulatorError, match=message):
        em.optimise(**{"f": wave, "space": cube(3), "budget": 6} | options)


def test_the_manuals_examples_run():
    names = {}
    for block in blocks("docs/optimisation.md", "python"):
        exec(block, names)
    assert names["result"]["best_value"] < 1e-3 and names["fitted"]["best_value"] > 0.99
    assert names["both"]["pareto"].sum() > 1


@pytest.mark.long
def test_half_the_runs_of_asmo_calibrate_et_as_well(real_data, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from optimise import evapotranspiration

    with pytest.warns(em.EmulatorWarning, match="Screening may have missed"):
        searches = evapotranspiration(real_data, range(10))
    medians = {name: np.median(runs["best"]) for name, runs in searches.items()}
    assert max(medians["gp, from the RMSE"], medians["gp, from the series"]) <= medians["asmo"]


def test_a_folder_knows_area_weights_by_the_cosine_of_their_latitudes(tmp_path):
    observed = xr.DataArray(np.ones((4, 2)), {"lat": [0.0, 10, 30, 70], "lon": [0.0, 10]}, name="y")
    cosine = np.cos(np.deg2rad(observed["lat"]))

    def simulate(x):
        return observed * x[0] * observed["lat"] / 30

    options = {"observed": observed, "folder": tmp_path, "budget": 6}
    by_cosine = em.optimise(simulate, {"a": (0, 2)}, weights=cosine, **options)
    by_area = em.optimise(simulate, {"a": (0, 2)}, weights="area", **options)
    areas = np.diff(np.sin(np.deg2rad([-5, 5, 20, 50, 90])))
    error = by_area["best_x"].item() * observed["lat"] / 30 - 1
    assert by_area.sizes["run"] == by_cosine.sizes["run"] == 6
    assert by_area["best_value"].item() == pytest.approx(np.sqrt(np.average(error**2, weights=areas)))
