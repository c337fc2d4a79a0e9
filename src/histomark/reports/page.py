"""Render one self-contained HTML page: no network, and users' text stays text."""

import base64
import io
import math
import textwrap
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histomark.reports.fonts import quick_font
from histomark.runtime.cores import available_cores
from histomark.runtime.files import write_bytes, write_csv, write_text
from histomark.runtime.records import Record
from histomark.runtime.workers.forks import on_forks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
GREY = "#8a8f98"
# The widths of one and of two columns of a journal, 89 and 183 mm, in inches.
COLUMN_IN, PAGE_IN = 3.5, 7.2
SLIDES_A_PAGE = 200

STYLE: dict[Any, Any] = {
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "figure.figsize": (COLUMN_IN, 3.2),
    "font.size": 8,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "histomark",
    "text.parse_math": False,
}


# Matplotlib's settings are global, so threads that draw together would leave theirs to each other.
_drawing = threading.RLock()


@contextmanager
def _style() -> Iterator[None]:
    import matplotlib as mpl

    with _drawing, mpl.rc_context(STYLE):
        yield


styled = _style()
"""Decorates each function that draws a figure."""


@dataclass(frozen=True)
class _Unsaved:
    figure: "Figure"
    stem: Path
    pdf: bool

    def render(self) -> dict[str, bytes]:
        """The content of each kind of file."""
        import matplotlib as mpl

        svg, pdf = io.BytesIO(), io.BytesIO()
        self.figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        if not self.pdf:
            return {"svg": svg.getvalue()}
        font = quick_font(svg.getvalue().decode())
        with mpl.rc_context(font | {"figure.constrained_layout.use": False}):
            self.figure.set_layout_engine(None)  # it is laid out, which takes most of the time
            self.figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        return {"svg": svg.getvalue(), "pdf": pdf.getvalue()}


_waiting: ContextVar[dict[str, _Unsaved] | None] = ContextVar("figures", default=None)


@contextmanager
def _together() -> Iterator[None]:
    waiting: dict[str, _Unsaved] = {}
    token = _waiting.set(waiting)
    try:
        yield
        _save(waiting)
    finally:
        _waiting.reset(token)


figures_together = _together()
"""Decorates a function that draws several figures and then writes their page, to use every core.

Inside it, `save_figure` gives a token, for which the next `write_page` puts the image source.
"""


def save_figure(figure: "Figure", out: Path, name: str, numbers: Any, *, pdf: bool = True) -> str:
    """Save `out/figures/<name>` as SVG and PDF, and `numbers` as CSV. Returns an image source."""
    write_csv(out / "figures" / f"{name}.csv", numbers)
    token, unsaved = uuid.uuid4().hex, _Unsaved(figure, out / "figures" / name, pdf)
    if (waiting := _waiting.get()) is None:
        return _save({token: unsaved})[token]
    waiting[token] = unsaved
    return token


def _save(figures: dict[str, _Unsaved]) -> dict[str, str]:
    """Save the figures and take them off the list. Gives each token's image source."""
    if not figures:
        return {}
    with _style():
        rendered = list(on_forks([each.render for each in figures.values()], available_cores()))
    sources = {}
    for (token, unsaved), files in zip(figures.items(), rendered, strict=True):
        for kind, content in files.items():
            write_bytes(Path(f"{unsaved.stem}.{kind}"), content)
        sources[token] = _data_uri("image/svg+xml", files["svg"])
    figures.clear()
    return sources


def wrapped(text: str, width: int, lines: int = 3) -> str:
    """A user's name as a label in a figure. One that is too long loses its middle."""
    parts = textwrap.wrap(text, width) or [""]
    if len(parts) > lines:
        start = width // 2 if lines == 1 else 0
        parts = [*parts[: lines - 1], f"{text[:start]}…{text[start + 1 - width :]}"]
    return "\n".join(parts)


def image_source(pixels: NDArray[np.uint8]) -> str:
    """An image source for RGB pixels (as JPEG) or RGBA pixels (as PNG)."""
    kind = "png" if pixels.shape[-1] == 4 else "jpeg"
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, kind, quality=85, compress_level=2)
    return _data_uri(f"image/{kind}", encoded.getvalue())


def write_page(path: Path, template: str, **content: Any) -> None:
    """Fill a template from `reports/templates` and write it."""
    page = _templates.get_template(template).render(version=version("histomark"), **content)
    for token, source in _save(_waiting.get() or {}).items():
        page = page.replace(token, source)
    write_text(path, page)


def write_pages(path: Path, template: str, slides: Sequence[Any], /, **content: Any) -> None:
    """Write a page with a picture of each slide. Further pages take what would be slow to open.

    The template gets its own page's slides as `part`.
    """
    starts = range(0, max(len(slides), 1), SLIDES_A_PAGE)
    names = [path.name, *(f"{path.stem}-{n}.html" for n in range(2, len(starts) + 1))]
    for name, start in zip(names, starts, strict=True):
        part = slides[start : start + SLIDES_A_PAGE]
        write_page(
            path.with_name(name), template, part=part, pages=names, this_page=name, **content
        )


def number(value: float | None, digits: int = 3) -> str:
    """A number for a page. What could not be estimated says so."""
    return "undefined" if value is None or math.isnan(value) else f"{value:.{digits}f}"


def interval(estimate: Mapping[str, float | None], digits: int = 3) -> str:
    """An entry of `metrics.json` as "0.812 (0.770 to 0.851)"."""
    value, low, high = (number(estimate[key], digits) for key in ("value", "low", "high"))
    return value if "undefined" in (value, low, high) else f"{value} ({low} to {high})"


def _data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("histomark.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(number=number, interval=interval)


class Thumbnail(Record):
    """A slide's small picture, as an image source for its cohort's page."""

    thumbnail: str
