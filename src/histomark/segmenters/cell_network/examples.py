"""Cut training examples from lessons: turned, restained, and with cells from other places."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from histomark.arrays import Floats, Ints, Mask
from histomark.cytology.finder import LYMPHOCYTE, OTHER, TUMOUR
from histomark.cytology.stains import EOSIN, HAEMATOXYLIN, Stain, blur, optical_density
from histomark.segmenters.cell_network.lessons import Lesson
from histomark.segmenters.cell_network.network import network_input
from histomark.segmenters.cell_network.restaining import (
    Crop,
    Pattern,
    photographed,
    recoloured,
    restained,
)
from histomark.slides.masks import grown

CROP_PX = 144
_CENTRE_SIGMA_UM = 1.8
_PATTERNS: dict[Pattern, float] = {"nuclei": 0.42, "membranes": 0.28, "rims": 0.3}
_TUMOUR_PRIOR = 1.7
"""A field that is scored for Ki-67, ER or PR holds more tumour than the H&E fields do."""
_ZOOMS = {"nuclei": (-0.25, 0.4), "membranes": (-0.1, 0.25), "rims": (0.0, 0.45)}
"""The log of how much larger than on H&E a restained nucleus is shown."""


@dataclass(frozen=True)
class _Cut:
    """A square of `Lesson.planes`, with densities in place of colours."""

    stain: Stain
    density: Floats
    away: Ints
    nearest: Ints
    codes: Ints

    @property
    def nuclei(self) -> Mask:
        return self.codes >> 7 & 1 == 1

    def of_class(self, kind: int) -> Mask:
        return self.codes & 7 == 2**kind


class Examples:
    """Draws lessons by `shares`, and restains `restain` of the crops."""

    def __init__(self, lessons: Sequence[Lesson], shares: Floats, restain: float) -> None:
        self.lessons, self.shares, self.restain = lessons, shares / shares.sum(), restain
        rich = np.array(
            [
                [(each.classes == kind).sum() / len(each.places) for each in lessons]
                for kind in range(3)
            ]
        )
        self.ihc = self.shares * [each.stain == "ihc" for each in lessons]
        self.richest = self.shares * rich
        self.donors = self.richest * [each.stain == "he" and each.trust == 1 for each in lessons]

    def draw(self, rng: np.random.Generator, *, twin: bool) -> tuple[list[Floats], Floats]:
        """A picture, its twin in other colours or without DAB if one is wanted, and its targets."""
        lesson, prior = (
            self._lesson(self.ihc if twin and rng.random() < 0.35 else self.shares, rng),
            1.0,
        )
        if self.restain and (twin or rng.random() < self.restain):
            pattern = [*_PATTERNS][rng.choice(len(_PATTERNS), p=[*_PATTERNS.values()])]
            lesson, cut, views = self._restained(lesson, pattern, rng, twin)
            prior = _TUMOUR_PRIOR if pattern == "nuclei" and lesson.stain == "he" else 1.0
        elif lesson.stain == "ihc" and rng.random() < 2 * self.restain:
            # Real HER2 lies on tumour alone, and would teach that brown means tumour.
            lesson, cut, views = self._restained(lesson, "membranes", rng, twin)
        else:
            cut = _cut(lesson, rng, rng.normal(-0.02, 0.13), round_cell=rng.random() < 0.4)
            views = [recoloured(cut.density, cut.stain, rng) for _ in range(1 + twin)]
        camera = rng.integers(2**32)
        shots = (photographed(view, np.random.default_rng(camera)) for view in views)
        pictures = [network_input(pixels, tuple(white)) for pixels, white in shots]

        heat, codes = np.exp(-0.5 * (cut.away / (12 * _CENTRE_SIGMA_UM)) ** 2), cut.codes
        sure = (codes >> 8 & 1) * np.maximum(lesson.trust, heat > 0.3)
        outline = np.full(heat.shape, 1.0 if lesson.outlined else 0.3)
        targets = [
            heat,
            sure,
            codes & 7,
            codes >> 3 & 3,
            codes >> 5 & 3,
            outline,
            np.full(heat.shape, prior),
        ]
        return pictures, np.stack(targets).astype(np.float32)

    def _restained(
        self, lesson: Lesson, pattern: Pattern, rng: np.random.Generator, twin: bool
    ) -> tuple[Lesson, _Cut, list[Floats]]:
        # Ki-67 is read in tumour, and CD3 among lymphocytes.
        usual = {"nuclei": TUMOUR, "rims": LYMPHOCYTE}.get(pattern) if rng.random() < 0.45 else None
        lesson = lesson if usual is None else self._lesson(self.richest[usual], rng)
        larger = rng.normal(-0.02, 0.1) + rng.uniform(*_ZOOMS[pattern])
        cut = _cut(
            lesson,
            rng,
            larger - 0.12 * (lesson.stain == "ihc"),
            usual,
            round_cell=usual is not None,
        )
        if rng.random() < (0.8 if pattern == "rims" else 0.35):
            odds = {"rims": (0, 0, 1), "nuclei": (0.1, 0.7, 0.2), "membranes": (0.25, 0.25, 0.5)}
            kind = (OTHER, TUMOUR, LYMPHOCYTE)[rng.choice(3, p=odds[pattern])]
            if self.donors[kind].any():
                guest = _cut(
                    self._lesson(self.donors[kind], rng), rng, larger, kind, round_cell=True
                )
                cut = _grafted(cut, guest, kind, rng)
        crop = Crop(cut.density, cut.stain, cut.nearest, cut.nuclei, cut.of_class(TUMOUR))
        flat = lesson.stain == "he" and lesson.nuclei is not None and rng.random() < 0.1
        plain, stained = restained(crop, pattern, rng, flat=flat)
        return (
            lesson,
            cut,
            [stained, plain] if twin else [stained if rng.random() < 0.85 else plain],
        )

    def _lesson(self, weights: Floats, rng: np.random.Generator) -> Lesson:
        weights = weights if weights.any() else self.shares
        return self.lessons[rng.choice(len(weights), p=weights / weights.sum())]


def _cut(
    lesson: Lesson,
    rng: np.random.Generator,
    larger: float,
    kind: int | None = None,
    *,
    round_cell: bool,
) -> _Cut:
    """A turned square, enlarged by exp(`larger`): anywhere, or near a cell of the class `kind`."""
    cells = lesson.centres[lesson.classes >= 0 if kind is None else lesson.classes == kind]
    middle = (
        rng.choice(cells) + rng.normal(0, 16, 2)
        if round_cell and len(cells)
        else rng.choice(lesson.places)
    )
    angle, zoom = rng.uniform(0, 2 * math.pi), math.exp(-larger)
    cos, sin = zoom * math.cos(angle), zoom * math.sin(angle)
    stretch = math.exp(rng.normal(0, 0.06)), rng.choice([-1, 1])
    turn = np.array([[cos, -sin], [sin, cos]]) * stretch
    matrix = np.column_stack([turn, middle - turn @ (CROP_PX / 2, CROP_PX / 2)])
    smooth, exact = (
        cv2.warpAffine(
            planes, matrix, (CROP_PX, CROP_PX), None, how | cv2.WARP_INVERSE_MAP, cv2.BORDER_REFLECT
        )
        for planes, how in zip(lesson.planes, (cv2.INTER_LINEAR, cv2.INTER_NEAREST), strict=True)
    )
    density = optical_density(np.ascontiguousarray(smooth[..., :3]), lesson.white)
    return _Cut(lesson.stain, density, smooth[..., 3], *np.moveaxis(exact.astype(np.int64), 2, 0))


def _grafted(host: _Cut, guest: _Cut, kind: int, rng: np.random.Generator) -> _Cut:
    """With some of an H&E guest's nuclei of one class, so that context alone classes no cell."""
    body, count = guest.nuclei & guest.of_class(kind) & (guest.nearest > 0), guest.nearest.max() + 1
    if not body.any() or not host.nuclei.any():
        return host
    cells = guest.nearest[body]
    clash = np.bincount(cells, host.nuclei[body], count) / np.bincount(cells, None, count).clip(1)
    own = ((clash < 0.06) & (rng.random(count) < rng.uniform(0.4, 1.3)))[guest.nearest]
    if not (body := body & own & ~host.nuclei).any():
        return host
    blue = guest.density @ np.linalg.pinv([HAEMATOXYLIN, EOSIN])[:, 0]
    level = np.median(host.density[host.nuclei][:, 0]) / HAEMATOXYLIN[0]
    darker = rng.uniform(0.9, 1.6) if kind == LYMPHOCYTE else rng.uniform(0.75, 1.25)
    nucleus = (blue * darker * max(level, 8) / max(np.median(blue[body]), 8))[
        ..., None
    ] * HAEMATOXYLIN
    cover = blur((grown(body, 1) & ~host.nuclei).astype(np.float32), 0.7)[..., None]
    taken = (
        body | own & grown(body, 8) & guest.of_class(kind) & (guest.away < host.away) & ~host.nuclei
    )
    unknown_epithelium = guest.codes & ~(3 << 3) | 2 << 3
    return replace(
        host,
        density=(host.density + cover * (nucleus - host.density)).astype(np.float32),
        away=np.where(taken, guest.away, host.away),
        nearest=np.where(taken, guest.nearest + host.nearest.max(), host.nearest),
        codes=np.where(taken, unknown_epithelium, host.codes),
    )
