"""The U-Net, its settings, and the folder that stores it. The folder names no patient or slide."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, ValidationError, field_validator, model_validator
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from histomark.encoders.weights import download, weights_file
from histomark.errors import InputError
from histomark.options.declare import Changes, parse_changes
from histomark.recipes.settings import OptimiserSettings, Section, settings_error
from histomark.runtime.files import atomic_path
from histomark.segmenters.folder import (
    DESCRIPTION,
    SEEN,
    WEIGHTS,
    SegmenterRecord,
    segmenter_folder,
)
from histomark.training.compiler import compiler_deferred
from histomark.training.weights import write_weights

CHANNELS = {
    "epithelium": ("epithelium",),
    "cells": ("centre", "nucleus", "membrane", "cell"),
    "lymphocytes": ("centre",),
}
"""The maps that each task's network draws."""

PIXEL_SIZES = (0.25, 0.5, 1.0, 2.0)
"""Whole multiples of each other, so that the networks of a cascade share one pixel grid."""

_DEFAULTS = {"epithelium": {"mpp": 1.0}}


class UnetSettings(Section):
    """The network, its training patches, and Adam. The backbone and Adam are the paper's."""

    backbone: Literal["resnet18", "resnet34", "resnet50"] = "resnet50"
    pretrained: bool = True
    depth: int = Field(5, ge=3, le=5)
    mpp: float = 0.5
    patch_px: int = Field(256, ge=32, le=1024)
    augment: bool = True
    validation_share: float = Field(0.3, gt=0, lt=1)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    learning_rate: float = Field(1e-3, gt=0)
    beta1: float = Field(0.5, ge=0, lt=1)
    batch: int = Field(8, ge=2)
    steps: int = Field(200, ge=1)
    epochs: int = Field(60, ge=1)
    decay_every: int = Field(10, ge=0)
    patience: int = Field(15, ge=1)

    @field_validator("mpp")
    @classmethod
    def _on_the_grid(cls, mpp: float) -> float:
        if mpp not in PIXEL_SIZES:
            raise ValueError(f"use one of {', '.join(map(str, PIXEL_SIZES))}")
        return mpp

    @model_validator(mode="after")
    def _whole_strides(self) -> "UnetSettings":
        if self.patch_px % self.stride_px:
            raise InputError(f"patch_px = {self.patch_px} is not a multiple of {self.stride_px}.")
        return self

    @property
    def stride_px(self) -> int:
        """The network's pixels for each pixel of its coarsest stage."""
        return 2**self.depth

    @property
    def optimiser(self) -> OptimiserSettings:
        """These settings as the training loop takes them."""
        shared = self.model_dump(include={"learning_rate", "epochs", "decay_every", "patience"})
        return OptimiserSettings(name="adam", momentum=self.beta1, weight_decay=0.0, **shared)


def unet_settings(task: str, changes: Changes = ()) -> UnetSettings:
    """A task's defaults with the user's changes. A key may keep a recipe's `optimiser.` prefix."""
    given = {key.removeprefix("optimiser."): v for key, v in parse_changes(changes).items()}
    try:
        return UnetSettings.model_validate(_DEFAULTS.get(task, {}) | given)
    except ValidationError as error:
        raise settings_error(error, UnetSettings, "--set") from None


DECODER_WIDTHS = (256, 128, 64, 32, 16)
IMAGENET_MEAN, IMAGENET_SD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)

# A large tile takes gigabytes in a network, which has threads of its own anyway.
_one_tile = threading.Lock()


class Unet(nn.Module):
    """RGB bytes (n, height, width, 3) in, one map of logits for each of the task's channels out."""

    def __init__(self, task: str, settings: UnetSettings) -> None:
        with compiler_deferred():
            import segmentation_models_pytorch as smp

        super().__init__()
        self.channels, self.stride_px = CHANNELS[task], settings.stride_px
        self.net: Any = smp.Unet(
            settings.backbone,
            encoder_weights=None,
            encoder_depth=settings.depth,
            decoder_channels=DECODER_WIDTHS[-settings.depth :],
            classes=len(CHANNELS[task]),
        )
        for unused in range(settings.depth, 5):
            setattr(self.net.encoder, f"layer{unused}", nn.Identity())
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> Tensor:
        mean, sd = (torch.tensor(v, device=pixels.device) for v in (IMAGENET_MEAN, IMAGENET_SD))
        return self.net(((pixels - mean) / sd).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).float()

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next(self.parameters()).device

    @torch.no_grad()
    def logits(self, pixels: NDArray[np.uint8]) -> Tensor:
        """The maps (height, width, channels) of one picture of any size."""
        height, width = pixels.shape[:2]
        rest = ((0, -height % self.stride_px), (0, -width % self.stride_px), (0, 0))
        whole = torch.from_numpy(np.pad(pixels, rest, mode="symmetric")).to(self.device)
        return self(whole[None])[0, :height, :width]

    def posteriors(
        self, pixels: NDArray[np.uint8], names: Sequence[str]
    ) -> dict[str, NDArray[np.float32]]:
        """The named maps of one picture, as probabilities."""
        with _one_tile:
            maps = self.logits(pixels).sigmoid().permute(2, 0, 1).contiguous().cpu().numpy()
        return {name: maps[self.channels.index(name)] for name in names}

    def start_from(self, path: Path) -> None:
        """Give the encoder the weights of a ResNet in timm's or torchvision's layout."""
        try:
            if path.suffix == ".safetensors":
                stored = load_file(path)
            else:
                stored = torch.load(path, map_location="cpu", weights_only=True)
            stages = {name.split(".")[0] for name in self.net.encoder.state_dict()}
            self.net.encoder.load_state_dict(
                {name: value for name, value in stored.items() if name.split(".")[0] in stages}
            )
        except (OSError, RuntimeError, SafetensorError) as error:
            raise InputError(
                f"{path} does not hold this backbone's weights ({_cause(error)}). Name the right "
                "backbone with --set backbone=NAME."
            ) from None


def backbone_file(settings: UnetSettings, folder: Path | None) -> Path | None:
    """The pretrained encoder's weights, from a local folder or else from the hub."""
    if not settings.pretrained:
        if folder is not None:
            raise InputError(f"pretrained=false would ignore --weights {folder}. Drop one of them.")
        return None
    return weights_file(folder or download(f"timm/{settings.backbone}.a1_in1k"))


@dataclass(frozen=True)
class Segmenter:
    """A trained U-Net.

    `taught` names the maps that its annotations covered. A peak of the centre map is a cell from
    `threshold` up.
    """

    task: str
    settings: UnetSettings
    network: Unet
    taught: tuple[str, ...]
    threshold: float
    stain: str

    def predict(self, pixels: NDArray[np.uint8]) -> dict[str, NDArray[np.float32]]:
        """The posterior of each taught map, for RGB pixels at the working pixel size."""
        return self.network.posteriors(pixels, self.taught)


class _UnetRecord(SegmenterRecord):
    taught: tuple[str, ...]
    threshold: float
    settings: UnetSettings


def save_segmenter(segmenter: Segmenter, folder: Path) -> None:
    """Write `segmenter.json` and `weights.safetensors`."""
    stated = ("task", "stain", "taught", "threshold", "settings")
    with atomic_path(folder) as partial:
        _UnetRecord(**{key: getattr(segmenter, key) for key in stated}).save(partial / DESCRIPTION)
        write_weights(partial / WEIGHTS, segmenter.network.state_dict())


def load_segmenter(run: Path, device: torch.device) -> Segmenter:
    """Read the U-Net that `segmenter train` wrote."""
    folder, task = segmenter_folder(run), SegmenterRecord.of_run(run).task
    if task not in CHANNELS:
        raise InputError(
            f"{run} holds a '{task}' segmenter, which finds no cells. Give one that was "
            f"trained with --task {', '.join(CHANNELS)}."
        )
    stored = _UnetRecord.of_run(run)
    try:
        weights = load_file(folder / WEIGHTS)
        weights.pop(SEEN, None)
        network = Unet(task, stored.settings)
        network.load_state_dict(weights)
        network.to(device).eval()
        return Segmenter(
            task, stored.settings, network, stored.taught, stored.threshold, stored.stain
        )
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"The segmenter in {folder} is damaged ({_cause(error)}). Copy it again."
        ) from None


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
