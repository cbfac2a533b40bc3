"""`emulators predict`: a table of parameter sets in, a table of predictions out."""

from pathlib import Path

import xarray as xr
from omegaconf import DictConfig

from emulators.errors import check_choice, counted
from emulators.storage import load
from emulators.workflows.config import Predict, typed
from emulators.workflows.saving import publishing, write_csv, write_netcdf


def run(config: DictConfig) -> None:
    job = typed(config, Predict)
    out = Path(job.out).expanduser()
    check_choice("output file ending", out.suffix, (".csv", ".nc", ".parquet"))
    emulator = load(job.checkpoint, job.device)
    with publishing(out.parent, [out.name]) as scratch:
        prediction = emulator.predict(job.data.path)
        if out.suffix == ".nc":
            # Output names are values of a coordinate, since NetCDF restricts the names of variables.
            parts = {kind: part.to_dataarray("output").T.drop_attrs() for kind, part in prediction._asdict().items()}
            write_netcdf(
                xr.Dataset(parts, {"units": ("output", [spec.units for spec in emulator.specs])}),
                scratch / out.name,
            )
        elif out.suffix == ".parquet":
            prediction.to_frame().reset_index().to_parquet(scratch / out.name)
        else:
            write_csv(prediction.to_frame().reset_index(), scratch / out.name)
    print(f"Wrote {counted(prediction.mean[emulator.outputs[0]].size, 'row')} to {out}")
