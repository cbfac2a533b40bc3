"""Quotation marks in a text table: which enclose a cell, and which are ditto marks or strays.

A CSV parser lets any mark at the start of a cell run on to the next one, however many rows lie between. So the marks
that enclose nothing are hidden from it, as are the line breaks within cells. Each line is then one row.
"""

import csv
import re
from typing import NamedTuple

from emulators.data.io.table import MISSING, is_number

WHITESPACE = " "
# Unicode keeps these two code points for a program's own use.
_BREAK, _MARK = "\ufdd0", "\ufdd1"
UNMASKED = str.maketrans({_BREAK: "\n", _MARK: '"'})


class Masked(NamedTuple):
    """A text with one row on each line. A blank line follows a row for each break in it, to keep the lines' numbers."""

    text: str
    changed: bool = False
    doubtful: tuple[int, int] | None = None
    """The first and last line of a quotation that could as well be one cell as several rows."""


def cells_of(line: str, separator: str) -> list[str]:
    """The cells of one line."""
    if separator == WHITESPACE:
        line = " ".join(line.split())
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def masked(text: str, separator: str) -> Masked:
    """The text without its stray marks and the line breaks in its cells. `UNMASKED` translates them back."""
    if '"' not in text:
        return Masked(text)
    gaps = " \t" if separator == WHITESPACE else separator
    # What needs no judgement: a mark within a cell, as in 5", and a quotation that ends on its own line.
    plain = re.compile(rf'(?:[^"]++|(?<=[^{gaps}\n ])"|"(?![{gaps}])(?:[^"\n]++|"")*+")*+')
    quotation = re.compile(rf'"((?:[^"]++|"")*+)"(?= *(?:[{gaps}\n]|\Z))')
    gap = re.compile(r"[ \t]+" if separator == WHITESPACE else re.escape(separator))
    parts: list[str] = []
    start, breaks, doubtful = 0, 0, None
    above = before = ""
    while True:
        found = plain.match(text, start)
        assert found
        at, passed = found.end(), found[0]
        if "\n" in passed:
            *lines, before = (before + passed).rsplit("\n", 2)
            above = lines[-1]
            passed, breaks = passed.replace("\n", "\n" * (breaks + 1), 1), 0
        else:
            before += passed
        parts.append(passed)
        if at == len(text):
            return Masked("".join(parts), len(parts) > 1, doubtful)
        piece, start = _MARK, at + 1
        opens = separator == WHITESPACE or before.rstrip(" ")[-1:] in gaps
        if opens and (found := quotation.match(text, at)):
            end = text.find("\n", found.end())
            row = cells_of(f'{before}""{text[found.end() : None if end < 0 else end]}', separator)
            inside = [[cell.strip() for cell in gap.split(line)] for line in found[1].split("\n")]
            if _is_one_cell(inside, row, len(cells_of(above, separator))):
                piece, start, breaks = found[0].replace("\n", _BREAK), found.end(), breaks + len(inside) - 1
            elif inside[0][0] and len(row) > 1:  # Neither a ditto mark nor a title.
                doubtful = doubtful or (text.count("\n", 0, at) + 1, text.count("\n", 0, found.end()) + 1)
        parts.append(piece)
        before += piece


def _is_one_cell(inside: list[list[str]], row: list[str], width_above: int) -> bool:
    """Whether a quotation is one cell of `row`. `inside` has the cells that each of its lines would be if it is not."""
    two_dittos = not inside[0][0] and not inside[-1][-1] and any(len(line) > 1 for line in inside)
    if len(inside) == 1:
        return not (two_dittos and len(row) < width_above)
    # Between two marks in one column lie the end of one row and the start of another, and any whole rows.
    widest = max([len(inside[0]) + len(inside[-1]) - 1, *map(len, inside[1:-1])])
    cells = [cell for line in inside if line != [""] for cell in line]
    between = cells[inside[0] != [""] : len(cells) - (inside[-1] != [""])]
    values = sum(is_number(cell) or bool(re.fullmatch(MISSING, cell)) for cell in between)
    holds_row = widest >= max(len(row), 2) and 2 * values >= max(1, sum(map(is_number, row)))
    return not (two_dittos or holds_row)
