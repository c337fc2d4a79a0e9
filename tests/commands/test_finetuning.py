"""The BiAMIL and HypOxNet recipes from end to end, with narrow random backbones."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import timm
import torch

import histomark
from histomark.encoders.backbone import load_backbone
from histomark.encoders.features import write_features
from histomark.mil.bags import Bag
from histomark.mil.model import load_model
from histomark.mil.network import TILES_AT_ONCE, Network, score_slides
from histomark.mil.sampling import make_sampler
from histomark.mil.targets import Target
from histomark.recipes.loading import load_recipe
from histomark.recipes.settings import EncoderSettings
from histomark.training.loop import fit
from tests.support import save_timm_model, write_bags

NARROW = {
    "vgg19": {"mlp_ratio": 1.0},
    "resnet34": {"channels": (8, 8, 8, 8), "layers": (1, 1, 1, 1), "zero_init_last": False},
}


@pytest.fixture
def narrow_vgg(monkeypatch):
    """VGG-19's sixteen convolutions, with 16 channels each."""
    layers = [layer if layer == "M" else 16 for layer in timm.models.vgg.cfgs["vgg19"]]
    monkeypatch.setitem(timm.models.vgg.cfgs, "vgg19", layers)


@pytest.mark.parametrize(
    ("recipe", "encoder", "convolutions", "settings"),
    [
        ("biamil-paper", "resnet34", 13, {"aggregator.width": 16}),
        ("tile-vote", "resnet34", 13, {}),
        ("hypoxnet-paper", "vgg19", 16, {"optimiser.learning_rate": 0.01}),
    ],
)
def test_gradients_reach_every_convolution(
    drawn, tmp_path, narrow_vgg, recipe, encoder, convolutions, settings
):
    weights = save_timm_model(tmp_path / "encoder", encoder, **NARROW[encoder])
    small = {"tiles.size_um": 128, "tiles.overlap": 0, "encoder.input_px": 32}
    histomark.train(
        drawn / "cohort.csv",
        tmp_path / "run",
        target="atypia",
        slides=drawn / "slides",
        recipe=recipe,
        weights=weights,
        settings=small | settings | {"optimiser.epochs": 1, "optimiser.inner_folds": 2},
        folds=2,
    )
    before = load_backbone(EncoderSettings(name=encoder, weights=str(weights))).state_dict()
    kernels = [name for name, value in before.items() if value.ndim == 4]
    assert len(kernels) == convolutions
    # These recipes have no weight decay, so only a gradient can move a weight.
    for network in load_model(tmp_path / "run", torch.device("cpu"), weights).networks:
        after = network.backbone.state_dict()
        assert [name for name in kernels if after[name].equal(before[name])] == []
        assert all(after[name].equal(before[name]) for name in before if "running_" in name)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("biamil", {"aggregator.width": 32, "optimiser.learning_rate": 3e-3}),
        ("tile-vote", {"optimiser.learning_rate": 0.03}),
        ("hypoxnet", {"optimiser.learning_rate": 0.03}),
    ],
)
def test_the_recipes_learn_a_planted_signal_from_stored_features(tmp_path, recipe, settings):
    write_bags(tmp_path, 40, signal=3, tiles=6)
    run = histomark.train(
        tmp_path / "cohort.csv",
        tmp_path / "run",
        target="label",
        features=tmp_path / "features",
        recipe=recipe,
        settings=settings | {"optimiser.epochs": 15},
        folds=2,
    )
    assert run.metrics["auroc"]["value"] > 0.85


def test_a_saved_model_predicts_from_pixels_what_its_run_did(drawn, tiny_encoder, tmp_path):
    small = {"tiles.overlap": 0, "bags.size": 4, "aggregator.width": 16, "encoder.input_px": 32}
    small |= {"encoder.finetune": True, "optimiser.frozen_epochs": 1}
    histomark.train(
        drawn / "cohort.csv",
        tmp_path / "run",
        target="atypia",
        slides=drawn / "slides",
        recipe="biamil",
        encoder=tiny_encoder,
        settings=small | {"optimiser.epochs": 1, "optimiser.inner_folds": 2},
        folds=2,
        test_share=0.125,
    )
    aside = pd.read_csv(tmp_path / "run" / "test" / "slides.csv")
    expected = pd.read_csv(tmp_path / "run" / "test" / "predictions.csv")["probability"]
    found = histomark.predict(tmp_path / "run", aside["path"], tmp_path / "new").predictions
    assert expected.nunique() == 2
    np.testing.assert_allclose(found["probability"], expected, rtol=1e-6)


def test_frozen_features_are_made_once_and_harmful_tuning_is_undone(
    drawn, tiny_encoder, tmp_path, monkeypatch
):
    encoded, learnt = [], []

    def count(path, batches, tiles, spec):
        encoded.append(tiles)
        return write_features(path, batches, tiles, spec)

    def wreck(optimiser):
        if len(optimiser.param_groups) == 2:  # the encoder's, and the aggregator's
            learnt.append(all(p.grad is not None for p in optimiser.param_groups[0]["params"]))
            optimiser.param_groups[1]["params"][-1].data[0] += 100

    monkeypatch.setattr("histomark.commands.train.reported", lambda saved: saved)
    monkeypatch.setattr("histomark.mil.frozen.write_features", count)
    monkeypatch.setattr("histomark.mil.fitting.fit", partial(fit, before_update=wreck))
    settings = {"tiles.size_um": 128, "encoder.input_px": 32, "optimiser.frozen_epochs": 3}
    settings |= {"tiles.filter": "none", "encoder.finetune": True, "optimiser.patience": 1}
    options = {"target": "atypia", "slides": drawn / "slides", "encoder": tiny_encoder, "folds": 2}
    run = histomark.train(
        drawn / "cohort.csv", tmp_path, recipe="hypoxnet", settings=settings, **options
    )
    assert encoded == list(run.predictions["tiles"])
    assert set(learnt) == {True}
    assert not (tmp_path / "checkpoints").exists()
    start = load_backbone(EncoderSettings(name=str(tiny_encoder))).state_dict()
    for network in load_model(tmp_path, torch.device("cpu"), tiny_encoder).networks:
        torch.testing.assert_close(network.backbone.state_dict(), start, rtol=0, atol=0)
        assert network.centre.any()


class HugeSlide:
    """50,000 grey tiles and one white one, made on demand. It records what is asked for."""

    sizes = (50_000,)

    def __init__(self):
        self.asked = []

    def read(self, slide, rows):
        self.asked.append(rows)
        levels = torch.from_numpy(np.where(rows == 43_210, 255, 100).astype(np.uint8))
        return Bag(levels[:, None, None, None].expand(-1, 4, 4, 3), torch.zeros(len(rows), 2))


class MeanColour(torch.nn.Module):
    def forward(self, tiles):
        return tiles.float().mean((1, 2)) / 255


@pytest.mark.parametrize(("predict", "share"), [("whole", 1), ("sampled", 20 / 50_000)])
def test_prediction_over_50_000_tiles_streams(predict, share):
    recipe, slide = load_recipe("hypoxnet", {"bags.predict": predict}), HugeSlide()
    network = Network(recipe.aggregator, 3, 2, MeanColour()).eval()
    objective = Target(name="x", kind="binary", classes=("0", "1")).objective
    scores = score_slides([network], objective, make_sampler(slide, recipe.bags), [0])

    assert max(map(len, slide.asked)) <= TILES_AT_ONCE
    np.testing.assert_array_equal(np.sort(np.concatenate(slide.asked)), np.arange(50_000))
    grey, white = network.aggregator.head(torch.tensor([[100 / 255] * 3, [1.0] * 3])).softmax(1)
    torch.testing.assert_close(scores[0, 0], share * white + (1 - share) * grey, atol=1e-4, rtol=0)
