"""Small synthetic grids, in the forms that users have them."""

import numpy as np
import pandas as pd
import xarray as xr

LAT, LON, YEARS = np.array([-10.1, -9.6, -9.1]), np.array([-0.7, -0.2, 0.3, 0.8]), np.arange(2000, 2006)
SEA = (0, 3)


def yearly(seed=0):
    """Drivers `a` and `b` and a target `y` over (year, lat, lon), with one cell of sea."""
    a, b = np.random.default_rng(seed).random((2, len(YEARS), len(LAT), len(LON))).round(3)
    a[:, *SEA] = b[:, *SEA] = np.nan
    dims = ("year", "lat", "lon")
    variables = {"a": (dims, a), "b": (dims, b), "y": (dims, (2 * a - b).round(3))}
    return xr.Dataset(variables, {"year": YEARS, "lat": LAT, "lon": LON})


def as_table(dataset):
    return dataset.to_dataframe().dropna().reset_index()


def dated(dataset, calendar="noleap"):
    time = xr.date_range("2000-01-01", periods=len(YEARS), freq="YS", calendar=calendar, use_cftime=True)
    return dataset.rename(year="time").assign_coords(time=time)


def write_out(path, frame):
    """As LPJ-GUESS does."""
    frame = frame.rename(columns={"lon": "Lon", "lat": "Lat", "year": "Year"})
    frame = frame[["Lon", "Lat", "Year", *frame.columns.drop(["Lon", "Lat", "Year"])]]
    np.savetxt(path, frame, "%9.2f%9.2f%8d" + "%9.3f" * (frame.shape[1] - 3), header=" ".join(frame), comments="")
    return path


def tidy_rows(data):
    """An ensemble's labels and values, in one order."""
    frame = data.to_frame().reset_index(drop=True).assign(**data.labels)
    return frame.sort_values([key for key in ("scenario", "cell", "year") if key in frame], ignore_index=True)


def many_cells(cells=60, years=30, seed=0):
    """A long table in three biomes of unequal size, sorted by cell."""
    random = np.random.default_rng(seed)
    cell, year = np.divmod(np.arange(cells * years), years)
    frame = pd.DataFrame({"lon": cell % 10 * 0.5, "lat": cell // 10 * 0.5, "year": 1990 + year})
    frame["biome"] = np.array(["taiga"] * 3 + ["savanna"] * 2 + ["tundra"])[cell % 6]
    frame["a"], frame["b"] = random.random((2, len(frame)))
    return frame.assign(y=2 * frame.a - frame.b)
