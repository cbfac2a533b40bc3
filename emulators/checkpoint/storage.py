"""Saving and loading: what an emulator puts in a checkpoint, and how it is rebuilt from one."""

import math
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from importlib import metadata
from typing import Any, TypeVar

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.checkpoint.file import Manifest, read_checkpoint, write_checkpoint
from emulators.composition import Use, compose
from emulators.core.devices import Device, resolve_device
from emulators.core.files import PathLike
from emulators.core.types import Arrays
from emulators.data.budgets import Budget
from emulators.data.ensemble import LARGE_TABLE, Ensemble, Finding, OtherRuns
from emulators.data.fields import Field
from emulators.data.folds import spread_sample
from emulators.data.grids.chains import Lagged
from emulators.data.held_out import HeldOutErrors
from emulators.data.io.serialisation import pack, pack_array, unpack, unpack_array
from emulators.data.space import Space
from emulators.data.sums import WeightedSum
from emulators.emulator import Emulator, Validations
from emulators.errors import CheckpointError, EmulatorError
from emulators.models import make_model
from emulators.models.auto import BLEND, Auto
from emulators.models.base import Choice, Predictor
from emulators.models.budgets import Budgeted, Projection
from emulators.models.principal_components import Basis, Expanded, reduced_outputs
from emulators.models.scaling import Output, Scaled
from emulators.models.stepped import Dynamics, Stepped, as_changes

PROBE_TOLERANCE = 1e-3
"""As a share of each output's range. Another machine's rounding stays far below it."""
PROBED_CELLS = 50
SAMPLED_ROWS = 2000
_PLAIN = ("outputs", "members", "units", "filtered", "sampled_from")

T = TypeVar("T")


def save(emulator: Emulator, path: PathLike) -> None:
    arrays: Arrays = {}
    manifest = _pack(emulator, arrays)
    rows = probe_rows(emulator.typical_runs)
    mean, sd = _predict(emulator, rows)
    probe = {"rows": rows.tolist(), "mean": mean.tolist(), "sd": sd.tolist()}
    write_checkpoint(path, manifest | {"probe": probe, "versions": _versions()}, arrays)


def _pack(emulator: Emulator, arrays: Arrays) -> Manifest:
    fitted = emulator.unbudgeted
    if fitted.parts:
        data, structure = fitted.data and _sample(fitted.data), _pack_parts(fitted, arrays)
    else:
        data, structure = _sample(fitted.training_data()), {}
        arrays |= {f"predictor/{name}": value.cpu().numpy() for name, value in fitted.predictor.state_dict().items()}
    return {
        "model": emulator.model,
        "settings": emulator.settings,
        "seed": emulator.seed,
        "inputs": emulator.space.to_records(),
        "outputs": [asdict(spec) for spec in fitted.specs],
        **({"derived": _pack_sums(emulator.derived, arrays)} if emulator.derived else {}),
        **({"budgets": _pack_budgets(emulator.budgeted)} if emulator.budgeted else {}),
        **(_pack_dynamics(emulator.dynamics, arrays) if emulator.dynamics else {}),
        "failures": emulator.failures,
        **({"components": emulator.components, "given_components": emulator.given_components} if fitted.fields else {}),
        **structure,
        "data": data and _pack_data(data, arrays),
        "validation": {
            name: pack(_thinned(result, data), f"validation/{name}", arrays)
            for name, result in emulator.validation.items()
        },
        **({"choice": emulator.choice._asdict()} if emulator.choice else {}),
        **({"held_out": emulator.held_out.pack(data, arrays)} if emulator.held_out else {}),
        "config": emulator.config,
    }


def _pack_parts(emulator: Emulator, arrays: Arrays) -> Manifest:
    """Each emulator that it is made of is stored once, as a checkpoint of its own would hold it."""
    sources, entries = list(dict.fromkeys(part.emulator for part in emulator.parts)), []
    for i, source in enumerate(sources):
        own: Arrays = {}
        entries.append(_pack(source, own))
        arrays |= {f"sources/{i}/{name}": array for name, array in own.items()}
    arrays |= {f"parts/{i}": np.array(part.own) for i, part in enumerate(emulator.parts)}
    parts = [
        {"label": part.label, "source": sources.index(part.emulator), "inputs": part.inputs} for part in emulator.parts
    ]
    return {"sources": entries, "parts": parts}


def probe_rows(data: Ensemble) -> np.ndarray:
    """Between runs, where the prediction depends on the hyperparameters as well as on the data."""
    x = _sample(data).x
    return data.space.between(x[:3], x[-3:])


def load(path: PathLike, device: Device = "auto") -> Emulator:
    """Load a checkpoint, and check that it still gives the predictions recorded in it. Nothing is unpickled.

    Args:
        path: A file that `Emulator.save` or the `train` command wrote.
        device: `auto`, `cpu` or `cuda`.

    Returns:
        The `Emulator`, with its validation results and held-out errors.

    Raises:
        CheckpointError: If the file is missing, damaged, not an emulator, from a later version, or no longer gives
            its recorded predictions.
        EmulatorError: If there is no such device.

    Example:
        >>> runs = pd.DataFrame({"a": np.linspace(0, 1, 20)}).eval("y = 2 * a")
        >>> em.fit(em.read(runs, ["a"], ["y"]), "bayesian_ridge").save("y.safetensors")
        >>> round(em.load("y.safetensors").predict({"a": [0.25]}).mean["y"].item(), 3)
        0.5
    """
    device = resolve_device(device)
    manifest, arrays = read_checkpoint(path)
    try:
        emulator = _rebuild(manifest, arrays, device)
        probe = {key: np.array(values, dtype=float) for key, values in manifest["probe"].items()}
        found = _predict(emulator, probe["rows"])
    except (EmulatorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"{path} holds an emulator that this version cannot build: {error}") from error
    y = np.asfortranarray(emulator.typical_runs.columns(emulator.outputs)[:, _probed(emulator)])
    tolerance = PROBE_TOLERANCE * (np.nanmax(y, axis=0) - np.nanmin(y, axis=0))
    for values, key in zip(found, ("mean", "sd"), strict=True):
        if not np.allclose(values, probe[key], rtol=1e-9, atol=tolerance, equal_nan=True):
            raise CheckpointError(
                f"{path} does not give the predictions recorded in it. It was saved with {manifest['versions']}."
            )
    return emulator


def _rebuild(manifest: Manifest, arrays: Arrays, device: torch.device) -> Emulator:
    space = Space.from_records(manifest["inputs"])
    specs = [Output(**entry) for entry in manifest["outputs"]]
    # The other arrays are kept for validation results, and a large forest should not be held twice.
    state = {name: torch.tensor(array, device=device) for name, array in _taken("predictor/", arrays).items()}
    results = {name: partial(unpack, entry, arrays) for name, entry in manifest["validation"].items()}
    sums = {name: _unpack_sum(i, entry, arrays) for i, (name, entry) in enumerate(manifest.get("derived", {}).items())}
    emulator = replace(
        _composed(manifest, arrays, space, device)
        if "parts" in manifest
        else Emulator(_predictor(manifest, state, space, specs), space, specs, device),
        data=manifest["data"] and _unpack_data(manifest["data"], arrays, space),
        validation=Validations(results),
        choice=Choice(**manifest["choice"]) if "choice" in manifest else None,
        given_components=manifest.get("given_components", {}),
        dynamics=_unpack_dynamics(manifest, arrays) if "state" in manifest else None,
        **{key: manifest[key] for key in ("model", "settings", "seed", "failures", "config")},
    )
    emulator = _with_budgets(emulator, manifest.get("budgets")).with_sums(sums)
    if held_out := manifest.get("held_out"):
        emulator.held_out = HeldOutErrors.unpack(held_out, arrays, emulator.data, emulator.outputs)
    return emulator


def _composed(manifest: Manifest, arrays: Arrays, space: Space, device: torch.device) -> Emulator:
    sources = [_rebuild(entry, _taken(f"sources/{i}/", arrays), device) for i, entry in enumerate(manifest["sources"])]
    uses = [
        Use(part["label"], sources[part["source"]], part["inputs"], arrays[f"parts/{i}"].tolist())
        for i, part in enumerate(manifest["parts"])
    ]
    return compose(manifest["model"], space, uses)


def _pack_budgets(budgeted: Budgeted) -> Manifest:
    texts = [budget.text for budget in budgeted.projection.budgets]
    return {"texts": texts, "sd": budgeted.projection.sd.tolist(), "factor": budgeted.factor.tolist()}


def _with_budgets(emulator: Emulator, entry: Manifest | None) -> Emulator:
    if not entry:
        return emulator
    scalars = [spec for spec in emulator.specs if spec.name not in emulator.fields]
    projection = Projection([*map(Budget.parse, entry["texts"])], emulator.inputs, scalars, entry["sd"])
    return emulator.with_budgets(projection, emulator.tensor(np.array(entry["factor"])))


def _pack_dynamics(dynamics: Dynamics, arrays: Arrays) -> Manifest:
    bands = None if dynamics.bands is None else pack(dynamics.bands, "bands", arrays)
    lagged = [lag._asdict() for lag in dynamics.lagged]
    return {"state": dynamics.state, "step": dynamics.step, "lagged": lagged, "bands": bands}


def _unpack_dynamics(manifest: Manifest, arrays: Arrays) -> Dynamics:
    bands = manifest["bands"] and unpack(manifest["bands"], arrays)
    return Dynamics(manifest["state"], manifest["step"], [Lagged(**entry) for entry in manifest["lagged"]], bands)


def _pack_sums(sums: Mapping[str, WeightedSum], arrays: Arrays) -> Manifest:
    entries = {}
    for i, (name, total) in enumerate(sums.items()):
        arrays |= {f"derived/{i}/{part}": weights for part, weights in total.weights.items()}
        entries[name] = {"parts": list(total.weights), "units": total.units, "factor": total.factor}
    return entries


def _unpack_sum(number: int, entry: Manifest, arrays: Arrays) -> WeightedSum:
    weights = {part: arrays[f"derived/{number}/{part}"] for part in entry["parts"]}
    return WeightedSum(weights, entry["units"], entry["factor"])


def _predictor(manifest: Manifest, state: dict[str, Tensor], space: Space, specs: list[Output]) -> Predictor:
    model = make_model(manifest["model"], manifest["settings"])
    if isinstance(model, Auto) and (chosen := manifest.get("choice", {}).get("model", BLEND)) != BLEND:
        model = model.candidate(chosen)

    def scaled(state: dict[str, Tensor], specs: list[Output]) -> Scaled:
        return Scaled(model.restore(_under("inner.", state)), space, specs, state["centre"], state["scale"])

    if names := manifest.get("state"):
        return Stepped(scaled(_under("changes.", state), as_changes(specs, names)), specs, names)
    fields = [spec for spec in specs if spec.name in manifest["data"].get("fields", ())]
    if not fields:
        return scaled(state, specs)
    bases = [Basis(spec, **_under(f"bases.{i}.", state)) for i, spec in enumerate(fields)]
    reduced = reduced_outputs(specs, {basis.spec.name: len(basis.loadings) for basis in bases})
    return Expanded(scaled(_under("reduced.", state), reduced), [spec.name for spec in specs], bases)


def _under(prefix: str, values: Mapping[str, T]) -> dict[str, T]:
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}


def _taken(prefix: str, arrays: Arrays) -> Arrays:
    return {name: arrays.pop(prefix + name) for name in _under(prefix, arrays)}


def _sample(data: Ensemble) -> Ensemble:
    """Rows from all over a large table, with each column's extremes, so that the ranges stay what they were."""
    if len(data) <= LARGE_TABLE:
        return data
    rows: list[Any] = [spread_sample(len(data), SAMPLED_ROWS), data.x.argmin(axis=0), data.x.argmax(axis=0)]
    for part in data.layout.slices.values():
        values = data.y[:, part]
        rows += [np.nan_to_num(sign * values, nan=np.inf).argmin() // values.shape[1] for sign in (1, -1)]
    whole: dict[str, Any] = {"sampled_from": data.sampled_from or len(data), "whole_hash": data.hash}
    return replace(data.take(np.unique(np.hstack(rows))), findings=data.findings, filtered=data.filtered, **whole)


def _thinned(result: xr.Dataset, data: Ensemble | None) -> xr.Dataset:
    """All the scores, but a sample of the rows of a large table."""
    rows = result.sizes.get("member", 0)
    if rows <= SAMPLED_ROWS or not ((data and data.sampled_from) or rows > LARGE_TABLE):
        return result
    return result.isel(member=spread_sample(rows, SAMPLED_ROWS)).assign_attrs(sampled_from=rows)


def _pack_data(data: Ensemble, arrays: Arrays) -> Manifest:
    with np.errstate(over="ignore"):
        narrow = data.y.astype(np.float32)
    # Fields are large, and most simulators write them as float32.
    arrays |= {"data/x": data.x, "data/y": narrow if np.array_equal(narrow, data.y, equal_nan=True) else data.y}
    entry = {key: getattr(data, key) for key in _PLAIN}
    if data.derived_with:
        entry["derived_with"] = data.derived_with
    if data.labels:
        entry["labels"] = {name: pack_array(data.labels[name], f"data/labels/{name}", arrays) for name in data.labels}
    if data.fields:
        entry["fields"] = {
            name: {"sparse": field.sparse, **pack(field.grid.to_dataset(name=name), f"data/fields/{name}", arrays)}
            for name, field in data.fields.items()
        }
    if others := data.others:
        arrays |= {"data/others/x": others.x, "data/others/y": others.y}
        entry["others"] = {"members": others.members, "status": others.status.tolist(), "extreme": others.extreme}
    return {"hash": data.hash, "findings": data.findings, **entry}


def _unpack_data(entry: Manifest, arrays: Arrays, space: Space) -> Ensemble:
    if others := entry.get("others"):
        status = np.array(others["status"], dtype=object)
        others = OtherRuns(
            others["members"], arrays["data/others/x"], arrays["data/others/y"], status, others["extreme"]
        )
    return Ensemble(
        space,
        x=arrays["data/x"],
        y=arrays["data/y"].astype(float, copy=False),
        findings=[Finding(*parts) for parts in entry["findings"]],
        labels={name: unpack_array(packed, arrays) for name, packed in entry.get("labels", {}).items()},
        fields={key: Field(unpack(grid, arrays)[key], grid["sparse"]) for key, grid in entry.get("fields", {}).items()},
        derived_with=entry.get("derived_with", {}),
        others=others,
        whole_hash=entry["hash"] if entry["sampled_from"] else "",
        **{key: entry[key] for key in _PLAIN},
    )


def _probed(emulator: Emulator) -> list[int]:
    """The columns that a checkpoint records predictions of: every scalar, and some cells of each field."""
    each = [range(part.start, part.stop) for part in emulator.layout.slices.values()]
    return [i for columns in each for i in columns[:: math.ceil(len(columns) / PROBED_CELLS)]]


def _predict(emulator: Emulator, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, variance = emulator.moments(emulator.tensor(rows))
    columns = _probed(emulator)
    return mean.cpu().numpy()[:, columns], variance.sqrt().cpu().numpy()[:, columns]


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("land-emulators", "torch", "gpytorch", "lightning", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
