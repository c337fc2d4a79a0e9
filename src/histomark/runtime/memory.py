"""Decide when freed memory goes back to the system."""

import ctypes
import platform

import numpy as np

RETURN_EVERY_BYTES = 200_000_000


def reuse_freed_blocks() -> None:
    """Spare a loop of arrays of a few megabytes the page faults of asking for each anew.

    glibc keeps blocks for reuse up to the size of the largest that it has freed, or 32 MB.
    """
    np.empty(32_000_000, np.uint8)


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
            if platform.libc_ver()[0] == "glibc":
                ctypes.CDLL(None).malloc_trim(0)
