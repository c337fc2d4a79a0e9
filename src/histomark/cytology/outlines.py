"""Outlines and label masks from other programs, laid over the slide to be measured on it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import shapely
import skimage
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from histomark.arrays import Floats, Ints
from histomark.cytology.finder import CLASSES, TUMOUR, FoundCells, Labels, NucleusFinder
from histomark.cytology.stains import Stains

Outlined = Literal["cells", "nuclei"]
Painted = tuple[Labels, Labels, Ints | None]
Corner = tuple[float, float]


@dataclass(frozen=True)
class ImportedOutlines(ABC):
    """Cells that are already known. `base` grows cells round nuclei, and classes them.

    Whole cells that came with no classes all count as tumour.
    """

    outlined: Outlined
    base: NucleusFinder

    grid_px = 1

    @property
    def classes(self) -> tuple[str, ...]:
        """As for a `CellFinder`."""
        return CLASSES

    @property
    def mpp(self) -> float:
        """The pixel size at which outlines are drawn and measured."""
        return self.base.mpp

    @property
    def margin_um(self) -> float:
        """As for a `CellFinder`."""
        return self.base.margin_um

    @property
    def all_counted(self) -> bool:
        """Whether nothing tells tumour cells from the rest."""
        return self.outlined == "cells"

    @abstractmethod
    def any_in(self, box: Floats) -> bool:
        """Whether a level-0 box, given by two corners, holds part of a cell."""

    @abstractmethod
    def _paint(self, shape: tuple[int, ...], corner: Corner, step: float) -> Painted:
        """Labels of the outlines and of their nuclei, and each label's place in a list of cells."""

    def _known(self, rows: Ints) -> tuple[NDArray[np.uint8] | None, dict[str, Floats]]:
        """These cells' classes and measurements, as far as their file gave them."""
        return None, {}

    def find_at(
        self, pixels: NDArray[np.uint8], stains: Stains, corner: Corner, step: float
    ) -> FoundCells:
        """The cells in pixels that start at a level-0 `corner`, and are `step` of level 0 wide."""
        labels, nuclei, rows = self._paint(pixels.shape[:2], corner, step)
        present = np.bincount(labels.ravel(), minlength=1)[1:] > 0
        numbers = np.append(0, np.cumsum(present)).astype(np.int32)
        known, measured = (None, {}) if rows is None else self._known(rows[: len(present)][present])
        if self.outlined == "nuclei":
            return self.base.from_nuclei(pixels, stains, numbers[labels], known)
        if known is None:
            known = np.full(present.sum(), TUMOUR, np.uint8)
        return FoundCells(
            numbers[labels], numbers[labels] * (nuclei == labels), known, measured=measured
        )


@dataclass(frozen=True)
class Polygons(ImportedOutlines):
    """Level-0 outlines, the nucleus inside each (or None), and their classes (or none at all)."""

    shapes: Sequence[BaseGeometry]
    nuclei: Sequence[BaseGeometry | None]
    kinds: NDArray[np.uint8]
    names: tuple[str, ...] = CLASSES
    measured: Mapping[str, Floats] = field(default_factory=dict)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.names

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.shapes)

    @property
    def all_counted(self) -> bool:
        return super().all_counted and not len(self.kinds)

    def any_in(self, box: Floats) -> bool:
        return len(self._tree.query(shapely.box(*box.ravel()))) > 0

    def _paint(self, shape: tuple[int, ...], corner: Corner, step: float) -> Painted:
        box = shapely.box(*corner, corner[0] + shape[1] * step, corner[1] + shape[0] * step)
        rows = np.sort(self._tree.query(box))
        labels, nuclei = np.zeros((2, *shape), np.int32)
        for image, shapes in ((labels, self.shapes), (nuclei, self.nuclei)):
            parts, owners = shapely.get_parts(
                np.array([shapes[row] for row in rows], object), return_index=True
            )
            for ring, owner in zip(shapely.get_exterior_ring(parts), owners, strict=True):
                if ring is not None:
                    x, y = ((shapely.get_coordinates(ring) - corner) / step - 0.5).T
                    image[skimage.draw.polygon(y, x, shape)] = owner + 1
        return labels, nuclei, rows

    def _known(self, rows: Ints) -> tuple[NDArray[np.uint8] | None, dict[str, Floats]]:
        measured = {name: values[rows] for name, values in self.measured.items()}
        return self.kinds[rows] if len(self.kinds) else None, measured


@dataclass(frozen=True)
class LabelMask(ImportedOutlines):
    """An image with a number for each cell, whose pixels are `scale` of level 0 wide."""

    labels: NDArray[Any]
    scale: float

    def any_in(self, box: Floats) -> bool:
        (left, top), (right, bottom) = (box / self.scale).astype(int)
        return bool(self.labels[top : bottom + 1, left : right + 1].any())

    def _paint(self, shape: tuple[int, ...], corner: Corner, step: float) -> Painted:
        rows, columns = (
            ((start + (np.arange(size) + 0.5) * step) / self.scale).astype(int).clip(max=end - 1)
            for start, size, end in zip(corner[::-1], shape, self.labels.shape, strict=True)
        )
        part = self.labels[np.ix_(rows, columns)]
        labels = np.searchsorted(np.union1d(part, [0]), part).astype(np.int32)
        return labels, np.zeros_like(labels), None
