"""histomark turns breast-cancer slides into biomarkers.

Each command is a function here, imported on first use so that starting up stays quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from histomark.errors import HistomarkError, InputError
from histomark.garbage import rare_collections

if TYPE_CHECKING:
    from histomark.commands.agreement import agreement
    from histomark.commands.apply import apply
    from histomark.commands.attention_maps import attention_maps
    from histomark.commands.cells import calibrate, cells, score
    from histomark.commands.cluster_map import cluster_map
    from histomark.commands.compare import compare
    from histomark.commands.cutpoint import cutpoint
    from histomark.commands.demo import demo
    from histomark.commands.evaluate import evaluate
    from histomark.commands.explain import explain
    from histomark.commands.extract import extract
    from histomark.commands.inspect import inspect
    from histomark.commands.labels import labels
    from histomark.commands.listings import list_encoders, list_recipes
    from histomark.commands.morphology import morphology
    from histomark.commands.panel import panel
    from histomark.commands.predict import predict
    from histomark.commands.pretrain import pretrain
    from histomark.commands.segmenter_propose import segmenter_propose
    from histomark.commands.segmenter_test import segmenter_test
    from histomark.commands.segmenter_train import segmenter_train
    from histomark.commands.to_anndata import to_anndata
    from histomark.commands.train import train
    from histomark.commands.tumour_map import tumour_map
    from histomark.commands.view import view

__all__ = [
    "HistomarkError",
    "InputError",
    "agreement",
    "apply",
    "attention_maps",
    "calibrate",
    "cells",
    "cluster_map",
    "compare",
    "cutpoint",
    "demo",
    "evaluate",
    "explain",
    "extract",
    "inspect",
    "labels",
    "list_encoders",
    "list_recipes",
    "morphology",
    "panel",
    "predict",
    "pretrain",
    "score",
    "segmenter_propose",
    "segmenter_test",
    "segmenter_train",
    "to_anndata",
    "train",
    "tumour_map",
    "view",
]

# A function lives in the module of its own name, except for these.
_MODULES = {
    "list_encoders": "listings",
    "list_recipes": "listings",
    "score": "cells",
    "calibrate": "cells",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'histomark' has no attribute '{name}'")
    with rare_collections():
        module = importlib.import_module(f"histomark.commands.{_MODULES.get(name, name)}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
