"""Keep torch's compiler from being imported. It takes over a second, and nothing here uses it."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

_UTILS = "torch._dynamo.utils"


class _StandIn(ModuleType):
    """Serves the one import that torchvision makes. Any other gets the real module."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        _withdraw()
        if name == "is_compile_supported":
            return lambda *given: getattr(importlib.import_module(_UTILS), name)(*given)
        return getattr(importlib.import_module(_UTILS), name)


@contextmanager
def compiler_deferred() -> Iterator[None]:
    """Surrounds the import of a library that imports torchvision, as timm does."""
    if "torchvision" not in sys.modules:
        sys.modules.setdefault(_UTILS, _StandIn(_UTILS))
    disable = torch.compiler.disable
    torch.compiler.disable = _disable_when_called
    try:
        yield
    finally:
        torch.compiler.disable = disable
        _withdraw()


def _disable_when_called(fn: Any = None, recursive: bool = True, *, reason: Any = None) -> Any:
    return torch._disable_dynamo(fn, recursive)


def _withdraw() -> None:
    if isinstance(sys.modules.get(_UTILS), _StandIn):
        del sys.modules[_UTILS]
