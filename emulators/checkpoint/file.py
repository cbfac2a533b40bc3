"""One safetensors file with a JSON manifest in its metadata. Nothing is pickled, and reading needs no torch."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from emulators.core.files import PathLike, atomic
from emulators.core.types import Arrays
from emulators.errors import CheckpointError

FORMAT = 2
"""Format 2 adds to format 1 the held-out errors, the runs that went wrong, derived outputs, `auto`'s choice, and
combined and freed emulators, and budgets."""

Manifest = dict[str, Any]


def write_checkpoint(path: PathLike, manifest: Manifest, arrays: Arrays) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    # Strict JSON has no NaN, so an undefined score becomes null.
    manifest = json.loads(json.dumps({"format": FORMAT, **manifest}), parse_constant=lambda _: None)
    text = json.dumps({**manifest, "sha256": _digest(json.dumps(manifest), arrays)})
    with atomic(path) as scratch:
        scratch.write_bytes(save(arrays, {"emulators": text}))


def read_checkpoint(path: PathLike) -> tuple[Manifest, Arrays]:
    """The manifest and arrays of a file that is ours, whole, and not from a later version."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise CheckpointError(f"There is no checkpoint file at {path}.")
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if "emulators" not in metadata:
                raise CheckpointError(f"{path} is a safetensors file from another program, not an emulator.")
            manifest = json.loads(metadata["emulators"])
            if manifest["format"] > FORMAT:
                raise CheckpointError(
                    f"{path} has format {manifest['format']}, and this version reads up to {FORMAT}. "
                    "Upgrade land-emulators."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is not an emulator checkpoint, or it was cut short ({error}).") from error
    # The checksum comes last, and covers the text before it.
    if manifest.pop("sha256", None) != _digest(metadata["emulators"].rpartition(', "sha256"')[0] + "}", arrays):
        raise CheckpointError(f"{path} is damaged: its contents do not match their checksum. Copy it again.")
    return manifest, arrays


def checksum(path: Path) -> str:
    """The one that a checkpoint records, without reading its arrays. It is empty for any other path."""
    try:
        with safe_open(path, framework="numpy") as file:
            return json.loads(file.metadata()["emulators"])["sha256"]
    except (OSError, SafetensorError, ValueError, KeyError, TypeError):
        return ""


def _digest(manifest: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for name in sorted(arrays):
        digest.update(f"{name}{arrays[name].dtype.str}{arrays[name].shape}".encode())
        digest.update(arrays[name].ravel().data)
    return digest.hexdigest()
