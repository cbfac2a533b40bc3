"""`export_emulator`: write an export aside, check it, and only then put it in the user's folder."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from emulators.checkpoint.file import Manifest
from emulators.composition import fitted_parts
from emulators.core.files import PathLike, publishing, read_json, reporting, write_json
from emulators.core.locks import locked
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, check_choice, check_type, optional, warn
from emulators.export import checking, native, pytorch
from emulators.export.checking import TOLERANCES, Artefact, CheckNotRun
from emulators.export.manifest import FORMAT, MANIFEST, describe, fingerprint
from emulators.models.gp.predictor import GPPredictor


class ExportFormat(NamedTuple):
    """How to write one format's files in a folder, and how to load them for the check."""

    write: Callable[..., None]
    load: Callable[[Path], Artefact]
    single_dtype: bool = False
    """Whether a file takes only one precision, which `write` is then given."""


def _onnx() -> ModuleType:
    optional("onnx", "onnx")
    optional("onnxscript", "onnx")
    from emulators.export import onnx

    return onnx


FORMATS = {
    "native": ExportFormat(native.write, lambda folder: partial(native.run, folder)),
    "onnx": ExportFormat(lambda *given: _onnx().write(*given), lambda folder: _onnx().load(folder), single_dtype=True),
    "torchscript": ExportFormat(pytorch.write_torchscript, partial(pytorch.load, file=pytorch.TORCHSCRIPT_FILE)),
    "pt2": ExportFormat(pytorch.write_pt2, partial(pytorch.load, file=pytorch.PT2_FILE)),
}


@dataclass(frozen=True)
class Export:
    """What `export_emulator` wrote, and how its check went."""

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
    """Export an emulator for a Fortran, C, C++, Java or R host, with a manifest, and check it against Python.

    Other formats of the same emulator stay in the folder. An export of another emulator moves to `earlier/N/`.

    Args:
        emulator: One that was fitted to runs, or is combined or freed from such.
        folder: Where to write the files and `manifest.json`.
        format: `native` (weights, with the runtime's sources and bindings), `onnx`, `torchscript` or `pt2`.
        dtype: What an ONNX file takes and gives, `float64` or `float32`. The other formats take both.

    Returns:
        An `Export`: its `folder`; its `files`, the manifest last; `errors`, each precision's worst difference from
        Python as a share of an output's spread; whether it was `checked`; and the `verdict` in words. With no compiler
        or runtime for the check, the export is written with a warning.

    Raises:
        EmulatorError: The format cannot hold this emulator or lacks its library, the export disagrees with Python,
            or it would replace a file that no export made.

    Example:
        >>> runs = em.make_design({"a": (0, 1), "b": (0, 1)}, 30).eval("y = 2 * a + b")
        >>> emulator = em.fit(em.read(runs, ["a", "b"], ["y"]), "bayesian_ridge")
        >>> export = em.export_emulator(emulator, "export", "torchscript")
        >>> [path.name for path in export.files], export.errors["float64"] < 1e-9
        (['emulator.pt', 'manifest.json'], True)
    """
    check_type("emulator", emulator, Emulator)
    check_choice("export format", format, FORMATS)
    check_choice("dtype", dtype, TOLERANCES)
    if any(part.emulator.data is None for part in fitted_parts(emulator)):
        raise EmulatorError("This emulator wraps a Python function, which no other language can run. Fit one to runs.")
    folder = Path(folder).expanduser()
    if emulator.device.type != "cpu":
        predictor, own_parts = deepcopy((emulator.predictor, emulator.parts))
        emulator = replace(emulator, predictor=predictor, parts=own_parts).to("cpu")
    for part in emulator.predictor.modules():
        if isinstance(part, GPPredictor):
            part.keep_whiteners()
    earlier = _earlier_exports(folder)
    checking.refuse_overflow(emulator)
    write, load, single_dtype = FORMATS[format]
    dtypes = [dtype] if single_dtype else list(TOLERANCES)
    if fault := checking.beyond_float32(emulator):
        if dtypes == ["float32"]:
            raise EmulatorError(f"{fault} Export with dtype=float64.")
        dtypes = ["float64"]

    with tempfile.TemporaryDirectory(prefix="emulators-export-") as name:
        draft = Path(name)
        with reporting("write in", draft.parent):
            write(emulator, draft, *([dtype] if single_dtype else []))
        files = {path.name: _digest(path) for path in sorted(draft.iterdir()) if path.is_file()}
        _refuse_others_files(folder, files, earlier)
        try:
            errors, agreement, doubts = checking.check(emulator, load(draft), dtypes)
            verdict = " ".join([agreement, *doubts])
        except CheckNotRun as reason:
            errors, verdict = {}, f"The check did not run: {str(reason).rstrip('.')}."
            doubts = [verdict]
        entry = {"files": files, "dtypes": dtypes, "checked": bool(errors), "errors": errors, "verdict": verdict}
        _publish(draft, folder, describe(emulator) | {"fingerprint": fingerprint(emulator)}, format, entry)
    for doubt in doubts:
        warn(doubt)
    if fault and not single_dtype:
        warn(f"{fault} Call this export in float64.")
    return Export(folder, [folder / name for name in (*files, MANIFEST)], errors, verdict)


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


def _publish(draft: Path, folder: Path, manifest: Manifest, format: str, entry: Manifest) -> None:
    """Other formats of the same emulator stay. Whatever else the manifest would no longer describe is set aside."""
    with locked(folder, required=False):
        earlier = _earlier_exports(folder)  # Another export may have come while this one was checked.
        _refuse_others_files(folder, entry["files"], earlier)
        same = earlier["fingerprint"] == manifest["fingerprint"]
        kept = {name: old for name, old in earlier["exports"].items() if same and name != format}
        outdated = _files_of({name: old for name, old in earlier["exports"].items() if name not in kept})
        owned = dict.fromkeys([*entry["files"], *outdated, *([MANIFEST] if outdated else [])])
        manifest = manifest | {"exports": dict(sorted((kept | {format: entry}).items()))}
        with publishing(folder, owned) as scratch:
            for name in entry["files"]:
                shutil.move(draft / name, scratch)
            write_json(manifest, scratch / MANIFEST, ensure_ascii=True)
