"""Read feature files in place: ours, CLAM's, TRIDENT's, STAMP's and bare tensors."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from histomark.encoders.feature_table import rows_of
from histomark.encoders.features import FORMAT_VERSION, FeatureSpec
from histomark.encoders.local import shared_name
from histomark.errors import InputError, NoTiles, SlideError
from histomark.runtime.paths import without_folders

SUFFIXES = (".h5", ".pt")
MAX_VALUES = 1_000_000_000


@dataclass(frozen=True)
class SlideFeatures:
    """One slide's features (N, D), and where its tiles lie if the file says so.

    `coords` are top-left corners in level-0 pixels, and `side` is a tile's side in those.
    `positions` are the same corners in tile widths, which every tool's coordinates allow.
    """

    features: NDArray[np.float32]
    spec: FeatureSpec
    positions: NDArray[np.float32] | None = None
    coords: NDArray[np.int64] | None = None
    side: float | None = None


def find_feature_files(paths: Iterable[Path]) -> list[tuple[str, Path]]:
    """(slide, file) for each feature file among these files, or anywhere in these folders."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        below = [Path(top, n) for top, _, names in os.walk(path, followlinks=True) for n in names]
        for file in below or [path]:
            if file.suffix.lower() in SUFFIXES and not file.name.startswith("."):
                found.setdefault(file.resolve(), file)
    # CLAM writes each slide twice. Only its .h5 has the coordinates.
    with_coords = {file.stem for file in found.values() if file.parent.name == "h5_files"}
    return sorted(
        (file.stem, file)
        for file in found.values()
        if not (file.parent.name == "pt_files" and file.stem in with_coords)
    )


def read_features(path: Path) -> SlideFeatures:
    """Read a whole feature file, or raise a `SlideError` that says what is wrong with it."""
    if rows := rows_of(path):
        return SlideFeatures(rows.features, rows.spec)
    if path.suffix.lower() == ".pt":
        features = _as_rows(_read_tensor(path), path)
        return SlideFeatures(features, FeatureSpec(tool="unknown", width=features.shape[1]))
    try:
        with h5py.File(path, "r", locking=False) as file:
            return _read_hdf5(file, path)
    except OSError as error:
        raise SlideError(
            f"{path.name} is damaged, or is not an HDF5 file ({without_folders(str(error))})."
        ) from None


def _read_tensor(path: Path) -> NDArray[Any]:
    import torch

    try:
        tensor = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # torch has many errors for a file that is damaged or holds other objects
        tensor = None
    if not isinstance(tensor, torch.Tensor):
        raise SlideError(
            f"{path.name} is damaged or does not hold one plain tensor, and other pickled objects "
            "are never loaded. Use the tool's .h5 output."
        )
    return tensor.detach().float().numpy()


def _read_hdf5(file: h5py.File, path: Path) -> SlideFeatures:
    key = next((key for key in ("features", "feats") if key in file), None)
    if key is None:
        raise SlideError(
            f"{path.name} holds no features, only: {', '.join(file) or 'nothing'}. A file of tile "
            "coordinates comes before feature extraction; give the folder of features."
        )
    if file[key].size > MAX_VALUES:
        raise SlideError(f"{path.name} holds over {MAX_VALUES:,} values, the limit for one slide.")
    if file.attrs.get("format_version", 0) > FORMAT_VERSION:
        raise SlideError(f"{path.name} was written by a newer histomark. Upgrade to read it.")
    features = _as_rows(file[key][()], path)
    coords = file["coords"][()] if "coords" in file else None
    if coords is not None and coords.ndim == 3 and len(coords) == 1:
        coords = coords[0]  # saved as a batch of one slide, as the features then are
    if coords is not None and coords.shape != (len(features), 2):
        if len(features) > 1:
            raise SlideError(
                f"{path.name} has {len(features)} features but {len(coords)} coordinates."
            )
        coords = None  # one vector for the whole slide, beside the coordinates of its tiles
    width = features.shape[1]
    if key == "feats":
        return _from_stamp(file, features, coords)
    stated = dict(file["coords"].attrs) if "coords" in file else {}
    if "format_version" in file.attrs and "spec" in file.attrs:
        spec, side = FeatureSpec.model_validate_json(file.attrs["spec"]), file.attrs["tile_side_px"]
        spec = spec.model_copy(update={"encoder": spec.encoder and shared_name(spec.encoder)})
    elif "target_magnification" in stated:
        tiling = f"{stated['patch_size']} px at {float(stated['target_magnification']):g}x"
        # Older files name their encoder only in the folder.
        in_folder = re.fullmatch(r"(?:slide_)?features_(.+)", path.resolve().parent.name)
        encoder = _text(file[key].attrs.get("encoder")) or (in_folder and in_folder[1])
        spec = FeatureSpec(tool="trident", width=width, encoder=encoder, tiling=tiling)
        side = stated.get("patch_size_level0")
    else:
        spec, side = FeatureSpec(tool="unknown", width=width), None
    if coords is None:
        return SlideFeatures(features, spec)
    side = float(side or _smallest_step(coords))
    positions = (coords / side).astype(np.float32)
    return SlideFeatures(features, spec, positions, coords.astype(np.int64), side)


def _from_stamp(
    file: h5py.File, features: NDArray[np.float32], coords: NDArray[Any] | None
) -> SlideFeatures:
    stated = file.attrs
    if "augmented" in file:  # version 1 could append altered copies of the tiles
        original = ~file["augmented"][()].astype(bool)
        features, coords = features[original], None if coords is None else coords[original]
    in_microns = _text(stated.get("unit")) == "um"
    tile_um = stated.get("tile_size_um", stated.get("tile_size") if in_microns else None)
    encoder = _text(stated.get("extractor", stated.get("encoder")))
    spec = FeatureSpec(
        tool="stamp",
        width=features.shape[1],
        # Releases add their own version or code hash to the same encoder's name.
        encoder=encoder and re.sub(r"^STAMP-extract-[^_]*_|-[0-9a-f]{8}$", "", encoder),
        tiling=None if tile_um is None else f"{float(tile_um):g} µm",
    )
    if coords is None:
        return SlideFeatures(features, spec)
    positions = coords / float(tile_um or _smallest_step(coords))
    return SlideFeatures(features, spec, positions.astype(np.float32))


def _as_rows(values: NDArray[Any], path: Path) -> NDArray[np.float32]:
    if values.size == 0:
        raise NoTiles(f"{path.name} holds no tiles: no tissue was found on that slide.")
    if values.ndim == 0 or values.dtype.kind not in "fiu" or np.prod(values.shape[:-2]) > 1:
        raise SlideError(
            f"{path.name} holds {values.dtype} of shape {values.shape}, not (tiles, D)."
        )
    rows = values.reshape(-1, values.shape[-1]).astype(np.float32, copy=False)
    if not np.isfinite(rows).all():
        raise SlideError(
            f"{path.name} holds features that are not finite. Extract that slide again."
        )
    return rows


def _smallest_step(coords: NDArray[Any]) -> float:
    """The grid's pitch. Each piece of tissue may have its own grid, so look along rows."""
    steps = []
    for along in (0, 1):
        ordered = coords[np.lexsort((coords[:, along], coords[:, 1 - along]))]
        gaps = np.diff(ordered, axis=0)
        steps.append(gaps[(gaps[:, 1 - along] == 0) & (gaps[:, along] > 0), along])
    found = np.concatenate(steps)
    return float(found.min()) if len(found) else 1.0


def _text(value: Any) -> str | None:
    text = value.decode() if isinstance(value, bytes) else str(value)
    return None if text == "None" else text


@dataclass(frozen=True)
class _Layout:
    """Where each block of `block_rows` whole rows starts in the file, in bytes."""

    starts: NDArray[np.int64]
    block_rows: int
    dtype: np.dtype[np.generic]


class FeatureRows:
    """The rows of a file that `read_features` accepted with the shape (tiles, width).

    HDF5's own row selection takes longer than reading everything, so uncompressed rows are
    taken straight from a memory map. The map is dropped after each read, and so is its memory.
    """

    def __init__(self, path: Path, shape: tuple[int, int]) -> None:
        self.path, self.width = path, shape[1]
        self._is_tensor = path.suffix.lower() == ".pt"
        self._layout = None if self._is_tensor else _layout(path, shape)

    def __getitem__(self, rows: NDArray[np.integer]) -> NDArray[np.float32]:
        import torch

        if self._is_tensor and _is_zip(self.path):
            tensor = torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)
            return tensor.detach().reshape(-1, self.width)[rows.astype(np.int64)].float().numpy()
        if self._layout is None:
            return read_features(self.path).features[rows]
        layout = self._layout
        row_bytes = self.width * layout.dtype.itemsize
        blocks, within = np.divmod(rows.astype(np.int64), layout.block_rows)
        windows = np.lib.stride_tricks.sliding_window_view(
            np.memmap(self.path, mode="r"), row_bytes
        )
        found = windows[layout.starts[blocks] + within * row_bytes]
        return found.view(layout.dtype).astype(np.float32, copy=False)


def _is_zip(path: Path) -> bool:
    """torch's older format cannot be mapped."""
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _layout(path: Path, shape: tuple[int, int]) -> _Layout | None:
    with h5py.File(path, "r", locking=False) as file:
        dataset = file["features" if "features" in file else "feats"]
        is_plain = not dataset.id.get_create_plist().get_nfilters() and not file.userblock_size
        if dataset.shape not in (shape, (1, *shape)) or not is_plain or dataset.file != file:
            return None
        if dataset.chunks is None:
            start = dataset.id.get_offset()
            return start and _Layout(np.array([start]), shape[0], dataset.dtype)
        block_rows, block_width = dataset.chunks[-2:]
        found: list[tuple[int, int]] = []
        dataset.id.chunk_iter(
            lambda chunk: found.append((chunk.chunk_offset[-2], chunk.byte_offset))
        )
        if block_width != shape[1] or len(found) != -(-shape[0] // block_rows):
            return None
        return _Layout(np.array(sorted(found))[:, 1], block_rows, dataset.dtype)
