"""One slide's features as each network of a model sees them, and bags that cover every tile."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histomark.mil.aggregator import Batch, Pooled
from histomark.mil.bags import BATCH_TILES, Bag, Rows, chunks
from histomark.mil.model import Model
from histomark.mil.network import Network
from histomark.mil.sampling import Sampler, WeightedSampler, make_sampler
from histomark.runtime.progress import heartbeat


@dataclass(frozen=True)
class OneSlide:
    """One slide's features, as a source of bags."""

    bag: Bag

    @property
    def sizes(self) -> list[int]:
        """The number of its tiles."""
        return [len(self.bag)]

    def read(self, slide: int, rows: Rows | None = None) -> Bag:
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
