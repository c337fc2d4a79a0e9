"""A table of features, with a row for each slide or tile, in place of a folder of files."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histomark.cohorts.matching import listed_name
from histomark.cohorts.patients import PATIENT_COLUMNS
from histomark.cohorts.sheets import is_table
from histomark.cohorts.slide_lists import SLIDE_COLUMNS
from histomark.cohorts.tables import read_table
from histomark.cohorts.values import header_key
from histomark.encoders.features import FeatureSpec
from histomark.errors import InputError, some
from histomark.options.frames import LocalPath, as_table, frame_of
from histomark.runtime.fingerprints import fingerprint

_NOT_FEATURES = {header_key(name) for name in (*SLIDE_COLUMNS, *PATIENT_COLUMNS, "site", "mpp")}
_PLACE = re.compile(r"(.*[ _])?[xy]|fold|index", re.IGNORECASE)


@dataclass(frozen=True)
class TableRows:
    """One slide's rows (N, D) of a table. The `columns` are in the order of their names."""

    features: NDArray[np.float32]
    columns: tuple[str, ...]
    spec: FeatureSpec


class _RowsPath(LocalPath):
    """The path of no file, `table/slide`. It stands where a slide's feature file would."""

    rows: TableRows | None = None


def rows_of(path: Path) -> TableRows | None:
    """The rows that a path stands for, or None if it names a file."""
    return path.rows if isinstance(path, _RowsPath) else None


def is_feature_table(path: Path) -> bool:
    """Whether a path that was given for features is a table."""
    return not path.is_dir() and (is_table(path) or path.suffix.lower() == ".parquet")


def read_feature_table(path: Path) -> list[tuple[str, Path]]:
    """(slide, path) for each slide. Every named column is a feature, but for the identifiers."""
    table = read_table(_with_names(path), expect=SLIDE_COLUMNS)
    unnamed = [name for name in table.frame if re.fullmatch(r"column \d+", name)]
    key = table.find(*SLIDE_COLUMNS, *PATIENT_COLUMNS, *unnamed[:1]) or table.column(
        "slide", remedy="A table of features needs it, beside one column for each feature."
    )
    columns = sorted(c for c in table.frame if header_key(c) not in _NOT_FEATURES)
    columns = [name for name in columns if name not in unnamed]
    if not columns:
        raise InputError(f"{path} has no columns of features, only {some(table.frame.columns)}.")
    if key in unnamed and _counts_rows(table.frame[key]):
        raise InputError(
            f"The first column of {path} only numbers its rows. Call the column of slides `slide`."
        )
    if others := [c for c in columns if _PLACE.fullmatch(c) or _counts_rows(table.frame[c])]:
        raise InputError(
            f"{path} has the columns {some(others)}, which would be learnt as features. Remove "
            "them if they are coordinates, folds or row numbers, or else rename them."
        )
    if (nameless := table.frame[key] == "").any():
        raise table.refusal(nameless.idxmax(), key, "names no slide. Fill it in.")
    values = table.matrix(columns).astype(np.float32)
    for row, column in np.argwhere(~np.isfinite(values))[:1]:
        problem = "is no usable number. Fill it in, or remove that slide's row."
        raise table.refusal(table.frame.index[row], columns[column], problem)

    spec = FeatureSpec(tool="table", width=len(columns), revision=fingerprint(columns))
    names, files = table.frame[key].map(listed_name), []
    owners = table.frame[list(dict.fromkeys([key, table.find(*PATIENT_COLUMNS) or key]))]
    owned = names[owners.drop_duplicates().index]
    if len(shared := owned[owned.duplicated()].unique()):
        raise InputError(
            f"In {path}, different slides or patients share the names {some(shared)}. Give each "
            "slide a name of its own."
        )
    for name, rows in names.groupby(names.to_numpy()).indices.items():
        files.append((Path(name).name, own := _RowsPath(path, name)))
        own.rows = TableRows(values[rows], tuple(columns), spec)
    return sorted(files)


def _counts_rows(column: pd.Series) -> bool:
    numbers = ([str(n) for n in range(first, first + len(column))] for first in (0, 1))
    return len(column) > 4 and column.iloc[0] in ("0", "1") and column.tolist() in numbers


def _with_names(path: Path) -> Path:
    """The table to read. A DataFrame's features may be named by their numbers alone."""
    frame = frame_of(path)
    if path.suffix.lower() == ".parquet":
        try:
            frame = pd.read_parquet(path)
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read as Parquet ({error}).") from None
    return path if frame is None else as_table(frame.rename(columns=str))
