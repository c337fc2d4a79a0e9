"""The commands that turn H&E slides into features."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import histomark
from histomark.cli import options as o
from histomark.cli.output import finish_slides, print_table

app = Typer()

ENCODER_HELP = (
    "A name from `histomark encoders`, a timm hub id or a local folder. For a real study choose "
    "a pathology encoder: midnight is the one that is both ungated and permissively licensed."
)


@app.command()
def inspect(
    slides: o.Slides,
    out: o.Out,
    tile_um: Annotated[float, Option(help="The side of a tile in microns.")] = 128.0,
    keep_fat: Annotated[bool, Option("--keep-fat/--drop-fat", help="Count fat as tissue.")] = True,
    assume_mpp: o.AssumeMpp = None,
    regions: o.Regions = None,
    workers: o.Workers = 1,
    scheduler: o.Scheduler = None,
    shard: o.Shard = None,
    stall_s: o.StallS = o.STALL_S,
    overwrite: o.Overwrite = False,
) -> None:
    """Check slides: pixel size, tissue, ink and blur."""
    status = histomark.inspect(**o.given(locals()))
    finish_slides(status, out / "report.html")


@app.command()
def extract(
    slides: o.Slides,
    out: o.Out,
    encoder: Annotated[str | None, Option(help=ENCODER_HELP)] = None,
    weights: o.Weights = None,
    tile_um: Annotated[
        float | None, Option(help="The side of a tile in microns: 128, unless the recipe differs.")
    ] = None,
    recipe: o.RecipeName = "linear",
    settings: o.Settings = None,
    assume_mpp: o.AssumeMpp = None,
    regions: o.Regions = None,
    tumour: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the tiles that this classifier calls tumour.")
    ] = None,
    device: o.Device = "auto",
    workers: o.Workers = 1,
    scheduler: o.Scheduler = None,
    shard: o.Shard = None,
    stall_s: o.StallS = o.STALL_S,
    overwrite: o.Overwrite = False,
) -> None:
    """Turn slides into tile features. A rerun skips what is done."""
    status = histomark.extract(**o.given(locals()))
    finish_slides(status, out / "status.csv")


def tumour_map(
    segmenter: Annotated[Path, Argument(help="The folder of a tumour classifier.")],
    slides: o.Slides,
    out: o.Out,
    threshold: Annotated[float, Option(help="The least probability of a tumour tile.")] = 0.5,
    assume_mpp: o.AssumeMpp = None,
    device: o.Device = "auto",
    workers: o.Workers = 1,
    scheduler: o.Scheduler = None,
    shard: o.Shard = None,
    stall_s: o.StallS = o.STALL_S,
    overwrite: o.Overwrite = False,
) -> None:
    """Draw each slide's tumour, as a picture and as outlines for QuPath."""
    status = histomark.tumour_map(**o.given(locals()))
    finish_slides(status, out / "status.csv")


@app.command()
def encoders() -> None:
    """List the encoders, with licence, gating and pretraining data."""
    table = histomark.list_encoders()
    print_table(table.assign(gated=table["gated"].map({True: "yes", False: "no"})))
