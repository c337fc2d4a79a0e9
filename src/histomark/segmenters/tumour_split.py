"""Keep each patient on one side of the tumour classifier's training, validation and test."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from histomark.runtime.errors import InputError, some
from histomark.runtime.files import read_csv
from histomark.segmenters.folder import SPLIT, split_file
from histomark.segmenters.overlap import (
    SIGNATURE_PX,
    Signatures,
    independent_groups,
    same_images,
    seen_patients,
)
from histomark.segmenters.tumour_training import LabelledTiles

VALIDATION_SHARE = 0.2


def validation_slides(
    labelled: Mapping[str, LabelledTiles], slides: pd.DataFrame, seed: int
) -> list[str]:
    """Hold out a fifth of the patients, so that both kinds of tile are on each side if they can be.

    `slides` is indexed by name, and has `patient` (empty if unknown) and a signature `image` in
    hexadecimal. Copies of one image stay on one side.
    """
    groups = independent_groups(list(slides["patient"]), _signatures(slides["image"]))
    owner = dict(zip(slides.index, groups, strict=True))
    patients = sorted(set(owner.values()))
    tumour = sum(int(slide.tumour.sum()) for slide in labelled.values())
    total = sum(len(slide.tumour) for slide in labelled.values())

    def kinds(names: Sequence[str]) -> int:
        return len({kind for name in names for kind in np.unique(labelled[name].tumour)})

    rng, best = np.random.default_rng(seed), list[str]()
    for _ in range(100 if len(patients) > 1 else 0):
        chosen = set(rng.permutation(patients)[: max(1, round(VALIDATION_SHARE * len(patients)))])
        held = [name for name in labelled if owner[name] in chosen]
        if kinds([name for name in labelled if name not in held]) == 2:
            best = held
            if kinds(held) == 2:
                break
    if not best:
        raise InputError(
            "Training needs tiles inside and outside tumour, and a further patient to validate on. "
            f"Patients: {len(patients)}. Tiles in tumour: {tumour} of {total}. Check the outlines "
            "and --tumour-class, add slides, or use smaller tiles."
        )
    return best


def check_unseen(classifier: Path, column: str, values: Mapping[str, str]) -> list[str]:
    """Refuse test slides whose `patient` or `image` was trained on. Returns warnings."""
    split = split_file(classifier)
    if not split.is_file():
        return [f"No {SPLIT} lies beside the classifier, so it may have seen these slides."]
    if column == "patient":
        shared = seen_patients(classifier, values)
    else:
        same = same_images(_signatures(values.values()), _signatures(read_csv(split)["image"]))
        shared = [name for name, row in zip(values, same, strict=True) if row.any()]
    if shared:
        raise InputError(
            f"The classifier was trained on the {column} of {some(shared)}, so a test would "
            "flatter it. Test on other patients' slides."
        )
    return []


def _signatures(images: Iterable[str]) -> Signatures:
    return np.frombuffer(bytes.fromhex("".join(images)), np.int8).reshape(-1, SIGNATURE_PX**2)
