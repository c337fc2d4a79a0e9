import json

import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image

import histomark
from histomark.cytology.table import read_cells
from histomark.slides.annotations import Annotation, read_annotations, write_geojson
from histomark.slides.reader import Slide
from histomark.synthetic.cohort import draw_he
from histomark.synthetic.ihc import draw_ihc
from histomark.synthetic.pyramid import write_slide


def slide(path, side=600, mpp=0.5, **drawing):
    drawn = draw_ihc(side, side, mpp, seed=2, **drawing)
    write_slide(path, drawn.pixels, mpp, quality=92)
    return drawn


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A scored slide: its folder, its truth and its scores."""
    home = tmp_path_factory.mktemp("score")
    drawn = slide(home / "007.svs", membrane_od=90, positive_share=0.4)
    return home, drawn, histomark.score(home / "007.svs", home / "out")


def test_outputs(run):
    home, drawn, scores = run
    row = pd.read_csv(home / "out/scores.csv", dtype=str).iloc[0]
    assert (row["slide"], row["her2_category"]) == ("007", "3+")
    assert "in-situ" in row["flags"]
    assert scores["tumour_cells"][0] == pytest.approx(
        (drawn.cells["cell_class"] == "tumour").sum(), abs=3
    )
    readouts = pd.read_csv(home / "out/readouts.csv").iloc[0]
    assert readouts["positive_pct_od60"] == pytest.approx(40, abs=2)
    assert readouts.notna().all()
    assert json.loads((home / "out/scoring.json").read_text())["intense_od"] == 60
    table = read_cells(home / "out/cells/007.parquet")
    assert table.attrs["stains"]["white"] == pytest.approx([244, 242, 245], abs=1)
    objects = read_annotations(home / "out/007.geojson.gz")
    shapes = [cell.geometry for cell in objects]
    assert shapely.contains_xy(shapes, table["x_um"] / 0.5, table["y_um"] / 0.5).all()
    qupath_od = [cell.measurements["Membrane: DAB OD mean"] for cell in objects]
    np.testing.assert_allclose(qupath_od, table["membrane_od"] / 100, atol=1e-4)
    assert (home / "out/report.html").read_text().count("<img") == 7
    methods = (home / "out/methods.txt").read_text()
    assert "1 of 1 slide," in methods
    assert "graded at 6, 20 and 60" in methods


def test_a_rerun_skips_and_other_settings_are_refused(run):
    home, _, scores = run
    written = (home / "out/cells/007.parquet").stat().st_mtime_ns
    again = histomark.score(home / "007.svs", home / "out", calibration=home / "out/scoring.json")
    assert again.equals(scores)
    assert (home / "out/cells/007.parquet").stat().st_mtime_ns == written
    with pytest.raises(histomark.InputError, match="faint_od"):
        histomark.score(home / "007.svs", home / "out", settings=["faint_od=8"])
    with pytest.raises(histomark.InputError, match="input"):
        histomark.score(home / "007.svs", home / "out", regions=home / "out", overwrite=True)


def test_both_sides_of_each_boundary(tmp_path):
    cases = {(10, 0.5): ("0", "1+"), (35, 1): ("0", "2+"), (90, 1): ("2+", "3+")}
    expected = {}
    for (od, ring), categories in cases.items():
        for share, category in zip((0.085, 0.115), categories, strict=True):
            expected[name := f"{od}-{share}"] = category
            drawing = {"positive_share": share, "completeness": ring, "touching": False}
            slide(tmp_path / f"in/{name}.svs", 700, membrane_od=od, scattered=True, **drawing)
    scores = histomark.score(tmp_path / "in", tmp_path / "out", geojson=False)
    assert dict(zip(scores["slide"], scores["her2_category"], strict=True)) == expected


def test_tile_size_changes_nothing_on_real_tissue(data, tmp_path):
    with Image.open(data / "her2-cores/images/core_0123.jpg") as core:
        core.crop((2200, 2200, 3300, 3300)).save(tmp_path / "a.png")
    found = []
    for tile in (200, 1536):
        out = tmp_path / str(tile)
        scores = histomark.score(tmp_path / "a.png", out, assume_mpp=0.3, tile_px=tile)
        readouts = pd.read_csv(out / "readouts.csv").iloc[0]
        found.append(
            [scores["cells"][0], scores["tumour_cells"][0], *readouts.filter(like="_mean")]
        )
    np.testing.assert_allclose(*found, rtol=0.005)


def test_cells_on_seams_count_once(run, tmp_path):
    home, _, _ = run
    histomark.cells(home / "007.svs", tmp_path, stain="ihc", tile_px=171)
    small, whole = (
        read_cells(out / "cells/007.parquet").sort_values(["x_um", "y_um"])
        for out in (tmp_path, home / "out")
    )
    np.testing.assert_allclose(small["membrane_od"], whole["membrane_od"], atol=0.1)


def test_an_on_slide_control_needs_regions(tmp_path):
    pixels = np.full((560, 2000, 3), (244, 242, 245), np.uint8)
    pixels[:, :560] = draw_ihc(560, 560, 0.5, seed=0, membrane_od=0, nucleus_od=25).pixels
    pixels[:, 1300:] = draw_ihc(700, 560, 0.5, seed=1, membrane_od=100).pixels
    write_slide(tmp_path / "a.svs", pixels, 0.5)
    pooled = histomark.score(tmp_path / "a.svs", tmp_path / "pooled").iloc[0]
    assert pd.isna(pooled["her2_category"])
    assert "on-slide control" in pooled["flags"]
    assert sorted(pd.read_csv(tmp_path / "pooled/pieces.csv")["her2_category"]) == ["0", "3+"]

    cut = Annotation(shapely.box(0, 0, 560, 112), "Ignore*", excluded=True)
    write_geojson(tmp_path / "regions/a.geojson", [Annotation(shapely.box(0, 0, 560, 560)), cut])
    out = tmp_path / "outlined"
    outlined = histomark.score(tmp_path / "a.svs", out, regions=tmp_path / "regions").iloc[0]
    assert (outlined["her2_category"], outlined["flags"]) == ("0", "")
    assert read_cells(out / "cells/a.parquet")["y_um"].min() >= 56


def test_regions_and_exports_follow_the_scanned_bounds(run, tmp_path, monkeypatch):
    home, _, _ = run
    origin = np.array([100, 60])
    shifted = property(lambda _: tuple(origin.tolist()), lambda *_: None)
    monkeypatch.setattr(Slide, "origin", shifted, raising=False)
    ring = shapely.box(0, 0, 400, 450) - shapely.box(100, 100, 250, 300)
    write_geojson(tmp_path / "regions/007.geojson", [Annotation(ring)])
    histomark.score(home / "007.svs", tmp_path / "out", regions=tmp_path / "regions")
    everywhere, kept = (
        read_cells(out / "out/cells/007.parquet")[["x_um", "y_um"]].to_numpy() / 0.5 - origin
        for out in (home, tmp_path)
    )
    assert len(kept) == pytest.approx(shapely.contains_xy(ring, everywhere).sum(), abs=1)
    assert shapely.contains_xy(ring, kept).all()
    shapes = [cell.geometry for cell in read_annotations(tmp_path / "out/007.geojson.gz")]
    assert shapely.contains_xy(shapes, kept).all()


def test_real_brown_cytoplasm_is_scored_0(data, tmp_path):
    scores = histomark.score(data / "her2-photos/score0.jpg", tmp_path, assume_mpp=0.4)
    assert scores["her2_category"][0] == "0"


def test_pale_negative_tissue_and_slides_that_cannot_be_scored(tmp_path):
    slide(tmp_path / "in/pale.svs", 900, membrane_od=100, positive_share=0.05, nucleus_od=22)
    write_slide(tmp_path / "in/he.svs", draw_he(400, 400, 0.5, seed=0), 0.5)
    write_slide(tmp_path / "in/blank.svs", np.full((400, 400, 3), 240, np.uint8), 0.5)
    slide(tmp_path / "in/coarse.svs", 200, 2.0, membrane_od=50)
    flags = histomark.score(tmp_path / "in", tmp_path / "out").set_index("slide")["flags"]
    assert "H&E" in flags["he"]
    assert "no_tissue" in flags["blank"]
    assert "too coarse" in flags["coarse"]
    readouts = pd.read_csv(tmp_path / "out/readouts.csv", index_col="slide")
    assert readouts["positive_pct_od60"]["pale"] == pytest.approx(5, abs=0.7)


def test_cells_from_elsewhere_give_the_same_readouts(run, tmp_path):
    home, drawn, _ = run
    tumour = np.flatnonzero(drawn.cells["cell_class"] == "tumour") + 1
    np.save(tmp_path / "007.npy", drawn.labels * np.isin(drawn.labels, tumour))
    Image.fromarray(drawn.nuclei.astype(np.uint16)).save(tmp_path / "007.png")
    routes = [
        (home / "007.svs", {"cells": home / "out/007.geojson.gz"}, "3+"),
        (home / "007.svs", {"cells": tmp_path / "007.npy", "outlines": "cells"}, "3+"),
        (home / "007.svs", {"cells": tmp_path / "007.png", "outlines": "nuclei"}, "3+"),
        (None, {"cells": home / "out/007.geojson.gz", "assume_mpp": 0.5}, None),
    ]
    names = ["positive_pct_od60", "membrane_od_mean", "bsps_od20_r25", "csps_r50_mean"]
    expected = pd.read_csv(home / "out/readouts.csv")[names]
    for number, (slides, options, category) in enumerate(routes):
        out = tmp_path / str(number)
        assert histomark.score(slides, out, **options)["her2_category"][0] == category
        np.testing.assert_allclose(pd.read_csv(out / "readouts.csv")[names], expected, rtol=0.05)
    unsure = histomark.score(home / "007.svs", tmp_path / "unsure", cells=tmp_path / "007.png")
    assert "--outlines" in unsure["flags"][0]


def test_qupath_tables(tmp_path):
    table = pd.DataFrame({"Centroid X µm": [0.5, 20, 40], "Centroid Y µm": 5.5}).assign(
        **{"Classification": ["Tumor: 3+", "Tumor: Negative", "Stroma"]}
    )
    folder = tmp_path / "in"
    folder.mkdir()
    good = table.assign(**{"Membrane: DAB OD mean": [0.62, 0.02, 0.9]})
    good.to_csv(folder / "good.tsv", sep="\t", index=False)
    good.to_csv(folder / "german.csv", sep=";", decimal=",", index=False)
    table.assign(**{"DAB: Membrane: Mean": 812.5}).to_csv(folder / "bright.csv", index=False)
    table.assign(**{"Membrane: Cy5 mean": 0.4}).to_csv(folder / "cy5.csv", index=False)
    scores = histomark.score(None, tmp_path / "out", cells=folder).set_index("slide")
    assert list(scores["membrane_od_median"][["good", "german"]]) == [32, 32]
    assert scores["flags"][["bright", "cy5"]].str.contains("fluorescence").all()
    readouts = pd.read_csv(tmp_path / "out/readouts.csv", index_col="slide")
    assert readouts.filter(like="per_mm2").isna().all(axis=None)


def test_real_qupath_exports(data, tmp_path):
    options = {"cells": data / "foreign/qupath", "assume_mpp": 0.5}
    status = histomark.cells(None, tmp_path, stain="he", **options).set_index("slide")
    assert "Centroid X" in status["message"]["no_centroids"]
    assert "is a cell or a detection" in status["message"]["MultiPolygon"]
    assert status["status"]["Single_cells"] == "ok"


def test_calibration_recovers_a_paler_assay(tmp_path):
    vectors = ((0.70, 0.66, 0.27), (0.33, 0.58, 0.74))
    levels = {"0": 0, "1+": 7, "2+": 16, "3+": 42}
    for number, od in enumerate(levels.values()):
        slide(tmp_path / f"c{number}.svs", 560, membrane_od=od, stain_vectors=vectors)
    controls = pd.DataFrame({"slide": [f"c{n}" for n in range(4)], "HER2 score": list(levels)})
    controls.to_csv(tmp_path / "controls.csv", index=False)
    assert histomark.calibrate(tmp_path / "controls.csv", tmp_path / "lab")["agrees"].all()
    saved = json.loads((tmp_path / "lab/calibration.json").read_text())
    assert saved["haematoxylin"] == pytest.approx(vectors[0], abs=0.03)
    assert saved["dab"] == pytest.approx(vectors[1], abs=0.06)
    slide(tmp_path / "new/a.svs", membrane_od=38, positive_share=0.5, stain_vectors=vectors)
    for name, calibration, category in (("usual", None, "2+"), ("own", tmp_path / "lab", "3+")):
        scores = histomark.score(tmp_path / "new", tmp_path / name, calibration=calibration)
        assert scores["her2_category"][0] == category
    controls[1:].to_csv(tmp_path / "controls.csv", index=False)
    with pytest.raises(histomark.InputError, match="no control with the score '0'"):
        histomark.calibrate(tmp_path / "controls.csv", tmp_path / "other")
