"""Users' own aggregators: find them without running unasked code, and check their contract.

A model's file may come from anyone, so a name in it is only ever looked up. Code is imported if
the user named it, or installed it under our entry point.
"""

import importlib
import re
import sys
from collections.abc import Callable, Iterable
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path

import torch
from torch import Tensor

from histomark.errors import InputError
from histomark.mil.aggregator import Aggregator, Batch
from histomark.training.loop import seeded

ENTRY_POINT = "histomark.aggregators"
_IMPORT_PATH = re.compile(r"(\w+(?:\.\w+)*):(\w+)")
_TRIAL_TILES = (9, 5)
TOLERANCE = 1e-3


def installed() -> EntryPoints:
    """The aggregators that installed packages offer."""
    return entry_points(group=ENTRY_POINT)


def import_named(names: Iterable[str]) -> None:
    """Import the import paths among names that the user gave, also from the working folder."""
    for path in filter(None, map(_IMPORT_PATH.fullmatch, names)):
        if path[1] not in sys.modules:
            sys.path.append(here := str(Path.cwd()))
            importlib.invalidate_caches()
            try:
                _importing(path[0], importlib.import_module, path[1])
            finally:
                del sys.path[-1 - sys.path[::-1].index(here)]


def find_own(name: str) -> type[Aggregator] | None:
    """The class that is installed under this name, or that this import path has been loaded for."""
    path = _IMPORT_PATH.fullmatch(name)
    if path and path[1] in sys.modules:
        found = vars(sys.modules[path[1]]).get(path[2])  # `getattr` could import lazily
    elif offers := {e.value: e for e in installed() if name in (e.name, e.value)}:
        if len(offers) > 1:
            raise InputError(
                f"The aggregator '{name}' could be {' or '.join(offers)}. Name one of those."
            )
        found = _importing(name, offers.popitem()[1].load)
    elif path:
        raise InputError(
            f"This model needs the code {name}, which is not part of histomark and was not run. "
            f"If you trust it, add --aggregator {name}."
        )
    else:
        return None
    if not (isinstance(found, type) and issubclass(found, Aggregator)):
        raise InputError(f"'{name}' names no subclass of histomark.mil.aggregator.Aggregator.")
    return found


def _importing(name: str, load: Callable[..., object], *arguments: str) -> object:
    try:
        return load(*arguments)
    except ImportError as error:
        raise InputError(
            f"The aggregator '{name}' cannot be imported ({error}). Install it, or run the "
            "command in the folder that holds it."
        ) from None


def _trial_bags(width: int) -> Batch:
    """Two bags that are always the same. The second is padded, with values that are not zero."""
    longest = max(_TRIAL_TILES)
    features = torch.arange(2.0 * longest * width).mul(0.7).sin().view(2, longest, width)
    mask = torch.arange(longest) < torch.tensor(_TRIAL_TILES)[:, None]
    positions = torch.tensor([divmod(tile, 3) for tile in range(longest)]).float()
    return Batch(features, mask, positions.expand(2, -1, -1))


@torch.no_grad()
def trial_outputs(aggregator: Aggregator, width: int) -> Tensor:
    """The outputs for fixed bags, by which a stored model notices that its code has changed."""
    bags, device = _trial_bags(width), next(aggregator.parameters()).device
    return aggregator.eval()(Batch(*(part.to(device) for part in vars(bags).values()))).cpu()


@torch.no_grad()
def check_contract(name: str, build: Callable[[], Aggregator], width: int, outputs: int) -> None:
    """Refuse an aggregator whose predictions or explanations would be wrong with no error."""

    def require(met: bool, rule: str) -> None:
        if not met:
            raise InputError(f"The aggregator '{name}' cannot be used: {rule}.")

    def same(first: Tensor, second: Tensor) -> bool:
        return torch.allclose(first, second, rtol=TOLERANCE, atol=1e-5)

    with seeded(0):
        aggregator, bags = build().eval(), _trial_bags(width)
        found, pooled = aggregator(bags), aggregator.pool(bags)
        require(
            found.shape == (2, outputs) and bool(found.isfinite().all()),
            f"for 2 bags it must give finite outputs of shape (2, {outputs}), and the shape is "
            f"{tuple(found.shape)}",
        )
        require(
            same(found, aggregator(bags)), "in evaluation mode it must give one result every time"
        )
        require(
            same(found, aggregator.head(pooled.vector)),
            "explanations need its outputs to be head(pool(bags).vector), so leave `forward` alone",
        )
        alone = Batch(*(part[1:, : _TRIAL_TILES[1]] for part in vars(bags).values()))
        require(
            same(found[1:], aggregator(alone)),
            "a bag's result depends on padding or on the other bags. Use bags.mask, bags.mean and "
            "bags.softmax",
        )
        require(
            pooled.attention is None
            or (
                pooled.attention.shape == bags.mask.shape
                and same((pooled.attention * bags.mask).sum(1), torch.ones(2))
            ),
            "its attention must be (bags, tiles), and sum to 1 over each bag's real tiles",
        )
