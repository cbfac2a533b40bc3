"""`emulators predict`: parameter sets or gridded drivers in, predictions out."""

from dataclasses import dataclass
from pathlib import Path

import xarray as xr

from emulators.checkpoint.storage import load
from emulators.core.files import publishing
from emulators.core.folders import write_netcdf
from emulators.data.grids.sources import has_map
from emulators.emulator import Emulator, Prediction
from emulators.errors import EmulatorError, check_choice, counted
from emulators.training.derived_outputs import derive
from emulators.validation.grids import predict_grid
from emulators.workflows.config import given, paths
from emulators.workflows.keys import Settings, Sources
from emulators.workflows.saving import write_csv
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
    print(f"Wrote {counted(rows, 'row')} to {keys.out}")


def _write_grid(keys: PredictKeys, emulator: Emulator, path: Path) -> int:
    import netCDF4

    options = given(_FOR_GRIDS, keys.data)
    rows = predict_grid(emulator, keys.data.path, path, layout=keys.layout, resolution=keys.resolution, **options)
    with netCDF4.Dataset(path, "a") as file:
        file.setncatts(_title(emulator))
    return rows


def _write_rows(keys: PredictKeys, emulator: Emulator, path: Path) -> int:
    mend = "Add data.grid=true, and give out a name that ends in .nc."
    refuse_keys(keys.data, _FOR_GRIDS, f"is for a grid. {mend}")
    if isinstance(keys.data.path, list) or keys.layout != "auto" or keys.resolution:
        raise EmulatorError(f"Only a grid can have a layout, a resolution or several files. {mend}")
    prediction = emulator.predict(str(keys.data.path))
    if path.suffix == ".nc":
        write_netcdf(_as_dataset(emulator, prediction).assign_attrs(_title(emulator)), path)
    elif path.suffix == ".parquet":
        prediction.to_frame().reset_index().to_parquet(path, use_dictionary=False)
    else:
        write_csv(prediction.to_frame().reset_index(), path)
    return len(prediction.mean[emulator.outputs[0]])


def _as_dataset(emulator: Emulator, prediction: Prediction) -> xr.Dataset:
    """The names of scalars are values of a coordinate, since NetCDF restricts the names of variables."""
    scalars = [name for name in emulator.outputs if name not in emulator.fields]
    dataset = xr.Dataset()
    for kind, part in prediction._asdict().items():
        if scalars:
            dataset[kind] = part[scalars].to_dataarray("output").T.drop_attrs()
            dataset.coords["units"] = "output", emulator.units_of(scalars)
        dataset.update({f"{name}_{kind}": part[name] for name in emulator.fields})
    for name in emulator.fields:
        dataset[f"{name}_mean"].attrs["ancillary_variables"] = f"{name}_sd"
        if standard := dataset[f"{name}_sd"].attrs.get("standard_name"):
            dataset[f"{name}_sd"].attrs["standard_name"] = f"{standard} standard_error"
    return dataset


def _title(emulator: Emulator) -> dict[str, str]:
    """That of the study, which says so if its data are synthetic."""
    title = emulator.config.get("title")
    return {"title": f"Emulator predictions. {title}"} if title else {}
