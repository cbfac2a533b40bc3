"""The one-at-a-time design, and the ranking from its runs, on synthetic functions with exact effects."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import emulators as em
from emulators.cli import main

SPACE = {
    "a": {"lower": 0, "upper": 4, "default": 1},
    "k[pft=3]": {"lower": 0.1, "upper": 10, "scale": "log"},
    "c": {"lower": 0, "upper": 1, "default": 0},
    "idle": (2, 3),
    "held": (5, 5),
}


def runs():
    design = em.make_design(SPACE, method="one_at_a_time")
    return design.assign(y=(design.a - 1) ** 2 - design["k[pft=3]"] + 0.5 * design.c)


def test_each_parameter_goes_to_its_ends():
    design = runs().drop(columns="y")
    assert design.loc["default"].tolist() == [1, 1, 0, 2.5, 5]
    moves = (design - design.loc["default"]).sum(axis=1).to_dict()
    wanted = {"a_min": -1, "a_max": 3, "k_pft_3_min": -0.9, "k_pft_3_max": 9, "c_max": 1}
    assert moves == pytest.approx({"default": 0, **wanted, "idle_min": -0.5, "idle_max": 0.5})


def test_constraints_and_categories():
    space = em.Space({"low": (0, 10), "high": (2, 12), "scheme": ["old", "new", "other"]}, ["low < high"])
    design = em.make_design(space, method="one_at_a_time")
    assert (design.low < design.high).all() and design.low["low_max"] == pytest.approx(7, abs=0.01)
    assert design.scheme.value_counts().to_dict() == {"new": 5, "old": 1, "other": 1}
    with pytest.raises(em.EmulatorError, match="only with others"):
        em.make_design(em.Space(dict.fromkeys("fgh", (0, 1)), ["f == g", "g == h"]), method="one_at_a_time")


@pytest.mark.parametrize("labelled", [True, False])
def test_other_fractions_make_up_for_the_one_that_moves(labelled):
    ranges = {"f": (0, 1, 0.5), "g": (0, 0.5, 0.3), "h": (0, 1, 0.2), "k": (0, 1, 0.5)}
    space = em.Space([em.Parameter(name, *own) for name, own in ranges.items()], "f + g + h == 1")
    design = em.make_design(space, method="one_at_a_time")
    wanted = {"f_min": [0, 0.5, 0.5], "f_max": [1, 0, 0], "g_min": [5 / 7, 0, 2 / 7], "h_min": [5 / 8, 3 / 8, 0]}
    np.testing.assert_allclose(design.loc[[*wanted], [*"fgh"]], [*wanted.values()], atol=1e-12)
    runs = design.eval("y = 10 * g + k").iloc[::-1].reset_index(drop=not labelled)
    ranking = em.rank_one_at_a_time(em.read(runs, outputs=["y"], space=space)).sel(output="y")
    assert ranking["effect"].to_series().to_dict() == pytest.approx({"f": 5, "g": 5, "h": 3.75, "k": 1})
    assert (ranking["runs"] == 2).all()


def test_without_defaults_the_default_run_is_a_median_or_an_allowed_centre():
    skewed = {"lower": 0, "upper": 90, "distribution": "lognormal(0, 0.5)"}
    space = em.Space({"a": skewed, "low": (0, 10), "upp": {"lower": 0, "upper": 10, "default": 2}}, "low < upp")
    design = em.make_design(space, method="one_at_a_time")
    assert design.loc["default"].tolist() == pytest.approx([1, 1, 2], abs=0.05) and space.allows(design).all()
    with pytest.raises(em.EmulatorError, match="default run breaks"):
        em.make_design(em.Space([em.Parameter(name, 0, 1, 0.5) for name in "ab"], "a < b"), method="one_at_a_time")


def test_effects_are_ranges_whatever_the_order_of_the_runs():
    ranking = em.rank_one_at_a_time(em.read(runs().sample(frac=1, random_state=0), list(SPACE), ["y"])).sel(output="y")
    assert ranking["input"].values.tolist() == ["k[pft=3]", "a", "c", "idle", "held"]
    np.testing.assert_allclose(ranking["effect"], [9.9, 9, 0.5, 0, np.nan])
    np.testing.assert_allclose(ranking["low"], [0.9, 1, np.nan, 0, np.nan])
    np.testing.assert_allclose(ranking["high"], [-9, 9, 0.5, 0, np.nan])
    np.testing.assert_array_equal(ranking["rank"], [1, 2, 3, 4, np.nan])


def test_a_parameter_that_dwarfs_the_rest_leads_and_a_failed_run_is_named():
    names = [f"p{i}" for i in range(12)]
    design = em.make_design(dict.fromkeys(names, (0, 2)), method="one_at_a_time")
    table = design.assign(y=design @ np.arange(12.0) + 1e9 * (design.p0 > 1))
    table.loc["p5_max", "y"] = np.nan
    with pytest.warns(em.EmulatorWarning, match="Left out"):
        data = em.read(table, names, ["y"])
    with pytest.warns(em.EmulatorWarning, match="A run of p5 failed"):
        effect = em.rank_one_at_a_time(data)["effect"].sel(output="y")
    assert effect["input"][0] == "p0" and effect.sel(input=["p5", "p6"]).values.tolist() == [5, 12]


def test_a_pattern_that_cancels_in_the_mean_still_counts():
    design = em.make_design({"a": (-1, 1), "b": (-1, 1)}, method="one_at_a_time").to_xarray()
    pattern = xr.DataArray([1.0, -2], {"lat": [0, 60]})
    data = em.read(design.assign(y=design.a * pattern + design.b), ["a", "b"], ["y"], weights="area")
    ranking = em.rank_one_at_a_time(data).sel(output="y", input="a")
    assert ranking["effect"] == pytest.approx(np.sqrt(8)) and ranking["high"] == pytest.approx(0, abs=1e-12)


def test_another_design_is_refused():
    table = em.make_design({"a": (0, 1), "b": (0, 1)}, 8).eval("y = a + b")
    with pytest.raises(em.DataError, match="not one-at-a-time runs"):
        em.rank_one_at_a_time(em.read(table, ["a", "b"], ["y"]))


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "space.csv").write_text("name,lower,upper,default\na,0,4,1\nb,0,1,0.5\n")
    main(["design", "space=space.csv", "method=one_at_a_time", "out=oat"])
    pd.read_csv("oat/design.csv").eval("y = a + 10 * b")[["member", "y"]].to_csv("results.csv", index=False)
    main(["rank", "data.path=[oat/design.csv,results.csv]", "data.space=space.csv", "data.outputs=[y]"])
    assert pd.read_csv("ranking.csv")[["input", "effect", "rank"]].values.tolist() == [["b", 10, 1], ["a", 4, 2]]
