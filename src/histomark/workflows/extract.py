"""`extract`: slides in, one file of tile features for each."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from histomark.cohorts.slide_lists import resolve_slides
from histomark.recipes.loading import Changes, load_recipe, parse_changes
from histomark.runtime.outputs import claim
from histomark.runtime.paths import Paths
from histomark.runtime.progress import log
from histomark.runtime.spread import STALL_S, Spread
from histomark.slides.annotations import regions_folder
from histomark.slides.pixel_size import check_assumed
from histomark.slides.sources import SlideSource
from histomark.tiling.extraction import Extraction


def extract(
    slides: Paths,
    out: str | Path,
    *,
    encoder: str | Path | None = None,
    weights: str | Path | None = None,
    tile_um: float | None = None,
    recipe: str | Path = "linear",
    settings: Changes = (),
    assume_mpp: float | None = None,
    regions: str | Path | None = None,
    tumour: str | Path | None = None,
    device: str = "auto",
    workers: int = 0,
    scheduler: str | None = None,
    shard: str | None = None,
    stall_s: float = STALL_S,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write `out/<slide>.h5` for each slide, and return their rows of `out/status.csv`.

    The recipe's `tiles` and `encoder` sections apply, changed by `settings` and then by
    `encoder`, `weights`, `tile_um` and `tumour`, the folder of a classifier whose tumour tiles
    are kept. A slide whose file is up to date is skipped. The rows also say that, in `skipped`,
    and give `read_wait_s` and `model_s`. `workers`, `scheduler`, `shard` and `stall_s` are those
    of `runtime.spread.Spread`.
    """
    spread = Spread(workers, scheduler, shard, stall_s, device)
    options = {
        "encoder.name": encoder,
        "encoder.weights": weights,
        "tiles.size_um": tile_um,
        "tiles.tumour": tumour,
    }
    given = {key: str(value) for key, value in options.items() if value is not None}
    chosen = load_recipe(recipe, parse_changes(settings) | given)
    sources = resolve_slides(slides)
    task = Extraction(
        Path(out), chosen.tiles, chosen.encoder, device, assume_mpp, regions_folder(regions)
    )
    return run_extraction(task, sources, overwrite=overwrite, spread=spread)


def run_extraction(
    task: Extraction,
    sources: Sequence[SlideSource],
    *,
    overwrite: bool,
    spread: Spread | None = None,
) -> pd.DataFrame:
    """Load the encoder, claim the folder, and run the task on every slide."""
    check_assumed(task.assume_mpp)
    with (spread or Spread()).start() as cohort:
        meaning = cohort.prepare(task.spec).model_dump(exclude={"encoder"})
        claim(task.out, "extract", meaning, results=["status.csv", "*.h5"], overwrite=overwrite)
        status = cohort.run(task, sources, task.out, description="Slides")
    if "skipped" in status:
        done = status["skipped"].dropna()
        log.info(
            "%d encoded and %d up to date: %.1f s waiting for tiles, %.1f s in the model.",
            *((~done).sum(), done.sum(), status["read_wait_s"].sum(), status["model_s"].sum()),
        )
    return status
