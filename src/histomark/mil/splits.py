"""Each patient's fold, from the user's options to the inner folds."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histomark.arrays import Ints, Mask
from histomark.cohorts.cohort import Cohort
from histomark.cohorts.patients import parse_filters, passing_filter
from histomark.cohorts.splits import read_folds
from histomark.cohorts.values import meaning
from histomark.errors import InputError, some
from histomark.mil.targets import Target, Truth
from histomark.stats.folds import assign_folds, check_folds, deal_folds

NO_FOLD = -1


@dataclass(frozen=True)
class Splits:
    """Each patient's outer fold (from 0, or `NO_FOLD`), stratum, and site if sites are held out."""

    folds: NDArray[np.int64]
    strata: NDArray[np.int64]
    sites: NDArray[np.object_] | None = None
    inner_folds: int = 5
    seed: int = 0
    stratified: bool = True

    @property
    def count(self) -> int:
        """The number of outer folds."""
        return int(self.folds.max()) + 1

    @property
    def members(self) -> list[Mask]:
        """The test patients of each fold."""
        return [self.folds == fold for fold in range(self.count)]

    def fold_seed(self, fold: int) -> int:
        """The seed of all that is random in one fold."""
        return int(np.random.default_rng([self.seed, fold]).integers(2**32))

    def sides(self, fold: int) -> tuple[Ints, NDArray[np.int64], Ints]:
        """A fold's training patients, their inner folds, and its test patients."""
        training = np.flatnonzero((self.folds != fold) & (self.folds != NO_FOLD))
        inner = self._inner(training, self.fold_seed(fold))
        return training, inner, np.flatnonzero(self.folds == fold)

    def _inner(self, patients: Ints, seed: int) -> NDArray[np.int64]:
        """By site where sites are held out and can fill every fold with every stratum."""
        strata = self.strata[patients]
        kinds, sizes = np.unique(strata, return_counts=True)
        count = min(self.inner_folds, sizes.min())
        if self.sites is not None:
            with suppress(InputError):
                inner = assign_folds(strata, count, seed, self.sites[patients])
                if len(set(zip(inner, strata, strict=True))) == count * len(kinds):
                    return inner
        return deal_folds(strata, count, seed)


@dataclass(frozen=True)
class Splitting:
    """`test_where` (COL=VALUE) or `test_share` sets patients aside, and the rest are folded."""

    folds: int = 5
    hold_out_sites: bool = False
    folds_from: Path | None = None
    test_share: float = 0.0
    test_where: str | None = None
    inner_folds: int = 5

    def __post_init__(self) -> None:
        if self.test_share and (self.test_where or self.folds_from):
            raise InputError("--test-share cannot go with --test-where or --folds-from.")

    @property
    def columns(self) -> list[str]:
        """The table's columns that this needs."""
        return list(parse_filters([self.test_where] if self.test_where else []))

    def split(self, cohort: Cohort, target: Target, truth: Truth, seed: int) -> tuple[Splits, Mask]:
        """The checked folds of the patients who have the target, and who is set aside to test."""
        if self.hold_out_sites and "site" not in cohort.patients:
            raise InputError("--hold-out-sites needs a `site` column, or --site-column.")
        sites = cohort.patients["site"].to_numpy() if self.hold_out_sites else None
        labelled = ~np.isnan(truth[:, 0])
        _check_variety(target, truth[labelled])
        strata = np.zeros(len(truth), dtype=np.int64)
        strata[labelled] = target.strata(truth[labelled], self.folds)
        names = target.classes or (("censored", "event") if target.event else ())

        tested = self._set_aside(cohort, labelled, strata, sites, seed)
        rest, folds = labelled & ~tested, np.full(len(truth), NO_FOLD)
        _check_variety(target, truth[rest])
        if self.folds_from is None:
            kept = None if sites is None else sites[rest]
            folds[rest] = assign_folds(strata[rest], self.folds, seed, kept, names=names)
        else:
            given = read_folds(self.folds_from, cohort.patients.index, cohort.slides).to_numpy()
            rest &= ~np.isnan(given)
            _check_variety(target, truth[rest])
            folds[rest] = np.unique(given[rest], return_inverse=True)[1]
            strata[labelled] = target.strata(truth[labelled], int(folds.max()) + 1)
            check_folds(strata[rest], folds[rest], need_test=False, names=names)
        if sites is not None:
            sides = cohort.patients.assign(side=folds)[rest | tested].groupby("site")["side"]
            if len(shared := sides.nunique().loc[lambda count: count > 1].index):
                raise InputError(
                    f"The given split has the sites {some(shared)} on two sides, against "
                    "--hold-out-sites. Change the split, or leave that option out."
                )
        elif self.folds_from is not None:
            # The same folds give the same run, however they came to be.
            sites = sites_held_out(cohort, folds)
        counts = pd.crosstab(folds[rest], strata[rest])
        stratified = sites is None and bool((counts.max() - counts.min() <= 1).all())
        return Splits(folds, strata, sites, self.inner_folds, seed, stratified), tested

    def _set_aside(
        self,
        cohort: Cohort,
        labelled: Mask,
        strata: NDArray[np.int64],
        sites: NDArray[np.object_] | None,
        seed: int,
    ) -> Mask:
        tested = np.zeros(len(labelled), dtype=bool)
        if self.test_where:
            ((column, values),) = parse_filters([self.test_where]).items()
            chosen = passing_filter(cohort.patients[column].dropna(), values, meaning)
            tested = labelled & cohort.patients.index.isin(chosen)
            if not tested.any():
                raise InputError(f"No patient with {self.test_where} has the target and a slide.")
        elif self.test_share and sites is not None:
            tested[labelled] = self._whole_sites(strata[labelled], sites[labelled], seed)
        elif self.test_share:
            from sklearn.model_selection import train_test_split

            pool = np.flatnonzero(labelled)
            try:
                drawn = train_test_split(
                    pool, test_size=self.test_share, stratify=strata[pool], random_state=seed
                )
            except ValueError:
                raise InputError(
                    f"{len(pool)} patients are too few for --test-share {self.test_share:g}."
                ) from None
            tested[drawn[1]] = True
        return tested

    def _whole_sites(
        self, strata: NDArray[np.int64], sites: NDArray[np.object_], seed: int
    ) -> Mask:
        """Of many random choices of sites, the one whose strata are nearest the share."""
        codes, names = pd.factorize(sites, use_na_sentinel=False)
        counts = pd.crosstab(codes, strata).to_numpy()
        choices = np.random.default_rng(seed).random((50, len(names))) < self.test_share
        choices = choices[choices.any(1) & ~choices.all(1)]
        if not len(choices):
            raise InputError(f"{len(names)} sites are too few for --test-share with whole sites.")
        misses = np.abs(choices @ counts / counts.sum(0) - self.test_share).max(1)
        return choices[misses.argmin()][codes]


def sites_held_out(cohort: Cohort, folds: Ints) -> NDArray[np.object_] | None:
    """Each patient's site, if the folds keep every site whole."""
    if "site" not in cohort.patients:
        return None
    sites, folded = cohort.patients["site"], folds != NO_FOLD
    spread = pd.Series(folds[folded]).groupby(sites[folded].to_numpy()).nunique()
    return sites.to_numpy() if sites[folded].notna().all() and spread.max() == 1 else None


def _check_variety(target: Target, truth: Truth) -> None:
    """Refuse patients from whom nothing could be learned."""
    who = f"the {len(truth)} patients left to train on"
    found = set(truth[:, 0])
    if absent := [name for code, name in enumerate(target.classes) if code not in found]:
        raise InputError(f"None of {who} has {target.name} = {some(absent)}. Check their slides.")
    if len(found) < 2:
        raise InputError(f"Column '{target.name}' does not vary among {who}.")
    if target.event and not truth[:, 1].any():
        raise InputError(f"Column '{target.event}' has no event among {who}.")
