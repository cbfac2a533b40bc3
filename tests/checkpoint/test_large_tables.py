"""A checkpoint of a large table holds a sample of it. The tables are synthetic, and the limit is lowered."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.common import inside, make_runs

import emulators as em
from emulators.cli import main
from emulators.data.checks import MOST_LISTED
from emulators.data.folds import spread_sample

ROWS, SAMPLED = 300, 40


def read(frame):
    return em.read(frame, ["a", "b", "c"], ["y", "z"])


@pytest.fixture(scope="module")
def whole():
    labels = {"cell": np.arange(ROWS) // 3, "biome": np.array(["wet", "dry"] * (ROWS // 2), dtype=object)}
    return em.fit(replace(read(make_runs(ROWS, noise=0.02)), labels=labels), "gp")


@pytest.fixture
def sampled(whole, tmp_path, monkeypatch):
    for module in ("checkpoint.storage", "validation.cross_validation"):
        monkeypatch.setattr(f"emulators.{module}.LARGE_TABLE", ROWS - 1)
    monkeypatch.setattr("emulators.checkpoint.storage.SAMPLED_ROWS", SAMPLED)
    whole.save(tmp_path / "large.safetensors")
    return em.load(tmp_path / "large.safetensors")


def test_the_sample_keeps_the_ranges_labels_and_hash(whole, sampled):
    assert SAMPLED <= len(sampled.data) <= SAMPLED + 10
    assert (sampled.data.sampled_from, sampled.data.hash) == (ROWS, whole.data.hash)
    ours, all_rows = sampled.data.to_frame(), whole.data.to_frame()
    pd.testing.assert_frame_equal(ours, all_rows.loc[ours.index])
    pd.testing.assert_frame_equal(ours.agg(["min", "max"]), all_rows.agg(["min", "max"]))
    for name, values in whole.data.labels.items():
        np.testing.assert_array_equal(sampled.data.labels[name], values[ours.index.astype(int)])
    np.testing.assert_allclose(sampled.predict(inside(5)).to_frame(), whole.predict(inside(5)).to_frame())


def test_scores_are_those_of_all_the_rows(whole, sampled, tmp_path, capsys):
    kept, full = (one.validation["leave_one_out"] for one in (sampled, whole))
    assert kept.sizes["member"] == SAMPLED
    xr.testing.assert_equal(kept, full.sel(member=kept["member"]))
    sampled.save(tmp_path / "again.safetensors")
    assert em.load(tmp_path / "again.safetensors").data.hash == whole.data.hash
    main(["inspect", str(tmp_path / "again.safetensors")])
    assert f"{ROWS} rows" in capsys.readouterr().out


def test_a_sample_is_neither_refitted_nor_scored_as_the_whole(whole, sampled):
    with pytest.raises(em.EmulatorError, match=f"of its {ROWS} training rows"):
        em.k_fold(sampled)
    np.testing.assert_array_equal(em.leave_one_out(sampled)["rmse"], whole.validation["leave_one_out"]["rmse"])


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
def test_training_rows_cannot_pass_for_a_test(sampled):
    with pytest.raises(em.DataError, match="cannot tell which"):
        em.holdout(sampled, read(make_runs(ROWS, noise=0.02).astype("float32")))
    assert (em.holdout(sampled, read(make_runs(500, seed=3)))["runs"] == 500).all()


def test_other_cells_may_share_their_drivers(whole, sampled):
    twins = replace(whole.data, labels={"cell": whole.data.labels["cell"] + ROWS})
    assert (em.holdout(sampled, twins)["runs"] == ROWS).all()
    with pytest.raises(em.DataError, match="cannot tell which"):
        em.holdout(sampled, whole.data)


def test_findings_past_the_limit_are_counted():
    frame = make_runs(MOST_LISTED + 250)
    frame.loc[50:, "a"] = np.nan
    with pytest.warns(em.EmulatorWarning, match="Left out 1,200 runs"):
        data = read(frame)
    assert (len(data.findings), data.checks()["rows"].sum()) == (MOST_LISTED, 1200)


def test_a_sample_does_not_fall_in_with_the_period_of_a_table():
    rows = spread_sample(100 * 165, 100)
    assert (rows // 165 == np.arange(100)).all() and len(set(rows % 165)) > 60
