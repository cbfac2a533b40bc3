"""Screening by MARS (section 2.2.2 of the CLM4 study): which parameters matter, and a space of those alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xarray as xr

from emulators.core.types import Floats
from emulators.data.ensemble import Ensemble
from emulators.data.folds import spread_sample
from emulators.data.names import Names, by_name, select
from emulators.data.space import Space, SpaceLike, as_space
from emulators.design.allowed_region import standard_point
from emulators.errors import (
    DataError,
    EmulatorError,
    check_choice,
    check_count,
    check_number,
    counted,
    listing,
    unknown,
    warn,
)
from emulators.models import make_model
from emulators.models.base import Problem
from emulators.models.mars import Mars
from emulators.models.principal_components import fill_gaps, principal_scores
from emulators.models.scaling import InputEncoder, Output, standardise
from emulators.models.training_table import TrainingTable
from emulators.validation.scores import r_squared

FEWEST_RUNS = 10
EVIDENCE, STRONG_EVIDENCE = 1.0, 3.0
"""Standard errors by which shuffling a sensitive input must raise the held-out error. To miss one is the worse
mistake, so little is asked, unless the held-out R² is below `SKILL` and the whole fit may be chance."""
SKILL = 0.1
POOR = 0.5
"""With a held-out R² below this, parameters that matter may well be missed."""
SHUFFLES = 8
MOST_TESTED = 2_000
MOST_COMPONENTS = 30
LEFT_OVER = 1e-3
"""The share of a field's variance that its components may leave out."""


def screen(
    data: Ensemble,
    outputs: Names | None = None,
    *,
    reference: str | Ensemble | None = None,
    transforms: Mapping[str, str | None] | None = None,
    threshold: float = 0.01,
    most: int | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Parameter screening by MARS: score each input for each output, and select those to which any is sensitive.

    Args:
        data: What `read` or `collect` returned.
        outputs: Names or patterns; by default all. A field counts as one output.
        reference: The name of a member, or an ensemble of one run. Each output is then its RMSE from that run.
        transforms: `log` or `sqrt`, by output name or pattern, for skewed outputs. They come before any RMSE.
        threshold: The least score of a sensitive input. Held-out runs must also confirm its effect.
        most: Select no more than this many, by their best scores.
        settings: Those of the `mars` model.
        seed: For the folds and shuffles that confirm an effect. The scores draw no random numbers.

    Returns:
        A Dataset with `score`, `evidence` and `sensitive` over (output, input); `selected` and `rank` over `input`;
        and the held-out `r2` and the number of `runs` over `output`.

    Raises:
        DataError: If `data` is not an `Ensemble`, a name is unknown, or no output has 10 distinct runs.
        EmulatorError: If an option is out of range, or a setting or a transform is unknown.

    Example:
        >>> runs = em.latin_hypercube({"a": (0, 1), "b": (0, 1), "c": (0, 1)}, 40)
        >>> data = em.read(runs.assign(y=runs["a"] + 2 * runs["c"]), ["a", "b", "c"], ["y"])
        >>> em.screen(data)["selected"].values.tolist()
        [True, False, True]
    """
    if not isinstance(data, Ensemble):
        raise DataError(f"screen takes what emulators.read returns, not a {type(data).__name__}.")
    check_number("threshold", threshold, 0, 1)
    most = len(data.inputs) if most is None else check_count("most", most, 1)
    seed = check_count("seed", seed, 0)
    if not isinstance(settings, Mapping | None):
        raise EmulatorError(f"settings must be a mapping, such as {{degree: 3}}, not {settings!r}.")
    model = make_model("mars", settings or {})
    assert isinstance(model, Mars)
    if not (names := data.outputs if outputs is None else select(outputs, data.outputs, "output")):
        raise DataError("There is no output to screen for.")
    if reference is not None:
        data, reference = _split_reference(data, reference)
    transforms = by_name(transforms, data.outputs, "output")
    for transform in filter(None, transforms.values()):
        check_choice("transform for screening", transform, ("log", "sqrt"))
    columns = {name: _values(data, Output(name, transform=transforms.get(name)), reference) for name in names}
    runs = {name: len(np.unique(data.groups[~np.isnan(y).all(axis=1)])) for name, y in columns.items()}
    if few := [name for name in names if runs[name] < FEWEST_RUNS]:
        message = f"Screening needs {FEWEST_RUNS} distinct runs or cells, and there are fewer for {listing(few)}."
        if len(few) == len(names):
            raise DataError(message)
        warn(message)
    columns = {name: _components(y, _weights(data, name)) for name, y in columns.items() if name not in few}
    rise, evidence, r2 = _measure(model, data, list(columns.values()), seed)
    largest = rise.max(axis=1, keepdims=True)
    score = rise / np.where(largest > 0, largest, 1)
    confirmed = evidence >= np.where(r2 > SKILL, EVIDENCE, STRONG_EVIDENCE)[:, None]
    sensitive = (score > 0) & (score >= threshold) & confirmed
    # The last key decides first, and names settle what is still tied.
    keys = data.inputs, -score.sum(axis=0), -score.max(axis=0), -(score * sensitive).max(axis=0)
    rank = np.lexsort(keys).argsort() + 1
    if poor := [f"{name} ({fit:.2f})" for name, fit in zip(columns, r2, strict=True) if fit < POOR]:
        warn(
            f"Screening may have missed parameters, as the held-out R² is low for {listing(poor)}. "
            "More runs would help, or for a skewed output transforms={NAME: log}."
        )
    pair = ("output", "input")
    return xr.Dataset(
        {
            "score": (pair, score),
            "evidence": (pair, evidence),
            "sensitive": (pair, sensitive),
            "selected": ("input", sensitive.any(axis=0) & (rank <= most)),
            "rank": ("input", rank),
            "r2": ("output", r2),
            "runs": ("output", [int((~np.isnan(y[:, 0])).sum()) for y in columns.values()]),
        },
        {"output": list(columns), "input": data.inputs},
        {"section": "screening", "threshold": threshold, "least_r2": POOR}
        | ({} if reference is None else {"reference": reference.members[0]}),
    )


def reduced_space(space: SpaceLike, sensitive: xr.Dataset | Names) -> Space:
    """The space with all but the `sensitive` parameters held at their defaults.

    Args:
        space: The whole space, as `Space` takes it. A parameter with no default is held at mid-range, with a warning.
        sensitive: The result of `screen`, or the names and patterns of the parameters to keep free.

    Returns:
        A `Space` of the same parameters. A held one has equal bounds, so designs and simulators still get its value.
        One that a constraint ties to a sensitive parameter stays free.

    Raises:
        DataError: If `sensitive` is of another kind, or names an unknown parameter.
        EmulatorError: If no parameter would be left free.

    Example:
        >>> space = em.Space([em.Parameter("a", 0, 1), em.Parameter("b", 0, 1, default=0.25)])
        >>> em.reduced_space(space, ["a"]).held
        {'b': 0.25}
    """
    space = as_space(space)
    if isinstance(sensitive, xr.Dataset) and "selected" in sensitive:
        free = [space[name].name for name in sensitive["input"].to_numpy()[sensitive["selected"].to_numpy()].tolist()]
        if unseen := [name for name in space.free if name not in sensitive.get_index("input")]:
            warn(f"Held, although the screening did not cover them: {listing(unseen)}.")
    elif isinstance(sensitive, str | list | tuple | set | np.ndarray):
        free = select(sensitive if isinstance(sensitive, str) else list(sensitive), space.names, "parameter")
    else:
        raise DataError("reduced_space takes the whole result of screen, or a list of the parameters to keep free.")
    if not free:
        raise EmulatorError("No parameter is sensitive, so a reduced space would have nothing to vary.")
    parts = space.constrained_parts()
    # To hold one of the parameters that a constraint ties together would take part of the others' range away.
    free = [*free, *(name for part in parts if {*part.free} & {*free} for name in part.free)]
    held = [space[name] for name in space.free if name not in free]
    if lacking := [p.name for p in held if p.default is None]:
        warn(f"Held at mid-range, for lack of a default: {listing(lacking)}. Give the space a column called default.")
    values = dict(zip(space.names, standard_point(space, space.defaults), strict=True))
    return space.held_at({p.name: values[p.name] for p in held})


def _split_reference(data: Ensemble, reference: str | Ensemble) -> tuple[Ensemble, Ensemble]:
    """The runs to screen, and the one to measure them from."""
    if isinstance(reference, Ensemble):
        if len(reference) != 1:
            raise DataError(f"The reference must be one run, not {counted(len(reference), 'run')}.")
        return data, reference
    if not (chosen := np.array(data.members) == str(reference)).any():
        if reasons := [finding.reason for finding in data.findings if finding.member == str(reference)]:
            raise DataError(f"The reference run {reference!r} was left out: {reasons[0]}.")
        raise DataError(unknown("member", reference, data.members))
    return _split_reference(data.take(~chosen), data.take(chosen))


def _weights(data: Ensemble, name: str) -> Floats:
    return data.fields[name].weights if name in data.fields else np.ones(1)


def _values(data: Ensemble, spec: Output, reference: Ensemble | None) -> Floats:
    """An output's columns, or their RMSE from the reference run (the paper's equation 3) as one."""
    name = spec.name
    y = spec.to_latent(torch.tensor(data.columns([name]))).numpy()
    if reference is None:
        return y
    if np.isnan(standard := reference.on(data.layout.select([name]))).all():
        raise DataError(f"The reference run has no value of {name!r}.")
    squares = np.square(y - spec.to_latent(torch.tensor(standard)).numpy())
    weights = _weights(data, name)
    total = ~np.isnan(squares) @ weights
    return np.sqrt(np.nan_to_num(squares) @ weights / np.where(total > 0, total, np.nan))[:, None]


def _components(y: Floats, weights: Floats) -> Floats:
    """A field's leading principal scores, whose variances add up to nearly its own. A scalar stays as it is."""
    if y.shape[1] == 1:
        return y
    has = ~np.isnan(y).all(axis=1)
    shares = torch.tensor(weights / weights.sum())
    standard, _, scale = standardise(torch.tensor(y[has]))
    filled = fill_gaps(standard * scale, shares)
    scores = principal_scores((filled - filled.mean(dim=0)) * shares.sqrt()).numpy()
    energy = np.square(scores).sum(axis=0)
    count = min(MOST_COMPONENTS, 1 + int((energy.cumsum() < (1 - LEFT_OVER) * energy.sum()).sum()))
    result = np.full((len(y), count), np.nan)
    result[has] = scores[:, :count]
    return result


def _measure(model: Mars, data: Ensemble, outputs: list[Floats], seed: int) -> tuple[Floats, Floats, Floats]:
    """Each input's rise in GCV and its evidence (outputs, inputs); and the held-out R², NaN for a constant output."""
    y, _, scale = standardise(torch.tensor(np.hstack(outputs)))
    table = TrainingTable(Problem(InputEncoder(data.space)(torch.tensor(data.x)), y, torch.tensor(data.groups), seed))
    rise, evidence = np.zeros((2, len(outputs), len(data.inputs)))
    if not len(table.outputs):
        return rise, evidence, np.full(len(outputs), np.nan)
    # A column adds to its own output, in that output's units.
    owner = np.repeat(np.arange(len(outputs)), [part.shape[1] for part in outputs])[table.outputs.numpy()]
    variances = (scale[table.outputs] * table.y_scale).square().numpy()
    shares = (owner[:, None] == np.arange(len(outputs))) * variances[:, None]
    trials, final = model.cross_fit(table)
    tested = spread_sample(len(table.tests[0]), MOST_TESTED)
    x, truth, fold = (part.double().numpy()[tested] for part in table.tests)
    known = ~np.isnan(truth) @ shares > 0

    def squared_errors(x: Floats) -> Floats:
        errors = np.zeros(truth.shape)
        for i, trial in enumerate(trials):
            errors[fold == i] = trial.predict(x[fold == i]) - truth[fold == i]
        return np.square(np.nan_to_num(errors)) @ shares

    errors = squared_errors(x)
    inputs = data.space.one_hot.owners[table.inputs.numpy()]
    np.add.at(rise.T, inputs, final.importance @ shares)
    orders = np.random.default_rng(seed).random((SHUFFLES, len(x))).argsort(axis=1)
    for used in np.unique(inputs[final.importance.any(axis=1)]):
        shuffled, worse = x.copy(), np.zeros(errors.shape)
        for order in orders:
            shuffled[:, inputs == used] = x[order][:, inputs == used]
            worse += squared_errors(shuffled) - errors
        evidence[:, used] = _t_statistic(worse, known)
    total = np.square(np.nan_to_num(truth)).sum(axis=0) @ shares
    return rise, evidence, r_squared(errors.sum(axis=0), total)


def _t_statistic(values: Floats, known: np.ndarray) -> Floats:
    """How many standard errors each column's mean lies above 0."""
    count = known.sum(axis=0).clip(2)
    mean = values.sum(axis=0) / count
    error = np.sqrt((np.square(values - mean) * known).sum(axis=0) / (count * (count - 1)))
    return mean / np.where(error > 0, error, np.inf)
