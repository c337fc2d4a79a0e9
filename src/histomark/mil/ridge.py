"""Penalised linear models for any objective, with the penalty chosen on inner folds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from histomark.mil.network import group_means
from histomark.mil.objectives import Objective

# Ridge penalties on the summed loss, for inputs of unit total variance. Strongest first.
PENALTIES = tuple(np.logspace(2.5, -3, 12))
# The search ends once this many weaker penalties in a row were no better.
PATIENCE = 2

_pools = ThreadpoolController()


@dataclass(frozen=True)
class LinearFit:
    """Outputs are design @ slope + intercept. `held_out` has the patients' inner-fold scores."""

    slope: Tensor
    intercept: Tensor
    held_out: Tensor


def fit_linear(
    design: Tensor, owners: Tensor, targets: Tensor, inner: Tensor, objective: Objective
) -> LinearFit:
    """Fit the rows of `design`. `owners` gives each row's patient, who counts once in all.

    `targets` and `inner` (the folds) have a row for each patient.
    """
    unit = design.double().var(0, correction=0).sum().sqrt().clamp_min(1e-12)
    design, left_out = design.double() / unit, inner[owners] == inner.unique()[:, None]
    weights = 1 / owners.bincount().double()[owners]
    ridge = Ridge(design, targets[owners].double(), objective)
    trials: list[tuple[float, float, Tensor]] = []
    for penalty in PENALTIES:
        outputs = design.new_empty(len(design), objective.outputs)
        fits = ridge.solve(weights * ~left_out, penalty)
        for rows, slope, intercept in zip(left_out, *fits, strict=True):
            outputs[rows] = design[rows] @ slope + intercept
        scores = group_means(objective.scores(outputs), owners).float()
        loss = objective.mean_loss(scores, targets)
        trials.append((loss, penalty, scores))
        best = min(trials, key=lambda trial: trial[0])
        # Under the strongest penalties all fits are near the mean, and their order is noise.
        if penalty < 1 and all(trial is not best for trial in trials[-PATIENCE:]):
            break
    (slope,), (intercept,) = ridge.solve(weights[None], best[1])
    return LinearFit((slope / unit).float(), intercept.float(), best[2])


class Ridge:
    """Minimises an objective's weighted loss plus penalty / 2 times the squared slopes.

    It works on the design's principal axes, scaled by their curvature, where L-BFGS needs
    only a few steps and there are never more unknowns than rows.
    """

    def __init__(self, design: Tensor, targets: Tensor, objective: Objective) -> None:
        self.mean = design.mean(0)
        centred = design - self.mean
        wide = centred.shape[1] > len(centred)
        squares, vectors = torch.linalg.eigh(centred @ centred.T if wide else centred.T @ centred)
        kept = squares > 1e-10 * squares.max()
        self.squares, vectors = squares[kept], vectors[:, kept]
        self.axes = centred.T @ (vectors / self.squares.sqrt()) if wide else vectors
        self.rotated, self.targets, self.objective = centred @ self.axes, targets, objective

    def solve(self, weights: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
        """The slopes (fits, D, outputs) and intercepts for each row of `weights` (fits, rows).

        Rows of weight 0 take no part. The fits share one search, since a step costs little more
        for several than for one.
        """
        used, objective = weights > 0, self.objective
        targets, kept = self.targets[used.nonzero()[:, 1]], weights[used]
        sizes = used.sum(1).tolist() if objective.ranks_only else [len(kept)]
        places = used.flatten().nonzero()[:, 0]
        step = (self.squares / 3 + penalty).rsqrt()
        intercept_step = (weights.sum(1) / 3).rsqrt()[:, None, None]

        def loss(free: Tensor) -> Tensor:
            slope = free[..., 1:] * step
            outputs = slope @ self.rotated.T + free[..., :1] * intercept_step
            outputs = outputs.mT.flatten(0, 1).index_select(0, places)
            parts = (each.split(sizes) for each in (outputs, targets, kept))
            return sum(map(objective.loss, *parts), penalty / 2 * (slope**2).sum())

        free = minimise(loss, kept.new_zeros(len(weights), objective.outputs, len(step) + 1))
        slope = (free[..., 1:] * step) @ self.axes.T
        return slope.mT, (free[..., :1] * intercept_step)[..., 0] - slope @ self.mean


# SciPy's and torch's threads would take turns at tiny steps, each spinning while the other works.
@_pools.wrap(limits=1)  # type: ignore[untyped-decorator]
def minimise(loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """The float64 tensor at which a smooth loss is least, by L-BFGS."""

    @torch.enable_grad()
    def with_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        free = torch.tensor(flat.reshape(start.shape), requires_grad=True)
        value = loss(free)
        return value.item(), torch.autograd.grad(value, free)[0].numpy().ravel()

    options = {"maxiter": 200, "maxcor": 8, "ftol": 1e-10, "gtol": 1e-5}
    found = scipy.optimize.minimize(
        with_gradient, start.numpy().ravel(), jac=True, method="L-BFGS-B", options=options
    )
    return torch.from_numpy(found.x).reshape(start.shape)
