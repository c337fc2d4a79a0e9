"""Share a computation between copies of this process, which need not load its data again."""

import gc
import multiprocessing
import pickle
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from histomark.runtime.progress import report_to
from histomark.runtime.workers.main import die_with_parent

T = TypeVar("T")

_calls: Sequence[Callable[[], Any]] = ()


def can_fork() -> bool:
    """Only Linux forks safely, and a worker of a pool may have no children."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def on_forks(calls: Sequence[Callable[[], T]], processes: int) -> Iterator[T]:
    """Each call's result, in order. Where it cannot fork, they take turns in this process.

    A call in a copy has one thread and shows no progress. It must not use a GPU or an open slide.
    """
    processes = min(processes, len(calls))
    if processes < 2 or not can_fork():
        yield from (call() for call in calls)
        return
    before = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start, (calls,))
    try:
        yield from map(pickle.loads, pool.map(_run, range(len(calls))))
    except BrokenProcessPool:
        raise MemoryError("A process was killed, probably for want of memory.") from None
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for child in set(multiprocessing.active_children()) - before:
            child.kill()


def _start(calls: Sequence[Callable[[], Any]]) -> None:
    global _calls
    _calls = calls
    gc.freeze()  # a collection would copy every page of the parent's objects
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    report_to(lambda *_: None)
    threadpool_limits(1)


def _run(number: int) -> bytes:
    # multiprocessing's own pickler would put tensors in shared memory, which containers limit.
    return pickle.dumps(_calls[number]())
