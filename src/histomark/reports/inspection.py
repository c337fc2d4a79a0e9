"""The page of `histomark inspect`."""

import statistics
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from PIL import ImageColor

from histomark.arrays import Mask
from histomark.reports.page import image_source, write_pages
from histomark.slides.frames import level0_to_overview, overview_mask
from histomark.slides.grid import TileGrid
from histomark.slides.quality import FIELD_UM, FIELDS, Focus
from histomark.slides.reader import Overview, Slide

THUMBNAIL = (280, 200)
"""The largest width and height."""

MARKS = {"tissue": "#009e73", "ink": "#e69f00", "regions": "#0072b2", "blurred field": "#000000"}


def draw_thumbnail(slide: Slide, overview: Overview, grid: TileGrid, focus: Focus) -> str:
    """An image source for a slide with its tissue, ink, regions and blurred fields marked."""
    zoom = min(THUMBNAIL[0] / slide.width, THUMBNAIL[1] / slide.height)
    size = (max(1, round(slide.width * zoom)), max(1, round(slide.height * zoom)))
    scale = (slide.width / size[0], slide.height / size[1])
    method = cv2.INTER_AREA
    if scale[0] < overview.scale[0]:
        # Enlarging a small image's overview would make it look out of focus.
        overview, method = slide.overview(slide.mpp / zoom), cv2.INTER_LINEAR
    picture = np.asarray(cv2.resize(overview.pixels, size, interpolation=method), dtype=np.uint8)

    def small(mask: Mask) -> Mask:
        return cv2.resize(mask.view(np.uint8) * 255, size, interpolation=method) > 127

    outlines = {"tissue": small(grid.tissue.mask), "ink": small(grid.tissue.ink)}
    if grid.region is not None:
        outlines["regions"] = overview_mask(grid.region, picture.shape, scale)
    for name, mask in outlines.items():
        contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(picture, contours, -1, ImageColor.getrgb(MARKS[name]), 2)
    for x, y in level0_to_overview(focus.centres[focus.blurred], scale).astype(int).tolist():
        colour = ImageColor.getrgb(MARKS["blurred field"])
        cv2.drawMarker(picture, (x, y), colour, cv2.MARKER_TILTED_CROSS, 6)
    return image_source(picture)


def write_report(
    path: Path,
    status: pd.DataFrame,
    thumbnails: Mapping[str, str],
    *,
    tile_um: float,
    keep_fat: bool,
) -> None:
    """Write the page from the rows of `status.csv`, with problems first."""
    shown = status.assign(thumbnail=status["slide"].map(thumbnails))
    records = [*shown.astype(object).where(shown.notna(), None).itertuples()]
    read = [record for record in records if record.status != "failed"]
    tiled = [record for record in read if record.status == "ok"]
    sizes = Counter((f"{r.mpp:.2f}", r.mpp_source) for r in read if r.mpp)
    kinds = {
        "empty": [record for record in read if record.status == "no_tissue"],
        "warned": [record for record in tiled if record.message],
        "clean": [record for record in tiled if not record.message],
    }
    write_pages(
        path,
        "inspection.html",
        [(kind, record) for kind, own in kinds.items() for record in own],
        total=len(records),
        failed=[record for record in records if record.status == "failed"],
        counts={kind: len(own) for kind, own in kinds.items()},
        tiles=sum(record.tiles for record in tiled),
        median_tiles=statistics.median(record.tiles for record in tiled) if tiled else 0,
        sizes=sizes.most_common(),
        marks=MARKS,
        fields=FIELDS,
        field_um=FIELD_UM,
        tile_um=tile_um,
        keep_fat=keep_fat,
    )
