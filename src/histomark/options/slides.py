"""The commands that check H&E slides, and turn them into features."""

from dataclasses import KW_ONLY

from histomark.options import groups as g
from histomark.options.arrays import Arrays
from histomark.options.declare import (
    File,
    Files,
    MaybeName,
    Name,
    Options,
    Settings,
    option,
    required,
)

RECIPE = "A name from `histomark recipes`, or a TOML file."


class Demo(g.Writes, g.Seeded, words="demo"):
    """Draw a synthetic cohort, and run the H&E and the HER2 route on it.

    Writes:
        The drawn slides and tables, a folder for each command, and `index.html`.

    Returns:
        The path of `index.html`.

    Example:
        >>> page = histomark.demo("tour", encoder="resnet18", patients=12)
    """

    out: File = g.out_folder()
    _: KW_ONLY
    encoder: Name = option("resnet18", "The encoder to use.")
    patients: int = option(40, "The size of each cohort.", low=12, high=1000)


class Inspect(
    g.Writes, g.OnCluster, Arrays, g.InRegions, words="inspect", preloads=".commands.inspect"
):
    """Check slides for pixel size, tissue, ink and blur.

    Writes:
        `status.csv` and `report.html`.

    Returns:
        These slides' rows of `status.csv`.

    Example:
        >>> status = histomark.inspect("new_slides", "checked")
    """

    slides: Files = required(g.SLIDES)
    out: File = g.out_folder()
    _: KW_ONLY
    tile_um: float = option(128.0, "The side of a tile in microns.", "Method")
    keep_fat: bool = option(
        True, "Count fat as tissue.", "Method", flags=("--keep-fat/--drop-fat",)
    )


class Extract(
    g.Writes,
    g.OnCluster,
    Arrays,
    g.Encodes,
    words="extract",
    preloads=".tiling.extraction .tiling.selection .encoders.inference",
):
    """Turn slides into tile features.

    The recipe's `tiles` and `encoder` sections apply. Other options take precedence over them.

    Writes:
        `<slide>.h5` for each slide, and `status.csv`. With `--tma`, a file for each core,
        `cores.csv` and a labelled picture in `arrays/`.

    Returns:
        These slides' rows of `status.csv`, with `skipped`, `read_wait_s` and `model_s`.

    Example:
        >>> status = histomark.extract("new_slides", "new_features", encoder="resnet18")
    """

    slides: Files = required(g.SLIDES)
    out: File = g.out_folder()
    _: KW_ONLY
    encoder: MaybeName = option(
        None,
        "A name from `histomark encoders`, a timm hub id or a local folder. For a real study "
        "choose a pathology encoder: midnight is both ungated and permissively licensed.",
    )
    tile_um: float | None = g.tile_side("By default the recipe's, or 128.")
    recipe: Name = option("linear", RECIPE, "Method")
    settings: Settings = g.changes("Change a recipe setting, such as tiles.stain=macenko.")


class ListEncoders(Options, words="encoders"):
    """List the encoders, with licence, gating and pretraining data.

    Writes:
        Nothing.

    Returns:
        A table with a row for each encoder.

    Example:
        >>> encoders = histomark.list_encoders()
    """


class ListRecipes(Options, words="recipes"):
    """List the built-in recipes.

    Writes:
        Nothing.

    Returns:
        A table of `name` and `description`.

    Example:
        >>> recipes = histomark.list_recipes()
    """


class ClusterMap(
    g.Writes,
    g.OnCluster,
    g.PixelSize,
    words="clusters",
    preloads=".commands.cluster_map sklearn.cluster",
):
    """Draw the k-means clusters of each slide's tiles.

    Writes:
        `maps/<slide>.png`, `maps/<slide>.csv`, `status.csv` and `report.html`.

    Returns:
        These slides' rows of `status.csv`.

    Example:
        >>> status = histomark.cluster_map("features/P001-HE.h5", "clustered", clusters=4)
    """

    features: Files = required("Feature files, or folders of them.")
    out: File = g.out_folder()
    _: KW_ONLY
    slides: Files = option(None, "A slide, folder or table to draw the clusters over.")
    clusters: int = option(50, "The number of clusters in each slide.", low=1, high=1000)
