"""Writes that leave the old file or the new one, never a part of either."""

import errno
import io
import itertools
import json
import math
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from histomark.errors import DiskFull, FileInUse, HistomarkError
from histomark.runtime.fingerprints import fingerprint

if TYPE_CHECKING:
    import pandas as pd

# Whether a process on another machine lives cannot be asked, so its files get this long.
FOREIGN_LIFE_S = 24 * 3600

WORKING_FILE = re.compile(r"\.(?P<machine>\w{8})-(?P<pid>\d+)-(?P<tag>[\w-]+)\.(partial|claim)")


def working_name(tag: str, kind: str) -> str:
    """A name for a "partial" or "claim" file of this process."""
    return f".{_machine()}-{os.getpid()}-{tag}.{kind}"


def is_abandoned(path: Path) -> bool:
    """Whether this is a working file whose process has ended."""
    named = WORKING_FILE.fullmatch(path.name)
    if named is None:
        return False
    try:
        if named["machine"] == _machine():
            return psutil.Process(int(named["pid"])).status() == psutil.STATUS_ZOMBIE
        return time.time() - path.stat().st_mtime > FOREIGN_LIFE_S
    except (psutil.NoSuchProcess, FileNotFoundError):
        return True
    except psutil.AccessDenied:
        return False


def sweep(folder: Path) -> None:
    """Remove what killed runs left in a folder, and in those directly inside it."""
    with suppress(FileNotFoundError):  # a live run renamed a folder while it was being listed
        for path in filter(
            is_abandoned, [*folder.glob(".*"), *folder.glob("*/.*"), *folder.glob(".status/*/.*")]
        ):
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):  # a folder, or another user's
                path.unlink()


@cache
def _machine() -> str:
    # Containers can share a host name and yet number their processes apart.
    return fingerprint(platform.node(), os.path.realpath("/proc/self/ns/pid").split(":")[-1])[:8]


# A spreadsheet runs a cell that starts like this as a formula. An apostrophe keeps it text.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


before_write: ContextVar[Callable[[Path, Path], None] | None] = ContextVar("write", default=None)
"""Called with each file's name and its finished draft, before that is put in place."""


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a hidden path beside `target`, and rename it to `target` if the block succeeds.

    The block may write a file or a folder there. An existing folder keeps its other files.
    """
    draft = target.with_name(working_name(uuid.uuid4().hex, "partial"))
    with room_for(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            files = sorted(filter(Path.is_file, draft.rglob("*"))) if draft.is_dir() else [draft]
            moves = {file: target / file.relative_to(draft) for file in files}
            if check := before_write.get():
                for file, place in moves.items():
                    check(place, file)
            for file, place in (moves if target.is_dir() else {draft: target}).items():
                place.parent.mkdir(parents=True, exist_ok=True)
                with not_in_use(place):
                    file.replace(place)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            draft.unlink(missing_ok=True)


@contextmanager
def not_in_use(path: Path) -> Iterator[None]:
    """Turn Windows' refusal to replace or remove an open file into `FileInUse`."""
    try:
        yield
    except PermissionError:
        raise FileInUse(
            f"{path} cannot be replaced. If it is open in Excel or another program, close it, and "
            "run the same command again. Finished results are kept."
        ) from None


@contextmanager
def room_for(target: Path) -> Iterator[None]:
    """Turn a write that fails for want of space into `DiskFull`."""
    try:
        yield
    except HistomarkError:
        raise
    except Exception as error:
        # HDF5, Arrow and safetensors raise their own types, and give the cause only as text.
        said = f"{error} {error.__context__}"
        shown = Path(
            *itertools.takewhile(lambda part: not WORKING_FILE.fullmatch(part), target.parts)
        )
        for cause in map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
            if cause in said:
                raise DiskFull(
                    f"There is no room to write {shown} ({cause}). Free some space and run the "
                    "same command again. Finished results are kept."
                ) from None
        raise


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text. Bytes of a path that are not UTF-8 are written as escapes."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file whole."""
    with atomic_path(path) as draft:
        draft.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    """Write strict JSON. A number that is not finite becomes null."""
    write_text(path, json.dumps(_finite(content), indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    """Read a file that `write_json` wrote. Raises ValueError if it is not JSON."""
    try:
        return json.loads(_read_bytes(path))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _read_bytes(path: Path) -> bytes:
    """On NFS, a file that another machine has just replaced is stale until it is opened anew."""
    for pause_s in (0.01, 0.1, 1):
        try:
            return path.read_bytes()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(pause_s)
    return path.read_bytes()


def write_csv(path: Path, table: "pd.DataFrame") -> None:
    """Write a table whose text cells stay text in a spreadsheet."""
    safe = table.rename(columns=_guard)
    for column in safe.select_dtypes(exclude=["number", "bool"]):
        safe[column] = safe[column].astype(object).map(_guard).astype(object)
    text = safe.to_csv(index=False, lineterminator="\n")
    if "\r" in text:  # the csv module quotes only the line ends that it writes itself
        text = safe.to_csv(index=False, lineterminator="\r\n")
    write_text(path, text)


def read_csv(path: Path, numbers: Iterable[str] = ()) -> "pd.DataFrame":
    """Read a table that `write_csv` wrote: text as it was, and the columns `numbers` as floats."""
    import pandas as pd

    table = pd.read_csv(path, dtype=str, keep_default_na=False).map(unguard).rename(columns=unguard)
    for column in set(numbers) & set(table):
        table[column] = table[column].replace("", "nan").astype(float)
    return table


def unguard(cell: str) -> str:
    """Take off the apostrophe that `write_csv` puts before a formula-like cell."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _guard(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _finite(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _finite(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_finite(value) for value in content]
    if hasattr(content, "tolist"):
        return _finite(content.tolist())
    return None if isinstance(content, float) and not math.isfinite(content) else content


class DeferredFile(io.FileIO):
    """A new file that hides a failed write from its writer, until `check` raises it.

    Once HDF5 has failed to flush a file, as on a full disk, it crashes the process on its next use.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self._failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failure = error.with_traceback(None)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = error
            return size or 0

    def check(self) -> None:
        """Raise the error of any write that has failed."""
        if self._failure:
            raise self._failure
