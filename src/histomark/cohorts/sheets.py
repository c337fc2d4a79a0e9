"""From a table to rows of text cells: delimited text, a workbook's sheets, or a DataFrame."""

import csv
import datetime
import gzip
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from histomark.cohorts.values import header_key
from histomark.errors import InputError
from histomark.options.frames import frame_of
from histomark.runtime.files import unguard
from histomark.runtime.fingerprints import file_digest, fingerprint
from histomark.runtime.text import decode_text

MAX_BYTES = 500_000_000  # after unpacking
MAX_CELLS = 40_000_000
MAX_ROWS = 2_000_000
MAX_COLUMNS = 100_000
HEAD_ROWS = 100  # the header is looked for among this many rows that are not empty

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".maf")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SEPARATORS = "\t;,|"  # a tie goes to the earlier one, since commas are common inside cells
# What Markdown puts around a pasted table, and under its header.
_MARKDOWN = re.compile(r"\s*((```|~~~)[\w` ]*[,;\t]*|\|?( *:?-{3,}:? *\|)+( *:?-{3,}:?)?)\s*")
_GUARD = re.compile(r"'\W")  # as in '=1+1, and not in a MAF file's many 3'UTR
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff]")


@dataclass(frozen=True)
class Sheet:
    """The rows that are not empty, each with its line number. A workbook has no separator."""

    name: str
    rows: list[list[str]]
    lines: list[int]
    separator: str = ""


def is_table(path: Path) -> bool:
    """Say whether a file is named like a table, or the path stands for a DataFrame."""
    name = path.name.lower().removesuffix(".gz")
    return frame_of(path) is not None or name.endswith(TEXT_SUFFIXES + WORKBOOK_SUFFIXES)


def table_digest(path: Path) -> str:
    """A digest of a table's content, whether it is a file or a DataFrame."""
    frame = frame_of(path)
    return file_digest(path) if frame is None else fingerprint(_frame_sheet(path, frame).rows)


def read_sheets(path: Path, expected: set[str]) -> list[Sheet]:
    """Read a text file, or a workbook's visible sheets. `expected` holds header keys."""
    if (frame := frame_of(path)) is not None:
        return [_frame_sheet(path, frame)]
    try:
        if not path.is_dir():
            _check_limit(path, path.stat().st_size, MAX_BYTES, "bytes")
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        _check_limit(path, len(content), MAX_BYTES, "bytes")
        if content.startswith(_WORKBOOK_SIGNATURES):
            return list(_workbook_sheets(path, content))
        return [_text_sheet(path, content, expected)]
    except FileNotFoundError:
        raise InputError(f"The table {path} does not exist. Check its path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Give a CSV, TSV or Excel file.") from None
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, CalamineError) as error:
        raise InputError(
            f"{path} cannot be read as a table ({error}). Check that the file is complete and "
            "has no password, or copy the table alone into a new CSV UTF-8 or .xlsx file."
        ) from None


def _text_sheet(path: Path, content: bytes, expected: set[str]) -> Sheet:
    try:
        text = decode_text(content)
    except ValueError as error:
        raise InputError(
            f"{path} {error}. In a spreadsheet, save it as 'CSV UTF-8' or as .xlsx."
        ) from None
    _check_limit(path, max(text.count("\n"), text.count("\r")), MAX_ROWS, "rows")
    stated = re.match(r'"?sep=([^\r\n"])"?[,;\t]*(?=[\r\n])', text, re.IGNORECASE)
    text = text[stated.end() :] if stated else text
    separator = stated[1] if stated else _separator(text, expected)
    _check_limit(path, text.count(separator), MAX_CELLS, "cells")

    reader = csv.reader(_lines(text), delimiter=separator, skipinitialspace=True, strict=True)
    rows, lines, line, width = [], [], 1, 0
    try:
        for cells in reader:
            _check_limit(path, len(cells), MAX_COLUMNS, "columns")
            if any(row := _clean_row(cells)) and not _MARKDOWN.fullmatch(separator.join(row[:200])):
                rows.append(row)
                lines.append(line)
                width = max(width, len(row))
                _check_limit(path, len(rows) * width, MAX_CELLS, "cells")
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a cell is too long, or has a quotation mark that does not "
            f"close at its end ({error}). Correct the cell, or save the table from a spreadsheet."
        ) from None
    return Sheet("", rows, lines, separator)


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r"[^\r\n]+(?:\r*\n|\r)?|\r*\n|\r", text))


def _separator(text: str, expected: set[str]) -> str:
    """Choose the separator that shows the expected columns and splits the rows most evenly."""
    head = list(islice((line for line in _lines(text[:2_000_000]) if line.strip()), HEAD_ROWS))

    def merit(separator: str) -> tuple[int, int]:
        # Quoted text may hold any separator.
        rows = [re.sub(r'"[^"]*"', _unquoted, line).split(separator) for line in head]
        split = [row for row in rows if len(row) > 1]
        named = max((len(expected & set(map(header_key, row[:50]))) for row in split), default=0)
        widths = Counter(len(row) for row in split if not row[0].startswith("#"))
        if not named and 2 * widths.total() <= sum(not line.startswith("#") for line in head):
            return 0, 0
        return named, widths.total() + max(widths.values(), default=0)

    merits = {separator: merit(separator) for separator in _SEPARATORS}
    best = max(merits, key=merits.__getitem__)
    return best if any(merits[best]) else ","


def _unquoted(quoted: re.Match[str]) -> str:
    return re.sub(f'["{_SEPARATORS}]', " ", quoted[0])


def _clean_row(cells: list[str]) -> list[str]:
    # Most rows need only stripping, which is many times faster.
    joined = "".join(cells)
    plain = joined.isascii() and '="' not in joined and not _GUARD.search(joined)
    return list(map(str.strip if plain else _clean, cells))


def _clean(cell: str) -> str:
    cell = _INVISIBLE.sub("", cell).strip()
    # Exports write ="007" to stop a spreadsheet from dropping the zeros.
    kept_as_text = re.fullmatch(r'="([^"]*)"', cell)
    return (kept_as_text[1] if kept_as_text else unguard(cell)).strip()


def _workbook_sheets(path: Path, content: bytes) -> Iterator[Sheet]:
    if content.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
            _check_limit(path, unpacked, MAX_BYTES, "bytes")
    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    # The library cannot list the merged cells of an ODS file.
    merges = b"opendocument.spreadsheet" not in content[:200] and path.suffix.lower() != ".ods"
    cells = 0
    for about in book.sheets_metadata:
        if about.typ != SheetTypeEnum.WorkSheet or about.visible != SheetVisibleEnum.Visible:
            continue
        sheet = book.get_sheet_by_name(about.name, load_merged_cells=merges)
        if sheet.end is None:
            continue
        cells += (sheet.end[0] + 1) * (sheet.end[1] + 1)
        _check_limit(path, cells, MAX_CELLS, "cells")
        grid = [list(map(_cell_text, row)) for row in sheet.to_python(skip_empty_area=False)]
        # A cell merged downwards, such as a patient beside three slides, belongs to each row.
        for (top, left), (bottom, right) in (merges and sheet.merged_cell_ranges) or ():
            if left == right and top < len(grid) and left < len(grid[top]):
                for row in grid[top + 1 : bottom + 1]:
                    row[left] = grid[top][left]
        lines = [line for line, row in enumerate(grid, start=1) if any(row)]
        yield Sheet(about.name, [grid[line - 1] for line in lines], lines)


def _frame_sheet(path: Path, frame: pd.DataFrame) -> Sheet:
    """The rows of the CSV file that a DataFrame would give, less an index that only counts rows."""
    if frame.columns.nlevels > 1:
        raise InputError(f"{path} has columns on several levels. Give each column one name.")
    index = frame.index
    counts_rows = index.names == [None] and pd.api.types.is_integer_dtype(index)
    levels = [] if counts_rows else map(index.get_level_values, range(index.nlevels))
    columns = [*levels, *(column for _, column in frame.items())]
    grid = [list(row) for row in zip(*map(_frame_cells, columns), strict=True)]
    if list(frame.columns) != list(range(frame.shape[1])):  # as from a file with no header
        names = ("" if column.name is None else str(column.name) for column in columns)
        grid.insert(0, [_clean(re.sub(r"^Unnamed: \d+$", "", name)) for name in names])
    lines = [line for line, row in enumerate(grid, start=1) if any(row)]
    return Sheet("", [grid[line - 1] for line in lines], lines)


def _frame_cells(column: pd.Series | pd.Index) -> list[str]:
    """One blank makes floats of a column of whole numbers, and patient 7 must not become 7.0."""

    def text(cell: Any) -> str:
        if isinstance(cell, float | np.floating):
            return str(cell).removesuffix(".0")
        return _cell_text(cell) if isinstance(cell, datetime.datetime) else _clean(str(cell))

    cells = zip(column.array, column.isna(), strict=True)
    return ["" if blank else text(cell) for cell, blank in cells]


def _cell_text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else f"{cell:.15g}"
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return _clean(str(cell))


def _check_limit(path: Path, amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise InputError(
            f"{path} is over the limit of {limit:,} {unit} for a table. "
            "Save a copy with only the rows and columns that you need."
        )
