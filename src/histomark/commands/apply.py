"""Group a cohort's patients by a locked rule and, where their outcomes are known, test it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from histomark.cohorts.sheets import table_digest
from histomark.errors import InputError
from histomark.options.declare import command
from histomark.options.trials import Apply
from histomark.reports import manuscript
from histomark.reports.biomarkers import write_test_report
from histomark.reports.notebook import Shown
from histomark.runtime.files import write_csv, write_json
from histomark.runtime.fingerprints import fingerprint
from histomark.runtime.folder import RunFolder
from histomark.trials.testing import prepare_validation

WRITES = ("groups.csv", "left_out.csv", "metrics.json", "report.html", *manuscript.FILES)


@dataclass(frozen=True, eq=False)
class Applied(Shown):
    """The content of `groups.csv` and, if there were outcomes, of `metrics.json`."""

    groups: pd.DataFrame
    metrics: dict[str, Any] | None
    folder: Path


@command(Apply)
def apply(o: Apply) -> Applied:
    validation = prepare_validation(o)
    grouping, out = validation.grouping, o.out
    if (out / "cutpoints.csv").exists():
        raise InputError(f"{out} holds a search, whose report would be lost. Choose another -o.")
    tables = grouping.trial.paths
    settings = {
        "rule": fingerprint(grouping.rule.model_dump()),
        "tables": [*map(table_digest, tables)],
        "columns": grouping.columns.given,
        "control": validation.cohort.control,
    }
    settings |= o.pick("where", "density", "event_value", "response_value", "patient_column")
    settings |= o.pick("covariates", "strata")
    with RunFolder.of(o, settings, reads=[o.rule, *tables], writes=WRITES):
        write_csv(out / "groups.csv", grouping.table)
        write_csv(out / "left_out.csv", validation.left_out)
        if not validation.has_outcomes:
            return Applied(grouping.table, None, out)
        findings = validation.test()
        write_json(out / "metrics.json", findings.metrics())
        write_test_report(out, validation, findings)
    return Applied(grouping.table, findings.metrics(), out)
