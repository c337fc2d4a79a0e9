"""The command that shows what a model looked at."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import histomark
from histomark.cli import options as o
from histomark.cli.models import Tumour
from histomark.cli.output import finish_slides

app = Typer()


@app.command()
def explain(
    run: o.Run,
    slides: Annotated[
        list[Path], Argument(help="Slides or folders of them. Feature files alone give no tissue.")
    ],
    out: o.Out,
    target: Annotated[
        str | None, Option(metavar="COL", help="Which model, if the run has several.")
    ] = None,
    for_class: Annotated[
        str | None,
        Option("--class", help="The class to explain, if not the positive or the likeliest."),
    ] = None,
    top: Annotated[int, Option(help="How many tiles to show each way.")] = 6,
    maps: Annotated[int, Option(help="How many of those get activation maps.")] = 3,
    noisy_copies: Annotated[int, Option(help="Copies of a tile for Smooth Grad-CAM.")] = 4,
    features: Annotated[
        list[Path] | None, Option(metavar="DIR", help="These slides' stored feature files.")
    ] = None,
    table: Annotated[
        Path | None, Option(help="Chooses the slides, and gives their patients and labels.")
    ] = None,
    where: o.Where = None,
    slide_table: o.SlideTable = None,
    patient_column: o.PatientColumn = None,
    slide_column: o.SlideColumn = None,
    weights: o.Weights = None,
    tumour: Tumour = None,
    assume_mpp: o.AssumeMpp = None,
    regions: o.Regions = None,
    device: o.Device = "auto",
    workers: o.Workers = 1,
    scheduler: o.Scheduler = None,
    shard: o.Shard = None,
    stall_s: o.StallS = o.STALL_S,
    overwrite: o.Overwrite = False,
) -> None:
    """Map the evidence for and against a prediction, and test that it is faithful."""
    finish_slides(histomark.explain(**o.given(locals())), out / "report.html")
