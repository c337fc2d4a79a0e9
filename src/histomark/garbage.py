"""Keep Python's garbage collector from slowing down imports."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS, _EVERY_S = 300_000, 10.0
_collected_at = time.monotonic()


@contextmanager
def rare_collections() -> Iterator[None]:
    """Importing torch makes a million lasting objects, and spends a fifth of its time on them here.

    A loop that leaves large arrays in cycles must call `collect_young` at each turn.
    """
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], _OBJECTS))
    try:
        yield
    finally:
        gc.set_threshold(*before)


def collect_young() -> None:
    """Free the cycles that were made since the last collection, unless that was a moment ago."""
    global _collected_at
    if time.monotonic() - _collected_at > _EVERY_S:
        gc.collect(1)
        _collected_at = time.monotonic()


@contextmanager
def lasting_objects() -> Iterator[None]:
    """No collection looks at what exists by the end of the block. Only for our own processes."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
