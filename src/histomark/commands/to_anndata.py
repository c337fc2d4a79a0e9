"""`to_anndata`: features or cells, as scanpy and squidpy take them."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histomark.encoders.feature_reader import find_feature_files, read_features
from histomark.encoders.feature_table import is_feature_table, read_feature_table, rows_of
from histomark.errors import InputError, NoTiles, missing_extra, some
from histomark.options.declare import Paths, as_paths
from histomark.runtime.progress import log

PLACES = ["x_um", "y_um"]

Slide = tuple[pd.DataFrame, pd.DataFrame]
"""The numbers of a slide's tiles or cells, and what else is known of each."""


def to_anndata(inputs: Paths) -> Any:
    """Gather tiles' features, or cells' measurements, in one AnnData. It needs the anndata extra.

    Parameters:
        inputs: Feature files, cell tables, the folders that `extract`, `cells` or `score` wrote, or
            a table of features.

    Returns:
        An AnnData with a row for each tile or cell, and its slide in `obs["slide"]`. Where all
        slides have coordinates, `obsm["spatial"]` has the centres, in `uns["spatial_unit"]`.

    Example:
        >>> tiles = histomark.to_anndata("features")
    """
    try:
        from anndata import AnnData
    except ImportError:
        raise missing_extra("AnnData", "anndata") from None
    paths = as_paths(inputs)
    cells = [table for path in paths for table in _cell_tables(path)]
    if cells and not all(map(_cell_tables, paths)):
        raise InputError("Give either cells or features. One AnnData cannot hold both.")
    slides, unit = _cells(cells) if cells else _tiles(paths)
    if not slides:
        raise InputError(f"There are no features or cells in {some(paths)}.")
    values = pd.concat([numbers for numbers, _ in slides.values()])
    obs = pd.concat(
        about.assign(slide=name).set_axis([f"{name}:{row}" for row in range(len(about))])
        for name, (_, about) in slides.items()
    )
    obs = obs.astype(dict.fromkeys(obs.select_dtypes(object), "category"))
    places = obs.reindex(columns=["x", "y"]).to_numpy(float)
    located = not np.isnan(places).any()
    return AnnData(
        values.to_numpy(np.float32),
        obs.drop(columns=["x", "y"], errors="ignore"),
        pd.DataFrame(index=values.columns.astype(str)),
        uns={"spatial_unit": unit} if located else {},
        obsm={"spatial": places} if located else {},
    )


def _cell_tables(path: Path) -> list[Path]:
    import pyarrow.parquet as pq

    if path.is_dir():
        found = sorted(
            (path / "cells" if (path / "cells").is_dir() else path).glob("[!.]*.parquet")
        )
    else:
        found = [path] if path.suffix == ".parquet" and path.is_file() else []
    return [file for file in found if set(PLACES) <= set(pq.read_schema(file).names)]


def _cells(paths: list[Path]) -> tuple[dict[str, Slide], str]:
    from histomark.cytology.table import read_cells

    slides = {}
    for name, path in _distinct([(path.stem, path) for path in paths]):
        table = read_cells(path).rename(columns=dict(zip(PLACES, "xy", strict=True)))
        table.attrs = {}
        measures = table.drop(columns=["x", "y"]).select_dtypes("floating")
        slides[name] = measures, table.drop(columns=measures.columns)
    return slides, "µm"


def _tiles(paths: list[Path]) -> tuple[dict[str, Slide], str]:
    """Other tools' files state no pixel size, so their places are in tile widths."""
    files = [file for path in paths if is_feature_table(path) for file in read_feature_table(path)]
    files += find_feature_files(path for path in paths if not is_feature_table(path))
    slides, first = {}, None
    for name, path in _distinct(files):
        try:
            found = read_features(path)
        except NoTiles as error:
            log.warning("%s", error)
            continue
        first = first or found.spec
        if differences := first.differences(found.spec):
            raise InputError(f"{path} was not made like the others ({'; '.join(differences)}).")
        about, rows = pd.DataFrame(index=range(len(found.features))), rows_of(path)
        if found.positions is not None:
            about[["x", "y"]] = (found.positions + 0.5) * (
                first.tiles.size_um if first.tiles else 1
            )
        slides[name] = pd.DataFrame(found.features, columns=rows.columns if rows else None), about
    return slides, "µm" if first and first.tiles else "tile widths"


def _distinct(files: list[tuple[str, Path]]) -> list[tuple[str, Path]]:
    names = pd.Index([name for name, _ in files])
    if names.has_duplicates:
        twice = names[names.duplicated()].unique()
        raise InputError(f"The slides {some(twice)} are there twice. Convert one folder at a time.")
    return files
