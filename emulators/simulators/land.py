"""A small process-based land model, batched and differentiable.

It is a teaching model. It is not JULES or LPJ-GUESS, and its numbers say nothing about the real world.
Water moves monthly through one bucket; carbon moves yearly through vegetation, litter and soil.
docs/land-model.md gives the equations.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from emulators.data.space import Parameter, Space
from emulators.errors import check_choice

SPACE = Space(
    Parameter(*row)
    for row in [
        ("light_use", 0.5, 1.8, 1.05, "linear", "gC/MJ", "photosynthesis"),
        ("t_opt", 15, 36, 23, "linear", "°C", "photosynthesis"),
        ("t_width", 9, 24, 18, "linear", "K", "photosynthesis"),
        ("co2_half", 100, 600, 300, "linear", "ppm", "photosynthesis"),
        ("frost_limit", -8, -2, -5, "linear", "°C", "photosynthesis"),
        ("extinction", 0.35, 0.7, 0.5, "linear", "1", "canopy"),
        ("lai_max", 3, 8, 5.5, "linear", "m2/m2", "canopy"),
        ("canopy_carbon", 1, 5, 2.5, "linear", "kgC/m2", "canopy"),
        ("leaf_respiration", 0.06, 0.4, 0.14, "log", "kgC/m2/yr", "vegetation"),
        ("growth_respiration", 0.2, 0.35, 0.25, "linear", "1", "vegetation"),
        ("turnover", 0.05, 0.25, 0.11, "log", "1/yr", "vegetation"),
        ("seed_carbon", 0.005, 0.02, 0.01, "log", "kgC/m2", "vegetation"),
        ("bucket_depth", 60, 400, 180, "log", "mm", "water"),
        ("stress_onset", 0.2, 0.8, 0.45, "linear", "1", "water"),
        ("priestley_taylor", 0.9, 1.5, 1.26, "linear", "1", "water"),
        ("interception", 0.02, 0.12, 0.06, "linear", "1", "water"),
        ("litter_decay", 0.15, 0.8, 0.35, "log", "1/yr", "soil"),
        ("soil_decay", 0.006, 0.04, 0.015, "log", "1/yr", "soil"),
        ("humification", 0.15, 0.45, 0.3, "linear", "1", "soil"),
        ("q10", 1.4, 2.6, 2.0, "linear", "1", "soil"),
        ("slash_fraction", 0.2, 0.6, 0.4, "linear", "1", "clearing"),
    ]
)

DAYS = 365 / 12
SPIN_UP_STEPS = 30
MATURE_STEPS = 4
NET_RADIATION = 0.55
"""As a share of shortwave."""
LATENT_HEAT = 2.45
"""Of vaporisation, in MJ/kg."""


class Forcing(NamedTuple):
    """Leading dimensions, such as sites, broadcast against each other and against the parameters."""

    temperature: Tensor
    """(..., years, 12) in °C."""
    radiation: Tensor
    """(..., years, 12): shortwave, in MJ/m²/day."""
    precipitation: Tensor
    """(..., years, 12) in mm/day."""
    co2: Tensor
    """(..., years) in ppm."""
    clearing: Tensor
    """(..., years): the share of the vegetation that is cleared at the end of each year."""


class Year(NamedTuple):
    gpp: Tensor
    et: Tensor
    lai: Tensor
    npp: Tensor
    decay: Tensor
    water: Tensor
    upkeep_season: Tensor
    """(..., 12): the factor on `leaf_respiration` in each month."""
    decay_season: Tensor
    """(..., 12): that on the rates of decay, whose mean is `decay`."""


def simulate(parameters: Mapping[str, Tensor | float], forcing: Forcing, *, monthly: bool = False) -> dict[str, Tensor]:
    """Spin up on the first year's forcing, then run every year. Parameters not given take their defaults.

    Returns tensors (..., years): gpp, npp, rh and nbp in kgC/m²/yr; cVeg, cLitter and cSoil in kgC/m² at
    each year's end; lai; and et in mm/yr. With `monthly`, also (..., years, 12): monthly_gpp in
    gC/m²/day and monthly_et in mm/day.
    """
    like = forcing.temperature
    p = with_defaults(parameters, like)

    vegetation, water = 4 * p["canopy_carbon"], p["bucket_depth"]
    for _ in range(SPIN_UP_STEPS):
        year = run_year(p, forcing, 0, vegetation, water)
        water = year.water
        vegetation = (vegetation + year.npp / p["turnover"]) / 2
    litter = year.npp / _share(p["litter_decay"] * year.decay)
    soil = p["humification"] * year.npp / _share(p["soil_decay"] * year.decay)

    history = []
    for index in range(like.shape[-2]):
        year = run_year(p, forcing, index, vegetation, water)
        water = year.water
        shed = p["turnover"] * vegetation
        from_litter = litter * _share(p["litter_decay"] * year.decay)
        from_soil = soil * _share(p["soil_decay"] * year.decay)
        grown = vegetation + year.npp - shed
        cleared = forcing.clearing[..., index] * grown
        vegetation = grown - cleared
        litter = litter + shed + p["slash_fraction"] * cleared - from_litter
        soil = soil + p["humification"] * from_litter - from_soil
        rh = (1 - p["humification"]) * from_litter + from_soil
        state = {
            "gpp": year.gpp.sum(dim=-1) * DAYS / 1000,
            "npp": year.npp,
            "rh": rh,
            "nbp": year.npp - rh - (1 - p["slash_fraction"]) * cleared,
            "cVeg": vegetation,
            "cLitter": litter,
            "cSoil": soil,
            "lai": year.lai,
            "et": year.et.sum(dim=-1) * DAYS,
        }
        history.append(state | ({"monthly_gpp": year.gpp, "monthly_et": year.et} if monthly else {}))
    return {
        name: torch.stack(
            torch.broadcast_tensors(*(state[name] for state in history)), dim=-2 if "monthly" in name else -1
        )
        for name in history[0]
    }


def mature_stand(p: Mapping[str, Tensor], climate: Forcing) -> tuple[Tensor, Tensor]:
    """The vegetation and soil water, a few quick steps towards their balance with the first year of `climate`."""
    vegetation, water = 4 * p["canopy_carbon"], p["bucket_depth"]
    for _ in range(MATURE_STEPS):
        year = run_year(p, climate, 0, vegetation, water)
        vegetation, water = year.npp / p["turnover"], year.water
    return vegetation, water


def tower_fluxes(parameters: Mapping[str, Tensor | float], climate: Forcing) -> dict[str, Tensor]:
    """The seasonal cycle that an eddy-covariance tower would see over a mature stand.

    Args:
        parameters: Those not given take their defaults.
        climate: Its first year repeats. The stand is in balance with it, so NEE sums to 0 over the year.

    Returns:
        Monthly means (..., 12): `nee` in gC/m²/day, positive to the air; and `latent_heat` and `sensible_heat` in
        W/m², which share the net radiation between them.

    Example:
        >>> forcing, _ = synthetic_forcing(torch.zeros((), dtype=torch.float64))
        >>> tower_fluxes({"t_opt": 20.0}, forcing)["nee"].shape
        torch.Size([4, 12])
    """
    p = with_defaults(parameters, climate.temperature)
    year = run_year(p, climate, 0, *mature_stand(p, climate))

    def spread(total: Tensor, season: Tensor) -> Tensor:
        return total[..., None] * season / season.mean(dim=-1, keepdim=True).clamp_min(1e-30)

    # In balance, all the NPP decays. Growth respiration follows GPP, and the rest of the GPP keeps the leaves.
    npp = year.npp * 1000 / 365
    growth = npp * p["growth_respiration"] / (1 - p["growth_respiration"])
    upkeep = year.gpp.mean(dim=-1) - npp - growth
    respired = spread(upkeep, year.upkeep_season) + spread(growth, year.gpp) + spread(npp, year.decay_season)
    watts = 1e6 / 86_400
    latent = LATENT_HEAT * year.et * watts
    sensible = NET_RADIATION * climate.radiation[..., 0, :] * watts - latent
    return {"nee": respired - year.gpp, "latent_heat": latent, "sensible_heat": sensible}


def with_defaults(parameters: Mapping[str, Tensor | float], like: Tensor) -> dict[str, Tensor]:
    """Every parameter as a tensor of the type and device of `like`."""
    for name in parameters:
        check_choice("land model parameter", name, SPACE.names)
    values = {parameter.name: parameters.get(parameter.name, parameter.default) for parameter in SPACE}
    return {name: torch.as_tensor(value, dtype=like.dtype, device=like.device) for name, value in values.items()}


def _share(rate: Tensor) -> Tensor:
    """The share of a pool that decays in one year."""
    return -torch.expm1(-rate)


def run_year(p: Mapping[str, Tensor], forcing: Forcing, index: int, vegetation: Tensor, water: Tensor) -> Year:
    """The fluxes of year `index`, from the vegetation and soil water at its start."""
    temperature, radiation, rain = (driver[..., index, :] for driver in forcing[:3])
    co2 = forcing.co2[..., index, None]
    m = {name: value[..., None] for name, value in p.items()}

    # Seeds keep a few leaves on cleared ground, from which the vegetation grows back if it can.
    lai = p["lai_max"] * _share((vegetation + p["seed_carbon"]) / p["canopy_carbon"])
    cover = _share(p["extinction"] * lai)[..., None]
    thawed = torch.sigmoid(temperature - m["frost_limit"])
    warmth = torch.exp(-(((temperature - m["t_opt"]) / m["t_width"]) ** 2)) * thawed
    fertilisation = co2 / (co2 + m["co2_half"]) * (350 + m["co2_half"]) / 350
    unstressed = m["light_use"] * 0.48 * radiation * cover * warmth * fertilisation

    # Priestley and Taylor's demand.
    demand = (
        m["priestley_taylor"] * torch.sigmoid((temperature - 6) / 17) * NET_RADIATION * radiation / LATENT_HEAT * thawed
    )
    intercepted = torch.minimum(m["interception"] * cover * rain, demand)
    wetness, drawn, water = _bucket(
        p, water, (rain - intercepted) * DAYS, (demand - intercepted) * (0.3 + 0.7 * cover) * DAYS
    )
    gpp = unstressed * torch.tanh(wetness / m["stress_onset"])

    upkeep_season = thawed * 2 ** ((temperature - 20) / 10)
    upkeep = p["leaf_respiration"] * lai * upkeep_season.mean(dim=-1)
    npp = (1 - p["growth_respiration"]) * (gpp.sum(dim=-1) * DAYS / 1000 - upkeep).clamp_min(0)
    decay_season = m["q10"] ** ((temperature - 15) / 10) * (0.25 + 0.75 * wetness)
    return Year(
        gpp, drawn / DAYS + intercepted, lai, npp, decay_season.mean(dim=-1), water, upkeep_season, decay_season
    )


def _bucket(p: Mapping[str, Tensor], water: Tensor, supply: Tensor, demand: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Twelve months of one store, in mm. Returns its wetness, what evaporated from it, and what is left."""
    wetness, drawn = [], []
    for rain, wanted in zip(supply.unbind(-1), demand.unbind(-1), strict=True):
        available = water + rain
        stress = torch.tanh(available / (p["bucket_depth"] * p["stress_onset"]))
        drawn.append(torch.minimum(wanted * stress, available))
        water = torch.minimum(available - drawn[-1], p["bucket_depth"])
        wetness.append((available / p["bucket_depth"]).clamp_max(1) / 2 + water / p["bucket_depth"] / 2)
    return torch.stack(wetness, dim=-1), torch.stack(drawn, dim=-1), water
