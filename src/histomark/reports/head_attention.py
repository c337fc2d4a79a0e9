"""The page that shows tiles beside the attention of each head."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histomark.reports.page import image_source, write_page


def write_report(
    out: Path, saved: dict[str, Path], status: pd.DataFrame, *, encoder: str, tile_um: float
) -> None:
    """Write `report.html` from each slide's saved tiles and attention."""
    write_page(
        out / "report.html",
        "head_attention.html",
        slides={name: _rows(path) for name, path in saved.items()},
        problems=status[status["status"] != "ok"].to_dict("records"),
        encoder=encoder,
        tile_um=tile_um,
    )


def _rows(path: Path) -> list[dict[str, Any]]:
    with np.load(path) as saved:
        tiles = zip(saved["centres"], saved["pixels"], saved["attention"], strict=True)
        return [
            {"centre": centre, "tile": image_source(pixels), "heads": [*map(_head, heads)]}
            for centre, pixels, heads in tiles
        ]


def _head(weights: Any) -> dict[str, Any]:
    import matplotlib as mpl

    peak = max(float(weights.max()), np.finfo(np.float32).tiny)
    colours = mpl.colormaps["viridis"](weights / peak, bytes=True)
    return {"image": image_source(np.asarray(colours)), "peak": peak * weights.size}
