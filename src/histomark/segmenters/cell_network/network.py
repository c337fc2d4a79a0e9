"""ResNet-18's first three stages under a thin decoder, and the nuclei that its maps describe."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

from histomark.arrays import Floats, Ints, Mask, Pixels
from histomark.cytology.finder import CLASSES, TUMOUR, Labels
from histomark.cytology.stains import Colour
from histomark.encoders.winograd import use_winograd
from histomark.errors import InputError
from histomark.runtime.compiled import compiled
from histomark.segmenters.cell_network.finder import MPP, STRIDE_PX
from histomark.segmenters.centres import find_peaks, values_at
from histomark.training.devices import pick_device, pick_precision
from histomark.training.weights import write_weights

_SURROUNDINGS_UM = 42.0
NUCLEUS_REACH_UM = 10.0
_KNEE_OD = 10.0


def network_input(pixels: Pixels, white: Colour) -> Floats:
    """Density against the glass, on a scale that gives pale stain as much room as dark stain."""
    density = 100 * np.log10(np.array(white) / np.arange(256).clip(min=2)[:, None])
    table = (2 - 1.3 * np.arcsinh(density / _KNEE_OD)).astype(np.float32)
    return cv2.LUT(pixels, table[:, None])


class Maps(NamedTuple):
    """Logits: `nucleus` at 0.5 µm a pixel, `centre` at 1 µm, and the other two at 2 µm."""

    nucleus: Tensor
    centre: Tensor
    classes: Tensor
    epithelium: Tensor


def _convolution(before: int, after: int, side: int, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(before, after, side, stride, side // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(after))


class _Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.first, self.second = (
            _convolution(before, after, 3, stride),
            _convolution(after, after, 3),
        )
        self.bypass = _convolution(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, layer: Tensor) -> Tensor:
        return self.second(self.first(layer).relu_()).add_(self.bypass(layer)).relu_()


class _Rise(nn.Module):
    """Doubles the resolution, and joins the encoder's layer of that size."""

    def __init__(self, coarse: int, fine: int, after: int) -> None:
        super().__init__()
        self.coarse, self.fine = _convolution(coarse, after, 1), _convolution(fine, after, 1)
        self.mix = _convolution(after, after, 3)

    def forward(self, coarse: Tensor, joined: Tensor) -> Tensor:
        """`joined` is what `fine` made of the encoder's layer."""
        blocks = joined.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
        blocks.add_(self.coarse(coarse)[:, :, :, None, :, None])
        return self.mix(joined.relu_()).relu_()


def _pooled(layer: Tensor) -> Tensor:
    """3 x 3 max pooling. torch's own also notes where each maximum lay, for training."""
    if layer.requires_grad:
        return F.max_pool2d(layer, 3, 2, 1)
    for _ in range(2):
        odd = layer[:, :, 1::2]
        layer = torch.maximum(layer[:, :, ::2], odd)
        layer[:, :, 1:].clamp_(min=odd[:, :, :-1])
        layer = layer.transpose(2, 3)
    return layer


class CellNetwork(nn.Module):
    """Takes `network_input` (n, height, width, 3), whose sides are multiples of `STRIDE_PX`."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _convolution(3, 64, 7, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_Block(before, after), _Block(after, after))
            for before, after in ((64, 64), (64, 128), (128, 256))
        )
        self.rises = nn.ModuleList([_Rise(256, 128, 128), _Rise(128, 64, 64), _Rise(64, 64, 32)])
        self.kinds, self.shapes = nn.Conv2d(64, len(CLASSES) + 1, 1), nn.Conv2d(32, 5, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, pictures: Tensor) -> Maps:
        layer, narrowed = self.stem(pictures.permute(0, 3, 1, 2)).relu_(), []
        # Narrowing each layer at once frees it, and the widest takes hundreds of megabytes.
        for number, (stage, rise) in enumerate(zip(self.stages, [*self.rises][::-1], strict=True)):
            narrowed.append(rise.get_submodule("fine")(layer))
            layer = layer if number else _pooled(layer)
            layer = stage(layer)
        for rise in self.rises:
            coarse, layer = layer, rise(layer, narrowed.pop())
        kinds, shapes = self.kinds(coarse).float(), self.shapes(layer).float()
        nucleus = F.pixel_shuffle(shapes[:, 1:], 2)[:, 0]
        return Maps(nucleus, shapes[:, 0], kinds[:, :-1], kinds[:, -1])


@dataclass(frozen=True)
class Posteriors:
    """One picture's `Maps` as probabilities. `classes` has the class last."""

    nucleus: Floats
    centre: Floats
    classes: Floats
    epithelium: Floats

    @classmethod
    @torch.inference_mode()
    def of(cls, network: nn.Module, pixels: Pixels, white: Colour) -> "Posteriors":
        """Run the network on a picture of any size, at `MPP`."""
        (height, width), weight = pixels.shape[:2], next(network.parameters())
        rest = ((0, -height % STRIDE_PX), (0, -width % STRIDE_PX), (0, 0))
        picture = torch.from_numpy(network_input(np.pad(pixels, rest, mode="symmetric"), white))
        maps = network(picture.to(weight.device, weight.dtype)[None])
        found = (
            maps.nucleus.sigmoid(),
            maps.centre.sigmoid(),
            maps.classes.softmax(1).permute(0, 2, 3, 1),
            maps.epithelium.sigmoid(),
        )
        return cls(
            *(
                each[0, : -(-height // step), : -(-width // step)].contiguous().cpu().numpy()
                for each, step in zip(found, (1, 2, 4, 4), strict=True)
            )
        )

    def centres(self, threshold: float) -> Floats:
        """The (x, y) of each nucleus, in the picture's pixels."""
        return (2 * find_peaks(self.centre, 2 * MPP, threshold)[0] - 0.5).reshape(-1, 2)

    def nuclei(self, centres: Floats, shape: tuple[int, ...], mpp: float = MPP) -> Labels:
        """The nucleus round each centre, on pixels of `mpp`. The label of centre i is i + 1."""
        seeds = (centres * MPP / mpp).astype(np.int64).clip(0, np.array(shape[::-1]) - 1)
        return _flood(_enlarged(self.nucleus, MPP / mpp, shape) >= 0.5, seeds, mpp)

    def chances_at(self, centres: Floats) -> Floats:
        """The probability of each class, a row for each centre."""
        return values_at(cv2.blur(self.classes, (3, 3)), centres / 4)

    def classes_at(self, centres: Floats) -> NDArray[np.uint8]:
        """The class of each centre. The epithelium round a cell weighs on whether it is tumour.

        Without that, plump nuclei in stroma and in germinal centres pass as tumour.
        """
        chances, side = self.chances_at(centres), round(_SURROUNDINGS_UM / (4 * MPP))
        around = values_at(cv2.blur(self.epithelium, (side, side)), centres / 4).clip(0.02, 0.98)
        chances[:, TUMOUR] *= np.sqrt(around / (1 - around))
        return chances.argmax(axis=1).astype(np.uint8)

    def epithelium_mask(self, shape: tuple[int, ...], mpp: float) -> Mask:
        """The epithelium, on pixels of `mpp`."""
        return _enlarged(self.epithelium, 4 * MPP / mpp, shape) >= 0.5


@lru_cache(maxsize=2)
def load_network(weights: Path, device: str, _revision: str) -> CellNetwork:
    """The network for inference: normalisation folded in, and half precision if that is quicker."""
    network, where = read_network(weights), pick_device(device)
    for layers in network.modules():
        if isinstance(layers, nn.Sequential) and isinstance(layers[0], nn.Conv2d):
            layers[0], layers[1] = fuse_conv_bn_eval(layers[0], layers[1]), nn.Identity()  # type: ignore[arg-type]
    network.to(where, pick_precision(network, where))
    use_winograd(network.to(memory_format=torch.channels_last))
    return network


def read_network(weights: Path) -> CellNetwork:
    """The network as it was trained."""
    with torch.random.fork_rng(devices=()):
        network = CellNetwork()
    try:
        network.load_state_dict(load_file(weights))
    except (OSError, RuntimeError, SafetensorError):
        raise InputError(
            f"{weights} is damaged, or is not a cell network. Copy it again."
        ) from None
    return network.eval()


def save_network(network: CellNetwork, weights: Path) -> None:
    """Write the weights, in half precision."""
    state = network.state_dict().items()
    write_weights(weights, {k: v.half() if v.is_floating_point() else v for k, v in state})


def _enlarged(image: Floats, zoom: float, shape: tuple[int, ...]) -> Floats:
    if zoom == 1:
        return image
    matrix = np.array([[zoom, 0, (zoom - 1) / 2], [0, zoom, (zoom - 1) / 2]])
    return cv2.warpAffine(image, matrix, shape[::-1], borderMode=cv2.BORDER_REPLICATE)


@compiled()
def _flood(inside: Mask, seeds: Ints, mpp: float) -> Labels:
    """Spread from all (x, y) seeds at one pace. Each gets a small core, even outside the mask."""
    reach, core = (NUCLEUS_REACH_UM / mpp) ** 2, (1.5 / mpp) ** 2
    height, width = inside.shape
    labels, queue = (
        np.zeros((height, width), np.int32),
        np.empty((height * width + len(seeds), 2), np.int32),
    )
    at, end = 0, len(seeds)
    for i in range(end):
        queue[i, 0], queue[i, 1] = seeds[i, 0], seeds[i, 1]
        labels[seeds[i, 1], seeds[i, 0]] = i + 1
    while at < end:
        x0, y0 = queue[at, 0], queue[at, 1]
        label, at = labels[y0, x0], at + 1
        for dx, dy in ((0, -1), (-1, 0), (1, 0), (0, 1)):
            x, y = x0 + dx, y0 + dy
            if 0 <= y < height and 0 <= x < width and not labels[y, x]:
                away = (x - seeds[label - 1, 0]) ** 2 + (y - seeds[label - 1, 1]) ** 2
                if away <= (reach if inside[y, x] else core):
                    labels[y, x], queue[end, 0], queue[end, 1] = label, x, y
                    end += 1
    return labels
