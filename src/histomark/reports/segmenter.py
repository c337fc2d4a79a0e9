"""The pages of `segmenter train` and `segmenter test`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
import skimage
from matplotlib.figure import Figure
from numpy.typing import NDArray

from histomark.arrays import Mask
from histomark.reports.page import GREY, image_source, interval, save_figure, styled, write_page
from histomark.segmenters.agreement import MEASURES, ComparedSlide, View
from histomark.segmenters.centres import MATCH_UM

CROP_PX, ZOOM, MAX_PICTURES = 240, 2, 24
FOUND, MARKED = (0, 255, 90), (255, 225, 0)
SIDES = {
    "segmenter": "Segmenter",
    "untrained": "Built-in network",
    "gain": "Difference",
    "annotators": "Between annotators",
}


def write_training_report(
    out: Path,
    metrics: dict[str, Any],
    split: pd.DataFrame,
    history: pd.DataFrame,
    record: dict[str, Any],
) -> None:
    """Write `report.html` for a trained U-Net."""
    write_page(
        out / "report.html",
        "segmenter_training.html",
        metrics=metrics,
        slides=split.to_dict("records"),
        curve=_loss_figure(out, history, metrics["best_epoch"]),
        settings=record["settings"] | {"seed": record["seed"]},
    )


def write_test_report(
    out: Path,
    metrics: dict[str, Any],
    pairs: pd.DataFrame,
    fields: pd.DataFrame,
    records: Mapping[str, ComparedSlide],
    status: pd.DataFrame,
) -> None:
    """Write `report.html` for a test. Its figures show the first method and the first annotator."""
    method = "segmenter" if "segmenter" in metrics else "untrained"
    measured = pairs.dropna(subset="value")
    titles = {
        k: m.title for k, m in MEASURES[metrics["task"]].items() if k in {*measured["measure"]}
    }
    own = fields[fields["rater"] == method].drop_duplicates(["slide", "field"])
    if metrics["task"] == "epithelium":
        what, amounts = "Epithelium per field, µm²", own[["area_um2", "reference_area_um2"]]
    else:
        what, amounts = "Centres per field", own[["extra", "missed"]].add(own["matched"], axis=0)
    figures = {what: _scatter(out, "fields", amounts.to_numpy(), SIDES[method])}
    if densities := [pair for record in records.values() for pair in record.densities]:
        scatter = _scatter(out, "densities", np.array(densities), SIDES[method])
        figures["Membrane density of matched cells"] = scatter
    write_page(
        out / "report.html",
        "segmenter_test.html",
        metrics=metrics,
        method=method,
        titles=titles,
        sides={side: title for side, title in SIDES.items() if side in metrics},
        pairs=[
            (rater, reference, rows["fields"].iloc[0], dict(rows[["measure", "value"]].to_numpy()))
            for (rater, reference), rows in pairs.groupby(["rater", "reference"], sort=False)
        ],
        figures=figures,
        pictures=[(name, record.picture) for name, record in records.items()][:MAX_PICTURES],
        failed=status[status["status"] == "failed"].to_dict("records"),
        match_um=MATCH_UM,
    )


def summary_line(metrics: dict[str, Any]) -> str:
    """The main measure of each method, and between annotators, as a sentence."""
    name, measure = next(iter(MEASURES[metrics["task"]].items()))
    sides = [side for side in SIDES if side in metrics and side != "gain"]
    figures = "; ".join(f"{SIDES[side].lower()} {interval(metrics[side][name])}" for side in sides)
    seen = " Not independent: it includes training slides." if metrics["seen_in_training"] else ""
    return f"{measure.title}: {figures}.{seen}"


def draw_overlay(pixels: NDArray[np.uint8], counted: Mask, found: View, marked: View) -> str:
    """An image source: the middle of the counted area, with both raters' outlines and centres."""
    rows, columns = np.nonzero(counted)
    middle = np.argmin(np.hypot(rows - rows.mean(), columns - columns.mean()))
    top, left = (max(0, int(axis[middle]) - CROP_PX // 2) for axis in (rows, columns))

    def enlarged(image: np.ndarray) -> np.ndarray:
        return image[top : top + CROP_PX, left : left + CROP_PX].repeat(ZOOM, 0).repeat(ZOOM, 1)

    picture = enlarged(pixels)
    for view, colour, radius in ((marked, MARKED, 4), (found, FOUND, 2)):
        shapes = view.covered if marked.cells is None else view.cells
        if shapes is not None:
            picture[skimage.segmentation.find_boundaries(enlarged(shapes), mode="inner")] = colour
        for x, y in () if view.centres is None else (view.centres - (left, top)) * ZOOM:
            cv2.circle(picture, (int(x), int(y)), radius, colour, -1)
    picture[~enlarged(counted)] //= 2
    return image_source(picture)


@styled
def _scatter(out: Path, name: str, values: NDArray[np.float64], method: str) -> str:
    numbers = pd.DataFrame(values, columns=["found", "annotated"])
    figure = Figure()
    axes = figure.subplots()
    axes.axline((0, 0), slope=1, color=GREY, linestyle=":", linewidth=1)
    many = len(values) > 200
    found, annotated = values.T
    axes.scatter(annotated, found, s=5 if many else 20, alpha=0.4 if many else 1, rasterized=many)
    limits = (0, 1.05 * max(values.max(), 1))
    axes.set(xlabel="Annotator", ylabel=method, xlim=limits, ylim=limits)
    return save_figure(figure, out, name, numbers)


@styled
def _loss_figure(out: Path, history: pd.DataFrame, best_epoch: int) -> str:
    history = history.assign(epoch=range(1, len(history) + 1))
    figure = Figure(figsize=(5.5, 3.4))
    axes = figure.subplots()
    axes.plot("epoch", "training_loss", ".-", data=history, label="Training")
    axes.plot("epoch", "validation_loss", ".-", data=history, label="Validation")
    axes.axvline(best_epoch, color=GREY, linestyle=":")
    axes.set(xlabel="Epoch", ylabel="Loss")
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    return save_figure(figure, out, "losses", history)
