"""`emulators export`: a checkpoint in, files for a Fortran, C, C++, Java or R host out."""

from dataclasses import dataclass
from pathlib import Path

from emulators.checkpoint.storage import load
from emulators.export.exporting import export_emulator


@dataclass
class ExportKeys:
    checkpoint: str
    format: str
    dtype: str
    out: Path


def run(keys: ExportKeys) -> None:
    export = export_emulator(load(keys.checkpoint, "cpu"), keys.out, keys.format, dtype=keys.dtype)
    print(f"Wrote {', '.join(path.name for path in export.files)} in {export.folder}")
    print(
        export.verdict if export.checked else "The check did not run, so this export has not been compared with Python."
    )
