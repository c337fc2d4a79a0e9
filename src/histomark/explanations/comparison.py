"""Summarise each patient, cluster the cells, and compare two groups, a patient at a time."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histomark.errors import missing_extra
from histomark.explanations.tile_cells import CELL_MEASURES
from histomark.explanations.tile_choice import TEXTURES, seeded
from histomark.stats.group_tests import compare_groups, rank_sums

# A measure's key is its subject and its name, such as ("tumour", "nucleus_area_um2").


Key = tuple[str, str]

TEXTURE, COMPOSITION = "Texture", "Composition"
"""Subjects that no cell class can be mistaken for, since those are in lower case."""
FEWEST_CELLS = 5
EPITHELIUM = ("tumour", "epithelial")


def summarise(tiles: pd.DataFrame, cells: pd.DataFrame) -> dict[Key, float]:
    """The median texture, the lymphocyte share, and each class's median shape and stain."""
    summary = {(TEXTURE, name): float(tiles[name].median()) for name in TEXTURES}
    summary[COMPOSITION, "lymphocyte_share"] = lymphocyte_share(cells["cell_class"])
    for name, own in cells.groupby("cell_class")[list(CELL_MEASURES)]:
        medians = own.loc[:, own.count() >= FEWEST_CELLS].median()
        summary |= {(name, measure): float(value) for measure, value in medians.items()}
    return summary


def lymphocyte_share(classes: pd.Series) -> float:
    """Lymphocytes over lymphocytes plus tumour cells. This is not the stromal TIL score."""
    lymphocytes = int((classes == "lymphocyte").sum())
    both = lymphocytes + int(classes.isin(EPITHELIUM).sum())
    return lymphocytes / both if both >= FEWEST_CELLS else math.nan


def cluster_shares(clusters: pd.Series, count: int) -> dict[Key, float]:
    """The share of a patient's clustered cells that lies in each cluster."""
    if len(clusters) < FEWEST_CELLS:
        return {}
    numbers = range(1, count + 1)
    return {(COMPOSITION, f"cluster_{k}_share"): float((clusters == k).mean()) for k in numbers}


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
        from sklearn.metrics import pairwise_distances_argmin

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
    from sklearn.cluster import KMeans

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
    from sklearn.decomposition import PCA

    if not umap:
        return PCA(2, random_state=seed).fit_transform(standardised.to_numpy())
    from umap import UMAP

    return UMAP(random_state=seed, n_jobs=1).fit_transform(standardised.to_numpy())


MOST_CELLS = 200_000
"""The cells held at once, in equal numbers from each patient, for clusters and per-cell tests."""
MOST_CLUSTERED = 30_000

Measured = Callable[[Hashable], tuple[pd.DataFrame, pd.DataFrame]]
"""Gives the tiles and the cells of one row of the table of patients."""


@dataclass(frozen=True, eq=False)
class Comparison:
    """`summaries` has a row for each patient, and a column for each (subject, measure).

    `compared` has each subject's rows as they were tested, with their `group`. `clustered` is the
    sample of cells that `clusters` was fitted to.
    """

    summaries: pd.DataFrame
    tests: pd.DataFrame
    compared: dict[str, pd.DataFrame]
    clusters: CellClusters | None
    clustered: pd.DataFrame


def compare_patients(
    patients: pd.DataFrame,
    measured: Measured,
    *,
    clusters: int = 6,
    per_cell: bool = False,
    seed: int = 0,
) -> Comparison:
    """`patients` has the columns `patient`, `site` and `group`, which is 0, 1 or unknown.

    Only the tests look at the groups. `per_cell` tests single cells and tiles as if they were
    independent, and gives those no q-values.
    """
    rows: dict[Hashable, dict[Key, float]] = {}
    all_tiles, samples, quota = [], [], max(1, MOST_CELLS // len(patients))
    for index, row in patients.iterrows():
        tiles, cells = measured(index)
        rows[index], about = summarise(tiles, cells), row[["patient", "group"]].to_dict()
        order = seeded(seed, row["patient"]).permutation(len(cells))[:quota]
        samples.append(cells.iloc[order].assign(**about))
        all_tiles.append(tiles.assign(**about))
    sample = pd.concat([part for part in samples if len(part)] or samples[:1], ignore_index=True)

    counts = sample["cell_class"].value_counts()
    classes = sorted(counts.index, key=lambda name: (name not in EPITHELIUM, -counts[name], name))
    clustered = sample[sample["cell_class"].isin(classes[:1])]
    clustered = clustered.groupby("patient").head(max(1, MOST_CLUSTERED // len(patients)))
    fitted = fit_clusters(clustered[list(CELL_MEASURES)], clusters, seed) if clusters else None
    if fitted is not None:
        for index, summary in rows.items():
            cells = measured(index)[1]
            own = fitted.assign(cells[cells["cell_class"] == classes[0]])
            summary |= cluster_shares(own, clusters)

    keys = [(TEXTURE, name) for name in TEXTURES] + [(COMPOSITION, "lymphocyte_share")]
    keys += [(COMPOSITION, f"cluster_{k + 1}_share") for k in range(clusters)]
    keys += [(name, measure) for name in classes for measure in CELL_MEASURES]
    columns = pd.MultiIndex.from_tuples(keys, names=["subject", "measure"])
    numbers = [[summary.get(key, np.nan) for key in keys] for summary in rows.values()]
    summaries = pd.DataFrame(numbers, patients.index, columns).dropna(axis=1, how="all")

    subjects = summaries.columns.unique("subject")
    compared = {name: patients[["patient", "group"]].join(summaries[name]) for name in subjects}
    if per_cell:
        pooled = dict(list(sample.groupby("cell_class"))) | {TEXTURE: pd.concat(all_tiles)}
        compared = {name: pooled.get(name, own)[own.columns] for name, own in compared.items()}
    compared = {name: own.dropna(subset="group") for name, own in compared.items()}
    if per_cell:
        parts = {name: rank_sums(own.iloc[:, 2:], own["group"]) for name, own in compared.items()}
        tests = pd.concat(parts, names=columns.names)
    else:
        known = patients.dropna(subset="group")
        sites = known["site"] if known["site"].nunique() > 1 else None
        tests = compare_groups(summaries.loc[known.index], known["group"], sites)
    return Comparison(summaries, tests, compared, fitted, clustered)
