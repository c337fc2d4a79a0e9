import os

import pytest

import histomark
from histomark.commands.cell_task import FindCells
from histomark.synthetic.ihc import draw_ihc
from histomark.synthetic.pyramid import write_slide
from tests.runtime.processes import contents


@pytest.fixture(scope="module")
def her2(tmp_path_factory):
    """Two drawn slides and a broken one."""
    folder = tmp_path_factory.mktemp("her2")
    for name, density in (("faint", 10), ("strong", 90)):
        drawn = draw_ihc(400, 400, 0.5, seed=2, membrane_od=density)
        write_slide(folder / f"{name}.svs", drawn.pixels, 0.5)
    (folder / "broken.svs").write_text("not a slide")
    return folder


def test_scores_from_shards_and_a_worker_equal_a_plain_run(her2, start, tmp_path):
    out, plain = tmp_path / "shards", histomark.score(her2, tmp_path / "plain")
    shares = [list(histomark.score(her2, out, shard=f"{i}/4")["slide"]) for i in (1, 3, 4)]
    assert shares == [["faint"], [], ["broken"]]
    assert not (out / "scores.csv").exists()
    run = start("-m", "histomark", "score", her2, "-o", out, "--shard", "2/4")
    printed = run.communicate()[0]
    assert (run.returncode, "Slides: 1 ok." in printed) == (0, True), printed
    assert contents(out) == contents(tmp_path / "plain")
    assert list(plain["slide"]) == ["broken", "faint", "strong"]


def test_a_twin_run_does_not_remove_the_cells_that_this_one_is_reading(her2, tmp_path, monkeypatch):
    finish = FindCells.finish

    def interrupt(*_):
        raise KeyboardInterrupt

    def with_a_twin_starting(task, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(FindCells, "_process", interrupt)
            with pytest.raises(KeyboardInterrupt):
                histomark.cells(her2 / "faint.svs", tmp_path, stain="ihc")
        return finish(task, *arguments)

    monkeypatch.setattr(FindCells, "finish", with_a_twin_starting)
    assert list(histomark.cells(her2 / "faint.svs", tmp_path, stain="ihc")["status"]) == ["ok"]


def test_an_unwanted_file_of_a_killed_run_is_not_kept(her2, tmp_path):
    histomark.cells(her2 / "faint.svs", tmp_path, stain="ihc")
    os.truncate(tmp_path / "records" / "faint.json", 0)
    histomark.cells(her2 / "faint.svs", tmp_path, stain="ihc", geojson=False)
    assert not list(tmp_path.glob("faint.geojson*"))
