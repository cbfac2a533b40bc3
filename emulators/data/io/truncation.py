"""Truncation: noticing that a table which a program wrote stops within its last number.

What is left of such a number is still a number. The signs are that the last line has no end, and that its last cell
falls short of a format which every row above it keeps. People are not so regular, so a typed table passes.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from emulators.data.io.table import is_number
from emulators.errors import DataError

_TAIL = 2**20
"""The characters at the end of a text that are examined."""
_MOST_ROWS = 200
_FULL_PRECISION = 12
"""Nobody types so many digits."""
_CHANCE = 1e-3
"""How seldom a whole table of rounded numbers may be taken for a cut one."""


class _Format(NamedTuple):
    decimals: int
    exponent: int
    """The number of its digits."""


def refuse_truncated(text: str, label: str, split: Callable[[str], list[str]]) -> None:
    """Raise a `DataError` if the rows in `text`, whose cells `split` gives, end within a number."""
    if not text or text[-1].isspace():
        return
    *above, last = text[-_TAIL:].split("\n")[len(text) > _TAIL :] or [""]
    cells = split(last)
    if not cells or not is_number(cells[-1]):
        return
    pairs = [(line, split(line)) for line in above[-_MOST_ROWS:]]
    pairs = [(line, row) for line, row in pairs if len(row) >= len(cells) and is_number(row[len(cells) - 1])]
    if not pairs:
        return
    lines, rows = zip(*pairs, strict=True)
    columns = [[row[i] for row in rows if is_number(row[i])] for i in range(len(cells))]
    narrow = len(cells) == len(rows[-1]) and _lacks_width(last, lines, columns[-1])
    if narrow or _lacks_decimals(cells, columns) or _lacks_precision(cells, columns):
        raise DataError(
            f"{label} seems to be cut short within its last number: it stops at {cells[-1]!r}, below numbers such as "
            f"{columns[-1][-1]!r}. Copy it again once it has been written. If it is whole, end its last line."
        )


def _format(cell: str) -> _Format:
    found = re.search(r"(?:[.,](\d*))?(?:(?:[eEdD][-+]?|(?<=\d)[-+])(\d+))?$", cell)
    assert found
    return _Format(len(found[1] or ""), len(found[2] or ""))


def _enough(column: Sequence[str]) -> bool:
    """Whether so many rows in one format show a program's hand. People do keep to one or two decimals for a while."""
    decimals = min(_format(cell).decimals for cell in column)
    return len(column) >= (1 if decimals >= 6 else 2 if decimals >= 4 else 3 if decimals == 3 else 7)


def _lacks_decimals(cells: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    """Below a fixed number of decimals, as from `%.3f` or `%.6e`."""
    cell = cells[-1]
    own, formats = _format(cell), set(map(_format, columns[-1]))
    usual = min(formats)
    if len({form.decimals for form in formats}) > 1 or not usual.decimals or not _enough(columns[-1]):
        return False
    regular = [i for i, column in enumerate(columns) if len(set(map(_format, column))) == 1]
    regular = [i for i in regular if _format(columns[i][0]).decimals]
    fixed = {number for i in regular for number in columns[i]}
    padded = any(re.search(r"[.,]\d+0(\D.*)?$", number) for number in fixed)
    # A last row that is short elsewhere too was typed, or rounded.
    earlier = [i for i in regular if i < len(cells) - 1 and is_number(cells[i])]
    if any(_format(cells[i]).decimals < _format(columns[i][0]).decimals for i in earlier):
        return False
    if usual.exponent:
        begun = own.decimals == usual.decimals if own.exponent else own.decimals <= usual.decimals
        return begun and own.exponent < usual.exponent and usual.exponent > 1 and bool(re.match(r"\D?\d?(\D|$)", cell))
    lost = usual.decimals - own.decimals
    if own.exponent or lost <= 0:
        return False
    # A writer that drops trailing zeros, as spreadsheets do, ends one number in ten early. One that pads never does.
    padded = padded or (not own.decimals and any(re.search(r"[.,]0$", cell) for cell in columns[-1]))
    return padded or 0.9 ** len(fixed) * 0.1 ** (lost if len(columns[-1]) >= 7 else 1) < _CHANCE


def _lacks_width(last: str, lines: Sequence[str], column: Sequence[str]) -> bool:
    """Below lines of one length whose numbers are set to the right, as Fortran sets them."""
    if len({len(line) for line in lines}) > 1 or len(last) >= len(lines[0].rstrip()):
        return False
    ends = [[found.end() for found in re.finditer(r"[^\s,;|]+", line)][:-1] for line in (last, *lines)]
    aligned = all(own == ends[0] for own in ends) and all("  " in line for line in lines)
    to_the_right = len(set(map(len, column))) > 1 or all(line.startswith(" ") for line in lines)
    return aligned and to_the_right and _enough(column)


def _lacks_precision(cells: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    """Below numbers with all their digits, as pandas and R write them. A row of round values, or 0.0, may be meant."""

    def digits(cell: str) -> int:
        return len(re.sub(r"[eEdD].*|\D", "", cell).lstrip("0"))

    least = [min(map(digits, column), default=0) for column in columns]
    short = [fewest >= _FULL_PRECISION and digits(cell) < fewest - 3 for cell, fewest in zip(cells, least, strict=True)]
    whole = re.search(r"[.,]0$|[eEdD].\d\d", cells[-1])
    lacks_exponent = all(_format(cell).exponent > 1 for cell in columns[-1]) and _format(cells[-1]).exponent == 1
    cut = short[-1] or (lacks_exponent and least[-1] >= _FULL_PRECISION)
    return len(columns[-1]) >= 3 and cut and not any(short[:-1]) and not whole
