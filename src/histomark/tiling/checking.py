"""Choose a slide's tiles and decode each once, so that damage is found before training."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from histomark.recipes.tiles import TileSettings
from histomark.runtime.cores import available_cores
from histomark.runtime.progress import progress
from histomark.runtime.runner import SlideStatus
from histomark.slides.annotations import regions_file
from histomark.slides.reader import Slide, open_slide
from histomark.slides.sources import SlideSource
from histomark.slides.tile_reader import check_damage, read_tiles
from histomark.tiling.selection import select_tiles


@dataclass(frozen=True)
class TileCheck:
    """The task whose status has the slide's intact tiles, as `details["chosen"]`."""

    tiles: TileSettings
    size_px: int
    assume_mpp: float | None = None
    regions: Path | None = None
    device: str = "auto"

    def open(self, source: SlideSource) -> Slide:
        """The slide, as its tiles are to be read."""
        return open_slide(source, assume_mpp=self.assume_mpp, icc=self.tiles.icc)

    def __call__(self, source: SlideSource) -> SlideStatus:
        outlines = regions_file(self.regions, source.name) if self.regions else None
        with self.open(source) as slide:
            chosen = select_tiles(slide, self.tiles, outlines, self.device)
            intact = np.zeros(len(chosen.coords), bool)
            batches = read_tiles(
                slide, chosen.coords, chosen.side, self.size_px, threads=available_cores()
            )
            with closing(batches), progress(slide.name, len(intact)) as advance:
                for found in batches:
                    intact[found.rows] = True
                    advance(len(found.rows))
        count, damaged = int(intact.sum()), int((~intact).sum())
        check_damage(damaged, len(intact))
        notes = [chosen.note, f"{damaged} damaged tiles were left out." if damaged else ""]
        message = " ".join(filter(None, [*notes, *slide.warnings]))
        if not count:
            return SlideStatus(source.name, "no_tissue", 0, slide.mpp, message or "No tiles.")
        details = {"chosen": replace(chosen, coords=chosen.coords[intact])}
        return SlideStatus(source.name, "ok", count, slide.mpp, message, details)
