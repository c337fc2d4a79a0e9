"""One vector for each slide, as files or as a table, and what a notebook gets back."""

import html
import sys

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import torch

import histomark
from histomark import InputError
from histomark.cohorts.array_maps import read_maps
from histomark.cytology.table import Cells, write_cells
from histomark.encoders.feature_table import read_feature_table
from histomark.encoders.features import FeatureSpec, add_attributes, write_features
from histomark.options.arrays import Arrays
from histomark.recipes.settings import TileSettings
from tests.support import write_bags

QUICK = {"optimiser.epochs": 2, "optimiser.members": 1, "optimiser.inner_folds": 2}
OPTIONS = {"target": "label", "folds": 2, "settings": QUICK}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """The table of patients, and that of features. `features/` has them as plain vectors."""
    folder = tmp_path_factory.mktemp("vectors")
    table, rows = write_bags(folder, 40, signal=5, tiles=1), {}
    for number, path in enumerate(sorted((folder / "features").iterdir())):
        rows[path.stem] = torch.load(path, weights_only=True)[0].numpy()
        torch.save(torch.tensor(rows[path.stem]), path)
        if number % 2:
            with h5py.File(path.with_suffix(".h5"), "w") as file:
                file["features"] = rows[path.stem]
            path.unlink()
    features = pd.DataFrame(rows).T.add_prefix("f").rename_axis("slide").reset_index()
    return folder, table, features


@pytest.fixture(scope="module")
def run(cohort):
    folder, table, features = cohort
    features.to_csv(folder / "features.csv")  # with row numbers, which are no feature
    return histomark.train(table, folder / "run", features=folder / "features.csv", **OPTIONS)


@pytest.fixture
def _no_reports(monkeypatch):
    for command in ("train", "predict"):
        monkeypatch.setattr(f"histomark.commands.{command}.reported", lambda saved: saved)


@pytest.mark.usefixtures("_no_reports")
def test_a_table_trains_as_its_vectors_files_do(cohort, run, tmp_path):
    folder, table, _ = cohort
    files = histomark.train(table, tmp_path, features=folder / "features", **OPTIONS)
    pd.testing.assert_frame_equal(files.predictions, run.predictions)
    assert run.metrics["auroc"]["value"] > 0.9
    assert "Each slide was described by 8 features" in (run.folder / "methods.txt").read_text()


@pytest.mark.usefixtures("_no_reports")
def test_columns_are_matched_by_name(cohort, run, tmp_path):
    def predict(table):
        return histomark.predict(run.folder, table, tmp_path / "out", overwrite=True).predictions

    features = cohort[2]
    features[features.columns[::-1]].to_parquet(tmp_path / "turned.parquet")
    pd.testing.assert_frame_equal(predict(tmp_path / "turned.parquet"), predict(features))
    with pytest.raises(InputError, match="columns are not the 8"):
        predict(features.rename(columns={"f0": "g0"}))
    with pytest.raises(InputError, match="--overwrite"):
        histomark.predict(run.folder, features.assign(f0=0.5), tmp_path / "out")


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"Label": 1}, "has the labels 'label'"),
        ({"x": 1}, "coordinates"),
        ({"f3": np.nan}, "line 2: '' in column 'f3'"),
        ({"note": "fine"}, "column 'note' is not a number"),
    ],
)
def test_what_is_no_feature_is_refused(cohort, columns, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        histomark.train(cohort[1], tmp_path, features=cohort[2].assign(**columns), **OPTIONS)


def test_a_result_shows_its_finding_report_and_tables(run):
    shown = run._repr_html_()
    assert str(run) in shown
    frame = shown.split('srcdoc="')[1].split('"')[0]
    assert html.unescape(frame) == (run.folder / "report.html").read_text()
    assert f"<td>{run.predictions['patient'][0]}</td>" in shown


def test_a_dataframe_is_an_arrays_map_as_its_file_is(tmp_path):
    (path := tmp_path / "map.csv").write_text("007,007,8\n,,\n9,,10\n")
    frame = Arrays(tma=pd.read_csv(path, header=None, dtype=str)).tma
    np.testing.assert_array_equal(read_maps(frame, ["a"])["a"], read_maps(path, ["a"])["a"])
    with pytest.raises(InputError, match="header=None"):
        read_maps(Arrays(tma=pd.read_csv(path)).tma, ["a"])


def test_features_convert_to_anndata_with_centres_in_microns(cohort, tmp_path):
    spec = FeatureSpec(tool="histomark", width=3, encoder="e", revision="r", pooling="mean")
    spec = spec.model_copy(update={"tiles": TileSettings(size_um=128)})
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    for name, side_px in (("a", 256), ("b", 512)):
        write_features(tmp_path / f"{name}.h5", [(np.array([[0, 0], [512, 0]]), values)], 2, spec)
        add_attributes(tmp_path / f"{name}.h5", {"tile_side_px": side_px})
    tiles = histomark.to_anndata(tmp_path)
    np.testing.assert_array_equal(tiles.X, np.tile(values, (2, 1)))
    assert list(tiles.obs["slide"]) == [*"aabb"]
    assert tiles.obsm["spatial"].tolist() == [[64, 64], [320, 64], [64, 64], [192, 64]]
    table = histomark.to_anndata(cohort[2]).to_df()
    np.testing.assert_array_equal(table, cohort[2][table.columns])


def test_cells_convert_to_anndata_that_can_be_saved(tmp_path, monkeypatch):
    table = pd.DataFrame({"x_um": [1.0, 2], "y_um": [3.0, 4], "cell_class": ["tumour", "other"]})
    table = table.assign(membrane_od=[9, np.nan], in_epithelium=[True, False])
    cells = Cells(table, np.zeros((2, 16, 2)), np.zeros((2, 10, 2)))
    for name in "ab":
        paths = (tmp_path / kind / f"{name}.parquet" for kind in ("cells", "outlines"))
        write_cells(*paths, [cells], {})
    histomark.to_anndata(tmp_path).write_h5ad(tmp_path / "cells.h5ad")
    found = anndata.read_h5ad(tmp_path / "cells.h5ad")
    assert list(found.var_names) == ["membrane_od"]
    np.testing.assert_array_equal(found.X[:, 0], [9, np.nan] * 2)
    assert found.obs.loc["b:1"].tolist() == ["other", False, "b"]
    assert found.obsm["spatial"].tolist() == [[1, 3], [2, 4]] * 2

    monkeypatch.setitem(sys.modules, "anndata", None)
    with pytest.raises(InputError, match=r'pip install "\.\[anndata\]"'):
        histomark.to_anndata(tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (",sample,f\n" + "".join(f"{n},{n + 11},0.5\n" for n in range(6)), "only numbers its rows"),
        ("slide,row,f\n" + "".join(f"s{n},{n + 1},0.5\n" for n in range(6)), "columns 'row'"),
        ("slide,tile_x,f\na,7,0.5\nb,9,0.4\n", "columns 'tile_x'"),
        ("slide,f\na.svs,0.5\na.ndpi,0.4\n", "share the names 'a'"),
        ("patient,slide,f\np1,1,0.5\np2,1,0.4\n", "share the names '1'"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(tmp_path, text, cause):
    (tmp_path / "features.csv").write_text(text)
    with pytest.raises(histomark.InputError, match=cause):
        read_feature_table(tmp_path / "features.csv")
