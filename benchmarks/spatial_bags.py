"""Samplers and rings on synthetic slides of 2,500 tiles, with a planted signal.

Run `python -m benchmarks.spatial_bags`. It exits with 1 if the samplers' means do not behave as
the paper claims. The AUROCs are findings, and have no target.
"""

import logging
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

import histomark
from histomark.mil.bags import FeatureBags
from histomark.mil.sampling import make_sampler
from histomark.recipes.settings import BagSettings
from histomark.reports.page import interval

PATIENTS, SIDE, FEATURES, DRAWS = 120, 50, 8, 1000
GRID = np.array(list(np.ndindex(SIDE, SIDE)))
SAMPLERS = ("weighted", "random", "equal")
SMALL = {"bags.size": 128, "optimiser.members": 1}
VARIANTS = {
    "amount": [{"bags.sampler": sampler} for sampler in SAMPLERS],
    "layout": [
        {},
        {"aggregator.decay": 0},
        {"aggregator.position": "none"},
        {"aggregator.keys": "quantile"},
        {"aggregator.keys": "fixed"},
        {"aggregator.keys": "random"},
        {"aggregator.attention": "dense"},
    ],
}


def draw_kinds(signal: str, positive: bool, rng: np.random.Generator) -> np.ndarray:
    """Each tile's kind: stroma (0), a round tumour (1) in one corner, or infiltrate (2).

    With "amount", a distant infiltrate has 125 tiles in a positive slide and 100 in a negative
    one. With "layout" it always has 250, and in a positive slide it surrounds the tumour.
    """
    centre = rng.choice([13, SIDE - 14], 2) + rng.uniform(-1, 1, 2)
    near, far = (np.hypot(*(GRID - at).T).argsort() for at in (centre, SIDE - 1 - centre))
    kinds = np.zeros(len(GRID), dtype=int)
    kinds[near[:250]] = 1
    if signal == "amount":
        kinds[far[: 125 if positive else 100]] = 2
    else:
        kinds[near[250:500] if positive else far[:250]] = 2
    return kinds


def write_cohort(folder: Path, signal: str) -> None:
    rng = np.random.default_rng(0)
    folder.mkdir()
    names, labels = [f"p{number:03}" for number in range(PATIENTS)], np.arange(PATIENTS) % 2
    for name, label in zip(names, labels, strict=True):
        means = 6 * np.eye(FEATURES)[draw_kinds(signal, label, rng)]
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["features"] = (means + rng.normal(size=means.shape)).astype(np.float32)
            file["coords"] = 256 * GRID
    table = pd.DataFrame({"patient": names, "slide": names, "label": labels})
    table.to_csv(folder / "cohort.csv", index=False)


def sampling_errors(path: Path) -> bool:
    """Print how far each sampler's bag means fall from the slide's. True if as claimed."""
    slide, z, variance = FeatureBags([path]), {}, {}
    features = slide.read(0).tiles.double().numpy()
    print("| sampler | largest bias, in standard errors | variance of the mean |\n|---|---|---|")
    for name in SAMPLERS:
        settings = BagSettings(sampler=name, size=1200, draws=DRAWS)
        bags = make_sampler(slide, settings).draw(0, np.random.default_rng(0))
        errors = np.array([features[rows].mean(0) for rows in bags]) - features.mean(0)
        z[name] = np.abs(errors.mean(0) / errors.std(0) * DRAWS**0.5).max()
        variance[name] = errors.var(0).sum()
        print(f"| `{name}` | {z[name]:,.1f} | {variance[name]:.4f} |")
    unbiased = max(z["weighted"], z["random"]) < 4
    return unbiased and z["equal"] > 4 and variance["weighted"] < variance["random"]


def main() -> int:
    logging.getLogger("histomark").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for signal in VARIANTS:
            write_cohort(root / signal, signal)
        met = sampling_errors(root / "amount" / "p000.h5")
        print("\n| signal | change to `sure` | AUROC (95% interval) |\n|---|---|---|")
        for signal, variants in VARIANTS.items():
            for changes in variants:
                run = histomark.train(
                    root / signal / "cohort.csv",
                    root / "run",
                    target="label",
                    features=root / signal,
                    recipe="sure",
                    settings=SMALL | changes,
                    folds=2,
                    overwrite=True,
                )
                said = ", ".join(f"`{key}={value}`" for key, value in changes.items()) or "none"
                print(f"| {signal} | {said} | {interval(run.metrics['auroc'])} |", flush=True)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
