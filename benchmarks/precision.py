"""What the encoder's number format does to a model: benign against malignant in UCSB's images.

Run `python -m benchmarks.precision` with HISTOMARK_DATA set. There is no target.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import histomark
from histomark.encoders.feature_reader import read_features
from histomark.reports.page import interval
from histomark.stats.metrics import delong_difference

FORMATS = ("float32", *["bfloat16"] * torch.cpu._is_avx512_bf16_supported(), "int8")


def measure(data: Path, out: Path, precision: str) -> tuple[torch.Tensor, pd.DataFrame, dict]:
    """Every tile's features, the held-out predictions and their AUROC."""
    histomark.extract(
        data / "images",
        out / "features",
        encoder="dino-vits16",
        assume_mpp=0.5,
        settings={"encoder.precision": precision},
        device="cpu",
    )
    run = histomark.train(
        data / "cohort.csv",
        out / "run",
        target="malignant",
        features=out / "features",
        recipe="linear",
        hold_out_sites=True,
    )
    tiles = [read_features(path).features for path in sorted(out.glob("features/*.h5"))]
    return torch.from_numpy(np.vstack(tiles)), run.predictions, run.metrics["auroc"]


def main() -> None:
    data = Path(os.environ["HISTOMARK_DATA"]) / "ucsb-breast"
    with tempfile.TemporaryDirectory() as scratch:
        runs = {name: measure(data, Path(scratch, name), name) for name in FORMATS}
    exact_tiles, exact, _ = runs["float32"]
    print("| format | lowest cosine | AUROC | change in AUROC | largest change in a probability |")
    print("|---|---|---|---|---|")
    for name, (tiles, found, auroc) in runs.items():
        pair = found["probability"], exact["probability"]
        change, _ = delong_difference(exact["truth"].astype(int), *pair)
        cosine = torch.cosine_similarity(tiles, exact_tiles).min()
        moved = f"{interval(change.as_dict())} | {(pair[0] - pair[1]).abs().max():.3f}"
        print(f"| {name} | {cosine:.4f} | {interval(auroc)} | {'|' if found is exact else moved} |")


if __name__ == "__main__":
    main()
