"""The aggregators. Each module here defines one, and is found by its `name`."""

import importlib
import pkgutil

from pydantic import ValidationError

from histomark.errors import InputError
from histomark.mil.aggregator import Aggregator
from histomark.mil.plugins import find_own, installed
from histomark.recipes.settings import AggregatorSettings, Section, settings_error

AGGREGATORS: dict[str, type[Aggregator]] = {
    value.name: value
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for value in vars(importlib.import_module(module.name)).values()
    if isinstance(value, type) and issubclass(value, Aggregator) and "name" in vars(value)
}


def find_aggregator(settings: AggregatorSettings) -> tuple[type[Aggregator], Section]:
    """The class that the settings name, ours or the user's, and its validated options."""
    kind = AGGREGATORS.get(settings.name) or find_own(settings.name)
    if kind is None:
        known = {name for name, each in AGGREGATORS.items() if not each.retired}
        raise InputError(
            f"There is no aggregator '{settings.name}'. Choose from: "
            f"{', '.join(sorted(known | installed().names))}. For your own, install its package, "
            "or write package.module:Class."
        )
    try:
        return kind, kind.Options.model_validate(settings.model_extra)
    except ValidationError as error:
        raise settings_error(error, kind.Options, f"Aggregator '{settings.name}'") from None


def with_defaults(settings: AggregatorSettings) -> AggregatorSettings:
    """The settings with every option spelled out, so that a stored model never drifts."""
    return AggregatorSettings(name=settings.name, **find_aggregator(settings)[1].model_dump())
