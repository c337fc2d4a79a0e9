"""The aggregators for stored features, on TCGA-BRCA, for two HRD labels and TP53.

Run `python -m benchmarks.aggregators PART [RECIPE ...]` with HISTOMARK_DATA set, where PART is
`small` or `large`. Every network trains to its own early stop. It exits with 1 if `sure` is more
than 0.02 behind `linear`.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import histomark
from histomark.reports.page import interval
from histomark.stats.metrics import delong_difference

PARTS = {
    "small": (("thrd", "mhrd", "tp53"), ("sure", "biamil", "hypoxnet", "varmil", "abmil")),
    "large": (("thrd",), ("sure-paper", "wagner", "transmil", "mamba")),
}
FOLDS, MAX_LAG = 3, 0.02


def measure(data: Path, recipe: str, target: str) -> dict[str, Any]:
    """Cross-validate one recipe. The default seed gives every recipe the same folds."""
    with tempfile.TemporaryDirectory() as out:
        start = time.process_time()
        run = histomark.train(
            data / "cohort.csv",
            out,
            target=target,
            features=data / "features",
            recipe=recipe,
            settings={"aggregator.keys": "random"} if recipe.startswith("sure") else {},
            folds=FOLDS,
            device="cpu",
        )
        seconds = time.process_time() - start
    patients = run.predictions.sort_index()
    return {
        "auroc": run.metrics["auroc"],
        "cpu_s": seconds,
        "truth": patients["truth"].astype(int).tolist(),
        "fold": patients["fold"].tolist(),
        "probability": patients["probability"].tolist(),
    }


def cell(run: dict[str, Any], linear: dict[str, Any]) -> str:
    """The AUROC, marked where a paired DeLong test tells it from the linear model's."""
    if run == linear:
        return interval(run["auroc"])
    assert (run["truth"], run["fold"]) == (linear["truth"], linear["fold"])
    _, p = delong_difference(run["truth"], run["probability"], linear["probability"])
    sign = " ▲" if run["auroc"]["value"] > linear["auroc"]["value"] else " ▼"
    return interval(run["auroc"]) + (sign if p < 0.05 else "")


def main(part: str, *chosen: str) -> int:
    data, (targets, recipes) = Path(os.environ["HISTOMARK_DATA"]) / "tcga-brca", PARTS[part]
    print(f"| recipe | {' | '.join(targets)} | mean | CPU seconds |")
    print("|---" * (len(targets) + 3) + "|")
    measured, means = {}, {}
    for recipe in ("linear", *(chosen or recipes)):
        runs = measured[recipe] = [measure(data, recipe, target) for target in targets]
        cells = " | ".join(map(cell, runs, measured["linear"]))
        means[recipe] = np.mean([run["auroc"]["value"] for run in runs])
        seconds = sum(run["cpu_s"] for run in runs)
        print(f"| `{recipe}` | {cells} | {means[recipe]:.3f} | {seconds:.0f} |", flush=True)
    return int(means.get("sure", 1) < means["linear"] - MAX_LAG)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:] or ["small"]))
