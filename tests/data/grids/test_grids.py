"""Reading and joining gridded sources."""

import gzip

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.grid_data import LAT, YEARS, as_table, dated, tidy_rows, write_out, yearly

import emulators as em
from emulators.data.grids import arrays, reading
from emulators.data.io.formats import read_table


def read(source, inputs=("a", "b"), outputs=("y",), **options):
    return em.read_grid(source, list(inputs), list(outputs), **options)


def saved(dataset, path, **options):
    dataset.to_netcdf(path, **options)
    return path


def gzipped(path):
    packed = path.with_name(f"{path.name}.gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    return packed


def land_points(dataset):
    points = dataset.stack(land=["lat", "lon"]).reset_index("land").dropna("land").transpose("land", "year")
    return points.rename(lat="latitude", lon="longitude")


def curvilinear(dataset):
    lat, lon = (axis.to_numpy() for axis in xr.broadcast(dataset.lat, dataset.lon))
    bare = dataset.drop_vars(["lat", "lon"]).rename(lat="j", lon="i")
    return bare.assign_coords(
        p=(("j", "i"), lat, {"units": "degrees_north"}), q=(("j", "i"), lon, {"units": "degrees_east"})
    )


def in_float32(dataset):
    return dataset.assign_coords(lat=dataset.lat.astype("f4"), lon=(dataset.lon % 360).astype("f4")).sortby("lon")


def counted_in(dataset, units, values):
    return dataset.rename(year="time").assign_coords(time=("time", values, {"units": units}))


def by_decade(dataset, folder):
    for name, years in {"early": slice(2), "late": slice(2, None)}.items():
        dated(dataset).isel(time=years).to_netcdf(folder / f"part_{name}.nc")
    return folder / "part_*.nc"


def in_zarr(dataset, path):
    pytest.importorskip("zarr")
    dated(dataset).to_zarr(path, consolidated=False)
    return path


FORMS = {
    "dataset": lambda d, _: d,
    "frame": lambda d, _: d.to_dataframe().dropna().sample(frac=1, random_state=0),
    "out": lambda d, tmp: write_out(tmp / "run.out", as_table(d)),
    "gzip": lambda d, tmp: gzipped(write_out(tmp / "run.out", as_table(d))),
    "csv": lambda d, tmp: as_table(d).to_csv(tmp / "t.csv", sep=";", decimal=",") or tmp / "t.csv",
    "parquet": lambda d, tmp: as_table(in_float32(d)).to_parquet(tmp / "t.parquet") or tmp / "t.parquet",
    "long netcdf": lambda d, tmp: saved(as_table(d).to_xarray(), tmp / "t.nc"),
    "360_day": lambda d, tmp: saved(dated(d, "360_day"), tmp / "t.nc"),
    "netcdf 3": lambda d, tmp: saved(dated(d, "standard"), tmp / "t.nc", format="NETCDF3_CLASSIC"),
    "years since": lambda d, _: counted_in(d, "years since 1700-7-15", YEARS - 1700.0),
    "decimal years": lambda d, _: counted_in(d, "year", YEARS + 0.5),
    "float32, 0 to 360": lambda d, _: in_float32(d),
    "flipped": lambda d, _: d.isel(lat=slice(None, None, -1), year=slice(None, None, -1)).transpose("lon", ...),
    "one level": lambda d, _: d.expand_dims(height=[2.0]),
    "land points": lambda d, _: land_points(d),
    "curvilinear": lambda d, _: curvilinear(d),
    "several files": by_decade,
    "zarr": lambda d, tmp: in_zarr(d, tmp / "t.zarr"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows_alone_or_joined(form, tmp_path):
    truth = as_table(yearly()).sort_values(["lat", "lon", "year"], ignore_index=True)
    (tmp_path / "drivers").mkdir()
    drivers = FORMS[form](yearly()[["a", "b"]], tmp_path / "drivers")
    for source in (FORMS[form](yearly(), tmp_path), [drivers, as_table(yearly()[["y"]])]):
        rows = tidy_rows(read(source)).sort_values(["lat", "lon", "year"], ignore_index=True)
        pd.testing.assert_frame_equal(rows[truth.columns], truth, atol=1e-9, rtol=0)
        assert rows.cell.nunique() == 11 and set(rows.cell) == set(read(yearly()).labels["cell"])


def test_small_slabs_and_blocks_change_nothing(monkeypatch):
    whole = read([yearly()[["a", "b"]], land_points(yearly()[["y"]])])
    monkeypatch.setattr(arrays, "SLAB", 1)
    monkeypatch.setattr(reading, "BLOCK_ROWS", 13)
    assert read([yearly()[["a", "b"]], land_points(yearly()[["y"]])]).hash == whole.hash == read(yearly()).hash


def test_coordinates_printed_with_two_decimals_join_but_a_finer_grid_does_not(tmp_path):
    grid = yearly().assign_coords(lon=[10.125, 10.375, 10.625, 10.875])
    data = read([grid[["a", "b"]], write_out(tmp_path / "y.out", as_table(grid[["y"]]))])
    np.testing.assert_allclose(data.y[:, 0], data.x @ [2, -1], atol=1e-9)
    assert len(data) == 66
    fine = yearly().assign_coords(lon=np.arange(4) / 120)
    with pytest.raises(em.DataError, match="share no cell"):
        read([fine[["a", "b"]], fine[["y"]].assign_coords(lon=fine.lon + 1 / 240)])


def test_tables_of_cells_and_of_years_broadcast_into_each_scenario(tmp_path):
    soil = as_table(yearly().isel(year=0))[["lon", "lat"]].assign(clay=lambda f: f.lon + f.lat, biome="NA")
    co2 = pd.DataFrame({"year": np.arange(1990, 2010), "ssp126": 400.0, "ssp585": 400.0, "ssp119": 400.0})
    co2.loc[co2.year > 2002, "ssp585"] = 500
    co2.to_csv(tmp_path / "co2_ssp.csv", index=False)
    soil.to_csv(tmp_path / "soil.csv", index=False)
    future = slice(2003, None)
    runs = {"past": yearly().sel(year=slice(2002)), "SSP1-2.6": yearly(1).sel(year=future)}
    runs["ssp585"] = in_float32(yearly(2).sel(year=future))
    rows = tidy_rows(read([runs, tmp_path / "soil.csv", tmp_path / "co2_ssp.csv"], ["a", "clay", "co2"]))
    assert rows.groupby("scenario").co2.agg(set).to_dict() == {"past": {400}, "SSP1-2.6": {400}, "ssp585": {500}}
    np.testing.assert_allclose(rows.clay, rows.lon + rows.lat)
    assert len(rows) == 99 and rows.cell.nunique() == 11 and set(rows.biome) == {"NA"}
    # Where the scenarios differ, no column is picked by guess.
    with pytest.warns(em.EmulatorWarning, match="33 cell-years, missing an input"):
        read([yearly(), tmp_path / "co2_ssp.csv"], ["a", "co2"])
    assert read([yearly(), co2], ["a", "co2"], rename={"ssp585": "co2"}).x[:, 1].max() == 500


def test_scenarios_may_be_a_mapping_a_column_or_a_dimension():
    runs = {"low": yearly(1), "high": yearly(2)}
    stacked = xr.concat(runs.values(), pd.Index(runs, name="scenario"))
    for source in (stacked, as_table(stacked)):
        pd.testing.assert_frame_equal(tidy_rows(read(source)), tidy_rows(read(runs)))


def test_a_past_that_the_scenarios_share_is_kept_once():
    runs = {name: yearly().where(yearly().year < 2003, yearly(seed)) for seed, name in enumerate(("low", "high"), 1)}
    years = tidy_rows(read(runs)).groupby("scenario").year.agg(["min", "max", "size"])
    assert years.T.to_dict("list") == {
        "historical": [2000, 2002, 33],
        "low": [2003, 2005, 33],
        "high": [2003, 2005, 33],
    }


def test_a_name_in_two_files_needs_the_stem(tmp_path):
    table = as_table(yearly())
    files = [
        write_out(tmp_path / "cpool_run1.out", table.drop(columns="b").rename(columns={"y": "Total"})),
        write_out(tmp_path / "anpp_run1.out", table.drop(columns=["a", "y"]).assign(Total=table.b + 1)),
    ]
    with pytest.raises(em.DataError, match=r"Write one of: cpool_run1\.Total, anpp_run1\.Total"):
        read(files, outputs=["Total"])
    data = read(files, outputs=["cpool_run1.Total", "NPP"], rename={"anpp.Total": "NPP"})
    np.testing.assert_allclose(data.y, data.x @ [[2, 0], [-1, 1]] + [0, 1], atol=1e-9)
    assert read(files, outputs=["*"]).outputs == ["cpool_run1.Total", "anpp_run1.Total"]


def test_rows_that_do_not_join_are_counted_on_both_sides():
    table = as_table(yearly())
    drivers, targets = table.drop(columns="y").iloc[:-20], table.drop(columns=["a", "b"]).iloc[3:]
    with pytest.warns(em.EmulatorWarning) as caught:
        data = read([drivers, targets])
    assert len(caught) == 1 and len(data) == 43
    assert "20 cell-years, with no row in table 1" in str(caught[0].message)
    assert "3 cell-years, in table 1 but not in table 2: (-0.7, -10.1) 2000" in str(caught[0].message)
    with pytest.warns(em.EmulatorWarning, match="Left out 6 cell-years, in dataset 1 but not in table 2"):
        read(
            [
                yearly()[["a", "b"]],
                table.drop(columns=["a", "b"]).query(
                    "year > 2000 and lon > -0.5 and lat < -9.1 or year > 2000 and lon == 0.8"
                ),
            ]
        )


def test_forcing_where_there_are_never_outputs_is_sea():
    targets = as_table(yearly()).drop(columns=["a", "b"]).query("lon > 0")
    assert len(read([targets, yearly()[["a", "b"]]])) == 30
    with pytest.warns(em.EmulatorWarning, match="36 cell-years, in dataset 2 but not in table 1"):
        read([targets, yearly()[["a", "b"]]], ["a"], ["y", "b"])


def test_a_row_that_starts_with_a_spreadsheet_error_is_no_comment(tmp_path):
    (tmp_path / "runs.csv").write_text("y,a\n1,0.1\n# a remark\n#DIV/0!,0.2\n3,0.3\n")
    assert read_table(tmp_path / "runs.csv").text("y") == ["1", "#DIV/0!", "3"]


def test_sea_is_no_loss_but_a_gap_is():
    grid = yearly()
    grid.y[1:3, 1, 1] = np.nan
    with pytest.warns(em.EmulatorWarning, match=r"Left out 2 cell-years, with no values.*\(-0.2, -9.6\)"):
        assert len(read(grid)) == 64


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d.assign_coords(year=d.year - 100), "its years are 2000 to 2005.* 1900 to 1905"),
        (lambda d: d.assign_coords(lon=d.lon + 0.25), "share no cell.*0.25° apart"),
        (lambda d: d.rename(lon="lat", lat="lon"), "wrong way round"),
        (lambda d: d.assign_coords(lat=LAT * 1e5), "in degrees"),
        (lambda d: d.assign_coords(year=[2000] * 6), "same time more than once"),
        (lambda d: d.assign_coords(lon=[1, 1, 2, 3]), "more than once"),
        (lambda d: d.expand_dims(pft=3), "add up over pft"),
        (lambda d: counted_in(d, "", np.arange(6)), "Cannot tell the years"),
        (lambda d: d.drop_vars(["lon", "lat", "year"]), "no longitude and latitude"),
        (lambda d: pd.concat([as_table(d), as_table(d).iloc[:1]]), r"more than one row for \(-0.7, -10.1\) 2000"),
        (lambda d: as_table(d).assign(year=np.nan), "not a year"),
        (lambda d: as_table(d).assign(lat=200), "no place"),
        (lambda d: as_table(d).iloc[:0], "no rows"),
        (lambda d: as_table(d).astype({"a": object}).assign(a=lambda t: ["x", *t["a"][1:]]), "not a number"),
        (lambda d: as_table(d).assign(cell=range(66)).drop(columns=["lon", "lat"]), "only gives their lon and lat"),
        (lambda d: d.rename(a="aa"), "no column 'a'. Did you mean 'aa'"),
        (lambda d: "absent.out", "Cannot read absent.out"),
        (lambda d: "absent.parquet", "Cannot read absent.parquet: No such file"),
        (lambda d: d.sel(lat=slice(0, -20)), "nothing along lat"),
        (lambda d: 3, "Expected a path"),
    ],
)
def test_drivers_that_cannot_be_joined_are_refused_with_the_cause(change, cause):
    with pytest.raises(em.DataError, match=cause):
        read([change(yearly()[["a", "b"]]), yearly()[["y"]]])


def test_units_must_agree_between_scenarios():
    def stating(units, seed):
        grid = yearly(seed)
        return grid.assign(y=grid.y.assign_attrs(units=units))

    assert read({"p": stating("kg m-2", 0), "q": stating("kg/m^2", 1)}).units == {"y": "kg m-2"}
    with pytest.raises(em.DataError, match="'y' is in 'g m-2' in dataset 1 of q, but in 'kg m-2'"):
        read({"p": stating("kg m-2", 0), "q": stating("g m-2", 1)})


def test_named_cells_coded_biomes_and_conditions():
    points = land_points(yearly()).drop_vars(["latitude", "longitude"]).rename(land="site")
    points = points.assign_coords(site=[f"{i:03d}" for i in range(11)])
    points["biome"] = "site", np.arange(11) % 2 + 1, {"flag_values": [1, 2], "flag_meanings": "wet dry"}
    targets = as_table(points[["y"]]).iloc[::-1]
    data = read([points.drop_vars("y"), targets], where="biome == 'dry' and year >= 2004")
    assert len(data) == 10 and data.filtered == 56 and "lon" not in data.labels and "001 2004" in data.members
    np.testing.assert_allclose(data.y[:, 0], data.x @ [2, -1], atol=1e-9)
    with pytest.raises(em.DataError, match="meets the condition"):
        read(points, where="year > 3000")
    with pytest.raises(em.DataError, match="Did you mean 'year'"):
        read(points, where="yaer > 2000")


def test_a_scenario_with_no_values_or_no_years_is_refused():
    with pytest.raises(em.DataError, match="No row of dataset 1 of q has any values"):
        read({"p": yearly(), "q": yearly() * np.nan})
    with pytest.raises(em.DataError, match="has years"):
        read({"p": yearly(), "q": yearly(1).isel(year=0, drop=True)})


def test_outputs_of_a_parallel_run_joined_end_to_end(tmp_path):
    table = as_table(yearly())
    text = "".join(write_out(tmp_path / "part", part).read_text() for part in (table[:30], table[30:]))
    (tmp_path / "all.out").write_text(text)
    assert read(tmp_path / "all.out").hash == read(table).hash
    (tmp_path / "cut.out").write_text(text[:-15])
    with pytest.raises(em.DataError, match="fewer than 6 values"):
        read(tmp_path / "cut.out")


def test_real_lpj_guess_files(real_data):
    folder = real_data / "lpj_guess"
    files = [folder / name for name in ("cpool.out", "anpp.out", "co2_ssp_1850_2100.csv")]
    data = read(files, ["co2", "vegc_init", "lon", "lat"], ["VegC", "cpool.Total", "anpp.Total"])
    pools, npp = (pd.read_csv(path, sep=r"\s+") for path in files[:2])
    truth = pools.merge(npp, on=["Lon", "Lat", "Year"]).merge(pd.read_csv(files[2]), left_on="Year", right_on="year")
    truth["start"] = truth.groupby(["Lon", "Lat"]).VegC.transform("first")
    assert len(data) == 165 * 114
    np.testing.assert_array_equal(data.x, truth[["ssp245", "start", "Lon", "Lat"]])
    np.testing.assert_array_equal(data.y, truth[["VegC", "Total_x", "Total_y"]])


def test_real_monthly_file(real_data):
    path = real_data / "lpj_guess" / "mlai.out.gz"
    data, months = read(path, ["lon", "lat", "year"], ["mlai", "mlai_max", "Jul"]), pd.read_csv(path, sep=r"\s+")
    days = pd.period_range("2001-01", periods=12, freq="M").days_in_month
    values = months.iloc[:, 3:].to_numpy()
    np.testing.assert_allclose(data.y.T, [values @ days / 365, values.max(axis=1), months.Jul])


def test_real_cells_keep_the_papers_split(real_data):
    path = real_data / "lpj_guess" / "forest_cells.csv"
    with pytest.warns(em.EmulatorWarning, match="47 cells, missing an input"):
        data = read(path, ["temp:sun", "cVeg_init"], ["*_final"])
    table = pd.read_csv(path).dropna(subset=data.inputs)
    assert "year" not in data.labels and len(set(data.labels["biome"])) == 8
    for side, word in zip(em.split_cells(data), ("training", "val", "test"), strict=True):
        np.testing.assert_array_equal(side.y, table.loc[table.split == word, data.outputs])
