"""The published ensembles that several benchmarks share. They are read from the folder that EMULATORS_DATA names."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import emulators as em

DATA = Path(os.environ.get("EMULATORS_DATA", Path(__file__).parents[2] / "shared" / "data"))


def table(x, y):
    return em.read(pd.DataFrame(x).add_prefix("x").join(pd.DataFrame(y).add_prefix("y")), "x*", "y*")


def jules(outputs=("npp:c4PftFrac", "*_anom")):
    """751 runs, 32 inputs and 26 outputs (McNeall, Robertson and Wiltshire)."""
    options = {"space": DATA / "jules/parameters.csv", "where": "level1a == 1"}
    return em.read(DATA / "jules/ensemble.csv", outputs=outputs, **options)


def cam6():
    """262 runs, 45 inputs and 21 outputs (Eidhammer et al., as prepared by Yang et al.)."""
    x, y = (pd.read_csv(DATA / f"cam6/{side}.csv") for side in ("inputs", "outputs"))
    return em.read(x.join(y), list(x), list(y))


def clm5_leaf_area(field=False):
    """500 runs, 32 inputs, and the peak leaf area of 55 plant types and biomes (Kennedy et al.)."""
    design = pd.read_csv(DATA / "clm5_ppe/lhc220926.txt", index_col="member")
    targets = pd.read_csv(DATA / "clm5_ppe/targets.csv")["pxb"].to_numpy()
    lai = xr.load_dataset(DATA / "clm5_ppe/lai_amax_pxb_2003-2007.nc")["TLAI"].sel(pxb=targets).to_numpy().T[1:]
    if field:
        runs = design.to_xarray().assign(lai=(("member", "pxb"), lai)).assign_coords(pxb=targets)
        return em.read(runs, list(design), ["lai"])
    return em.read(design.join(pd.DataFrame(lai, design.index, targets).add_prefix("lai")), list(design), "lai*")


def some_cells(path, name, count=12):
    """Some of a field's cells, as scalar outputs."""
    runs = xr.load_dataset(DATA / path)
    x = np.column_stack([one for one in runs.values() if one.ndim == 1])
    y = runs[name].to_numpy().reshape(len(x), -1)
    y = y[:, y.std(axis=0) > 0.01 * np.nanmax(y.std(axis=0))]
    return table(x, y[:, np.random.default_rng(1).choice(y.shape[1], count, replace=False)])


def split(data, fold=0):
    """The training runs, and those held out: by default, the runs at positions 0, 5, 10 and so on."""
    held = np.arange(len(data)) % 5 == fold
    return data.take(~held), data.take(held)
