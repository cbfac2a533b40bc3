"""Effective samples a second from a default calibration of 12 parameters, beside plain emcee on the same emulator.

    python benchmarks/posterior.py [--steps 5000] [--threads 1]

The simulator is synthetic. Our time is that of the whole call. emcee takes its own default move, evaluates its 48
walkers in batches, and is started at our optimum for nothing; its first quarter is dropped. ArviZ judges both.
"""

import argparse
import time
import warnings

import arviz
import emcee
import numpy as np
import pandas as pd
import torch

import emulators as em

SPACE = {f"x{i}": (0, 1) for i in range(12)}
CASES = (("gp", 4, 0.05), ("gp", 12, 0.05), ("gp", 30, 0.05), ("mlp", 30, 0.05))
"""The model, the number of outputs, and their observed sd."""
WALKERS = 48


def problem(model, outputs, sd):
    random = np.random.default_rng(outputs)
    weights = random.normal(size=(2, 12, outputs)) / 2

    def simulate(x):
        return np.sin(x @ weights[0]) + np.tanh(x**2 @ weights[1])

    design = em.latin_hypercube(SPACE, 200)
    y = pd.DataFrame(simulate(design.to_numpy())).add_prefix("y")
    emulator = em.fit(em.read(design.join(y), list(SPACE), list(y), SPACE), model)
    value = random.normal(simulate(random.uniform(0.2, 0.8, 12)), sd)
    return emulator, pd.DataFrame({"name": list(y), "value": value, "sd": sd})


def plain_emcee(emulator, observed, start, steps):
    value, stated = observed["value"].to_numpy(), observed["sd"].to_numpy() ** 2

    def log_density(x):
        with torch.no_grad():
            mean, variance = (one.numpy() for one in emulator.moments(torch.tensor(x)))
        misfit = ((mean - value) ** 2 / (variance + stated) + np.log(variance + stated)).sum(axis=1)
        return np.where((abs(x - 0.5) <= 0.5).all(axis=1), -(misfit + ((x - 0.5) ** 2).sum(axis=1) / 0.16) / 2, -np.inf)

    sampler = emcee.EnsembleSampler(WALKERS, len(SPACE), log_density, vectorize=True)
    first = start.clip(0.05, 0.95) + 0.01 * np.random.default_rng(0).normal(size=(WALKERS, len(SPACE)))
    sampler.run_mcmc(first, steps)
    return sampler.get_chain(discard=steps // 4).swapaxes(0, 1)


def timed(work, *arguments):
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def least_ess(chains):
    return float(arviz.ess(arviz.convert_to_dataset(np.asarray(chains)))["x"].min())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    warnings.simplefilter("ignore")
    for case in CASES:
        emulator, observed = problem(*case)
        result, ours = timed(em.calibrate, emulator, observed)
        chains, theirs = timed(plain_emcee, emulator, observed, result["best"].to_numpy(), options.steps)
        own, plain = least_ess(result["samples"]), least_ess(chains)
        print(
            f"{case[0]}, {case[1]} outputs: {own:,.0f} effective samples in {ours:.1f} s; emcee {plain:,.0f} in "
            f"{theirs:.1f} s; {own / ours / (plain / theirs):.0f} times the rate",
            flush=True,
        )


if __name__ == "__main__":
    main()
