"""The compiled search for a readout's best cut, in many bootstrap samples at once.

One sweep down a readout's values moves patients into the positive group S, and updates the
log-rank statistic U² / V in O(log n) for each. With weights w and event indicators δ,

    U = Σ w_i (δ_i − H_i)        V = Σ w_i A_i − Σ Σ w_i w_j min(B_i, B_j)        (i, j in S)

where H, A and B sum d / N, c / N and c / N² over the event times up to a patient's own: d events
among N at risk, and c = d (N − d) / (N − 1). B rises with time, so a Fenwick tree over the times
gives the double sum. Samples differ only in their weights and so take the same path through the
tree. They are the last axis of every array, which lets the processor work on several at a time.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from histomark.arrays import Floats
from histomark.runtime.compiled import compiled

Integers = NDArray[np.int64]
_loop = compiled(error_model="numpy")


class Target(NamedTuple):
    """What a search optimises, and within which bounds."""

    outcome: Floats  # 1 for an event or, `by_response`, for a response
    slot: Integers  # the number of distinct event times up to each patient's time
    by_response: bool
    side: int  # 1 if only high values may mark benefit, -1 if only low ones, 0 for either
    min_share: float


class Search(NamedTuple):
    """The best cut and its score, as (readouts, samples), and each readout's most frequent cut.

    A cut is NaN where none is valid.
    """

    cuts: Floats
    scores: Floats
    chosen: Floats


def time_slots(time: Floats, event: Floats) -> Integers:
    """Give `Target.slot`."""
    return np.searchsorted(np.unique(time[event > 0]), time, side="right")


def search_cuts(
    values: Floats, weights: Floats, training: NDArray[np.bool_], target: Target
) -> Search:
    """Search `values` (readouts, patients) under each column of `weights` (patients, samples).

    A cut is a value in the sample. It leaves `min_share` on each side, both in the sample and
    among the `training` patients. A patient with NaN is left out for that readout alone.
    """
    values = np.ascontiguousarray(values[:, training])
    shape = (len(values), weights.shape[1])
    found = Search(np.full(shape, np.nan), np.zeros(shape), np.full(len(values), np.nan))
    _search(
        values,
        np.argsort(-values, axis=1),
        np.ascontiguousarray(weights[training]),
        target.outcome[training],
        target.slot[training],
        target.by_response,
        target.side,
        float(target.min_share),
        *found,
    )
    return found


def search_benefit(
    values: Floats,
    residuals: Floats,
    weights: Floats,
    training: NDArray[np.bool_],
    side: int,
    min_share: float,
) -> Search:
    """Search as `search_cuts` does, for the cut at which a treatment's effect differs most.

    `residuals` has the shape of `values`. The score is the square of `treatment.contrast_z`.
    """
    values = np.ascontiguousarray(values[:, training])
    shape = (len(values), weights.shape[1])
    found = Search(np.full(shape, np.nan), np.zeros(shape), np.full(len(values), np.nan))
    _search_benefit(
        values,
        np.argsort(-values, axis=1),
        np.ascontiguousarray(weights[training]),
        np.ascontiguousarray(residuals[:, training]),
        side,
        float(min_share),
        *found,
    )
    return found


def pooled(values: Floats, searches: list[Search]) -> Search:
    """Join searches of all the patients, and count the votes of all their samples."""
    cuts = np.hstack([search.cuts for search in searches])
    chosen = np.full(len(values), np.nan)
    for readout, (row, votes) in enumerate(zip(values, cuts, strict=True)):
        negated = np.sort(-row[~np.isnan(row)])
        places = np.searchsorted(negated, -votes[~np.isnan(votes)], "right") - 1.0
        if len(places):
            chosen[readout] = -negated[_most_frequent(places, len(negated))]
    return Search(cuts, np.hstack([search.scores for search in searches]), chosen)


@_loop
def _search(
    values: Floats,
    descending: Integers,
    weights: Floats,
    outcome: Floats,
    slot: Integers,
    by_response: bool,
    side: int,
    min_share: float,
    cuts: Floats,
    scores: Floats,
    chosen: Floats,
) -> None:
    patients, samples = weights.shape
    terms = np.zeros((patients, 3, samples))
    totals = np.zeros((3, samples))
    tree = np.zeros((slot.max() + 2, 2 * samples))
    known = np.zeros(patients, np.bool_)
    for readout in range(len(values)):
        row, changed = values[readout], False
        for i in range(patients):
            changed |= known[i] == math.isnan(row[i])
            known[i] = not math.isnan(row[i])
        if changed:
            _totals(weights, outcome, known, min_share, totals)
            if not by_response:
                _logrank_terms(weights, outcome, slot, known, terms)
        order = descending[readout, : known.sum()]
        floor = max(1, math.ceil(min_share * len(order) - 1e-9))
        best = np.full(samples, -1.0)
        if by_response:
            _sweep_response(
                row, order, floor, weights, outcome, totals, side, best, scores[readout]
            )
        else:
            _sweep_logrank(
                row, order, floor, weights, slot, terms, totals, tree, side, best, scores[readout]
            )
        chosen[readout] = _vote(row, order, best, cuts[readout])


@_loop
def _search_benefit(
    values: Floats,
    descending: Integers,
    weights: Floats,
    residuals: Floats,
    side: int,
    min_share: float,
    cuts: Floats,
    scores: Floats,
    chosen: Floats,
) -> None:
    totals = np.zeros((3, weights.shape[1]))
    for readout in range(len(values)):
        row, residual = values[readout], residuals[readout]
        known = ~np.isnan(row)
        _totals(weights, residual, known, min_share, totals)
        order = descending[readout, : known.sum()]
        floor = max(1, math.ceil(min_share * len(order) - 1e-9))
        best = np.full(weights.shape[1], -1.0)
        _sweep_benefit(row, order, floor, weights, residual, totals, side, best, scores[readout])
        chosen[readout] = _vote(row, order, best, cuts[readout])


@_loop
def _vote(values: Floats, order: Integers, best: Floats, cuts: Floats) -> float:
    """Fill in each sample's cut from its place in `order`, and give the most frequent one."""
    for b in range(len(best)):
        if best[b] >= 0:
            cuts[b] = values[order[int(best[b])]]
    place = _most_frequent(best, len(order))
    return values[order[place]] if place >= 0 else math.nan


@_loop
def _totals(
    weights: Floats, outcome: Floats, known: NDArray[np.bool_], min_share: float, totals: Floats
) -> None:
    """Fill in each sample's size, its smallest allowed group and its sum of outcomes."""
    totals.fill(0)
    for i in range(len(weights)):
        if known[i]:
            for b in range(weights.shape[1]):
                totals[0, b] += weights[i, b]
                totals[2, b] += weights[i, b] * outcome[i]
    for b in range(weights.shape[1]):
        totals[1, b] = max(1, math.ceil(min_share * totals[0, b] - 1e-9))


@_loop
def _logrank_terms(
    weights: Floats, event: Floats, slot: Integers, known: NDArray[np.bool_], terms: Floats
) -> None:
    """Fill in what each patient adds to U and, on their own, to V, and their B."""
    samples, slots = weights.shape[1], slot.max() + 1
    at_risk, events = np.zeros((slots + 1, samples)), np.zeros((slots, samples))
    for i in range(len(weights)):
        if known[i]:
            for b in range(samples):
                at_risk[slot[i], b] += weights[i, b]
                events[slot[i], b] += weights[i, b] * event[i]
    for k in range(slots - 1, 0, -1):
        for b in range(samples):
            at_risk[k, b] += at_risk[k + 1, b]
    sums = np.zeros((slots, 3, samples))
    for k in range(1, slots):
        for b in range(samples):
            n, d = max(at_risk[k, b], 1.0), events[k, b]
            c = d * (n - d) / max(n - 1, 1.0)
            sums[k, 0, b] = sums[k - 1, 0, b] + d / n
            sums[k, 1, b] = sums[k - 1, 1, b] + c / n
            sums[k, 2, b] = sums[k - 1, 2, b] + c / (n * n)
    for i in range(len(weights)):
        k = slot[i]
        for b in range(samples):
            w = weights[i, b]
            terms[i, 0, b] = w * (event[i] - sums[k, 0, b])
            terms[i, 1, b] = w * (sums[k, 1, b] - w * sums[k, 2, b])
            terms[i, 2, b] = sums[k, 2, b]


@_loop
def _sweep_logrank(
    values: Floats,
    order: Integers,
    floor: int,
    weights: Floats,
    slot: Integers,
    terms: Floats,
    totals: Floats,
    tree: Floats,
    side: int,
    best: Floats,
    scores: Floats,
) -> None:
    """Set `best` to the place in `order` of each sample's largest χ². The lowest cut wins a tie."""
    samples = weights.shape[1]
    size, size_before = np.zeros(samples), np.zeros(samples)
    u, v = np.zeros(samples), np.zeros(samples)
    # Like a node of the tree, these hold sums of w and then sums of w B.
    earlier, added = np.zeros(2 * samples), np.zeros(2 * samples)
    earlier_w, earlier_wb = earlier[:samples], earlier[samples:]
    added_w, added_wb = added[:samples], added[samples:]
    tree.fill(0)
    for place in range(len(order) - floor):
        i = order[place]
        for b in range(2 * samples):
            earlier[b] = 0
        node = slot[i]
        while node > 0:
            for b in range(2 * samples):
                earlier[b] += tree[node, b]
            node &= node - 1
        for b in range(samples):
            shared = earlier_wb[b] + terms[i, 2, b] * (size[b] - earlier_w[b])
            v[b] += terms[i, 1, b] - 2 * weights[i, b] * shared
        for b in range(samples):
            u[b] += terms[i, 0, b]
            size[b] += weights[i, b]
        for b in range(samples):
            added_w[b] = weights[i, b]
            added_wb[b] = weights[i, b] * terms[i, 2, b]
        node = slot[i] + 1
        while node < len(tree):
            for b in range(2 * samples):
                tree[node, b] += added[b]
            node += node & -node

        if values[i] == values[order[place + 1]]:
            continue
        if place + 1 >= floor:
            for b in range(samples):
                chi2 = u[b] * u[b] / v[b]
                better = (
                    (size[b] > size_before[b])
                    & (min(size[b], totals[0, b] - size[b]) >= totals[1, b])
                    & (v[b] > 1e-9)
                    & (side * u[b] <= 0)
                    & (chi2 >= scores[b] * (1 - 1e-12))
                )
                scores[b] = chi2 if better else scores[b]
                best[b] = place if better else best[b]
        for b in range(samples):
            size_before[b] = size[b]


@_loop
def _sweep_response(
    values: Floats,
    order: Integers,
    floor: int,
    weights: Floats,
    response: Floats,
    totals: Floats,
    side: int,
    best: Floats,
    scores: Floats,
) -> None:
    """Do the same for the response rate of the better group. The larger group wins a tie."""
    samples = weights.shape[1]
    size, size_before = np.zeros(samples), np.zeros(samples)
    responders, best_size = np.zeros(samples), np.zeros(samples)
    for place in range(len(order) - floor):
        i = order[place]
        for b in range(samples):
            size[b] += weights[i, b]
            responders[b] += weights[i, b] * response[i]
        if values[i] == values[order[place + 1]]:
            continue
        if place + 1 >= floor:
            for b in range(samples):
                rest = totals[0, b] - size[b]
                above, below = responders[b] / size[b], (totals[2, b] - responders[b]) / rest
                high = (side > 0) | ((side == 0) & (above >= below))
                rate, group = (above if high else below), (size[b] if high else rest)
                better = (
                    (size[b] > size_before[b])
                    & (min(size[b], rest) >= totals[1, b])
                    & (totals[2, b] > 0)
                    & (totals[2, b] < totals[0, b])
                    & ((rate > scores[b]) | ((rate == scores[b]) & (group > best_size[b])))
                )
                scores[b] = rate if better else scores[b]
                best_size[b] = group if better else best_size[b]
                best[b] = place if better else best[b]
        for b in range(samples):
            size_before[b] = size[b]


@_loop
def _sweep_benefit(
    values: Floats,
    order: Integers,
    floor: int,
    weights: Floats,
    residual: Floats,
    totals: Floats,
    side: int,
    best: Floats,
    scores: Floats,
) -> None:
    """Do the same for the contrast between the two groups' residuals."""
    samples = weights.shape[1]
    size, size_before = np.zeros(samples), np.zeros(samples)
    u, v, whole = np.zeros(samples), np.zeros(samples), np.zeros(samples)
    for i in order:
        for b in range(samples):
            whole[b] += weights[i, b] * residual[i] ** 2
    for place in range(len(order) - floor):
        i = order[place]
        r = residual[i]
        for b in range(samples):
            size[b] += weights[i, b]
            u[b] += weights[i, b] * r
            v[b] += weights[i, b] * r * r
        if values[i] == values[order[place + 1]]:
            continue
        if place + 1 >= floor:
            for b in range(samples):
                share = v[b] / whole[b]
                excess, variance = u[b] - share * totals[2, b], v[b] * (1 - share)
                chi2 = excess * excess / variance
                better = (
                    (size[b] > size_before[b])
                    & (min(size[b], totals[0, b] - size[b]) >= totals[1, b])
                    & (variance > 1e-9)
                    & (side * excess >= 0)
                    & (chi2 >= scores[b] * (1 - 1e-12))
                )
                scores[b] = chi2 if better else scores[b]
                best[b] = place if better else best[b]
        for b in range(samples):
            size_before[b] = size[b]


@_loop
def _most_frequent(places: Floats, patients: int) -> int:
    """Give the commonest place, or -1. Of several, the one nearest the median of all places."""
    counts, valid = np.zeros(patients, np.int64), 0
    for place in places:
        if place >= 0:
            counts[int(place)] += 1
            valid += 1
    seen, twice_median = 0, 0
    for k in range(patients):
        for middle in ((valid - 1) // 2, valid // 2):
            if seen <= middle < seen + counts[k]:
                twice_median += k
        seen += counts[k]
    chosen, most, nearest = -1, 1, 2 * patients
    for k in range(patients):
        distance = abs(2 * k - twice_median)
        if counts[k] > most or (counts[k] == most and distance <= nearest):
            chosen, most, nearest = k, counts[k], distance
    return chosen
