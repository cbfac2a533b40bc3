"""The fitting pipeline: from an ensemble, through scaling and principal components, to an emulator of any model."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from emulators.core import distributed
from emulators.core.devices import Device, resolve_device
from emulators.data.budgets import Budget
from emulators.data.ensemble import Ensemble
from emulators.data.fields import side_by_side
from emulators.data.names import by_name
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, EmulatorWarning, check_count, listing
from emulators.models import MODELS, make_model
from emulators.models.base import HeldOut, Problem
from emulators.models.principal_components import Expanded, Reduction, cell_factors, reduced_outputs
from emulators.models.scaling import InputEncoder, Output, Scaled, standardise, to_latent
from emulators.models.training_table import ENOUGH_CELLS
from emulators.training.conservation import conserving

Fitted = tuple[Emulator, HeldOut | None]


@dataclass(frozen=True)
class Pipeline:
    """Everything about a fit but its runs, so that tuning and cross-validation can repeat it on others."""

    specs: Sequence[Output]
    model: str
    settings: Mapping[str, Any]
    seed: int
    device: torch.device
    components: Mapping[str, int] = field(default_factory=dict)
    """For the fields whose number of components is given."""
    refit: bool = True
    """If not, a GP's held-out predictions are its closed-form leave-one-out, and its variance is not calibrated."""
    log_dir: Path | None = None
    resume_dir: Path | None = None
    budgets: Sequence[Budget] = ()

    @classmethod
    def checked(
        cls,
        data: Ensemble,
        model: str,
        settings: Mapping[str, Any],
        seed: int,
        device: Device,
        transforms: Mapping[str, str | None] | None,
        bounds: Mapping[str, Sequence[float | None]] | None,
        components: int | Mapping[str, int | None] | None,
    ) -> "Pipeline":
        """From the user's arguments to `fit` or `tune`."""
        specs, counts = _output_specs(data, transforms, bounds), _component_counts(data, components)
        make_model(model, settings)
        if data.stream and not MODELS[model].streams:
            raise EmulatorError(f"{model} needs all its rows in memory. Use model=mlp for rows that are streamed.")
        return cls(specs, model, settings, check_count("seed", seed, 0), resolve_device(device), counts)

    def fit(self, data: Ensemble, validation: Ensemble | None = None) -> Fitted:
        """An emulator of the outputs that can be fitted; and the model's held-out predictions, in physical units."""
        model, specs = make_model(self.model, self.settings), self.specs
        distributed.agree("runs or settings", lambda: (data.hash, specs, model, self.seed, self.components))
        unlogged = replace(self, log_dir=None, resume_dir=None)
        final = unlogged if distributed.rank() else self
        empty = np.asarray(np.isnan(data.y).all(axis=0))
        failures = {
            s.name: f"no {data.noun} has a value of it" for s in specs if empty[data.layout.slices[s.name]].all()
        }
        while specs := [spec for spec in specs if spec.name not in failures]:
            try:
                if any(spec.name in data.fields for spec in specs):
                    fields = _Fields(data, specs, self.device, self.components)
                    fields.truncate(unlogged)
                    emulator, held_out = fields.fit(final, validation)
                else:
                    emulator, held_out = final.fit_scalars(data, specs, validation)
            except NothingFitted as error:
                failures |= error.failures
            else:
                emulator = replace(emulator, failures=failures | emulator.failures, given_components=self.components)
                return conserving(emulator, self.budgets, held_out, validation)
        raise NothingFitted(failures)

    def fit_scalars(self, data: Ensemble, specs: Sequence[Output], validation: Ensemble | None) -> Fitted:
        """Scale the inputs and these outputs, fit the model, and wrap its predictor in that scaling."""
        model, names = make_model(self.model, self.settings), [spec.name for spec in specs]
        scaler, tensor = InputEncoder(data.space).to(self.device), partial(torch.tensor, device=self.device)
        y, centre, scale = standardise(to_latent(tensor(data.columns(names)), specs))

        def scaled(x: np.ndarray, y: np.ndarray) -> tuple[Tensor, Tensor]:
            return scaler(tensor(x)), (to_latent(tensor(y), specs) - centre) * torch.where(scale > 0, 1 / scale, 0)

        def stream(seed: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
            cells = pd.Index(data.labels.get("cell", [])).unique()  # In the order of `data.groups`.
            for x, y, cell in data.stream.chunks(seed) if data.stream else ():
                yield *scaled(x, y[:, data.layout.positions(names)]), tensor(cells.get_indexer(cell))

        problem = Problem(scaler(tensor(data.x)), y, tensor(data.groups), self.seed, self.log_dir, self.resume_dir)
        problem = replace(problem, gridded="cell" in data.labels)
        if validation is not None and not _in_few_other_cells(validation, data):
            problem = replace(problem, validation=scaled(validation.inputs_in(data.space), validation.columns(names)))
        if data.stream:
            problem = replace(problem, stream=stream, streamed_rows=data.sampled_from)
        inner, failed, held_out, choice = model.fit(replace(problem, refit=self.refit))
        failures = {names[i]: reason for i, reason in failed.items()}
        if not (kept := [i for i in range(len(specs)) if i not in failed]):
            raise NothingFitted(failures)
        specs = [specs[i] for i in kept]
        predictor = Scaled(inner, data.space, specs, centre[kept], scale[kept])
        if held_out:
            mean, variance = predictor.physical(held_out.mean, held_out.variance)
            held_out = held_out._replace(mean=mean, variance=variance)
        emulator = Emulator(predictor, data.space, specs, self.device, self.model, asdict(model), self.seed, data)
        return replace(emulator, failures=failures, choice=choice), held_out


def _in_few_other_cells(validation: Ensemble, data: Ensemble) -> bool:
    """Such rows are scored, but their errors would be a matter of which cells they are, and cannot guide the fit."""
    if "cell" not in validation.labels or "cell" not in data.labels:
        return False
    cells, own = (pd.unique(rows.labels["cell"]) for rows in (validation, data))
    return len(cells) < ENOUGH_CELLS and not np.isin(cells, own).any()


class NothingFitted(EmulatorError):
    """`failures` has the reason for each output, by name."""

    def __init__(self, failures: dict[str, str]):
        super().__init__(failures)  # So that it can be pickled, to come back from another process.
        self.failures = failures

    def __str__(self) -> str:
        return f"No output could be fitted. {describe_failures(self.failures)}"


def describe_failures(failures: Mapping[str, str]) -> str:
    return f"Not fitted: {listing((f'{name} ({reason})' for name, reason in failures.items()), 5)}."


def _output_specs(
    data: Ensemble, transforms: Mapping[str, str | None] | None, bounds: Mapping[str, Sequence[float | None]] | None
) -> list[Output]:
    if not isinstance(data, Ensemble):
        raise DataError(f"fit takes what emulators.read returns, not a {type(data).__name__}.")
    try:
        transforms, bounds = by_name(transforms, data.outputs, "output"), by_name(bounds, data.outputs, "output")
    except DataError as error:  # They may come from a study file, which the user has not seen.
        raise DataError(f"In transforms or bounds: {error}") from error
    return [
        Output(name, data.units.get(name, ""), transforms.get(name), *_ends(name, bounds.get(name, (None, None))))
        for name in data.outputs
    ]


def _ends(name: str, pair: Sequence[float | None]) -> tuple[float | None, float | None]:
    try:
        lower, upper = (None if end is None or math.isinf(float(end)) else float(end) for end in pair)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The bounds of {name!r} must be a pair such as [0, 100] or [0, null], not {pair!r}."
        ) from error
    return lower, upper


def _component_counts(data: Ensemble, given: int | Mapping[str, int | None] | None) -> dict[str, int]:
    if given is not None and not data.fields:
        raise DataError("Components are for fields, and every output here is one number a run.")
    fields = list(data.fields)
    each = by_name(given, fields, "field") if isinstance(given, Mapping) else dict.fromkeys(fields, given)
    return {name: check_count(f"components of {name}", count, 1) for name, count in each.items() if count is not None}


class _Fields:
    """Fits fields as scalars: the scores of their components, beside the outputs that were scalars already."""

    def __init__(self, data: Ensemble, specs: Sequence[Output], device: torch.device, given: Mapping[str, int]):
        self.data, self.specs, self.given = data, specs, given
        self.tensor = partial(torch.tensor, device=device)
        self.scalars = [spec for spec in specs if spec.name not in data.fields]
        self.reductions = {spec.name: self._reduction(spec) for spec in specs if spec.name in data.fields}

    def _reduction(self, spec: Output) -> Reduction:
        y, groups = self.tensor(self.data.columns([spec.name])), self.tensor(self.data.groups)
        return Reduction(spec, self.data.fields[spec.name], y, groups, self.given.get(spec.name))

    def truncate(self, pipeline: Pipeline) -> None:
        """Where a field's number of components is not given, a first fit of many shows how few will do."""
        free = {name: reduction for name, reduction in self.reductions.items() if name not in self.given}
        tried = {name: reduction.scores for name, reduction in free.items() if max(reduction.counts) > 1}
        if not tried:
            return
        with warnings.catch_warnings(action="ignore", category=EmulatorWarning):
            _, held_out = self._fit(pipeline, [], tried, None)
        if held_out is not None:
            for name, part in side_by_side({name: scores.shape[1] for name, scores in tried.items()}).items():
                free[name].truncate(held_out.rows, held_out.mean[:, part])

    def fit(self, pipeline: Pipeline, validation: Ensemble | None) -> Fitted:
        views = {name: reduction.views() for name, reduction in self.reductions.items()}
        scores = {name: reduction.scores @ views[name] for name, reduction in self.reductions.items()}
        truth, table = {}, None
        if validation is not None:
            truth = {name: self.tensor(validation.on(self.data.layout.select([name]))) for name in views}
            found = {name: self.reductions[name].scores_of(y) @ views[name] for name, y in truth.items()}
            table = _table(validation, self.scalars, found)[0]
        reduced, held_out = self._fit(pipeline, self.scalars, scores, table)
        specs = [spec for spec in self.specs if spec.name not in reduced.failures]
        expand = partial(Expanded, reduced.predictor, [spec.name for spec in specs])
        draft = expand([reduction.basis(views[name]) for name, reduction in self.reductions.items()])

        bases, cells = [], []
        tested = None if table is None or held_out else reduced.moments(self.tensor(table.inputs_in(reduced.space)))
        for name, (basis, part) in draft.parts.items():
            reduction = self.reductions[name]
            if held_out:
                rows, mean, variance, _ = held_out
                mean, variance = reduction.held_out(basis, views[name], rows, mean[:, part], variance[:, part])
                factor, without_each = cell_factors(mean - reduction.latent[rows], variance)
                cells.append(basis.physical(mean, variance * without_each))
                basis = basis.rescaled(factor)
            elif tested:
                mean, variance = basis.latent(tested[0][:, part], tested[1][:, part])
                basis = basis.rescaled(cell_factors(mean - basis.spec.to_latent(truth[name]), variance)[0])
            bases.append(basis)
        if held_out:
            means, variances = zip(*cells, strict=True)
            held_out = held_out._replace(
                mean=draft.joined(held_out.mean, means), variance=draft.joined(held_out.variance, variances)
            )
        return replace(reduced, predictor=expand(bases), specs=specs, data=self.data), held_out

    def _fit(
        self, pipeline: Pipeline, scalars: list[Output], scores: dict[str, Tensor], validation: Ensemble | None
    ) -> Fitted:
        """A field fails if any of its scores does."""
        table, specs = _table(self.data, scalars, scores)
        owners = [spec.name for spec in scalars] + [name for name, own in scores.items() for _ in own.T]
        owner = dict(zip(table.outputs, owners, strict=True))
        try:
            emulator, held_out = pipeline.fit_scalars(table, specs, validation)
            if any(owner[name] in scores for name in emulator.failures):
                raise NothingFitted(emulator.failures)
        except NothingFitted as error:
            raise NothingFitted({owner[name]: reason for name, reason in error.failures.items()}) from None
        return emulator, held_out


def _table(data: Ensemble, scalars: list[Output], scores: dict[str, Tensor]) -> tuple[Ensemble, list[Output]]:
    specs = reduced_outputs(scalars, {name: own.shape[1] for name, own in scores.items()})
    y = np.hstack([data.columns([spec.name for spec in scalars]), *(own.cpu().numpy() for own in scores.values())])
    return replace(data, outputs=[spec.name for spec in specs], y=y, fields={}), specs
