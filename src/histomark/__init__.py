"""histomark turns breast-cancer slides into biomarkers.

Each command is a function here, imported on first use so that starting up stays quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from histomark.runtime.errors import HistomarkError, InputError

if TYPE_CHECKING:
    from histomark.workflows.apply import apply
    from histomark.workflows.attention_maps import attention_maps
    from histomark.workflows.calibrate import calibrate
    from histomark.workflows.cells import cells
    from histomark.workflows.cluster_map import cluster_map
    from histomark.workflows.compare import compare
    from histomark.workflows.cutpoint import cutpoint
    from histomark.workflows.demo import demo
    from histomark.workflows.explain import explain
    from histomark.workflows.extract import extract
    from histomark.workflows.inspect import inspect
    from histomark.workflows.labels import labels
    from histomark.workflows.listings import list_encoders, list_recipes
    from histomark.workflows.morphology import morphology
    from histomark.workflows.predict import predict
    from histomark.workflows.pretrain import pretrain
    from histomark.workflows.score import score
    from histomark.workflows.segmenter_propose import segmenter_propose
    from histomark.workflows.segmenter_test import segmenter_test
    from histomark.workflows.segmenter_train import segmenter_train
    from histomark.workflows.train import train
    from histomark.workflows.tumour_map import tumour_map

__all__ = [
    "HistomarkError",
    "InputError",
    "apply",
    "attention_maps",
    "calibrate",
    "cells",
    "cluster_map",
    "compare",
    "cutpoint",
    "demo",
    "explain",
    "extract",
    "inspect",
    "labels",
    "list_encoders",
    "list_recipes",
    "morphology",
    "predict",
    "pretrain",
    "score",
    "segmenter_propose",
    "segmenter_test",
    "segmenter_train",
    "train",
    "tumour_map",
]

# A function lives in the workflow module of its own name, except for these.
_MODULES = {"list_encoders": "listings", "list_recipes": "listings"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'histomark' has no attribute '{name}'")
    return getattr(importlib.import_module(f"histomark.workflows.{_MODULES.get(name, name)}"), name)


def __dir__() -> list[str]:
    return __all__
