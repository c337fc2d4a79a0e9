"""A SuRe-Transformer training step at 1,200 tiles, against the same network with a dense mask.

Run `python -m benchmarks.sparse_attention`. It exits with 1 if the target is missed.
"""

import sys
import time
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from histomark.mil.aggregator import Batch
from histomark.mil.aggregators.sure import SureOptions, SureTransformer
from histomark.mil.tokens import per_bag
from histomark.training.devices import quick_products

MIN_SPEEDUP = 2.0
TILES, FEATURES, ROUNDS = 1200, 384, 5
PRINTED = "dense mask, as in the paper's equations"
FUSED = "dense mask in torch's fused attention, with our keys and last block"


class Printed(SureTransformer):
    """Each block keeps the top k of a random matrix in each ring, and masks all other scores."""

    def forward(self, bags: Batch) -> Tensor:
        distances = torch.cdist(bags.positions[0], bags.positions[0])
        ring = (distances.argsort().argsort() - 1) * self.options.rings // (TILES - 1)
        tokens = torch.cat([self.class_token, self.tiles(bags)])
        for block in self.blocks:
            chance, mask = torch.rand(TILES, TILES), torch.zeros(TILES, TILES, dtype=torch.bool)
            for number in range(self.options.rings):
                mask.scatter_(1, (chance * (ring == number)).topk(self.options.k).indices, True)
            attend = partial(masked_attention, hidden=~F.pad(mask, (1, 0, 1, 0), value=True))
            tokens = block(tokens, per_bag(attend, [TILES + 1]))
        return self.head(self.norm(tokens[:1]))


class Fused(SureTransformer):
    """Our keys and our last block, so that only the attention differs: torch's, with a mask."""

    def mixers(self, bags: Batch, lengths: list[int]) -> list:
        mixers = []
        for sparse in super().mixers(bags, lengths):
            mask = torch.zeros(TILES + 1, TILES + 1, dtype=torch.bool)
            owners = torch.repeat_interleave(torch.from_numpy(sparse.bounds).diff())
            mask[owners, sparse.keys] = True
            mixers.append(per_bag(partial(F.scaled_dot_product_attention, attn_mask=mask), lengths))
        return mixers


def masked_attention(query: Tensor, key: Tensor, value: Tensor, hidden: Tensor) -> Tensor:
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ value


def measure(quick: bool) -> dict[str, float]:
    """Each form's shortest CPU time for the draw, both passes and the update. They take turns."""
    torch.manual_seed(0)
    mask = torch.ones(1, TILES, dtype=torch.bool)
    bags = Batch(torch.randn(1, TILES, FEATURES), mask, 100 * torch.rand(1, TILES, 2))
    forms = {"histomark": SureTransformer, PRINTED: Printed, FUSED: Fused}
    networks = {name: form(FEATURES, 2, SureOptions()) for name, form in forms.items()}
    optimisers = {k: torch.optim.AdamW(n.parameters(), fused=True) for k, n in networks.items()}
    seconds = dict.fromkeys(forms, float("inf"))
    for _ in range(ROUNDS):
        for name, network in networks.items():
            start = time.process_time()
            with quick_products(torch.device("cpu"), enabled=quick):
                F.cross_entropy(network(bags), torch.tensor([1])).backward()
            optimisers[name].step()
            optimisers[name].zero_grad()
            seconds[name] = min(seconds[name], time.process_time() - start)
    return seconds


def main() -> int:
    torch.set_num_threads(1)
    runs = {"highest": measure(quick=False), "medium": measure(quick=True)}
    print("| attention |", " | ".join(f"precision `{name}`" for name in runs), "|\n|---|---|---|")
    for form in ("histomark", PRINTED, FUSED):
        cells = [
            f"{run[form]:.2f} s ({run[form] / run['histomark']:.1f}×)" for run in runs.values()
        ]
        print(f"| {form} | {' | '.join(cells)} |")
    return int(any(run[PRINTED] < MIN_SPEEDUP * run["histomark"] for run in runs.values()))


if __name__ == "__main__":
    sys.exit(main())
