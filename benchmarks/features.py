"""What everything.py times: each feature in Python, as a command, and by a peer where the test tools hold one."""

import shlex
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd
import scripts
from cases import SHAPES, Case
from pyearth import Earth
from scipy.stats import qmc
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import BayesianRidge, LassoCV
from sklearn.neural_network import MLPRegressor
from sklearn.svm import LinearSVR
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

import emulators as em


class Feature(NamedTuple):
    python: Callable
    command: str | None = None
    peer: tuple[str, Callable] | None = None
    shapes: tuple[str, ...] = ("small", "usual", "tenfold", "wide", "field")
    needs: str = "data"
    """What the case must make first, outside the timing."""

    def arguments(self, case):
        runs = f"data.path={case.runs} data.space=space.csv data.outputs=y*"
        return shlex.split(self.command.format(runs=runs, case=case, saved="checkpoint=emulator.safetensors"))


def fit(model, peer=None, shapes=("small", "usual", "tenfold", "wide", "field")):
    command = f"train {{runs}} model={model} checkpoint={model}.safetensors"
    return Feature(lambda c: em.fit(c.data, model), command, peer, shapes)


def after_fit(python, command, peer=None, shapes=("small", "usual", "tenfold", "wide", "long", "field")):
    return Feature(python, command, peer, shapes, "emulator")


def export(form):
    return after_fit(
        lambda c: em.export_emulator(c.emulator, form, format=form), f"export {{saved}} format={form} out={form}-again"
    )


def sensitivity(method, function, script=None):
    command = f"evaluate {{saved}} sensitivity.methods=[{method}] out={method}"
    return after_fit(lambda c: function(c.emulator), command, script and ("SALib", script))


def wave(case):
    """One whole wave of a study folder, and the design of the next."""
    study = em.Study.start("study", "space.csv", case.observations)
    design = study.propose(case.shape.runs)
    results = pd.DataFrame(case.simulate(design[case.names].to_numpy())).add_prefix("y")
    study.record(results.assign(member=design["member"].to_numpy()))
    study.match()
    study.propose(case.shape.runs)


def sklearn(estimator, each=True):
    return "scikit-learn", lambda c: scripts.fit(c, estimator, each)


EVERY, SOME = tuple(SHAPES), ("small", "usual", "wide")
FEATURES = {
    "read": Feature(Case.read, None, ("pandas", lambda c: pd.read_csv(c.runs)), EVERY),
    "design": Feature(
        lambda c: em.make_design(c.data.space, c.shape.runs),
        "design space=space.csv n={case.shape.runs}",
        ("SciPy", lambda c: qmc.LatinHypercube(c.shape.inputs, optimization="random-cd").random(c.shape.runs)),
        ("small", "usual", "tenfold", "wide"),
    ),
    "run folders": Feature(
        lambda c: em.write_runs(pd.DataFrame(c.x, columns=c.names), "folders", template=c.template),
        "design space=space.csv n={case.shape.runs} method=sobol template=model.in out=with-folders",
        shapes=(*SOME, "tenfold"),
    ),
    "collect": Feature(
        lambda c: em.collect(c.run_files, "members.csv", ["v"], places={"p": {"x": 4, "y": 5, "size": 3}}),
        "collect files={case.run_files} design=members.csv variables=[v] places={{p:{{x:4,y:5,size:3}}}}",
        shapes=("small", "usual", "tenfold"),
        needs="run_files",
    ),
    "read grid": Feature(lambda c: em.read_grid(c.grid, "x*", "y"), None, None, ("usual", "tenfold", "rows"), "grid"),
    "stream": Feature(
        lambda c: em.fit(em.stream(c.grid, "x*", "y"), "mlp"),
        "train data.path={case.grid} data.grid=true data.stream=true data.inputs=x* data.outputs=y model=mlp",
        shapes=("usual", "tenfold"),
        needs="grid",
    ),
    "failures": Feature(
        lambda c: em.failure_analysis(c.runs, "x*", "y*", collapsed="y0 < -0.2"), shapes=(*SOME, "tenfold")
    ),
    "fit gp": fit("gp", ("scikit-learn", scripts.gps), (*SOME, "long", "field")),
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
    "tune": Feature(lambda c: em.fit(c.data, "cart", tune=True), "train {runs} model=cart tune=true", None, SOME),
    "k-fold": after_fit(lambda c: em.k_fold(c.emulator), None, shapes=(*SOME, "field")),
    "load": after_fit(lambda c: em.load("emulator.safetensors"), "inspect {saved}"),
    "predict": after_fit(
        lambda c: c.emulator.predict(c.rows),
        "predict {saved} data.path=rows.parquet out=predicted.{case.ending}",
        ("scikit-learn", scripts.moments),
        EVERY,
    ),
    "predict grid": after_fit(
        lambda c: em.predict_grid(c.emulator, c.grid, "mapped.nc"),
        "predict {saved} data.path={case.grid} data.grid=true out=mapped-again.nc",
        shapes=("usual", "tenfold", "rows"),
    ),
    "history match": after_fit(
        lambda c: em.history_match(c.emulator, c.observations, c.shape.rows),
        "evaluate {saved} observations={case.observations} analysis.candidates={case.shape.rows} out=matched",
        ("scikit-learn", scripts.match),
    ),
    "next wave": after_fit(
        lambda c: em.next_wave(c.emulator, c.observations, 100),
        "evaluate {saved} observations={case.observations} analysis.candidates=10000 analysis.next_wave=100 out=next",
        shapes=SOME,
    ),
    "projections": after_fit(lambda c: em.projections(c.emulator, c.observations), None, shapes=SOME),
    "wave": Feature(wave, None, None, SOME),
    "sobol": sensitivity("sobol", em.sobol, scripts.sobol),
    "morris": sensitivity("morris", em.morris, scripts.morris),
    "fast": sensitivity("fast", em.fast, scripts.fast),
    "curves": sensitivity("one_at_a_time", em.one_at_a_time),
    "shapley": after_fit(
        lambda c: em.shapley(c.emulator, c.rows[:20], background=c.x[:20]),
        "evaluate {saved} shapley.rows=20 shapley.background=20 out=shapley",
        ("shap", scripts.shapley),
    ),
    "importance": Feature(lambda c: em.importance(c.data), "importance {runs}", None, (*SOME, "tenfold")),
    "convergence": Feature(
        lambda c: em.convergence(c.data), "importance {runs} convergence.check=true out=converged", shapes=("usual",)
    ),
    "permutation": after_fit(lambda c: em.permutation_importance(c.emulator), None, shapes=SOME),
    "screen": Feature(lambda c: em.screen(c.data), "screen {runs}"),
    "optimise": after_fit(
        lambda c: em.optimise(c.loss, c.data.space, budget=60),
        "optimise simulator=emulator.safetensors observations={case.observations} budget=60",
        shapes=SOME,
    ),
    "calibrate": after_fit(
        lambda c: em.calibrate(c.emulator, c.observations),
        "calibrate {saved} observations={case.observations}",
        ("SciPy", scripts.calibrate),
    ),
    "mcmc": after_fit(
        lambda c: em.mcmc(c.emulator, c.observations),
        "calibrate {saved} observations={case.observations} mcmc.steps=2000 out=mcmc",
        ("emcee", scripts.mcmc),
        shapes=("small", "usual", "field"),
    ),
    "constrain": Feature(
        lambda c: em.emergent_constraint(c.x[:, 0], c.y[:, 0], 0.5, 0.1),
        "constrain table=runs.csv x=x0 y=y0 observed=0.5 observed_sd=0.1 out=constraint",
        shapes=("small", "usual", "long"),
    ),
    **{f"export {form}": export(form) for form in ("native", "onnx", "torchscript", "pt2")},
}
