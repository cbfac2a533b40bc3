"""Linear models, fitted by scikit-learn on standardised inputs: the lasso, a linear SVM and Bayesian ridge."""

import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from emulators.data.folds import assign_folds
from emulators.errors import check_count, check_number
from emulators.models.base import Moments, Predictor
from emulators.models.per_output import Learned, Placed, Regressor, joined_buffers
from emulators.models.training_table import TrainingTable, setting

PENALTIES = np.logspace(0, -3, 100)
"""The lasso's choices, as shares of the least penalty that leaves no input. They are those of `LassoCV`."""


class LinearPredictor(Predictor):
    """Mean: `intercept + x @ slopes`. The variance is that of held-out errors."""

    slopes: Tensor
    """(inputs, outputs)."""
    intercept: Tensor
    variance: Tensor

    def __init__(self, **state: Tensor):
        super().__init__(**state)
        self.row_bytes = 256 + 32 * sum(self.slopes.shape)

    def forward(self, x: Tensor) -> Moments:
        # Not every matrix product passes on a NaN input that has a slope of 0.
        nothing = 0 * x.sum(dim=1, keepdim=True)
        return x @ self.slopes + self.intercept + nothing, self.variance + nothing


@dataclass(frozen=True)
class LinearModel(Regressor):
    """A plane for each output. A subclass says only how its coefficients are found."""

    @abstractmethod
    def coefficients(self, x: np.ndarray, y: np.ndarray, seed: int) -> tuple[np.ndarray, float]:
        """Slopes and an intercept, for standardised inputs and a centred output."""

    def learn(self, x: np.ndarray, y: np.ndarray, seed: int) -> Learned:
        """An input's importance is the size of its standardised coefficient."""
        from sklearn import config_context
        from sklearn.exceptions import ConvergenceWarning

        x = x.astype(float)
        centre = x.mean(axis=0)
        # An infinite scale turns a constant input into zeros, and its slope into 0.
        scale = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), np.inf)
        with (
            config_context(assume_finite=True, skip_parameter_validation=True),
            warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        ):
            standard, offset = self.coefficients((x - centre) / scale, y - y.mean(), seed)
        slopes = standard / scale
        intercept = y.mean() + offset - centre @ slopes
        return Learned(lambda rows: rows @ slopes + intercept, np.abs(standard), (slopes, intercept))

    def freeze(self, learned: Learned, table: TrainingTable, variance: Tensor) -> Predictor:
        slopes, intercept = (variance.new_tensor(part)[..., None] * table.y_scale for part in learned.state)
        slopes = variance.new_zeros(table.problem.x.shape[1], 1).index_copy_(0, table.inputs, slopes)
        state = {"slopes": slopes, "intercept": intercept + table.y_centre, "variance": variance}
        return LinearPredictor(**{name: table.placed(values) for name, values in state.items()})

    def joined(self, predictors: Sequence[Predictor], placed: Placed) -> Predictor:
        return LinearPredictor(**joined_buffers(predictors, ("slopes", "intercept", "variance"), placed))

    def rebuild(self, state: Mapping[str, Tensor]) -> Predictor:
        return LinearPredictor(**state)


@dataclass(frozen=True)
class Lasso(LinearModel):
    """The lasso: least squares with an L1 penalty."""

    alpha: float | None = setting(None, check_number, 0, 1e3, tuned=(1e-4, 1.0, "log"))
    """The L1 penalty, for standardised data. By default, cross-validation chooses it."""
    folds: int = setting(5, check_count, 2, 100)

    def coefficients(self, x: np.ndarray, y: np.ndarray, seed: int) -> tuple[np.ndarray, float]:
        alpha = self._best_alpha(x, y) if self.alpha is None else self.alpha
        return _lasso_path(x, y, np.array([alpha]))[:, 0], 0.0

    def _best_alpha(self, x: np.ndarray, y: np.ndarray) -> float:
        """As `LassoCV`, but each fold's solutions are read off its exact path, in a fraction of the time."""
        alphas = PENALTIES * np.abs(y @ x).max() / len(y)
        errors = np.zeros(len(alphas))
        fold = assign_folds(np.arange(len(y)), self.folds)
        for i in range(min(self.folds, len(y))):
            held = fold == i
            x_mean, y_mean = x[~held].mean(axis=0), y[~held].mean()
            slopes = _lasso_path(x[~held] - x_mean, y[~held] - y_mean, alphas)
            errors += np.square((x[held] - x_mean) @ slopes - (y[held] - y_mean)[:, None]).mean(axis=0)
        return float(alphas[errors.argmin()])


def _lasso_path(x: np.ndarray, y: np.ndarray, alphas: np.ndarray) -> np.ndarray:
    """(inputs, alphas). Between the knots that least-angle regression finds, the coefficients are linear in alpha."""
    from sklearn.linear_model import lars_path_gram

    options = {"n_samples": len(y), "alpha_min": alphas.min(), "max_iter": 500 + 10 * x.shape[1], "method": "lasso"}
    knots, _, slopes = lars_path_gram(y @ x, x.T @ x, **options)
    return np.array([np.interp(-alphas, -knots, row) for row in slopes])


@dataclass(frozen=True)
class SVM(LinearModel):
    """Support vector regression with a linear kernel."""

    c: float = setting(1.0, check_number, 1e-6, 1e6, tuned=(1e-3, 100.0, "log"))
    """The weight of the errors against the L2 penalty."""
    epsilon: float = setting(0.01, check_number, 0, 10, tuned=(1e-3, 1.0, "log"))
    """Errors below this many standard deviations of the output cost nothing."""

    def coefficients(self, x: np.ndarray, y: np.ndarray, seed: int) -> tuple[np.ndarray, float]:
        from sklearn.svm import LinearSVR

        fit = LinearSVR(C=self.c, epsilon=self.epsilon, tol=1e-3, random_state=seed % 2**32).fit(x, y)
        return fit.coef_, float(fit.intercept_[0])


@dataclass(frozen=True)
class BayesianRidge(LinearModel):
    """Bayesian ridge regression: the L2 penalty and the noise maximise the evidence."""

    prior: float = setting(1e-6, check_number, 0, 1e3, tuned=(1e-8, 10.0, "log"))
    """The shape and rate of the gamma priors on both precisions."""

    def coefficients(self, x: np.ndarray, y: np.ndarray, seed: int) -> tuple[np.ndarray, float]:
        from sklearn import linear_model

        priors = dict.fromkeys(("alpha_1", "alpha_2", "lambda_1", "lambda_2"), self.prior)
        return linear_model.BayesianRidge(**priors, fit_intercept=False).fit(x, y).coef_, 0.0
