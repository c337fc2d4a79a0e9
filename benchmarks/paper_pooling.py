"""BiAMIL's and HypOxNet's aggregators with their papers' schedules, on stored TCGA-BRCA features.

Run `python -m benchmarks.paper_pooling` with HISTOMARK_DATA set. There is no target to miss.
"""

import os
import tempfile
from pathlib import Path

import pandas as pd

import histomark
from histomark.reports.page import interval

BANDS = ("over 20", "over 0, up to 20")

# Two changes keep a run to about a minute on one core. BiAMIL is as wide as these features, and
# HypOxNet takes 8 bags a step at 8 times the rate.
NARROW = {"aggregator.width": 192}
BATCHED = {"optimiser.batch": 8, "optimiser.learning_rate": 8 * 3e-4}
RUNS = [
    ("brca", "`linear`", "linear", {}),
    ("brca", "`biamil`", "biamil", NARROW),
    ("hypoxic", "`linear`", "linear", {}),
    ("hypoxic", "`hypoxnet`, max", "hypoxnet", BATCHED),
    ("brca", "`biamil`, released", "biamil", NARROW | {"aggregator.variant": "released"}),
    ("hypoxic", "`hypoxnet`, attention", "hypoxnet", BATCHED | {"aggregator.pooling": "attention"}),
]


def figures(data: Path, target: str, recipe: str, settings: dict) -> list[str]:
    """The patients, the AUROC, and for hypoxia the AUROC of each band."""
    with tempfile.TemporaryDirectory() as out:
        run = histomark.train(
            data / "cohort.csv",
            out,
            target=target,
            features=data / "features",
            recipe=recipe if recipe == "linear" else f"{recipe}-paper",
            settings=settings,
            subgroup=["buffa:0,20"] if target == "hypoxic" else [],
        )
        levels = pd.read_csv(run.folder / "strata.csv").set_index("level")
    bands = [interval(levels.loc[band].to_dict()) if band in levels.index else "" for band in BANDS]
    return [str(len(run.predictions)), interval(run.metrics["auroc"]), *bands]


def main() -> None:
    data = Path(os.environ["HISTOMARK_DATA"]) / "tcga-brca"
    print("| target | recipe | patients | AUROC (95% interval) | Buffa over 20 | Buffa 0 to 20 |")
    print("|---|---|---|---|---|---|")
    for target, label, recipe, settings in RUNS:
        row = [f"`{target}`", label, *figures(data, target, recipe, settings)]
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
