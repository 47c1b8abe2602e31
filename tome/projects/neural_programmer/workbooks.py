"""Reading of an Excel worksheet as rows of text."""

import datetime
import io
import warnings
from typing import Any, BinaryIO

from tome.errors import TomeError
from tome.io.delimited import Row
from tome.io.text import MAX_TEXT_BYTES

MAX_WORKBOOK_CELLS = 1_000_000  # openpyxl keeps an object for each


def read_sheet_rows(stream: BinaryIO, file_name: str, sheet_name: str | None) -> list[Row]:
    """Reads the sheet `sheet_name`, or the only visible one with cells. A vertically merged cell is repeated."""
    import openpyxl

    content = io.BytesIO(stream.read(MAX_TEXT_BYTES))
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not used
            formulas = _find_formulas(openpyxl.load_workbook(content, read_only=True), file_name)
            workbook = openpyxl.load_workbook(content, data_only=True)
    except TomeError:
        raise
    except Exception as error:  # openpyxl propagates the errors of its ZIP and XML parsers
        raise TomeError(f"{file_name} is not a valid .xlsx file, or it is encrypted: {error}.") from None
    names = [sheet_name] if sheet_name else [name for name in formulas if workbook[name].sheet_state == "visible"]
    if len(names) != 1 or names[0] not in formulas:
        raise TomeError(f"{file_name} has the non-empty sheets {[*formulas]}; select one as {file_name}#SHEET.")
    sheet = workbook[names[0]]
    for coordinate in formulas[sheet.title]:
        if sheet[coordinate].value is None and sheet[coordinate].data_type == "n":  # "str" for an empty result
            raise TomeError(
                f"{file_name}, cell {coordinate}: the formula has no stored result; save the file in Excel."
            )
    if sheet.max_row * sheet.max_column > 5 * MAX_WORKBOOK_CELLS:
        raise TomeError(f"{file_name}: the range {sheet.dimensions} has over {5 * MAX_WORKBOOK_CELLS:,} cells.")
    rows = [list(map(_format_cell, cells)) for cells in sheet.iter_rows()]
    for merged in sheet.merged_cells.ranges:
        for cells in rows[merged.min_row : merged.max_row]:
            cells[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    return [(f"{file_name}, row {number}", cells) for number, cells in enumerate(rows, start=1)]


def _find_formulas(workbook: Any, file_name: str) -> dict[str, list[str]]:
    """Returns the coordinates of the formulas in each non-empty sheet, and enforces `MAX_WORKBOOK_CELLS`."""
    formulas, cell_count = dict[str, list[str]](), 0
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some writers store a wrong range
        for cells in sheet.iter_rows():
            if (cell_count := cell_count + len(cells)) > MAX_WORKBOOK_CELLS:
                raise TomeError(f"{file_name} has over {MAX_WORKBOOK_CELLS:,} cells; export the sheet as CSV.")
            if any(cell.value is not None for cell in cells):
                formulas.setdefault(sheet.title, []).extend(cell.coordinate for cell in cells if cell.data_type == "f")
    return formulas


def _format_cell(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return f"{100 * value:.13g}%" if cell.number_format.endswith("%") else f"{value:.15g}"
        case datetime.datetime():
            return value.isoformat(" ", "seconds").removesuffix(" 00:00:00")
        case datetime.timedelta():
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value).strip()
