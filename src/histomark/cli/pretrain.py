"""The commands that make an encoder and look into one."""

from typing import Annotated

from typer import Option, Typer

import histomark
from histomark.cli import options as o
from histomark.cli.output import finish_slides

app = Typer()


@app.command()
def pretrain(
    slides: o.Slides,
    out: o.Out,
    start_from: Annotated[
        str | None,
        Option(help="A timm transformer to start from: a name, hub id or folder. Else random."),
    ] = None,
    weights: o.Weights = None,
    tile_um: Annotated[
        float | None, Option(help="The side of a tile in microns: 128, unless the recipe differs.")
    ] = None,
    recipe: Annotated[str, Option(help="The recipe whose choice of tiles to use.")] = "linear",
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="SECTION.KEY=VALUE", help="Change dino.* or tiles.*. Repeatable."),
    ] = None,
    assume_mpp: o.AssumeMpp = None,
    regions: o.Regions = None,
    device: o.Device = "auto",
    workers: Annotated[
        int | None, Option(min=0, help="Processes that read and crop tiles for each GPU.")
    ] = None,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
) -> None:
    """Train an encoder on unlabelled slides with DINO. A rerun goes on where it stopped."""
    result = histomark.pretrain(**o.given(locals()))
    if result.leads:
        finish_slides(result.status, out / "report.html")


@app.command()
def attention(
    slides: o.Slides,
    out: o.Out,
    encoder: Annotated[str, Option(help="A vision transformer: a name, hub id or folder.")],
    weights: o.Weights = None,
    tiles: Annotated[int, Option(min=1, help="Random tiles to show from each slide.")] = 4,
    at: Annotated[
        list[str] | None,
        Option(metavar="X,Y", help="Show the tile centred on this level-0 pixel. Repeatable."),
    ] = None,
    tile_um: Annotated[
        float | None, Option(help="The side of a tile in microns: as in `pretrain`, or else 128.")
    ] = None,
    assume_mpp: o.AssumeMpp = None,
    device: o.Device = "auto",
    seed: o.Seed = 0,
    workers: o.Workers = 1,
    scheduler: o.Scheduler = None,
    shard: o.Shard = None,
    stall_s: o.StallS = o.STALL_S,
    overwrite: o.Overwrite = False,
) -> None:
    """Show where each head of an encoder looks in a few tiles."""
    status = histomark.attention_maps(**o.given(locals()))
    finish_slides(status, out / "report.html")
