"""Do the waves keep what they should? Run as `python benchmarks/waves.py [pieces] [jules] [land]`."""

import argparse
import math
import tempfile
import time
import warnings

import numpy as np
import pandas as pd
import torch
from ensembles import DATA

import emulators as em
from emulators.history_matching.nroy_sampling import sample_nroy
from emulators.history_matching.waves.study import Study
from emulators.simulators.demo import OUTPUTS, global_means
from emulators.simulators.land import SPACE

JULES = DATA / "jules"
ERRORS = {"npp": 0.08, "cVeg": 0.12, "cSoil": 0.15, "et": 0.05}


def pieces(options: argparse.Namespace) -> None:
    """Two balls in 10 dimensions, with a volume of 1e-8 in all."""
    observed = pd.DataFrame({"name": ["y"], "value": [0.0], "sd": [1.0]})
    for share in (0.5, 0.2, 0.02):
        radii = torch.tensor([(1e-8 * part * 120 / math.pi**5) ** 0.1 for part in (share, 1 - share)])

        def distance(x: torch.Tensor, radii: torch.Tensor = radii) -> torch.Tensor:
            return 3 * (torch.stack([(x - centre).norm(dim=1) for centre in (0.3, 0.7)], dim=1) / radii).amin(dim=1)

        emulator, rows = em.from_function(distance, {f"x{i}": (0, 1) for i in range(10)}), []
        for seed in range(5):
            start = time.perf_counter()
            result = sample_nroy(emulator, observed, seed=seed)
            found = float((result["points"].mean("input") < 0.5).mean())
            volume, error = (float(result[key]) / 1e-8 for key in ("nroy_fraction", "nroy_fraction_error"))
            rows.append((share, found, volume, error, time.perf_counter() - start))
        print(pd.DataFrame(rows, columns=["true share", "found", "volume / 1e-8", "error", "seconds"]).round(3))


def jules(options: argparse.Namespace) -> None:
    """Train on wave 0, and judge the real runs of wave 1 that met the limits."""
    runs, limits = pd.read_csv(JULES / "ensemble.csv"), pd.read_csv(JULES / "limits.csv", index_col="name")
    within = (runs[limits.index] > limits["lower"]) & (runs[limits.index] < limits["upper"])
    good, observed = runs[within.all(axis=1) & (runs["wave"] == 1)], JULES / "observations.csv"
    for where in ("wave == 0 and level1a == 1", "wave == 0"):
        data = em.read(runs, outputs=list(limits.index), space=JULES / "parameters.csv", where=where)
        emulator = em.fit(data)
        kept, left = em.history_match(emulator, observed, good), em.history_match(emulator, observed, 100_000)
        print(
            f"{where}: {len(data)} runs keep {int(kept['nroy_count'])} of {len(good)}, "
            f"and {float(left['nroy_fraction']):.1%} of the space"
        )


def land(options: argparse.Namespace) -> None:
    """Three waves on the synthetic land model. Each seed has its own truth, observed with noise."""
    rows = []
    for seed in range(*options.seeds):
        candidates = em.latin_hypercube(SPACE, 20, seed + 1000)
        outputs = simulate(candidates)
        chosen = int((outputs["npp"] > 10).argmax())  # A world with vegetation.
        true = outputs.loc[chosen, list(ERRORS)].to_numpy(float)
        sd = true * list(ERRORS.values())
        observed = pd.DataFrame({"name": list(ERRORS), "value": np.random.default_rng(seed).normal(true, sd), "sd": sd})
        with tempfile.TemporaryDirectory() as folder:
            study = Study.start(folder, SPACE, observed, seed=seed, device="cpu")
            for _ in range(3):
                design = study.propose(options.runs)
                study.record(simulate(design).assign(member=design["member"]))
                status = study.match()
            kept = bool(study.region().contains(torch.tensor(candidates.loc[[chosen]].to_numpy())))
        fractions = status["nroy_fraction"].to_numpy()
        lost = f"{status.sizes['lost_run']} of {int(status['meeting'].sum())}"
        held = (status["held_back"] != "").sum("observation").to_numpy()
        print(
            f"seed {seed}: kept {kept}, NROY {fractions.round(4)}, held back {held}, good runs lost {lost}", flush=True
        )
        rows.append((kept, bool((np.diff([1, *fractions]) < 0).all()), *fractions))
    table = pd.DataFrame(rows, columns=["kept", "shrank in every wave", "wave 0", "wave 1", "wave 2"])
    print(table.iloc[:, :2].sum().to_string(), "\nMedian NROY:", table.iloc[:, 2:].median().round(4).tolist())


def simulate(design: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(global_means(torch.tensor(design[SPACE.names].to_numpy())).numpy(), columns=list(OUTPUTS))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (pieces, jules, land)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 20), metavar=("FIRST", "STOP"))
    parser.add_argument("--runs", type=int, default=100, help="in each wave of the land model")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", em.EmulatorWarning)
    for name in arguments.parts:
        parts[name](arguments)
