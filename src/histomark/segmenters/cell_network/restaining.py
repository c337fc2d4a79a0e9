"""Show annotated tissue as another stain would: its nuclei kept, and DAB drawn on any cell.

A tumour cell is never more likely to get DAB than its neighbours, so the network cannot learn that
brown means tumour.
Densities are those of `cytology.stains`, and lengths are in pixels of 0.5 µm.
"""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from histomark.arrays import Floats, Ints, Mask, Pixels
from histomark.cytology.stains import DAB, EOSIN, HAEMATOXYLIN, Stain

Pattern = Literal["nuclei", "membranes", "rims"]

_COUNTERSTAINS = np.array([HAEMATOXYLIN, (0.86, 0.49, 0.12), (0.66, 0.62, 0.42)])
_STRENGTHS = {"nuclei": (6, 60), "membranes": (9, 75), "rims": (22, 80)}
_BROWNS = np.array([DAB, (0.27, 0.5, 0.82), (0.46, 0.6, 0.66), (0.3, 0.64, 0.71)])


@dataclass(frozen=True)
class Crop:
    """RGB densities, the cell that each pixel is nearest to (from 1), and two masks."""

    density: Floats
    stain: Stain
    nearest: Ints
    nuclei: Mask
    tumour: Mask


def restained(
    crop: Crop, pattern: Pattern, rng: np.random.Generator, *, flat: bool = False
) -> tuple[Floats, Floats]:
    """The crop's RGB densities as an IHC slide's, without drawn DAB and with it.

    With `flat`, nuclei keep their shape and darkness and lose their texture.
    """
    vectors = np.array([HAEMATOXYLIN, EOSIN if crop.stain == "he" else DAB], np.float32)
    blue, second = cv2.split(cv2.transform(crop.density, np.linalg.pinv(vectors).T))
    second = second.clip(0)
    grey = crop.density.mean(2) - (blue * vectors[0].mean() + second * vectors[1].mean())
    level = max(float(np.quantile(blue[crop.nuclei], 0.6)), 6) if crop.nuclei.any() else 40.0
    shade = blue.clip(0) / level
    if flat:
        cells = np.maximum(np.bincount(crop.nearest.ravel(), crop.nuclei.ravel()), 1)
        means = np.bincount(crop.nearest.ravel(), (shade * crop.nuclei).ravel()) / cells
        inside = _blur(_blur(crop.nuclei, 1.2) > 0.5, rng.uniform(0.3, 0.8))
        shade = np.maximum(inside * means[crop.nearest], rng.uniform(0.08, 0.2)).astype(np.float32)
        shade *= 1 + rng.uniform(0, 0.12) * rng.standard_normal(shade.shape, np.float32)
    elif crop.stain == "he":
        # With no eosin, cytoplasm and fibres still take up some haematoxylin.
        shade = shade ** rng.uniform(0.6, 1.4) + rng.uniform(0, 0.35) * second / max(
            second.mean(), 12
        )
    if not flat and rng.random() < (0.15 if pattern == "membranes" else 0.6):
        # Some laboratories' counterstain shows little but the nuclei, and some scanners smooth it.
        around = _blur(crop.nuclei, 1.5)
        shade *= around + (1 - around) * rng.uniform(0.1, 0.7)
        shade = cv2.medianBlur(shade.astype(np.float32), 3) if rng.random() < 0.5 else shade
    least, most = _STRENGTHS[pattern]
    strength = (
        _between(rng, least, most)
        if crop.stain == "he"
        else max(level * _between(rng, 0.5, 2), least + 3)
    )
    own = crop.stain == "ihc" and not flat and rng.random() < 0.5
    brown = second * (rng.uniform(0.4, 1.4) * own)
    if rng.random() < 0.3:
        # Background DAB follows fibres and cytoplasm, in patches, and is not a sign of cells.
        tissue = second / max(second.mean(), 12) if crop.stain == "he" else shade.clip(0, 0.5) * 3
        patches = np.exp(rng.uniform(0, 0.7) * _noise(shade.shape, rng.uniform(3, 14), rng))
        brown += (
            _between(rng, 3, 36)
            * tissue.clip(0, 2) ** rng.uniform(0.5, 1.7)
            * patches
            * (1 - _blur(crop.nuclei, 1))
        )
    counterstain, chromogen = _colour(_COUNTERSTAINS, rng), _colour(_BROWNS, rng)
    rest = (grey * (crop.stain == "ihc" and not flat) * rng.uniform(0, 1.2))[..., None]
    plain = (strength * shade)[..., None] * counterstain + brown[..., None] * chromogen + rest

    draw = {"nuclei": _nuclear, "membranes": _membranous, "rims": _rims}[pattern]
    if pattern == "membranes" and rng.random() < 0.16:
        return plain, plain + _carbon(crop, rng)
    dab, kept = draw(crop, shade, rng)
    dab += rng.uniform(0, 8) * (rng.random() < 0.4) * shade.clip(0, 1)
    stained = plain - (strength * shade * (1 - kept))[..., None] * counterstain
    return plain, stained + dab[..., None] * chromogen + (dab - 90).clip(0)[..., None] * 0.25


def photographed(density: Floats, rng: np.random.Generator) -> tuple[Pixels, Floats]:
    """RGB densities as some scanner would show them, and a slightly wrong white point."""
    mixing = np.eye(3) + rng.normal(0, 0.035, (3, 3))
    density = cv2.transform(density.astype(np.float32), mixing)
    if rng.random() < 0.07:
        density += _pigment(density.shape[:2], rng)
    glass = (rng.uniform(205, 250) + rng.normal(0, 4, 3)).clip(max=255).astype(np.float32)
    light = glass * np.exp(density * np.float32(-np.log(10) / 100))
    if (focus := rng.random()) < 0.35:
        light = _blur(light, rng.uniform(0.4, 1.3))
    elif focus < 0.5:
        light += rng.uniform(0, 1) * (light - _blur(light, 1))
    light += rng.uniform(0, 2.5) * rng.standard_normal((*light.shape[:2], 1), np.float32)
    pixels = light.clip(0, 255).round().astype(np.uint8)
    if rng.random() < 0.3:
        packed = cv2.imencode(
            ".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(60, 96))]
        )[1]
        pixels = np.ascontiguousarray(np.asarray(cv2.imdecode(packed, cv2.IMREAD_COLOR))[..., ::-1])
    return pixels, glass * (rng.normal(1, 0.02) + rng.normal(0, 0.008, 3))


def recoloured(density: Floats, stain: Stain, rng: np.random.Generator) -> Floats:
    """RGB densities in their own stain, as another laboratory might do it."""
    vectors = np.array([HAEMATOXYLIN, EOSIN if stain == "he" else DAB])
    changes = (
        np.exp(rng.normal(0, 0.25, (2, 1))) * (vectors + rng.normal(0, 0.05, (2, 3))) - vectors
    )
    mixing = np.exp(rng.uniform(-0.5, 0.25)) * (np.eye(3) + np.linalg.pinv(vectors) @ changes)
    return cv2.transform(density, mixing.T)


def _nuclear(crop: Crop, shade: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Ki-67, ER or PR: from a few grains to solid black, with ragged edges."""
    grain = _noise(shade.shape, rng.uniform(0.5, 1.4), rng)
    edge = _blur(crop.nuclei, 1.3) + rng.uniform(0, 0.1) * grain
    inside = _blur(edge > rng.uniform(0.2, 0.55), rng.uniform(0.4, 0.8))
    top, each = _between(rng, 50, 420), (1.3 * _per_cell(crop, rng)).clip(max=1)
    level = _chosen(crop, rng.uniform(0.08, 0.95), rng) * top * each ** rng.uniform(0.3, 2.2)
    chromatin = rng.uniform(0.2, 0.7)
    texture = 1 + chromatin * (shade.clip(0, 1.5) - 1)
    dab = inside * _blur(level, 0.5) * texture * np.exp(rng.uniform(0.05, 0.5) * grain)
    halo = rng.uniform(0, 0.12) * _blur(dab, 2.5)
    return dab + halo, 1 - rng.uniform(0, 0.9) * inside * (level > 0)


def _membranous(crop: Crop, shade: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """HER2: walls between cells and round free edges, whole or broken, over brown cytoplasm."""
    away = _from_nuclei(crop) + rng.uniform(0, 1) * _noise(shade.shape, 3, rng)
    positive = _chosen(crop, min(1, rng.uniform(0.3, 1.6)), rng)
    cells = (crop.nearest * ((away < rng.uniform(3, 13)) & positive)).astype(np.uint16)
    walls = cv2.morphologyEx(cells, cv2.MORPH_GRADIENT, np.ones((2, 2))) > 0
    width, level = rng.uniform(0.5, 1.5), _between(rng, 8, 280)
    broken = (1 + rng.uniform(0.1, 0.9) * _noise(shade.shape, rng.uniform(1, 5), rng)).clip(0)
    ring = _blur(walls, width) * max(1, 2 * width) * broken
    cytoplasm = _blur((cells > 0) & ~crop.nuclei, 0.8) * rng.uniform(0, 0.8) ** 2
    cytoplasm *= np.exp(0.25 * _noise(shade.shape, 1, rng))
    paler = rng.uniform(0, 0.9) * min(1, level / 90)
    return level * (ring + cytoplasm), 1 - paler * _blur(cells > 0, 1)


def _rims(crop: Crop, shade: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """CD3 or CD8: a dark, ragged rim, over the nucleus too. Tumour cells seldom get one."""
    away = _from_nuclei(crop) + rng.uniform(0, 1.1) * _noise(shade.shape, rng.uniform(2, 4), rng)
    share = rng.uniform(0.2, 1.2) * np.where(crop.tumour, 0.04, 1)
    reach = rng.uniform(1.5, 5) * (0.6 + 0.8 * _per_cell(crop, rng))
    body = (away < reach) & (_per_cell(crop, rng) < share) & (crop.nearest > 0)
    hollow = rng.uniform(0.25, 0.85) * (0.4 + 0.6 * _per_cell(crop, rng))
    inner = crop.nuclei if rng.random() < 0.4 else away < np.maximum(reach - 2.5, 0.1)
    rim = _blur(body * (1 - hollow * _blur(inner, 1)), rng.uniform(0.5, 1))
    specks = (_noise(shade.shape, 0.9, rng) + 0.3).clip(0)
    rim += rng.uniform(0, 0.85) ** 2 * _blur(body, 5) * ~body * specks
    grain = rng.uniform(0.08, 0.4) * _noise(shade.shape, rng.uniform(0.8, 2.2), rng)
    dab = _between(rng, 55, 170) * _blur(0.55 + 0.6 * _per_cell(crop, rng), 1) * rim * np.exp(grain)
    return dab, 1 + rng.uniform(-0.7, 0.3) * _blur(body, 1)


def _carbon(crop: Crop, rng: np.random.Generator) -> Floats:
    """Solid black grains that crowd the cytoplasm of some cells."""
    away, radius = _from_nuclei(crop), rng.uniform(1, 2.6)
    laden = _chosen(crop, rng.uniform(0.2, 1), rng) & (away > 0) & (away < rng.uniform(5, 14))
    seeds = laden & (rng.random(away.shape) < rng.uniform(0.04, 0.25) / radius**2)
    grains = cv2.distanceTransform((~seeds).view(np.uint8), cv2.DIST_L2, 3) <= radius
    warmth = rng.uniform(0, 0.15) * np.array([-1, 0, 1])
    return _blur(grains, 0.5)[..., None] * rng.uniform(60, 150) * (1 + warmth)


def _pigment(shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
    """Clusters of black or brown granules, which are not cells."""
    chance = rng.uniform(0.01, 0.08) * (_noise(shape, 6, rng) > rng.uniform(0.5, 2))
    granules = _blur(rng.random(shape) < chance, rng.uniform(0.5, 1.1)) * rng.uniform(200, 900)
    return granules[..., None] * _colour(np.array([(1, 1, 1), (0.9, 1, 1.1), DAB]), rng)


def _from_nuclei(crop: Crop) -> Floats:
    return cv2.distanceTransform((~crop.nuclei).view(np.uint8), cv2.DIST_L2, 3)


def _per_cell(crop: Crop, rng: np.random.Generator) -> Floats:
    return rng.random(crop.nearest.max() + 1, np.float32)[crop.nearest]


def _chosen(crop: Crop, share: float, rng: np.random.Generator) -> Mask:
    return (_per_cell(crop, rng) < share) & (crop.nearest > 0)


def _colour(known: Floats, rng: np.random.Generator) -> Floats:
    mixed = (rng.dirichlet(np.full(len(known), 0.6)) @ known + rng.normal(0, 0.02, 3)).clip(0.05)
    return (mixed / np.linalg.norm(mixed)).astype(np.float32)


def _noise(shape: tuple[int, ...], sigma: float, rng: np.random.Generator) -> Floats:
    smooth = _blur(rng.standard_normal(shape, np.float32), sigma)
    return smooth / smooth.std()


def _blur(image: Floats, sigma: float) -> Floats:
    return cv2.GaussianBlur(image.astype(np.float32, copy=False), (0, 0), sigma)


def _between(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())
