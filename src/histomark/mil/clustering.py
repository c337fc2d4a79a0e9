"""Group one slide's tiles by their features."""

import warnings

import numpy as np
from numpy.typing import NDArray

TILES_PER_CENTRE = 100
SEEDING_TILES_PER_CENTRE = 20
ITERATIONS = 25


def cluster_tiles(features: NDArray[np.float32], clusters: int) -> NDArray[np.int64]:
    """Each tile's k-means cluster, numbered from 0 by falling size, with no number left empty.

    The result depends on the features (N, D) alone. The centres are fitted on a sample of a
    large slide, and then every tile goes to the nearest.
    """
    from sklearn.cluster import KMeans, kmeans_plusplus
    from sklearn.exceptions import ConvergenceWarning

    if len(features) <= clusters:
        return np.arange(len(features))
    shuffled = np.random.default_rng(0).permutation(len(features))
    sample = features[shuffled[: TILES_PER_CENTRE * clusters]]
    seeding = sample[: SEEDING_TILES_PER_CENTRE * clusters].astype(np.float64)
    centres = kmeans_plusplus(seeding, clusters, random_state=0)[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # fewer distinct tiles than clusters
        fitted = KMeans(clusters, init=centres, n_init=1, max_iter=ITERATIONS).fit(sample)
    labels = fitted.predict(features)
    largest_first = np.argsort(-np.bincount(labels), kind="stable")
    return np.argsort(largest_first)[labels]
