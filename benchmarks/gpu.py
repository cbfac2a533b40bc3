"""Time a GPU: a study under the defaults beside this machine's CPU, and single jobs beside GPyTorch and Lightning.

    python benchmarks/gpu.py                      # on CUDA
    python benchmarks/gpu.py --only defaults      # or: plain
    python benchmarks/gpu.py --device cpu --small

The data are synthetic, with the shapes of the JULES ensemble and of the forest carbon nets. It needs only the
library: no Hydra, shap or netCDF4, and no data files. It runs from a checkout that is not installed.
Each job runs once at a small size first, so that no timing includes the device's start, and is then timed once.
"""

import argparse
import json
import logging
import platform
import sys
import time
import warnings
from itertools import product
from math import factorial
from pathlib import Path
from typing import NamedTuple

import gpytorch
import lightning
import numpy as np
import pandas as pd
import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

import emulators as em


class Study(NamedTuple):
    runs: int
    inputs: int
    outputs: int
    candidates: int
    settings: dict | None = None


FULL = {"runs": 751, "rows": 1_000_000, "steps": 3000, "candidates": (10**6, 10**8), "sobol": 2**14, "explained": 1000}
SMALL = {"runs": 60, "rows": 6000, "steps": 50, "candidates": (5000, 10_000), "sobol": 64, "explained": 4}
FULL["studies"] = [Study(751, 32, 26, 10**6), Study(100, 6, 3, 10**6)]
SMALL["studies"] = [Study(60, 3, 2, 5000, {"deep_ensemble": {"steps": 50}})]
INPUTS, NET_INPUTS, OUTPUTS = 32, 15, ["y0", "y1", "y2", "y3"]
BATCH, BACKGROUND, GROUPS = 1024, 100, 5
MOST_PLAIN = 10**6
"""GPyTorch's rate does not depend on the number of candidates, so it is not given more than this."""
TABLE_ROWS = 10**7
"""A table of 1e8 candidates would take 26 GB, so `implausibility` is given one of at most this size, repeatedly."""


def synthetic(rows, inputs, outputs=OUTPUTS):
    """Smooth outputs with a few strong inputs, many weak ones, an interaction and a little noise."""
    random = np.random.default_rng(0)
    weights = np.random.default_rng(0).normal(size=(2, inputs, len(outputs))) / np.arange(1, inputs + 1)[:, None]
    x = random.random((rows, inputs))
    first, second = (x - 0.5) @ weights
    y = np.sin(2 * first) + first * second + second + 0.02 * random.normal(size=first.shape)
    names = [f"x{i}" for i in range(inputs)]
    frame = pd.DataFrame(np.hstack([x, (y - y.mean(0)) / y.std(0)]), columns=names + outputs)
    return em.read(frame, names, outputs, em.Space(dict.fromkeys(names, (0, 1))))


def timed(work, device):
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return time.perf_counter() - start, result


class PlainGP(gpytorch.models.ExactGP):
    """The batched model of GPyTorch's tutorials, in float32, with their training loop."""

    chunk = 1024

    def __init__(self, data, device):
        x, y = (torch.tensor(one, dtype=torch.float32, device=device) for one in (data.x, data.y.T))
        batch = y.shape[:1]
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch))
        self.mean_module = gpytorch.means.ConstantMean(batch_shape=batch)
        kernel = gpytorch.kernels.MaternKernel(2.5, ard_num_dims=x.shape[1], batch_shape=batch)
        kernel.lengthscale = x.shape[1] ** 0.5
        self.covar_module = gpytorch.kernels.ScaleKernel(kernel, batch_shape=batch)
        self.to(device)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def fit(self, steps):
        likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self)
        optimiser = torch.optim.Adam(self.parameters(), lr=0.1)
        for _ in range(steps):
            optimiser.zero_grad()
            (-likelihood(self(*self.train_inputs), self.train_targets).sum()).backward()
            optimiser.step()
        return self.eval()

    def choose_chunk(self, observed, device):
        """Its variances cost the square of a chunk's rows, so it is given the size at which it is fastest."""
        times = {}
        for self.chunk in (2**power for power in range(7, 15)):
            runs = [timed(lambda: self.implausibility(self.chunk, observed), device)[0] for _ in range(3)]
            times[self.chunk] = min(runs) / self.chunk
            if times[self.chunk] > 1.5 * min(times.values()):
                break
        self.chunk = min(times, key=times.get)

    @torch.no_grad()
    def implausibility(self, count, observed):
        runs, found = self.train_inputs[0], []
        value, sd = (runs.new_tensor(observed[key].to_numpy())[:, None] for key in ("value", "sd"))
        with gpytorch.settings.fast_pred_var():
            for start in range(0, count, self.chunk):
                x = torch.rand(min(self.chunk, count - start), runs.shape[1], device=runs.device)
                prediction = self.likelihood(self(x))
                found.append(((prediction.mean - value).abs() / (prediction.variance + sd**2).sqrt()).amax(dim=0))
        return torch.cat(found).cpu()

    @torch.no_grad()
    def means(self, x):
        with gpytorch.settings.skip_posterior_variances():
            return torch.cat([self(rows).mean.T for rows in x.split(self.chunk)])

    def sobol(self, n):
        """Saltelli's first-order and Jansen's total indices."""
        runs = self.train_inputs[0]
        a, b = torch.quasirandom.SobolEngine(2 * INPUTS, scramble=True, seed=0).draw(n).to(runs).chunk(2, dim=1)
        at_a, at_b = self.means(a), self.means(b)
        mixed = torch.stack([self.means(torch.where(one, b, a)) for one in torch.eye(INPUTS, device=a.device).bool()])
        variance = torch.cat([at_a, at_b]).var(dim=0)
        return torch.stack([(at_b * (mixed - at_a)).mean(1), (at_a - mixed).square().mean(1) / 2]).div(variance).cpu()


class PlainNet(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        linear, relu = torch.nn.Linear, torch.nn.ReLU
        self.means = torch.nn.Sequential(
            linear(NET_INPUTS, 128), relu(), linear(128, 128), relu(), linear(128, len(OUTPUTS))
        )

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.means(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)

    def fit(self, data, steps, device):
        rows = torch.utils.data.TensorDataset(*(torch.tensor(one, dtype=torch.float32) for one in (data.x, data.y)))
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        devices = [device.index or 0] if device.type == "cuda" else 1
        trainer = lightning.Trainer(accelerator=device.type, devices=devices, max_steps=steps, **quiet)
        trainer.fit(self, torch.utils.data.DataLoader(rows, BATCH, shuffle=True))
        return self.to(device)

    @torch.no_grad()
    def shapley(self, rows, background):
        """Every coalition of the groups, a row at a time."""
        rows, background = (torch.tensor(one, dtype=torch.float32, device=self.device) for one in (rows, background))
        coalitions = torch.tensor(list(product([False, True], repeat=GROUPS)), device=self.device)
        share = [factorial(k) * factorial(GROUPS - k - 1) / factorial(GROUPS) for k in range(GROUPS)] + [0]
        share, sizes = rows.new_tensor(share), coalitions.sum(dim=1, keepdim=True)
        weights = torch.where(coalitions, share[sizes - 1], -share[sizes]).T
        masks = coalitions.repeat_interleave(NET_INPUTS // GROUPS, dim=1)[:, None]
        return torch.stack([weights @ self.means(torch.where(masks, row, background)).mean(1) for row in rows]).cpu()


def study_seconds(study, model, device):
    """Each step of a study under the defaults. A run that is kept from the fit gives the observations."""
    data = synthetic(study.runs + 1, study.inputs, [f"y{i}" for i in range(study.outputs)])
    observed = pd.DataFrame({"name": data.outputs, "value": data.y[-1], "sd": 0.5})
    runs, rows = (
        data.take(np.arange(study.runs)),
        np.random.default_rng(1).random((study.candidates // 10, study.inputs)),
    )
    settings = (study.settings or {}).get(model, {})
    seconds, emulator = timed(lambda: em.fit(runs, model, device=device, **settings), device)
    steps = {
        f"predict, {len(rows):.0e} rows": lambda: emulator.predict(rows),
        f"history_match, {study.candidates:.0e}": lambda: em.history_match(emulator, observed, study.candidates),
        "sobol": lambda: em.sobol(emulator),
    }
    if model != "gp" or study.outputs < 10:  # Many GPs would take a CPU longer than all the rest.
        steps["calibrate"] = lambda: em.calibrate(emulator, observed)
    return {"fit": seconds} | {step: timed(work, device)[0] for step, work in steps.items()}


def beside_the_cpu(sizes, device):
    """Yield each step's figures. Where `times_faster` is below 1, `device=auto` is the slower choice."""
    for study, model in product(sizes["studies"], ("gp", "deep_ensemble")):
        ours = study_seconds(study, model, device)
        on_cpu = ours if device.type == "cpu" else study_seconds(study, model, torch.device("cpu"))
        for step, seconds in ours.items():
            job = f"{model}, {study.runs} runs, {study.outputs} outputs: {step}"
            yield {"job": job, "seconds": seconds, "cpu_seconds": on_cpu[step], "times_faster": on_cpu[step] / seconds}


def beside_plain_code(sizes, device):
    """Yield each job's figures. The fits also give the error on other rows, as speed alone would say little."""

    def row(job, ours, plain, amount=None, **more):
        rate = {"per_second": amount / ours} if amount else {}
        return {"job": job, "seconds": ours, "plain_seconds": plain, "times_faster": plain / ours, **rate, **more}

    def errors(emulator, plain, data):
        x = emulator.tensor(data.x)
        with torch.no_grad():
            means = {"rmse": emulator.means(x), "plain_rmse": plain.means(x.float())}
        return {key: float(np.sqrt(np.mean((one.cpu().numpy() - data.y) ** 2))) for key, one in means.items()}

    def divided(rows, inputs):
        data = synthetic(rows + 1000, inputs)
        return data.take(np.arange(rows)), data.take(np.arange(rows, len(data)))

    runs, test = divided(sizes["runs"], INPUTS)
    ours, gp = timed(lambda: em.fit(runs, "gp", device=device), device)
    theirs, plain = timed(lambda: PlainGP(runs, device).fit(min(100, sizes["steps"])), device)
    yield row(f"Fit four GPs, {len(runs)} runs", ours, theirs, **errors(gp, plain, test))

    observed = pd.DataFrame({"name": OUTPUTS, "value": 0.3, "sd": 0.3})
    plain.choose_chunk(observed, device)
    for count in sizes["candidates"]:
        table = np.random.default_rng(1).random((min(count, TABLE_ROWS), INPUTS))
        tried = min(count, MOST_PLAIN)
        theirs = timed(lambda: plain.implausibility(tried, observed), device)[0] * count / tried  # noqa: B023
        ours = sum(timed(lambda: em.implausibility(gp, observed, table), device)[0] for _ in range(count // len(table)))  # noqa: B023
        yield row(f"Implausibility of {count:.0e} rows on the host", ours, theirs, count)
        ours, match = timed(lambda: em.history_match(gp, observed, count, cutoff=3, keep=0), device)  # noqa: B023
        yield row(f"NROY decision, {count:.0e} candidates", ours, theirs, count, nroy=match["nroy_fraction"].item())
    x = gp.tensor(table[:MOST_PLAIN])
    with torch.no_grad():
        ours = timed(lambda: gp.moments(x), device)[0]
    yield row(f"Every variance in float64, {len(x):.0e} rows", ours, theirs * len(x) / count, len(x))

    n = sizes["sobol"]
    yield row(f"Sobol, n = {n:,}", timed(lambda: em.sobol(gp, n), device)[0], timed(lambda: plain.sobol(n), device)[0])

    (rows, test), steps = divided(sizes["rows"], NET_INPUTS), sizes["steps"]
    shape = {"depth": 2, "width": 128, "activation": "relu", "steps": steps, "batch_size": BATCH, "patience": 1000}
    ours, net = timed(lambda: em.fit(rows, "mlp", device=device, **shape), device)
    theirs, plain = timed(lambda: PlainNet().fit(rows, steps, device), device)
    yield row(f"Train a 2 x 128 net, {steps:,} steps", ours, theirs, steps * BATCH, **errors(net, plain, test))

    explained, background = test.x[: sizes["explained"]], rows.x[:BACKGROUND]
    groups = {f"group{i}": list(names) for i, names in enumerate(np.split(np.array(rows.inputs, object), GROUPS))}
    ours = timed(lambda: em.shapley(net, explained, background, groups), device)[0]
    theirs = timed(lambda: plain.shapley(explained, background), device)[0]
    yield row(f"Shapley values of {len(explained):,} rows", ours, theirs, len(explained))


PARTS = {"defaults": beside_the_cpu, "plain": beside_plain_code}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--small", action="store_true", help="only check that it runs")
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    device = options.device
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no CUDA device. To try the script, add: --device cpu --small")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.processor() or platform.machine()
    record = {"device": name, "threads": torch.get_num_threads(), "torch": torch.__version__, "jobs": []}
    print(f"{name}, {record['threads']} threads, torch {torch.__version__}")

    def measure(sizes):
        for part in [options.only] if options.only else PARTS:
            yield from PARTS[part](sizes, device)

    if not options.small:
        list(measure(SMALL))
    for figures in measure(SMALL if options.small else FULL):
        record["jobs"].append(figures)
        numbers = ", ".join(f"{key} {value:.3g}" for key, value in figures.items() if key != "job")
        print(f"{figures['job']}: {numbers}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
