"""Radial decay attention: keys drawn from rings round each tile, with no N × N matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from histomark.arrays import Floats
from histomark.runtime.compiled import compiled

NONE = -1
FARTHEST = 1e18
MEASURED_TILES = 64


def draw_keys(
    positions: NDArray[np.floating],
    rings: int,
    per_ring: int,
    layers: int,
    rng: np.random.Generator,
    radii: Sequence[float] = (),
) -> NDArray[np.int32]:
    """For each layer, tile and ring, other tiles drawn evenly and without replacement.

    The result is (layers, N, rings, per_ring), filled up with `NONE` where a ring has too few.
    A tile's rings hold equal shares of the other tiles, nearest first and ties in the bag's
    order. With `radii`, in the units of `positions` (N, 2), the rings end at those instead, and
    tiles past the last ring are never drawn.
    """
    x, y = np.ascontiguousarray(positions.T, dtype=np.float32)
    keys = np.full((layers, len(x), rings, per_ring), NONE, dtype=np.int32)
    _draw(x, y, np.square(radii).astype(np.float32), keys, rng)
    return keys


def growing_radii(positions: NDArray[np.floating], rings: int, per_ring: int) -> list[float]:
    """Rings that reach from a tile's nearest neighbours to the whole bag, in equal ratios.

    The first holds about twice `per_ring` tiles. They are measured on the bag itself, so neither
    its size nor the spacing of its tiles matters.
    """
    nearest = min(2 * per_ring, len(positions) - 1)
    if nearest < 1:
        return [FARTHEST] * rings
    some = positions[:: -(-len(positions) // MEASURED_TILES)]
    reach = np.median(scipy.spatial.KDTree(positions).query(some, [nearest + 1])[0])
    areas = np.geomspace(1, len(positions) / nearest, rings)[:-1]
    # A little wider, so that rounding does not decide on the neighbours of a regular grid.
    return [*(1.01 * reach * np.sqrt(areas)), FARTHEST]


@compiled()
def _draw(
    x: Floats, y: Floats, edges: Floats, keys: NDArray[np.int32], rng: np.random.Generator
) -> None:
    """Visit the other tiles in a random order, and keep the first that fall in each ring.

    Nothing is sorted. A visited tile's ring comes from counting the nearer tiles, unless it
    lies between two tiles already known to share a ring.
    """
    layers, tiles, rings, per_ring = keys.shape
    others = tiles - 1
    squares = np.empty(tiles, np.float32)
    order = np.arange(tiles)
    ends = (np.arange(1, rings + 1) * others + rings - 1) // rings
    found = np.empty(rings, np.int64)
    nearest, farthest = np.empty(rings, np.float32), np.empty(rings, np.float32)
    for tile in range(tiles):
        here_x, here_y = x[tile], y[tile]
        for other in range(tiles):
            across, down = x[other] - here_x, y[other] - here_y
            squares[other] = across * across + down * down
        squares[tile] = np.inf
        nearest[:], farthest[:] = np.inf, -np.inf
        wanted, inside = 0, 0
        for ring in range(rings):
            end = _count_up_to(squares, edges[ring]) if len(edges) else ends[ring]
            wanted, inside = wanted + min(per_ring, end - inside), end
        for layer in range(layers):
            found[:] = 0
            missing, visited = wanted, 0
            while missing and visited < tiles:
                swap = visited + int(rng.random() * (tiles - visited))
                other = order[swap]
                order[swap], order[visited] = order[visited], other
                visited += 1
                if other == tile:
                    continue
                square, ring = squares[other], 0
                if len(edges):
                    while ring < rings and square > edges[ring]:
                        ring += 1
                elif rings > 1:
                    while ring < rings and not nearest[ring] < square < farthest[ring]:
                        ring += 1
                    if ring == rings:
                        ring = _rank(squares, other) * rings // others
                        nearest[ring] = min(nearest[ring], square)
                        farthest[ring] = max(farthest[ring], square)
                if ring < rings and found[ring] < per_ring:
                    keys[layer, tile, ring, found[ring]] = other
                    found[ring] += 1
                    missing -= 1


@compiled()
def _rank(values: Floats, index: int) -> int:
    """The place of a value in a stable sort."""
    just_below = np.nextafter(values[index], np.float32(-np.inf))
    return _count_up_to(values[:index], values[index]) + _count_up_to(values[index:], just_below)


@compiled()
def _count_up_to(values: Floats, limit: np.float32) -> int:
    count = np.int32(0)  # 32 bits throughout, which doubles what one instruction compares
    for index in range(len(values)):
        count = np.int32(count + np.int32(values[index] <= limit))
    return int(count)


Indices = NDArray[np.int64]


@dataclass(frozen=True)
class SparseAttention:
    """A mixer in which packed token `t` attends to `keys[bounds[t] : bounds[t + 1]]`.

    Each key's `handicap` is taken off its score: in full by the first head, and not by the last.
    """

    bounds: Indices
    keys: Indices
    handicap: NDArray[np.float32]

    def __call__(self, qkv: Tensor) -> Tensor:
        """Attended values (T, heads, d) from queries, keys and values (T, 3, heads, d)."""
        if qkv.device.type != "cpu":
            return self.gathered(qkv)
        return _Compiled.apply(qkv.float().contiguous(), self.bounds, self.keys, self._by_head(qkv))

    def _by_head(self, qkv: Tensor) -> Tensor:
        return torch.from_numpy(self.handicap)[:, None] * torch.linspace(1, 0, qkv.shape[2])

    def gathered(self, qkv: Tensor) -> Tensor:
        """The same in torch's own operations, for any device. It copies every key."""
        keys = torch.from_numpy(self.keys).to(qkv.device)
        owners = torch.from_numpy(np.arange(len(qkv)).repeat(np.diff(self.bounds))).to(qkv.device)
        heads, handicaps = [], self._by_head(qkv).to(qkv.device).T
        for head, handicap in zip(qkv.float().unbind(2), handicaps, strict=True):
            query, key, value = head.unbind(1)
            scores = (query[owners] * key[keys]).sum(1) * query.shape[1] ** -0.5 - handicap
            zeros = scores.new_zeros(len(qkv))
            top = zeros.scatter_reduce(0, owners, scores.detach(), "amax", include_self=False)
            weights = (scores - top[owners]).exp()
            sums = torch.zeros_like(value).index_add(0, owners, weights[:, None] * value[keys])
            heads.append(sums / zeros.index_add(0, owners, weights)[:, None])
        return torch.stack(heads, 1)


def with_class_tokens(bags: Sequence[NDArray[np.int32]], decay: float = 0) -> list[SparseAttention]:
    """Each layer's attention for packed bags, from the keys that `draw_keys` gave each bag.

    A class token sees its whole bag, and every tile sees its class token. A key's handicap is
    `decay` for each ring inside its own.
    """
    counts, keys, rings, start = [[0]], [], [], 0
    for drawn in bags:
        layers, tiles = drawn.shape[:2]
        seen = np.zeros((layers, tiles, 1 + drawn[0, 0].size), dtype=np.int64)
        seen[..., 1:] = drawn.reshape(layers, tiles, -1) + 1
        real = seen[0] != NONE + 1
        real[:, 0] = True
        counts += [[tiles + 1], real.sum(1)]
        keys += [np.tile(np.arange(tiles + 1), (layers, 1)) + start, seen[:, real] + start]
        ring_of = np.append(0, np.arange(drawn.shape[2]).repeat(drawn.shape[3]))
        rings += [np.zeros(tiles + 1), ring_of[real.nonzero()[1]]]
        start += tiles + 1
    bounds, handicap = np.concatenate(counts).cumsum(), decay * np.hstack(rings, dtype=np.float32)
    return [SparseAttention(bounds, np.ascontiguousarray(row), handicap) for row in np.hstack(keys)]


class _Compiled(torch.autograd.Function):
    """Reads each key where it lies. Copying them would take longer than the arithmetic."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, bounds: Indices, keys: Indices, handicaps: Tensor) -> Tensor:
        attended = qkv.new_zeros(qkv[:, 0].shape)
        weights = -handicaps  # the kernel adds the scores, and turns the sums into weights
        _forward(qkv.detach().numpy(), bounds, keys, weights.numpy(), attended.numpy())
        ctx.pairs = bounds, keys
        ctx.save_for_backward(qkv, weights, attended)
        return attended

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        qkv, weights, attended = (saved.detach().numpy() for saved in ctx.saved_tensors)
        gradient = torch.zeros(qkv.shape, dtype=torch.float32)
        bounds, keys = ctx.pairs
        upstream = upstream.contiguous()
        _backward(qkv, bounds, keys, weights, attended, upstream.numpy(), gradient.numpy())
        return gradient, None, None, None


_kernel = compiled(fastmath={"reassoc", "contract", "nsz"})


@_kernel
def _forward(qkv: Floats, bounds: Indices, keys: Indices, weights: Floats, out: Floats) -> None:
    tokens, _, heads, width = qkv.shape
    scale = np.float32(width**-0.5)
    for head in range(heads):  # outermost, so that one head's keys stay in the cache
        for token in range(tokens):
            first, stop = bounds[token], bounds[token + 1]
            top, total = np.float32(-np.inf), np.float32(0)
            for pair in range(first, stop):
                key, score = keys[pair], np.float32(0)
                for i in range(width):
                    score += qkv[token, 0, head, i] * qkv[key, 1, head, i]
                weights[pair, head] += score * scale
                top = max(top, weights[pair, head])
            for pair in range(first, stop):
                weights[pair, head] = np.exp(weights[pair, head] - top)
                total += weights[pair, head]
            for pair in range(first, stop):
                key, weight = keys[pair], weights[pair, head] / total
                weights[pair, head] = weight
                for i in range(width):
                    out[token, head, i] += weight * qkv[key, 2, head, i]


@_kernel
def _backward(
    qkv: Floats,
    bounds: Indices,
    keys: Indices,
    weights: Floats,
    out: Floats,
    upstream: Floats,
    gradient: Floats,
) -> None:
    tokens, _, heads, width = qkv.shape
    scale = np.float32(width**-0.5)
    for head in range(heads):
        for token in range(tokens):
            mean = np.float32(0)
            for i in range(width):
                mean += upstream[token, head, i] * out[token, head, i]
            for pair in range(bounds[token], bounds[token + 1]):
                key, weight, by_weight = keys[pair], weights[pair, head], np.float32(0)
                for i in range(width):
                    by_weight += upstream[token, head, i] * qkv[key, 2, head, i]
                by_score = weight * (by_weight - mean) * scale
                # One loop for each sum, since a token may be its own key.
                for i in range(width):
                    gradient[token, 0, head, i] += by_score * qkv[key, 1, head, i]
                for i in range(width):
                    gradient[key, 1, head, i] += by_score * qkv[token, 0, head, i]
                for i in range(width):
                    gradient[key, 2, head, i] += weight * upstream[token, head, i]
