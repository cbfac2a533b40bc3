"""Synthetic observed series, their weather, and simulators of them."""

import numpy as np
import pandas as pd
import torch
import xarray as xr
from scipy import signal

SPACE = {"a": (-9, 9), "b": (-9, 9)}
OPTIONS = {"space": SPACE, "prior_sd": {"*": 1}, "starts": 1}


def lines(rows):
    """A simulator of two streams that are linear in a and b."""
    wave = torch.tensor(np.sin(rows["month"].to_numpy() * np.pi / 6))
    return lambda p: {"gpp": p["a"] + p["b"] * wave, "et": p["b"] - p["a"] * wave}


def months(count=120, correlation=0.0, seed=0):
    noise = np.random.default_rng(seed).normal(size=(2, count + 50))
    noise = 0.3 * signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise)[:, 50:]
    rows = pd.DataFrame({"year": np.arange(count) // 12, "month": np.arange(count) % 12 + 1})
    clean = lines(rows)({"a": 0.5, "b": -0.3})
    return rows.assign(gpp=clean["gpp"].numpy() + noise[0], et=clean["et"].numpy() + noise[1])


def profile(a, b):
    level = xr.DataArray(np.linspace(0.1, 1, 30), {"level": np.arange(30)})
    return np.exp(a * level + np.sin(5 * b * level)).rename("v")


def weather(sites=("cool", "warm"), years=4):
    """Synthetic sites whose years are all alike."""
    rows = pd.MultiIndex.from_product([sites, range(2001, 2001 + years), range(1, 13)], names=["site", "year", "month"])
    rows = rows.to_frame(index=False)
    season = -np.cos(rows["month"] * np.pi / 6)
    mean = 12 + 10 * rows["site"].map(list(sites).index) + 8 * season
    return rows.assign(tmin=mean - 4, tmax=mean + 4, rad=16 + 8 * season, precip=3 - season, co2=390, gpp=1.0, et=1.0)
