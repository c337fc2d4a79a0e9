"""The `dino` section of settings."""

from typing import Any, Literal

from pydantic import Field, model_validator

from histomark.recipes.settings import Section

SHAPE = frozenset({"width", "depth", "heads", "patch_px"})
"""The settings that describe a new network, and so mean nothing for a given one."""

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {"views": "photographs", "standardise": False, "koleo": 0},
    "cpu": {
        **{"width": 64, "depth": 3, "heads": 4, "patch_px": 8, "drop_path": 0},
        **{"input_px": 32, "local_px": 16, "local_views": 2, "prototypes": 256, "head_width": 128},
        **{"epochs": 10, "steps": 200, "batch": 32, "learning_rate": 1e-3},
        **{"teacher_momentum": 0.995, "final_weight_decay": 0.04},
    },
}


class DinoSettings(Section):
    """The network, its views of a tile, and the schedule. The defaults give ViT-S/16."""

    preset: Literal["gpu", "cpu", "paper"] = "gpu"
    """Other defaults: a network that a CPU trains in minutes, or DINO as it was published."""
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
    standardise: bool = True
    koleo: float = Field(0.1, ge=0)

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

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        return PRESETS.get(str(given.get("preset")), {}) | given
