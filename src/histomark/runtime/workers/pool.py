"""Spread a command's slides over local workers, a Dask cluster or the shards of a job array."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields
from queue import LifoQueue
from typing import Any, Protocol, Self

from histomark.errors import HistomarkError, InputError
from histomark.options.groups import STALL_S
from histomark.runtime.cores import available_cores, thread_limits
from histomark.runtime.fingerprints import fingerprint
from histomark.runtime.memory import available_bytes
from histomark.runtime.progress import log
from histomark.runtime.workers.process import Job, Lost, Worker

SLIDES_A_WORKER = 4
"""With fewer, a further worker would not earn the time that it takes to start."""


class LocalWorkers:
    """`count` supervised processes. Each starts with its first job, or now if given `preloads`."""

    def __init__(self, count: int, device: str, preloads: Sequence[str] = ()) -> None:
        self._workers = [Worker(environment) for environment in environments(count, device)]
        for worker in self._workers if preloads else ():
            worker.start(preloads)
        self._idle: LifoQueue[Worker] = LifoQueue()
        for worker in reversed(self._workers):
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(count, "supervisor")

    def map(self, jobs: Sequence[Job]) -> Iterator[tuple[str, Any]]:
        """Yield each job's name and result, as they finish. None starts after one has raised."""
        errors: list[Exception] = []
        names = {self._threads.submit(self._run, job, errors): job.name for job in jobs}
        for future in as_completed(names):
            yield names[future], future.result()

    def close(self) -> None:
        """End the processes at once."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()

    def _run(self, job: Job, errors: list[Exception]) -> Any:
        if errors:
            raise errors[0]
        worker = self._idle.get()
        try:
            return worker.run(job)
        except Exception as error:
            errors.append(error)
            raise
        finally:
            self._idle.put(worker)


def environments(count: int, device: str) -> list[dict[str, str]]:
    """Each worker's environment. A lower thread limit that the user has set stays."""
    cores = available_cores()
    if count > cores:
        log.warning("%d workers on %d cores will wait for each other.", count, cores)
    limits = thread_limits(max(1, cores // count))
    for name, share in limits.items():
        # MKL's limit outranks OpenMP's in torch, so where it is not set it follows that one.
        given = os.environ.get(name) or os.environ.get(name.replace("MKL", "OMP"), "")
        if given.isdecimal() and 0 < int(given) < int(share):
            limits[name] = given
    gpus = _gpus() if count > 1 and device.lower() in ("auto", "cuda") else []
    if len(gpus) < 2:
        return [limits] * count
    return [limits | {"CUDA_VISIBLE_DEVICES": gpus[n % len(gpus)]} for n in range(count)]


def _enough(slides: int, worker_gb: float, device: str) -> int:
    """One worker for each GPU, or else for each core, as far as the slides and the memory go."""
    count, device = available_cores(), device.lower()
    if device != "cpu" and (_gpus() or sys.platform == "darwin"):
        count = min(count, len(_gpus()) if device in ("auto", "cuda") else 1)
    return max(1, min(count, slides // SLIDES_A_WORKER, int(available_bytes() / 1e9 / worker_gb)))


def _gpus() -> list[str]:
    """The job's GPUs. Asking torch would cost this process an import that it has no use for."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return [] if answer.returncode else answer.stdout.split()


class _Processes(Protocol):
    """Other processes that run jobs."""

    def map(self, jobs: Sequence[Job]) -> Iterator[tuple[str, Any]]: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Spread:
    """Where a command's slides are processed. None of it changes a result.

    With no `workers` and no `scheduler` that is this process, which nothing then guards against a
    crash or a hang. `shard` is "I/N", counted from 1. A slide fails after `stall_s` seconds with no
    progress. A `device` that names one GPU keeps the workers from taking one each. The workers
    import `preloads` together, while the first loads the model.
    """

    workers: int = 0
    scheduler: str | None = None
    shard: str | None = None
    stall_s: float = STALL_S
    device: str = "auto"
    preloads: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.scheduler is not None and not self.scheduler.strip():
            raise InputError("--scheduler is empty. Give an address, such as tcp://HOST:8786.")
        if self.scheduler and self.workers > 1:
            raise InputError("With --scheduler the cluster gives the workers. Leave --workers out.")
        _parse_shard(self.shard)

    @classmethod
    def of(cls, options: object, slides: int = 1, worker_gb: float = 0) -> Self:
        """The spread that a command's options ask for, as far as it has such options.

        If they leave the number of workers open, it is one, unless the command says how many
        `slides` it has and how much memory a worker may need.
        """
        given = {f.name: getattr(options, f.name) for f in fields(cls) if hasattr(options, f.name)}
        if given.get("workers", 0) is None:
            slides //= _parse_shard(given.get("shard"))[1]
            local = worker_gb and not given.get("scheduler")
            given["workers"] = (
                _enough(slides, worker_gb, given.get("device", "cpu")) if local else 1
            )
        if given.get("workers", 0) > max(1, slides):
            given["preloads"] = ()  # some may never get a slide
        return cls(**given)

    def takes(self, slide: str) -> bool:
        """Whether a slide is this shard's. Only its name decides, never the rest of the list."""
        index, count = _parse_shard(self.shard)
        return int(fingerprint(slide), 16) % count == index - 1

    @contextmanager
    def start(self, load: Callable[[], Any] | None = None) -> Iterator["Workers"]:
        """Yield the workers, and end them with the block.

        `load` is called where the slides will be processed, so that this process holds no model.
        Each worker calls it before each slide too, outside the time limit, so it must cache.
        """
        processes: _Processes
        if self.scheduler:
            from histomark.runtime.workers.dask import DaskWorkers

            processes = DaskWorkers(self.scheduler)
        elif self.workers:
            processes = LocalWorkers(self.workers, self.device, self.preloads)
        else:
            yield Workers(self, None, load, load and load())
            return
        with _tidy_on_sigterm(), closing(processes):
            loaded = None
            if load:
                [(_, loaded)] = processes.map([Job.pack("Loading the model", load)])
            if isinstance(loaded, Lost):
                raise HistomarkError(
                    "The worker died while loading the model. Give it more memory."
                )
            yield Workers(self, processes, load, loaded)


@dataclass(frozen=True)
class Workers:
    """Whatever runs a command's slides. `loaded` is what `load` returned."""

    spread: Spread
    processes: _Processes | None
    load: Callable[[], Any] | None
    loaded: Any

    def map(self, work: Callable[[Any], Any], slides: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        """Yield each slide's name and result as they finish, or `Lost` if its worker died."""
        if self.processes is None:
            return ((slide.name, work(slide)) for slide in slides)
        job = Job.pack("", work, self.load, self.spread.stall_s)
        return self.processes.map([job.on(slide.name, slide) for slide in slides])

    def close(self) -> None:
        """End the processes at once."""
        if self.processes:
            self.processes.close()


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


HERE = Workers(Spread(), None, None, None)
"""The calling process."""
