"""The cell finder that runs the network. torch is imported only when the network is needed."""

import threading
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray

from histomark.arrays import Pixels
from histomark.cytology.finder import CLASSES, TUMOUR, FoundCells, Labels
from histomark.cytology.growth import grow_cells
from histomark.cytology.shapes import measure_shapes
from histomark.cytology.stains import Stain, Stains
from histomark.runtime.fingerprints import file_digest, file_stamps
from histomark.runtime.memory import return_freed_blocks

if TYPE_CHECKING:
    from histomark.segmenters.cell_network.network import Posteriors

SHIPPED = Path(__file__).with_name("weights.safetensors")
MPP, STRIDE_PX = 0.5, 16
_GRID_PX = 4 * STRIDE_PX  # on a CPU, its convolutions work on patches of 4 x 4
MARGIN_UM = 64.0
"""How far round a tile the slide is read, so that the network sees each cell's surroundings."""
CENTRE_THRESHOLD = 0.33

# A large tile takes hundreds of megabytes in the network, which has threads of its own anyway.
_one_tile = threading.Lock()
_LARGE_TILE = 3 * 1024**2


@dataclass(frozen=True)
class NetworkFinder:
    """Finds and classes nuclei with the network, and grows a cell from each.

    The network sees only the pixels and the slide's white point, and never a stain threshold.
    """

    stain: Stain = "ihc"
    mpp: float = MPP
    weights: Path = SHIPPED
    device: str = "auto"
    margin_um: float = MARGIN_UM

    classes = CLASSES

    @property
    def grid_px(self) -> int:
        """The step at which the network's arithmetic repeats, in this finder's pixels."""
        return round(_GRID_PX * MPP / self.mpp)

    @cached_property
    def revision(self) -> str:
        """A digest of the weights. A finder keeps its network, though the file is replaced."""
        return _digest(self.weights, *file_stamps([self.weights]))

    def load(self) -> Any:
        """The network, loaded once in each process."""
        from histomark.segmenters.cell_network.network import load_network

        return load_network(self.weights, self.device, self.revision)

    def find(self, pixels: Pixels, stains: Stains) -> FoundCells:
        """The cells in RGB pixels of `mpp` microns."""
        seen, shape = self._look(pixels, stains), pixels.shape[:2]
        centres = seen.centres(CENTRE_THRESHOLD)
        nuclei, classes = seen.nuclei(centres, shape, self.mpp), seen.classes_at(centres)
        cells = grow_cells(pixels, nuclei, classes, self.stain, stains, self.mpp)
        epithelium = (
            seen.epithelium_mask(shape, self.mpp) | np.append(False, classes == TUMOUR)[cells]
        )
        return FoundCells(cells, nuclei, classes, epithelium)

    def from_nuclei(
        self,
        pixels: Pixels,
        stains: Stains,
        nuclei: Labels,
        classes: NDArray[np.uint8] | None = None,
    ) -> FoundCells:
        """The cells round nuclei from elsewhere, which have each of the labels 1 to n."""
        if classes is None:
            centres = np.nan_to_num(measure_shapes(nuclei, int(nuclei.max())).centres)
            classes = self._look(pixels, stains).classes_at(centres * self.mpp / MPP)
        return FoundCells(
            grow_cells(pixels, nuclei, classes, self.stain, stains, self.mpp), nuclei, classes
        )

    def _look(self, pixels: Pixels, stains: Stains) -> "Posteriors":
        from histomark.segmenters.cell_network.network import Posteriors

        if self.mpp != MPP:
            size = [max(1, round(side * self.mpp / MPP)) for side in pixels.shape[1::-1]]
            pixels = np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.uint8)
        with _one_tile:
            if pixels.size > _LARGE_TILE:  # each thread's heap would keep a whole tile's work
                return_freed_blocks()
            return Posteriors.of(self.load(), pixels, stains.white)


@lru_cache(maxsize=4)
def _digest(weights: Path, _stamp: object) -> str:
    return file_digest(weights)[:12]
