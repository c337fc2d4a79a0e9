"""The program that a worker process runs: jobs come in on stdin, and messages go out on stdout."""

import ctypes
import importlib
import logging
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, BinaryIO

from threadpoolctl import threadpool_limits

from histomark.errors import HistomarkError
from histomark.garbage import lasting_objects, rare_collections
from histomark.runtime.progress import log, report_to

_PR_SET_PDEATHSIG = 1
_Jobs = SimpleQueue[tuple[dict[str, str], str, bytes, bytes]]


class _Channel(logging.Handler):
    """The pipe to the supervisor, which carries the log too."""

    def __init__(self, pipe: BinaryIO) -> None:
        super().__init__()
        self._pipe, self._writing = pipe, threading.Lock()

    def send(self, *message: Any) -> None:
        packed = pickle.dumps(message)
        try:
            with self._writing:
                self._pipe.write(packed)
                self._pipe.flush()
        except OSError:
            os._exit(1)

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", record.levelno, self.format(record))


def die_with_parent() -> None:
    """On Linux this works even while a hung decoder holds the interpreter."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def main() -> None:
    """Run jobs until the supervisor ends, however it ends."""
    die_with_parent()
    channel = _Channel(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # what a library prints must stay out of the channel
    log.handlers, log.propagate = [channel], False
    log.setLevel(logging.DEBUG)
    report_to(channel.send)

    jobs: _Jobs = SimpleQueue()
    # On Windows, loading numpy's libraries waits for any thread that is reading stdin itself.
    pipe = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_listen, args=(pipe, jobs), daemon=True).start()
    for module in sys.argv[1:]:
        with lasting_objects(), suppress(Exception):  # the job that needs it will say what is wrong
            importlib.import_module(module, "histomark")
    while True:
        environment, folder, call, arguments = jobs.get()
        try:
            if not environment.items() <= os.environ.items():  # a spare started without it
                os.environ.update(environment)
                threadpool_limits(int(environment["OPENBLAS_NUM_THREADS"]), "blas")
                threadpool_limits(int(environment["OMP_NUM_THREADS"]), "openmp")
            os.chdir(folder)
            prepare, work = pickle.loads(call)
            channel.send("loading")
            if prepare:
                prepare()
            channel.send("working")
            channel.send("done", work(*pickle.loads(arguments)))
        except (HistomarkError, OSError, MemoryError) as error:
            channel.send("raised", error)
        except Exception:
            channel.send("raised", RuntimeError(f"A worker failed:\n{traceback.format_exc()}"))


def _listen(pipe: BinaryIO, jobs: _Jobs) -> None:
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            jobs.put(pickle.load(pipe))
    os._exit(0)


if __name__ == "__main__":
    with rare_collections():
        main()
