"""`extract` against LazySlide's defaults, with ViT-S/16 on a drawn 40x JPEG pyramid.

Run `python -m benchmarks.extraction PYTHON [quick]`, where PYTHON has LazySlide. Each tool
runs in its own process, and is timed from opening the slide to having its features, after a
small slide has warmed it up. `quick` leaves out the second round and the large slide.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from operator import itemgetter
from pathlib import Path

ENCODER, HUB_ID = "dino-vits16", "hf-hub:timm/vit_small_patch16_224.dino"
MIN_SPEEDUP = {"bfloat16": 4.0, "float32": 1.2}
MIN_COSINE, MAX_GB, MAX_GROWTH = 0.999, 2.0, 1.1
MIN_CEILING, MIN_INT8 = 0.8, 1.5


def with_histomark(slide: Path, precision: str = "auto") -> int:
    import histomark

    out = slide.with_name(f"{slide.stem}-{precision}")
    shutil.rmtree(out, ignore_errors=True)  # or a second round would skip the slide
    settings = {"encoder.precision": precision}
    return int(histomark.extract(slide, out, encoder=ENCODER, settings=settings)["tiles"].sum())


def with_lazyslide(slide: Path) -> int:
    import lazyslide
    from wsidata import open_wsi

    wsi = open_wsi(slide, store=None)
    lazyslide.pp.find_tissues(wsi)
    lazyslide.pp.tile_tissues(wsi, 256, mpp=0.5)
    return len(lazyslide.tl.feature_extraction(wsi, HUB_ID, key_added="vit", return_features=True))


def time_one(tool: str, slide: str, *options: str) -> None:
    """The child process: print one tool's rate and peak memory."""
    run = {"histomark": with_histomark, "lazyslide": with_lazyslide}[tool]
    run(Path(slide).with_name("warm.svs"), *options)
    start = time.perf_counter()
    tiles = run(Path(slide), *options)
    rate = tiles / (time.perf_counter() - start)
    # getrusage would give the parent's peak, where that is the higher.
    peak_gb = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024e-9
    print(json.dumps({"tiles": tiles, "tiles_per_s": rate, "peak_gb": peak_gb}))


def child(python: str, *arguments: object) -> dict:
    command = [python, "-P", __file__, "--child", *map(str, arguments)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def draw(folder: Path) -> None:
    """Slides of square pieces of tissue on glass. The large one has ten times the area."""
    import numpy as np

    from histomark.synthetic.cohort import GLASS, draw_he
    from histomark.synthetic.pyramid import write_slide

    pixels = np.empty((6144, 6144, 3), np.uint8)
    pixels[:] = GLASS
    pixels[512:-512, 512:-512] = draw_he(5120, 5120, 0.25, seed=0)
    write_slide(folder / "warm.svs", pixels[-3072:, -3072:], 0.25)
    write_slide(folder / "slide.svs", pixels, 0.25, repeat=(2, 2))
    write_slide(folder / "large.svs", pixels, 0.25, repeat=(8, 5))


def matrix_ceiling(precision: str) -> float:
    """Tiles a second if ViT-S/16 were nothing but large matrix products."""
    import torch

    flops_per_tile = 2 * 12 * 197 * (12 * 384**2 + 2 * 197 * 384) + 2 * 196 * 768 * 384
    matrix = torch.randn(2048, 2048, dtype=getattr(torch, precision))
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(seconds) / flops_per_tile


def measure(peer_python: str, quick: bool) -> dict:
    import h5py
    import numpy as np
    import torch

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        draw(folder)
        slide = folder / "slide.svs"
        calls = {
            "lazyslide": (peer_python, "lazyslide", slide),
            "histomark": (sys.executable, "histomark", slide),
            "in float32": (sys.executable, "histomark", slide, "float32"),
            "in int8": (sys.executable, "histomark", slide, "int8"),
        }
        if not quick:
            calls["ten times the area"] = sys.executable, "histomark", folder / "large.svs"
        # A shared host has slow spells, so the ceiling is measured throughout, like the runs.
        formats = ["float32", *["bfloat16"] * torch.cpu._is_avx512_bf16_supported()]
        turns, ceilings = {name: [] for name in calls}, []
        for name, call in [*calls.items()] * (1 if quick else 2):
            turns[name].append(child(*call))
            ceilings.append({precision: matrix_ceiling(precision) for precision in formats})
        runs = {name: max(own, key=itemgetter("tiles_per_s")) for name, own in turns.items()}
        with (
            h5py.File(folder / "slide-auto" / "slide.h5") as fast,
            h5py.File(folder / "slide-float32" / "slide.h5") as exact,
        ):
            a, b, precision = fast["features"][()], exact["features"][()], fast.attrs["precision"]
    cosine = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    ceiling = max(map(itemgetter(precision), ceilings))
    return {"runs": runs, "precision": precision, "cosine": cosine.min(), "ceiling": ceiling}


def main(peer_python: str, quick: str = "") -> int:
    result = measure(peer_python, bool(quick))
    runs, precision, ceiling = result["runs"], result["precision"], result["ceiling"]
    peer = runs["lazyslide"]["tiles_per_s"]
    print("| run | tiles | tiles a second | speed-up | peak GB |\n|---|---|---|---|---|")
    for name, run in runs.items():
        rate = f"{run['tiles_per_s']:.1f} | {run['tiles_per_s'] / peer:.2f}×"
        print(f"| {name} | {run['tiles']} | {rate} | {run['peak_gb']:.2f} |")
    ours, large = runs["histomark"], runs.get("ten times the area", runs["histomark"])
    print(f"\nThe lowest cosine of {precision} to float32 is {result['cosine']:.5f}.")
    share = ours["tiles_per_s"] / ceiling
    print(f"The rate is {share:.0%} of the matrix-product ceiling of {ceiling:.0f} tiles a second.")
    gain = runs["in int8"]["tiles_per_s"] / ours["tiles_per_s"]
    print(f"int8 is {gain:.2f}× as fast as {precision}.")
    met = (
        share >= MIN_CEILING
        and gain >= MIN_INT8
        and ours["tiles_per_s"] >= MIN_SPEEDUP[precision] * peer
        and runs["in float32"]["tiles_per_s"] >= MIN_SPEEDUP["float32"] * peer
        and result["cosine"] >= MIN_COSINE
        and large["peak_gb"] < min(MAX_GB, MAX_GROWTH * ours["peak_gb"])
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(time_one(*sys.argv[2:]) if sys.argv[1] == "--child" else main(*sys.argv[1:]))
