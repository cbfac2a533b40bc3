"""What everything.py times: each feature in Python, as a command, and by a peer where the test tools hold one."""

import shlex
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import shap
import xarray as xr
from pyearth import Earth
from SALib.analyze import sobol as analyse
from SALib.sample import sobol as sample
from scipy.stats import qmc
from sklearn.ensemble import RandomForestRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.linear_model import BayesianRidge, LassoCV
from sklearn.model_selection import cross_val_predict
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.svm import LinearSVR
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

import emulators as em


class Shape(NamedTuple):
    runs: int
    inputs: int
    outputs: int
    rows: int
    """To predict, or to match."""
    model: str = "gp"


SHAPES = {
    "small": Shape(20, 2, 1, 100),
    "usual": Shape(300, 12, 4, 100_000),
    "tenfold": Shape(3000, 12, 4, 1_000_000, "mlp"),
    "wide": Shape(400, 200, 2, 20_000),
    "long": Shape(5000, 8, 1, 20_000),
    "field": Shape(100, 6, 100_000, 200),
    "rows": Shape(1_000_000, 10, 3, 10_000_000, "mlp"),
}
MOST_SCALARS = 100
"""More outputs than this are one field."""


class Case:
    """A synthetic ensemble of one shape, as arrays and as files in the current folder."""

    def __init__(self, shape):
        self.shape, rng = shape, np.random.default_rng(0)
        self.names, self.is_field = [f"x{i}" for i in range(shape.inputs)], shape.outputs > MOST_SCALARS
        self.weights = rng.normal(size=(shape.inputs, shape.outputs)) / np.arange(1, shape.inputs + 1)[:, None]
        self.x, self.rows = rng.random((shape.runs, shape.inputs)), rng.uniform(0.05, 0.95, (shape.rows, shape.inputs))
        self.y = self.simulate(self.x) + 0.01 * rng.normal(size=(shape.runs, shape.outputs))
        self.space = pd.DataFrame({"name": self.names, "lower": 0.0, "upper": 1.0, "default": 0.5})
        self.space.to_csv("space.csv", index=False)
        frame, rows = (pd.DataFrame(one, columns=self.names) for one in (self.x, self.rows))
        truth, sd = self.simulate(self.rows[:1])[0], 0.25 * self.y.std(axis=0)
        if self.is_field:
            self.runs, self.observations = "runs.nc", "observed.nc"
            frame.to_xarray().assign(y=(("index", "cell"), self.y)).to_netcdf(self.runs)
            xr.Dataset({"y": ("cell", truth), "y_sd": ("cell", sd)}).to_netcdf(self.observations)
        else:
            self.runs, self.observations = "runs.csv", "observed.csv"
            outputs = pd.DataFrame(self.y).add_prefix("y")
            frame.join(outputs).to_csv(self.runs, index=False)
            pd.DataFrame({"name": outputs.columns, "value": truth, "sd": sd}).to_csv(self.observations, index=False)
        rows.to_parquet("rows.parquet")
        self.ending = "nc" if self.is_field else "parquet"

    def simulate(self, x):
        return np.tanh((x - 0.5) @ self.weights) + 0.3 * np.sin(4 * x[..., :1]) * x[..., 1:2]

    def read(self):
        return em.read(self.runs, outputs="y*", space="space.csv")

    data = cached_property(read)

    @cached_property
    def emulator(self):
        emulator = em.fit(self.data, self.shape.model)
        emulator.save("emulator.safetensors")
        return emulator

    def gp(self):
        kernel = ConstantKernel() * Matern(np.ones(self.shape.inputs), nu=2.5) + WhiteKernel(1e-3)
        return GaussianProcessRegressor(kernel, normalize_y=True)

    @cached_property
    def peers(self):
        return [self.gp().fit(self.x, y) for y in self.y.T]

    def peer_predictions(self):
        parts = np.array_split(self.rows, 1 + len(self.rows) // 2048)
        return np.concatenate([[peer.predict(part, return_std=True) for peer in self.peers] for part in parts], axis=2)

    def peer_match(self):
        observed, (mean, sd) = pd.read_csv(self.observations), self.peer_predictions().transpose(1, 2, 0)
        return (np.abs(mean - observed.value.to_numpy()) / np.hypot(sd, observed.sd.to_numpy())).max(axis=1) <= 3

    def peer_sobol(self):
        problem = {"num_vars": len(self.names), "names": self.names, "bounds": [(0, 1)] * len(self.names)}
        points = sample.sample(problem, 4096, calc_second_order=False, seed=0)
        return [analyse.analyze(problem, peer.predict(points), calc_second_order=False) for peer in self.peers]

    def peer_shapley(self):
        """Twenty rows."""
        explainer = shap.KernelExplainer(lambda x: np.transpose([one.predict(x) for one in self.peers]), self.x[:20])
        return explainer.shap_values(self.rows[:20], silent=True, l1_reg=False)

    def peer_fit(self, estimator, each=True):
        """As ours, it gives held-out errors as well as the fit."""
        estimator = MultiOutputRegressor(estimator) if each else estimator
        return cross_val_predict(estimator, self.x, self.y), estimator.fit(self.x, self.y)

    def loss(self, x):
        return float(np.square(self.simulate(x) - self.simulate(self.rows[0])).mean())


class Feature(NamedTuple):
    python: Callable
    command: str | None = None
    peer: tuple[str, Callable] | None = None
    shapes: tuple[str, ...] = ("small", "usual", "tenfold", "wide", "field")
    needs_emulator: bool = False

    def arguments(self, case):
        runs = f"data.path={case.runs} data.space=space.csv data.outputs=y*"
        return shlex.split(self.command.format(runs=runs, case=case, saved="checkpoint=emulator.safetensors"))


def fit(model, peer=None, shapes=("small", "usual", "tenfold", "wide", "field")):
    command = f"train {{runs}} model={model} checkpoint={model}.safetensors"
    return Feature(lambda c: em.fit(c.data, model), command, peer, shapes)


def after_fit(python, command, peer=None, shapes=("small", "usual", "tenfold", "wide", "long", "field")):
    return Feature(python, command, peer, shapes, needs_emulator=True)


def export(form):
    return after_fit(
        lambda c: em.export_emulator(c.emulator, form, format=form), f"export {{saved}} format={form} out={form}-again"
    )


def sklearn(estimator, each=True):
    return "scikit-learn", lambda c: c.peer_fit(estimator, each)


EVERY, SOME = tuple(SHAPES), ("small", "usual", "wide")
FEATURES = {
    "read": Feature(Case.read, None, ("pandas", lambda c: pd.read_csv(c.runs)), EVERY),
    "design": Feature(
        lambda c: em.make_design(c.data.space, c.shape.runs),
        "design space=space.csv n={case.shape.runs}",
        ("SciPy", lambda c: qmc.LatinHypercube(c.shape.inputs, optimization="random-cd").random(c.shape.runs)),
        ("small", "usual", "tenfold", "wide"),
    ),
    "fit gp": fit("gp", ("scikit-learn", lambda c: c.peers), (*SOME, "long", "field")),
    "fit mlp": fit("mlp", sklearn(MLPRegressor(hidden_layer_sizes=(64, 64, 64)), False), (*SOME, "field", "rows")),
    "fit deep_ensemble": fit("deep_ensemble"),
    "fit random_forest": fit("random_forest", sklearn(RandomForestRegressor(200, max_features=0.7, n_jobs=-1))),
    "fit cart": fit("cart", sklearn(DecisionTreeRegressor(min_samples_leaf=2))),
    "fit xgboost": fit("xgboost", ("XGBoost", sklearn(XGBRegressor(n_estimators=150, max_depth=3, subsample=0.7))[1])),
    "fit lasso": fit("lasso", sklearn(LassoCV())),
    "fit svm": fit("svm", sklearn(LinearSVR(epsilon=0.01, tol=1e-3))),
    "fit bayesian_ridge": fit("bayesian_ridge", sklearn(BayesianRidge())),
    "fit mars": fit("mars", ("py-earth2", sklearn(Earth(max_degree=2))[1])),
    "fit auto": fit("auto", shapes=("small", "usual")),
    "load": after_fit(lambda c: em.load("emulator.safetensors"), "inspect {saved}"),
    "predict": after_fit(
        lambda c: c.emulator.predict(c.rows),
        "predict {saved} data.path=rows.parquet out=predicted.{case.ending}",
        ("scikit-learn", Case.peer_predictions),
        EVERY,
    ),
    "history match": after_fit(
        lambda c: em.history_match(c.emulator, c.observations, c.shape.rows),
        "evaluate {saved} observations={case.observations} analysis.candidates={case.shape.rows} out=matched",
        ("scikit-learn", Case.peer_match),
    ),
    "next wave": after_fit(lambda c: em.next_wave(c.emulator, c.observations, 100), None, shapes=SOME),
    "sobol": after_fit(
        lambda c: em.sobol(c.emulator),
        "evaluate {saved} sensitivity.methods=[sobol] out=sobol",
        ("SALib", Case.peer_sobol),
    ),
    "morris": after_fit(lambda c: em.morris(c.emulator), None),
    "fast": after_fit(lambda c: em.fast(c.emulator), None),
    "shapley": after_fit(
        lambda c: em.shapley(c.emulator, c.rows[:20], background=c.x[:20]),
        "evaluate {saved} shapley.rows=20 shapley.background=20 out=shapley",
        ("shap", Case.peer_shapley),
    ),
    "importance": Feature(lambda c: em.importance(c.data), "importance {runs}", None, (*SOME, "tenfold")),
    "screen": Feature(lambda c: em.screen(c.data), "screen {runs}"),
    "optimise": after_fit(
        lambda c: em.optimise(c.loss, c.data.space, budget=60),
        "optimise simulator=emulator.safetensors observations={case.observations} budget=60",
        shapes=SOME,
    ),
    "calibrate": after_fit(
        lambda c: em.calibrate(c.emulator, c.observations), "calibrate {saved} observations={case.observations}"
    ),
    "mcmc": after_fit(lambda c: em.mcmc(c.emulator, c.observations), None, shapes=("small", "usual", "field")),
    "constrain": Feature(
        lambda c: em.emergent_constraint(c.x[:, 0], c.y[:, 0], 0.5, 0.1),
        "constrain table=runs.csv x=x0 y=y0 observed=0.5 observed_sd=0.1 out=constraint",
        shapes=("small", "usual", "long"),
    ),
    **{f"export {form}": export(form) for form in ("native", "onnx", "torchscript", "pt2")},
}
