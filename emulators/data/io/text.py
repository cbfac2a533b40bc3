"""Text tables: decoding a file, and finding its separator and its header so that pandas can parse it."""

import gzip
import io
import re
from collections import Counter
from collections.abc import Collection
from functools import partial
from itertools import islice, pairwise, takewhile
from pathlib import Path

import pandas as pd

from emulators.data.io.quoting import UNMASKED, WHITESPACE, cells_of, masked
from emulators.data.io.table import MISSING, ROW_NAMES, TYPED, Table, is_number, thousands
from emulators.data.io.truncation import refuse_truncated
from emulators.data.names import folded
from emulators.errors import DataError

SEPARATORS = ("\t", ";", ",", "|", WHITESPACE)
LINES_EXAMINED = 200
YEARS = range(800, 3001)
_REMARK = r"(?m)^[ \t]*(#(?!\d|N/A|(DIV/0|VALUE|REF|NUM|NULL)!|NAME\?).*|```\w*)$"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
FORMULA = r"'*(?:[=@\t\r]|[-+](?![\d.]+$))"
"""The start of a cell that a spreadsheet would run. We write a quote before it, and take that off on reading."""

_Rows = list[list[str]]


def decode(raw: bytes) -> str:
    """The text of any file: UTF-16 or UTF-32 if a byte-order mark says so, else UTF-8, else Windows-1252 or Latin-1."""
    from charset_normalizer import from_bytes

    # The first encoding that fits wins. Judged by a sample of its letters, a lone ° or € would pick the wrong one.
    return str(from_bytes(raw, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False).best())


def read_text(path: Path) -> str:
    """The text of a file, which may be gzipped, with `\\n` at the end of each line."""
    text = decode(gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes())
    if "\0" in text:
        raise DataError(f"{path} is not a text table. Name NetCDF files .nc and Parquet files .parquet.")
    text = text.removesuffix("\x1a")  # Windows' `copy a+b` leaves this at the end.
    # Each copy of a large text takes as long as a fifth of its parsing.
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def parse_text(text: str, label: str, as_text: Collection[str], or_years: bool = False) -> Table:
    """The table in a text. Columns named in `as_text` are not converted. Nor are any, with decimal commas.

    With `or_years`, a row of years may stand in place of the column names.
    """
    separator, width = _separator("\n".join(_head(text)), label)
    text, has_masks, doubtful = masked(text, separator)
    if doubtful:
        raise DataError(
            f"A quotation mark on line {doubtful[0]} of {label} is closed on line {doubtful[1]}, which would make one "
            "cell of what look like rows. Remove the mark. If it is one cell, put it on one line."
        )
    head = _head(text)
    header = _header(head, separator, width)
    over_years = header is None and or_years
    if not (header := _years(head, separator, width) if over_years else header):
        raise DataError(f"{label} has no row of column names above its numbers. Add one.")
    start, names = header
    if _is_comment(head[start]):
        start += sum(1 for _ in takewhile(_is_comment, head[start + 1 :]))
    body = text[sum(len(line) + 1 for line in head[: start + 1]) :]
    if "#" in body or "```" in body:
        body = _without_remarks(body, start + 2, separator, width, label)
    refuse_truncated(body, label, partial(cells_of, separator=separator))
    rows = [cells_of(line, separator) for line in _head(body) if line.strip()]
    names = _with_row_names(names, rows, width, as_text, label)
    decimal_comma = _has_decimal_commas([cell for row in rows for cell in row if is_number(cell)], separator)
    try:
        frame = pd.read_csv(
            # A first row of our own fixes the width: pandas would turn extra cells into an index.
            io.BytesIO((separator.join(["0"] * len(names)) + "\n" * (start + 1) + body).encode()),
            sep=r"\s+" if separator == WHITESPACE else separator,
            header=None,
            dtype={i: str for i, name in enumerate(names) if decimal_comma or folded(name) in as_text},
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=separator != "\t",
            low_memory=False,
        ).iloc[1:]
    except pd.errors.ParserError as error:
        raise DataError(f"{label} is not a regular table. {str(error).split('error:')[-1].strip()}.") from error
    frame = frame.dropna(how="all").reset_index(drop=True)
    headed = names[: _last_heading(names) + 1]
    if has_masks:
        headed = [re.sub(r"\s*\n\s*", " ", name.translate(UNMASKED)).strip() for name in headed]
        names = [*headed, *names[len(headed) :]]
    if has_masks or '""""' in body:
        frame = frame.apply(_as_meant)
    cut_short = _short_lines(body, start + 2, headed, separator, label) if frame[len(headed) - 1].hasnans else {}
    if "'" in text:
        guard = re.compile(f"^'(?={FORMULA})")
        frame, names = frame.replace(guard, "", regex=True), [guard.sub("", name) for name in names]
    frame = frame.drop(columns=[i for i, name in enumerate(names) if not name and frame[i].isna().all()])
    frame.columns = [names[i] or (f"column {i + 1}" if i else ROW_NAMES) for i in frame.columns]
    return Table(frame, label, decimal_comma=decimal_comma, cut_short=cut_short, from_text=True, over_years=over_years)


def _head(text: str) -> list[str]:
    return [line[0] for line in islice(re.finditer(r"(?m)^.*", text), LINES_EXAMINED)]


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def _without_remarks(body: str, first: int, separator: str, width: int, label: str) -> str:
    """The rows, without lines of prose that start with `#`, or the fence of a block that was copied from a page.

    A row that starts with `#` may be data or may be commented out, and either guess could change a result.
    """

    def is_row(line: str) -> bool:
        cells = cells_of(rest := line.lstrip()[1:], separator)
        fits = len(cells) == width if separator == WHITESPACE else len(cells) >= max(2, width - 1)
        has_values = any(is_number(cell) or re.fullmatch(MISSING, cell) for cell in cells if cell.strip("-*"))
        return has_values and (fits or (len(cells) > 1 and not rest.startswith((" ", "#"))))

    def kept(line: re.Match[str]) -> str:
        if not is_row(line[0]):
            return ""
        if has_plain_rows:
            raise DataError(
                f"Line {first + body.count(chr(10), 0, line.start())} of {label} starts with #, which marks a comment "
                "only above the header. If the row is to be left out, delete it. If it is data, put its first cell "
                "in quotes, or take the # off."
            )
        return line[0]

    has_plain_rows = re.search(r"(?m)^[ \t]*[^#\s,;]", body) is not None
    return re.sub(_REMARK, kept, body)


def _as_meant(column: pd.Series) -> pd.Series:
    """With its quotation marks and line breaks back, and the words above each ditto mark in its place."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    cells = column.astype("string").str.translate(UNMASKED)
    ditto = (cells.str.strip() == '"').fillna(False)
    above = cells.fillna("").mask(ditto).ffill().fillna("")
    # A number is never made up from a mark that may be a slip.
    return cells.mask(ditto & (above != "") & ~above.str.strip().str.fullmatch(TYPED.pattern), above).astype(
        column.dtype
    )


def _short_lines(body: str, first: int, names: list[str], separator: str, label: str) -> dict[str, str]:
    """Each line with too few cells, which pandas pads in silence, and the last column that it reaches."""
    short = {
        f"Line {number} of {label}": names[len(cells) - 1]
        for number, line in enumerate(body.split("\n"), first)
        if any(cells := cells_of(line, separator)) and len(cells) < len(names)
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


def _separator(head: str, label: str) -> tuple[str, int]:
    """The separator that frees the most numbers, and the usual count of cells in a row."""
    if not head.strip():
        raise DataError(f"{label} is empty.")
    layouts = []
    for separator in SEPARATORS:
        lines = [line for line in masked(head, separator).text.split("\n") if line.strip()]
        if not (lines := [line for line in lines if not re.match(_REMARK, line)]):
            raise DataError(f"{label} is empty, but for comments.")
        rows = [cells_of(line, separator) for line in lines]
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


def _header(head: list[str], separator: str, width: int) -> tuple[int, list[str]] | None:
    """The line that holds the column names, below any title or comments, and those names."""
    found: list[tuple[int, list[str]]] = []
    for number, line in enumerate(head):
        comment = _is_comment(line)
        cells = cells_of(line.lstrip().lstrip("#") if comment else line, separator)
        filled = _filled(cells)
        is_row = any(map(is_number, cells)) and len(cells) >= width - 1 and 2 * filled > min(width, 4)
        if is_row and not comment and (found or not _is_heading(cells)):
            break
        if _is_heading(cells) and len(cells) >= width - 1 and (filled > 1 or width <= 2):
            found.append((number, cells))
    if not found:
        return None
    # numpy.savetxt writes its header as a comment, so a comment serves if nothing else does.
    plain = [entry for entry in found if not _is_comment(head[entry[0]])]
    choices = plain or sorted(found[:-3:-1], key=lambda entry: any(map(is_number, entry[1])))
    # A row of units, a rule, or a first run of NAs repeats itself, as a header does not.
    widest = min(width, max(_filled(cells) for _, cells in choices))
    choices = [entry for entry in choices if len(set(entry[1]) - {""}) == _filled(entry[1]) >= widest - 1] or choices
    if not plain:
        return choices[0]
    if separator == WHITESPACE:
        # A title split at its spaces can have any number of words, and stands above the header.
        return next((entry for entry in choices[::-1] if len(entry[1]) <= width), choices[-1])
    return max(choices, key=lambda entry: (_filled(entry[1]), not any(map(is_number, entry[1]))))


def _years(head: list[str], separator: str, width: int) -> tuple[int, list[str]] | None:
    """The first line of numbers and its cells, if those are rising years."""
    for number, line in enumerate(head):
        cells = cells_of(line.lstrip("# "), separator)
        if _filled(cells) >= max(2, width - 2) and all(is_number(cell) for cell in cells if cell):
            names = [cell and f"{pd.to_numeric(cell.replace(',', '.'), errors='coerce'):g}" for cell in cells]
            years = [float(name) for name in names if name]
            rising = all(year in YEARS for year in years) and all(a < b for a, b in pairwise(years))
            return (number, names) if rising else None
    return None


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
    return names and not (folded(heading) in keys and not counted and all(is_number(row[1]) for row in rows))
