"""An annotated picture, and what its marks say about each pixel."""

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np
import scipy

from histomark.arrays import Floats, Ints, Mask, Pixels
from histomark.cytology.finder import CLASSES, TUMOUR
from histomark.cytology.stains import Colour, Stain, blur, optical_density
from histomark.segmenters.cell_network.finder import MPP
from histomark.segmenters.cell_network.network import (
    Posteriors,
)
from histomark.segmenters.centres import values_at

UNKNOWN = -1
"""In place of a cell's class, or of whether a pixel is epithelium."""
_SURE = 0.7


@dataclass(frozen=True, eq=False)
class Lesson:
    """An annotated picture at `MPP`. Its maps have the picture's shape.

    `marked` is where every nucleus has a centre, and `trust` how sure that is. `epithelium` holds
    1, 0 or `UNKNOWN`, and gives its class to a cell that has none. `nuclei` were either `outlined`
    by an annotator, or are an estimate that serves mainly to draw DAB on.
    """

    pixels: Pixels
    white: Colour
    stain: Stain
    centres: Floats
    classes: Ints
    marked: Mask
    epithelium: Ints | None = None
    nuclei: Mask | None = None
    outlined: bool = False
    trust: float = 1.0

    def completed(self, found: Posteriors) -> "Lesson":
        """With a network's nuclei, and with the centres and classes that the annotators left out.

        A class is taken where an area settles whether the cell is tumour, and on H&E where the
        network is sure of it.
        """
        centres, classes, trust, marked = self.centres, self.classes, self.trust, self.marked
        if not trust:
            extra = found.centres(0.32)
            extra = extra[scipy.spatial.KDTree(centres).query(extra)[0] > 5 / MPP]
            if self.stain == "ihc":
                extra = extra[self._could_be_nuclei(extra)]
                marked = self._areas() != UNKNOWN
            centres, trust = np.vstack([centres, extra]), 0.6 if self.stain == "ihc" else 0.35
            classes = np.append(classes, np.full(len(extra), UNKNOWN))
        chances = found.chances_at(centres)
        area = values_at(self._areas(), centres)
        sure = (area != UNKNOWN) | (self.stain == "he") & (chances.max(axis=1) > _SURE)
        chances[:, TUMOUR] += np.select([area == 1, area == 0], [1, -1])
        classes = np.where(sure & (classes == UNKNOWN), chances.argmax(axis=1), classes)
        nuclei = self.nuclei if self.outlined else found.nuclei(centres, self.marked.shape) > 0
        return replace(
            self, centres=centres, classes=classes, trust=trust, nuclei=nuclei, marked=marked
        )

    def _could_be_nuclei(self, centres: Floats) -> Mask:
        """A network takes lumina, pale fibres and red cells for nuclei, which must not be taught.

        Outside tumour, a nucleus is both darker and bluer than the tissue round it.
        """
        density = optical_density(self.pixels, self.white)
        near = values_at(blur(density, 1 / MPP), centres)
        red, _, blue = (near - values_at(blur(density, 4 / MPP), centres)).T
        stands_out = (red > 1.3) & (red - blue > 0.45)
        in_tissue = near.mean(axis=1) > min(4, 0.7 * np.median(near)) if len(near) else False
        return np.where(values_at(self._areas(), centres) == 0, stands_out, in_tissue)

    def _areas(self) -> Ints:
        return np.full(self.marked.shape, UNKNOWN) if self.epithelium is None else self.epithelium

    @cached_property
    def planes(self) -> tuple[Pixels, Ints]:
        """What a crop is cut from: the planes to interpolate, and those to take as they are."""
        shape = self.pixels.shape[:2]
        middles = np.moveaxis(np.indices(shape)[::-1], 0, -1) + 0.5
        away, row = scipy.spatial.KDTree(self.centres).query(middles, distance_upper_bound=20 / MPP)
        away_um, kind = (MPP * away).clip(max=20), np.append(self.classes, UNKNOWN)[row]
        nuclei = (
            away_um < np.where(kind == TUMOUR, 3.8, 2.7) if self.nuclei is None else self.nuclei
        )

        area = self._areas()
        not_tumour = 2 ** len(CLASSES) - 1 - 2**TUMOUR
        allowed = np.select(
            [kind >= 0, area == 1, area == 0], [2 ** kind.clip(0), 2**TUMOUR, not_tumour]
        )
        to_tumour = scipy.spatial.KDTree(
            self.centres[(self.classes == TUMOUR) | (self.classes < 0)]
        ).query(middles, distance_upper_bound=13 / MPP)[0]
        outside = (area == 0) | self.marked & (self.trust == 1) & np.isinf(to_tumour)
        outside |= (kind >= 0) & (kind != TUMOUR) & (away_um < 3) & (to_tumour > 8 / MPP)
        inside = (allowed == 2**TUMOUR) & (away_um < 7)
        epithelium = np.select([inside, outside], [1, 0], 2)

        # With no outlines, a nucleus is known only at a centre, far from one, and between two.
        between = cv2.morphologyEx(row.astype(np.uint16), cv2.MORPH_GRADIENT, np.ones((2, 2))) > 0
        empty = (away_um > 8) | between & (away_um > 4.5)
        nucleus = np.select([away_um < 1.3, empty & self.marked & (self.trust == 1)], [1, 0], 2)
        nucleus = np.where(self.marked, nuclei, 2) if self.outlined else nucleus
        codes = allowed | epithelium << 3 | nucleus << 5 | nuclei << 7 | self.marked << 8
        nearest = (row + 1) * (row < len(self.centres))
        smooth = np.dstack([self.pixels, (away_um * 12).astype(np.uint8)])
        return smooth, np.dstack([nearest, codes]).astype(np.uint16)

    @cached_property
    def places(self) -> Floats:
        """Every eighth (x, y) at which something is known."""
        known = self.marked if self.epithelium is None else self.epithelium != UNKNOWN
        known = known | self.marked & (self.trust > 0.5)
        return np.argwhere(known[::8, ::8])[:, ::-1] * 8.0
