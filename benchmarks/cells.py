"""Speed and memory of finding cells: `python -m benchmarks.cells PEER_PYTHON [CELLS]`.

The long run has 150,000 cells unless a number is given. Times are CPU seconds, summed over threads.
HISTOMARK_DATA names the folder of public data.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch

import histomark
from histomark.cytology.table import find_cells, read_cells
from histomark.encoders.winograd import use_winograd
from histomark.ihc.markers.her2 import COLUMNS, score_cells
from histomark.ihc.readouts import Areas
from histomark.ihc.settings import Scoring
from histomark.segmenters.cell_network.finder import NetworkFinder
from histomark.synthetic.ihc import draw_ihc
from histomark.synthetic.pyramid import write_slide

SIDE, MPP = 1536, 0.5
# InstanSeg's weights are not needed for its speed, so its network keeps random ones.
INSTANSEG = """
import sys, time, torch
from instanseg.utils.models.InstanSeg_UNet import InstanSeg_UNet
torch.set_num_threads(1)
network, seconds = InstanSeg_UNet(3, [[2, 2, 1]]).eval(), []
with torch.inference_mode():
    for _ in range(4):
        started = time.process_time()
        network(torch.rand(1, 3, 512, 512))
        seconds.append(time.process_time() - started)
print(min(seconds) / (512 * 0.5e-3) ** 2)
"""


def ours(pixels, precision):
    """CPU seconds a mm² to find, class and measure the cells of a picture, on one thread."""
    torch.set_num_threads(1)
    use_winograd(NetworkFinder().load().to(precision))
    seconds = [timed(find_cells, pixels, MPP, "ihc")[1] for _ in range(3)]
    return min(seconds) / (pixels[..., 0].size * (MPP / 1000) ** 2)


def timed(work, *arguments):
    started = time.process_time()
    result = work(*arguments)
    return result, time.process_time() - started


def whole_run(slide: Path) -> dict:
    """Score one slide in this process, after a small one has loaded the compiled code."""
    histomark.score(slide.with_name("small.svs"), slide.with_name("warm"), overwrite=True)
    out = slide.with_suffix("")
    scores, seconds = timed(histomark.score, slide, out)
    # getrusage would give the peak of the process that started this one, if that is higher.
    peak_gb = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    table = read_cells(out / "cells" / f"{slide.stem}.parquet", COLUMNS)
    _, scoring_s = timed(score_cells, table, Areas(1, 1), Scoring())
    megabytes = (out / f"{slide.stem}.geojson.gz").stat().st_size / 1e6
    cells = int(scores["cells"][0])
    return {"cells": cells, "s": seconds, "gb": peak_gb, "scoring_s": scoring_s, "mb": megabytes}


def main(peer_python: str, wanted: int) -> int:
    drawn = draw_ihc(
        SIDE, SIDE, MPP, seed=0, membrane_od=(10, 90), positive_share=0.6, border_um=12
    )
    core = cv2.imread(os.environ["HISTOMARK_DATA"] + "/her2-cores/images/core_da59.jpg")
    real = cv2.resize(core[1200:3760, 1800:4360, ::-1], (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    peer = float(subprocess.check_output([peer_python, "-c", INSTANSEG]).split()[-1])
    precisions = dict.fromkeys([next(NetworkFinder().load().parameters()).dtype, torch.float32])
    rows = [("InstanSeg's network alone, float32", f"{peer:.1f} s a mm²", "", True)]
    for precision in precisions:
        own = ours(real, precision)
        name = f"finding, classing and measuring, {str(precision).removeprefix('torch.')}"
        rows.append(
            (name, f"{own:.1f} s a mm², or {own / peer:.3f} of it", "0.1", own <= peer / 10)
        )

    runs = []
    with tempfile.TemporaryDirectory() as folder:
        write_slide(Path(folder, "small.svs"), drawn.pixels[:512, :512], MPP)
        copies = int(np.ceil(np.sqrt(wanted / len(drawn.cells))))
        for across in (min(4, copies // 2), copies):
            slide = Path(folder, f"slide{across}.svs")
            write_slide(slide, drawn.pixels, MPP, repeat=(across, across))
            command = [sys.executable, "-m", "benchmarks.cells", str(slide)]
            runs.append(
                json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            )
    short, long = runs
    growth = (long["s"] / long["cells"]) / (short["s"] / short["cells"])
    size = 1e6 * long["mb"] / long["cells"]
    rows += [
        (f"`score` on {long['cells']:,} cells, all outputs", f"{long['s']:.0f} s", "", True),
        (f"time a cell, against {short['cells']:,} cells", f"{growth:.2f}", "1.2", growth < 1.2),
        ("peak memory", f"{long['gb']:.2f} GB", "under 2 GB", long["gb"] < 2),
        ("all readouts", f"{long['scoring_s']:.1f} s", "", True),
        ("GeoJSON, bytes a cell (0.1.0: 816)", f"{size:.0f}", "204", size <= 204),
    ]
    print("| measure | found | target |\n|---|---|---|")
    for name, found, target, met in rows:
        print(f"| {name} | {found} | {target}{'' if met else ' (missed)'} |")
    return int(not all(met for *_, met in rows))


if __name__ == "__main__":
    if not sys.argv[1].endswith(".svs"):
        sys.exit(main(sys.argv[1], int([*sys.argv, 150_000][2])))
    print(json.dumps(whole_run(Path(sys.argv[1]))))
