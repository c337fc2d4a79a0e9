"""One task on each slide: a current slide is skipped, and a bad one never stops the cohort."""

import itertools
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar

import pandas as pd

from histomark.errors import DiskFull, FileInUse, HistomarkError, InputError, NoTiles, SlideError
from histomark.garbage import collect_young
from histomark.runtime.files import sweep, write_csv
from histomark.runtime.fingerprints import file_stamps, fingerprint
from histomark.runtime.folder import NOTES, OUTDATED, STATUS, OwnFiles, RunFolder
from histomark.runtime.paths import without_folders
from histomark.runtime.progress import log, progress
from histomark.runtime.records import Record
from histomark.runtime.workers.pool import Workers
from histomark.runtime.workers.process import Lost

STATUS_COLUMNS = ("slide", "status", "tiles", "mpp", "message")


_PUBLISH_EVERY_S, _PUBLISH_TRIES = 60, 3
_HAND_EDITED = (".geojson", ".geojson.gz")


class Named(Protocol):
    """A slide as the runner sees it. The first of its `files` is the one that is opened."""

    @property
    def name(self) -> str: ...

    @property
    def files(self) -> Sequence[Path]: ...

    @property
    def problem(self) -> str: ...


S = TypeVar("S", bound=Named)
Summarise = Callable[[pd.DataFrame], object]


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


class SlideTask(ABC, Generic[S]):
    """A command's work on one slide. It is picklable, and holds no network.

    It needs no cache of its own: it is called only if the slide's files, its `inputs` or the
    folder's settings have changed, and the slide's earlier files are then out of the way.
    """

    settings_files: ClassVar[tuple[str, ...]] = ()
    """The cohort's files that stay true whatever slides are added."""
    reports_effort: ClassVar[bool] = False
    """Whether the returned rows say which slides were `skipped`, with any other `effort`."""

    keeps_path: ClassVar[bool] = False
    """Whether the slide's record says where it lies, so that `view` can open it."""

    def inputs(self, slide: S) -> object:
        """All else that this slide's results depend on, as JSON-like values."""
        return None

    def recover(self, slide: S) -> SlideStatus | None:
        """The status of files that have no record, if they show that they are current."""
        return None

    @abstractmethod
    def __call__(self, slide: S) -> SlideStatus:
        """Write the slide's files."""


class SlideRecord(Record):
    """A slide's status, with digests of its inputs, of where it lay, and of its content."""

    status: SlideStatus
    stamp: str = ""
    place: str = ""
    content: str = ""
    path: str = ""


def slide_paths(folder: Path) -> dict[str, Path]:
    """Where a folder's slides lay when they were processed, as far as its records say."""
    records = filter(None, map(SlideRecord.find, (folder / NOTES).glob("[!.]*.json")))
    return {record.status.slide: Path(record.path) for record in records if record.path}


def run_slides(
    task: SlideTask[S],
    slides: Sequence[S],
    folder: RunFolder,
    workers: Workers,
    summarise: Summarise | None = None,
) -> pd.DataFrame:
    """Bring this shard's slides up to date in a claimed folder, and return their statuses.

    `status.csv` lists every slide that the folder holds, from any batch or shard. `summarise`
    builds the cohort's files from that table, once no shard has any of `slides` left.
    """
    names, done = {slide.name for slide in slides}, dict[str, SlideStatus]()
    mine = [slide for slide in slides if workers.spread.takes(slide.name)]
    _make_room(folder, slides)
    if summarise is not None:
        folder.own.remove(keep=lambda path: path.name in (STATUS, *task.settings_files))
    publish, published = partial(_publish, folder, names, done), -math.inf
    try:
        with progress("Slides", len(mine)) as advance:
            for name, status in workers.map(partial(refresh, task, folder), mine):
                if isinstance(status, Lost):
                    status = _fail(folder.of_slide(name), _failure(name, status.reason))
                done[name] = status
                announce(status)
                advance(1)
                if time.monotonic() - published > _PUBLISH_EVERY_S:
                    with suppress(FileInUse):
                        publish()
                    published = time.monotonic()
    except BaseException:
        workers.close()
        with suppress(HistomarkError, OSError):  # the first error is the one to tell
            publish()
        raise
    finally:
        sweep(folder.path)
    if waiting := publish(summarise):
        log.info("Other shards have %d of the %d slides left.", waiting, len(names))
    return status_table(done[slide.name] for slide in mine)


def refresh(task: SlideTask[S], folder: RunFolder, slide: S) -> SlideStatus:
    """Run the task on one slide, unless its files are current. A failed slide keeps none."""
    folder.check_holder()
    _sweep_once(folder.path)
    own = folder.of_slide(slide.name)
    saved = SlideRecord.find(own.record)
    if saved and saved.status.status != "failed" and not os.path.exists(slide.files[0]):  # noqa: PTH110
        return _failure(slide.name, f"{slide.files[0].name} was not found. Its results are kept.")
    changed = own.changed()
    for path in changed if not folder.overwrite else ():
        if path.name.endswith(_HAND_EDITED) and path.exists():
            return _failure(
                slide.name,
                f"{path} was changed after it was written, so it is kept. Move it to your "
                "annotations, or add --overwrite to replace it.",
            )
    status = attempt(partial(_update, task, own, saved, intact=not changed), slide)
    collect_young()
    return _fail(own, status) if status.status == "failed" else status


def _update(
    task: SlideTask[S], own: OwnFiles, saved: SlideRecord | None, slide: S, *, intact: bool
) -> SlideStatus:
    if slide.problem:
        raise SlideError(slide.problem)
    stamps = file_stamps(slide.files)
    stamp = fingerprint(own.folder.run.histomark, stamps, task.inputs(slide))
    status = saved.status if saved and saved.stamp == stamp and intact else None
    if status is None and not (saved and saved.stamp):
        status = task.recover(slide)
    if skipped := status is not None:
        own.remove(keep=lambda path: path.suffix != OUTDATED)
    else:
        if saved:  # with no record, the files may be those that a twin of this run is writing
            own.set_aside()
            own.record.unlink(missing_ok=True)
        with own.recording() as written:
            try:
                status = task(slide)
            except NoTiles as error:
                status = SlideStatus(slide.name, "no_tissue", message=str(error))
        own.remove(keep=written.__contains__)
    assert status is not None
    stored = replace(status, effort={})
    record = SlideRecord(
        status=stored,
        stamp=stamp,
        place=_place(slide),
        content=_content(stamps),
        path=str(slide.files[0].absolute()) * task.keeps_path,
    )
    if not skipped or record != saved:
        record.save(own.record)
    return (
        replace(status, effort={"skipped": skipped} | status.effort)
        if task.reports_effort
        else stored
    )


def _fail(own: OwnFiles, status: SlideStatus) -> SlideStatus:
    """Record a failure. Earlier results are set aside, and those of the failed try are removed."""
    if own.record.exists():
        own.set_aside()
    own.remove(keep=lambda path: path.suffix == OUTDATED)
    SlideRecord(status=status).save(own.record)
    return status


def _make_room(folder: RunFolder, slides: Sequence[Named]) -> None:
    """Refuse to replace another slide's results, and remove what this run outdates."""
    for slide in slides if not folder.overwrite else ():
        saved = SlideRecord.find(folder.of_slide(slide.name).record)
        moved = saved and saved.place not in ("", _place(slide)) and not slide.problem
        if saved and moved and saved.content != _content(file_stamps(slide.files)):
            raise InputError(
                f"{folder.path} holds the results of another slide named '{slide.name}', and not "
                f"those of {slide.files[0]}. Rename this slide, choose another folder, or add "
                "--overwrite to replace them."
            )
    if folder.run.cohort:
        for own in {*folder.slides()} - {folder.of_slide(slide.name) for slide in slides}:
            own.discard()


def _publish(
    folder: RunFolder,
    names: set[str],
    done: Mapping[str, SlideStatus],
    summarise: Summarise | None = None,
) -> int:
    """Write `status.csv`, and `summarise` it if it has all `names`. Returns how many it lacks.

    Shards may do this at once, and a slow one may write last what it read first. So each reads
    again after it has written, and repeats until nothing has changed. Among many shards that may
    take hours, so it gives up while others still have slides: they will write later.
    """

    def current() -> dict[str, SlideStatus]:
        # A twin of this run may have dropped the record of a slide that this one finished.
        known = {name: replace(status, effort={}) for name, status in done.items()}
        for own in folder.slides():
            saved = SlideRecord.find(own.record)
            if saved and all(path.exists() for path in own.listed()):
                known[saved.status.slide] = saved.status
        return dict(sorted(known.items()))

    rows = current()
    for tries in itertools.count(1):
        table, lacking = status_table(rows.values()), len(names - rows.keys())
        write_csv(folder.path / STATUS, table)
        try:
            if summarise and not lacking:
                summarise(table)
        except (FileNotFoundError, InputError):  # fine if another run has begun to redo a slide
            if repr(current()) == repr(rows):
                raise
        written, rows = rows, current()
        # Compared as text, in which NaN equals itself.
        if repr(rows) == repr(written) or (tries >= _PUBLISH_TRIES and names - rows.keys()):
            break
    return len(names - rows.keys())


def _place(slide: Named) -> str:
    return fingerprint(os.path.realpath(slide.files[0]))


def _content(stamps: Sequence[tuple[str, int, int, str]]) -> str:
    return fingerprint(sorted(stamp[-1] for stamp in stamps))


def _failure(slide: str, message: str) -> SlideStatus:
    # A path in the message may hold bytes that are not text.
    message = without_folders(message).encode(errors="replace").decode()
    return SlideStatus(slide, "failed", message=message)


# Only a process on the same machine can tell that a leftover's owner has died.
_sweep_once = cache(sweep)


def attempt(task: Callable[[S], SlideStatus], slide: S) -> SlideStatus:
    """Run the task, and turn its failure into a status.

    Bad input and a full disk are about the whole command, so they are raised.
    """
    try:
        return task(slide)
    except (InputError, DiskFull, FileInUse):
        raise
    except SlideError as error:
        message = str(error)
    except Exception as error:  # decoders raise what they like on damaged files
        log.debug("%s failed", slide.name, exc_info=True)
        message = f"{type(error).__name__}: {error}"
    return _failure(slide.name, message)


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
