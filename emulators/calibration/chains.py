"""How far chains can be trusted, by the rank-normalised, split diagnostics of Vehtari et al. (2021)."""

import numpy as np
from scipy import fft, special, stats

from emulators.data.table import Floats

MOST_R_HAT, LEAST_ESS = 1.05, 400


def converged(r_hat: Floats, ess: Floats, least: float = LEAST_ESS) -> np.ndarray:
    return (r_hat < MOST_R_HAT) & (ess >= least)


@np.errstate(invalid="ignore", divide="ignore")
def diagnosed(samples: Floats) -> tuple[Floats, Floats]:
    """Each input's R-hat and bulk effective sample size, from (chains, draws, inputs)."""
    half = samples.shape[1] // 2
    split = np.concatenate([samples[:, :half], samples[:, -half:]])
    bulk, folded = _normal_scores(split), _normal_scores(abs(split - np.median(split, axis=(0, 1))))
    ratios = [whole / within for within, whole in map(_variances, (bulk, folded))]
    return np.sqrt(np.maximum(*ratios)), _effective_size(bulk)


def _normal_scores(values: Floats) -> Floats:
    ranks = stats.rankdata(values.reshape(-1, values.shape[2]), axis=0)
    return special.ndtri((ranks - 3 / 8) / (len(ranks) + 1 / 4)).reshape(values.shape)


def _variances(chains: Floats) -> tuple[Floats, Floats]:
    """Within a chain, and of the posterior, which counts the differences between chains too."""
    within = chains.var(axis=1, ddof=1).mean(axis=0)
    return within, within * (1 - 1 / chains.shape[1]) + chains.mean(axis=1).var(axis=0, ddof=1)


def _effective_size(chains: Floats) -> Floats:
    """Autocorrelations are summed in pairs, for as long as those fall and stay positive (Geyer 1992)."""
    count, draws, inputs = chains.shape
    within, whole = _variances(chains)
    power = (abs(fft.rfft(chains - chains.mean(axis=1, keepdims=True), 2 * draws, axis=1)) ** 2).mean(axis=0)
    correlation = 1 - (within - fft.irfft(power, axis=0)[: draws - draws % 2] / draws) / whole
    correlation[0] = 1
    pairs = np.minimum.accumulate(correlation.reshape(-1, 2, inputs).sum(axis=1)).clip(min=0)
    return count * draws / (2 * pairs.sum(axis=0) - 1).clip(min=1)
