"""Gridded validation and prediction: scores by scenario, biome and period, and predictions as a NetCDF file."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from emulators.core.files import PathLike
from emulators.core.types import Floats, Ints
from emulators.data.checks import is_fill
from emulators.data.ensemble import Ensemble, describe
from emulators.data.grids.forcing import Initial
from emulators.data.grids.lattice import Resolution, checked_resolution
from emulators.data.grids.plan import check_same_units
from emulators.data.grids.reading import Join, RowBlock, as_trained, checked_options
from emulators.data.grids.sources import GridSource, open_sources
from emulators.data.grids.weights import cell_weights
from emulators.data.grids.writing import write_grid
from emulators.data.sums import with_sums
from emulators.emulator import Emulator, RangeWatch
from emulators.errors import DataError, EmulatorError, check_choice, check_count, check_type, counted, warn
from emulators.validation.cross_validation import in_other_scenarios
from emulators.validation.rollout import predict_rows
from emulators.validation.rollout_blocks import MARKS, BlockedRollout
from emulators.validation.scores import SCORES, error_scores, half_width, prediction_error

ALL = "all"
PERIOD = 50
MOST_TRAJECTORY_VALUES = 5_000_000
_MEANINGS = {
    "runs": "rows scored",
    "coverage": "share of rows inside the 95 % interval",
    "trajectory_true": "mean of the simulator's cells",
    "trajectory_predicted": "mean of the emulator's cells",
    "total_true": "sum of the simulator's cells, each times its weight",
    "total_predicted": "sum of the emulator's cells, each times its weight",
    "map_true": "mean of the true values",
    "map_bias": "mean of predicted - true",
    "map_rmse": "root mean square error",
}

ScoredPeriods = Mapping[str, Sequence[int]] | Sequence[Sequence[int]] | int


def grid_scores(
    emulator: Emulator,
    data: Ensemble,
    *,
    periods: ScoredPeriods = PERIOD,
    weights: GridSource | None = None,
    resolution: Resolution | None = None,
) -> xr.Dataset:
    """Score gridded rows by scenario, biome and period.

    Args:
        emulator: One of scalar outputs.
        data: Rows from `read_grid`, which should be the test side of `split_cells`.
        periods: A length in years; or (first, last) pairs, in a list or by name. They may overlap.
        weights: `area`; or a table or map of one variable, such as each cell's land area. By default all count alike.
        resolution: For `area`, the cells' size in degrees, or (lat, lon). The areas are then in m², and give totals.

    Returns:
        `runs`, `rmse`, `nrmse`, `mae`, `relative_bias`, `r2` and `coverage` over (output, scenario, biome, period).
        Each of the last three begins with `all`. `trajectory_true` and `trajectory_predicted` are means of the cells
        over (output, scenario, biome, year). `map_true`, `map_bias` and `map_rmse` lie over (output, scenario, cell).
        With a `resolution` or a source of weights, `total_true` and `total_predicted` are the trajectories as weighted
        sums, in the output's units times `attrs["weight_units"]`; but not for the sample that a stream keeps.

    Raises:
        DataError: If the rows have no cells, their names or units are not the emulator's, a period holds no row, a
            cell has no weight, or the emulator's outputs are fields.
        EmulatorError: If a period is not a first and a last year, or a resolution is given without `area`.

    Example:
        >>> emulator = em.from_function(lambda x: 2 * x, {"a": (0, 1)})
        >>> rows = pd.DataFrame({"cell": [1, 1, 2, 2], "year": [2000, 2001] * 2, "a": [0.1, 0.2, 0.6, 0.7]})
        >>> data = em.read_grid(rows.eval("y = 2 * a - 0.5"), ["a"], ["y"])
        >>> em.grid_scores(emulator, data)["map_bias"].squeeze().round(3).values.tolist()
        [0.5, 0.5]
    """
    _check_scalar(emulator)
    labels = check_type("data", data, Ensemble).labels
    if "cell" not in labels or not len(data):
        raise DataError("There are no rows to score." if labels else "These rows have no cells. Use read_grid.")
    data = with_sums(data, emulator.derived, emulator.layout)
    outputs = [name for name in data.outputs if name in emulator.outputs] or data.outputs
    columns = emulator.positions(outputs, [data.units.get(name, "") for name in outputs])
    for name in (name for name in emulator.inputs if name in data.space):
        check_same_units(name, data.space[name].units, "these rows", emulator.space[name].units, "the emulator")
    for name, used in () if emulator.data is None else emulator.data.derived_with.items():
        if (own := data.derived_with.get(name, used)) != used:
            warn(f"These rows were read with {name}={own!r}, but the emulator was trained with {name}={used!r}.")
    trained = {} if emulator.data is None else emulator.data.labels
    cell, cells = pd.factorize(labels["cell"])
    first = np.flatnonzero(~pd.Index(cell).duplicated())
    weight = cell_weights(data, weights, resolution)
    familiar, held_out = np.isin(cells, trained.get("cell", [])), in_other_scenarios(emulator, data)
    # A test of scenarios alone is in the training cells by design.
    if seen := len(np.unique(cell[familiar[cell] & ~held_out])):
        warn(f"The emulator was trained on {counted(seen, 'cell')} of these {len(cells):,}, so the scores flatter it.")
    mean, sd = (values[:, columns] for values in predict_rows(emulator, data))

    scenario, scenarios = _coded(data, "scenario", sort=False)
    biome, biomes = _coded(data, "biome", sort=True)
    if "year" in labels:
        year, years = pd.factorize(labels["year"], sort=True)
    else:
        year, years = np.zeros_like(cell), np.zeros(0, int)
    spans = _periods(periods, years)
    shape = len(scenarios), len(biomes), max(1, len(years))
    if np.prod(shape) > MOST_TRAJECTORY_VALUES:
        raise DataError(f"{shape[1]:,} biomes in {shape[2]:,} years are too many to score. Is that column the biome?")
    # Sums over the finest groups, from which every coarser one is added up.
    group = np.ravel_multi_index((scenario, biome, year), shape)
    place = scenario * len(cells) + cell
    chosen = [np.ones(shape[2], dtype=bool), *((years >= first) & (years <= last) for first, last in spans.values())]
    each = [
        _grouped_scores(true, mean[:, i], sd[:, i], weight.values[cell], group, shape, chosen, place, len(cells))
        for i, true in enumerate(data.columns(outputs).T)
    ]
    last_dims = {"trajectory": ("biome", "year"), "total": ("biome", "year"), "map": ("cell",)}
    wanted = {"trajectory": len(years), "total": weight.units is not None and not data.sampled_from}
    result = xr.Dataset(
        {
            name: (
                ("output", "scenario", *last_dims.get(name.split("_")[0], ("biome", "period"))),
                np.array([scores[name] for scores in each]),
                {"long_name": _MEANINGS.get(name) or SCORES[name]},
            )
            for name in each[0]
            if wanted.get(name.split("_")[0], True)
        },
        {
            "output": outputs,
            "units": ("output", emulator.units_of(outputs)),
            "scenario": [ALL, *scenarios],
            "biome": [ALL, *biomes],
            "period": [ALL, *spans],
            "cell": cells,
            **({"year": years} if len(years) else {}),
            **{name: ("cell", labels[name][first]) for name in ("lon", "lat") if name in labels},
        },
        {"method": "grid_scores", "rows": len(data), "trained_cells": seen},
    )
    if not len(years):
        result = result.isel(year=0, missing_dims="ignore")
    if other := int(familiar.sum()) - seen:
        result.attrs["cells_trained_in_other_scenarios"] = other
    if weight.name:
        result.coords["weight"] = "cell", weight.values
        result.attrs |= {"weights": weight.name, "weight_units": weight.units or ""}
    result.coords["held_out"] = "scenario", [False, *(np.bincount(scenario, ~held_out, len(scenarios)) == 0)]
    return result.isel({dim: [0] for dim in ("scenario", "biome") if dim not in labels})


def _coded(data: Ensemble, name: str, sort: bool) -> tuple[Ints, list[str]]:
    if name not in data.labels:
        return np.zeros(len(data), dtype=np.int64), [""]
    codes, words = pd.factorize(data.labels[name], sort=sort)
    return codes, [f"{word} ({name})" if word == ALL else str(word) for word in words]


def _periods(periods: ScoredPeriods, years: Ints) -> dict[str, tuple[int, int]]:
    if not isinstance(periods, Mapping | Sequence):
        length = check_count("periods", periods, 1)
        if not len(years) or np.ptp(years) < length:
            return {}
        starts = np.unique(years // length * length).tolist()
        ends = [int(years[years < start + length].max()) for start in starts]
        periods = [(int(years[years >= start].min()), end) for start, end in zip(starts, ends, strict=True)]
        # A few years at the end, such as 2100 alone, go with the period before.
        if len(periods) > 2 and periods[-1][1] - periods[-1][0] + 1 < length / 5:
            periods = [*periods[:-2], (periods[-2][0], periods[-1][1])]
    spans = {}
    for name, pair in periods.items() if isinstance(periods, Mapping) else ((None, pair) for pair in periods):
        if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
            raise EmulatorError(f"A period is its first and last year, such as [2070, 2100], not {pair!r}.")
        first = check_count("A period's first year", pair[0], -1_000_000)
        last = check_count("A period's last year", pair[1], first)
        if name == ALL:
            raise DataError("The name 'all' is taken.")
        if not ((years >= first) & (years <= last)).any():
            raise DataError(f"No row lies in {first} to {last}.")
        spans[str(name or (f"{first}–{last}" if last > first else first))] = first, last
    return spans


@np.errstate(divide="ignore", invalid="ignore")
def _grouped_scores(
    true: Floats,
    mean: Floats,
    sd: Floats,
    weight: Floats,
    group: Ints,
    shape: tuple[int, int, int],
    periods: list,
    place: Ints,
    cells: int,
) -> dict[str, Floats]:
    scored = ~np.isnan(true + mean + sd) & (weight > 0)
    true, mean, sd, weight = (values[scored] for values in (true, mean, sd, weight))
    group, place = group[scored], place[scored]
    # About a middle value, or the variance of a large stock would be lost to rounding.
    centre = true.mean() if len(true) else 0.0
    error = prediction_error(true, mean)
    inside = np.abs(error) <= half_width(0.95) * sd
    size = int(np.prod(shape))

    def yearly(values: np.ndarray | None, how: np.ufunc = np.add) -> Floats:
        """(scenarios, biomes, years), each of the first two with `all`."""
        if how is np.add:
            totals = np.bincount(group, values, size)
        else:
            how.at(totals := np.full(size, -np.inf), group, values)
        return _with_all(_with_all(totals.reshape(shape), 1, how), 0, how)

    def pooled(totals: Floats, how: np.ufunc = np.add) -> Floats:
        return np.stack([how.reduce(totals[..., years], axis=-1) for years in periods], axis=-1)

    def mapped(values: Floats | None) -> Floats:
        return _with_all(np.bincount(place, values, shape[0] * cells).reshape(-1, cells), 0, np.add)

    counts, area, by_cell = yearly(None), yearly(weight), mapped(None)
    terms = error, np.abs(error), error**2, true - centre, (true - centre) ** 2, inside
    errors, _, _, shifts, *_ = sums = [yearly(weight * term) for term in terms]
    bias, absolute, squared, shift, moment, coverage = (pooled(totals) / pooled(area) for totals in sums)
    # Scenarios are alternatives, so their totals do not add up.
    whole = np.where(area > 0, area, np.nan)
    whole[0, :, (counts[1:, 0] > 0).sum(axis=0) > 1] = np.nan
    spread = pooled(yearly(true, np.maximum), np.maximum) + pooled(yearly(-true, np.maximum), np.maximum)
    return {
        "runs": pooled(counts),
        **error_scores(bias, absolute, squared, shift + centre, variance=moment - shift**2, spread=spread),
        "coverage": coverage,
        "trajectory_true": centre + shifts / area,
        "trajectory_predicted": centre + (shifts + errors) / area,
        "total_true": centre * whole + shifts,
        "total_predicted": centre * whole + shifts + errors,
        "map_true": mapped(true) / by_cell,
        "map_bias": mapped(error) / by_cell,
        "map_rmse": np.sqrt(mapped(error**2) / by_cell),
    }


def _with_all(values: np.ndarray, axis: int, how: np.ufunc) -> np.ndarray:
    return np.concatenate([how.reduce(values, axis=axis, keepdims=True), values], axis=axis)


def predict_grid(
    emulator: Emulator,
    source: GridSource,
    path: PathLike,
    *,
    layout: str = "auto",
    resolution: Resolution | None = None,
    initial: Initial | None = None,
    start: int | None = None,
    **options: Any,
) -> int:
    """Predict on a grid, and write `<output>_mean` and `<output>_sd` over (scenario, time, lat, lon) as CF NetCDF.

    Dimensions that the source lacks are left out. The file appears only once it is whole.
    An emulator with state is rolled out, some cells at a time, and the file also has `lead` and `outside`.

    Args:
        emulator: One of scalar outputs.
        source: As for `read_grid`. It needs the emulator's inputs, or what they are derived from.
        path: The file to write, whose name ends in `.nc`.
        layout: `map`; `cells`, for one dimension in place of lat and lon; or `auto`, a map if the source is one, or
            if the cells' resolution is known.
        resolution: The cells' size in degrees, or (lat, lon), for the map and the cell bounds. By default it is known
            only where the source states its bounds, or enough cells touch.
        initial: For an emulator with state, as for `rollout`.
        start: Likewise.
        options: `units`, `rename`, `where`, `disturbed` and `initial_year`, as for `read_grid`.
            The last two are by default those of the training rows.

    Returns:
        The number of rows that were predicted.

    Raises:
        DataError: If the source cannot be read, lacks an input or has it in other units; the outputs are fields;
            or a map is asked for, and the cells lie on none of known resolution.
        EmulatorError: If `path` is not a `.nc` file, is one of the sources, or cannot be written; or `resolution`
            is no size.

    Example:
        >>> emulator = em.from_function(lambda x: 2 * x, {"a": (0, 1)})
        >>> drivers = xr.Dataset({"a": (("lat", "lon"), [[0, 0.25], [0.5, 1]])}, {"lat": [10, 11], "lon": [20, 21]})
        >>> em.predict_grid(emulator, drivers, "y.nc")
        4
        >>> xr.load_dataset("y.nc")["y_mean"].values.tolist()
        [[0.0, 0.5], [1.0, 2.0]]
    """
    _check_scalar(emulator)
    check_choice("layout", layout, ("auto", "map", "cells"))
    size = checked_resolution(resolution)
    if not isinstance(path, str | os.PathLike):
        raise EmulatorError("predict_grid takes the emulator, the source, and then the path to write.")
    target = Path(path).expanduser()
    if target.suffix != ".nc":
        raise EmulatorError(
            f"Predictions on a grid are written as NetCDF. Give a name that ends in .nc, not {target.name}."
        )
    variables = {}
    for name, units in emulator.units.items():
        variables[f"{name}_mean"] = {"long_name": name, "units": units, "ancillary_variables": f"{name}_sd"}
        variables[f"{name}_sd"] = {"long_name": f"standard deviation of the emulator's {name}", "units": units}

    attrs = {"title": "Emulator predictions", "source": f"emulators {version('land-emulators')}, {emulator.model}"}
    # In float32 a budget would close to seven digits only.
    precision = "f8" if emulator.budgets else "f4"
    with ExitStack() as stack:
        sources = open_sources(source, stack)
        if any(Path(opened.origin.label).resolve() == target.resolve() for opened in sources):
            raise EmulatorError(f"{target} is one of the sources. Write the predictions to another file.")
        if emulator.state:
            rolled = BlockedRollout(emulator, sources, initial, start, options, target.parent)
            variables |= {name: {"long_name": meaning} for name, meaning in MARKS.items()}
            return write_grid(rolled.reader.join, rolled.blocks(), variables, target, attrs, layout, size, precision)
        if initial is not None or start is not None:
            raise EmulatorError("initial and start are for an emulator with state, and this one has none.")
        trained = checked_options(as_trained(emulator.data, options))
        join = Join(sources, emulator.inputs, [], trained, emulator.space, bounded=True)
        watch, missing = RangeWatch(emulator), 0

        def predicted(block: RowBlock) -> RowBlock:
            nonlocal missing
            for name in emulator.inputs:
                own = join.units.get(name, ""), join.stated_in.get(name, "")
                check_same_units(name, *own, emulator.space[name].units, "the emulator")
            x = np.array(block.columns).T
            sound = np.asarray(~_unusable(x, watch).any(axis=1))
            missing += len(x) - int(sound.sum())
            x = x if sound.all() else x[sound]
            watch.see_array(x)
            values = np.full((len(sound), len(variables)), np.nan, dtype=precision)
            if len(x):
                with torch.no_grad():
                    mean, variance = emulator.moments(torch.from_numpy(x))
                values[sound] = torch.stack([mean, variance.sqrt()], dim=2).flatten(1).cpu().numpy()
            return block._replace(columns=list(values.T))

        rows = write_grid(join, map(predicted, join.blocks()), variables, target, attrs, layout, size, precision)
    gaps = [f"There is no prediction in {counted(missing, 'row')} with a missing input."] if missing else []
    if notes := [*describe(join.findings, join.noun), *gaps]:
        warn("\n".join(notes))
    watch.warn()
    return rows - missing


def _unusable(x: Floats, watch: RangeWatch) -> np.ndarray:
    """A block may hold nothing but fill values, so they are judged beside the training range."""
    ends = np.stack([watch.low.cpu().numpy(), watch.high.cpu().numpy()])
    unusable = ~np.isfinite(x)
    if (((x < ends[0]) | (x > ends[1])).any(axis=0) | np.isinf(ends).any(axis=0)).any():
        unusable |= is_fill(np.vstack([ends, x]))[2:] & ~((x >= ends[0]) & (x <= ends[1]) & np.isfinite(ends[0]))
    return unusable


def _check_scalar(emulator: Emulator) -> None:
    if check_type("emulator", emulator, Emulator).fields:
        raise DataError("This emulator's outputs are fields, which have their own grid. Use predict and holdout.")
