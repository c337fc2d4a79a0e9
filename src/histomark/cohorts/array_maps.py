"""Read the laboratory's map of a tissue microarray: a spreadsheet's grid of patients."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from histomark.cohorts.sheets import Sheet, is_table, read_sheets
from histomark.errors import InputError, some
from histomark.options.frames import frame_of
from histomark.slides.microarray import ArrayMap, row_letters
from histomark.slides.sources import slide_name

MAX_SIDE = 200
_NO_CORE = {"", "-", "--", "–", "—", "x", "na", "n/a", "none", "empty", "blank", "gap"}


def read_maps(path: Path, slides: Sequence[str]) -> dict[str, ArrayMap]:
    """Each slide's map: the one in a file, or the sheet or the folder's file with its name."""
    if not path.is_dir():
        sheets = _sheets(path)
        return {slide: _grid(_sheet_of(slide, sheets, path), path) for slide in slides}
    files = [file for file in sorted(path.iterdir()) if is_table(file)]
    maps: dict[str, ArrayMap] = {}
    for slide in slides:
        own = [file for file in files if _names(file.stem, slide)]
        if len(own) != 1:
            raise InputError(
                f"{path} holds {len(own)} maps for the slide '{slide}'. Give it one, named "
                f"{slide}.csv or {slide}.xlsx."
            )
        maps |= read_maps(own[0], [slide])
    return maps


def _sheets(path: Path) -> list[Sheet]:
    frame = frame_of(path)
    if frame is not None and list(frame.columns) != list(range(frame.shape[1])):
        # pandas would have renamed a patient who has two cores in the first row.
        raise InputError("A map has no header. Read it with header=None and dtype=str.")
    if not (sheets := [sheet for sheet in read_sheets(path, set()) if sheet.rows]):
        raise InputError(f"The map {path} is empty. Give a grid with a patient in each cell.")
    return sheets


def _sheet_of(slide: str, sheets: list[Sheet], path: Path) -> Sheet:
    own = sheets if len(sheets) == 1 else [s for s in sheets if _names(s.name, slide)]
    if len(own) != 1:
        raise InputError(
            f"{path} has the sheets {some(sheet.name for sheet in sheets)}, so it is not clear "
            f"which is the map of '{slide}'. Give that sheet the slide's name."
        )
    return own[0]


def _names(text: str, slide: str) -> bool:
    return slide.casefold() in (text.strip().casefold(), slide_name(text.strip()).casefold())


def _grid(sheet: Sheet, path: Path) -> ArrayMap:
    """The sheet with its blank rows back in place, and without headings around it."""
    width = max(column + 1 for row in sheet.rows for column, cell in enumerate(row) if cell)
    if max(width, sheet.lines[-1]) > MAX_SIDE:
        raise InputError(
            f"{path} has {sheet.lines[-1]} rows and {width} columns, so it is no map of an array. "
            "Give a grid with one cell for each core, laid out as the cores are."
        )
    grid = np.full((sheet.lines[-1], width), "", object)
    for line, row in zip(sheet.lines, sheet.rows, strict=True):
        grid[line - 1, : len(row)] = row[:width]
    top, left = np.argwhere(grid != "").min(axis=0)
    if _counts(grid[top, left + 1 :]) and _counts(grid[top + 1 :, left]):
        grid = grid[top + 1 :, left + 1 :]
    grid[np.isin(np.char.lower(grid.astype(str)), list(_NO_CORE))] = ""
    if not (grid != "").any():
        raise InputError(f"The map {path} names no patient. Give a grid with one in each cell.")
    return grid


def _counts(cells: ArrayMap) -> bool:
    """Whether cells read 1, 2, 3 or A, B, C, as the headings of rows and columns do."""
    named = [cell.upper() for cell in cells if cell]
    numbers = [str(number + 1) for number in range(len(named))]
    return len(named) > 1 and named in (numbers, [*map(row_letters, range(len(named)))])
