"""Some of an ensemble's outputs, and of their places, levels and times."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from pandas.api.types import is_list_like

from emulators.data.alignment import as_stamps, is_time
from emulators.data.ensemble import Ensemble
from emulators.data.fields import Field
from emulators.data.names import Names, select
from emulators.data.windows import RANGE_KEYS, positions
from emulators.errors import DataError, check_choice, check_count, check_number, check_type, listing


def part_of(data: Ensemble, outputs: Names | None = None, labels: Mapping[str, Any] | None = None) -> Ensemble:
    """`labels` has, by dimension, values of its coordinate: one, a list, or `first`, `last` and `every`."""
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
