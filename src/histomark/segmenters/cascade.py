"""The QCS paper's cascade: epithelium, then cells by seeded watershed, and lymphocytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
import scipy
import skimage
import torch
from numpy.typing import NDArray

from histomark.arrays import Mask, Pixels
from histomark.cytology.finder import CLASSES, LYMPHOCYTE, OTHER, TUMOUR, FoundCells, Labels
from histomark.cytology.shapes import measure_shapes
from histomark.cytology.stains import Field, Stains
from histomark.errors import InputError
from histomark.segmenters.cell_network.finder import NetworkFinder
from histomark.segmenters.centres import (
    MATCH_UM,
    SEED_RADIUS_UM,
    find_centres,
    match_centres,
    values_at,
)
from histomark.segmenters.folder import (
    ADAPTED,
    DESCRIPTION,
    WEIGHTS,
    SegmenterRecord,
    segmenter_folder,
)
from histomark.segmenters.markup import Points
from histomark.segmenters.staining import BOTH, STAIN_NAMES
from histomark.segmenters.targets import CELL_REACH_UM
from histomark.segmenters.unet import Segmenter, load_segmenter
from histomark.slides.masks import grown
from histomark.training.devices import pick_device

MIN_NUCLEUS_UM2 = 4.0  # just above the area of a seed
_SLOPE = 0.01  # energy per micron from the seed: where no membrane shows, cells meet halfway


@dataclass(frozen=True)
class Cascade:
    """A cell finder made of U-Nets, by task. `base` does what none of them was taught.

    Pictures that start at multiples of `grid_px` give a cell the same outline.
    """

    segmenters: Mapping[str, Segmenter]
    base: NetworkFinder

    classes = CLASSES

    @property
    def mpp(self) -> float:
        """The pixel size of the pictures that `find` takes."""
        return self.base.mpp

    @property
    def margin_um(self) -> float:
        """A network has learnt to look no further than half a training patch."""
        sights = (s.settings.patch_px / 2 * s.settings.mpp for s in self.segmenters.values())
        return max(self.base.margin_um, CELL_REACH_UM + max(sights, default=0))

    @property
    def grid_px(self) -> int:
        """The least shift that all of the networks treat alike."""
        strides = (s.settings.stride_px * self._factor(s) for s in self.segmenters.values())
        return max([self.base.grid_px, *strides])

    def find(self, pixels: Pixels, stains: Stains) -> FoundCells:
        """The cells in RGB pixels. Those in epithelium are tumour cells, unless lymphocytes."""
        maps = self._posteriors("cells", pixels)
        if maps:
            found = self._seeded(pixels, stains, self._peaks("cells", maps), maps)
        else:
            found = self.base.find(pixels, stains)
        centres, classes = cell_centres(found), found.classes.copy()

        epithelium = found.epithelium
        if "epithelium" in self.segmenters:
            epithelium = self._posteriors("epithelium", pixels)["epithelium"] >= 0.5
        lymphocytes, is_lymphocyte = None, classes == LYMPHOCYTE
        if "lymphocytes" in self.segmenters:
            lymphocytes = self._peaks("lymphocytes", self._posteriors("lymphocytes", pixels))
            matched = match_centres(centres, lymphocytes, MATCH_UM / self.mpp)[0]
            classes[is_lymphocyte] = OTHER
            is_lymphocyte = np.isin(np.arange(len(classes)), matched)
        elif maps:
            # A network that was taught epithelial cells alone would leave no lymphocytes to count.
            plain = self.base.find(pixels, stains)
            others = cell_centres(plain)[plain.classes == LYMPHOCYTE]
            unseen = others[values_at(found.cells, others) == 0]
            lymphocytes = np.vstack([centres[is_lymphocyte], unseen])
        if "epithelium" in self.segmenters and epithelium is not None:
            classes[:] = np.where(values_at(epithelium, centres), TUMOUR, OTHER)
        classes[is_lymphocyte] = LYMPHOCYTE

        if "membrane" not in maps and not np.array_equal(classes, found.classes):
            found = self.base.from_nuclei(pixels, stains, found.nuclei, classes)
        nuclei = self._without_seeds(found.nuclei) if maps else found.nuclei
        return FoundCells(found.cells, nuclei, classes, epithelium, lymphocytes)

    def outline(self, pixels: Pixels, stains: Stains, centres: Points) -> FoundCells:
        """An epithelial cell for each (x, y) centre, in order. No two may share a pixel."""
        classes = np.full(len(centres), TUMOUR, np.uint8)
        found = self._seeded(pixels, stains, centres, self._posteriors("cells", pixels), classes)
        return replace(found, nuclei=self._without_seeds(found.nuclei))

    def _without_seeds(self, nuclei: Labels) -> Labels:
        """A cell that grew from a bare centre has no nucleus to measure."""
        real = np.bincount(nuclei.ravel()) * self.mpp**2 >= MIN_NUCLEUS_UM2
        return nuclei * real[nuclei]

    def _seeded(
        self,
        pixels: Pixels,
        stains: Stains,
        centres: Points,
        maps: Mapping[str, Field],
        classes: NDArray[np.uint8] | None = None,
    ) -> FoundCells:
        seeds = np.zeros(pixels.shape[:2], np.int32)
        if not len(centres):
            return FoundCells(seeds, seeds.copy(), np.empty(0, np.uint8))
        seeds[tuple(centres.astype(int).T[::-1])] = np.arange(1, len(centres) + 1)
        away_um = self.mpp * scipy.ndimage.distance_transform_edt(seeds == 0)
        core, near = away_um <= SEED_RADIUS_UM, away_um <= CELL_REACH_UM
        if "nucleus" in maps:
            nuclear = maps["nucleus"] >= 0.5
        else:
            nuclear = self.base.find(pixels, stains).nuclei > 0
        if "membrane" not in maps:
            nuclei = _flood(away_um, seeds, core | nuclear & near)
            return self.base.from_nuclei(pixels, stains, nuclei, classes)

        inside = maps["cell"] >= 0.5
        # Between neighbours the membrane belongs to both, even where annotators left a gap.
        shared = (maps["membrane"] >= 0.5) & ~grown(~inside & (maps["membrane"] < 0.5), 1)
        cells = _flood(maps["membrane"] + _SLOPE * away_um, seeds, core | (inside | shared) & near)
        if classes is None:
            classes = self.base.from_nuclei(pixels, stains, cells * (nuclear | core)).classes
        return FoundCells(cells, cells * nuclear, classes)

    def _posteriors(self, task: str, pixels: Pixels) -> dict[str, Field]:
        """A network's maps on the picture's own pixels, or none if there is no such network."""
        if (segmenter := self.segmenters.get(task)) is None:
            return {}
        if (factor := self._factor(segmenter)) == 1:
            return segmenter.predict(pixels)
        height, width = pixels.shape[:2]
        whole = np.pad(pixels, ((0, -height % factor), (0, -width % factor), (0, 0)), mode="edge")
        small = cv2.resize(whole, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
        return {
            name: cv2.resize(posterior, None, fx=factor, fy=factor)[:height, :width]
            for name, posterior in segmenter.predict(np.asarray(small, np.uint8)).items()
        }

    def _peaks(self, task: str, maps: Mapping[str, Field]) -> Points:
        return find_centres(maps, self.mpp, self.segmenters[task].threshold)[0]

    def _factor(self, segmenter: Segmenter) -> int:
        return round(segmenter.settings.mpp / self.mpp)


def load_cascade(
    folders: Sequence[Path],
    base: NetworkFinder,
    device: str | torch.device = "auto",
    *,
    any_stain: bool = False,
) -> Cascade:
    """The cascade of the segmenters in `folders`: any of the three, in any order.

    One that was trained on another stain is refused, unless `any_stain`.
    """
    where = pick_device(device) if isinstance(device, str) else device
    segmenters: dict[str, Segmenter] = {}
    adapted = [folder for folder in folders if SegmenterRecord.of_run(Path(folder)).task == ADAPTED]
    if len(adapted) > 1:
        raise InputError(f"{adapted[1]} is a second adapted cell network. Give one.")
    for folder in adapted:
        base = replace(base, weights=segmenter_folder(Path(folder)) / WEIGHTS)
    for folder in (folder for folder in folders if folder not in adapted):
        segmenter = load_segmenter(Path(folder), where)
        if segmenters.setdefault(segmenter.task, segmenter) is not segmenter:
            raise InputError(f"{folder} is a second segmenter for {segmenter.task}. Give one.")
        if not any_stain and segmenter.stain not in (base.stain, BOTH):
            wanted = STAIN_NAMES[base.stain]
            raise InputError(
                f"{folder} was not trained on {wanted}, so it would miss or invent cells in these "
                f"slides. Train one on {wanted}. Or, if `histomark segmenter test` shows that it "
                f'reads them well, set "stain" to "{BOTH}" in its {DESCRIPTION}.'
            )
    finest = min([base.mpp, *(segmenter.settings.mpp for segmenter in segmenters.values())])
    return Cascade(segmenters, replace(base, mpp=finest, device=str(where)))


def cell_centres(found: FoundCells) -> Points:
    """The (x, y) centre of each cell's nucleus, or of the cell where it has none."""
    nuclei, cells = (measure_shapes(im, len(found.classes)) for im in (found.nuclei, found.cells))
    return np.where(np.isnan(nuclei.centres), cells.centres, nuclei.centres)


def _flood(energy: Field, seeds: Labels, within: Mask) -> Labels:
    return skimage.segmentation.watershed(energy, seeds, mask=within).astype(np.int32)


@lru_cache(maxsize=1)
def cached_cascade(
    folders: tuple[Path, ...],
    base: NetworkFinder,
    device: str,
    _revision: str,
    *,
    any_stain: bool = False,
) -> Cascade:
    """`load_cascade`, once in each process while the segmenters' revision stays the same."""
    return load_cascade(folders, base, device, any_stain=any_stain)
