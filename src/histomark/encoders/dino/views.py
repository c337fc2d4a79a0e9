"""The views of a tile between which the student must see no difference."""

import cv2
import numpy as np
import torch
from PIL import Image

from histomark.arrays import Pixels
from histomark.encoders.dino.library import DINOTransform
from histomark.encoders.dino.settings import DinoSettings
from histomark.training.loop import seeded

GLOBAL_VIEWS = 2
GLOBAL_AREA, LOCAL_AREA = (0.25, 1.0), (0.05, 0.25)
STAIN_JITTER = 0.35
LIGHT_JITTER = 0.15
_LEVELS = np.linspace(0, 1, 256, dtype=np.float32)[:, None, None]

Views = list[Pixels]


class MultiCrop:
    """Turns tiles of `tile_px` into two large views of each, and then the small ones.

    Tissue has no up or down, so every flip and quarter turn is a fair view.
    """

    def __init__(self, settings: DinoSettings) -> None:
        self.settings, self.tile_px = settings, round(256 * settings.input_px / 224)

    def __call__(self, tiles: Pixels, seed: int) -> Views:
        """One array (tiles, side, side, 3) for each view. The seed alone decides the crops."""
        settings = self.settings
        if settings.views == "photographs":
            return self._as_photographs(tiles, seed)
        rng = np.random.default_rng(seed)
        kinds = [(settings.input_px, GLOBAL_AREA)] * GLOBAL_VIEWS
        kinds += [(settings.local_px, LOCAL_AREA)] * settings.local_views
        return [np.stack([_tissue_view(tile, *kind, rng) for tile in tiles]) for kind in kinds]

    def _as_photographs(self, tiles: Pixels, seed: int) -> Views:
        """DINO's own views, which are also grey, solarised and blurred."""
        scale = self.settings.input_px / 224
        transform = DINOTransform(
            global_crop_size=self.settings.input_px,
            local_crop_size=self.settings.local_px,
            n_local_views=self.settings.local_views,
            vf_prob=0.5,
            rr_prob=0.5,
            sigmas=(0.1 * scale, 2 * scale),
            normalize=None,
        )
        # lightly draws from the global generators of both NumPy and torch.
        before = np.random.get_state()  # noqa: NPY002
        np.random.seed(seed)  # noqa: NPY002
        try:
            with seeded(seed):
                views = [transform(Image.fromarray(tile)) for tile in tiles]
        finally:
            np.random.set_state(before)  # noqa: NPY002
        stacks = (torch.stack(view).permute(0, 2, 3, 1) for view in zip(*views, strict=True))
        return [(255 * stack).round().byte().numpy() for stack in stacks]


def _tissue_view(
    tile: Pixels, side: int, area: tuple[float, float], rng: np.random.Generator
) -> Pixels:
    """A turned square of the tile, as another laboratory might have stained and scanned it."""
    kept = max(1, round(len(tile) * rng.uniform(*area) ** 0.5))
    x, y = rng.integers(len(tile) - kept + 1, size=2)
    how = cv2.INTER_AREA if kept > 1.5 * side else cv2.INTER_LINEAR
    view = cv2.resize(tile[y : y + kept, x : x + kept], (side, side), interpolation=how)
    # A power of the transmitted light is a multiple of the optical density.
    strength, *balance, light = rng.uniform(-1, 1, 5)
    powers = np.exp(STAIN_JITTER * (strength + np.array(balance) / 2))
    levels = _LEVELS ** powers.astype(np.float32) * (255 * (1 + LIGHT_JITTER * light))
    coloured = cv2.LUT(view, levels.round().clip(0, 255).astype(np.uint8))
    turn = int(rng.integers(8))
    return np.rot90(coloured[::-1] if turn > 3 else coloured, turn).astype(np.uint8, copy=False)
