"""The commands that train segmenters on annotations, and test them against annotators."""

from dataclasses import KW_ONLY
from typing import Any

from histomark.options import groups as g
from histomark.options.declare import File, Files, MaybeName, Names, Settings, option, required

TASKS = ("epithelium", "cells", "lymphocytes", "tumour", "network")


def _segmenters() -> Any:
    return option(
        (), "A folder that `segmenter train` wrote.", flags=("--segmenter",), metavar="DIR"
    )


class SegmenterPropose(
    g.Writes,
    g.OnCluster,
    g.PixelSize,
    g.OnDevice,
    words="segmenter propose",
    preloads=".commands.segmenter_propose .segmenters.cell_network.network numba",
):
    """Turn clicked cell centres into outlines to correct in QuPath.

    Writes:
        `<slide>.geojson`, with all that was drawn and the new outlines, and `status.csv`.

    Returns:
        These slides' rows of `status.csv`.

    Example:
        >>> status = histomark.segmenter_propose("marked/slides", "marked/clicks", "proposed")
    """

    slides: Files = required(g.SLIDES)
    centres: File = required(
        "The folder of each slide's clicked cell centres.",
        flags=("--centres", "--annotations"),
        metavar="DIR",
    )
    out: File = g.out_folder()
    _: KW_ONLY
    segmenters: Files = _segmenters()
    stain: str = option("ihc", "H&E, or haematoxylin with DAB.", choices=g.STAINS)


class Annotations(g.Writes, g.OnWorkers, g.InRegions, g.OnDevice):
    slides: Files = required(g.SLIDES)
    annotations: Files = required(
        "A folder of annotation files or masks, named after the slides. A test takes one for "
        "each annotator.",
        flags=("--annotations",),
        metavar="DIR",
    )
    out: File = g.out_folder()
    _: KW_ONLY
    outlines: str = option(
        "nuclei",
        "What an outline is, where no class or file name says.",
        "Slides",
        choices=("nuclei", "cells"),
    )
    classes: Names = option(
        (),
        "The class names, or the mask values, that count for the task.",
        "Slides",
        flags=("--classes", "--tumour-class"),
        metavar="A,B",
    )
    complete: bool = option(
        False, "A file that outlines no field annotates its whole image.", "Slides"
    )
    unlabelled: int | None = option(
        None, "The mask value of pixels that were not annotated.", "Slides"
    )
    workers: int = g.worker_count(shell=0)


class SegmenterTrain(Annotations, g.Seeded, g.LocalWeights, words="segmenter train"):
    """Train a network that finds cells, lymphocytes, epithelium or tumour tiles.

    An interrupted run goes on from its last epoch when it is run again.

    Writes:
        `model/` and `split.csv`. All but the tumour classifier get `metrics.json`, and the
        U-Nets get `report.html`.

    Returns:
        The content of `metrics.json`.

    Example:
        >>> short = {"backbone": "resnet18", "pretrained": False, "patch_px": 32, "steps": 2}
        >>> folders = "marked/slides", "marked/annotations", "network"
        >>> metrics = histomark.segmenter_train(*folders, task="cells", epochs=1, settings=short)
    """

    _: KW_ONLY
    task: str = required(
        "What to find. `network` adapts the built-in cell network to your clicks.", choices=TASKS
    )
    encoder: MaybeName = option(
        None, "The backbone, if not resnet50 for a U-Net or resnet34 for tumour.", "Method"
    )
    epochs: int | None = option(None, "The most epochs to train for.", "Method", low=1)
    tile_um: float | None = g.tile_side("For the tumour classifier only.")
    settings: Settings = g.changes("Change a setting, such as learning_rate=3e-4.")


class SegmenterTest(Annotations, words="segmenter test"):
    """Compare segmenters, and the built-in cell finder, with annotators.

    Writes:
        `metrics.json`, `agreement.csv`, `fields.csv`, `status.csv` and `report.html`.

    Returns:
        The content of `metrics.json`.

    Example:
        >>> metrics = histomark.segmenter_test("marked/slides", "marked/annotations", "tested")
    """

    _: KW_ONLY
    segmenters: Files = _segmenters()
    task: str | None = option(
        None, "What the annotations mark. By default the segmenter's task, or cells.", choices=TASKS
    )
    stain: str | None = option(None, "The stain. By default its colours tell.", choices=g.STAINS)
    allow_seen: bool = option(
        False, "Accept slides that a segmenter was trained on, and mark them.", "Validation"
    )


class TumourMap(
    g.Writes,
    g.OnCluster,
    g.PixelSize,
    g.OnDevice,
    words="segmenter map",
    preloads=".commands.tumour_map .encoders.inference",
):
    """Draw each slide's tumour, as a picture and as outlines for QuPath.

    Writes:
        `<slide>.jpg`, `<slide>.geojson` and `status.csv`.

    Returns:
        These slides' rows of `status.csv`.

    Example:
        >>> status = histomark.tumour_map("classifier", "slides/P001-HE.svs", "tumour")
    """

    segmenter: File = required("The folder of a tumour classifier.")
    slides: Files = required(g.SLIDES)
    out: File = g.out_folder()
    _: KW_ONLY
    threshold: float = option(0.5, "The probability from which a tile is tumour.", above=0, below=1)
