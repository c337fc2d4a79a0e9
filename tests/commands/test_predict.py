import json
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

import histomark
from histomark.mil.trained import TrainedPatients
from histomark.runtime.progress import log
from histomark.slides.sources import SlideSource
from histomark.synthetic.cohort import draw_cohort
from tests.support import save_timm_model, write_bags


@pytest.fixture(scope="module")
def run(drawn, tiny_encoder, tmp_path_factory):
    """A model of the drawn cohort, trained on tiles of another size than the default."""
    folder = tmp_path_factory.mktemp("trained")
    histomark.extract(drawn / "slides", folder / "features", encoder=tiny_encoder, tile_um=64)
    options = {"target": "atypia", "features": folder / "features", "recipe": "linear"}
    return histomark.train(drawn / "cohort.csv", folder / "run", folds=2, **options).folder


@pytest.fixture(scope="module")
def bag_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bags")
    write_bags(folder)
    options = {"target": "label", "features": folder / "features", "recipe": "linear"}
    return histomark.train(folder / "cohort.csv", folder / "run", **options).folder


def test_raw_slides_give_what_their_stored_features_give(run, drawn, tmp_path):
    from_slides = histomark.predict(run, drawn / "slides", tmp_path / "a")
    from_features = histomark.predict(run, run.parent / "features", tmp_path / "b")
    pd.testing.assert_frame_equal(from_slides.predictions, from_features.predictions)
    assert from_slides.predictions["probability"].nunique() == 16
    assert from_slides.predictions["flags"].str.contains("trained the model").all()
    assert not (tmp_path / "a" / "metrics.json").exists()


def test_a_new_slide_under_a_training_slides_name_is_new(run, drawn, tmp_path):
    draw_cohort(tmp_path / "new", 1, seed=9, side_um=384)
    namesake, known = tmp_path / "new/P001-HE.svs", tmp_path / "new/copy.svs"
    shutil.copy(drawn / "slides/P002-HE.svs", known)
    found = histomark.predict(run, tmp_path / "new", tmp_path / "out").predictions
    assert list(found["patient"][found["flags"].str.contains("trained")]) == ["copy"]
    record = TrainedPatients(run)
    assert record.known("P001", [("P001-HE", SlideSource("P001-HE", namesake))], listed=False) == (
        None,
        {},
    )
    assert record.patient_of("copy", SlideSource("copy", known)) == "P002"


@pytest.mark.parametrize("from_first_release", ["run", "features"])
def test_features_made_again_by_another_version_are_known(run, tmp_path, from_first_release):
    run = shutil.copytree(run.parent, tmp_path / "again") / "run"
    features = run.parent / "features"
    for path in features.glob("*.h5"):
        with h5py.File(path, "r+") as file:
            file["features"][...] *= 1 + 2e-5
            if from_first_release == "features":
                del file.attrs["slide_digest"]
    if from_first_release == "run":
        slides = pd.read_csv(run / "slides.csv", dtype=str).drop(columns="slide_digest")
        slides.to_csv(run / "slides.csv", index=False)
    found = histomark.predict(run, features, tmp_path / "out").predictions
    assert found["flags"].str.contains("trained the model").all()
    record = TrainedPatients(run)
    assert record.patient_of("P002-HE", features / "P002-HE.h5") == "P002"
    assert record.patient_of("other", features / "P002-HE.h5") is None


def test_feature_files_that_are_used_are_not_said_to_be_ignored(run, tmp_path, caplog):
    with caplog.at_level("INFO", "histomark"):
        histomark.predict(run, run.parent / "features", tmp_path)
        log.info("Heard")
    assert "Heard" in caplog.text
    assert "Ignored" not in caplog.text


def test_each_tables_event_coding_is_read_afresh(tmp_path):
    def cohort(folder, seed, alive, dead):
        table = write_bags(folder, 30, seed=seed)
        table.assign(months=table.index + 1, status=np.where(table["label"], dead, alive)).to_csv(
            folder / "cohort.csv"
        )
        return table["label"]

    cohort(tmp_path, 0, 0, 1)
    died = cohort(tmp_path / "new", 1, 1, 2)
    options = {"time": "months", "event": "status", "event_value": "1", "recipe": "linear"}
    run = histomark.train(
        tmp_path / "cohort.csv",
        tmp_path / "run",
        features=tmp_path / "features",
        folds=2,
        **options,
    )
    arguments, table = (
        (run.folder, tmp_path / "new/features", tmp_path / "out"),
        tmp_path / "new/cohort.csv",
    )
    with pytest.raises(histomark.InputError, match="--event-value"):
        histomark.predict(*arguments, table=table)
    result = histomark.predict(*arguments, table=table, event_value="2")
    assert list(result.predictions["event"]) == list(died)


def test_a_failed_slide_has_a_row_with_the_reason_and_no_call(run, drawn, tmp_path):
    shutil.copy(drawn / "slides" / "P001-HE.svs", tmp_path / "good.svs")
    (tmp_path / "bad.svs").touch()
    result = histomark.predict(run, tmp_path, tmp_path / "out")
    bad, good = result.predictions.to_dict("records")
    assert (result.failed, pd.isna(bad["call"]), "empty" in bad["flags"]) == (1, True, True)
    assert 0 < good["probability"] < 1


def test_features_made_another_way_are_refused(run, drawn, tiny_encoder, tmp_path):
    slide = drawn / "slides" / "P001-HE.svs"
    histomark.extract(slide, tmp_path / "features", encoder=tiny_encoder)
    with pytest.raises(histomark.InputError, match=r"tiles\.size_um: 128\.0, not 64\.0"):
        histomark.predict(run, tmp_path / "features", tmp_path / "out")
    with pytest.raises(histomark.InputError, match="revision"):
        histomark.predict(run, slide, tmp_path / "out", weights=save_timm_model(tmp_path, seed=1))


def test_a_model_of_foreign_features_refuses_slides(bag_run, drawn, tmp_path):
    with pytest.raises(histomark.InputError, match="did not extract"):
        histomark.predict(bag_run, drawn / "slides", tmp_path)


def test_a_new_cohort_is_pooled_by_patient_and_scored(bag_run, tmp_path):
    table = write_bags(tmp_path, 40, slides=2, seed=1)
    table.assign(label=np.where(table["label"], "Yes", "no")).to_csv(
        tmp_path / "t.csv", index=False
    )
    pooled = histomark.predict(
        bag_run, tmp_path / "features", tmp_path / "a", table=tmp_path / "t.csv"
    )
    single = histomark.predict(bag_run / "model", tmp_path / "features", tmp_path / "b")
    means = single.predictions["probability"].to_numpy().reshape(40, 2).mean(1)
    np.testing.assert_allclose(pooled.predictions["probability"], means, atol=1e-3)
    assert pooled.metrics["auroc"]["value"] > 0.85


def test_training_patients_are_refused_unless_allowed(bag_run, tmp_path):
    arguments = bag_run, bag_run.parent / "features", tmp_path
    table = bag_run.parent / "cohort.csv"
    with pytest.raises(histomark.InputError, match=r"60 patients.*--allow-training-patients"):
        histomark.predict(*arguments, table=table)
    histomark.predict(*arguments, table=table, allow_training_patients=True)
    assert "training cohort for 60 of these patients" in (tmp_path / "report.html").read_text()


def test_a_newer_or_damaged_model_is_refused(bag_run, tmp_path):
    model = shutil.copytree(bag_run / "model", tmp_path / "model")
    (model / "weights.safetensors").write_bytes(b"cut")
    with pytest.raises(histomark.InputError, match="damaged"):
        histomark.predict(model, bag_run.parent / "features", tmp_path / "out")
    (model / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(histomark.InputError, match="newer"):
        histomark.predict(model, bag_run.parent / "features", tmp_path / "out")


def test_training_from_slides_equals_extracting_first(run, drawn, tiny_encoder, tmp_path):
    options = {"target": "atypia", "recipe": "linear", "folds": 2, "encoder": tiny_encoder}
    options |= {"slides": drawn / "slides", "settings": ["tiles.size_um=64"]}
    histomark.train(drawn / "cohort.csv", tmp_path, **options)
    assert (tmp_path / "predictions.csv").read_text() == (run / "predictions.csv").read_text()


def test_slides_read_another_way_make_another_run(run, drawn, tmp_path):
    slide = drawn / "slides" / "P001-HE.svs"
    (regions := tmp_path / "regions").mkdir()

    def predict(side_px, **options):
        corners = [[0, 0], [side_px, 0], [side_px, side_px], [0, side_px], [0, 0]]
        outline = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [corners]}}
        (regions / "P001-HE.geojson").write_text(json.dumps(outline))
        return histomark.predict(run, slide, tmp_path / "out", regions=regions, **options)

    predict(700)
    predict(700)
    with pytest.raises(histomark.InputError, match="differs in 'regions'"):
        predict(400)
    with pytest.raises(histomark.InputError, match="differs in 'assume_mpp'"):
        predict(700, assume_mpp=0.5)


def test_a_pickle_among_an_encoders_weights_is_never_run(run, drawn, tiny_encoder, tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (weights := tmp_path / "weights").mkdir()
    shutil.copy(tiny_encoder / "config.json", weights)
    torch.save({"cls_token": Touch()}, weights / "pytorch_model.bin")
    with pytest.raises(histomark.InputError, match="damaged"):
        histomark.predict(run, drawn / "slides", tmp_path / "out", weights=weights)
    assert not (tmp_path / "ran").exists()
