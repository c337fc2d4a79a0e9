from copy import deepcopy
from functools import partial

import pytest
import torch

from histomark.recipes.settings import OptimiserSettings
from histomark.training.optimiser import Optimiser

THEIRS = {
    "sgd": partial(torch.optim.SGD, momentum=0.8),
    "adam": partial(torch.optim.Adam, betas=(0.8, 0.999)),
    "adamw": partial(torch.optim.AdamW, betas=(0.8, 0.999)),
}


def descend(optimiser, weights, steps):
    for step in steps:
        for number, weight in enumerate(weights):
            weight.grad = (weight.detach() * (step + 1)).cos() if step % (number + 1) == 0 else None
        optimiser.step()


@pytest.mark.parametrize("name", THEIRS)
@pytest.mark.parametrize("taken_over_at", [0, 3])
def test_its_steps_equal_torchs_and_go_on_from_torchs_checkpoint(name, taken_over_at):
    weights = [torch.linspace(-1, size, size).requires_grad_() for size in (5, 3, 4)]

    def groups(members):
        return [{"params": members[2:], "lr": 0.3}, {"params": members[:2]}]

    theirs = THEIRS[name](groups(weights), lr=0.1, weight_decay=0.05)
    descend(theirs, weights, range(taken_over_at))
    copies = [weight.detach().clone().requires_grad_() for weight in weights]
    settings = OptimiserSettings(name=name, learning_rate=0.1, weight_decay=0.05, momentum=0.8)
    ours = Optimiser(groups(copies), settings)
    ours.load_state_dict(deepcopy(theirs.state_dict()))
    descend(theirs, weights, range(taken_over_at, 8))
    descend(ours, copies, range(taken_over_at, 8))
    torch.testing.assert_close(copies, weights)
