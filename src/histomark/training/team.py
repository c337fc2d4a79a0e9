"""The processes that train one network together, as `torchrun` starts them."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from histomark.errors import HistomarkError, InputError
from histomark.training.devices import pick_device

T = TypeVar("T")

# One process may wait long for another to find the tissue of its slides.
PATIENCE = timedelta(hours=6)


class _Sum(torch.autograd.Function):
    """The sum over the processes, whose gradient is such a sum too."""

    @staticmethod
    def forward(_: Any, tensor: Tensor) -> Tensor:
        dist.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(_: Any, upstream: Tensor) -> Tensor:
        return _Sum.apply(upstream)


@dataclass(frozen=True)
class Team:
    """This process's place among `size` processes, of which `on_node` share its machine."""

    device: torch.device
    rank: int = 0
    size: int = 1
    on_node: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes the results."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """The value of every process, once all have got this far."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def by_leader(self, work: Callable[[], T]) -> T:
        """Do the work in one process. All get its result, or its error."""
        outcome: Any = None
        if self.leads:
            try:
                outcome = work()
            except HistomarkError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, HistomarkError):
            raise outcome
        return outcome

    def stack(self, tensor: Tensor) -> Tensor:
        """Every process's tensor (size, ...). Gradients flow back to the process that gave it."""
        if self.size == 1:
            return tensor[None]
        places = [tensor * (rank == self.rank) for rank in range(self.size)]
        return _Sum.apply(torch.stack(places))

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor, in place, by its mean over the processes."""
        if self.size == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors]) / self.size
        dist.all_reduce(flat)
        for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(mean.view_as(tensor))


@contextmanager
def join_team(device: str = "auto") -> Iterator[Team]:
    """Join the other processes if `torchrun` started several. On CUDA each takes its own GPU."""
    chosen, size = pick_device(device), int(os.environ.get("WORLD_SIZE", "1"))
    # Job schedulers set WORLD_SIZE too, but only torchrun counts the processes of a machine.
    if size == 1 or "LOCAL_WORLD_SIZE" not in os.environ:
        yield Team(chosen)
        return
    on_node = int(os.environ["LOCAL_WORLD_SIZE"])
    if chosen.type == "cuda":
        if chosen.index is not None or on_node > torch.cuda.device_count():
            raise InputError(
                f"Each of the {on_node} processes needs one of this machine's "
                f"{torch.cuda.device_count()} GPUs. Use --device cuda and --nproc-per-node gpu."
            )
        chosen = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(chosen)
    elif chosen.type != "cpu":
        raise InputError(f"Several processes cannot share the device {chosen}. Run one.")
    dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo", timeout=PATIENCE)
    try:
        yield Team(chosen, dist.get_rank(), size, on_node)
    finally:
        dist.destroy_process_group()
