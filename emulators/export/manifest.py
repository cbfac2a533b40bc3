"""An export's manifest: names, order, units, training ranges and where each field's cells lie."""

import hashlib
import json
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr

from emulators.checkpoint.file import Manifest
from emulators.composition import fitted_parts
from emulators.data.fields import Field
from emulators.data.grids.chains import previous
from emulators.emulator import Emulator, RangeWatch, common_range

FORMAT = 1
MANIFEST = "manifest.json"


def describe(emulator: Emulator) -> Manifest:
    """Inputs and outputs are listed in the order of the columns, which count from 0, as categories do."""
    watch, parts = RangeWatch(emulator), fitted_parts(emulator)
    trained = np.column_stack(common_range(parts, len(emulator.space), lambda own: own.training_data().extent)).tolist()
    runs = {data.hash: data.sampled_from or len(data) for data in (part.emulator.training_data() for part in parts)}
    supported = np.column_stack([watch.low.cpu(), watch.high.cpu()]).tolist()
    inputs = [
        {
            "name": parameter.name,
            "column": i,
            "units": parameter.units,
            "scale": parameter.scale,
            "training_range": trained[i],
            "supported_range": supported[i],
            **({"scale": "category", "categories": parameter.categories} if parameter.categories else {}),
        }
        for i, parameter in enumerate(emulator.space)
    ]
    outputs = [
        {
            "name": spec.name,
            "column": part.start,
            "columns": part.stop - part.start,
            "units": spec.units,
            "transform": spec.transform,
            "lower": spec.lower,
            "upper": spec.upper,
            **({"field": _field(emulator.fields[spec.name])} if spec.name in emulator.fields else {}),
        }
        for spec, part in zip(emulator.specs, emulator.layout.slices.values(), strict=True)
    ]
    manifest = {
        "format": FORMAT,
        "written_by": f"land-emulators {version('land-emulators')}",
        "title": emulator.config.get("title"),
        "model": emulator.model,
        "training_runs": min(runs.values()),
        "data_hash": " ".join(runs),
        "input_columns": len(inputs),
        "output_columns": emulator.layout.size,
        "inputs": inputs,
        "outputs": outputs,
        **({"budgets": emulator.budgets} if emulator.budgets else {}),
        **_dynamics(emulator),
        "not_fitted": emulator.failures,
    }
    # Strict JSON has no NaN or infinity.
    return json.loads(json.dumps(manifest, default=_plain), parse_constant=lambda _: None)


def fingerprint(emulator: Emulator) -> str:
    """Tells one trained emulator from another."""
    digest = hashlib.sha256(repr((emulator.model, emulator.settings, emulator.specs, list(emulator.space))).encode())
    for _, value in sorted(emulator.predictor.state_dict().items()):
        digest.update(value.numpy().tobytes())
    return digest.hexdigest()


def embedded(emulator: Emulator) -> str:
    """The copy that an artefact carries inside, so that it can travel alone."""
    return json.dumps(describe(emulator))


def _dynamics(emulator: Emulator) -> Manifest:
    """A host copies each state's output column to its input column, and keeps the lagged inputs up to date."""
    if (dynamics := emulator.dynamics) is None:
        return {}
    state, inputs = dynamics.state, emulator.inputs
    return {
        "state": state,
        "state_input_columns": [inputs.index(previous(name)) for name in state],
        "state_output_columns": emulator.positions(state),
        "step_years": dynamics.step,
        "lagged_inputs": [
            {"name": lag.name, "mean_of": inputs[lag.source], "steps_ago": [lag.nearest, lag.furthest]}
            for lag in dynamics.lagged
        ],
    }


def _field(field: Field) -> dict[str, Any]:
    """`cells` gives each column's place in the grid, flattened with its last dimension varying fastest."""
    return {
        "dims": field.dims,
        "shape": field.grid.shape,
        "coords": {str(name): _coordinate(array) for name, array in field.grid.coords.items()},
        "cells": field.cells,
    }


def _coordinate(array: xr.DataArray) -> dict[str, Any]:
    values = array.to_numpy()
    values = values.astype(str) if values.dtype.kind in "mMS" else values
    return {"dims": array.dims, "units": array.attrs.get("units", ""), "values": values}


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
