"""What `train --auxiliary` adds to the default recipe on TCGA-BRCA, with sites held out.

Run `python -m benchmarks.auxiliary` with HISTOMARK_DATA set. It exits with 1 if a target is missed.
"""

import logging
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import histomark
from histomark.reports.page import interval

TARGETS = ("thrd", "mhrd", "hypoxic", "brca", "tp53", "pik3ca")
# No HRD or Buffa score, from which three of the targets are cut. A target is never its own label.
LABELS = ["pam50", "er", "histotype", "hypoxic", "tp53", "pik3ca", "cdh1", "gata3", "map3k1"]
CONTROL, MIN_GAIN, MAX_COPY_GAIN = "thrd", 0.015, 0.005


def main() -> int:
    logging.getLogger("histomark").setLevel(logging.ERROR)
    data = Path(os.environ["HISTOMARK_DATA"]) / "tcga-brca"
    table = pd.read_csv(data / "cohort.csv", dtype=str)
    known = table.dropna(subset=CONTROL).groupby("patient")[CONTROL].first()
    shuffled = pd.Series(np.random.default_rng(0).permutation(known), known.index)
    table = table.assign(copy=table[CONTROL], shuffled=table["patient"].map(shuffled))

    def measure(target: str, labels: list[str]) -> dict[str, float]:
        options = {"features": data / "features", "hold_out_sites": True, "auxiliary": labels}
        with tempfile.TemporaryDirectory() as out:
            return histomark.train(table, out, target=target, **options).metrics["auroc"]

    def row(name: str, plain: float, helped: float) -> None:
        print(f"| {name} | {plain:.3f} | {helped:.3f} | {helped - plain:+.3f} |", flush=True)

    print("| target | alone | with `--auxiliary` | change |\n|---|---|---|---|")
    areas = {}
    for target in TARGETS:
        areas[target] = [measure(target, labels)["value"] for labels in ([], LABELS)]
        row(target, *areas[target])
    plain, helped = np.mean(list(areas.values()), axis=0)
    row("Mean", plain, helped)
    copied = measure(CONTROL, [*LABELS, "copy"])["value"]
    row(f"{CONTROL}, with a copy of it among the labels", areas[CONTROL][0], copied)
    null = measure("shuffled", LABELS)
    print(f"| {CONTROL}, shuffled | | {interval(null)} | |")
    met = helped - plain >= MIN_GAIN and copied - areas[CONTROL][0] <= MAX_COPY_GAIN
    return int(not (met and null["low"] < 0.5 < null["high"]))


if __name__ == "__main__":
    sys.exit(main())
