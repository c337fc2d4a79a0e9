"""The five sections of a recipe. An unknown key or an impossible value is an error."""

import re
from typing import Literal

from pydantic import ConfigDict, Field, field_validator

from histomark.recipes.section import Section
from histomark.recipes.tiles import TileSettings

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


class OptimiserSettings(Section):
    """How the weights are fitted."""

    name: Literal["adamw", "adam", "sgd"] = "adamw"
    learning_rate: float = Field(1e-3, gt=0)
    backbone_rate: float = Field(1.0, gt=0)
    weight_decay: float = Field(1e-2, ge=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    epochs: int = Field(30, ge=1)
    batch: int = Field(32, ge=1)
    decay_every: int = Field(0, ge=0)
    decay: float = Field(0.5, gt=0, le=1)
    patience: int = Field(5, ge=0)
    inner_folds: int = Field(5, ge=2)
    members: int = Field(1, ge=1)


class Recipe(Section):
    """A whole method, from tiles to fitted weights."""

    name: str
    description: str = ""
    tiles: TileSettings = TileSettings()
    encoder: EncoderSettings = EncoderSettings()
    bags: BagSettings = BagSettings()
    aggregator: AggregatorSettings = AggregatorSettings(name="linear")
    optimiser: OptimiserSettings = OptimiserSettings()
