"""The commands that train segmenters on annotations, and test them against annotators."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

import histomark
from histomark.cli import options as o
from histomark.cli.output import finish, finish_slides
from histomark.cli.slides import tumour_map

app = Typer()
group = Typer(no_args_is_help=True, help="Train segmenters on annotations, and test them.")
app.add_typer(group, name="segmenter")

TASKS = "epithelium, cells, lymphocytes or tumour."

Segmenters = Annotated[
    list[Path] | None,
    Option("--segmenter", metavar="DIR", help="A folder that `segmenter train` wrote. Repeatable."),
]
Outlines = Annotated[
    str, Option(help="nuclei or cells: what outlines are, where no class or file name says.")
]
Classes = Annotated[
    list[str] | None,
    Option(
        "--classes",
        "--tumour-class",
        metavar="A,B",
        help="The class names, or the mask values, that count for the task. Repeatable.",
    ),
]
Complete = Annotated[
    bool, Option("--complete", help="A file that outlines no field annotates its whole image.")
]
Unlabelled = Annotated[int | None, Option(help="The mask value of pixels that were not annotated.")]


@group.command()
def propose(
    slides: o.Slides,
    centres: Annotated[
        Path,
        Option(
            "--centres", "--annotations", metavar="DIR", help="Each slide's clicked cell centres."
        ),
    ],
    out: o.Out,
    segmenters: Segmenters = None,
    stain: Annotated[str, Option(help="ihc or he.")] = "ihc",
    assume_mpp: o.AssumeMpp = None,
    device: o.Device = "auto",
    workers: o.Workers = 1,
    scheduler: o.Scheduler = None,
    shard: o.Shard = None,
    stall_s: o.StallS = o.STALL_S,
    overwrite: o.Overwrite = False,
) -> None:
    """Turn clicked cell centres into outlines to correct in QuPath."""
    status = histomark.segmenter_propose(**o.given(locals()))
    finish_slides(status, out)


@group.command()
def train(
    slides: o.Slides,
    annotations: Annotated[
        list[Path],
        Option(
            metavar="DIR", help="Annotation files or masks, named after the slides. Repeatable."
        ),
    ],
    task: Annotated[str, Option(help=TASKS)],
    out: o.Out,
    outlines: Outlines = "nuclei",
    classes: Classes = None,
    complete: Complete = False,
    unlabelled: Unlabelled = None,
    encoder: Annotated[
        str | None, Option(help="The backbone: resnet50 for the U-Nets, resnet34 for tumour.")
    ] = None,
    epochs: Annotated[int | None, Option(min=1, help="The most epochs to train for.")] = None,
    tile_um: Annotated[float | None, Option(help="For tumour: a tile's side in microns.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")
    ] = None,
    weights: o.Weights = None,
    assume_mpp: o.AssumeMpp = None,
    regions: o.Regions = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    overwrite: o.Overwrite = False,
) -> None:
    """Train a segmenter. An interrupted run goes on from its last epoch."""
    result = histomark.segmenter_train(**o.given(locals()))
    score = result.get("validation_score")
    figure = "" if score is None else f"Validation {result['measure']}: {score:.3f}. "
    finish(f"{figure}The segmenter is in {out}", result.get("failed", 0))


@group.command("test")
def compare(
    slides: o.Slides,
    annotations: Annotated[
        list[Path], Option(metavar="DIR", help="One annotator's files or masks. Repeatable.")
    ],
    out: o.Out,
    segmenters: Segmenters = None,
    task: Annotated[
        str | None, Option(help=f"{TASKS} By default the segmenter's, or else cells.")
    ] = None,
    stain: Annotated[str | None, Option(help="ihc or he. By default, told by colour.")] = None,
    outlines: Outlines = "nuclei",
    classes: Classes = None,
    complete: Complete = False,
    unlabelled: Unlabelled = None,
    allow_seen: Annotated[
        bool, Option("--allow-seen", help="Accept, and mark, slides that were trained on.")
    ] = False,
    assume_mpp: o.AssumeMpp = None,
    regions: o.Regions = None,
    device: o.Device = "auto",
    overwrite: o.Overwrite = False,
) -> None:
    """Compare segmenters, and the untrained route, with annotators."""
    result = histomark.segmenter_test(**o.given(locals()))
    finish(f"{result.get('summary', '')} See {out / 'report.html'}".strip(), result["failed"])


group.command("map")(tumour_map)
