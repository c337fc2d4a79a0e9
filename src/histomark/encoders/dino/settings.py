"""The `dino` section of settings."""

from typing import Literal

from pydantic import Field

from histomark.recipes.settings import Section

SHAPE = frozenset({"width", "depth", "heads", "patch_px"})
"""The settings that describe a new network, and so mean nothing for a given one."""


class DinoSettings(Section):
    """The network, its views of a tile, and the schedule. The defaults give ViT-S/16."""

    width: int = Field(384, ge=8, le=2048)
    depth: int = Field(12, ge=1, le=48)
    heads: int = Field(6, ge=1)
    patch_px: int = Field(16, ge=2)
    input_px: int = Field(224, ge=16, le=1024)
    local_px: int = Field(96, ge=8, le=1024)
    local_views: int = Field(8, ge=0, le=32)
    views: Literal["tissue", "photographs"] = "tissue"
    prototypes: int = Field(65536, ge=16, le=262144)
    head_width: int = Field(2048, ge=16, le=8192)
    drop_path: float = Field(0.1, ge=0, lt=1)

    epochs: int = Field(100, ge=1, le=100_000)
    steps: int = Field(1000, ge=1)
    """Updates in an epoch, which is the time from one checkpoint to the next."""
    batch: int = Field(128, ge=4)
    """Tiles in an update, over all processes."""
    learning_rate: float = Field(1e-4, gt=0)
    warm_up: float = Field(0.1, ge=0, lt=1)
    weight_decay: float = Field(0.04, ge=0)
    final_weight_decay: float = Field(0.4, ge=0)
    teacher_momentum: float = Field(0.996, ge=0, lt=1)
    teacher_temperature: float = Field(0.04, gt=0)
