"""Run one task on each slide, so that a bad slide never stops the cohort."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

import pandas as pd

from histomark.runtime.errors import DiskFull, InputError, SlideError
from histomark.runtime.files import write_csv
from histomark.runtime.progress import log, track

STATUS_COLUMNS = ("slide", "status", "tiles", "mpp", "message")


class Named(Protocol):
    """What the runner needs to know of a slide."""

    @property
    def name(self) -> str: ...


S = TypeVar("S", bound=Named)


@dataclass(frozen=True)
class SlideStatus:
    """What became of one slide. `details` are further columns of `status.csv`.

    `effort`, such as seconds taken, differs between equal runs. It is returned and never stored.
    """

    slide: str
    status: Literal["ok", "no_tissue", "failed"]
    tiles: int = 0
    mpp: float | None = None
    message: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    effort: dict[str, Any] = field(default_factory=dict)


def attempt(task: Callable[[S], SlideStatus], slide: S) -> SlideStatus:
    """Run the task, and turn its failure into a status.

    Bad input and a full disk are about the whole command, so they are raised.
    """
    try:
        return task(slide)
    except (InputError, DiskFull):
        raise
    except SlideError as error:
        message = str(error)
    except Exception as error:  # decoders raise what they like on damaged files
        log.debug("%s failed", slide.name, exc_info=True)
        message = f"{type(error).__name__}: {error}"
    # A path in the message may hold bytes that are not text.
    return SlideStatus(slide.name, "failed", message=message.encode(errors="replace").decode())


def run_slides(
    task: Callable[[S], SlideStatus], slides: Sequence[S], out: Path, *, description: str
) -> pd.DataFrame:
    """Run the task on each slide in this process, and write and return `out/status.csv`.

    This is for a command that goes on to train or test on the slides. Where each slide has a result
    of its own, use `Spread`. An interrupted run lists what it finished.
    """
    statuses: list[SlideStatus] = []
    try:
        for slide in track(slides, description):
            statuses.append(attempt(task, slide))
            announce(statuses[-1])
    finally:
        table = status_table(statuses)
        if statuses:
            write_csv(out / "status.csv", table)
    return table


def announce(status: SlideStatus) -> None:
    """Log a slide that gave no result, as soon as that is known."""
    if status.status != "ok":
        log.warning("%s (%s): %s", status.slide, status.status, status.message)


def status_table(statuses: Iterable[SlideStatus]) -> pd.DataFrame:
    """One row for each slide."""
    rows = [
        {column: getattr(status, column) for column in STATUS_COLUMNS}
        | status.details
        | status.effort
        for status in statuses
    ]
    table = pd.DataFrame(rows, dtype=object) if rows else pd.DataFrame(columns=[*STATUS_COLUMNS])
    return table.convert_dtypes()
