"""Cross-validation folds of patients, checked before any training starts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from histomark.arrays import Ints
from histomark.errors import InputError

# Training holds some patients back to stop early and to set the threshold, so one is too few.
MIN_TRAINING_PER_CLASS = 2
SEARCH_STARTS = 12


def assign_folds(
    strata: ArrayLike,
    folds: int,
    seed: int,
    sites: ArrayLike | None = None,
    *,
    names: Sequence[str] = (),
) -> Ints:
    """Give each patient a fold from 0, with each class in `strata` spread evenly.

    With `sites`, each site lies wholly in one fold. A fold may then lack a class, where the
    search finds no way to avoid it. `names[k]` is what messages call class k.
    """
    classes, members = np.unique(np.asarray(strata, dtype=np.int64), return_inverse=True)
    if folds < 2:
        raise InputError(f"Cross-validation needs at least 2 folds, not {folds}. Raise --folds.")
    if seed < 0:
        raise InputError(f"The seed is {seed}. Give --seed a whole number from 0 up.")
    if len(members) < folds:
        raise InputError(f"{len(members)} patients cannot fill {folds} folds. Lower --folds.")
    labels = [_label(level, names) for level in classes]
    rng = np.random.default_rng(seed)
    if sites is None:
        assignment = _deal_patients(members, folds, rng, labels)
    else:
        assignment = _deal_sites(members, np.asarray(sites, dtype=object), folds, rng, labels)
    check_folds(strata, assignment, need_test=sites is None, names=names)
    return assignment


def deal_folds(strata: ArrayLike, folds: int, seed: int) -> Ints:
    """The folds of scikit-learn's shuffled `StratifiedKFold`, which takes 0.6 s to import."""
    _, firsts, members = np.unique(strata, return_index=True, return_inverse=True)
    rng, assignment, dealt = np.random.RandomState(seed), np.empty(len(members), np.int64), 0
    for level in firsts.argsort():
        rows = np.flatnonzero(members == level)
        assignment[rows] = rng.permutation(np.sort((dealt + np.arange(len(rows))) % folds))
        dealt += len(rows)
    return assignment


def pack_groups(groups: ArrayLike, folds: int) -> Ints:
    """Give each row a fold. From the largest, each whole group joins the emptiest fold."""
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    filled, assignment = np.zeros(folds, np.int64), np.empty(len(sizes), np.int64)
    for group in sizes.argsort(kind="stable")[::-1]:
        assignment[group] = filled.argmin()
        filled[assignment[group]] += sizes[group]
    return assignment[members]


def check_folds(
    strata: ArrayLike, assignment: ArrayLike, *, need_test: bool = True, names: Sequence[str] = ()
) -> None:
    """Refuse folds that leave too few of a class to train on or, with `need_test`, none to test.

    Messages count folds from 1.
    """
    classes, members = np.unique(np.asarray(strata, dtype=np.int64), return_inverse=True)
    folds, placed = np.unique(np.asarray(assignment), return_inverse=True)
    if len(folds) < 2:
        raise InputError("All patients are in one fold. Cross-validation needs at least 2 folds.")
    counts = _count(placed, members)
    for level, tested in zip(classes, counts.T, strict=True):
        label, left = _label(level, names), tested.sum() - tested.max()
        if left < MIN_TRAINING_PER_CLASS:
            raise InputError(
                f"Holding out fold {tested.argmax() + 1} of {len(folds)} leaves {left} of the "
                f"{tested.sum()} patients of {label} to train on, and training needs "
                f"{MIN_TRAINING_PER_CLASS}. Add such patients, or spread them over more folds."
            )
        if need_test and tested.min() == 0:
            raise InputError(
                f"Fold {tested.argmin() + 1} of {len(folds)} has none of the {tested.sum()} "
                f"patients of {label}, so it cannot be scored. Use fewer folds, or add patients."
            )


def _deal_patients(members: Ints, folds: int, rng: np.random.Generator, labels: list[str]) -> Ints:
    sizes = np.bincount(members)
    rarest = sizes.min()
    if rarest < folds:
        lower = f"Use --folds {rarest}, or add" if rarest > MIN_TRAINING_PER_CLASS else "Add"
        raise InputError(
            f"{folds} folds need at least {folds} patients of each class, and "
            f"{labels[sizes.argmin()]} has {rarest}. {lower} patients of that class."
        )
    # Each class starts where the last one stopped, so the folds' sizes differ by one at most.
    order = np.lexsort((rng.permutation(len(members)), members))
    assignment = np.empty(len(members), dtype=np.int64)
    assignment[order] = np.arange(len(members)) % folds
    return assignment


def _deal_sites(
    members: Ints,
    sites: NDArray[np.object_],
    folds: int,
    rng: np.random.Generator,
    labels: list[str],
) -> Ints:
    unknown = sum(site is None or site != site for site in sites)
    if unknown:
        raise InputError(
            f"{unknown} of {len(sites)} patients have no site, so sites cannot be held out. "
            "Fill in their site, or leave out --hold-out-sites."
        )
    site_names, site_of = np.unique(sites.astype(str), return_inverse=True)
    if len(site_names) < folds:
        lower = f"Use --folds {len(site_names)}, or leave" if len(site_names) > 1 else "Leave"
        raise InputError(
            f"Holding out sites in {folds} folds needs at least {folds} sites, and the cohort "
            f"has {len(site_names)}. {lower} out --hold-out-sites."
        )
    counts = _count(site_of, members)
    for label, by_site in zip(labels, counts.T, strict=True):
        if by_site.sum() - by_site.max() < MIN_TRAINING_PER_CLASS:
            raise InputError(
                f"Site '{site_names[by_site.argmax()]}' has {by_site.max()} of the "
                f"{by_site.sum()} patients of {label}, so holding it out leaves too few to train "
                "on. Add such patients from other sites. Without --hold-out-sites, a model could "
                "score well by recognising the site."
            )
    searches = [_balance(counts, folds, rng) for _ in range(SEARCH_STARTS)]
    return min(searches, key=lambda search: search[0])[1][site_of]


def _balance(counts: Ints, folds: int, rng: np.random.Generator) -> tuple[float, Ints]:
    """From a random start, move or swap sites while that helps. Give the cost and their folds."""
    totals = counts.sum(axis=0)
    # An empty site in each fold makes a move one more kind of swap.
    sites = np.vstack([counts, np.zeros((folds, len(totals)), dtype=np.int64)])
    fold_of = np.concatenate([rng.permutation(len(counts)) % folds, np.arange(folds)])
    held = np.array([sites[fold_of == fold].sum(axis=0) for fold in range(folds)])
    improved = True
    while improved:
        improved = False
        for site in rng.permutation(len(counts)):
            here, change = fold_of[site], sites - sites[site]
            before = _cost(held, totals)
            after = _cost(held[here] + change, totals) + _cost(held[fold_of] - change, totals)
            gain = np.where(fold_of == here, 0, before[here] + before[fold_of] - after)
            other = gain.argmax()
            if gain[other] > 1e-7:
                there = fold_of[other]
                held[here] += change[other]
                held[there] -= change[other]
                fold_of[site] = there
                if other < len(counts):
                    fold_of[other] = here
                improved = True
    return float(_cost(held, totals).sum()), fold_of[: len(counts)]


def _cost(held: Ints, totals: Ints) -> NDArray[np.float64]:
    """Score each row of class counts as a fold. Each fault outweighs all of those after it."""
    size = held.sum(axis=1)
    untrainable = (totals - held < MIN_TRAINING_PER_CLASS).sum(axis=1)
    lacking = (held == 0).sum(axis=1)
    # Shares that sum to 1 have the least sum of squares when they are equal.
    uneven = ((held / totals) ** 2).mean(axis=1) + (size / totals.sum()) ** 2
    return 1e6 * (size == 0) + 1e4 * untrainable + 10 * lacking + uneven


def _count(groups: Ints, members: Ints) -> Ints:
    counts = np.zeros((groups.max() + 1, members.max() + 1), dtype=np.int64)
    np.add.at(counts, (groups, members), 1)
    return counts


def _label(level: int, names: Sequence[str]) -> str:
    return f"class '{names[level]}'" if names else f"class {level}"
