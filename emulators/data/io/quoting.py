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
    plain = re.compile(rf'(?:[^"]++|(?<=[^{gaps}\n ])"|"(?![{gaps}])(?:[^"\n]++|"")*+"(?![^\W_]))*+')
    quotation = re.compile(rf'"((?:[^"]++|"")*+)"(?= *(?:[{gaps}\n]|\Z))')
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
            inside = re.split(rf"[{gaps}\n]" + "+" * (separator == WHITESPACE), found[1])
            alone = not inside[0].strip()
            if "\n" not in found[1]:
                encloses = inside[-1].strip() != "" or len(row) >= len(cells_of(above, separator))
            elif alone and not inside[-1].strip() and len(inside) > found[1].count("\n") + 1:
                encloses = False
            elif not (encloses := not _holds_row(inside, found[1].count("\n"), row)) and not alone and len(row) > 1:
                doubtful = doubtful or (text.count("\n", 0, at) + 1, text.count("\n", 0, found.end()) + 1)
            if encloses:
                piece, start, breaks = found[0].replace("\n", _BREAK), found.end(), breaks + found[1].count("\n")
        parts.append(piece)
        before += piece


def _holds_row(inside: list[str], breaks: int, row: list[str]) -> bool:
    """Whether a quotation has the cells of a whole row in it, with values much as the row around it has."""
    values = sum(is_number(cell.strip()) or bool(re.fullmatch(MISSING, cell.strip())) for cell in inside[1:-1])
    return len(inside) - breaks >= max(len(row), 2) and 2 * values >= max(1, sum(map(is_number, row)))
