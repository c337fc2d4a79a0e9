"""The command that draws the clusters of a slide's tiles."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import histomark
from histomark.cli import options as o
from histomark.cli.output import finish_slides

app = Typer()


@app.command("clusters")
def cluster_map(
    features: Annotated[list[Path], Argument(help="Feature files, or folders of them.")],
    out: o.Out,
    slides: Annotated[
        list[Path] | None, Option(help="A slide, folder or table to draw over. Repeatable.")
    ] = None,
    clusters: Annotated[int, Option(help="The number of clusters in each slide.")] = 50,
    assume_mpp: o.AssumeMpp = None,
    workers: o.Workers = 1,
    scheduler: o.Scheduler = None,
    shard: o.Shard = None,
    stall_s: o.StallS = o.STALL_S,
    overwrite: o.Overwrite = False,
) -> None:
    """Draw the k-means clusters of each slide's tiles."""
    status = histomark.cluster_map(**o.given(locals()))
    finish_slides(status, out / "report.html")
