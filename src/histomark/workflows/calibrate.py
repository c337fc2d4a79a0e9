"""`calibrate`: set stain vectors and thresholds on a laboratory's own control slides."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histomark.cohorts.matching import FileMatcher
from histomark.cohorts.slide_lists import SLIDE_COLUMNS
from histomark.cohorts.tables import read_table
from histomark.cytology.stains import Stains, optical_density
from histomark.cytology.survey import sample_fields, survey_slide
from histomark.cytology.table import read_cells
from histomark.ihc.calibration import control_level, stain_vectors, thresholds
from histomark.ihc.category import CATEGORIES
from histomark.ihc.readouts import tumour_cells
from histomark.ihc.scores import COLUMNS
from histomark.ihc.settings import Scoring, load_scoring
from histomark.runtime.errors import InputError, SlideError, some
from histomark.runtime.files import write_csv, write_json
from histomark.runtime.outputs import claim, clear
from histomark.runtime.paths import Paths
from histomark.slides.annotations import regions_file
from histomark.slides.reader import open_slide
from histomark.slides.sources import SlideSource
from histomark.workflows.cells import RESULTS, plan_cells
from histomark.workflows.score import TABLES, ScoreSlide, run_scoring
from histomark.workflows.slide_cells import FindCells

SCORE_COLUMNS = ("her2_category", "her2_score", "ihc_score", "score", "her2")
_WRITTEN = ("calibration.json", "controls.csv")


def calibrate(
    controls: str | Path,
    out: str | Path,
    *,
    slides: str | Path | None = None,
    regions: str | Path | None = None,
    segmenter: Paths = (),
    assume_mpp: float | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write `out/calibration.json`, and return the rows of `out/controls.csv`.

    `controls` is a table of `slide` and `her2_category`, with each of 0, 1+, 2+ and 3+ at least
    once. The slides are in the folder `slides`, or else beside the table.
    """
    plan, sources = plan_cells(
        [controls, *([slides] if slides else [])],
        out,
        Scoring(),
        regions=regions,
        segmenter=segmenter,
        assume_mpp=assume_mpp,
        geojson=False,
        device=device,
    )
    known = _known_scores(Path(controls), sources)
    meaning = {"controls": known, "cells_from": plan.cells_from, "regions": regions is not None}
    plan.load()
    claim(plan.out, "calibrate", meaning, results=RESULTS + TABLES + _WRITTEN, overwrite=overwrite)
    clear(plan.out, _WRITTEN)

    colours = _colours(plan, sources, known)
    task = ScoreSlide(**vars(replace(plan, scoring=load_scoring(changes=colours))))
    _require_categories(run_scoring(task, sources))
    level, by_score = {}, defaultdict(list)
    for name, score in known.items():
        tumour = tumour_cells(read_cells(task.path("cells", name), COLUMNS), task.scoring)
        level[name] = control_level(tumour, task.scoring)
        by_score[score].append(level[name])

    scoring = load_scoring(changes=colours | thresholds(by_score))
    scores = run_scoring(replace(task, scoring=scoring), sources)
    table = scores[["slide", "tumour_cells", "her2_category"]].assign(
        expected=[CATEGORIES[known[name]] for name in scores["slide"]],
        level_od=scores["slide"].map(level).round(2),
    )
    table["agrees"] = table["her2_category"] == table["expected"]
    write_csv(plan.out / "controls.csv", table)
    write_json(plan.out / "calibration.json", scoring.model_dump())
    return table


def _known_scores(path: Path, sources: Sequence[SlideSource]) -> dict[str, int]:
    """Each control's position in `CATEGORIES`."""
    if problems := [source.problem for source in sources if source.problem]:
        raise InputError(problems[0])
    table = read_table(path, expect=["slide", *SCORE_COLUMNS])
    column = table.column(*SCORE_COLUMNS, remedy="Give each control's score as 0, 1+, 2+ or 3+.")
    names = table.frame[table.column(*SLIDE_COLUMNS)]
    matcher = FileMatcher(list(names), [(source.name, source.path) for source in sources])
    known: dict[str, int] = {}
    for line, cell in table.frame[column][names != ""].items():
        score = re.fullmatch(r"(?:ihc|her2)?\s*\+?([0-3])(?:[.,]0+)?\s*\+?", cell.lower())
        if score is None:
            raise InputError(f"{path}, line {line}: '{cell}' is not 0, 1+, 2+ or 3+. Correct it.")
        file = matcher.find(names[line])
        if file is None or known.setdefault(file[0], int(score[1])) != int(score[1]):
            raise InputError(f"{path}, line {line}: give '{names[line]}' one file and one score.")
    if missing := [name for score, name in enumerate(CATEGORIES) if score not in known.values()]:
        raise InputError(
            f"{path} has no control with the score {some(missing)}. Thresholds lie between "
            "neighbouring scores, so all four are needed."
        )
    return known


def _colours(
    plan: FindCells, sources: Sequence[SlideSource], known: dict[str, int]
) -> dict[str, Any]:
    """The stain vectors and the usual white point of the controls."""
    densities, whites = defaultdict(list), []
    for source in sources:
        try:
            regions = plan.regions and regions_file(plan.regions, source.name)
            with open_slide(source, assume_mpp=plan.assume_mpp) as slide:
                survey = survey_slide(slide, "ihc", Stains(), regions=regions)
                fields = sample_fields(slide, survey.overview, survey.tissue)
        except SlideError as error:
            raise InputError(f"The control {source.name} cannot be used. {error}") from error
        if not fields:
            raise InputError(f"No tissue was found on the control {source.name}. Leave it out.")
        whites += [survey.stains.white] * (survey.white_source == "glass")
        for field in fields:
            od = optical_density(field, survey.stains.white)
            densities[known[source.name]].append(od[::2, ::2].reshape(-1, 3))
    haematoxylin, dab = stain_vectors(np.concatenate(densities[0]), np.concatenate(densities[3]))
    white = np.median(whites, axis=0).tolist() if whites else None
    return {"haematoxylin": haematoxylin, "dab": dab, "usual_white": white}


def _require_categories(scores: pd.DataFrame) -> None:
    for name, flags in scores[scores["her2_category"].isna()][["slide", "flags"]].to_numpy():
        raise InputError(f"The control {name} cannot be used: {flags}.")
