"""A smoke test of training from pixels: benign against malignant in 58 UCSB images.

Run `python -m benchmarks.finetuning [RECIPE ...]` with HISTOMARK_DATA set. Sites are held out. It
exits with 1 if a target is missed.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import histomark
from histomark.reports.page import interval
from histomark.runtime.files import read_json

MIN_AUROC = {"biamil": 0.75, "hypoxnet": 0.75}
FOLDS = 3

# An image holds 9 such tiles, and the papers' batches would give two updates an epoch. The
# schedules were set by their cost on one core and by the training loss, not by the AUROC.
SMALL = {"tiles.size_um": 128, "tiles.overlap": 0, "encoder.input_px": 64}
SETTINGS = {
    "biamil": {"optimiser.batch": 4, "optimiser.epochs": 6, "optimiser.decay_every": 4},
    "hypoxnet": {
        "encoder.name": "resnet18",
        "optimiser.learning_rate": 1e-2,
        "optimiser.backbone_rate": 0.03,
        "optimiser.momentum": 0.9,
        "optimiser.batch": 4,
        "optimiser.epochs": 12,
        "optimiser.decay_every": 8,
        "optimiser.decay": 0.1,
    },
    "tile-vote": {"optimiser.batch": 32, "optimiser.epochs": 6, "optimiser.decay_every": 4},
}


def main(recipes: list[str]) -> int:
    data, missed = Path(os.environ["HISTOMARK_DATA"]) / "ucsb-breast", False
    print("| recipe | backbone | AUROC (95% interval) | target | CPU seconds |")
    print("|---|---|---|---|---|")
    for recipe in recipes:
        start = time.process_time()
        with tempfile.TemporaryDirectory() as out:
            run = histomark.train(
                data / "cohort.csv",
                out,
                target="malignant",
                slides=data / "images",
                recipe=recipe,
                settings=SMALL | SETTINGS[recipe],
                folds=FOLDS,
                hold_out_sites=True,
                assume_mpp=0.5,
            )
            backbone = read_json(run.folder / "model" / "model.json")["features"]["encoder"]
        auroc, target = run.metrics["auroc"], MIN_AUROC.get(recipe)
        missed |= target is not None and auroc["value"] < target
        seconds = f"{time.process_time() - start:.0f}"
        row = [f"`{recipe}`", f"`{backbone}`", interval(auroc), target or "none", seconds]
        print("|", " | ".join(map(str, row)), "|", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(SETTINGS)))
