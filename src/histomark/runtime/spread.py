"""Spread a per-slide command over local workers, a Dask cluster or the shards of a job array."""

import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import pandas as pd

from histomark.runtime.errors import HistomarkError, InputError
from histomark.runtime.fingerprints import fingerprint
from histomark.runtime.ledger import Ledger, Summarise
from histomark.runtime.leftovers import sweep
from histomark.runtime.local_workers import LocalWorkers
from histomark.runtime.outputs import holder, release
from histomark.runtime.progress import log, progress
from histomark.runtime.runner import S, SlideStatus, announce, attempt, status_table
from histomark.runtime.worker import Job, Lost

T = TypeVar("T")

STALL_S = 600.0
MAX_WORKERS = 1024
_PUBLISH_EVERY_S = 60


class Workers(Protocol):
    """Other processes that run jobs."""

    def map(self, jobs: Sequence[Job]) -> Iterator[tuple[str, Any]]: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Spread:
    """Where a command's slides are processed. None of it changes a result.

    With no `workers` and no `scheduler` that is this process, which nothing then guards against a
    crash or a hang. `shard` is "I/N", counted from 1. A slide fails after `stall_s` seconds with no
    progress. A `device` that names one GPU keeps the workers from taking one each.
    """

    workers: int = 0
    scheduler: str | None = None
    shard: str | None = None
    stall_s: float = STALL_S
    device: str = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.workers, int) or not 0 <= self.workers <= MAX_WORKERS:
            raise InputError(f"--workers is {self.workers}. Give a number from 0 to {MAX_WORKERS}.")
        if self.scheduler is not None and not self.scheduler.strip():
            raise InputError("--scheduler is empty. Give an address, such as tcp://HOST:8786.")
        if self.scheduler and self.workers > 1:
            raise InputError("With --scheduler the cluster gives the workers. Leave --workers out.")
        if not self.stall_s > 0:
            raise InputError(f"--stall-s is {self.stall_s:g}. Give seconds above 0, or inf.")
        _parse_shard(self.shard)

    def takes(self, slide: str) -> bool:
        """Whether a slide is this shard's. Only its name decides, never the rest of the list."""
        index, count = _parse_shard(self.shard)
        return int(fingerprint(slide), 16) % count == index - 1

    @contextmanager
    def start(self) -> Iterator["CohortRun"]:
        """Yield the run, and end its workers with the block."""
        workers: Workers
        if self.scheduler:
            from histomark.runtime.dask_workers import DaskWorkers

            workers = DaskWorkers(self.scheduler)
        elif self.workers:
            workers = LocalWorkers(self.workers, self.device)
        else:
            yield CohortRun(self, None)
            return
        with _tidy_on_sigterm(), closing(workers):
            yield CohortRun(self, workers)


class CohortRun:
    """One pass over a cohort: `prepare` if there is a model, then claim the folder, then `run`."""

    def __init__(self, spread: Spread, workers: Workers | None) -> None:
        self._spread, self._workers = spread, workers
        self._prepare: Callable[[], object] | None = None

    def prepare(self, load: Callable[[], T]) -> T:
        """Call `load` where the slides will be processed, so that this process holds no model.

        Each worker calls it before each slide too, outside the time limit, so it must cache.
        """
        self._prepare = load
        if self._workers is None:
            return load()
        [(_, loaded)] = self._workers.map([Job.pack("Loading the model", load)])
        if isinstance(loaded, Lost):
            raise HistomarkError("The worker died while loading the model. Give it more memory.")
        return loaded

    def run(
        self,
        task: Callable[[S], SlideStatus],
        slides: Sequence[S],
        out: Path,
        *,
        description: str,
        summarise: Summarise | None = None,
    ) -> pd.DataFrame:
        """Run the task on this shard's slides, write `out/status.csv`, and return their rows.

        The task must be picklable and safe to repeat. `summarise` builds the cohort's files from
        the status of all `slides`, once no shard has any left. Without it the folder is only a
        collection of slides, and `status.csv` keeps the rows of those that earlier runs added.
        """
        ledger, names = Ledger(out, holder(out)), [slide.name for slide in slides]
        mine = [slide for slide in slides if self._spread.takes(slide.name)]
        done: dict[str, SlideStatus] = {}
        publish = partial(ledger.publish, names, done, keep_others=summarise is None)
        try:
            publish()
            published = time.monotonic()
            with progress(description, len(mine)) as advance:
                for status in self.each(partial(_process, ledger, task), mine):
                    done[status.slide] = status
                    ledger.note(status)
                    announce(status)
                    advance(1)
                    if time.monotonic() - published > _PUBLISH_EVERY_S:
                        publish()
                        published = time.monotonic()
        except BaseException:
            self._end(out)
            with suppress(HistomarkError, OSError):  # the first error is the one to tell
                publish()
            raise
        else:
            self._end(out)
            if waiting := publish(summarise=summarise):
                log.info("Other shards have %d of the %d slides left.", waiting, len(names))
        finally:
            release(out)
        return status_table(done[slide.name] for slide in mine)

    def each(self, task: Callable[[S], SlideStatus], slides: Sequence[S]) -> Iterator[SlideStatus]:
        """Yield the status of each of `slides`, whatever its shard, as they finish.

        Nothing is written. An error of the task is raised, unless it is wrapped in `attempt`.
        """
        if self._workers is None:
            yield from map(task, slides)
            return
        job = Job.pack("", task, self._prepare, self._spread.stall_s)
        for name, result in self._workers.map([job.on(slide.name, slide) for slide in slides]):
            lost = isinstance(result, Lost)
            yield SlideStatus(name, "failed", message=result.reason) if lost else result

    def _end(self, out: Path) -> None:
        if self._workers:
            self._workers.close()
        sweep(out)


# Only a process on the same machine can tell that a leftover's owner has died.
_sweep_once = cache(sweep)


def _process(ledger: Ledger, task: Callable[[S], SlideStatus], slide: S) -> SlideStatus:
    ledger.check_holder()
    _sweep_once(ledger.out)
    ledger.forget(slide.name)
    return attempt(task, slide)


def _parse_shard(shard: str | None) -> tuple[int, int]:
    if shard is None:
        return 1, 1
    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(shard))
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise InputError(
            f"--shard is '{shard}'. Give I/N with I from 1 to N, such as 1/8 to 8/8 for a job "
            "array of --array=1-8."
        )
    return int(found[1]), int(found[2])


@contextmanager
def _tidy_on_sigterm() -> Iterator[None]:
    """Treat the signal that ends a job at its time limit like Ctrl-C."""
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
