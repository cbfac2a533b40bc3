"""The peers' side of the benchmark. It runs in their own environment and prints one line of JSON.

python peers.py JOB.npz THREADS
"""

import json
import sys
import time
import warnings

import gpytorch
import numpy as np
import torch
from autoemulate.emulators.gaussian_process.exact import GaussianProcess
from autoemulate.emulators.gaussian_process.kernel import matern_5_2_kernel

CHUNKS = (32, 64, 128, 256, 512, 1024)
TRIAL_ROWS = 8192


def seconds(work, *args):
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def fit_autoemulate(x, y):
    model = GaussianProcess(x, y, covar_module_fn=matern_5_2_kernel, standardize_x=False, standardize_y=False)
    model.fit(x, y)
    return model


class PlainGP(gpytorch.models.ExactGP):
    """One batched model with the product's fitted hyperparameters, as a careful user would write it."""

    def __init__(self, x, y, lengthscale, amplitude, noise):
        batch = y.shape[1:]
        super().__init__(x, y.T, gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch))
        self.mean = gpytorch.means.ConstantMean(batch_shape=batch)
        matern = gpytorch.kernels.MaternKernel(2.5, ard_num_dims=x.shape[1], batch_shape=batch)
        self.kernel = gpytorch.kernels.ScaleKernel(matern, batch_shape=batch)
        matern.lengthscale, self.kernel.outputscale = lengthscale[:, None], amplitude
        self.likelihood.noise = noise[:, None].clamp_min(2e-4)
        self.eval()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    def moments(self, x):
        with gpytorch.settings.fast_pred_var():
            posterior = self(x)
            return posterior.mean.T, posterior.variance.T + self.likelihood.noise.T


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(int(sys.argv[2]))
    job = {name: torch.tensor(value, dtype=torch.float32) for name, value in np.load(sys.argv[1]).items()}
    x, y = job["x"], job["y"]
    train = torch.arange(len(x)) % 5 != 0
    figures = {"fit": min(seconds(fit_autoemulate, x[train], y[train]) for _ in range(3))}

    def match(moments, rows, chunk):
        with torch.no_grad():
            for part in rows.split(chunk):
                mean, variance = moments(part)
                ((mean - job["value"]).abs() / (variance + job["variance"]).sqrt()).amax(dim=1)

    peers = {
        "AutoEmulate": fit_autoemulate(x, y).predict_mean_and_variance,
        "GPyTorch": PlainGP(x, y, job["lengthscale"], job["amplitude"], job["noise"]).moments,
    }
    rows = torch.rand(int(job["candidates"]), x.shape[1]) - 0.5
    trials = {}
    for name, moments in peers.items():
        match(moments, rows[:256], 128)
        for chunk in CHUNKS:
            trials[name, chunk] = min(seconds(match, moments, rows[:TRIAL_ROWS], chunk) for _ in range(2))
    for name in peers:
        chunk = min(CHUNKS, key=lambda chunk: trials[name, chunk])
        figures[name] = {"chunk": chunk, "trial_rate": min(len(rows), TRIAL_ROWS) / trials[name, chunk]}
    name, chunk = min(trials, key=trials.get)
    figures |= {"fastest": name, "match": seconds(match, peers[name], rows, chunk)}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
