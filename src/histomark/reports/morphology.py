"""The report of `morphology`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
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
from PIL import Image

from histomark.arrays import Pixels
from histomark.cytology.table import Cells
from histomark.explanations.comparison import (
    COMPOSITION,
    EPITHELIUM,
    FEWEST_CELLS,
    TEXTURE,
    Comparison,
    lay_out,
)
from histomark.explanations.tile_choice import TileChoice
from histomark.reports import morphology as figures
from histomark.reports.page import (
    COLOURS,
    figures_together,
    image_source,
    save_figure,
    styled,
    write_page,
)
from histomark.stats.group_tests import FALSE_DISCOVERY_RATE, FEWEST_IN_GROUP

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


MOST_MAPPED = 3000
_EXAMPLES, _LISTED = 4, 15
_SAME_SCANNER = 1.25  # the largest pixel size over the smallest


@dataclass(frozen=True)
class Study:
    """What was compared. `groups` names group 0 and group 1."""

    target: str
    groups: tuple[str, str]
    choice: TileChoice
    cells_from: str
    texture_mpp: float
    by_call: bool
    per_cell: bool
    umap: bool

    @property
    def descriptive(self) -> bool:
        """Whether the p-values are no evidence of a difference between patients."""
        return self.by_call or self.per_cell

    def unit(self, subject: str) -> str:
        """What one value of this subject's measures stands for."""
        if not self.per_cell or subject == COMPOSITION:
            return "patient"
        return "tile" if subject == TEXTURE else "cell"


def headline(study: Study, tests: pd.DataFrame, patients: pd.DataFrame) -> str:
    """What was found, in a sentence or two."""
    sizes = [int((patients["group"] == group).sum()) for group in (0, 1)]
    if not any(sizes):
        return (
            "Nothing was compared, since no patient has a true class or value. Give those with "
            "--table, or group by the model's own call with --by call."
        )
    first, second = (
        f"'{name}' ({n} patient{'s' * (n != 1)})"
        for name, n in zip(study.groups, sizes, strict=True)
    )
    between = f"between {'predicted ' * study.by_call}{study.target} {first} and {second}"
    if not (tested := int(tests["p_value"].notna().sum())):
        return f"Nothing was tested {between}: each group needs {FEWEST_IN_GROUP} or more."
    if study.descriptive:
        return f"Descriptive only: the measures, {tested} in all, are compared {between}."
    finding = (
        f"{_differ(tests['differs'].sum(), f' of {tested} measure' + 's' * (tested != 1))} "
        f"{between}, at a false-discovery rate of {FALSE_DISCOVERY_RATE:.0%}."
    )
    if "q_within_sites" not in tests or not tests["differs"].any():
        return finding
    within = tests["q_within_sites"][tests["differs"]]
    if within.isna().all():
        return f"{finding} No site has both groups, so these may be differences between sites."
    remaining = (within <= FALSE_DISCOVERY_RATE).sum()
    return f"{finding} Of those, {_differ(remaining)} within sites too."


def _differ(count: int, of: str = "") -> str:
    return f"{count}{of} differ{'s' * int(count == 1)}"


@figures_together
def write_report(
    out: Path,
    study: Study,
    found: Comparison,
    tests: pd.DataFrame,
    patients: pd.DataFrame,
    slides: pd.DataFrame,
    status: pd.DataFrame,
) -> None:
    """Write `out/report.html` and its figures. `slides` has each slide's group and preview."""
    listed = tests.dropna(subset="p_value").sort_values("p_value", kind="stable").head(_LISTED)
    listed = listed.assign(name=listed["measure"].map(figures.measure_name))
    write_page(
        out / "report.html",
        "morphology.html",
        study=study,
        finding=headline(study, tests, patients),
        warnings=_warnings(patients, slides, status),
        listed=listed.to_dict("records"),
        has_sites="q_within_sites" in tests,
        rate=FALSE_DISCOVERY_RATE,
        fewest_cells=FEWEST_CELLS,
        plots=_box_plots(out, study, found, tests),
        clusters=_clusters(out, study, found),
        examples=_examples(study, slides),
        outlines=figures.OUTLINES,
        tiles=int(status["tiles"].sum()),
        cells=int(status["cells"].sum()),
        slides=int((status["tiles"] > 0).sum()),
        remarked=status[status["message"] != ""].to_dict("records"),
    )


def _warnings(patients: pd.DataFrame, slides: pd.DataFrame, status: pd.DataFrame) -> list[str]:
    counts = {
        "Slides that failed or had no tissue": (status["status"] != "ok").sum(),
        "Patients left out because no tile of theirs qualified": (
            slides["patient"].nunique() - patients["patient"].nunique()
        ),
        "Patients with no label, who are measured and not tested": patients["group"].isna().sum(),
    }
    warnings = [f"{what}: {count}." for what, count in counts.items() if count]
    sizes = status["mpp"][status["tiles"] > 0]
    if sizes.max() > _SAME_SCANNER * sizes.min():
        warnings.append(
            f"The slides were scanned at {sizes.min():.2f} to {sizes.max():.2f} µm a pixel. All "
            "are resampled alike, but texture can still tell scanners apart."
        )
    return warnings


def _box_plots(
    out: Path, study: Study, found: Comparison, tests: pd.DataFrame
) -> list[dict[str, str]]:
    plots = []
    letter = "p" if study.descriptive else "q"
    for number, (subject, rows) in enumerate(found.compared.items()):
        if rows.iloc[:, 2:].isna().all(axis=None):
            continue
        own = tests[tests["subject"] == subject].set_index("measure")
        remarks = {
            measure: "not tested" if np.isnan(value) else f"{letter} = {value:.2g}"
            for measure, value in own[f"{letter}_value"].items()
        }
        figure = figures.box_plots(rows, study.groups, remarks, set(own.index[own["differs"]]))
        is_class = subject not in (TEXTURE, COMPOSITION)
        name = subject.lower()
        if is_class:  # a user's class may hold anything
            name = f"cells_{subject if subject.isascii() and subject.isalpha() else number}"[:60]
        named = rows.assign(group=rows["group"].map(dict(enumerate(study.groups))))
        plots.append(
            {
                "title": f"Cells: {subject}" if is_class else subject,
                "unit": study.unit(subject),
                "source": save_figure(figure, out, name, named),
            }
        )
    return plots


def _clusters(out: Path, study: Study, found: Comparison) -> dict[str, Any] | None:
    if (clusters := found.clusters) is None:
        return None
    values, seed = clusters.standardised(found.clustered), study.choice.seed
    shown = values.sample(min(len(values), MOST_MAPPED), random_state=seed)
    cells = found.clustered.loc[shown.index]
    x, y = lay_out(shown, umap=study.umap, seed=seed).T
    placed = cells[["patient", *shown]].assign(cluster=clusters.assign(cells), x=x, y=y)
    drawn = figures.cluster_map(placed, "UMAP" if study.umap else "Principal component")
    correlations = clusters.correlations(found.clustered)
    numbers = correlations.add_prefix("cluster_").rename_axis("measure").reset_index()
    return {
        "cell_class": cells["cell_class"].iloc[0],
        "cells": len(values),
        "shown": len(shown),
        "map": save_figure(drawn, out, "cluster_map", placed),
        "correlations": save_figure(
            figures.correlation_map(correlations), out, "cluster_correlations", numbers
        ),
    }


def _examples(study: Study, slides: pd.DataFrame) -> dict[str, list[dict[str, str]]]:
    """A typical chosen tile from each of a few slides, drawn at random from each group."""
    slides = slides[slides["preview"].map(Path.exists)]
    slides = slides.sample(frac=1, random_state=study.choice.seed).drop_duplicates("patient")
    examples = {}
    for group, own in slides.groupby("group", dropna=False):
        title = "No label" if np.isnan(group) else f"{study.target}: {study.groups[int(group)]}"
        examples[f"{title} (predicted for the patient)" if study.by_call else title] = [
            {"slide": row.slide, "source": _picture(row.preview)}
            for row in own.head(_EXAMPLES).itertuples()
        ]
    return examples


def _picture(path: Path) -> str:
    with Image.open(path) as image:
        return image_source(np.asarray(image))
