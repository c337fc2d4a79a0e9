"""`segmenter train --task tumour`: fit the tumour-tile classifier to outlines."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histomark.mil.augmentation import augment, check_augmentations
from histomark.recipes.loading import Changes, load_recipe, parse_changes
from histomark.recipes.settings import Recipe
from histomark.runtime.errors import InputError, some
from histomark.runtime.files import write_csv
from histomark.runtime.fingerprints import fingerprint
from histomark.runtime.outputs import claim, clear
from histomark.runtime.paths import Paths
from histomark.segmenters.folder import SPLIT
from histomark.segmenters.staining import taught_stain
from histomark.segmenters.tumour import (
    new_classifier,
)
from histomark.segmenters.tumour_split import (
    validation_slides,
)
from histomark.segmenters.tumour_training import fit_classifier, tiles_stain
from histomark.tiling.selection import stored_settings
from histomark.tiling.tumour_survey import TumourSurvey
from histomark.training.devices import pick_device
from histomark.training.loop import seeded
from histomark.workflows.tumour_inputs import outline_folders, surveyed, tumour_cohort

DEFAULTS = {
    "tiles.size_um": 128,
    "tiles.min_tissue": 0.25,
    "encoder.name": "resnet34",
    "encoder.weights": None,
    "encoder.input_px": None,
    "bags.size": 512,
    "bags.augment": "flip turn brightness contrast saturation hue",
    "optimiser.learning_rate": 3e-4,
    "optimiser.epochs": 10,
    "optimiser.batch": 32,
    "optimiser.patience": 3,
}
_OTHER_SETTINGS = (
    *(f"tiles.{key}" for key in ("fat", "icc", "filter", "min_edges", "stain", "stain_reference")),
    *(f"optimiser.{key}" for key in ("name", "weight_decay", "momentum", "decay", "decay_every")),
)


def train_tumour(
    slides: Paths,
    annotations: str | Path,
    out: str | Path,
    *,
    encoder: str | Path | None = None,
    weights: str | Path | None = None,
    tile_um: float | None = None,
    epochs: int | None = None,
    tumour_classes: Sequence[str] = (),
    settings: Changes = (),
    seed: int = 0,
    assume_mpp: float | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> pd.DataFrame:
    """Train a classifier on the outlines in `annotations`, and return the rows of `status.csv`.

    A fifth of the patients choose the best epoch. An interrupted run goes on where it stopped.
    """
    options = {"encoder.name": encoder, "encoder.weights": weights}
    recipe = _recipe(settings, options | {"tiles.size_um": tile_um, "optimiser.epochs": epochs})
    out, (sources, patients) = Path(out), tumour_cohort(slides, assume_mpp)
    tiles = stored_settings(recipe.tiles)
    survey = TumourSurvey(
        out, tiles, None, outline_folders([annotations]), tuple(tumour_classes), assume_mpp
    )
    with seeded(seed):
        classifier = new_classifier(recipe.encoder, tiles)
    classifier.network.to(pick_device(device))
    run = recipe.model_dump(include={"tiles", "encoder", "bags", "optimiser"}) | {"seed": seed}
    run["tumour_classes"] = survey.tumour_classes
    run["slides"] = fingerprint([source.name for source in sources], patients)
    run["annotations"] = survey.outlines[0].resolve()
    results = ["model", SPLIT, "history.csv", "status.csv"]
    claim(out, "segmenter train", run, results=results, overwrite=overwrite)

    status, done = surveyed(survey, sources)
    labelled = {s.name: found for s in done if len((found := survey.labelled(s)).coords)}
    records = map(survey.record, labelled)
    split = pd.DataFrame(
        [(str(record["image"]), str(record["fingerprint"])) for record in records],
        pd.Index(labelled, name="slide"),
        ["image", "fingerprint"],
    ).assign(patient=[patients.get(name, "") for name in labelled])
    held = validation_slides(labelled, split, seed)
    checkpoint = out / f"checkpoint-{fingerprint(run, list(split['fingerprint']))}.pt"
    history = fit_classifier(
        classifier,
        [found for name, found in labelled.items() if name not in held],
        [labelled[name] for name in held],
        recipe.optimiser,
        tiles_per_slide=recipe.bags.size,
        augment=partial(augment, names=recipe.bags.augment),
        seed=seed,
        checkpoint=checkpoint,
    )
    split["part"] = np.where(split.index.isin(held), "validation", "training")
    write_csv(out / SPLIT, split[["patient", "part", "image"]].reset_index())
    losses = [{"epoch": number} | asdict(epoch) for number, epoch in enumerate(history, 1)]
    write_csv(out / "history.csv", pd.DataFrame(losses))
    stain = taught_stain([tiles_stain(found) for found in labelled.values()])
    replace(classifier, info=classifier.info.model_copy(update={"stain": stain})).save(
        out / "model"
    )
    clear(out, ["checkpoint-*.pt"])
    return status


def _recipe(settings: Changes, options: dict[str, Any]) -> Recipe:
    changes = parse_changes(settings)
    known = sorted([*DEFAULTS, *_OTHER_SETTINGS])
    if unknown := [key for key in changes if key not in known]:
        raise InputError(
            f"The tumour classifier has no setting {some(unknown)}. It has: {', '.join(known)}."
        )
    changes |= {key: str(value) for key, value in options.items() if value is not None}
    recipe = load_recipe("linear", DEFAULTS | changes)
    check_augmentations(recipe.bags.augment)
    if min(recipe.optimiser.batch, recipe.bags.size) < 4:
        raise InputError("optimiser.batch and bags.size must each be at least 4 tiles.")
    return recipe
