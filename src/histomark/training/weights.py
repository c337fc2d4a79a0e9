"""Networks' weights on disk, and networks that are built to take them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from histomark.runtime.files import write_bytes


def write_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    """Write a safetensors file. The library's own writer would let only its owner read it."""
    write_bytes(path, safetensors.torch.save({k: v.cpu().contiguous() for k, v in weights.items()}))


class Undrawn(TorchFunctionMode):
    """Skips the random start of a network whose every weight is about to be loaded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if re.search("(uniform|normal|erfinv)_$", getattr(func, "__name__", "")):
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return func(*args, **(kwargs or {}))
