"""The `compare` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import histomark
from histomark.cli import options as o
from histomark.cli.output import finish

app = Typer()


@app.command()
def compare(
    runs: Annotated[list[Path], Argument(help="Folders that `train` or `predict --table` wrote.")],
    out: o.Out,
    to_first: Annotated[
        bool, Option("--to-first", help="Compare each run with the first, and not every pair.")
    ] = False,
    bootstraps: Annotated[int, Option(help="Resamples of patients, for a binary target.")] = 2000,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
) -> None:
    """Compare runs on the same patients and folds, by paired tests."""
    result = histomark.compare(**o.given(locals()))
    finish(f"{result}\nSee {out / 'report.html'}")
