"""Calibrate the teaching land model on the daily fluxes of two CalLMIP sites, with the files' own uncertainties.

The data are CalLMIP Phase 1 (MacBean et al.; MIT licence), from PLUMBER2 and FLUXNET2015. The climate is synthetic.
"""

import os
from pathlib import Path

import numpy as np
import torch
import xarray as xr

import emulators as em
from emulators.simulators import land

folder = Path(os.environ.get("EMULATORS_DATA", "../shared/data")) / "callmip"
observations = {
    "DK-Sor": folder / "DK-Sor_daily_aggregated_1997-2013_FLUXNET2015_Flux.nc",
    "CA-Qfo": folder / "CA-Qfo_daily_aggregated_2004-2010_FLUXNET2015_Flux.nc",
}
space = land.SPACE.select(["light_use", "t_opt", "t_width", "q10", "priestley_taylor", "bucket_depth"])


def season(mean: list[float], amplitude: list[float], peak: float) -> torch.Tensor:
    """A cosine (sites, 1 year, 12 months) that is highest `peak` months into the year."""
    wave = np.cos((np.arange(12) + 0.5 - peak) * np.pi / 6)
    return torch.tensor(np.c_[mean] + np.c_[amplitude] * wave)[:, None]


def months_to_days(path: Path) -> torch.Tensor:
    """The weights (12, days) that interpolate monthly means to a file's days."""
    with xr.open_dataset(path) as file:
        months = (file["time"].dt.dayofyear.to_numpy() - 0.5) * 12 / 365.25
    return torch.tensor(np.stack([np.interp(months, np.arange(12) + 0.5, unit, period=12) for unit in np.eye(12)]))


# The files hold no weather. These round numbers are made up to suit a Danish beech wood and a Quebec spruce forest.
climate = land.Forcing(
    temperature=season([8.5, 1.0], [8.5, 17.0], peak=6.7),
    radiation=season([10.5, 11.5], [9.5, 8.0], peak=5.7),
    precipitation=season([2.0, 2.6], [0.3, 0.9], peak=8.0),
    co2=torch.full((2, 1), 380.0, dtype=torch.float64),
    clearing=torch.zeros(2, 1, dtype=torch.float64),
)
# The rows are the first file's days, and then the second's.
to_rows = torch.block_diag(*map(months_to_days, observations.values()))


def simulator(p: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """From each parameter as (runs, 1) to each of the files' variables as (runs, rows), in the files' units."""
    fluxes = land.tower_fluxes(p, climate)
    names = {"NEE_daily": "nee", "Qle_daily": "latent_heat", "Qh_daily": "sensible_heat"}
    return {name: fluxes[flux].flatten(-2) @ to_rows for name, flux in names.items()}


result = em.calibrate(simulator, observations, space=space, each_site=False)
bands = em.project(simulator, observations, result=result)  # On every day, observed or not.

out = Path("results/callmip")
print(*em.write_report(out / "report.html", result, bands, title="The teaching model at two towers"), sep="\n")
bands.to_netcdf(out / "bands.nc")
for stage in ("prior", "constrained"):
    sets = em.parameter_sets(result, 100, stage=stage)
    sets.to_csv(out / f"{stage}_sets.csv", index=False)
    runs = simulator({name: torch.tensor(sets[[name]].to_numpy()) for name in sets})
    ensemble = {name: (("member", "row"), values.numpy()) for name, values in runs.items()}
    xr.Dataset(ensemble, {key: bands[key].variable for key in ("site", "time")}).to_netcdf(out / f"{stage}_ensemble.nc")
