"""Outputs over dimensions of their own, and where each output lies among the columns of an array."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from emulators.core.types import Floats
from emulators.data.alignment import aligned
from emulators.data.coordinates import decoded
from emulators.errors import DataError, unknown

Weight: TypeAlias = str | xr.DataArray | ArrayLike | None
Weights: TypeAlias = Weight | Mapping[str, Weight]


@dataclass(frozen=True, eq=False)
class Field:
    """A map, profile or time series. Its unmasked cells, in the order of its dimensions, are columns."""

    grid: xr.DataArray
    """Each cell's weight, or NaN where it is masked, with the field's dimensions, coordinates and attributes."""
    sparse: int = 0
    """How many cells were masked because most runs lack them."""

    @property
    def dims(self) -> tuple[Hashable, ...]:
        return self.grid.dims

    @cached_property
    def cells(self) -> np.ndarray:
        """The unmasked cells' positions in the flattened grid."""
        return np.flatnonzero(~np.isnan(self.grid.to_numpy()))

    @property
    def weights(self) -> Floats:
        return self.grid.to_numpy().ravel()[self.cells]

    def fold(self, values: np.ndarray, dims: Sequence[Hashable] = ()) -> xr.DataArray:
        """From (..., cells) to (*dims, *the field's dimensions), with NaN where it is masked."""
        if len(self.cells) < self.grid.size:
            given, kind = values, np.result_type(values, np.float32)
            values = np.full((*values.shape[:-1], self.grid.size), np.nan, dtype=kind)
            values[..., self.cells] = given
        values = values.reshape((*values.shape[:-1], *self.grid.shape))
        return xr.DataArray(values, self.grid.coords, (*dims, *self.dims))

    def on(self, other: "Field", values: Floats, what: str, whose: str) -> Floats:
        """From (rows, cells) to the cells of another grid, lined up by their coordinates. NaN where this has none."""
        where = aligned(self.fold(np.arange(len(self))), other.grid, what, whose)
        at = where.to_numpy().ravel()[other.cells].astype(float)
        return np.where(np.isnan(at), np.nan, values[:, np.nan_to_num(at).astype(int)])

    def names(self, name: str) -> list[str]:
        """Such as `latent_heat[lat=2,lon=15]`."""
        names = np.array(f"{name}[", dtype=object)
        for dim, at in zip(self.dims, np.unravel_index(self.cells, self.grid.shape), strict=True):
            labels = self.grid.get_index(dim).astype(str).str.replace(r"(\.0| 00:00:00)$", "", regex=True)
            names = names + np.asarray(f"{dim}=" + labels + ("]" if dim == self.dims[-1] else ","), dtype=object)[at]
        return names.tolist()

    def __len__(self) -> int:
        return len(self.cells)


class Layout:
    """Outputs side by side: one column for a scalar, and one for each unmasked cell of a field."""

    def __init__(self, outputs: Sequence[str], fields: Mapping[str, Field]):
        self.fields = {name: fields[name] for name in outputs if name in fields}
        self.slices = side_by_side({name: len(fields[name]) if name in fields else 1 for name in outputs})
        self.size = len(outputs) + sum(len(field) - 1 for field in self.fields.values())

    @property
    def names(self) -> list[str]:
        """A name for each column."""
        parts = (self.fields[name].names(name) if name in self.fields else [name] for name in self.slices)
        return [name for part in parts for name in part]

    def positions(self, outputs: Sequence[str]) -> list[int]:
        """Where some outputs lie among the columns.

        Args:
            outputs: Their names.

        Returns:
            Their columns, in the order given.
        """
        for name in outputs:
            if name not in self.slices:
                raise DataError(unknown("output", name, self.slices))
        return [i for name in outputs for i in range(self.size)[self.slices[name]]]

    def select(self, outputs: Sequence[str]) -> "Layout":
        """The layout of some of the outputs.

        Args:
            outputs: Their names.

        Returns:
            The layout of the columns that `positions` gives.
        """
        return Layout(outputs, self.fields)

    def fold(self, values: ArrayLike, dims: Sequence[str] = (), coords: Mapping[str, Any] | None = None) -> xr.Dataset:
        """Give an array of columns its outputs' names and dimensions.

        Args:
            values: An array of shape (..., columns).
            dims: The names of its leading dimensions.
            coords: Coordinates for those.

        Returns:
            A Dataset with a variable for each output, over `dims` and then its own dimensions. Masked cells are NaN.
        """
        values = np.asarray(values)
        if values.shape[len(dims) :] != (self.size,):
            raise DataError(
                f"Expected an array over ({', '.join([*dims, f'{self.size} columns'])}), not {values.shape}."
            )
        for name, field in self.fields.items():
            if taken := [dim for dim in dims if dim in field.dims or dim in field.grid.coords]:
                raise DataError(f"The result needs the name {taken[0]!r}, so rename that dimension of {name!r}.")
        variables: dict[str, xr.DataArray | xr.Variable] = {
            name: self.fields[name].fold(values[..., part], dims)
            if name in self.fields
            else xr.Variable(dims, values[..., part.start], fastpath=True)
            for name, part in self.slices.items()
        }
        return xr.Dataset(variables, coords)


def side_by_side(widths: Mapping[str, int]) -> dict[str, slice]:
    """Adjacent slices of these widths, by name."""
    ends = accumulate(widths.values())
    return {name: slice(end - width, end) for (name, width), end in zip(widths.items(), ends, strict=True)}


def flatten(dataset: xr.Dataset) -> pd.DataFrame:
    """Variables over rows first as one table, without the cells that are NaN in every row."""
    names: list[Hashable] = []
    columns = []
    for name, array in dataset.items():
        values, rows = array.to_numpy().reshape(len(array), math.prod(array.shape[1:])), array.dims[0]
        field = Field(array.sum([rows], min_count=1)) if array.ndim > 1 else None
        names += [name] if field is None else field.names(str(name))
        columns.append(values if field is None else values[:, field.cells])
    return pd.DataFrame(np.hstack(columns), dataset.get_index(rows), names)


def nested(dataset: xr.Dataset, name: str) -> xr.Dataset:
    """Prefix every name with the field's, so that one flat result can hold fields on different grids."""
    return dataset.rename({key: f"{name}.{key}" for key in {*dataset.variables, *dataset.dims}})


def field_results(result: xr.Dataset, mark: str = "rmse") -> dict[str, xr.Dataset]:
    """Take each field's part out of a result, where its names have the prefix `NAME.`.

    Args:
        result: A result with fields, such as that of a validation.
        mark: A variable that every field's part has.

    Returns:
        By field, a Dataset of its variables in its own coordinates, without the prefix.
    """
    found = {}
    for name in (str(key).removesuffix(f".{mark}") for key in result.data_vars if str(key).endswith(f".{mark}")):
        part = result[[key for key in result.data_vars if str(key).rpartition(".")[0] == name]]
        own = {key: str(key).removeprefix(f"{name}.") for key in {*part.variables, *part.dims}}
        part = part.drop_vars([key for key in part.coords if own[key] == key and key not in part.dims])
        found[name] = part.rename({key: short for key, short in own.items() if key != short})
    return found


def on_grid(given: Weight, grid: xr.DataArray, what: str) -> Floats:
    """A number, a labelled array over some of the grid's dimensions, or a bare array of its shape, for every cell."""
    if isinstance(given, xr.DataArray):
        part = grid.isel({dim: 0 for dim in grid.dims if dim not in given.dims}, drop=True)
        given = aligned(decoded(given), part, what, "the field").variable.set_dims(grid.sizes).transpose(*grid.dims)
    try:
        array: Floats = np.ma.asarray(given, dtype=float).filled(np.nan)
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} must be numbers: {error}.") from error
    if array.shape not in ((), grid.shape):
        raise DataError(f"{what} must be a number, a DataArray, or an array of shape {grid.shape}, not {array.shape}.")
    return np.broadcast_to(array, grid.shape)
