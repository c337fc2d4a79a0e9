"""The tumour classifier's map of a slide, and its agreement with annotators."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from histomark.reports.curves import UNIT
from histomark.reports.page import COLOURS, GREY, figures_together, save_figure, styled, write_page
from histomark.runtime.files import atomic_path
from histomark.slides.reader import Slide
from histomark.stats.metrics import roc_points

MAP_PX = 1600
TUMOUR_RGB = (255, 214, 0)  # yellow, which neither stain resembles
CLASSES = ("Not tumour", "Tumour")
_MARKERS = "os^Dv<>"


def write_map(path: Path, slide: Slide, tumour: NDArray[np.int64], side: float) -> None:
    """Save a picture of the slide on which the level-0 tiles at `tumour` are tinted."""
    overview = slide.overview(slide.mpp, max_pixels=MAP_PX**2)
    mask = np.zeros(overview.pixels.shape[:2], np.uint8)
    corners = np.hstack([tumour, tumour + np.ceil(side)]) / np.tile(overview.scale, 2)
    for left, top, right, bottom in corners.round().astype(int).tolist():
        mask[top:bottom, left:right] = 1
    pixels = overview.pixels.copy()
    pixels[mask > 0] = 0.65 * pixels[mask > 0] + 0.35 * np.array(TUMOUR_RGB)
    outlines, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(pixels, outlines, -1, (0, 0, 0), 2)
    with atomic_path(path) as partial:
        Image.fromarray(pixels).save(partial, "jpeg", quality=88)


@figures_together
def write_agreement(
    out: Path,
    truth: NDArray[np.bool_],
    probability: NDArray[np.float64],
    metrics: dict[str, Any],
    status: pd.DataFrame,
) -> None:
    """Write `out/report.html` and its figures."""
    write_page(
        out / "report.html",
        "tumour.html",
        metrics=metrics,
        roc=_roc(out, truth, probability, metrics),
        confusion=_confusion(out, np.array(metrics["confusion"])),
        slides=status.astype("string").fillna("").to_dict("records"),
    )


@styled
def _roc(
    out: Path, truth: NDArray[np.bool_], probability: NDArray[np.float64], metrics: dict[str, Any]
) -> str:
    from matplotlib.figure import Figure

    x, y = roc_points(truth, probability)
    shown = np.unique(np.linspace(0, len(x) - 1, 1000).round().astype(int))
    rows = [("curve", *point) for point in zip(x[shown], y[shown], strict=True)]
    figure = Figure()
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color=GREY, linestyle=":", linewidth=1)
    axes.plot(x[shown], y[shown], color=COLOURS[0])
    raters = [(f"Classifier at {metrics['threshold']:g}", metrics), *metrics["annotators"].items()]
    points = []
    for index, (name, rater) in enumerate(raters):
        point = 1 - rater["specificity"]["value"], rater["sensitivity"]["value"]
        style = index % len(_MARKERS)
        points += axes.plot(*point, _MARKERS[style], color=COLOURS[style])
        rows.append((name, *point))
    axes.legend(points, [name for name, _ in raters], loc="lower right")
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity", xlim=UNIT, ylim=UNIT)
    numbers = pd.DataFrame(rows, columns=["series", "false_positive_rate", "sensitivity"])
    return save_figure(figure, out, "roc", numbers)


@styled
def _confusion(out: Path, counts: NDArray[np.int64]) -> str:
    from matplotlib.figure import Figure

    shares = counts / counts.sum(axis=1, keepdims=True)
    figure = Figure()
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), share in np.ndenumerate(shares):
        text, colour = f"{share:.1%}\n{counts[row, column]:,}", "white" if share > 0.6 else "black"
        axes.text(column, row, text, ha="center", va="center", color=colour)
    axes.set_xticks((0, 1), CLASSES)
    axes.set_yticks((0, 1), CLASSES, rotation=90, va="center")
    axes.set(xlabel="Classifier", ylabel="Reference outlines")
    numbers = pd.DataFrame(counts, columns=["called_not_tumour", "called_tumour"])
    numbers.insert(0, "reference", CLASSES)
    return save_figure(figure, out, "confusion", numbers)
