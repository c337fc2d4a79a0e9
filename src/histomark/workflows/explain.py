"""`explain`: show what a model looked at, and test that its prediction rests on it."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from histomark.encoders.backbone import Backbone, load_backbone
from histomark.encoders.spec import FeatureSpec
from histomark.explanations import faithfulness
from histomark.explanations.gallery import Gallery, top_tiles
from histomark.explanations.heatmap import view_of
from histomark.explanations.slide_map import representation, tsne
from histomark.reports.cohort_explanation import write_cohort_page
from histomark.reports.slide_explanation import Wording, write_slide_page
from histomark.runtime.errors import InputError
from histomark.runtime.files import atomic_path, write_csv
from histomark.runtime.outputs import claim, clear
from histomark.runtime.paths import Paths
from histomark.runtime.runner import SlideStatus
from histomark.runtime.spread import STALL_S, Spread
from histomark.slides.geojson import write_geojson
from histomark.slides.shapes import Annotation
from histomark.training.devices import pick_device
from histomark.workflows.explained_cohort import POOLED, ExplainedCohort
from histomark.workflows.explained_slides import Case, ExplainedSlide, Explainer
from histomark.workflows.slide_records import Made, SlideRecord

MAX_TOP, MAX_COPIES = 48, 100
FIGURES = [f"figures/{name}.{kind}" for name in ("faithfulness", "tsne") for kind in ("svg", "csv")]
COHORT_RESULTS = ("report.html", "slides.csv", "faithfulness.csv", *FIGURES)
RESULTS = (*COHORT_RESULTS, "status.csv", "records", "pages", "*.geojson", POOLED)
TILE_CLASSES = {True: ("Evidence for", (178, 24, 43)), False: ("Evidence against", (33, 102, 172))}


def explain(
    run: str | Path,
    slides: Paths,
    out: str | Path,
    *,
    target: str | None = None,
    for_class: str | None = None,
    top: int = 6,
    maps: int = 3,
    noisy_copies: int = 4,
    features: Paths | None = None,
    table: str | Path | None = None,
    where: Sequence[str] = (),
    slide_table: str | Path | None = None,
    patient_column: str | None = None,
    slide_column: str | None = None,
    weights: str | Path | None = None,
    tumour: str | Path | None = None,
    assume_mpp: float | None = None,
    regions: str | Path | None = None,
    device: str = "auto",
    workers: int = 0,
    scheduler: str | None = None,
    shard: str | None = None,
    stall_s: float = STALL_S,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write `out/<slide>.geojson`, a page for each slide and `report.html`. Returns `status.csv`.

    `top` tiles are shown each way, and the first `maps` of those get activation maps. A training
    patient is explained by the fold model that did not see them. A slide that is up to date is
    skipped. `workers`, `scheduler`, `shard` and `stall_s` are those of `runtime.spread.Spread`.
    """
    out, spread = Path(out), Spread(workers, scheduler, shard, stall_s, device)
    if not (1 <= top <= MAX_TOP and maps >= 0 and 1 <= noisy_copies <= MAX_COPIES):
        raise InputError(
            f"--top must be from 1 to {MAX_TOP}, --maps 0 or more, and --noisy-copies from 1 to "
            f"{MAX_COPIES}."
        )
    if regions is not None and Path(regions).resolve() == out.resolve():
        raise InputError(
            f"The tiles' GeoJSON would replace the regions in {out}. Choose another -o."
        )
    cohort = ExplainedCohort(
        run,
        slides,
        out,
        target=target,
        for_class=for_class,
        features=features,
        table=table,
        where=where,
        slide_table=slide_table,
        patient_column=patient_column,
        slide_column=slide_column,
        weights=weights,
        tumour=tumour,
        assume_mpp=assume_mpp,
        regions=regions,
        device=device,
        overwrite=overwrite,
    )
    has_slides = any(case.entry.source for case in cohort.cases)
    task = _Pages(cohort.explainer, out, top, maps if has_slides else 0, noisy_copies)

    def take_folder() -> None:
        claim(out, "explain", cohort.identity, results=RESULTS, overwrite=overwrite)
        clear(out, COHORT_RESULTS)
        earlier = {path.stem for path in out.glob("records/*.json")}
        for name in earlier - {case.name for case in cohort.cases}:
            _record(out, name).remove()

    summarise = partial(_summarise, cohort, _notes(cohort, has_slides, maps))
    return cohort.process(task, spread, take_folder, summarise)


def _record(out: Path, name: str) -> SlideRecord:
    files = {"page": out / "pages" / name, "geojson": out / f"{name}.geojson"}
    return SlideRecord(name, out / "records" / f"{name}.json", files)


@dataclass(frozen=True)
class _Pages:
    """Writes one slide's GeoJSON, and its folder of `pages/` whole."""

    explainer: Explainer
    out: Path
    top: int
    maps: int
    copies: int

    def load(self) -> None:
        """Load the networks, or say why they cannot be used."""
        self._gallery()
        self.explainer.load()

    def __call__(self, case: Case) -> SlideStatus:
        record, options = _record(self.out, case.name), (self.top, self.maps, self.copies)

        def make() -> Made:
            slide = self.explainer(case)
            tiles, located = _tile_table(slide), slide.located
            with atomic_path(record.files["page"]) as folder:
                saved = self._write(folder, slide, tiles)
                write_geojson(record.files["geojson"], _annotations(tiles), located.origin)
            status = SlideStatus(case.name, "ok", len(tiles), located.mpp, " ".join(slide.notes))
            return Made(status, record.files, saved)

        return record.refresh(make, self.explainer.stamp(case), case.patient.truth, options)

    def _gallery(self) -> Gallery:
        explainer, model, frozen = self.explainer, self.explainer.model, None
        if self.maps and not model.reads_pixels and model.features.tool == "histomark":
            device = explainer.finder.task.device
            frozen = _frozen_encoder(model.features, explainer.file.weights, device)
        return Gallery(self.maps, self.copies, frozen)

    def _write(self, folder: Path, slide: ExplainedSlide, tiles: pd.DataFrame) -> dict[str, Any]:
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
        return {
            "facts": facts,
            "thumbnail": write_slide_page(folder, facts, words, view, tiles, top, changes, unit),
            "changes": changes.to_dict("records"),
            "representation": representation(slide.bags, slide.attention),
        }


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
    return backbone.requires_grad_(False).to(pick_device(device))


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
    saved = [_record(out, name).read() for name in status.loc[done, "slide"]]
    rows = [
        {key: each["facts"][key] for key in ("slide", "patient")} | change
        for each in saved
        for change in each["changes"]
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


def _slide_table(saved: list[dict[str, Any]], fine_tuned: bool) -> pd.DataFrame:
    if not saved:
        return pd.DataFrame(columns=["slide", "patient"])
    slides = pd.DataFrame([each["facts"] | {"thumbnail": each["thumbnail"]} for each in saved])
    slides["fold"] = slides["fold"].astype("Int64")
    models = [f"Fold {each['facts']['fold']}" for each in saved]
    slides["space"] = np.where(slides["fold"].isna(), "New patients", models) if fine_tuned else ""
    vectors = np.array([each["representation"] for each in saved])
    places = np.empty((len(saved), 2))
    for rows in slides.groupby("space").indices.values():
        places[rows] = tsne(vectors[rows])
    return slides.assign(tsne_x=places[:, 0], tsne_y=places[:, 1])
