"""A linear simulator with Gaussian errors, whose posterior is known exactly."""

import warnings

import numpy as np
import pandas as pd
import torch

import emulators as em

A = np.array([[1.0, 2, 0], [3, -1, 1], [0.5, 0.5, 0.5], [0, 1, -2], [1, 0, 1]])
INPUTS, OUTPUTS = list("abc"), list("uvwxy")
WIDE = dict.fromkeys(INPUTS, (-20, 20))
Y, SD = np.array([1, 2, 0.3, -1, 0.8]), np.array([0.1, 0.2, 0.3, 0.15, 0.25])


def linear(space=WIDE, sd=0.0):
    return em.from_function(lambda x: (x @ torch.tensor(A).T, x.new_full((len(x), 5), sd)), space, OUTPUTS)


def table(value=Y, sd=SD, names=OUTPUTS):
    return pd.DataFrame({"name": names, "value": value, "sd": sd})


def analytic(mean, b, r, a=A, y=Y):
    """In the Kalman form, which the product does not use."""
    gain = b @ a.T @ np.linalg.inv(a @ b @ a.T + r)
    return mean + gain @ (y - a @ mean), b - gain @ a @ b


def assert_posterior(result, mean, covariance, tolerance=1e-8):
    np.testing.assert_allclose(result["best"], mean, rtol=0, atol=tolerance)
    np.testing.assert_allclose(result["covariance"], covariance, rtol=0, atol=tolerance * np.abs(covariance).max())


def quietly(analysis, *arguments, **options):
    with warnings.catch_warnings(action="ignore", category=em.EmulatorWarning):
        return analysis(*arguments, **options)
