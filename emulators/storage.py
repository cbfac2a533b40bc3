"""What an emulator puts in a checkpoint, and how it is rebuilt from one."""

import platform
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from typing import Any

import numpy as np
import torch
import xarray as xr

from emulators.checkpoint import Arrays, Manifest, read_checkpoint, write_checkpoint
from emulators.data.ensemble import Ensemble, Finding
from emulators.data.space import Parameter, Space
from emulators.devices import Device, resolve_device
from emulators.emulator import Emulator
from emulators.errors import CheckpointError, EmulatorError
from emulators.files import PathLike
from emulators.models import make_model
from emulators.models.scaling import Scaled
from emulators.models.transforms import Output

PROBE_TOLERANCE = 1e-3
"""As a share of each output's range. Another machine's rounding stays far below it."""


def save(emulator: Emulator, path: PathLike) -> None:
    data = emulator.training_data()
    arrays = {f"predictor/{name}": value.cpu().numpy() for name, value in emulator.predictor.state_dict().items()}
    arrays |= {"data/x": data.x, "data/y": data.y}
    # Between runs, where the prediction depends on the hyperparameters as well as on the data.
    rows = (data.x[:3] + data.x[-3:]) / 2
    mean, sd = _predict(emulator, rows)
    manifest = {
        "model": emulator.model,
        "settings": emulator.settings,
        "seed": emulator.seed,
        "inputs": [asdict(parameter) for parameter in emulator.space],
        "outputs": [asdict(spec) for spec in emulator.specs],
        "failures": emulator.failures,
        "data": {
            "hash": data.hash,
            **{
                key: getattr(data, key)
                for key in ("outputs", "members", "units", "findings", "filtered", "sampled_from")
            },
        },
        "validation": {
            name: _pack(result, f"validation/{name}", arrays) for name, result in emulator.validation.items()
        },
        "probe": {"rows": rows.tolist(), "mean": mean.tolist(), "sd": sd.tolist()},
        "config": emulator.config,
        "versions": _versions(),
    }
    write_checkpoint(path, manifest, arrays)


def load(path: PathLike, device: Device = "auto") -> Emulator:
    """Open a checkpoint, and check that it still gives the predictions recorded in it."""
    device = resolve_device(device)
    manifest, arrays = read_checkpoint(path)
    try:
        emulator = _rebuild(manifest, arrays, device)
        probe = {key: np.array(values, dtype=float) for key, values in manifest["probe"].items()}
        found = _predict(emulator, probe["rows"])
    except (EmulatorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"{path} holds an emulator that this version cannot build: {error}") from error
    data = emulator.training_data()
    y = data.columns(emulator.outputs)
    tolerance = PROBE_TOLERANCE * (np.nanmax(y, axis=0) - np.nanmin(y, axis=0))
    for values, key in zip(found, ("mean", "sd"), strict=True):
        if not np.allclose(values, probe[key], rtol=1e-9, atol=tolerance, equal_nan=True):
            raise CheckpointError(
                f"{path} does not give the predictions recorded in it. It was saved with {manifest['versions']}."
            )
    return emulator


def _rebuild(manifest: Manifest, arrays: Arrays, device: torch.device) -> Emulator:
    space = Space(Parameter(**entry) for entry in manifest["inputs"])
    specs = [Output(**entry) for entry in manifest["outputs"]]
    state = {
        name.removeprefix("predictor/"): torch.tensor(value, device=device)
        for name, value in arrays.items()
        if name.startswith("predictor/")
    }
    centre, scale = state.pop("centre"), state.pop("scale")
    model = make_model(manifest["model"], manifest["settings"])
    inner = model.restore({name.removeprefix("inner."): value for name, value in state.items()})
    data = {key: value for key, value in manifest["data"].items() if key != "hash"}
    findings = [Finding(*entry) for entry in data.pop("findings")]
    return Emulator(
        Scaled(inner, space, specs, centre, scale),
        space,
        specs,
        device,
        data=Ensemble(space, x=arrays["data/x"], y=arrays["data/y"], findings=findings, **data),
        validation={name: _unpack(entry, arrays) for name, entry in manifest["validation"].items()},
        **{key: manifest[key] for key in ("model", "settings", "seed", "failures", "config")},
    )


def _predict(emulator: Emulator, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, variance = emulator.moments(emulator.tensor(rows))
    return mean.cpu().numpy(), variance.sqrt().cpu().numpy()


def _pack(result: xr.Dataset, prefix: str, arrays: Arrays) -> dict[str, Any]:
    """Scores go in the manifest, where any JSON reader finds them. Larger variables go among the arrays."""
    large = [name for name, variable in result.data_vars.items() if variable.ndim > 1]
    arrays |= {f"{prefix}/{name}": result[name].to_numpy() for name in large}
    index = {
        name: {"dims": result[name].dims, "attrs": result[name].attrs, "array": f"{prefix}/{name}"} for name in large
    }
    return {**result.drop_vars(large).to_dict(), "arrays": index}


def _unpack(entry: dict[str, Any], arrays: Arrays) -> xr.Dataset:
    large = {name: (item["dims"], arrays[item["array"]], item["attrs"]) for name, item in entry["arrays"].items()}
    scores = xr.Dataset.from_dict(entry)
    undefined = {name: score.astype(float) for name, score in scores.items() if score.dtype == object}
    return scores.assign(undefined).assign(large)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("land-emulators", "torch", "gpytorch", "lightning", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
