"""Synthetic run files. Each variable is linear in its true position, so every mean has an exact value."""

import netCDF4
import numpy as np
import pandas as pd

NX, NY, NZ = 8, 7, 4


def value(a, b, t, z, y, x):
    return a * t + b * z + 0.5 * y + 0.25 * x


def design(n=6):
    a, b = np.random.default_rng(0).uniform(1, 2, (2, n))
    return pd.DataFrame({"member": [f"run{i + 1:04d}" for i in range(n)], "a": a, "b": b})


def write_wrf(path, a, b, steps=5, form="NETCDF3_64BIT_OFFSET", year=2015, north=46.0, units="m s-1", first=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with netCDF4.Dataset(path, "w", format=form) as file:
        file.TITLE = "Synthetic, in the layout of WRF"
        sizes = {"west_east": NX, "south_north": NY, "bottom_top": NZ}
        at = {dim: np.arange(size) for dim, size in sizes.items()}
        at |= {f"{dim}_stag": np.arange(size + 1) - 0.5 for dim, size in sizes.items()}
        at["soil_layers_stag"] = np.arange(2)
        for dim, size in {"Time": None, "DateStrLen": 19, **{dim: len(one) for dim, one in at.items()}}.items():
            file.createDimension(dim, size)
        times = file.createVariable("Times", "S1", ("Time", "DateStrLen"))
        for t in range(steps):
            times[t] = np.frombuffer(f"{year:04d}-03-20_{first + t:02d}:00:00".encode(), "S1")
        y, x = np.meshgrid(at["south_north"], at["west_east"], indexing="ij")
        flat = {"XLAT": north + 0.1 * y + 0.01 * x, "XLONG": 10 + 0.1 * x, "LANDMASK": y >= 4}
        for name, values in flat.items():
            file.createVariable(name, "f4", ("Time", "south_north", "west_east"))[:steps] = np.tile(
                values, (steps, 1, 1)
            )
        for name, dims in {
            "T2": ("south_north", "west_east"),
            "TSLB": ("soil_layers_stag", "south_north", "west_east"),
            "U": ("bottom_top", "south_north", "west_east_stag"),
            "W": ("bottom_top_stag", "south_north", "west_east"),
            "V": ("bottom_top", "south_north_stag", "west_east"),
        }.items():
            variable = file.createVariable(name, "f4", ("Time", *dims))
            variable.units = "K" if name[0] == "T" else units
            t, *rest = np.meshgrid(first + np.arange(steps), *(at[dim] for dim in dims), indexing="ij")
            variable[:steps] = value(a, b, t, *[0] * (3 - len(dims)), *rest)


def write_runs(folder, table, name="runs/{member}/wrfout_d01_2015-03-20_00:00:00", **options):
    paths = [folder / name.format(member=row.member, number=i) for i, row in enumerate(table.itertuples(), 1)]
    for path, row in zip(paths, table.itertuples(), strict=True):
        write_wrf(path, row.a, row.b, **options)
    return paths
