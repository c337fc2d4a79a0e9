"""Rebuild the shipped cell network from public data: `python -m cell_network.build WORK`.

HISTOMARK_DATA names the folder of the sets. WORK keeps the checkpoints, so that an interrupted
build goes on. `WORK/held-out` gets the weights to ship, which never saw `HELD_OUT`.
"""

import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from safetensors.torch import load_file
from skimage.measure import regionprops

from histomark.cytology.finder import LYMPHOCYTE, OTHER, TUMOUR
from histomark.cytology.shapes import measure_shapes
from histomark.cytology.stains import blur, optical_density, palest
from histomark.encoders.weights import download, weights_file
from histomark.segmenters.cell_network.finder import MPP
from histomark.segmenters.cell_network.lessons import UNKNOWN, Lesson
from histomark.segmenters.cell_network.network import CellNetwork, Posteriors, save_network
from histomark.segmenters.cell_network.training import teach
from histomark.segmenters.centres import values_at
from histomark.training.devices import pick_device
from histomark.training.loop import seeded

SEED = 0
SHARES = {
    "brca-m2c": 0.54,
    "consep": 0.08,
    "tnbc": 0.08,
    "brecahad": 0.04,
    "nucls": 0.01,
    "bcss": 0.05,
}
SHARES |= {"cores tumour": 0.09, "cores not tumour": 0.2, "cores pale": 0.025}
HELD_OUT = re.compile(r"TCGA-AC-|core_da59|core_fb95")
"""One hospital and two cores, which are kept for the benchmark."""
ROUNDS = {
    "first": (6, (1.5e-3, 4e-4)),
    "second": (42, (1.3e-3, 2e-5)),
    "third": (22, (8e-4, 5e-4)),
    "fourth": (32, (7e-4, 4.4e-4)),
    "fifth": (60, (5e-4, 1e-5)),
    "held-out": (24, (2.5e-4, 1e-5)),
}
"""Epochs and learning rates. Each round learns from nuclei that the one before it found."""
CORE_MPP = 0.3
KINDS = {"tumour": TUMOUR, "epithelial": TUMOUR, "mitosis": TUMOUR, "stroma": OTHER, "other": OTHER}
KINDS |= {"lymphocyte": LYMPHOCYTE, "inflammatory": LYMPHOCYTE}
GLASS = (243.0, 241.0, 243.0)
NONE = np.empty((0, 2)), np.empty(0, int)


def picture(path, mpp):
    pixels = cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)
    return cv2.resize(pixels, None, fx=mpp / MPP, fy=mpp / MPP, interpolation=cv2.INTER_AREA)


def he_lessons(folder):
    for row in pd.read_csv(folder / "manifest.csv").itertuples():
        pixels, name = picture(folder / row.image, row.um_per_px), Path(row.image).stem
        zoom, shape = row.um_per_px / MPP, pixels.shape[:2]
        white = tuple(np.maximum(np.median(palest(pixels, MPP), axis=0), np.multiply(GLASS, 0.9)))
        lesson = pixels, white, "he"
        if folder.name == "tnbc":
            labels = cv2.imread(str(folder / f"instances/{name}.png"), -1).astype(int)
            centres = zoom * (np.array([r.centroid[::-1] for r in regionprops(labels)]) + 0.5)
            nuclei = (
                cv2.resize(
                    (labels > 0).astype(np.float32), shape[::-1], interpolation=cv2.INTER_AREA
                )
                >= 0.5
            )
            unknown = np.full(len(centres), UNKNOWN)
            yield (
                name,
                Lesson(
                    *lesson, centres, unknown, np.ones(shape, bool), nuclei=nuclei, outlined=True
                ),
            )
        elif folder.name == "bcss":
            regions = cv2.imread(str(folder / f"regions/{name}.png"), -1)
            inside, outside = (
                cv2.erode(m.view(np.uint8), np.ones((15, 15))) > 0
                for m in (regions == 1, regions > 1)
            )
            area = np.select([inside, outside], [1, 0], UNKNOWN)
            yield name, Lesson(*lesson, *NONE, np.ones(shape, bool), area, trust=0)
        else:
            points = pd.read_csv(folder / f"points/{name}.csv")
            centres = zoom * (points[["x", "y"]].to_numpy(float) + 0.5)
            classes = points["class"].map(KINDS).fillna(UNKNOWN).to_numpy(int)
            yield (
                name,
                Lesson(
                    *lesson,
                    centres,
                    classes,
                    np.ones(shape, bool),
                    trust=float(folder.name != "brecahad"),
                ),
            )


def core_lessons(folder):
    """A lesson for each box. Nuclei too pale for the network to start on are listed."""
    listed = pd.read_csv(Path(__file__).with_name("pale_nuclei.csv"))
    for image, boxes in pd.read_csv(Path(__file__).with_name("areas.csv")).groupby("image"):
        pixels = picture(folder / image, CORE_MPP)
        white = tuple(np.median(pixels[:150].reshape(-1, 3), axis=0))
        pale = listed.loc[listed["image"] == image, ["x", "y"]].to_numpy() * CORE_MPP / MPP
        for kind, *box in boxes.drop(columns="image").to_numpy():
            left, top, right, bottom = (round(edge * CORE_MPP / MPP) for edge in box)
            area = np.full(pixels.shape[:2], UNKNOWN, np.int8)
            area[top:bottom, left:right] = kind == "tumour"
            x, y = max(left - 96, 0), max(top - 96, 0)
            near = np.s_[y : bottom + 96, x : right + 96]
            centres = pale[values_at(area, pale) == 1] - (x, y)
            seen, area = (pixels[near].copy(), white, "ihc"), area[near].copy()
            if len(centres):
                classes = np.full(len(centres), TUMOUR)
                yield "cores pale", image, Lesson(*seen, centres, classes, area == 1, area)
            else:
                marked = np.ones(area.shape, bool)
                yield f"cores {kind}", image, Lesson(*seen, *NONE, marked, area, trust=0)


def read_lessons(data):
    """Each lesson with its set and its picture's name."""
    rows = [(name, *each) for name in SHARES if " " not in name for each in he_lessons(data / name)]
    return pd.DataFrame(
        [*rows, *core_lessons(data / "her2-cores")], columns=["set", "name", "lesson"]
    )


def from_imagenet():
    """The network, with timm's ResNet-18 in its encoder."""
    with seeded(SEED):
        network = CellNetwork()
    names = {
        "conv1": "first.0",
        "bn1": "first.1",
        "conv2": "second.0",
        "bn2": "second.1",
        "downsample": "bypass",
    }
    state = {}
    for key, value in load_file(weights_file(download("timm/resnet18.a1_in1k"))).items():
        if found := re.fullmatch(r"layer([123])\.(\d)\.(\w+)(.*)", key):
            state[f"stages.{int(found[1]) - 1}.{found[2]}.{names[found[3]]}{found[4]}"] = value
        elif key.startswith(("conv1", "bn1")):
            state[key.replace("conv1", "stem.0").replace("bn1", "stem.1")] = value
    network.load_state_dict(network.state_dict() | state)
    network.shapes.bias.data.fill_(-2.0)
    return network


def seen_by(network, lesson):
    """The network's maps. On IHC, the mean of the picture as it is and with twice its stain."""
    found = Posteriors.of(network, lesson.pixels, lesson.white)
    if lesson.stain == "he":
        return found
    darker = (lesson.pixels.astype(float) ** 2 / lesson.white).clip(0, 255).astype(np.uint8)
    again = Posteriors.of(network, darker, lesson.white)
    return Posteriors(
        *((a + b) / 2 for a, b in zip(vars(found).values(), vars(again).values(), strict=True))
    )


def completed(network, lesson):
    """The lesson with the network's nuclei. In a core's stroma, their looks decide their class.

    Taught by its own classes there, the network comes to call every stromal cell a lymphocyte.
    """
    if lesson.stain == "ihc" and lesson.trust:
        return lesson
    found = seen_by(network.eval(), lesson)
    lesson = lesson.completed(found)
    if lesson.stain == "he":
        return lesson
    shapes = measure_shapes(found.nuclei(lesson.centres, lesson.marked.shape), len(lesson.centres))
    density = blur(optical_density(lesson.pixels, lesson.white), 1 / MPP)
    red, _, blue = values_at(density, lesson.centres).T
    long = shapes.major_axis / shapes.minor_axis.clip(1)
    kinds = np.select(
        [(long > 1.8) | (red < 9.5) | (red < 1.25 * blue), (long < 1.55) & (red > 11)],
        [OTHER, LYMPHOCYTE],
        UNKNOWN,
    )
    in_stroma = values_at(lesson.epithelium, lesson.centres) == 0
    return replace(lesson, classes=np.where(in_stroma, kinds, lesson.classes))


def main(work):
    table, network = (
        read_lessons(Path(os.environ["HISTOMARK_DATA"])),
        from_imagenet().to(pick_device()),
    )
    for number, (name, (epochs, rates)) in enumerate(ROUNDS.items()):
        saved = work / name / "weights.safetensors"
        if not saved.exists():
            rows = table[[not HELD_OUT.search(n) for n in table["name"]]]
            lessons = [completed(network, each) if number else each for each in rows["lesson"]]
            sizes = pd.Series([len(each.places) ** 0.5 for each in lessons], rows.index)
            shares = rows["set"].map(SHARES) * sizes / sizes.groupby(rows["set"]).transform("sum")
            teach(
                network,
                lessons,
                shares.to_numpy(),
                epochs=epochs,
                rates=rates,
                seed=SEED + number,
                checkpoint=work / f"{name}.pt",
                on_epoch=lambda epoch, name=name: print(
                    name, f"{epoch.training_loss:.3f}", flush=True
                ),
            )
            save_network(network, saved)
        network.load_state_dict(load_file(saved))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
