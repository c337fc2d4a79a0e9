"""Arguments that take one path or several."""

from collections.abc import Iterable
from pathlib import Path

Paths = str | Path | Iterable[str | Path]


def as_paths(given: Paths) -> list[Path]:
    """One path or several, as a list."""
    return [Path(path) for path in ([given] if isinstance(given, str | Path) else given)]
