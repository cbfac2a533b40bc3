"""The closed list of models. A model fits scaled data and returns a frozen `Predictor`."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from emulators.errors import check_choice
from emulators.models.auto import Auto
from emulators.models.base import Model
from emulators.models.gp import GP, Kriging
from emulators.models.linear import SVM, BayesianRidge, Lasso
from emulators.models.mars import Mars
from emulators.models.nets import MLP, DeepEnsemble
from emulators.models.trees import Cart, RandomForest, XGBoost

MODELS: dict[str, type[Model]] = {
    "gp": GP,
    "kriging": Kriging,
    "mlp": MLP,
    "deep_ensemble": DeepEnsemble,
    "random_forest": RandomForest,
    "cart": Cart,
    "xgboost": XGBoost,
    "lasso": Lasso,
    "svm": SVM,
    "bayesian_ridge": BayesianRidge,
    "mars": Mars,
    "auto": Auto,
}


STATE_MODEL = "deep_ensemble"
"""What `auto`, or no choice, stands for in an emulator with state."""


def default_model(settings: Iterable[str], tuned: bool = False) -> str:
    """`auto`; but the GP, if one of its settings is given or its settings are to be tuned."""
    given = set(settings)
    return "gp" if (given or tuned) and "candidates" not in given else "auto"


def make_model(name: str, options: Mapping[str, Any]) -> Model:
    """The named model with these settings. An unknown name or setting is an error."""
    check_choice("model", name, MODELS)
    for key in options:
        check_choice(f"{name} setting", key, (field.name for field in fields(MODELS[name])))
    return MODELS[name](**options)
