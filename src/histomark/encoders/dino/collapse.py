"""Measures that tell whether an encoder still tells tiles apart."""

from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from histomark.encoders.dino.settings import DinoSettings

PATIENCE = 2
MIN_SPREAD = 1e-3
MIN_RANK = 2.0
MIN_INFORMATION = 0.01
MIN_INFORMATION_KEPT = 0.05


class Variety(NamedTuple):
    """How much the teacher's answers differ among a fixed set of tiles."""

    spread: float
    """The mean cosine distance between two tiles' features."""
    rank: float
    """The effective number of directions in which the features vary."""
    information: float
    """What the teacher's choice of prototypes says about the tile, in nats."""

    def collapse(self, first_information: float = 0.0) -> str:
        """In what way the encoder has collapsed since it started. Empty if it has not."""
        if not self.spread >= MIN_SPREAD:
            return f"all tiles get nearly the same features (spread {self.spread:.1e})"
        if not self.rank >= MIN_RANK:
            return f"the features vary in one direction only (effective rank {self.rank:.2f})"
        if not self.information >= least_information(first_information):
            return f"the teacher answers alike for all tiles ({self.information:.1e} nats)"
        return ""


def least_information(first: float) -> float:
    """The information below which a teacher that began with `first` has collapsed."""
    return max(MIN_INFORMATION, MIN_INFORMATION_KEPT * first)


def lasting_collapse(history: pd.DataFrame, settings: DinoSettings) -> str:
    """The collapse for which a run must stop, if any. One during the warm-up may still mend."""
    measured = [Variety(*row) for row in history[[*Variety._fields]].to_numpy()]
    last = [variety.collapse(measured[0].information) for variety in measured[-PATIENCE:]]
    epoch = len(history) - 1
    settled = epoch - PATIENCE >= settings.warm_up * settings.epochs
    return last[-1] if epoch == settings.epochs or (settled and all(last)) else ""


def measure_variety(features: Tensor, answers: Tensor) -> Variety:
    """From features (tiles, D) and the teacher's probabilities (tiles, prototypes)."""
    unit = torch.nn.functional.normalize(features.cpu().double(), dim=1)
    strengths = torch.linalg.svdvals((unit - unit.mean(0)).nan_to_num())
    rank = _entropy(strengths / strengths.sum().clamp_min(1e-300)).exp()
    information = _entropy(answers.cpu().mean(0)) - _entropy(answers.cpu()).mean()
    return Variety(float(unit.var(0).sum()), float(rank), max(float(information), 0.0))


def _entropy(shares: Tensor) -> Tensor:
    return torch.special.entr(shares).sum(-1)
