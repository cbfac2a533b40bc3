"""`collect`: an ensemble from the NetCDF files of each run, paired with the design by member."""

import glob
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from emulators.core.files import PathLike
from emulators.core.progress import progress
from emulators.data.categories import as_words, holds_words
from emulators.data.collect.extraction import Extraction
from emulators.data.collect.run_files import FailedRun, Header, RunFiles, joined, opened
from emulators.data.ensemble import Ensemble, Finding, describe
from emulators.data.io.formats import read_table
from emulators.data.io.table import Source, Table, tidy, without_summary
from emulators.data.names import Names, as_list, names_in, refuse_repeats, select
from emulators.data.reading import listed_names, read_unchecked
from emulators.data.space import Space, SpaceLike, as_space
from emulators.data.units import same_units
from emulators.errors import DataError, counted, listing, unknown, warn

Files: TypeAlias = PathLike | Sequence[PathLike] | Mapping[str, PathLike | Sequence[PathLike]]
MEMBER = "{member}"
_PIECES = re.compile(r"\d+|[^\W\d_]+|.")
_WILDCARDS = {"*": r"[^/]*", "?": r"[^/]"}

MOST_VALUES = 200_000_000
"""In all the runs together."""


def collect(
    files: Files,
    design: Source,
    variables: Names,
    *,
    places: Mapping[str, Mapping[str, Any]] | None = None,
    levels: Any = None,
    times: Any = None,
    inputs: Names | None = None,
    space: SpaceLike | None = None,
    key: str | None = None,
    keep_extremes: bool = False,
) -> Ensemble:
    """Collect an ensemble from the NetCDF files of each run, in WRF's layout or CF's.

    Only the chosen part of each file is read. A missing, damaged or short file is a failed run, and a warning says so.

    Args:
        files: A pattern such as `runs/{member}/wrfout_d01_*`, a list of paths, or paths by member.
            Several files of one run are joined in the order of their times.
        design: A table of the parameters. Without a member column, its rows are numbered from 1.
        variables: Names in the files. Staggered ones are moved to the centres of the cells.
        places: By name: a point `{"x": 100, "y": 105}` or `{"lat": 47, "lon": 11}`, with a `size` for the mean of
            its neighbourhood; or a region, with `[first, last]` for each, a `mask`, or both. By default, every cell.
        levels: Positions from 0: one, a list, or `{"first": 0, "last": 9, "every": 1}`; or these by dimension.
        times: Likewise, and dates may stand for positions.
        inputs: The design's columns that are parameters. By default those of `space`, or else all.
        space: The parameters' ranges. By default, the range of the runs.
        key: The design's column that names each run.
        keep_extremes: Keep finite values however far out they lie.

    Returns:
        The runs that passed the checks. Each variable is an output over those of `place`, its levels and `time` that
        it has. Without `places`, it keeps the files' horizontal dimensions.

    Raises:
        DataError: If the files cannot be paired with the members, a variable, place, level or time is not in them,
            or no run is usable.

    Example:
        >>> for member in (1, 2, 3):
        ...     xr.Dataset({"T2": ("depth", [280.0 + member, 290.0])}).to_netcdf(f"run{member}.nc")
        >>> data = em.collect("run{member}.nc", {"albedo": [0.1, 0.2, 0.4]}, ["T2"], levels=0)
        >>> data.members, data.y.ravel().tolist()
        (['1', '2', '3'], [281.0, 282.0, 283.0])
    """
    space = None if space is None else as_space(space)
    if space and not inputs:
        inputs = space.names
    found = gather(files, design, variables, places, levels, times, inputs, key, space)
    return found.ensemble(space, "the files", keep_extremes)


class Collected(NamedTuple):
    """What was read from the runs' files, before quality control."""

    dataset: xr.Dataset
    """Inputs and outputs over `member`. A failed run's outputs are NaN."""
    inputs: list[str]
    outputs: list[str]
    findings: list[Finding]

    def ensemble(self, space: Space | None, source: str, keep_extremes: bool = False) -> Ensemble:
        failed = {finding.member for finding in self.findings if finding.left_out}
        ran = self.dataset.drop_sel(member=list(failed))
        runs = read_unchecked(ran, self.inputs, self.outputs, space, "member")
        return runs._replace(source=source).checked(space, keep_extremes, self.findings).with_seen_categories()


def gather(
    files: Files,
    design: Source,
    variables: Names,
    places: Any,
    levels: Any,
    times: Any,
    inputs: Names | None,
    key: Any,
    space: Space | None = None,
) -> Collected:
    """As `collect`, with the failed runs still in their rows."""
    names = list(dict.fromkeys(listed_names("variables", variables)))
    dataset = _read_design(design, inputs, key, list(space.categories) if space else [])
    members = dataset["member"].to_numpy().tolist()
    parameters = list(map(str, dataset.data_vars))
    paths = pair_files(files, members)
    failed = {member: ("failed, with no file", "") for member in members if member not in paths}
    runs = _survey(paths, names, failed)
    headers = {member: run.header for member, run in runs.items()}
    _refuse_if_none(members, failed)
    moves = any(header.cells.moves for header in headers.values())
    reference = runs[_reference(headers, failed, moves)]
    with opened(next(iter(reference.parts))) as file:
        plan = Extraction.plan(file, reference, names, places, levels, times, moves)
    taken = {str(name) for grid in plan.grids.values() for name in (*grid.dims, *grid.coords)}
    refuse_repeats(
        ["member", *parameters, *names, *taken, *plan.areas], "The names of parameters, variables and dimensions"
    )
    if (size := len(members) * sum(grid.size for grid in plan.grids.values())) > MOST_VALUES:
        raise DataError(f"That is {size:,} values, and the limit is {MOST_VALUES:,}. Choose places, levels or times.")
    values = {name: np.full((len(members), *grid.shape), np.nan) for name, grid in plan.grids.items()}
    counts = {name: np.zeros(array.shape, dtype=np.int32) for name, array in values.items()}
    with progress("Collecting", len(members)) as update, _warning_once():
        for row, member in ((row, member) for row, member in enumerate(members) if member not in failed):
            try:
                for name, found in plan.take(runs[member]).items():
                    values[name][row], counts[name][row] = found
            except FailedRun as error:
                failed[member] = error.args
            update(row + 1)
    _refuse_if_none(members, failed)
    notes = _compare_cells(plan, members, counts, failed)
    if times is None and (used := set(plan.stamps)):
        longer = (member for member, header in headers.items() if not used.issuperset(header.stamps))
        reason = "with times that the others lack, which are not used"
        notes += [Finding(member, reason, "", False) for member in longer if member not in failed]
    for name, grid in plan.grids.items():
        values[name][[member in failed for member in members]] = np.nan
        dataset[name] = xr.DataArray(values[name], grid.coords, ("member", *grid.dims), attrs=grid.attrs)
    return Collected(dataset.assign(plan.areas), parameters, names, [*_failures(members, failed), *notes])


def pair_files(files: Files, members: Sequence[str]) -> dict[str, list[Path]]:
    """The files of each member that has any."""
    refuse_repeats(members, "Members")
    named = set(members)
    if isinstance(files, Mapping):
        for name in files:
            if tidy(name) not in named:
                raise DataError(unknown("member", name, members))
        return {
            tidy(name): [path for pattern in _patterns(given) for path in _matching(pattern) or [pattern]]
            for name, given in files.items()
            if given
        }
    labels = _labels(files, members)
    numbered = _by_number(members)
    words = set(map(_word, members))
    by_name = set(labels.values())
    found: dict[str, list[Path]] = {}
    strays = []
    for path, label in labels.items():
        member = label if label in named else numbered.get(_number(label, words))
        if member is None or (member != label and member in by_name and not label.isdecimal()):
            strays.append(path)
        else:
            found.setdefault(member, []).append(path)
    if not found:
        raise DataError(
            f"No file has the name or number of a member: the files are {listing(labels, 3)}, and the members "
            f"{listing(members, 3)}. Mark the member's place in the path, as in runs/{MEMBER}/output.nc."
        )
    _refuse_shift(numbered, set(found), {_number(labels[path], words) for path in strays})
    if strays:
        warn(f"Passed over {counted(len(strays), 'file')} of no member of the design: {listing(strays, 3)}.")
    return found


def _patterns(files: PathLike | Sequence[PathLike]) -> list[Path]:
    given = [files] if isinstance(files, str | os.PathLike) else files
    if not isinstance(given, Sequence) or not all(isinstance(item, str | os.PathLike) for item in given):
        raise DataError(f"Give the files as a pattern such as runs/{MEMBER}/output.nc, a list, or paths by member.")
    return [Path(item).expanduser() for item in given]


def _labels(files: PathLike | Sequence[PathLike], members: Sequence[str]) -> dict[Path, str]:
    """Each file, and the part of its path that stands for its member."""
    marked, unmarked = dict[Path, str](), set()
    for pattern in (patterns := _patterns(files)):
        if MEMBER in str(pattern):
            marked |= _marked(pattern, members)
        else:
            unmarked.update(_matching(pattern))
    plain = sorted(unmarked)
    if not (marked or plain):
        raise DataError(f"There is no file that matches {listing(patterns, 3)}.")
    return marked | dict(zip(plain, _differences(plain, members), strict=True))


def _matching(pattern: Path) -> list[Path]:
    if pattern.is_file():
        return [pattern]
    # Brackets are more often part of a folder's name than a set of letters.
    text = str(pattern).replace("[", "[[]") + ("/*" if pattern.is_dir() else "")
    return [path for path in map(Path, sorted(glob.glob(text))) if not path.is_dir()]  # noqa: PTH207


def _marked(pattern: Path, members: Sequence[str]) -> dict[Path, str]:
    """Beside a wildcard, the member may start or end in several places. It never splits a word or a number."""
    parts = [
        "".join(_WILDCARDS.get(letter) or re.escape(letter) for letter in part)
        for part in tidy(pattern.as_posix()).split(MEMBER)
    ]
    names = "|".join(map(re.escape, sorted(members, key=len, reverse=True)))
    whole = r"(?!(?<=\d)\d)(?!(?<=[^\W\d_])[^\W\d_])"
    forms = [
        re.compile(f"{parts[0]}{whole}(?P<member>{form}){whole}" + "(?P=member)".join(parts[1:]))
        for form in (names, r"\d+", r"[^/]+")
    ]
    labels = {}
    for path in _matching(Path(str(pattern).replace(MEMBER, "*"))):
        if match := next(filter(None, (form.fullmatch(tidy(path.as_posix())) for form in forms)), None):
            labels[path] = match["member"]
    return labels


def _differences(paths: Sequence[Path], members: Sequence[str]) -> list[str]:
    """The member that each path names, or else the words and numbers in which it differs from the others."""
    texts = [tidy(path.as_posix()) for path in paths]
    pieces = [_PIECES.findall(text) for text in texts]
    head = len(os.path.commonprefix(pieces))  # noqa: RUF071
    tail = len(os.path.commonprefix([words[head:][::-1] for words in pieces]))  # noqa: RUF071
    labels, named = [], set(members)
    for words in pieces:
        end = len(words) - tail
        spans = ((i, j) for i in range(end) for j in range(max(i, head) + 1, len(words) + 1))
        # A bare number counts only if it is all that differs, as a date may hold any.
        names = [text for i, j in spans if (text := "".join(words[i:j])) in named and not text.isdecimal()]
        longest = max(names, key=len, default="")
        labels.append(longest if longest and all(name in longest for name in names) else "".join(words[head:end]))
    return labels


def _numbers(text: str) -> list[int]:
    """A spreadsheet may write run 7 as 7.0."""
    return [int(digits) for digits in re.findall(r"\d{1,18}", re.sub(r"^(\d+)\.0*$", r"\1", text))]


def _word(text: str) -> str:
    return re.sub(r"[\d\W_]", "", text)


def _number(label: str, words: set[str]) -> int:
    """A label's one number, or -1. `old7` is not `run7`, so a word counts against it unless members have none."""
    numbers = set(_numbers(label))
    return numbers.pop() if len(numbers) == 1 and (_word(label) in {"", *words} or "" in words) else -1


def _by_number(members: Sequence[str]) -> dict[int, str]:
    """Members by the last number in their names, if that tells them apart."""
    pairs = [(numbers[-1], member) for member in members if (numbers := _numbers(member))]
    return dict(pairs) if len(dict(pairs)) == len(pairs) else {}


def _refuse_shift(numbered: Mapping[int, str], found: set[str], strays: set[int]) -> None:
    """Files counted from 0 beside members counted from 1, or the reverse, would pair every run wrongly."""
    low, high = min(numbered, default=-1), max(numbered, default=-1)
    if (low == 1 and 0 in strays and numbered[high] not in found) or (
        low == 0 and high + 1 in strays and numbered[0] not in found
    ):
        raise DataError(
            f"The members are numbered from {low} and the files from {1 - low}, so each run would get another's file. "
            "Give the design a member column with the files' numbers."
        )


@contextmanager
def _warning_once() -> Iterator[None]:
    """What is true of one run's files is usually true of hundreds."""
    caught: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    finally:
        for warning in {str(warning.message): warning for warning in caught}.values():
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def _read_design(design: Source, inputs: Names | None, key: str | None, listed: list[str]) -> xr.Dataset:
    table = read_table(design, [key or "", *listed], [key or ""])
    table = without_summary(table.spelt_as([key or "", *names_in(as_list(inputs))]))
    table.refuse_short_lines()
    if not len(table.frame):
        raise DataError("The design is empty.")
    own = key or table.member_key()
    rows = pd.Index(table.numbers(own)) if own and own == table.counter else table.frame.index
    if own and (key or own != table.counter):
        members = table.row_names(own)
    elif not pd.api.types.is_numeric_dtype(rows):
        members = list(map(str, rows))
    elif (np.diff(rows) == 1).all() and rows[0] in (0, 1):
        members = [str(number) for number in range(1, len(table.frame) + 1)]
        _refuse_unused_key(table)
    else:
        raise DataError(
            f"The rows of {table.label} were sorted or filtered, so add a member column that names each run."
        )
    available = [name for name in table.names if name not in (own, table.counter)]
    names = select(available if inputs is None else listed_names("inputs", inputs), available, "column")
    if not names:
        raise DataError(f"{table.label} has no column of parameters.")
    units = {name: {"units": table.units[name]} if name in table.units else {} for name in names}

    def values(name: str) -> np.ndarray:
        """Words that both vary and repeat are categories. Others are more likely a note, or the runs' names."""
        column = table.column(name)
        repeated = holds_words(column) and (inputs is not None or 1 < column.nunique() < column.count())
        return as_words(column.to_numpy()).astype(str) if repeated or name in listed else table.numbers(name)

    try:
        return xr.Dataset({name: ("member", values(name), units[name]) for name in names}, {"member": members})
    except DataError as error:
        hint = " If it is no parameter, list those as inputs; if it names the runs, give it as key." * (inputs is None)
        raise DataError(f"{error}{hint}") from error


def _refuse_unused_key(table: Table) -> None:
    """A column that numbers the runs under an unusual heading must not lose to the order of the rows."""
    for name in (name for name in table.names if name != table.counter):
        numbers = np.sort(pd.to_numeric(table.frame[name], errors="coerce").to_numpy(dtype=float))
        if len(numbers) > 2 and numbers[0] in (0, 1) and (np.diff(numbers) == 1).all():
            raise DataError(f"{name!r} in {table.label} seems to number the runs. Give key={name}, or a member column.")


def _survey(paths: Mapping[str, list[Path]], variables: list[str], failed: dict[str, Any]) -> dict[str, RunFiles]:
    runs = {}
    seen: dict[str, None] = {}
    with progress("Checking the files", len(paths)) as update:
        for done, (member, own) in enumerate(paths.items(), 1):
            try:
                headers = {}
                for path in own:
                    with opened(path) as file:
                        seen |= dict.fromkeys(file.numeric)
                        if file.times.stamps or not file.time_dim:
                            headers[path] = Header.of(file, variables, f" in {path.name}" * (len(own) > 1))
                if not headers:
                    raise FailedRun("failed, with a short file", "has no times")
                runs[member] = joined(member, headers)
            except FailedRun as error:
                failed[member] = error.args
            update(done)
    for name in variables:
        if seen and name not in seen:
            raise DataError(unknown("numeric variable", name, seen))
    return runs


def _reference(headers: Mapping[str, Header], failed: dict[str, Any], moves: bool) -> str:
    """A run on the usual grid, with the longest series of times that another shares. Runs on other grids fail.

    A nest that moves may take another way in each run.
    """
    forms = {
        member: (header.shapes, header.levels, moves or header.cells.at_start) for member, header in headers.items()
    }
    form = Counter(forms.values()).most_common(1)[0][0]
    usual = next(headers[member] for member in forms if forms[member] == form)
    for member, header in headers.items():
        for own, other in zip(header.shapes, usual.shapes, strict=True):
            if not same_units(own.units, other.units):
                failed[member] = "failed, with other units than most runs", f"{own.units}, not {other.units}"
        if not header.has_form_of(usual) or forms[member][2] != form[2]:
            failed.setdefault(member, ("failed, on another grid than most runs", ""))
    shared = Counter(header.stamps for member, header in headers.items() if member not in failed)
    # Runs that stop at once all have the first time, and that is no agreement.
    stamps = max(shared, key=lambda times: (shared[times] > 1 and len(times) > 1, len(set(times)), shared[times]))
    return next(member for member, header in headers.items() if header.stamps == stamps and member not in failed)


def _compare_cells(
    plan: Extraction, members: Sequence[str], counts: Mapping[str, np.ndarray], failed: dict[str, Any]
) -> list[Finding]:
    """Fail the runs whose last time is blank, and list those whose means lack cells that the others have."""
    rows = [row for row, member in enumerate(members) if member not in failed]
    notes = []
    for name, grid in plan.grids.items():
        own = counts[name][rows].reshape(len(rows), -1)
        if "time" in grid.dims:
            last = counts[name][rows].take(-1, 1 + grid.dims.index("time")).reshape(len(rows), -1).any(axis=1)
            for row in np.array(rows)[~last & (last.mean() >= 0.5)]:
                failed.setdefault(members[row], ("failed, with a short file", f"{name} is blank at {plan.stamps[-1]}"))
        if plan.places and "place" in grid.dims:
            reached = counts[name][rows].any(axis=(0, *range(2, grid.ndim + 1)))
            if plan.moves and not reached.all():
                raise DataError(f"Place {list(plan.places)[reached.argmin()]!r} is never within the moving grid.")
            fewer = ((own > 0) & (own < np.median(own, axis=0))).any(axis=1)
            reason = "with means over fewer cells than most runs"
            notes += [Finding(members[row], reason, name, False) for row in np.array(rows)[fewer]]
    return [note for note in notes if note.member not in failed]


def _failures(members: Sequence[str], failed: Mapping[str, Any]) -> list[Finding]:
    return [Finding(member, failed[member][0], failed[member][1], True) for member in members if member in failed]


def _refuse_if_none(members: Sequence[str], failed: Mapping[str, Any]) -> None:
    if len(failed) == len(members):
        findings = _failures(members, failed)
        # A cause that all the runs share is given once.
        findings[1:] = [run._replace(detail="") if run.detail == findings[0].detail else run for run in findings[1:]]
        raise DataError(" ".join(["There is no usable run in the files.", *describe(findings)]))
