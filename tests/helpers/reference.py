"""Universal kriging from the textbook, in dense NumPy. It shares no code with the package."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.spatial.distance import cdist

CORRELATIONS = {
    "matern52": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
    "matern32": lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    "rbf": lambda r: np.exp(-(r**2) / 2),
}


def kriging(x, y, new, relevance, nugget, amplitude, kernel, trend):
    def terms(rows):
        return np.column_stack([np.ones(len(rows)), *(rows.T if trend == "linear" else [])])

    def correlation(one, other):
        return CORRELATIONS[kernel](cdist(one * relevance, other * relevance))

    nugget = nugget + 1e-10
    factor = cho_factor(correlation(x, x) + nugget * np.eye(len(x)))
    h, k = terms(x), correlation(x, new)
    information = h.T @ cho_solve(factor, h)
    beta = np.linalg.solve(information, h.T @ cho_solve(factor, y))
    solved = cho_solve(factor, k)
    gap = terms(new).T - h.T @ solved
    variance = 1 + nugget - (k * solved).sum(0) + (gap * np.linalg.solve(information, gap)).sum(0)
    return terms(new) @ beta + solved.T @ (y - h @ beta), amplitude * variance


def dense_prediction(emulator, rows, without=None):
    """Mean and variance (rows, outputs) from an emulator's fitted hyperparameters and its physical runs."""
    gp, data, space = emulator.predictor.inner.cpu(), emulator.data, emulator.space
    x, new = ((np.asarray(v) - space.lower) / (space.upper - space.lower) for v in (data.x, rows))
    results = []
    for j in range(len(emulator.outputs)):
        used = ~np.isnan(data.y[:, j]) & (np.arange(len(x)) != without)
        amplitude = float(gp.amplitude[j] * emulator.predictor.scale[j] ** 2)
        settings = emulator.settings["kernel"], emulator.settings["trend"]
        hyper = gp.relevance[j].numpy(), float(gp.nugget[j]), amplitude
        results.append(kriging(x[used], data.y[used, j], new, *hyper, *settings))
    emulator.to(emulator.device)
    return tuple(np.column_stack(part) for part in zip(*results, strict=True))


def dense_implausibility(emulator, observations, rows):
    """Every observation's implausibility, (rows, observations)."""
    mean, variance = (part[:, emulator.positions(observations.names)] for part in dense_prediction(emulator, rows))
    return np.abs(mean - observations.value) / np.sqrt(variance + observations.sd**2 + observations.discrepancy**2)
