"""Write cells as GeoJSON that QuPath opens over their slide, quickly enough for millions."""

import gzip
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from histomark.arrays import Floats, Ints
from histomark.cytology.table import Cells
from histomark.errors import SlideError
from histomark.runtime.files import atomic_path
from histomark.runtime.fingerprints import fingerprint
from histomark.slides.frames import Origin, um_to_level0
from histomark.slides.shapes import Annotation

CLASS_NAMES = {"tumour": "Tumor", "lymphocyte": "Immune cells", "other": "Other"}
COLOURS = {
    "Tumor": (200, 0, 0),
    "Tumor: Negative": (0, 114, 178),
    "Tumor: 1+": (240, 200, 0),
    "Tumor: 2+": (204, 60, 200),
    "Tumor: 3+": (255, 20, 20),
    "Immune cells": (0, 158, 115),
    "Other": (140, 140, 140),
}
# Each column that goes along, its name in QuPath, and its divisor.
MEASUREMENTS = {
    "membrane_od": ("Membrane: DAB OD mean", 100),
    "cytoplasm_od": ("Cytoplasm: DAB OD mean", 100),
    "completeness": ("Membrane: completeness", 1),
    "stained_membrane_od": ("Membrane: stained part", 100),
    "membrane_band_od": ("Membrane: with shared walls", 100),
    "nucleus_od": ("Nucleus: DAB OD mean", 100),
}
_CHECK = "histomark: check"
"""Its last six digits follow the outline and the settings, and its first the grade."""
_GRADE_STEP = 10**6
_EFFORT = 4


def class_names(cells: Cells) -> list[str]:
    """QuPath's class for each cell. A tumour cell's `grade`, if it has one, is part of it."""
    grades = cells.table["grade"] if "grade" in cells.table else [""] * len(cells.table)
    return [
        CLASS_NAMES[kind] + (f": {grade}" if grade else "")
        for kind, grade in zip(cells.table["cell_class"], grades, strict=True)
    ]


def write_cell_geojson(
    path: Path, batches: Iterable[Cells], mpp: float, origin: Origin, settings: str = ""
) -> None:
    """Stream cells to a gzipped FeatureCollection, in QuPath's frame and units."""
    with (
        atomic_path(path) as partial,
        partial.open("wb") as raw,
        gzip.GzipFile("", "wb", _EFFORT, raw, mtime=0) as file,
    ):
        file.write(b'{"type":"FeatureCollection","features":[')
        separator = b"\n"
        for cells in batches:
            if features := ",\n".join(_features(cells, mpp, origin, settings)):
                file.write(separator + features.encode())
                separator = b",\n"
        file.write(b"\n]}\n")


def own_measurements(
    cells: Sequence[Annotation], origin: Origin, settings: str, path: Path
) -> dict[str, Floats]:
    """The exported columns of the cells that are as they were, with NaN for any other cell."""
    stated = np.array([cell.measurements.get(_CHECK, -1) for cell in cells], np.int64)
    shapes = shapely.transform([cell.geometry for cell in cells], lambda xy: xy - origin)
    grades = np.array([_grade(cell.class_name) for cell in cells])
    if edited := ((grades > 0) & (stated >= _GRADE_STEP) & (stated // _GRADE_STEP != grades)).sum():
        raise SlideError(
            f"The grade of {edited} cells in {path} was changed, and grades come from the stain. "
            "Correct only classes and outlines, or override the score in `histomark view`."
        )
    same = (stated >= 0) & (stated % _GRADE_STEP == _checks(shapes, settings))
    return {
        column: np.where(same, [cell.measurements.get(title, np.nan) for cell in cells], np.nan)
        * divisor
        for column, (title, divisor) in MEASUREMENTS.items()
    }


def _checks(outlines: NDArray[np.object_], settings: str) -> Ints:
    # Corners lie on a grid of 0.1 pixels, so the area is a whole number of 0.005.
    sizes = np.column_stack([200 * shapely.area(outlines), 10 * shapely.bounds(outlines)])
    mixed = np.nan_to_num(sizes).round().astype(np.int64) @ (1, 1009, 7919, 104_729, 15_013)
    return (mixed + int(fingerprint(settings)[:8], 16)) % _GRADE_STEP


def _grade(class_name: str) -> int:
    """The place of a graded class among `COLOURS`, or 0."""
    return [*COLOURS].index(class_name) if ": " in class_name and class_name in COLOURS else 0


def _features(cells: Cells, mpp: float, origin: Origin, settings: str) -> Iterator[str]:
    centres = um_to_level0(cells.table[["x_um", "y_um"]].to_numpy(), mpp) - origin
    shown = {column: form for column, form in MEASUREMENTS.items() if column in cells.table}
    values = cells.table[list(shown)].to_numpy(float) / [divisor for _, divisor in shown.values()]
    outlines, nuclei = (
        _polygons(um_to_level0(part, mpp) - origin) for part in (cells.outlines, cells.nuclei)
    )
    for outline, nucleus, check, (x, y), name, numbers in zip(
        shapely.to_geojson(outlines).tolist(),
        shapely.to_geojson(nuclei).tolist(),
        _checks(outlines, settings).tolist(),
        centres.tolist(),
        class_names(cells),
        values.tolist(),
        strict=True,
    ):
        geometry = outline or f'{{"type":"Point","coordinates":[{x:.1f},{y:.1f}]}}'
        if outline and nucleus:
            geometry += f',"nucleusGeometry":{nucleus}'
        measurements = ",".join(
            f'"{title}":{number:.5g}'
            for (title, _), number in zip(shown.values(), numbers, strict=True)
            if number == number
        )
        if settings and outline:
            measurements += f',"{_CHECK}":{_grade(name) * _GRADE_STEP + check}'[not measurements :]
        yield (
            f'{{"type":"Feature","geometry":{geometry},"properties":{{"objectType":'
            f'"{"cell" if outline else "detection"}","classification":{_classification(name)},'
            f'"measurements":{{{measurements}}}}}}}'
        )


def _polygons(outlines: Floats) -> NDArray[np.object_]:
    """Each outline as a valid polygon, or None."""
    known = ~np.isnan(outlines).any(axis=(1, 2))
    polygons = np.full(len(outlines), None, object)
    polygons[known] = shapely.polygons(outlines[known].round(1))
    # Keeping a few points of a thin outline can make it cross itself.
    crossed = known & ~shapely.is_valid(polygons)
    polygons[crossed] = shapely.convex_hull(polygons[crossed])
    polygons[~(shapely.area(polygons) > 0)] = None
    return polygons


@cache
def _classification(name: str) -> str:
    label = {"names": name.split(": ")} if ": " in name else {"name": name}
    return json.dumps(label | {"color": COLOURS[name]}, separators=(",", ":"))
