"""Model selection (`auto`): the model with the least held-out error, or a blend of several."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import combinations, product
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from emulators.data.folds import assign_folds
from emulators.errors import EmulatorError, check_type, counted, listing
from emulators.models.base import (
    OUTPUT_BYTES,
    Bracket,
    Choice,
    Fit,
    HeldOut,
    Model,
    Moments,
    Predictor,
    Problem,
    Shortcut,
)
from emulators.models.gp import GP
from emulators.models.training_table import FOLDS, SMALL, TableModel, TrainingTable, variance_factors

MOST_CANDIDATES = 5
BLEND = "blend"
FEW_RUNS, MOST_GP_RUNS, MOST_ENSEMBLE_ROWS = 50, 2000, 100_000
NEARLY_EXACT = 0.01
"""A mean absolute error, in standard deviations of the output, that no net improves on."""
REPAYS = (0.03, 0.2)
"""The least and most that a further model, or a forest, must take off the error, since it slows every analysis."""
DEAR_GP = 2e6
"""Past this many outputs × runs², a GP takes longer to fit than the net, and must promise the most."""
ENSEMBLE_GAIN = 0.07
"""An ensemble's held-out errors are those of two half-trained members. They overstate its own by about this share,
but for their part that is noise."""
GP_TRIAL = 3e5
"""Outputs × runs², for a trial of the GP that takes a fraction of the net's time."""
FOREST_TRIAL = (30, 4)
"""Trees and outputs, likewise."""
RETRIAL = 3
"""A few outputs among many can flatter the GP by chance, so it must show its promise again on this many times more."""
SHARES = 10
"""Weights are multiples of one part in this many."""
PARSIMONY = 0.005
"""Within a blend, a model has a share in an output only if it takes this much off the squared error."""
_NO_SHARE = 1e9
"""Stands for the prediction of an output that a model could not fit."""


@dataclass(frozen=True)
class Auto(TableModel):
    """The GP for few runs. Otherwise a net, unless the GP or a forest does better on held-out runs."""

    streams: ClassVar[bool] = True
    ranges: ClassVar[Mapping[str, tuple | list]] = {
        "candidates": [["gp", "mars"], ["deep_ensemble", "mars"], ["gp", "deep_ensemble", "random_forest", "mars"]]
    }

    candidates: Sequence[str] | Mapping[str, Mapping[str, Any] | None] | None = None
    """Names of models, or their settings by name. By default, those that suit the size of the table."""
    kernel: str | None = None
    """This and the next three are for the GP, unless `candidates` gives it its own."""
    trend: str | None = None
    nugget: str | None = None
    max_steps: int | None = None

    def __post_init__(self) -> None:
        if (given := self.candidates) is None:
            self.candidate("gp")
            return
        if not isinstance(given, list | tuple | Mapping) or not 0 < len(given) <= MOST_CANDIDATES or "auto" in given:
            raise EmulatorError(
                f"candidates must list up to {MOST_CANDIDATES} other models, such as [gp, mlp], not {given!r}."
            )
        settings = {str(name): given[name] or {} if isinstance(given, Mapping) else {} for name in given}
        object.__setattr__(self, "candidates", settings)
        object.__setattr__(self, "candidates", {name: asdict(self.candidate(name)) for name in settings})

    def candidate(self, name: str) -> Model:
        from emulators.models import make_model

        settings = self.candidates[name] if isinstance(self.candidates, dict) else {}
        own = {key: value for key in asdict(GP()) if name == "gp" and (value := getattr(self, key)) is not None}
        return make_model(name, own | check_type(f"The settings of {name}", settings, dict))

    def fit(self, problem: Problem) -> Fit:
        """The caller's validation rows take no part in a choice, so that their score is not flattered either."""
        rows = problem.streamed_rows or len(problem.x)
        if self.candidates and problem.stream:
            raise EmulatorError("Candidates need all their rows in memory. Use model=mlp for rows that are streamed.")
        if self.candidates or (FEW_RUNS <= rows <= SMALL and not problem.stream):
            return super().fit(replace(problem, validation=None))
        if rows < FEW_RUNS and not problem.stream:
            name, why = "gp", f"{counted(rows, problem.noun)} are too few for a net"
        else:
            name = "deep_ensemble" if rows <= MOST_ENSEMBLE_ROWS and not problem.stream else "mlp"
            why = f"{rows:,} rows are too many for a GP" if rows > SMALL else "the rows are streamed"
        return self.candidate(name).fit(problem)._replace(choice=Choice(name, f"Chose {name}, as {why}."))

    def fit_table(self, table: TrainingTable) -> Fit:
        selection = _Selection(table)
        if self.candidates:
            # A table that is too large for a GP is refused before the others have trained.
            for name in sorted(self.candidates, key=lambda name: isinstance(self.candidate(name), TableModel)):
                selection.enter(name, self.candidate(name))
            return selection.winner()
        gp, runs = self.candidate("gp"), len(table.rows)
        trial = selection.trial(gp, max(1 + (runs < 700), int(GP_TRIAL / runs**2))) if runs <= MOST_GP_RUNS else None
        if trial and trial.nearly_exact and selection.enter("gp", gp, trial).nearly_exact:
            return selection.winner("No net would do better.")
        selection.enter("deep_ensemble", self.candidate("deep_ensemble"))
        repays = REPAYS[1] if len(table.outputs) * runs**2 > DEAR_GP else selection.repays
        while trial and "gp" not in selection.entries and selection.promises("gp", trial, repays):
            if 2 * (more := RETRIAL * len(trial.columns)) <= len(table.outputs):
                trial = selection.trial(gp, more)
            else:
                selection.enter("gp", gp, trial)
        forest, (trees, outputs) = self.candidate("random_forest"), FOREST_TRIAL
        trial = selection.trial(replace(forest, trees=trees), outputs)  # type: ignore[call-arg]
        if selection.promises("random_forest", trial, selection.repays / 2):  # More trees will do a little better.
            selection.enter("random_forest", forest)
        return selection.winner()

    def rebuild(self, state: Mapping[str, Tensor]) -> Predictor:
        own: dict[str, dict[str, Tensor]] = {}
        for key in filter(lambda key: key.startswith("parts."), state):
            _, name, rest = key.split(".", 2)
            own.setdefault(name, {})[rest] = state[key]
        parts = {name: self.candidate(name).restore(own[name]) for name in sorted(own)}
        return Blend(parts, **{name: value for name, value in state.items() if "." not in name})


class Blend(Predictor):
    """A stacked ensemble: weighted means of the parts' means, and of their sds, since their errors go together."""

    weights: Tensor
    factor: Tensor
    probe: Tensor
    """One row of inputs."""

    def __init__(self, parts: Mapping[str, Predictor], **state: Tensor):
        super().__init__(**state)
        self.parts, self._parts = nn.ModuleDict(parts), list(parts.values())
        self.row_bytes = max(OUTPUT_BYTES * self.weights.numel(), *(part.row_bytes for part in parts.values()))

    def forward(self, x: Tensor) -> Moments:
        return self._blended([part(x) for part in self._parts])

    def rough(self, x: Tensor) -> Moments:
        return self._blended([part.rough(x) for part in self._parts])

    def mean(self, x: Tensor, *, exact: bool = True) -> Tensor:
        return (torch.stack([part.mean(x, exact=exact) for part in self._parts]) * self.weights[:, None]).sum(dim=0)

    def prepare(self, x: Tensor) -> Tensor:
        return torch.cat([part.prepare(x) for part in self._parts], dim=1)

    def shortcuts(self, output: int) -> list[Shortcut]:
        """From the parts that have a share in this output: each one's cheapest tight bracket, then its exact one."""
        used, start = [], 0
        for part, share in zip(self._parts, self.weights[:, output].tolist(), strict=True):
            probe = part.prepare(self.probe)
            if share and not (own := part.shortcuts(output)):
                return []
            if share:
                by_cost = sorted(own, key=lambda shortcut: shortcut.cost)
                tight = (shortcut for shortcut in by_cost if _is_tight(shortcut.bracket(probe)))
                used.append((share, slice(start, start + probe.shape[1]), (next(tight, own[-1]), own[-1])))
            start += probe.shape[1]

        def blended(level: int, x: Tensor) -> Bracket:
            ends = x.new_zeros(4, len(x))
            for share, columns, shortcuts in used:
                bracket = torch.stack(shortcuts[level].bracket(x[:, columns]))
                ends += share * torch.cat([bracket[:2], bracket[2:].clamp_min(0).sqrt()])
            return Bracket(*ends[:2], *(ends[2:] ** 2 * self.factor[output]))

        return [Shortcut(partial(blended, level), sum(own[level].cost for *_, own in used)) for level in (0, 1)]

    def _blended(self, moments: list[Moments]) -> Moments:
        means, variances = (torch.stack(same) for same in zip(*moments, strict=True))
        sd = (variances.clamp_min(1e-300).sqrt() * self.weights[:, None]).sum(dim=0)
        return (means * self.weights[:, None]).sum(dim=0), sd**2 * self.factor


def _is_tight(bracket: Bracket) -> bool:
    sd = bracket.variance_low.sqrt()
    return bool(bracket.variance_high.sqrt() - sd + bracket.mean_high - bracket.mean_low < 0.05 * sd)


def best_weights(errors: Tensor) -> Tensor:
    """(models, outputs), from errors (models, rows, outputs): the shares with the least squared error."""
    errors = errors.nan_to_num()
    options = errors.new_tensor([mix for mix in product(range(SHARES + 1), repeat=len(errors)) if sum(mix) == SHARES])
    products = torch.einsum("arm,brm->mab", errors, errors)
    cost = 1 + PARSIMONY * options.count_nonzero(dim=1)[:, None]
    return options[(torch.einsum("oa,mab,ob->om", options, products, options) * cost).argmin(dim=0)].T / SHARES


class _Candidate(NamedTuple):
    """A model's fit to some `columns` of a table's fitted outputs, and its predictions of the held-out rows."""

    fit: Fit
    columns: Tensor
    mean: Tensor
    sd: Tensor
    errors: Tensor

    @property
    def error(self) -> float:
        return _mean_absolute(self.errors)

    @property
    def nearly_exact(self) -> bool:
        return bool(self.errors.abs().nanmean() < NEARLY_EXACT)


class _Selection:
    """Models that have been fitted to one table, and the choice among them."""

    def __init__(self, table: TrainingTable):
        self.table, self.entries, self.notes = table, dict[str, _Candidate](), list[str]()
        self.rows, order = table.rows[table.tested].sort()
        # Unlike a net's, the time that GPs and forests take grows with the outputs.
        self.repays = min(REPAYS[1], REPAYS[0] * max(1, len(table.outputs) / 4) ** 0.5)
        self.y = table.problem.y[:, table.fitted]
        self.fold = table.fold[table.tested][order]
        if table.folds == 1:
            groups = table.groups[self.rows].cpu().numpy()
            together = groups if np.ptp(groups) else self.rows.cpu().numpy()  # One cell is divided row by row.
            self.fold = self.rows.new_tensor(assign_folds(together, FOLDS))

    def trial(self, model: Model, count: int) -> _Candidate:
        """A fit to at most `count` of the outputs, from all over the table's own order."""
        outputs, count = self.table.outputs, min(count, len(self.table.outputs))
        if count == len(outputs) and not isinstance(model, TableModel):
            return self._entry(model, None)
        chosen = outputs[(2 * torch.arange(count, device=outputs.device) + 1) * len(outputs) // (2 * count)]
        return self._entry(model, torch.searchsorted(self.table.fitted, chosen))

    def enter(self, name: str, model: Model, trial: _Candidate | None = None) -> _Candidate:
        """Fit every output, unless this model's trial already has."""
        entry = trial if trial and len(trial.columns) == self.y.shape[1] else self._entry(model, None)
        if name == "deep_ensemble":  # What it leaves unexplained in its own rows is taken for noise.
            own = entry.fit.predictor.in_chunks(self.table.problem.x[self.rows])[0] - self.y[self.rows]
            noise = (own.abs().nanmean(dim=0) / entry.errors.abs().nanmean(dim=0)).nan_to_num(1).clamp_max(1) ** 2
            entry = entry._replace(errors=entry.errors * (1 - ENSEMBLE_GAIN * (1 - noise)))
        self.entries[name] = entry
        return entry

    def promises(self, name: str, trial: _Candidate, repays: float) -> bool:
        """Whether the model would lower the error on the outputs of its trial, alone or in a blend."""
        others = torch.stack([entry.errors[:, trial.columns] for entry in self.entries.values()])
        so_far, joined = self._error(others), self._error(torch.cat([others, trial.errors[None]]))
        if trial.error < (1 - repays) ** _cost([name]) * so_far or joined < (1 - repays) * so_far:
            return True
        tried = counted(len(trial.columns), "output")
        self.notes.append(f"In a trial on {tried}, {name} had {trial.error / so_far:.2f} times that error.")
        return False

    def winner(self, *notes: str) -> Fit:
        names = sorted(self.entries)
        mixes = [mix for size in range(len(names)) for mix in combinations(names, size + 1)]
        errors = {mix: self._error(torch.stack([self.entries[name].errors for name in mix])) for mix in mixes}
        best = min(mixes, key=lambda mix: errors[mix] / (1 - self.repays) ** _cost(mix))
        if errors[best] == math.inf:
            raise EmulatorError("Some outputs have too few runs to cross-validate a GP. Give auto another candidate.")
        chosen = {mix: mix[0] if len(mix) == 1 else f"a blend of {listing(mix)}" for mix in mixes}
        rivals = [mix for mix in mixes if mix != best and len(mix) in (1, len(names)) and errors[mix] < math.inf]
        against = listing(f"{errors[mix]:.3g} for {chosen[mix]}" for mix in rivals)
        reason = f"Chose {chosen[best]}, whose held-out error is {errors[best]:.3g} standard deviations"
        reason += f", against {against}." if rivals else "."
        if any(errors[mix] < errors[best] for mix in rivals):
            notes += (f"A further model, or a forest, must take {100 * self.repays:.0f} % off the error.",)
        fit = self.entries[best[0]].fit if len(best) == 1 else self._blend(best)
        choice = Choice(best[0] if len(best) == 1 else BLEND, " ".join([reason, *self.notes, *notes]))
        return fit._replace(failures=self.table.failures, choice=choice)

    def _entry(self, model: Model, columns: Tensor | None) -> _Candidate:
        """By default, of all the fitted outputs."""
        whole = model.fit_table if columns is None and isinstance(model, TableModel) else None
        problem = self.table.problem if columns is None else replace(self.table.problem, log_dir=None, resume_dir=None)
        columns = torch.arange(self.y.shape[1], device=self.y.device) if columns is None else columns
        y, failed = self.y[:, columns], torch.zeros_like(columns, dtype=torch.bool)
        problem = replace(problem, y=y)
        fit = whole(self.table) if whole else model.fit(problem)
        if fit.failures and not whole:  # Such an output is given a constant, to keep its place.
            failed[list(fit.failures)] = True
            fit = model.fit(replace(problem, y=y.masked_fill(failed, 0)))
            if fit.failures:
                raise EmulatorError(f"auto cannot fit a GP: {fit.failures.popitem()[1]}. Set its candidates.")
        assert fit.held_out
        moments = y.new_zeros(2, *y.shape)
        moments[:, fit.held_out.rows] = torch.stack([fit.held_out.mean, fit.held_out.variance])
        mean, variance = moments[:, self.rows]
        mean = mean.masked_fill(failed, _NO_SHARE)
        return _Candidate(fit, columns, mean, variance.sqrt(), mean - y[self.rows])

    def _nested_weights(self, errors: Tensor) -> Tensor:
        """(models, rows, outputs). Each fold has the weights that the other folds choose."""
        without_each = [best_weights(errors[:, self.fold != i]) for i in range(int(self.fold.max()) + 1)]
        return torch.stack(without_each, dim=1)[:, self.fold]

    def _error(self, errors: Tensor) -> float:
        """That of the blend of these models (models, rows, outputs)."""
        return _mean_absolute((self._nested_weights(errors) * errors).sum(dim=0))

    def _blend(self, names: Sequence[str]) -> Fit:
        entries = [self.entries[name] for name in names]
        means, sds, errors = (torch.stack(parts) for parts in list(zip(*entries, strict=True))[2:])
        nested = self._nested_weights(errors)
        mean, variance = (nested * means).sum(dim=0), (nested * sds).sum(dim=0) ** 2
        factor = variance_factors(mean - self.y[self.rows], variance[None])[0]
        parts = {name: entry.fit.predictor for name, entry in zip(names, entries, strict=True)}
        probe = self.table.problem.x.mean(dim=0, keepdim=True)
        predictor = Blend(parts, weights=best_weights(errors), factor=factor, probe=probe)
        label = f"{self.table.label}, each part under a blend chosen without it"
        return Fit(predictor, {}, HeldOut(self.rows, mean, variance * factor, label))


def _cost(models: Sequence[str]) -> int:
    return max(len(models) - 1, "random_forest" in models)


def _mean_absolute(errors: Tensor) -> float:
    """Of (rows, outputs): the geometric mean over the outputs that vary, so that a share off any counts the same."""
    each = errors.abs().nanmean(dim=0).nan_to_num()
    if each.max() > _NO_SHARE**0.5:
        return math.inf
    return float((each[each > 0] + NEARLY_EXACT).log().mean().exp().nan_to_num(NEARLY_EXACT))
