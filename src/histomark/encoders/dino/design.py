"""The transformer that is pretrained: where it starts, and the folder that it ends in."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from histomark.encoders.backbone import Backbone, load_backbone
from histomark.encoders.dino.settings import SHAPE, DinoSettings
from histomark.encoders.parts import Parts, timm_arguments
from histomark.encoders.table import (
    FORMAT_VERSION,
    IMAGENET,
    Colours,
    Pooling,
    find_row,
    pretraining_record,
)
from histomark.encoders.weights import locate
from histomark.errors import InputError, some
from histomark.recipes.settings import EncoderSettings
from histomark.runtime.files import atomic_path, read_json, write_json
from histomark.training.compiler import compiler_deferred
from histomark.training.weights import write_weights

with compiler_deferred():
    import timm
    from timm.models.vision_transformer import VisionTransformer


@dataclass(frozen=True)
class Design:
    """What timm needs to build the network, and its first weights unless they are random."""

    architecture: str
    arguments: dict[str, Any]
    colours: Colours = IMAGENET
    pooling: Pooling = "cls"
    swiglu: bool = False
    saw_tcga: bool = False
    start_revision: str | None = None
    weights: dict[str, Tensor] = field(default_factory=dict, repr=False)

    def build(self, drop_path: float = 0.0) -> Backbone:
        """A backbone that takes views of any size."""
        arguments = timm_arguments(self.arguments, swiglu=self.swiglu)
        arguments |= {"num_classes": 0, "dynamic_img_size": True, "drop_path_rate": drop_path}
        network: Any = timm.create_model(self.architecture, **arguments)
        if self.weights:
            network.load_state_dict(self.weights)
        input_px, prefix = self.arguments["img_size"], network.num_prefix_tokens
        return Backbone("dino", "", Parts(network, self.colours, input_px, self.pooling, prefix))

    def save(self, backbone: Backbone, folder: Path, record: dict[str, Any]) -> None:
        """Write the backbone in timm's layout. The folder appears whole, or not at all."""
        side = backbone.input_px
        stated = {"input_size": (3, side, side), "crop_pct": 1.0, "num_classes": 0}
        facts = {"saw_tcga": self.saw_tcga, "pooling": self.pooling, "swiglu": self.swiglu}
        config = {
            "architecture": self.architecture,
            "num_classes": 0,
            "model_args": self.arguments,
            "pretrained_cfg": stated | {"mean": self.colours[0], "std": self.colours[1]},
            "histomark": {"format_version": FORMAT_VERSION} | facts | record,
        }
        with atomic_path(folder) as partial:
            write_json(partial / "config.json", config)
            write_weights(partial / "model.safetensors", backbone.network.state_dict())


def choose_design(settings: DinoSettings, start: str | None, weights: str | None) -> Design:
    """A new transformer of the settings' shape, or the encoder `start`."""
    if start is not None:
        return _existing(settings, start, weights)
    if weights is not None:
        raise InputError("--weights needs --start-from, with the name of that encoder.")
    if settings.width % settings.heads:
        raise InputError(
            f"dino.width = {settings.width} must be a multiple of dino.heads = {settings.heads}."
        )
    _check_views(settings, settings.patch_px)
    shape = {"embed_dim": settings.width, "depth": settings.depth, "num_heads": settings.heads}
    sizes = {"patch_size": settings.patch_px, "img_size": settings.input_px}
    return Design("vit_small_patch16_224", shape | sizes)


def _existing(settings: DinoSettings, start: str, weights: str | None) -> Design:
    if given := sorted(SHAPE & settings.model_fields_set):
        raise InputError(f"--start-from fixes the shape, so {some(given)} cannot be set.")
    row = find_row(start)
    refusal = InputError(
        f"Pretraining starts from a vision transformer in timm's layout, such as dino-vits16, "
        f"and '{start}' is not one."
    )
    if row and row.loader != "timm":
        raise refusal
    backbone = load_backbone(EncoderSettings(name=start, weights=weights))
    if type(backbone.network) is not VisionTransformer:
        raise refusal
    _check_views(settings, backbone.patch_px or 1)
    backbone.network.set_input_size(img_size=(settings.input_px, settings.input_px))
    folder = locate(start, row, weights)[1]
    config = read_json(folder / "config.json")
    arguments = config.get("model_args", {}) | (row.arguments if row else {})
    return Design(
        config["architecture"],
        arguments | {"img_size": settings.input_px},
        colours=backbone.colours,
        pooling=backbone.pooling,
        swiglu=row.swiglu if row else pretraining_record(folder).get("swiglu", False),
        saw_tcga=backbone.saw_tcga,
        start_revision=backbone.revision,
        weights=backbone.network.state_dict(),
    )


def _check_views(settings: DinoSettings, patch_px: int) -> None:
    for key in ("input_px", "local_px"):
        if (side := getattr(settings, key)) % patch_px:
            raise InputError(
                f"dino.{key} = {side} is not a whole number of {patch_px} px patches. "
                f"Try --set dino.{key}={patch_px * -(-side // patch_px)}."
            )
