"""The labelled picture of a tissue microarray."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from histomark.slides.microarray import ArrayRecord, FoundArray

_CORE_PX, _LARGEST_PX, _TEXT_PX = 84, 4000, 13
_FOUND, _LOST, _INK = "#0072b2", "#d55e00", "#111111"


def draw_array(found: FoundArray, record: ArrayRecord | None) -> bytes:
    """A PNG of each core's name and patient. With no `record`, the cores are only ringed."""
    import matplotlib as mpl

    pixels, cores = found.overview.pixels, found.cores
    zoom = min(
        max(_CORE_PX / (2 * cores.radius), 900 / pixels.shape[1]), _LARGEST_PX / max(pixels.shape)
    )
    size = max(1, round(zoom * pixels.shape[1])), max(1, round(zoom * pixels.shape[0]))
    picture = Image.new("RGB", (size[0], size[1] + 3 * _TEXT_PX), "white")
    picture.paste(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))
    pen, radius = ImageDraw.Draw(picture), zoom * cores.radius
    font = ImageFont.truetype(Path(mpl.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), _TEXT_PX)
    if record is None:
        for centre in zoom * cores.centres:
            pen.circle(centre.tolist(), radius, outline=_LOST, width=2)
        caption = f"{found.name}: the map does not fit these {len(cores.centres)} cores."
    else:
        scale = zoom / np.array(found.overview.scale)
        for place in record.places:
            centre = ((place.x, place.y) * scale).tolist()
            if place.outline:
                pen.polygon((place.outline * scale).ravel().tolist(), outline=_FOUND)
            else:
                pen.circle(centre, radius, outline=_LOST, width=2)
            text = f"{place.core}{'' if place.outline else ' lost'}\n{place.patient}"
            pen.multiline_text(
                centre, text, _INK, font, "mm", align="center", stroke_width=2, stroke_fill="white"
            )
        caption = _caption(record)
    pen.text((_TEXT_PX, size[1] + _TEXT_PX), caption, _INK, font)
    encoded = io.BytesIO()
    picture.save(encoded, "png", compress_level=1)
    return encoded.getvalue()


def _caption(record: ArrayRecord) -> str:
    lost = sum(not place.outline for place in record.places)
    moves = ["mirrored"] * record.mirror + [f"turned by {record.turn}°"] * bool(record.turn)
    return (
        f"{record.slide}: {len(record.places)} cores, {lost} lost. "
        f"The map is {' and '.join(moves) or 'as written'}."
        + " It fits other ways too, so check a core that you know."
        * bool(record.also_fits)
    )
