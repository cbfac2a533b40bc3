"""One export: write it aside, check it, and only then put it in the user's folder."""

import hashlib
import os
import shutil
import tempfile
from copy import deepcopy
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

import numpy as np

from emulators.checkpoint.file import Manifest
from emulators.core.files import PathLike, publishing, read_json, write_json
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, check_choice, check_type, listing, warn
from emulators.export import checking
from emulators.export.checking import TOLERANCES
from emulators.export.manifest import FORMAT, MANIFEST, CheckNotRun, describe

FORMATS = ("native", "onnx", "torchscript", "pt2")
"""Each is a module here, which can write its files and run them."""


@dataclass(frozen=True)
class Export:
    folder: Path
    files: list[Path]
    """The artefacts, and last the manifest."""
    errors: dict[str, float]
    """For each precision, the worst difference from Python as a share of the spread. Empty if the check did not run."""
    verdict: str

    @property
    def checked(self) -> bool:
        return bool(self.errors)


def export_emulator(emulator: Emulator, folder: PathLike, format: str = "native", *, dtype: str = "float64") -> Export:
    """Write the emulator for another language, with a manifest, and check it against Python.

    `dtype` is what an ONNX file takes and gives. The other formats take both precisions.
    """
    check_type("emulator", emulator, Emulator)
    check_choice("export format", format, FORMATS)
    check_choice("dtype", dtype, TOLERANCES)
    if emulator.data is None:
        raise EmulatorError("This emulator wraps a Python function, which no other language can run. Fit one to runs.")
    if emulator.derived and format == "native":
        raise EmulatorError(
            f"The native runtime has no derived outputs, such as {listing(emulator.derived, 3)}. Choose another "
            "format, or leave them out: export emulator.underived, or train with derived=null."
        )
    folder = Path(folder).expanduser()
    if emulator.device.type != "cpu":
        emulator = replace(emulator, predictor=deepcopy(emulator.predictor)).to("cpu")
    earlier = _earlier_exports(folder)
    checking.refuse_overflow(emulator)
    module = import_module(f"emulators.export.{format}")
    dtypes = [dtype] if format == "onnx" else list(TOLERANCES)
    if fault := _beyond_float32(emulator):
        if dtypes == ["float32"]:
            raise EmulatorError(f"{fault} Export with dtype=float64.")
        dtypes = ["float64"]

    with tempfile.TemporaryDirectory(prefix="emulators-export-") as name:
        draft = Path(name)
        try:
            module.write(emulator, draft, **({"dtype": dtype} if format == "onnx" else {}))
        except OSError as error:
            raise EmulatorError(f"Cannot write in {draft.parent}: {error.strerror or error}.") from error
        files = {path.name: _digest(path) for path in sorted(draft.iterdir()) if path.is_file()}
        _refuse_others_files(folder, files, earlier)
        try:
            run = module.load(draft)
            by_column = {one: checking.check(emulator, run, one) for one in dtypes}
            errors = {one: float(error.max()) for one, error in by_column.items()}
            doubts = checking.misses(emulator, by_column)
            verdict = " ".join([_agreement(errors), *doubts])
        except CheckNotRun as reason:
            errors, verdict = {}, f"The check did not run: {str(reason).rstrip('.')}."
            doubts = [verdict]
        entry = {"files": files, "dtypes": dtypes, "checked": bool(errors), "errors": errors, "verdict": verdict}
        _publish(draft, folder, describe(emulator) | {"fingerprint": _fingerprint(emulator)}, format, entry, earlier)
    for doubt in doubts:
        warn(doubt)
    if fault and format != "onnx":
        warn(f"{fault} Call this export in float64.")
    return Export(folder, [folder / name for name in (*files, MANIFEST)], errors, verdict)


def _agreement(errors: dict[str, float]) -> str:
    found = " and ".join(f"{error:.0e} in {dtype}" for dtype, error in errors.items())
    return f"Checked on the probe rows. The worst difference from Python, as a share of an output's spread, is {found}."


def _beyond_float32(emulator: Emulator) -> str:
    """Names the outputs that float32 cannot hold to its tolerance, and the inputs that it can hardly tell apart."""
    narrow = np.finfo(np.float32)
    low, high = emulator.training_data().extent
    size = np.abs(checking.expected(emulator, checking.checked_rows(emulator))).max(axis=(0, 1))

    def lost(size: np.ndarray, spread: np.ndarray) -> np.ndarray:
        step = np.maximum(float(narrow.eps) / 2 * size, float(narrow.smallest_subnormal))
        return (size > narrow.max) | ((spread > 1e-14 * size) & (step > TOLERANCES["float32"] * spread))

    inputs = lost(np.maximum(-low, high), high - low)
    columns = lost(size, checking.spreads(emulator))
    names = [name for name, is_lost in zip(emulator.inputs, inputs, strict=True) if is_lost]
    names += checking.outputs_with(emulator, columns)
    return f"Float32 cannot hold {listing(names)} to a thousandth of the spread." if names else ""


def _fingerprint(emulator: Emulator) -> str:
    """Tells one trained emulator from another."""
    digest = hashlib.sha256(repr((emulator.model, emulator.settings, emulator.specs, list(emulator.space))).encode())
    for _, value in sorted(emulator.predictor.state_dict().items()):
        digest.update(value.numpy().tobytes())
    return digest.hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _earlier_exports(folder: Path) -> Manifest:
    """The fingerprint and the entries of the folder's manifest, if it has one."""
    path, mend = folder / MANIFEST, "Export to another folder."
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises in a folder that cannot be entered)
        return {"fingerprint": None, "exports": {}}
    manifest = read_json(path, mend)
    try:
        if manifest["format"] > FORMAT:
            raise EmulatorError(f"{path} is from a later version of land-emulators. {mend}")
        if any(Path(name).name != name or name in ("", "..") for name in _files_of(manifest["exports"])):
            raise ValueError("It names a file in another folder.")
        return {"fingerprint": manifest["fingerprint"], "exports": manifest["exports"]}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise EmulatorError(f"{path} is not the manifest of an export. {mend}") from error


def _files_of(exports: Manifest) -> list[str]:
    return [name for entry in exports.values() for name in entry["files"]]


def _refuse_others_files(folder: Path, files: Manifest, earlier: Manifest) -> None:
    ours = _files_of(earlier["exports"])
    for name, digest in files.items():
        if name not in ours and (path := folder / name).is_file() and _digest(path) != digest:
            raise EmulatorError(f"{path} is not from an export, and would be replaced. Export to another folder.")


def _publish(draft: Path, folder: Path, manifest: Manifest, format: str, entry: Manifest, earlier: Manifest) -> None:
    """Other formats of the same emulator stay. Whatever else the manifest would no longer describe is set aside."""
    same = earlier["fingerprint"] == manifest["fingerprint"]
    kept = {name: one for name, one in earlier["exports"].items() if same and name != format}
    outdated = _files_of({name: one for name, one in earlier["exports"].items() if name not in kept})
    owned = dict.fromkeys([*entry["files"], *outdated, *([MANIFEST] if outdated else [])])
    manifest = manifest | {"exports": dict(sorted((kept | {format: entry}).items()))}
    with publishing(folder, owned) as scratch:
        for name in entry["files"]:
            shutil.move(draft / name, scratch)
        write_json(manifest, scratch / MANIFEST, ensure_ascii=True)
