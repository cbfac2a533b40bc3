"""`emulators predict`: parameter sets or gridded drivers in, predictions out."""

from pathlib import Path

import xarray as xr
from omegaconf import DictConfig

from emulators.checkpoint.storage import load
from emulators.core.files import publishing
from emulators.data.grids.sources import has_map
from emulators.emulator import Emulator, Prediction
from emulators.errors import EmulatorError, check_choice, counted
from emulators.training.derived_outputs import derive
from emulators.validation.grids import predict_grid
from emulators.workflows.config import PredictKeys, as_text, paths, typed
from emulators.workflows.saving import write_csv, write_netcdf
from emulators.workflows.sources import has_cells, is_grid, refuse_keys

_FOR_GRIDS = ("where", "units", "rename", "disturbed", "initial_year")


def run(config: DictConfig) -> None:
    job = typed(config, PredictKeys)
    out = Path(job.out).expanduser()
    check_choice("output file ending", out.suffix, (".csv", ".nc", ".parquet"))
    if out.resolve() in (Path(path).expanduser().resolve() for path in paths(job.data.path)):
        raise EmulatorError(f"{out} is in data.path. Write the predictions to another file.")
    emulator = derive(load(job.checkpoint, job.device), job.derived)
    likely = job.data.grid is None and has_cells(emulator) and (out.suffix == ".nc" or has_map(paths(job.data.path)))
    write = _write_grid if is_grid(job.data, likely) else _write_rows
    with publishing(out.parent, [out.name]) as scratch:
        rows = write(job, emulator, scratch / out.name)
    print(f"Wrote {counted(rows, 'row')} to {out}")


def _write_grid(job: PredictKeys, emulator: Emulator, path: Path) -> int:
    import netCDF4

    options = {key: getattr(job.data, key) for key in _FOR_GRIDS}
    rows = predict_grid(emulator, as_text(job.data.path), path, layout=job.layout, **options)
    with netCDF4.Dataset(path, "a") as file:
        file.setncatts(_title(emulator))
    return rows


def _write_rows(job: PredictKeys, emulator: Emulator, path: Path) -> int:
    mend = "Add data.grid=true, and give out a name that ends in .nc."
    refuse_keys(job.data, _FOR_GRIDS, f"is for a grid. {mend}")
    if isinstance(job.data.path, list) or job.layout != "auto":
        raise EmulatorError(f"Only a grid can have a layout, or several files. {mend}")
    prediction = emulator.predict(str(job.data.path))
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
