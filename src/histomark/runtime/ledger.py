"""Each slide's status in a file of its own, from which any shard can build `status.csv`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pandas as pd

from histomark.runtime.errors import InputError
from histomark.runtime.files import read_json, write_csv, write_json
from histomark.runtime.fingerprints import fingerprint
from histomark.runtime.outputs import RECORD, STATUS, STATUS_FOLDER, holder
from histomark.runtime.runner import SlideStatus, status_table

Summarise = Callable[[pd.DataFrame], object]
_WRITES = 3


@dataclass(frozen=True)
class Ledger:
    """The statuses in `out` that belong to `run`, the digest of the run that claimed it."""

    out: Path
    run: str | None

    def check_holder(self) -> None:
        """Stop if the folder is no longer this run's, or is not seen from this machine."""
        now = holder(self.out)
        if now is None:
            raise InputError(
                f"{self.out / RECORD} is missing. The folder must stay in place, and every worker "
                "must see it at the same path."
            )
        if now != self.run:
            raise InputError(f"A different run took over {self.out} with --overwrite.")

    def forget(self, name: str) -> None:
        """Drop a slide's status, because its files may be about to change."""
        self._path(name).unlink(missing_ok=True)

    def note(self, status: SlideStatus) -> None:
        """Keep a slide's status."""
        stored = asdict(replace(status, effort={}))
        write_json(self._path(status.slide), {"run": self.run, "status": stored})

    def publish(
        self,
        names: Sequence[str],
        own: Mapping[str, SlideStatus],
        *,
        keep_others: bool,
        summarise: Summarise | None = None,
    ) -> int:
        """Write `status.csv`, and `summarise` it if it has all `names`. Returns how many it lacks.

        Shards may do this at once, and a slow one may write last what it read first. So each reads
        again after it has written, and repeats until nothing has changed. Among many shards that
        may take hours, so it gives up while others still have slides: they will write later.
        """

        def current() -> list[SlideStatus]:
            # A twin of this run may have dropped the status of a slide that this one finished.
            known = {
                name: replace(status, effort={}) for name, status in own.items()
            } | self._read()
            order = sorted(known) if keep_others and set(known) - set(names) else names
            return [known[name] for name in order if name in known]

        def lacking(rows: list[SlideStatus]) -> int:
            return len(set(names) - {row.slide for row in rows})

        rows, writes = current(), 0
        while True:
            self.check_holder()
            table = status_table(rows)
            write_csv(self.out / STATUS, table)
            try:
                if summarise and not lacking(rows):
                    summarise(table)
            except FileNotFoundError:  # fine if another shard has just begun to redo that slide
                if repr(current()) == repr(rows):
                    raise
            written, rows, writes = rows, current(), writes + 1
            settled = repr(rows) == repr(written)  # as text, in which NaN equals itself
            if settled or (writes >= _WRITES and lacking(rows)):
                return lacking(rows)

    def _read(self) -> dict[str, SlideStatus]:
        statuses = {}
        for path in (self.out / STATUS_FOLDER).glob("*.json"):
            try:
                record = read_json(path)
            except (FileNotFoundError, ValueError):
                continue
            if record["run"] == self.run:
                statuses[record["status"]["slide"]] = SlideStatus(**record["status"])
        return statuses

    def _path(self, name: str) -> Path:
        return self.out / STATUS_FOLDER / f"{fingerprint(name)}.json"
