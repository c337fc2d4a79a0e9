"""A supervised child process, in which a crash or a hang costs one job and nothing more.

It starts as a program of its own and never imports the caller's script, so no main guard is needed.
It speaks through pipes, and opens no port.
"""

import math
import pickle
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any, Self

from histomark.errors import HistomarkError
from histomark.runtime.progress import log, progress
from histomark.runtime.workers.spare import worker_process

START_S = 300.0
"""The time that a process gets to start and to import what its job needs."""
_TICK_S = 0.25
_DYING_S = 5  # a process that waits for a dead file server ignores even SIGKILL


@dataclass(frozen=True)
class Job:
    """One call, packed so that whoever passes it on need not import what it uses."""

    name: str
    call: bytes
    folder: str
    stall_s: float
    arguments: bytes = pickle.dumps(())

    @classmethod
    def pack(
        cls,
        name: str,
        work: Callable[..., object],
        prepare: Callable[[], object] | None = None,
        stall_s: float = math.inf,
    ) -> Self:
        """`prepare` runs first, and may take any time. `work` may stall for `stall_s`."""
        return cls(name, pickle.dumps((prepare, work)), str(Path.cwd()), stall_s)

    def on(self, name: str, argument: object) -> Self:
        """The same work on one argument. Any number of these share one copy of the call."""
        return replace(self, name=name, arguments=pickle.dumps((argument,)))


@dataclass(frozen=True)
class Lost:
    """What stands for the result of a job that took its worker down."""

    reason: str


class _Died(Exception):
    """The process ended during a job."""


class Worker:
    """Runs one job at a time, in a process that is started when there is none."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None
        self._messages: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        self._changing, self._closed = threading.Lock(), False

    def run(self, job: Job) -> Any:
        """The job's result, or `Lost`. A job whose process dies gets a second, fresh one."""
        try:
            return self._run(job)
        except _Died as death:
            if not self._closed:
                log.warning("%s: its worker was lost (%s). Trying once more.", job.name, death)
        try:
            return self._run(job)
        except _Died as death:
            return Lost(
                f"Its worker was lost twice ({death}). The file may crash its decoder, or need "
                "more memory than there is. Convert it, or give the job more memory."
            )

    def close(self) -> None:
        """End the process, even from another thread and in the middle of a job."""
        self._closed = True
        self._kill()

    def _run(self, job: Job) -> Any:
        pipe = self.start()
        with suppress(OSError, ValueError):  # it is dead, as its last message will say
            pipe.write(pickle.dumps((self._environment, job.folder, job.call, job.arguments)))
            pipe.flush()
        bars: dict[str, tuple[ExitStack, Callable[[int], None]]] = {}
        # Ticks are counted, not the clock, so that time spent suspended is not taken for a hang.
        silent_s, limit_s = 0.0, START_S
        with ExitStack() as shown:
            while silent_s < limit_s:
                try:
                    kind, *content = self._messages.get(timeout=_TICK_S)
                except Empty:
                    silent_s += _TICK_S
                    continue
                silent_s = 0
                match kind:
                    case "loading":
                        limit_s = math.inf
                    case "working":
                        limit_s = job.stall_s
                    case "done":
                        return content[0]
                    case "raised":
                        raise content[0]
                    case "ended":
                        raise _Died(self._kill())
                    case "log":
                        log.log(content[0], "%s", content[1])
                    case "open":
                        bar = shown.enter_context(ExitStack())
                        bars[content[0]] = bar, bar.enter_context(progress(*content[1:]))
                    case "advance" if content[0] in bars:
                        bars[content[0]][1](content[1])
                    case "close" if content[0] in bars:
                        bars.pop(content[0])[0].close()
        self._kill()
        return Lost(
            f"It made no progress for {limit_s:g} s, and was stopped. The file may hang its "
            "decoder. If the disk or the machine is only slow, raise --stall-s."
        )

    def start(self, preloads: Sequence[str] = ()) -> IO[bytes]:
        """Give the pipe to the process. If that is new, it imports `preloads` at once."""
        with self._changing:
            if self._closed:
                raise HistomarkError("The run was stopped.")
            if self._process is None:
                self._process = worker_process(self._environment, preloads)
                self._messages = SimpleQueue()
                listening = (self._process.stdout, self._messages)
                threading.Thread(target=_listen, args=listening, daemon=True).start()
            assert self._process.stdin
            return self._process.stdin

    def _kill(self) -> str:
        """End the process if there is one, and say how it ended."""
        with self._changing:
            process, self._process = self._process, None
            if process is None:
                return "stopped"
            process.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_DYING_S)
            with suppress(OSError):
                assert process.stdin
                process.stdin.close()
            self._messages.put(("ended",))
        code = process.returncode or 0
        return str(signal.strsignal(-code)).lower() if code < 0 else f"exit status {code}"


def _listen(pipe: IO[bytes], messages: SimpleQueue[tuple[Any, ...]]) -> None:
    try:
        with pipe, suppress(EOFError, pickle.UnpicklingError):
            while True:
                messages.put(pickle.load(pipe))
    finally:
        messages.put(("ended",))
