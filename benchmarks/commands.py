"""Every command of 0.1.0, timed by the clock beside that release: `python -m benchmarks.commands`.

Its arguments are a size (small or large), an interface (shell or python), and a folder to keep the
results in, if any. It needs HISTOMARK_DATA and the project's git history.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from histomark.slides.annotations import Annotation, write_geojson
from histomark.synthetic.cohort import draw_cohort, draw_he
from histomark.synthetic.ihc import draw_ihc, draw_trial
from histomark.synthetic.pyramid import write_slide
from tests.drawing import MPP, draw_tumour_slide, write_annotated

ROOT, RELEASE, LEAST_GAIN = Path(__file__).parents[1], "e9be45f", 2
DO_MORE = (
    "cells",
    "score",
    "calibrate",
    "morphology",
    "segmenter_test",
    "segmenter_propose",
    "demo",
)
"""They now run the cell network, where 0.1.0 had a size rule, so they are left out of the mean."""
WORDS = {"list_encoders": "encoders", "list_recipes": "recipes", "cluster_map": "clusters"}
WORDS |= {"attention_maps": "attention", "tumour_map": "segmenter map"}
FLAGS = {"settings": "set", "segmenters": "segmenter"}


def draw_inputs(folder: Path, *, large: bool, times: int = 1) -> None:
    draw_cohort(
        folder / "he", 40 if large else 12 * times, seed=7, side_um=768 if large else 512
    ).to_csv(folder / "cohort.csv", index=False)
    copies = (3, 3) if large else (times, 1)
    write_slide(folder / "one/one.svs", draw_he(1024, 1024, 0.5, seed=8), 0.5, repeat=copies)
    draw_trial(folder / "her2", 16 if large else 2 * times, seed=9)
    for score, density in enumerate((0, 14, 40, 100)):
        drawn = draw_ihc(768, 768, 0.5, seed=score, membrane_od=density)
        write_slide(folder / f"controls/{score}.svs", drawn.pixels, 0.5, repeat=(times + large, 1))
    controls = {"slide": [f"{n}.svs" for n in range(4)], "her2_category": ["0", "1+", "2+", "3+"]}
    pd.DataFrame(controls).to_csv(folder / "controls/controls.csv", index=False)
    for seed in range(20 if large else 8 * times):
        part = "test" if seed % 2 else "train"
        outline = folder / f"outlines/{seed}.geojson"
        draw_tumour_slide(folder / f"{part}/{seed}.svs", outline, seed=seed, side_um=512)
    for seed in range(8 if large else 2 * times):
        cells = write_annotated(folder / "marked", f"m{seed}", seed=seed).cells
        clicks = shapely.MultiPoint(cells[["x_um", "y_um"]].to_numpy() / MPP)
        write_geojson(folder / f"clicks/m{seed}.geojson", [Annotation(clicks)])


def cases(drawn: Path, data: Path, *, large: bool):
    """Each call's function, inputs and options. Its folder is named after the function."""
    he, one, slides = drawn / "he", drawn / "one", drawn / "marked/slides"
    marks, outlines = drawn / "marked/annotations", drawn / "outlines"
    yield "list_encoders", [], {}
    yield "list_recipes", [], {}
    if large:
        yield "labels", ["hypoxia", data / "labels/tcga_brca_counts.tsv.gz"], {}
    else:
        yield "labels", ["hrd", data / "labels/DDRscores.txt"], {"cancer_type": "BRCA"}
    yield "inspect", [data / "ucsb-breast/images" if large else one], {"assume_mpp": 0.5}
    yield "extract", [he], {"encoder": "resnet18"}
    small = [drawn / "cohort.csv"], {"target": "atypia", "features": "extract", "folds": 3}
    tcga = data / "tcga-brca"
    real = [tcga / "cohort.csv"], {"target": "tp53", "features": tcga / "features"}
    cohort, options = real if large else small
    yield "train", cohort, options
    yield "train linear", cohort, options | {"recipe": "linear"}
    yield "compare", [["train", "train linear"]], {}
    yield "predict", ["train", options["features"]], {}
    if large:
        yield "train drawn", *small
    model = "train drawn" if large else "train"
    yield "explain", [model, he if large else one], {}
    yield "morphology", [model, he], {"max_tiles": 4 if large else 2}
    yield "cluster_map", ["extract" if large else "extract/P001-HE.h5"], {"clusters": 5}
    yield "attention_maps", [he if large else one], {"encoder": "dino-vits16", "tiles": 1}
    tiny = {"width": 64, "depth": 2, "heads": 2, "input_px": 64, "local_px": 32, "local_views": 2}
    tiny |= {"prototypes": 256, "head_width": 128, "batch": 16, "epochs": 2}
    tiny |= {"steps": 30 if large else 4}
    yield "pretrain", [he], {"settings": {f"dino.{key}": value for key, value in tiny.items()}}
    tumour = {"encoder.name": "resnet18", "encoder.input_px": 64, "tiles.size_um": 64}
    taught = {"task": "tumour", "settings": tumour, "epochs": 2}
    yield "segmenter_train", [drawn / "train", {"annotations": outlines}], taught
    yield "tumour_map", ["segmenter_train", drawn / "test" if large else one], {}
    yield "segmenter_test", [slides, {"annotations": marks}], {"task": "cells"}
    yield "segmenter_propose", [slides, {"centres": drawn / "clicks"}], {}
    yield "cells", [one], {"stain": "he"}
    yield "score", [drawn / "her2"], {}
    yield "calibrate", [drawn / "controls/controls.csv"], {}
    trial = data / ("survival/gbsg2.csv" if large else "survival/myeloma.csv")
    outcome = {"time": "time", "event": "cens" if large else "event", "event_value": "1"}
    yield "cutpoint", [trial], outcome | {"readouts": "progrec,estrec" if large else "CCND1"}
    yield "apply", ["cutpoint/rule.json", trial], outcome
    if not large:
        yield "demo", [], {"patients": 12}


def typed(function: str, inputs: list, out: list[str], options: dict) -> list[str]:
    words = WORDS.get(function, function.replace("_", " ")).split()
    for each in inputs:
        if isinstance(each, dict):
            options = each | options
        else:
            words += each if isinstance(each, list) else [each]
    for name, value in (options | ({"out": out[0]} if out else {})).items():
        values = [f"{k}={v}" for k, v in value.items()] if isinstance(value, dict) else [value]
        words += [w for v in values for w in (f"--{FLAGS.get(name, name).replace('_', '-')}", v)]
    return ["-m", "histomark", *map(str, words)]


def scripted(function: str, inputs: list, out: list[str], options: dict) -> list[str]:
    given = [next(iter(each.values())) if isinstance(each, dict) else each for each in inputs]
    call = f"histomark.{function}(*{[*given, *out]}, **{options})"
    return ["-c", f"from pathlib import PosixPath; import histomark; {call}"]


def check(words: list[str], folder: Path, status: int, said: str) -> None:
    """Refuse to time a failure. `calibrate` may finish, and then say that a control disagrees."""
    finished = "calibrate" in words and (folder / "calibrate/report.html").is_file()
    if status and not (finished and status == 1):
        raise RuntimeError(f"{words} failed in {folder}:\n{said}")


def seconds(words: list[str], source: Path, folder: Path) -> float:
    folder.mkdir(exist_ok=True)
    environment = os.environ | {"PYTHONPATH": str(source), "PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True
    )
    check(words, folder, done.returncode, done.stderr)
    return time.perf_counter() - start


def measure(work: Path, size: str, interface: str):
    release = Path(tempfile.gettempdir(), f"histomark-{RELEASE}")
    first = not release.exists()
    if first:
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
        release.mkdir()
        subprocess.run(["tar", "-x"], input=archive, cwd=release, check=True)
        print("Run this twice: a version's first run compiles its loops.", file=sys.stderr)
    draw_inputs(work / "inputs", large=size == "large")
    data, spell = Path(os.environ["HISTOMARK_DATA"]).resolve(), {"shell": typed, "python": scripted}
    for name, inputs, options in cases(work / "inputs", data, large=size == "large"):
        function = name.split()[0]
        out = [] if name.startswith("list") else [name + ".csv" * (name == "labels")]
        words = spell[interface](function, inputs, out, options)
        sides = {"release": release / "src", "today": ROOT / "src"}
        yield name, *(seconds(words, source, work / side) for side, source in sides.items())


def title_of(name: str) -> str:
    function, _, variant = name.partition(" ")
    return f"`{WORDS.get(function, function.replace('_', ' '))}` {variant}".strip()


def main(size: str = "small", interface: str = "shell", keep: str = "") -> int:
    gains = []
    print("| command | 0.1.0, seconds | today | speed-up |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, before, after in measure(Path(keep or folder).resolve(), size, interface):
            gains += [] if name in DO_MORE else [before / after]
            note = " (does more)" * (name in DO_MORE)
            print(
                f"| {title_of(name)}{note} | {before:.2f} | {after:.2f} | {before / after:.1f}× |",
                flush=True,
            )
    mean = np.exp(np.log(gains).mean())
    print(
        f"\nThe geometric mean is {mean:.2f}× (target {LEAST_GAIN}), "
        f"and the least {min(gains):.2f}× (target 1)."
    )
    return int(mean < LEAST_GAIN or min(gains) < 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
