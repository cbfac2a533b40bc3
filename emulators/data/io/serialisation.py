"""Labelled arrays as JSON and plain numeric arrays, which is all that a checkpoint holds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from emulators.core.types import Arrays

Entry = dict[str, Any]


def pack_array(values: np.ndarray, key: str, arrays: Arrays) -> Entry:
    """Numbers and dates go among the `arrays`, under `key`. Text stays in the entry."""
    entry: Entry = {"array": key}
    if values.dtype.kind in "mM":
        entry["dtype"], values = values.dtype.str, values.view(np.int64)
    elif values.dtype == object and values.size and hasattr(values.flat[0], "calendar"):
        encoded = xr.coders.CFDatetimeCoder().encode(xr.Variable("time", values.ravel()))
        entry["dates"], values = encoded.attrs, encoded.to_numpy().reshape(values.shape)
    elif values.dtype.kind not in "biuf":
        return {"text": values.astype(str).tolist()}
    arrays[key] = values.astype(values.dtype.newbyteorder("="), copy=False)
    return entry


def unpack_array(entry: Entry, arrays: Arrays) -> np.ndarray:
    """The inverse of `pack_array`."""
    if "text" in entry:
        return np.array(entry["text"], dtype=object)
    values = arrays[entry["array"]]
    if "dates" in entry:
        encoded = xr.Variable("time", values.ravel(), entry["dates"])
        return xr.coders.CFDatetimeCoder(use_cftime=True).decode(encoded).to_numpy().reshape(values.shape)
    return values.view(entry["dtype"]) if "dtype" in entry else values


def pack(dataset: xr.Dataset, prefix: str, arrays: Arrays) -> Entry:
    """A Dataset as an entry and `arrays`. Scores stay in the entry, where any JSON reader finds them."""
    large = {name: array for name, array in dataset.variables.items() if array.dims not in ((), ("output",))}
    index = {
        name: {
            "dims": array.dims,
            "attrs": _plain(array.attrs),
            **pack_array(array.to_numpy(), f"{prefix}/{name}", arrays),
        }
        | ({"coordinate": True} if name in dataset.coords else {})
        for name, array in large.items()
    }
    return {**dataset.drop_vars(large).to_dict(), "arrays": index}


def unpack(entry: Entry, arrays: Arrays) -> xr.Dataset:
    """The inverse of `pack`."""
    large = {name: (item["dims"], unpack_array(item, arrays), item["attrs"]) for name, item in entry["arrays"].items()}
    scores = xr.Dataset.from_dict(entry)
    undefined = {name: score.astype(float) for name, score in scores.items() if score.dtype == object}
    coordinates = {name: large.pop(name) for name, item in entry["arrays"].items() if "coordinate" in item}
    return scores.assign(undefined).assign_coords(coordinates).assign(large)


def _plain(attrs: Mapping[Any, Any]) -> Entry:
    """Strict JSON has no NaN, so a fill value goes."""
    arrays = {str(key): np.asarray(value) for key, value in attrs.items()}
    return {
        key: (value if value.dtype.kind in "biuf" else value.astype(str)).tolist()
        for key, value in arrays.items()
        if value.dtype.kind != "f" or np.isfinite(value).all()
    }
