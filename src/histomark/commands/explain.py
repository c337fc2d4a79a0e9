"""`explain`: show what a model looked at, and test that its prediction rests on it."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
import torch

from histomark.encoders.backbone import Backbone, load_backbone
from histomark.encoders.convolutions import speed_up_convolutions
from histomark.encoders.features import FeatureSpec
from histomark.errors import InputError
from histomark.explanations import evidence as faithfulness
from histomark.explanations.cohort import Case, ExplainedCohort, ExplainedSlide, Explainer
from histomark.explanations.evidence import representation, tsne
from histomark.explanations.gallery import Gallery, top_tiles
from histomark.explanations.heatmap import view_of
from histomark.options.declare import command
from histomark.options.explanations import Explain
from histomark.reports.explanations import Wording, write_cohort_page, write_slide_page
from histomark.runtime.files import atomic_path, write_csv
from histomark.runtime.folder import RunFolder
from histomark.runtime.records import Record
from histomark.runtime.tasks import SlideStatus, SlideTask
from histomark.slides.geojson import write_geojson
from histomark.slides.shapes import Annotation
from histomark.training.devices import pick_device, pick_precision

TILE_CLASSES = {True: ("Evidence for", (178, 24, 43)), False: ("Evidence against", (33, 102, 172))}


@command(Explain)
def explain(o: Explain) -> pd.DataFrame:
    cohort = ExplainedCohort(o)
    has_slides = any(case.entry.source for case in cohort.cases)
    task = _Pages(cohort.explainer, o.out, o.top, o.maps if has_slides else 0, o.noisy_copies)
    writes = ["status.csv", "report.html", "slides.csv", "faithfulness.csv"]
    writes += ["{slide}.geojson", "records/{slide}.json", "pages/{slide}/**/*"]
    folder = RunFolder.of(o, cohort.identity, reads=cohort.reads, writes=writes)
    summarise = partial(_summarise, cohort, _notes(cohort, has_slides, o.maps))
    return cohort.process(task, task.load, folder, cohort.spread(o), summarise)


class _Explained(Record):
    """`records/<slide>.json`: what the cohort's page needs of a slide."""

    facts: dict[str, Any]
    thumbnail: str
    changes: list[dict[str, Any]]
    representation: list[float]


@dataclass(frozen=True)
class _Pages(SlideTask[Case]):
    """Writes one slide's GeoJSON, and its folder of `pages/` whole."""

    reports_effort = keeps_path = True

    explainer: Explainer
    out: Path
    top: int
    maps: int
    copies: int

    def load(self) -> None:
        """Load the networks, or say why they cannot be used."""
        self._gallery()
        self.explainer.load()

    def inputs(self, case: Case) -> object:
        return self.explainer.stamp(case), case.patient.truth, self.top, self.maps, self.copies

    def __call__(self, case: Case) -> SlideStatus:
        slide = self.explainer(case)
        tiles, located = _tile_table(slide), slide.located
        with atomic_path(self.out / "pages" / case.name) as folder:
            record = self._write(folder, slide, tiles)
        write_geojson(self.out / f"{case.name}.geojson", _annotations(tiles), located.origin)
        record.save(self.out / "records" / f"{case.name}.json")
        return SlideStatus(case.name, "ok", len(tiles), located.mpp, " ".join(slide.notes))

    def _gallery(self) -> Gallery:
        explainer, model, frozen = self.explainer, self.explainer.model, None
        if self.maps and not model.reads_pixels and model.features.tool == "histomark":
            device = explainer.finder.task.device
            frozen = _frozen_encoder(model.features, explainer.file.weights, device)
        return Gallery(self.maps, self.copies, frozen)

    def _write(self, folder: Path, slide: ExplainedSlide, tiles: pd.DataFrame) -> _Explained:
        chosen, model, has_picture = slide.located.tiles, slide.model, bool(slide.located.source)
        top = top_tiles(slide.evidence, chosen, self.top)
        with slide.open() if has_picture else nullcontext() as opened:
            view = view_of(opened, chosen.coords, chosen.side)
            if opened is not None:
                gallery = self._gallery()
                top = [gallery.picture(tile, opened, chosen, slide.margin) for tile in top]
        changes = faithfulness.removal_changes(
            slide.bags, slide.evidence, slide.margin.output, slide.patient.inputs
        )
        facts = {
            "slide": slide.name,
            "patient": slide.patient.name,
            "fold": slide.fold,
            "truth": slide.patient.truth,
            "explained_class": slide.explained_class,
            "score": slide.score,
            "slide_score": slide.slide_score,
            "margin": slide.evidence.mean(),
            "share_positive": (slide.evidence > 0).mean(),
            "tiles": len(tiles),
            "mpp": slide.located.mpp,
            "has_picture": has_picture,
            "notes": slide.notes,
        }
        words, unit = Wording.of(model.target, slide.explained_class), model.folds[0].scale
        return _Explained(
            facts=facts,
            thumbnail=write_slide_page(folder, facts, words, view, tiles, top, changes, unit),
            changes=changes.to_dict("records"),
            representation=representation(slide.bags, slide.attention).tolist(),
        )


def _tile_table(slide: ExplainedSlide) -> pd.DataFrame:
    """Each tile's level-0 box and values."""
    (x, y), side = slide.located.tiles.coords.T, slide.located.tiles.side
    values = {"evidence": slide.evidence, "own_score": slide.own_scores}
    if slide.attention is not None:
        values["attention"] = slide.attention
    return pd.DataFrame({"tile": np.arange(len(x)), "x": x, "y": y, "side": side} | values)


def _annotations(tiles: pd.DataFrame) -> Iterator[Annotation]:
    x, y, side = (tiles[column].to_numpy() for column in ("x", "y", "side"))
    values = tiles.drop(columns=["tile", "x", "y", "side"])
    values.columns = values.columns.str.replace("_", " ").str.capitalize()
    boxes = shapely.box(x, y, x + side, y + side)
    for box, measured in zip(boxes, values.to_dict("records"), strict=True):
        name, colour = TILE_CLASSES[measured["Evidence"] > 0]
        yield Annotation(box, name, "tile", colour=colour, measurements=measured)


@lru_cache(maxsize=1)
def _frozen_encoder(features: FeatureSpec, weights: str | Path | None, device: str) -> Backbone:
    """The encoder that made a model's features."""
    remedy = "Activation maps need the model's encoder. To do without them, add --maps 0."
    try:
        backbone = load_backbone(features.encoder_settings(str(weights) if weights else None))
    except InputError as error:
        raise InputError(f"{error} {remedy}") from None
    if backbone.revision != features.revision:
        raise InputError(f"These weights of '{backbone.name}' are not the model's. {remedy}")
    chosen = pick_device(device)
    if pick_precision(backbone.requires_grad_(False).to(chosen), chosen) == torch.float32:
        speed_up_convolutions(backbone.network)
    return backbone


def _notes(cohort: ExplainedCohort, has_slides: bool, maps: int) -> list[str]:
    model, notes = cohort.model, []
    if not cohort.record.exists:
        notes.append(
            "The model came without its run, so training patients could not be recognised, and "
            "all slides are explained by the ensemble."
        )
    if not has_slides:
        notes.append("Only features were given. Give the slides too, to see the tissue.")
    elif maps and model.features.tool != "histomark":
        notes.append("Another tool made these features, so there are no activation maps.")
    if model.inputs:
        notes.append(
            f"Scores also use {', '.join(model.inputs)}. The evidence is that of the image alone."
        )
    return notes


def _summarise(cohort: ExplainedCohort, notes: list[str], status: pd.DataFrame) -> None:
    """Write the cohort's tables and page from the slides' records."""
    out, model, done = cohort.out, cohort.model, status["status"] == "ok"
    saved = [
        _Explained.load(out / "records" / f"{name}.json") for name in status.loc[done, "slide"]
    ]
    rows = [
        {key: each.facts[key] for key in ("slide", "patient")} | change
        for each in saved
        for change in each.changes
    ]
    changes = pd.DataFrame(rows, columns=["slide", "patient", *faithfulness.COLUMNS])
    write_csv(out / "faithfulness.csv", changes)
    slides = _slide_table(saved, model.reads_pixels)
    shown = ["thumbnail", "has_picture", "notes", "mpp", "space"]
    write_csv(out / "slides.csv", slides.drop(columns=shown, errors="ignore"))

    left_out = cohort.cohort.left_out
    missing = status.loc[~done, ["slide", "message"]].to_numpy().tolist()
    missing += left_out.loc[left_out["slide"] != "", ["slide", "reason"]].to_numpy().tolist()
    classes = model.target.classes
    fixed = classes[cohort.output] if classes and cohort.output is not None else None
    write_cohort_page(
        out,
        Wording.of(model.target, fixed),
        slides,
        changes,
        has_classes=bool(classes),
        classes_vary=cohort.output is None,
        recipe=model.recipe.name,
        fine_tuned=model.reads_pixels,
        notes=notes,
        missing=missing,
    )


def _slide_table(saved: list[_Explained], fine_tuned: bool) -> pd.DataFrame:
    if not saved:
        return pd.DataFrame(columns=["slide", "patient"])
    slides = pd.DataFrame([each.facts | {"thumbnail": each.thumbnail} for each in saved])
    slides["fold"] = slides["fold"].astype("Int64")
    models = [f"Fold {each.facts['fold']}" for each in saved]
    slides["space"] = np.where(slides["fold"].isna(), "New patients", models) if fine_tuned else ""
    vectors = np.array([each.representation for each in saved])
    places = np.empty((len(saved), 2))
    for rows in slides.groupby("space").indices.values():
        places[rows] = tsne(vectors[rows])
    return slides.assign(tsne_x=places[:, 0], tsne_y=places[:, 1])
