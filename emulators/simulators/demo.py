"""A synthetic study on the land model: four made-up biomes from 1850 to 2014, and made-up observations."""

import math

import pandas as pd
import torch
from torch import Tensor

from emulators.simulators.land import SPACE, Forcing, simulate

OUTPUTS = {"npp": "GtC/yr", "nbp": "GtC/yr", "cVeg": "GtC", "cSoil": "GtC", "et": "mm/yr"}
TRUTH = {"light_use": 1.1, "t_opt": 25.0, "turnover": 0.12, "soil_decay": 0.013, "bucket_depth": 220.0}
"""The parameters behind the observations. The others are at their defaults."""

# Area in 1e12 m²; mean and seasonal swing of temperature, radiation and rain; yearly clearing by 2014.
_BIOMES = {
    "tropical": (22, 26, 1, 18, 1, 5.5, 2.5, 0.004),
    "savanna": (36, 24, 4, 21, 3, 1.8, 1.7, 0.003),
    "temperate": (26, 11, 10, 13, 8, 2.4, 0.3, 0.002),
    "boreal": (24, -1, 16, 10, 9, 1.4, 0.5, 0.0005),
}
_YEARS = 165
_ERRORS = {"npp": 0.08, "cVeg": 0.12, "cSoil": 0.15, "et": 0.05}


def synthetic_forcing(like: Tensor) -> tuple[Forcing, Tensor]:
    """The biomes' forcing, with warming, rising CO2 and growing land use; and their areas."""
    area, *climate, clearing = like.new_tensor(list(_BIOMES.values())).T
    season = -torch.cos((torch.arange(12).to(like) + 0.5) * math.pi / 6)
    rise = torch.linspace(0, 1, _YEARS).to(like) ** 3
    temperature, radiation, rain = (
        (mean[:, None, None] + swing[:, None, None] * season).expand(-1, _YEARS, -1)
        for mean, swing in zip(climate[::2], climate[1::2], strict=True)
    )
    return Forcing(temperature + 1.1 * rise[:, None], radiation, rain, 285 + 113 * rise, clearing[:, None] * rise), area


def global_means(x: Tensor) -> Tensor:
    """From rows of `SPACE` to rows of `OUTPUTS`, as means of the last 20 years."""
    forcing, area = synthetic_forcing(x)
    run = simulate(dict(zip(SPACE.names, x.T[..., None], strict=True)), forcing)
    totals = [run[name][..., -20:].mean(dim=-1) @ (area / area.sum() if name == "et" else area) for name in OUTPUTS]
    return torch.stack(totals, dim=1)


def synthetic_study(design: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The ensemble at these parameter sets, and observations of the run at `TRUTH`."""
    truth = [TRUTH.get(parameter.name, parameter.default) for parameter in SPACE]
    x = torch.tensor([*design[SPACE.names].to_numpy().tolist(), truth], dtype=torch.float64)
    y = pd.DataFrame(global_means(x).numpy(), columns=list(OUTPUTS))
    ensemble = pd.concat([design.reset_index(drop=True), y[:-1]], axis=1)
    ensemble.insert(0, "member", [f"run{i:04d}" for i in range(len(design))])
    rows = [(name, y[name].iloc[-1], share * y[name].iloc[-1], OUTPUTS[name]) for name, share in _ERRORS.items()]
    return ensemble, pd.DataFrame(rows, columns=["name", "value", "sd", "units"])
