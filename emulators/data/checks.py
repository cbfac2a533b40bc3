"""Quality control: failed runs, fill values, blow-ups and gaps, told from sound runs and rare regimes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from emulators.core.types import Floats, Mask
from emulators.data.ensemble import BLOWN_UP, COLLAPSED, CRASHED, SOUND, Finding, first_with_same_inputs
from emulators.data.fields import Field, Layout
from emulators.data.fill_values import is_fill_code
from emulators.data.io.table import names_statistic
from emulators.errors import listing

SIGNIFICANCE = 0.03
ERRATIC = 30.0
"""A value this many times as far out as its regime's median is not part of it, and most lie within that factor."""
ABSURD = 1e5
"""In spreads of the ordinary values. A regime may rise this far, but it does not jump there."""

SUMMARY = "a summary row, by its name"
FAILED = "failed, with no output"
GAPS = "with gaps in a field, which the fit fills from the other runs"
MOST_LISTED = 1000
"""How many runs are named for each reason. The rest are counted."""


class Checked(NamedTuple):
    """The result of quality control."""

    status: np.ndarray
    """For each row, one of `STATUSES`. It is empty for a row that is no run, lacks an input, or repeats another."""
    y: Floats
    """With fill values made NaN."""
    findings: list[Finding]
    extreme: list[str]
    """The outputs that blew up."""
    fields: dict[str, Field]

    @property
    def keep(self) -> Mask:
        return self.status == SOUND


def check_with_fields(
    members: Sequence[str],
    inputs: Sequence[str],
    outputs: Sequence[str],
    x: Floats,
    y: Floats,
    keep_extremes: bool,
    fields: Mapping[str, Field],
    collapsed: Mask | None = None,
    identity: np.ndarray | None = None,
) -> Checked:
    """As `check_runs`, where `y` has a column for each cell of the fields. They come back with their masks."""
    if not fields:
        return check_runs(members, inputs, outputs, x, y, keep_extremes, collapsed, identity=identity)
    parts = {name: y[:, part] for name, part in Layout(outputs, fields).slices.items()}
    masked = {name: _masked_field(fields[name], np.where(is_fill(parts[name]), np.nan, parts[name])) for name in fields}
    summary = np.column_stack([masked[name].departure if name in fields else parts[name] for name in outputs])
    cells = {name: found.values for name, found in masked.items()}
    checked = check_runs(members, inputs, outputs, x, summary, keep_extremes, collapsed, cells)
    keep, summary, findings = checked.keep, checked.y, checked.findings
    for name, found in masked.items():
        details = [f"{name} lacks {gaps:,} of {len(found.field):,} cells" for gaps in found.gaps.tolist()]
        gapped = (found.gaps > 0) & (found.gaps < len(found.field))
        lost = np.isnan(found.departure)
        findings += _listed(members, np.flatnonzero(keep & gapped & ~lost), GAPS, details.__getitem__, False)
        emptied = {members[row]: details[row] for row in np.flatnonzero(gapped & lost).tolist()}
        findings = [
            f._replace(reason="failed, with most of a field missing", detail=emptied[f.member])
            if f.reason == FAILED and f.member in emptied
            else f
            for f in findings
        ]
    y = np.column_stack([cells.get(name, column) for name, column in zip(outputs, summary.T, strict=True)])
    return checked._replace(y=y, findings=findings, fields={name: found.field for name, found in masked.items()})


def check_runs(
    members: Sequence[str],
    inputs: Sequence[str],
    outputs: Sequence[str],
    x: Floats,
    y: Floats,
    keep_extremes: bool,
    collapsed: Mask | None = None,
    cells: Mapping[str, Floats] | None = None,
    identity: np.ndarray | None = None,
) -> Checked:
    """Give each row a status, and list what was found. `collapsed` marks those that meet the user's condition.

    For a field, `cells` has its values, and `y` each run's distance from the median field.
    A row repeats another that has the same row of `identity`. For runs that is `x`; cell-years may share their inputs.
    """
    cells, identity = cells or {}, x if identity is None else identity
    keep = np.ones(len(x), dtype=bool)
    status, findings = np.full(len(x), "", dtype=object), list[Finding]()

    def record(reason: str, flags: Mask, names: Sequence[str], values: Floats, *, drop: bool, kind: str = "") -> None:
        """List the runs still kept that have any such flag, and give them this `kind` of status."""

        def detail(row: int) -> str:
            shown = ((names[j], values[row, j]) for j in np.flatnonzero(flags[row]).tolist())
            parts = (name if np.isnan(value) or name in cells else f"{name} = {value:.4g}" for name, value in shown)
            return "" if reason in (FAILED, SUMMARY, COLLAPSED) else listing(parts, 3)

        rows = np.flatnonzero(flags.any(axis=1) & keep)
        findings.extend(_listed(members, rows, reason, detail, drop))
        keep[rows], status[rows] = not drop, kind

    summaries = np.array([not name[-1:].isdigit() and names_statistic(name) for name in members], dtype=bool)
    record(SUMMARY, summaries[:, None], inputs, x, drop=True)
    record("missing an input", ~np.isfinite(x) | is_fill(x), inputs, x, drop=True)
    fill = is_fill(y)
    absent = np.isnan(y) | fill
    record(FAILED, np.isnan(y) & np.isnan(y).all(axis=1, keepdims=True), outputs, y, drop=True, kind=CRASHED)
    only_fill = fill & absent.all(axis=1, keepdims=True)
    record("failed, with only fill values", only_fill, outputs, y, drop=True, kind=CRASHED)
    blown = np.isinf(y)
    record(BLOWN_UP, blown, outputs, y, drop=True, kind=BLOWN_UP)
    if collapsed is not None:
        record(COLLAPSED, collapsed[:, None], outputs, y, drop=True, kind=COLLAPSED)
    clean = np.where(absent, np.nan, y)
    if not keep_extremes:
        for j, name in enumerate(outputs):
            values = np.where(keep, clean[:, j], np.nan)
            extreme = is_blow_up(values)
            if name in cells and extreme.any():
                # Noisy fields are all about equally far from their median, so a run can stand out and yet be sound.
                extreme &= values > 20 * np.nanmedian(values)
            blown[:, j] |= extreme & ~_is_regime(x, values, extreme)
        record(BLOWN_UP, blown, outputs, y, drop=True, kind=BLOWN_UP)
    findings += _repeats(members, identity, np.hstack([clean, *cells.values()]) if cells else clean, keep)
    record("with fill values, taken as missing", fill, outputs, y, drop=False)
    # An output that no run has is reported once, when it cannot be fitted.
    record("missing some outputs", np.isnan(y) & ~absent[keep].all(axis=0), outputs, y, drop=False)
    status[keep] = SOUND
    extremes = blown[status == BLOWN_UP].any(axis=0)
    return Checked(status, clean, findings, [name for name, blew in zip(outputs, extremes, strict=True) if blew], {})


def shared_names(members: Sequence[str]) -> list[Finding]:
    """No result could tell such runs apart, and two ensembles may have been put in one table by mistake."""
    rows = np.flatnonzero(pd.Index(members, dtype=object).duplicated())
    return _listed(members, rows, "with the name of an earlier run", lambda _: "", False)


def is_fill(values: Floats) -> Mask:
    """Conventional missing-value codes, where they lie outside the range of their column's other values."""
    code = is_fill_code(values)
    if not code.any():
        return code
    ordinary = ~code & np.isfinite(values)
    low = values.min(axis=0, where=ordinary, initial=np.inf)
    high = values.max(axis=0, where=ordinary, initial=-np.inf)
    # Among other negative values, a code must stand clear of them: -99 may just be the lowest.
    clearance = 0.1 * np.minimum(-low, high - low).clip(min=0)
    return code & ((values < low - clearance) | (values > high))


def is_fill_anywhere(values: Floats) -> Mask:
    """As `is_fill`, for an array of any shape that is all one variable."""
    return is_fill(values.reshape(-1, 1)).reshape(values.shape)


def fills_as_nan(values: Floats) -> Floats:
    """One variable's values, with NaN for its fill values."""
    return np.where(is_fill_anywhere(values), np.nan, values)


def is_blow_up(values: Floats) -> Mask:
    """Finite values of one output that are too far out to be its honest tail."""
    # Counting each value once stops a pile of exact zeros from passing for a tiny spread.
    distinct = np.unique(values[np.isfinite(values)])
    if len(distinct) < 6:
        return np.zeros(len(values), dtype=bool)
    return (values > _highest_sound(distinct)) | (-values > _highest_sound(-distinct[::-1]))


def _highest_sound(ordered: Floats) -> float:
    """The largest value that belongs with the rest, given distinct values in rising order.

    Heights are measured from the 5th percentile. A skewed output shows its skew in its body too,
    so the allowance grows with the ratio of the quartiles. Past that allowance, a value is a blow-up if it
    is 1,000 times the upper quartile, or if it is one of the top 1 % and a wide gap isolates it.
    """
    n = len(ordered)
    anchor, low, high = (int(share * (n - 1)) for share in (0.05, 0.25, 0.75))
    with np.errstate(over="ignore"):
        height = ordered - ordered[anchor]
        relative = height / height[high]
        skew = (height[high] / height[max(low, anchor + 1)]) ** 2.5
    blown = relative > max(1000.0, min(skew, 1e4) if n < 20 else skew)
    sound = n - int(blown.sum())
    if sound >= 20:
        for i in range(sound - max(1, sound // 100), sound):
            if relative[i] > max(20.0, skew) and relative[i] > 6 * relative[i - 1]:
                return float(ordered[i - 1])
    return float(ordered[sound - 1])


class _MaskedField(NamedTuple):
    """A field without the cells that most runs lack."""

    field: Field
    values: Floats
    """(runs, unmasked cells)."""
    departure: Floats
    """Each run's root mean square distance from the median field: NaN if it has no field, infinite if a cell is."""
    gaps: np.ndarray
    """How many of the unmasked cells each run lacks."""


def _masked_field(field: Field, values: Floats) -> _MaskedField:
    """Mask the cells that most runs lack. Then take the field as missing in runs that lack most of the rest."""
    present = ~np.isnan(values)
    ran = present[present.any(axis=1)]
    share = ran.mean(axis=0) if len(ran) else np.ones(len(field))
    kept = share >= 0.5
    if not kept.any():
        kept = share > 0
    if not kept.all():
        grid = field.grid.to_numpy().copy()
        grid.flat[field.cells[~kept]] = np.nan
        field = replace(field, grid=field.grid.copy(data=grid), sparse=int((share[~kept] > 0).sum()))
        values, present = values[:, kept], present[:, kept]
    gaps = len(field) - present.sum(axis=1)
    if (lost := gaps > len(field) / 2).any():
        values = np.where(lost[:, None], np.nan, values)
    # NaN sorts last. NumPy's nanmedian would loop over the cells in Python.
    count = np.maximum(present[~lost].sum(axis=0), 1)
    median = np.sort(values, axis=0)[(count - 1) // 2, np.arange(len(field))]
    with np.errstate(all="ignore"):
        distance = np.abs(values - np.where(np.isfinite(median), median, 0))
        reach = np.fmax.reduce(distance, axis=1)
        # Measured in each run's largest distance, so that no units overflow when squared.
        distance /= np.where(np.isfinite(reach) & (reach > 0), reach, 1)[:, None]
        departure = reach * np.sqrt(np.nansum(distance**2, axis=1) / (len(field) - gaps))
    return _MaskedField(field, values, departure, gaps)


def _is_regime(x: Floats, values: Floats, extreme: Mask) -> Mask:
    """Which of an output's `extreme` values lie together among the inputs `x`, and are of one order of size."""
    regime, ordinary = np.zeros_like(extreme), np.isfinite(values) & ~extreme
    if not extreme.any():
        return regime
    low, middle, high = np.quantile(np.unique(values[ordinary]), [0.05, 0.5, 0.95])
    for sign in (1, -1):
        height = sign * (values - middle)
        if (side := extreme & (height > 0)).sum() < 2:
            continue
        typical = np.quantile(height[side], 0.5, method="lower")
        alike = side & (height / ERRATIC <= typical) & (typical / ERRATIC <= height)
        if alike.sum() < max(2, 0.65 * side.sum()):
            continue
        side &= height / ERRATIC <= typical
        chances = _chances_of_clustering(x[ordinary | side], side[ordinary | side])
        rises = _rises(x[side, chances.argmin()], height[side] / typical)
        if _fisher_combined_chance(chances) < SIGNIFICANCE and (typical < ABSURD * (high - low) or rises):
            regime |= side
    return regime


def _chances_of_clustering(x: Floats, chosen: Mask) -> Floats:
    """For each input, the chance that as many runs, taken at random, would lie as near to an end or to each other."""
    count, least, most = int(chosen.sum()), x[chosen].min(axis=0), x[chosen].max(axis=0)
    above, below = (x >= least).mean(axis=0), (x <= most).mean(axis=0)
    drawn = np.arange(count)[:, None] / len(x)
    at_end = 2 * ((np.minimum(above, below) - drawn) / (1 - drawn)).prod(axis=0)
    together = count * (above + below - 1) ** (count - 1)
    return np.minimum(np.minimum(at_end / 0.8, together / 0.2), 1)


def _fisher_combined_chance(chances: Floats) -> float:
    """For the best input, or the best two or three by Fisher's method, times the number of such choices."""
    logs = -np.log(np.sort(chances)[:3].clip(1e-100)).cumsum()
    return min(
        math.comb(len(chances), k + 1) * 2**k * math.exp(-log) * sum(log**i / math.factorial(i) for i in range(k + 1))
        for k, log in enumerate(logs)
    )


def _rises(along: Floats, height: Floats) -> bool:
    """Whether the values grow steadily from the ordinary ones, as an input goes on past its threshold."""
    steady = len(height) >= 4 and np.ptp(along) > 0 and height.min() < 0.4 * height.max()
    return bool(steady and abs(np.corrcoef(along, height)[0, 1]) > 0.7)


def _repeats(members: Sequence[str], x: Floats, y: Floats, keep: Mask) -> list[Finding]:
    """Drop exact copies from `keep`, as they would pass for proof of zero noise. Name repeats that disagree."""
    rows = np.flatnonzero(keep)
    firsts = rows[first_with_same_inputs(x if keep.all() else x[rows])]
    rows, firsts = rows[firsts != rows], firsts[firsts != rows]
    copies = ((y[rows] == y[firsts]) | (np.isnan(y[rows]) & np.isnan(y[firsts]))).all(axis=1)
    keep[rows[copies]] = False
    first = dict(zip(rows.tolist(), firsts.tolist(), strict=True))
    return [
        finding
        for reason, copy in (("an exact repeat", True), ("a repeat with conflicting outputs", False))
        for finding in _listed(members, rows[copies == copy], reason, lambda row: f"of {members[first[row]]}", copy)
    ]


def _listed(
    members: Sequence[str], rows: NDArray[np.intp], reason: str, detail: Callable[[int], str], left_out: bool
) -> list[Finding]:
    findings = [Finding(members[row], reason, detail(row), left_out) for row in rows[:MOST_LISTED].tolist()]
    if len(rows) > MOST_LISTED:
        findings[-1] = findings[-1]._replace(rows=len(rows) - MOST_LISTED + 1)
    return findings
