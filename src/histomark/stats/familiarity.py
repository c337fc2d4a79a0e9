"""Tell whether a slide is like those that a model was trained on."""

from dataclasses import dataclass

import numpy as np

from histomark.arrays import Floats, Ints
from histomark.stats.axes import axis_count, shared_axes
from histomark.stats.folds import pack_groups

FOLDS = 10
FAMILIAR_SHARE = 0.98
FEW_TILES_QUANTILE, FEW_TILES_OF_MEDIAN = 0.02, 0.25


@dataclass(frozen=True)
class Cloud:
    """The training slides' mean features as a Gaussian: principal axes, and even noise beyond."""

    centre: Floats
    scale: Floats
    axes: Floats
    variances: Floats
    """Along each axis, and last that of every other direction."""

    def distances(self, means: Floats) -> Floats:
        """The root-mean-square Mahalanobis distance of each slide's mean feature (n, D)."""
        standard = (means - self.centre) / self.scale
        along = (standard @ self.axes.T) ** 2
        beyond = np.maximum((standard**2).sum(1) - along.sum(1), 0)
        squares = (along / self.variances[:-1]).sum(1) + beyond / self.variances[-1]
        return np.sqrt(squares / standard.shape[1])


@dataclass(frozen=True)
class Familiarity:
    """A slide is familiar up to the distance `limit`, and with at least `min_tiles` tiles."""

    cloud: Cloud
    limit: float
    min_tiles: int


def fit_familiarity(means: Floats, tiles: Ints, patients: Ints, groups: Ints) -> Familiarity:
    """Describe the training slides, and set the limit on slides whose group was left out.

    With sites as `groups`, the limit allows for the difference that a new site ordinarily makes.
    """
    held_out, count = np.empty(len(means)), min(axis_count(patients), means.shape[1] // 2)
    folds = pack_groups(groups, FOLDS)
    for left in folds == np.unique(folds)[:, None]:
        held_out[left] = _fit_cloud(means[~left], patients[~left], count).distances(means[left])
    limit = np.quantile(held_out, FAMILIAR_SHARE, method="higher")
    few = min(np.quantile(tiles, FEW_TILES_QUANTILE), FEW_TILES_OF_MEDIAN * np.median(tiles))
    return Familiarity(_fit_cloud(means, patients, count), float(limit), int(np.ceil(few)))


def _fit_cloud(means: Floats, patients: Ints, count: int) -> Cloud:
    means = means.astype(np.float64)
    centre, spread = means.mean(0), means.std(0)
    # A feature that hardly varied in training must not decide alone.
    scale = np.sqrt(spread**2 + 0.1 * np.mean(spread**2) + 1e-12)
    standard, width = (means - centre) / scale, means.shape[1]
    axes, variances = shared_axes(standard, patients, count)
    noise = max((standard.var(0).sum() - variances.sum()) / (width - len(axes)), 1e-6)
    return Cloud(centre, scale, axes, np.append(variances + noise, noise))
