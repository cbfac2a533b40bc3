"""Splitting by cells, in memory and from disk."""

import gc
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
from helpers.grid_data import many_cells, tidy_rows, yearly

import emulators as em
from emulators.data.grids import reading, streaming

NAMES = ["a", "b"], ["y"]


def scenarios():
    return pd.concat([many_cells(seed=i).assign(scenario=name) for i, name in enumerate(("low", "mid", "high"))])


def cells_of(data):
    return set(data.labels["cell"])


def ordered(rows):
    return rows[np.lexsort(rows.T)]


def streamed_rows(data, seed=0):
    return np.vstack([np.hstack([x, y]) for x, y, _ in data.stream.chunks(seed)])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_ROWS", 700)


def test_cells_are_whole_stratified_and_scenarios_held_out():
    data = em.read_grid(scenarios(), *NAMES)
    split = em.split_cells(data, validation=0.1, test=0.2, held_out_scenarios="mid")
    assert sum(len(cells_of(side)) for side in split) == len(set.union(*map(cells_of, split))) == 60
    counts = [tidy_rows(side).groupby("biome").cell.nunique().tolist() for side in split]
    assert counts == [[14, 21, 7], [2, 3, 1], [4, 6, 2]]
    assert [len(side) for side in split] == [42 * 60, 6 * 60, 12 * 90]
    assert "mid" not in {*split.train.labels["scenario"], *split.validation.labels["scenario"]}
    np.testing.assert_array_equal([split.train.space.lower, split.train.space.upper], split.train.extent)


def test_a_split_depends_on_the_seed_and_not_on_the_order_of_rows():
    tables = many_cells(), many_cells().sample(frac=1, random_state=0)
    first, shuffled = (em.split_cells(em.read_grid(table, *NAMES)) for table in tables)
    assert list(map(cells_of, first)) == list(map(cells_of, shuffled))
    assert cells_of(first.test) != cells_of(em.split_cells(em.read_grid(tables[0], *NAMES), seed=1).test)


def test_a_biome_of_one_cell_is_trained_on_and_a_given_space_is_kept():
    table = many_cells(6)
    data = em.read_grid(table, *NAMES, space=em.Space({"a": (0, 1), "b": (0, 2)}))
    for seed in range(10):
        split = em.split_cells(data, seed=seed)
        assert set(split.train.labels["biome"]) == set(table.biome) and split.train.space == data.space
        assert list(map(len, split)) == [120, 30, 30]


def test_a_split_column_is_honoured():
    table = many_cells().assign(split=lambda f: np.where(f.lat > 2, "Test", "train"))
    split = em.split_cells(em.read_grid(table, *NAMES), test=0.5)
    assert (split.test.labels["lat"] > 2).all() and list(map(len, split)) == [44 * 30, 6 * 30, 10 * 30]
    by_year = table.assign(split=np.where(table.year > 2010, "test", "train"))
    with pytest.raises(em.DataError, match="puts a cell in test and train"):
        em.split_cells(em.read_grid(by_year, *NAMES))
    assert len(em.split_cells(em.read_grid(by_year, *NAMES, split="")).test) == 180


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"validation": 0.5, "test": 0.5}, "less than 1"),
        ({"test": float("nan")}, "less than 1"),
        ({"held_out_scenarios": ["hihg"]}, "Did you mean 'high'"),
        ({"held_out_scenarios": "*"}, "leaves no scenario"),
    ],
)
def test_splits_that_cannot_be(options, cause):
    with pytest.raises(em.EmulatorError, match=cause):
        em.split_cells(em.read_grid(scenarios(), *NAMES), **options)


def on_disk(table, form, folder):
    if form == "parquet":
        table.to_parquet(folder / "rows.parquet", row_group_size=500)
        return folder / "rows.parquet"
    if form == "partitions":
        table.to_parquet(folder / "rows", partition_cols=["scenario"], index=False)
        return folder / "rows"
    if form == "long netcdf":
        table.reset_index(drop=True).astype({"biome": object, "scenario": object}).to_xarray().to_netcdf(
            folder / "rows.nc"
        )
        return folder / "rows.nc"
    grid = table.set_index(["scenario", "year", "lat", "lon"]).astype({"biome": object}).to_xarray()
    grid["biome"] = grid.biome.isel(scenario=0, year=0, drop=True)
    if form == "zarr":
        pytest.importorskip("zarr")
        grid.to_zarr(folder / "rows.zarr", consolidated=False)
        return folder / "rows.zarr"
    grid.to_netcdf(folder / "rows.nc")
    return folder / "rows.nc"


@pytest.mark.parametrize("form", ["parquet", "partitions", "long netcdf", "netcdf", "zarr"])
def test_a_stream_has_the_rows_that_memory_would(form, tmp_path):
    source, names = on_disk(scenarios(), form, tmp_path), (["a", "b", "year", "lat", "y_init"], ["y"])
    rule = {"held_out_scenarios": ["mid"], "seed": 3}
    data = em.split_cells(em.stream(source, *names, chunk_rows=600, sample_rows=100), **rule)
    truth = em.split_cells(em.read_grid(scenarios(), *names), **rule)
    np.testing.assert_array_equal(ordered(streamed_rows(data.train)), ordered(truth.train.to_frame().to_numpy()))
    assert data.train.space == truth.train.space and data.train.sampled_from == len(truth.train) > 20 * len(data.train)
    assert cells_of(data.validation) == cells_of(truth.validation) and cells_of(data.test) == cells_of(truth.test)
    for x, *_ in data.train.stream.chunks(0):
        assert len(x) < 600 and len(set(x[:, 2])) > 25 and len(set(x[:, 3])) == 6
    np.testing.assert_array_equal(streamed_rows(data.train), streamed_rows(data.train))
    assert (streamed_rows(data.train, 1) != streamed_rows(data.train)).any()


@pytest.mark.parametrize("keys", [[], ["lon", "lat", "year"]])
def test_a_stream_gets_the_same_checks(keys, tmp_path):
    table = many_cells(100)[[*keys, "a", "b", "y"]].assign(z=lambda f: f.a**2)
    table.loc[5, "a"], table.loc[700, "y"], table.loc[1500, "y"], table.loc[2000, "z"] = np.nan, np.inf, 1e9, -9999
    table.loc[2900] = table.loc[1]
    table.to_parquet(tmp_path / "rows.parquet")
    with pytest.warns(em.EmulatorWarning) as caught:
        data = em.stream(tmp_path / "rows.parquet", ["a", "b"], ["y", "z"], chunk_rows=500, validation=0.1)
    with pytest.warns(em.EmulatorWarning):
        truth = em.read(table, ["a", "b"], ["y", "z"])
    assert len(caught) == 1 and sorted(f.reason for f in data.findings) == sorted(f.reason for f in truth.findings)
    held = data.stream.validation
    assert 250 < len(held) < 350
    np.testing.assert_array_equal(
        *(
            ordered(np.nan_to_num(rows))
            for rows in (np.vstack([streamed_rows(data), held.to_frame()]), truth.to_frame())
        )
    )


def test_a_stream_keeps_a_shared_past_and_scenarios_in_other_formats(tmp_path):
    past = many_cells().query("year < 2000")
    runs = {name: pd.concat([past, many_cells(seed=i).query("year >= 2000")]) for i, name in enumerate("pqr", 1)}
    runs["p"].to_parquet(tmp_path / "p.parquet")
    data = em.stream({**runs, "p": tmp_path / "p.parquet"}, *NAMES, chunk_rows=600)
    train, truth = (em.split_cells(rows, held_out_scenarios="p").train for rows in (data, em.read_grid(runs, *NAMES)))
    np.testing.assert_array_equal(ordered(streamed_rows(train)), ordered(truth.to_frame().to_numpy()))
    assert set(train.labels["scenario"]) == {"historical", "q", "r"}
    assert max(len(x) for x, *_ in train.stream.chunks(0)) < 600


def test_a_stream_holds_little_in_memory_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_ROWS", 4000)
    monkeypatch.setattr(streaming, "MOST_HELD_BYTES", 200_000)
    table = many_cells(300, 500).drop(columns="biome")
    table.set_index(["year", "lat", "lon"]).to_xarray().to_netcdf(tmp_path / "rows.nc")
    peaks = []
    for _ in range(2):  # Either may also pay for an import, or for the growth of one of Python's own tables.
        tracemalloc.start()
        data = em.stream(tmp_path / "rows.nc", *NAMES, chunk_rows=4000, sample_rows=200, scratch=tmp_path / "scratch")
        rows = sum(len(x) for x, *_ in data.stream.chunks(0))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert rows == 150_000 and min(peaks) < table.memory_usage().sum() / 3
    del data
    gc.collect()
    assert not list((tmp_path / "scratch").iterdir())


def with_a_past(future, past=0):
    table = pd.concat(
        [many_cells(20, seed=past).query("year < 2010"), many_cells(20, seed=future).query("year >= 2010")]
    )
    return table.drop(columns="biome")


def trained_on(reader, runs, held_out):
    train = em.split_cells(reader(runs, *NAMES), held_out_scenarios=held_out).train
    return ordered(streamed_rows(train) if train.stream else np.hstack([train.x, train.y]))


@pytest.mark.parametrize("reader", [em.read_grid, partial(em.stream, chunk_rows=500)])
@pytest.mark.parametrize(
    "change", [lambda d: d.query("lon + lat > 0"), lambda d: d.assign(y=d.y + 1e-3 * (d.lon + d.lat == 0))]
)
def test_a_past_that_a_trained_scenario_has_stays_in_training_in_any_order(reader, change):
    runs = {"p": with_a_past(1), "q": with_a_past(2), "r": change(with_a_past(3))}
    expected = trained_on(reader, {"q": runs["q"], "r": runs["r"]}, ())
    assert len(expected) >= 16 * 40 - 10
    for order in ("pqr", "rqp"):
        np.testing.assert_array_equal(trained_on(reader, {name: runs[name] for name in order}, "p"), expected)


@pytest.mark.parametrize("reader", [em.read_grid, em.stream])
def test_a_past_that_only_held_out_scenarios_have_is_not_trained_on(reader):
    runs = {"a1": with_a_past(1), "a2": with_a_past(2), "b1": with_a_past(3, 9), "b2": with_a_past(4, 9)}
    expected = trained_on(reader, {name: runs[name] for name in ("b1", "b2")}, ())
    np.testing.assert_array_equal(trained_on(reader, runs, "a*"), expected)
    assert len(trained_on(reader, runs, list(runs))) == 16 * 2 * 20
    members = reader(runs, *NAMES).members
    assert len(set(members)) == len(members)
    with pytest.warns(em.EmulatorWarning, match="Every row of a1, again is also in another scenario"):
        reader({**runs, "again": runs["a1"]}, *NAMES)


def test_a_stream_keeps_the_hash_that_checkpoints_have_recorded():
    data = em.stream(yearly(), *NAMES, validation=0.1)
    assert data.hash == "2bfb27d312da3e5ee61f6e60bc1ac8ef21f2a521971ee6f63069fe34975a6896"


@pytest.mark.parametrize("reader", [em.read_grid, em.stream])
@pytest.mark.parametrize(("validation", "cells"), [(0, 60), (0.1, 54)])
def test_a_scenario_can_be_held_out_alone(reader, validation, cells):
    split = em.split_cells(reader(scenarios(), *NAMES), validation=validation, test=0, held_out_scenarios="mid")
    assert [len(side) for side in split] == [cells * 60, (60 - cells) * 60, 60 * 30]
    assert set(split.test.labels["scenario"]) == {"mid"} and len(cells_of(split.train)) == cells
    assert "mid" not in {*split.train.labels["scenario"], *split.validation.labels["scenario"]}


def test_a_stream_has_every_cell_that_no_split_keeps_out():
    table = many_cells()
    assert len(streamed_rows(em.stream(table, *NAMES))) == len(table)
    assert len(streamed_rows(em.stream(table, *NAMES, validation=0.2))) == 48 * 30
    sides = np.select([table.lat == 0, table.lat == 0.5], ["val", "test"], "train")
    data = em.stream(table.assign(split=sides), *NAMES)
    assert len(streamed_rows(data)) == 40 * 30 and (data.stream.validation.labels["lat"] == 0).all()


def test_a_stream_of_one_cell_is_divided_by_rows_and_a_split_may_not_leave_one():
    assert 20 < len(em.stream(many_cells(1, 400), *NAMES).stream.validation) < 60
    with pytest.raises(em.EmulatorError, match="several cells, or a share of validation rows"):
        em.stream(many_cells(1, 400), *NAMES, validation=0)
    with pytest.raises(em.DataError, match="leaves one cell to train on"):
        em.stream(many_cells(2), *NAMES, validation=0.5)


@pytest.mark.parametrize("reader", [em.read_grid, em.stream])
@pytest.mark.parametrize("years", [5, 0])
def test_cells_with_equal_values_are_no_repeats(reader, years):
    table = many_cells(20, max(1, years)).assign(a=lambda f: f.lat, b=1.0, y=lambda f: f.lat * f.lon)
    data = reader(table if years else table.drop(columns="year"), *NAMES)
    assert len(data) == len(table) and not data.findings and data.y.sum() == table.y.sum()
    assert repr(data) == f"Ensemble: {len(table)} {'cell-years' if years else 'cells'}, 2 inputs, 1 output."


def test_real_managements_share_their_climate_with_no_warning(real_data):
    folders = sorted((real_data / "lpj_management").glob("*_rcp[28]*"))
    runs = {folder.name: [folder / "cpool.out.gz", folder / "seasonality.out.gz"] for folder in folders}
    data = em.read_grid(runs, ["temp_mean", "prec"], ["VegC"])
    rows = pd.concat(
        pd.read_csv(cpool, sep=r"\s+").join(pd.read_csv(climate, sep=r"\s+")[["temp_mean", "prec"]])
        for cpool, climate in runs.values()
    )
    assert len(data) == len(rows.drop_duplicates(["Lon", "Lat", "Year", "temp_mean", "prec", "VegC"]))
    assert not data.findings
