"""Where each head of a vision transformer's last layer looks."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histomark.encoders.backbone import Backbone
from histomark.errors import InputError


@torch.no_grad()
def class_attention(backbone: Backbone, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
    """The class token's attention to each patch, as (tiles, heads, rows, columns).

    A head's weights sum to 1, less what it gives to the class token and any registers.
    """
    pixels = torch.from_numpy(tiles).to(backbone.mean.device)
    is_timm = hasattr(backbone.network, "forward_features")
    last_layer = _of_timm if is_timm else _of_transformers
    weights = torch.cat([last_layer(backbone, part)[:, :, 0].cpu() for part in pixels.split(1)])
    patches = weights[..., backbone.prefix_tokens :]
    side = math.isqrt(patches.shape[-1])
    return patches.unflatten(-1, (side, side)).numpy()


def _of_timm(backbone: Backbone, tiles: Tensor) -> Tensor:
    from timm.layers import Attention

    network = backbone.network
    has_class_token = getattr(network, "cls_token", None) is not None
    blocks = getattr(network, "blocks", None) if has_class_token else None
    attention: Any = getattr(blocks[-1], "attn", None) if blocks else None
    if not issubclass(type(attention), Attention):
        raise InputError(
            f"'{backbone.name}' is not a vision transformer with a class token, so it has no "
            "attention to show. Try dino-vits16, or a folder that `pretrain` wrote."
        )
    seen: list[Tensor] = []
    fused, attention.fused_attn = attention.fused_attn, False  # the fused form keeps no weights
    try:
        with attention.attn_drop.register_forward_hook(lambda _, __, out: seen.append(out)):
            backbone.tokens(tiles)
    finally:
        attention.fused_attn = fused
    return seen[0]


def _of_transformers(backbone: Backbone, tiles: Tensor) -> Tensor:
    backbone.network.set_attn_implementation("eager")
    return backbone.run_transformers(tiles, output_attentions=True).attentions[-1]
