"""The commands that show what a model relies on."""

from dataclasses import KW_ONLY

from histomark.options import groups as g
from histomark.options.declare import File, Files, MaybeTable, option, required


class Explains(g.Writes, g.OnCluster, g.Encodes, g.PatientsWithSlides, g.LoadsModel):
    run: File = required(g.RUN)
    slides: Files = required("Slides or folders of them. Feature files alone show no tissue.")
    out: File = g.out_folder()
    _: KW_ONLY
    target: str | None = g.column("The model to explain, if the run has several.")
    for_class: str | None = option(
        None, "The class to explain, if not the positive or the likeliest one.", flags=("--class",)
    )
    table: MaybeTable = option(
        None, "The slides to use, with their patients and labels. The run's own need none.", "Table"
    )
    features: Files = option(None, "These slides' stored feature files.", "Slides", metavar="DIR")


class Explain(Explains, words="explain", preloads=".commands.explain .encoders.inference"):
    """Map the evidence for and against a prediction, and test that the prediction rests on it.

    A training patient is explained by the model of the fold that held them out.

    Writes:
        `<slide>.geojson`, a page for each slide, `slides.csv`, `faithfulness.csv` and
        `report.html`.

    Returns:
        These slides' rows of `status.csv`.

    Example:
        >>> status = histomark.explain("run", "slides/P001-HE.svs", "why", maps=0)
    """

    _: KW_ONLY
    top: int = option(
        6, "How many tiles to show for the class, and against.", "Figures", low=1, high=48
    )
    maps: int = option(3, "How many of those tiles get activation maps.", "Figures", low=0)
    noisy_copies: int = option(
        4, "Copies of a tile for Smooth Grad-CAM.", "Figures", low=1, high=100
    )


class Morphology(
    Explains,
    g.OwnCells,
    g.Seeded,
    words="morphology",
    preloads=".commands.morphology .segmenters.cell_network.network numba",
):
    """Compare texture, cell shape and lymphocytes in the tiles that a model relies on.

    Each patient gives one summary of each measure, which is tested against their true label.
    Imported cells may also be the output of `cells`, or MoNuSAC-style XML.

    Writes:
        `tests.csv`, `patients.csv`, each slide's tiles and cells, and `report.html`.

    Returns:
        An object with `tests`, `patients`, `status` and the `finding` in a sentence.

    Example:
        >>> found = histomark.morphology("run", "slides", "shapes", max_tiles=1)
    """

    _: KW_ONLY
    tiles: str = option(
        "evidence",
        "How tiles are chosen.",
        "Method",
        choices=("evidence", "attention", "confident"),
    )
    share: float = option(0.2, "The share of tiles to take, by evidence or attention.", "Method")
    confidence: float = option(0.9, "The score that a confident tile exceeds.", "Method")
    max_tiles: int = option(100, "Measure at most this many tiles of a slide.", "Method")
    texture_mpp: float = option(
        0.5, "The pixel size for texture, in microns.", "Method", low=0.2, high=4
    )
    clusters: int = option(
        6, "The number of cell clusters, or 0 for none.", "Method", low=0, high=12
    )
    by: str = option(
        "truth",
        "Group patients by their label, or by the model's call, which is only descriptive.",
        "Method",
        choices=("truth", "call"),
    )
    per_cell: bool = option(
        False, "Test single cells and tiles, which is only descriptive.", "Method"
    )
    umap: bool = option(False, "Map the clusters with UMAP. It needs the umap extra.", "Figures")
