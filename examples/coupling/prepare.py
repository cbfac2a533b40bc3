"""Make what the coupled examples need: an emulator of synthetic forest regrowth, and drivers for some cells.

python examples/coupling/prepare.py results/coupling
"""

import argparse
from pathlib import Path

import emulators as em
from emulators.simulators.scenarios import FEATURES, FLUXES, STOCKS, forest_runs

DRIVEN_CELLS = 24


def prepare(out: Path, cells: int = 200, **settings: object) -> None:
    # Were every forest cleared only in 1849, the emulator could not tell a stand's age from the year's CO2.
    runs = forest_runs(cells, rotation=80)
    data = em.read_grid(runs, list(FEATURES), [*STOCKS, *FLUXES], where="time_since_disturbance > 0")
    em.fit(data, "mlp", bounds={"*": (0, None)}, **settings).save(out / "forest.safetensors")
    driven = runs["rcp45"].isel(cell=slice(None, None, max(1, cells // DRIVEN_CELLS))).isel(cell=slice(DRIVEN_CELLS))
    driven.to_dataframe(["cell", "year"])[list(FEATURES)].to_csv(out / "drivers.csv", lineterminator="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    prepare(parser.parse_args().out)
