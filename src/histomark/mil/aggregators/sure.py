"""SuRe-Transformer: each tile attends to a few tiles from each ring around it."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from histomark.errors import InputError
from histomark.mil.aggregator import Batch
from histomark.mil.tokens import Mixer, Transformer, TransformerOptions

PREDICTION_SEED = 0
SEQUENCE_SPAN = 1200
LONGEST_WAVE = 10_000
NEIGHBOUR_GAIN = 3.0


class SureOptions(TransformerOptions):
    """The network's size, the choice of keys, and the position term.

    `k` keys come from each of the `rings`. Those are `growing` from a tile's neighbours to the
    whole bag, hold a `quantile` of the bag each, or have a `fixed` width of `ring_width` tiles.
    `keys = random` needs no coordinates. With growing rings, the first head's scores fall by
    `decay` from each ring to the next, and each later head's by less.
    """

    width: int = Field(384, ge=4, le=4096)
    heads: int = Field(6, ge=1, le=64)
    depth: int = Field(6, ge=1, le=48)
    mlp_width: int = Field(384, ge=1, le=16384)
    attention: Literal["sparse", "dense"] = "sparse"
    keys: Literal["growing", "quantile", "fixed", "random"] = "growing"
    rings: int = Field(4, ge=1, le=16)
    k: int = Field(4, ge=1, le=64)
    ring_width: float = Field(32.0, gt=0, le=1e6)
    decay: float = Field(3.0, ge=0, le=20)
    position: Literal["none", "sequence", "spatial"] = "sequence"


class SureTransformer(Transformer):
    """Keys are drawn anew for each layer and pass, and from a fixed seed for a prediction."""

    name = "sure"
    Options = SureOptions
    options: SureOptions

    def __init__(self, width: int, outputs: int, options: SureOptions) -> None:
        super().__init__(width, outputs, options)
        if options.keys == "growing":
            # From the usual start a tile hears its neighbours too faintly, and training stops
            # early before it has found that they matter.
            with torch.no_grad():
                for name, weight in self.blocks[:-1].named_parameters():
                    if name.endswith("out.weight"):
                        weight.mul_(NEIGHBOUR_GAIN)
        if options.position != "none":
            # Small at first, so that where a tile lies does not drown what it shows.
            self.position_gain = nn.Parameter(torch.full((options.width,), 0.1))

    @classmethod
    def needs_positions(cls, options: SureOptions) -> str | None:
        needs = {
            "aggregator.keys=random": options.attention == "sparse" and options.keys != "random",
            "aggregator.position=sequence": options.position == "spatial",
        }
        return " --set ".join(setting for setting, needed in needs.items() if needed) or None

    def tiles(self, bags: Batch) -> Tensor:
        if bags.positions is None and (remedy := self.needs_positions(self.options)):
            raise InputError(
                "The features have no tile coordinates, which this SuRe-Transformer needs. "
                f"Use features that have them, or train with --set {remedy}."
            )
        tiles = super().tiles(bags)
        if self.options.position == "none":
            return tiles
        return tiles + self.position_gain * _waves(self._places(bags)[bags.mask], tiles.shape[1])

    def mixers(self, bags: Batch, lengths: Sequence[int]) -> Sequence[Mixer]:
        if self.options.attention == "dense" or len(self.blocks) == 1:
            return super().mixers(bags, lengths)
        # Imported here, so that other aggregators do not wait for the compiler.
        from histomark.mil.sparse_attention import with_class_tokens

        known = bags.positions if bags.positions is not None else torch.zeros(*bags.mask.shape, 2)
        positions = zip(known.detach().float().cpu().numpy(), lengths, strict=True)
        drawn = [self.draw(bag[: length - 1]) for bag, length in positions]
        return with_class_tokens(drawn, self.options.decay if self.options.keys == "growing" else 0)

    def draw(self, positions: NDArray[np.floating]) -> NDArray[np.int32]:
        """One bag's keys (layers, N, rings, k) from its positions (N, 2) in tile widths."""
        from histomark.mil.sparse_attention import draw_keys, growing_radii

        options, layers = self.options, len(self.blocks) - 1
        seed = int(torch.randint(2**62, ())) if self.training else PREDICTION_SEED
        rng = np.random.default_rng(seed)
        if options.keys == "random":
            return draw_keys(positions, 1, options.rings * options.k, layers, rng)
        radii = []
        if options.keys == "growing":
            radii = growing_radii(positions, options.rings, options.k)
        elif options.keys == "fixed":
            radii = [options.ring_width * (ring + 1) for ring in range(options.rings)]
        return draw_keys(positions, options.rings, options.k, layers, rng, radii)

    def _places(self, bags: Batch) -> Tensor:
        """What the position term encodes (B, N, axes), in a way that bag size does not change."""
        sizes = bags.mask.sum(1)[:, None, None]
        if self.options.position == "sequence":
            return SEQUENCE_SPAN * (bags.mask.cumsum(1)[..., None] - 0.5) / sizes
        assert bags.positions is not None
        return bags.positions - (bags.positions * bags.mask[..., None]).sum(1, True) / sizes


def _waves(places: Tensor, width: int) -> Tensor:
    """Sines and cosines (n, width) of places (n, axes), at wavelengths in a geometric series."""
    count = -(-width // (2 * places.shape[1]))
    rates = LONGEST_WAVE ** -(torch.arange(count, device=places.device) / count)
    angles = (places[..., None] * rates).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], 1)[:, :width]
