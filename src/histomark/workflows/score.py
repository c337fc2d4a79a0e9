"""`score`: HER2 slides in; cells, readouts and the guideline's category out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from histomark.cytology.scan import TILE_PX
from histomark.cytology.table import read_cells, stream_cells
from histomark.ihc.category import grade_cells
from histomark.ihc.readouts import Areas
from histomark.ihc.scores import COLUMNS, score_cells
from histomark.ihc.settings import load_scoring
from histomark.recipes.loading import Changes, parse_changes
from histomark.reports.scoring import draw_slide, write_report
from histomark.runtime.files import read_json, write_csv, write_json
from histomark.runtime.outputs import claim, clear
from histomark.runtime.paths import Paths
from histomark.runtime.spread import STALL_S, CohortRun, Spread
from histomark.slides.reader import Slide
from histomark.slides.sources import SlideSource
from histomark.workflows.cells import RESULTS, plan_cells
from histomark.workflows.slide_cells import FindCells, Record

Rows = list[Record]

TABLES = ("scores.csv", "readouts.csv", "pieces.csv", "scoring.json", "report.html", "pages/*.html")
_FIRST = ("slide", "tumour_cells", "membrane_od_median", "her2_category", "her2_expression")


def score(
    slides: Paths | None,
    out: str | Path,
    *,
    regions: str | Path | None = None,
    calibration: str | Path | None = None,
    settings: Changes = (),
    segmenter: Paths = (),
    cells: str | Path | None = None,
    outlines: str | None = None,
    assume_mpp: float | None = None,
    geojson: bool = True,
    tile_px: int = TILE_PX,
    device: str = "auto",
    workers: int = 0,
    scheduler: str | None = None,
    shard: str | None = None,
    stall_s: float = STALL_S,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Score each slide, and return the rows of `out/scores.csv`.

    `settings`, such as "faint_od=8", change the defaults or the `calibration`. `cells` is a QuPath
    export or a label mask, or a folder of them; QuPath's own measurements need no `slides`.
    A slide whose results are up to date is skipped.
    `workers`, `scheduler`, `shard` and `stall_s` are those of `runtime.spread.Spread`.
    """
    spread = Spread(workers, scheduler, shard, stall_s, device)
    plan, sources = plan_cells(
        slides,
        out,
        load_scoring(calibration, parse_changes(settings)),
        regions=regions,
        segmenter=segmenter,
        cells=cells,
        outlines=outlines,
        assume_mpp=assume_mpp,
        geojson=geojson,
        tile_px=tile_px,
        device=device,
    )
    with spread.start() as cohort:
        cohort.prepare(plan.load)
        claim(plan.out, "score", plan.meaning(), results=RESULTS + TABLES, overwrite=overwrite)
        return run_scoring(ScoreSlide(**vars(plan)), sources, cohort)


@dataclass(frozen=True)
class ScoreSlide(FindCells):
    """Finds a slide's cells, and adds its scores and pictures to its record."""

    def finish(self, name: str, slide: Slide | None, record: Record) -> None:
        table = read_cells(self.path("cells", name), COLUMNS)
        areas = Areas(record["epithelium_mm2"], record["stroma_mm2"])
        scored = score_cells(
            table, areas, self.scoring, outlined=record["outlined"], flags=record["flags"]
        )
        table["grade"] = np.int8(-1)
        if "completeness" in table:
            table.loc[scored.tumour.index, "grade"] = grade_cells(scored.tumour, self.scoring)
        self.export(name, table, record)
        batches = stream_cells(table, self.path("outlines", name))
        record |= {
            "summary": scored.summary,
            "readouts": scored.readouts,
            "pieces": scored.pieces,
            "pictures": draw_slide(self.out, name, slide, scored, batches, self.scoring),
        }


def run_scoring(
    task: ScoreSlide, sources: Sequence[SlideSource], cohort: CohortRun | None = None
) -> pd.DataFrame:
    """Run the task on each slide, and build the cohort's tables and report from their records."""
    clear(task.out, TABLES)
    cohort = cohort or CohortRun(Spread(), None)
    summarise = partial(_write_tables, task)
    status = cohort.run(task, sources, task.out, description="Slides", summarise=summarise)
    return _score_table(_gather(task, status)[0])


def _gather(task: ScoreSlide, status: pd.DataFrame) -> tuple[Rows, Rows, Rows, dict[str, Path]]:
    """The rows of `scores.csv`, `readouts.csv` and `pieces.csv`, and the scored slides' records."""
    scores, readouts, pieces, records = [], [], [], {}
    for name, state, message in status[["slide", "status", "message"]].itertuples(index=False):
        slide = {"slide": name}
        if state != "ok":
            scores.append(slide | {"flags": f"{state}: {message}"})
            readouts.append(slide)
            continue
        records[name] = task.path("records", name)
        record = read_json(records[name])
        white = record.get("stains", {}).get("white", ())
        scores.append(slide | record["summary"] | {"white_rgb": " ".join(f"{v:g}" for v in white)})
        readouts.append(slide | record["readouts"])
        pieces += [slide | piece for piece in record["pieces"]]
    return scores, readouts, pieces, records


def _score_table(scores: Rows) -> pd.DataFrame:
    table = pd.DataFrame(scores)
    middle = [column for column in table if column not in (*_FIRST, "flags")]
    table = table.reindex(columns=[*_FIRST, *middle, "flags"]).round(4)
    return table.astype(
        {column: "Int64" for column in ("tumour_cells", "cells") if column in table}
    )


def _write_tables(task: ScoreSlide, status: pd.DataFrame) -> None:
    scores, readouts, pieces, records = _gather(task, status)
    write_csv(task.out / "scores.csv", _score_table(scores))
    write_csv(task.out / "readouts.csv", pd.DataFrame(readouts).round(6))
    piece_table = pd.DataFrame(pieces) if pieces else pd.DataFrame(columns=["slide", "piece"])
    write_csv(task.out / "pieces.csv", piece_table.round(4))
    locked = task.scoring.model_dump() | {"cells_from": task.cells_from}
    write_json(task.out / "scoring.json", locked)
    write_report(task.out, scores, records, locked)
