"""Choose the device and the number format that networks run in."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch
from torch import nn

from histomark.errors import InputError
from histomark.runtime.cores import available_cores

VALUES_PER_THREAD = 250_000

Part = TypeVar("Part")
Result = TypeVar("Result")


class Float32Only(nn.Module):
    """A layer that can run in no other number format."""


def pick_device(name: str = "auto") -> torch.device:
    """CUDA or MPS where present, else the CPU. Threads are limited to the job's cores."""
    torch.set_num_threads(min(torch.get_num_threads(), available_cores()))
    present = ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    present = present if torch.cuda.is_available() else []
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    name = name.lower()
    if name != "auto" and name not in present:
        raise InputError(f"There is no device '{name}' here. Use auto, {', '.join(present)}.")
    device = torch.device(present[0] if name == "auto" else name)
    if device.type == "cuda":
        _ask_for_equal_results()
    return device


def _ask_for_equal_results() -> None:
    """Choose CUDA's kernels that add in a fixed order. torch warns of any step that has none."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    if not torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(True, warn_only=True)


@contextmanager
def threads_for(values: float) -> Iterator[None]:
    """Use one thread when a step touches few values: more would only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(1, min(before, int(values // VALUES_PER_THREAD))))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def on_own_cores(infer: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
    """Each part's result, without gradients. A core takes a whole part at a time.

    That is quicker than cores that share every operation and wait for each other, and makes the
    result independent of their number.
    """
    cores = torch.get_num_threads()
    spread = map if cores == 1 else _single_threads(cores, os.getpid()).map
    return list(spread(torch.inference_mode()(infer), parts))


@cache
def _single_threads(count: int, _process: int) -> ThreadPoolExecutor:
    started = threading.Barrier(count)

    def start(_: int) -> None:
        torch.get_num_threads()  # a thread's first call resets its count, so that comes first
        torch.set_num_threads(1)
        started.wait()

    pool = ThreadPoolExecutor(count, "network")
    list(pool.map(start, range(count)))
    torch.set_num_threads(count)  # or every later thread would start with one too
    return pool


def pick_precision(network: nn.Module, device: torch.device, name: str = "auto") -> torch.dtype:
    """The number format for inference: half precision where it is both quick and faithful."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.float16
    # Batch normalisation subtracts large means, and bfloat16 has too few digits left after that.
    faithful = not any(
        isinstance(module, nn.BatchNorm2d | Float32Only) for module in network.modules()
    )
    if device.type == "cpu" and faithful and _has_bfloat16(device):
        return torch.bfloat16
    return torch.float32


def mixed_precision(device: torch.device, *, enabled: bool = True) -> torch.autocast:
    """bfloat16 for a training pass, where the hardware has it. It needs no loss scaling."""
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled and _has_bfloat16(device))


@contextmanager
def quick_products(device: torch.device, *, enabled: bool) -> Iterator[None]:
    """Let float32 matrix products take a quicker route, which may round as far as bfloat16."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium" if enabled and _has_bfloat16(device) else before)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
