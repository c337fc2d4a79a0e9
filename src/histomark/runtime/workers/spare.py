"""Start a worker's process. One can start early, to import its libraries while the command does."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from histomark.runtime.cores import available_cores

_spares: "list[subprocess.Popen[bytes]]" = []


def start_spare(modules: Sequence[str]) -> None:
    """Start the first worker now, if there is a core for it. It ends with this process."""
    if available_cores() > 1:
        _spares.append(_launch({}, modules))


def worker_process(
    environment: Mapping[str, str], modules: Sequence[str]
) -> "subprocess.Popen[bytes]":
    """The spare process, or else a new one that begins by importing `modules`."""
    try:
        return _spares.pop()
    except IndexError:
        return _launch(environment, modules)


def _launch(environment: Mapping[str, str], modules: Sequence[str]) -> "subprocess.Popen[bytes]":
    paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "histomark.runtime.workers.main", *modules],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **environment, "PYTHONPATH": paths},
        start_new_session=True,  # Ctrl-C is the supervisor's to handle
    )
