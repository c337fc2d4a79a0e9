"""The tumour-tile classifier: a convolutional network that calls each tile tumour or not."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from histomark.arrays import Pixels
from histomark.encoders.backbone import load_backbone
from histomark.encoders.convolutions import speed_up_convolutions
from histomark.errors import InputError
from histomark.recipes.settings import EncoderSettings, TileSettings
from histomark.runtime.files import atomic_path
from histomark.runtime.fingerprints import file_digest, file_stamps, fingerprint
from histomark.runtime.progress import progress
from histomark.segmenters.folder import DESCRIPTION, WEIGHTS, SegmenterRecord, segmenter_folder
from histomark.segmenters.staining import check_same_stain
from histomark.slides.reader import Slide
from histomark.slides.tile_reader import read_tiles
from histomark.training.compiler import compiler_deferred
from histomark.training.devices import on_own_cores, pick_device
from histomark.training.weights import Undrawn, write_weights

THRESHOLD = 0.5

_REVISION = "digest:"
_PIXELS_A_PASS = 4 * 224**2  # a core is fastest while the activations stay in its cache
_SAMPLE_TILES, _SAMPLE_UM = 24, 128.0


class TumourInfo(SegmenterRecord):
    """What `segmenter.json` holds: all that is needed to use the weights."""

    task: str = "tumour"
    architecture: str = Field(pattern=r"^\w+$")
    input_px: int = Field(ge=16, le=2048)
    colours: tuple[tuple[float, ...], tuple[float, ...]]
    tiles: TileSettings


class TumourNetwork(nn.Module):
    """Maps uint8 RGB tiles (n, height, width, 3) to the log-odds of tumour (n,).

    The caller loads the weights of its `body`.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, info: TumourInfo) -> None:
        with compiler_deferred():
            import timm

        super().__init__()
        with Undrawn():
            body: Any = timm.create_model(info.architecture, num_classes=0)
        self.body = body.to(memory_format=torch.channels_last)
        self.head = nn.Linear(body.num_features, 1)
        for buffer, values in zip(("mean", "deviation"), info.colours, strict=True):
            self.register_buffer(buffer, 255 * torch.tensor(values), persistent=False)

    def forward(self, tiles: Tensor) -> Tensor:
        pixels = (tiles.to(self.mean.device).float() - self.mean) / self.deviation
        layer = self.body.forward_features(pixels.permute(0, 3, 1, 2))
        return self.head(layer.mean((2, 3)))[:, 0]


@dataclass(frozen=True)
class TumourClassifier:
    """A network, and the tiles that it reads."""

    info: TumourInfo
    network: TumourNetwork

    @torch.inference_mode()
    def probabilities(
        self,
        slide: Slide,
        coords: NDArray[np.int64],
        side: float,
        normalise: Callable[[Pixels], Pixels],
    ) -> NDArray[np.float64]:
        """The probability of tumour in each level-0 tile, or NaN where the slide is damaged."""
        check_same_stain(sample_tiles(slide, coords, side), self.info.stain, slide.name)
        probability = np.full(len(coords), np.nan)
        batch = part = 64
        if self.network.mean.is_cpu:
            part = -(-_PIXELS_A_PASS // self.info.input_px**2)
            batch = 2 * part * torch.get_num_threads()
        tiles = read_tiles(slide, coords, side, self.info.input_px, batch=batch)
        with closing(tiles), progress(f"Tumour in {slide.name}", len(coords)) as advance:
            for found in tiles:
                parts = torch.from_numpy(normalise(found.pixels)).split(part)
                logits = torch.cat(on_own_cores(self.network, parts))
                probability[found.rows] = logits.cpu().double().sigmoid().numpy()
                advance(len(logits))
        return probability

    def save(self, folder: Path) -> None:
        """Write the weights and their description."""
        with atomic_path(folder) as partial:
            write_weights(partial / WEIGHTS, self.network.state_dict())
            self.info.save(partial / DESCRIPTION)


def sample_tiles(slide: Slide, coords: NDArray[np.int64], side: float) -> Pixels:
    """Some of the level-0 tiles, to tell the stain by.

    They are read at 0.5 um a pixel, since a membrane that is averaged with its ground turns red.
    """
    chosen = np.random.default_rng(0).permutation(coords)[:_SAMPLE_TILES]
    side = min(side, _SAMPLE_UM / slide.mpp)
    size = round(2 * side * slide.mpp)
    found = [batch.pixels for batch in read_tiles(slide, chosen, side, size)]
    return np.concatenate([np.empty((0, size, size, 3), np.uint8), *found])


def new_classifier(encoder: EncoderSettings, tiles: TileSettings) -> TumourClassifier:
    """An encoder's pretrained layers under an untrained head."""
    backbone = load_backbone(encoder)
    try:
        info = TumourInfo(
            architecture=backbone.network.pretrained_cfg["architecture"],
            input_px=encoder.input_px or backbone.input_px,
            colours=backbone.colours,
            tiles=tiles,
        )
        network = TumourNetwork(info).eval()
        network.body.load_state_dict(backbone.network.state_dict())
        network(torch.zeros(1, info.input_px, info.input_px, 3))
    except (AttributeError, KeyError, IndexError, RuntimeError, AssertionError, ValueError):
        raise InputError(
            f"The tumour classifier needs one of timm's convolutional networks, such as resnet34, "
            f"and an input size that suits it. '{encoder.name}' does not fit."
        ) from None
    return TumourClassifier(info, network)


def load_classifier(folder: str | Path, device: str = "auto") -> TumourClassifier:
    """The classifier in a folder, loaded once in each process."""
    digest = classifier_revision(folder)
    return _loaded(segmenter_folder(Path(folder)), digest, device)


def classifier_revision(folder: str | Path) -> str:
    """A digest of the weights and their description, the same wherever the folder is kept."""
    if str(folder).startswith(_REVISION):
        raise InputError(
            "This model was trained on tumour tiles. Give the classifier that chose them with "
            "--tumour DIR."
        )
    model = segmenter_folder(Path(folder)).resolve()
    return _revision(model, tuple(file_stamps([model / DESCRIPTION, model / WEIGHTS])))


@lru_cache(maxsize=8)
def _revision(folder: Path, _stamps: object) -> str:
    if (task := SegmenterRecord.of_run(folder).task) != "tumour":
        raise InputError(f"{folder} is a segmenter for {task}, and not for tumour.")
    stated = TumourInfo.of_run(folder).model_dump()
    return _REVISION + fingerprint(file_digest(folder / WEIGHTS), stated)


@lru_cache(maxsize=1)
def _loaded(folder: Path, _digest: str, device: str) -> TumourClassifier:
    info = TumourInfo.of_run(folder)
    try:
        with torch.random.fork_rng(devices=()):
            network = TumourNetwork(info)
        network.load_state_dict(load_file(folder / WEIGHTS))
    except (SafetensorError, RuntimeError):
        raise InputError(
            f"{folder / WEIGHTS} is damaged, or is not that of its {DESCRIPTION}. Copy both again."
        ) from None
    speed_up_convolutions(network.to(pick_device(device)).eval().body)
    return TumourClassifier(info, network)
