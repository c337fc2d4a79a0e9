import pickle
import shutil
import subprocess
import sys
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest

from histomark import InputError
from histomark.cohorts.slide_lists import resolve_slides
from histomark.encoders.dino.settings import DinoSettings
from histomark.encoders.dino.views import MultiCrop
from histomark.recipes.settings import TileSettings
from histomark.runtime.workers.pool import HERE
from histomark.tiling.selection import ChosenTiles
from histomark.tiling.streaming import TileListing, TileStream


@pytest.fixture
def stream(drawn, tmp_path):
    for path in sorted((drawn / "slides").iterdir())[:4]:
        shutil.copy(path, tmp_path)
    sources = resolve_slides(tmp_path)
    listing = TileListing(tmp_path / "tiles", TileSettings(size_um=48))
    counts = np.array([listing(source).tiles for source in sources])
    crop = MultiCrop(DinoSettings(input_px=32, local_px=16, local_views=1))
    return TileStream(listing, sources, counts, 0, crop.tile_px, crop)


SCRIPT = """
import multiprocessing, pickle, sys
from pathlib import Path
from histomark.runtime.workers.pool import Spread
multiprocessing.set_start_method("spawn")
path = Path(sys.argv[1])
with Spread(1).start() as workers:
    batches = list(pickle.loads(path.read_bytes()).batches([[0, 1], [2, 3], [4]], workers))
path.write_bytes(pickle.dumps(batches))
"""


def test_workers_do_not_change_the_batches_and_need_no_main_guard(stream, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "sent").write_bytes(pickle.dumps(stream))
    subprocess.run([sys.executable, tmp_path / "script.py", tmp_path / "sent"], check=True)
    alone = list(stream.batches([[0, 1], [2, 3], [4]], HERE))
    np.testing.assert_equal(alone, pickle.loads((tmp_path / "sent").read_bytes()))
    assert [view.shape for view in alone[0]] == [(8, 32, 32, 3), (8, 32, 32, 3), (8, 16, 16, 3)]
    assert not np.array_equal(alone[0][0], alone[1][0])


def test_slides_are_visited_in_proportion_to_their_tiles(stream, monkeypatch):
    monkeypatch.setattr(TileListing, "read", lambda _, source, *__: np.array([source.name]))
    stream.counts = np.array([100, 300, 0, 600])
    seen = Counter(stream.sample(8000, 32))
    shares = [seen[source.name] / 2000 for source in stream.sources]
    assert shares == pytest.approx([0.1, 0.3, 0, 0.6], abs=0.03)


def test_a_lost_slide_is_noted_and_a_lost_disk_stops_the_run(stream):
    stream.sources[0].path.unlink()
    assert len(stream.sample(96, 32)) == 96
    assert set(stream.failures) == {stream.sources[0].name}
    for source in stream.sources[1:3]:
        source.path.unlink()
    with pytest.raises(InputError, match="no longer be read"):
        list(stream.batches([range(24)], HERE))


def test_tiles_are_listed_again_when_the_tumour_classifier_changes(stream, monkeypatch):
    listing = TileListing(stream.listing.folder, TileSettings(tumour="one-folder"))
    for count in (3, 5):
        chosen = ChosenTiles(np.zeros((count, 2), np.int64), 64)
        monkeypatch.setattr("histomark.tiling.streaming.select_tiles", Mock(return_value=chosen))
        revision = Mock(return_value=f"digest:{count}")
        monkeypatch.setattr("histomark.tiling.selection.classifier_revision", revision)
        assert listing(stream.sources[0]).tiles == count
