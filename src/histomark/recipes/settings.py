"""The five sections of a recipe. An unknown key or an impossible value is an error."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from histomark.errors import InputError


class Section(BaseModel):
    """A frozen group of settings."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True
    )


def settings_error(error: ValidationError, model: type[BaseModel], where: str) -> InputError:
    """Say which settings of `model` are wrong, and what is allowed."""
    problems = []
    for problem in error.errors():
        key = ".".join(str(part) for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            section = model
            for part in problem["loc"][:-1]:
                section = section.model_fields[str(part)].annotation  # type: ignore[assignment]
            known = ", ".join(section.model_fields) or "none"
            problems.append(f"'{key}' is not a setting (there are: {known})")
        elif problem["type"] == "missing":
            problems.append(f"'{key}' must be given")
        else:
            problems.append(f"{key} = {problem['input']!r}: {problem['msg'].lower()}")
    return InputError(f"{where}: {'; '.join(problems)}.")


Density = Annotated[float, Field(ge=0, le=4)]
StainColours = tuple[tuple[Density, Density, Density], tuple[Density, Density, Density]]
"""Red, green and blue base-10 density of strong haematoxylin, then of strong eosin."""

# The usual reference of Macenko's method, as base-10 densities at the 99th percentile.
STANDARD_STAINS: StainColours = ((0.481, 0.616, 0.348), (0.097, 0.359, 0.250))


class TileSettings(Section):
    """Which squares of a slide become tiles, and in what colours.

    `stain_reference` is the stains' colours, or a slide to measure them on. `tumour` is the
    folder of a tumour classifier.
    """

    size_um: float = Field(128.0, ge=8, le=4096)
    overlap: float = Field(0.0, ge=0, le=0.9)
    min_tissue: float = Field(0.5, gt=0, le=1)
    fat: Literal["keep", "drop"] = "keep"
    icc: bool = False
    filter: Literal["none", "rgb-canny", "otsu"] = "none"
    min_edges: float = Field(0.02, ge=0, le=0.5)
    stain: Literal["none", "macenko", "vahadane"] = "none"
    stain_reference: StainColours | str = STANDARD_STAINS
    tumour: str | None = None
    tumour_threshold: float = Field(0.5, gt=0, lt=1)

    @field_validator("stain_reference", mode="before")
    @classmethod
    def _six_numbers(cls, value: object) -> object:
        if isinstance(value, str) and re.fullmatch(r"[\d\s.,()\[\]]+", value):
            numbers = re.findall(r"[\d.]+", value)
            return numbers[:3], numbers[3:]
        return value

    @field_validator("tumour", mode="before")
    @classmethod
    def _none(cls, value: object) -> object:
        return None if str(value).strip().lower() in ("", "none") else str(value)


Precision = Literal["auto", "float32", "bfloat16", "float16", "int8"]


class EncoderSettings(Section):
    """Which network turns a tile into features."""

    name: str | None = None
    weights: str | None = None
    pooling: Literal["cls", "mean", "cls+mean"] | None = None
    precision: Precision = "auto"
    finetune: bool = False
    input_px: int | None = Field(None, ge=16, le=2048)


class BagSettings(Section):
    """How the tiles of a slide are drawn into bags."""

    sampler: str = "random"
    size: int = Field(512, ge=1)
    draws: int = Field(1, ge=1)
    clusters: int = Field(50, ge=1)
    predict: Literal["whole", "sampled"] = "whole"
    augment: tuple[str, ...] = ()

    @field_validator("augment", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return re.findall(r"[\w-]+", value) if isinstance(value, str) else value


class AggregatorSettings(Section):
    """Which network pools a bag. That aggregator checks the other keys."""

    model_config = ConfigDict(extra="allow")

    name: str

    @field_validator("name", mode="before")
    @classmethod
    def _import_path(cls, value: object) -> object:
        return f"{value.__module__}:{value.__name__}" if isinstance(value, type) else value


class OptimiserSettings(Section):
    """How the weights are fitted.

    Batches shrink until an epoch has `min_updates`. An encoder that is fine-tuned stays frozen for
    up to `frozen_epochs`, and then learns for up to `epochs` at `backbone_rate` times the rate.
    """

    name: Literal["adamw", "adam", "sgd"] = "adamw"
    learning_rate: float = Field(1e-3, gt=0)
    backbone_rate: float = Field(1.0, gt=0)
    weight_decay: float = Field(1e-2, ge=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    epochs: int = Field(30, ge=1)
    frozen_epochs: int = Field(0, ge=0)
    batch: int = Field(32, ge=1)
    min_updates: int = Field(1, ge=1)
    decay_every: int = Field(0, ge=0)
    decay: float = Field(0.5, gt=0, le=1)
    patience: int = Field(5, ge=0)
    inner_folds: int = Field(5, ge=2)
    members: int = Field(1, ge=1)
    auxiliary_share: float = Field(0.75, gt=0, lt=1)


class Recipe(Section):
    """A whole method, from tiles to fitted weights."""

    name: str
    description: str = ""
    tiles: TileSettings = TileSettings()
    encoder: EncoderSettings = EncoderSettings()
    bags: BagSettings = BagSettings()
    aggregator: AggregatorSettings = AggregatorSettings(name="linear")
    optimiser: OptimiserSettings = OptimiserSettings()
