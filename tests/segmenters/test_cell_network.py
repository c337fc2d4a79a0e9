"""The cell network's shortcuts, and what its training pictures can and cannot teach."""

import numpy as np
import pytest
import torch

from histomark.cytology.finder import CLASSES, LYMPHOCYTE, TUMOUR
from histomark.cytology.stains import HAEMATOXYLIN
from histomark.segmenters.cell_network.examples import Examples
from histomark.segmenters.cell_network.lessons import UNKNOWN, Lesson
from histomark.segmenters.cell_network.network import CellNetwork, Posteriors
from histomark.segmenters.cell_network.restaining import Crop, restained

WHITE = (240.0, 240.0, 240.0)


def lattice(spacing, radius, side=160):
    """Round nuclei on a square lattice: each pixel's cell, the nuclei, and their centres."""
    y, x = np.indices((side, side))
    nearest = 1 + y // spacing * (side // spacing) + x // spacing
    nuclei = np.hypot(x % spacing + 0.5 - spacing / 2, y % spacing + 0.5 - spacing / 2) < radius
    return (
        nearest,
        nuclei,
        np.mgrid[spacing / 2 : side : spacing, spacing / 2 : side : spacing].reshape(2, -1).T,
    )


def painted(nuclei):
    return (np.array(WHITE) * 10 ** (-(0.08 + 0.5 * nuclei[..., None]) * HAEMATOXYLIN)).astype(
        np.uint8
    )


def test_inference_gives_the_maps_that_training_sees():
    torch.manual_seed(0)
    network, pictures = CellNetwork().eval(), torch.randn(2, 48, 80, 3)
    with torch.no_grad():
        quick = network(pictures)
    torch.testing.assert_close(quick, network(pictures))


@pytest.mark.parametrize("pattern", ["nuclei", "membranes", "rims"])
def test_tumour_cells_get_no_more_drawn_dab_than_their_neighbours(pattern):
    nearest, nuclei, _ = lattice(20, 6)
    tumour = (nearest + (nearest - 1) // 8) % 2 == 0
    density = ((8 + 50 * nuclei[..., None]) * HAEMATOXYLIN).astype(np.float32)
    crop, rng = Crop(density, "he", nearest, nuclei, tumour), np.random.default_rng(0)
    added = sum(np.subtract(*restained(crop, pattern, rng)[::-1])[..., 2] for _ in range(40))
    assert added[~tumour].mean() > 40
    assert added[tumour].mean() < 1.1 * added[~tumour].mean()


def test_a_grafted_cell_keeps_its_own_class_and_a_centre():
    lessons = []
    for kind, spacing, radius in ((TUMOUR, 40, 9), (LYMPHOCYTE, 16, 4)):
        _, nuclei, centres = lattice(spacing, radius)
        classes, marked = np.full(len(centres), kind), np.ones(nuclei.shape, bool)
        lessons.append(Lesson(painted(nuclei), WHITE, "he", centres, classes, marked, None, nuclei))
    examples, rng, mixed = Examples(lessons, np.ones(2), 1), np.random.default_rng(0), 0
    for _ in range(40):
        _, (heat, _, allowed, *_) = examples.draw(rng, twin=False)
        assert set(allowed[heat > 0.8]) <= {2**TUMOUR, 2**LYMPHOCYTE}
        mixed += len(set(allowed[heat > 0.8])) == 2
    assert 4 <= mixed <= 30


def test_a_models_centre_on_bare_stroma_is_not_taught():
    _, nuclei, centres = lattice(40, 6)
    nuclei[:, 80:] = False
    peaks = np.zeros((80, 80), np.float32)
    for x, y in (centres / 2).astype(int):
        peaks[y - 2 : y + 2, x - 2 : x + 2] = 1
    tumour = np.broadcast_to(np.float32([0.1, 0.7, 0.2]), (40, 40, len(CLASSES))).copy()
    seen = Posteriors(nuclei.astype(np.float32), peaks, tumour, tumour[..., 0])
    stroma, none = np.zeros(nuclei.shape, int), (np.empty((0, 2)), np.full(0, UNKNOWN))
    lesson = Lesson(painted(nuclei), WHITE, "ihc", *none, stroma == 0, stroma, trust=0).completed(
        seen
    )
    assert len(lesson.centres) == 8
    assert lesson.centres[:, 0].max() < 80
    assert set(lesson.classes) == {LYMPHOCYTE}
