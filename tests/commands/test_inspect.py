import os
import pickle
import sys

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile

import histomark
from histomark.commands.inspect import InspectSlide, inspect
from histomark.errors import InputError
from histomark.slides.annotations import Annotation, write_geojson
from histomark.synthetic.cohort import GLASS, draw_he
from histomark.synthetic.pyramid import write_slide


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides")
    blank = np.full((1024, 1536, 3), GLASS, np.uint8)
    good = blank.copy()
    good[256:768, 256:1024] = draw_he(768, 512, 0.5, seed=0)
    inked = good.copy()
    inked[:, 1200:1400] = (40, 135, 95)
    for name, pixels in {
        "a_good": good,
        "a_pale": GLASS * (good / GLASS) ** (1 / 3),
        "blank": blank,
        "blurred": cv2.GaussianBlur(good, (0, 0), 6),
        "inked & {{ marked }}": inked,
        "salmon": good * np.array([1, 0.65, 0.55]),
    }.items():
        write_slide(folder / f"{name}.svs", pixels.round().astype(np.uint8), 0.5)
    (folder / "z_broken.svs").write_text("404 Not Found")
    return folder


def test_each_slide_gets_its_verdict_and_problems_come_first(cohort, tmp_path):
    status = inspect(str(cohort), tmp_path).set_index("slide")
    assert status.status.tolist() == ["ok", "ok", "no_tissue", "ok", "ok", "ok", "failed"]
    ok = status[status.status == "ok"]
    assert ok.tiles.tolist() == [6] * 5
    assert ok.tissue_mm2.tolist() == pytest.approx([0.384 * 0.256] * 5, rel=0.06)
    assert ok.blurred_share.tolist() == [0, 0, 1, 0, 0]
    assert ok.message.tolist()[:2] == ["", ""]
    for message, word in zip(ok.message[2:], ("blurred", "ink", "neutral"), strict=True):
        assert word in message
    assert pd.read_csv(tmp_path / "status.csv").tiles.tolist() == status.tiles.tolist()

    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    order = [page.index(f">{name}<") for name in ("z_broken", "blank", "salmon", "a_good")]
    assert order == sorted(order)
    assert "inked &amp; {{ marked }}" in page
    assert page.count("<img") == 6


def test_a_rerun_skips_only_what_is_unchanged(cohort, tmp_path):
    slides, record = (
        [cohort / "a_good.svs", cohort / "blank.svs"],
        tmp_path / "slides" / "blank.json",
    )
    first = inspect(slides, tmp_path)
    written = record.stat().st_mtime_ns
    (tmp_path / "slides" / "a_good.json").write_text("{")
    pd.testing.assert_frame_equal(inspect(slides, tmp_path), first)
    assert record.stat().st_mtime_ns == written
    assert inspect(slides, tmp_path, tile_um=64, overwrite=True).tiles.tolist() == [24, 0]


def test_regions_limit_tiles_and_an_edit_is_noticed(cohort, tmp_path):
    slides = [cohort / "a_good.svs", cohort / "a_pale.svs"]
    for right, tiles in ((512, 2), (768, 4)):
        write_geojson(tmp_path / "a_good.geojson", [Annotation(shapely.box(0, 0, right, 1024))])
        status = inspect(slides, tmp_path / "out", regions=tmp_path)
        assert status.tiles.tolist() == [tiles, 0]
    assert status.status[1] == "failed"
    assert "a_pale.geojson" in status.message[1]


def test_damage_that_the_overview_does_not_show_is_reported(cohort, tmp_path):
    with tifffile.TiffFile(cohort / "a_good.svs") as tiff:
        offset, length = tiff.pages.first.dataoffsets[8], tiff.pages.first.databytecounts[8]
    content = bytearray((cohort / "a_good.svs").read_bytes())
    content[offset : offset + length] = bytes(length)
    (tmp_path / "a.svs").write_bytes(content)
    status = inspect(tmp_path / "a.svs", tmp_path / "out")
    assert status.status[0] == "ok"
    assert "damaged" in status.message[0]


def test_a_report_is_written_when_every_slide_fails(cohort, tmp_path):
    inspect(cohort / "z_broken.svs", tmp_path)
    assert "1 slide: 1 failed" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_missing_slide_fails_with_the_cause(cohort, tmp_path):
    (tmp_path / "gone.svs").symlink_to(tmp_path / "nowhere")
    (tmp_path / "slides.csv").write_text("slide\ngone\nblank\nno/such.dcm\n")
    status = inspect([tmp_path / "slides.csv", tmp_path, cohort], tmp_path / "out")
    assert "gone.svs cannot be opened" in status.message[1]
    assert "slides.csv lists this slide" in status.message[2]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8_fails_one_slide(cohort, tmp_path):
    folder = tmp_path / os.fsdecode(b"K\xf6ln")
    folder.mkdir()
    for name, target in ((b"M\xfcller", "a_good"), (b"a", "a_good"), (b"gone", "nowhere")):
        (folder / os.fsdecode(name + b".svs")).symlink_to(cohort / f"{target}.svs")
    inspect(folder, tmp_path / "out")
    status = pd.read_csv(tmp_path / "out" / "status.csv")
    assert status.slide.tolist() == ["M\\xfcller", "a", "gone"]
    assert status.status.tolist() == ["failed", "ok", "failed"]
    assert "Rename the file" in status.message[0]


def test_bad_settings_stop_before_the_first_slide(cohort, tmp_path):
    with pytest.raises(InputError, match="tile size"):
        inspect(cohort, tmp_path, tile_um=-1)
    assert not list(tmp_path.iterdir())


def test_the_task_can_be_sent_to_another_process(tmp_path):
    task = InspectSlide(tmp_path, 0.5, None, 128.0, True)
    assert pickle.loads(pickle.dumps(task)) == task


def test_other_settings_need_overwrite(drawn, tmp_path):
    slide = drawn / "slides" / "P001-HE.svs"
    before = inspect(slide, tmp_path)
    with pytest.raises(InputError, match="tile_um"):
        inspect(slide, tmp_path, tile_um=64)
    assert inspect(slide, tmp_path, tile_um=64, overwrite=True)["tiles"][0] > before["tiles"][0]


def test_a_long_report_has_pages_that_show_each_slide_once(drawn, tmp_path, monkeypatch):
    monkeypatch.setattr("histomark.reports.page.SLIDES_A_PAGE", 7)
    status = histomark.inspect(drawn / "slides", tmp_path)
    pages = {path.name: path.read_text() for path in tmp_path.glob("*.html")}
    assert {name: page.count("<img") for name, page in pages.items()} == {
        "report.html": 7,
        "report-2.html": 7,
        "report-3.html": 2,
    }
    assert 'href="report-3.html"' in pages["report.html"]
    assert all("".join(pages.values()).count(f"<strong>{s}<") == 1 for s in status["slide"])
