"""How well held-out predictions tell the runs that meet some limits from those that do not."""

import math

import numpy as np
import xarray as xr

from emulators.data.observations import Observations, Observed
from emulators.emulator import Emulator, as_limits
from emulators.errors import DataError, EmulatorError


def equitable_threat_score(hits: int, misses: int, false_alarms: int, correct_negatives: int) -> float:
    chance = (hits + misses) * (hits + false_alarms) / (hits + misses + false_alarms + correct_negatives)
    return _ratio(hits - chance, hits + misses + false_alarms - chance)


def heidke_skill_score(hits: int, misses: int, false_alarms: int, correct_negatives: int) -> float:
    spread = (hits + misses) * (misses + correct_negatives) + (hits + false_alarms) * (false_alarms + correct_negatives)
    return _ratio(2 * (hits * correct_negatives - misses * false_alarms), spread)


def confusion(emulator: Emulator, limits: Observations | Observed, validation: xr.Dataset | None = None) -> xr.Dataset:
    """Count runs by whether they, and their held-out means, are within all the limits.

    `validation` is a result such as `k_fold`'s; by default, the strictest that the emulator holds.
    ETS and HSS are 1 for a perfect emulator, 0 for one no better than chance, and NaN if no run is on one side.
    """
    limits = as_limits(emulator, limits)
    if validation is None:
        validation = emulator.strictest_validation(limits.names, test=True)
    if validation is None or not set(limits.names) <= set(validation["output"].values):
        raise EmulatorError("A confusion matrix needs held-out predictions of every output that has limits.")
    true, predicted = (validation[key].sel(output=limits.names).to_numpy() for key in ("true", "predicted"))
    known = ~np.isnan(true + predicted).any(axis=1)
    if not known.any():
        raise DataError("No held-out run has all the outputs that have limits.")
    inside, said = limits.within(true[known]), limits.within(predicted[known])
    cells = {
        "hits": inside & said,
        "misses": inside & ~said,
        "false_alarms": ~inside & said,
        "correct_negatives": ~inside & ~said,
    }
    counts = {name: int(runs.sum()) for name, runs in cells.items()}
    return xr.Dataset(
        {**counts, "ets": equitable_threat_score(**counts), "hss": heidke_skill_score(**counts)},
        attrs={"section": "learned", "kind": "confusion", "label": validation.attrs["label"]},
    )


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.nan
