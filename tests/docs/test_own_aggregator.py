"""The manual's aggregator trains, predicts and explains, and a model alone imports nothing."""

import re
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import histomark
from histomark import InputError
from histomark.mil.aggregator import Aggregator, Pooled
from histomark.mil.model import load_model
from tests.docs.test_manual import PROGRAM, ROOT, commands
from tests.support import write_bags

PAGE = (ROOT / "docs" / "own-aggregator.md").read_text()
(CODE,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
NAME, CPU = "top_tiles:TopTiles", torch.device("cpu")
QUICK = ["--folds=2", "--set=optimiser.members=1", "--set=optimiser.learning_rate=0.03"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where the manual's commands have run. Each began without the module, as in a shell."""
    folder = tmp_path_factory.mktemp("own")
    write_bags(folder, 40, signal=4).rename(columns={"label": "hrd"}).to_csv(folder / "cohort.csv")
    (folder / "new_features").mkdir()
    for name, raised in (("high", 9), ("low", 3)):
        features = np.random.default_rng(0).normal(size=(12, 8))
        features[:raised, 0] += 4
        with h5py.File(folder / "new_features" / f"{name}.h5", "w") as file:
            file["features"], file["coords"] = features, 256 * np.array(list(np.ndindex(3, 4)))
    (folder / "top_tiles.py").write_text(CODE)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for words in commands(PAGE):
            more = QUICK if words[0] == "train" else []
            assert not PROGRAM.main([*words, *more], standalone_mode=False)
            del sys.modules["top_tiles"]
    return folder


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """A working folder from which the module could be imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("top_tiles.py").write_text(CODE)
    yield tmp_path
    sys.modules.pop("top_tiles", None)


def test_the_example_finds_the_planted_tiles(folder):
    assert len(CODE.splitlines()) <= 30
    held_out = pd.read_csv(folder / "run" / "predictions.csv").groupby("truth")["probability"]
    assert held_out.median()[0] < 0.2 < 0.8 < held_out.median()[1]
    assert NAME in (folder / "run" / "methods.txt").read_text()
    predicted = pd.read_csv(folder / "predictions" / "predictions.csv")["probability"]
    np.testing.assert_allclose(pd.read_csv(folder / "why/slides.csv")["score"], predicted, 1e-4)
    tiles = pd.read_csv(folder / "why/pages/high/figures/heatmap.csv").sort_values("tile")
    assert tiles["evidence"][:9].mean() > tiles["evidence"][9:].mean()


def test_a_model_does_not_import_what_only_it_names(folder, elsewhere):
    for command in (histomark.predict, histomark.explain):
        with pytest.raises(InputError, match=f"add --aggregator {NAME}"):
            command(folder / "run", folder / "new_features", "out")
    assert "top_tiles" not in sys.modules


def test_an_installed_aggregator_needs_no_naming(folder, elsewhere):
    Path("tops-1.dist-info").mkdir()
    Path("tops-1.dist-info/METADATA").write_text("Name: tops\nVersion: 1\n")
    Path("tops-1.dist-info/entry_points.txt").write_text(f"[histomark.aggregators]\ntop = {NAME}")
    assert type(load_model(folder / "run", CPU).networks[0].aggregator).__name__ == "TopTiles"
    record = shutil.copytree(folder / "run" / "model", elsewhere / "short") / "model.json"
    record.write_text(record.read_text().replace(NAME, "top"))
    assert type(load_model(record.parent, CPU).networks[0].aggregator).__name__ == "TopTiles"


def test_edited_code_is_refused(folder, elsewhere):
    Path("top_tiles.py").write_text(CODE.replace("nn.ReLU", "nn.Tanh"))
    with pytest.raises(InputError, match="no longer gives the results"):
        load_model(folder / "run", CPU, aggregators=[NAME])


class IgnoresPadding(Aggregator):
    def __init__(self, width, outputs, options):
        super().__init__(width, outputs, options)
        self.head = nn.Linear(width, outputs)

    def pool(self, bags):
        return Pooled(bags.features.mean(1))


class Restless(IgnoresPadding):
    def pool(self, bags):
        return Pooled(nn.functional.dropout(bags.mean(bags.features)))


class BypassesPool(IgnoresPadding):
    def forward(self, bags):
        return self.head(bags.mean(bags.features))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (IgnoresPadding, "depends on padding"),
        (Restless, "one result every time"),
        (BypassesPool, "leave `forward` alone"),
        ("pathlib:Path", "no subclass"),
        ("no_such_module:Class", "cannot be imported"),
    ],
)
def test_a_faulty_aggregator_is_refused_before_training(name, cause, folder, tmp_path):
    options = {"target": "hrd", "features": folder / "features"}
    with pytest.raises(InputError, match=cause):
        histomark.train(
            folder / "cohort.csv", tmp_path / "run", settings={"aggregator.name": name}, **options
        )
    assert not (tmp_path / "run").exists()
