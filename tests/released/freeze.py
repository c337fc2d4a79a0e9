"""Write `<version>.tar.xz`: one tiny file of each stored kind, and the numbers that it gives.

Run it once for each release, with that release installed: `python -m tests.released.freeze`.
All inputs are drawn. This script made 0.1.0's archive at commit e9be45f.
"""

import contextlib
import shutil
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from histomark.synthetic.annotated import write_annotated
from histomark.synthetic.tumour import draw_tumour_slide

import histomark
from histomark.segmenters.unet import load_segmenter, save_segmenter
from histomark.synthetic.cohort import draw_cohort
from histomark.synthetic.ihc import draw_ihc
from histomark.synthetic.pyramid import write_slide
from tests.support import save_timm_model

TOKENS = {"width": 8, "heads": 2, "depth": 2, "mlp_width": 8}
FAMILIES = {
    "auto": {},
    "linear": {},
    "abmil": {"width": 8, "attention_width": 4},
    "varmil": {"attention_width": 4},
    "sure": TOKENS,
    "wagner": TOKENS,
    "transmil": {"width": 8, "heads": 2, "landmarks": 4},
    "mamba": {"width": 8, "attention_width": 4},
    "biamil": {"width": 8},
    "hypoxnet": {},
    "tile-vote": {},
}
FROM_PIXELS = ("biamil", "hypoxnet", "tile-vote")


def models():
    draw_cohort(Path("slides"), 12, seed=0, side_um=256).to_csv("cohort.csv", index=False)
    dino = {"width": 12, "depth": 1, "heads": 2, "patch_px": 8, "input_px": 32, "local_px": 16}
    dino |= {"local_views": 1, "prototypes": 64, "head_width": 32, "epochs": 2, "steps": 4}
    dino = {f"dino.{key}": value for key, value in (dino | {"batch": 8, "drop_path": 0}).items()}
    histomark.pretrain("slides", "pretrained", tile_um=48, settings=dino)
    exact = {"encoder.precision": "float32"}
    histomark.extract("slides", "features", encoder="pretrained", tile_um=48, settings=exact)
    narrow = {"channels": (8, 8, 8, 8), "layers": (1, 1, 1, 1), "zero_init_last": False}
    save_timm_model(Path("backbone"), "resnet18", **narrow)
    for name, sizes in FAMILIES.items():
        settings = {f"aggregator.{key}": value for key, value in sizes.items()}
        settings |= {"optimiser.epochs": 2, "optimiser.inner_folds": 2, "optimiser.members": 1}
        inputs, new = {"features": "features"}, "features/P001-HE.h5"
        if name in FROM_PIXELS:
            inputs, new = {"slides": "slides", "encoder": "backbone"}, "slides/P001-HE.svs"
            settings |= {"encoder.input_px": 32, "tiles.size_um": 64, "tiles.overlap": 0}
            settings |= {"encoder.finetune": True}
        run = f"runs/{name}"
        histomark.train(
            "cohort.csv", run, target="atypia", recipe=name, settings=settings, folds=2, **inputs
        )
        histomark.predict(run, new, f"predicted/{name}")
    for slide in sorted(Path("slides").iterdir())[1:]:
        slide.unlink()


def segmenters():
    for seed in range(2):
        write_annotated(Path("annotated"), f"slide-{seed}", seed=seed, width_px=96)
    settings = {"backbone": "resnet18", "pretrained": False, "depth": 3, "patch_px": 32}
    settings |= {"epochs": 1, "steps": 2, "batch": 2}
    inputs = "annotated/slides", "annotated/annotations"
    histomark.segmenter_train(*inputs, "unet", task="cells", settings=settings)
    unet = load_segmenter(Path("unet"), torch.device("cpu"))
    for weight in (weight for weight in unet.network.parameters() if weight.ndim == 4):
        weight.data[8:] = weight.data[:, 8:] = 0  # so that the archive is small
    save_segmenter(unet, Path("unet/model"))
    pixels = draw_ihc(64, 64, 0.5, seed=3, membrane_od=40).pixels
    np.savez("unet.npz", pixels=pixels, **unet.predict(pixels))
    shutil.rmtree("annotated")

    for seed in range(3):
        files = Path(f"tumour/slides/{seed}.svs"), Path(f"tumour/outlines/{seed}.geojson")
        draw_tumour_slide(*files, seed=seed, side_um=256, mpp=1.0)
    histomark.segmenter_train(
        *("tumour/slides", "tumour/outlines", "classifier"),
        task="tumour",
        encoder=str(save_timm_model(Path("tumour/body"), "test_convnext")),
        tile_um=32,
        epochs=2,
        settings={"encoder.input_px": 32},
    )
    shutil.rmtree("tumour/body")
    histomark.tumour_map("classifier", "tumour/slides/0.svs", "mapped")


def her2():
    levels = {"0": 0, "1+": 7, "2+": 16, "3+": 42}
    for number, od in enumerate(levels.values()):
        drawn = draw_ihc(560, 560, 0.5, seed=number, membrane_od=od)
        write_slide(Path(f"controls/c{number}.svs"), drawn.pixels, 0.5)
    table = pd.DataFrame({"slide": [f"c{n}" for n in range(4)], "her2_category": list(levels)})
    table.to_csv("controls/controls.csv", index=False)
    histomark.calibrate("controls/controls.csv", "calibrated")
    histomark.score("controls/c2.svs", "scores", calibration="calibrated")
    shutil.rmtree("controls")
    for path in Path("calibrated").iterdir():
        if path.is_dir():
            shutil.rmtree(path)

    rng = np.random.default_rng(0)
    density = rng.gamma(2, 10, 80).round(2)
    months = (rng.exponential(6, 80) * np.where(density > 15, 3, 1)).round(2)
    trial = {"patient": range(80), "density": density, "months": months}
    trial |= {"progressed": rng.binomial(1, 0.8, 80), "hrd_score": rng.integers(0, 80, 80)}
    pd.DataFrame(trial).to_csv("trial.csv", index=False)
    outcome = {"time": "months", "event": "progressed"}
    histomark.cutpoint("trial.csv", "search", readouts=["density"], repeats=5, **outcome)
    histomark.apply("search/rule.json", "trial.csv", "applied", **outcome)
    histomark.labels("hrd", "trial.csv", "hrd.csv")


if __name__ == "__main__":
    archive = Path(__file__).with_name(f"{version('histomark')}.tar.xz")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        her2()
        segmenters()
        models()
        for drawing in [*Path().rglob("*.svg"), *Path().rglob("*.html")]:
            drawing.write_text("")
        for slides in Path().rglob("slides.csv"):
            slides.write_text(slides.read_text().replace(f"{folder}/", ""))
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(".")
