"""Weighted sums of outputs and cells: from a user's definition to weights, and from runs to the sums' values."""

import os
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xarray as xr
from pandas.api.types import is_list_like

from emulators.core.types import Floats
from emulators.data.checks import fills_as_nan
from emulators.data.coordinates import counts_time, decoded, is_latitude, is_longitude, is_time
from emulators.data.ensemble import Ensemble
from emulators.data.fields import Field, Layout, on_grid
from emulators.data.io.netcdf import open_netcdf
from emulators.data.io.table import tidy
from emulators.data.periods import period_weights
from emulators.data.reading import cell_weights
from emulators.data.selection import label_positions, within_box
from emulators.data.units import units_conflict
from emulators.errors import DataError, EmulatorError, check_choice, counted, listing, unknown

Definitions: TypeAlias = Mapping[str, Mapping[str, Any]]
TERM_KEYS = ("mean", "sum", "weights", "mask", "equals", "factor")


@dataclass(frozen=True, eq=False)
class WeightedSum:
    """A derived output. Its variance is `factor` times what it would be if its parts erred independently."""

    weights: dict[str, Floats]
    """By output, a weight for each of its columns. No derived output is among them."""
    units: str = ""
    factor: float = 1.0

    def on(self, layout: Layout) -> tuple[np.ndarray, Floats]:
        """The columns that count, and their weights."""
        weights = np.zeros(layout.size)
        for name, own in self.weights.items():
            weights[layout.slices[name]] = own
        return np.flatnonzero(weights), weights[weights != 0]

    def same_as(self, other: "WeightedSum") -> bool:
        return (self.units, self.weights.keys()) == (other.units, other.weights.keys()) and all(
            np.allclose(own, other.weights[name], rtol=1e-12, atol=0) for name, own in self.weights.items()
        )


def read_sums(
    definitions: Definitions | None, layout: Layout, units: Mapping[str, str], known: Mapping[str, WeightedSum]
) -> dict[str, WeightedSum]:
    """The sums that these definitions add to those `known`. Each may use any before it, or repeat a known one."""
    if not isinstance(definitions, Mapping | None):
        raise DataError(f"Give derived outputs by name, as in {{change: {{late: 1, early: -1}}}}, not {definitions!r}.")
    taken = {*layout.slices, *(key for field in layout.fields.values() for key in (*field.dims, *field.grid.coords))}
    sums = dict(known)
    for given, definition in (definitions or {}).items():
        try:
            name, found = tidy(given), _read_sum(definition, layout, units, sums)
            if not (name in sums and sums[name].same_as(found)) and (name in taken or name in sums or not name):
                raise DataError("That name is taken. Choose another.")
        except EmulatorError as error:
            raise DataError(f"Derived output {given!r}: {error}") from error
        sums[name] = found
    return {name: total for name, total in sums.items() if name not in known}


def with_sums(runs: Ensemble, sums: Mapping[str, WeightedSum], layout: Layout) -> Ensemble:
    """The runs, with each sum that they lack and have the parts of. It is NaN in a run where any part is.

    `layout` has the grids that the weights are on.
    """
    have = set(runs.outputs)
    sums = {name: total for name, total in sums.items() if name not in have and total.weights.keys() <= have}
    if not sums:
        return runs
    layout = layout.select([name for name in layout.slices if any(name in total.weights for total in sums.values())])

    def extended(y: Floats) -> Floats:
        parts = replace(runs, x=np.empty((len(y), len(runs.inputs))), y=y).on(layout)
        with np.errstate(invalid="ignore", over="ignore"):
            return np.column_stack([y, *(parts[:, at] @ w for at, w in (total.on(layout) for total in sums.values()))])

    if others := runs.others:
        extreme = [name for name, total in sums.items() if total.weights.keys() & set(others.extreme)]
        others = others._replace(y=extended(others.y), extreme=[*others.extreme, *extreme])
    units = runs.units | {name: total.units for name, total in sums.items() if total.units}
    return replace(runs, outputs=[*runs.outputs, *sums], y=extended(runs.y), units=units, others=others)


def without_sums(runs: Ensemble, names: Collection[str]) -> Ensemble:
    """The runs as they were before `with_sums` added these."""
    outputs = [name for name in runs.outputs if name not in names]
    size = runs.layout.select(outputs).size
    if others := runs.others:
        others = others._replace(y=others.y[:, :size], extreme=[name for name in others.extreme if name not in names])
    units = {name: unit for name, unit in runs.units.items() if name not in names}
    return replace(runs, outputs=outputs, y=runs.y[:, :size], units=units, others=others)


def _read_sum(
    definition: object, layout: Layout, units: Mapping[str, str], earlier: Mapping[str, WeightedSum]
) -> WeightedSum:
    if not isinstance(definition, Mapping):
        raise DataError("Give it by output, as in {late: 1, early: -1} or {gpp: {mean: all}}.")
    units = {name: units.get(name, "") for name in layout.slices} | {name: own.units for name, own in earlier.items()}
    parts = {tidy(name): terms for name, terms in definition.items()}
    stated = parts.pop("units") if isinstance(parts.get("units"), str) else None
    weights: dict[str, Floats] = {}
    found = []
    for name, terms in parts.items():
        if name not in units:
            raise DataError(unknown("emulated output", name, units))
        for term in terms if isinstance(terms, list | tuple) else [terms]:
            if name in layout.fields:
                own, per = _field_term(name, layout.fields[name], term)
            else:
                own, per = np.array([_number(f"The weight of {name!r}, which is one number a run,", term)]), ""
            found.append(units[name] and f"{units[name]} {per}".strip())
            for part, inner in earlier[name].weights.items() if name in earlier else [(name, np.ones(1))]:
                weights[part] = weights.get(part, 0) + own * inner
    if not (weights := {name: own for name, own in weights.items() if own.any()}):
        raise DataError("It has no weight other than 0.")
    distinct = list(dict.fromkeys(filter(None, found)))
    if stated is None and any(units_conflict(distinct[0], unit) for unit in distinct):
        raise DataError(f"It adds {listing(map(repr, distinct))}. If the weights convert them, give its units.")
    return WeightedSum(weights, stated if stated is not None else found[0] if all(found) else "")


def _number(what: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not np.isfinite(float(value)):
        raise DataError(f"{what} must be a finite number, not {value!r}.")
    return float(value)


def _field_term(name: str, field: Field, term: object) -> tuple[Floats, str]:
    """A weight for each unmasked cell, and any units that the weights bring."""
    term = {"sum": "all", "weights": term} if isinstance(term, xr.DataArray) else term
    for key in term if isinstance(term, Mapping) else ():
        check_choice(f"key of {name} called", key, TERM_KEYS)
    if not isinstance(term, Mapping) or ("mean" in term) == ("sum" in term):
        raise DataError(
            f"{name!r} is a field over ({listing(field.dims)}). Give either its mean or its sum, as in "
            "{mean: all}, or a DataArray of weights."
        )
    is_mean, grid = "mean" in term, field.grid

    def on_cells(key: str, array: xr.DataArray) -> Floats:
        return fills_as_nan(on_grid(array, grid, f"The {key} of {name!r}").ravel()[field.cells])

    weights, per = field.weights if is_mean else np.ones(len(field)), ""
    given = term.get("weights")
    if given is None and is_mean and (weights == 1).all() and any(map(is_latitude, grid.coords.values())):
        given = "area"
    if isinstance(given, str) and given in ("area", "equal"):
        weights = cell_weights(name, grid, given if given == "area" else None, [], np.ones((1, grid.size)))
        weights = weights.ravel()[field.cells]
    elif given is not None:
        array = _array("weights", given)
        weights, per = on_cells("weights", array), str(array.attrs.get("units", ""))
    mask: Floats = np.ones(len(field))
    if "mask" in term or "equals" in term:
        mask = on_cells("mask", _array("mask", term.get("mask")))
        mask = np.isin(mask, term["equals"]).astype(float) if "equals" in term else np.nan_to_num(mask)
    total = np.zeros(len(field))
    for sign, selected in _selections(grid, term["mean" if is_mean else "sum"]):
        share = (selected if is_mean else selected > 0).ravel()[field.cells] * mask
        own = np.where(share != 0, weights, 0) * share
        if missing := int((~np.isfinite(own)).sum()):
            raise DataError(
                f"The weights of {name!r} are missing or infinite in {counted(missing, 'cell')} that it has values "
                "in. Give 0 where a cell does not count."
            )
        if not own.any():
            raise DataError(f"It selects no cell of {name!r} that has values and a weight.")
        if is_mean and own.min() < 0:
            raise DataError(f"A mean of {name!r} cannot have negative weights. Use sum.")
        total += sign * (own / own.sum() if is_mean else own)
    return total * _number("factor", term.get("factor", 1)), "" if is_mean or per == "1" else per


def _array(key: str, given: object) -> xr.DataArray:
    """As it is, or from `FILE:VARIABLE`. A file of one variable needs no name."""
    if isinstance(given, xr.DataArray):
        return given
    if not isinstance(given, str | os.PathLike):
        raise DataError(f"Give the {key} as a DataArray or as FILE.nc:VARIABLE, not a {type(given).__name__}.")
    path, variable = str(given), ""
    if ":" in path and not Path(path).expanduser().exists():
        path, _, variable = path.rpartition(":")
    with open_netcdf(Path(path).expanduser()) as dataset:
        names = list(map(str, dataset))
        if not variable and len(names) != 1:
            raise DataError(f"Name the {key} as {path}:VARIABLE. It has {listing(names)}.")
        check_choice(f"variable in {path} called", variable or names[0], names)
        return dataset[variable or names[0]].load()


def _selections(grid: xr.DataArray, selection: object) -> Iterator[tuple[int, Floats]]:
    """Each cell's share of a selection, with the sign 1; and for an anomaly, of its reference period with -1."""
    if not isinstance(selection, Mapping) and not (isinstance(selection, str) and selection == "all"):
        raise DataError(f"Select cells as all, or by coordinate, as in {{lat: [-23, 23]}}; not {selection!r}.")
    options = []
    for key, wanted in selection.items() if isinstance(selection, Mapping) else ():
        check_choice("coordinate", key, map(str, dict.fromkeys([*grid.dims, *grid.coords])))
        dims, each = grid[key].dims, _shares(grid, key, wanted)
        options.append([xr.Variable(dims, shares).set_dims(grid.sizes).to_numpy() for shares in each])
    if sum(len(each) > 1 for each in options) > 1:
        raise DataError("Only one coordinate may have an anomaly.")
    for i, sign in enumerate((1, -1)[: max(map(len, options), default=1)]):
        yield sign, np.prod([np.ones(grid.shape), *(each[min(i, len(each) - 1)] for each in options)], axis=0)


def _shares(grid: xr.DataArray, key: Hashable, wanted: Any) -> list[np.ndarray]:
    """Over one coordinate. A pair is a range of years or degrees, as elsewhere, and otherwise two labels."""
    coord = grid[key]
    values = coord.to_numpy()
    wanted = {"first": wanted.start, "last": wanted.stop, "every": wanted.step} if isinstance(wanted, slice) else wanted
    if isinstance(wanted, Mapping):
        coord = decoded(grid)[key]
        wanted = {end: value for end, value in wanted.items() if value is not None}
        # A bare year would be taken for a position.
        wanted |= {end: str(wanted[end]) for end in ("first", "last") if end in wanted and is_time(coord)}
    elif coord.ndim == 1 and counts_time(key, coord):
        try:
            return period_weights(coord, wanted, "the field")
        except DataError as error:
            raise DataError(f"{error} Select anything but whole years as {{first: ..., last: ...}}.") from error
    elif is_list_like(wanted) and (is_latitude(coord) or is_longitude(coord)):
        zeros = np.zeros(values.shape)
        side, lat, lon = ("lat", values, zeros) if is_latitude(coord) else ("lon", zeros, values)
        return [within_box({side: wanted}, lat, lon)]
    flat = xr.DataArray(coord.to_numpy().ravel(), name=key)
    chosen = flat.to_numpy()[label_positions(flat, wanted)]
    # Many cells may bear one label, as that of their biome.
    return [np.isin(coord.to_numpy(), chosen)]
