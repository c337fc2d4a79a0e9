"""Measure the texture and cells of one slide's chosen tiles, and keep them on disk."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

from histomark.cytology.finder import CellFinder
from histomark.cytology.outlines import Outlined
from histomark.cytology.stains import default_stains
from histomark.cytology.survey import survey_slide
from histomark.cytology.untrained import UntrainedFinder
from histomark.explanations.cell_files import read_cell_file
from histomark.explanations.evidence import Values, tile_attention
from histomark.explanations.slide_bags import SlideBags
from histomark.explanations.texture import measure_texture
from histomark.explanations.tile_cells import Box, CellSource, OnPixels, inside, standard_columns
from histomark.explanations.tile_choice import TileChoice
from histomark.mil.bags import Bag
from histomark.mil.model import Model
from histomark.reports.morphology_figures import outlined_tile
from histomark.runtime.errors import SlideError
from histomark.runtime.files import atomic_path, write_csv
from histomark.runtime.fingerprints import file_stamps
from histomark.runtime.progress import track
from histomark.runtime.runner import SlideStatus
from histomark.slides.reader import DamagedRegion, Slide
from histomark.workflows.explained_slides import Case, ExplainedSlide, Explainer
from histomark.workflows.slide_records import Made, SlideRecord

FORMAT_VERSION = 1
WIDEST_UM = 512.0
"""Of a larger tile, only a central square of this side is measured."""

_SUFFIXES = {"tiles": "csv", "cells": "parquet", "previews": "jpg"}


def slide_record(out: Path, slide: str) -> SlideRecord:
    """A slide's record, with its files of `tiles`, `cells` and `previews`."""
    files = {kind: out / kind / f"{slide}.{suffix}" for kind, suffix in _SUFFIXES.items()}
    return SlideRecord(slide, out / "records" / f"{slide}.json", files)


@dataclass(frozen=True)
class MeasureTiles:
    """The task for one slide. `cell_files` maps slide names, in lower case, to imported cells."""

    explainer: Explainer
    out: Path
    choice: TileChoice
    texture_mpp: float
    cell_files: Mapping[str, Path] | None
    outlines: Outlined | None
    segmenters: tuple[Path, ...]
    cells_from: str

    @property
    def meaning(self) -> dict[str, Any]:
        """The settings that decide what is measured."""
        tiles = asdict(self.choice)
        return {"tiles": tiles, "texture_mpp": self.texture_mpp, "cells": self.cells_from}

    def load(self) -> None:
        """Load the networks, or say why they cannot be used."""
        self._finder()
        self.explainer.load()

    def __call__(self, case: Case) -> SlideStatus:
        file = (self.cell_files or {}).get(case.name.casefold())
        stamps = self.explainer.stamp(case), file_stamps([file] if file else []), self.outlines
        make = partial(self._process, case, file)
        return slide_record(self.out, case.name).refresh(make, self.meaning, stamps)

    def _finder(self) -> CellFinder:
        return _load_finder(self.segmenters, self.explainer.finder.task.device, self.cells_from)

    def _process(self, case: Case, file: Path | None) -> Made:
        if self.cell_files and not file:
            ending = next(iter(self.cell_files.values())).suffix
            raise SlideError(f"--cells has no file for this slide, such as {case.name}{ending}.")
        explained = self.explainer(case)
        values = self._tile_values(explained)
        qualifying = self.choice.qualifying(values)
        rows, notes = self.choice.capped(qualifying, case.name), list(explained.notes)
        measured = cells = 0
        if len(rows):
            with explained.open() as slide:
                measured, cells = self._measure(explained, slide, rows, values, file)
            if measured < len(rows):
                notes.append(f"Damaged tiles left out: {len(rows) - measured}.")
            if not cells:
                notes.append("No cell lies in the chosen tiles.")
        else:
            notes.append(f"No tile is scored beyond {self.choice.confidence:g}.")
        details = {"slide_tiles": len(values), "qualifying_tiles": len(qualifying), "cells": cells}
        mpp, call = explained.located.mpp, explained.prediction.get("forced_call")
        return Made(
            SlideStatus(case.name, "ok", measured, mpp, " ".join(notes), details),
            _SUFFIXES if measured else (),
            {"score": explained.score, "call": call, "fold": explained.fold},
        )

    def _tile_values(self, explained: ExplainedSlide) -> Values:
        if self.choice.rule != "attention":
            return explained.evidence if self.choice.rule == "evidence" else explained.own_scores
        assert explained.attention is not None
        return explained.attention

    def _measure(
        self,
        explained: ExplainedSlide,
        slide: Slide,
        rows: np.ndarray,
        values: Values,
        file: Path | None,
    ) -> tuple[int, int]:
        """Save the tiles' texture, their cells and one picture. Returns how many of each."""
        survey = survey_slide(slide, "he", default_stains("he"))
        source: CellSource = (
            read_cell_file(file, slide, survey, self.outlines)
            if file
            else OnPixels(slide, survey, self._finder())
        )
        chosen, name = explained.located.tiles, explained.name
        paths, unusual = (
            slide_record(self.out, name).files,
            np.abs(values - np.median(values[rows])),
        )
        typical = None
        done: list[Box] = []
        tiles, cells = [], []
        for row in track(rows.tolist(), name):
            box = _measured_box(chosen.coords[row], chosen.side, slide)
            (x, y), (width, height) = box[:2], box[2:] - box[:2]
            across, down = (
                max(2, round(n * slide.mpp / self.texture_mpp)) for n in (width, height)
            )
            try:
                pixels = slide.read(x, y, width, height, (across, down))
                found = source.within(box)
            except DamagedRegion:
                continue
            if typical is None or unusual[row] < typical[0]:
                typical = unusual[row], (pixels, found, box * slide.mpp)
            place = {"tile": row, "x": x, "y": y, "width": width, "height": height}
            texture = measure_texture(chosen.normalise(pixels[None])[0])
            tiles.append(place | {"tile_value": values[row]} | texture)
            # Tiles may overlap, and a cell belongs to the first that holds it.
            seen = inside(found.table[["x_um", "y_um"]].to_numpy() / slide.mpp, np.array(done))
            cells.append(standard_columns(found.table[~seen]).assign(tile=row))
            done.append(box)
        if typical is None:
            raise SlideError("Every chosen tile is damaged. Copy or scan the slide again.")
        with atomic_path(paths["previews"]) as hidden:
            Image.fromarray(outlined_tile(*typical[1])).save(hidden, "jpeg", quality=88)
        write_csv(paths["tiles"], pd.DataFrame(tiles))
        table = pd.concat([part for part in cells if len(part)] or cells[:1], ignore_index=True)
        table.attrs = {"format_version": FORMAT_VERSION}
        with atomic_path(paths["cells"]) as hidden:
            table.to_parquet(hidden)
        return len(tiles), len(table)


def has_attention(model: Model) -> bool:
    """Whether the model weighs tiles. That can hang on its settings, so a small bag is tried."""
    tiles = torch.randn(4, model.features.width, generator=torch.Generator().manual_seed(0))
    bag = Bag(tiles, torch.arange(8.0).reshape(4, 2))
    return tile_attention(SlideBags(model, dict.fromkeys(model.networks, bag))) is not None


def _measured_box(corner: np.ndarray, side: float, slide: Slide) -> Box:
    """A tile's box, less what lies off the slide, which would count as smooth texture."""
    trim = math.ceil(max(0, side - WIDEST_UM / slide.mpp) / 2)
    box = np.concatenate([corner + trim, corner + side - trim]).astype(float)
    return box.clip(0, [slide.width, slide.height] * 2)


@lru_cache(maxsize=1)
def _load_finder(segmenters: tuple[Path, ...], device: str, _revision: str) -> CellFinder:
    if not segmenters:
        return UntrainedFinder("he")
    from histomark.segmenters.cascade import load_cascade

    return load_cascade(segmenters, UntrainedFinder("he"), device)
