"""Make what the coupled examples need: an emulator of synthetic forests' yearly steps, and drivers for some cells.

python examples/coupling/prepare.py results/coupling
"""

import argparse
from pathlib import Path

import xarray as xr

import emulators as em
from emulators.simulators.scenarios import FLUXES, STOCKS, forest_runs

FORCING = ["temp", "prec", "insol", "temp_min", "mtemp_max", "gdd0", "co2", "clay", "sand"]
BUDGET = "change(VegC) + change(LitterC) + change(SoilC) = NPP - Rh"
DRIVEN_CELLS = 24


def prepare(out: Path, cells: int = 200, **settings: object) -> None:
    # Forests that are cleared at random years show the emulator young stands in every climate.
    runs = forest_runs(cells, rotation=80)
    whole = xr.concat([runs[name][["time_since_disturbance", *STOCKS]] for name in ("historical", "rcp45")], "year")
    # Felling is the host's job. Leaving out the year before each one ends a chain there, and starts one on bare ground.
    age_next_year = whole["time_since_disturbance"].shift(year=-1, fill_value=1)
    runs = {name: run.assign(age_next_year=age_next_year) for name, run in runs.items()}
    data = em.read_grid(runs, FORCING, [*STOCKS, *FLUXES], where="age_next_year > 0")
    forest = em.fit(data, "mlp", state=list(STOCKS), budgets=[BUDGET], bounds={"*": (0, None)}, **settings)
    forest.save(out / "forest.safetensors")

    before = {f"previous({name})": whole[name].shift(year=1) for name in STOCKS}
    driven = runs["rcp45"].assign(before).isel(cell=slice(None, None, max(1, cells // DRIVEN_CELLS)))
    table = driven.isel(cell=slice(DRIVEN_CELLS)).to_dataframe(["cell", "year"])[[*FORCING, *before]]
    table.to_csv(out / "drivers.csv", lineterminator="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    prepare(parser.parse_args().out)
