"""`morphology`: measure the tissue that a model relies on, and compare it between groups."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import pandas as pd

from histomark.cytology.outlines import Outlined
from histomark.explanations.cell_clusters import check_umap
from histomark.explanations.cell_files import find_cell_files
from histomark.explanations.tile_choice import TileChoice
from histomark.runtime.errors import InputError, some
from histomark.runtime.outputs import claim, clear
from histomark.runtime.paths import Paths, as_paths
from histomark.runtime.spread import STALL_S, Spread
from histomark.workflows.explained_cohort import POOLED, ExplainedCohort
from histomark.workflows.morphology_cohort import MorphologyResult, compare_cohort
from histomark.workflows.morphology_slides import MeasureTiles, has_attention

COHORT_RESULTS = ("report.html", "tests.csv", "patients.csv", "figures/*.svg", "figures/*.csv")
RESULTS = (*COHORT_RESULTS, "status.csv", "records", "tiles", "cells", "previews", POOLED)
_MOST_CLUSTERS = 12
_WAITING = "Other shards have slides left. The last to end compares the patients."


def morphology(
    run: str | Path,
    slides: Paths,
    out: str | Path,
    *,
    table: str | Path | None = None,
    target: str | None = None,
    for_class: str | None = None,
    tiles: str = "evidence",
    share: float = 0.2,
    confidence: float = 0.9,
    max_tiles: int = 100,
    texture_mpp: float = 0.5,
    cells: str | Path | None = None,
    outlines: str | None = None,
    segmenter: Paths = (),
    clusters: int = 6,
    umap: bool = False,
    by: str = "truth",
    per_cell: bool = False,
    features: Paths | None = None,
    where: Sequence[str] = (),
    slide_table: str | Path | None = None,
    patient_column: str | None = None,
    slide_column: str | None = None,
    weights: str | Path | None = None,
    tumour: str | Path | None = None,
    assume_mpp: float | None = None,
    regions: str | Path | None = None,
    seed: int = 0,
    device: str = "auto",
    workers: int = 0,
    scheduler: str | None = None,
    shard: str | None = None,
    stall_s: float = STALL_S,
    overwrite: bool = False,
) -> MorphologyResult:
    """Compare texture and cells in each H&E slide's top tiles, and write `out/report.html`.

    Each patient gives one summary of each measure, which is tested against their true label.
    `by="call"` and `per_cell` give the papers' analyses, which are only descriptive. A slide whose
    measurements are up to date is skipped. `workers`, `scheduler`, `shard` and `stall_s` are
    those of `runtime.spread.Spread`.
    """
    out, by = Path(out), by.lower()
    spread = Spread(workers, scheduler, shard, stall_s, device)
    choice = TileChoice(tiles.lower(), share, confidence, max_tiles, seed)
    segmenters = tuple(as_paths(segmenter))
    outlined = _check_cells(cells, outlines, segmenters, out)
    _check_options(by, clusters, texture_mpp, umap)
    cell_files = None if cells is None else find_cell_files(Path(cells), outlined)
    explained = ExplainedCohort(
        run,
        slides,
        out,
        target=target,
        for_class=for_class,
        features=features,
        table=table,
        where=where,
        slide_table=slide_table,
        patient_column=patient_column,
        slide_column=slide_column,
        weights=weights,
        tumour=tumour,
        assume_mpp=assume_mpp,
        regions=regions,
        device=device,
        overwrite=overwrite,
    )
    _check_model(explained, choice, by)
    names = [case.name for case in explained.cases]
    if cell_files and not any(name.casefold() in cell_files for name in names):
        raise InputError(
            f"No file in {cells} is named after a slide. It has {some(cell_files, 3)}, and the "
            f"slides are {some(names, 3)}."
        )
    cells_from = f"imported {outlined or 'cells'}" if cell_files else "untrained"
    if segmenters:
        from histomark.segmenters.cascade import cascade_revision  # which takes seconds

        cells_from = f"segmenter {cascade_revision(segmenters)}"
    task = MeasureTiles(
        explained.explainer, out, choice, texture_mpp, cell_files, outlined, segmenters, cells_from
    )
    analysis: dict[str, Any] = {"by": by, "per_cell": per_cell, "clusters": clusters}
    result = MorphologyResult(out, pd.DataFrame(), pd.DataFrame(), pd.DataFrame(), _WAITING)

    def take_folder() -> None:
        settings = explained.identity | task.meaning | analysis
        claim(out, "morphology", settings, results=RESULTS, overwrite=overwrite)
        clear(out, COHORT_RESULTS)

    def summarise(status: pd.DataFrame) -> None:
        nonlocal result
        result = compare_cohort(explained, task, status, umap=umap, **analysis)

    status = explained.process(task, spread, take_folder, summarise)
    return replace(result, status=status)


def _check_cells(
    cells: str | Path | None, outlines: str | None, segmenters: tuple[Path, ...], out: Path
) -> Outlined | None:
    outlines = outlines and outlines.lower()
    if outlines not in (None, "cells", "nuclei") or (outlines and cells is None):
        raise InputError(f"--outlines is '{outlines}'. Give cells or nuclei, along with --cells.")
    if cells is not None and segmenters:
        raise InputError("--cells takes the place of finding cells, so leave --segmenter out.")
    if cells is not None:
        given, written = Path(cells).resolve(), out.resolve()
        if given.is_relative_to(written) or written.is_relative_to(given):
            raise InputError(f"-o {out} and --cells {cells} overlap. Choose another -o.")
    return cast(Outlined | None, outlines)


def _check_options(by: str, clusters: int, texture_mpp: float, umap: bool) -> None:
    if by not in ("truth", "call"):
        raise InputError(f"--by is '{by}'. Give truth or call.")
    if clusters == 1 or not 0 <= clusters <= _MOST_CLUSTERS:
        raise InputError(f"--clusters is {clusters}. Give 2 to {_MOST_CLUSTERS}, or 0 for none.")
    if not 0.2 <= texture_mpp <= 4:
        raise InputError(f"--texture-mpp is {texture_mpp}. Give 0.2 to 4 microns a pixel.")
    if umap:
        check_umap()


def _check_model(explained: ExplainedCohort, choice: TileChoice, by: str) -> None:
    target = explained.model.target
    if any(case.entry.source is None for case in explained.cases):
        raise InputError("Cells are measured on pixels. Give the slides, and not only features.")
    if explained.output is None:
        raise InputError(
            f"'{target.name}' has the classes {some(target.classes, 10)}. Name the one to compare "
            "with the rest after --class."
        )
    if target.event and by == "truth":
        raise InputError("Survival gives no true groups. Add --by call to split by predicted risk.")
    if choice.rule == "attention" and not has_attention(explained.model):
        raise InputError("This model has no attention. Use --tiles evidence.")
    if choice.rule == "confident" and not target.classes:
        raise InputError(f"'{target.name}' has no classes to be sure of. Use --tiles evidence.")
