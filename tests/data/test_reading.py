import numpy as np
import pandas as pd
import pytest
from helpers.common import make_runs
from hypothesis import given, strategies as st

import emulators as em
from emulators.data.checks import is_blow_up
from emulators.data.names import select

INPUTS, OUTPUTS = ["a", "b", "c"], ["y", "z"]


def test_patterns_ranges_and_exclusions():
    names = ["k_1", "k_2", "a:b", "q[1]", "y", "y_anom"]
    assert select(["y", "k_*"], names, "column") == ["y", "k_1", "k_2"]
    assert select(["k_2:q[1]", "!a:b"], names, "column") == ["k_2", "q[1]"]
    assert select("!*_*", names, "column") == ["a:b", "q[1]", "y"]


def test_output_patterns_pass_over_inputs_and_key(runs):
    assert em.read(runs.assign(member=range(60)), INPUTS, "*").outputs == OUTPUTS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["yy"]}, "Did you mean 'y'"),
        ({"outputs": ["a"]}, "both an input and an output"),
        ({"outputs": "c:y"}, "both an input and an output"),
        ({"inputs": ["a", "y*"], "outputs": ["z", "y*"]}, "both an input and an output"),
        ({"inputs": 3}, "Name the inputs"),
        ({"outputs": [False]}, "YAML reads NO"),
        ({"outputs": None}, "Name the outputs"),
        ({"key": "nobody"}, "no column 'nobody'"),
        ({"where": "aa > 1"}, "Did you mean 'a'"),
        ({"where": "a > 5"}, "No row"),
        ({"where": "a = 1"}, "Cannot understand"),
        ({"where": "a.to_csv('x')"}, "Cannot understand"),
        ({"where": "a + 1"}, "not true or false"),
        ({"space": {"a": (0, 1)}}, "no parameter 'b'"),
    ],
)
def test_bad_request_is_explained(runs, options, message):
    with pytest.raises(em.DataError, match=message):
        em.read(runs, **({"inputs": INPUTS, "outputs": OUTPUTS} | options))


def test_condition_on_numbers_and_text(runs):
    runs["my site"] = ["NA", "EU"] * 30
    data = em.read(runs, INPUTS, OUTPUTS, where="a > 0.5 and `my site` == 'NA'")
    expected = runs[(runs.a > 0.5) & (runs["my site"] == "NA")]
    np.testing.assert_array_equal(data.x, expected[INPUTS])
    assert data.filtered == 60 - len(expected)


def test_files_are_joined_by_key_not_position(tmp_path, runs):
    runs[INPUTS].assign(case=[f"{i:03d}" for i in range(60)]).to_csv(tmp_path / "in.csv", index=False)
    runs[OUTPUTS].assign(case=range(60)).drop(7).sample(frac=1, random_state=0).to_parquet(tmp_path / "out.parquet")
    with pytest.warns(em.EmulatorWarning, match="1 run, failed"):
        data = em.read([tmp_path / "in.csv", tmp_path / "out.parquet"], INPUTS, OUTPUTS, key="case")
    np.testing.assert_array_equal(data.to_frame(), runs.drop(7))
    assert data.left_out["member"].tolist() == ["007"]


def test_a_saved_index_is_no_key(tmp_path, runs):
    paths = [tmp_path / "in.csv", tmp_path / "out.csv"]
    runs[INPUTS].to_csv(paths[0])
    runs[OUTPUTS].drop(3).reset_index(drop=True).to_csv(paths[1])
    with pytest.raises(em.DataError, match="row positions"):
        em.read(paths, INPUTS, OUTPUTS)


@pytest.mark.parametrize("second", [20, 25])
def test_files_of_further_runs_are_stacked(runs, second):
    runs["run"] = range(60)
    assert em.read([runs[:25], runs[second:]], INPUTS, OUTPUTS).hash == em.read(runs, INPUTS, OUTPUTS).hash


def test_unused_headings_are_named():
    with pytest.warns(em.EmulatorWarning, match="Ignored model_error"):
        em.Observations.read({"name": ["y"], "value": [1], "sd": [1], "model_error": [2]})


def test_doubtful_joins_are_refused(runs):
    left = runs[INPUTS].assign(member=range(60))
    for right, message in [
        (runs[OUTPUTS], "key="),
        (runs[OUTPUTS].rename_axis("member").to_xarray().drop_vars("member"), "row positions"),
        (runs[OUTPUTS].assign(member=1), "repeat"),
        (runs[OUTPUTS].assign(member=range(100, 160)), "no member in common"),
        (runs[OUTPUTS].assign(member=range(60), a=0.0), "different values of a"),
    ]:
        with pytest.raises(em.DataError, match=message):
            em.read([left, right], INPUTS, OUTPUTS)


@pytest.mark.parametrize(("gain", "shift"), [(1, 0), (1e-9, 0), (1, 1e6)])
def test_faulty_runs_are_left_out_and_listed(runs, gain, shift):
    runs.loc[4, "y"], runs.loc[5, "z"] = 1e6, -3e6
    runs[OUTPUTS] = runs[OUTPUTS] * gain + shift
    runs.loc[0, OUTPUTS] = np.nan
    runs.loc[1, OUTPUTS] = -9999, 9.97e36
    runs.loc[2, "a"], runs.loc[3, "z"], runs.loc[6, "y"] = np.nan, np.inf, -9999
    with pytest.warns(em.EmulatorWarning) as caught:
        data = em.read(runs, INPUTS, OUTPUTS)
    assert len(caught) == 1
    assert dict(data.left_out[["member", "reason"]].to_numpy()) == {
        "0": "failed, with no output",
        "1": "failed, with only fill values",
        "2": "missing an input",
        **dict.fromkeys("345", "blown up"),
    }
    assert data.members[0] == "6"
    np.testing.assert_array_equal(data.y[0], [np.nan, runs.z[6]])


def test_extremes_can_be_kept(runs):
    runs.loc[4, "y"] = 1e6
    assert len(em.read(runs, INPUTS, OUTPUTS, keep_extremes=True)) == 60


def test_a_code_inside_the_honest_range_is_a_value(runs):
    runs["y"] = np.linspace(-2000, 0, 60)
    runs.loc[3, "y"] = -999
    assert em.read(runs, INPUTS, OUTPUTS).y[3, 0] == -999
    runs["y"] = np.linspace(-98, 0, 60)
    runs.loc[3, ["y", "z"]] = -99
    with pytest.warns(em.EmulatorWarning, match="z = -99"):
        np.testing.assert_array_equal(em.read(runs, INPUTS, OUTPUTS).y[3], [-99, np.nan])


HONEST = {
    "normal": lambda rng, n: rng.normal(size=n),
    "lognormal": lambda rng, n: rng.lognormal(0, 2, n),
    "negative skew": lambda rng, n: -rng.lognormal(0, 2, n),
    "mostly zero": lambda rng, n: np.maximum(0, rng.normal(-1, 1, n)) ** 2,
    "mostly collapsed": lambda rng, n: np.where(
        rng.random(n) < 0.8, 10 ** rng.uniform(-14, -3, n), rng.uniform(10, 90, n)
    ),
}


@pytest.mark.parametrize("shape", HONEST)
def test_honest_skew_stays_in(shape):
    dropped = sum(is_blow_up(HONEST[shape](np.random.default_rng(seed), 300)).sum() for seed in range(20))
    assert dropped == 0


@given(st.integers(8, 400), st.floats(0, 0.2), st.sampled_from([-1, 1]), st.integers(0, 99))
def test_blow_ups_are_found_however_many(n, share, sign, seed):
    rng = np.random.default_rng(seed)
    values, blown = rng.normal(size=n), np.arange(n) < max(1, int(share * n))
    values[blown] = sign * 10 ** rng.uniform(6, 30, blown.sum())
    np.testing.assert_array_equal(is_blow_up(values), blown)


def test_repeats_are_named():
    runs = make_runs(20)
    runs = pd.concat([runs, runs.iloc[[2, 5]]], ignore_index=True)
    runs.loc[21, "y"] += 0.1
    with pytest.warns(em.EmulatorWarning, match=r"exact repeat: 20 \(of 2\).*\n.*conflicting outputs: 21 \(of 5\)"):
        assert len(em.read(runs, INPUTS, OUTPUTS)) == 21


def test_runs_that_share_a_name_are_kept_and_named(tmp_path):
    runs = make_runs(20).assign(member=[f"r{i % 18}" for i in range(20)], wave=[0] * 18 + [1] * 2)
    with pytest.warns(em.EmulatorWarning, match="Kept 2 runs, with the name of an earlier run: r0, r1"):
        assert len(em.read(runs, INPUTS, OUTPUTS)) == 20
    assert not em.read(runs, INPUTS, OUTPUTS, where="wave == 0").findings
    pd.concat([make_runs(10), make_runs(10, seed=1)]).to_csv(tmp_path / "stacked.csv")
    assert not em.read(tmp_path / "stacked.csv", INPUTS, OUTPUTS).findings


def test_space_round_trips_through_a_file(tmp_path):
    space = em.Space(
        {
            "NA": {"lower": 0.1, "upper": 10, "scale": "log", "default": 1, "units": "m", "group": "soil"},
            "flag": {"lower": 0, "upper": 1, "scale": "switch"},
            "b": (2, 5),
        }
    )
    space.to_frame().rename(columns=str.title).to_csv(tmp_path / "space.csv", index=False)
    assert em.Space.read(tmp_path / "space.csv") == space
    assert space.groups == {"soil": ["NA"]}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ((1, 0), "above its upper"),
        ((0, np.nan), "finite"),
        ((0, 0.5, 1), r"needs \(lower, upper\)"),
        (3, r"needs \(lower, upper\)"),
        ({"lower": 0, "upper": 1, "scale": "log"}, "above zero"),
        ({"lower": 0, "upper": 1, "scale": "logg"}, "Did you mean 'log'"),
        ({"lower": 0, "upper": 0.5, "scale": "switch"}, "whole numbers"),
    ],
)
def test_bad_parameter_is_explained(spec, message):
    with pytest.raises(em.DataError, match=message):
        em.Space({"a": spec})


def test_limits_become_a_midpoint_and_a_quarter_of_the_range():
    observations = em.Observations.read({"name": ["y"], "lower": [35], "upper": [80], "discrepancy": [2]})
    assert (observations.value[0], observations.sd[0], observations.variance[0]) == (
        57.5,
        11.25,
        11.25**2 + 4,
    )


@pytest.mark.parametrize("missing", [np.nan, -9999])
def test_observation_without_a_value_is_skipped_and_counted(missing):
    with pytest.warns(em.EmulatorWarning, match="1 observation with no value: z"):
        observations = em.Observations.read({"name": ["y", "z"], "value": [1, missing], "sd": [1, 1]})
    assert (observations.names, observations.skipped) == (["y"], ["z"])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"value": 1}, "need columns"),
        ({"value": 1, "sd": -1}, "negative"),
        ({"value": 1, "sd": np.nan}, "has no sd"),
        ({"value": np.inf, "sd": 1}, "not finite"),
        ({"lower": 2, "upper": 1}, "lower limit below"),
        ({"lower": 2, "upper": np.nan}, "both limits"),
        ({"value": 1, "sd": 1, "discrepency": 1}, "Did you mean 'discrepancy'"),
        ({"value": 1, "sd": 1, "discrepancy_variance": 1}, "Did you mean 'discrepancy'"),
    ],
)
def test_bad_observation_is_explained(columns, message):
    with pytest.raises(em.DataError, match=message):
        em.Observations.read({"name": ["y"], **columns})
