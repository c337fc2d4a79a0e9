"""The one reader of users' tables. Every cell is text until a caller asks for numbers."""

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from histomark.cohorts.codes import CODE, disguised, extreme_code
from histomark.cohorts.layout import cut_table, find_header
from histomark.cohorts.sheets import HEAD_ROWS, read_sheets
from histomark.cohorts.values import (
    decimal_marks,
    groups_thousands,
    header_key,
    is_dash,
    is_missing,
    readings,
    split_unit,
    why_no_number,
)
from histomark.errors import InputError, some
from histomark.options.frames import DataFrame, as_table

# Any of these among numbers settles what a point means.
_TELLING = re.compile(r"(?m),|\d{4}|\d[eE]|\.\d*\.|^-?0?\.\d|\.\d{1,2}(?!\d)")
_PERCENT_NAME = re.compile(r"%|pct|perc|ki.?67", re.IGNORECASE)

Span = tuple[float, float]
ANY = (-math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class Table:
    """A user's table. `frame` holds stripped text, and its index is the file's line number."""

    path: Path
    frame: pd.DataFrame
    repeated: frozenset[str] = field(default_factory=frozenset)  # names of differing columns
    is_text: bool = False  # a workbook stores numbers apart from how it shows them

    def find(self, *names: str) -> str | None:
        """Give the column for the first of `names` that there is, in any letter case or spacing."""
        for name in names:
            matches = [name] if name in self.frame else self._by_key.get(header_key(name), [])
            if not matches:
                continue
            first = self.frame[matches[0]]
            if self.repeated.intersection(matches) or not all(
                first.equals(self.frame[other]) for other in matches[1:]
            ):
                raise InputError(
                    f"{self.path} has more than one column named {some(matches)}, and their "
                    "values differ. Rename or delete the one that is not meant."
                )
            return matches[0]
        return None

    def column(self, *names: str, remedy: str = "") -> str:
        """Do as `find`, but stop if there is no such column. `remedy` ends that message."""
        found = self.find(*names)
        if found is None:
            if len(self.frame.columns) == 1:
                remedy = f"Separate columns with commas, semicolons or tabs. {remedy}"
            raise InputError(
                f"{self.path} has no column '{names[0]}'. Its columns are "
                f"{some(self.frame.columns, 40)}. {remedy}".strip()
            )
        return found

    def text(self, column: str) -> pd.Series:
        """Give a column with NaN for each spelling of "no value". Not for identifiers."""
        cells = self.frame[self.column(column)]
        return cells.mask(cells.isin([cell for cell in cells.unique() if is_missing(cell)]))

    def numbers(
        self, column: str, lines: Sequence[int] | None = None, *, within: Span = ANY
    ) -> pd.Series:
        """Give a column, or only its `lines`, as floats with NaN for "no value".

        A unit that the cells share is dropped, so "20%" is 20. A bound, a date, a second unit or a
        code such as 999 is refused by its line. "1,234" is read only if other numbers show which
        mark is the decimal one. "1.234" is a decimal unless other numbers have decimal commas, or
        it stands among whole numbers. A code outside `within` is left for the caller to flag.
        """
        written = self.frame[self.column(column)]
        asked = written.index if lines is None else pd.Index(lines)
        values, problems = self._read(written, column)
        percent = bool(_PERCENT_NAME.search(column) or written.str.endswith("%").any())
        for value, problem in disguised(values.dropna().to_numpy(), percent=percent).items():
            if within[0] <= value <= within[1]:
                problems |= {cell: problem for cell in written[values == value] if "e0" not in cell}
        if problems and (wrong := written.loc[asked].isin(list(problems))).any():
            line = wrong.index[wrong].min()
            raise self.refusal(line, column, problems[written[line]])
        return values.loc[asked]

    def unit(self, column: str) -> str:
        """Give the commonest unit in a column's cells, or empty text."""
        cells = self.frame[self.column(column)]
        units = cells.map({cell: split_unit(cell)[1] for cell in cells.unique()})
        return str(min(units[units != ""].mode(), default=""))

    def refusal(self, line: int, column: str, problem: str) -> InputError:
        """The error for one cell. `problem` follows its value."""
        cell = self.frame.at[line, self.column(column)]
        return InputError(f"{self.path}, line {line}: '{cell}' in column '{column}' {problem}")

    def matrix(self, columns: Sequence[str]) -> NDArray[np.float64]:
        """Give many columns as floats (lines, columns), read as `numbers` reads one column."""
        values = self._matrix(columns)
        if (code := extreme_code(values)) is not None:
            row, place = np.argwhere(values == code)[0]
            if "e0" not in self.frame[columns[place]].iloc[row]:
                raise self.refusal(self.frame.index[row], columns[place], CODE)
        return values

    def _matrix(self, columns: Sequence[str]) -> NDArray[np.float64]:
        cells = self.frame.to_numpy()[:, self.frame.columns.get_indexer(columns)]
        flat = cells.ravel()
        text = "\n".join(flat)
        self._check_points(text)
        if "," not in text and "_" not in text:
            with contextlib.suppress(ValueError):
                if np.isfinite(
                    plain := np.array(pa.array(flat, pa.string()).cast(pa.float64()))
                ).all():
                    return plain.reshape(cells.shape)
        codes, distinct = pd.factorize(flat)
        values = np.full(len(distinct), math.nan)
        simple = np.isfinite(pd.to_numeric(distinct, errors="coerce"))
        marks, grouped = (
            decimal_marks(distinct[~simple]),
            any(map(groups_thousands, distinct[~simple])),
        )
        if "," in text or "," in marks:
            marks |= decimal_marks(distinct[simple])
        else:
            values[simple] = distinct[simple].astype(float)
        rows, places = np.divmod(np.unique(codes, return_index=True)[1], len(columns))
        lines = self.frame.index.to_numpy()[rows]
        for k in np.flatnonzero(np.isnan(values)):
            values[k], problem = _number(distinct[k], marks, grouped)
            if problem:
                raise self.refusal(lines[k], columns[places[k]], problem)
        return np.asarray(values[codes]).reshape(cells.shape)

    def _read(self, written: pd.Series, column: str) -> tuple[pd.Series, dict[str, str]]:
        """Give a column's numbers, and what is wrong with each cell that gives none."""
        text, place = "\n".join(written.to_numpy()), f", column '{column}'"
        if not self._decimal_comma and "_" not in text:
            with contextlib.suppress(ValueError):
                if np.isfinite(plain := written.astype(float)).all():
                    self._check_points(text, place)
                    return plain, {}
        parts = {cell: split_unit(cell) for cell in written.unique()}
        bare = [number for number, _ in parts.values()]
        self._check_points("\n".join(bare), place)
        marks, grouped = (
            decimal_marks(bare) or self._decimal_comma,
            any(map(groups_thousands, bare)),
        )
        read = {cell: _number(number, marks, grouped) for cell, (number, _) in parts.items()}
        values = {cell: value for cell, (value, _) in read.items()}
        problems = {cell: problem for cell, (_, problem) in read.items() if problem}
        if any(unit for _, unit in parts.values()):
            unit = self.unit(column)
            odd = f"is not in the unit of other cells ({unit}). Write all in one unit."
            problems |= dict.fromkeys(_in_other_units(parts, values, unit, column), odd)
        return written.map(values).astype(float), problems

    def _check_points(self, cells: str, place: str = "") -> None:
        """Refuse whole numbers among which every point could mark thousands. One cell a line."""
        if not self.is_text or _TELLING.search(cells):
            return
        doubtful = re.search(r"(?m)^-?[1-9]\d{0,2}\.\d{3}$", cells)
        if doubtful and re.search(r"(?m)^-?[1-9]\d*$", cells) and self._marks != {"."}:
            raise InputError(
                f"{self.path}{place}: the point in '{doubtful[0]}' could mean decimals or "
                "thousands. Write numbers with no thousands separator, or save the table as .xlsx."
            )

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        columns: dict[str, list[str]] = {}
        for name in self.frame.columns:
            columns.setdefault(header_key(name), []).append(name)
        return columns

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the table's first rows leave in no doubt."""
        return decimal_marks(set(self.frame.head(HEAD_ROWS).to_numpy().ravel()))

    @cached_property
    def _decimal_comma(self) -> set[str]:
        """If any column has decimal commas, give the marks in the table's first rows."""
        cells = set(self.frame.head(HEAD_ROWS).to_numpy().ravel())
        commas = decimal_marks(cell for cell in cells if "," in cell)
        return self._marks if "," in commas else set()


def _number(cell: str, marks: set[str], grouped: bool) -> tuple[float, str]:
    """Give a cell's number, or NaN and any problem."""
    found = readings(cell)
    if len(set(found.values())) == 1:
        return next(iter(found.values())), ""
    mark, *rivals = marks or {"."}
    # A typist may mix the marks, so the other one groups thousands only if a cell proves it.
    if found and not rivals and (mark in cell or grouped):
        return found[mark], ""
    if is_missing(cell) or is_dash(cell):
        return math.nan, ""
    if found:
        return math.nan, (
            f"could mean {min(found.values(), key=abs):g} or {max(found.values(), key=abs):g}. "
            "Write numbers with a decimal point and no thousands separator."
        )
    return math.nan, why_no_number(cell) or (
        "is not a number, in a column of numbers. Leave only the number, or an empty cell where "
        "there is none."
    )


def _in_other_units(
    parts: dict[str, tuple[str, str]], values: dict[str, float], unit: str, column: str
) -> list[str]:
    """The cells with another unit than `unit`, or with none where that leaves a doubt."""
    bare = [cell for cell, (_, own) in parts.items() if not own and abs(values[cell]) > 0]
    if unit == "%":  # a spreadsheet keeps 20% as 0.2
        sizes = [abs(values[cell]) for cell in bare]
        bare = [c for c in bare if abs(values[c]) < 1 or max(sizes) == 1]
    elif unit in re.split(r"[\s_()\[\],.]+", column.lower()):
        bare = []
    return [*bare, *(cell for cell, (_, own) in parts.items() if own not in ("", unit))]


def read_table(path: str | Path | DataFrame, *, expect: Sequence[str] = ()) -> Table:
    """Read a CSV, TSV, Excel or ODS table, as people save them, or a DataFrame.

    `expect` names columns that the table may have. They help to find its sheet and header row.
    """
    path = as_table(path)
    expected = {header_key(name) for name in expect if name}
    sheet, header = find_header(path, read_sheets(path, expected), expected)
    frame = cut_table(path, sheet, header, expected)
    cells = frame.to_numpy()
    kept: dict[str, int] = {}
    repeated = set()
    for position, title in enumerate(frame.columns):
        if not title and not any(cells[:, position]):
            continue
        name = " ".join(title.split()) or f"column {position + 1}"
        if name in kept:
            if np.array_equal(cells[:, kept[name]], cells[:, position]):
                continue
            repeated.add(name)
            name = f"{name} (column {position + 1})"
        kept[name] = position
    if len(kept) < len(frame.columns):
        frame = frame.iloc[:, list(kept.values())]
    frame.columns = list(kept)
    return Table(path, frame, frozenset(repeated), is_text=bool(sheet.separator))
