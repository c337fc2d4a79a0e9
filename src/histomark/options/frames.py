"""A DataFrame given in place of a table's file. Only `cohorts.sheets` looks inside it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    LocalPath = Path
else:
    LocalPath = type(Path())  # before Python 3.12, Path itself cannot be subclassed


@runtime_checkable
class DataFrame(Protocol):
    """A pandas DataFrame or Series. Importing pandas here would slow `--help` down."""

    def to_csv(self) -> Any: ...

    def reset_index(self) -> Any: ...


class _FramePath(LocalPath):
    """The path of no file. It names a DataFrame in messages, and carries it to the reader."""

    frame: Any = None


def as_table(given: str | Path | DataFrame) -> Path:
    """A table's path. A DataFrame gets one that stands for it, which `Path(...)` would strip."""
    if not isinstance(given, DataFrame):
        return given if isinstance(given, Path) else Path(given)
    frame: Any = given
    frame = frame.to_frame() if frame.ndim == 1 else frame
    path = _FramePath("DataFrame ({} x {})".format(*frame.shape))
    path.frame = frame
    return path


def frame_of(path: Path) -> Any:
    """The DataFrame that a path stands for, or None if it names a file."""
    return path.frame if isinstance(path, _FramePath) else None
