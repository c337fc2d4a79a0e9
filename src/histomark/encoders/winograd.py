"""3 x 3 convolutions in float32 on a CPU, with a quarter of the multiplications.

This is F(4 x 4, 3 x 3) of Lavin and Gray (2016). Each patch of 6 x 6 inputs becomes 36 numbers a
channel, which 36 matrix products turn into those of 4 x 4 outputs. oneDNN has no such kernel, and
NNPACK's is slower than the plain form on a tile's small maps.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from histomark.arrays import Floats, Ints
from histomark.runtime.compiled import compiled
from histomark.training.devices import Float32Only, on_own_cores

SIDE = 4
"""A result is the same to the last bit wherever a picture is cut, if that is on this grid."""

# Its weights take four times the room, and wider layers' maps are too small to repay that.
_MOST_CHANNELS = 512
_PATCHES_AT_ONCE, _ROWS = 96, 8

# Toom-Cook's matrices: a polynomial's values at five points and at infinity, and the way back.
_POINTS = np.array([0, 1, -1, 2, -0.5])


def _values(terms: int) -> Floats:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_INWARD = np.ascontiguousarray(np.linalg.inv(_values(6)).T, np.float32)
_OUTWARD = np.ascontiguousarray(_values(SIDE).T, np.float32)


def use_winograd(network: nn.Module) -> None:
    """Speed up, in place, the convolutions of a float32 network that will not be trained."""
    for owner in [*network.modules()]:
        for name, layer in owner.named_children():
            if type(layer) is nn.Conv2d and _suits(layer):
                setattr(owner, name, _Winograd(layer))


def _suits(layer: nn.Conv2d) -> bool:
    shape = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups
    return (
        shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1)
        and (layer.padding_mode, layer.weight.dtype) == ("zeros", torch.float32)
        and layer.weight.is_cpu
        and 64 <= layer.in_channels <= _MOST_CHANNELS
    )


class _Winograd(Float32Only):
    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        spread = torch.from_numpy(np.kron(_values(3), _values(3))).float()
        weight = layer.weight.detach().permute(2, 3, 1, 0)
        self.weights = (spread @ weight.reshape(9, -1)).unflatten(1, weight.shape[2:])
        bias = torch.zeros(layer.out_channels) if layer.bias is None else layer.bias
        self.bias = bias.detach().numpy()

    def forward(self, layer: Tensor) -> Tensor:
        pixels = layer.permute(0, 2, 3, 1).contiguous().numpy()
        count, height, width, _ = pixels.shape
        result = torch.empty(count, height, width, len(self.bias))
        corners = np.mgrid[:count, :height:SIDE, :width:SIDE].reshape(3, -1).T.copy()
        shares = np.array_split(corners, min(torch.get_num_threads(), len(corners)))
        on_own_cores(partial(self._fill, pixels, result.numpy()), shares)
        return result.permute(0, 3, 1, 2)

    def _fill(self, pixels: Floats, result: Floats, corners: Ints) -> None:
        rows = min(_PATCHES_AT_ONCE, -(-len(corners) // _ROWS) * _ROWS)
        inputs, outputs = (torch.zeros(36, rows, size) for size in self.weights.shape[1:])
        for start in range(0, len(corners), rows):
            part = corners[start : start + rows]
            _gather(pixels, part, inputs.numpy())
            torch.bmm(inputs, self.weights, out=outputs)
            _scatter(outputs.numpy(), part, self.bias, result)


@compiled(fastmath={"contract"})
def _gather(pixels: Floats, corners: Ints, inputs: Floats) -> None:
    _, height, width, channels = pixels.shape
    flat, into, apart = pixels.ravel(), inputs.ravel(), inputs[0].size
    patch, half = np.empty(36 * channels, np.float32), np.empty(36 * channels, np.float32)
    for row in range(len(corners)):
        picture, top, left = corners[row, 0], corners[row, 1] - 1, corners[row, 2] - 1
        first = ((picture * height + top) * width + left) * channels
        if 0 <= top <= height - 6 and 0 <= left <= width - 6:
            _mix(_INWARD, flat, first, width * channels, half, 0, 6 * channels, 6 * channels)
        else:
            patch[:] = 0
            for y in range(max(0, -top), min(6, height - top)):
                for at in range(max(0, -left) * channels, min(6, width - left) * channels):
                    patch[np.uint64(6 * y * channels + at)] = flat[
                        np.uint64(first + y * width * channels + at)
                    ]
            _mix(_INWARD, patch, 0, 6 * channels, half, 0, 6 * channels, 6 * channels)
        for y in range(6):
            _mix(
                _INWARD,
                half,
                6 * y * channels,
                channels,
                into,
                6 * y * apart + row * channels,
                apart,
                channels,
            )


@compiled(fastmath={"contract"})
def _scatter(outputs: Floats, corners: Ints, bias: Floats, result: Floats) -> None:
    _, height, width, channels = result.shape
    flat, apart, line = outputs.ravel(), outputs[0].size, SIDE * channels
    half, patch = np.empty(6 * line, np.float32), np.empty(SIDE * line, np.float32)
    for row in range(len(corners)):
        picture, top, left = corners[row, 0], corners[row, 1], corners[row, 2]
        for y in range(6):
            _mix(
                _OUTWARD,
                flat,
                6 * y * apart + row * channels,
                apart,
                half,
                y * line,
                channels,
                channels,
            )
        _mix(_OUTWARD, half, 0, line, patch, 0, line, line)
        for y in range(min(SIDE, height - top)):
            for x in range(min(SIDE, width - left)):
                for c in range(channels):
                    result[picture, top + y, left + x, c] = (
                        patch[np.uint64(y * line + x * channels + c)] + bias[c]
                    )


@compiled(fastmath={"contract"}, inline="always")
def _mix(
    matrix: Floats,
    source: Floats,
    start: int,
    step: int,
    target: Floats,
    to: int,
    stride: int,
    length: int,
) -> None:
    """Multiply six runs of `source`, `step` apart, by `matrix`, into runs `stride` apart."""
    for i in range(len(matrix)):
        for at in range(length):
            total = np.float32(0)
            for k in range(6):
                total += matrix[i, k] * source[np.uint64(start + k * step + at)]
            target[np.uint64(to + i * stride + at)] = total
