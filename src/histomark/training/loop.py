"""The training loop that every network shares."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from histomark.errors import InputError
from histomark.garbage import collect_young
from histomark.recipes.settings import OptimiserSettings
from histomark.runtime.files import atomic_path
from histomark.training.optimiser import Optimiser

MAX_GRADIENT_NORM = 5.0

Step = Iterable[Tensor]
"""The losses of one update. Each is back-propagated before the next is computed."""

Groups = Sequence[tuple[Iterable[nn.Parameter], float]]
"""Parameters with a factor on their learning rate. Those in no group have the factor 1."""

Adjustment = Callable[[Optimiser], None]


@dataclass(frozen=True)
class Epoch:
    """The mean losses of one pass over the training data."""

    training_loss: float
    validation_loss: float | None


@contextmanager
def seeded(*seed: int) -> Iterator[np.random.Generator]:
    """Seed torch inside the block and yield a NumPy generator. The caller's state is restored."""
    rng = np.random.default_rng(seed)
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=devices):
        torch.manual_seed(int(rng.integers(2**63)))
        yield rng


def fit(
    network: nn.Module,
    steps: Callable[[np.random.Generator], Iterable[Step]],
    settings: OptimiserSettings,
    *,
    seed: int,
    validate: Callable[[], float] | None = None,
    checkpoint: Path | None = None,
    on_epoch: Callable[[Epoch], None] | None = None,
    groups: Groups | None = None,
    before_update: Adjustment | None = None,
    saves: bool = True,
    start_counts: bool = False,
    save_every_s: float = 0.0,
) -> list[Epoch]:
    """Train `network` in place, and return its history.

    `steps` yields the updates of one epoch. With `validate`, which returns a loss, and a patience
    above 0, training stops early and the best epoch's weights are kept. With a `checkpoint`, an
    epoch is saved there if `save_every_s` have passed, and a later call goes on from it. Every
    epoch has its own seed, so a resumed run equals an undisturbed one. With `start_counts`, the
    weights that the network came with are kept unless an epoch does better.

    `before_update` runs once the gradients are known, and may change them or the optimiser's
    rates. Of several processes that share a checkpoint, all but one pass `saves=False`.
    """
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimiser = Optimiser(_grouped(parameters, groups or ()), settings)
    history: list[Epoch] = []
    best: dict[str, Tensor] = {}
    stops_early = validate is not None and settings.patience > 0
    start: list[Epoch] = []
    if start_counts and stops_early and validate:
        with torch.no_grad():
            network.eval()
            start, best = [Epoch(math.nan, validate())], _weights(network)
    if checkpoint is not None and checkpoint.exists():
        saved = _read_checkpoint(checkpoint)
        network.load_state_dict(saved["network"])
        optimiser.load_state_dict(saved["optimiser"])
        history, best = [Epoch(**epoch) for epoch in saved["history"]], saved["best"]

    def finished() -> bool:
        stale = stops_early and history and _epochs_since_best(start + history) >= settings.patience
        return bool(stale) or len(history) >= settings.epochs

    saved_at = time.monotonic()
    while not finished():
        cuts = len(history) // settings.decay_every if settings.decay_every else 0
        for group in optimiser.param_groups:
            group["lr"] = group["factor"] * settings.learning_rate * settings.decay**cuts
        with seeded(seed, len(history)) as rng:
            network.train()
            losses = [_update(step, optimiser, parameters, before_update) for step in steps(rng)]
            network.eval()
            with torch.no_grad():
                history.append(Epoch(float(np.mean(losses)), validate() if validate else None))
        if stops_early and _epochs_since_best(start + history) == 0:
            best = _weights(network)
        due = time.monotonic() - saved_at >= save_every_s or finished()
        if checkpoint is not None and saves and due:
            saved_at = time.monotonic()
            state = {"network": network.state_dict(), "optimiser": optimiser.state_dict()}
            # Given a path, torch would report a full disk without its cause.
            with atomic_path(checkpoint) as partial, partial.open("wb") as file:
                torch.save(state | {"best": best, "history": [*map(asdict, history)]}, file)
        collect_young()
        if on_epoch is not None:
            on_epoch(history[-1])
    if best:
        network.load_state_dict(best)
    network.eval()
    return history


def _weights(network: nn.Module) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in network.state_dict().items()}


def _read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # torch has many errors for these, and one advises running the file's code
        raise InputError(
            f"The checkpoint {path} is damaged, or holds more than weights. Delete it, and run "
            "the command again."
        ) from None


def _update(
    step: Step,
    optimiser: Optimiser,
    parameters: list[nn.Parameter],
    before_update: Adjustment | None,
) -> float:
    for parameter in parameters:
        parameter.grad = None
    total = 0.0
    for loss in step:
        loss.backward()
        total += loss.item()
    if not math.isfinite(total):
        raise InputError(
            "Training diverged: the loss is not finite. Lower optimiser.learning_rate."
        )
    if before_update is not None:
        before_update(optimiser)
    nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
    optimiser.step()
    return total


def _epochs_since_best(history: list[Epoch]) -> int:
    losses = np.array([epoch.validation_loss for epoch in history], dtype=float)
    return len(history) - 1 - int(np.nan_to_num(losses, nan=np.inf).argmin())


def _grouped(parameters: list[nn.Parameter], groups: Groups) -> list[dict[str, Any]]:
    """The optimiser's groups: those given, in order, and then the other parameters."""
    given = [([p for p in members if p.requires_grad], factor) for members, factor in groups]
    taken = {parameter for members, _ in given for parameter in members}
    given.append(([parameter for parameter in parameters if parameter not in taken], 1.0))
    return [{"params": members, "factor": factor} for members, factor in given if members]
