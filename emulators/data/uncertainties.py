"""Uncertainties that users give: which columns and variables are standard deviations, and covariance matrices."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from emulators.core.files import PathLike
from emulators.core.types import Floats
from emulators.data.io.formats import read_table
from emulators.data.io.table import tidy
from emulators.data.names import refuse_repeats, respellings
from emulators.data.units import units_conflict
from emulators.errors import DataError, counted, listing, unknown, warn

Covariance: TypeAlias = PathLike | pd.DataFrame | xr.DataArray | ArrayLike
"""A matrix with names on both sides, or a table whose first column names its rows, or an array in a known order."""

Variables: TypeAlias = Mapping[str, Mapping[Any, Any]]
"""Each name, with its NetCDF attributes. The columns of a text file have none."""

SD_CURE = "To use one as a standard deviation, call it NAME_sd or give its name, as in sd={NAME: 'ITS_NAME'}."
_STATISTICS = frozenset(("std", "stdev", "stddev", "stdv", "sigma", "var", "variance", "cv", "iqr", "rmse"))
_DEVIATIONS = frozenset(
    (
        *("sd", "std", "stdev", "stddev", "stdv", "sigma", "1sigma", "1sd", "se", "sem", "stderr", "err", "error"),
        *("errors", "errs", "sds", "uc", "unc", "randunc", "jointunc", "deviation", "σ", "±"),
    )
)
_OTHER_MEASURES = re.compile(r"var|variance|cv|iqr|rmse|ci\d*|\d+(σ|sigma|sd|ci)|(sigma|sd|unc|err)\d+")
_INTERVALS = re.compile(r"lo|hi|lower|upper|lb|ub|spread|noise|conf|mad|[pq]\d\d+")
"""These mark an uncertainty only after another variable's name, as in `gpp_lower`."""
_RUN_TOGETHER = re.compile(r"([a-z]\w+?)(sd|std|stdev|stddev|sigma|err|error|unc|uncertainty)")
_SCALES = re.compile(r"rel|relative|frac|pct|percent|%|68|90|95|99|low|lower|high|upper|min|max|log")
_FLAGS = frozenset(("qc", "flag", "method"))
_FILLERS = frozenset(("standard", "dev", "obs", "observed", "observation", "measurement"))
_NOT_ONE_SD = re.compile(
    r"(?i)variance\b(?<!covariance)|relative (err|unc|st)|confidence|quartile|percentile|\b9\d ?%"
    r"|\b([23]|two|three)[ -]?(σ|sigma|sd|standard)"
)


def is_labelled(source: Covariance) -> bool:
    """Whether a covariance names its own rows and columns."""
    if isinstance(source, xr.DataArray):
        return bool(source.indexes)
    return isinstance(source, str | os.PathLike) or not isinstance(
        getattr(source, "columns", pd.RangeIndex(0)), pd.RangeIndex
    )


def read_covariance(source: Covariance, names: Sequence[str], what: str) -> Floats:
    """The matrix over `names`, in that order. One with labels may hold other names too."""
    if isinstance(source, str | os.PathLike):
        table = read_table(source)
        source = pd.DataFrame(table.matrix(table.names[1:]), table.text(table.names[0]), table.names[1:])
    if isinstance(source, xr.DataArray) and source.ndim == 2:
        source = source.to_pandas()
    if isinstance(source, pd.DataFrame) and not isinstance(source.columns, pd.RangeIndex):
        source = source.rename(index=tidy, columns=tidy)
        source = source.rename(index=respellings(source.index, names), columns=respellings(source.columns, names))
        for side, labels in (("row", source.index), ("column", source.columns)):
            refuse_repeats(labels, f"The {side}s of {what}")
            if missing := [name for name in names if name not in labels]:
                raise DataError(f"In {what}: {unknown(side, missing[0], labels)}")
        source = source.loc[list(names), list(names)]
    try:
        matrix = np.array(source, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"Cannot read {what} as a matrix of numbers.") from error
    if matrix.shape != (len(names), len(names)):
        raise DataError(f"Expected a row and a column of {what} for each of {listing(names)}, not {matrix.shape}.")
    if not (np.isfinite(matrix).all() and (matrix.diagonal() > 0).all()):
        raise DataError(f"Every entry of {what} must be finite, and each variance above 0.")
    sd = np.sqrt(matrix.diagonal())
    correlation = matrix / sd / sd[:, None]
    if not np.allclose(correlation, correlation.T, rtol=0, atol=1e-6):
        raise DataError(f"A covariance is symmetric, and {what} is not.")
    if np.linalg.eigvalsh(correlation)[0] <= len(names) * np.finfo(float).eps:
        raise DataError(f"A covariance must be positive definite, and {what} is not. Check its correlations.")
    return (matrix + matrix.T) / 2


class Uncertainties(NamedTuple):
    """Which variables were taken as standard deviations, and which were not."""

    sds: dict[str, str]
    """For each stream that has one, the name of its standard deviation."""
    unused: dict[str, str]
    """Why each other uncertainty was not taken."""

    def advice(self, label: str, cure: str) -> str:
        """A message that names those not taken, or nothing."""
        reasons = listing(f"{name} (which {reason})" for name, reason in self.unused.items())
        subject = "it" if len(self.unused) == 1 else "each"
        return f"Ignored {reasons} in {label}, though {subject} looks like an uncertainty. {cure}" if reasons else ""


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """`Qle_uc_daily`, `gpp (s.d.)`, `NEEunc` and `gpperr` in their parts, in lower case."""
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[a-z])", " ", name.replace("+/-", "±")).casefold()
    found: list[str] = []
    for word in re.findall(r"[^\W_]+|[%±]", re.sub(r"(?<![a-z])s\.([de])\b", r"s\1", apart)):
        joined = word not in _DEVIATIONS and _RUN_TOGETHER.fullmatch(word)
        found += joined.groups() if joined else [word]
    return tuple(found)


def is_uncertainty(name: str) -> bool:
    """Whether the name has a word such as `sd`, `uc` or `variance` anywhere in it, and is no flag about one."""
    if _FLAGS.intersection(words(name)):
        return False
    return any(word in _DEVIATIONS or word[:5] == "uncer" or _OTHER_MEASURES.fullmatch(word) for word in words(name))


def is_statistic(name: str) -> bool:
    """Whether it may as well be a simulator's output, observed in its own right, as `tas_std` or `tas_p95` may."""
    return any(word in _STATISTICS or _INTERVALS.fullmatch(word) for word in words(name))


def owners(variables: Variables, streams: Collection[str] = ()) -> dict[str, list[str]]:
    """Each uncertainty among the variables, with those that it may belong to. None of `streams` is an uncertainty."""
    found = {}
    for name, attrs in variables.items():
        of = [other for other, own in variables.items() if name in str(own.get("ancillary_variables", "")).split()]
        described = of and re.search(r"(?i)error|uncertain|deviation|variance", str(attrs.get("long_name", "")))
        if name in streams or name.endswith("_discrepancy"):
            continue
        if not (is_uncertainty(name) or _is_standard_error(attrs) or described):
            if bounded := [other for other in variables if _is_interval(name, other)]:
                found[name] = bounded
            continue
        if name.endswith("_sd") and name.removesuffix("_sd") in variables:
            of = [name.removesuffix("_sd")]
        # Of `t` and `t_max`, it is the longer that `t_max_err` belongs to.
        namesakes = sorted((other for other in variables if _qualifies(name, other)), key=len)
        found[name] = of or namesakes[-1:]
    # A bare `sd` or `uncertainty` can only be that of the one thing that was measured.
    measured = [name for name in variables if name not in found and not name.endswith("_discrepancy")]
    return {name: of or (measured if len(measured) == 1 and _qualifies(name, "") else []) for name, of in found.items()}


def find_uncertainties(variables: Variables, streams: Collection[str], given: Mapping[str, object]) -> Uncertainties:
    """The standard deviation of each stream, where one variable plainly is that.

    `NAME_sd` comes first, then a CF standard error, and then any other name, if there is only one.

    Args:
        variables: All that the source has, but for its times and places.
        streams: Those that are observed. The uncertainties of other variables are passed over with them.
        given: The caller's own sd for any stream: the name of a variable, or numbers.
    """
    named = {name for name in given.values() if isinstance(name, str)}
    belonging = owners(variables, streams)
    unused = {name: "matches no observed name" for name, of in belonging.items() if not of}
    sds = {}
    for stream in streams:
        own = [name for name, of in belonging.items() if stream in of]
        if isinstance(chosen := given.get(stream), str):
            sds[stream] = chosen
            continue
        if chosen is not None:
            unused |= dict.fromkeys(own, "gives way to the sd that was given")
            continue
        doubts = {name: doubt for name in own if (doubt := _doubt(name, stream, variables))}
        sound = [name for name in own if name not in doubts]
        best = [name for name in sound if name.casefold() == f"{stream}_sd".casefold()]
        best = best or [name for name in sound if _is_standard_error(variables[name])] or sound
        if len(best) == 1:
            sds[stream] = best[0]
        reason = f"gives way to {best[0]!r}" if len(best) == 1 else f"is one of {len(best)} for {stream!r}"
        unused |= doubts | dict.fromkeys(sound, reason)
    return Uncertainties(sds, {name: why for name, why in unused.items() if name not in (*named, *sds.values())})


def check_units(value: Mapping[Any, Any], error: Mapping[Any, Any], what: str) -> None:
    """From the attributes of both. `what` is the error."""
    if _other_units(value, error):
        raise DataError(f"{what} is in {error['units']!r}, and its value in {value['units']!r}. Convert it.")


def with_known_sd(values: Floats, sd: Floats, what: str) -> Floats:
    """The values, with a gap wherever the source's own `sd` has one, unless it has nothing else."""
    lacking = ~np.isnan(values) & np.isnan(sd)
    if not 0 < lacking.sum() < (~np.isnan(values)).sum():
        return values
    warn(f"Left out {counted(int(lacking.sum()), 'value')} of {what} with no sd. To keep them, fill it in or give sd.")
    return np.where(lacking, np.nan, values)


def _qualifies(name: str, other: str) -> bool:
    """Whether `name` is `other` with words of uncertainty put before, within or after it."""
    rest, added = "".join(words(other)), []
    for word in words(name):
        if rest.startswith(word):
            rest = rest.removeprefix(word)
        else:
            added.append(word)
    plain = [word for word in added if not (_SCALES.fullmatch(word) or word in _FILLERS)]
    return not rest and bool(plain) and all(map(is_uncertainty, plain))


def _is_interval(name: str, other: str) -> bool:
    return len(own := words(name)) > 1 and own[:-1] == words(other) and bool(_INTERVALS.fullmatch(own[-1]))


def _is_standard_error(attrs: Mapping[Any, Any]) -> bool:
    return str(attrs.get("standard_name")).endswith("standard_error")


def _other_units(value: Mapping[Any, Any], error: Mapping[Any, Any]) -> bool:
    return units_conflict(value.get("units"), error.get("units"))


def _doubt(name: str, stream: str, variables: Variables) -> str:
    """Why this may not be one standard deviation of the stream."""
    attrs = variables[name]
    if name.casefold() == f"{stream}_sd".casefold():
        return ""
    if _other_units(variables[stream], attrs):
        return f"is in {attrs['units']!r}, and {stream!r} in {variables[stream]['units']!r}"
    extra = [word for word in words(name) if word not in words(stream)]
    if odd := [
        word for word in extra if any(pattern.fullmatch(word) for pattern in (_OTHER_MEASURES, _SCALES, _INTERVALS))
    ]:
        return f"is not one standard deviation, by the {listing(map(repr, odd))} in its name"
    described = _NOT_ONE_SD.search(f"{attrs.get('long_name', '')} {attrs.get('comment', '')}")
    if (described and not _is_standard_error(attrs)) or attrs.get("standard_error_multiplier", 1) != 1:
        return "is not one standard deviation, by its attributes"
    return ""
