"""The jobs of everything.py as a user's own script would do them, with the libraries among the test tools."""

from functools import cache

import emcee
import numpy as np
import pandas as pd
import shap
from SALib.analyze import fast as analyse_fast, morris as analyse_morris, sobol as analyse_sobol
from SALib.sample import fast_sampler, morris as sample_morris, sobol as sample_sobol
from scipy.optimize import minimize
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.model_selection import cross_val_predict
from sklearn.multioutput import MultiOutputRegressor


@cache
def gps(case):
    kernel = ConstantKernel() * Matern(np.ones(case.shape.inputs), nu=2.5) + WhiteKernel(1e-3)
    return MultiOutputRegressor(GaussianProcessRegressor(kernel, normalize_y=True)).fit(case.x, case.y)


def fit(case, estimator, each=True):
    """As ours, it gives held-out errors as well as the fit."""
    estimator = MultiOutputRegressor(estimator) if each else estimator
    cross_val_predict(estimator, case.x, case.y)
    return estimator.fit(case.x, case.y)


def in_parts(rows):
    return np.array_split(rows, 1 + len(rows) // 2048)


def means(case, rows):
    return np.concatenate([gps(case).predict(part) for part in in_parts(rows)])


def moments(case, rows=None):
    """(2, rows, outputs)."""
    parts = in_parts(case.rows if rows is None else rows)
    each = [[gp.predict(part, return_std=True) for gp in gps(case).estimators_] for part in parts]
    return np.concatenate(each, axis=2).transpose(1, 2, 0)


@cache
def observed(case):
    return pd.read_csv(case.observations)[["value", "sd"]].to_numpy().T


def match(case):
    (value, error), (mean, sd) = observed(case), moments(case)
    return (np.abs(mean - value) / np.hypot(sd, error)).max(axis=1) <= 3


def problem(case):
    return {"num_vars": len(case.names), "names": case.names, "bounds": [(0, 1)] * len(case.names)}


def sobol(case):
    points = sample_sobol.sample(problem(case), 4096, calc_second_order=False, seed=0)
    return [analyse_sobol.analyze(problem(case), y, calc_second_order=False) for y in means(case, points).T]


def morris(case):
    points = sample_morris.sample(problem(case), 1024, seed=0)
    return [analyse_morris.analyze(problem(case), points, y) for y in means(case, points).T]


def fast(case):
    """Eight sets of curves, as ours has."""
    each = (means(case, fast_sampler.sample(problem(case), 8192, M=6, seed=seed)) for seed in range(1, 9))
    return [analyse_fast.analyze(problem(case), y, M=6, num_resamples=2) for found in each for y in found.T]


def shapley(case):
    """Twenty rows."""
    return shap.KernelExplainer(gps(case).predict, case.x[:20]).shap_values(case.rows[:20], silent=True, l1_reg=False)


def log_density(case, points):
    (value, error), (mean, sd) = observed(case), moments(case, points)
    variance = sd**2 + error**2
    misfit = ((mean - value) ** 2 / variance + np.log(variance)).sum(axis=1) + ((points - 0.5) ** 2).sum(axis=1) / 0.16
    return np.where((abs(points - 0.5) <= 0.5).all(axis=1), -misfit / 2, -np.inf)


def calibrate(case):
    """From eight starts, with no Hessian."""
    bounds = problem(case)["bounds"]
    return [minimize(lambda x: -log_density(case, x[None])[0], start, bounds=bounds) for start in case.rows[:8]]


def mcmc(case):
    walkers = max(32, 4 * case.shape.inputs)
    sampler = emcee.EnsembleSampler(walkers, case.shape.inputs, lambda x: log_density(case, x), vectorize=True)
    return sampler.run_mcmc(case.rows[:walkers], 2000)
