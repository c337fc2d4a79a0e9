"""`agreement`: scores against pathologists' readings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from histomark.cohorts.patients import PATIENT_COLUMNS
from histomark.cohorts.slide_lists import SLIDE_COLUMNS
from histomark.cohorts.tables import read_table
from histomark.errors import InputError
from histomark.ihc.agreement import case_table, compare_pairs, discordant
from histomark.ihc.readings import pair_readings
from histomark.options.agreement import Agreement
from histomark.options.declare import command
from histomark.reports.agreement import AgreementMetrics, write_report
from histomark.reports.notebook import Shown
from histomark.runtime.files import read_json, write_csv
from histomark.runtime.fingerprints import fingerprint
from histomark.runtime.folder import RunFolder


@dataclass(frozen=True, eq=False)
class ReaderAgreement(Shown):
    """`metrics` is the content of `metrics.json`, and `discordant` that of `discordant.csv`."""

    folder: Path
    metrics: dict[str, Any]
    discordant: pd.DataFrame
    finding: str

    def __str__(self) -> str:
        return self.finding


@command(Agreement)
def agreement(o: Agreement) -> ReaderAgreement:
    scores = o.scores / "scores.csv" if o.scores.is_dir() else o.scores
    if o.scores.is_dir() and not scores.is_file():
        raise InputError(f"{o.scores} has no scores.csv. Give the folder that `score` wrote.")
    if not o.column:
        raise InputError("Name a reader's column with --column.")
    keys = [*SLIDE_COLUMNS, *PATIENT_COLUMNS, "core"]
    readings = pair_readings(
        read_table(scores, expect=[*keys, o.score or ""]),
        read_table(o.reference, expect=[*keys, *o.column, o.patient_column or ""]),
        o.column,
        **o.pick("score", "order", "patient_column"),
    )
    with_score, between_readers = compare_pairs(readings)
    if not with_score[0].cases:
        raise InputError(
            f"No case has both a value of '{readings.score}' and a reading in '{o.column[0]}'."
        )
    cases, differing = case_table(readings), discordant(readings, o.tolerance)
    metrics = AgreementMetrics.of(
        readings, with_score, between_readers, len(differing), o.tolerance
    )
    settings = o.pick("column", "order", "tolerance") | {"score": readings.score}
    settings["cases"] = fingerprint(cases.to_csv(index=False))
    writes = ("metrics.json", "discordant.csv", "cases.csv", "report.html")
    with RunFolder.of(o, settings, reads=[o.scores, o.reference], writes=writes):
        metrics.save(o.out / "metrics.json")
        write_csv(o.out / "cases.csv", cases)
        write_csv(o.out / "discordant.csv", differing)
        write_report(o.out, metrics, readings, differing, scores.parent / "records")
    return ReaderAgreement(o.out, read_json(o.out / "metrics.json"), differing, metrics.finding())
