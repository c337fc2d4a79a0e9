"""What `train` and `predict` read: feature files, slides to extract, or slides as pixels."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from histomark.cohorts.cohort import Cohort, read_cohort
from histomark.cohorts.slide_lists import resolve_slides
from histomark.cohorts.values import header_key
from histomark.encoders.backbone import Backbone
from histomark.encoders.feature_reader import find_feature_files
from histomark.encoders.feature_table import is_feature_table, read_feature_table, rows_of
from histomark.encoders.features import FeatureSpec
from histomark.encoders.table import find_row
from histomark.errors import InputError, SlideError, some
from histomark.mil.aggregator import PooledAggregator
from histomark.mil.aggregators import AGGREGATORS, find_aggregator
from histomark.mil.augmentation import check_augmentations
from histomark.mil.bags import FeatureBags, content_digest, origin_digest
from histomark.mil.columns import with_inputs
from histomark.mil.fitting import named_parts, parts_of
from histomark.mil.model import Model
from histomark.mil.network import Network
from histomark.mil.plugins import check_contract, import_named
from histomark.mil.tile_bags import TileBags
from histomark.options.declare import Paths, as_paths
from histomark.options.groups import Encodes, PatientsWithSlides
from histomark.recipes.settings import Recipe, TileSettings
from histomark.runtime.fingerprints import file_stamps, fingerprint
from histomark.runtime.paths import without_folders
from histomark.runtime.progress import log, track
from histomark.runtime.workers.pool import Spread
from histomark.slides.annotations import regions_digest, regions_folder
from histomark.slides.sources import SlideSource, find_slides
from histomark.tiling.extraction import Extraction, feature_spec, run_extraction
from histomark.training.loop import seeded

DESCRIBING_TILES = 256


@dataclass(frozen=True)
class Opened:
    """A cohort whose slides are, in order, those of `bags`. `failed` counts unreadable ones."""

    cohort: Cohort
    bags: FeatureBags | TileBags
    spec: FeatureSpec
    failed: int
    sources: Sequence[SlideSource] = ()
    """The slides, if they are read as pixels."""

    @property
    def patient_of(self) -> Tensor:
        """The number of each slide's patient."""
        return torch.from_numpy(
            self.cohort.patients.index.get_indexer(self.cohort.slides["patient"])
        )

    @cached_property
    def digests(self) -> list[str]:
        """A digest of each slide's content."""
        return [content_digest(self.bags, slide) for slide in range(len(self.bags.sizes))]

    @cached_property
    def slides(self) -> pd.DataFrame:
        """The rows of `slides.csv`."""
        by_path = {source.path: source for source in self.sources}
        return self.cohort.slides[["slide", "patient"]].assign(
            tiles=self.bags.sizes,
            digest=self.digests,
            path=[str(path.absolute()) for path in self.bags.paths],
            slide_digest=[origin_digest(by_path.get(path, path)) for path in self.bags.paths],
        )

    def refuse_identical_slides(self) -> None:
        """One slide under two patients could be on both sides of a fold."""
        slides = self.slides
        shared = slides[slides.groupby("digest")["patient"].transform("nunique") > 1]
        if len(shared):
            twins = shared[shared["digest"] == shared["digest"].iloc[0]]
            raise InputError(
                f"The slides {some(twins['slide'])} have the same content but belong to different "
                f"patients ({len(shared)} such slides in all). Give copies one patient, or add "
                "--allow-identical-slides."
            )

    @property
    def stamp(self) -> str:
        """A digest of the very tiles that were opened, for checkpoints to be kept under."""
        return fingerprint(_stamps(self.bags.paths), self.bags.sizes)

    @torch.no_grad()
    def mean_features(self, network: Network, slides: Iterable[int]) -> Tensor:
        """The mean feature of each of these slides. `network` encodes a sample of pixels."""
        if isinstance(self.bags, FeatureBags):
            return self.bags.moments[list(slides), 0]
        means = []
        for slide in track(list(slides), "Describing slides"):
            rows = np.random.default_rng(0).permutation(self.bags.sizes[slide])[:DESCRIBING_TILES]
            means.append(network.read(self.bags, slide, np.sort(rows)).tiles.mean(0))
        return torch.stack(means)


@dataclass(frozen=True)
class Inputs:
    """(name, path) of each input. `sources` has the slides, and is empty for feature files."""

    files: list[tuple[str, Path]]
    sources: dict[Path, SlideSource]
    tables: Sequence[Path] = ()
    """The tables of features, for whose rows `files` has a path each."""

    @classmethod
    def of_features(cls, inputs: Paths) -> "Inputs":
        """The feature files among files and folders."""
        if not (files := find_feature_files(as_paths(inputs))):
            raise InputError(
                f"There are no .h5 or .pt files in {some(as_paths(inputs))}. Give the folder that "
                "`histomark extract` wrote, or another tool's feature files."
            )
        return cls(files, {})

    @classmethod
    def of_features_or_tables(cls, inputs: Paths) -> "Inputs":
        """Feature files, or else the slides of tables of features."""
        paths = as_paths(inputs)
        if not all(map(is_feature_table, paths)):
            return cls.of_features(paths)
        files = [file for table in paths for file in read_feature_table(table)]
        if len(set(files)) < len(files):
            raise InputError("Some slides are in several tables of features. Join the tables.")
        return cls(files, {}, paths)

    def refuse_as_features(self, names: Iterable[str]) -> None:
        """A label among the features would be predicted from itself."""
        columns = {rows.columns for _, path in self.files if (rows := rows_of(path))}
        held = {header_key(name) for each in columns for name in each}
        if labels := [name for name in names if header_key(name) in held]:
            raise InputError(
                f"The table of features has the labels {some(labels)}, which the model would be "
                "given. Keep only the slides' names and their features in that table."
            )

    @classmethod
    def of_slides(cls, inputs: Paths) -> "Inputs":
        """The slides in files, folders and tables."""
        sources = resolve_slides(as_paths(inputs))
        return cls([(s.name, s.path) for s in sources], {s.path: s for s in sources})

    @classmethod
    def for_model(cls, inputs: Paths, model: Model, out: Path) -> "Inputs":
        """Tell slides from feature files. What an earlier run wrote in `out` is neither."""
        paths, own = as_paths(inputs), (out / "features").resolve()
        if model.features.tool == "table":
            if not all(map(is_feature_table, paths)):
                raise InputError("This model was trained on a table of features, so it needs one.")
            return cls.of_features_or_tables(paths)
        features = [f for f in find_feature_files(paths) if f[1].resolve().parent != own]
        if model.reads_pixels:
            try:
                return cls.of_slides(paths)
            except InputError as error:
                raise InputError(
                    f"{error} This model has its own encoder, so it needs slides."
                ) from None
        if model.features.tool != "histomark":
            if not features:
                raise InputError(
                    f"There are no .h5 or .pt files in {some(paths)}. This model was trained on "
                    "features that histomark did not extract, so it needs features made that way."
                )
            return cls(features, {})
        if not features:
            return cls.of_slides(paths)
        slides = []
        with suppress(InputError), _quietly():  # it would note each feature file as no slide
            slides = find_slides(paths)
        if slides:
            raise InputError(
                f"The inputs hold both slides ({slides[0].path}) and feature files "
                f"({features[0][1]}). Give one kind."
            )
        return cls(features, {})

    def open(
        self,
        cohort: Cohort,
        task: Extraction,
        backbone: Backbone | None,
        *,
        overwrite: bool,
        spread: Spread,
    ) -> Opened:
        """Read a matched cohort's inputs, and move those that give no tiles to its `left_out`.

        Slides are read as pixels for a `backbone` that is fine-tuned, and otherwise by `task`.
        """
        if not self.sources:
            return _open_features(cohort, 0)
        sources = self._sources_of(cohort)
        if backbone is not None:
            tiles = TileBags(
                sources,
                task.tiles,
                backbone.input_px,
                assume_mpp=task.assume_mpp,
                regions=task.regions,
                device=task.device,
                spread=spread,
            )
            spec = self.spec(task, backbone)
            return Opened(_without(cohort, tiles.unusable), tiles, spec, tiles.damaged, sources)
        if spread.workers:
            from histomark.encoders.inference import load_encoder

            load_encoder.cache_clear()  # each worker loads its own
        status = run_extraction(task, sources, spread, overwrite=overwrite)
        paths = [task.target(source.name) for source in sources]
        rows = zip(paths, status.itertuples(), strict=True)
        unusable = {path: row.message for path, row in rows if row.status != "ok"}
        cohort = _without(replace(cohort, slides=cohort.slides.assign(path=paths)), unusable)
        if cohort.slides.empty:
            raise InputError(f"No slide gave any tiles. {next(iter(unusable.values()))}")
        return _open_features(cohort, int((status["status"] == "failed").sum()))

    def identity(self, cohort: Cohort, task: Extraction) -> dict[str, Any]:
        """What a run's results owe to a matched cohort, and to the way its slides are read."""
        slides = cohort.slides
        identity: dict[str, Any] = {
            "cohort": fingerprint(cohort.patients.to_csv(), slides[["slide", "patient"]].to_csv()),
            "files": fingerprint(_stamps(slides["path"])),
        }
        if self.sources:
            sources = self._sources_of(cohort)
            identity |= {
                "mpp": fingerprint([source.mpp for source in sources]),
                "assume_mpp": task.assume_mpp,
                "regions": task.regions and _outlines_digest(task.regions, sources),
            }
        return identity

    def _sources_of(self, cohort: Cohort) -> list[SlideSource]:
        """The cohort's slides, with the pixel sizes that its table gives."""
        return [
            replace(self.sources[row.path], mpp=row.mpp) if row.mpp > 0 else self.sources[row.path]
            for row in cohort.slides.itertuples()
        ]

    @staticmethod
    def spec(task: Extraction, backbone: Backbone | None) -> FeatureSpec:
        """What the features of slides will mean. This loads the encoder, or says why it cannot."""
        if backbone is None:
            return task.spec()
        return feature_spec(backbone, task.tiles, task.regions is not None)


def extraction_for(model: Model, out: Path, o: Encodes) -> Extraction:
    """The task that reads slides as the model's own were read."""
    tiles = model.recipe.tiles
    if o.tumour is not None:
        tiles = tiles.model_copy(update={"tumour": str(o.tumour)})
    encoder = model.features.encoder_settings(str(o.weights) if o.weights else None)
    return Extraction(out, tiles, encoder, o.device, o.assume_mpp, regions_folder(o.regions))


def cohort_for(
    model: Model,
    o: PatientsWithSlides,
    table: Path | None,
    files: list[tuple[str, Path]],
    **columns: Any,
) -> Cohort:
    """The patients whom a model is applied to: those of the table, or else one for each file."""
    if table is not None:
        named = o.pick("slide_table", "join", "patient_column", "slide_column", "where")
        cohort = read_cohort(table, files=files, **named, **columns).match(files)
        return with_inputs(cohort, model.folds[0].clinical)
    if model.inputs:
        raise InputError(f"This model also needs {some(model.inputs)}. Give them with --table.")
    if o.given(PatientsWithSlides) or columns.get("columns") or columns.get("site_column"):
        raise InputError(
            "--where, --join, --slide-table and the options that name columns need --table."
        )
    return Cohort.from_files(files)


def check_features(needed: FeatureSpec, given: FeatureSpec, subject: str) -> None:
    """Refuse features that do not mean what the model's did. Keeping to regions is allowed."""
    if needed.regions and not given.regions:
        raise InputError(
            "This model was trained inside annotated regions, so its slides need --regions too."
        )
    if differences := needed.differences(given.model_copy(update={"regions": needed.regions})):
        raise InputError(
            f"{subject} would not mean what the model's features did ({'; '.join(differences)}). "
            "Use the encoder and settings of the training slides."
        )


@contextmanager
def _quietly() -> Iterator[None]:
    def only_warnings(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    log.addFilter(only_warnings)
    try:
        yield
    finally:
        log.removeFilter(only_warnings)


def _stamps(paths: Iterable[Path]) -> list[Any]:
    """The stamps of the files, and a digest of each slide that is rows of a table."""
    rows = {path: rows_of(path) for path in paths}
    digests = [hashlib.sha256(own.features.tobytes()).hexdigest() for own in rows.values() if own]
    return [*file_stamps(path for path, own in rows.items() if not own), *digests]


def _outlines_digest(regions: Path, sources: Sequence[SlideSource]) -> str:
    digests = {}
    for source in sources:
        with suppress(SlideError, OSError):  # that slide fails when it is read, with the reason
            digests[source.name] = regions_digest(regions, source.name)
    return fingerprint(digests)


def _open_features(cohort: Cohort, failed: int) -> Opened:
    bags = FeatureBags(list(cohort.slides["path"]))
    return Opened(_without(cohort, bags.unusable), bags, bags.spec, failed + bags.damaged)


def _without(cohort: Cohort, unusable: dict[Path, str]) -> Cohort:
    for slide, path in cohort.slides[["slide", "path"]].to_numpy():
        if path in unusable:
            cohort = cohort.drop_slides([slide], without_folders(unusable[path]))
    return cohort


def check_recipe(recipe: Recipe, *, from_pixels: bool, survival: bool) -> None:
    """Refuse settings that are wrong in themselves, or for this kind of input or target."""
    check_augmentations(recipe.bags.augment)
    import_named(part.name for part in named_parts(recipe.aggregator))
    if from_pixels and recipe.encoder.precision == "int8":
        raise InputError("An encoder cannot be fine-tuned in int8. Set encoder.finetune=false.")
    for part in parts_of(recipe.aggregator):
        kind, options = find_aggregator(part)
        if part.name in AGGREGATORS:
            with seeded(0):
                kind(8, 2, options)  # finds a missing extra
        if from_pixels and issubclass(kind, PooledAggregator):
            raise InputError(
                f"The aggregator '{part.name}' is fitted to fixed features, so it cannot fine-tune "
                "an encoder. Set encoder.finetune=false, or choose a recipe such as abmil."
            )
        if survival and recipe.optimiser.batch == 1 and not issubclass(kind, PooledAggregator):
            raise InputError(
                "Survival is learned by comparing the patients of an update, so optimiser.batch=1 "
                "would learn nothing. Add --set optimiser.batch=32."
            )


def check_own_aggregators(recipe: Recipe, width: int, outputs: int) -> None:
    """Try the user's own aggregators out, before any training."""
    for part in parts_of(recipe.aggregator):
        if part.name not in AGGREGATORS:
            kind, options = find_aggregator(part)
            check_contract(part.name, partial(kind, width, outputs, options), width, outputs)


def check_positions(recipe: Recipe, opened: Opened) -> None:
    """Refuse features without coordinates for an aggregator that needs them."""
    for part in parts_of(recipe.aggregator):
        kind, options = find_aggregator(part)
        if not opened.bags.has_positions and (instead := kind.needs_positions(options)):
            raise InputError(
                f"The aggregator '{part.name}' needs tile coordinates, and not all of these "
                f"feature files have them. Give files that do, or train with --set {instead}."
            )


def as_stored(recipe: Recipe, features: FeatureSpec) -> Recipe:
    """The recipe as it was really run, without the paths of slides, which can name a patient."""
    made = {"name": features.encoder, "weights": None, "precision": _precision(recipe, features)}
    encoder = recipe.encoder.model_copy(update=made)
    return recipe.model_copy(update={"tiles": features.tiles or TileSettings(), "encoder": encoder})


def departures(recipe: Recipe, features: FeatureSpec) -> list[str]:
    """Where stored features differ from what the recipe itself states."""
    tiles = features.tiles.model_dump() if features.tiles else {}
    made = {f"tiles.{key}": tiles.get(key) for key in TileSettings.model_fields}
    made |= {f"encoder.{key}": getattr(features, key) for key in ("pooling", "input_px")}
    made |= {"encoder.name": features.encoder, "encoder.finetune": False}
    made |= {"encoder.precision": _precision(recipe, features)}
    stated = {
        f"{section}.{key}": value
        for section in ("tiles", "encoder")
        for key, value in getattr(recipe, section).model_dump(exclude_unset=True).items()
    }
    if row := find_row(stated.get("encoder.name") or ""):
        stated["encoder.name"] = row.name
    differing = [
        f"{key} is {'not stated' if made[key] is None else made[key]} (recipe: {value})"
        for key, value in stated.items()
        if made.get(key, value) != value
    ]
    if not differing:
        return []
    note = f"The features differ from the recipe's: {'; '.join(differing)}."
    log.warning("%s", note)
    return [note]


def _precision(recipe: Recipe, features: FeatureSpec) -> str:
    """The recipe's precision, unless the features contradict it."""
    agree = features.int8 == (recipe.encoder.precision == "int8")
    return recipe.encoder.precision if agree else features.encoder_settings().precision
