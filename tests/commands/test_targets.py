"""Kinds of target, splits, baselines and clinical inputs, through `train` and `predict`."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from lifelines.utils import concordance_index

import histomark
from histomark.mil import fitting as gradient_fit
from tests.support import write_bags

QUICK = {"optimiser.epochs": 8, "optimiser.members": 2, "optimiser.learning_rate": 0.01}


def cohort(folder, seed=0, patients=90):
    """Every outcome follows the mean of feature 0, except `lab`, which follows the column `age`."""
    table = write_bags(folder, patients, seed=seed)
    rng = np.random.default_rng(seed)
    x = np.array([torch.load(folder / "features" / f"{s}.pt")[:, 0].mean() for s in table.slide])
    table["score"] = 500 + 100 * (x + 0.2 * rng.normal(size=patients))
    table["grade"] = pd.cut(x, [-9, 0.2, 1.2, 9], labels=["low", "mid", "../high"])
    table["months"], table["died"] = (
        rng.exponential(np.exp(-2 * x)),
        rng.choice(["yes"] * 3 + ["no"], patients),
    )
    table["age"] = rng.normal(60, 10, patients).round()
    table["lab"] = (table["age"] > 60).astype(int)
    table.to_csv(folder / "cohort.csv", index=False)
    return table


def train(folder, out="run", **options):
    options = {"recipe": "linear", "settings": QUICK, "folds": 3} | options
    return histomark.train(
        folder / "cohort.csv", folder / out, features=folder / "features", **options
    )


def predict(run, folder, **options):
    options = {"table": folder / "cohort.csv"} | options
    return histomark.predict(run.folder, folder / "features", folder / "out", **options)


def test_the_default_recipe_learns_every_kind_of_target_and_predicts_it(tmp_path):
    cohort(tmp_path)
    cohort(tmp_path / "new", seed=1)
    options = {"target": ["label", "grade", "score"], "time": "months", "event": "died"}
    trained = train(tmp_path, recipe="auto", folds=2, covariates="age", **options)
    for result in (trained, predict(trained, tmp_path / "new")):
        runs = result.runs
        assert runs["label"].metrics["auroc"]["value"] > 0.85
        assert runs["grade"].metrics["auroc"]["value"] > 0.8
        classes = runs["grade"].predictions.filter(like="probability_")
        np.testing.assert_allclose(classes.sum(axis=1), np.ones(90), 1e-5)
        assert runs["score"].metrics["r2"]["value"] > 0.7
        risks = runs["months"].predictions
        expected = concordance_index(risks["time"], -risks["risk"], risks["event"].astype(int))
        assert runs["months"].metrics["concordance"]["value"] == pytest.approx(expected)
        assert expected > 0.7
        assert all((result.folder / name / "report.html").is_file() for name in ("", *runs))


@pytest.mark.parametrize(
    ("values", "message"),
    [(["yes", "no"] * 4 + ["equivocal"], "two classes"), (["1", "2", "3"] * 3, "--task")],
)
def test_a_column_that_could_be_two_kinds_is_not_guessed(values, message, tmp_path):
    cohort(tmp_path).assign(label=values * 10).to_csv(tmp_path / "cohort.csv", index=False)
    with pytest.raises(histomark.InputError, match=message):
        train(tmp_path, target="label")


def test_clinical_inputs_join_the_model_and_covariates_do_not(tmp_path):
    cohort(tmp_path)
    beside = train(tmp_path, "a", target="lab", covariates="age")
    assert (
        beside.metrics["auroc"]["value"] < 0.7 < 0.95 < beside.metrics["covariate_auroc"]["value"]
    )
    joined = train(tmp_path, "b", target="lab", model_inputs="age")
    new = cohort(tmp_path / "new", seed=1)
    new.assign(age=new["age"].mask(new.index == 0)).to_csv(tmp_path / "new" / "cohort.csv")
    result = predict(joined, tmp_path / "new")
    assert result.metrics["auroc"]["value"] > 0.95
    assert "age is blank" in result.predictions["flags"][0]
    with pytest.raises(histomark.InputError, match="also needs 'age'"):
        predict(joined, tmp_path / "new", table=None)
    with pytest.raises(histomark.InputError, match="is an outcome"):
        train(tmp_path, "c", target="lab", model_inputs="LAB")


def test_each_table_codes_its_own_events(tmp_path):
    table = cohort(tmp_path, patients=40)
    table.assign(vital_status=(table["died"] == "yes") * 1).to_csv(tmp_path / "cohort.csv")
    run = train(tmp_path, time="months", event="vital_status", event_value="1")
    new = cohort(tmp_path / "new", seed=1, patients=20)
    dead, options = new["died"] == "yes", {"overwrite": True}
    coded = new.assign(vital_status=dead + 1)
    with pytest.raises(histomark.InputError, match="--event-value"):
        predict(run, tmp_path / "new", table=coded)
    words = new.assign(vital_status=dead.map({True: "Dead", False: "Alive"}))
    for given in ({"table": coded, "event_value": "2"}, {"table": words}):
        found = predict(run, tmp_path / "new", **given, **options).predictions
        assert list(found["event"].astype(int)) == list(dead.astype(int))


def test_separate_tables_and_dataframes_give_the_result_of_one_file(tmp_path):
    table = cohort(tmp_path, patients=40)
    options = {"target": "label", "model_inputs": "age", "recipe": "linear", "folds": 2}
    whole = train(tmp_path, "whole", **options)
    table.assign(age=table["age"].map("{:g} years".format))[["patient", "age"]][::-1].to_excel(
        tmp_path / "ages.xlsx"
    )
    joined = histomark.train(
        table[["patient", "label"]],
        tmp_path / "joined",
        join=[table[["patient", "slide", "site"]], tmp_path / "ages.xlsx"],
        features=tmp_path / "features",
        settings=QUICK,
        **options,
    )
    pd.testing.assert_frame_equal(joined.predictions, whole.predictions)
    assert "ages.xlsx has 40 of the 40 patients" in (joined.folder / "report.html").read_text()

    new = cohort(tmp_path / "new", seed=1, patients=20)[["patient", "slide"]]
    ages = new.assign(age=[999, -99, *range(50, 68)]).drop(columns="slide")
    found = predict(joined, tmp_path / "new", table=new, join=ages).predictions
    assert list(found.index[found["flags"].str.contains("unfamiliar: age")]) == [0, 1]
    assert found["call"][:2].isna().all()
    with pytest.raises(histomark.InputError, match="in months, and the model was trained on years"):
        predict(joined, tmp_path / "new", table=new.assign(age="70 months"), overwrite=True)


def confounded(folder, seed=0):
    """Features that tell only the site, where prevalence runs from 10% to 80%."""
    table, rng = write_bags(folder, 240, signal=0, seed=seed), np.random.default_rng(seed)
    site = table["site"].str[-1].astype(int)
    for slide, code in zip(table["slide"], site, strict=True):
        bag = torch.tensor(rng.normal(size=(5, 8)) + 4 * np.eye(8)[code], dtype=torch.float32)
        torch.save(bag, folder / "features" / f"{slide}.pt")
    table["label"] = (rng.random(240) < 0.1 + 0.14 * site).astype(int)
    table.assign(group=table["site"]).to_csv(folder / "cohort.csv", index=False)


@pytest.mark.parametrize("hold_out_sites", [False, True])
def test_features_that_encode_only_the_site_are_called_out(hold_out_sites, tmp_path):
    confounded(tmp_path)
    result = train(tmp_path, target="label", covariates="group", hold_out_sites=hold_out_sites)
    opening = (result.folder / "report.html").read_text().split("<h2>")[0]
    assert "The site alone can explain this result" in opening
    assert "was not shown to hold information" in opening


def test_a_real_signal_is_not_put_down_to_the_site(tmp_path):
    cohort(tmp_path)
    result = train(tmp_path, target="label", covariates="age", subgroup="score:600")
    assert "site alone can explain" not in (result.folder / "report.html").read_text()
    assert result.metrics["added_to_covariate_auroc"]["low"] > 0.2
    strata = pd.read_csv(result.folder / "strata.csv").groupby("column")["patients"].sum()
    assert strata.to_dict() == dict.fromkeys(["age", "cross-validation fold", "score", "site"], 90)


def test_bands_of_positives_are_scored_against_all_negatives(tmp_path):
    table = cohort(tmp_path)
    table.assign(label=table["score"] > 550).to_csv(tmp_path / "cohort.csv", index=False)
    result = train(tmp_path, target="label", subgroup="score:550,650")
    bands = pd.read_csv(result.folder / "strata.csv").query("column == 'score'")
    assert list(bands["against"].notna()) == [False, True, True]
    assert 0.8 < bands["value"].iloc[1] < bands["value"].iloc[2]


def test_set_aside_patients_have_no_part_in_the_model(tmp_path):
    table = cohort(tmp_path)
    first = train(tmp_path, "a", target="label", test_where="site=site0")
    flipped = table["label"].mask(table["site"] == "site0", 1 - table["label"])
    table.assign(label=flipped).to_csv(tmp_path / "cohort.csv", index=False)
    second = train(tmp_path, "b", target="label", test_where="site=site0")
    assert "site0" not in set(first.predictions["site"])
    areas = [run.metrics["test_auroc"]["value"] for run in (first, second)]
    assert areas[0] == pytest.approx(1 - areas[1])
    assert areas[0] > 0.8


def test_repeats_draw_new_test_patients(tmp_path):
    cohort(tmp_path)
    result = train(tmp_path, target="label", test_share=0.2, repeats=2)
    tested = [
        set(pd.read_csv(run.folder / "test" / "predictions.csv").patient)
        for run in result.runs.values()
    ]
    assert [len(patients) for patients in tested] == [18, 18]
    assert tested[0] != tested[1]
    assert "Over the repeats" in (result.folder / "report.html").read_text()


def test_given_folds_are_used(tmp_path):
    table = cohort(tmp_path)
    table.assign(fold=np.arange(90) // 30)[["patient", "fold"]][:-2].to_csv(
        tmp_path / "folds.csv", index=False
    )
    result = train(tmp_path, target="label", folds_from=tmp_path / "folds.csv", folds=5)
    assert list(result.predictions["fold"]) == list(np.arange(88) // 30 + 1)
    assert list(result.left_out["reason"]) == ["in none of the given folds"] * 2


def test_unfamiliar_and_tiny_slides_get_no_call_but_count_in_auroc(tmp_path):
    cohort(tmp_path)
    cohort(tmp_path / "new", seed=1)
    features = tmp_path / "new" / "features"
    torch.save(torch.full((12, 8), 9.0), features / "s1-000_0.pt")
    torch.save(torch.zeros(1, 8), features / "s1-001_0.pt")
    result = predict(train(tmp_path, target="label"), tmp_path / "new")
    found = result.predictions
    assert ("unfamiliar" in found["flags"][0], "too few tiles" in found["flags"][1]) == (True, True)
    assert found["call"].isna().equals(found["flags"] != "")
    assert found["call"].isna().sum() < 10
    ranks, cases = found["probability"].rank(), found["truth"] == "1"
    assert result.metrics["auroc"]["value"] == pytest.approx((ranks[cases].mean() - 23) / 45)


def test_an_interrupted_run_resumes_to_the_same_result(tmp_path, monkeypatch):
    cohort(tmp_path)
    options, steps, epochs = (
        {"target": "label", "recipe": "abmil"},
        gradient_fit._Trainer._steps,
        [],
    )

    def counted(self, rng):
        epochs.append(1)
        if len(epochs) == stop_at:
            raise KeyboardInterrupt
        return steps(self, rng)

    monkeypatch.setattr(gradient_fit._Trainer, "_steps", counted)
    monkeypatch.setattr(gradient_fit, "SAVE_EVERY_S", 0)
    stop_at = 0
    whole = train(tmp_path, "whole", **options)
    needed, stop_at = len(epochs), len(epochs) + 20
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, **options)
    resumed = train(tmp_path, **options)
    assert len(epochs) == 2 * needed + 1
    pd.testing.assert_frame_equal(resumed.predictions, whole.predictions, check_exact=True)
    assert not (resumed.folder / "checkpoints").exists()


def test_held_out_sites_of_unlike_prevalence_are_judged_within_folds(tmp_path):
    confounded(tmp_path)
    for path in (tmp_path / "features").iterdir():
        noise = np.random.default_rng(int(path.stem[3:6])).normal(size=(5, 8))
        torch.save(torch.tensor(noise), path)
    result = train(tmp_path, target="label", hold_out_sites=True, folds=6)
    pooled, mean = result.metrics["pooled_auroc"], result.metrics["auroc"]
    assert pooled["high"] < 0.5 < mean["high"]
    assert f"<strong>AUROC {mean['value']:.3f}" in (result.folder / "report.html").read_text()


def test_a_covariate_coded_as_numbers_is_not_taken_for_a_slope(tmp_path):
    confounded(tmp_path)
    table = pd.read_csv(tmp_path / "cohort.csv")
    table["code"] = table.pop("site").str[-1].astype(int).map([2, 4, 0, 5, 1, 3].__getitem__)
    table.to_csv(tmp_path / "cohort.csv", index=False)
    metrics = train(tmp_path, target="label", covariates="code").metrics
    assert metrics["covariate_auroc"]["value"] > 0.7
    assert metrics["added_to_covariate_auroc"]["low"] < 0


def test_copies_of_a_slide_are_noticed_under_other_names(tmp_path):
    cohort(tmp_path)
    cohort(tmp_path / "new", seed=1)
    run, copied = train(tmp_path, target="label"), tmp_path / "features" / "s0-000_0.pt"
    shutil.copy(copied, tmp_path / "new" / "features" / "s1-005_0.pt")
    with pytest.raises(histomark.InputError, match=r"s1-005.*training cohort"):
        predict(run, tmp_path / "new")
    shutil.copy(copied, tmp_path / "features" / "s0-001_0.pt")
    with pytest.raises(histomark.InputError, match="same content"):
        train(tmp_path, "again", target="label")


def test_no_input_or_result_is_lost_to_a_name(tmp_path):
    table = cohort(tmp_path)
    table.assign(model=table["label"], test=table["label"]).to_csv(tmp_path / "slides.csv")
    options = {"target": ["model", "test"], "features": tmp_path / "features", "recipe": "linear"}
    with pytest.raises(histomark.InputError, match="its own input"):
        histomark.train(tmp_path / "slides.csv", tmp_path, overwrite=True, **options)
    result = histomark.train(tmp_path / "slides.csv", tmp_path / "run", folds=2, **options)
    assert len(list(result.folder.glob("*/model/model.json"))) == 2
    train(tmp_path, target="label", overwrite=True)
    assert list(result.folder.rglob("model.json")) == [result.folder / "model" / "model.json"]


def test_no_positive_call_is_ruled_out(tmp_path):
    write_bags(tmp_path, 120, signal=3)
    found = train(tmp_path, target="label").predictions
    assert set(found.loc[found["ruled_out"] == "yes", "forced_call"]) == {"0"}
