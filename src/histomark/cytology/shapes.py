"""Shape, mean intensity and outline of every label in an image, each in one compiled pass.

The measures are those of `skimage.measure.regionprops`, with Crofton's perimeter. Positions are
in the image's pixels, with a pixel's centre at a half. A label with no pixels measures NaN.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from histomark.arrays import Floats
from histomark.cytology.finder import Labels
from histomark.cytology.stains import Field
from histomark.runtime.compiled import compiled


@dataclass(frozen=True)
class Shapes:
    """One value, or one (x, y) row, for each of the labels 1 to n. Lengths are in pixels."""

    centres: Floats
    area: Floats
    perimeter: Floats
    major_axis: Floats
    minor_axis: Floats

    @property
    def eccentricity(self) -> Floats:
        """0 for a circle, and near 1 for a line."""
        return np.sqrt(1 - (np.maximum(self.minor_axis, 1e-12) / self.major_axis.clip(1e-12)) ** 2)

    @property
    def circularity(self) -> Floats:
        """4 pi area / perimeter squared: 1 for a circle."""
        return 4 * np.pi * self.area / self.perimeter**2


def measure_shapes(labels: Labels, count: int) -> Shapes:
    """Measure the labels 1 to `count`."""
    area, x, y, xx, yy, xy, straight, diagonal = _sums(labels, count)[1:].T
    area = np.where(area > 0, area, np.nan)
    x, y = x / area, y / area
    xx, yy, xy = xx / area - x * x, yy / area - y * y, xy / area - x * y
    mean, spread = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
    return Shapes(
        centres=np.column_stack([x, y]) + 0.5,
        area=area,
        perimeter=np.pi / 4 * (straight + diagonal / np.sqrt(2)) + 0 * area,
        major_axis=4 * np.sqrt((mean + spread).clip(0)),
        minor_axis=4 * np.sqrt((mean - spread).clip(0)),
    )


@compiled()
def _sums(labels: Labels, count: int) -> Floats:
    """Moments, and how often lines in four directions enter each label."""
    sums = np.zeros((count + 1, 8))
    height, width = labels.shape
    for y in range(height):
        for x in range(width):
            label = labels[y, x]
            if label == 0:
                continue
            sums[label, 0] += 1
            sums[label, 1] += x
            sums[label, 2] += y
            sums[label, 3] += x * x
            sums[label, 4] += y * y
            sums[label, 5] += x * y
            left, top, right = x == 0, y == 0, x == width - 1
            sums[label, 6] += int(left or labels[y, x - 1] != label) + int(
                top or labels[y - 1, x] != label
            )
            sums[label, 7] += int(left or top or labels[y - 1, x - 1] != label) + int(
                right or top or labels[y - 1, x + 1] != label
            )
    return sums


@compiled(error_model="numpy")
def label_means(labels: Labels, count: int, field: Field) -> tuple[Floats, Floats]:
    """The mean and the standard deviation of `field` in each label."""
    size, total, squares = np.zeros(count + 1), np.zeros(count + 1), np.zeros(count + 1)
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            label = labels[y, x]
            if label:
                value = np.float64(field[y, x])
                size[label] += 1
                total[label] += value
                squares[label] += value * value
    mean = total[1:] / size[1:]
    return mean, np.sqrt(np.abs(squares[1:] / size[1:] - mean * mean))


@compiled()
def bounding_boxes(labels: Labels, count: int) -> NDArray[np.int64]:
    """Left, top, right and bottom of each label, all inclusive. An absent one has right < left."""
    boxes = np.full((count, 4), -1)
    boxes[:, :2] = max(labels.shape)
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            label = labels[y, x]
            if label:
                i = label - 1
                boxes[i, 0], boxes[i, 1] = min(boxes[i, 0], x), min(boxes[i, 1], y)
                boxes[i, 2], boxes[i, 3] = max(boxes[i, 2], x), y
    return boxes


@compiled()
def convex_areas(labels: Labels, boxes: NDArray[np.int64]) -> Floats:
    """The pixels whose centres lie in the convex hull of each label's pixel edges."""
    areas = np.full(len(boxes), np.nan)
    for i in range(len(boxes)):
        left, top, right, bottom = boxes[i]
        if right < left:
            continue
        # How far the label reaches to the left and to the right, at every half row, in half pixels.
        reach = np.full((2, 2 * (bottom - top) + 3), -np.inf)
        for y in range(top, bottom + 1):
            first, last = left, right
            while first <= right and labels[y, first] != i + 1:
                first += 1
            if first > right:
                continue
            while labels[y, last] != i + 1:
                last -= 1
            for half in range(3):
                row = 2 * (y - top) + half
                reach[0, row] = max(reach[0, row], -2 * first + half % 2)
                reach[1, row] = max(reach[1, row], 2 * last + half % 2)
        sides = np.floor(_upper_hull(reach[0])[1::2] / 2 + 1e-9)
        areas[i] = (sides + np.floor(_upper_hull(reach[1])[1::2] / 2 + 1e-9) + 1).sum()
    return areas


@compiled()
def _upper_hull(values: Floats) -> Floats:
    """The least concave function that is nowhere below `values`, written over them."""
    corners, n = np.empty(len(values), np.int64), 0
    for c in range(len(values)):
        if values[c] == -np.inf:
            continue
        while n >= 2:
            a, b = corners[n - 2], corners[n - 1]
            if (values[b] - values[a]) * (c - a) > (values[c] - values[a]) * (b - a):
                break
            n -= 1
        corners[n] = c
        n += 1
    for k in range(n - 1):
        a, b = corners[k], corners[k + 1]
        for c in range(a + 1, b):
            values[c] = values[a] + (values[b] - values[a]) * (c - a) / (b - a)
    return values


@compiled()
def trace_outlines(labels: Labels, boxes: NDArray[np.int64], corners: int) -> Floats:
    """(n, corners, 2) points, evenly spaced round the outside of each label's longest piece."""
    outlines = np.full((len(boxes), corners, 2), np.nan)
    for i in range(len(boxes)):
        left, top, right, bottom = boxes[i]
        if right < left:
            continue
        path, longest = np.empty((4 * (right - left + 2) * (bottom - top + 2), 2)), 0
        for row in (top, (top + bottom) // 2):  # a stray pixel may lie above the body
            start = left
            while start <= right and labels[row, start] != i + 1:
                start += 1
            steps = _follow_edge(labels, start, row, path) if start <= right else 0
            if steps > longest:
                longest = steps
                for corner in range(corners):
                    step = corner * steps // corners
                    outlines[i, corner, 0], outlines[i, corner, 1] = path[step, 0], path[step, 1]
    return outlines


@compiled()
def _follow_edge(labels: Labels, x0: int, y0: int, path: Floats) -> int:
    """Walk clockwise from a pixel's left edge, and note the middle of every edge passed."""
    label = labels[y0, x0]
    height, width = labels.shape
    x, y, out_x, out_y, steps = x0, y0, -1, 0, 0
    while steps == 0 or not (x == x0 and y == y0 and out_x == -1):
        path[steps, 0], path[steps, 1] = x + 0.5 + out_x / 2, y + 0.5 + out_y / 2
        steps += 1
        ahead_x, ahead_y = x - out_y, y + out_x
        turn_x, turn_y = ahead_x + out_x, ahead_y + out_y
        if not (0 <= ahead_x < width and 0 <= ahead_y < height) or (
            labels[ahead_y, ahead_x] != label
        ):
            out_x, out_y = -out_y, out_x
        elif 0 <= turn_x < width and 0 <= turn_y < height and labels[turn_y, turn_x] == label:
            x, y, out_x, out_y = turn_x, turn_y, out_y, -out_x
        else:
            x, y = ahead_x, ahead_y
    return steps
