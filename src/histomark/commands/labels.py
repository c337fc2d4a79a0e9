"""`labels`: turn molecular results into a table of patients that `train` accepts."""

import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from histomark.cohorts.labels.brca import brca_labels
from histomark.cohorts.labels.hrd import hrd_labels
from histomark.cohorts.labels.hypoxia import hypoxia_labels
from histomark.cohorts.labels.mutations import mutation_labels
from histomark.cohorts.labels.records import LabelRecord, record_path
from histomark.cohorts.labels.sources import MadeLabels
from histomark.cohorts.sheets import table_digest
from histomark.cohorts.tcga import barcode_sites
from histomark.errors import InputError, some
from histomark.options.declare import command, parameters
from histomark.options.labels import Labels
from histomark.reports.notebook import Shown
from histomark.runtime.files import write_bytes, write_csv, write_json
from histomark.runtime.progress import log

_MAKERS: dict[str, Callable[..., MadeLabels]] = {
    "hrd": hrd_labels,
    "mutations": mutation_labels,
    "brca": brca_labels,
    "hypoxia": hypoxia_labels,
}
_NOT_CLASSES = {"patient", "site", "hrd_score", "buffa", "buffa_band", "hypoxia_score"}


@dataclass(frozen=True, eq=False)
class LabelFile(Shown):
    """The table that was written to `path`, and the `record` of how it was made."""

    path: Path
    table: pd.DataFrame
    record: dict[str, Any]

    def __str__(self) -> str:
        counts = [
            f"  {name}: {cells.eq(1).sum()} positive, {cells.eq(0).sum()} negative, "
            f"{cells.isna().sum()} unknown"
            for name, cells in self.table.items()
            if name not in _NOT_CLASSES
        ]
        return "\n".join([f"{len(self.table)} patients in {self.path}", *counts])


@command(Labels)
def labels(o: Labels) -> LabelFile:
    if o.out.suffix.lower() != ".csv" or o.out.is_dir():
        raise InputError(
            f"Labels are written as one CSV file, so give -o a name like {o.kind}.csv."
        )
    asked = [p for p in parameters(Labels) if p.field.kw_only and getattr(o, p.name)]
    if foreign := [p.name for p in asked if o.kind not in (p.option.only or o.variants)]:
        raise InputError(f"`labels {o.kind}` does not take {some(sorted(foreign))}.")
    given = o.pick(*(p.name for p in asked if p.name != "overwrite"))
    files = {name: path for name, path in given.items() if isinstance(path, Path)}
    if {path.resolve() for path in (o.file, *files.values())} & {
        o.out.resolve(),
        record_path(o.out).resolve(),
    }:
        raise InputError(
            f"Writing {o.out} and its record would replace an input. Choose another -o."
        )

    made = _MAKERS[o.kind](o.file, **given)
    table = _as_table(made.table)
    record = LabelRecord(
        kind=o.kind,
        source={"name": o.file.name, "sha256": table_digest(o.file)},
        options=given | {name: path.name for name, path in files.items()},
        patients=len(table),
        rule=made.rule,
        notes=made.notes,
        caveats=made.caveats,
        left_out=made.left_out,
    ).model_dump()
    _save(o.out, table, record, overwrite=o.overwrite)
    for note in made.notes:
        log.warning("%s", note)
    for reason, count in Counter(made.left_out.values()).items():
        log.warning("Left out, %d in %s: %s", count, record_path(o.out), reason)
    return LabelFile(o.out, table, record)


def _as_table(labels: pd.DataFrame) -> pd.DataFrame:
    """Put the patient and the site first, and write whole numbers without a decimal point."""
    whole = [name for name in labels.select_dtypes("number") if not (labels[name] % 1 > 0).any()]
    table = labels.astype(dict.fromkeys(whole, "Int64")).sort_index()
    if len(sites := barcode_sites(table.index)):
        table.insert(0, "site", sites)
    return table.rename_axis("patient").reset_index()


def _save(out: Path, table: pd.DataFrame, record: dict[str, Any], *, overwrite: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "labels.csv")
        write_csv(draft, table)
        write_json(record_path(draft), record)
        contents = {out: draft.read_bytes(), record_path(out): record_path(draft).read_bytes()}
    for path, content in contents.items():
        if path.is_dir() or (path.exists() and path.read_bytes() != content and not overwrite):
            raise InputError(f"{path} exists, and differs. Choose another -o, or add --overwrite.")
    for path, content in contents.items():
        write_bytes(path, content)
