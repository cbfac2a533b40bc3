"""Nets on the synthetic million-row set, beside the recipe of Natel et al. on plain Lightning.

python benchmarks/forest_carbon.py             the recipe trains until it stops, which takes most of an hour
python benchmarks/forest_carbon.py --epochs 2  enough to time it
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import torch
from torch import nn

import emulators as em
from emulators.simulators import scenarios
from emulators.simulators.land import Forcing, simulate

INPUTS = list(scenarios.FEATURES)
PAPER = {
    "stocks": (list(scenarios.STOCKS), 64, "tanh", 32),
    "fluxes": (list(scenarios.FLUXES), 128, "relu", 128),
}
CELLS, YEARS = 344, 165


def plain_net(width, activation):
    finish = {"tanh": nn.Tanh, "relu": nn.ReLU}[activation]
    hidden = [one for size in (len(INPUTS), width) for one in (nn.Linear(size, width), finish(), nn.Dropout(0.2))]
    return nn.Sequential(*hidden, nn.Linear(width, 3))


class Recipe(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.history, self.start = net, [], time.perf_counter()

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def on_validation_end(self):
        self.history.append((self.trainer.callback_metrics["loss"].item(), time.perf_counter() - self.start))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def recipe(train, validation, width, activation, batch, epochs):
    """Its validation error and the time so far, after each epoch."""
    lightning.seed_everything(42, verbose=False)
    low, high = train.extent

    def loader(data, **options):
        x, y = (torch.tensor(one, dtype=torch.float32) for one in ((data.x - low) / (high - low), data.y))
        return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), **options)

    module = Recipe(plain_net(width, activation))
    lightning.Trainer(
        max_epochs=epochs,
        callbacks=[lightning.pytorch.callbacks.EarlyStopping("loss", patience=10)],
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, loader(train, batch_size=batch, shuffle=True), loader(validation, batch_size=4096))
    return module.history


def sides(runs, outputs):
    return em.split_cells(em.read_grid(runs, INPUTS, outputs), held_out_scenarios=["rcp45", "rcp70"])


def timed(work, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return result, statistics.median(times)


def training(runs, name, epochs, folder):
    outputs, width, activation, batch = PAPER[name]
    train, validation, test = sides(runs, outputs)
    bounds = {"*": (0, None)} if name == "stocks" else None
    print(f"{name}: {len(train):,} training rows")
    paper = {"depth": 2, "width": width, "activation": activation, "dropout": 0.2}
    for label, settings in (("default", {}), ("paper", paper)):
        net, seconds = timed(lambda s=settings: em.fit(train, "mlp", validation=validation, bounds=bounds, **s))
        net.save(folder / f"{label}-{name}.safetensors")
        error = (net.validation["held_back"]["rmse"] ** 2).mean().item()
        unseen = em.holdout(net, test.take(np.isin(test.labels["scenario"], ["rcp45", "rcp70"])))
        print(
            f"  mlp, {label} layers: validation MSE {error:.3g} in {seconds:.1f} s; on held-out cells and scenarios, "
            f"NRMSE {unseen['nrmse'].to_numpy().round(4)} and coverage {unseen['coverage'].to_numpy().round(2)}",
            flush=True,
        )
    history = recipe(train, validation, width, activation, batch, epochs)
    error, reached = min(history)
    print(
        f"  recipe: validation MSE {error:.3g} after {history.index((error, reached)) + 1} epochs and {reached:.0f} s; "
        f"it stopped after {len(history)} and {history[-1][1]:.0f} s",
        flush=True,
    )


def predicting(runs, folder):
    past = runs["historical"].isel(cell=np.linspace(0, runs["historical"].sizes["cell"] - 1, CELLS, dtype=int))
    rows = pd.DataFrame(em.read_grid(past, INPUTS, "GPP").x, columns=INPUTS)
    x = torch.tensor(rows.to_numpy(), dtype=torch.float32)
    x = (x - x.amin(dim=0)) / (x.amax(dim=0) - x.amin(dim=0))
    nets = [plain_net(width, activation).eval() for _, width, activation, _ in PAPER.values()]
    with torch.no_grad():
        _, bare = timed(lambda: [net(x) for net in nets], 21)
    print(f"{len(rows):,} rows. Bare float32 forward pass of the paper's two nets: {1000 * bare:.0f} ms")
    for label in ("paper", "default"):
        files = [folder / f"{label}-{name}.safetensors" for name in PAPER]
        own = [em.load(file).predictor.inner for file in files]
        _, alone = timed(lambda own=own: [net.mean(part, exact=False) for net in own for part in x.split(8192)], 21)
        _, whole = timed(lambda files=files: [em.load(file).predict(rows) for file in files], 21)
        print(
            f"  {label} layers, load both and predict: {1000 * whole:.0f} ms, {whole / bare:.2f} times that. "
            f"Their own quickest forward pass: {1000 * alone:.0f} ms"
        )
    weather = torch.rand(3, CELLS, YEARS, 12) * torch.tensor([25.0, 20, 5])[:, None, None, None]
    forcing = Forcing(*weather, torch.full((YEARS,), 350.0), torch.zeros(YEARS))
    print(f"  the built-in land model itself: {1000 * timed(lambda: simulate({}, forcing), 5)[1]:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=1000, help="the most that the recipe may take")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    runs = scenarios.forest_runs()
    with tempfile.TemporaryDirectory() as folder:
        for name in PAPER:
            training(runs, name, options.epochs, Path(folder))
        predicting(runs, Path(folder))


if __name__ == "__main__":
    main()
