"""Whether `sure`, with no setting changed, sees how the tiles of synthetic slides are laid out.

Run `python -m benchmarks.layouts`. It exits with 1 if a target is missed.
"""

import logging
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

import histomark
from histomark.reports.page import interval

PATIENTS, FEATURES, FOLDS, SEED, MIN_AUROC = 120, 16, 2, 0, 0.9

# Tiles in a slide, the grid's pitch in tile widths, and the share of its places that hold a tile.
COHORTS = [(64, 1.0, 1.0), (400, 0.5, 0.6), (1200, 7.0, 0.3)]
RANDOM_KEYS = {"aggregator.keys": "random"}


def draw_slide(
    tiles: int, filled: float, positive: bool, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Places on a grid, and each tile's kind: stroma (0), a round tumour (1) or infiltrate (2).

    Tumour and infiltrate are a tenth each. In a positive slide the infiltrate lies around it.
    """
    side, tenth = int(np.ceil(np.sqrt(tiles / filled))), tiles // 10
    grid = np.array(list(np.ndindex(side, side)))
    places = grid[np.sort(rng.choice(len(grid), tiles, replace=False))]
    centre = (side - 1) * (rng.choice([0.26, 0.74], 2) + rng.uniform(-0.02, 0.02, 2))
    near, far = (np.hypot(*(places - at).T).argsort() for at in (centre, side - 1 - centre))
    kinds = np.zeros(tiles, dtype=int)
    kinds[near[:tenth]] = 1
    kinds[near[tenth : 2 * tenth] if positive else far[:tenth]] = 2
    return places, kinds


def write_cohort(folder: Path, tiles: int, pitch: float, filled: float, seed: int) -> None:
    rng = np.random.default_rng([seed, tiles])
    folder.mkdir()
    names, labels = [f"p{number:03}" for number in range(PATIENTS)], np.arange(PATIENTS) % 2
    for name, label in zip(names, labels, strict=True):
        places, kinds = draw_slide(tiles, filled, label, rng)
        means = 6 * np.eye(FEATURES)[kinds]
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["features"] = (means + rng.normal(size=means.shape)).astype(np.float32)
            file["coords"] = (256 * pitch * places).astype(int)
            tiling = {"patch_size": 256, "patch_size_level0": 256, "target_magnification": 20}
            file["coords"].attrs.update(tiling)
    table = pd.DataFrame({"patient": names, "slide": names, "label": labels})
    table.to_csv(folder / "cohort.csv", index=False)


def measure(folder: Path, settings: dict[str, str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        options = {"recipe": "sure", "settings": settings, "folds": FOLDS, "seed": SEED}
        run = histomark.train(
            folder / "cohort.csv", out, target="label", features=folder, **options
        )
    return run.metrics["auroc"]


def main() -> int:
    logging.getLogger("histomark").setLevel(logging.ERROR)
    met = True
    print("| tiles | pitch, in tiles | places filled | `sure` | with random keys |")
    print("|---|---|---|---|---|")
    for tiles, pitch, filled in COHORTS:
        with tempfile.TemporaryDirectory() as name:
            write_cohort(folder := Path(name) / "bags", tiles, pitch, filled, SEED)
            default, ablated = measure(folder, {}), measure(folder, RANDOM_KEYS)
        met &= default["value"] >= MIN_AUROC and default["value"] > ablated["value"]
        cells = " | ".join(map(interval, [default, ablated]))
        print(f"| {tiles:,} | {pitch:g} | {filled:.0%} | {cells} |", flush=True)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
