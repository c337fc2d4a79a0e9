"""Decide when freed memory goes back to the system."""

import ctypes
import os
import platform
from contextlib import suppress

import numpy as np
import psutil

from histomark.runtime.cores import CGROUP, available_cores

RETURN_EVERY_BYTES = 200_000_000


def reuse_freed_blocks() -> None:
    """Spare a loop of arrays of a few megabytes the page faults of asking for each anew.

    glibc keeps blocks for reuse up to the size of the largest that it has freed, or 32 MB.
    """
    np.empty(32_000_000, np.uint8)


def return_freed_blocks() -> None:
    """Give the heap's unused pages back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Turnover:
    """Counts the bytes of large, short-lived arrays, and trims the heap now and then.

    glibc keeps a freed block while any small allocation lies beyond it, so a loop that reads large
    files and keeps a little of each would otherwise grow by the size of them all.
    """

    def __init__(self) -> None:
        self._bytes = 0

    def add(self, size: int) -> None:
        """Note an array of this size that will soon be freed."""
        self._bytes += size
        if self._bytes > RETURN_EVERY_BYTES:
            self._bytes = 0
            return_freed_blocks()


def available_bytes() -> int:
    """The memory that is free, or this job's or container's limit if that is less."""
    limits = [psutil.virtual_memory().available]
    for name, times in (("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", available_cores())):
        if (megabytes := os.environ.get(name, "")).isdecimal() and int(megabytes):
            limits.append(int(megabytes) * times * 2**20)
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int((CGROUP / file).read_text()))
    return min(limits)
