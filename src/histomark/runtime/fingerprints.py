"""Short digests that tell whether stored work still matches its inputs."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path


def fingerprint(*parts: object) -> str:
    """Digest JSON-like values. The order of a mapping's keys does not matter."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def file_stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Name, size and modification time of files too large to read on every run.

    A missing file matches no real one. Whatever opens it next can say better what is wrong.
    """
    return sorted(map(_stamp, paths))


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp(path: Path) -> tuple[str, int, int]:
    try:
        stat = path.stat()
    except OSError:
        return path.name, -1, -1
    return path.name, stat.st_size, stat.st_mtime_ns
