"""Emulators with state: a century of real LPJ-GUESS output, the synthetic forests, and the speed of a rollout.

python benchmarks/rollout.py                     all of it, in a few minutes
python benchmarks/rollout.py lpj --held rcp45    one part

Times are processor time, so set OMP_NUM_THREADS=1.
"""

import argparse
import os
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import emulators as em
from emulators.simulators import scenarios

FOLDER = Path(os.environ.get("EMULATORS_DATA", Path(__file__).parents[2] / "shared" / "data")) / "lpj_management"
POOLS, CLIMATE = ["VegC", "LitterC", "SoilC", "HarvSlowC"], ["temp_mean", "temp_min", "gdd5", "prec"]
BUDGET = " + ".join(f"change({name})" for name in POOLS) + " = -NEE"
STOCKS = list(scenarios.STOCKS)
FORCING = [name for name in scenarios.FEATURES if not name.endswith(("_init", "_disturbance"))]


def timed(work, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        times.append(time.process_time() - start)
    return result, min(times)


def managed_forests():
    """Gregor et al. (2022): four cells, six managements and four RCPs."""
    runs = {}
    for folder in sorted(FOLDER.iterdir()):
        pools, fluxes, climate = (
            pd.read_csv(folder / f"{name}.out.gz", sep=r"\s+") for name in ("cpool", "cflux", "seasonality")
        )
        runs[folder.name] = pools.merge(fluxes).merge(climate).assign(management=folder.name.split("_")[0])
    return em.read_grid(runs, [*CLIMATE, "management"], [*POOLS, "NEE"], where="year >= 2030")


def by_year(grid, values):
    """(years, runs, columns), for a grid in which every run has every year."""
    return np.stack([values[grid.labels["year"] == year] for year in np.unique(grid.labels["year"])])


def speed(emulator, grid):
    """Against a loop over `predict` that takes all runs at once, as arrays."""
    forcing, first = by_year(grid, grid.x), by_year(grid, grid.columns(emulator.state))[0]

    def loop():
        state = first
        for own in forcing[1:]:
            mean = emulator.predict(np.hstack([own, state])).mean
            state = np.column_stack([mean[name].to_numpy() for name in emulator.state])

    (_, slow), (_, quick) = timed(loop, 5), timed(lambda: em.rollout(emulator, grid), 5)
    print(
        f"  {forcing.shape[1]:,} runs of {len(forcing) - 1} years: rollout {1000 * quick:.0f} ms, a loop over predict "
        f"{1000 * slow:.0f} ms, {slow / quick:.1f} times as long"
    )


def lpj(options):
    grid = managed_forests()
    for held in options.held:
        train, _, test = em.split_cells(grid, validation=0, test=0, held_out_scenarios=[f"*_{held}"])
        given = {"state": POOLS, "budgets": BUDGET, "bounds": {"*C": (0, None)}, "seed": options.seed}
        emulator, seconds = timed(lambda train=train, given=given: em.fit(train, **given))
        scores, mean = em.rollout_scores(emulator, test), em.rollout(emulator, test).mean
        end, values = scores.sel(output="VegC", lead=100), by_year(test, mean.to_array().to_numpy().T)
        residual = np.abs(np.diff(values[..., :4].sum(axis=2), axis=0) + values[1:, :, 4]).max()
        coverage = scores["coverage"].mean("lead").to_series()
        print(
            f"LPJ-GUESS, {held} held out: fit in {seconds:.0f} s. VegC RMSE in 2130 {end['rmse']:.3f} kgC/m2, and "
            f"{end['persistence_rmse']:.2f} by persistence. The budget closes to {residual:.0e}.\n"
            f"  90 % bands cover {', '.join(f'{name} {share:.0%}' for name, share in coverage.items())}",
            flush=True,
        )
    speed(emulator, test)


def forests(options):
    runs, unseen = scenarios.forest_runs(options.cells), ["rcp45", "rcp70"]
    grid = em.read_grid(runs, FORCING, [*STOCKS, *scenarios.FLUXES])
    train, _, test = em.split_cells(grid, validation=0, held_out_scenarios=unseen)
    emulator, seconds = timed(lambda: em.fit(train, state=STOCKS, bounds={"*C": (0, None)}, seed=options.seed))
    print(f"Synthetic forests: {len(train):,} rows fitted in {seconds:.0f} s. On held-out cells and scenarios:")
    tested = test.take(np.isin(test.labels["scenario"], ["historical", *unseen]))
    for start, lead in ((1850, 150), (1950, 150), (1850, 250)):
        scores = em.rollout_scores(emulator, tested, start=start).sel(output=STOCKS)
        print(
            f"  from {start} to {start + lead}: NRMSE {scores['nrmse'].sel(lead=lead).to_numpy().round(4)}; 90 % bands "
            f"cover {scores['coverage'].sel(lead=slice(lead)).mean('lead').to_numpy().round(2)}",
            flush=True,
        )
    one = test.take(np.isin(test.labels["scenario"], ["historical", "rcp70"]))
    years, cells = by_year(one, one.x), np.unique(one.labels["cell"]).size
    # The last thirty years repeat.
    forcing = np.concatenate([years, years[-30:][np.arange(1000 - len(years)) % 30]]).reshape(-1, len(FORCING))
    table = pd.DataFrame(forcing, columns=FORCING).assign(
        cell=np.tile(np.arange(cells), 1000), year=np.arange(1000).repeat(cells)
    )
    initial = pd.DataFrame(by_year(one, one.columns(STOCKS))[0], columns=STOCKS).assign(cell=np.arange(cells))
    mean = em.rollout(emulator, table, initial=initial).mean
    states = mean[STOCKS].to_array().to_numpy()
    print(
        f"  over 1,000 years the states lie from {states.min(axis=1).round(2)} to {states.max(axis=1).round(1)}; the "
        f"training rows reach {train.columns(STOCKS).max(axis=0).round(1)}; {mean['outside'].mean():.1%} are outside"
    )
    speed(emulator, one)
    speed(emulator, grid.take(grid.labels["scenario"] == "historical"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["lpj", "forests"])
    parser.add_argument("--held", nargs="+", default=["rcp45", "rcp60", "rcp26", "rcp85"], help="each RCP to hold out")
    parser.add_argument("--cells", type=int, default=scenarios.PAPER_CELLS, help="of the synthetic forests")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if "lpj" in options.parts:
        lpj(options) if FOLDER.is_dir() else print(f"Skipped LPJ-GUESS, as there is no {FOLDER}.")
    if "forests" in options.parts:
        forests(options)


if __name__ == "__main__":
    main()
