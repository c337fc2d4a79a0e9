"""One figure from several hospitals' figures, and the range to expect at another."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from scipy.special import chdtri, stdtr, stdtrit

from histomark.arrays import Floats
from histomark.stats.intervals import CROSS_VALIDATED, Z_95, Estimate
from histomark.stats.performance import HEADLINES, SPANS, headline

FEWEST = 5
"""A hospital is pooled if it has this many of each class, or events, or twice as many values."""


@dataclass(frozen=True)
class RandomEffects:
    """The mean with its 95% interval, the 95% prediction interval, and the variance between."""

    mean: Estimate
    new: Estimate
    tau2: float


def random_effects(effects: Floats, variances: Floats, widening: float = 1.0) -> RandomEffects:
    """Pool two or more effects, with Paule and Mandel's variance between them.

    The mean's interval is Knapp and Hartung's, and never narrower than with a known variance. Under
    this variance those rules come to a t interval. The prediction interval needs three effects.
    """
    count = len(effects)

    def fit(tau2: Any) -> tuple[Any, Any, Any]:
        """For each variance between: the mean, its variance, and Cochran's Q."""
        weights = 1 / np.add.outer(tau2, variances)
        mean = weights @ effects / weights.sum(-1)
        spread = (weights * np.subtract.outer(mean, effects) ** 2).sum(-1)
        return mean, widening**2 / weights.sum(-1), spread

    tau2, observed = 0.0, effects.var(ddof=1)
    if fit(0.0)[2] > count - 1:
        tau2 = float(scipy.optimize.brentq(lambda tau2: fit(tau2)[2] - count + 1, 0, 2 * observed))
    mean, variance, _ = map(float, fit(tau2))
    half = float(stdtrit(count - 1, 0.975)) * math.sqrt(variance)
    new = Estimate(mean)
    if count > 2:
        # A few hospitals often show no variance between them where there is some, and a range that
        # trusts this is too narrow. So it is a mixture over the variances that Q makes plausible.
        grid = np.r_[np.geomspace(1e3, 1e-4, 200) * max(observed, variances.min()), 0]
        plausible = np.interp(chdtri(count - 1, (np.arange(40) + 0.5) / 40), fit(grid)[2], grid)
        centres, errors, _ = fit(plausible)
        scales = np.sqrt(errors + plausible)

        def beyond(limit: float, share: float) -> float:
            return float(stdtr(count - 1, (limit - centres) / scales).mean()) - share

        ends = mean - 20 * scales.max(), mean + 20 * scales.max()
        low, high = (
            float(scipy.optimize.brentq(beyond, *ends, args=(share,))) for share in (0.025, 0.975)
        )
        new = Estimate(mean, low, high)
    return RandomEffects(Estimate(mean, mean - half, mean + half), new, tau2)


def information(kind: str, truth: Floats) -> float:
    """What a headline's precision grows with, or 0 for too few patients to pool."""
    if kind == "regression":
        return len(truth) - 3 if len(truth) >= 2 * FEWEST and np.ptp(truth) else 0
    if kind == "survival":
        return float(events) if (events := truth[:, 1].sum()) >= FEWEST else 0
    sizes = np.unique(truth[:, 0], return_counts=True)[1]
    return float(1 / np.mean(1 / sizes)) if len(sizes) > 1 and sizes.min() >= FEWEST else 0


def across_sites(
    kind: str, sites: list[tuple[Floats, Floats]], *, cross_validated: bool = False
) -> RandomEffects | None:
    """Pool the headline of each site's (truth, scores), on the logit or Fisher's scale.

    A small site's own variance moves with its figure, which would bias the weights. So the sites
    share one variance for each unit of `information`.
    """
    span, rows = SPANS[HEADLINES[kind]], []
    for truth, scores in sites:
        if (size := information(kind, truth)) and not math.isnan(
            (found := headline(kind, truth, scores)).value
        ):
            # A perfect ranking is infinite on this scale, so it counts half a wrong pair.
            edge = (span.high - span.low) / (2 * size**2)
            value = min(max(found.value, span.low + edge), span.high - edge)
            reach = found.high - value if value < (span.low + span.high) / 2 else value - found.low
            inward = value + math.copysign(reach, (span.low + span.high) / 2 - value - 1e-12)
            error = abs(span.stretch(inward) - span.stretch(value)) / Z_95
            rows.append((span.stretch(value), size, error**2 * size))
    if len(rows) < 2:
        return None
    effects, sizes, units = np.array(rows).T
    variances = np.average(units, weights=sizes) / sizes
    pooled = random_effects(effects, variances, CROSS_VALIDATED if cross_validated else 1.0)
    mean, new = (
        Estimate(*(float(span.shrink(x)) for x in part.as_dict().values()))
        for part in (pooled.mean, pooled.new)
    )
    return RandomEffects(mean, new, pooled.tau2)
