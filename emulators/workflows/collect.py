"""`emulators collect`: one NetCDF file for each run, into one ensemble file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from emulators.core.files import publishing
from emulators.core.folders import write_netcdf
from emulators.data.collect.collecting import gather
from emulators.data.io.netcdf import NETCDF
from emulators.data.names import for_netcdf
from emulators.errors import EmulatorError, counted, listing, warn
from emulators.workflows.keys import Names, Paths, Settings, Sources
from emulators.workflows.saving import write_csv

Positions = int | str | list[Any] | Settings
"""A position or a date, a list of them or a range; or these by dimension."""


@dataclass
class CollectKeys:
    files: Paths | dict[str, Paths]
    design: Sources
    variables: Names
    places: Settings | None
    levels: Positions | None
    times: Positions | None
    inputs: Names | None
    key: str | None
    out: Path


def run(keys: CollectKeys) -> None:
    if keys.out.suffix.lower() not in NETCDF:
        raise EmulatorError(f"out is the NetCDF file to write, as in out=ensemble.nc; not {keys.out}.")
    checks = f"{keys.out.stem}-checks.csv"
    with publishing(keys.out.parent, [keys.out.name, checks]) as scratch:
        found = gather(
            keys.files, keys.design, keys.variables, keys.places, keys.levels, keys.times, keys.inputs, keys.key
        )
        ensemble = found.ensemble(None, "the files")
        if renamed := for_netcdf(found.inputs):
            warn(f"NetCDF forbids the names {listing(renamed)}, so the file has {listing(renamed.values())}.")
        write_netcdf(found.dataset.rename(renamed), scratch / keys.out.name)
        write_csv(ensemble.checks().to_dataframe(), scratch / checks)
    runs, values = found.dataset.sizes["member"], counted(ensemble.layout.size, "value")
    print(f"Wrote {counted(runs, 'run')} to {keys.out}, of which {len(ensemble):,} can be used. Each has {values}.")
    if ensemble.findings:
        print(f"What the checks found is in {keys.out.with_name(checks)}")
