"""The page of a pretraining run. It names no slide, so it can be shared with the encoder."""

import math
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from histomark.encoders.dino import collapse
from histomark.encoders.dino.settings import DinoSettings
from histomark.reports.page import GREY, figures_together, save_figure, styled, write_page
from histomark.runtime.files import write_csv

MIN_GAIN = 0.1
"""A loss that has fallen by fewer nats than this gets a warning."""


def learned_little(history: pd.DataFrame, settings: DinoSettings) -> bool:
    """Whether the last loss is near the first, or near that of an even guess."""
    first, last = history["loss"].iloc[[0, -1]]
    return last > min(first, math.log(settings.prototypes)) - MIN_GAIN


@figures_together
def write_report(
    out: Path, history: pd.DataFrame, status: pd.DataFrame, settings: DinoSettings, **facts: Any
) -> None:
    """Write `history.csv` and `report.html` for the epochs so far."""
    write_csv(out / "history.csv", history)
    guess = math.log(settings.prototypes)
    least = collapse.least_information(history["information"].iloc[0])
    lines = {
        "loss": ("Loss", guess),
        "spread": ("Spread of the features", collapse.MIN_SPREAD),
        "rank": ("Effective rank of the features", collapse.MIN_RANK),
        "information": ("Teacher's information (nats)", least),
    }
    write_page(
        out / "report.html",
        "pretraining.html",
        figures={name: _curve(out, history, name, *line) for name, line in lines.items()},
        learned_little=learned_little(history, settings),
        first=history.iloc[0].to_dict(),
        last=history.iloc[-1].to_dict(),
        slides=status["status"].value_counts().to_dict(),
        tiles=int(status["tiles"].sum()),
        settings=settings,
        **facts,
    )


@styled
def _curve(out: Path, history: pd.DataFrame, column: str, label: str, line: float) -> str:
    figure = Figure(figsize=(4.4, 2.8))
    axes = figure.subplots()
    axes.axhline(line, color=GREY, linestyle=":", linewidth=1)
    axes.plot(history["epoch"], history[column], marker=".")
    axes.set(xlabel="Epoch", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return save_figure(figure, out, column, history[["epoch", column]])
