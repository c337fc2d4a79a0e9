"""Run a frozen encoder over batches of tiles."""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histomark.encoders.backbone import Backbone, load_backbone
from histomark.recipes.settings import EncoderSettings
from histomark.runtime.errors import SlideError
from histomark.runtime.memory import reuse_freed_blocks
from histomark.training.devices import pick_device, pick_precision

# Tiles in one pass. A core is fastest while their activations stay in its cache.
PASS = {"cpu": 4, "mps": 32, "cuda": 128}
PASSES_PER_CORE = 8


class Encoder:
    """A backbone on its device, prepared for speed. `batch` is the best number of tiles a call.

    On a CPU each core encodes its own few tiles. That is quicker than cores that share every
    operation and wait for each other, and makes the result independent of their number.
    """

    def __init__(self, backbone: Backbone, device: torch.device, precision: torch.dtype) -> None:
        from histomark.encoders.acceleration import accelerate, quantise  # it imports timm

        self.precision = str(precision).removeprefix("torch.")
        if precision == torch.int8:
            precision = pick_precision(backbone, device)
            quantise(backbone, device, precision)
        accelerate(backbone, device, precision)
        self.backbone, self.device, self._dtype = backbone, device, precision
        reuse_freed_blocks()
        cores = torch.get_num_threads() if device.type == "cpu" else 1
        self.batch = PASS[device.type] * (PASSES_PER_CORE * cores if device.type == "cpu" else 1)
        self._cores = ThreadPoolExecutor(cores, "encoder", _use_one_thread)
        side = backbone.input_px
        self.width = self(np.zeros((1, side, side, 3), dtype=np.uint8)).shape[1]

    def __call__(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        """The features (n, D) of RGB tiles (n, height, width, 3)."""
        passes = torch.from_numpy(tiles).split(PASS[self.device.type])
        features = torch.cat(list(self._cores.map(self._encode, passes))).numpy()
        if not np.isfinite(features).all():
            raise SlideError(
                f"The encoder overflowed in {self.precision}. Run `extract` with "
                "--set encoder.precision=float32."
            )
        return features

    @torch.inference_mode()
    def _encode(self, tiles: Tensor) -> Tensor:
        if self.device.type == "cuda":
            tiles = tiles.pin_memory().to(self.device, non_blocking=True)
        low = self._dtype != torch.float32
        with torch.autocast(self.device.type, self._dtype if low else None, enabled=low):
            return self.backbone(tiles.to(self.device)).cpu()


def _use_one_thread() -> None:
    torch.get_num_threads()  # a thread's first call resets its count, so that comes first
    torch.set_num_threads(1)


@lru_cache(maxsize=1)
def load_encoder(settings: EncoderSettings, device: str = "auto") -> Encoder:
    """The encoder for these settings, loaded once in each process."""
    chosen, backbone = pick_device(device), load_backbone(settings)
    return Encoder(backbone, chosen, pick_precision(backbone, chosen, settings.precision))
