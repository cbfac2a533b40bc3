"""`emulators export`: a checkpoint in, files for a Fortran, C, C++ or Java host out."""

from dataclasses import dataclass

from omegaconf import DictConfig

from emulators.checkpoint.storage import load
from emulators.export.exporting import export_emulator
from emulators.workflows.config import typed


@dataclass
class ExportKeys:
    checkpoint: str
    format: str
    dtype: str
    out: str


def run(config: DictConfig) -> None:
    job = typed(config, ExportKeys)
    export = export_emulator(load(job.checkpoint, "cpu"), job.out, job.format, dtype=job.dtype)
    print(f"Wrote {', '.join(path.name for path in export.files)} in {export.folder}")
    print(
        export.verdict if export.checked else "The check did not run, so this export has not been compared with Python."
    )
