"""A synthetic two-pool carbon model, whose steps are known exactly."""

import numpy as np
import pandas as pd

import emulators as em

STATE, FORCING, OUTPUTS = ["Veg", "Soil"], ["rain", "fertility"], ["Veg", "Soil", "NEE"]


def step(veg, soil, rain, fertility):
    """The new pools, and the flux that closes their budget. It is linear."""
    growth = 0.5 * rain + fertility
    return 0.9 * veg + growth, 0.97 * soil + 0.1 * veg, 0.03 * soil - growth


def pool_runs(cells=24, years=30, scenarios=("",), parting=0, noise=0.0, seed=0, step=step):
    """A table from the year 2000. The scenarios have the same rows for `parting` years, and then more and more rain."""
    frames = []
    for number, scenario in enumerate(scenarios):
        past, future = np.random.default_rng(seed), np.random.default_rng([seed, number + 1])
        fertility, veg, soil = past.random((3, cells)) * [[1], [10], [30]]
        for year in range(years):
            random = past if year < parting else future
            rain = random.random(cells) + 0.2 * number * (year >= parting)
            veg, soil, flux = step(veg, soil, rain, fertility)
            shock = noise * random.normal(size=cells)
            veg, flux = veg + shock, flux - shock
            values = {"rain": rain, "fertility": fertility, "Veg": veg, "Soil": soil, "NEE": flux}
            labels = {"cell": range(cells), "year": 2000 + year, **({"scenario": scenario} if scenario else {})}
            frames.append(pd.DataFrame(labels | values))
    return pd.concat(frames, ignore_index=True)


def as_grid(table, inputs=FORCING, outputs=OUTPUTS):
    return em.read_grid(table, inputs, outputs)
