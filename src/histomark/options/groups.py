"""The options that several commands share."""

from dataclasses import KW_ONLY
from typing import Any

from histomark.errors import InputError
from histomark.options.declare import Files, MaybeFile, MaybeTable, Options, Texts, option, required
from histomark.options.regions import with_classes

STALL_S = 600.0
SLIDES = "Slide files, folders of them, or a table with a `slide` column."
RUN = "The folder that `train` wrote."
STAINS = ("he", "ihc")


def out_folder() -> Any:
    """The field `out`."""
    return required("The folder to write to.", flags=("--out", "-o"), metavar="DIR")


def column(help: str, group: str = "Main") -> Any:
    """A field that names a column of the user's table."""
    return option(None, help, group, metavar="COL")


def changes(help: str) -> Any:
    """The field `settings`."""
    return option((), help, "Method", flags=("--set",), metavar="KEY=VALUE")


def tile_side(help: str) -> Any:
    """The field `tile_um`, where it has no fixed default."""
    return option(None, f"The side of a tile in microns. {help}", "Method")


class Writes(Options):
    _: KW_ONLY
    overwrite: bool = option(False, "Replace the results of a different run.", "Running")


class Seeded(Options):
    _: KW_ONLY
    seed: int = option(0, "The same seed gives the same result.", "Running", low=0, below=2**31)


class OnDevice(Options):
    _: KW_ONLY
    device: str = option("auto", "Where networks run: auto, cpu, cuda, cuda:N or mps.", "Running")


def worker_count(shell: int | None) -> Any:
    """The field `workers`, with its default on the command line."""
    return option(
        0,
        "How many slides to process at once, each in a process of its own with a share of the "
        "cores and one GPU. With 0 they are processed here, and a crash ends the run. The shell's "
        "default is one, or more where that is quicker and memory allows.",
        "Running",
        low=0,
        high=1024,
        shell=shell,
    )


class OnWorkers(Options):
    _: KW_ONLY
    workers: int | None = worker_count(shell=None)
    stall_s: float = option(
        STALL_S, "Fail a slide that makes no progress for this many seconds.", "Running", above=0
    )


class OnCluster(OnWorkers):
    _: KW_ONLY
    scheduler: str | None = option(
        None, "Use the workers of this running Dask cluster.", "Running", metavar="ADDRESS"
    )
    shard: str | None = option(
        None, "Process part I of N, counted from 1, in a job array.", "Running", metavar="I/N"
    )


class PixelSize(Options):
    _: KW_ONLY
    assume_mpp: float | None = option(
        None, "Microns per pixel, for files that state no plausible value.", "Slides"
    )


class InRegions(PixelSize):
    _: KW_ONLY
    regions: MaybeFile = option(
        None,
        "Use only the tissue inside the outlines in this folder: <slide>.geojson or <slide>.xml.",
        "Slides",
        metavar="DIR",
    )
    region_class: Texts = option(
        (),
        "Count only the outlines of this class. By default, those of invasive tumour.",
        "Slides",
        metavar="NAME",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.region_class and self.regions is None:
            raise InputError("--region-class chooses among outlines, so give them with --regions.")
        if self.regions is not None:  # the path carries the classes to wherever it is read
            object.__setattr__(self, "regions", with_classes(self.regions, self.region_class))


class LocalWeights(Options):
    _: KW_ONLY
    weights: MaybeFile = option(
        None, "A local copy of the encoder: its folder or file.", "Slides", metavar="PATH"
    )


class Encodes(InRegions, LocalWeights, OnDevice):
    _: KW_ONLY
    tumour: MaybeFile = option(
        None, "Use only the tiles that this classifier calls tumour.", "Slides", metavar="DIR"
    )


class LoadsModel(Options):
    _: KW_ONLY
    aggregator: Texts = option(
        (),
        "Allow this code to be imported, for a model with your own aggregator.",
        "Running",
        metavar="MODULE:CLASS",
    )


class Patients(Options):
    _: KW_ONLY
    where: Texts = option((), "Keep only these patients.", "Table", metavar="COL=VALUE")
    patient_column: str | None = column("The column of patients, if not `patient`.", "Table")


class PatientsWithSlides(Patients):
    _: KW_ONLY
    slide_table: MaybeTable = option(
        None, "Each patient's slides: a table, a GDC manifest or a TCGA folder.", "Table"
    )
    join: Files = option(
        (), "Add this table's columns, matched by patient.", "Table", metavar="TABLE"
    )
    slide_column: str | None = column("The column of slides, if not `slide`.", "Table")


class OwnSegmenters(Options):
    _: KW_ONLY
    segmenter: Files = option((), "A network from `segmenter train`.", "Method", metavar="DIR")


class OwnCells(OwnSegmenters):
    _: KW_ONLY
    cells: MaybeFile = option(
        None,
        "Use cells that another program found: a QuPath export or a label mask that is named "
        "after its slide, or a folder of them.",
        "Method",
        metavar="PATH",
    )
    outlines: str | None = option(
        None, "What those masks or detections outline.", "Method", choices=("cells", "nuclei")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.outlines and self.cells is None:
            raise InputError("--outlines describes imported cells, so give it along with --cells.")
        if self.segmenter and self.cells is not None:
            raise InputError("--cells takes the place of finding cells, so leave --segmenter out.")
