"""The pages of `explain`: one for each slide, and one for the cohort."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.special import stdtrit

from histomark.arrays import Pixels
from histomark.explanations.evidence import HEADLINE_PERCENT, MIN_SLIDES
from histomark.explanations.gallery import TopTile
from histomark.explanations.heatmap import View
from histomark.mil.targets import Target
from histomark.reports.page import (
    COLOURS,
    GREY,
    image_source,
    save_figure,
    styled,
    write_page,
    write_pages,
)
from histomark.runtime.files import write_csv

SIGNED, UNSIGNED, ACTIVATION = "RdBu_r", "viridis", "turbo"
OPACITY = 0.6
MAP_OPACITY = 0.4
THUMBNAIL_PX = 120
FULL_COLOUR_QUANTILE = 0.99


@dataclass(frozen=True)
class Wording:
    """What the score and the two directions of evidence are called."""

    score: str
    positive: str
    negative: str
    unit: str

    @classmethod
    def of(cls, target: Target, explained_class: str | None) -> "Wording":
        """With several classes, None stands for each patient's likeliest."""
        name = target.name
        if target.kind == "survival":
            return cls("risk score", "for higher risk", "for lower risk", "log hazard ratio")
        if target.kind == "regression":
            return cls(f"predicted {name}", f"for higher {name}", f"for lower {name}", name)
        what = f"{name} = {explained_class}" if explained_class else "the likeliest class"
        return cls(f"probability of {what}", f"for {what}", f"against {what}", "log odds")


def write_slide_page(
    folder: Path,
    facts: dict[str, Any],
    words: Wording,
    view: View,
    tiles: pd.DataFrame,
    top: list[TopTile],
    changes: pd.DataFrame,
    least_limit: float,
) -> str:
    """Write the page and its figures, and return an image source for a thumbnail.

    `tiles` has level-0 `x`, `y` and `side`, `evidence`, `own_score` and perhaps `attention`.
    Evidence of `least_limit` or less never gets full colour, so a weak slide looks pale.
    """
    coords, side = tiles[["x", "y"]].to_numpy(), float(tiles["side"].iloc[0])
    limit = max(tiles["evidence"].abs().quantile(FULL_COLOUR_QUANTILE), least_limit)
    scales = {"evidence": (SIGNED, -limit, limit, words.negative, words.positive)}
    if "attention" in tiles:
        most = max(tiles["attention"].quantile(FULL_COLOUR_QUANTILE), 2.0)
        scales["attention"] = (UNSIGNED, 0.0, most, "ignored", "times an even share")
    layers, painted = [], {}
    for name, (colours, low, high, left, right) in scales.items():
        values = view.paint(coords, side, tiles[name].to_numpy())
        painted[name] = _coloured((values - low) / (high - low), colours)
        layers.append(
            {
                "name": name,
                "source": image_source(painted[name]),
                "stops": [to_hex(colour) for colour in colormaps[colours](np.linspace(0, 1, 11))],
                "low": f"{low:.3g}  {left}",
                "high": f"{right}  {high:+.3g}" if low else f"{high:.3g} {right}",
            }
        )
    gallery = [_card(tile, tiles) for tile in top]
    content = {
        "slide": facts,
        "words": words,
        "box": [round(value, 2) for value in view.box],
        "tissue": image_source(view.pixels),
        "layers": layers,
        "opacity": OPACITY if facts["has_picture"] else 1,
        "gallery": gallery,
        "side": side,
    }
    figures = folder / "figures"
    write_page(figures / "heatmap.svg", "heatmap.svg", **content)
    write_csv(figures / "heatmap.csv", tiles)
    if any(tile.pixels is not None for tile in top):
        write_page(figures / "gallery.svg", "gallery.svg", **content)
        ranked = tiles.iloc[[tile.row for tile in top]].assign(rank=[tile.rank for tile in top])
        write_csv(figures / "gallery.csv", ranked)
    if mapped := [_map_rows(tile) for tile in top if tile.activation]:
        write_csv(figures / "activation.csv", pd.concat(mapped))
    changed = changes.to_dict("records")
    write_page(folder / "report.html", "slide_explanation.html", changes=changed, **content)
    return image_source(_thumbnail(view.pixels, painted["evidence"]))


def _coloured(shares: NDArray[np.floating], colours: str) -> Pixels:
    """RGBA for values from 0 to 1. NaN is clear."""
    return np.asarray(colormaps[colours](shares, bytes=True), np.uint8)


def _blend(pixels: Pixels, colours: Pixels, opacity: float) -> Pixels:
    alpha = colours[..., 3:] / 255 * opacity
    return np.asarray(pixels * (1 - alpha) + colours[..., :3] * alpha, np.uint8)


def _thumbnail(pixels: Pixels, colours: Pixels) -> Pixels:
    shrink = THUMBNAIL_PX / max(pixels.shape[:2])
    size = [max(1, round(length * shrink)) for length in pixels.shape[1::-1]]
    tissue = np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.uint8)
    heat = np.asarray(cv2.resize(colours, size, interpolation=cv2.INTER_NEAREST_EXACT), np.uint8)
    return _blend(tissue, heat, 0.8)


def _card(tile: TopTile, tiles: pd.DataFrame) -> dict[str, Any]:
    card = tiles.iloc[tile.row].to_dict() | {"sign": tile.sign, "rank": tile.rank, "pictures": []}
    if tile.pixels is not None:
        card["pictures"].append(("Tile", image_source(tile.pixels)))
        maps = tile.activation
        for name, values in (("CAM", maps.cam), ("Smooth Grad-CAM", maps.smooth)) if maps else ():
            # From the median, or one very negative place would turn all others red.
            raised = (values - np.median(values)).clip(0)
            shares = raised / (raised.max() or 1)
            colours = _coloured(cv2.resize(shares, tile.pixels.shape[:2]), ACTIVATION)
            card["pictures"].append((name, image_source(_blend(tile.pixels, colours, MAP_OPACITY))))
    return card


def _map_rows(tile: TopTile) -> pd.DataFrame:
    assert tile.activation is not None
    rows, columns = np.indices(tile.activation.cam.shape).reshape(2, -1)
    values = {"cam": tile.activation.cam.ravel(), "smooth_grad_cam": tile.activation.smooth.ravel()}
    return pd.DataFrame({"tile": tile.row, "row": rows, "column": columns} | values)


REMOVED = {
    "highest": ("Highest evidence", COLOURS[1]),
    "lowest": ("Lowest evidence", COLOURS[0]),
    "random": ("Random", GREY),
}
MARKERS = "osD^vP*X<>"


def write_cohort_page(
    out: Path,
    words: Wording,
    slides: pd.DataFrame,
    changes: pd.DataFrame,
    *,
    has_classes: bool,
    **content: Any,
) -> None:
    """`slides` has a row for each explained slide, and `changes` their removal tests."""
    means = mean_changes(changes)
    faithfulness = headline = None
    if len(means):
        faithfulness = save_figure(_removal_figure(means, words), out, "faithfulness", means)
        chosen = means[means["percent"] == HEADLINE_PERCENT]
        headline = chosen.set_index("removed").to_dict("index")
    tsne = None
    if len(slides) and len(placed := slides.dropna(subset="tsne_x")):
        numbers = placed[["slide", "patient", "space", "truth", "slide_score", "tsne_x", "tsne_y"]]
        tsne = save_figure(_map_figure(placed, words, has_classes), out, "tsne", numbers)
    rows = slides.astype(object).where(slides.notna(), None).to_dict("records")
    write_pages(
        out / "report.html",
        "cohort_explanation.html",
        sorted(rows, key=lambda row: -row["score"]),
        words=words,
        slides=rows,
        faithfulness=faithfulness,
        headline=headline,
        percent=HEADLINE_PERCENT,
        tsne=tsne,
        min_slides=MIN_SLIDES,
        **content,
    )


def mean_changes(changes: pd.DataFrame) -> pd.DataFrame:
    """The mean change over patients with its 95% t interval. A patient's slides count as one."""
    rows = []
    for percent, part in changes.groupby("percent"):
        patients = part.groupby("patient")[[*REMOVED, "random_size"]].mean()
        reach = stdtrit(len(patients) - 1, 0.975) * patients.sem()
        rows += [
            (percent, name, len(patients), mean, mean - reach[name], mean + reach[name])
            for name, mean in patients.mean().items()
        ]
    return pd.DataFrame(rows, columns=["percent", "removed", "patients", "value", "low", "high"])


@styled
def _removal_figure(means: pd.DataFrame, words: Wording) -> Figure:
    figure = Figure(figsize=(6.4, 3.8))
    axes = figure.subplots()
    axes.axhline(0, color="black", linewidth=0.6)
    for name, (label, colour) in REMOVED.items():
        curve = means.loc[means["removed"] == name, ["percent", "value", "low", "high"]]
        percent, value, low, high = np.vstack([np.zeros(4), curve.to_numpy(float)]).T
        axes.plot(percent, value, "o-", color=colour, label=label, markersize=4)
        axes.fill_between(percent, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.set(xlabel="Tiles removed (%)", ylabel=f"Change in the\n{words.score}")
    figure.legend(title="Tiles removed", loc="outside right center")
    return figure


@styled
def _map_figure(slides: pd.DataFrame, words: Wording, has_classes: bool) -> Figure:
    spaces, labelled = slides.groupby("space"), bool(slides["truth"].notna().any())
    figure = Figure(figsize=(4.6 * (1 + labelled), 3.8 * len(spaces)))
    grid = figure.subplots(len(spaces), 1 + labelled, squeeze=False)
    classes = sorted(slides["truth"].dropna().unique()) if has_classes else []
    for row, (space, part) in zip(grid, spaces, strict=True):
        _by_value(row[-1], part, "slide_score", words.score, SIGNED, has_classes)
        if labelled and has_classes:
            _by_class(row[0], part, classes)
        elif labelled:
            _by_value(row[0], part, "truth", "true value", "viridis", False)
        for axes in row:
            axes.set(xticks=[], yticks=[], xlabel="t-SNE 1", ylabel="t-SNE 2", title=space)
    return figure


def _by_value(
    axes: Axes, slides: pd.DataFrame, column: str, label: str, colours: str, is_share: bool
) -> None:
    points = axes.scatter(
        slides["tsne_x"],
        slides["tsne_y"],
        c=slides[column].astype(float),
        cmap=colours,
        edgecolors=GREY,
        linewidths=0.5,
        plotnonfinite=True,
    )
    if is_share:
        points.set_clim(0, 1)
    axes.figure.colorbar(points, ax=axes, label=label, shrink=0.8)


def _by_class(axes: Axes, slides: pd.DataFrame, classes: list[str]) -> None:
    groups = [
        (slides["truth"] == name, name, COLOURS[number % len(COLOURS)], MARKERS[number % 10])
        for number, name in enumerate(classes)
    ]
    for chosen, name, colour, marker in [*groups, (slides["truth"].isna(), "unknown", GREY, "x")]:
        if chosen.any():
            x, y = slides.loc[chosen, ["tsne_x", "tsne_y"]].to_numpy().T
            axes.scatter(x, y, s=28, color=colour, marker=marker, label=name)
    axes.legend(title="Truth", loc="center left", bbox_to_anchor=(1, 0.5))
