import json
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logit
from sklearn.metrics import roc_auc_score

import histomark
from tests.explanations.planted import Explained, write_planted

QUICK = {"optimiser.epochs": 8, "optimiser.learning_rate": 0.02, "optimiser.batch": 8}
TOKENS = {"aggregator.width": 8, "aggregator.heads": 2, "optimiser.epochs": 5}
RECIPES = {
    "linear": {},
    "abmil": QUICK | {"aggregator.width": 16, "aggregator.attention_width": 8},
    "auto": QUICK | {"optimiser.members": 2, "optimiser.learning_rate": 0.005},
    "sure": {"optimiser.members": 1, "optimiser.epochs": 5}
    | {"bags.size": 32, "bags.draws": 2, "bags.clusters": 4},
    "biamil": QUICK | {"aggregator.width": 8, "optimiser.learning_rate": 0.01},
    "hypoxnet": QUICK | {"optimiser.learning_rate": 0.1},
}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    return folder, write_planted(folder)


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Drawing a run's report takes longer than training these models."""
    monkeypatch.setattr("histomark.commands.results.write_report", lambda out: None)
    monkeypatch.setattr("histomark.commands.results.write_index", lambda out: None)


def train(folder, out, recipe="linear", settings=(), **options):
    options = {"folds": 2, "features": folder / "features"} | options
    return histomark.train(folder / "cohort.csv", out, recipe=recipe, settings=settings, **options)


@pytest.fixture(scope="module")
def linear(cohort, tmp_path_factory):
    return train(cohort[0], tmp_path_factory.mktemp("linear"), target="label")


@pytest.mark.parametrize("recipe", RECIPES)
def test_planted_tiles_are_found_and_change_sign_with_the_labels(cohort, tmp_path, recipe):
    folder, planted = cohort
    result = train(folder, tmp_path / "run", recipe, RECIPES[recipe], target=["label", "swapped"])
    files = sorted((folder / "features").iterdir())[:9]
    for target, sign in (("label", 1), ("swapped", -1)):
        slides = Explained(tmp_path / "run", files, tmp_path / target, target=target)
        stored = result.runs[target].predictions.set_index("patient")
        assert len(slides) == len(files)
        for slide in slides:
            assert slide.fold == stored.loc[slide.patient.name, "fold"]
            assert slide.score == pytest.approx(
                stored.loc[slide.patient.name, "probability"], abs=1e-5
            )
        marked = [slide for slide in slides if planted[slide.name].any()]
        areas = [roc_auc_score(planted[s.name], sign * s.evidence) for s in marked]
        assert np.mean(areas) >= 0.9
        assert all(sign * s.evidence[planted[s.name]].mean() > 0 for s in marked)
        assert (slides[0].attention is None) == (recipe == "linear")


@pytest.mark.parametrize("recipe", ["varmil", "wagner", "transmil", "mamba", "tile-vote"])
def test_the_other_recipes_give_every_tile_a_value(cohort, tmp_path, recipe):
    if recipe == "mamba":
        pytest.importorskip("mambapy")
    small = {"wagner": TOKENS, "transmil": TOKENS, "mamba": {"aggregator.width": 8}}
    settings = small.get(recipe, {}) | {"optimiser.epochs": 1}
    result = train(cohort[0], tmp_path / "run", recipe, settings, target="label")
    (slide,) = Explained(result.folder, cohort[0] / "features/p0-01-a.h5", tmp_path / "out")
    assert slide.score == pytest.approx(result.predictions["probability"][1], abs=1e-5)
    assert len(np.unique(slide.evidence)) == len(np.unique(slide.own_scores)) == 48
    assert np.isfinite(slide.evidence).all()
    assert recipe == "tile-vote" or slide.attention.mean() == pytest.approx(1)


def test_a_linear_model_s_evidence_is_each_tile_s_log_odds_from_the_threshold(
    cohort, linear, tmp_path
):
    (slide,) = Explained(linear.folder, cohort[0] / "features/p0-01-a.h5", tmp_path)
    neutral = logit(slide.model.decision.threshold)
    assert slide.evidence.mean() == pytest.approx(logit(slide.score) - neutral, abs=1e-3)
    unsaturated = np.abs(logit(slide.own_scores)) < 8
    expected = logit(slide.own_scores[unsaturated]) - neutral
    np.testing.assert_allclose(slide.evidence[unsaturated], expected, atol=0.01)

    (other,) = Explained(linear.folder, cohort[0] / "features/p0-01-a.h5", tmp_path, for_class="0")
    np.testing.assert_allclose(other.evidence, -slide.evidence, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "column"),
    [
        ({"target": "amount"}, "prediction"),
        ({"time": "months", "event": "died"}, "risk"),
        ({"target": "kind"}, "probability_planted"),
        ({"target": "label", "model_inputs": "age"}, "probability"),
    ],
)
def test_every_kind_of_target(cohort, tmp_path, options, column):
    folder, planted = cohort
    stored = train(folder, tmp_path / "run", **options).predictions.set_index("patient")
    files = sorted((folder / "features").iterdir())[:2]
    slides = Explained(tmp_path / "run", files, tmp_path / "out", table=folder / "cohort.csv")
    first, second = slides
    assert first.prediction[column] == pytest.approx(stored.loc["p0-00", column], abs=1e-4)
    assert first.score == second.score == first.prediction[column]
    assert first.slide_score != second.slide_score
    assert roc_auc_score(planted[first.name], first.evidence) >= 0.9
    assert first.evidence.mean() > 0
    if column == "prediction":
        expected = first.slide_score - first.model.folds[0].centre
        assert first.evidence.mean() == pytest.approx(expected, abs=1e-3)


def test_new_patients_get_the_ensemble_s_prediction(linear, tmp_path):
    write_planted(tmp_path, patients=3, seed=1)
    options = {"table": tmp_path / "cohort.csv"}
    expected = histomark.predict(linear.folder, tmp_path / "features", tmp_path / "p", **options)
    slides = Explained(linear.folder, tmp_path / "features", tmp_path / "e", **options)
    assert {slide.fold for slide in slides} == {None}
    assert [slide.patient.truth for slide in slides] == ["1", "1", "0", "1"]
    scores = [slide.score for slide in slides[1:]]
    assert scores == pytest.approx(expected.predictions["probability"].tolist(), abs=1e-6)


def test_a_training_patient_is_known_by_identifier_or_by_slide(cohort, linear, tmp_path):
    folds = linear.predictions.set_index("patient")["fold"]
    one, two = (folds.index[folds == fold][-1] for fold in (1, 2))
    files = {name: cohort[0] / "features" / f"{name}-a.h5" for name in (one, two)}
    files["new"] = tmp_path / "features/p1-01-a.h5"
    write_planted(tmp_path, patients=2, seed=1)

    def explained(*rows):
        pd.DataFrame(rows, columns=["patient", "slide"]).to_csv(tmp_path / "t.csv", index=False)
        return Explained(linear.folder, files.values(), tmp_path / "out", table=tmp_path / "t.csv")

    slides = explained((two.upper(), "p1-01-a"), ("renamed", f"{one}-a"))
    assert {slide.name: slide.fold for slide in slides} == {"p1-01-a": 2, f"{one}-a": 1}
    slides = explained(("both", f"{one}-a"), ("both", f"{two}-a"))
    assert not slides
    assert "every fold model has seen" in slides.causes[f"{one}-a"]


def test_a_renamed_training_slide_is_known_by_its_content(cohort, linear, tmp_path):
    stored = linear.predictions.set_index("patient")
    one, two = (stored.index[stored["fold"] == fold][-1] for fold in (1, 2))
    write_planted(tmp_path, patients=2, seed=1)
    for name, patient in (("x", one), ("y", two)):
        shutil.copy(cohort[0] / f"features/{patient}-a.h5", tmp_path / f"features/{name}.h5")

    def explained(*rows):
        pd.DataFrame(rows, columns=["patient", "slide"]).to_csv(tmp_path / "t.csv", index=False)
        files, table = tmp_path / "features", tmp_path / "t.csv"
        return Explained(linear.folder, files, tmp_path / "out", table=table)

    slides = explained(("a", "x"), ("b", "p1-01-a"), ("b", "y"))
    new, alone, renamed = sorted(slides, key=lambda slide: slide.name)
    assert (alone.fold, new.fold, renamed.fold) == (1, 2, 2)
    assert alone.score == pytest.approx(stored.loc[one, "probability"], abs=1e-6)
    assert renamed.slide_score == pytest.approx(stored.loc[two, "probability"], abs=1e-6)
    (by_name,) = explained((two, "p1-01-a"))
    assert new.slide_score == pytest.approx(by_name.score, abs=1e-6)
    assert "every fold model has seen" in explained((two, "x")).causes["x"]
    assert not explained(("b", "x"), ("b", "y"))


def test_a_model_that_changes_only_in_its_threshold_is_a_different_run(cohort, linear, tmp_path):
    run = shutil.copytree(linear.folder, tmp_path / "run")
    inputs = run, cohort[0] / "features/p0-01-a.h5", tmp_path / "out"
    histomark.explain(*inputs)
    before = pd.read_csv(tmp_path / "out/slides.csv").iloc[0]
    model = json.loads((run / "model/model.json").read_text())
    decision = model["folds"][before["fold"] - 1]["decision"]
    shift, decision["threshold"] = logit(decision["threshold"]) - logit(0.9), 0.9
    (run / "model/model.json").write_text(json.dumps(model))
    with pytest.raises(histomark.InputError, match="differs in 'model'"):
        histomark.explain(*inputs)
    histomark.explain(*inputs, overwrite=True)
    margin = pd.read_csv(tmp_path / "out/slides.csv")["margin"][0]
    assert margin == pytest.approx(before["margin"] + shift, abs=1e-4)


def test_one_of_a_patient_s_two_slides_is_said_to_differ_from_the_run(cohort, tmp_path):
    result = train(cohort[0], tmp_path / "run", target="amount")
    (slide,) = Explained(result.folder, cohort[0] / "features/p0-00-b.h5", tmp_path / "out")
    assert f"prediction = {result.predictions['prediction'][0]:.3f}, and" in slide.notes[0]
    assert "96 then, and 48 now" in slide.notes[0]


def test_unusable_files_say_why_and_stop_no_other(cohort, linear, tmp_path):
    shutil.copy(cohort[0] / "features/p0-01-a.h5", tmp_path / "good.h5")
    torch.save(torch.ones(5, 12), tmp_path / "bare.pt")
    (tmp_path / "cut.h5").write_bytes(b"HDF")
    with h5py.File(tmp_path / "narrow.h5", "w") as file:
        file["features"], file["coords"] = np.ones((2, 3)), [[0, 0], [256, 0]]
    slides = Explained(linear.folder, tmp_path, tmp_path / "out")
    assert [slide.name for slide in slides] == ["good"]
    causes = slides.causes
    assert "no tile coordinates" in causes["bare"]
    assert "damaged" in causes["cut"]
    assert "width: 3, not 12" in causes["narrow"]


def test_a_slide_unlike_the_training_slides_is_flagged(cohort, linear, tmp_path):
    for name, shift in (("odd", 5), ("usual", 0.01)):
        shutil.copy(cohort[0] / "features/p0-01-a.h5", tmp_path / f"{name}.h5")
        with h5py.File(tmp_path / f"{name}.h5", "r+") as file:
            file["features"][:, -1] += shift
    odd, usual = Explained(linear.folder, tmp_path, tmp_path / "out")
    assert "unlike the training slides" in odd.notes[-1]
    assert usual.notes == odd.notes[:-1]


def test_wrong_options_name_the_remedy(cohort, linear, tmp_path):
    features = cohort[0] / "features"
    with pytest.raises(histomark.InputError, match=r"predicts 'label'.*--target"):
        Explained(linear.folder, features, tmp_path, target="er")
    with pytest.raises(histomark.InputError, match="the classes '0', '1'"):
        Explained(linear.folder, features, tmp_path, for_class="high")
    with pytest.raises(histomark.InputError, match="holds no model"):
        Explained(tmp_path, features, tmp_path / "out")
