"""Peak memory of `predict` from pixels on a drawn slide of 50,176 tiles, with a tiny backbone.

Run `python -m benchmarks.streaming`. It exits with 1 if memory grows by a third of what the
slide's tiles would take.
"""

import resource
import sys
import tempfile
from pathlib import Path

import histomark
from histomark.synthetic.cohort import draw_cohort, draw_he
from histomark.synthetic.pyramid import write_slide
from tests.support import save_timm_model

SIDE_PX, MPP, COPIES = 64, 0.5, 14
SETTINGS = {
    "tiles.size_um": SIDE_PX * MPP,
    "tiles.filter": "none",
    "encoder.input_px": SIDE_PX,
    "bags.predict": "whole",
    "optimiser.epochs": 1,
    "optimiser.inner_folds": 2,
}


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def main(folder: Path) -> int:
    encoder = save_timm_model(
        folder / "encoder", img_size=SIDE_PX, patch_size=32, embed_dim=16, depth=1, num_heads=1
    )
    draw_cohort(folder / "slides", 16, seed=0, side_um=256).to_csv(
        folder / "cohort.csv", index=False
    )
    tissue = draw_he(1024, 1024, MPP, seed=1)
    write_slide(folder / "huge.svs", tissue, MPP, repeat=(COPIES, COPIES))
    histomark.train(
        folder / "cohort.csv",
        folder / "run",
        target="atypia",
        slides=folder / "slides",
        recipe="hypoxnet-paper",
        encoder=encoder,
        settings=SETTINGS,
        folds=2,
    )
    before = peak_mb()
    result = histomark.predict(folder / "run", folder / "huge.svs", folder / "predicted")
    tiles, growth = int(result.predictions["tiles"].sum()), peak_mb() - before
    pixels_mb = tiles * SIDE_PX**2 * 3 / 1e6
    print("| tiles | their pixels, MB | peak before, MB | growth of the peak, MB |")
    print("|---|---|---|---|")
    print(f"| {tiles:,} | {pixels_mb:.0f} | {before:.0f} | {growth:.0f} |")
    return int(tiles < 50_000 or growth > pixels_mb / 3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
