"""Choose a cut for each readout, cross-validate that choice, and test it by permutation."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import chdtrc

from histomark.arrays import Floats
from histomark.errors import InputError
from histomark.runtime.cores import available_cores
from histomark.runtime.progress import track
from histomark.runtime.workers.forks import can_fork, on_forks
from histomark.stats.intervals import Z_95
from histomark.stats.two_groups import call
from histomark.trials.search import Search
from histomark.trials.studies import SIDES, Study, study_of

MIN_PATIENTS = 10
MAX_CORRELATION = 0.99


def uninformative(readouts: pd.DataFrame) -> dict[str, str]:
    """Give the reason against each readout that is mostly unknown or nearly constant."""
    reasons = {}
    for name, values in readouts.items():
        counts = values.value_counts().to_numpy()
        if counts.sum() < MIN_PATIENTS:
            reasons[name] = f"fewer than {MIN_PATIENTS} patients have a value"
        elif len(counts) == 1:
            reasons[name] = "constant"
        elif 10 * len(counts) < counts.sum() and counts[0] > 19 * counts[1]:
            reasons[name] = "nearly constant"
    return reasons


def redundant(readouts: pd.DataFrame) -> dict[str, str]:
    """Give each readout that ranks patients as another does, and that other one.

    Of the closest pair, the one with more missing values goes, or else the one that correlates
    more with all that are left, or else the later one. This repeats until no pair is too close.
    """
    closeness = (
        readouts.corr("spearman", min_periods=MIN_PATIENTS).abs().fillna(0).to_numpy().copy()
    )
    np.fill_diagonal(closeness, 0)
    missing, names = readouts.isna().sum().to_numpy(), readouts.columns
    pairs = np.argwhere(np.triu(closeness) >= MAX_CORRELATION)
    twins: dict[str, str] = {}
    for pair in pairs[np.argsort(-closeness[tuple(pairs.T)].round(12), kind="stable")]:
        if not any(names[i] in twins for i in pair):
            kept, gone = sorted(pair, key=lambda i: (missing[i], closeness[i].sum().round(9), i))
            twins[names[gone]] = names[kept]
            closeness[:, gone] = 0
    return twins


T = TypeVar("T")
_AT_ONCE = 25
OBJECTIVES = ("logrank", "response")
_LIMITS = {"bootstraps": 10_000, "repeats": 100_000, "permutations": 100_000}
COLUMNS = (
    "rank readout cut positives logrank_chi2 p_cv p_adjusted benefit patients prevalence "
    "p_optimistic hazard_ratio hazard_ratio_low hazard_ratio_high cut_low cut_high cut_votes "
    "cv_chi2 cv_hazard_ratio cv_hazard_ratio_low cv_hazard_ratio_high cv_prevalence"
)
PREDICTIVE_COLUMNS = (
    "rank readout cut positives interaction_chi2 p_cv p_adjusted benefit patients prevalence "
    "p_optimistic cut_low cut_high cut_votes cv_chi2 cv_prevalence"
)


@dataclass(frozen=True)
class Protocol:
    """The settings of a search. The defaults are those of the QCS paper, and 0 turns a step off."""

    objective: str = "logrank"
    benefit: str = "either"
    min_share: float = 0.2
    bootstraps: int = 50
    folds: int = 5
    repeats: int = 300
    permutations: int = 1200
    seed: int = 0

    def __post_init__(self) -> None:
        allowed = {
            "objective": (self.objective in OBJECTIVES, " or ".join(OBJECTIVES)),
            "benefit": (self.benefit in SIDES, "either, high or low"),
            "min_share": (0 < self.min_share <= 0.5, "a share above 0 and at most 0.5"),
            "folds": (self.folds == 0 or self.folds >= 2, "2 or more, or 0 for none"),
            "seed": (self.seed >= 0, "0 or more"),
        }
        for name, most in _LIMITS.items():
            allowed[name] = (0 <= getattr(self, name) <= most, f"0 to {most}")
        for name, (valid, remedy) in allowed.items():
            if not valid:
                option = name.replace("_", "-")
                raise InputError(f"--{option} cannot be '{getattr(self, name)}'. Use {remedy}.")

    @property
    def cross_validates(self) -> bool:
        """Whether cuts are tested on held-out patients."""
        return self.folds > 0 and self.repeats > 0


@dataclass(frozen=True, eq=False)
class Discovery:
    """What a search found.

    `table` has a row for each readout, best first. `bootstrap_cuts` has a column for each searched
    readout. So has `held_out`: the patients' calls in that readout's median repeat.
    """

    table: pd.DataFrame
    bootstrap_cuts: pd.DataFrame
    held_out: Callable[[str], pd.Series]

    @property
    def searched(self) -> int:
        """How many readouts were searched."""
        return int(self.bootstrap_cuts.shape[1])


def discover(
    readouts: pd.DataFrame, outcomes: pd.DataFrame, protocol: Protocol, threads: int | None = None
) -> Discovery:
    """Run the protocol. Both tables have a row for each patient, in the same order.

    `outcomes` has `time` and `event`, or `response`, or all three. Only a readout may be NaN, and
    a response that is not the objective. With `treated` (1 or 0), the search is for the cut at
    which the treatment's effect differs most.
    """
    if protocol.cross_validates and protocol.folds > len(readouts):
        raise InputError(f"--folds {protocol.folds} is more than the {len(readouts)} patients.")
    # Random draws follow this order, so the order of a table's rows does not change the result.
    keys = [*readouts[sorted(readouts)].to_numpy(float).T, *outcomes.to_numpy(float).T[::-1]]
    order = np.lexsort(keys)
    readouts, outcomes = readouts.iloc[order], outcomes.iloc[order]

    notes = {name: f"not estimable: {why}" for name, why in uninformative(readouts).items()}
    twins = redundant(readouts.drop(columns=list(notes)))
    notes |= {name: f"not searched: ranks patients as {twin} does" for name, twin in twins.items()}
    names = [name for name in readouts if name not in notes]
    study = study_of(
        readouts[names].to_numpy(float).T,
        {name: column.to_numpy(float) for name, column in outcomes.items()},
        protocol,
    )
    fit = study.locked()
    repeats = protocol.repeats if protocol.cross_validates and names else 0
    with warnings.catch_warnings():
        # NaN is the right summary of a readout that has no valid cut.
        warnings.filterwarnings("ignore", "All-NaN|Mean of empty|invalid value", RuntimeWarning)
        columns = _fitted(study, fit)
        runs = _each(study.repeat, repeats, "Cross-validating", threads)
        measured = {key: np.array([run[key] for run in runs]) for key in (runs[0] if runs else ())}
        columns |= _cross_validated(measured) | _tested(study, measured, threads)

    table = pd.DataFrame(columns, index=pd.Index(names, dtype=object))
    fitted = study.statistics(call(study.values, fit.chosen[:, None]))
    ranks = [-fit.scores.mean(axis=1).round(9), -fitted[study.objective_test].round(9)]
    table = table.iloc[np.lexsort(ranks)]
    why = f"no cut leaves {100 * protocol.min_share:g}% on each side with outcomes to compare"
    notes = dict.fromkeys(table.index[table["cut"].isna()], f"not estimable: {why}") | notes

    def held_out(name: str) -> pd.Series:
        row = names.index(name)
        repeat = int(np.argsort(measured["chi2"][:, row], kind="stable")[(len(runs) - 1) // 2])
        return pd.Series(study.calls_of_repeat(repeat)[row], readouts.index)

    first = PREDICTIVE_COLUMNS if "treated" in outcomes else COLUMNS
    ranked = _ranked(table.dropna(subset="cut"), notes, first.split())
    return Discovery(ranked, pd.DataFrame(fit.cuts.T, columns=names), held_out)


def _tested(study: Study, measured: dict[str, Floats], threads: int | None) -> dict[str, Floats]:
    """Give the permutation p-values, of the `measured` repeats or else of one plain search."""
    count = study.protocol.permutations if len(study.values) else 0
    nulls, columns = _each(study.permutation, count, "Permuting", threads), {}
    for test in nulls[0] if nulls else ():
        observed = np.median(measured[test], axis=0) if measured else study.unvalidated()[test]
        single, adjusted = permutation_p(observed, np.array([null[test] for null in nulls]))
        suffix = "" if test == "chi2" else "_response"
        columns[f"p_adjusted{suffix}"] = adjusted
        columns[f"p_cv{suffix}"] = single if measured else np.full(len(single), np.nan)
    return columns


def permutation_p(observed: Floats, nulls: Floats) -> tuple[Floats, Floats]:
    """Give p against each readout's own `nulls` (permutations, readouts), and their maximum."""
    reached = observed * (1 - 1e-9)
    own, adjusted = (
        (1 + (null >= reached).sum(axis=0)) / (len(nulls) + 1)
        for null in (nulls, nulls.max(axis=1, keepdims=True))
    )
    return own, adjusted


def _each(work: Callable[[int], T], count: int, description: str, threads: int | None) -> list[T]:
    """On a small trial, threads spend most of their time waiting for the interpreter."""
    cores = threads or available_cores()
    if can_fork():
        shares = [range(count)[start : start + _AT_ONCE] for start in range(0, count, _AT_ONCE)]
        done: Iterator[list[T]] = on_forks(
            [partial(list, map(work, share)) for share in shares], cores
        )
        return list(track(chain.from_iterable(done), description, count))
    with ThreadPoolExecutor(cores) as pool:
        try:
            return list(track(pool.map(work, range(count)), description, count))
        finally:
            pool.shutdown(cancel_futures=True)


def _fitted(study: Study, fit: Search) -> dict[str, NDArray[Any]]:
    """Describe each chosen cut in the patients who chose it."""
    calls = call(study.values, fit.chosen[:, None])
    columns = {
        "cut": fit.chosen,
        "positives": np.nansum(calls, axis=1),
        "patients": np.isfinite(calls).sum(axis=1),
        "prevalence": np.nanmean(calls, axis=1),
    }
    if study.protocol.bootstraps:
        columns["cut_low"], columns["cut_high"] = _central(fit.cuts.T)
        columns["cut_votes"] = (fit.cuts == fit.chosen[:, None]).mean(axis=1)
    signed = study.signed(calls)
    columns["p_optimistic"] = chdtrc(1, signed["chi2"] ** 2)
    side = study.side or signed[study.objective_test]
    columns["benefit"] = np.broadcast_to(np.where(side < 0, "low", "high"), len(calls))
    cuts = np.array([len(np.unique(row[~np.isnan(row)])) - 1 for row in study.values])
    return columns | study.fitted(calls, searched_z(cuts, study.protocol.min_share))


def searched_z(cuts: NDArray[np.int64], min_share: float) -> Floats:
    """How many standard errors cover 95% for every cut of every readout, and so for the best.

    Each readout, with its number of `cuts`, takes an equal part of the 5%. Its bound is the tighter
    of Bonferroni's, and Miller and Siegmund's for the largest of all cuts' statistics.
    """
    z = np.arange(Z_95, 9, 0.005)
    density = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    any_cut = density * ((z - 1 / z) * 2 * np.log((1 - min_share) / min_share) + 4 / z)
    missed = np.minimum(any_cut, cuts[:, None] * chdtrc(1, z**2))
    return z[(len(cuts) * missed <= 0.05 + 1e-9).argmax(axis=1)]


def _cross_validated(measured: dict[str, Floats]) -> dict[str, Floats]:
    """Summarise arrays of (repeats, readouts)."""
    columns = {}
    for name, values in measured.items():
        if name.endswith("_ratio"):
            # A repeat with no events in one group still ranks, as 0 or infinity.
            middle = np.nanquantile(values, 0.5, axis=0, method="lower")
            for suffix, ratio in zip(
                ("", "_low", "_high"), (middle, *_central(values)), strict=True
            ):
                columns[f"cv_{name}{suffix}"] = np.where(
                    (ratio > 0) & (ratio < np.inf), ratio, np.nan
                )
        else:
            columns[f"cv_{name}"] = (np.median if "chi2" in name else np.nanmean)(values, axis=0)
    return columns


def _central(values: Floats) -> tuple[Floats, Floats]:
    """The values that bound the middle 95% of each column."""
    return (
        np.nanquantile(values, 0.025, axis=0, method="lower"),
        np.nanquantile(values, 0.975, axis=0, method="higher"),
    )


def _ranked(table: pd.DataFrame, notes: dict[str, str], first: list[str]) -> pd.DataFrame:
    """Number the rows, and add those of the readouts that have no cut."""
    table = table.assign(rank=range(1, len(table) + 1)).reindex([*table.index, *notes])
    table = table.assign(readout=table.index, note=[notes.get(name, "") for name in table.index])
    table = table.reindex(columns=list(dict.fromkeys([*first, *table])))
    counts = dict.fromkeys(("rank", "positives", "patients"), "Int64")
    return table.astype(counts).reset_index(drop=True)
