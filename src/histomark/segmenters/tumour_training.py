"""Train the tumour-tile classifier on tiles that are streamed from the slides."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from histomark.cytology.stains import Stain
from histomark.recipes.settings import OptimiserSettings
from histomark.runtime.progress import progress
from histomark.segmenters.staining import guess_stain
from histomark.segmenters.tumour import TumourClassifier, sample_tiles
from histomark.slides.backend import Pixels
from histomark.slides.reader import open_slide
from histomark.slides.sources import SlideSource
from histomark.slides.tile_reader import read_tiles
from histomark.training.loop import Epoch, Step, fit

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
