"""The command that measures the tissue that a model relies on."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

import histomark
from histomark.cli import options as o
from histomark.cli.output import finish, finish_slides

app = Typer()


@app.command()
def morphology(
    run: o.Run,
    slides: o.Slides,
    out: o.Out,
    table: Annotated[
        Path | None, Option(help="Patients and their labels. The run's own patients need none.")
    ] = None,
    target: Annotated[str | None, Option(help="Which model, if the run has several.")] = None,
    for_class: Annotated[
        str | None, Option("--class", help="The class to compare with the rest.")
    ] = None,
    tiles: Annotated[
        str, Option(metavar="evidence|attention|confident", help="How tiles are chosen.")
    ] = "evidence",
    share: Annotated[float, Option(help="The top share, by evidence or attention.")] = 0.2,
    confidence: Annotated[float, Option(help="The score that a confident tile passes.")] = 0.9,
    max_tiles: Annotated[int, Option(help="Measure at most this many tiles a slide.")] = 100,
    texture_mpp: Annotated[float, Option(help="The pixel size for texture, in microns.")] = 0.5,
    cells: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="Use these cells: the output of `cells`, or a folder of QuPath exports, label "
            "masks or MoNuSAC-style XML, each named after its slide.",
        ),
    ] = None,
    outlines: Annotated[
        str | None,
        Option(metavar="cells|nuclei", help="What the XML, masks or detections outline."),
    ] = None,
    segmenter: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="A network from `segmenter train`. Repeatable."),
    ] = None,
    clusters: Annotated[int, Option(help="The number of cell clusters, or 0 for none.")] = 6,
    umap: Annotated[
        bool, Option("--umap", help="Map the clusters with UMAP, which needs the umap extra.")
    ] = False,
    by: Annotated[
        str, Option(metavar="truth|call", help="Group by the label, or the call (descriptive).")
    ] = "truth",
    per_cell: Annotated[
        bool, Option("--per-cell", help="Test single cells and tiles (descriptive).")
    ] = False,
    features: Annotated[
        list[Path] | None, Option(metavar="DIR", help="These slides' stored features. Repeatable.")
    ] = None,
    where: o.Where = None,
    slide_table: o.SlideTable = None,
    patient_column: o.PatientColumn = None,
    slide_column: o.SlideColumn = None,
    weights: o.Weights = None,
    tumour: Annotated[
        Path | None, Option(metavar="DIR", help="The tumour classifier, if the model used one.")
    ] = None,
    assume_mpp: o.AssumeMpp = None,
    regions: o.Regions = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    workers: o.Workers = 1,
    scheduler: o.Scheduler = None,
    shard: o.Shard = None,
    stall_s: o.StallS = o.STALL_S,
    overwrite: o.Overwrite = False,
) -> None:
    """Compare texture, cell shape and lymphocytes in the tiles that a model relies on."""
    result = histomark.morphology(**o.given(locals()))
    finish(str(result))
    finish_slides(result.status, out / "report.html")
