"""Induced constraints, rankings, projections, skill scores and stages, against exact answers."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import fit_runs, make_runs
from sklearn.metrics import cohen_kappa_score

import emulators as em
from emulators.validation.scores import equitable_threat_score, heidke_skill_score

pytestmark = pytest.mark.filterwarnings("ignore:The emulator extrapolates")

CUBE = dict.fromkeys("abc", (0, 1))


def linear(gain=1.0, shift=0.0):
    def outputs(x):
        a, b, c = x.T
        return torch.stack([a, 2 * a, b, 0 * c, a + b], dim=1) * gain + shift

    return em.from_function(outputs, CUBE, ["first", "twice", "second", "flat", "sum"])


def observe(name, value, sd):
    return {"name": [name], "value": [value], "sd": [sd]}


def test_skill_scores_of_the_published_counts():
    assert equitable_threat_score(24, 14, 14, 309) == pytest.approx(0.42, abs=0.005)
    assert heidke_skill_score(24, 14, 14, 309) == pytest.approx(0.59, abs=0.005)
    assert np.isnan(equitable_threat_score(0, 0, 0, 9)) and np.isnan(heidke_skill_score(9, 0, 0, 0))


def test_confusion_counts_held_out_runs():
    runs = make_runs(120, noise=0.15)
    emulator = fit_runs(runs)
    result = em.confusion(emulator, {"name": ["z", "y"], "lower": [1, 0.5], "upper": [np.inf, 1.2]})
    held = em.leave_one_out(emulator)["predicted"].to_pandas().reset_index(drop=True)
    true, said = ((frame.z >= 1) & frame.y.between(0.5, 1.2) for frame in (runs, held))
    assert (result["hits"], result["misses"]) == ((true & said).sum(), (true & ~said).sum()) and result["misses"] > 0
    assert result["hss"] == pytest.approx(cohen_kappa_score(true, said))
    with pytest.raises(em.EmulatorError, match="held-out"):
        em.confusion(linear(), {"name": ["sum"], "lower": [0], "upper": [1]})


def test_an_observation_narrows_what_shares_its_inputs():
    observed = observe("first", 0.5, 0.1 / 3)
    result = em.induced_constraints(linear(), observed, em.history_match(linear(), observed, 50_000))
    np.testing.assert_allclose(result["interval_share"][:4], [0.2, 0.2, 1, np.nan], atol=0.02)
    assert result["observed"].to_numpy().tolist() == [True, False, False, False, False]


def test_the_whole_space_is_the_one_that_was_matched():
    observed = observe("first", 0.5, 0.1 / 3)
    match = em.history_match(linear(), observed, 50_000, space={"a": (0.3, 0.7)})
    assert em.induced_constraints(linear(), observed, match)["interval_share"][0] == pytest.approx(0.5, abs=0.02)


def test_the_whole_space_keeps_the_scale_that_was_matched():
    observed = observe("second", 0.5, 0.1)
    match = em.history_match(linear(), observed, 5000, space={"a": {"lower": 0.01, "upper": 1, "scale": "log"}})
    result = em.induced_constraints(linear(), observed, match).sel(output="first")
    np.testing.assert_allclose(result["quantiles"].sel(quantile=0.5), 0.1, atol=0.02)


def test_range_share_is_that_of_the_real_runs(emulator, runs):
    limits = {"name": ["y"], "lower": [0.8], "upper": [1.2]}
    result = em.induced_constraints(emulator, limits, em.history_match(emulator, limits, 5000))
    assert result["range_share"][1] == pytest.approx(np.ptp(runs.z[runs.y.between(0.8, 1.2)]) / np.ptp(runs.z))
    with pytest.raises(em.DataError, match="at least 50"):
        em.induced_constraints(emulator, limits, runs[:5])


@pytest.mark.parametrize(("gain", "shift"), [(1, 0), (1e-9, 0), (1, 1e6)])
def test_narrowing_matches_the_gaussian_answer(gain, shift):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(4000, 3)), columns=list("abc"))
    errors = {"first": gain, "twice": 0, "second": 3 * gain, "flat": gain, "sum": gain}
    result = em.rank_observations(linear(gain, shift), "sum", rows, errors)
    left = {"sum": 2 - 4 / 3, "twice": 1, "first": 1.5, "second": 1.9, "flat": 2}
    assert result["candidate"].to_numpy().tolist() == list(left)
    gap = np.abs(result["narrowing"] - (1 - np.sqrt(np.array(list(left.values())) / 2)))
    assert (gap <= 3 * result["narrowing_error"] + 0.005).all() and result["narrowing_error"].max() < 0.015


def test_a_link_that_is_not_linear_is_found():
    emulator = em.from_function(
        lambda x: torch.stack([x[:, 0] ** 2, x[:, 0], x[:, 1]], 1), {"a": (-1, 1), "b": (0, 1)}, ["p", "q", "r"]
    )
    narrowing = em.rank_observations(emulator, "p")["narrowing"]
    assert narrowing.sel(candidate="q") > 0.7 and narrowing.sel(candidate="r") < 0.01


@pytest.mark.parametrize(
    ("projection", "errors", "message"),
    [
        ("sun", None, "Did you mean 'sum'"),
        ("flat", None, "does not vary"),
        ("sum", {"first": -1}, "0 or more"),
        ("sum", ["frist"], "Did you mean 'first'"),
        ("sum", [], "no output to observe"),
    ],
)
def test_bad_rankings_are_refused(projection, errors, message):
    with pytest.raises(em.DataError, match=message):
        em.rank_observations(linear(), projection, errors=errors)


def test_projections_of_a_slab():
    """NROY is a + log10(b) + c < 1, so the depth behind (a, b) is what they leave for c."""
    space = {
        "idle": (0, 1),
        "a": (0, 1),
        "b": {"lower": 1, "upper": 10, "scale": "log", "default": 10**0.25},
        "c": (0, 1),
    }
    emulator = em.from_function(lambda x: x[:, 1] + x[:, 2].log10() + x[:, 3], space)
    result = em.projections(emulator, observe("y", 0, 1 / 3), bins=10, candidates=200_000)
    pair, centres = result.sel(row="a", column="b"), result["row_bin"].to_numpy()
    total = centres[:, None] + centres
    np.testing.assert_allclose(pair["optical_depth"], (1 - total).clip(0), atol=0.04)
    assert (pair["least_implausibility"] >= 3 * (total - 0.1)).all() and (
        pair["least_implausibility"] < 3 * total
    ).all()
    assert result["row"][-1] == "idle" and result["default_position"].sel(row="b") == pytest.approx(0.25)
    np.testing.assert_allclose(result["nroy_density"].sel(row="c"), 3 * (1 - centres) ** 2, atol=0.1)


def test_stages_count_failed_runs_too():
    table = pd.DataFrame({"wave": [0, 0, 0, 0, 1], "y": [np.nan, 0.5, 2, 9, 2]})
    stages = {"first": "wave == 0", "ran": "and y == y", "alive": "and y > 1", "second": "wave == 1", "none": "y < 0"}
    result = em.count_runs(table, stages, {"name": ["y"], "lower": [0], "upper": [3]})
    assert result["runs"].to_numpy().tolist() == [4, 3, 2, 1, 0]
    assert result["within_limits"].to_numpy().tolist() == [2, 2, 1, 1, 0]


@pytest.mark.parametrize("value", [1.0, 99.0])
def test_results_are_saved_and_reported_with_names_as_text(runs, tmp_path, value):
    name = "<b>$z$"
    emulator, observed = fit_runs(runs.rename(columns={"z": name}), outputs=["y", name]), observe("y", value, 0.1)
    results = [
        em.projections(emulator, observed, candidates=2000),
        em.induced_constraints(emulator, observed, runs),
        em.rank_observations(emulator, name, runs),
        em.confusion(emulator, observed),
        em.count_runs(runs, {name: "a < 0.5"}),
    ]
    for i, result in enumerate(results):
        result.to_netcdf(tmp_path / f"{i}.nc")
    em.write_report(tmp_path / "page.html", *(xr.load_dataset(tmp_path / f"{i}.nc") for i in range(5)))
    page = (tmp_path / "page.html").read_text()
    assert page.count("<img") == 3 and "&lt;b&gt;" in page and "<b>" not in page
