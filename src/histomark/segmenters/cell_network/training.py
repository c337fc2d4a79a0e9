"""Teach the cell network from whatever was annotated: centres, classes, outlines or areas."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from histomark.arrays import Floats
from histomark.cytology.finder import CLASSES, TUMOUR
from histomark.recipes.settings import OptimiserSettings
from histomark.segmenters.cell_network.examples import Examples
from histomark.segmenters.cell_network.lessons import Lesson
from histomark.segmenters.cell_network.network import (
    CellNetwork,
    Maps,
)
from histomark.training.devices import mixed_precision
from histomark.training.loop import Epoch, Step, fit
from histomark.training.optimiser import Optimiser

CROPS, TWINS = 10, 3
"""Each step sees `CROPS` crops. The first `TWINS` come again, without their drawn DAB."""
STEPS_AN_EPOCH = 100
_CLASS_WEIGHTS = {"other": 1.1, "tumour": 0.9, "lymphocyte": 1.2}


def teach(
    network: CellNetwork,
    lessons: Sequence[Lesson],
    shares: Floats,
    *,
    epochs: int,
    rates: tuple[float, float],
    seed: int,
    restain: float = 0.4,
    checkpoint: Path | None = None,
    on_epoch: Callable[[Epoch], None] | None = None,
) -> list[Epoch]:
    """Train in place. Lessons are drawn by `shares`, and `restain` of the crops are restained.

    The learning rate falls in a straight line from the first of `rates` to the second.
    """
    device, examples = next(network.parameters()).device, Examples(lessons, shares, restain)

    def steps(rng: np.random.Generator) -> Iterator[Step]:
        for _ in range(STEPS_AN_EPOCH):
            crops = [examples.draw(rng, twin=n < TWINS) for n in range(CROPS)]
            pictures = [crop[0][0] for crop in crops] + [crop[0][1] for crop in crops[:TWINS]]
            targets = torch.from_numpy(np.stack([crop[1] for crop in crops + crops[:TWINS]]))
            with mixed_precision(device):
                maps = network(torch.from_numpy(np.stack(pictures)).to(device))
            yield [_loss(maps, targets.to(device))]

    def set_rate(optimiser: Optimiser) -> None:
        step = int(next(iter(optimiser.state.values()), {"step": 0})["step"])
        rate = np.interp(step, (0, 50, epochs * STEPS_AN_EPOCH), (rates[0] / 20, *rates))
        for group in optimiser.param_groups:
            group["lr"] = float(rate * group["factor"])

    settings = OptimiserSettings(
        learning_rate=rates[0], weight_decay=0.05, epochs=epochs, patience=0
    )
    return fit(
        network,
        steps,
        settings,
        seed=seed,
        checkpoint=checkpoint,
        on_epoch=on_epoch,
        groups=[([*network.stem.parameters(), *network.stages.parameters()], 0.6)],
        before_update=set_rate,
    )


def _loss(maps: Maps, targets: Tensor) -> Tensor:
    heat, sure, allowed, epithelium, nucleus, outline, prior = targets.unbind(1)

    def binary(logits: Tensor, truth: Tensor, weight: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, truth.clamp(max=1), weight)

    loss = 8 * binary(maps.centre, F.avg_pool2d(heat, 2), F.avg_pool2d(sure, 2))
    loss += 2 * binary(maps.nucleus, nucleus, outline * (nucleus < 2))
    allowed, epithelium = allowed[:, 2::4, 2::4].long(), epithelium[:, 2::4, 2::4]
    loss += 0.4 * binary(maps.epithelium, epithelium, (epithelium < 2).float())

    # A class counts where a nucleus is: at its mark, or else where the network itself sees one.
    unmarked = F.avg_pool2d(sure, 4) < 0.9
    cell = torch.maximum(
        F.avg_pool2d(heat, 4), unmarked * F.avg_pool2d(maps.centre.detach().sigmoid(), 2) ** 2
    )
    chances = maps.classes.softmax(1)
    kinds = torch.stack([allowed >> bit & 1 for bit in range(len(CLASSES))], 1)
    weights = torch.tensor([_CLASS_WEIGHTS[name] for name in CLASSES], device=cell.device)
    weight = cell * (kinds * weights[:, None, None]).sum(1) / kinds.sum(1).clamp(min=1)
    weight *= torch.where(allowed == 2**TUMOUR, prior[:, 2::4, 2::4], 1)
    surprise = -(0.97 * (chances * kinds).sum(1) + 0.01).log()
    loss += (weight * surprise).sum() / (weight.sum() + 50)
    change = (chances[:TWINS] - chances[-TWINS:]).square().sum(1)
    return loss + 4 * (cell[:TWINS] * change).sum() / (cell[:TWINS].sum() + 20)
