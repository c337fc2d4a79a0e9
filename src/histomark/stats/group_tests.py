"""Compare many measures between two groups by rank sums, with false-discovery control."""

import math
from typing import Any

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike, NDArray

from histomark.stats.metrics import auroc

FALSE_DISCOVERY_RATE = 0.05
FEWEST_IN_GROUP = 3

_COLUMNS = ("n_0", "n_1", "median_0", "median_1", "auroc", "auroc_low", "auroc_high", "p_value")


def compare_groups(
    values: pd.DataFrame, group: ArrayLike, sites: ArrayLike | None = None
) -> pd.DataFrame:
    """A row for each column of `values`, whose own rows must be independent: one a patient.

    `group` is 0 or 1 for each row. `auroc` is the chance that a value of group 1 is above one of
    group 0. `q_value` is Benjamini and Hochberg's, over the measures that could be tested. With
    `sites`, `q_within_sites` compares patients only with others of their own site.
    """
    table = rank_sums(values, group)
    table["q_value"] = _adjusted(table["p_value"])
    if sites is not None:
        codes, second = pd.factorize(np.asarray(sites, object))[0], np.asarray(group, bool)
        within = [stratified_p(values[name].to_numpy(float), second, codes) for name in values]
        tested = pd.Series(within, table.index, float).where(table["p_value"].notna())
        table["q_within_sites"] = _adjusted(tested)
    return table


def rank_sums(values: pd.DataFrame, group: ArrayLike) -> pd.DataFrame:
    """Wilcoxon's two-sided test of each column, which leaves out that column's missing values."""
    second = np.asarray(group, bool)
    rows = [_rank_sum(values[name].to_numpy(float), second) for name in values]
    return pd.DataFrame(rows, index=values.columns, columns=[*_COLUMNS])


def stratified_p(
    values: NDArray[np.float64], second: NDArray[np.bool_], strata: NDArray[Any]
) -> float:
    """Van Elteren's two-sided test: rank sums within strata. A stratum below 0 is unknown."""
    excess = variance = 0.0
    for stratum in np.unique(strata[strata >= 0]):
        rows = (strata == stratum) & np.isfinite(values)
        size, chosen = int(rows.sum()), int(second[rows].sum())
        if 0 < chosen < size:
            scores = scipy.stats.rankdata(values[rows]) / (size + 1) - 0.5
            excess += scores[second[rows]].sum()
            variance += chosen * (size - chosen) / size * scores.var(ddof=1)
    return (
        float(2 * scipy.stats.norm.sf(abs(excess) / math.sqrt(variance)))
        if variance > 0
        else math.nan
    )


def _rank_sum(values: NDArray[np.float64], second: NDArray[np.bool_]) -> dict[str, float]:
    known = np.isfinite(values)
    values, second = values[known], second[known]
    groups = values[~second], values[second]
    row: dict[str, float] = {}
    for number, own in enumerate(groups):
        row[f"n_{number}"] = len(own)
        row[f"median_{number}"] = float(np.median(own)) if len(own) else math.nan
    if min(map(len, groups)) < FEWEST_IN_GROUP or values.min() == values.max():
        return row
    area = auroc(second, values)
    row |= {"auroc": area.value, "auroc_low": area.low, "auroc_high": area.high}
    return row | {"p_value": float(scipy.stats.mannwhitneyu(*groups).pvalue)}


def _adjusted(p_values: pd.Series) -> pd.Series:
    known = p_values.dropna()
    return pd.Series(scipy.stats.false_discovery_control(known), known.index, float).reindex(
        p_values.index
    )
