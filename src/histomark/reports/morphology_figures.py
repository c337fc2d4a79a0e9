"""The box plots, cluster figures and outlined tiles of the morphology report."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cbook import boxplot_stats
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from histomark.cytology.table import Cells
from histomark.explanations.cell_summaries import EPITHELIUM
from histomark.reports.page import COLOURS, styled
from histomark.slides.backend import Pixels

PREVIEW_PX = 384
OUTLINES = {"tumour or epithelial": "#ffe100", "lymphocyte": "#00e5ff", "any other": "#19e619"}

_ACROSS, _PANEL_INCHES = 6, (1.65, 1.85)
_MOST_DOTS = 200
_UNITS = {"_um2": " (µm²)", "_um": " (µm)", "_od": " (OD × 100)", "_sd": " SD"}


def measure_name(column: str) -> str:
    """A measure's column in words, with its unit."""
    for ending, unit in _UNITS.items():
        if column.endswith(ending):
            column = column.removesuffix(ending) + unit
    words = column.replace("nucleus_cell", "nucleus/cell area").replace("_", " ")
    return words[0].upper() + words[1:]


@styled
def box_plots(
    rows: pd.DataFrame, groups: Sequence[str], remarks: Mapping[str, str], marked: set[str]
) -> Figure:
    """A panel for each measure in `remarks`. The remarks of the `marked` ones are bold."""
    down, (width, height) = math.ceil(len(remarks) / _ACROSS), _PANEL_INCHES
    # Fitting a layout to so many panels is slow, so they go on a fixed grid.
    with mpl.rc_context({"figure.constrained_layout.use": False}):
        figure = Figure((_ACROSS * width, down * height))
    rng = np.random.default_rng(0)
    for number, (measure, remark) in enumerate(remarks.items()):
        row, column = divmod(number, _ACROSS)
        place = (column + 0.28) / _ACROSS, (down - row - 0.86) / down, 0.68 / _ACROSS, 0.57 / down
        axes = figure.add_axes(place)
        for group in (0, 1):
            values = rows[measure][rows["group"] == group].dropna().to_numpy(float)
            if not len(values):
                continue
            if len(values) <= _MOST_DOTS:
                jitter = rng.uniform(-0.2, 0.2, len(values))
                axes.plot(group + jitter, values, ".", color=COLOURS[group], ms=4, alpha=0.6, mew=0)
            _box(axes, values, group)
        axes.set_xlim(-0.55, 1.55)
        axes.set_xticks([0, 1], [name if len(name) < 12 else f"{name[:10]}…" for name in groups])
        axes.yaxis.set_major_locator(MaxNLocator(3))
        axes.ticklabel_format(axis="y", style="plain", useOffset=False)
        axes.tick_params(labelsize=7, length=2, pad=1.5)
        title = measure_name(measure)
        title = title.replace(" (", "\n(") if len(title) > 24 else title
        centred: dict[str, Any] = {"transform": axes.transAxes, "ha": "center", "fontsize": 8}
        axes.text(0.4, 1.16, title, va="bottom", **centred)
        axes.text(0.4, 1.04, remark, weight="bold" if measure in marked else None, **centred)
    return figure


def _box(axes: Axes, values: NDArray[np.float64], group: int) -> None:
    """Box and whiskers as one line. `Axes.boxplot` makes five, which is slow for ninety panels."""
    (stats,) = boxplot_stats(values)
    low, first, third, high = (stats[key] for key in ("whislo", "q1", "q3", "whishi"))
    across = group + 0.3 * np.array([0, 0, -1, -1, 0, 0, 0, 1, 1, 0])
    up = [low, first, first, third, third, high, third, third, first, first]
    axes.plot(across, up, color=COLOURS[group], lw=1)
    axes.plot([group - 0.3, group + 0.3], [stats["med"]] * 2, color="black", lw=1)


@styled
def cluster_map(cells: pd.DataFrame, axis_name: str) -> Figure:
    """Cells at their `x` and `y`, coloured by `cluster`."""
    figure = Figure((5, 5.2))
    axes = figure.subplots()
    palette = COLOURS if cells["cluster"].max() <= len(COLOURS) else mpl.color_sequences["Paired"]
    for number, own in cells.groupby("cluster"):
        colour = palette[number - 1]
        axes.plot(own["x"], own["y"], ".", ms=3.5, mew=0, color=colour, label=str(number))
    axes.set(xlabel=f"{axis_name} 1", ylabel=f"{axis_name} 2", xticks=[], yticks=[])
    figure.legend(title="Cluster", loc="outside upper center", ncols=6, markerscale=3)
    return figure


@styled
def correlation_map(correlations: pd.DataFrame) -> Figure:
    """Measures down, and clusters across."""
    figure = Figure((5, 5.2))
    axes = figure.subplots()
    mesh = axes.pcolormesh(correlations.to_numpy(), cmap="RdBu_r", vmin=-1, vmax=1)
    down, across = correlations.shape
    axes.set_xticks(np.arange(across) + 0.5, list(map(str, correlations.columns)))
    axes.set_yticks(np.arange(down) + 0.5, list(map(measure_name, correlations.index)), size=8)
    axes.set(xlabel="Cluster", ylim=(down, 0))
    figure.colorbar(mesh, label="Pearson's r", shrink=0.6)
    return figure


def outlined_tile(pixels: Pixels, cells: Cells, box_um: np.ndarray) -> Pixels:
    """A tile with each nucleus outlined, or else the cell, or else a dot at its centre."""
    corner, size_um = box_um[:2], box_um[2:] - box_um[:2]
    zoom = PREVIEW_PX / size_um.max()
    width, height = (size_um * zoom).round().astype(int).clip(1).tolist()
    picture = np.asarray(
        cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA), np.uint8
    )
    tumour, lymphocyte, other = ([255 * c for c in to_rgb(code)] for code in OUTLINES.values())
    centres = cells.table[["x_um", "y_um"]].to_numpy()[:, None]
    for name, *shapes in zip(
        cells.table["cell_class"], cells.nuclei, cells.outlines, centres, strict=True
    ):
        shape = next(shape for shape in shapes if np.isfinite(shape).all())
        points = (16 * ((shape - corner) * zoom - 0.5)).round().astype(np.int32)
        colour = tumour if name in EPITHELIUM else lymphocyte if name == "lymphocyte" else other
        cv2.polylines(picture, [points], True, colour, 1 if len(shape) > 1 else 5, cv2.LINE_AA, 4)
    return picture
