"""What training and testing the tumour classifier share: their slides and outlines."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from histomark.cohorts.slide_lists import resolve_slides
from histomark.runtime.errors import InputError, some
from histomark.runtime.paths import Paths, as_paths
from histomark.runtime.runner import run_slides
from histomark.segmenters.overlap import stated_patients
from histomark.slides.pixel_size import check_assumed
from histomark.slides.sources import SlideSource
from histomark.tiling.tumour_survey import TumourSurvey


def tumour_cohort(
    slides: Paths, assume_mpp: float | None
) -> tuple[list[SlideSource], dict[str, str]]:
    """The slides, and the patient of each one for which a table or a TCGA name gives one."""
    check_assumed(assume_mpp)
    paths = as_paths(slides)
    sources = resolve_slides(paths)
    return sources, {name: own for name, own in stated_patients(paths, sources).items() if own}


def outline_folders(folders: Sequence[str | Path]) -> tuple[Path, ...]:
    """The folders of outlines, checked before the first slide."""
    if absent := [str(folder) for folder in folders if not Path(folder).is_dir()]:
        raise InputError(f"{some(absent)} is not a folder of <slide>.geojson or <slide>.xml files.")
    return tuple(map(Path, folders))


def surveyed(
    survey: TumourSurvey, sources: list[SlideSource]
) -> tuple[pd.DataFrame, list[SlideSource]]:
    """Survey each slide. Returns the rows of `status.csv`, and the slides that gave tiles."""
    status = run_slides(survey, sources, survey.out, description="Slides")
    done = [s for s, state in zip(sources, status["status"], strict=True) if state == "ok"]
    if not done:
        raise InputError(f"No slide gave any tiles. {sources[0].name}: {status['message'][0]}")
    return status, done
