"""The metrics and the page of `histomark agreement`."""

from pathlib import Path
from typing import Any, Self

import pandas as pd
from matplotlib.figure import Figure
from pydantic import ConfigDict

from histomark.ihc.agreement import Pair
from histomark.ihc.readings import Readings
from histomark.reports.page import GREY, figures_together, interval, save_figure, styled, write_page
from histomark.reports.scoring import ScoredSlide
from histomark.runtime.records import Record

CASES_SHOWN = 30
HEADINGS = {
    "agreement": "Same category",
    "kappa": "Kappa",
    "weighted_kappa": "Weighted kappa",
    "icc": "ICC",
    "bias": "Mean difference",
    "lower_limit": "Lower limit",
    "upper_limit": "Upper limit",
}
DECISIONS = {
    "zero_vs_low": "0 against low (1+ or 2+)",
    "low_vs_positive": "Low (1+ or 2+) against positive (3+)",
    "negative_vs_positive": "Negative against positive, low or not",
}


class AgreementMetrics(Record):
    """`metrics.json`. Its top level also has the figures of the score against the first reader.

    `left_out` counts the scored cases that those figures lack, by reason.
    """

    model_config = ConfigDict(extra="allow")

    score: str
    categories: list[str]
    matched_by: str
    cases: int
    patients: int
    left_out: dict[str, int]
    not_scored: int
    discordant: int
    tolerance: float | None
    readers: list[Pair]
    between_readers: list[Pair]

    @classmethod
    def of(
        cls,
        readings: Readings,
        readers: list[Pair],
        between_readers: list[Pair],
        discordant: int,
        tolerance: float,
    ) -> Self:
        """Gather the figures and the counts."""
        first, missing = readers[0], readings.values.isna()
        unread = missing[first.reference]
        return cls(
            score=readings.score,
            categories=list(readings.scale),
            matched_by=readings.matched_by,
            cases=first.cases,
            patients=first.patients,
            left_out={
                "not_listed": len(readings.not_listed),
                "no_reading": int(unread.sum()),
                "no_score": int((missing["score"] & ~unread).sum()),
            },
            not_scored=len(readings.not_scored),
            discordant=discordant,
            tolerance=None if readings.scale else tolerance,
            readers=readers,
            between_readers=between_readers,
            **first.figures,
        )

    def finding(self) -> str:
        """The result against the first reader, in a few sentences."""
        first = self.readers[0]
        if self.categories:
            same = sum(row[place] for place, row in enumerate(first.confusion))
            result = (
                f"the same category in {same}, kappa {interval(first.figures['kappa'], 2)}, "
                f"weighted kappa {interval(first.figures['weighted_kappa'], 2)}"
            )
        else:
            result = (
                f"ICC {interval(first.figures['icc'], 2)}, and the score less the reading is "
                f"{interval(first.figures['bias'], 1)} on average"
            )
        reasons = {
            "no_score": "have a reading but no score",
            "no_reading": "have no reading",
            "not_listed": "are not in the readers' table",
        }
        left_out = [f"{n} {why}" for key, why in reasons.items() if (n := self.left_out[key])]
        return (
            f"{self.score} against {first.reference}, in {self.cases} cases of {self.patients} "
            f"patients: {result}."
            + f" Left out: {', '.join(left_out)}." * bool(left_out)
            + f" The scores lack {self.not_scored} of the readers' cases." * bool(self.not_scored)
        )


@figures_together
def write_report(
    out: Path,
    metrics: AgreementMetrics,
    readings: Readings,
    discordant: pd.DataFrame,
    records: Path,
) -> None:
    """Write `report.html`. Crops come from the slides' `records`, where there are any."""
    rows = discordant.head(CASES_SHOWN)
    shown: list[dict[str, Any]] = rows.astype(object).where(rows.notna(), None).to_dict("records")
    saved = {path.stem: path for path in records.glob("*.json")}
    crops = {
        case["slide"]: record.pictures.crops
        for case in shown
        if case["slide"] in saved and (record := ScoredSlide.find(saved[case["slide"]]))
    }
    plotted = [] if readings.scale else [pair for pair in metrics.readers if pair.cases]
    write_page(
        out / "report.html",
        "agreement.html",
        metrics=metrics,
        readers=readings.readers,
        headings={key: HEADINGS[key] for key in metrics.readers[0].figures},
        decisions=DECISIONS,
        plots=[
            _bland_altman(out, number, pair, readings) for number, pair in enumerate(plotted, 1)
        ],
        shown=shown,
        crops=crops,
        shared=readings.matched_by == "patient" and metrics.cases > metrics.patients,
    )


@styled
def _bland_altman(out: Path, number: int, pair: Pair, readings: Readings) -> tuple[str, str]:
    """The reader's name, and the plot of the score against that reader."""
    both = readings.values[["score", pair.reference]].dropna()
    points = readings.cases.loc[both.index, ["slide"]].assign(
        mean=both.mean(axis=1), difference=both["score"] - both[pair.reference]
    )
    figure = Figure()
    axes = figure.subplots()
    axes.axhline(0, color="black", linewidth=0.6)
    for key, style in (("lower_limit", ":"), ("bias", "--"), ("upper_limit", ":")):
        estimate = pd.Series(pair.figures[key], dtype=float)
        axes.axhline(estimate["value"], color=GREY, linestyle=style)
        if estimate.notna().all():
            axes.axhspan(estimate["low"], estimate["high"], color=GREY, alpha=0.15, linewidth=0)
    axes.scatter(points["mean"], points["difference"], s=14, alpha=0.7, linewidths=0, zorder=3)
    axes.set(xlabel=f"Mean of {readings.score} and the reading", ylabel="Score less the reading")
    return pair.reference, save_figure(figure, out, f"bland_altman_{number}", points)
