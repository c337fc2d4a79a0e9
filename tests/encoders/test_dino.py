import math

import numpy as np
import pandas as pd
import pytest
import torch

from histomark.encoders.backbone import load_backbone
from histomark.encoders.dino.collapse import lasting_collapse, measure_variety
from histomark.encoders.dino.design import choose_design
from histomark.encoders.dino.distillation import Distillation, distil, rates_at
from histomark.encoders.dino.settings import DinoSettings
from histomark.encoders.dino.views import MultiCrop
from histomark.encoders.parts import timm_arguments
from histomark.recipes.settings import EncoderSettings
from histomark.training.team import Team
from tests.support import TINY_VIT, save_timm_model

SMALL = {"input_px": 16, "local_px": 8, "prototypes": 64, "head_width": 32}


def test_the_default_network_is_vit_s_16():
    with torch.device("meta"):
        backbone = choose_design(DinoSettings(), None, None).build()
    assert sum(parameter.numel() for parameter in backbone.parameters()) == 21_665_664


def test_the_schedules():
    rates = [rates_at(step, DinoSettings(epochs=1, steps=1001)) for step in range(1001)]
    assert [rates[i].teacher_momentum for i in (0, 500, 1000)] == pytest.approx([0.996, 0.998, 1])
    assert [rates[i].weight_decay for i in (0, 500, 1000)] == pytest.approx([0.04, 0.22, 0.4])
    found = [rates[i].learning_rate for i in (49, 100, 550, 1000)]
    assert found == pytest.approx([5e-5, 1e-4, 5.05e-5, 1e-6])


def test_each_kind_of_collapse_is_found():
    varied, sure = torch.eye(8), torch.eye(8)
    healthy = measure_variety(varied, sure)
    assert healthy == pytest.approx((1, 7, math.log(8)))
    assert healthy.collapse() == ""
    line = torch.tensor([1.0, -1] * 4)[:, None] * torch.ones(8)
    assert "same features" in measure_variety(1 + 1e-4 * varied, sure).collapse()
    assert "same features" in measure_variety(varied * torch.nan, sure).collapse()
    assert "one direction" in measure_variety(line, sure).collapse()
    assert "alike" in measure_variety(varied, torch.full((8, 8), 1 / 8)).collapse()
    assert "alike" in measure_variety(varied, sure[[0] * 8]).collapse()


def test_a_collapse_stops_a_run_once_it_outlasts_the_warm_up():
    def stops(*ranks):
        history = pd.DataFrame({"spread": 1, "rank": ranks, "information": 1})
        return bool(lasting_collapse(history, DinoSettings(epochs=10, warm_up=0.2)))

    assert not stops(9, 1, 1, 1)
    assert not stops(9, 9, 9, 9, 1)
    assert stops(9, 9, 9, 1, 1)
    assert stops(*[9] * 10, 1)


@pytest.mark.parametrize("preset", ["gpu", "paper"])
def test_only_the_papers_views_take_the_stain_away(preset):
    crop = MultiCrop(DinoSettings(preset=preset, **SMALL, local_views=1))
    tiles = np.full((40, crop.tile_px, crop.tile_px, 3), (220, 100, 180), np.uint8)
    views = crop(tiles, 0)
    assert [view.shape[1] for view in views] == [16, 16, 8]
    np.testing.assert_array_equal(views[2], crop(tiles, 0)[2])
    red, green, _ = views[0].mean((1, 2)).T
    assert green.std() > 5
    assert (red > green).all() == (preset == "gpu")


@pytest.mark.parametrize(("preset", "informed"), [("gpu", True), ("paper", False)])
def test_a_new_teacher_tells_similar_tiles_apart_only_by_standardised_features(preset, informed):
    settings = DinoSettings(preset=preset, **SMALL, width=24, depth=1, heads=2, patch_px=8)
    model = Distillation(choose_design(settings, None, None), settings, seed=0)
    tiles = torch.from_numpy(np.random.default_rng(0).integers(200, 240, (64, 16, 16, 3), np.uint8))
    model.start_centre([tiles, tiles], Team(torch.device("cpu")))
    assert (model.variety(tiles).information > 0.3) == informed


def test_the_loss_falls_on_tiles_that_differ_in_colour(tmp_path):
    shape = {"width": 24, "depth": 1, "heads": 2, "patch_px": 8}
    settings = DinoSettings(**SMALL, **shape, epochs=4, steps=25, learning_rate=1e-3)
    model = Distillation(choose_design(settings, None, None), settings, seed=0)
    start = model.teacher.backbone.network.cls_token.clone()
    rng = np.random.default_rng(0)
    colours = rng.integers(0, 200, (32, 1, 1, 3))

    def view(side):
        return (colours + rng.integers(0, 56, (32, side, side, 3))).astype(np.uint8)

    distil(
        model,
        lambda steps: ([view(16), view(16), view(8)] for _ in steps),
        view(16),
        team=Team(torch.device("cpu")),
        seed=0,
        checkpoint=tmp_path / "checkpoint.pt",
        on_epoch=lambda: None,
    )
    loss = model.history()["loss"]
    assert loss.iloc[-1] < 0.8 * min(loss.iloc[0], math.log(settings.prototypes))
    assert model.variety(torch.from_numpy(view(16))).collapse() == ""
    teacher, student = (m.backbone.network.cls_token for m in (model.teacher, model.student))
    assert 0 < (teacher - start).norm() < 0.4 * (student - start).norm()


@torch.no_grad()
def test_a_start_with_special_layers_is_saved_as_it_was_loaded(tmp_path):
    extra = timm_arguments({}, swiglu=True)
    start = str(save_timm_model(tmp_path / "start", extra=extra, **TINY_VIT | {"img_size": 16}))
    design = choose_design(DinoSettings(**SMALL), "virchow2", start)
    design.save(design.build(), tmp_path / "out", {})
    tiles = torch.randint(0, 256, (2, 16, 16, 3), dtype=torch.uint8)
    before = load_backbone(EncoderSettings(name="virchow2", weights=start))
    after = load_backbone(EncoderSettings(name=str(tmp_path / "out")))
    torch.testing.assert_close(after(tiles), before(tiles))
