"""Writes that leave the old file or the new one, never a part of either."""

import errno
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from histomark.runtime.errors import DiskFull, HistomarkError
from histomark.runtime.leftovers import working_name

# A spreadsheet runs a cell that starts like this as a formula. An apostrophe keeps it text.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a hidden path beside `target`, and rename it to `target` if the block succeeds.

    The block may write a file or a folder there.
    """
    partial, previous = (
        target.with_name(working_name(uuid.uuid4().hex, "partial")) for _ in range(2)
    )
    with room_for(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            if partial.is_dir() and target.is_dir():
                target.rename(previous)
            partial.replace(target)
        finally:
            if previous.exists() and not target.exists():  # stopped between the two renames
                previous.rename(target)
            for leftover in (partial, previous):
                if leftover.is_dir():
                    shutil.rmtree(leftover)
                leftover.unlink(missing_ok=True)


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
        for cause in map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
            if cause in said:
                raise DiskFull(
                    f"There is no room to write {target} ({cause}). Free some space and run the "
                    "same command again. Finished results are kept."
                ) from None
        raise


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text. Bytes of a path that are not UTF-8 are written as escapes."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, content: Any) -> None:
    """Write strict JSON. A number that is not finite becomes null."""
    write_text(path, json.dumps(_finite(content), indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    """Read a file that `write_json` wrote. Raises ValueError if it is not JSON."""
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a table whose text cells stay text in a spreadsheet."""
    safe = table.rename(columns=_guard)
    for column in safe.select_dtypes(exclude=["number", "bool"]):
        safe[column] = safe[column].astype(object).map(_guard).astype(object)
    text = safe.to_csv(index=False, lineterminator="\n")
    if "\r" in text:  # the csv module quotes only the line ends that it writes itself
        text = safe.to_csv(index=False, lineterminator="\r\n")
    write_text(path, text)


def read_csv(path: Path, numbers: Iterable[str] = ()) -> pd.DataFrame:
    """Read a table that `write_csv` wrote: text as it was, and the columns `numbers` as floats."""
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
