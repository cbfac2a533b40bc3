"""Importance for all 1,960 outputs of the sea-breeze ensemble, beside a plain loop of scikit-learn, XGBoost and SALib.

    python benchmarks/importance.py [--subset 60] [--samples 2048]

The loop has the same split, the same estimators and the same number of Sobol samples, with second order. It is timed
on a subset of the varying outputs and scaled up: once as it is usually written, and once over a process for each core.
Its imports, its processes' start and its sample are not timed. Ours are, but for the imports.
"""

import argparse
import os
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from joblib import Parallel, delayed
from SALib.analyze import sobol as analyse
from SALib.sample import sobol as sample
from sklearn.ensemble import RandomForestRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.linear_model import BayesianRidge, LassoCV
from sklearn.metrics import r2_score
from sklearn.svm import LinearSVR
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

import emulators as em
from emulators.sensitivity.estimators import PAPER, splits

DATA = Path(os.environ.get("EMULATORS_DATA", Path(__file__).parents[2] / "shared" / "data")) / "sea_breeze"
ESTIMATORS = {
    "random_forest": lambda: RandomForestRegressor(random_state=0),
    "lasso": LassoCV,
    "svm": lambda: LinearSVR(epsilon=0.01, tol=1e-3, random_state=0),
    "bayesian_ridge": BayesianRidge,
    "gp": lambda: GaussianProcessRegressor(ConstantKernel() * Matern(np.ones(6), nu=2.5) + WhiteKernel(0.01)),
    "xgboost": lambda: XGBRegressor(
        n_estimators=150, max_depth=3, learning_rate=0.1, subsample=0.7, tree_method="exact", n_jobs=1
    ),
    "cart": lambda: DecisionTreeRegressor(min_samples_leaf=2, random_state=0),
}


def plain(method, x, y, split, problem, points):
    """The shares and the held-out R² of one output."""
    warnings.simplefilter("ignore")
    y = (y - y[split.train].mean()) / y[split.train].std()
    fit = ESTIMATORS[method]().fit(x[split.train], y[split.train])
    if method in ("gp", "bayesian_ridge"):
        measure = analyse.analyze(problem, fit.predict(points), seed=1)["ST"]
    else:
        measure = np.abs(fit.coef_) if method in ("lasso", "svm") else fit.feature_importances_
    return np.append(measure / (measure.sum() or 1), r2_score(y[split.test], fit.predict(x[split.test])))


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subset", type=int, default=60)
    parser.add_argument("--samples", type=int, default=2048)
    options = parser.parse_args()
    runs = xr.load_dataset(DATA / "ensemble.nc")
    data = em.read(runs, [name for name in runs.data_vars if runs[name].ndim == 1], ["v", "theta"])
    em.importance(em.read(runs.isel(region=0, level=0, step=20), data.inputs, ["v"]))
    _, gp_seconds = timed(lambda: em.importance(data, "gp", samples=options.samples))
    ours, all_seconds = timed(lambda: em.importance(data, samples=options.samples))

    (split,), cores = splits(data, None, 0), torch.get_num_threads()
    varying = np.flatnonzero(data.y[split.train].std(axis=0) > 1e-9)
    chosen = np.random.default_rng(0).choice(varying, options.subset, replace=False)
    centre, scale = data.x[split.train].mean(axis=0), data.x[split.train].std(axis=0)
    problem = {"num_vars": 6, "names": data.inputs, "bounds": np.column_stack([data.space.lower, data.space.upper])}
    shared = split, problem, (sample.sample(problem, options.samples, seed=0) - centre) / scale
    shares, r2 = (
        np.concatenate([ours[name + kind].stack(cell=runs.v.dims[1:]) for name in data.outputs], axis=-1)[..., chosen]
        for kind in ("", ".r2")
    )
    loop = {}
    print(f"{'':16}  loop, s  on {cores} processes  median R²: ours   loop  mean gap in shares")
    for i, method in enumerate(PAPER):
        jobs = [delayed(plain)(method, (data.x - centre) / scale, data.y[:, column], *shared) for column in chosen]
        Parallel(cores)(jobs[: 2 * cores])
        (found, alone), (_, together) = (timed(lambda n=n, jobs=jobs: np.array(Parallel(n)(jobs))) for n in (1, cores))
        loop[method] = np.array([alone, together]) * len(varying) / len(chosen)
        print(
            f"{method:16}{loop[method][0]:9.0f}{loop[method][1]:16.0f}{np.nanmedian(r2[i]):17.4f}"
            f"{np.median(found[:, -1]):7.4f}{np.abs(found[:, :-1].T - shares[i]).mean():20.3f}"
        )
    for label, seconds, peer in (
        ("GP and Sobol", gp_seconds, loop["gp"]),
        ("All seven", all_seconds, sum(loop.values())),
    ):
        print(f"{label}: {seconds:.1f} s; {peer[0] / seconds:.1f}x the loop, {peer[1] / seconds:.1f}x it on processes")


if __name__ == "__main__":
    main()
