"""A folder holds one whole run, with every current slide and nothing that is out of date."""

import contextlib
import os
import random
import shutil
import stat
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import shapely
import tifffile

import histomark
from histomark import InputError, cli
from histomark.runtime.files import read_csv
from histomark.runtime.workers import process
from histomark.runtime.workers.pool import Spread
from histomark.slides import annotations
from histomark.slides.geojson import write_geojson
from histomark.slides.shapes import Annotation
from histomark.slides.sources import SlideSource
from histomark.synthetic.ihc import draw_ihc
from tests.drawing import write_annotated
from tests.runtime.processes import contents
from tests.support import write_bags


def her2(path, od):
    """Uncompressed, so that all such slides have one size."""
    path.parent.mkdir(exist_ok=True)
    pixels = draw_ihc(400, 400, 0.5, seed=1, membrane_od=od).pixels
    tifffile.imwrite(path, pixels, resolution=(2e4, 2e4), resolutionunit="CENTIMETER")
    os.utime(path, (0, 0))
    return path


def medians(out):
    return dict(
        read_csv(out / "scores.csv", ["membrane_od_median"])[
            ["slide", "membrane_od_median"]
        ].to_numpy()
    )


@pytest.fixture
def train(tmp_path):
    write_bags(tmp_path, 30)
    options = {"target": "label", "features": tmp_path / "features", "recipe": "linear", "folds": 3}
    return lambda **more: histomark.train(
        tmp_path / "cohort.csv", tmp_path / "run", **options | more
    )


def test_another_slide_of_the_same_name_is_refused_and_a_rescan_or_a_move_is_not(
    tiny_encoder, tmp_path
):
    extract = partial(histomark.extract, out=tmp_path / "f", encoder=tiny_encoder, tile_um=48)
    extract(her2(tmp_path / "A/1.tif", 10))
    before = contents(tmp_path / "f")
    with pytest.raises(InputError, match="another slide named '1'"):
        extract(her2(tmp_path / "B/1.tif", 90))
    assert contents(tmp_path / "f") == before
    assert not extract(her2(tmp_path / "A/1.tif", 50))["skipped"][0]
    assert extract((tmp_path / "A").rename(tmp_path / "moved"))["skipped"][0]
    assert not extract(tmp_path / "B", overwrite=True)["skipped"][0]


def test_slides_of_one_size_and_time_that_swap_names_get_their_own_scores(tmp_path):
    for first, second in ((10, 90), (90, 10)):
        histomark.score(
            [her2(tmp_path / "a.tif", first), her2(tmp_path / "b.tif", second)], tmp_path / "out"
        )
        assert medians(tmp_path / "out") == pytest.approx({"a": first, "b": second}, rel=0.3)


@pytest.mark.parametrize("name", ["extract", "score"])
def test_no_output_of_a_failed_slide_looks_current(name, tiny_encoder, tmp_path):
    outline, out = tmp_path / "regions/a.geojson", tmp_path / "out"
    options = {"encoder": tiny_encoder, "tile_um": 48} if name == "extract" else {}
    run = partial(getattr(histomark, name), out=out, regions=outline.parent, **options)
    write_geojson(outline, [Annotation(shapely.box(0, 0, 400, 400))])
    run(her2(tmp_path / "a.tif", 10))
    assert {path.suffix for path in out.rglob("a[._]*")} & {".h5", ".parquet"}
    outline.unlink()
    run(her2(tmp_path / "a.tif", 90))
    assert {path.suffix for path in out.rglob("a[._]*")} == {".outdated"}


def test_the_tables_hold_every_batch_and_nothing_of_other_settings(tmp_path):
    slides = [her2(tmp_path / f"{name}.tif", 70) for name in "abc"]
    out, whole = tmp_path / "out", tmp_path / "whole"
    histomark.score(slides, whole)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda slide: histomark.score(slide, out, workers=1), slides[1:]))
    assert list(medians(out)) == ["b", "c"]
    assert list(histomark.score(slides[0], out)["slide"]) == ["a"]
    assert contents(out) == contents(whole)

    histomark.score(slides[0], out, settings=["intense_od=90"], overwrite=True)
    histomark.score(slides[0], tmp_path / "fresh", settings=["intense_od=90"])
    assert contents(out) == contents(tmp_path / "fresh")


def test_a_displaced_run_writes_nothing_and_an_interrupted_one_leaves_no_old_model(
    train, tmp_path, monkeypatch
):
    from histomark.mil import validation

    save, run = validation.save_model, tmp_path / "run"

    def displaced(*arguments):
        monkeypatch.setattr(validation, "save_model", save)
        train(seed=2, overwrite=True)
        save(*arguments)

    monkeypatch.setattr(validation, "save_model", displaced)
    with pytest.raises(InputError, match="took over"):
        train(seed=1)
    second = contents(run)
    train(seed=2)
    assert contents(run) == second

    monkeypatch.setattr(validation, "save_model", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train(seed=3, overwrite=True)
    assert [path.name for path in run.glob("[!.]*")] == ["run.json"]


def test_a_run_keeps_the_users_files_its_own_record_and_the_umask(train, tmp_path):
    run, earlier = tmp_path / "run", os.umask(0o022)
    try:
        train()
    finally:
        os.umask(earlier)
    assert {stat.S_IMODE(p.stat().st_mode) for p in run.rglob("*") if p.is_file()} == {0o644}
    (run / "model/notes.txt").write_text("mine")
    train()
    train(seed=1, overwrite=True)
    assert (run / "model/notes.txt").read_text() == "mine"
    before = contents(run)
    for model in (run, run / "model"):
        with pytest.raises(InputError, match="own input"):
            histomark.predict(model, tmp_path / "features", run, overwrite=True)
    assert contents(run) == before


def test_a_full_disk_in_training_is_one_message(start, fill_disk, tmp_path):
    write_bags(tmp_path, 30)
    run = start(
        *("-m", "histomark", "train", "cohort.csv", "--target", "label", "--features", "features"),
        *("--recipe", "abmil", "-o", "run"),
        cwd=tmp_path,
        preexec_fn=fill_disk,
    )
    printed = run.communicate()[0]
    assert (run.returncode, "Traceback" in printed) == (2, False), printed
    assert printed.splitlines()[-1].startswith("Error: There is no room to write run/checkpoints")


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_running_out_of_memory_is_one_message(library, monkeypatch, capsys):
    monkeypatch.setattr(
        histomark, "apply", lambda **_: __import__(library).ones(2**57), raising=False
    )
    monkeypatch.setattr(sys, "argv", ["histomark", "apply", "rule.json", "table.csv", "-o", "out"])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert capsys.readouterr().err.startswith("Error: There is not enough memory")


def test_attention_skips_finished_slides(slides, tiny_encoder, tmp_path):
    run = partial(histomark.attention_maps, slides / "slide-a.svs", tmp_path, encoder=tiny_encoder)
    written = [(run(), (tmp_path / "attention/slide-a.npz").stat().st_ino)[1] for _ in range(2)]
    assert written[0] == written[1]


def test_regions_are_listed_once_for_all_slides(tmp_path, monkeypatch):
    for number in range(300):
        (tmp_path / f"{number}.geojson").touch()
    os.utime(tmp_path, (0, 0))
    monkeypatch.setattr(annotations, "_names", names := Mock(wraps=annotations._names))
    assert [annotations.regions_file(tmp_path, str(n)).stem for n in range(300)] == [
        *map(str, range(300))
    ]
    assert names.call_count == 600


def reads_stdin(_):
    return sys.stdin.read()


def test_a_worker_leaves_stdin_alone_and_its_start_is_timed(fault, tmp_path, monkeypatch):
    slides = [SlideSource("a", tmp_path)]
    fault("open", "nothing", "hang")
    with Spread(1).start() as workers:
        assert list(workers.map(reads_stdin, slides)) == [("a", "")]
    fault("import", "histomark.runtime.progress", "hang")
    monkeypatch.setattr(process, "START_S", 1)
    with Spread(1).start() as workers:
        [(_, lost)] = workers.map(reads_stdin, slides)
    assert "no progress for 1 s" in lost.reason


def test_a_table_that_is_open_in_excel_costs_no_slide(slides, inspected, tmp_path, monkeypatch):
    replace = Path.replace

    def as_on_windows(draft, target):
        if target.name == "status.csv":
            raise PermissionError(13, "Access is denied")
        return replace(draft, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", as_on_windows)
        with pytest.raises(histomark.HistomarkError, match=r"status\.csv .* open in Excel"):
            histomark.inspect(slides, tmp_path)
    assert len(list(tmp_path.glob("slides/*.json"))) == 4
    histomark.inspect(slides, tmp_path)
    assert contents(tmp_path) == inspected


@pytest.fixture(scope="module")
def study(drawn, tiny_encoder, tmp_path_factory):
    """The inputs of every per-slide command, and of `train`."""
    folder = tmp_path_factory.mktemp("study")
    with (
        contextlib.chdir(folder),
        tarfile.open(Path(__file__).parents[1] / "released/0.1.0.tar.xz") as archive,
    ):
        archive.extractall(members=[m for m in archive if "./classifier/" in m.name], filter="data")
        histomark.extract(drawn / "slides", "features", encoder=tiny_encoder)
        histomark.train(
            drawn / "cohort.csv",
            "run",
            target="atypia",
            features="features",
            recipe="linear",
            folds=2,
        )
        for seed in range(2):
            write_annotated(Path(), str(seed), seed=seed, width_px=96)
            write_geojson(Path(f"clicks/{seed}.geojson"), [Annotation(shapely.Point(50, 50))])
    return folder


def commands(drawn, encoder):
    two, short = sorted((drawn / "slides").iterdir())[:2], {"optimiser.epochs": 2}
    return {
        "inspect": partial(histomark.inspect, two),
        "extract": partial(histomark.extract, two, encoder=encoder),
        "attention": partial(histomark.attention_maps, two, encoder=encoder, tiles=1),
        "clusters": partial(histomark.cluster_map, [f"features/{s.stem}.h5" for s in two]),
        "explain": partial(histomark.explain, "run", two, maps=0, top=1),
        "morphology": partial(histomark.morphology, "run", two, max_tiles=1, clusters=0),
        "cells": partial(histomark.cells, "slides", stain="ihc"),
        "score": partial(histomark.score, "slides"),
        "propose": partial(histomark.segmenter_propose, "slides", "clicks"),
        "test": partial(histomark.segmenter_test, "slides", "annotations"),
        "map": partial(histomark.tumour_map, "classifier", two),
        "train": partial(
            histomark.train,
            drawn / "cohort.csv",
            target="atypia",
            features="features",
            recipe="abmil",
            settings=short,
            folds=2,
        ),
    }


@pytest.mark.parametrize(
    "name",
    [
        "inspect",
        "extract",
        "attention",
        "clusters",
        "explain",
        "morphology",
        "cells",
        "score",
        "propose",
        "test",
        "map",
        "train",
    ],
)
def test_a_stop_at_a_random_moment_and_a_rerun_give_the_files_of_an_unbroken_run(
    name, study, drawn, tiny_encoder, tmp_path, monkeypatch
):
    """A copy of the folder, taken just before a rename, is what a kill at that moment leaves."""
    monkeypatch.chdir(study)
    run, out, replace, renames = (
        commands(drawn, tiny_encoder)[name],
        tmp_path / "out",
        Path.replace,
        [],
    )

    def counted(draft, target):
        renames.append(target)
        if len(renames) == killed_at:
            shutil.copytree(
                out, tmp_path / "killed", ignore=shutil.ignore_patterns("*.claim", "*.partial")
            )
        if len(renames) == interrupted_at:
            raise KeyboardInterrupt
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", counted)
    killed_at = interrupted_at = 0
    run(out)
    unbroken = contents(out)
    for seed in range(int(os.environ.get("HISTOMARK_STOPS", 1))):
        killed_at, interrupted_at = sorted(
            random.Random(f"{name}{seed}").sample(range(1, len(renames) + 1), 2)
        )
        count = len(renames)
        shutil.rmtree(out)
        renames.clear()
        with pytest.raises(KeyboardInterrupt):
            run(out)
        killed_at = interrupted_at = 0
        run(out)
        assert contents(out) == unbroken
        shutil.rmtree(out)
        (tmp_path / "killed").rename(out)
        run(out)
        assert contents(out) == unbroken
        renames[:] = [None] * count
