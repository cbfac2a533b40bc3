"""`emulators collect`: one NetCDF file for each run, into one ensemble file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from emulators.core.files import publishing
from emulators.data.collect.collecting import gather
from emulators.data.io.netcdf import NETCDF
from emulators.data.names import for_netcdf
from emulators.errors import EmulatorError, counted, listing, warn
from emulators.workflows.config import as_text, typed
from emulators.workflows.saving import write_csv, write_netcdf


@dataclass
class CollectKeys:
    files: Any
    design: Any
    variables: Any
    places: Any
    levels: Any
    times: Any
    inputs: Any
    key: str | None
    out: str


def run(config: DictConfig) -> None:
    job = typed(config, CollectKeys)
    out = Path(job.out).expanduser()
    if out.suffix.lower() not in NETCDF:
        raise EmulatorError(f"out is the NetCDF file to write, as in out=ensemble.nc; not {job.out}.")
    files, design, variables, inputs = map(as_text, (job.files, job.design, job.variables, job.inputs))
    checks = f"{out.stem}-checks.csv"
    with publishing(out.parent, [out.name, checks]) as scratch:
        found = gather(files, design, variables, job.places, job.levels, job.times, inputs, job.key)
        ensemble = found.ensemble(None, "the files")
        if renamed := for_netcdf(found.inputs):
            warn(f"NetCDF forbids the names {listing(renamed)}, so the file has {listing(renamed.values())}.")
        write_netcdf(found.dataset.rename(renamed), scratch / out.name)
        write_csv(ensemble.checks().to_dataframe(), scratch / checks)
    runs, values = found.dataset.sizes["member"], counted(ensemble.layout.size, "value")
    print(f"Wrote {counted(runs, 'run')} to {out}, of which {len(ensemble):,} can be used. Each has {values}.")
    if ensemble.findings:
        print(f"What the checks found is in {out.with_name(checks)}")
