"""Our feature files: what their features mean, and writing them as they are computed."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np
from numpy.typing import NDArray

from histomark.recipes.settings import EncoderSettings, Section, TileSettings


class FeatureSpec(Section):
    """How features were made. Other tools' files state less: the rest is None."""

    tool: Literal["histomark", "trident", "stamp", "table", "unknown"]
    width: int
    encoder: str | None = None
    revision: str | None = None
    """A digest of the encoder's weights, or of the names of a table's columns."""
    pooling: Literal["cls", "mean", "cls+mean"] | None = None
    input_px: int | None = None
    colours: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    int8: bool = False
    """The floating-point formats agree closely enough to be mixed, and int8 does not."""
    tiles: TileSettings | None = None
    tiling: str | None = None
    """Another tool's tile size, in that tool's terms."""
    regions: bool = False

    def differences(self, other: "FeatureSpec") -> list[str]:
        """Each way in which `other` differs, as "key: its value, not ours"."""
        if self.tool != other.tool:
            return [f"made by: {other.tool}, not {self.tool}"]
        if self.tool == "table" and self.revision != other.revision:
            return [f"its {other.width} columns are not the {self.width} of the other table"]
        ours, theirs = self._meaning(), other._meaning()
        if self.revision and self.revision == other.revision:
            del ours["encoder"]  # the same weights under another name or in another folder
        return [f"{k}: {theirs.get(k)}, not {v}" for k, v in ours.items() if theirs.get(k) != v]

    def encoder_settings(self, weights: str | None = None) -> EncoderSettings:
        """The settings that load the same encoder again."""
        return EncoderSettings(
            name=self.encoder,
            weights=weights,
            pooling=self.pooling,
            precision="int8" if self.int8 else "auto",
            input_px=self.input_px,
        )

    def _meaning(self) -> dict[str, Any]:
        tiles = self.tiles.model_dump() if self.tiles else {}
        return self.model_dump(exclude={"tiles"}) | {f"tiles.{k}": v for k, v in tiles.items()}


FORMAT_VERSION = 1


def write_features(
    path: Path,
    batches: Iterable[tuple[NDArray[np.int64], NDArray[np.float32]]],
    capacity: int,
    spec: FeatureSpec,
) -> int:
    """Stream (level-0 coords, features) batches of at most `capacity` rows. Returns the count."""
    assert spec.tiles is not None
    with h5py.File(path, "w", locking=False) as file:
        rows = max(1, min(capacity, 256))
        datasets = [
            file.create_dataset(
                name, (0, width), dtype, maxshape=(None, width), chunks=(rows, width)
            )
            for name, width, dtype in (("coords", 2, "int64"), ("features", spec.width, "float32"))
        ]
        count = 0
        for coords, features in batches:
            for dataset, values in zip(datasets, (coords, features), strict=True):
                dataset.resize(count + len(coords), axis=0)
                dataset[count:] = values
            count += len(coords)
        file.attrs.update(
            format_version=FORMAT_VERSION,
            spec=spec.model_dump_json(),
            encoder=spec.encoder,
            revision=spec.revision,
            pooling=spec.pooling,
            tile_um=spec.tiles.size_um,
        )
    return count


def add_attributes(path: Path, attributes: dict[str, Any]) -> None:
    """Record facts about the slide at the file's root."""
    with h5py.File(path, "r+", locking=False) as file:
        file.attrs.update(attributes)


def stored_attributes(path: Path) -> dict[str, Any]:
    """The root attributes of a feature file, or none if it is missing or damaged."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            return dict(file.attrs)
    except OSError:
        return {}
