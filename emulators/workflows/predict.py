"""`emulators predict`: parameter sets or gridded drivers in, predictions out."""

from dataclasses import dataclass
from pathlib import Path

from emulators.checkpoint.storage import load
from emulators.core.files import publishing
from emulators.data.grids.sources import has_map
from emulators.data.reading import as_matrix
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, check_choice, counted
from emulators.training.derived_outputs import derive
from emulators.validation.grids import predict_grid
from emulators.workflows.config import given, paths
from emulators.workflows.keys import Settings, Sources
from emulators.workflows.prediction_files import write_predictions
from emulators.workflows.sources import has_cells, is_grid, refuse_keys

_FOR_GRIDS = ("where", "units", "rename", "disturbed", "initial_year")


@dataclass
class RowsKeys:
    path: Sources
    grid: bool | None
    where: str | None
    units: dict[str, str] | None
    rename: dict[str, str] | None
    disturbed: int | str | None
    initial_year: int | None


@dataclass
class PredictKeys:
    checkpoint: str
    data: RowsKeys
    derived: Settings | None
    out: Path
    layout: str
    resolution: float | list[float] | None
    device: str


def run(keys: PredictKeys) -> None:
    check_choice("output file ending", keys.out.suffix, (".csv", ".nc", ".parquet"))
    sources = list(paths(keys.data.path))
    if keys.out.resolve() in (Path(path).expanduser().resolve() for path in sources):
        raise EmulatorError(f"{keys.out} is in data.path. Write the predictions to another file.")
    emulator = derive(load(keys.checkpoint, keys.device), keys.derived)
    likely = keys.data.grid is None and has_cells(emulator) and (keys.out.suffix == ".nc" or has_map(sources))
    write = _write_grid if is_grid(keys.data.path, keys.data.grid, likely) else _write_rows
    with publishing(keys.out.parent, [keys.out.name]) as scratch:
        rows = write(keys, emulator, scratch / keys.out.name)
        if keys.out.suffix == ".nc":
            _add_title(emulator, scratch / keys.out.name)
    print(f"Wrote {counted(rows, 'row')} to {keys.out}")


def _write_grid(keys: PredictKeys, emulator: Emulator, path: Path) -> int:
    options = given(_FOR_GRIDS, keys.data)
    return predict_grid(emulator, keys.data.path, path, layout=keys.layout, resolution=keys.resolution, **options)


def _write_rows(keys: PredictKeys, emulator: Emulator, path: Path) -> int:
    mend = "Add data.grid=true, and give out a name that ends in .nc."
    refuse_keys(keys.data, _FOR_GRIDS, f"is for a grid. {mend}")
    if isinstance(keys.data.path, list) or keys.layout != "auto" or keys.resolution:
        raise EmulatorError(f"Only a grid can have a layout, a resolution or several files. {mend}")
    x, labels = as_matrix(str(keys.data.path), emulator.space)
    write_predictions(emulator, x, labels, path)
    return len(x)


def _add_title(emulator: Emulator, path: Path) -> None:
    """That of the study, which says so if its data are synthetic."""
    import netCDF4

    if title := emulator.config.get("title"):
        with netCDF4.Dataset(path, "a") as file:
            file.title = f"Emulator predictions. {title}"
