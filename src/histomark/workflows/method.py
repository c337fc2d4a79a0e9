"""Check a recipe against the inputs that it is given, before any training."""

from histomark.encoders.spec import FeatureSpec
from histomark.encoders.table import find_row
from histomark.mil.aggregator import PooledAggregator
from histomark.mil.aggregators import find_aggregator
from histomark.mil.augmentation import check_augmentations
from histomark.mil.blend import parts_of
from histomark.recipes.settings import Recipe
from histomark.recipes.tiles import TileSettings
from histomark.runtime.errors import InputError
from histomark.runtime.progress import log
from histomark.training.loop import seeded
from histomark.workflows.inputs import Opened


def check_recipe(recipe: Recipe, *, from_pixels: bool, survival: bool) -> None:
    """Refuse settings that are wrong in themselves, or for this kind of input or target."""
    check_augmentations(recipe.bags.augment)
    if from_pixels and recipe.encoder.precision == "int8":
        raise InputError("An encoder cannot be fine-tuned in int8. Set encoder.finetune=false.")
    for part in parts_of(recipe.aggregator):
        kind, options = find_aggregator(part)
        with seeded(0):
            trial = kind(8, 2, options)  # finds a missing extra
        if from_pixels and isinstance(trial, PooledAggregator):
            raise InputError(
                f"The aggregator '{part.name}' is fitted to fixed features, so it cannot fine-tune "
                "an encoder. Set encoder.finetune=false, or choose a recipe such as abmil."
            )
        if survival and recipe.optimiser.batch == 1 and not isinstance(trial, PooledAggregator):
            raise InputError(
                "Survival is learned by comparing the patients of an update, so optimiser.batch=1 "
                "would learn nothing. Add --set optimiser.batch=32."
            )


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
