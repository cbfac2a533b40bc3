"""Selecting data: rows by a condition such as `wave == 0 and npp > 1`, and cells, levels and times by their labels."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pandas.api.types import is_list_like

from emulators.core.types import Floats, Ints
from emulators.data.conditions import evaluate, words_in
from emulators.data.coordinates import as_stamps, is_time
from emulators.data.ensemble import Ensemble
from emulators.data.fields import Field
from emulators.data.io.formats import read_table
from emulators.data.io.table import Source, Table
from emulators.data.names import Names, respellings, select
from emulators.data.observations import Observations, Observed, as_observations
from emulators.errors import DataError, check_choice, check_count, check_number, check_type, listing

RANGE_KEYS = ("first", "last", "every")


def count_runs(source: Source, stages: Mapping[str, str], limits: Observations | Observed | None = None) -> xr.Dataset:
    """Count the rows of a table, failed runs included, that meet each condition.

    Args:
        source: A path, DataFrame or Dataset.
        stages: A condition for each stage, by name. One that starts with `and` narrows the stage before it.
        limits: If given, each stage's runs whose outputs are within all these limits are counted too.

    Returns:
        A Dataset over `stage`, with each one's `condition` as a coordinate. `runs` is the number of rows that meet it.
        With `limits`, `within_limits` is the number of those whose outputs are inside all of them.

    Raises:
        DataError: If the source cannot be read, or a condition cannot be understood or names no column.

    Example:
        >>> table = {"wave": [0, 0, 0, 1], "npp": [0.2, 48, 61, 55]}
        >>> counts = em.count_runs(table, {"first": "wave == 0", "alive": "and npp > 1"})
        >>> counts["runs"].values.tolist()
        [3, 2]
    """
    if not isinstance(stages, Mapping) or not stages or not all(isinstance(stage, str) for stage in stages.values()):
        raise DataError("Give the stages as conditions by name, such as {first: wave == 0, alive: and npp > 1}.")
    table = read_table(source, [word for condition in stages.values() for word in words_in(condition)])
    chosen, before = [], np.ones(len(table.frame), dtype=bool)
    for condition in map(str.strip, stages.values()):
        narrows = condition.startswith("and ")
        before = rows_meeting(table, condition.removeprefix("and "), or_none=True) & (before if narrows else True)
        chosen.append(before)
    counts = {"runs": ("stage", np.sum(chosen, axis=1))}
    if limits is not None:
        limits = as_observations(limits)
        within = limits.within(table.spelt_as(limits.names).matrix(limits.names))
        counts["within_limits"] = ("stage", np.sum(chosen & within, axis=1))
    coords = {"stage": list(map(str, stages)), "condition": ("stage", list(stages.values()))}
    return xr.Dataset(counts, coords, {"section": "learned", "kind": "stages"})


def rows_meeting(table: Table, condition: str, *, or_none: bool = False) -> NDArray[np.bool_]:
    """Which rows meet a condition. A column is text where it is compared with quoted text, and numbers elsewhere."""

    def column(name: str, as_text: bool) -> Any:
        if name.lower() in ("true", "false") and name not in table.names:
            return np.float64(name.lower() == "true")
        name = next(iter(respellings(table.names, [name])), name)
        return np.array(table.text(name)) if as_text else table.numbers(name)

    verdicts = evaluate(
        condition, column, "comparisons of columns, such as: wave == 0 and (npp > 1 or site in ['a', 'b'])"
    )
    if not (or_none or verdicts.any()):
        raise DataError(f"No row of {table.label} meets the condition {condition!r}.")
    return np.broadcast_to(verdicts, len(table.frame))


def part_of(data: Ensemble, outputs: Names | None = None, labels: Mapping[str, Any] | None = None) -> Ensemble:
    """Some outputs of an ensemble, and some of their cells.

    `labels` has, by dimension, values of its coordinate: one, a list, or `first`, `last` and `every`.
    """
    names = select(outputs, data.outputs, "output") if outputs else data.outputs
    labels = check_type("The selection", labels or {}, Mapping)  # type: ignore[type-abstract]
    dims = [str(dim) for name in names if name in data.fields for dim in data.fields[name].dims]
    if not names or (labels and not dims):
        raise DataError("These outputs have no dimensions to select from." if names else "No output is left.")
    for dim in labels:
        check_choice("dimension", dim, dims)
    fields, columns = {}, []
    for name in names:
        part = data.layout.slices[name]
        own = np.arange(part.start, part.stop)
        if field := data.fields.get(name):
            at = {dim: label_positions(field.grid[dim], labels[dim]) for dim in labels if dim in field.dims}
            fields[name] = Field(field.grid.isel(at))
            own = field.fold(own).isel(at).to_numpy().ravel()[fields[name].cells].astype(int)
            if not len(own):
                raise DataError(f"Every selected cell of {name} is masked.")
        columns.append(own)
    units = {name: data.units[name] for name in names if name in data.units}
    return replace(data, outputs=names, y=data.y[:, np.concatenate(columns)], fields=fields, units=units)


def label_positions(coord: xr.DataArray, wanted: Any) -> np.ndarray:
    """Where a coordinate has one label, those of a list, or those from `first` to `last`."""
    values, name = coord.to_numpy(), str(coord.name)
    if is_time(coord):
        return positions(name, wanted, len(values), as_stamps(coord).tolist())

    def find(label: Any) -> int:
        numbers = values.dtype.kind == "f" and isinstance(label, int | float)
        same = np.isclose(values, label, rtol=1e-5, atol=0) if numbers else values.astype(str) == str(label)
        if not same.any():
            raise DataError(f"There is no {name} {label!r}. Choose from: {listing(values, 12)}.")
        return int(np.abs(values - label).argmin() if numbers else same.argmax())

    if not isinstance(wanted, Mapping):
        found = np.unique([find(label) for label in (wanted if is_list_like(wanted) else [wanted])])
    else:
        for key in wanted:
            check_choice(f"key of {name} called", key, RANGE_KEYS)
        if values.dtype.kind in "iuf":
            ends = wanted.get("first", values.min()), wanted.get("last", values.max())
            for key, end in zip(RANGE_KEYS, ends, strict=False):
                check_number(key, end, -np.inf, np.inf)
            found = np.flatnonzero((values >= min(ends)) & (values <= max(ends)))
        else:
            found = np.arange(find(wanted.get("first", values[0])), find(wanted.get("last", values[-1])) + 1)
        found = found[:: check_count("every", wanted.get("every", 1), 1)]
    if not len(found):
        raise DataError(f"{name} = {wanted!r} selects nothing.")
    return found


def positions(what: str, chosen: Any, size: int, stamps: Sequence[str] = ()) -> Ints:
    """One position, a list, or `first`, `last` and `every`. Among `stamps`, a date may stand for a position."""

    def span(item: Any) -> tuple[int, int]:
        if isinstance(item, Integral | float) or not stamps:
            return (check_count(f"Each of {what}", item, 0, size - 1),) * 2
        start = re.sub(r"(?<=\d)[T_](?=\d)", " ", str(item).strip()).removesuffix(".000000000")
        found = [
            i for i, stamp in enumerate(stamps) if stamp.startswith(start) and not stamp[len(start) :][:1].isdigit()
        ]
        if not found:
            raise DataError(f"The runs have no time {item}. They go from {stamps[0]} to {stamps[-1]}.")
        return found[0], found[-1]

    if chosen is None:
        return np.arange(size)
    if isinstance(chosen, slice):
        chosen = range(size)[chosen]
    if isinstance(chosen, Mapping):
        for key in chosen:
            check_choice(f"key of {what} called", key, RANGE_KEYS)
        first, last = span(chosen.get("first", 0))[0], span(chosen.get("last", size - 1))[1]
        at = np.arange(first, last + 1, check_count("every", chosen.get("every", 1), 1))
    else:
        spans = map(span, chosen if is_list_like(chosen) else [chosen])
        at = np.unique([i for first, last in spans for i in range(first, last + 1)])
    if not len(at):
        raise DataError(f"{what} = {chosen!r} selects nothing.")
    return at


def ends_of(key: str, value: Any) -> tuple[Any, Any]:
    """The first and last of a range, or one number twice."""
    if isinstance(value, Mapping) or (is_list_like(value) and len(value) != 2):
        raise DataError(f"{key} must be one number, or [first, last]; not {value!r}.")
    return tuple(value) if is_list_like(value) else (value, value)


def box_edges(place: Mapping[str, Any]) -> tuple[float, ...]:
    """South, north, west and east."""
    ends = (*ends_of("lat", place.get("lat", (-90, 90))), *ends_of("lon", place.get("lon", (0, 360))))
    for key, value, most in zip(("lat", "lat", "lon", "lon"), ends, (90, 90, 360, 360), strict=True):
        check_number(key, value, -most, most)
    return min(ends[:2]), max(ends[:2]), *ends[2:]


def within_box(place: Mapping[str, Any], lat: Floats, lon: Floats) -> NDArray[np.bool_]:
    """Which cells lie in a box of latitude and longitude.

    It runs east from its first longitude, across any meridian. The slack allows for float32.
    """
    south, north, west, east = box_edges(place)
    width, slack = 360 if east - west >= 360 else (east - west) % 360, 1e-4
    return (lat >= south - slack) & (lat <= north + slack) & ((lon - west + slack) % 360 <= width + 2 * slack)
