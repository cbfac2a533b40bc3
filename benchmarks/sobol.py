"""Sobol indices of the JULES GPs, beside SALib driving a GPyTorch model with the same hyperparameters.

    python benchmarks/sobol.py [--samples 4096] [--threads 1] [--second-order]

Both sides make the same number of predictions of the four constrained outputs. The peer works in float32,
computes no variance, and takes the chunk size that was quickest in a trial. Its caches are warm; ours are not.
"""

import argparse
import copy
import os
import time
import warnings
from functools import partial
from pathlib import Path

import gpytorch
import numpy as np
import torch
from SALib.analyze import sobol as analyse
from SALib.sample import sobol as sample

import emulators as em
from emulators.sensitivity.sobol import sobol

DATA = Path(os.environ.get("EMULATORS_DATA", Path(__file__).parents[2] / "shared" / "data")) / "jules"
CHUNKS = (64, 128, 256, 512, 1024, 2048)
TRIAL_ROWS = 8192


class Peer(gpytorch.models.ExactGP):
    def __init__(self, gp):
        batch = gp.y.shape[:1]
        noise = gpytorch.constraints.GreaterThan(1e-8)
        likelihood = gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch, noise_constraint=noise)
        super().__init__(gp.x.float(), gp.y.float(), likelihood)
        self.mean = gpytorch.means.ConstantMean(batch_shape=batch)
        matern = gpytorch.kernels.MaternKernel(2.5, ard_num_dims=gp.x.shape[1], batch_shape=batch)
        self.kernel = gpytorch.kernels.ScaleKernel(matern, batch_shape=batch)
        matern.lengthscale, self.kernel.outputscale = 1 / gp.relevance[:, None].float(), gp.amplitude.float()
        likelihood.noise, self.mean.constant = (gp.amplitude * gp.nugget)[:, None].float(), gp.trend[:, -1].float()
        self.eval()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    def means(self, x, chunk):
        with torch.no_grad(), gpytorch.settings.skip_posterior_variances():
            return torch.cat([self(rows).mean for rows in x.split(chunk)], dim=1).double().numpy()


def timed(work, repeats=1):
    """The last result, and the least time."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=4096)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--second-order", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    warnings.simplefilter("ignore")
    outputs, pairs = ["npp", "nbp", "cSoil", "cVeg"], options.second_order
    data = em.read(DATA / "ensemble.csv", outputs=outputs, space=DATA / "parameters.csv", where="level1a == 1")
    emulator = em.fit(data, "gp").to("cpu")

    fresh = [copy.deepcopy(emulator) for _ in range(3)]
    ours, our_time = timed(lambda: sobol(fresh.pop(), options.samples, second_order=pairs), 3)
    exact = sobol(emulator, options.samples, second_order=pairs, exact=True)

    peer, inputs = Peer(emulator.predictor.inner), emulator.inputs
    trial = torch.rand(TRIAL_ROWS, len(inputs)) - 0.5
    chunk = min(CHUNKS, key=lambda chunk: timed(partial(peer.means, trial, chunk), 2)[1])
    problem = {"num_vars": len(inputs), "names": inputs, "bounds": [[-0.5, 0.5]] * len(inputs)}
    x, sampling = timed(lambda: sample.sample(problem, ours.attrs["samples"], calc_second_order=pairs, seed=1), 2)
    y, predicting = timed(lambda: peer.means(torch.from_numpy(x).float(), chunk), 2)
    theirs, analysing = timed(lambda: [analyse.analyze(problem, one, pairs, seed=1) for one in y])
    total = sampling + predicting + analysing

    assert len(x) == ours.attrs["predictions"]
    print(
        f"{len(x):,} predictions of {len(outputs)} outputs, with torch on {options.threads} of {os.cpu_count()} cores"
    )
    print(f"Ours: {our_time:.2f} s")
    print(f"Peer: {total:.2f} s = {sampling:.2f} to sample, {predicting:.2f} to predict in chunks of {chunk}, ", end="")
    print(f"{analysing:.2f} to analyse")
    print(f"Ratio: {total / our_time:.1f}; against the peer's predictions alone, {predicting / our_time:.1f}")
    for name, key in {"first": "S1", "total": "ST"}.items():
        gap = np.abs(ours[name].to_numpy() - [one[key] for one in theirs]).max()
        rounding = float(abs(ours[name] - exact[name]).max())
        print(f"Largest difference in {name}: {gap:.4f} from SALib's sample, {rounding:.4f} from exact=True on ours")


if __name__ == "__main__":
    main()
