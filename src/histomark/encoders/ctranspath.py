"""CTransPath (Wang et al. 2022): Swin-T behind a small convolutional stem."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn

from histomark.errors import InputError
from histomark.training.compiler import compiler_deferred

REMEDY = (
    "Download ctranspath.pth by the link at https://github.com/Xiyue-Wang/TransPath, "
    "and add --weights ctranspath.pth."
)


def ctranspath_file(weights: str | None) -> Path:
    """The value of `--weights`, checked."""
    if weights is None:
        raise InputError(f"CTransPath is not on the hub. {REMEDY}")
    if not Path(weights).is_file():
        raise InputError(f"--weights {weights} is not a file. {REMEDY}")
    return Path(weights)


def load_ctranspath(path: Path) -> nn.Module:
    """The network with the weights of the makers' file. Every weight must be there."""
    with compiler_deferred():
        import timm
        from timm.models.swin_transformer import checkpoint_filter_fn

    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # torch's own message advises running the file's code
        raise InputError(f"{path} is not a file of plain weights. {REMEDY}") from None
    if not isinstance(saved, dict) or "model" not in saved:
        raise InputError(f"{path} has no weights under the key 'model'. {REMEDY}")
    network: Any = timm.create_model("swin_tiny_patch4_window7_224", num_classes=0)
    network.patch_embed.proj = nn.Sequential(
        *_halving(3, 12), *_halving(12, 24), nn.Conv2d(24, 96, kernel_size=1)
    )
    # The file merges patches at the end of a stage, and timm at the start of the next.
    network.load_state_dict(checkpoint_filter_fn(saved["model"], network))
    return network


def _halving(before: int, after: int) -> list[nn.Module]:
    convolution = nn.Conv2d(before, after, kernel_size=3, stride=2, padding=1, bias=False)
    return [convolution, nn.BatchNorm2d(after), nn.ReLU()]
