"""`emulators predict` writes, a block of rows at a time, what `Emulator.predict` returns whole."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.common import inside

import emulators as em
from emulators.workflows import prediction_files
from emulators.workflows.prediction_files import write_predictions


@pytest.fixture(scope="module")
def mixed():
    """Synthetic: a masked map between two scalars, with one bare dimension and an auxiliary coordinate."""
    runs = inside(20).rename_axis("member").to_xarray()
    pattern = xr.DataArray([[1, 2, np.nan], [3, 4, 5]], {"lat": [0.0, 30], "area": ("x", [1.0, 2, 3])}, ("lat", "x"))
    heat = (runs["a"] * pattern + runs["b"]).assign_attrs(units="W m-2", standard_name="heat")
    runs = runs.assign({"=y": runs["a"] + runs["c"], "heat": heat, "z": 2 * runs["b"]})
    return em.fit(em.read(runs, list("abc"), ["=y", "heat", "z"]), "bayesian_ridge")


@pytest.mark.parametrize("ending", ["csv", "parquet", "nc"])
def test_blocks_join_up_and_are_warned_of_once(mixed, ending, tmp_path, monkeypatch):
    rows, path = inside(7).rename(index="r{}".format), tmp_path / f"p.{ending}"
    rows.iloc[[1, 6], 0], rows.iloc[[0, 4], 1] = np.nan, 9
    monkeypatch.setattr(prediction_files, "BLOCK_BYTES", 3 * 16 * 7)
    monkeypatch.setattr(prediction_files, "MOST_BLOCK_BYTES", 1)
    with pytest.warns(em.EmulatorWarning) as whole:
        expected = mixed.predict(rows)
    with pytest.warns(em.EmulatorWarning) as in_blocks:
        write_predictions(mixed, rows.to_numpy(), rows.index, path)
    assert [str(one.message) for one in in_blocks] == [str(one.message) for one in whole]
    if ending == "nc":
        stored = xr.load_dataset(path)
        for kind, part in expected._asdict().items():
            xr.testing.assert_allclose(stored[f"heat_{kind}"], part["heat"])
            np.testing.assert_allclose(stored[kind].sel(output=["=y", "z"]), part[["=y", "z"]].to_pandas())
        assert stored["heat_sd"].attrs == {"units": "W m-2", "standard_name": "heat standard_error"}
        assert stored["heat_mean"].attrs["ancillary_variables"] == "heat_sd" and "units" in stored.coords
    else:
        table = pd.read_csv(path).rename(columns=lambda name: name.lstrip("'")) if ending == "csv" else None
        table = pd.read_parquet(path) if table is None else table
        pd.testing.assert_frame_equal(table, expected.to_frame().reset_index())


@pytest.mark.parametrize("ending", ["csv", "nc"])
def test_the_result_is_never_held_whole(ending, tmp_path, monkeypatch):
    emulator = em.from_function(lambda x: x.expand(-1, 100), {"a": (0, 1)}, [f"y{i}" for i in range(100)])
    monkeypatch.setattr(prediction_files, "BLOCK_BYTES", 2**19)
    x, path = np.ones((10_000, 1)), tmp_path / f"p.{ending}"
    write_predictions(emulator, x[:1], pd.RangeIndex(1), path)  # This makes the imports.
    tracemalloc.start()
    write_predictions(emulator, x, pd.RangeIndex(len(x)), path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * 100 * len(x) / 4 < path.stat().st_size
