"""DINO from random weights on real H&E, judged by a linear probe on patients whom it never saw.

Run `python -m benchmarks.pretraining [KEY=VALUE ...]` with HISTOMARK_DATA set. It exits with 1
if a target is missed.
"""

import logging
import math
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import histomark
from histomark.encoders.backbone import Backbone, load_backbone
from histomark.encoders.dino.design import choose_design
from histomark.encoders.dino.distillation import Distillation
from histomark.encoders.dino.settings import DinoSettings
from histomark.encoders.dino.views import MultiCrop
from histomark.options.declare import parse_changes
from histomark.recipes.settings import EncoderSettings

SEEDS, MPP, TILE_PX = (0, 1, 2), 0.5, 32
MIN_GAIN, MAX_LOSS_SHARE = 0.05, 0.75

Cells = tuple[torch.Tensor, np.ndarray]


def read_cells(folder: Path, images: pd.Series) -> Cells:
    """A tile around each cell that the pathologists marked, and its class."""
    tiles, classes = [], []
    for image in images:
        pixels = np.asarray(Image.open(folder / image))
        points = pd.read_csv(folder / "points" / f"{Path(image).stem}.csv")
        corners = points[["x", "y"]].to_numpy(int) - TILE_PX // 2
        for (x, y), name in zip(corners, points["class"], strict=True):
            tile = pixels[y : y + TILE_PX, x : x + TILE_PX]
            if min(x, y) >= 0 and tile.shape == (TILE_PX, TILE_PX, 3):
                tiles.append(tile)
                classes.append(name)
    return torch.from_numpy(np.stack(tiles)), np.array(classes)


@torch.no_grad()
def probe(backbone: Backbone, seen: Cells, unseen: Cells) -> float:
    """The balanced accuracy, in the unseen images, of a linear model fitted in the seen ones."""
    fitted, tested = (torch.cat([*map(backbone, c[0].split(256))]).numpy() for c in (seen, unseen))
    model = make_pipeline(StandardScaler(), RidgeClassifier(10, class_weight="balanced"))
    return balanced_accuracy_score(unseen[1], model.fit(fitted, seen[1]).predict(tested))


def main(changes: list[str]) -> int:
    logging.getLogger("histomark").setLevel(logging.ERROR)
    folder = Path(os.environ["HISTOMARK_DATA"]) / "brca-m2c"
    fields = pd.read_csv(folder / "manifest.csv")
    aside = fields["patient"].isin(sorted(set(fields["patient"]))[1::3])
    seen, unseen = (read_cells(folder, fields["image"][rows]) for rows in (~aside, aside))
    chosen = {"preset": "cpu"} | parse_changes(changes)
    settings, met = DinoSettings(**chosen), True
    guess = math.log(settings.prototypes)
    print(f"{len(unseen[1]):,} cells in {aside.sum()} images. An even guess's loss is {guess:.2f}.")
    print("\n| seed | probe before | after | gain | loss | rank before | after |")
    print("|---|---|---|---|---|---|---|")
    for seed in SEEDS:
        start = Distillation(choose_design(settings, None, None), settings, seed).teacher.backbone
        with tempfile.TemporaryDirectory() as out:
            run = histomark.pretrain(
                [folder / image for image in fields["image"][~aside]],
                out,
                tile_um=MultiCrop(settings).tile_px * MPP,  # so that no tile is resampled
                assume_mpp=MPP,
                settings={f"dino.{key}": value for key, value in chosen.items()},
                seed=seed,
                device="cpu",
            )
            end = load_backbone(EncoderSettings(name=str(run.encoder)))
        before, after = (probe(backbone.eval(), seen, unseen) for backbone in (start, end))
        loss, rank = run.history["loss"].iloc[-1], run.history["rank"]
        met &= after - before >= MIN_GAIN and loss < MAX_LOSS_SHARE * guess
        print(
            f"| {seed} | {before:.3f} | {after:.3f} | {after - before:+.3f} | {loss:.2f} | "
            f"{rank.iloc[0]:.1f} | {rank.iloc[-1]:.1f} |",
            flush=True,
        )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
