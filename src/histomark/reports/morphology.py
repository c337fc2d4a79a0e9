"""The report of `morphology`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from histomark.explanations.cell_clusters import lay_out
from histomark.explanations.cell_summaries import COMPOSITION, FEWEST_CELLS, TEXTURE
from histomark.explanations.comparison import Comparison
from histomark.explanations.tile_choice import TileChoice
from histomark.reports import morphology_figures as figures
from histomark.reports.page import image_source, save_figure, write_page
from histomark.stats.group_tests import FALSE_DISCOVERY_RATE, FEWEST_IN_GROUP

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
