"""The commands that find cells and score HER2."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import histomark
from histomark.cli import options as o
from histomark.cli.output import finish, finish_slides, print_table

app = Typer()

_NO_SLIDES: dict[str, Any] = {"slides": None}

Slides = Annotated[
    list[Path] | None,
    Argument(help="Slide files, folders of them, or a table with a `slide` column."),
]
Segmenter = Annotated[
    list[Path] | None, Option(metavar="DIR", help="A network from `segmenter train`. Repeatable.")
]
Cells = Annotated[
    Path | None,
    Option(
        metavar="PATH",
        help="Use these cells: QuPath GeoJSON, a QuPath table or a label mask, named after its "
        "slide, or a folder of them. With no slides, QuPath's own measurements are used.",
    ),
]
Outlines = Annotated[
    str | None, Option(metavar="cells|nuclei", help="What the masks or detections outline.")
]
Calibration = Annotated[
    Path | None, Option(metavar="PATH", help="From `calibrate`, or an earlier run's scoring.json.")
]
Geojson = Annotated[bool, Option("--geojson/--no-geojson", help="Write the cells for QuPath.")]
TilePx = Annotated[int, Option(help="The side of a processing tile. Smaller takes less memory.")]


@app.command()
def cells(
    out: o.Out,
    stain: Annotated[str, Option(metavar="he|ihc", help="H&E, or haematoxylin with DAB.")],
    slides: Slides = None,
    regions: o.Regions = None,
    segmenter: Segmenter = None,
    cells: Cells = None,
    outlines: Outlines = None,
    calibration: Calibration = None,
    assume_mpp: o.AssumeMpp = None,
    geojson: Geojson = True,
    tile_px: TilePx = 1536,
    device: o.Device = "auto",
    workers: o.Workers = 1,
    scheduler: o.Scheduler = None,
    shard: o.Shard = None,
    stall_s: o.StallS = o.STALL_S,
    overwrite: o.Overwrite = False,
) -> None:
    """Find, class and measure every cell. A rerun skips what is done."""
    status = histomark.cells(**_NO_SLIDES | o.given(locals()))
    finish_slides(status, out / "status.csv")


@app.command()
def score(
    out: o.Out,
    slides: Slides = None,
    regions: o.Regions = None,
    calibration: Calibration = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change a setting, such as faint_od=8."),
    ] = None,
    segmenter: Segmenter = None,
    cells: Cells = None,
    outlines: Outlines = None,
    assume_mpp: o.AssumeMpp = None,
    geojson: Geojson = True,
    tile_px: TilePx = 1536,
    device: o.Device = "auto",
    workers: o.Workers = 1,
    scheduler: o.Scheduler = None,
    shard: o.Shard = None,
    stall_s: o.StallS = o.STALL_S,
    overwrite: o.Overwrite = False,
) -> None:
    """Score HER2 slides: membrane density, readouts and the ASCO/CAP category."""
    scores = histomark.score(**_NO_SLIDES | o.given(locals()))
    from histomark.runtime.files import read_csv

    status = read_csv(out / "status.csv")  # this holds other shards' slides too
    finish_slides(status[status["slide"].isin(scores["slide"])], out / "report.html")


@app.command()
def calibrate(
    controls: Annotated[
        Path, Argument(help="A table of `slide` and `her2_category`, with 0, 1+, 2+ and 3+.")
    ],
    out: o.Out,
    slides: Annotated[
        Path | None, Option(metavar="DIR", help="The slides' folder, if not the table's.")
    ] = None,
    regions: o.Regions = None,
    segmenter: Segmenter = None,
    assume_mpp: o.AssumeMpp = None,
    device: o.Device = "auto",
    overwrite: o.Overwrite = False,
) -> None:
    """Set stain vectors and thresholds on your laboratory's control slides."""
    table = histomark.calibrate(**o.given(locals()))
    print_table(table)
    wrong = int((~table["agrees"]).sum())
    advice = f"Look at {out / 'report.html'} first." if wrong else f"Use --calibration {out}"
    finish(f"{len(table) - wrong} of {len(table)} controls get their own score. {advice}", wrong)
