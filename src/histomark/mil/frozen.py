"""The features of an encoder before it is fine-tuned. They are computed once, for all folds."""

import copy
from pathlib import Path

import numpy as np
import torch

from histomark.encoders.backbone import Backbone
from histomark.encoders.convolutions import speed_up_convolutions
from histomark.encoders.features import FeatureSpec, add_attributes, write_features
from histomark.errors import InputError
from histomark.mil.bags import FeatureBags
from histomark.mil.network import TILES_AT_ONCE
from histomark.mil.tile_bags import TileBags
from histomark.runtime.files import atomic_path
from histomark.runtime.progress import track

# Enough to fit an aggregator on. Fine-tuning and prediction use every tile.
MAX_TILES = 1024


@torch.no_grad()
def frozen_features(
    tiles: TileBags, backbone: Backbone, spec: FeatureSpec, device: torch.device, folder: Path
) -> FeatureBags:
    """Encode a sample of each slide's tiles into `folder`, unless they are there already."""
    paths = [folder / f"{slide}.h5" for slide in range(len(tiles.sizes))]
    backbone = copy.deepcopy(backbone).to(device).eval()
    speed_up_convolutions(backbone.network)
    for slide, path in track(list(enumerate(paths)), "Encoding tiles"):
        if path.exists():
            continue
        chosen = tiles.chosen[slide]
        rows = np.sort(np.random.default_rng(0).permutation(tiles.sizes[slide])[:MAX_TILES])
        batches = (
            (chosen.coords[part], backbone(tiles.read(slide, part).tiles.to(device)).cpu().numpy())
            for part in np.array_split(rows, -(-len(rows) // TILES_AT_ONCE))
        )
        with atomic_path(path) as partial:
            write_features(partial, batches, len(rows), spec)
            add_attributes(partial, {"tile_side_px": chosen.side})
    bags = FeatureBags(paths)
    if bags.unusable:
        raise InputError(f"Delete {folder}, and run again: {next(iter(bags.unusable.values()))}")
    return bags
