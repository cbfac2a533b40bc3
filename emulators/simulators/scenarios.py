"""Synthetic forest regrowth on the land model, laid out as Natel et al. lay out their LPJ-GUESS runs.

The cells, their climate and the scenarios are all made up. Every forest is cleared at the end of 1849.
"""

import numpy as np
import torch
import xarray as xr

from emulators.errors import check_count, check_number
from emulators.simulators.land import DAYS, Forcing, simulate

PAPER_CELLS = 3448
DISTURBED, LAST_HISTORICAL, LAST = 1849, 2014, 2100
SCENARIOS = {"rcp26": (0.7, 445), "rcp45": (1.7, 600), "rcp70": (3.0, 865), "rcp85": (4.0, 1135)}
"""Further warming in K, and CO2 in ppm, by 2100."""

FEATURES = {
    "time_since_disturbance": "yr",
    **{"temp": "degC", "prec": "mm/yr", "insol": "W/m2"},
    **{"temp_min": "degC", "temp_max": "degC", "mtemp_max": "degC", "gdd0": "degC day", "co2": "ppm"},
    **dict.fromkeys(("soilc_init", "litterc_init", "vegc_init"), "kgC/m2"),
    **dict.fromkeys(("clay", "silt", "sand"), "1"),
}
STOCKS = {"VegC": "cVeg", "SoilC": "cSoil", "LitterC": "cLitter"}
FLUXES = {"GPP": "gpp", "NPP": "npp", "Rh": "rh"}

# South, north, west and east edges; mean temperature and its seasonal swing; rain in mm/day and its relative swing.
_BIOMES = {
    "tropical rain": (-8, 5, -78, -48, 26, 1, 6.5, 0.25),
    "tropical seasonal": (-8, 7, 5, 35, 25, 2, 4.2, 0.55),
    "tropical deciduous": (10, 24, 73, 105, 25, 4, 3.0, 0.85),
    "temperate evergreen": (24, 35, 98, 130, 16, 9, 3.6, 0.4),
    "temperate deciduous": (33, 45, -100, -68, 11, 12, 2.8, 0.15),
    "mixed": (47, 59, 5, 45, 5, 12, 1.9, 0.2),
    "boreal evergreen": (50, 63, -125, -80, -1, 16, 1.5, 0.35),
    "boreal deciduous": (55, 67, 95, 140, -6, 21, 1.1, 0.55),
}
MOST_CELLS = 1400 * len(_BIOMES)
_YEARS = np.arange(DISTURBED - 1, LAST + 1)


def forest_runs(cells: int = PAPER_CELLS, seed: int = 0, rotation: float | None = None) -> dict[str, xr.Dataset]:
    """For `historical` (1850–2014) and each scenario (2015–2100): the features and outputs over (cell, year).

    With a `rotation`, each forest is cleared again at random, on average once in that many years.
    """
    seed = check_count("seed", seed, 0)
    sites = _sites(check_count("The number of cells", cells, len(_BIOMES), MOST_CELLS), np.random.default_rng(seed))
    clay, sand = (torch.tensor(sites[name].to_numpy(), dtype=torch.float32) for name in ("clay", "sand"))
    # Sand holds little water, and clay shields humus from decay.
    parameters = {"bucket_depth": 300 - 220 * sand, "soil_decay": 0.024 * (1 - 0.75 * clay)}
    if rotation is not None:
        check_number("rotation", rotation, 1, 1e6)
    runs: dict[str, xr.Dataset] = {}
    for number, (name, ends) in enumerate(SCENARIOS.items(), 1):
        forcing = _forcing(
            sites, *ends, *(np.random.default_rng([seed, stream]) for stream in (len(SCENARIOS) + 1, number))
        )
        if rotation is not None:
            drawn = np.random.default_rng([seed, len(SCENARIOS) + 2]).random((sites.sizes["cell"], len(_YEARS)))
            cleared = np.where(_YEARS > DISTURBED, drawn < 1 / rotation, _YEARS == DISTURBED)
            forcing = forcing._replace(clearing=torch.tensor(cleared, dtype=torch.float32))
        run = _labelled(sites, forcing, simulate({**parameters, "turnover": 0.06, "canopy_carbon": 4.0}, forcing))
        runs.setdefault("historical", run.sel(year=slice(DISTURBED + 1, LAST_HISTORICAL)))
        runs[name] = run.sel(year=slice(LAST_HISTORICAL + 1, None)).copy(deep=True)
    return runs


def _sites(cells: int, random: np.random.Generator) -> xr.Dataset:
    """Half-degree cells, shared evenly among the biomes. Each is colder polewards and drier eastwards."""
    parts = []
    for number, (biome, (south, north, west, east, warmth, swing, rain, rain_swing)) in enumerate(_BIOMES.items()):
        count, shape = len(range(number, cells, len(_BIOMES))), (2 * (north - south), 2 * (east - west))
        row, column = np.unravel_index(np.sort(random.choice(shape[0] * shape[1], count, replace=False)), shape)
        lat, lon, noise = south + 0.25 + row / 2, west + 0.25 + column / 2, random.normal(size=(5, count))
        texture = random.dirichlet((2.5, 3.5, 4.5), count).T
        values = {
            "biome": np.full(count, biome),
            "warmth": warmth - 0.5 * (np.abs(lat) - np.abs(lat).mean()) + noise[0],
            "swing": swing * np.exp(0.12 * noise[1]),
            "rain": rain * np.exp(0.5 * (0.5 - column / shape[1]) + 0.15 * noise[2]),
            "rain_swing": np.minimum(rain_swing * np.exp(0.1 * noise[3]), 1),
            "sun": (9 + 11 * np.cos(np.radians(1.3 * lat))) * np.exp(0.05 * noise[4]),
            **dict(zip(("clay", "silt", "sand"), texture, strict=True)),
        }
        parts.append(
            xr.Dataset({k: ("cell", v) for k, v in values.items()}, {"lon": ("cell", lon), "lat": ("cell", lat)})
        )
    return xr.concat(parts, "cell")


def _forcing(
    sites: xr.Dataset, warming: float, co2: float, past: np.random.Generator, future: np.random.Generator
) -> Forcing:
    """All scenarios draw the same weather until 2014. The two years before the clearing have none."""
    s = {str(name): np.float32(sites[name].to_numpy()[:, None, None]) for name in sites.variables if name != "biome"}
    history = ((_YEARS - DISTURBED) / (LAST_HISTORICAL - DISTURBED)).clip(0, 1).astype("f4") ** 3
    ahead = ((_YEARS - LAST_HISTORICAL) / (LAST - LAST_HISTORICAL)).clip(0, 1).astype("f4") ** (0.4 + warming / 4)
    warmer = (1.1 * history + warming * ahead)[:, None] * (0.8 + np.abs(s["lat"]) / 60)
    season = -np.cos((np.arange(12, dtype="f4") + 0.5) * np.float32(np.pi / 6))
    spans = ((past, LAST_HISTORICAL - DISTURBED), (future, LAST - LAST_HISTORICAL))

    def weather() -> np.ndarray:
        """An anomaly for each year, and one for each month, of unit variance together."""
        draws = [random.standard_normal((len(warmer), years, 13), dtype="f4") for random, years in spans]
        noise = np.concatenate([np.zeros_like(draws[0][:, :2]), *draws], axis=1)
        return 0.6 * noise[..., :1] + 0.8 * noise[..., 1:]

    heat, wet = weather(), weather()
    temperature = s["warmth"] + s["swing"] * season + warmer + (0.5 + s["swing"] / 15) * heat
    rain = s["rain"] * (1 + s["rain_swing"] * season) * (1 + 0.015 * warmer) * np.exp(0.25 * wet)
    radiation = s["sun"] * (1 + np.abs(s["lat"]) / 72 * season) * np.exp(-0.04 * wet)
    drivers = temperature, radiation, rain, 285 + 113 * history + (co2 - 398) * ahead, _YEARS == DISTURBED
    return Forcing(*(torch.as_tensor(values, dtype=torch.float32) for values in drivers))


def _labelled(sites: xr.Dataset, forcing: Forcing, run: dict[str, torch.Tensor]) -> xr.Dataset:
    temperature = forcing.temperature.numpy()
    # The model has no days. Their extremes are set further out where the seasons are stronger.
    daily_spread = np.float32(2 + 0.4 * sites["swing"].to_numpy()[:, None])
    yearly = {
        "temp": temperature.mean(axis=-1),
        "prec": forcing.precipitation.numpy().sum(axis=-1) * DAYS,
        "insol": forcing.radiation.numpy().mean(axis=-1) / 0.0864,
        "temp_min": temperature.min(axis=-1) - daily_spread,
        "temp_max": temperature.max(axis=-1) + daily_spread / 2,
        "mtemp_max": temperature.max(axis=-1),
        "gdd0": temperature.clip(min=0).sum(axis=-1) * DAYS,
        **{name: run[own].numpy() for name, own in (STOCKS | FLUXES).items()},
    }
    dataset = sites[["biome", "clay", "silt", "sand"]].assign_coords(year=_YEARS)
    dataset.update({name: (("cell", "year"), values) for name, values in yearly.items()})
    dataset.update({f"{name.lower()}_init": ("cell", yearly[name][:, 0]) for name in STOCKS})
    dataset.update({"co2": ("year", forcing.co2.numpy()), "time_since_disturbance": ("year", _YEARS - DISTURBED)})
    if forcing.clearing.ndim > 1:
        last = np.maximum.accumulate(forcing.clearing.numpy().astype(int) * np.arange(len(_YEARS)), axis=1)
        before = {f"{name.lower()}_init": np.take_along_axis(yearly[name], last - 1, axis=1) for name in STOCKS}
        since = {"time_since_disturbance": _YEARS - _YEARS[last]}
        dataset.update({name: (("cell", "year"), values) for name, values in (before | since).items()})
    units = FEATURES | dict.fromkeys(STOCKS, "kgC/m2") | dict.fromkeys(FLUXES, "kgC/m2/yr")
    for name, text in units.items():
        dataset[name].attrs["units"] = text
    return dataset[["biome", *units]].assign_attrs(title="Synthetic forest regrowth on the built-in teaching model")
