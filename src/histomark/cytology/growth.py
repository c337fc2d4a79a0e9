"""Grow each cell from its nucleus, until it meets a membrane, another cell or a distance limit."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from histomark.arrays import Mask, Pixels
from histomark.cytology.finder import TUMOUR, Labels
from histomark.cytology.stains import Field, Stain, Stains, blur, unmix_all
from histomark.runtime.compiled import compiled

TUMOUR_REACH_UM, OTHER_REACH_UM = 4.0, 2.0
"""How far beyond its nucleus a cell extends where no membrane shows its edge."""
SEARCH_UM = 8.0
"""How far beyond its nucleus a tumour cell's membrane is looked for."""

_STRAIGHT, _DIAGONAL = 5, 7  # the length of a step, in fifths of a pixel
_WALL_COST = 2  # slower on a wall, so that a cell does not creep along its neighbours' membranes
_UNREACHED = 30_000
_BLOCK_PX = 256


def grow_cells(
    pixels: Pixels,
    nuclei: Labels,
    classes: NDArray[np.uint8],
    stain: Stain,
    stains: Stains,
    mpp: float,
) -> Labels:
    """Cell labels from nucleus labels. A cell climbs a wall of DAB, and never descends it."""
    tumour = np.concatenate([[False], classes == TUMOUR])
    step = _STRAIGHT / mpp
    reach = np.where(tumour, TUMOUR_REACH_UM, OTHER_REACH_UM) * step
    if stain == "he":
        flat = np.zeros(nuclei.shape, np.float32)
        return _tidy(_spread(nuclei, flat, flat > 0, reach.astype(np.int64))[0], nuclei)
    dab = blur(unmix_all(pixels, stains, mpp)[1], 0.5 / mpp)
    on_wall = dab - np.float32(1.05) * blur(dab, 2 / mpp) > 1
    search = np.where(tumour, SEARCH_UM * step, reach).astype(np.int64)
    cells, distance = _spread(nuclei, dab, on_wall, search)
    _draw_back(cells, distance, on_wall, reach, search.max())
    return _tidy(cells, nuclei)


def _spread(
    nuclei: Labels, dab: Field, on_wall: Mask, limits: NDArray[np.int64]
) -> tuple[Labels, NDArray[np.int16]]:
    """Each pixel's label, and its distance from that nucleus.

    The search sweeps its picture once for each distance, so it runs on blocks that fit the
    processor's cache. No path is longer than a block's margin, which keeps the result exact.
    """
    cells, distance = np.empty_like(nuclei), np.empty(nuclei.shape, np.int16)
    margin = limits.max() // _STRAIGHT
    for y, x in product(*(range(0, size, _BLOCK_PX) for size in nuclei.shape)):
        top, left = min(y, margin), min(x, margin)
        box = np.s_[y - top : y + _BLOCK_PX + margin, x - left : x + _BLOCK_PX + margin]
        found = _shortest_paths(nuclei[box].copy(), dab[box].copy(), on_wall[box].copy(), limits)
        block = np.s_[y : y + _BLOCK_PX, x : x + _BLOCK_PX]
        core = np.s_[top : top + _BLOCK_PX, left : left + _BLOCK_PX]
        cells[block], distance[block] = found[0][core], found[1][core]
    return cells, distance


@compiled()
def _shortest_paths(
    nuclei: Labels, dab: Field, on_wall: Mask, limits: NDArray[np.int64]
) -> tuple[Labels, NDArray[np.int16]]:
    """Dial's algorithm, from all the nuclei at once."""
    height, width = nuclei.shape
    cells = nuclei.copy()
    distance = np.full((height, width), _UNREACHED, np.int16)
    slots = _DIAGONAL * _WALL_COST + 1
    queues, sizes = np.empty((slots, height * width), np.int32), np.zeros(slots, np.int64)
    for y in range(height):
        for x in range(width):
            if nuclei[y, x]:
                distance[y, x] = 0
                queues[0, sizes[0]] = y << 16 | x
                sizes[0] += 1
    for now in range(limits.max()):
        slot = now % slots
        for at in range(sizes[slot]):
            y0, x0 = queues[slot, at] >> 16, queues[slot, at] & 0xFFFF
            if distance[y0, x0] != now:
                continue
            label, wall = cells[y0, x0], on_wall[y0, x0]
            for y in range(max(y0 - 1, 0), min(y0 + 2, height)):
                for x in range(max(x0 - 1, 0), min(x0 + 2, width)):
                    if distance[y, x] <= now:
                        continue
                    step = _STRAIGHT if y == y0 or x == x0 else _DIAGONAL
                    then = now + (step * _WALL_COST if wall else step)
                    if then >= distance[y, x] or then > limits[label]:
                        continue
                    if not (wall and dab[y, x] < dab[y0, x0]):
                        distance[y, x], cells[y, x] = then, label
                        queues[then % slots, sizes[then % slots]] = y << 16 | x
                        sizes[then % slots] += 1
        sizes[slot] = 0
    return cells, distance


@compiled()
def _draw_back(
    cells: Labels,
    distance: NDArray[np.int16],
    on_wall: Mask,
    reach: NDArray[np.float64],
    distance_limit: int,
) -> None:
    """Where a cell met no wall, keep it as far out as its walls are, or else within `reach`."""
    edges, hits = np.zeros(len(reach)), np.zeros((len(reach), distance_limit + 1), np.int32)
    for y in range(1, cells.shape[0] - 1):
        for x in range(1, cells.shape[1] - 1):
            label = cells[y, x]
            if label and _on_edge(cells, y, x):
                edges[label] += 1
                hits[label, distance[y, x]] += on_wall[y, x]
    limits = reach.copy()
    for label in range(1, len(reach)):
        nearer = hits[label].cumsum()
        if nearer[-1] > 0.7 * edges[label]:
            limits[label] = np.inf
        elif nearer[-1] > 0.25 * edges[label]:
            limits[label] = max(np.searchsorted(nearer, nearer[-1] / 2), reach[label] / 2)
    for y in range(cells.shape[0]):
        for x in range(cells.shape[1]):
            if distance[y, x] > limits[cells[y, x]]:
                cells[y, x] = 0


@compiled(inline="always")
def _on_edge(cells: Labels, y: int, x: int) -> bool:
    label = cells[y, x]
    sideways = (cells[y, x - 1] != label) | (cells[y, x + 1] != label)
    return sideways | (cells[y - 1, x] != label) | (cells[y + 1, x] != label)


@compiled()
def _tidy(cells: Labels, nuclei: Labels) -> Labels:
    """Give each edge pixel the label of most of its 5 x 5 square, which removes spurs and slits."""
    tidy = cells.copy()
    for y in range(2, cells.shape[0] - 2):
        for x in range(2, cells.shape[1] - 2):
            if nuclei[y, x] or not _on_edge(cells, y, x):
                continue
            best, most, tried = cells[y, x], 0, -1
            for dy, dx in ((0, 0), (-1, 0), (0, -1), (0, 1), (1, 0)):
                label, votes = cells[y + dy, x + dx], 0
                if label == tried or (most and label == best):
                    continue
                for v in range(y - 2, y + 3):
                    for u in range(x - 2, x + 3):
                        votes += cells[v, u] == label
                tried = label
                if votes > most:
                    best, most = label, votes
                if most > 12:
                    break
            tidy[y, x] = best
    return tidy
