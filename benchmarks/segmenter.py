"""U-Nets that are trained here, against the cell network, on images that they did not see.

`python -m benchmarks.segmenter` needs HISTOMARK_DATA, and takes about 3 CPU minutes.
"""

import os
import sys
import tempfile
from pathlib import Path

import pandas as pd

import histomark
from histomark.reports.page import interval, number
from tests.drawing import write_annotated

REAL = {"backbone": "resnet18", "depth": 4, "patch_px": 96, "steps": 100, "epochs": 12}
REAL |= {"decay_every": 3, "validation_share": 0.2}
DRAWN = {"backbone": "resnet18", "depth": 3, "patch_px": 64, "batch": 4, "steps": 50, "epochs": 4}
DRAWN |= {"decay_every": 2}
DRAWINGS = 6  # for training, and as many for the test
# By task and measure: the row's title, its digits, and the range that meets the target.
DRAWN_ROWS = {
    "epithelium": {"dice": ("epithelium Dice", 3, 0.9, 1)},
    "cells": {
        "centre_f1": ("cell centre F1", 3, 0.9, 1),
        "surface_distance_um": ("membrane surface distance, µm", 2, 0, 0.5),
        "density_pearson": ("membrane density, Pearson", 3, 0.98, 1),
    },
    "lymphocytes": {"centre_f1": ("lymphocyte centre F1", 3, 0.9, 1)},
}
SIDES = ("segmenter", "untrained", "gain")


def real(folder: Path):
    """Train on MoNuSeg's other organs, and test on MoNuSeg's breast images."""
    data, run, out = Path(os.environ["HISTOMARK_DATA"]), folder / "real", folder / "real-test"
    histomark.segmenter_train(
        [data / "monuseg/other/images"],
        [data / "monuseg/other/masks"],
        run,
        task="cells",
        assume_mpp=0.25,
        settings=REAL,
    )
    breast = data / "monuseg/breast/images", data / "monuseg/breast/instances"
    metrics = histomark.segmenter_test(*breast, out, segmenters=run, assume_mpp=0.25)
    fields = pd.read_csv(out / "fields.csv").query("rater == 'segmenter'")
    nuclei = (fields["matched"] + fields["missed"]).sum()
    images = f"MoNuSeg breast ({metrics['slides']} images, {nuclei:,.0f} nuclei)"
    better = metrics["gain"]["centre_f1"]["value"] > 0
    yield images, "centre F1", [interval(metrics[side]["centre_f1"]) for side in SIDES], better
    yield images, "nucleus Dice", [interval(metrics[side]["nucleus_dice"]) for side in SIDES], True


def drawn(folder: Path):
    """Train all three networks on drawn HER2 tissue, and test their cascade on new drawings."""
    for seed in range(2 * DRAWINGS):
        part = "train" if seed < DRAWINGS else "test"
        write_annotated(folder / part, f"drawn-{seed}", seed=seed)
    train, test = (
        [folder / part / "slides", folder / part / "annotations"] for part in ("train", "test")
    )
    runs = [folder / task for task in DRAWN_ROWS]
    for run in runs:
        histomark.segmenter_train(*train, run, task=run.name, settings=DRAWN)
    for task, rows in DRAWN_ROWS.items():
        out = folder / f"{task}-test"
        metrics = histomark.segmenter_test(*test, out, segmenters=runs, task=task)
        images = f"synthetic HER2 ({metrics['slides']} images)"
        for name, (title, digits, low, high) in rows.items():
            values = [round(metrics[side][name]["value"], 9) for side in SIDES]
            # Adding zero turns a rounded -0 into 0.
            figures = [number(round(value, digits) + 0.0, digits) for value in values]
            yield images, title, figures, low <= values[0] <= high


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        rows = [*real(Path(folder)), *drawn(Path(folder))]
    print("| images | measure | U-Net | cell network | difference |\n|---|---|---|---|---|")
    above = None
    for images, title, figures, met in rows:
        shown = " | ".join(figures).replace("-", "−") + ("" if met else " (missed)")
        print(f"| {'the same' if images == above else images} | {title} | {shown} |")
        above = images
    return int(not all(met for *_, met in rows))


if __name__ == "__main__":
    sys.exit(main())
