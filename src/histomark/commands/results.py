"""What `train`, `predict` and `evaluate` return, once their reports are drawn."""

from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from histomark.mil.runs import SavedRun
from histomark.reports.manuscript import counted
from histomark.reports.notebook import Shown
from histomark.reports.page import interval
from histomark.reports.saved import HEADLINE_NAMES, Saved
from histomark.reports.validation import write_index, write_report
from histomark.runtime.files import write_csv
from histomark.runtime.progress import log


@dataclass(frozen=True, eq=False)
class Result(SavedRun, Shown):
    """A finished run.

    With several targets or repeats, each has its own result in `runs`, by its folder's name,
    and `predictions` joins theirs under a column `run`.
    """

    runs: dict[str, "Result"] = field(default_factory=dict)
    headline: str = ""

    def __str__(self) -> str:
        if self.runs:
            return "\n".join(f"{name}: {run}" for name, run in self.runs.items())
        return self.headline


def reported(run: SavedRun) -> Result:
    """Draw a run's report, and that of the patients whom it set aside."""
    saved = Saved(run.folder)
    if saved.summary.test_patients:
        write_report(Saved(run.folder / "test"))
    write_report(saved)
    for name, reasons in saved.losses.kinds:
        why = "; ".join(f"{count}: {reason}" for reason, count in reasons.most_common(5))
        log.warning(
            "%s left out: %d (%s). See %s", name, reasons.total(), why, run.folder / "left_out.csv"
        )
    return Result(**vars(run), headline=_headline(saved))


def _headline(run: Saved) -> str:
    name, metrics = HEADLINE_NAMES[run.headline], run.metrics
    if not metrics:
        return counted(len(run.predicted), "patient")
    line = f"{counted(len(run.counted), 'patient')}, {name} {interval(metrics[run.headline])}"
    if tested := metrics.get(f"test_{run.headline}"):
        line += f"; {run.summary.test_patients} set aside, test {name} {interval(tested)}"
    return line


def gather(out: Path, runs: dict[str, Result]) -> Result:
    """The result of several runs in folders of `out`, which `runs.csv` and a page list."""
    if list(runs) == [""]:
        return runs[""]
    write_csv(out / "runs.csv", pd.DataFrame({"run": list(runs)}))
    write_index(out)
    predictions, left_out = (
        pd.concat({name: getattr(run, part) for name, run in runs.items()}, names=["run"])
        .reset_index("run")
        .reset_index(drop=True)
        for part in ("predictions", "left_out")
    )
    return Result(out, predictions, {}, left_out, max(r.failed for r in runs.values()), runs)
