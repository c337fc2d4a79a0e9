"""A record beside a slide's results, by which a rerun skips the slide while they are current."""

import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from histomark.runtime.errors import NoTiles
from histomark.runtime.files import read_json, write_json
from histomark.runtime.fingerprints import fingerprint
from histomark.runtime.runner import SlideStatus

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Made:
    """What a task made of a slide: the `kinds` of file that it wrote, and `facts` to record."""

    status: SlideStatus
    kinds: Collection[str] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SlideRecord:
    """The JSON at `path` vouches for the slide's `files`, which are named by kind."""

    slide: str
    path: Path
    files: Mapping[str, Path] = field(default_factory=dict)

    def refresh(self, make: Callable[[], Made], *inputs: object) -> SlideStatus:
        """Call `make`, unless the files are there and were made from the same `inputs`."""
        stamp = fingerprint(FORMAT_VERSION, version("histomark"), inputs)
        saved: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError):
            saved = dict(self.read())
        if saved.get("fingerprint") == stamp and all(
            self.files[k].exists() for k in saved["files"]
        ):
            return replace(SlideStatus(**saved["status"]), effort={"skipped": True})
        if saved:  # with no record, the files may be those that a twin of this run is writing
            self.remove()
        try:
            made = make()
        except NoTiles as error:
            made = Made(SlideStatus(self.slide, "no_tissue", message=str(error)))
        _remove(path for kind, path in self.files.items() if kind not in made.kinds)
        record = {"format_version": FORMAT_VERSION, "fingerprint": stamp, "files": [*made.kinds]}
        write_json(self.path, {**record, "status": asdict(made.status), **made.facts})
        return replace(made.status, effort={"skipped": False})

    def read(self) -> Any:
        """The facts, and the slide's `status`."""
        return read_json(self.path)

    def remove(self) -> None:
        """Remove the record, and then the files."""
        _remove([self.path, *self.files.values()])


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
