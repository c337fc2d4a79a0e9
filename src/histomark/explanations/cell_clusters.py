"""Group cells by their measures with k-means, and lay them out on a plane."""

from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import pairwise_distances_argmin

from histomark.runtime.errors import missing_extra

FEWEST_PER_CLUSTER = 10
_MOSTLY_KNOWN = 0.5
_WIDEST_SD = 4.0  # so that a few badly outlined cells get no cluster of their own


@dataclass(frozen=True, eq=False)
class CellClusters:
    """`centres` are in standard deviations of each measure. The largest cluster is first."""

    mean: pd.Series
    spread: pd.Series
    centres: NDArray[np.float64]

    def standardised(self, cells: pd.DataFrame) -> pd.DataFrame:
        """The cells that have every measure, in the units of `centres`."""
        values = cells[self.mean.index].dropna().astype(float)
        return ((values - self.mean) / self.spread).clip(-_WIDEST_SD, _WIDEST_SD)

    def assign(self, cells: pd.DataFrame) -> pd.Series:
        """The cluster, from 1, of each cell that has every measure."""
        values = self.standardised(cells)
        nearest = pairwise_distances_argmin(values.to_numpy(), self.centres) if len(values) else []
        return pd.Series(nearest, values.index, int) + 1

    def correlations(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Pearson's r between being in each cluster (columns) and each measure (rows)."""
        clusters = self.assign(cells)
        values = cells.loc[clusters.index, self.mean.index]
        return pd.DataFrame({k: values.corrwith(clusters == k) for k in np.unique(clusters)})


def fit_clusters(measures: pd.DataFrame, count: int, seed: int) -> CellClusters | None:
    """Cluster on the measures that most cells have. None if there are too few cells or measures."""
    values = measures.loc[:, measures.notna().mean() > _MOSTLY_KNOWN].dropna().astype(float)
    values = values.loc[:, values.nunique() > 1]
    if values.shape[1] < 2 or len(values.drop_duplicates()) < FEWEST_PER_CLUSTER * count:
        return None
    mean, spread = values.mean(), values.std()
    scaled = CellClusters(mean, spread, np.empty(0)).standardised(values).to_numpy()
    fitted = KMeans(count, n_init=3, random_state=seed).fit(scaled)
    order = np.argsort(-np.bincount(fitted.labels_, minlength=count), kind="stable")
    return CellClusters(mean, spread, fitted.cluster_centers_[order])


def check_umap() -> None:
    """Fail before any work if UMAP is missing. Importing it takes half a minute."""
    if find_spec("umap") is None:
        raise missing_extra("--umap", "umap")


def lay_out(standardised: pd.DataFrame, *, umap: bool, seed: int) -> NDArray[np.float64]:
    """Two coordinates for each cell: UMAP's, or the first two principal components."""
    if not umap:
        return PCA(2, random_state=seed).fit_transform(standardised.to_numpy())
    from umap import UMAP

    return UMAP(random_state=seed, n_jobs=1).fit_transform(standardised.to_numpy())
