"""One sheet of a workbook as tab-separated text, so that titles and blank rows are treated as in any other table."""

from pathlib import Path

import pandas as pd

from emulators.errors import DataError, listing, unknown

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")


def is_sheet(path: Path) -> bool:
    """A sheet is named as a file in a folder is: `runs.xlsx/wave 1`."""
    return any(one.suffix.lower() in WORKBOOKS and not one.is_dir() for one in (path, path.parent))


def sheet_text(path: Path) -> str:
    """Numbers keep all their digits, however the cells show them. `#REF!` stays, where pandas would leave a blank."""
    from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum

    def as_text(cell: object) -> str:
        if isinstance(cell, float) and cell.is_integer():
            return str(int(cell))
        return cell.value if isinstance(cell, CellError) else str(cell)

    book, name = (path.parent, path.name) if path.parent.is_file() else (path, None)
    try:
        with book.open("rb") as file, CalamineWorkbook.from_filelike(file) as opened:
            titles = [one.name for one in opened.sheets_metadata if one.typ == SheetTypeEnum.WorkSheet]
            found = [opened.get_sheet_by_name(one, load_merged_cells=False) for one in titles]
    except CalamineError as error:
        raise DataError(f"Cannot read {book} as a workbook: {error}.") from error
    sheets = {one.name: pd.DataFrame(one.to_python(preserve_errors=True), dtype=object) for one in found}
    filled = [title for title, cells in sheets.items() if cells.size]
    if name is None and len(filled) > 1:
        raise DataError(f"{book} has the sheets {listing(filled)}. Name one, as in {book / filled[0]}.")
    if name is not None and name not in sheets:
        raise DataError(f"{book}: {unknown('sheet', name, sheets)}")
    cells = sheets[name or next(iter(filled or sheets))].map(as_text).replace(r"[\t\r\n]+", " ", regex=True)
    return cells.loc[:, cells.ne("").any()].to_csv(sep="\t", header=False, index=False)
