"""Run a frozen encoder over batches of tiles, as fast as its precision allows."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from histomark.encoders.backbone import Backbone, load_backbone
from histomark.encoders.convolutions import speed_up_convolutions
from histomark.encoders.int8 import QuantisedLinear
from histomark.errors import InputError, SlideError
from histomark.recipes.settings import EncoderSettings
from histomark.runtime.memory import reuse_freed_blocks
from histomark.training.compiler import compiler_deferred
from histomark.training.devices import on_own_cores, pick_device, pick_precision

with compiler_deferred():
    from timm.layers import Attention, GluMlp, Mlp, SwiGLU
    from timm.models.vision_transformer import Block, VisionTransformer

# Modules that are known to call their linear layers, and never to read the weights themselves.
_TIMM_OWNERS = (Attention, GluMlp, Mlp, SwiGLU)
_TRANSFORMERS_OWNERS = ("transformers.models.dinov2", "transformers.models.vit.")


def quantise(backbone: Backbone, device: torch.device, precision: torch.dtype) -> None:
    """Move a transformer's linear layers to int8, in place. They give results in `precision`."""
    if device.type != "cpu" or not torch.cpu._is_avx2_supported():
        raise InputError(
            "int8 features need an Intel or AMD processor with AVX2, and --device cpu. On other "
            "hardware, extract and train without encoder.precision=int8."
        )
    if not (layers := _linear_layers(backbone.requires_grad_(False).network)):
        raise InputError(
            f"'{backbone.name}' is not a transformer, so it cannot take encoder.precision=int8."
        )
    for owner, name, layer in layers:
        setattr(owner, name, QuantisedLinear(layer, precision))
    backbone.quantised = True


def accelerate(backbone: Backbone, device: torch.device, precision: torch.dtype) -> None:
    """Prepare the backbone, in place, for inference under autocast to `precision`.

    Only matrix products and convolutions take the low precision. The layer that reads the
    pixels, normalisation and a transformer's running sum stay in float32, since most of the
    error would arise there.
    """
    network = backbone.to(device).requires_grad_(False).network
    if precision == torch.float32:
        speed_up_convolutions(network)
    for layer in network.modules():
        if getattr(layer, "in_channels", 0) == 3 and hasattr(layer, "kernel_size"):
            layer.forward = torch.autocast(device.type, enabled=False)(layer.forward)
        elif isinstance(layer, nn.Linear | nn.Conv2d):
            layer.to(precision)
    network.to(memory_format=torch.channels_last)
    if type(network) is VisionTransformer and backbone.pooling == "cls":
        last = network.blocks[-1]
        if type(last) is Block and type(last.attn) is Attention and _is_plain(last.attn):
            network.blocks[-1] = _ClassTokenBlock(last)
    if device.type == "cpu" and _has_onednn(precision):
        _use_onednn(network, precision)


class _ClassTokenBlock(nn.Module):
    """A last block that updates the class token alone, since no other token is read after it."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block: Any = block

    def forward(self, tokens: Tensor) -> Tensor:
        block, attention = self.block, self.block.attn
        projected = attention.qkv(block.norm1(tokens)).unflatten(-1, (3, attention.num_heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query[:, :, :1], key, value)
        token = tokens[:, :1] + block.ls1(attention.proj(mixed.transpose(1, 2).flatten(2)))
        return token + block.ls2(block.mlp(block.norm2(token)))


class _PackedLinear(nn.Module):
    """A linear layer whose weights are laid out once for oneDNN, with an optional GELU."""

    def __init__(self, layer: nn.Linear, *, gelu: bool) -> None:
        super().__init__()
        self.precision, self.bias = layer.weight.dtype, layer.bias
        self.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, 1024)
        self.after: Any = ("gelu", [], "none") if gelu else ("none", [], "")

    def forward(self, values: Tensor) -> Tensor:
        values = values.to(self.precision)
        return torch.ops.mkldnn._linear_pointwise(values, self.packed, self.bias, *self.after)


def _use_onednn(network: Any, precision: torch.dtype) -> None:
    # In bfloat16, two plain matrix products beat the CPU's fused attention.
    fused = precision == torch.float32
    if hasattr(network, "set_attn_implementation"):
        network.set_attn_implementation("sdpa" if fused else "eager")
    for module in network.modules():
        if type(module) is Attention:
            module.fused_attn = fused  # type: ignore[misc]
    for owner, name, layer in _linear_layers(network):
        is_first = type(owner) is Mlp and name == "fc1"
        gelu = is_first and getattr(owner.act, "approximate", "") == "none"
        setattr(owner, name, _PackedLinear(layer, gelu=gelu))
        if gelu:
            owner.act = nn.Identity()


def _linear_layers(network: nn.Module) -> list[tuple[Any, str, nn.Linear]]:
    """The owner and the name of each linear layer that another can stand in for."""
    return [
        (owner, name, layer)
        for owner in network.modules()
        if type(owner) in _TIMM_OWNERS or type(owner).__module__.startswith(_TRANSFORMERS_OWNERS)
        for name, layer in owner.named_children()
        if type(layer) is nn.Linear
    ]


def _is_plain(attention: Attention) -> bool:
    parts = {name for name, part in attention.named_children() if type(part) is not nn.Identity}
    return parts <= {"qkv", "proj", "attn_drop", "proj_drop"}


def _has_onednn(precision: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or precision == torch.float16:
        return False
    return precision == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


# Tiles in one pass. A core is fastest while their activations stay in its cache.
PASS = {"cpu": 4, "mps": 32, "cuda": 128}
PASSES_PER_CORE = 8


class Encoder:
    """A backbone on its device, prepared for speed. `batch` is the best number of tiles a call."""

    def __init__(self, backbone: Backbone, device: torch.device, precision: torch.dtype) -> None:

        self.precision = str(precision).removeprefix("torch.")
        if precision == torch.int8:
            precision = pick_precision(backbone, device)
            quantise(backbone, device, precision)
        accelerate(backbone, device, precision)
        self.backbone, self.device, self._dtype = backbone, device, precision
        reuse_freed_blocks()
        cores = torch.get_num_threads() if device.type == "cpu" else 1
        self.batch = PASS[device.type] * (PASSES_PER_CORE * cores if device.type == "cpu" else 1)
        side = backbone.input_px
        self.width = self(np.zeros((1, side, side, 3), dtype=np.uint8)).shape[1]

    def __call__(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        """The features (n, D) of RGB tiles (n, height, width, 3)."""
        passes = torch.from_numpy(tiles).split(PASS[self.device.type])
        on_cpu = self.device.type == "cpu"
        parts = on_own_cores(self._encode, passes) if on_cpu else [*map(self._encode, passes)]
        features = torch.cat(parts).numpy()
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


@lru_cache(maxsize=1)
def load_encoder(settings: EncoderSettings, device: str = "auto") -> Encoder:
    """The encoder for these settings, loaded once in each process."""
    chosen, backbone = pick_device(device), load_backbone(settings)
    return Encoder(backbone, chosen, pick_precision(backbone, chosen, settings.precision))
