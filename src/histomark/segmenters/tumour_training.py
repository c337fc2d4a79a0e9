"""Train and test the tumour-tile classifier: its labels, split by patient, fit and agreement."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from histomark.arrays import Floats, Ints, Mask, Pixels
from histomark.cytology.stains import Stain
from histomark.errors import InputError, SlideError, some
from histomark.recipes.settings import OptimiserSettings
from histomark.runtime.files import read_csv
from histomark.runtime.progress import progress
from histomark.segmenters.folder import SPLIT, split_file
from histomark.segmenters.overlap import (
    SIGNATURE_PX,
    Signatures,
    independent_groups,
    same_images,
    seen_patients,
)
from histomark.segmenters.staining import guess_stain
from histomark.segmenters.tumour import (
    THRESHOLD,
    TumourClassifier,
    sample_tiles,
)
from histomark.slides.annotations import Annotation, read_annotations
from histomark.slides.classes import Meaning, class_meaning
from histomark.slides.frames import Origin, overview_mask
from histomark.slides.grid import tile_shares
from histomark.slides.reader import open_slide
from histomark.slides.regions import (
    EVERYWHERE,
    NO_CLASS,
    NOT_INVASIVE,
    is_among,
    label_of,
    union,
    without,
)
from histomark.slides.sources import SlideSource
from histomark.slides.tile_reader import read_tiles
from histomark.slides.tissue import Tissue
from histomark.stats.intervals import Estimate, bootstrap
from histomark.stats.metrics import auroc
from histomark.training.loop import Epoch, Step, fit


def read_outlines(
    path: Path, origin: Origin = (0, 0), tumour_classes: Sequence[str] = ()
) -> tuple[BaseGeometry, BaseGeometry]:
    """The level-0 area of tumour, and the area to ignore. All else is not tumour.

    Outlines of another class cut holes in a larger tumour outline. A file with no objects means
    that the slide has no tumour. Where there are `Region*` fields, what lies in no field and no
    outline is ignored. `Tissue` outlines say nothing about tumour.
    """
    objects = read_annotations(path, origin)
    areas = [a for a in objects if a.kind == "annotation" and a.geometry.area > 0]
    if objects and not areas:
        raise SlideError(f"{path.name} has no annotation with an area. Outline the tumour in it.")
    ignored = union([area for area in areas if area.excluded])
    kept = [a for a in areas if not a.excluded and a.meaning != Meaning.TISSUE]
    drawn = [area for area in kept if area.meaning != Meaning.FIELD]
    if len(drawn) < len(kept):
        ignored |= EVERYWHERE - union(kept)
    calls = _is_tumour(drawn, tumour_classes, path)
    tumours = [area for area, tumour in zip(drawn, calls, strict=True) if tumour]
    others = [area for area, tumour in zip(drawn, calls, strict=True) if not tumour]
    return without(tumours, others), ignored


def tumour_shares(
    outlines: tuple[BaseGeometry, BaseGeometry],
    tissue: Tissue,
    coords: NDArray[np.int64],
    side: float,
) -> NDArray[np.float64]:
    """The share of each tile's tissue that is tumour, or NaN where most of it is to be ignored."""
    tumour, ignored = (overview_mask(area, tissue.mask.shape, tissue.scale) for area in outlines)
    judged = tissue.mask & ~ignored
    inside, counted, whole = (
        tile_shares(mask, tissue.scale, coords, side)
        for mask in (judged & tumour, judged, tissue.mask)
    )
    return np.where(counted > whole / 2, inside / counted.clip(1e-9), np.nan)


def _is_tumour(drawn: list[Annotation], tumour_classes: Sequence[str], path: Path) -> list[bool]:
    names = [label_of(area) for area in drawn]
    if set(names) <= {NO_CLASS}:
        return [True] * len(drawn)
    if tumour_classes:
        return [is_among(name, tumour_classes) for name in names]
    unknown = {n for n in names if class_meaning(n) not in {Meaning.TUMOUR, *NOT_INVASIVE}}
    if unknown:
        raise SlideError(
            f"{path.name} has outlines that may or may not be tumour: "
            f"{some(sorted(unknown))}. Name each class that is "
            "tumour with --tumour-class."
        )
    return [class_meaning(name) == Meaning.TUMOUR for name in names]


# Memory holds one pool of visits to slides, which is shuffled so that a batch mixes slides.
TILES_PER_VISIT = 32
VISITS_PER_POOL = 8


@dataclass(frozen=True)
class LabelledTiles:
    """The level-0 tiles of one slide, and which of them are tumour. `source` has its pixel size."""

    source: SlideSource
    coords: NDArray[np.int64]
    side: float
    tumour: NDArray[np.bool_]
    normalise: Callable[[Pixels], Pixels]


def fit_classifier(
    classifier: TumourClassifier,
    training: Sequence[LabelledTiles],
    validation: Sequence[LabelledTiles],
    settings: OptimiserSettings,
    *,
    tiles_per_slide: int,
    augment: Callable[[Tensor], Tensor],
    seed: int,
    checkpoint: Path | None = None,
) -> list[Epoch]:
    """Train in place. Both classes weigh the same, so 0.5 is a fair threshold."""
    network = classifier.network
    drawn = [min(len(slide.tumour), tiles_per_slide) for slide in training]
    share = np.average([slide.tumour.mean() for slide in training], weights=drawn).item()

    def loss(pixels: Tensor, tumour: Tensor) -> Tensor:
        logits = network(pixels)
        tumour = tumour.to(logits.device)
        weight = torch.where(tumour, 0.5 / share, 0.5 / (1 - share))
        return binary_cross_entropy_with_logits(logits, tumour.float(), weight)

    def batches(
        slides: Sequence[LabelledTiles], rng: np.random.Generator
    ) -> Iterator[tuple[Tensor, Tensor]]:
        return _batches(classifier, slides, tiles_per_slide, settings.batch, rng)

    def steps(rng: np.random.Generator) -> Iterator[Step]:
        for pixels, tumour in batches(training, rng):
            if len(pixels) > 1:  # batch normalisation needs two
                yield [loss(augment(pixels), tumour)]
            advance(len(pixels))

    def validate() -> float:
        same_tiles = batches(validation, np.random.default_rng(seed))
        losses, sizes = zip(*((loss(x, y).item(), len(y)) for x, y in same_tiles), strict=True)
        return float(np.average(losses, weights=sizes))

    with progress("Training tiles", settings.epochs * sum(drawn)) as advance:
        return fit(network, steps, settings, seed=seed, validate=validate, checkpoint=checkpoint)


def tiles_stain(tiles: LabelledTiles) -> Stain:
    """The stain that a slide's tiles seem to have."""
    with open_slide(tiles.source) as slide:
        return guess_stain(sample_tiles(slide, tiles.coords, tiles.side))


def _batches(
    classifier: TumourClassifier,
    slides: Sequence[LabelledTiles],
    tiles_per_slide: int,
    batch: int,
    rng: np.random.Generator,
) -> Iterator[tuple[Tensor, Tensor]]:
    visits = []
    for slide in slides:
        rows = rng.permutation(len(slide.coords))[:tiles_per_slide].copy()
        visits += [(slide, part) for part in _parts(rows, TILES_PER_VISIT)]
    for pool in _parts(rng.permutation(len(visits)), VISITS_PER_POOL):
        found = [tiles for index in pool for tiles in _visit(classifier, *visits[index])]
        if found:
            pixels, tumour = (np.concatenate(arrays) for arrays in zip(*found, strict=True))
            for rows in _parts(rng.permutation(len(pixels)), batch):
                yield torch.from_numpy(pixels[rows]), torch.from_numpy(tumour[rows])


def _visit(
    classifier: TumourClassifier, tiles: LabelledTiles, rows: NDArray[np.int64]
) -> Iterator[tuple[Pixels, NDArray[np.bool_]]]:
    info = classifier.info
    with open_slide(tiles.source, icc=info.tiles.icc) as slide:
        for found in read_tiles(slide, tiles.coords[rows], tiles.side, info.input_px):
            yield tiles.normalise(found.pixels), tiles.tumour[rows[found.rows]]


def _parts(items: NDArray[np.int64], most: int) -> list[NDArray[np.int64]]:
    return np.array_split(items, -(-len(items) // most))


VALIDATION_SHARE = 0.2


def held_out_slides(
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


MIN_PATIENTS = 5
_SCORE_BINS = 1000


def tile_auroc(truth: Mask, probability: Floats, patient: Ints) -> Estimate:
    """The AUROC of all tiles. `patient` numbers each tile's patient."""
    edges = np.quantile(probability, np.linspace(0, 1, _SCORE_BINS))
    counts = _counts(truth, np.searchsorted(edges, probability), _SCORE_BINS + 1, patient)

    def area(tiles: Floats) -> Floats:
        others, tumour = tiles[:, 0], tiles[:, 1]
        right = (tumour * (others.cumsum(axis=1) - others / 2)).sum(axis=1)
        return right / (others.sum(axis=1) * tumour.sum(axis=1))

    binned = _estimate(area, counts)
    exact = auroc(truth, probability).value
    return Estimate(exact, np.minimum(binned.low, exact), np.maximum(binned.high, exact))


def call_metrics(truth: Mask, call: Mask, patient: Ints) -> dict[str, Estimate]:
    """The sensitivity, specificity and accuracy of all tiles."""
    counts = _counts(truth, call.astype(np.int64), 2, patient)
    return {
        "sensitivity": _estimate(lambda n: n[:, 1, 1] / n[:, 1].sum(axis=1), counts),
        "specificity": _estimate(lambda n: n[:, 0, 0] / n[:, 0].sum(axis=1), counts),
        "accuracy": _estimate(lambda n: (n[:, 0, 0] + n[:, 1, 1]) / n.sum(axis=(1, 2)), counts),
    }


def _counts(truth: Mask, level: Ints, levels: int, patient: Ints) -> Floats:
    """Tiles by (patient, truth, level)."""
    patients, index = np.unique(patient, return_inverse=True)
    counts = np.zeros((len(patients), 2, levels))
    np.add.at(counts, (index, truth.astype(np.int64), level), 1)
    return counts


def _estimate(figure: Callable[[Floats], Floats], counts: Floats) -> Estimate:
    found = bootstrap(lambda weights: figure(np.tensordot(weights, counts, 1)), len(counts))
    return found if len(counts) >= MIN_PATIENTS else Estimate(found.value)


def tile_agreement(
    records: Mapping[str, Mapping[str, Any]], patients: Mapping[str, str], outlines: Sequence[Path]
) -> tuple[NDArray[np.bool_], NDArray[np.float64], dict[str, Any]]:
    """Each judged tile's truth and probability, and their metrics, from the surveys of slides."""
    _, owners = np.unique([patients.get(name, name) for name in records], return_inverse=True)
    patient = np.repeat(owners, [len(record["coords"]) for record in records.values()])
    table = np.hstack([np.vstack([r["probability"], r["shares"]]) for r in records.values()])
    judged = np.isfinite(table).all(axis=0)
    probability, patient = table[0, judged], patient[judged]
    truth, *others = table[1:, judged] >= 0.5
    if truth.all() or not truth.any():
        raise InputError(
            f"The outlines in {outlines[0]} make {truth.sum()} of {len(truth)} tiles tumour. "
            "A test needs tiles of both kinds: check the outlines and --tumour-class."
        )

    def agreement(call: Any) -> dict[str, Any]:
        return {key: value.as_dict() for key, value in call_metrics(truth, call, patient).items()}

    names = [outline.resolve().name for outline in outlines[1:]]
    names = names if len(set(names)) == len(names) else [str(o) for o in outlines[1:]]
    call = probability >= THRESHOLD
    metrics = {"auroc": tile_auroc(truth, probability, patient).as_dict()} | agreement(call)
    metrics |= {
        "threshold": THRESHOLD,
        "confusion": np.bincount(2 * truth + call, minlength=4).reshape(2, 2).tolist(),
        "annotators": dict(zip(names, map(agreement, others), strict=True)),
        "tiles": len(truth),
        "slides": len(records),
        "patients": len(set(owners)),
    }
    return truth, probability, metrics
