"""The cell table: one row for each cell, from pixels and label images, stored as Parquet."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import ConfigDict

from histomark.arrays import Floats
from histomark.cytology.finder import (
    CLASSES,
    LYMPHOCYTE,
    OTHER,
    TUMOUR,
    CellFinder,
    FoundCells,
    default_finder,
)
from histomark.cytology.membranes import FAINT_OD, measure_membranes
from histomark.cytology.shapes import (
    bounding_boxes,
    convex_areas,
    label_means,
    measure_shapes,
    trace_outlines,
)
from histomark.cytology.stains import (
    Stain,
    Stains,
    default_stains,
    optical_density,
    palest,
    unmix,
    unmix_all,
)
from histomark.errors import InputError
from histomark.runtime.files import atomic_path
from histomark.runtime.records import Record

FORMAT_VERSION = 1
CORNERS = {"cell": 16, "nucleus": 10}
"""The points kept of each outline."""
_BROWN_NUCLEUS = 1.2  # the least ratio of blue to red density; carbon has less


@dataclass(frozen=True)
class Cells:
    """Rows of a cell table, and their outlines as (n, corners, 2) microns, NaN where unknown."""

    table: pd.DataFrame
    outlines: Floats
    nuclei: Floats

    def select(self, rows: NDArray[Any]) -> "Cells":
        """The chosen rows."""
        table = self.table.iloc[rows].reset_index(drop=True)
        return Cells(table, self.outlines[rows], self.nuclei[rows])


def find_cells(
    pixels: NDArray[np.uint8],
    mpp: float,
    stain: Stain,
    *,
    stains: Stains | None = None,
    finder: CellFinder | None = None,
) -> Cells:
    """Find and measure the cells of one picture, in microns from its top left corner.

    Without `stains`, the picture's palest pixels stand in for glass.
    """
    finder = finder or default_finder(stain)
    zoom = mpp / finder.mpp
    method = cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR
    pixels = np.asarray(cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=method), np.uint8)
    if stains is None:
        stains = default_stains(stain, tuple(np.median(palest(pixels, finder.mpp), axis=0)))
    return measure_cells(
        pixels, finder.find(pixels, stains), finder.mpp, stain, stains, names=finder.classes
    )


def measure_cells(
    pixels: NDArray[np.uint8],
    found: FoundCells,
    mpp: float,
    stain: Stain,
    stains: Stains,
    *,
    faint_od: float = FAINT_OD,
    corner_um: tuple[float, float] = (0.0, 0.0),
    names: Sequence[str] = CLASSES,
) -> Cells:
    """Measure labelled cells on pixels of any size. Row i is the label i + 1.

    A cell lies at its nucleus's centre, or else at its own. Lymphocytes that were found as bare
    centres come last, and have no measures.
    """
    count = len(found.classes)
    cells, nuclei = (np.ascontiguousarray(image, np.int32) for image in (found.cells, found.nuclei))
    if not cells.shape == nuclei.shape == pixels.shape[:2]:
        raise ValueError(f"labels of {cells.shape} do not fit pixels of {pixels.shape[:2]}")
    if not 0 <= min(cells.min(), nuclei.min()) <= max(cells.max(), nuclei.max()) <= count:
        raise ValueError(f"labels must lie between 0 and the number of classes, {count}")
    columns: dict[str, Any] = {}
    centres, outlines = [], []
    for part, labels in (("cell", cells), ("nucleus", nuclei)):
        shapes, boxes = measure_shapes(labels, count), bounding_boxes(labels, count)
        columns |= {
            f"{part}_area_um2": shapes.area * mpp**2,
            f"{part}_perimeter_um": shapes.perimeter * mpp,
            f"{part}_major_axis_um": shapes.major_axis * mpp,
            f"{part}_minor_axis_um": shapes.minor_axis * mpp,
            f"{part}_eccentricity": shapes.eccentricity,
            f"{part}_circularity": shapes.circularity,
            f"{part}_solidity": shapes.area / convex_areas(labels, boxes),
        }
        centres.append(shapes.centres)
        outlines.append(trace_outlines(labels, boxes, CORNERS[part]) * mpp + corner_um)

    if stain == "he":
        haematoxylin, second = unmix(pixels, stains)
    else:
        haematoxylin, second, unchecked = unmix_all(pixels, stains, mpp)
    mean, spread = label_means(nuclei, count, haematoxylin)
    columns |= {"nucleus_haematoxylin_od": mean, "nucleus_haematoxylin_sd": spread}
    if stain == "he":
        cytoplasm = cells * (nuclei == 0)
        columns["nucleus_eosin_od"] = label_means(nuclei, count, second)[0]
        columns["cytoplasm_haematoxylin_od"] = label_means(cytoplasm, count, haematoxylin)[0]
        columns["cytoplasm_eosin_od"] = label_means(cytoplasm, count, second)[0]
    else:
        # DAB over haematoxylin is greyish pixel by pixel, so a nucleus's hue is judged whole.
        red, _, blue = cv2.split(optical_density(pixels, stains.white))
        red, blue, brown, plain = (
            label_means(nuclei, count, each)[0] for each in (red, blue, second, unchecked)
        )
        columns["nucleus_od"] = np.where(blue > _BROWN_NUCLEUS * red, np.fmax(plain, brown), brown)
        columns |= measure_membranes(cells, nuclei, count, second, mpp, faint_od, unchecked)

    for name, values in found.measured.items():
        columns[name] = np.where(np.isnan(values), columns[name], values)
    classes, bare = _with_lymphocytes(found)
    xy = np.concatenate([np.where(np.isnan(centres[1]), *centres), bare])
    located = {
        "x_um": xy[:, 0] * mpp + corner_um[0],
        "y_um": xy[:, 1] * mpp + corner_um[1],
        "cell_class": np.array(names, object)[classes],
    }
    if found.epithelium is not None:
        located["in_epithelium"] = _at(found.epithelium, xy)

    def padded(values: Floats) -> Floats:
        return np.concatenate([values, np.full((len(bare), *values.shape[1:]), np.nan)])

    measures = {name: padded(values).astype(np.float32) for name, values in columns.items()}
    return Cells(pd.DataFrame(located | measures), padded(outlines[0]), padded(outlines[1]))


def _with_lymphocytes(found: FoundCells) -> tuple[NDArray[Any], Floats]:
    """The class of each row, and the lymphocyte centres that need a row of their own."""
    if found.lymphocytes is None:
        return found.classes, np.empty((0, 2))
    classes = np.where(found.classes == TUMOUR, TUMOUR, OTHER)
    hosts, first = np.unique(_at(found.cells, found.lymphocytes), return_index=True)
    free = np.append(TUMOUR, classes)[hosts] == OTHER
    classes[hosts[free] - 1] = LYMPHOCYTE
    bare = np.delete(found.lymphocytes, first[free], axis=0)
    return np.append(classes, np.full(len(bare), LYMPHOCYTE)), bare


def _at(image: NDArray[Any], points: Floats) -> NDArray[Any]:
    x, y = np.nan_to_num(points).astype(int).clip(0, np.array(image.shape[::-1]) - 1).T
    return image[y, x]


def write_cells(
    table_path: Path, outline_path: Path, batches: Iterable[Cells], about: dict[str, Any]
) -> None:
    """Stream one or more batches to the two files. `about` is kept in their metadata."""
    metadata = {"histomark": json.dumps({"format_version": FORMAT_VERSION} | about)}
    with ExitStack() as stack:
        paths = [stack.enter_context(atomic_path(path)) for path in (table_path, outline_path)]
        writers: list[pq.ParquetWriter] = []
        for batch in batches:
            text = {"cell_class": pa.array(batch.table["cell_class"], pa.string())}
            rows = pa.table({name: batch.table[name].to_numpy() for name in batch.table} | text)
            shapes = pa.table({"cell": _lists(batch.outlines), "nucleus": _lists(batch.nuclei)})
            parts = [part.replace_schema_metadata(metadata) for part in (rows, shapes)]
            writers = writers or [
                stack.enter_context(pq.ParquetWriter(path, part.schema, use_dictionary=list(text)))
                for path, part in zip(paths, parts, strict=True)
            ]
            for writer, part in zip(writers, parts, strict=True):
                writer.write_table(part)


def add_column(path: Path, name: str, values: Any) -> None:
    """Give a stored cell table one more column."""
    table = pq.read_table(path).append_column(name, pa.array(np.asarray(values)))
    with atomic_path(path) as partial:
        pq.write_table(table, partial, use_dictionary=["cell_class"])


def read_cells(path: str | Path, columns: Iterable[str] | None = None) -> pd.DataFrame:
    """A stored cell table, or those of `columns` that it has. Its `attrs` say how it was made."""
    try:
        schema = pq.read_schema(path)
        about = json.loads((schema.metadata or {})[b"histomark"])
    except (OSError, KeyError, ValueError) as error:
        raise InputError(f"{path} is not a cell table. Make it with `histomark cells`.") from error
    Record.parse(about, Path(path))
    names = None if columns is None else [name for name in columns if name in schema.names]
    table = pq.read_table(path, columns=names).to_pandas()
    pa.default_memory_pool().release_unused()
    table.attrs = about
    return table


def stream_cells(table: pd.DataFrame, outline_path: Path) -> Iterator[Cells]:
    """A stored table's rows with their outlines, a batch at a time."""
    done = 0
    with pq.ParquetFile(outline_path) as file:
        for batch in file.iter_batches(16_384):
            cell, nucleus = (
                batch[part].flatten().to_numpy().reshape(-1, corners, 2).astype(float)
                for part, corners in CORNERS.items()
            )
            yield Cells(table.iloc[done : done + len(batch)], cell, nucleus)
            done += len(batch)


def _lists(outlines: Floats) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(
        outlines.astype(np.float32).ravel(), 2 * outlines.shape[1]
    )


class SlideCells(Record):
    """`records/<slide>.json`: how a slide's cells were found, and how many."""

    model_config = ConfigDict(frozen=False)

    stain: Stain
    cells_from: str
    mpp: float | None
    origin: tuple[int, int]
    stains: Stains | None = None
    white_source: str | None = None
    flags: list[str] = []
    tiles: int = 0
    cells: int | None = None
    cells_per_mm2: int | None = None
    epithelium_mm2: float | None = None
    stroma_mm2: float | None = None
    outlined: bool = False

    @property
    def about(self) -> dict[str, Any]:
        """What the cell table's own metadata keeps."""
        kept = {"stain", "cells_from", "mpp", "origin"}
        return self.model_dump(include=kept | {"stains", "white_source"} if self.stains else kept)
