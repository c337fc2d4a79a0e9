"""`attention`: what each head of an encoder looks at in a few tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histomark.cohorts.slide_lists import resolve_slides
from histomark.encoders.attention import class_attention
from histomark.encoders.backbone import Backbone, load_backbone
from histomark.encoders.table import find_row, pretraining_record
from histomark.recipes.loading import load_recipe
from histomark.recipes.settings import EncoderSettings
from histomark.recipes.tiles import TileSettings
from histomark.reports.head_attention import write_report
from histomark.runtime.errors import InputError, SlideError
from histomark.runtime.files import atomic_path
from histomark.runtime.outputs import claim, clear
from histomark.runtime.paths import Paths
from histomark.runtime.runner import SlideStatus
from histomark.runtime.spread import STALL_S, Spread
from histomark.slides.pixel_size import check_assumed
from histomark.slides.reader import Slide, open_slide
from histomark.slides.sources import SlideSource
from histomark.tiling.selection import select_tiles
from histomark.training.devices import pick_device

FORMAT_VERSION = 1
MAX_TILES = 500
RESULTS = ("status.csv", "report.html", "attention/*.npz")

Point = tuple[int, int]


def attention_maps(
    slides: Paths,
    out: str | Path,
    *,
    encoder: str | Path,
    weights: str | Path | None = None,
    tiles: int = 4,
    at: Sequence[str | Point] = (),
    tile_um: float | None = None,
    assume_mpp: float | None = None,
    device: str = "auto",
    seed: int = 0,
    workers: int = 0,
    scheduler: str | None = None,
    shard: str | None = None,
    stall_s: float = STALL_S,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Show the class token's attention, head by head, and return the rows of `status.csv`.

    The tiles are centred `at` these level-0 pixels of one slide, or else are `tiles` random ones
    of each slide. Their side defaults to the one that the encoder was pretrained with here.
    `workers`, `scheduler`, `shard` and `stall_s` are those of `runtime.spread.Spread`.
    """
    spread = Spread(workers, scheduler, shard, stall_s, device)
    check_assumed(assume_mpp)
    out, sources, points = Path(out), resolve_slides(slides), tuple(map(_point, at))
    if points and len(sources) > 1:
        raise InputError(f"--at is a place on one slide, and {len(sources)} slides were given.")
    if not 0 < (wanted := len(points) or tiles * len(sources)) <= MAX_TILES:
        raise InputError(
            f"The page shows 1 to {MAX_TILES} tiles, not {wanted}. Change --tiles or the slides."
        )
    settings = EncoderSettings(name=str(encoder), weights=str(weights) if weights else None)
    if tile_um is None and not find_row(str(encoder)):
        tile_um = pretraining_record(Path(weights or encoder)).get("tile_um")
    tiling = load_recipe("linear", {} if tile_um is None else {"tiles.size_um": tile_um}).tiles
    meaning: dict[str, object] = {
        "slides": sorted(source.name for source in sources),
        "tiles": points or tiles,
        "tile_um": tiling.size_um,
        "assume_mpp": assume_mpp,
        "seed": seed,
    }
    task = _Attention(out / "attention", settings, device, tiling, tiles, points, assume_mpp, seed)

    def report(status: pd.DataFrame) -> None:
        saved = {name: task.target(name) for name in status["slide"][status["status"] == "ok"]}
        write_report(out, saved, status, encoder=Path(shown).name, tile_um=tiling.size_um)

    _backbone.cache_clear()
    with spread.start() as cohort:
        shown, revision = cohort.prepare(task.load)
        meaning["encoder"] = revision
        claim(out, "attention", meaning, results=RESULTS, overwrite=overwrite)
        clear(out, ["report.html"])
        for path in {*task.folder.glob("*.npz")} - {task.target(s.name) for s in sources}:
            path.unlink(missing_ok=True)
        return cohort.run(task, sources, out, description="Slides", summarise=report)


@dataclass(frozen=True)
class _Attention:
    folder: Path
    encoder: EncoderSettings
    device: str
    tiling: TileSettings
    count: int
    points: tuple[Point, ...]
    assume_mpp: float | None
    seed: int

    def target(self, slide: str) -> Path:
        return self.folder / f"{slide}.npz"

    def load(self) -> tuple[str, str]:
        """Load the encoder, and give its name and revision."""
        backbone = _backbone(self.encoder, self.device)
        return backbone.name, backbone.revision

    def __call__(self, source: SlideSource) -> SlideStatus:
        self.target(source.name).unlink(missing_ok=True)
        backbone = _backbone(self.encoder, self.device)
        size = (backbone.input_px, backbone.input_px)
        with open_slide(source, assume_mpp=self.assume_mpp) as slide:
            side = self.tiling.size_um / slide.mpp
            centres, note = self._centres(slide)
            if not len(centres):
                return SlideStatus(source.name, "no_tissue", 0, slide.mpp, note)
            pixels = np.stack([slide.read(x, y, side, side, size) for x, y in centres - side / 2])
        with atomic_path(self.target(source.name)) as partial, partial.open("wb") as file:
            np.savez_compressed(
                file,
                format_version=FORMAT_VERSION,
                centres=centres,
                side_px=side,
                pixels=pixels,
                attention=class_attention(backbone, pixels),
            )
        return SlideStatus(source.name, "ok", len(centres), slide.mpp, note)

    def _centres(self, slide: Slide) -> tuple[NDArray[np.int64], str]:
        for x, y in self.points:
            if not (0 <= x < slide.width and 0 <= y < slide.height):
                raise SlideError(
                    f"--at {x},{y} is off the slide, which is {slide.width} by {slide.height} px."
                )
        if self.points:
            return np.array(self.points), ""
        chosen = select_tiles(slide, self.tiling, None, self.device)
        rows = np.random.default_rng(self.seed).permutation(len(chosen.coords))[: self.count]
        return chosen.coords[np.sort(rows)] + round(chosen.side / 2), chosen.note


@lru_cache(maxsize=1)
def _backbone(settings: EncoderSettings, device: str) -> Backbone:
    """The encoder. One that has no attention is refused here, before any slide."""
    backbone = load_backbone(settings).to(pick_device(device))
    class_attention(backbone, np.zeros((1, backbone.input_px, backbone.input_px, 3), np.uint8))
    return backbone


def _point(given: str | Point) -> Point:
    try:
        x, y = given.split(",") if isinstance(given, str) else given
        return round(float(x)), round(float(y))
    except (ValueError, OverflowError):
        raise InputError(f"--at {given} is not X,Y in level-0 pixels, such as 1200,800.") from None
