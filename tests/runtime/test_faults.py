"""Each fault strikes real processes, and a rerun must then equal an undisturbed run."""

import errno
import os
import resource
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

import histomark
from histomark.errors import DiskFull
from histomark.mil.tile_bags import TileBags
from histomark.recipes.settings import TileSettings
from histomark.runtime import files as leftovers
from histomark.runtime.files import read_csv
from histomark.runtime.workers.pool import LocalWorkers, Spread
from histomark.runtime.workers.process import Job
from histomark.slides.sources import find_slides
from tests.runtime.processes import contents, is_dead, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the faults use Linux's signals")


def states(out):
    return dict(read_csv(out / "status.csv")[["slide", "status"]].to_numpy())


def test_a_crash_or_a_hang_fails_one_slide_and_a_lost_worker_none(
    slides, inspected, fault, start, tmp_path
):
    fault("open", "slide-a.svs", "crash")
    fault("open", "slide-b.svs", "hang")
    killed_in_a_write = fault("os.rename", "slide-d.json", "kill", once=True)
    out = tmp_path / "out"
    run = start("-m", "histomark", "inspect", slides, "-o", out, "--stall-s", 6)
    printed = run.communicate()[0]
    assert (run.returncode, "Traceback" in printed) == (1, False), printed
    assert list(states(out).values()) == ["failed", "failed", "failed", "ok", "ok"]
    assert "slide-a (failed): Its worker was lost twice (segmentation fault)" in printed
    assert "slide-b (failed): It made no progress for 6 s" in printed
    assert is_dead(killed_in_a_write())
    assert not list(out.rglob("*.partial"))
    histomark.inspect(slides, out)
    assert contents(out) == inspected


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_ends_quietly_and_lists_what_it_finished(
    slides, inspected, fault, start, tmp_path, ending
):
    stuck, out = fault("os.rename", "slide-d.json", "hang"), tmp_path / "out"
    run = start(
        *("-m", "histomark", "inspect", slides, "-o", out),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    worker = stuck()
    wait_until(lambda: len(list(out.glob(".status/*.json"))) == 3)
    os.killpg(run.pid, ending)  # as a terminal does
    printed = run.communicate(timeout=60)[0]
    assert (run.returncode, "Traceback" in printed) == (128 + ending, False), printed
    assert is_dead(worker)
    assert states(out) == {"slide-a": "ok", "slide-b": "ok", "slide-c": "failed"}
    assert contents(out).keys() < inspected.keys() - {"report.html"}
    histomark.inspect(slides, out)
    assert contents(out) == inspected


def test_a_live_run_is_left_alone_and_a_killed_one_is_cleared_up(
    slides, inspected, fault, start, tmp_path
):
    stuck, out = fault("os.rename", "slide-a.json", "hang"), tmp_path / "out"
    run = start("-m", "histomark", "inspect", slides, "-o", out)
    worker = stuck()
    [half_written] = out.rglob("*.partial")
    with pytest.raises(histomark.InputError, match="differs in 'tile_um' and has not ended"):
        histomark.inspect(slides, out, tile_um=64)
    histomark.inspect(slides, out)
    assert half_written.exists()

    run.kill()
    wait_until(lambda: is_dead(worker) and is_dead(run.pid))
    histomark.inspect(slides, out)
    assert contents(out) == inspected


def test_another_machines_leftovers_are_kept_for_a_day(tmp_path):
    young, old = (tmp_path / f".00000000-1-{tag}.partial" for tag in "ab")
    users = tmp_path / ".notes.partial"
    for path in (young, old, users):
        path.touch()
    for path in (old, users):
        os.utime(path, (0, time.time() - 25 * 3600))
    leftovers.sweep(tmp_path)
    assert set(tmp_path.iterdir()) == {young, users}


def test_a_full_disk_stops_extract_with_one_message(
    slides, extracted, tiny_encoder, start, fill_disk, tmp_path
):
    out, options = tmp_path / "out", {"encoder": tiny_encoder, "tile_um": 16}
    histomark.extract(slides / "slide-a.svs", out, **options)
    run = start(
        *("-m", "histomark", "extract", slides, "-o", out),
        *("--encoder", tiny_encoder, "--tile-um", 16),
        preexec_fn=fill_disk,
    )
    [message] = run.communicate()[0].splitlines()
    assert run.returncode == 2
    assert message.startswith(f"Error: There is no room to write {out / 'slide-b.h5'}")
    assert states(out) == {"slide-a": "ok"}
    assert contents(out).keys() < extracted.keys()
    histomark.extract(slides, out, **options)
    assert contents(out) == extracted


def test_no_slide_is_begun_after_an_error_that_ends_the_command(tmp_path):
    (tmp_path / "taken").mkdir()
    jobs = [Job.pack(name, (tmp_path / name).mkdir) for name in ("taken", "next", "last")]
    with closing(LocalWorkers(1, "cpu")) as workers:
        with pytest.raises(Exception, match="taken"):
            list(workers.map(jobs[:2]))
        list(workers.map(jobs[2:]))  # it waits for all that was queued before it
    assert {path.name for path in tmp_path.iterdir()} == {"taken", "last"}


def test_python_survives_a_feature_file_that_found_no_room(
    slides, extracted, tiny_encoder, fill_disk, tmp_path
):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for _ in range(2):
        fill_disk()
        try:
            with pytest.raises(DiskFull, match=r"slide-a\.h5"):
                histomark.extract(slides, tmp_path, encoder=tiny_encoder, tile_um=16)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    histomark.extract(slides, tmp_path, encoder=tiny_encoder, tile_um=16)
    assert contents(tmp_path) == extracted


def test_a_disk_with_no_room_even_for_the_status_loses_nothing(
    slides, inspected, tmp_path, monkeypatch
):
    histomark.inspect(slides, tmp_path)
    (tmp_path / "slides" / "slide-d.json").unlink()
    write, full = Path.write_text, []

    def fill_up(path, text, **options):
        if full or path.parent.name == "slides":
            full.append(write(path, text[:10], **options))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, text, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", fill_up)
        with pytest.raises(DiskFull, match=r"slide-d\.json"):
            histomark.inspect(slides, tmp_path)
    kept = {item for item in inspected.items() if "slides" in item[0] and "slide-d" not in item[0]}
    assert kept <= contents(tmp_path).items()
    assert contents(tmp_path).keys() < inspected.keys()
    histomark.inspect(slides, tmp_path)
    assert contents(tmp_path) == inspected


def test_the_same_run_twice_at_once_from_a_script_with_no_main_guard(
    slides, inspected, start, tmp_path
):
    script, out = tmp_path / "script.py", tmp_path / "out"
    script.write_text(f"import histomark\nhistomark.inspect({str(slides)!r}, 'out', workers=1)")
    for run in [start(script, cwd=tmp_path) for _ in range(2)]:
        printed = run.communicate()[0]
        assert run.returncode == 0, printed
    assert contents(out) == inspected


def test_a_decoder_that_crashes_costs_training_from_pixels_one_slide(slides, fault):
    fault("open", "slide-a.svs", "crash")
    sources, tiles = find_slides([slides]), TileSettings(size_um=64, stain="macenko")
    guarded = TileBags(sources, tiles, 32, spread=Spread(2))
    plain = TileBags(sources[1:], tiles, 32)
    assert "segmentation fault" in guarded.unusable[sources[0].path]
    assert (guarded.paths, guarded.damaged) == (plain.paths, 2)
    assert all(guarded.read(slide).tiles.equal(plain.read(slide).tiles) for slide in range(3))
