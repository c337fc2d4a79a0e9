import base64
import io
import json
import os
import re
import shutil
import zlib
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import histomark
from histomark.encoders.backbone import load_backbone
from histomark.recipes.settings import EncoderSettings
from histomark.synthetic.cohort import draw_he
from tests.explanations.planted import Explained, write_planted
from tests.runtime.conftest import fault  # noqa: F401
from tests.runtime.processes import contents
from tests.support import save_timm_model

MPP, TILE_UM = 0.47, 32
SIDE = TILE_UM / MPP
WIDE = round(10.6 * SIDE)
CORNER = (round(9.5 * SIDE),) * 2
OFFSET = (512, 256)
TISSUE = draw_he(WIDE, WIDE, MPP, seed=0)
MARKER = (200, 0, 130)
SVG = "{http://www.w3.org/2000/svg}"
LINK = "{http://www.w3.org/1999/xlink}href"


def write_marked(path, width, markers, seed, offset=(0, 0)):
    """Drawn tissue with dark squares at `markers`. The canvas before `offset` is unscanned."""
    noise = np.random.default_rng(seed).integers(-3, 4, (width, width, 3))
    pixels = (TISSUE[:width, :width] + noise).clip(0, 255).astype(np.uint8)
    for x, y in markers:
        pixels[y - 20 : y + 20, x - 20 : x + 20] = MARKER
    height, across = width + offset[1], width + offset[0]
    canvas = np.pad(pixels, ((offset[1], 128), (offset[0], 128), (0, 0)), "edge")
    tiles = (
        zlib.compress(canvas[y : y + 128, x : x + 128].tobytes(), 1)
        * (x >= offset[0] and y >= offset[1])
        for y in range(0, height, 128)
        for x in range(0, across, 128)
    )
    path.parent.mkdir(exist_ok=True)
    scale = {"resolution": (1e4 / MPP,) * 2, "resolutionunit": "CENTIMETER"}
    shape = {"shape": (height, across, 3), "dtype": "uint8", "tile": (128, 128)}
    tifffile.imwrite(path, tiles, photometric="rgb", compression="zlib", **shape, **scale)


def centres(*tiles):
    return [(round((tile % 4 + 0.5) * SIDE), round((tile // 4 + 0.5) * SIDE)) for tile in tiles]


@pytest.fixture(scope="module")
def marked(tmp_path_factory, tiny_encoder):
    """Twelve slides of 4 by 4 tiles, of which the odd ones have markers, and a model of them."""
    folder = tmp_path_factory.mktemp("marked")
    for n in range(12):
        markers = centres(n, (n + 3) % 16, (n + 6) % 16) * (n % 2)
        write_marked(folder / "slides" / f"s{n:02}.tif", round(4 * SIDE) + 1, markers, n)
    rows = [(f"p{n:02}", f"s{n:02}", ["no", "yes"][n % 2]) for n in range(12)]
    table = pd.DataFrame(rows, columns=["patient", "slide", "marked"])
    table.to_csv(folder / "cohort.csv", index=False)
    settings = {"tiles.size_um": TILE_UM, "aggregator.width": 8, "optimiser.learning_rate": 0.02}
    train(
        folder,
        folder / "run",
        "abmil",
        tiny_encoder,
        settings | {"optimiser.members": 1, "optimiser.patience": 0},
    )
    return folder


def train(folder, out, recipe, encoder, settings):
    options = {"recipe": recipe, "encoder": encoder, "settings": settings, "folds": 2}
    slides = folder / "slides"
    return histomark.train(folder / "cohort.csv", out, target="marked", slides=slides, **options)


@pytest.fixture(scope="module")
def explained(marked, tiny_encoder):
    histomark.explain(marked / "run", marked / "slides", marked / "out", weights=tiny_encoder)
    return marked / "out"


def picture(element):
    return np.array(Image.open(io.BytesIO(base64.b64decode(element.get(LINK).split(",")[1]))))


@pytest.mark.parametrize("offset", [(0, 0), OFFSET])
def test_a_hot_tile_in_the_far_corner_lands_on_its_marker(marked, tiny_encoder, tmp_path, offset):
    write_marked(tmp_path / "corner.tif", WIDE, [CORNER], 99, offset)
    out = tmp_path / "out"
    histomark.explain(marked / "run", tmp_path / "corner.tif", out, weights=tiny_encoder, maps=0)

    features = json.loads((out / "corner.geojson").read_text())["features"]
    hottest = max(features, key=lambda tile: tile["properties"]["measurements"]["Evidence"])
    assert hottest["properties"]["objectType"] == "tile"
    assert hottest["properties"]["classification"]["name"] == "Evidence for"
    box = shapely.geometry.shape(hottest["geometry"])
    assert box.contains(shapely.Point(np.add(CORNER, offset)))  # QuPath crops no sparse TIFF
    assert box.area == pytest.approx(SIDE**2, rel=1e-3)

    tissue, heat, _ = ElementTree.parse(out / "pages/corner/figures/heatmap.svg").iter(
        f"{SVG}image"
    )
    x, y, width, height = (float(heat.get(key)) for key in ("x", "y", "width", "height"))
    colours = picture(heat).astype(int)
    scale = np.array([width, height]) / colours.shape[1::-1]
    dark = np.argwhere(np.abs(picture(tissue) - np.array(MARKER)).max(2) < 45)[:, ::-1] + 0.5
    np.testing.assert_allclose(dark.mean(0) * scale + (x, y), np.add(CORNER, offset), atol=1)
    column, row = dark.mean(0).astype(int)
    assert colours[row, column, :3].tolist() == [103, 0, 31]  # the red end of the scale
    red = np.argwhere((colours == colours[row, column]).all(2))[:, ::-1] + 0.5
    inside = shapely.contains_xy(box, *(red * scale + (x, y)).T)
    assert inside.sum() * scale.prod() == pytest.approx(SIDE**2, rel=0.06)


def test_training_patients_keep_their_features_and_predictions(marked, explained):
    slides = pd.read_csv(explained / "slides.csv")
    stored = pd.read_csv(marked / "run/predictions.csv")
    assert not (explained / "features").exists()
    for column in ("patient", "fold", "truth"):
        assert slides[column].tolist() == stored[column].tolist()
    np.testing.assert_allclose(slides["score"], stored["probability"], atol=1e-6)
    assert np.isfinite(slides[["tsne_x", "tsne_y"]]).all(axis=None)


def test_removing_the_top_tiles_moves_the_prediction_more_than_chance(explained):
    changes = pd.read_csv(explained / "faithfulness.csv").query("percent == 20")
    positive = changes[changes["slide"].str[1:].astype(int) % 2 == 1]
    assert (positive["tiles"] == 3).all()
    assert (positive["highest"] < -0.2).all()
    assert (positive["highest"] < -3 * positive["random_size"]).all()
    means = pd.read_csv(explained / "figures/faithfulness.csv").set_index(["percent", "removed"])
    assert means.loc[(20, "highest"), "value"] == pytest.approx(changes["highest"].mean())


def test_every_figure_has_its_numbers_and_no_page_needs_a_network(explained):
    figures = list(explained.rglob("*.svg"))
    assert len(figures) == 2 + 2 * 12
    for figure in figures:
        ElementTree.parse(figure)
        assert len(pd.read_csv(figure.with_suffix(".csv")))
    for page in explained.rglob("*.html"):
        assert not re.search(r'(src|href)="(?!data:|#|pages/|\.\./)', page.read_text())


def test_a_new_slide_under_a_training_slide_s_name_is_read_afresh(marked, tiny_encoder, tmp_path):
    write_marked(tmp_path / "s00.tif", round(4 * SIDE) + 1, centres(5, 6, 7), 50)
    options = {"weights": tiny_encoder}
    shutil.copytree(
        marked / "run/features", tmp_path / "own/features", ignore=lambda *_: ["run.json"]
    )
    with pytest.raises(histomark.InputError, match="which this run would replace"):
        histomark.explain(marked / "run", tmp_path / "s00.tif", tmp_path / "own", **options)
    (slide,) = Explained(marked / "run", tmp_path / "s00.tif", tmp_path / "out", **options)
    assert (tmp_path / "out/features/s00.h5").exists()
    assert set(np.argsort(-slide.evidence)[:3]) == {5, 6, 7}
    patient = slide.patient
    assert (patient.name, patient.truth, patient.earlier, slide.fold) == ("s00", None, {}, None)

    shutil.copy(tmp_path / "s00.tif", tmp_path / "p01.tif")
    shutil.copy(marked / "slides/s01.tif", tmp_path / "renamed.tif")
    both = [tmp_path / "p01.tif", tmp_path / "renamed.tif"]
    found = Explained(marked / "run", both, tmp_path / "both", **options)
    assert {each.name: (each.patient.name, each.patient.truth) for each in found} == {
        "p01": ("p01 (new)", None),
        "renamed": ("p01", "yes"),
    }


def test_activation_maps_get_the_pixels_that_gave_the_features(marked, tiny_encoder, tmp_path):
    settings = {"tiles.size_um": TILE_UM, "tiles.stain": "macenko", "encoder.precision": "float32"}
    run = train(marked, tmp_path / "run", "linear", tiny_encoder, settings).folder
    (slide,) = Explained(run, marked / "slides/s00.tif", tmp_path / "out")
    assert not (tmp_path / "out/features").exists()
    chosen = slide.located.tiles
    with slide.open() as opened:
        scanned = opened.read(*chosen.coords[5], chosen.side, chosen.side, (32, 32))[None]
    backbone = load_backbone(EncoderSettings(name=str(tiny_encoder))).requires_grad_(False)
    raw, seen = backbone(torch.tensor(np.concatenate([scanned, chosen.normalise(scanned)])))
    stored = slide.bags.first.tiles[5]
    assert (seen - stored).abs().max() < 1e-4 < (raw - stored).abs().max()

    for given in (run, run / "model"):
        with pytest.raises(histomark.InputError, match="its own input"):
            histomark.explain(given, marked / "slides", run, overwrite=True)


def test_a_second_run_skips_and_a_bad_slide_stops_nothing(marked, tiny_encoder, tmp_path):
    slides, out = tmp_path / "slides", tmp_path / "out"
    slides.mkdir()
    for name, original in (("a#1 & 50%", "s01"), ("b", "s03")):
        shutil.copy(marked / f"slides/{original}.tif", slides / f"{name}.tif")
    options = {"weights": tiny_encoder, "maps": 0}
    histomark.explain(marked / "run", slides, out, **options)
    (slides / "b.tif").write_bytes(b"II*\0")
    status = histomark.explain(marked / "run", slides, out, **options)
    assert status["status"].tolist() == ["ok", "failed"]
    assert status["skipped"][0]
    assert [path.parent.name for path in out.glob("pages/*/report.html")] == ["a#1 & 50%"]
    assert not (out / "b.geojson").exists()
    assert "pages/a%231%20%26%2050%25/report.html" in (out / "report.html").read_text()

    status = histomark.explain(marked / "run", slides / "b.tif", out, overwrite=True, **options)
    assert "b.tif" in (out / "report.html").read_text()
    assert list(pd.read_csv(out / "slides.csv")["slide"]) == ["a#1 & 50%"]


def test_a_crash_spares_the_patient_s_other_slide_and_shards_then_end_like_a_plain_run(
    marked,
    tiny_encoder,
    tmp_path,
    monkeypatch,
    fault,  # noqa: F811
):
    slides, table = tmp_path / "slides", tmp_path / "new.csv"
    for seed, name in enumerate(("s01", "s02", "s05"), 50):
        write_marked(slides / f"new-{name}.tif", round(4 * SIDE) + 1, centres(seed % 16), seed)
    table.write_text("patient,slide\na,new-s01\nb,new-s02\nb,new-s05\n")
    options = {"table": table, "weights": tiny_encoder, "maps": 1}
    run = partial(histomark.explain, marked / "run", slides, **options)

    fault("open", "new-s05.tif", "crash")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "runtime/faults")
    status = run(tmp_path / "out", workers=1)
    assert status["status"].tolist() == ["ok", "ok", "failed"]
    assert "lacks 'new-s05'" in status["message"][1]
    assert "segmentation fault" in status["message"][2]

    shards = [run(tmp_path / "out", shard=f"{i}/5") for i in range(1, 6)]
    assert max(map(len, shards)) == 1
    skipped = pd.concat(filter(len, shards)).set_index("slide")["skipped"]
    assert skipped.to_dict() == {"new-s01": True, "new-s02": False, "new-s05": False}
    run(tmp_path / "plain")
    assert contents(tmp_path / "out") == contents(tmp_path / "plain")


def test_a_training_slide_keeps_the_pixel_size_that_its_table_gave(marked, tiny_encoder, tmp_path):
    pd.read_csv(marked / "cohort.csv").assign(mpp=0.7).to_csv(tmp_path / "cohort.csv", index=False)
    (tmp_path / "slides").symlink_to(marked / "slides")
    result = train(tmp_path, tmp_path / "run", "linear", tiny_encoder, {"tiles.size_um": TILE_UM})
    (slide,) = Explained(result.folder, marked / "slides/s01.tif", tmp_path / "out")
    assert (slide.located.mpp, slide.notes) == (0.7, [])
    assert slide.score == pytest.approx(result.predictions["probability"][1], abs=1e-6)


def test_a_fine_tuned_model_is_explained_through_its_own_encoder(marked, tmp_path):
    narrow = {"channels": (8, 8, 8, 8), "layers": (1, 1, 1, 1), "zero_init_last": False}
    encoder = save_timm_model(tmp_path / "encoder", "resnet34", **narrow)
    settings = {"tiles.size_um": TILE_UM, "tiles.filter": "none", "encoder.input_px": 64}
    settings |= {"bags.augment": "", "bags.size": 8, "bags.draws": 2, "optimiser.epochs": 10}
    settings |= {"optimiser.name": "adam", "optimiser.learning_rate": 0.005}
    result = train(marked, tmp_path / "run", "hypoxnet-paper", encoder, settings)
    files, out = [marked / f"slides/s{n:02}.tif" for n in (1, 3, 5, 7)], tmp_path / "out"
    Image.new("RGB", (300, 300), "white").save(tmp_path / "z.png")
    options = {"weights": encoder, "maps": 1, "assume_mpp": MPP}
    status = histomark.explain(result.folder, [*files, tmp_path / "z.png"], out, **options)
    assert status["status"].tolist() == [*["ok"] * 4, "no_tissue"]
    stored = result.predictions["probability"][[1, 3, 5, 7]]
    np.testing.assert_allclose(pd.read_csv(out / "slides.csv")["score"], stored, atol=1e-5)
    areas = []
    for n in (1, 3, 5, 7):
        tiles = pd.read_csv(out / f"pages/s{n:02}/figures/heatmap.csv")
        areas.append(roc_auc_score(tiles["tile"].isin([n, n + 3, n + 6]), tiles["evidence"]))
        assert pd.read_csv(out / f"pages/s{n:02}/figures/activation.csv")["cam"].any()
    assert np.mean(areas) >= 0.9

    renamed = shutil.copy(files[0], tmp_path / "renamed.tif")
    (slide,) = Explained(result.folder, renamed, tmp_path / "renamed", weights=encoder)
    assert slide.score == pytest.approx(stored[1], abs=1e-5)

    files += [marked / f"slides/s{n:02}.tif" for n in (0, 2, 4)]
    found = histomark.morphology(result.folder, files, tmp_path / "m", weights=encoder, clusters=0)
    assert found.patients["group"].tolist() == [*["no", "yes"] * 3, "yes"]
    for n in (1, 3, 5, 7):
        tiles = pd.read_csv(out / f"pages/s{n:02}/figures/heatmap.csv").nlargest(4, "evidence")
        measured = pd.read_csv(found.folder / f"tiles/s{n:02}.csv")
        np.testing.assert_allclose(measured[["x", "y"]], tiles.sort_index()[["x", "y"]])


def test_another_tool_s_features_are_placed_on_their_slide(tmp_path):
    write_planted(tmp_path, patients=12)
    for path in (tmp_path / "features").iterdir():  # as STAMP writes them, in microns
        with h5py.File(path, "r+") as file:
            file.move("features", "feats")
            file["coords"][:] = file["coords"][()] / 8
            file.attrs.update(unit="um", tile_size_um=TILE_UM)
    options = {"target": "amount", "features": tmp_path / "features", "folds": 2}
    run = histomark.train(tmp_path / "cohort.csv", tmp_path / "run", recipe="linear", **options)
    for name, tiles in (("p0-01-a", 8), ("p0-02-a", 3), ("unknown", 3)):
        write_marked(tmp_path / "slides" / f"{name}.tif", round(tiles * SIDE), [], 0)
    status = histomark.explain(run.folder, tmp_path / "slides", tmp_path / "out")
    assert status["status"].tolist() == ["ok", "failed", "failed"]
    assert "do not fit" in status["message"][1]
    assert "--features" in status["message"][2]
    tiles = pd.read_csv(tmp_path / "out/pages/p0-01-a/figures/heatmap.csv")
    np.testing.assert_allclose(tiles[["x", "y"]].max(), [7 * SIDE, 5 * SIDE], atol=0.5)

    alone = histomark.explain(run.folder, tmp_path / "features", tmp_path / "blank", assume_mpp=MPP)
    assert (alone["status"] == "ok").all()


@pytest.fixture
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (program and driver):
        pytest.skip("there is no chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = ["--headless", "--disable-gpu", "--disable-background-networking"]
    flags += ["--window-size=1100,1000", *["--no-sandbox"] * (os.geteuid() == 0)]
    for flag in flags:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def test_the_viewer_s_controls(marked, tiny_encoder, tmp_path, browser):
    from selenium.webdriver import ActionChains, Keys
    from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

    write_marked(tmp_path / "a #1.tif", WIDE, [CORNER], 99, OFFSET)
    histomark.explain(marked / "run", tmp_path / "a #1.tif", tmp_path / "out", weights=tiny_encoder)
    browser.get((tmp_path / "out/report.html").as_uri())
    browser.find_element("link text", "a #1").click()

    def find(selector):
        return browser.find_element("css selector", selector)

    def box():
        return np.array(find("#view").get_dom_attribute("viewBox").split(), float)

    whole = box()
    find("#zoom-in").click()
    zoomed = box()
    assert zoomed[2] == pytest.approx(whole[2] / 2)
    ActionChains(browser, 0).drag_and_drop_by_offset(find("#view"), 60, 0).perform()
    assert box()[0] < zoomed[0] - 10
    assert box()[1:] == pytest.approx(zoomed[1:], abs=0.1)
    ActionChains(browser).scroll_from_origin(
        ScrollOrigin.from_element(find("#view")), 0, -100
    ).perform()
    assert box()[2] < zoomed[2]
    find("#reset").click()
    assert box() == pytest.approx(whole)

    find("#opacity").send_keys(Keys.HOME)
    assert find("#heat").value_of_css_property("opacity") == "0"
    find("#opacity").send_keys(Keys.END)
    find("input[value=attention]").click()
    assert find("image[data-layer=attention]").is_displayed()
    assert not find("image[data-layer=evidence]").is_displayed()

    assert not find("#marker").is_displayed()
    find(".tile").click()
    assert find("#marker").is_displayed()
    corner = [float(find("#marker").get_dom_attribute(axis)) for axis in "xy"]
    assert (np.abs(np.add(CORNER, OFFSET) - corner - SIDE / 2) < SIDE / 2).all()
    assert box()[:2] + box()[2:] / 2 == pytest.approx(np.add(corner, SIDE / 2))
    assert browser.get_log("browser") == []
