"""The commands that make an encoder, and look into one."""

from collections.abc import Iterable
from dataclasses import KW_ONLY
from typing import Annotated, Any

from histomark.errors import InputError
from histomark.options import groups as g
from histomark.options.declare import (
    File,
    Files,
    Kind,
    MaybeName,
    Name,
    Settings,
    Takes,
    option,
    required,
)

Point = tuple[int, int]


def _point(given: Any) -> Point:
    try:
        x, y = given.split(",") if isinstance(given, str) else given
        return round(float(x)), round(float(y))
    except (ValueError, OverflowError):
        raise InputError(f"--at {given} is not X,Y in level-0 pixels, such as 1200,800.") from None


Places = Annotated[
    Takes[Iterable[str | Point], list[Point]], Kind(list[str], lambda given: [*map(_point, given)])
]


class Pretrain(g.Writes, g.Seeded, g.InRegions, g.LocalWeights, g.OnDevice, words="pretrain"):
    """Train an encoder on unlabelled slides with DINO.

    An interrupted run goes on from its last epoch when it is run again. Under `torchrun`, every
    process makes the same call.

    Writes:
        `model/`, `history.csv`, `status.csv` and `report.html`.

    Returns:
        An object with the `encoder`'s folder, its `history` and the slides' `status`.

    Example:
        >>> short = {"dino.epochs": 1, "dino.steps": 2, "dino.batch": 8, "dino.depth": 1}
        >>> made = histomark.pretrain("new_slides", "dino", tile_um=48, settings=short)
    """

    slides: Files = required(g.SLIDES)
    out: File = g.out_folder()
    _: KW_ONLY
    start_from: MaybeName = option(
        None,
        "A timm transformer to start from: a name, hub id or folder. By default, random weights.",
    )
    tile_um: float | None = g.tile_side("By default the recipe's, or 128.")
    recipe: Name = option("linear", "The recipe whose choice of tiles to use.", "Method")
    settings: Settings = g.changes("Change a dino.* or tiles.* setting.")
    workers: int | None = option(
        None, "Processes that read and crop tiles for each GPU.", "Running", low=0
    )


class AttentionMaps(
    g.Writes,
    g.Seeded,
    g.OnCluster,
    g.PixelSize,
    g.LocalWeights,
    g.OnDevice,
    words="attention",
    preloads=".commands.attention_maps .encoders.inference",
):
    """Show where each head of an encoder looks in a few tiles.

    Writes:
        `attention/<slide>.npz`, `status.csv` and `report.html`.

    Returns:
        These slides' rows of `status.csv`.

    Example:
        >>> status = histomark.attention_maps("new_slides", "heads", encoder="dino-vits16", tiles=1)
    """

    slides: Files = required(g.SLIDES)
    out: File = g.out_folder()
    _: KW_ONLY
    encoder: Name = required("A vision transformer: a name, hub id or folder.")
    tiles: int = option(4, "How many random tiles to show from each slide.", low=1)
    at: Places = option((), "Show the tile centred on this full-resolution pixel.", metavar="X,Y")
    tile_um: float | None = g.tile_side("By default the one that `pretrain` used, or 128.")
