"""`history_match`, `implausibility` and `within_limits`, and the check that real runs are not ruled out."""

import math
from dataclasses import replace

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.data.fields import nested
from emulators.data.folds import spread_sample
from emulators.data.observations import Observations, Observed
from emulators.data.reading import Rows
from emulators.data.space import SpaceLike
from emulators.data.uncertainties import Covariance
from emulators.emulator import FREED, Emulator, row_labels
from emulators.errors import check_count, check_number, counted, warn
from emulators.history_matching.candidates import TOLERANCE, Candidates, binomial_error, prior_points, sift
from emulators.history_matching.conflicts import find_conflicts
from emulators.history_matching.failed_runs import LIKELY, failure_map
from emulators.history_matching.implausibility import Criterion, Terms
from emulators.history_matching.nroy_sampling import sample_region
from emulators.history_matching.rule import TRUTH_KEPT, BlockRule, Region, Rule, RuleOptions
from emulators.validation.cross_validation import held_out_errors

AUDITED = (50_000, 20_000)
"""How many candidates every observation judges, at a cutoff and at a confidence. The rest go once ruled out."""
SHOWN = 200
"""How many NROY points each misfit is averaged over."""
SEARCHED = (1000, 50_000)
"""An empty match looks for conflicts if it had the first many candidates, and for its closest among the second."""
SAMPLED, FEWEST_PASSING = 2000, 0.01
"""A match of blocks samples this many points, if fewer of its candidates would pass, and less than that share."""
BLOCK_ROWS = 4000
"""How many candidates each block's own fraction comes from, and a sampled match's shares that are ruled out."""


def implausibility(
    emulator: Emulator,
    observations: Observations | Observed,
    rows: Rows,
    *,
    nth: int = 1,
    cutoff: float = 3.0,
    tolerance: float = TOLERANCE,
) -> xr.DataArray:
    """Implausibility: each row's largest distance from an observation, in standard deviations.

    For one observation that is |observed - predicted| / √(emulator variance + sd² + discrepancy²). An observed field
    counts as one observation, by the root mean square over its cells; or, if it is freed and `nth` is 1, as one for
    each block.

    Args:
        emulator: It must predict every observed output.
        observations: `Observations`, or what `Observations.read` takes.
        rows: Parameter sets, as `predict` takes them.
        nth: Give the n-th largest, so that n - 1 observations may disagree.
        cutoff: Each value is on the same side of this as the exact float64 one.
        tolerance: Each value is within this of the exact one.

    Returns:
        A DataArray over `row`. A row whose prediction is NaN gets infinity.

    Raises:
        EmulatorError: An option is out of its range.
        DataError: The observations or rows do not fit the emulator, or an observation has only an open-ended limit.

    Example:
        >>> line = em.from_function(lambda x: x, {"a": (0, 1)})
        >>> observed = {"name": ["y"], "value": [0.5], "sd": [0.05]}
        >>> em.implausibility(line, observed, pd.DataFrame({"a": [0.5, 0.6, 0.9]})).round(2).values.tolist()
        [0.0, 2.0, 8.0]
    """
    check_number("tolerance", tolerance, 0, math.inf)
    rule = Rule.by(emulator, Criterion.implausibility(emulator, observations, cutoff, nth), None)
    candidates = Candidates.from_rows(emulator, rows)
    values, *_ = sift(candidates, rule, tolerance, 0, "Implausibility")
    return xr.DataArray(values, {"row": row_labels(candidates.labels)}, "row", "implausibility")


def history_match(
    emulator: Emulator,
    observations: Observations | Observed,
    candidates: int | Rows = 1_000_000,
    *,
    confidence: float | None = None,
    cutoff: float | None = None,
    nth: int | None = None,
    observation_covariance: Covariance | None = None,
    space: SpaceLike | None = None,
    keep: int | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """History matching: find the candidates that are not ruled out yet (NROY).

    Args:
        emulator: It must predict every observed output.
        observations: `Observations`, or what `Observations.read` takes.
        candidates: How many uniform points to draw, or rows as `predict` takes them. If hardly any drawn ones would
            pass all the blocks of a combined or freed emulator, 2,000 uniform points of NROY take their place.
        confidence: The least chance that the true parameters are kept: 0.95 unless a cutoff or `nth` is given.
        cutoff: The papers' rule instead: a candidate is ruled out if its `implausibility` is above this.
        nth: Likewise, by the n-th largest implausibility, so that n - 1 observations may disagree.
        observation_covariance: That of the observations' errors, in place of their sds, as `calibrate` takes it.
        space: Other ranges to draw some or all parameters from.
        keep: The most NROY points to return. By default, all.
        seed: For the drawn candidates.

    Returns:
        A Dataset. `nroy`, over `row`, is each candidate's verdict, and `points`, over (point, input), holds those that
        pass. `nroy_fraction` and `nroy_fraction_error` measure the region, and `truth_kept` is the estimated chance
        that the true parameters pass. `ruled_out` and `misfit` lie over `observation`. If nothing passes there is a
        warning, and `responsible`, `closest` and the variables of `conflicts` say why.
        docs/history-matching.md lists every variable.

    Raises:
        EmulatorError: An option is out of its range, or a confidence is given beside a cutoff or `nth`.
        DataError: The observations, covariance or candidates do not fit the emulator.

    Example:
        >>> line = em.from_function(lambda x: x, {"a": (0, 1)})
        >>> match = em.history_match(line, {"name": ["y"], "value": [0.5], "sd": [0.05]}, 100_000)
        >>> round(match["nroy_fraction"].item(), 2), match["truth_kept"].item() > 0.99
        (0.3, True)
    """
    options = RuleOptions(confidence, cutoff, nth, observation_covariance)
    rule = Rule.of(emulator, observations, options)
    for term in rule.criterion.fields if emulator.model == FREED else ():
        if term.unemulated:
            warn(f"The freed emulator's labels leave out {counted(term.unemulated, 'observed cell')} of {term.name}.")
    pool = Candidates.of(emulator, candidates, space, seed, rule.space)
    sampled = bool(emulator.parts) and pool.labels is None and _few_would_pass(pool, rule)
    pool = replace(pool, count=min(pool.count, BLOCK_ROWS)) if sampled else pool
    result = _match(pool, rule, keep, "nroy").assign(truth_kept=((), rule.truth_kept, {"long_name": TRUTH_KEPT}))
    result.attrs |= options.checked(rule.observations).attrs | {"cutoff": rule.cutoff, "nth": rule.criterion.nth}
    rows, closest = pool, None
    if sampled:
        sample = sample_region(Region(pool.space, [rule], emulator.device), SAMPLED, seed, 1)
        if sample.sizes["point"]:
            result = _with_sample(result, sample, keep)
            rows = Candidates.from_rows(emulator, sample["points"])
        else:
            closest = sample["closest"].to_numpy()[None]
    verdicts = result["nroy"].to_numpy()
    with torch.no_grad():
        if verdicts.any():
            passed = _first_true(verdicts, min(int(result["nroy_count"]), AUDITED[0]))
            points = rows.gather(passed[spread_sample(len(passed), SHOWN)])
        else:
            result = _explain_empty(result, pool, rule, closest)
            points = result["closest"].to_numpy()[None]
        parts = (
            _misfits(rule, points),
            _failures(pool, rows, rule, result),
            _held_out_check(rule),
            _by_block(pool, rule),
        )
    return xr.merge([result, *parts], compat="no_conflicts", join="outer", combine_attrs="no_conflicts")


def within_limits(
    emulator: Emulator,
    observations: Observations | Observed,
    candidates: int | Rows = 1_000_000,
    *,
    space: SpaceLike | None = None,
    keep: int | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Find the candidates whose predicted mean is within every observation's limits.

    This ignores the emulator's error, so it rules out far more than `history_match` may.

    Args:
        emulator: It must predict every output that has limits.
        observations: Their `lower` and `upper` limits, of which either may be open-ended.
        candidates, space, keep, seed: As in `history_match`.

    Returns:
        A Dataset with `within` over `row`; `within_count`, `within_fraction` and `within_fraction_error`; `points` over
        (point, input); and `ruled_out` and `ruled_out_alone` over `observation`.

    Raises:
        EmulatorError: An option is out of its range.
        DataError: The limits or candidates do not fit the emulator.

    Example:
        >>> line = em.from_function(lambda x: x, {"a": (0, 1)})
        >>> found = em.within_limits(line, {"name": ["y"], "lower": [0.2], "upper": [0.6]}, 100_000)
        >>> round(found["within_fraction"].item(), 2)
        0.4
    """
    rule = Rule(emulator, Criterion.limits(emulator, observations), None)
    return _match(Candidates.of(emulator, candidates, space, seed), rule, keep, "within")


def meets(rule: Rule, true: Tensor, variance: Tensor) -> Tensor:
    """Whether runs' own values (runs, terms) pass. `variance` is the emulator's there, which the joint test needs."""
    terms, score = rule.terms, rule.score
    exact = score.largest(terms.misfit(true, torch.zeros_like(true)))
    return torch.maximum(exact, score.joint(terms.misfit(true, variance))) <= score.cutoff


def _held_out_check(rule: Rule) -> xr.Dataset:
    """Judge each training run twice: by its true outputs, and by its prediction when it was held out."""
    emulator, terms = rule.emulator, rule.terms
    if (held_out := held_out_errors(emulator)) is None or not held_out.real.any():
        return xr.Dataset()
    held_out = held_out.take(held_out.real)
    true, error, variance = terms.held_out(held_out)
    variance = variance * terms.inflation
    meeting = meets(rule, true, variance) & ~error.isnan().any(dim=1)
    values = rule.judged(emulator.tensor(held_out.x), terms.misfit(true - error, variance), ~meeting)
    lost = (meeting & (values > rule.cutoff)).cpu().numpy()
    return xr.Dataset(
        {
            "runs_meeting": ((), int(meeting.sum()), {"long_name": "real runs whose true outputs pass"}),
            "runs_wrongly_ruled_out": ((), int(lost.sum()), {"long_name": "those that fail when held out"}),
            "wrongly_ruled_out": ("lost_run", np.array(held_out.members, dtype=str)[lost]),
        },
        attrs={"held_out": held_out.label},
    )


def _match(pool: Candidates, rule: Rule, keep: int | None, name: str) -> xr.Dataset:
    keep = pool.count if keep is None else check_count("keep", keep, 0)
    verdicts, counts, audited, undefined = sift(pool, rule, None, AUDITED[rule.risk is not None], "Judging candidates")
    passed = int(np.count_nonzero(verdicts))
    error = binomial_error(passed, pool.count)
    numbers = _first_true(verdicts, min(keep, passed))
    observed, space = rule.observations, pool.space
    return xr.Dataset(
        {
            name: ("row", verdicts),
            f"{name}_count": passed,
            f"{name}_fraction": passed / pool.count,
            f"{name}_fraction_error": ((), error, {"long_name": "standard error from sampling"}),
            "points": (("point", "input"), pool.gather(numbers)),
            "ruled_out": (
                "observation",
                counts[0] / audited,
                {"long_name": "share of candidates that fail this observation"},
            ),
            "ruled_out_alone": (
                "observation",
                counts[1] / audited,
                {"long_name": "share that would pass without this observation"},
            ),
            "audited": ((), audited, {"long_name": "candidates behind ruled_out and ruled_out_alone"}),
            "undefined": ((), undefined, {"long_name": "candidates whose prediction is NaN"}),
            "skipped_observations": len(observed.skipped),
            **{
                f"observed_{key}": ("observation", getattr(observed, key))
                for key in ("value", "sd", "discrepancy", "lower", "upper")
            },
            **_cell_counts(rule.criterion),
            **(prior_points(space) if pool.labels is None else {}),
        },
        {
            "observation": observed.names,
            "point_row": ("point", numbers, {"long_name": "position among the candidates"}),
            **space.to_coords(),
            **({} if pool.labels is None else {"row": row_labels(pool.labels)}),
        },
        {"candidates": "uniform" if pool.labels is None else "table"},
    )


def _with_sample(result: xr.Dataset, sample: xr.Dataset, keep: int | None) -> xr.Dataset:
    """A match whose rows are a sample of NROY. What each observation rules out is still of uniform candidates."""
    count, points = sample.sizes["point"], sample["points"][:keep]
    measures = sample[[name for name in ("nroy_fraction", "nroy_fraction_error", "effective_points") if name in sample]]
    result = result.drop_dims(["row", "point"]).assign(measures.data_vars)
    result = result.assign(nroy=("row", np.ones(count, dtype=bool)), nroy_count=count, points=points.variable)
    numbers = ("point", np.arange(len(points)), {"long_name": "position among the candidates"})
    return result.assign_coords(point_row=numbers).assign_attrs(candidates="sampled")


def _few_would_pass(pool: Candidates, rule: Rule) -> bool:
    some = replace(pool, count=min(pool.count, AUDITED[1]))
    share = sift(some, rule, None, 0, "Trying candidates", quiet=True).answers.mean()
    return bool(share < min(FEWEST_PASSING, SAMPLED / pool.count))


def _by_block(pool: Candidates, rule: Rule) -> xr.Dataset:
    """Each block's cutoff, and the share of the candidates that it would keep by itself."""
    if not isinstance(rule, BlockRule):
        return xr.Dataset()
    x = pool.at(torch.from_numpy(spread_sample(pool.count, BLOCK_ROWS)).to(pool.emulator.device))
    fractions = [float(Region.of_rule(own).contains(x[:, inputs]).double().mean()) for _, own, inputs, _ in rule.blocks]
    return xr.Dataset(
        {
            "block_fraction": ("block", fractions, {"long_name": "share of candidates that this block alone keeps"}),
            "block_cutoff": ("block", [block.rule.cutoff for block in rule.blocks]),
        },
        {"block": [block.label for block in rule.blocks]},
    )


def _cell_counts(criterion: Criterion) -> dict[str, tuple[str, list[int], dict[str, str]]]:
    if not criterion.fields:
        return {}
    counts = [(1, 0, 0)] * len(criterion.outputs)
    counts += [(len(term.cells), term.unobserved, term.unemulated) for term in criterion.fields]
    meanings = {
        "cells": "cells compared",
        "cells_unobserved": "emulated cells with no observed value",
        "cells_unemulated": "observed cells that the emulator does not predict",
    }
    columns = zip(meanings.items(), zip(*counts, strict=True), strict=True)
    return {name: ("observation", list(column), {"long_name": meaning}) for (name, meaning), column in columns}


def _first_true(flags: np.ndarray, count: int) -> np.ndarray:
    """The positions of the first `count` true flags, without listing all the rest."""
    stop = count
    while np.count_nonzero(flags[:stop]) < count:
        stop *= 2
    return np.flatnonzero(flags[:stop])[:count]


def _misfits(rule: Rule, points: np.ndarray) -> xr.Dataset:
    """Each scalar's and each cell's mean standardised misfit at these points. A field's own is their RMS."""
    emulator = rule.emulator
    terms = Terms(emulator, rule.criterion, pooled=False)
    points = points[: max(1, 2**23 // len(terms))]
    misfit = terms.misfit(*terms.at(emulator.tensor(points))).nanmean(dim=0).cpu().numpy().round(4)
    meaning = {"long_name": "(observed - predicted) / sd, over NROY or else at the closest candidate"}
    each, maps = list(misfit[: terms.scalars]), []
    for term in rule.criterion.fields:
        field, own = emulator.fields[term.name], misfit[terms.slices[term.name]]
        cells = np.full(len(field), np.nan)
        cells[term.cells] = own
        maps.append(nested(xr.Dataset({"misfit": field.fold(cells).assign_attrs(meaning)}), term.name))
        each.append(np.sqrt(np.average(own**2, weights=field.weights[term.cells])))
    return xr.merge([xr.Dataset({"misfit": ("observation", each, meaning)}), *maps], compat="no_conflicts")


def _failures(pool: Candidates, rows: Candidates, rule: Rule, result: xr.Dataset) -> xr.Dataset:
    """The result's NROY `rows` whose runs are likely to fail, and the share of the pool that collapses rule out."""
    if not any(failure_map(block.rule.emulator) for block in rule.blocks):
        return xr.Dataset()
    verdicts = result["nroy"].to_numpy()
    failing, collapsing = np.zeros_like(verdicts), 0.0
    if model := rule.failures:
        for start in range(0, rows.count, rows.chunk_rows):
            numbers = start + np.flatnonzero(verdicts[start : start + rows.chunk_rows])
            x = rows.at(torch.from_numpy(numbers).to(pool.emulator.device))
            failing[numbers] = (model.probability(x) > LIKELY).cpu().numpy()
    if found := [
        (own.collapse, inputs) for _, own, inputs, _ in rule.blocks if own.collapse and own.collapse.ruled_out
    ]:
        x = pool.at(torch.from_numpy(spread_sample(pool.count, AUDITED[0])).to(pool.emulator.device))
        collapsing = float(torch.stack([collapse(x[:, inputs]) for collapse, inputs in found]).any(0).double().mean())
    share = 1.0 if rows is pool else float(result["nroy_fraction"])
    return xr.Dataset(
        {
            "likely_to_fail": ("row", failing, {"long_name": "not ruled out, but a run there is likely to fail"}),
            "likely_to_fail_fraction": share * np.count_nonzero(failing) / rows.count,
            "collapsed_fraction": ((), collapsing, {"long_name": "share ruled out because runs collapse there"}),
        }
    )


def _size(implausibility: float) -> str:
    """An implausibility for a message. With no variance at all, any misfit is infinite."""
    return f"{implausibility:.3g}" if implausibility < 1e100 else "infinite"


def _explain_empty(result: xr.Dataset, pool: Candidates, rule: Rule, closest: np.ndarray | None) -> xr.Dataset:
    """Find the observations that stand in the way, and the `closest` candidate unless a search has given one."""
    searched = closest is not None or pool.count >= SEARCHED[0]
    if closest is None:
        some = pool if pool.labels is not None else replace(pool, count=min(pool.count, SEARCHED[1]))
        values, *_ = sift(some, rule, 10 * TOLERANCE, 0, "Finding the closest candidate", quiet=True)
        closest = pool.gather(np.array([values.argmin()]))
    x = pool.emulator.tensor(closest)
    misfit = rule.terms.misfit(*rule.terms.at(x))
    least = float(rule.judged(x, misfit, misfit.isnan().any(dim=1)))
    # The one that rules out most; among equals, the one that the closest candidate misses most.
    each = rule.criterion.at(pool.emulator.reduced, x)[0].nan_to_num(torch.inf).cpu().numpy()
    name = rule.observations.names[np.lexsort([each, result["ruled_out"].to_numpy()])[-1]]
    why = ""
    if searched and math.isfinite(least):
        found = find_conflicts(rule, pool.space, closest)
        if found.sizes["conflict"]:
            name, why = found.attrs["responsible"], found.attrs["conflicts"]
        else:
            why = "The observations can be met together, but at none of these candidates. sample_nroy finds where."
        if not np.array_equal(found["observation"], result["observation"]):  # It names a field's cells.
            found = found.rename(observation="target")
        result = result.assign(found.drop_vars(["best", "input"]).data_vars)
    cells = Terms(pool.emulator, rule.criterion, pooled=False)
    sizes = cells.misfit(*cells.at(x))[0].abs().nan_to_num(torch.inf, torch.inf)
    why += f" The least implausibility found is {_size(least)}, against a cutoff of {rule.cutoff:.3g}."
    worst = cells.labels[int(sizes.argmax())]
    why = f"{why} The largest misfit there is {_size(float(sizes.max()))}, for {worst!r}.".strip()
    warn(f"No candidate is plausible. {why}")
    result = result.assign(least_implausibility=least, closest=("input", closest[0]), responsible=name)
    return result.assign_attrs(empty=why)
