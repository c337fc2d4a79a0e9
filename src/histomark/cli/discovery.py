"""The commands that find a patient-selection rule and test it."""

import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import histomark
from histomark.cli import options as o
from histomark.cli.output import finish

app = Typer()


def _column(meaning: str) -> object:
    return Option(metavar="COL", help=meaning)


Table = Annotated[
    Path, Argument(help="A table of numeric readouts, such as the readouts.csv of `score`.")
]
Time = Annotated[str | None, _column("The time to the event or to the last follow-up.")]
Event = Annotated[str | None, _column("Whether the event happened: 1 or 0, or words.")]
Response = Annotated[str | None, _column("The response: RECIST codes, or yes and no.")]
Outcomes = Annotated[
    Path | None, Option(metavar="TABLE", help="A second table, joined by patient or by slide.")
]
EventValue = Annotated[
    str | None, Option(metavar="VALUE", help="The value that means an event, if it is not plain.")
]
ResponseValue = Annotated[
    str | None, Option(metavar="A,B", help="The values that mean a response, if not CR and PR.")
]
Change = Annotated[str | None, _column("The change in tumour size, for a waterfall plot.")]
Category = Annotated[str | None, _column("The pathologist's category, to draw the density by.")]
Density = Annotated[str | None, _column("The readout to draw, if not the median membrane density.")]


@app.command()
def cutpoint(
    table: Table,
    out: o.Out,
    time: Time = None,
    event: Event = None,
    response: Response = None,
    outcomes: Outcomes = None,
    readouts: Annotated[
        list[str] | None, Option(metavar="A,B", help="The columns to search. Default: all numeric.")
    ] = None,
    event_value: EventValue = None,
    response_value: ResponseValue = None,
    patient_column: o.PatientColumn = None,
    where: o.Where = None,
    pool: Annotated[str, Option(help="Of a patient's slides: mean, median, max or min.")] = "mean",
    objective: Annotated[
        str | None, Option(help="What a cut maximises: logrank (if there are times) or response.")
    ] = None,
    benefit: Annotated[
        str, Option(help="Which values may mark benefit: either, high or low.")
    ] = "either",
    min_share: Annotated[float, Option(help="The smallest share of patients in a group.")] = 0.2,
    bootstraps: Annotated[int, Option(help="Samples that vote on each cut. 0 for none.")] = 50,
    folds: Annotated[int, Option(help="Folds of cross-validation. 0 for none.")] = 5,
    repeats: Annotated[int, Option(help="Repeats of cross-validation. 0 for none.")] = 300,
    permutations: Annotated[int, Option(help="Permutations for p-values. 0 for none.")] = 1200,
    lock: Annotated[str | None, _column("The rule's readout, if not the first in rank.")] = None,
    change: Change = None,
    category: Category = None,
    density: Density = None,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
) -> None:
    """Find a readout and a cut that separate outcomes, and lock them as a rule."""
    found = histomark.cutpoint(**o.given(locals()))
    best = found.iloc[0]
    if math.isnan(best["cut"]):
        outcome = "A cut is not estimable for any readout"
    else:
        p = f"adjusted p = {best['p_adjusted']:.3g}" if permutations else "no valid p-value"
        outcome = f"First in rank: {best['readout']} >= {best['cut']:g}, {p}"
    finish(f"{outcome}. See {out / 'report.html'}")


@app.command()
def apply(
    rule: Annotated[Path, Argument(help="The rule.json that `cutpoint` wrote.")],
    table: Table,
    out: o.Out,
    time: Time = None,
    event: Event = None,
    response: Response = None,
    outcomes: Outcomes = None,
    event_value: EventValue = None,
    response_value: ResponseValue = None,
    patient_column: o.PatientColumn = None,
    where: o.Where = None,
    arm: Annotated[
        str | None, _column("The treatment, for an interaction test, if not `arm`.")
    ] = None,
    control: Annotated[
        str | None, Option(metavar="VALUE", help="The arm that the others are compared with.")
    ] = None,
    change: Change = None,
    category: Category = None,
    density: Density = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Group patients by a locked rule, and test it where outcomes are known."""
    applied = histomark.apply(**o.given(locals()))
    counts = applied.groups["group"].fillna("with no value").value_counts()
    parts = ", ".join(f"{count} {group}" for group, count in counts.items())
    finish(f"Patients: {parts}. See {out / ('report.html' if applied.metrics else 'groups.csv')}")
