"""Each tile's evidence for a prediction, and the test that the prediction rests on it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from histomark.arrays import Floats, Ints
from histomark.mil.aggregator import Batch, Pooled, PooledAggregator
from histomark.mil.aggregators.linear import Linear
from histomark.mil.bags import BATCH_TILES, Bag, chunks
from histomark.mil.model import FoldModel, Model
from histomark.mil.network import Network
from histomark.mil.sampling import Sampler, WeightedSampler, make_sampler
from histomark.mil.stacking import Stack
from histomark.runtime.progress import heartbeat

EXTREME_THRESHOLD = 1e-4


@dataclass(frozen=True)
class Margin:
    """How far the image moves one output of a model from its neutral point.

    For two classes it is the log odds less those of the threshold for a call. For more, it is the
    class's logit less the mean of the others. A regression's is in the target's units from the
    training mean, and a survival model's is the log hazard ratio. Clinical inputs take no part.
    """

    whole_model: Model
    output: int

    @cached_property
    def model(self) -> Model:
        """The model with its clinical part held at the intercept."""
        return replace(self.whole_model, folds=list(map(_image_only, self.whole_model.folds)))

    @cached_property
    def terms(self) -> list[tuple[Network, Tensor]]:
        """Each network, and what its outputs are multiplied by. Add `constant` to their sum."""
        folds = self.model.folds
        return [
            (network, self._contrast * fold.scale * weight / len(part) / len(folds))
            for fold in folds
            for part, weight in zip(fold.parts, fold.stack.weights, strict=True)
            for network in part
        ]

    @cached_property
    def constant(self) -> float:
        """The margin when every network's outputs are zero."""
        levels = [
            fold.scale * float(self._contrast @ torch.tensor(fold.stack.bias)) - self._neutral(fold)
            for fold in self.model.folds
        ]
        return sum(levels) / len(levels)

    @cached_property
    def _contrast(self) -> Tensor:
        outputs = self.model.target.objective.outputs
        contrast = torch.full((outputs,), -1 / max(outputs - 1, 1))
        contrast[self.output] = 1
        return contrast

    def _neutral(self, fold: FoldModel) -> float:
        if fold.decision is None or fold.decision.threshold is None:
            return 0.0
        threshold = min(max(fold.decision.threshold, EXTREME_THRESHOLD), 1 - EXTREME_THRESHOLD)
        return math.log(threshold / (1 - threshold)) * (1 if self.output else -1)


def _image_only(fold: FoldModel) -> FoldModel:
    if fold.clinical is None:
        return fold
    *weights, clinical = fold.stack.weights
    pairs = zip(fold.stack.bias, fold.clinical.intercept, strict=True)
    bias = tuple(own + clinical * intercept for own, intercept in pairs)
    return replace(fold, clinical=None, stack=Stack(weights=tuple(weights), bias=bias))


@dataclass(frozen=True)
class OneSlide:
    """One slide's features, as a source of bags."""

    bag: Bag

    @property
    def sizes(self) -> list[int]:
        """The number of its tiles."""
        return [len(self.bag)]

    def read(self, slide: int, rows: Ints | None = None) -> Bag:
        """These tiles, or all."""
        return self.bag.take(rows)


@dataclass(frozen=True)
class SlideBags:
    """`of` gives each network its features. They differ only after fine-tuning."""

    model: Model
    of: Mapping[Network, Bag]

    def __len__(self) -> int:
        return len(self.first)

    @property
    def first(self) -> Bag:
        """The first network's features."""
        return self.of[self.model.networks[0]]

    @torch.no_grad()
    def predict(self) -> Tensor:
        """Each network's scores (networks, outputs), from the very bags that `predict` uses."""
        objective, cover = self.model.target.objective, self._sampler.cover(0)

        def score(network: Network) -> Tensor:
            heartbeat()
            groups = chunks(map(self.of[network].take, cover))
            return torch.cat([objective.scores(network(group)).cpu() for group in groups]).mean(0)

        return torch.stack([score(network) for network in self.model.networks])

    def deal(self, rng: np.random.Generator, kept: NDArray[np.bool_] | None = None) -> Tensor:
        """The rows (bags, size) of bags of the prediction's size that hold every `kept` tile.

        The last bag is filled up from the first. Tiles are in the order that the sampler gives.
        """
        order = self._order if kept is None else self._order[kept[self._order]]
        settings = self.model.recipe.bags
        if settings.predict == "whole" or len(order) <= settings.size:
            return torch.from_numpy(order[None])
        shape = -(-len(order) // settings.size), settings.size
        return torch.from_numpy(order[np.sort(np.resize(rng.permutation(len(order)), shape))])

    def groups(self, network: Network, bags: Tensor) -> Iterator[tuple[Tensor, Bag]]:
        """A few of these bags at a time: their rows (B, size), and a `standard` copy of them."""
        whole = self.of[network]
        for rows in bags.split(max(1, BATCH_TILES // bags.shape[1])):
            heartbeat()
            positions = None if whole.positions is None else whole.positions[rows]
            tiles = whole.tiles.index_select(0, rows.flatten()).unflatten(0, rows.shape)
            yield rows, Bag(standard(network, tiles), positions)

    @torch.no_grad()
    def scores(self, bags: Tensor) -> Tensor:
        """Each network's scores (networks, bags, outputs) for the bags with these rows."""
        objective = self.model.target.objective
        return torch.stack(
            [
                torch.cat([objective.scores(outputs(n, bag)) for _, bag in self.groups(n, bags)])
                for n in self.model.networks
            ]
        )

    @cached_property
    def _sampler(self) -> Sampler:
        return make_sampler(OneSlide(self.first), self.model.recipe.bags)

    @cached_property
    def _order(self) -> NDArray[np.int64]:
        if isinstance(self._sampler, WeightedSampler):
            return np.concatenate(self._sampler.members(0)).astype(np.int64)
        return np.arange(len(self), dtype=np.int64)


def standard(network: Network, features: Tensor) -> Tensor:
    """Features as the aggregator sees them. They are changed in place, as a slide's are large."""
    return features.to(network.centre.device).sub_(network.centre).div_(network.scale)


def pool(network: Network, bags: Bag) -> Pooled:
    """Pool bags of one size, whose tiles (B, size, D) are `standard`."""
    features, device = bags.tiles, network.centre.device
    mask = torch.ones(features.shape[:2], dtype=torch.bool, device=device)
    positions = None if bags.positions is None else bags.positions.to(device)
    return network.aggregator.pool(Batch(features, mask, positions))


def outputs(network: Network, bags: Bag) -> Tensor:
    """The outputs (B, outputs) of such bags, on the CPU."""
    return (network.aggregator.head(pool(network, bags).vector) - network.offset).cpu()


STEPS = 8
SEED = 0


def tile_evidence(margin: Margin, slide: SlideBags, steps: int = STEPS) -> Floats:
    """Each tile's share of the margin, scaled so that the mean over the tiles is the margin.

    These are integrated gradients (Sundararajan et al., 2017) from a slide whose tiles all have
    the training slides' mean feature. That slide's own margin is shared equally. Where the model
    predicts from sampled bags, each step deals all tiles into new ones, so that no tile's value
    hangs on its neighbours in one bag.
    """
    rng = np.random.default_rng(SEED)
    along = [(step + 0.5) / steps for step in range(steps)]
    walks = [(slide.deal(rng), [place]) for place in along]
    if len(walks[0][0]) == 1:  # every step has the same bag, which is then copied only once
        walks = [(walks[0][0], along)]
    evidence = torch.full((len(slide),), margin.constant, dtype=torch.float64)
    for network, weights in margin.terms:
        start = standard(network, torch.tensor(margin.model.familiarity.cloud.centre).float())
        tally, plain = _Tally(len(slide)), None
        for bags, places in walks:
            for rows, bag in slide.groups(network, bags):
                if plain is None:
                    plain = Bag(start.expand_as(bag.tiles), bag.positions)
                    evidence += float(outputs(network, plain)[0].detach() @ weights)
                change = Bag(bag.tiles.sub_(start), bag.positions)
                for place in places:
                    tally.add(rows, _slopes(network, weights, start, change, place))
        evidence += tally.mean()
    return evidence.numpy()


def _slopes(network: Network, weights: Tensor, start: Tensor, change: Bag, place: float) -> Tensor:
    """How fast each tile (B, size) moves its bag's margin at this `place`, times the size."""
    # A model of the mean feature needs only that, and has one gradient for all tiles.
    of_mean = getattr(type(network.aggregator), "summarise", None) is Linear.summarise
    way = Bag(change.tiles.mean(1, keepdim=True)) if of_mean else change
    point = torch.add(start, way.tiles, alpha=place).requires_grad_()
    with torch.enable_grad():
        total = (outputs(network, Bag(point, way.positions)) @ weights).sum()
    (gradient,) = torch.autograd.grad(total, point)
    if of_mean:
        return (change.tiles @ gradient.mT)[..., 0].cpu()
    return gradient.mul_(change.tiles).sum(2).cpu() * gradient.shape[1]


def own_scores(margin: Margin, slide: SlideBags) -> Floats:
    """The image model's score for each tile as a bag of one: for a class, its probability."""
    by_network = slide.scores(torch.arange(len(slide))[:, None])
    return margin.model.combine(by_network)[:, margin.output].double().numpy()


@torch.no_grad()
def tile_attention(slide: SlideBags) -> Floats | None:
    """Each tile's weight in pooling, where 1 is an even share. None if no network weighs tiles."""
    bags, tally = slide.deal(np.random.default_rng(SEED)), _Tally(len(slide))
    for network in filter(_may_attend, slide.model.networks):
        for rows, bag in slide.groups(network, bags):
            if (weights := pool(network, bag).attention) is not None:
                tally.add(rows, weights.cpu() * rows.shape[1])
    return tally.mean().numpy() if tally.counts.any() else None


def _may_attend(network: Network) -> bool:
    return not isinstance(network.aggregator, PooledAggregator)


class _Tally:
    """The mean of the values that each tile was given."""

    def __init__(self, tiles: int) -> None:
        self.sums = torch.zeros(tiles, dtype=torch.float64)
        self.counts = torch.zeros(tiles, dtype=torch.float64)

    def add(self, rows: Tensor, values: Tensor) -> None:
        self.sums.index_add_(0, rows.flatten(), values.flatten().double())
        self.counts += torch.bincount(rows.flatten(), minlength=len(self.counts))

    def mean(self) -> Tensor:
        return self.sums / self.counts


PERCENTS = (5, 10, 20, 50)
HEADLINE_PERCENT = 20
RANDOM_DRAWS = 3
COLUMNS = ["percent", "tiles", "highest", "lowest", "random", "random_size"]


def removal_changes(
    slide: SlideBags, evidence: Floats, output: int, inputs: pd.DataFrame | None = None
) -> pd.DataFrame:
    """The change in the slide's score when a percentage of its tiles, at least one, is removed.

    The tiles are those of `highest` evidence, those of `lowest`, or `random` ones. Random changes
    cancel, so `random_size` gives their mean size. A slide of one tile gives no rows.
    """

    def score(removed: NDArray[np.integer]) -> float:
        kept = np.ones(len(slide), bool)
        kept[removed] = False
        by_network = slide.scores(slide.deal(np.random.default_rng(SEED), kept))
        return float(slide.model.combine(by_network.mean(1, keepdim=True), inputs)[0, output])

    rising, rng = np.argsort(evidence, kind="stable"), np.random.default_rng(SEED + 1)
    shuffles = [rng.permutation(len(slide)) for _ in range(RANDOM_DRAWS)]
    counts = {p: max(1, round(p * len(slide) / 100)) for p in PERCENTS if len(slide) > 1}
    whole = score(rising[:0])
    changes = {}
    for count in set(counts.values()):
        removals = [rising[-count:], rising[:count], *(shuffle[:count] for shuffle in shuffles)]
        highest, lowest, *random = (score(removed) - whole for removed in removals)
        changes[count] = highest, lowest, np.mean(random), np.abs(random).mean()
    rows = [(percent, count, *changes[count]) for percent, count in counts.items()]
    return pd.DataFrame(rows, columns=COLUMNS)


MIN_SLIDES = 5
PERPLEXITY = 30


def representation(slide: SlideBags, attention: Floats | None) -> Floats:
    """The mean of the tiles' features, weighted by attention where there is any.

    An aggregator's own pooled vector would not do: each fold's lies in a space of its own.
    """
    weights = np.ones(len(slide)) if attention is None else attention
    return (torch.from_numpy(weights / weights.sum()).float() @ slide.first.tiles).double().numpy()


def tsne(vectors: Floats) -> Floats:
    """Two coordinates for each row, or NaN if there are too few different rows."""
    if len(np.unique(vectors, axis=0)) < MIN_SLIDES or vectors.shape[1] < 2:
        return np.full((len(vectors), 2), np.nan)
    from sklearn.manifold import TSNE
    from sklearn.preprocessing import scale

    perplexity = min(PERPLEXITY, (len(vectors) - 1) / 3)
    return TSNE(perplexity=perplexity, random_state=0).fit_transform(scale(vectors)).astype(float)
