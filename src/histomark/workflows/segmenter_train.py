"""`histomark segmenter train`: fit one of the three U-Nets to annotated images."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histomark.cohorts.slide_lists import resolve_slides
from histomark.cytology.stains import Stain
from histomark.recipes.loading import Changes, parse_changes
from histomark.reports.segmenter import write_training_report
from histomark.runtime.errors import InputError, SlideError, some
from histomark.runtime.files import write_csv, write_json
from histomark.runtime.fingerprints import file_digest, fingerprint
from histomark.runtime.outputs import claim, clear
from histomark.runtime.paths import Paths, as_paths
from histomark.runtime.progress import log, progress, track
from histomark.segmenters.fitting import choose_threshold, fit_unet
from histomark.segmenters.markup_files import MarkupReader
from histomark.segmenters.overlap import (
    Signatures,
    independent_groups,
    signature,
    stated_patients,
    validation_slides,
)
from histomark.segmenters.patches import Example, save_examples
from histomark.segmenters.settings import CHANNELS, check_task, unet_settings
from histomark.segmenters.staining import guess_stain, taught_stain
from histomark.segmenters.unet import Segmenter, backbone_file, save_segmenter
from histomark.slides.annotations import regions_folder
from histomark.slides.pixel_size import check_assumed
from histomark.slides.reader import open_slide
from histomark.slides.sources import SlideSource
from histomark.training.devices import pick_device
from histomark.training.loop import Epoch
from histomark.workflows.segmenter_inputs import (
    check_tumour_options,
    class_list,
    nothing_marked,
    slide_key,
)
from histomark.workflows.tumour_train import train_tumour

RESULTS = ("model", "split.csv", "metrics.json", "report.html", "figures")


def segmenter_train(
    slides: Paths,
    annotations: Paths,
    out: str | Path,
    *,
    task: str,
    outlines: str = "nuclei",
    classes: str | Iterable[str | int] = (),
    complete: bool = False,
    unlabelled: int | None = None,
    encoder: str | None = None,
    epochs: int | None = None,
    tile_um: float | None = None,
    settings: Changes = (),
    weights: str | Path | None = None,
    assume_mpp: float | None = None,
    regions: str | Path | None = None,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Train a U-Net (`task` epithelium, cells or lymphocytes) or a tile classifier (tumour).

    `annotations` are folders of annotation files or masks, named after the slides. Writes
    `model/`, `split.csv`, `metrics.json` and `report.html` to `out`, and returns the metrics.
    An interrupted run goes on from its last epoch.
    """
    task, out = check_task(task), Path(out)
    reader = MarkupReader(
        task, outlines, class_list(classes), complete, unlabelled, regions_folder(regions)
    )
    if task == "tumour":
        check_tumour_options(reader, more_folders=len(as_paths(annotations)) != 1)
        status = train_tumour(
            as_paths(slides),
            as_paths(annotations)[0],
            out,
            encoder=encoder,
            weights=weights,
            tile_um=tile_um,
            epochs=epochs,
            tumour_classes=reader.classes,
            settings=settings,
            seed=seed,
            assume_mpp=assume_mpp,
            device=device,
            overwrite=overwrite,
        )
        return {"task": task, "failed": int((status["status"] == "failed").sum())}
    if tile_um is not None:
        raise InputError("--tile-um is for --task tumour. A U-Net takes --set patch_px=N.")
    named = {key: v for key, v in {"backbone": encoder, "epochs": epochs}.items() if v is not None}
    chosen, where = unet_settings(task, parse_changes(settings) | named), pick_device(device)
    check_assumed(assume_mpp)
    sources = resolve_slides(as_paths(slides))
    files = _annotation_files(reader, as_paths(annotations), sources)
    sources = [source for source in sources if source.name in files]
    patients = stated_patients(as_paths(slides), sources)
    backbone = backbone_file(chosen, None if weights is None else Path(weights))

    with tempfile.TemporaryDirectory(prefix="histomark-") as scratch:
        read = _read_slides(sources, files, reader, chosen.mpp, assume_mpp, Path(scratch))
        marked = np.array([slide.marked_px > 0 for slide in read])
        if not marked[:, 0].any():
            raise nothing_marked(task)
        seen = np.stack([slide.signature for slide in read])
        groups = independent_groups(list(patients.values()), seen)
        held = validation_slides(groups, marked, chosen.validation_share, seed)
        inputs = fingerprint([slide.key for slide in read], groups.tolist(), assume_mpp)
        record = {"task": task, "inputs": inputs, "seed": seed, "settings": chosen.model_dump()}
        record["weights"] = backbone and file_digest(backbone)
        checkpoint = out / f"checkpoint-{fingerprint(record)}.pt"
        claim(out, "segmenter train", record, results=RESULTS, overwrite=overwrite)

        training, validation = (
            [example for index in np.flatnonzero(side) for example in read[index].examples]
            for side in (~held, held)
        )
        log.info("Training on %d slides, and validating on %d.", (~held).sum(), held.sum())
        with progress("Training", chosen.epochs) as advance:
            network, history = fit_unet(
                task,
                training,
                validation,
                chosen,
                backbone=backbone,
                device=where,
                seed=seed,
                checkpoint=checkpoint,
                on_epoch=lambda _: advance(1),
            )
        taught = tuple(np.compress(marked.any(axis=0), CHANNELS[task]).tolist())
        threshold, score = choose_threshold(task, network, taught, validation, chosen.mpp)

    stain = taught_stain([slide.stain for slide in read])
    clear(out, RESULTS)
    save_segmenter(Segmenter(task, chosen, network, taught, threshold, stain, seen), out / "model")
    split = pd.DataFrame(
        {
            "slide": list(patients),
            "patient": list(patients.values()),
            "part": np.where(held, "validation", "training"),
            "annotated_mm2": [round(slide.annotated_mm2, 5) for slide in read],
            "centres": [slide.centres for slide in read],
        }
    )
    write_csv(out / "split.csv", split)
    metrics = _metrics(task, history, score, threshold) | {"taught": taught, "stain": stain}
    write_json(out / "metrics.json", metrics)
    write_training_report(out, metrics, split, pd.DataFrame(map(asdict, history)), record)
    clear(out, ["checkpoint-" + "[0-9a-f]" * 32 + ".pt"])
    return metrics


@dataclass(frozen=True)
class _AnnotatedSlide:
    key: str
    examples: list[Example]
    marked_px: np.ndarray
    annotated_mm2: float
    centres: int
    stain: Stain
    signature: Signatures


def _annotation_files(
    reader: MarkupReader, folders: Sequence[Path], sources: Sequence[SlideSource]
) -> dict[str, dict[str, Path]]:
    files: dict[str, dict[str, Path]] = {}
    for folder in folders:
        found = reader.files(folder, sources)
        if twice := found.keys() & files.keys():
            raise InputError(
                f"{some(sorted(twice))} is annotated in {folder} and in another folder. Training "
                "takes one annotation of each slide."
            )
        files |= found
    if bare := [source.name for source in sources if source.name not in files]:
        log.warning("Not annotated, so left out: %s", some(bare))
    return files


def _read_slides(
    sources: Sequence[SlideSource],
    files: dict[str, dict[str, Path]],
    reader: MarkupReader,
    mpp: float,
    assume_mpp: float | None,
    scratch: Path,
) -> list[_AnnotatedSlide]:
    """Read every slide before the long work, and name all that cannot be used at once."""
    read, problems = [], []
    for number, source in enumerate(track(sources, "Reading annotations")):
        try:
            with open_slide(source, assume_mpp=assume_mpp) as slide:
                markup = reader.read(files[source.name], slide)
                examples = [*save_examples(reader.task, markup, slide, mpp, scratch / str(number))]
                if not examples:
                    raise SlideError(f"The annotated area of {source.path} is under a pixel.")
                read.append(
                    _AnnotatedSlide(
                        slide_key(source, files[source.name].values(), reader),
                        examples,
                        np.sum([example.marked_px for example in examples], axis=0),
                        markup.area.area * (slide.mpp / 1000) ** 2,
                        int(markup.covers(markup.centres).sum()),
                        guess_stain(max(examples, key=lambda e: e.marked_px[0]).load()[0]),
                        signature(slide),
                    )
                )
        except SlideError as error:
            problems.append(str(error))
    if problems:
        more = f"\n{len(problems) - 5} more slides cannot be used." if len(problems) > 5 else ""
        raise InputError("\n".join(problems[:5]) + more)
    return read


def _metrics(task: str, history: Sequence[Epoch], score: float, threshold: float) -> dict[str, Any]:
    losses = np.array([epoch.validation_loss for epoch in history], dtype=float)
    return {
        "task": task,
        "measure": "Dice" if task == "epithelium" else "centre F1",
        "validation_score": score,
        "threshold": threshold,
        "epochs": len(history),
        "best_epoch": int(np.nanargmin(losses)) + 1,
    }
