"""How much of a GPU's rate reaches the user: `python -m benchmarks.gpu [DEVICE]`.

Extraction, training and the cell network are each timed beside their bare network on data that is
already on the device, and their results are checked against the CPU's. The slides are drawn.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import histomark
from histomark.cytology.table import read_cells
from histomark.encoders.feature_reader import read_features
from histomark.encoders.inference import PASS, load_encoder
from histomark.mil.aggregator import Batch
from histomark.mil.bags import FeatureBags
from histomark.mil.fitting import Examples, fit_by_gradient
from histomark.mil.network import Network
from histomark.mil.objectives import Classification
from histomark.mil.sampling import make_sampler
from histomark.recipes.loading import load_recipe
from histomark.recipes.settings import EncoderSettings
from histomark.segmenters.cell_network.finder import NetworkFinder
from histomark.segmenters.centres import match_centres
from histomark.synthetic.cohort import draw_he
from histomark.synthetic.ihc import draw_ihc
from histomark.synthetic.pyramid import write_slide
from histomark.training.devices import pick_device
from tests.support import write_bags

LEAST_SHARE, LEAST_AGREEMENT, MPP = 0.9, 0.99, 0.5


def seconds(work, device: torch.device, rounds: int = 1) -> float:
    """The time of one call, after another has warmed it up."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    work()
    wait()
    start = time.perf_counter()
    for _ in range(rounds):
        work()
    wait()
    return (time.perf_counter() - start) / rounds


def extraction(work: Path, device: torch.device, side: int, copies: int, encoder: str):
    pixels, outs = draw_he(side, side, MPP, seed=0), (work / f"features{n}" for n in range(9))
    write_slide(work / "he.svs", pixels, MPP, repeat=(copies, copies))
    write_slide(work / "he-small.svs", pixels, MPP)

    def features(slide: str, where: str, **settings: str) -> np.ndarray:
        out = next(outs)
        histomark.extract(
            work / f"{slide}.svs", out, encoder=encoder, device=where, settings=settings
        )
        return read_features(out / f"{slide}.h5").features

    found = []
    whole = seconds(lambda: found.append(len(features("he", str(device)))), device)
    loaded = load_encoder(EncoderSettings(name=encoder), str(device))
    size, dtype = loaded.backbone.input_px, getattr(torch, loaded.precision)
    tiles = torch.zeros(PASS[device.type], size, size, 3, dtype=torch.uint8, device=device)
    with torch.inference_mode(), torch.autocast(device.type, enabled=dtype != torch.float32):
        bare = len(tiles) / seconds(lambda: loaded.backbone(tiles), device, 5)
    pair = (
        features("he-small", str(device)),
        features("he-small", "cpu", **{"encoder.precision": "float32"}),
    )
    cosine = torch.cosine_similarity(*map(torch.from_numpy, pair)).min().item()
    return "`extract`, tiles", found[0] / whole, bare, "lowest cosine", cosine


def training(work: Path, device: torch.device, tiles: int, patients: int = 40, width: int = 384):
    write_bags(work, patients, tiles=tiles, width=width)
    recipe = load_recipe(
        "abmil",
        {
            "optimiser.epochs": 4,
            "optimiser.patience": 0,
            "optimiser.members": 1,
            "bags.size": tiles,
            "bags.draws": 1,
        },
    )
    bags, everyone = FeatureBags(sorted(work.glob("features/*"))), np.arange(patients)
    sampler, targets = make_sampler(bags, recipe.bags), torch.arange(patients)[:, None] % 2.0
    examples = Examples(sampler, width, everyone, targets, Classification(2), device, bags.moments)
    fitted, inner = [], everyone // 2 % 5

    def fit() -> None:
        fitted.append(
            fit_by_gradient(examples, recipe.aggregator, recipe.optimiser, everyone, inner, 0)
        )

    rate = recipe.optimiser.epochs * (inner > 0).sum() / seconds(fit, device)
    bare = Network(recipe.aggregator, width, 2).aggregator.to(device)
    optimiser, shape = (
        torch.optim.AdamW(bare.parameters(), fused=True),
        (recipe.optimiser.batch, tiles),
    )
    batch = Batch(torch.randn(*shape, width).to(device), torch.ones(shape, dtype=bool).to(device))

    def step() -> None:
        optimiser.zero_grad()
        bare(batch).square().mean().backward()
        optimiser.step()

    network = fitted[0].networks[0]
    scores = [examples.score([network.to(where)], everyone)[0, :, 1] for where in (device, "cpu")]
    alike = 1 - (scores[0] - scores[1]).abs().max().item()
    return (
        "`train`, bags",
        rate,
        shape[0] / seconds(step, device, 10),
        "1 − largest change in a probability",
        alike,
    )


def cells(work: Path, device: torch.device, side: int, copies: int):
    drawn, outs = (
        draw_ihc(side, side, MPP, seed=0, membrane_od=40),
        (work / f"cells{n}" for n in range(9)),
    )
    write_slide(work / "ihc.svs", drawn.pixels, MPP, repeat=(copies, copies))
    write_slide(work / "ihc-small.svs", drawn.pixels, MPP)

    def found(slide: str, where: str):
        out = next(outs)
        histomark.cells(work / f"{slide}.svs", out, stain="ihc", device=where, geojson=False)
        return read_cells(out / "cells" / f"{slide}.parquet")

    mm2, network = (side * MPP / 1000) ** 2, NetworkFinder(device=str(device)).load()
    rate = mm2 * copies**2 / seconds(lambda: found("ihc", str(device)), device)
    picture = torch.zeros(1, side, side, 3).to(device, next(network.parameters()).dtype)
    with torch.inference_mode():
        bare = mm2 / seconds(lambda: network(picture), device, 2)
    ours, theirs = found("ihc-small", str(device)), found("ihc-small", "cpu")
    rows, others = match_centres(*(t[["x_um", "y_um"]].to_numpy() for t in (ours, theirs)), 1)
    same = ours["cell_class"].to_numpy()[rows] == theirs["cell_class"].to_numpy()[others]
    return (
        "`cells`, mm²",
        rate,
        bare,
        "share of cells alike",
        same.sum() / max(len(ours), len(theirs)),
    )


def main(name: str = "auto", encoder: str = "dino-vits16", side: int = 1024) -> int:
    device = pick_device(name)
    on_gpu, met = device.type != "cpu", True
    copies = 12 if on_gpu else 1
    print(
        f"| on {device.type} | a second | bare network | share | against the CPU |"
        "\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder:
        for title, rate, bare, check, alike in (
            extraction(Path(folder), device, side, copies, encoder),
            training(Path(folder), device, side // 4 * copies),
            cells(Path(folder), device, side, copies),
        ):
            print(
                f"| {title} | {rate:.3g} | {bare:.3g} | {rate / bare:.0%} | {check}: {alike:.4f} |"
            )
            met &= alike >= LEAST_AGREEMENT and (rate >= LEAST_SHARE * bare or not on_gpu)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
