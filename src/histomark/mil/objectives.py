"""What a network is asked to predict: its outputs, its loss and its scores."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

TINY = 1e-7


@dataclass(frozen=True)
class Objective:
    """Regression by least squares, and the interface of the other objectives."""

    outputs: int = 1
    ranks_only: ClassVar[bool] = False
    """Whether the loss compares patients, so that it needs a whole batch and fixes no zero."""

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of the losses of outputs (n, outputs), for targets (n, columns)."""
        return (outputs - targets)[:, 0].square() @ weights / 2

    def scores(self, outputs: Tensor) -> Tensor:
        """Outputs on the scale on which bags, slides and networks are averaged."""
        return outputs

    def unscore(self, scores: Tensor) -> Tensor:
        """Outputs that give these scores."""
        return scores

    def as_scores(self, targets: Tensor) -> Tensor:
        """The scores (n, outputs) of a perfect model. `loss` takes these as targets too."""
        return targets

    def units(self, targets: Tensor) -> tuple[float, float]:
        """The centre and the scale in which these training targets are learned."""
        return float(targets.mean()), float(targets.std(correction=0)) or 1.0

    def mean_loss(self, scores: Tensor, targets: Tensor) -> float:
        """The mean loss of patients' scores."""
        weights = scores.new_full((len(scores),), 1 / len(scores))
        return float(self.loss(self.unscore(scores), targets.to(scores.dtype), weights))


class Classification(Objective):
    """Cross-entropy. Targets number the classes, and scores are their probabilities."""

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        classes = targets[:, 0].long() if targets.shape[1] == 1 else targets
        return functional.cross_entropy(outputs, classes, reduction="none") @ weights

    def as_scores(self, targets: Tensor) -> Tensor:
        return functional.one_hot(targets[:, 0].long(), self.outputs).to(targets.dtype)

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def unscore(self, scores: Tensor) -> Tensor:
        logits = scores.clamp_min(TINY).log()
        return logits - logits.mean(-1, keepdim=True)

    def units(self, targets: Tensor) -> tuple[float, float]:
        return 0.0, 1.0


class Survival(Objective):
    """Cox's likelihood with Breslow's ties. Targets are (time, event), and scores log hazards."""

    ranks_only = True

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        before, order = (-targets[:, 0]).sort()
        risk, event, weights = outputs[order, 0], targets[order, 1], weights[order]
        last_tied = torch.searchsorted(before, before, right=True) - 1
        at_risk = (risk + weights.log()).logcumsumexp(0)[last_tied]
        return (at_risk - risk) @ (weights * event)

    def units(self, targets: Tensor) -> tuple[float, float]:
        return 0.0, 1.0
