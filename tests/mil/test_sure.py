"""SuRe-Transformer and its comparisons, each against a plain form of the same network."""

import copy
import math
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import histomark
from benchmarks import layouts
from histomark.mil import tokens
from histomark.mil.aggregators import find_aggregator, mamba
from histomark.mil.aggregators.transmil import nystrom_attention
from histomark.mil.bags import Bag, collate
from histomark.mil.sparse_attention import NONE, draw_keys, with_class_tokens
from histomark.recipes.loading import load_recipe
from histomark.recipes.settings import AggregatorSettings
from histomark.training.loop import seeded
from tests.support import write_bags

TINY = {
    "sure": {"width": 8, "heads": 2, "depth": 3, "mlp_width": 8},
    "wagner": {"width": 8, "heads": 2, "mlp_width": 8},
    "transmil": {"width": 8, "heads": 2, "landmarks": 64},
    "mamba": {"width": 8, "states": 2, "attention_width": 4},
    "varmil": {"attention_width": 4},
}


def build(name, **changes):
    kind, options = find_aggregator(AggregatorSettings(name=name, **TINY[name] | changes))
    with seeded(0):
        return kind(5, 2, options).eval()


def batch(*sizes):
    with seeded(*sizes):
        bags = [Bag(torch.randn(size, 5), 40 * torch.rand(size, 2)) for size in sizes]
    bags = collate(bags, torch.device("cpu"))
    bags.features.requires_grad_()
    return bags


def dense_mask(keys, decays):
    """What each head adds to its scores, for keys (N, rings, k). Row 0 is the class."""
    mask = torch.full((len(decays), len(keys) + 1, len(keys) + 1), -torch.inf)
    mask[:, 0] = mask[:, :, 0] = 0
    for tile, ring in np.ndindex(keys.shape[:2]):
        for key in set(keys[tile, ring]) - {NONE}:
            mask[:, tile + 1, key + 1] = -ring * torch.tensor(decays)
    return mask


def plain_attention(layer, x, mask=None):
    """The weights (heads, n, n) and values (heads, n, d) of a layer, with every matrix formed."""
    q, k, v = layer.qkv(layer.norm(x)).view(len(x), 3, layer.heads, -1).permute(1, 2, 0, 3)
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return (scores if mask is None else scores + mask).softmax(-1), v


def plain_transformer(network, features, masks):
    x = torch.cat([network.class_token, network.embed(features)])
    for block, mask in zip(network.blocks, masks, strict=True):
        weights, values = plain_attention(block.attention, x, mask)
        x = x + block.attention.out((weights @ values).transpose(0, 1).flatten(1))
        x = x + block.mlp(x)
    shares = weights[:, 0, 1:].mean(0)
    return network.norm(x[0]), shares / shares.sum()


def assert_same_with_gradients(ours, reference, inputs):
    torch.testing.assert_close(ours, reference, rtol=1e-4, atol=1e-5)
    with seeded(1):
        upstream = torch.randn_like(ours)
    found, expected = (torch.autograd.grad(y, inputs, upstream) for y in (ours, reference))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert expected[0].any()


def inputs_of(network, bags):
    return [bags.features, *(p for name, p in network.named_parameters() if "head" not in name)]


@pytest.mark.parametrize("form", ["__call__", "gathered"])
def test_sparse_attention_equals_masked_attention_in_value_and_gradient(form):
    rng = np.random.default_rng(0)
    keys = [draw_keys(rng.random((tiles, 2)), 4, 4, 2, rng) for tiles in (60, 1, 7)]
    qkv = torch.tensor(2 * rng.normal(size=(71, 3, 3, 20)), dtype=torch.float32, requires_grad=True)
    for layer, attention in enumerate(with_class_tokens(keys, decay=2)):
        mask = torch.full((3, 71, 71), -torch.inf)
        for bag, own in zip(keys, (slice(61), slice(61, 63), slice(63, 71)), strict=True):
            mask[:, own, own] = dense_mask(bag[layer], [2.0, 1, 0])
        dense = F.scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3), mask).transpose(0, 1)
        assert_same_with_gradients(getattr(attention, form)(qkv), dense, [qkv])


@pytest.mark.parametrize("keys", ["growing", "quantile", "fixed", "random"])
def test_sure_equals_the_dense_masked_network(keys):
    network, sizes = build("sure", keys=keys, ring_width=5, position="none"), (7, 50, 1)
    bags, plain = batch(*sizes), []
    for features, positions, size in zip(bags.features, bags.positions, sizes, strict=True):
        decays = [3.0 * (keys == "growing"), 0]
        masks = [dense_mask(layer, decays) for layer in network.draw(positions[:size].numpy())]
        plain.append(plain_transformer(network, features[:size], [*masks, None]))
    pooled = network.pool(bags)
    torch.testing.assert_close(pooled.attention[bags.mask], torch.cat([p[1] for p in plain]))
    vectors = torch.stack([p[0] for p in plain])
    assert_same_with_gradients(pooled.vector, vectors, inputs_of(network, bags))


@pytest.mark.parametrize("tiles", [9, 300])
@pytest.mark.parametrize(
    ("name", "options"), [("wagner", {}), ("sure", {"attention": "dense", "position": "none"})]
)
def test_full_attention_equals_the_plain_network(name, options, tiles):
    network, bags = build(name, **options), batch(tiles)
    plain = plain_transformer(network, bags.features[0], [None] * len(network.blocks))[0]
    assert_same_with_gradients(network.pool(bags).vector[0], plain, inputs_of(network, bags))


def test_keys_are_new_in_each_layer_and_training_pass_and_fixed_for_predictions():
    network, positions = build("sure"), batch(60).positions[0].numpy()
    keys = network.draw(positions)
    assert (keys[0] != keys[1]).mean() > 0.5
    np.testing.assert_array_equal(network.draw(positions), keys)
    with seeded(0):
        assert (network.train().draw(positions) != network.draw(positions)).mean() > 0.5


@torch.no_grad()
@pytest.mark.parametrize("position", ["none", "sequence", "spatial"])
def test_each_position_term_responds_to_its_own_kind_of_change(position):
    network, bags = build("sure", attention="dense", position=position), batch(20)
    changes = {
        "sequence": replace(bags, features=bags.features.flip(1), positions=bags.positions.flip(1)),
        "spatial": replace(bags, positions=bags.positions.flip(1)),
        "shifted": replace(bags, positions=bags.positions + 100),
    }
    felt = {
        k for k, other in changes.items() if (network(other) - network(bags)).abs().max() > 1e-5
    }
    assert felt == {position} - {"none"}


def test_features_without_coordinates_need_random_keys():
    bags = replace(batch(20), positions=None)
    with pytest.raises(histomark.InputError, match=r"--set aggregator\.keys=random"):
        build("sure")(bags)
    with pytest.raises(histomark.InputError, match=r"--set aggregator\.position=sequence"):
        build("sure", keys="random", position="spatial")(bags)
    assert build("sure", keys="random")(bags).isfinite().all()


def test_heads_must_divide_the_width():
    with pytest.raises(histomark.InputError, match=r"multiple of aggregator\.heads = 3"):
        build("sure", heads="3")


def test_varmil_with_even_attention_gives_the_mean_and_the_sample_variance():
    network, bags = build("varmil"), batch(6, 11)
    nn.init.zeros_(network.score[-1].weight)
    tiles = bags.features[0, :6]
    expected = torch.cat([tiles.mean(0), tiles.var(0)])
    torch.testing.assert_close(network.pool(bags).vector[0], expected)


def plain_transmil(network, features):
    def attend(layer, taps, x):
        weights, values = plain_attention(layer, x)
        local = F.conv2d(values, taps[:, None, :, None], padding=(16, 0), groups=len(taps))
        return x + layer.out((weights @ values + local).transpose(0, 1).flatten(1))

    side = math.ceil(math.sqrt(len(features)))
    x = network.embed(features)[torch.arange(side * side) % len(features)]
    x = attend(network.first, network.taps[0], torch.cat([network.class_token, x]))
    maps = x[1:].T.reshape(-1, side, side)
    maps = maps + sum(c(F.pad(maps, [c.kernel_size[0] // 2] * 4)) for c in network.pyramid)
    x = attend(network.last, network.taps[1], torch.cat([x[:1], maps.flatten(1).T]))
    return network.norm(x[0])


def test_transmil_equals_the_plain_network():
    network, sizes = build("transmil"), (40, 2, 1, 45)
    bags = batch(*sizes)
    plain = [plain_transmil(network, bag[:n]) for bag, n in zip(bags.features, sizes, strict=True)]
    vectors = network.pool(bags).vector
    assert_same_with_gradients(vectors, torch.stack(plain), inputs_of(network, bags))


def test_nystrom_attention_is_exact_when_the_landmarks_are_the_distinct_tokens():
    with seeded(0):
        tiles = F.normalize(torch.randn(1, 2, 8, 16), dim=-1).repeat_interleave(10, 2) * 3.5
        values = torch.randn(1, 2, 80, 16)
    exact = F.scaled_dot_product_attention(tiles, tiles, values)
    torch.testing.assert_close(nystrom_attention(tiles, tiles, values, 8), exact, atol=1e-3, rtol=0)


def test_mamba_equals_the_librarys_scan_of_each_bag():
    network, sizes = build("mamba"), (5, 150, 1)
    bags, plain, vectors = batch(*sizes), copy.deepcopy(network), []
    for features, size in zip(bags.features, sizes, strict=True):
        tiles = plain.norm(plain.mamba(plain.embed(features[None, :size])))[0]
        vectors.append(plain.score(tiles)[:, 0].softmax(0) @ tiles)
    assert_same_with_gradients(network.pool(bags).vector, torch.stack(vectors), [bags.features])


def test_mamba_says_how_to_install_its_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "mambapy.mamba", None)
    with pytest.raises(histomark.InputError, match=r'pip install "\.\[mamba\]"'):
        build("mamba")


@pytest.mark.parametrize("name", ["sure", "wagner", "mamba"])
def test_recomputing_activations_leaves_gradients_as_they_are(name, monkeypatch):
    network, bags = build(name), batch(140)
    kept = network(bags)
    for module in (tokens, mamba):
        monkeypatch.setattr(module, "RECOMPUTE_TOKENS", 0)
    assert_same_with_gradients(network(bags), kept, [bags.features])


@pytest.mark.parametrize("name", TINY)
def test_bfloat16_products_give_nearly_the_same_result(name):
    network, bags = build(name), batch(3, 90)
    with torch.autocast("cpu", torch.bfloat16):
        half = network(bags).float()
    torch.testing.assert_close(half, network(bags), rtol=0, atol=0.05)
    assert torch.autograd.grad(half.sum(), bags.features)[0].isfinite().all()


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "tiles"), (dict.fromkeys(TINY, 50_000) | {"wagner": 15_000}).items()
)
def test_a_huge_bag_is_pooled(name, tiles):
    smaller = {
        "sure": {"depth": 2, "keys": "quantile"},
        "wagner": {"heads": 1},
        "mamba": {"depth": 1},
    }
    pooled = build(name, **smaller.get(name, {})).pool(batch(tiles))
    assert pooled.vector.isfinite().all()
    assert pooled.attention.sum().item() == pytest.approx(1, abs=1e-3)


def test_the_papers_recipe_has_its_size():
    kind, options = find_aggregator(load_recipe("sure-paper").aggregator)
    weights = sum(parameter.numel() for parameter in kind(384, 2, options).parameters())
    assert round(weights / 1e6, 1) == 5.5


def test_the_default_rings_see_a_layout_that_the_papers_miss(tmp_path, monkeypatch):
    monkeypatch.setattr("histomark.commands.train.reported", lambda saved: saved)
    monkeypatch.setattr(layouts, "FEATURES", 4)
    layouts.write_cohort(tmp_path / "bags", 50, 2, 1, seed=5)
    quick = {"optimiser.members": 1, "optimiser.epochs": 4, "bags.sampler": "random"}
    assert layouts.measure(tmp_path / "bags", quick)["value"] > 0.9
    assert (
        layouts.measure(tmp_path / "bags", quick | {"aggregator.keys": "quantile"})["value"] < 0.7
    )


def test_sure_learns_and_its_saved_model_repeats_its_predictions(tmp_path):
    write_bags(tmp_path, 40, signal=4, tiles=30)
    for path in (tmp_path / "features").glob("*.pt"):
        with h5py.File(path.with_suffix(".h5"), "w") as file:
            file["features"] = torch.load(path, weights_only=True).numpy()
            file["coords"] = 256 * np.array(list(np.ndindex(5, 6)))
        path.unlink()
    settings = [f"aggregator.{key}={value}" for key, value in TINY["sure"].items()]
    settings += ["bags.size=20", "bags.draws=2", "bags.clusters=3", "optimiser.epochs=10"]
    settings += ["optimiser.members=1", "optimiser.min_updates=1"]
    run = histomark.train(
        tmp_path / "cohort.csv",
        tmp_path / "run",
        target="label",
        features=tmp_path / "features",
        recipe="sure",
        settings=[*settings, "optimiser.learning_rate=0.02"],
        folds=2,
    )
    assert run.metrics["auroc"]["value"] > 0.85
    files = sorted((tmp_path / "features").iterdir())
    alone, among = (
        histomark.predict(run.folder, inputs, tmp_path / name).predictions["probability"].iloc[-1]
        for name, inputs in (("alone", files[3:4]), ("among", files[:4]))
    )
    assert alone == pytest.approx(among, abs=1e-4)
