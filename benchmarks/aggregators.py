"""The aggregators for stored features, on TCGA-BRCA, for two HRD labels and TP53.

Run `python -m benchmarks.aggregators` with HISTOMARK_DATA set. The figures are findings, and have
no target.
"""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import histomark
from histomark.reports.page import interval
from histomark.stats.metrics import delong_difference

TARGETS = ("thrd", "mhrd", "tp53")

# Schedules were set by cost before any result was seen, and are the same for all targets.
SHORT = {"optimiser.epochs": 2}
RECIPES: dict[str, dict[str, Any]] = {
    "linear": {},
    "sure": SHORT | {"aggregator.keys": "random"},
    "abmil": {},
    "varmil": {},
    "wagner": SHORT,
    "transmil": SHORT,
    "mamba": SHORT,
}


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
            settings=RECIPES[recipe],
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


def main() -> None:
    data = Path(os.environ["HISTOMARK_DATA"]) / "tcga-brca"
    measured = {recipe: {t: measure(data, recipe, t) for t in TARGETS} for recipe in RECIPES}
    print(f"| recipe | epochs | {' | '.join(TARGETS)} | CPU seconds |\n|---|---|---|---|---|---|")
    for recipe, runs in measured.items():
        cells = [cell(runs[target], measured["linear"][target]) for target in TARGETS]
        epochs = RECIPES[recipe].get("optimiser.epochs", "default")
        seconds = sum(run["cpu_s"] for run in runs.values())
        print(f"| `{recipe}` | {epochs} | {' | '.join(cells)} | {seconds:.0f} |")


if __name__ == "__main__":
    main()
