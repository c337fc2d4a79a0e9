"""`segmenter test` for the tumour-tile classifier: its calls against annotators' outlines."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histomark.reports.tumour import write_agreement
from histomark.runtime.errors import InputError, some
from histomark.runtime.files import write_json
from histomark.runtime.fingerprints import fingerprint
from histomark.runtime.outputs import claim, clear
from histomark.runtime.paths import Paths
from histomark.segmenters.tumour import (
    THRESHOLD,
    classifier_revision,
    load_classifier,
)
from histomark.segmenters.tumour_agreement import call_metrics, tile_auroc
from histomark.segmenters.tumour_split import (
    check_unseen,
)
from histomark.tiling.tumour_survey import TumourSurvey
from histomark.workflows.tumour_inputs import outline_folders, surveyed, tumour_cohort


def evaluate_tumour(
    segmenter: str | Path,
    slides: Paths,
    annotations: str | Path,
    out: str | Path,
    *,
    annotators: Sequence[str | Path] = (),
    tumour_classes: Sequence[str] = (),
    assume_mpp: float | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> pd.DataFrame:
    """Score the classifier, and each folder of `annotators`, against the outlines in `annotations`.

    Writes `metrics.json` and `report.html`, and returns the rows of `status.csv`.
    """
    folder, out, (sources, patients) = Path(segmenter), Path(out), tumour_cohort(slides, assume_mpp)
    tiles = load_classifier(folder, device).info.tiles
    outlines = outline_folders([annotations, *annotators])
    survey = TumourSurvey(out, tiles, folder, outlines, tuple(tumour_classes), assume_mpp, device)
    warnings = check_unseen(folder, "patient", patients)
    run = {
        "segmenter": classifier_revision(folder),
        "annotations": [outline.resolve() for outline in outlines],
        "tumour_classes": survey.tumour_classes,
        "slides": fingerprint([source.name for source in sources]),
    }
    results = ["metrics.json", "report.html", "figures/roc.*", "figures/confusion.*"]
    claim(out, "segmenter test", run, results=[*results, "status.csv"], overwrite=overwrite)
    clear(out, results)

    status, done = surveyed(survey, sources)
    records = {source.name: survey.record(source.name) for source in done}
    check_unseen(folder, "image", {name: str(record["image"]) for name, record in records.items()})
    if failed := list(status.loc[status["status"] == "failed", "slide"]):
        warnings.append(f"These slides failed, and are not counted: {some(failed)}.")
    if not patients:
        warnings.append("No table named the patients, so each slide counts as one.")
    _, owners = np.unique([patients.get(name, name) for name in records], return_inverse=True)
    patient = np.repeat(owners, [len(record["coords"]) for record in records.values()])
    table = np.hstack([np.vstack([r["probability"], r["shares"]]) for r in records.values()])
    judged = np.isfinite(table).all(axis=0)
    probability, patient = table[0, judged], patient[judged]
    truth, *others = table[1:, judged] >= 0.5
    if truth.all() or not truth.any():
        raise InputError(
            f"The outlines in {annotations} make {truth.sum()} of {len(truth)} tiles tumour. "
            "A test needs tiles of both kinds: check the outlines and --tumour-class."
        )

    def agreement(call: Any) -> dict[str, Any]:
        return {key: value.as_dict() for key, value in call_metrics(truth, call, patient).items()}

    names = [outline.resolve().name for outline in outlines[1:]]
    names = names if len(set(names)) == len(names) else [str(o) for o in outlines[1:]]
    call = probability >= THRESHOLD
    metrics = {"auroc": tile_auroc(truth, probability, patient).as_dict()} | agreement(call)
    metrics |= {
        "threshold": THRESHOLD,
        "confusion": np.bincount(2 * truth + call, minlength=4).reshape(2, 2).tolist(),
        "annotators": dict(zip(names, map(agreement, others), strict=True)),
        "tile_um": tiles.size_um,
        "tiles": len(truth),
        "slides": len(records),
        "patients": len(set(owners)),
        "warnings": warnings,
    }
    write_json(out / "metrics.json", metrics)
    write_agreement(out, truth, probability, metrics, status)
    return status
