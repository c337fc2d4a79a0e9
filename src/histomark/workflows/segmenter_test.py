"""`histomark segmenter test`: how well segmenters and the untrained route match annotators."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histomark.cohorts.slide_lists import resolve_slides
from histomark.cytology.stains import check_stain
from histomark.cytology.untrained import UntrainedFinder
from histomark.reports.segmenter import summary_line, write_test_report
from histomark.runtime.errors import InputError, some
from histomark.runtime.files import read_json, write_csv, write_json
from histomark.runtime.outputs import claim, clear
from histomark.runtime.paths import Paths, as_paths
from histomark.runtime.progress import log
from histomark.runtime.runner import SlideStatus, attempt, run_slides
from histomark.segmenters.agreement import pair_table, summarise
from histomark.segmenters.cascade import Cascade, cascade_revision, load_cascade
from histomark.segmenters.folder import describe, split_file
from histomark.segmenters.markup_files import MarkupReader
from histomark.segmenters.overlap import (
    Signatures,
    independent_groups,
    same_images,
    seen_patients,
    signature,
    stated_patients,
)
from histomark.segmenters.settings import check_task
from histomark.segmenters.staining import guess_stain
from histomark.segmenters.windows import windows_over
from histomark.slides.annotations import regions_folder
from histomark.slides.pixel_size import check_assumed
from histomark.slides.reader import open_slide
from histomark.slides.sources import SlideSource
from histomark.workflows.segmenter_fields import CompareSlide
from histomark.workflows.segmenter_inputs import check_tumour_options, class_list, nothing_marked
from histomark.workflows.tumour_test import evaluate_tumour

RESULTS = ("agreement.csv", "fields.csv", "metrics.json", "report.html", "figures")


def segmenter_test(
    slides: Paths,
    annotations: Paths,
    out: str | Path,
    *,
    segmenters: Paths = (),
    task: str | None = None,
    stain: str | None = None,
    outlines: str = "nuclei",
    classes: str | Iterable[str | int] = (),
    complete: bool = False,
    unlabelled: int | None = None,
    allow_seen: bool = False,
    assume_mpp: float | None = None,
    regions: str | Path | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Compare the cascade of `segmenters`, and the untrained route, with each annotator.

    `annotations` has one folder for each annotator. Slides that a segmenter was trained on are
    refused, unless `allow_seen`. Writes `metrics.json`, `agreement.csv`, `fields.csv`,
    `status.csv` and `report.html` to `out`, and returns the metrics.
    """
    out, folders = Path(out), as_paths(segmenters)
    task, given_stain = _task(task, folders), None if stain is None else check_stain(stain)
    check_assumed(assume_mpp)
    reader = MarkupReader(
        task, outlines, class_list(classes), complete, unlabelled, regions_folder(regions)
    )
    if task == "tumour":
        check_tumour_options(reader, allow_seen=allow_seen)
        reference, *others = as_paths(annotations)
        status = evaluate_tumour(
            folders[0],
            as_paths(slides),
            reference,
            out,
            annotators=others,
            tumour_classes=reader.classes,
            assume_mpp=assume_mpp,
            device=device,
            overwrite=overwrite,
        )
        return read_json(out / "metrics.json") | {"failed": int(sum(status["status"] == "failed"))}
    sources = resolve_slides(as_paths(slides))
    files = _annotators(reader, as_paths(annotations), sources)
    if bare := [source.name for source in sources if source.name not in files]:
        log.warning("Not annotated, so left out: %s", some(bare))
    sources = [source for source in sources if source.name in files]
    patients = stated_patients(as_paths(slides), sources)

    signatures, stains = _first_look(sources, files, reader, assume_mpp)
    finder = UntrainedFinder(given_stain or pd.Series(stains).mode()[0])
    cascade = load_cascade(folders, finder, device, any_stain=True)
    for folder in folders:
        if not split_file(folder).is_file():
            log.warning("No split.csv lies beside %s, so it may have seen these patients.", folder)
    seen = _seen_slides(cascade, folders, signatures, patients)
    if seen and not allow_seen:
        raise InputError(
            f"The segmenter was trained or validated on {some(seen)}, on copies of them or on "
            "their patients, so a test there would flatter it. Leave them out, or add --allow-seen."
        )

    settings = {
        "task": task,
        "stain": finder.stain,
        "segmenters": cascade_revision(folders),
        "annotations": [str(path.resolve()) for path in as_paths(annotations)],
        "slides": list(patients),
        "reading": [outlines, reader.classes, complete, unlabelled, regions, assume_mpp],
    }
    claim(out, "segmenter test", settings, results=RESULTS, overwrite=overwrite)
    compare = CompareSlide(
        out / "slides", files, reader, tuple(folders), finder, device, assume_mpp
    )
    status = run_slides(compare, sources, out, description="Testing")
    done = status.loc[status["status"] == "ok", "slide"].tolist()
    clear(out, RESULTS)
    if not done:
        raise InputError(f"No slide could be tested. {status['message'].iloc[0]}")

    records = {name: read_json(compare.record_path(name)) for name in done}
    groups = independent_groups(
        [patients[n] for n in done], np.stack([signatures[n] for n in done])
    )
    fields = pd.DataFrame(
        {"slide": name, "group": group, "seen": name in seen} | row
        for name, group in zip(done, groups, strict=True)
        for row in records[name]["fields"]
    )
    if not fields[["matched", "missed", "reference_area_um2"]].to_numpy().any():
        raise nothing_marked(task)
    metrics = {
        "task": task,
        "stain": finder.stain,
        "slides": len(done),
        "groups": len(set(groups)),
        "fields": len(fields[["slide", "field"]].drop_duplicates()),
        "failed": len(status) - len(done),
        "seen_in_training": [name for name in done if name in seen],
    } | summarise(task, fields)
    metrics["summary"] = summary_line(metrics)
    pairs = pair_table(task, fields)
    write_csv(out / "fields.csv", fields)
    write_csv(out / "agreement.csv", pairs.assign(includes_seen=fields["seen"].any()))
    write_json(out / "metrics.json", metrics)
    write_test_report(out, metrics, pairs, fields, records, status)
    return metrics


def _task(task: str | None, folders: Sequence[Path]) -> str:
    trained = [describe(folder)["task"] for folder in folders]
    if task is None and len(trained) > 1:
        raise InputError(f"Say which of {some(trained)} the annotations are for, with --task.")
    task = check_task(task or (trained[0] if trained else "cells"))
    if task == "tumour" and len(trained) != 1:
        raise InputError("--task tumour tests one tile classifier. Give it with --segmenter.")
    if trained and task not in trained:
        raise InputError(f"--task is {task}, and the segmenters are for {some(trained)}.")
    return task


def _annotators(
    reader: MarkupReader, folders: Sequence[Path], sources: Sequence[SlideSource]
) -> dict[str, dict[str, dict[str, Path]]]:
    if not folders or len({folder.resolve() for folder in folders}) < len(folders):
        raise InputError("Give one --annotations folder for each annotator, and none twice.")
    files: dict[str, dict[str, dict[str, Path]]] = {}
    for number, folder in enumerate(folders, start=1):
        for slide, own in reader.files(folder, sources).items():
            files.setdefault(slide, {})[f"{folder.resolve().name} ({number})"] = own
    return files


def _first_look(
    sources: Sequence[SlideSource],
    files: Mapping[str, Mapping[str, dict[str, Path]]],
    reader: MarkupReader,
    assume_mpp: float | None,
) -> tuple[dict[str, Signatures], Sequence[str]]:
    """The signature and the apparent stain of each slide that opens."""
    signatures, stains = {}, []

    def look(source: SlideSource) -> SlideStatus:
        with open_slide(source, assume_mpp=assume_mpp) as slide:
            signatures[source.name] = signature(slide)
            area = reader.read(next(iter(files[source.name].values())), slide).area
            stains.append(guess_stain(next(windows_over(area, slide, 1.0, 512)).read(slide)))
        return SlideStatus(source.name, "ok")

    statuses = [attempt(look, source) for source in sources]
    if not stains:
        raise InputError(f"No slide could be tested. {statuses[0].message}")
    return signatures, stains


def _seen_slides(
    cascade: Cascade,
    folders: Sequence[Path],
    signatures: Mapping[str, Signatures],
    patients: Mapping[str, str],
) -> list[str]:
    """The slides that a segmenter has seen. Patients are known while `split.csv` is beside it."""
    known = {name for folder in folders for name in seen_patients(folder, patients)}
    return [
        name
        for name, own in signatures.items()
        if name in known
        or any(same_images(own[None], s.seen).any() for s in cascade.segmenters.values())
    ]
