from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold, StratifiedKFold

from histomark.errors import InputError
from histomark.stats.folds import assign_folds, check_folds, deal_folds, pack_groups


def patients(counts):
    """Give classes and sites from each site's numbers of negatives and positives."""
    rows = [(k, f"s{i}") for i, site in enumerate(counts) for k in (0, 1) for _ in range(site[k])]
    return np.array([k for k, _ in rows]), np.array([site for _, site in rows])


def test_classes_and_sizes_are_spread_evenly():
    strata = np.repeat([0, 1, 2], [53, 17, 6])
    counts = pd.crosstab(assign_folds(strata, 5, 0), strata)
    assert list(counts.index) == [0, 1, 2, 3, 4]
    assert np.ptp(counts.to_numpy(), axis=0).max() == np.ptp(counts.sum(axis=1).to_numpy()) == 1


@pytest.mark.parametrize("hold_out", [False, True])
def test_the_seed_alone_fixes_the_folds(hold_out):
    strata, sites = patients(np.random.default_rng(0).integers(1, 9, (14, 2)))
    first, again, other = (
        assign_folds(strata, 3, seed, sites if hold_out else None) for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("seed", range(15))
def test_whole_sites_give_both_classes_to_as_many_folds_as_any_split_does(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(2, 20, (7, 2)) * np.array([[1, 0], [0, 1]])[[0, 0, 1, 1, 0, 1, seed % 2]]
    counts[0, 1] = seed % 3
    strata, sites = patients(counts)
    folds = assign_folds(strata, 4, seed, sites)
    assert (pd.Series(folds).groupby(sites).nunique() == 1).all()
    assert set(folds) == {0, 1, 2, 3}
    splits = np.array(list(product(range(4), repeat=7)))
    held = (splits[:, None, :] == np.arange(4)[:, None]) @ counts
    best = (held > 0).all(axis=2).sum(axis=1).max()
    assert (pd.crosstab(folds, strata) > 0).all(axis=1).sum() == best


def test_real_sites_are_balanced(data):
    cohort = pd.read_csv(data / "tcga-brca/cohort.csv").drop_duplicates("patient")
    cohort = cohort.dropna(subset="mhrd")
    folds = assign_folds(cohort["mhrd"], 5, 0, cohort["site"])
    assert np.bincount(folds).max() < 1.15 * np.bincount(folds).min()
    assert np.ptp(cohort["mhrd"].groupby(folds).mean().to_numpy()) < 0.1


@pytest.mark.parametrize(
    ("counts", "folds", "hold_out", "message"),
    [
        ([(40, 3)], 5, False, "class 'HRD' has 3. Use --folds 3"),
        ([(40, 3)], 2, False, "leaves 1 of the 3 patients of class 'HRD'"),
        ([(9, 12), (9, 0), (9, 0)], 3, True, "Site 's0' has 12 of the 12 patients of class 'HRD'"),
        ([(9, 9)] * 3, 5, True, "has 3. Use --folds 3"),
        ([(9, 9)], 1, False, "at least 2 folds"),
        ([(1, 1)], 5, False, "2 patients cannot fill 5 folds"),
    ],
)
def test_impossible_folds_are_refused_with_the_remedy(counts, folds, hold_out, message):
    strata, sites = patients(counts)
    with pytest.raises(InputError, match=message):
        assign_folds(strata, folds, 0, sites if hold_out else None, names=["HRP", "HRD"])


def test_unknown_sites_are_not_one_site():
    with pytest.raises(InputError, match="2 of 6 patients have no site"):
        assign_folds([0, 1] * 3, 2, 0, ["a", "a", "b", "b", np.nan, None])


def test_a_test_fold_may_lack_a_class_only_on_request():
    strata, folds = [0, 0, 1, 1, 0, 0, 1, 1, 0], [0, 0, 0, 0, 1, 1, 1, 1, 2]
    check_folds(strata, folds, need_test=False)
    with pytest.raises(InputError, match="Fold 3 of 3 has none"):
        check_folds(strata, folds)


@pytest.mark.parametrize("seed", range(10))
def test_dealt_and_packed_folds_equal_those_of_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    strata, groups, count = rng.integers(3, size=83), rng.integers(17, size=83), 2 + seed % 4
    dealt = StratifiedKFold(count, shuffle=True, random_state=seed).split(strata, strata)
    packed = GroupKFold(count).split(groups, groups=groups)
    for ours, theirs in (
        (deal_folds(strata, count, seed), dealt),
        (pack_groups(groups, count), packed),
    ):
        assert [np.flatnonzero(ours == k).tolist() for k in range(count)] == [
            rows.tolist() for _, rows in theirs
        ]
