"""Build the network that turns a tile's pixels into one feature vector."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models.vgg import VGG
from torch import Tensor, nn

from histomark.encoders.ctranspath import ctranspath_file, load_ctranspath
from histomark.encoders.table import Colours, EncoderRow, Pooling, find_row, pretraining_record
from histomark.encoders.weights import locate, weights_file
from histomark.recipes.settings import EncoderSettings
from histomark.runtime.errors import InputError
from histomark.runtime.files import read_json
from histomark.runtime.fingerprints import file_digest


@dataclass(frozen=True)
class Parts:
    """A network, and how to feed it and read it."""

    network: nn.Module
    colours: Colours
    input_px: int
    pooling: Pooling
    prefix_tokens: int
    channels_last: bool = False
    saw_tcga: bool = False


class Backbone(nn.Module):
    """Maps uint8 RGB tiles (n, height, width, 3) to float32 features (n, D).

    `revision` is the SHA-256 of the weights, the same for a hub model and its offline copy.
    `saw_tcga` is true where TCGA slides are known to have been part of its pretraining.
    `quantised` is true once its linear layers multiply in int8.
    """

    mean: Tensor
    deviation: Tensor
    quantised = False

    def __init__(self, name: str, revision: str, parts: Parts) -> None:
        super().__init__()
        self.name, self.revision, self.saw_tcga = name, revision, parts.saw_tcga
        self.network: Any = parts.network
        self.colours, self.input_px, self.pooling = parts.colours, parts.input_px, parts.pooling
        self.prefix_tokens, self.channels_last = parts.prefix_tokens, parts.channels_last
        for buffer, values in zip(("mean", "deviation"), parts.colours, strict=True):
            self.register_buffer(buffer, 255 * torch.tensor(values), persistent=False)

    @property
    def width(self) -> int:
        """The number of features of a tile."""
        network = self.network
        is_timm = hasattr(network, "forward_features")
        channels = network.num_features if is_timm else network.config.hidden_size
        return channels * len(self.pooling.split("+"))

    @property
    def patch_px(self) -> int | None:
        """The side of a transformer's patches."""
        if hasattr(self.network, "forward_features"):
            side = getattr(getattr(self.network, "patch_embed", None), "patch_size", None)
        else:
            side = self.network.config.patch_size
        return side[0] if isinstance(side, tuple | list) else side

    def normalise(self, tiles: Tensor) -> Tensor:
        """The network's input (n, 3, height, width)."""
        return ((tiles.float() - self.mean) / self.deviation).permute(0, 3, 1, 2)

    def tokens(self, tiles: Tensor) -> Tensor:
        """The last layer (n, tokens, C): the prefix tokens, then the patches row by row."""
        if not hasattr(self.network, "forward_features"):
            return self.run_transformers(tiles).last_hidden_state
        layer = self.network.forward_features(self.normalise(tiles))
        if layer.ndim == 3:
            return layer
        return layer.flatten(1, 2) if self.channels_last else layer.flatten(2).transpose(1, 2)

    def run_transformers(self, tiles: Tensor, **options: bool) -> Any:
        """The whole output of a network from the transformers library."""
        if self.network.config.model_type == "vit":  # DINOv2 fits its positions unasked
            options["interpolate_pos_encoding"] = True
        return self.network(pixel_values=self.normalise(tiles), **options)

    def pool(self, tokens: Tensor) -> Tensor:
        """One vector for each tile."""
        parts = [tokens[:, 0].float()] if "cls" in self.pooling else []
        if "mean" in self.pooling:
            parts.append(tokens[:, self.prefix_tokens :].mean(1, dtype=torch.float32))
        return torch.cat(parts, dim=1)

    def forward(self, tiles: Tensor) -> Tensor:
        return self.pool(self.tokens(tiles))


def load_backbone(settings: EncoderSettings) -> Backbone:
    """Load an encoder by its name in the table, its hub id or its folder, in float32 on the CPU."""
    if settings.name is None:
        raise InputError("Choose an encoder with --encoder. `histomark encoders` lists them.")
    row = find_row(settings.name)
    if row and row.loader == "ctranspath":
        name, source = row.name, ctranspath_file(settings.weights)
        weights = source
    else:
        name, source = locate(settings.name, row, settings.weights)
        weights = weights_file(source)
    try:
        parts = _read(source, row)
    except InputError:
        raise
    except Exception as error:  # each library has its own errors for a wrong or damaged file
        raise InputError(
            f"{source} does not hold the weights of '{name}', or they are damaged: {_brief(error)}"
        ) from None
    if row:
        parts = replace(parts, colours=row.colours, input_px=row.input_px, pooling=row.pooling)
        parts = replace(parts, saw_tcga=row.saw_tcga)
    parts = replace(parts, pooling=settings.pooling or parts.pooling)
    if "cls" in parts.pooling and not parts.prefix_tokens:
        raise InputError(f"'{name}' has no class token, so encoder.pooling must be mean.")
    backbone = Backbone(name, file_digest(weights), parts).eval()
    if settings.input_px and settings.input_px != backbone.input_px:
        _resize(backbone, settings.input_px)
    return backbone


def timm_arguments(arguments: dict[str, Any], *, swiglu: bool) -> dict[str, Any]:
    """Arguments for timm, with the layers that a config.json cannot name."""
    layers = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU}
    return arguments | (layers if swiglu else {})


def _read(source: Path, row: EncoderRow | None) -> Parts:
    if row and row.loader == "ctranspath":
        return Parts(load_ctranspath(source), row.colours, row.input_px, "mean", 0, True)
    is_timm = row.loader == "timm" if row else "architecture" in read_json(source / "config.json")
    return (_from_timm if is_timm else _from_transformers)(source, row)


def _resize(backbone: Backbone, input_px: int) -> None:
    """Let the backbone take tiles of another size. A transformer's positions are interpolated."""
    network, refusal = backbone.network, f"'{backbone.name}' cannot take tiles of {input_px} px"
    patch = backbone.patch_px
    if patch and input_px % patch:
        raise InputError(f"{refusal}. Set encoder.input_px to a multiple of {patch}.")
    try:
        if hasattr(network, "set_input_size"):
            network.set_input_size(img_size=(input_px, input_px))
        with torch.no_grad():
            backbone.eval()(torch.zeros(1, input_px, input_px, 3, dtype=torch.uint8))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(f"{refusal} ({_brief(error)}). Change encoder.input_px.") from None
    backbone.input_px = input_px


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def _from_timm(folder: Path, row: EncoderRow | None) -> Parts:
    record = pretraining_record(folder)
    swiglu = row.swiglu if row else record.get("swiglu", False)
    arguments = timm_arguments(row.arguments if row else {}, swiglu=swiglu)
    network: Any = timm.create_model(
        f"local-dir:{folder.resolve()}", pretrained=True, num_classes=0, **arguments
    )
    if issubclass(type(network), VGG):
        network.pre_logits = nn.Identity()  # the fully connected layers, 86% of the weights
    stated = network.pretrained_cfg
    in_file = read_json(folder / "config.json")
    if row is None and not {"mean", "std"} <= set(in_file.get("pretrained_cfg", in_file)):
        raise InputError(f"{folder}/config.json must state the mean and std of the input colours.")
    has_class_token = getattr(network, "cls_token", None) is not None
    pools_class_token = has_class_token and getattr(network, "global_pool", "") != "avg"
    return Parts(
        network,
        colours=(tuple(stated["mean"]), tuple(stated["std"])),
        input_px=stated["input_size"][-1],
        pooling=record.get("pooling", "cls" if pools_class_token else "mean"),
        prefix_tokens=getattr(network, "num_prefix_tokens", int(has_class_token)),
        channels_last=getattr(network, "output_fmt", "") == "NHWC",
        saw_tcga=record.get("saw_tcga", False),
    )


def _from_transformers(folder: Path, row: EncoderRow | None) -> Parts:
    try:
        import transformers
    except ImportError:
        raise InputError(
            "This encoder needs transformers. In histomark's folder, run: "
            'pip install ".[transformers]"'
        ) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    network, loading = getattr(transformers, row.loader if row else "AutoModel").from_pretrained(
        folder,
        trust_remote_code=False,
        output_loading_info=True,
        **(row.arguments if row else {}),
    )
    # transformers fills in missing weights at random and goes on.
    if missing := [key for key in loading["missing_keys"] if not key.startswith("pooler.")]:
        raise ValueError(f"{len(missing)} weights are missing, such as {min(missing)}")
    if not hasattr(getattr(network, "embeddings", None), "cls_token"):
        raise InputError(
            f"{folder} holds no vision transformer with a class token. Use timm's copy."
        )
    if row:
        colours = row.colours
    else:
        stated = read_json(folder / "preprocessor_config.json")
        colours = tuple(stated["image_mean"]), tuple(stated["image_std"])
    registers = getattr(network.config, "num_register_tokens", 0)
    # DINOv2 models state 518 px, and resize their position table to the usual 224.
    input_px = 224 if "dino" in network.config.model_type else network.config.image_size
    return Parts(network.float(), colours, input_px, "cls", prefix_tokens=1 + registers)
