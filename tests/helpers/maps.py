"""A synthetic ensemble of maps of rank three, with a masked sea and one constant cell."""

import numpy as np
import xarray as xr

import emulators as em

INPUTS = ["a", "b", "c"]
LAT, LON = np.arange(-75.0, 90, 30), np.arange(0.0, 360, 45)
SEA = np.zeros((len(LAT), len(LON)), dtype=bool)
SEA[1:3, 1:4] = True


def true_maps(x):
    a, b, c = x.T[:, :, None, None]
    lat, lon = np.deg2rad(LAT)[:, None], np.deg2rad(LON)
    maps = 5 + 3 * np.sin(2 * a) * np.cos(lat) + 3 * b**2 * np.sin(lon) + 4 * c * np.sin(lat) * np.cos(lon)
    maps[:, -1, -1] = 7
    return np.where(SEA, np.nan, maps)


def make_maps(n=40, seed=0, noise=0.0):
    random = np.random.default_rng(seed)
    x = random.random((n, 3))
    heat = true_maps(x) + noise * random.normal(size=(n, *SEA.shape))
    return xr.Dataset(
        {
            **{name: ("member", column) for name, column in zip(INPUTS, x.T, strict=True)},
            "heat": (("member", "lat", "lon"), heat, {"units": "W m-2", "long_name": "a made-up flux"}),
            "total": ("member", x[:, 0] + x[:, 1] * x[:, 2]),
        },
        {"member": np.arange(n), "lat": ("lat", LAT, {"units": "degrees_north"}), "lon": LON},
    )


def observed_map(at=(0.4, 0.6, 0.5)):
    return xr.DataArray(true_maps(np.array([at]))[0], {"lat": LAT, "lon": LON}, name="heat")


def read_maps(source, outputs=("heat",), **options):
    return em.read(source, INPUTS, list(outputs), **options)


def fit_maps(source, outputs=("heat",), weights=None, **options):
    return em.fit(read_maps(source, outputs, weights=weights), **{"model": "gp"} | options)
