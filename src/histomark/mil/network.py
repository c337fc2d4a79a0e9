"""An aggregator with what comes before it, and its scores for whole slides."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from histomark.arrays import Ints
from histomark.encoders.backbone import Backbone
from histomark.mil.aggregator import Batch
from histomark.mil.aggregators import find_aggregator
from histomark.mil.bags import Bag, BagSource, chunks, collate
from histomark.mil.objectives import Objective
from histomark.mil.sampling import Sampler
from histomark.recipes.settings import AggregatorSettings
from histomark.training.devices import mixed_precision

TILES_AT_ONCE = 32


class Network(nn.Module):
    """Maps bags of features to outputs. With a `backbone`, it also makes those from pixels."""

    centre: Tensor
    scale: Tensor
    offset: Tensor

    def __init__(
        self,
        settings: AggregatorSettings,
        width: int,
        outputs: int,
        backbone: Backbone | None = None,
    ) -> None:
        super().__init__()
        kind, options = find_aggregator(settings)
        self.settings, self.backbone = settings, backbone
        self.aggregator = kind(width, outputs, options)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.register_buffer("offset", torch.zeros(outputs))

    def train(self, mode: bool = True) -> Self:
        """Batch statistics stay frozen: a bag is one slide's tiles, and no sample of the cohort."""
        super().train(mode)
        for module in self.backbone.modules() if self.backbone else ():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def standardise(self, moments: Tensor, floor: float = 0.0) -> None:
        """Scale each feature by the training slides' means and variances (slides, 2, D).

        No feature's spread is taken to be under `floor` times the mean spread.
        """
        between, self.centre = torch.var_mean(moments[:, 0], 0, correction=0)
        spread = (between + moments[:, 1].mean(0)).sqrt()
        spread = spread.clamp_min(floor * spread.mean())
        self.scale = torch.where(spread > 1e-6 * (1 + self.centre.abs()), spread, 1.0)

    def encode(self, bag: Bag) -> Bag:
        """A bag of pixels as a bag of features."""
        assert self.backbone is not None
        with mixed_precision(self.centre.device, enabled=self.training):
            return replace(bag, tiles=self.backbone(bag.tiles.to(self.centre.device)))

    def read(self, source: BagSource, slide: int, rows: Ints | None = None) -> Bag:
        """The features of a slide's tiles. Pixels are read and encoded a few tiles at a time."""
        if self.backbone is None:
            return source.read(slide, rows)
        rows = np.arange(source.sizes[slide]) if rows is None else rows
        features = torch.empty(1, len(rows), len(self.centre))
        return encode_tiles([self], source, slide, rows, features)[0]

    def batch(self, bags: Sequence[Bag]) -> Batch:
        """What the aggregator sees of these bags of features."""
        return self._standard(collate(bags, self.centre.device))

    def _standard(self, batch: Batch) -> Batch:
        return replace(batch, features=(batch.features - self.centre).div_(self.scale))

    def forward(self, bags: Sequence[Bag] | Batch) -> Tensor:
        padded = bags if isinstance(bags, Batch) else collate(bags, self.centre.device)
        return self.aggregator(self._standard(padded)) - self.offset


@torch.no_grad()
def encode_tiles(
    networks: Sequence[Network],
    source: BagSource,
    slide: int,
    rows: Ints,
    features: Tensor,
    advance: Callable[[int], None] = lambda _: None,
) -> list[Bag]:
    """Each network's bag of these tiles, held in `features` (networks, rows, D).

    Nothing made in the loop outlives its turn. A small result that is kept would pin the freed
    pixels around it in the heap, which would then grow to the size of the slide.
    """
    positions = torch.empty(len(rows), 2)
    for start in range(0, len(rows), TILES_AT_ONCE):
        part = slice(start, start + TILES_AT_ONCE)
        pixels = source.read(slide, rows[part])
        assert pixels.positions is not None
        positions[part] = pixels.positions
        for own, network in zip(features, networks, strict=True):
            own[part] = network.encode(pixels).tiles
        advance(len(pixels))
    return [Bag(own, positions) for own in features]


@torch.no_grad()
def score_slides(
    networks: Sequence[Network], objective: Objective, sampler: Sampler, slides: Iterable[int]
) -> Tensor:
    """Each network's scores (networks, slides, outputs): the mean over each slide's bags."""
    if networks[0].backbone is None:
        return _score(networks, objective, sampler, slides, sampler.source.read)
    by_slide = [
        torch.cat(
            [
                _score([n], objective, sampler, [slide], partial(n.read, sampler.source))
                for n in networks
            ]
        )
        for slide in slides
    ]
    return torch.cat(by_slide, dim=1)


def _score(
    networks: Sequence[Network],
    objective: Objective,
    sampler: Sampler,
    slides: Iterable[int],
    read: Callable[[int, Ints | None], Bag],
) -> Tensor:
    owners: list[int] = []

    def bags() -> Iterator[Bag]:
        for number, slide in enumerate(slides):
            cover = sampler.cover(slide)
            owners.extend([number] * len(cover))
            if len(cover) == 1:
                yield read(slide, cover[0])
            else:
                yield from map(read(slide, None).take, cover)

    scores = [
        torch.stack([objective.scores(network(batch)).cpu() for network in networks])
        for batch in (collate(group, networks[0].centre.device) for group in chunks(bags()))
    ]
    return group_means(torch.cat(scores, dim=1), torch.tensor(owners))


def group_means(values: Tensor, groups: Tensor) -> Tensor:
    """Average the rows of values (..., n, K) by group (n,), in the order of the sorted groups."""
    _, inverse, counts = groups.unique(return_inverse=True, return_counts=True)
    sums = values.new_zeros((*values.shape[:-2], len(counts), values.shape[-1]))
    return sums.index_add_(-2, inverse, values) / counts[:, None]
