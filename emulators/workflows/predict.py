"""`emulators predict`: parameter sets or gridded drivers in, predictions out. An emulator with state is rolled out."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from emulators.checkpoint.storage import load
from emulators.core.files import publishing
from emulators.data.grids.sources import has_map, open_sources
from emulators.data.reading import as_matrix
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, check_choice, counted
from emulators.training.derived_outputs import derive
from emulators.validation.grids import predict_grid
from emulators.validation.rollout_blocks import BlockedRollout
from emulators.workflows.config import given, matching_paths, paths, with_keys
from emulators.workflows.keys import GRID_KEYS, InitialKey, Settings, Sources
from emulators.workflows.prediction_files import write_predictions, write_rollout
from emulators.workflows.sources import has_cells, is_grid, refuse_keys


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
    initial: InitialKey | None
    start: int | None
    out: Path
    layout: str
    resolution: float | list[float] | None
    device: str


def run(keys: PredictKeys) -> None:
    check_choice("output file ending", keys.out.suffix, (".csv", ".nc", ".parquet"))
    sources = list(paths(keys.data.path))
    for key, files in {"data.path": sources, "initial": [] if isinstance(keys.initial, dict) else keys.initial}.items():
        if keys.out.resolve() in (Path(path).resolve() for path in matching_paths(files)):
            raise EmulatorError(f"{keys.out} is in {key}. Write the predictions to another file.")
    emulator = derive(load(keys.checkpoint, keys.device), keys.derived)
    likely = keys.data.grid is None and has_cells(emulator)
    likely = likely and (bool(emulator.state) or keys.out.suffix == ".nc" or has_map(sources))
    write = _write_grid if is_grid(keys.data.path, keys.data.grid, likely) else _write_rows
    with publishing(keys.out.parent, [keys.out.name]) as scratch:
        rows = write(keys, emulator, scratch / keys.out.name)
        if keys.out.suffix == ".nc":
            _add_title(emulator, scratch / keys.out.name)
    print(f"Wrote {counted(rows, 'row')} to {keys.out}")


def _write_grid(keys: PredictKeys, emulator: Emulator, path: Path) -> int:
    options = given(GRID_KEYS, keys.data)
    if path.suffix == ".nc" or not emulator.state:
        return with_keys(predict_grid, keys)(emulator, keys.data.path, path, **options)
    if keys.layout != "auto" or keys.resolution:
        raise EmulatorError("A table has no layout or resolution. Give out a name that ends in .nc.")
    with ExitStack() as stack:
        sources = open_sources(keys.data.path, stack)
        return write_rollout(BlockedRollout(emulator, sources, keys.initial, keys.start, options, path.parent), path)


def _write_rows(keys: PredictKeys, emulator: Emulator, path: Path) -> int:
    mend = "Add data.grid=true, and give out a name that ends in .nc."
    refuse_keys(keys.data, GRID_KEYS, f"is for a grid. {mend}")
    if isinstance(keys.data.path, list) or keys.layout != "auto" or keys.resolution:
        raise EmulatorError(f"Only a grid can have a layout, a resolution or several files. {mend}")
    if stated := given(("initial", "start"), keys):
        raise EmulatorError(f"{next(iter(stated))} is for the rollout of an emulator with state, over a grid.")
    x, labels = as_matrix(str(keys.data.path), emulator.space)
    write_predictions(emulator, x, labels, path)
    return len(x)


def _add_title(emulator: Emulator, path: Path) -> None:
    """That of the study, which says so if its data are synthetic."""
    import netCDF4

    if title := emulator.config.get("title"):
        with netCDF4.Dataset(path, "a") as file:
            file.title = f"Emulator predictions. {title}"
