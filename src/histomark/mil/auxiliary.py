"""Learn from a cohort's other labels, by softening the target towards what those predict.

A tumour that lacks a mutation, but has the subtype that goes with it, often looks as if it had it.
Teaching a plain "no" for it teaches noise. Only training patients' labels are ever read.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from histomark.mil.clinical import fit_clinical
from histomark.mil.objectives import Objective

# Labels that leave less than this share of a constant's loss are the target in another form.
COPY_LOSS = 0.15


def soften(
    labels: pd.DataFrame,
    targets: Tensor,
    inner: NDArray[np.integer],
    objective: Objective,
    share: float,
) -> Tensor:
    """The training patients' targets as scores, of which `share` is predicted from `labels`."""
    predicted = fit_clinical(labels, targets, inner, objective).held_out
    return objective.as_scores(targets).lerp(predicted, share)


def restates_target(
    labels: pd.DataFrame, targets: Tensor, inner: NDArray[np.integer], objective: Objective
) -> bool:
    """Whether the labels give the target away, so that softening leaves it as it was."""
    predicted = soften(labels, targets, inner, objective, 1.0)
    constant = objective.as_scores(targets).mean(0).expand_as(predicted)
    losses = [objective.mean_loss(scores, targets) for scores in (predicted, constant)]
    return losses[0] < COPY_LOSS * losses[1]
