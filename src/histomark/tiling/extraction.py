"""From one slide to one feature file.

What needs torch is imported late, so that a process which only hands out slides never loads it.
"""

import time
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from histomark.encoders.feature_writer import (
    FORMAT_VERSION,
    add_attributes,
    stored_attributes,
    write_features,
)
from histomark.encoders.spec import FeatureSpec
from histomark.recipes.settings import EncoderSettings
from histomark.recipes.tiles import TileSettings
from histomark.runtime.cores import available_cores
from histomark.runtime.deferred_file import DeferredFile
from histomark.runtime.files import atomic_path
from histomark.runtime.fingerprints import file_digest, file_stamps, fingerprint
from histomark.runtime.progress import progress
from histomark.runtime.runner import SlideStatus
from histomark.slides.annotations import regions_file
from histomark.slides.reader import Slide, open_slide
from histomark.slides.sources import SlideSource, slide_files
from histomark.slides.tile_reader import check_damage, read_tiles

if TYPE_CHECKING:
    from histomark.encoders.backbone import Backbone
    from histomark.encoders.inference import Encoder
    from histomark.tiling.selection import ChosenTiles

Batch = tuple[NDArray[np.int64], NDArray[np.float32]]

_WRITTEN_ROWS = 256
_OUTDATED = ".h5.outdated"


def feature_spec(backbone: "Backbone", tiles: TileSettings, regions: bool) -> FeatureSpec:
    """What this encoder's features of these tiles mean."""
    from histomark.tiling.selection import stored_settings

    return FeatureSpec(
        tool="histomark",
        width=backbone.width,
        encoder=backbone.name,
        revision=backbone.revision,
        pooling=backbone.pooling,
        input_px=backbone.input_px,
        colours=backbone.colours,
        int8=backbone.quantised,
        tiles=stored_settings(tiles),
        regions=regions,
    )


def feature_stamp(
    spec: FeatureSpec, precision: str, source: SlideSource, mpp: float, regions: Path | None
) -> str:
    """A digest of all that a slide's features depend on. `regions` is its annotation file."""
    meaning, files = spec.model_dump(exclude={"encoder"}), file_stamps(slide_files(source))
    return fingerprint(
        FORMAT_VERSION, meaning, precision, files, mpp, regions and file_digest(regions)
    )


@dataclass(frozen=True)
class Extraction:
    """The task that writes `out/<slide>.h5`, unless that file is already up to date."""

    out: Path
    tiles: TileSettings
    encoder: EncoderSettings
    device: str = "auto"
    assume_mpp: float | None = None
    regions: Path | None = None

    def spec(self) -> FeatureSpec:
        """What the features will mean. This loads the encoder, or says why it cannot."""
        return feature_spec(self._load().backbone, self.tiles, regions=self.regions is not None)

    def target(self, slide: str) -> Path:
        """The feature file of a slide."""
        return self.out / f"{slide}.h5"

    def __call__(self, source: SlideSource) -> SlideStatus:
        target, spec = self.target(source.name), self.spec()
        seconds = {"read_wait_s": 0.0, "model_s": 0.0}
        regions = regions_file(self.regions, source.name) if self.regions else None

        def stamp(mpp: float) -> str:
            return feature_stamp(spec, self.encoder.precision, source, mpp, regions)

        # Checked before opening too, which a changed slide may fail. A missing one has not changed.
        if (mpp := stored_attributes(target).get("slide_mpp")) and source.path.exists():
            _keep_if(stamp(mpp.item()), target)
        with open_slide(source, assume_mpp=self.assume_mpp, icc=self.tiles.icc) as slide:
            current = stamp(slide.mpp)
            if not (skipped := _keep_if(current, target)):
                file: Any  # h5py takes an open file wherever it takes a path
                with atomic_path(target) as partial, DeferredFile(partial) as file:
                    facts = self._extract(slide, regions, spec, file, seconds)
                    add_attributes(file, facts | {"fingerprint": current})
                    file.check()
            target.with_suffix(_OUTDATED).unlink(missing_ok=True)
        stored = stored_attributes(target)
        return SlideStatus(
            source.name,
            "ok" if stored["tiles"] else "no_tissue",
            tiles=int(stored["tiles"]),
            mpp=float(stored["slide_mpp"]),
            message=stored["message"],
            details={"damaged_tiles": int(stored["damaged_tiles"])},
            effort={"skipped": skipped} | seconds,
        )

    def _load(self) -> "Encoder":
        from histomark.encoders.inference import load_encoder

        return load_encoder(self.encoder, self.device)

    def _extract(
        self,
        slide: Slide,
        regions: Path | None,
        spec: FeatureSpec,
        file: Any,
        seconds: dict[str, float],
    ) -> dict[str, Any]:
        """Write the features, and return the facts to store with them."""
        from histomark.tiling.selection import select_tiles

        encoder = self._load()
        grid = select_tiles(slide, self.tiles, regions, self.device)
        planned = len(grid.coords)
        with closing(_encode(slide, grid, encoder, seconds)) as batches:
            count = write_features(file, _checked(_regrouped(batches), file), planned, spec)
        file.check()
        damaged = planned - count
        check_damage(damaged, planned)
        notes = [grid.note, f"{damaged} damaged tiles were left out." if damaged else ""]
        colours = grid.normaliser
        stains = {"stains": colours.stains, "glass_rgb": colours.glass} if colours else {}
        return stains | {
            "slide_mpp": slide.mpp,
            "mpp_source": slide.mpp_source,
            "reader": slide.reader,
            "slide_size": (slide.width, slide.height),
            "bounds_origin": slide.origin,
            "tile_side_px": grid.side,
            "tiles": count,
            "damaged_tiles": damaged,
            "precision": encoder.precision,
            "message": " ".join(filter(None, [*notes, *slide.warnings])),
        }


def _keep_if(stamp: str, target: Path) -> bool:
    """Whether the file has this stamp. If not it is renamed, so as to be neither used nor lost."""
    if stored_attributes(target).get("fingerprint") == stamp:
        return True
    with suppress(FileNotFoundError):
        target.replace(target.with_suffix(_OUTDATED))
    return False


def _encode(
    slide: Slide, grid: "ChosenTiles", encoder: "Encoder", seconds: dict[str, float]
) -> Generator[Batch]:
    """Yield (coords, features), and add up the time spent waiting for tiles and in the model."""
    # A CPU encoder needs its cores more than the reader does. A GPU waits for the reader.
    cores = available_cores()
    threads = max(1, cores // 8) if encoder.device.type == "cpu" else cores
    size = encoder.backbone.input_px
    tiles = read_tiles(slide, grid.coords, grid.side, size, threads=threads, batch=encoder.batch)
    with closing(tiles), progress(slide.name, len(grid.coords)) as advance:
        asked = time.perf_counter()
        for found in tiles:
            arrived = time.perf_counter()
            features = encoder(grid.normalise(found.pixels))
            seconds["read_wait_s"] += arrived - asked
            seconds["model_s"] += time.perf_counter() - arrived
            yield grid.coords[found.rows], features
            advance(len(features))
            asked = time.perf_counter()


def _checked(batches: Iterable[Batch], file: DeferredFile) -> Generator[Batch]:
    """The batches, up to the first that finds the disk full."""
    for batch in batches:
        yield batch
        file.check()


def _regrouped(batches: Iterable[Batch]) -> Generator[Batch]:
    """The same rows in batches of one size. The file's layout then does not follow the cores."""
    held: Batch | None = None
    for coords, features in batches:
        if held:
            coords, features = np.vstack([held[0], coords]), np.vstack([held[1], features])
        while len(coords) > _WRITTEN_ROWS:
            yield coords[:_WRITTEN_ROWS], features[:_WRITTEN_ROWS]
            coords, features = coords[_WRITTEN_ROWS:], features[_WRITTEN_ROWS:]
        held = coords, features
    if held:
        yield held
