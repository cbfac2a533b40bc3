"""Cross-validate the models that suit the table's size, and blend them for each output."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any, ClassVar

import torch
from torch import Tensor

from emulators.data.splits import assign_folds
from emulators.errors import EmulatorError, check_type
from emulators.models.base import Fit, HeldOut, Model, Predictor, Problem
from emulators.models.blend import Blend
from emulators.models.table import FOLDS, KEPT, Table, TableModel
from emulators.models.variance import calibrate

MOST_CANDIDATES = 5
_NO_SHARE = 1e9
"""Stands for the prediction of an output that a model could not fit."""
GP_BUDGET = 2e10
"""Outputs × runs³. Past this, the GP's six fits would take most of the time."""
SHARES = 10
"""Weights are multiples of one part in this many."""
PARSIMONY = 0.005
"""Each further model slows prediction, so it must take this share off the squared error."""


@dataclass(frozen=True)
class Auto(TableModel):
    ranges: ClassVar[Mapping[str, tuple | list]] = {
        "candidates": [["gp", "mars"], ["deep_ensemble", "mars"], ["gp", "deep_ensemble", "random_forest", "mars"]]
    }

    candidates: Sequence[str] | Mapping[str, Mapping[str, Any] | None] | None = None
    """Names of models, or their settings by name. By default, those that suit the size of the table."""

    def __post_init__(self) -> None:
        if (given := self.candidates) is None:
            return
        if not isinstance(given, list | tuple | Mapping) or not 0 < len(given) <= MOST_CANDIDATES or "auto" in given:
            raise EmulatorError(
                f"candidates must list up to {MOST_CANDIDATES} other models, such as [gp, mlp], not {given!r}."
            )
        settings = {str(name): given[name] or {} if isinstance(given, Mapping) else {} for name in given}
        object.__setattr__(self, "candidates", settings)
        object.__setattr__(self, "candidates", {name: asdict(self._model(name)) for name in settings})

    def _model(self, name: str) -> Model:
        from emulators.models import make_model

        settings = self.candidates[name] if isinstance(self.candidates, dict) else {}
        return make_model(name, check_type(f"The settings of {name}", settings, dict))

    def fit(self, problem: Problem) -> Fit:
        """The caller's validation rows take no part in the choice, so that their score is not flattered either."""
        return super().fit(replace(problem, validation=None))

    def fit_table(self, table: Table) -> Fit:
        names = sorted(self.candidates or _suited(table))
        rows, order = table.rows[table.fold != KEPT].sort()
        # A table that is too large for a GP is refused before the others have trained.
        gps_first = sorted(names, key=lambda name: isinstance(self._model(name), TableModel))
        fits = {name: _tested(self._model(name), table, rows) for name in gps_first}
        tests = [fits[name][1] for name in names]
        means, sds = torch.stack([one.mean for one in tests]), torch.stack([one.variance for one in tests]).sqrt()
        y = table.problem.y[rows][:, table.fitted]
        fold = table.fold[table.fold != KEPT][order]
        if not table.small:
            groups = table.groups[rows].cpu().numpy()
            parts = min(FOLDS, len(set(groups)))
            fold = rows.new_tensor(assign_folds(groups, parts, shuffle=False, seed=0)) if parts > 1 else rows % FOLDS
        if (means == _NO_SHARE).all(dim=0).any():
            raise EmulatorError("Some outputs have too few runs to cross-validate a GP. Give auto another candidate.")
        errors = means - y
        weights = best_weights(errors)
        # Each fold is scored under the weights that the other folds choose.
        without_each = [best_weights(errors[:, fold != i]) for i in range(int(fold.max()) + 1)]
        nested = torch.stack(without_each, dim=1)[:, fold]
        mean, variance = (nested * means).sum(dim=0), (nested * sds).sum(dim=0) ** 2
        factor = calibrate(mean - y, variance[None])[0]
        used = [i for i in range(len(names)) if weights[i].any()]
        chosen = {names[i]: fits[names[i]][0] for i in used}
        probe = table.problem.x.mean(dim=0, keepdim=True)
        predictor = Blend(chosen, weights=weights[used], factor=factor, probe=probe)
        label = f"{table.label}, each part under a blend chosen without it"
        return Fit(predictor, table.failures, HeldOut(rows, mean, variance * factor, label))

    def rebuild(self, state: Mapping[str, Tensor]) -> Predictor:
        own: dict[str, dict[str, Tensor]] = {}
        for key in filter(lambda key: key.startswith("parts."), state):
            _, name, rest = key.split(".", 2)
            own.setdefault(name, {})[rest] = state[key]
        parts = {name: self._model(name).restore(own[name]) for name in sorted(own)}
        return Blend(parts, **{name: value for name, value in state.items() if "." not in name})


def best_weights(errors: Tensor) -> Tensor:
    """(models, outputs), from errors (models, rows, outputs): the shares with the least squared error."""
    errors = errors.nan_to_num()
    options = errors.new_tensor([one for one in product(range(SHARES + 1), repeat=len(errors)) if sum(one) == SHARES])
    products = torch.einsum("arm,brm->mab", errors, errors)
    cost = 1 + PARSIMONY * options.count_nonzero(dim=1)[:, None]
    return options[(torch.einsum("oa,mab,ob->om", options, products, options) * cost).argmin(dim=0)].T / SHARES


def _suited(table: Table) -> list[str]:
    rows, outputs = table.y.shape
    gp = ["gp"] if table.small and outputs * rows**3 <= GP_BUDGET else []
    return [*gp, "deep_ensemble" if rows <= 100_000 else "mlp", "random_forest"]


def _tested(model: Model, table: Table, rows: Tensor) -> tuple[Predictor, HeldOut]:
    """A predictor of the table's fitted outputs, and predictions of `rows` that were made without them."""
    if isinstance(model, TableModel):
        predictor, _, held_out = model.fit_table(table)
        assert held_out
        return predictor, held_out
    # Its closed-form leave-one-out would flatter the GP, so it is refitted on the same folds as the others.
    problem = table.problem
    y, failed = problem.y[:, table.fitted], table.fitted.new_zeros(len(table.fitted), dtype=torch.bool)

    def fitted(chosen: Tensor) -> Predictor:
        """An output that fails is given a constant, to keep its place."""
        x, groups = problem.x[chosen], problem.groups[chosen]
        predictor, failures, _ = model.fit(Problem(x, y[chosen].masked_fill(failed, 0), groups))
        if failed[list(failures)].any():
            raise EmulatorError(f"auto cannot cross-validate a GP: {failures.popitem()[1]}. Set its candidates.")
        failed[list(failures)] = True
        return fitted(chosen) if failures else predictor

    whole = fitted(table.rows)
    mean, variance = torch.zeros(2, *y.shape, dtype=y.dtype, device=y.device)
    for i in range(table.folds):
        held = table.rows[table.fold == i]
        mean[held], variance[held] = fitted(table.rows[table.fold != i])(problem.x[held])
    return whole, HeldOut(rows, mean[rows].masked_fill(failed, _NO_SHARE), variance[rows], "")
