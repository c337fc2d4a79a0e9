"""torch's Adam, AdamW and SGD steps, without its optimiser classes, which import its compiler."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from histomark.recipes.settings import OptimiserSettings

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimiser:
    """Each of `param_groups` has its `params`, `lr` and `weight_decay`, as in torch."""

    def __init__(self, groups: list[dict[str, Any]], settings: OptimiserSettings) -> None:
        rates = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay}
        self.param_groups: list[dict[str, Any]] = [rates | group for group in groups]
        self._settings = settings
        self.parameters: list[Tensor] = [p for group in groups for p in group["params"]]
        self.state: dict[Tensor, dict[str, Any]] = {}

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have a gradient."""
        update = self._sgd if self._settings.name == "sgd" else self._adam
        for group in self.param_groups:
            if moved := [p for p in group["params"] if p.grad is not None]:
                rates = {key: group[key] for key in ("lr", "weight_decay")}
                update(moved, [p.grad for p in moved], rates | {"maximize": False})

    def state_dict(self) -> dict[str, Any]:
        """The running averages, under each parameter's number."""
        numbered = enumerate(self.parameters)
        return {"state": {n: self.state[p] for n, p in numbered if p in self.state}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        for number, state in saved["state"].items():
            p = self.parameters[number]
            self.state[p] = {key: value.to(p.device) for key, value in state.items()}

    def _adam(self, moved: list[Tensor], gradients: list[Tensor], options: dict[str, Any]) -> None:
        for p in moved:
            if p not in self.state:
                self.state[p] = {key: torch.zeros_like(p) for key in _MOMENTS}
                self.state[p]["step"] = torch.zeros((), device=p.device)
        means, squares, steps = ([self.state[p][k] for p in moved] for k in (*_MOMENTS, "step"))
        options |= {"beta1": self._settings.momentum, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
        update = adamw if self._settings.name == "adamw" else adam
        update(moved, gradients, means, squares, [], steps, fused=True, **options)

    def _sgd(self, moved: list[Tensor], gradients: list[Tensor], options: dict[str, Any]) -> None:
        buffers = [self.state.get(p, {}).get("momentum_buffer") for p in moved]
        options |= {"momentum": self._settings.momentum, "dampening": 0, "nesterov": False}
        sgd(moved, gradients, buffers, **options)
        for p, buffer in zip(moved, buffers, strict=True):
            if buffer is not None:
                self.state[p] = {"momentum_buffer": buffer}
