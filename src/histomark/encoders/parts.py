"""Read a network from the files of timm or transformers.

Each library takes seconds to import, so that waits until a network needs it.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from histomark.encoders.ctranspath import load_ctranspath
from histomark.encoders.table import Colours, EncoderRow, Pooling, pretraining_record
from histomark.errors import InputError, missing_extra
from histomark.runtime.files import read_json
from histomark.training.compiler import compiler_deferred
from histomark.training.weights import Undrawn

# What comes after the features, or served only in training.
_HEADS = re.compile(r"(\w+\.)?(pooler|\w*classifier|decoder|embeddings\.mask_token)\b")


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


def timm_arguments(arguments: dict[str, Any], *, swiglu: bool) -> dict[str, Any]:
    """Arguments for timm, with the layers that a config.json cannot name."""
    from timm.layers import SwiGLUPacked

    layers = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    return arguments | (layers if swiglu else {})


def read_parts(source: Path, row: EncoderRow | None) -> Parts:
    """The network in a folder or a file. `row` is its row of the table, if it has one."""
    if row and row.loader == "ctranspath":
        return Parts(load_ctranspath(source), row.colours, row.input_px, "mean", 0, True)
    is_timm = row.loader == "timm" if row else "architecture" in read_json(source / "config.json")
    return (_from_timm if is_timm else _from_transformers)(source, row)


def _from_timm(folder: Path, row: EncoderRow | None) -> Parts:
    with compiler_deferred():
        import timm
        from timm.models.vgg import VGG

    record = pretraining_record(folder)
    swiglu = row.swiglu if row else record.get("swiglu", False)
    arguments = timm_arguments(row.arguments if row else {}, swiglu=swiglu)
    in_file = read_json(folder / "config.json")
    classes = in_file.get("num_classes", in_file.get("pretrained_cfg", {}).get("num_classes", 0))

    def load(classes: int) -> Any:
        # timm checks that every weight is there and is used only if the head is left as it is.
        head: dict[str, Any] = {"num_classes": classes}
        with Undrawn():
            return timm.create_model(
                f"local-dir:{folder.resolve()}",
                pretrained=True,
                pretrained_cfg_overlay=head,
                **arguments | head,
            )

    try:
        network = load(classes)
    except RuntimeError as error:
        try:
            network = load(0)  # a config.json may state a head that was not saved
        except RuntimeError:
            raise error from None
    if network.num_classes:
        network.reset_classifier(0)
    if issubclass(type(network), VGG):
        network.pre_logits = nn.Identity()  # the fully connected layers, 86% of the weights
    stated = network.pretrained_cfg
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
        raise missing_extra("This encoder", "transformers") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    loader, config = row.loader if row else "AutoModel", read_json(folder / "config.json")
    if config.get("model_type") == "dinov2" and config.get("num_register_tokens"):
        loader = "Dinov2WithRegistersModel"  # Hibou's own code adds registers to plain DINOv2
    network, loading = getattr(transformers, loader).from_pretrained(
        folder,
        trust_remote_code=False,
        output_loading_info=True,
        **(row.arguments if row else {}),
    )
    # transformers fills in missing weights at random, drops unknown ones, and goes on.
    if missing := [key for key in loading["missing_keys"] if not key.startswith("pooler.")]:
        raise ValueError(f"{len(missing)} weights are missing, such as {min(missing)}")
    if unused := [key for key in loading["unexpected_keys"] if not _HEADS.match(key)]:
        raise ValueError(f"{len(unused)} weights have no place in it, such as {min(unused)}")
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
