"""BiAMIL and HypOxNet from pixels: benign against malignant in 58 UCSB images, sites held out.

Run `python -m benchmarks.finetuning PART [RECIPE ...]` with HISTOMARK_DATA set, where PART is
`frozen` or `tuned`. It exits with 1 if a target is missed.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import histomark

MIN_AUROC, SEEDS = 0.9, 3

# The images have 0.5 µm pixels, so 256 px for BiAMIL's tiles, and 128 for HypOxNet's, lose nothing.
FROZEN = {"biamil": {"encoder.input_px": 256}, "hypoxnet": {"encoder.name": "resnet18"}}
SHORT = {"encoder.finetune": True, "encoder.name": "resnet18", "optimiser.epochs": 1}
TUNED = {
    "biamil": SHORT | {"encoder.input_px": 160, "tiles.overlap": 0},
    "hypoxnet": SHORT | {"encoder.input_px": 96},
}
PARTS = {"frozen": (FROZEN, 5), "tuned": (TUNED, 3)}


def main(part: str, *recipes: str) -> int:
    data, missed = Path(os.environ["HISTOMARK_DATA"]) / "ucsb-breast", False
    settings, folds = PARTS[part]
    print("| recipe | changes | AUROC of each seed | mean | mean, folds pooled | CPU seconds |")
    print("|---|---|---|---|---|---|")
    for recipe in recipes or settings:
        start = time.process_time()
        with tempfile.TemporaryDirectory() as out:
            runs = histomark.train(
                data / "cohort.csv",
                out,
                target="malignant",
                slides=data / "images",
                recipe=recipe,
                settings=settings[recipe],
                folds=folds,
                repeats=SEEDS,
                hold_out_sites=True,
                assume_mpp=0.5,
            ).runs.values()
        areas, pooled = ([r.metrics[k]["value"] for r in runs] for k in ("auroc", "pooled_auroc"))
        missed |= np.mean(areas) < MIN_AUROC
        changes = ", ".join(f"`{key}={value}`".lower() for key, value in settings[recipe].items())
        row = [f"`{recipe}`", changes, ", ".join(f"{area:.3f}" for area in areas)]
        row += [f"{np.mean(areas):.3f}", f"{np.mean(pooled):.3f}"]
        print("|", " | ".join(row), f"| {time.process_time() - start:.0f} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:] or ["frozen"]))
