"""What an optimum gains over the default run: in held-out years, and by region and season."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from emulators.core.types import Floats
from emulators.data.coordinates import is_latitude, is_longitude, is_time
from emulators.errors import DataError, EmulatorError, check_choice, listing, warn
from emulators.optimisation.objectives import Goal, Objective

ALL = "all"
SEASONS = {"DJF": (12, 1, 2), "MAM": (3, 4, 5), "JJA": (6, 7, 8), "SON": (9, 10, 11)}
SOURCES = ("observed", "default", "optimal")
GAIN_COLUMNS = ("period", "compared", "region", "season", "count", "default_score", "optimal_score", "gain")
MOST_REGIONS = 500
Regions = str | Mapping[str, Any] | None
"""The name of a coordinate that labels each place, or boxes as {name: [south, north, west, east]}."""


class Period(NamedTuple):
    """Some years' observations, and the two runs' outputs."""

    goal: Goal
    default: xr.Dataset | None
    optimal: xr.Dataset


def gains(periods: Mapping[str, Period], objectives: list[str], regions: Regions = None) -> xr.Dataset:
    """The scores of both runs along `comparison`, the mean seasonal `cycle`, and for a map its mean `bias`."""
    rows, cycles = [], {}
    result = xr.Dataset()
    for period, (goal, default, optimal) in periods.items():
        runs = [goal.observed, goal.aligned(default) if default is not None else {}, goal.aligned(optimal)]
        labels = iter(objectives)
        together = len(objectives) == len(goal.objectives)
        for names in [list(goal.observed)] if together else [[name] for name in goal.observed]:
            values = np.array([_joined(run, goal.observed, names) for run in runs])
            weights = _joined(goal.weights, goal.observed, names)
            grid = goal.observed[names[0]]
            used = np.isfinite(values[[0, 2] if default is None else [0, 1, 2]]).all(axis=0) & (weights > 0)
            if not used.any():
                raise DataError(
                    f"The simulator gives no {names[0]!r} where it is observed in the {period} years. "
                    "Have it simulate them too, or give another run for them under `check`."
                )
            if unmet := int((np.isfinite(values[0]) & (weights > 0) & ~used).sum()):
                warn(
                    f"In the {period} years, {unmet:,} of the {unmet + used.sum():,} observed values of {names[0]!r} "
                    "have no simulated one, and are left out. Do both cover the same places and times?"
                )
            month = _date_part(grid, "month")
            months = None if month is None or not grid.ndim else _broadcast(month, grid)
            groups = list(_groups(used, region_masks(grid, regions) if grid.ndim else {}, months))
            for objective in goal.objectives:
                label = next(labels)
                for region, season, cells in groups:
                    scores = _scores(objective, values[:, cells], weights[cells])
                    rows.append((period, label, region, season, len(cells), *scores))
            if months is not None and len(np.unique(months[used])) > 1:
                cycles[names[0], period] = [_mean(values, weights * (used & (months == m))) for m in range(1, 13)]
            if "bias" not in result and (bias := _bias(grid, np.where(used, values, np.nan))) is not None:
                result["bias"] = bias
    for name, column in zip(GAIN_COLUMNS, zip(*rows, strict=True), strict=True):
        result[name] = "comparison", list(column)
    if cycles:
        outputs = list(dict.fromkeys(name for name, _ in cycles))
        absent = np.full((12, len(SOURCES)), np.nan)
        observed = next(iter(periods.values())).goal.observed
        result["cycle"] = xr.DataArray(
            [[cycles.get((name, period), absent) for period in periods] for name in outputs],
            {"cycle_output": outputs, "cycle_period": list(periods), "month": range(1, 13), "source": list(SOURCES)},
        ).assign_coords(cycle_units=("cycle_output", [str(observed[name].attrs.get("units", "")) for name in outputs]))
    return result


def as_years(given: Any) -> list[int]:
    """From 2014, [2014, 2015] or 2014:2015."""
    years: set[int] = set()
    for item in given if isinstance(given, list | tuple) else [given]:
        found = re.fullmatch(r"(\d{1,4})(?:\s*[:-]\s*(\d{1,4}))?", str(item).strip())
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise EmulatorError(f"Held-out years are written as 2015, [2012,2015] or 2014:2015, not {item!r}.")
        years.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return sorted(years)


def split_years(observed: xr.Dataset, years: list[int]) -> tuple[xr.Dataset, xr.Dataset]:
    """The observations to fit, and those held out. Each has gaps where the other has values."""
    masks = {}
    for name, array in observed.items():
        if (year := _date_part(array, "year")) is None:
            raise DataError(f"No years can be held out of {name!r}, which has no dates and no coordinate called year.")
        masks[name] = year.isin(years)
        seen = np.unique(_broadcast(year, array)[array.notnull().to_numpy().ravel()])
        if not (chosen := np.isin(seen, years)).any() or chosen.all():
            raise DataError(
                f"{name!r} is observed in {listing(map('{:g}'.format, seen), 20)}, so holding out {listing(years)} "
                f"leaves nothing to {'fit' if chosen.any() else 'check'}."
            )
    fitted = {name: array.where(~masks[name]) for name, array in observed.items()}
    held_out = {name: array.where(masks[name]) for name, array in observed.items()}
    return observed.assign(fitted), observed.assign(held_out)


def region_masks(array: xr.DataArray, regions: Regions) -> dict[str, np.ndarray]:
    """Each region's cells, in the order of the flattened array. By default a `region` or `site` labels them."""
    if isinstance(regions, Mapping):
        return {str(name): _box(array, str(name), box) for name, box in regions.items()}
    if regions is None and (regions := next((key for key in ("region", "site") if key in array.coords), None)) is None:
        return {}
    check_choice(f"label of the places of {array.name!r} called", regions, map(str, array.coords))
    coord = array[regions]
    labels = _broadcast(coord, array)
    flags = np.atleast_1d(coord.attrs.get("flag_values", []))
    meanings = dict(zip(flags, str(coord.attrs.get("flag_meanings", "")).split(), strict=False))
    kept = [code for code in np.unique(coord.to_numpy()[pd.notna(coord.to_numpy())]) if code != ""]
    if len(kept) > MOST_REGIONS:
        raise DataError(f"{regions} has {len(kept):,} values, and there can be {MOST_REGIONS} regions. Give others.")
    names = [meanings.get(code) or (f"{code:g}" if isinstance(code, float) else str(code)) for code in kept]
    return {name: labels == code for name, code in zip(names, kept, strict=True)}


def _date_part(array: xr.DataArray, part: str) -> xr.DataArray | None:
    for coord in array.coords.values():
        if is_time(coord):
            return getattr(coord.dt, part)
    named = [coord for name, coord in array.coords.items() if str(name).lower() == part and coord.dtype.kind in "iuf"]
    return named[0] // 1 if named else None


def _broadcast(coord: xr.DataArray, array: xr.DataArray) -> np.ndarray:
    return coord.variable.set_dims(dict(array.sizes)).to_numpy().ravel()


def _joined(arrays: Mapping[str, xr.DataArray], grids: Mapping[str, xr.DataArray], names: list[str]) -> Floats:
    return np.concatenate([(arrays[name] if arrays else grids[name] * np.nan).to_numpy().ravel() for name in names])


def _box(array: xr.DataArray, name: str, box: Any) -> np.ndarray:
    """It holds its southern and western edges, so that neighbours share no cell. It may cross the date line."""
    try:
        south, north, west, east = map(float, box)
    except (TypeError, ValueError) as error:
        raise EmulatorError(f"The region {name} must be [south, north, west, east], not {box!r}.") from error
    if not -90 <= south < north <= 90:
        raise EmulatorError(f"The region {name} must be [south, north, west, east], with south below north.")
    places = [next(filter(test, array.coords.values()), None) for test in (is_latitude, is_longitude)]
    if places[0] is None or places[1] is None:
        raise DataError(f"Boxes need a latitude and a longitude, and {array.name!r} has {listing(array.coords)}.")
    lat, lon = _broadcast(places[0], array), _broadcast(places[1], array)
    inside = (lat >= south) & ((lat < north) | (north == 90)) & ((lon - west) % 360 < ((east - west) % 360 or 360))
    if not inside.any():
        warn(f"The region {name} holds no place of {array.name!r}. A box is [south, north, west, east].")
    return inside


def _groups(
    used: np.ndarray, regions: Mapping[str, np.ndarray], months: np.ndarray | None
) -> Iterator[tuple[str, str, np.ndarray]]:
    """The positions of the values in each region and season. Masks would take the whole array's room for each."""
    seasons = {} if months is None else {name: np.isin(months, own) for name, own in SEASONS.items()}
    if sum((cells & used).any() for cells in seasons.values()) < 2:
        seasons = {}  # Annual values have dates too.
    named = {f"{name} (region)" if name == ALL else name: cells for name, cells in regions.items()}
    for region, inside in {ALL: used, **named}.items():
        within = np.flatnonzero(used & inside)
        for season, during in {ALL: used, **seasons}.items():
            if len(cells := within[during[within]]):
                yield region, season, cells


def _scores(objective: Objective, values: Floats, weights: Floats) -> tuple[float, float, float]:
    """The default's, the optimum's, and the gain in %: of the error, or of an efficiency's distance from 1."""
    (observed, *runs), weights = values, weights / weights.sum()
    if objective.fault(observed, weights):
        return np.nan, np.nan, np.nan
    default, optimal = (np.nan if np.isnan(y).any() else float(objective.score(y, observed, weights)) for y in runs)
    room = abs(1 - default if objective.name in ("nse", "kge") else default)
    gained = optimal - default if objective.maximise else default - optimal
    return default, optimal, 100 * gained / room if room else np.nan


def _mean(values: Floats, weights: Floats) -> Floats:
    kept = weights > 0
    return values[:, kept] @ weights[kept] / weights[kept].sum() if kept.any() else np.full(len(values), np.nan)


def _bias(grid: xr.DataArray, values: Floats) -> xr.DataArray | None:
    dims = [next((dim for dim in grid.dims if test(grid[dim])), None) for test in (is_latitude, is_longitude)]
    if None in dims or min(grid.sizes[dim] for dim in dims) < 2:
        return None
    errors = xr.DataArray((values - values[0]).reshape(-1, *grid.shape), dims=("source", *grid.dims))
    mean = errors.mean([dim for dim in grid.dims if dim not in dims]).transpose("source", *dims)
    coords = {"source": list(SOURCES), "lat": grid[dims[0]].to_numpy(), "lon": grid[dims[1]].to_numpy()}
    attrs = {"output": str(grid.name), "units": str(grid.attrs.get("units", ""))}
    return xr.DataArray(mean.to_numpy(), coords, list(coords), attrs=attrs)
