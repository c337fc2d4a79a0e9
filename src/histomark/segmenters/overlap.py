"""Keep a patient, or an image under another name, from being on both sides of a test."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
import scipy
from numpy.typing import NDArray
from safetensors.numpy import load_file

from histomark.arrays import Mask
from histomark.cohorts.matching import FileMatcher
from histomark.cohorts.patients import PATIENT_COLUMNS
from histomark.cohorts.sheets import is_table
from histomark.cohorts.slide_lists import SLIDE_COLUMNS
from histomark.cohorts.tables import read_table
from histomark.cohorts.tcga import parse_barcode, patient_of
from histomark.cohorts.values import fold
from histomark.errors import InputError
from histomark.runtime.files import read_csv
from histomark.segmenters.folder import SEEN, WEIGHTS, segmenter_folder, split_file
from histomark.slides.reader import Slide
from histomark.slides.sources import SlideSource

SIGNATURE_PX = 32
SAME_IMAGE = 0.95

Signatures = NDArray[np.int8]


def signature(slide: Slide) -> Signatures:
    """The image's coarse texture, which survives renaming, rescaling and compression."""
    overview = slide.overview(mpp=slide.mpp * min(slide.width, slide.height) / 256).pixels
    size = (SIGNATURE_PX, SIGNATURE_PX)
    grey = cv2.resize(overview.mean(2, dtype=np.float32), size, interpolation=cv2.INTER_AREA)
    detail = grey - cv2.blur(grey, (3, 3))
    # The root keeps the outline, which is alike in all tissue cores, from outweighing the inside.
    rooted = np.sign(detail) * np.sqrt((np.abs(detail) - 0.5).clip(0))
    return np.round(7 * rooted).astype(np.int8).ravel()


def same_images(first: Signatures, second: Signatures) -> NDArray[np.bool_]:
    """Whether each of `first` (n, d) shows the same picture as each of `second` (m, d)."""
    a, b = (
        s / np.linalg.norm(s.astype(float), axis=1, keepdims=True).clip(1) for s in (first, second)
    )
    return a @ b.T >= SAME_IMAGE


def stated_patients(inputs: Iterable[Path], sources: Sequence[SlideSource]) -> dict[str, str]:
    """Each slide's patient, from a table among the inputs or a TCGA barcode. Empty if unknown.

    Names that differ only in letter case or spacing are given one spelling.
    """
    patients = {s.name: code.patient if (code := parse_barcode(s.name)) else "" for s in sources}
    for path in (path for path in inputs if is_table(path) and not path.is_dir()):
        table = read_table(path, expect=[*SLIDE_COLUMNS, *PATIENT_COLUMNS, "mpp"])
        column = table.find(*PATIENT_COLUMNS, "case")
        if column is None:
            continue
        slides, listed = table.frame[table.column(*SLIDE_COLUMNS)], dict[str, str]()
        matcher = FileMatcher(slides, [(source.name, source.path) for source in sources])
        for line, cell in slides[slides != ""].items():
            patient = patient_of(table.frame.at[line, column])
            if not (file := matcher.find(cell)):
                continue
            if not patient or fold(listed.setdefault(file[0], patient)) != fold(patient):
                raise InputError(
                    f"{path}, line {line}: slide '{cell}' has no patient, or two. Give it one, so "
                    "that no patient is both trained and tested on."
                )
        patients |= listed
    spellings: dict[str, str] = {}
    return {name: spellings.setdefault(fold(own), own) for name, own in patients.items()}


def seen_patients(run: Path, patients: Mapping[str, str]) -> list[str]:
    """The slides whose patients are in the segmenter's `split.csv`, if that is still there."""
    split = split_file(run)
    known = {*map(fold, read_csv(split).get("patient", ()))} if split.is_file() else set()
    return [name for name, patient in patients.items() if patient and fold(patient) in known]


def seen_images(run: Path) -> Signatures:
    """The signatures of the segmenter's training images, if its `split.csv` is still there."""
    split, weights = split_file(run), load_file(segmenter_folder(run) / WEIGHTS)
    listed = read_csv(split).get(SEEN, ()) if split.is_file() else ()
    found = np.frombuffer(bytes.fromhex("".join(listed)), np.int8)
    return weights.get(SEEN, found).reshape(-1, SIGNATURE_PX**2)


def split_table(
    patients: Mapping[str, str], held: Mask, seen: Signatures, **more: Any
) -> pd.DataFrame:
    """The rows of `split.csv`, which stays behind when a model is shared."""
    part = np.where(held, "validation", "training")
    columns = {"slide": [*patients], "patient": [*patients.values()], "part": part, **more}
    return pd.DataFrame(columns | {SEEN: [row.tobytes().hex() for row in seen]})


def independent_groups(patients: Sequence[str], signatures: Signatures) -> NDArray[np.intp]:
    """Number the slides so that those of one patient, and copies of one image, share a number."""
    names = np.array([fold(patient) for patient in patients])
    linked = (names[:, None] == names) & (names != "") | same_images(signatures, signatures)
    return scipy.sparse.csgraph.connected_components(linked, directed=False)[1].astype(np.intp)


def validation_slides(
    groups: NDArray[np.intp], marked: NDArray[np.bool_], share: float, seed: int
) -> NDArray[np.bool_]:
    """Which slides validate. `marked` (slides, maps) says which maps a slide has examples of.

    Whole groups are held out. Training keeps examples of every map, and both sides of the first.
    """
    rng = np.random.default_rng(seed)
    order = rng.permutation(np.unique(groups))
    useful = np.isin(order, groups[marked[:, 0]])
    held = np.zeros(len(groups), bool)
    for kind in (order[useful], order[~useful]):
        wanted = round(share * len(kind)) if held.any() else max(1, round(share * len(kind)))
        for group in kind:
            trial = held | (groups == group)
            if wanted and (marked[~trial].any(axis=0) == marked.any(axis=0)).all():
                held, wanted = trial, wanted - 1
    if not marked[held, 0].any():
        raise InputError(
            "Training needs annotated examples from at least two patients, or two different slides "
            "where no patients are named, since one is held out for validation. Annotate another."
        )
    return held
