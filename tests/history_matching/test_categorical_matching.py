"""Designs, failures, matches, waves, calibrations and searches over a space with unordered categories."""

import numpy as np
import pytest
import xarray as xr
from helpers.schemes import SCHEMES, scheme_function

import emulators as em

SPACE = em.Space({"a": (0, 1), "scheme": {"categories": list(SCHEMES), "default": "medlyn"}, "b": (0, 1)})
OBSERVED = {"name": ["y"], "value": [4.5], "sd": [0.1]}
"""Only medlyn and jarvis can give this. Each does so over 15 % of the range of `a`."""


def simulated(table):
    return table.assign(y=4 * table["a"] + table["scheme"].map(SCHEMES))


def fitted(runs, space=SPACE):
    noise = np.random.default_rng(0).normal(0, 0.01, len(runs))
    return em.fit(em.read(runs.assign(y=runs["y"] + noise), SPACE.names, ["y"], space), "bayesian_ridge")


@pytest.fixture(scope="module")
def runs():
    return simulated(em.make_design(SPACE, 120))


@pytest.mark.parametrize("method", ["maximin", "latin_hypercube", "sobol", "lattice"])
def test_a_design_has_each_category_as_often(method):
    assert em.make_design(SPACE, 32, method)["scheme"].value_counts().to_dict() == dict.fromkeys(SCHEMES, 8)


def test_a_match_keeps_the_categories_that_can_meet_the_observation(tmp_path):
    emulator = scheme_function(SCHEMES)
    em.history_match(emulator, OBSERVED, 40_000, cutoff=3).to_netcdf(tmp_path / "match.nc")
    match = xr.load_dataset(tmp_path / "match.nc")
    assert match["nroy_fraction"].item() == pytest.approx(0.075, abs=0.003)
    for sets in (em.parameter_sets(match, 200), em.next_wave(emulator, OBSERVED, 20, cutoff=3)):
        assert set(sets["scheme"]) == {"medlyn", "jarvis"}
        assert (simulated(sets)["y"] - 4.5).abs().max() <= 0.3
    other = scheme_function(sorted(SCHEMES))
    assert abs(other.predict(match["points"]).mean["y"] - 4.5).max() <= 0.3
    held = em.history_match(emulator, OBSERVED, 20_000, cutoff=3, space={"scheme": ["jarvis"]})
    assert held["nroy_fraction"].item() == pytest.approx(0.15, abs=0.005)


def test_waves_line_their_categories_up_by_name(runs):
    first, later = fitted(runs), fitted(runs[runs["scheme"].isin(["medlyn", "leuning"])], None)
    sets = em.next_wave([first, later], OBSERVED, 30, cutoff=3)
    assert set(sets["scheme"]) == {"medlyn", "jarvis"}
    assert (simulated(sets)["y"] - 4.5).abs().max() <= 0.35


def test_a_failure_is_put_down_to_its_category(runs):
    runs = runs.assign(y=runs["y"].mask((runs["scheme"] == "ball_berry") & (runs["b"] > 0.4)))
    found = em.failure_analysis(runs, SPACE, ["y"])
    assert "scheme == 'ball_berry'" in found["rule"].item()
    assert runs.query(found["rule"].item())["y"].isna().all()
    chance = em.failure_probability(found, {"a": [0.5] * 4, "scheme": list(SCHEMES), "b": [0.9] * 4})
    assert (chance > 0.5).values.tolist() == [False, True, False, False]
    with pytest.warns(em.EmulatorWarning):
        emulator = fitted(runs, None)
    for failures in (found, None):
        sets = em.next_wave(emulator, {"name": ["y"], "value": [2], "sd": [0.1]}, 40, failures=failures)
        assert 0 < sets.query("scheme == 'ball_berry'")["b"].max() < 0.55


def test_a_study_proposes_and_records_words(tmp_path):
    study = em.Study.start(
        tmp_path / "study", SPACE, OBSERVED, model="gp", collapsed="scheme == 'leuning' and y < -1.9"
    )
    results = simulated(study.propose(40))
    with pytest.raises(em.DataError, match="then jarvis"):
        study.record(results.assign(scheme="jarvis"))
    study.record(results)
    study.match()
    with pytest.warns(em.EmulatorWarning, match="will not help much"):
        assert set(study.propose(10)["scheme"]) == {"medlyn", "jarvis"}
    em.write_report(tmp_path / "report.html", *study.results())


def test_a_calibration_holds_a_category(runs, tmp_path):
    emulator = fitted(runs)
    result = em.calibrate(emulator, OBSERVED, fixed={"scheme": "jarvis", "b": 0.5})
    assert result["mean"].sel(input="a").item() == pytest.approx(0.375, abs=0.01)
    assert set(em.parameter_sets(result, 10)["scheme"]) == {"jarvis"}
    assert em.project(emulator, OBSERVED, result=result)["y"].sel(stage="constrained").median() == pytest.approx(
        4.5, 0.01
    )
    em.write_report(tmp_path / "report.html", result)
    assert "scheme = jarvis" in (tmp_path / "report.html").read_text()
    with pytest.raises(em.EmulatorError, match=r"has categories.*fixed"):
        em.calibrate(fitted(runs, None), OBSERVED)


def test_a_projection_from_a_match_spans_its_categories(runs):
    match = em.history_match(fitted(runs), OBSERVED, 20_000)
    bands = em.project(fitted(runs, {"a": (0, 1), "scheme": sorted(SCHEMES), "b": (0, 1)}), OBSERVED, result=match)["y"]
    assert bands.sel(stage="constrained").median() == pytest.approx(4.5, abs=0.03)
    assert bands.sel(stage="prior").min() < 0


@pytest.mark.parametrize("method", ["gp", "asmo"])
def test_a_search_finds_the_best_category(method, tmp_path):
    def loss(x):
        return (x[0] - 0.3) ** 2 + (x[2] - 0.6) ** 2 + list(SCHEMES.values())[int(x[1])] / 10

    result = em.optimise(loss, SPACE, 36, method=method)
    assert result["best_value"].item() == pytest.approx(-0.2, abs=0.03)
    em.write_report(tmp_path / "report.html", result)
    assert "<td>leuning</td>" in (tmp_path / "report.html").read_text()


def test_runs_made_by_hand_have_words(tmp_path):
    with pytest.raises(em.Waiting) as waiting:
        em.optimise(None, SPACE, 12, folder=tmp_path)
    table = waiting.value.table
    assert em.record_runs(tmp_path, simulated(table)).new == len(table)
    with pytest.raises(em.Waiting):
        em.optimise(None, SPACE, 12, folder=tmp_path)
    with pytest.raises(em.EmulatorError, match="other settings"):
        em.optimise(
            None,
            {"a": (0, 1), "scheme": {"categories": sorted(SCHEMES), "default": "ball_berry"}, "b": (0, 1)},
            12,
            folder=tmp_path,
        )
