"""The commands that find cells and score them."""

from dataclasses import KW_ONLY

from histomark.options import groups as g
from histomark.options.arrays import Arrays
from histomark.options.declare import (
    File,
    Files,
    MaybeFile,
    MaybeTable,
    Settings,
    TableFile,
    option,
    required,
)

TILE_PX = 1536
MARKERS = "What to score: her2, ki67, er or pr on IHC, or tils on H&E."


class FindsCells(g.Writes, g.OnCluster, Arrays, g.InRegions, g.OnDevice, g.OwnCells):
    slides: Files = required(f"{g.SLIDES} QuPath's own measurements need none.", shell=None)
    out: File = g.out_folder()
    _: KW_ONLY
    calibration: MaybeFile = option(
        None, "The folder that `calibrate` wrote, or an earlier run's scoring.json.", metavar="PATH"
    )
    geojson: bool = option(
        True, "Write the cells for QuPath.", "Figures", flags=("--geojson/--no-geojson",)
    )
    tile_px: int = option(
        TILE_PX,
        "The side of a processing tile. Smaller takes less memory.",
        "Running",
        low=128,
        high=4096,
    )


class Cells(
    FindsCells, words="cells", preloads=".commands.cell_task .segmenters.cell_network.network numba"
):
    """Find, class and measure every cell.

    Writes:
        `cells/<slide>.parquet`, `outlines/<slide>.parquet`, `<slide>.geojson.gz` and `status.csv`.

    Returns:
        These slides' rows of `status.csv`.

    Example:
        >>> status = histomark.cells("slides/P001-HE.svs", "found", stain="he")
    """

    _: KW_ONLY
    stain: str = required("H&E, or haematoxylin with DAB.", choices=g.STAINS)


class Score(
    FindsCells, words="score", preloads=".commands.cells .segmenters.cell_network.network numba"
):
    """Score a marker cell by cell, with the guideline's category and continuous readouts.

    Writes:
        `scores.csv`, `readouts.csv`, `pieces.csv`, `scoring.json` and `report.html`, and all that
        `cells` writes. `--tma` adds `patients.csv` and `arrays/`, and `--review` `changes.csv`.

    Returns:
        These slides' rows of `scores.csv`.

    Example:
        >>> scores = histomark.score("controls", "scored", settings={"faint_od": 8})
    """

    _: KW_ONLY
    marker: str = option("her2", MARKERS)
    settings: Settings = g.changes("Change a threshold, such as faint_od=8.")
    review: MaybeFile = option(
        None, "Apply the corrections and sign-offs that `view` saved in this folder.", metavar="DIR"
    )


class Calibrate(g.Writes, g.OnWorkers, g.InRegions, g.OnDevice, g.OwnSegmenters, words="calibrate"):
    """Set stain vectors and thresholds on your laboratory's control slides.

    Writes:
        `calibration.json` and `controls.csv`, and all that `score` writes for the controls.

    Returns:
        The rows of `controls.csv`.

    Example:
        >>> controls = histomark.calibrate("controls/controls.csv", "our_assay")
    """

    controls: TableFile = required("A table of `slide` and `score`, with each of 0, 1+, 2+ and 3+.")
    out: File = g.out_folder()
    _: KW_ONLY
    slides: MaybeFile = option(None, "The slides' folder, if not the table's.", metavar="DIR")
    marker: str = option("her2", "What the controls are stained for: her2, ki67, er or pr.")
    workers: int = g.worker_count(shell=0)


class Panel(g.Writes, words="panel"):
    """Put each patient's markers in one table, with the surrogate subtype.

    Writes:
        `panel.csv`.

    Returns:
        Its rows.

    Example:
        >>> table = histomark.panel(["array_er", "array_pr", "array_her2"], "subtypes")
    """

    scores: Files = required("The folders that `score` wrote, one for each marker.")
    out: File = g.out_folder()
    _: KW_ONLY
    slide_table: MaybeTable = option(
        None, "A table of `slide` and `patient`, unless slides are named after patients.", "Table"
    )
    ki67_high: float = option(
        20.0, "The Ki-67 index from which a luminal cancer is B-like.", "Method", low=0, high=100
    )
