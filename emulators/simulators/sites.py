"""The teaching land model at eddy-covariance sites, driven by a monthly table of their weather.

Each site is a mature stand, in balance with its mean climate. Its soil water starts afresh a year before each
observed year, so that all years run side by side. docs/land-model.md has the details.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from emulators.core.types import Floats
from emulators.data.io.formats import read_table
from emulators.data.io.table import Source
from emulators.data.names import Names, as_list
from emulators.data.uncertainties import owners
from emulators.errors import DataError, check_choice, listing
from emulators.simulators.land import SPACE, Forcing, mature_stand, run_year, with_defaults

STREAMS = {"gpp": "gC/m2/day", "et": "mm/day"}
DRIVERS = ("tmin", "tmax", "rad", "precip", "co2")
FILL = -9999
"""FLUXNET's mark for a gap."""
FLUX_SPACE = SPACE.select(parameter.name for parameter in SPACE if parameter.group not in ("soil", "clearing"))
"""The parameters that can change GPP or ET."""


class Sites:
    """Read a table of site, year, month, tmin, tmax, rad, precip, co2, gpp and et, and optionally split, lat and igbp.

    The uncertainties of gpp and et, such as `gpp_sd`, are kept for calibration.
    `months` has a row for each month with an observation, in order of site and time. Simulated values follow it.
    """

    def __init__(self, source: Source, only: Names | None = None):
        frame = _read(source, only)
        self.months = frame[frame[list(STREAMS)].notna().any(axis=1)].drop(columns=list(DRIVERS))
        if self.months.empty:
            raise DataError("The sites have no observed month of gpp or et.")
        self.names: list[str] = list(self.months["site"].unique())
        frame = frame[frame["site"].isin(self.names)]

        weather = torch.tensor(frame[list(DRIVERS)].to_numpy()).reshape(-1, 12, len(DRIVERS))
        site = torch.tensor(pd.factorize(frame["site"])[0][::12])
        climate = torch.stack([weather[site == i].mean(dim=0) for i in range(len(self.names))])
        year_of_month, years = pd.factorize(frame.index.get_indexer(self.months.index) // 12)
        # A year that does not follow another in the table is preceded by the mean climate.
        follows = frame.groupby("site")["year"].diff().to_numpy()[::12][years] == 1
        before = torch.where(torch.tensor(follows)[:, None, None], weather[years - 1], climate[site[years]])

        self._site_of_year = site[years]
        self._climate = _forcing(climate[:, None])
        self._weather = _forcing(torch.stack([before, weather[years]], dim=1))
        self._observed = torch.tensor(12 * year_of_month + self.months["month"].to_numpy() - 1)
        self.months = self.months.reset_index(drop=True)

    def simulate(self, parameters: Mapping[str, Tensor | float]) -> dict[str, Tensor]:
        """gpp and et, each (..., months). A parameter is a number, or (..., 1), or (..., sites) to vary by site."""
        p = with_defaults(parameters, self._climate.temperature)
        vegetation, water = mature_stand(p, self._climate)

        def by_year(value: Tensor) -> Tensor:
            return value[..., self._site_of_year] if value.shape[-1:] == (len(self.names),) else value

        p = {name: by_year(value) for name, value in p.items()}
        vegetation, water = by_year(vegetation), by_year(water)
        water = run_year(p, self._weather, 0, vegetation, water).water
        year = run_year(p, self._weather, 1, vegetation, water)
        batch = np.broadcast_shapes(*(value.shape[:-1] for value in p.values()))
        fluxes = {"gpp": year.gpp, "et": year.et}
        return {name: flux.flatten(-2)[..., self._observed].expand(*batch, -1) for name, flux in fluxes.items()}

    def run(self, names: Sequence[str], x: Floats) -> dict[str, Floats]:
        """As a black box: from an array (names) or (runs, names) to gpp and et, each (months) or (runs, months)."""
        columns = torch.tensor(np.asarray(x, dtype=np.float64)).split(1, dim=-1)
        with torch.inference_mode():
            fluxes = self.simulate(dict(zip(names, columns, strict=True)))
        return {name: values.numpy() for name, values in fluxes.items()}


def _read(source: Source, only: Names | None) -> pd.DataFrame:
    """Whole years of weather, in order of site and time."""
    words = ("site", "igbp", "split")
    table = read_table(source, words).spelt_as([*words, "year", "month", "lat", *DRIVERS, *STREAMS])
    numbers = ["year", "month", *DRIVERS, *STREAMS, *(["lat"] if "lat" in table.names else [])]
    # Calibration decides which of these are the streams' standard deviations, and names the rest.
    belonging = owners({name: {} for name in table.names})
    strays = [name for name, of in belonging.items() if not of]
    numbers += [name for name, of in belonging.items() if STREAMS.keys() & set(of)]
    numbers += [name for name in table.names if name.casefold() in (f"{stream}_discrepancy" for stream in STREAMS)]
    frame = pd.DataFrame(
        {name: table.text(name) for name in (*words, *strays) if name == "site" or name in table.names}
        | {name: table.numbers(name) for name in numbers}
    ).replace([FILL, np.inf, -np.inf], np.nan)
    if only is not None:
        for name in as_list(only):
            check_choice("site", name, frame["site"].unique())
        frame = frame[frame["site"].isin(as_list(only))]
    for name in ("year", "month", *DRIVERS):
        if len(gaps := frame.loc[frame[name].isna(), "site"].unique()):
            raise DataError(f"{table.label}: {name!r} has gaps at {listing(gaps)}. Only gpp and et may have gaps.")
    frame = frame.astype({"year": int, "month": int}).sort_values(["site", "year", "month"], ignore_index=True)
    months = frame.groupby(["site", "year"])["month"].agg(tuple)
    if broken := [f"{site} {year}" for (site, year), own in months.items() if own != tuple(range(1, 13))]:
        raise DataError(f"{table.label} needs months 1 to 12 once in each year, which fails for {listing(broken)}.")
    return frame


def _forcing(weather: Tensor) -> Forcing:
    tmin, tmax, radiation, rain, co2 = (driver.contiguous() for driver in weather.unbind(-1))
    return Forcing((tmin + tmax) / 2, radiation, rain, co2.mean(dim=-1), torch.zeros_like(co2[..., 0]))
