"""Bags of tiles, and the feature files that they are read from."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from histomark.arrays import Ints
from histomark.encoders.feature_reader import FeatureRows, read_features
from histomark.encoders.features import FeatureSpec, stored_attributes
from histomark.errors import InputError, NoTiles, SlideError
from histomark.mil.aggregator import Batch
from histomark.runtime.memory import Turnover
from histomark.runtime.progress import log, track
from histomark.slides.sources import SlideSource, slide_digest

CACHE_BYTES = 1_000_000_000
BATCH_TILES = 8192
# Another pass costs about as much as this many more tiles in one.
MAX_PADDING = 256


@dataclass(frozen=True)
class Bag:
    """Tiles of one slide (N, ...), and their positions (N, 2) in tile widths where known."""

    tiles: Tensor
    positions: Tensor | None = None

    def __len__(self) -> int:
        return self.tiles.shape[0]

    def take(self, rows: Ints | None) -> "Bag":
        """The bag of these tiles, in this order. None means all."""
        if rows is None:
            return self
        index = torch.as_tensor(rows, dtype=torch.int64)
        return Bag(self.tiles[index], None if self.positions is None else self.positions[index])


class BagSource(Protocol):
    """The slides of a cohort, by number."""

    @property
    def sizes(self) -> Sequence[int]:
        """The number of tiles in each slide."""

    def read(self, slide: int, rows: Ints | None = None) -> Bag:
        """These tiles of a slide, or all of them."""


class FeatureBags:
    """Feature files as a `BagSource`. Memory is bounded: what does not fit is read again.

    Every file is checked once. `unusable` says why a file was left out, and the others are
    numbered in the order given. `moments` holds each slide's mean and variance (slides, 2, D).
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths: list[Path] = []
        self.sizes: list[int] = []
        self.unusable: dict[Path, str] = {}
        self.damaged = 0
        self.has_positions = True
        self._cache: dict[int, Bag] = {}
        self._on_disk: dict[int, tuple[FeatureRows, Tensor | None]] = {}
        self._turnover = Turnover()
        specs, moments, cached = [], [], 0
        for path in track(paths, "Reading features"):
            try:
                bag, spec = _load(path)
            except SlideError as error:
                log.warning("%s", error)
                self.unusable[path] = str(error)
                self.damaged += not isinstance(error, NoTiles)
                continue
            self._turnover.add(bag.tiles.nbytes)
            if cached + bag.tiles.nbytes <= CACHE_BYTES or spec.tool == "table":
                cached += bag.tiles.nbytes
                self._cache[len(self.paths)] = bag
            else:
                self._on_disk[len(self.paths)] = (
                    FeatureRows(path, (len(bag), spec.width)),
                    bag.positions,
                )
            self.paths.append(path)
            self.sizes.append(len(bag))
            self.has_positions &= bag.positions is not None
            specs.append(spec)
            mean = bag.tiles.mean(0)
            moments.append(torch.stack([mean, (bag.tiles - mean).square_().mean(0)]))
        if not specs:
            raise InputError(f"No feature file can be used. {next(iter(self.unusable.values()))}")
        self.spec = _common_spec(specs, self.paths)
        self.moments = torch.stack(moments)

    def read(self, slide: int, rows: Ints | None = None) -> Bag:
        """These tiles of a slide, or all of them."""
        if slide in self._cache:
            return self._cache[slide].take(rows)
        count = self.sizes[slide] if rows is None else len(rows)
        self._turnover.add(4 * count * self.spec.width)
        if rows is None:
            return _load(self.paths[slide])[0]
        features, positions = self._on_disk[slide]
        index = torch.as_tensor(rows, dtype=torch.int64)
        return Bag(
            torch.from_numpy(features[rows]), None if positions is None else positions[index]
        )


def content_digest(source: BagSource, slide: int) -> str:
    """A digest of a few of the slide's tiles, which stays the same when its file is renamed."""
    return _digest(source.read(slide, _telling_rows(source.sizes[slide])).tiles)


def feature_file_content(path: Path) -> tuple[str, int]:
    """A feature file's `content_digest` and number of tiles: none, if it cannot be read."""
    try:
        tiles = _load(path)[0].tiles
    except SlideError:
        return "", 0
    return _digest(tiles[_telling_rows(len(tiles))]), len(tiles)


def origin_digest(file: SlideSource | Path) -> str:
    """A digest of a slide's files, or of those that a feature file says it was made from."""
    if isinstance(file, Path):
        return str(stored_attributes(file).get("slide_digest", ""))
    return slide_digest(file)


def _telling_rows(tiles: int) -> Ints:
    return np.unique(np.linspace(0, tiles - 1, 4).astype(int))


def _digest(tiles: Tensor) -> str:
    return hashlib.sha256(tiles.numpy().tobytes()).hexdigest()[:16]


def collate(bags: Sequence[Bag], device: torch.device) -> Batch:
    """Pad bags of features to one length."""
    features = pad_sequence([bag.tiles for bag in bags], batch_first=True).to(device)
    sizes = torch.tensor([len(bag) for bag in bags], device=device)
    mask = torch.arange(features.shape[1], device=device) < sizes[:, None]
    known = [bag.positions for bag in bags if bag.positions is not None]
    positions = (
        pad_sequence(known, batch_first=True).to(device) if len(known) == len(bags) else None
    )
    return Batch(features, mask, positions)


def chunks(bags: Iterable[Bag], tiles: int = BATCH_TILES) -> Iterator[list[Bag]]:
    """Group bags, in order, so that a group of several is small and has little padding."""
    group: list[Bag] = []
    longest = real = 0
    for bag in bags:
        longest, real = max(longest, len(bag)), real + len(bag)
        padded = (len(group) + 1) * longest
        if group and (padded > tiles or padded - real > MAX_PADDING):
            yield group
            group, longest, real = [], len(bag), len(bag)
        group.append(bag)
    if group:
        yield group


def _load(path: Path) -> tuple[Bag, FeatureSpec]:
    found = read_features(path)
    positions = None if found.positions is None else torch.from_numpy(found.positions)
    return Bag(torch.from_numpy(found.features), positions), found.spec


def _common_spec(specs: list[FeatureSpec], paths: list[Path]) -> FeatureSpec:
    common = Counter(specs).most_common(1)[0][0]
    for spec, path in zip(specs, paths, strict=True):
        if differences := common.differences(spec):
            raise InputError(
                f"{path} was not made like {paths[specs.index(common)]} "
                f"({'; '.join(differences)}). Extract all slides with the same settings."
            )
    return common
