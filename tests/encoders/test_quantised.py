import numpy as np
import pytest
import torch
from PIL import Image

import histomark
from histomark.encoders.backbone import load_backbone
from histomark.encoders.feature_reader import read_features
from histomark.encoders.inference import Encoder, load_encoder
from histomark.encoders.int8 import QuantisedLinear
from histomark.recipes.settings import EncoderSettings
from tests.support import save_timm_model

INT8 = {"encoder.precision": "int8"}
needs_avx2 = pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="no AVX2")


def rounded(rows, largest=127):
    step = rows.abs().amax(-1, keepdim=True).clamp_min(1e-30) / largest
    return (rows / step).round() * step


@needs_avx2
@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_the_layer_multiplies_rounded_rows_exactly(bias):
    torch.manual_seed(0)
    layer = torch.nn.Linear(96, 40, bias=bias)
    layer.weight[0], layer.weight[1] = 1, 0  # the largest sums there can be, and no scale at all
    values = torch.randn(3, 7, 96) * torch.logspace(-3, 3, 7)[:, None]
    values[0, 0], values[0, 1], values[0, 2] = 5, -5, 0
    weights = rounded(layer.weight, 127 if torch.cpu._is_vnni_supported() else 63)
    expected = torch.nn.functional.linear(rounded(values), weights, layer.bias)
    found = QuantisedLinear(layer, torch.float32)(values)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@needs_avx2
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@torch.no_grad()
def test_an_overflow_is_not_rounded_away(bad):
    values = torch.ones(2, 8)
    values[0, 3] = bad
    found = QuantisedLinear(torch.nn.Linear(8, 4), torch.float32)(values)
    assert found.isfinite().tolist() == [[False] * 4, [True] * 4]


@needs_avx2
@pytest.mark.parametrize("name", ["dino-vits16", "dinov2-small"])
def test_real_features_stay_close_and_ignore_their_batch(name, data):
    images = sorted((data / "ucsb-breast" / "images").iterdir())[::15]
    tiles = np.stack([np.array(Image.open(path))[:224, :224] for path in images])
    with torch.no_grad():
        exact = load_backbone(EncoderSettings(name=name))(torch.from_numpy(tiles))
    encoder = load_encoder(EncoderSettings(name=name, precision="int8"), "cpu")
    found = encoder(tiles)
    assert 0.99 < torch.cosine_similarity(exact, torch.from_numpy(found)).min() < 0.9999
    np.testing.assert_array_equal(encoder(tiles[[0, 0, 0, 0]])[0], found[0])


@needs_avx2
def test_a_model_keeps_to_the_arithmetic_of_its_features(drawn, tiny_encoder, tmp_path):
    slides, options = drawn / "slides", {"encoder": tiny_encoder, "device": "cpu"}
    histomark.extract(slides, tmp_path / "int8", settings=INT8, **options)
    histomark.extract(slides / "P001-HE.svs", tmp_path / "float", **options)
    run = histomark.train(
        drawn / "cohort.csv",
        tmp_path / "run",
        target="atypia",
        features=tmp_path / "int8",
        recipe="linear",
        folds=2,
    )
    with pytest.raises(histomark.InputError, match="int8: False, not True"):
        histomark.predict(run.folder, tmp_path / "float", tmp_path / "refused")
    with pytest.raises(histomark.InputError, match="int8"):
        histomark.extract(slides, tmp_path / "int8", **options)

    histomark.predict(run.folder, slides / "P001-HE.svs", tmp_path / "new", device="cpu")
    stored, again = (
        read_features(tmp_path / folder / "P001-HE.h5") for folder in ("int8", "new/features")
    )
    np.testing.assert_array_equal(again.features, stored.features)


def test_int8_is_refused_on_other_processors(tiny_encoder, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx2_supported", lambda: False)
    backbone = load_backbone(EncoderSettings(name=str(tiny_encoder)))
    with pytest.raises(histomark.InputError, match="AVX2"):
        Encoder(backbone, torch.device("cpu"), torch.int8)


@needs_avx2
def test_int8_is_refused_where_it_would_change_nothing(tmp_path):
    settings = EncoderSettings(name=str(save_timm_model(tmp_path, "resnet10t")), precision="int8")
    with pytest.raises(histomark.InputError, match="not a transformer"):
        load_encoder(settings, "cpu")
