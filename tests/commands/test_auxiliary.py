"""`train --auxiliary`, where the image shows a subtype clearly and the target is a noisy echo."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import histomark
from histomark import InputError

PATIENTS, WIDTH = 160, 60


@pytest.fixture(scope="module")
def cohort():
    rng = np.random.default_rng(0)
    subtype, names = np.arange(PATIENTS) % 2, [f"p{number:03}" for number in range(PATIENTS)]
    label = subtype ^ (rng.random(PATIENTS) < 0.25)
    table = pd.DataFrame({"patient": names, "slide": names, "label": label, "copy": label})
    table = table.assign(subtype=np.where(subtype, "basal", "luminal"))
    table["fold"] = np.arange(PATIENTS) // 2 % 2 + 1
    features = rng.normal(size=(PATIENTS, WIDTH)) + 0.3 * subtype[:, None]
    return table, pd.DataFrame(features, pd.Index(names, name="slide"))


@pytest.fixture
def train(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("histomark.commands.train.reported", lambda saved: saved)

    def run(table=cohort[0], **options):
        options = {"target": "label", "recipe": "linear", "folds_from": table} | options
        return histomark.train(table, tmp_path, features=cohort[1], overwrite=True, **options)

    return run


def test_other_labels_sharpen_the_model_and_a_copy_of_the_target_does_not(cohort, train, caplog):
    def area(**options):
        return roc_auc_score(
            cohort[0]["subtype"] == "basal", train(**options).predictions.probability
        )

    plain = area()
    assert area(auxiliary="subtype") > plain + 0.03
    assert "give the target away" not in caplog.text
    assert area(auxiliary="subtype,copy") == pytest.approx(plain, abs=0.005)
    assert "give the target away" in caplog.text


def test_a_folds_predictions_owe_nothing_to_its_own_patients_labels(cohort, train):
    table = cohort[0]
    tested = table["fold"] == 1
    changed = table.assign(subtype=table["subtype"].mask(tested, table["label"].map(str)))
    before, after = (
        train(t, auxiliary="subtype").predictions.probability for t in (table, changed)
    )
    np.testing.assert_array_equal(before[tested], after[tested])
    assert (before - after)[~tested].abs().max() > 0.01


def test_the_reports_name_the_labels_and_predict_needs_none(cohort, tmp_path):
    table, features = cohort
    settings = {"optimiser.epochs": 2, "optimiser.members": 1, "optimiser.inner_folds": 2}
    options = {"auxiliary": "Label,subtype", "folds": 2, "settings": settings}
    run = histomark.train(
        table[:60], tmp_path / "run", target="label", features=features, **options
    )
    for name in ("methods.txt", "model/model_card.md"):
        assert "was predicted from subtype by" in (run.folder / name).read_text()
    new = histomark.predict(run.folder, features[60:], tmp_path / "new")
    assert roc_auc_score(table["subtype"][60:] == "basal", new.predictions["probability"]) > 0.75
    assert "also learnt from the labels subtype" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"auxiliary": "label"}, "other than the target"),
        ({"auxiliary": "grade"}, "grade"),
        ({"auxiliary": "subtype", "site_column": "subtype"}, "know the hospital"),
        ({"auxiliary": "subtype", "target": "fold", "event": "label"}, "not for survival"),
    ],
)
def test_labels_that_cannot_be_used_are_refused(train, options, cause):
    with pytest.raises(InputError, match=cause):
        train(**options)
