"""Text tables: decoding a file, and finding its separator and its header so that pandas can parse it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from itertools import islice

import pandas as pd

from emulators.data.io.table import ROW_NAMES, Table, is_number, thousands
from emulators.errors import DataError

WHITESPACE = " "
SEPARATORS = ("\t", ";", ",", "|", WHITESPACE)
LINES_EXAMINED = 200
_COMMENT = r"(?m)^[ \t]*#(?!\d|N/A|(DIV/0|VALUE|REF|NUM|NULL)!|NAME\?).*$"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
FORMULA = r"'*(?:[=@\t\r]|[-+](?![\d.]+$))"
"""The start of a cell that a spreadsheet would run. We write a quote before it, and take that off on reading."""

_Rows = list[list[str]]


def decode(raw: bytes) -> str:
    """The text of any file: UTF-16 or UTF-32 if a byte-order mark says so, else UTF-8, else Windows-1252 or Latin-1."""
    from charset_normalizer import from_bytes

    # The first encoding that fits wins. Judged by a sample of its letters, a lone ° or € would pick the wrong one.
    return str(from_bytes(raw, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False).best())


def parse_text(text: str, label: str, as_text: Collection[str]) -> Table:
    """The table in a text. Columns named in `as_text` are not converted. Nor are any, with decimal commas."""
    # Each copy of a large text takes as long as a fifth of its parsing.
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    head = [line[0] for line in islice(re.finditer(r"(?m)^.*", text), LINES_EXAMINED)]
    separator, width = _separator(head, label)
    start, names = _header(head, separator, width, label)
    rows = [_cells(line, separator) for line in head[start + 1 :] if line.strip()]
    names = _with_row_names(names, rows, width, as_text, label)
    decimal_comma = _has_decimal_commas([cell for row in rows for cell in row if is_number(cell)], separator)
    body = text[sum(len(line) + 1 for line in head[: start + 1]) :]
    if "#" in body:
        body = re.sub(_COMMENT, "", body)
    try:
        frame = pd.read_csv(
            # A first row of our own fixes the width: pandas would turn extra cells into an index.
            io.BytesIO((separator.join(["0"] * len(names)) + "\n" * (start + 1) + body).encode()),
            sep=r"\s+" if separator == WHITESPACE else separator,
            header=None,
            dtype={i: str for i, name in enumerate(names) if decimal_comma or name.casefold() in as_text},
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=separator != "\t",
            low_memory=False,
        ).iloc[1:]
    except pd.errors.ParserError as error:
        raise DataError(f"{label} is not a regular table. {str(error).split('error:')[-1].strip()}.") from error
    frame = frame.dropna(how="all").reset_index(drop=True)
    headed = names[: _last_heading(names) + 1]
    cut_short = _short_lines(body, start + 2, headed, separator, label) if frame[len(headed) - 1].hasnans else {}
    if "'" in text:
        guard = re.compile(f"^'(?={FORMULA})")
        frame, names = frame.replace(guard, "", regex=True), [guard.sub("", name) for name in names]
    frame = frame.drop(columns=[i for i, name in enumerate(names) if not name and frame[i].isna().all()])
    frame.columns = [names[i] or (f"column {i + 1}" if i else ROW_NAMES) for i in frame.columns]
    return Table(frame, label, decimal_comma=decimal_comma, cut_short=cut_short, from_text=True)


def _short_lines(body: str, first: int, names: list[str], separator: str, label: str) -> dict[str, str]:
    """Each line with too few cells, which pandas pads in silence, and the last column that it reaches."""
    short = {
        f"Line {number} of {label}": names[len(cells) - 1]
        for number, line in enumerate(body.split("\n"), first)
        if any(cells := _cells(line, separator)) and len(cells) < len(names)
    }
    if short and separator == WHITESPACE:
        raise DataError(
            f"{next(iter(short))} has fewer than {len(names)} values, and spaces do not show which is missing. "
            "Write NA in its place."
        )
    return short


def _has_decimal_commas(numbers: list[str], separator: str) -> bool:
    """`1,500` alone shows nothing, except between semicolons in a file that has no decimal points."""

    def marks_decimals(mark: str) -> bool:
        return any(mark in cell and not re.fullmatch(thousands(mark), cell) for cell in numbers)

    return marks_decimals(",") or (separator == ";" and not marks_decimals(".") and "," in "".join(numbers))


def _cells(line: str, separator: str) -> list[str]:
    if separator == WHITESPACE:
        line = " ".join(line.split())
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _separator(head: list[str], label: str) -> tuple[str, int]:
    """The separator that frees the most numbers, and the usual count of cells in a row."""
    lines = [line for line in head if line.strip() and not line.lstrip().startswith("#")]
    if not lines:
        raise DataError(f"{label} is empty.")
    layouts = []
    for separator in SEPARATORS:
        rows = [_cells(line, separator) for line in lines]
        numeric = [row for row in rows if any(map(is_number, row))]
        # Decimal commas split rows more than they split any heading.
        widest_heading = max((len(row) for row in rows[:20] if _is_heading(row)), default=0)
        widths = Counter(map(len, numeric or rows))
        width = max(widths, key=lambda w: (widths[w], w))
        fits = width > 1 and widest_heading >= max(2, width - 1)
        numbers = sum(is_number(cell) for row in numeric for cell in row)
        explicit = separator != WHITESPACE and sum(len(row) > 1 for row in rows) >= 0.8 * len(rows)
        layouts.append(((fits and explicit, fits, numbers), separator, width))
    _, separator, width = max(layouts, key=lambda layout: layout[0])
    return separator, width


def _is_heading(cells: list[str]) -> bool:
    """Whether the cells start with a word. Later headings may be numbers, such as years."""
    return not is_number(next(filter(None, cells), "0"))


def _header(head: list[str], separator: str, width: int, label: str) -> tuple[int, list[str]]:
    """The line that holds the column names, below any title or comments, and those names."""
    found: list[tuple[int, list[str]]] = []
    for number, line in enumerate(head):
        comment = line.lstrip().startswith("#")
        cells = _cells(line.lstrip().lstrip("#") if comment else line, separator)
        filled = _filled(cells)
        is_row = any(map(is_number, cells)) and len(cells) >= width - 1 and 2 * filled > min(width, 4)
        if is_row and not comment and (found or not _is_heading(cells)):
            break
        if _is_heading(cells) and len(cells) >= width - 1 and (filled > 1 or width <= 2):
            found.append((number, cells))
    if not found:
        raise DataError(f"{label} has no row of column names above its numbers. Add one.")
    # numpy.savetxt writes its header as a comment, so a comment serves if nothing else does.
    plain = [entry for entry in found if not head[entry[0]].lstrip().startswith("#")]
    choices = plain or found[-2:][::-1]
    # A row of units, a rule, or a first run of NAs repeats itself, as a header does not.
    widest = min(width, max(_filled(cells) for _, cells in choices))
    choices = [entry for entry in choices if len(set(entry[1]) - {""}) == _filled(entry[1]) >= widest - 1] or choices
    if not plain:
        return choices[0]
    if separator == WHITESPACE:
        # A title split at its spaces can have any number of words, and stands above the header.
        return next((entry for entry in choices[::-1] if len(entry[1]) <= width), choices[-1])
    return max(choices, key=lambda entry: (_filled(entry[1]), not any(map(is_number, entry[1]))))


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _last_heading(names: list[str]) -> int:
    return max(i for i, name in enumerate(names) if name)


def _with_row_names(names: list[str], rows: _Rows, width: int, keys: Collection[str], label: str) -> list[str]:
    """The header, with an empty name for a cell that it lacks: after a trailing separator, or over R's row names."""
    if len(names) == width - 1:
        full = [row for row in rows if len(row) == width]
        if not any(row[-1] for row in full):
            names = [*names, ""]
        elif _has_row_names(names[0], full, keys):
            return ["", *names]
        else:
            raise DataError(f"The header of {label} has {len(names)} names, but its rows have {width} values.")
    # A spreadsheet pads the header of R's table on the right, which leaves each name over the wrong column.
    extra = _last_heading(names) + 1
    longer = [row for row in rows if len(row) > extra]
    numbered = names[0] and not names[-1] and all(is_number(row[extra]) or row[extra] == "NA" for row in longer)
    if longer and numbered and _has_row_names(names[0], longer, keys):
        raise DataError(
            f"The last column of {label} has numbers but no name, and the first, under {names[0]!r}, may be row names. "
            "If it is, move the headings one to the right. If not, name the last column."
        )
    return names


def _has_row_names(heading: str, rows: _Rows, keys: Collection[str]) -> bool:
    """Whether the rows start with distinct names, and a shift would put no key's heading over measurements."""
    firsts = [row[0] for row in rows]
    names = all(cell.isdigit() or not is_number(cell) for cell in firsts) and len(set(firsts)) == len(firsts)
    counted = all(row[0].isdigit() and row[1].isdigit() for row in rows)
    return names and not (heading.casefold() in keys and not counted and all(is_number(row[1]) for row in rows))
