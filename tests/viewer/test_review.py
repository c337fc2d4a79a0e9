"""Corrections and sign-offs: on screen, on disk, and in the tables of `score --review`."""

import gzip
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import shapely

import histomark
from histomark.cytology.table import read_cells
from histomark.errors import InputError
from histomark.ihc.review import _contains, load_review
from histomark.segmenters.cell_network.clicks import read_clicks
from histomark.segmenters.markup_files import MarkupReader
from histomark.slides.annotations import read_regions
from histomark.slides.reader import Slide, open_slide
from histomark.slides.sources import SlideSource
from tests.viewer.drawn import FAINT, LEFT, MIXED, MPP, ODD, RIGHT, SIDE, Refused, write_blocks

PATCH = [(700, 100), (900, 110), (880, 260), (690, 240)]


def centres(folder, kind="tumour", name=MIXED):
    cells = read_cells(folder / f"cells/{name}.parquet")
    return cells.loc[cells["cell_class"] == kind, ["x_um", "y_um"]].to_numpy() / MPP


def inside(points, corners):
    return shapely.contains_xy(shapely.Polygon(corners), points)


def assert_same(on_screen, row):
    for column, value in on_screen.items():
        if value in (None, ""):
            assert pd.isna(row[column]) or row[column] == "", column
        else:
            assert row[column] == pytest.approx(value, abs=1e-4), column


def test_areas_change_the_category_and_can_be_undone(scores, serve):
    client, tumour = serve(scores), centres(scores)
    automatic = client.get("review")["score"]["automatic"]
    stored = pd.read_csv(scores / "scores.csv", index_col=0, dtype={"her2_category": str})
    assert_same(automatic, stored.loc[MIXED])
    assert automatic["her2_category"] == "3+"

    state = client.step("exclude", RIGHT)
    reviewed, step = state["score"]["reviewed"], state["edits"][0]["id"]
    assert (reviewed["her2_category"], reviewed["automatic_her2_category"]) == ("0", "3+")
    assert reviewed["tumour_cells"] == inside(tumour, LEFT).sum()
    assert reviewed["epithelium_mm2"] == pytest.approx(automatic["epithelium_mm2"] / 2, rel=0.1)
    assert sum(state["score"]["histogram"]["reviewed"]) == reviewed["tumour_cells"]
    assert (client.entry()["call"], client.entry()["state"]) == ("0", "corrected")

    undone = client.step("undo", target=step)
    assert undone["score"]["reviewed"].items() >= automatic.items()
    with pytest.raises(Refused, match="409"):
        client.step("undo", target=step)
    assert client.step("redo", target=undone["redo"])["score"]["computed"] == "0"

    # An exclusion stands, even inside an area that is included after it.
    band = [(0, 0), (2 * SIDE, 0), (2 * SIDE, 300), (0, 300)]
    reviewed = client.step("include", band)["score"]["reviewed"]
    assert reviewed["tumour_cells"] == (inside(tumour, LEFT) & inside(tumour, band)).sum()
    assert "no tumour outline" in automatic["flags"]
    assert "no tumour outline" not in reviewed["flags"]


def test_cells_are_changed_added_and_removed(scores, serve, lab):
    client, tumour = serve(scores), centres(scores)
    count = len(tumour)

    def scored(action, points, cell_class=""):
        return client.step(action, points, cell_class=cell_class)["score"]["reviewed"][
            "tumour_cells"
        ]

    assert scored("classify", [(tumour[0] + 3).tolist()], "lymphocyte") == count - 1
    assert client.get("cell", x=tumour[0, 0], y=tumour[0, 1])["found_as"] == "tumour"
    assert scored("remove", [tumour[1].tolist()]) == count - 2
    assert scored("add", [tumour[1].tolist()], "tumour") == count - 1
    assert scored("add", lab.unlisted[:1], "tumour") == count
    added = client.get("cell", x=lab.unlisted[0][0], y=lab.unlisted[0][1])
    assert (added["grade"], added["found_as"]) == (3, None)
    assert added["measured"]["membrane_od"] == pytest.approx(90, rel=0.25)
    assert (
        scored("classify", PATCH, "other") == count - inside([*tumour, added["point"]], PATCH).sum()
    )

    steps = len(load_review(scores / "review", MIXED).events)
    for words, action, points, more in (
        ("already a cell", "add", [tumour[5].tolist()], {"cell_class": "tumour"}),
        ("off the slide", "add", [(-50, 9)], {"cell_class": "tumour"}),
        ("no cell there", "remove", [(5, 5)], {}),
        ("no cell inside", "remove", [(0, 0), (9, 0), (9, 9)], {}),
        ("encloses no area", "exclude", [(0, 0), (5, 5), (9, 9)], {}),
        ("class is one of", "classify", PATCH, {"cell_class": "stroma"}),
        ("reviewer's name", "exclude", PATCH, {"reviewer": " "}),
        ("points", "exclude", [(0, 0), (5, 1e30), (9, 9)], {}),
    ):
        with pytest.raises(Refused, match=words):
            client.step(action, points, **more)
    assert len(load_review(scores / "review", MIXED).events) == steps


def test_the_score_on_screen_is_that_of_score_review(scores, serve, lab, tmp_path):
    before = {path: path.read_bytes() for path in scores.rglob("*") if path.is_file()}
    client, tumour = serve(scores), centres(scores)
    client.step("include", [(0, 0), (1150, 20), (1100, 590), (10, 580)])
    client.step("exclude", [(100, 100), (300, 300), (300, 100), (100, 300)])  # it crosses itself
    client.step("classify", PATCH, cell_class="lymphocyte")
    client.step("classify", [centres(scores, "other")[0].tolist()], cell_class="tumour")
    client.step("remove", [tumour[-1].tolist()], reviewer="=Bo")
    client.step("undo", target=client.step("exclude", RIGHT)["edits"][-1]["id"])
    for point in lab.unlisted:
        client.step("add", [point], cell_class="tumour")
    shown = {MIXED: client.sign("accept")}
    client.slide = FAINT
    shown[FAINT] = client.sign("override", value="2+", reason="Weak, but complete")
    client.slide = ODD
    shown[ODD] = client.sign("reject", reason="=Folded")

    out = tmp_path / "reviewed"
    table = lab.score(out, lab.slides, review=scores)
    for name, state in shown.items():
        assert_same(state["score"]["reviewed"], table.loc[name])
    assert table.loc[[MIXED, FAINT, ODD], "review"].tolist() == [
        "accepted",
        "overridden",
        "rejected",
    ]
    assert table.loc[FAINT, ["her2_category", "automatic_her2_category"]].tolist() == ["2+", "1+"]
    assert pd.isna(table.loc[FAINT, "her2_expression"])
    assert pd.isna(table.loc[ODD, "her2_category"])
    readouts = pd.read_csv(out / "readouts.csv", index_col=0)["membrane_od_q50"]
    assert readouts.isna().to_dict() == {MIXED: False, FAINT: False, f"'{ODD}": True}

    changes = pd.read_csv(out / "changes.csv").query("slide == @MIXED")
    assert changes["reviewer"].tolist() == [*["Ada"] * 4, "'=Bo", *["Ada"] * 5]
    assert changes.loc[~changes["in_effect"], "action"].tolist() == ["exclude", "undo"]
    assert pd.to_datetime(changes["time"]).is_monotonic_increasing
    exported = json.loads(gzip.decompress((out / f"{MIXED}.geojson.gz").read_bytes()))["features"]
    assert len(exported) == table.loc[MIXED, "cells"]
    assert all(path.read_bytes() == content for path, content in before.items())

    with pytest.raises(InputError, match="Name their folder with --review"):
        histomark.view(out)
    assert serve(out, review=scores).get("review")["score"] == shown[MIXED]["score"]


def test_a_sign_off_covers_only_what_was_seen(scores, serve):
    client = serve(scores)
    seen = client.get("revision")
    step = client.step("exclude", RIGHT)["edits"][0]["id"]
    with pytest.raises(Refused, match="409 The score has changed"):
        client.step("accept", revision=seen)
    with pytest.raises(Refused, match="Give a reason"):
        client.sign("override", value="1+")
    with pytest.raises(Refused, match=r"one of 0, 1\+"):
        client.sign("override", value="4+", reason="Strong")
    assert client.sign("override", value="1+", reason="Faint")["entry"]["call"] == "1+"
    assert client.get("worklist")["slides"][-1]["name"] == MIXED

    lapsed = client.step("undo", target=step)["score"]["reviewed"]
    assert (lapsed["review"], lapsed["her2_category"]) == ("recheck", "3+")
    assert client.get("worklist")["slides"][0]["name"] == MIXED
    assert client.step("redo", target=step)["entry"]["state"] == "overridden"


def test_a_review_outlasts_a_rescoring_that_finds_other_cells(scores, serve, lab, tmp_path):
    client, tumour = serve(scores), centres(scores)
    client.step("exclude", LEFT)
    changed = tumour[inside(tumour, RIGHT)][[0, -1]]
    for point in changed:
        client.step("classify", [point.tolist()], cell_class="other")
    client.step("add", lab.unlisted[:1], cell_class="tumour")
    assert client.sign("accept")["score"]["computed"] == "3+"

    # The rows are reversed, the added cell is now found, and one corrected cell no longer is.
    write_blocks(tmp_path, MIXED, (0, 90))
    path = tmp_path / f"cells/{MIXED}.geojson"
    cells, lost = json.loads(path.read_text())["features"], shapely.Point(changed[0])
    kept = [c for c in cells[::-1] if not shapely.geometry.shape(c["geometry"]).contains(lost)]
    path.write_text(json.dumps(kept))
    slide, settings = lab.slides / f"{MIXED}.svs", {"intense_od": 200}
    histomark.score(slide, scores, cells=path.parent, settings=settings, overwrite=True)

    assert (client.entry()["state"], client.entry()["call"]) == ("recheck", None)
    reviewed = client.get("review")["score"]["reviewed"]
    assert reviewed["tumour_cells"] == inside(centres(scores), RIGHT).sum() - 1
    assert (reviewed["her2_category"], reviewed["review"]) == ("2+", "recheck")
    assert "1 of the corrections now lie on no cell" in reviewed["flags"]
    assert client.entry()["call"] == "2+"


def test_two_viewers_and_a_repeated_request_lose_and_double_nothing(scores, serve):
    clients, tumour = [serve(scores), serve(scores)], centres(scores)

    def remove(n):
        return clients[n % 2].step("remove", [tumour[n // 2].tolist()], id=f"step{n // 2}")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(remove, range(16)))
    for client in clients:
        state = client.get("review")
        assert len(state["edits"]) == 8
        assert state["score"]["reviewed"]["tumour_cells"] == len(tumour) - 8


def test_a_review_that_cannot_be_trusted_is_refused_and_kept(scores, serve, lab, tmp_path):
    serve(scores, FAINT).step("exclude", [(0, 0), (300, 0), (0, 300)])
    log, other = (scores / f"review/edits/{name}.json" for name in (FAINT, ODD))
    shutil.copy(log, other)  # a slide of the same size
    with pytest.raises(Refused, match="made on another slide"):
        serve(scores, ODD).get("review")
    flags = lab.score(tmp_path / "out", lab.slides / f"{ODD}.svs", review=scores)["flags"]
    assert "made on another slide" in flags.item()

    text = log.read_text()
    newer = text.replace('"format_version":1', '"format_version":9')
    for content, words in ((newer, "format version 9"), (text[:50], "Restore it from a backup")):
        log.write_text(content)
        client = serve(scores, FAINT)
        assert words in client.entry()["flags"][0]
        with pytest.raises(Refused, match=words):
            client.step("exclude", LEFT)
        assert log.read_text() == content
    with pytest.raises(InputError, match="holds no reviews"):
        lab.score(tmp_path / "none", review=lab.slides)
    (tmp_path / "file").touch()
    with pytest.raises(Refused, match="cannot be written"):
        serve(scores, review=tmp_path / "file/review").step("exclude", LEFT)


def test_a_review_can_be_renamed_with_its_slide(lab, tmp_path, serve):
    shutil.copy(lab.slides / f"{FAINT}.svs", tmp_path / "a.svs")
    serve(tmp_path, "a").step("include", LEFT)
    for old in (tmp_path / "a.svs", tmp_path / "review/edits/a.json"):
        old.rename(old.with_stem("b"))
    serve(tmp_path, "b").step("exclude", PATCH)
    assert len(load_review(tmp_path / "review", "b").edits) == 2


def test_a_percentage_is_reviewed_and_stroma_follows_the_outline(lab, tmp_path, serve):
    slide, out = lab.slides / f"{MIXED}.svs", tmp_path / "found"
    histomark.score(slide, out, marker="ki67", geojson=False)
    client, half = serve(out), [(0, 0), (800, 0), (800, SIDE), (0, SIDE)]
    reviewed = client.step("include", half)["score"]["reviewed"]
    outlined = histomark.score(
        slide, tmp_path / "outlined", marker="ki67", regions=out / "review/regions", geojson=False
    ).iloc[0]
    assert reviewed["cells"] == outlined["cells"]
    tissue_mm2 = outlined["stroma_mm2"] + outlined["epithelium_mm2"]
    assert reviewed["stroma_mm2"] == pytest.approx(outlined["stroma_mm2"], abs=0.03 * tissue_mm2)
    with pytest.raises(Refused, match="percentage from 0 to 100"):
        client.sign("override", value="140", reason="Counted")
    signed = client.sign("override", value="12,5", reason="Counted")
    assert (signed["score"]["reviewed"]["positive_pct"], signed["entry"]["call"]) == (12.5, "12.5")


def test_outlines_on_plain_slides_are_regions_in_qupaths_frame(lab, tmp_path, serve, monkeypatch):
    monkeypatch.setattr(Slide, "origin", property(lambda _: (100, 60), lambda *_: None), False)
    slides = shutil.copytree(lab.slides, tmp_path / "slides")
    client, path = serve(slides), slides / f"review/regions/{MIXED}.geojson"
    client.step("include", RIGHT)
    steps = client.step("exclude", PATCH)["edits"]
    assert read_regions(path, (100, 60)).equals(shapely.Polygon(RIGHT) - shapely.Polygon(PATCH))
    whole, part = (
        histomark.inspect(slides / f"{MIXED}.svs", tmp_path / str(n), regions=regions, tile_um=32)
        for n, regions in enumerate((None, path.parent))
    )
    assert 0.25 < part["tiles"].item() / whole["tiles"].item() < 0.5
    for step in steps:
        client.step("undo", target=step["id"])
    assert not path.exists()


def test_corrections_are_annotations_for_segmenter_train(scores, serve, lab):
    client, tumour = serve(scores), centres(scores)
    field = [(80, 80), (400, 80), (400, 520), (80, 520)]
    within = tumour[inside(tumour, field)]
    client.step("classify", [within[0].tolist()], cell_class="lymphocyte")
    client.step("check", field)
    client.step("remove", [within[1].tolist()])
    client.step("classify", PATCH, cell_class="other")
    client.step("add", lab.unlisted[:1], cell_class="tumour")

    source, marked = SlideSource(MIXED, lab.slides / f"{MIXED}.svs"), {}
    with open_slide(source) as slide:
        for task in ("cells", "lymphocytes", "epithelium"):
            reader = MarkupReader(task)
            marked[task] = reader.read(
                reader.files(scores / "review/training", [source])[MIXED], slide
            )
        files = MarkupReader("network").files(scores / "review/training", [source])[MIXED]
        clicks = read_clicks(files, slide, complete=False)
    lymphocytes, others = (inside(centres(scores, k), field).sum() for k in ("lymphocyte", "other"))
    assert len(marked["cells"].centres) == len(within) + lymphocytes + others - 1 + 1
    assert len(marked["lymphocytes"].centres) == lymphocytes + 1
    assert np.bincount(clicks.classes).tolist() == [others, len(within) - 1, lymphocytes + 1]
    places = np.array([(200, 200), lab.unlisted[0], (800, 180), (500, 200)])
    assert marked["cells"].covers(places).tolist() == [True, True, False, False]
    assert marked["epithelium"].covers(places).tolist() == [True, True, True, False]
    epithelium = marked["epithelium"].epithelium
    assert shapely.contains_xy(epithelium, [*within[2:], lab.unlisted[0]]).all()
    assert not epithelium.contains(shapely.Point(800, 180))


def test_the_quick_search_of_a_large_area_is_exact():
    rng, turn = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 300, endpoint=False)
    area = shapely.Polygon(np.c_[np.cos(turn), np.sin(turn)] * rng.uniform(700, 1000, (300, 1)))
    xy = rng.uniform(*np.reshape(area.bounds, (2, 2)), (40_000, 2))
    shapely.prepare(area)
    assert (_contains(area, xy) == shapely.contains_xy(area, xy)).all()
