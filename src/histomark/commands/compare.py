"""`compare`: runs on the same patients, side by side, with paired differences."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd

from histomark.encoders.local import shared_name
from histomark.errors import InputError
from histomark.mil.comparison import (
    Design,
    ScoredRun,
    paired_differences,
    read_runs,
    run_tables,
    share_folds,
)
from histomark.options.declare import command
from histomark.options.models import Compare
from histomark.reports.comparison import ComparisonSummary, verdicts, write_report
from histomark.reports.notebook import Shown
from histomark.runtime.files import write_csv
from histomark.runtime.fingerprints import file_digest
from histomark.runtime.folder import RunFolder


@dataclass(frozen=True, eq=False)
class Comparison(Shown):
    """`metrics` has a row for each run and metric, and `differences` for each pair and test."""

    folder: Path
    metrics: pd.DataFrame
    differences: pd.DataFrame
    verdicts: Sequence[str] = ()

    def __str__(self) -> str:
        return "\n".join(self.verdicts)


@command(Compare)
def compare(o: Compare) -> Comparison:
    scored, out = read_runs(o.runs), o.out
    if (out / "predictions.csv").exists() or (out / "runs.csv").exists():
        raise InputError(f"{out} holds a run, whose report would be replaced. Choose another -o.")
    settings = o.pick("to_first", "bootstraps", "seed")
    digests = [[run.name, file_digest(run.folder / "predictions.csv")] for run in scored]
    writes = (
        "metrics.csv",
        "differences.csv",
        "by_fold.csv",
        "scores.csv",
        "summary.json",
        "report.html",
    )

    design = Design.of(scored)
    pairs = [(a, b) for a, b in combinations(scored, 2) if a is scored[0] or not o.to_first]
    differences = paired_differences(pairs, design, o.bootstraps, o.seed)
    tables = [run_tables(run, design) for run in scored]
    summary = ComparisonSummary(**settings, **_summary(scored, design))
    table, by_fold = (pd.concat(parts, ignore_index=True) for parts in zip(*tables, strict=True))
    scores = [run.truth.join(run.scores).assign(run=run.name).reset_index() for run in scored]

    with RunFolder.of(o, settings | {"runs": digests}, reads=o.runs, writes=writes):
        for name, rows in zip(
            writes, (table, differences, by_fold, pd.concat(scores)), strict=False
        ):
            write_csv(out / name, rows)
        summary.save(out / "summary.json")
        write_report(out)
    return Comparison(out, table, differences, verdicts(summary, differences))


def _summary(runs: Sequence[ScoredRun], design: Design) -> dict[str, Any]:
    first = runs[0]
    encoders = [(run.summary.get("features") or {}).get("encoder") for run in runs]
    return {
        "kind": first.kind,
        "target": first.summary["target"],
        "patients": len(first.truth),
        "uneven_folds": bool(design.within),
        "uncounted": design.uncounted(first),
        "same_folds": share_folds(runs),
        "positives": int(first.truth.iloc[:, -1].sum())
        if first.kind in ("binary", "survival")
        else None,
        "runs": [
            {
                "name": run.name,
                "recipe": (run.summary.get("recipe") or {}).get("name"),
                "changes": run.changes,
                "encoder": encoder and shared_name(encoder),
                "patients": run.own_patients,
                "folds": len(run.fold_members()),
                "hold_out_sites": run.summary.get("hold_out_sites", False),
                "training_patients": run.summary.get("training_patients", 0),
                "notes": run.summary.get("notes", []),
            }
            for run, encoder in zip(runs, encoders, strict=True)
        ],
    }
