import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import histomark
from histomark.mil.bags import Bag
from histomark.mil.model import load_model
from tests.support import write_bags

QUICK = {"optimiser.epochs": 12, "optimiser.members": 1, "optimiser.learning_rate": 0.01}


def train(folder, out="run", recipe="linear", **options):
    options = {"target": "label", "settings": QUICK, "folds": 3} | options
    return histomark.train(
        folder / "cohort.csv", folder / out, features=folder / "features", recipe=recipe, **options
    )


@pytest.mark.parametrize("recipe", ["linear", "abmil"])
def test_a_planted_signal_is_found_and_the_seed_fixes_the_result(recipe, tmp_path):
    write_bags(tmp_path)
    first, again, other = (
        train(tmp_path, f"run{n}", recipe, seed=seed) for n, seed in enumerate((1, 1, 2))
    )
    saved = pd.read_csv(first.folder / "predictions.csv")
    metrics = json.loads((first.folder / "metrics.json").read_text())
    assert metrics["auroc"]["value"] == pytest.approx(roc_auc_score(saved.truth, saved.probability))
    assert metrics["auroc"]["low"] < metrics["auroc"]["value"] > 0.85
    assert metrics["accuracy"]["value"] == pytest.approx(
        (saved["forced_call"] == saved["truth"]).mean()
    )
    pd.testing.assert_frame_equal(first.predictions, again.predictions, check_exact=True)
    assert not first.predictions["fold"].equals(other.predictions["fold"])


@pytest.mark.parametrize("recipe", ["linear", "abmil"])
def test_near_copies_of_a_patients_slide_do_not_leak(recipe, tmp_path):
    write_bags(tmp_path, 120, signal=0, slides=3, width=150)
    result = train(tmp_path, recipe=recipe)
    assert len(result.predictions) == 120
    assert 0.35 < result.metrics["auroc"]["value"] < 0.65


@pytest.mark.parametrize("recipe", ["linear", "abmil"])
def test_a_test_patient_has_no_influence_on_the_rest_of_their_fold(recipe, tmp_path):
    write_bags(tmp_path)
    before = train(tmp_path, recipe=recipe).predictions.set_index("patient")
    torch.save(torch.full((5, 8), 1000.0), tmp_path / "features" / "s0-000_0.pt")
    after = train(tmp_path, "after", recipe).predictions.set_index("patient")
    same_fold = before["fold"] == before.at["s0-000", "fold"]
    mates = before.index[same_fold].drop("s0-000")
    np.testing.assert_allclose(
        after.loc[mates, "probability"], before.loc[mates, "probability"], 1e-5
    )
    assert after.loc[mates, "call"].equals(before.loc[mates, "call"])
    assert not np.allclose(after["probability"][~same_fold], before["probability"][~same_fold])


def test_held_out_sites_stay_on_one_side(tmp_path):
    write_bags(tmp_path)
    predictions = train(tmp_path, hold_out_sites=True).predictions
    assert (predictions.groupby("site")["fold"].nunique() == 1).all()


def test_everything_left_out_is_listed_and_any_bag_size_works(tmp_path):
    table = write_bags(tmp_path)
    features = tmp_path / "features"
    (features / "s0-000_0.pt").rename(features / "stranger.pt")
    (features / "s0-001_0.pt").write_bytes(b"damaged")
    for number, tiles in ((2, 0), (4, 1), (5, 7), (6, 50_000)):
        torch.save(torch.randn(tiles, 8), features / f"s0-{number:03}_0.pt")
    table.assign(label=table["label"].mask(table.index == 3)).to_csv(
        tmp_path / "cohort.csv", index=False
    )
    result = train(tmp_path, recipe="abmil", settings=QUICK | {"optimiser.epochs": 1})
    assert set(result.left_out["slide"]) == {"stranger", *(f"s0-00{n}_0" for n in range(4))}
    assert (len(result.predictions), result.failed) == (56, 1)
    page = (result.folder / "report.html").read_text()
    assert not [text for text in ("stranger", "s0-00", str(tmp_path)) if text in page]
    assert "left out</a>: 4." in page


def test_a_cohort_too_small_for_any_axis_gives_a_model_that_loads(tmp_path):
    write_bags(tmp_path, 12, signal=6)
    run = train(tmp_path, settings="aggregator.name=kernel", folds=2)
    model = load_model(run.folder, torch.device("cpu"))
    objective = model.target.objective
    for row in run.predictions.itertuples():
        fold = model.folds[row.fold - 1]
        bag = Bag(torch.load(tmp_path / "features" / f"{row.patient}_0.pt"))
        scores = objective.scores(fold.networks[0]([bag]))[None].detach()
        assert float(fold.combine(objective, scores)[0, 1]) == pytest.approx(row.probability, 1e-4)


def test_impossible_folds_are_refused_before_anything_is_written(tmp_path):
    write_bags(tmp_path, 6)
    with pytest.raises(histomark.InputError, match="--folds 3"):
        train(tmp_path, folds=5)
    assert not (tmp_path / "run").exists()


def test_identifiers_stay_text_and_out_of_the_model(tmp_path):
    table = write_bags(tmp_path)
    table.loc[:3, "patient"] = ["007", "7", "=1+1", "<script>alert(1)</script>"]
    table.loc[0, "site"] = "<script>$x^$"
    table.to_csv(tmp_path / "cohort.csv", index=False)
    run = train(tmp_path).folder
    saved = pd.read_csv(run / "predictions.csv", dtype=str)
    assert {"007", "7", "'=1+1"} <= set(saved["patient"])
    assert "<script>" not in (run / "report.html").read_text()
    assert not any(b"s0-0" in path.read_bytes() for path in (run / "model").iterdir())


def test_a_different_run_is_not_overwritten(tmp_path):
    write_bags(tmp_path)
    before = (train(tmp_path).folder / "predictions.csv").read_bytes()
    with pytest.raises(histomark.InputError, match="--overwrite"):
        train(tmp_path, seed=1)
    assert (tmp_path / "run" / "predictions.csv").read_bytes() == before


def test_departures_from_the_recipe_are_reported(tmp_path):
    write_bags(tmp_path)
    run = train(tmp_path, settings=["tiles.size_um=64"]).folder
    assert "tiles.size_um is not stated (recipe: 64.0)" in (run / "report.html").read_text()


@pytest.mark.parametrize(("target", "floor"), [("thrd", 0.80), ("hypoxic", 0.79)])
def test_real_cohort(target, floor, data, tmp_path):
    cohort = data / "tcga-brca"
    result = histomark.train(
        cohort / "cohort.csv",
        tmp_path,
        target=target,
        features=cohort / "features",
        recipe="linear",
    )
    assert result.metrics["auroc"]["value"] >= floor


def test_names_of_slides_classes_and_targets_stay_text(tmp_path):
    table, texts = write_bags(tmp_path), ["<script>", "=1+1", "../x"]
    for row, name in enumerate(texts[:2]):
        (tmp_path / "features" / f"{table.at[row, 'slide']}.pt").rename(
            tmp_path / "features" / f"{name}.pt"
        )
        table.at[row, "slide"] = name
    table = table.assign(**dict.fromkeys(texts, texts * 20), site=np.repeat(texts, 20))
    table.to_csv(tmp_path / "cohort.csv", index=False)
    before = set(tmp_path.iterdir())
    run = train(tmp_path, target=texts, folds=2).folder
    options = {"table": tmp_path / "cohort.csv", "allow_training_patients": True}
    new = histomark.predict(run, tmp_path / "features", tmp_path / "new", **options)

    assert set(tmp_path.iterdir()) - before == {run, new.folder}
    assert list(new.runs) == ["_script_", "_1+1", "_x"]
    assert set(new.predictions["truth"]) == set(texts)
    for path in [*run.rglob("*.*"), *new.folder.rglob("*.*")]:
        if path.suffix in (".html", ".svg"):
            assert "<script" not in re.sub("<!--.*?-->", "", path.read_text()), path
        elif path.suffix == ".csv":
            cells = pd.read_csv(path, header=None, dtype=str, keep_default_na=False).stack()
            assert not cells.str.startswith("=").any(), path


def test_files_that_train_did_not_write_are_kept(tmp_path):
    write_bags(tmp_path)
    own = [tmp_path / "checkpoints" / "mine.pt", tmp_path / "test" / "slides.csv"]
    for path in own:
        path.parent.mkdir()
        path.write_text("mine")
    with pytest.raises(histomark.InputError, match=r"slides\.csv"):
        train(tmp_path, ".", test_share=0.25)
    train(tmp_path, ".")
    assert [path.read_text() for path in own] == ["mine", "mine"]


def test_a_replaced_run_leaves_no_test_results(tmp_path):
    write_bags(tmp_path)
    run = train(tmp_path, test_share=0.25, folds=2).folder
    train(tmp_path, repeats=2, folds=2, overwrite=True)
    assert not list((run / "test").rglob("*.*"))


def test_no_input_is_written_over_even_with_overwrite(tmp_path):
    write_bags(tmp_path)
    run = train(tmp_path).folder
    with pytest.raises(histomark.InputError, match="its own input"):
        train(tmp_path, folds_from=run / "folds.csv", overwrite=True)
    with pytest.raises(histomark.InputError, match="its own input"):
        histomark.predict(run, tmp_path / "features", run, overwrite=True)


def test_survival_is_refused_with_one_bag_an_update(tmp_path):
    """Cox's loss of one patient is 0 whatever the weights, so nothing would be learned."""
    table = write_bags(tmp_path)
    table.assign(months=table.index + 1).to_csv(tmp_path / "cohort.csv", index=False)
    with pytest.raises(histomark.InputError, match=r"optimiser\.batch"):
        train(tmp_path, recipe="hypoxnet-paper", target="months", event="label")
