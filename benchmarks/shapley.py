"""Time grouped Shapley values against shap.KernelExplainer, on synthetic data.

python benchmarks/shapley.py           the comparison
python benchmarks/shapley.py overhead  the time beside the bare predictions, for each model and several sizes
"""

import itertools
import math
import sys
import time
import warnings

import numpy as np
import pandas as pd
import shap
import torch
from shap.utils._legacy import DenseData

import emulators as em

ROWS, BACKGROUND = 500, 100
GROUPS = {
    "initial carbon": ["soilc_init", "litterc_init", "vegc_init"],
    "climate": ["temp", "insol", "temp_min", "temp_max", "mtemp_max", "gdd0"],
    "soil": ["clay", "silt", "sand"],
    "time": ["time_since_disturbance", "co2"],
    "precipitation": ["prec"],
}
INPUTS = [name for names in GROUPS.values() for name in names]
COLUMNS = [[INPUTS.index(name) for name in names] for names in GROUPS.values()]
OUTPUTS = ["gpp", "npp", "rh"]


def draw(count, seed):
    return np.random.default_rng(seed).uniform(0.02, 0.98, (count, len(INPUTS)))


def fit(model, runs, **settings):
    x = np.random.default_rng(0).random((runs, len(INPUTS)))
    hidden = np.tanh((x - 0.5) @ np.random.default_rng(1).normal(size=(len(INPUTS), 6)))
    frame = pd.DataFrame(np.hstack([x, 1 + hidden[:, :3] * (1 + hidden[:, 3:]) / 2]), columns=INPUTS + OUTPUTS)
    return em.fit(em.read(frame, INPUTS, OUTPUTS), model, **settings)


def timed(work, *arguments, repeats=3, **options):
    """The result, and the least time of a few runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work(*arguments, **options)
        times.append(time.perf_counter() - start)
    return result, min(times)


def predict(emulator, x, exact):
    with torch.no_grad():
        return emulator.means(emulator.tensor(x), exact=exact).cpu().numpy()


def brute_force(emulator, rows, background):
    """Shapley's formula, one coalition at a time, in float64."""
    values = np.zeros((len(rows), len(COLUMNS), len(OUTPUTS)))
    for coalition in itertools.product([False, True], repeat=len(COLUMNS)):
        columns = sum(itertools.compress(COLUMNS, coalition), [])  # noqa: RUF017
        points = np.tile(background, (len(rows), 1, 1))
        points[:, :, columns] = rows[:, None, columns]
        worth = predict(emulator, np.vstack(points), True).reshape(len(rows), len(background), -1).mean(axis=1)
        for player, inside in enumerate(coalition):
            weight = 1 / (len(COLUMNS) * math.comb(len(COLUMNS) - 1, sum(coalition) - inside))
            values[:, player] += (weight if inside else -weight) * worth
    return values


def compare():
    emulator = fit("mlp", 20_000, depth=2, width=128)
    rows, background = draw(ROWS, 2), draw(BACKGROUND, 3)
    players, ours = timed(em.shapley, emulator, rows, background, GROUPS)
    sums, ours_summed = timed(em.shapley, emulator, rows, background, GROUPS, method="sums", repeats=1)
    _, ours_float64 = timed(em.shapley, emulator, rows, background, GROUPS, tolerance=0)

    def kernel(data, count):
        """The peer gets the net's quickest path, and its own default number of samples."""
        explainer = shap.KernelExplainer(lambda x: predict(emulator, x, False), data)
        explainer.shap_values(rows[:1], l1_reg=False, silent=True)
        values, seconds = timed(explainer.shap_values, rows[:count], l1_reg=False, silent=True, repeats=1)
        return values, seconds * ROWS / count

    np.random.seed(0)
    single, per_feature = kernel(background, 20)
    grouped, per_group = kernel(DenseData(background, list(GROUPS), [np.array(part) for part in COLUMNS]), 100)
    summed = np.stack([single[:, part].sum(axis=1) for part in COLUMNS], axis=1)
    truth = em.shapley(emulator, rows[:5], background, GROUPS, method="sums", exact_up_to=len(INPUTS)).to_numpy()

    print(f"{ROWS} rows, {BACKGROUND} background rows, {len(INPUTS)} inputs in {len(GROUPS)} groups, a 2 × 128 net;")
    print(f"{emulator.device}, {torch.get_num_threads()} threads. KernelExplainer's times are scaled up from a subset.")
    print(f"KernelExplainer per feature, then summed (timed on 20 rows)  {per_feature:8.2f} s")
    print(f"KernelExplainer with groups as players (timed on 100 rows)   {per_group:8.2f} s")
    for name, seconds in {"players": ours, "players, float64": ours_float64}.items():
        print(f"shapley, {name:52}{seconds:8.2f} s  {per_feature / seconds:.0f}× and {per_group / seconds:.1f}×")
    print(f"shapley, {'sums (sampled)':52}{ours_summed:8.2f} s  {per_feature / ours_summed:.0f}×")
    gaps = {
        "brute force": players - brute_force(emulator, rows, background),
        "KernelExplainer with groups": players[: len(grouped)] - grouped,
        "the prediction": players.sum("group") + players["base_value"] - predict(emulator, rows, True),
    }
    print("Largest gap from " + "; ".join(f"{name} {float(abs(gap).max()):.1e}" for name, gap in gaps.items()))
    errors = [np.sqrt(np.mean((values[: len(truth)] - truth) ** 2)) for values in (sums.to_numpy(), summed)]
    print(f"RMS error of the sums on {len(truth)} rows: shapley {errors[0]:.1e}, KernelExplainer {errors[1]:.1e}")


def overhead():
    print("model          rows background players  seconds  in the predictor")
    emulators = [fit("mlp", 5000, depth=2, width=128), fit("gp", 300), fit("random_forest", 5000)]
    shapes = [(1, 100, GROUPS), (100, 100, GROUPS), (5000, 1, GROUPS), (5, 2000, GROUPS), (20, 100, {})]
    for emulator in emulators:
        spent = []
        emulator.predictor.mean_of_views = lambda views, mean=emulator.predictor.mean_of_views, spent=spent: (
            spent.append((done := timed(mean, views, repeats=1))[1]) or done[0]
        )
        for count, others, groups in shapes:
            for _ in range(2):
                spent.clear()
                values, seconds = timed(em.shapley, emulator, draw(count, 2), draw(others, 3), groups, repeats=1)
            shape = f"{count:5} {others:10} {values.sizes['group']:7}"
            print(f"{emulator.model:13} {shape} {seconds:8.3f} {sum(spent) / seconds:9.0%}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", em.EmulatorWarning)
    overhead() if sys.argv[1:] == ["overhead"] else compare()
