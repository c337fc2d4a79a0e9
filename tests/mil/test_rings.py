import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import chisquare

from histomark.mil.sparse_attention import NONE, draw_keys, growing_radii


def scattered(tiles):
    """Tiles of a long, narrow grid, where many distances tie."""
    cells = np.random.default_rng(tiles).choice(2400, tiles, replace=False)
    return np.stack([cells % 120, cells // 120], 1).astype(np.float32)


def ring_of(positions, rings, ring_width):
    """Each pair's ring by brute force, with -1 for a tile and itself."""
    distances = cdist(positions, positions)
    np.fill_diagonal(distances, -1)
    if ring_width:
        ring = np.ceil(distances / ring_width).astype(int) - 1
    else:
        ranks = distances.argsort(1, kind="stable").argsort(1) - 1
        ring = ranks * rings // max(1, len(positions) - 1)
    np.fill_diagonal(ring, -1)
    return ring


@pytest.mark.parametrize("tiles", [1, 2, 7, 18, 300])
@pytest.mark.parametrize(("rings", "ring_width"), [(4, None), (3, None), (1, None), (4, 5.0)])
def test_each_rings_keys_lie_in_that_ring(tiles, rings, ring_width):
    positions = scattered(tiles)
    radii = ring_width * np.arange(1, rings + 1) if ring_width else ()
    keys = draw_keys(positions, rings, 4, 2, np.random.default_rng(0), radii)
    truth = ring_of(positions, rings, ring_width)
    for layer, tile, ring in np.ndindex(keys.shape[:3]):
        drawn = [key for key in keys[layer, tile, ring] if key != NONE]
        members = set(np.flatnonzero(truth[tile] == ring))
        assert set(drawn) <= members
        assert len(drawn) == len(set(drawn)) == min(4, len(members))


@pytest.mark.parametrize("pitch", [0.5, 40])
@pytest.mark.parametrize("side", [1, 3, 10, 40])
def test_growing_rings_reach_from_the_eight_neighbours_to_the_whole_bag(side, pitch):
    grid = np.array(list(np.ndindex(side, side)))
    radii = growing_radii(pitch * grid, 4, 4)
    keys = draw_keys(pitch * grid, 4, 4, 1, np.random.default_rng(0), radii)[0]
    tiles, rings, _ = np.nonzero(keys != NONE)
    distances = cdist(grid, grid)[tiles, keys[keys != NONE]]
    np.testing.assert_array_equal(np.searchsorted(radii, pitch * distances), rings)
    assert (distances > 0).all()
    if side >= 10:
        assert 1 <= np.median(distances[rings == 0]) <= distances[rings == 0].max() <= 2
        assert distances.max() > side


def test_tiles_in_one_place_still_fill_every_ring():
    keys = draw_keys(np.zeros((17, 2)), 4, 4, 1, np.random.default_rng(0))
    assert sorted(keys[0, 0].ravel()) == list(range(1, 17))


def test_every_member_of_a_ring_is_equally_likely():
    keys = draw_keys(scattered(41), 4, 4, 2000, np.random.default_rng(0))
    counts = np.delete(np.bincount(keys[:, 5].ravel()), 5)
    assert len(counts) == 40
    assert chisquare(counts).pvalue > 0.01
