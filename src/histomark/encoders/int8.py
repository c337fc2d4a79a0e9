"""Linear layers that multiply in int8 on a CPU."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from histomark.runtime.compiled import compiled

_ZERO, _LARGEST = 128, 127


class QuantisedLinear(nn.Module):
    """Each output's weights and each token have their own scale.

    So no calibration tiles are needed, and a tile's features do not depend on its batch.
    """

    def __init__(self, layer: nn.Linear, precision: torch.dtype) -> None:
        super().__init__()
        weight, self.precision = layer.weight.float(), precision
        # Without VNNI, two products are summed in 16 bits, where whole bytes would overflow.
        largest = _LARGEST if torch.cpu._is_vnni_supported() else _LARGEST // 2
        self.scales = weight.abs().amax(1).clamp_min(1e-12) / largest
        integers = (weight / self.scales[:, None]).round().to(torch.int8)
        self.packed = torch.ops.onednn.qlinear_prepack(integers, [1024, layer.in_features])
        self.zeros = torch.zeros(len(weight), dtype=torch.int64)
        self.offset = (self.zeros if layer.bias is None else layer.bias).to(precision)

    def forward(self, values: Tensor) -> Tensor:
        integers, scales = _quantise(values.flatten(0, -2).float().contiguous().numpy())
        sums = torch.ops.onednn.qlinear_pointwise(
            *(torch.from_numpy(integers), 1.0, _ZERO, self.packed, self.scales, self.zeros),
            *(None, 1.0, 0, self.precision, "none", [], ""),
        )
        torch.addcmul(self.offset, sums, torch.from_numpy(scales).to(self.precision), out=sums)
        return sums.unflatten(0, values.shape[:-1])


@compiled(error_model="numpy")
def _quantise(rows: NDArray[np.float32]) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Rows as (integers - 128) * scale. In torch these steps cost more than the product saves."""
    integers, scales = np.empty(rows.shape, np.uint8), np.empty((len(rows), 1), np.float32)
    # Less its sign, a float's bits sort as its size does, and NaN comes out on top.
    bits, largest = rows.view(np.int32), scales.view(np.int32)
    for row in range(len(rows)):
        top = np.int32(1 << 23)
        for column in range(rows.shape[1]):
            top = max(top, np.int32(bits[row, column] & 0x7FFFFFFF))
        largest[row, 0] = top
        scales[row, 0] /= _LARGEST
        factor = np.float32(1) / scales[row, 0]
        for column in range(rows.shape[1]):
            integers[row, column] = np.int32(rows[row, column] * factor + np.float32(_ZERO + 0.5))
    return integers, scales
