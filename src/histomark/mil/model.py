"""A trained model, which is the ensemble of its folds, and the folder that stores it."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from histomark.encoders.backbone import load_backbone
from histomark.encoders.features import FeatureSpec
from histomark.encoders.local import shared_name
from histomark.errors import InputError
from histomark.mil.aggregators import AGGREGATORS
from histomark.mil.aggregators.kernel import LandmarkKernel
from histomark.mil.clinical import ClinicalModel
from histomark.mil.network import Network
from histomark.mil.objectives import Objective
from histomark.mil.plugins import TOLERANCE, import_named, trial_outputs
from histomark.mil.stacking import Stack
from histomark.mil.targets import Target
from histomark.recipes.settings import AggregatorSettings, Recipe
from histomark.runtime.files import atomic_path
from histomark.runtime.progress import log
from histomark.runtime.records import Record
from histomark.stats.decisions import Decision, mean_decision
from histomark.stats.familiarity import Cloud, Familiarity
from histomark.training.weights import write_weights


@dataclass(frozen=True)
class FoldModel:
    """One outer fold's model. Each of `parts` is a list of networks whose scores are averaged.

    `stack` blends the parts, and the `clinical` model after them if there is one. `centre` and
    `scale` bring a regression back to the units of its target.
    """

    parts: list[list[Network]]
    stack: Stack
    clinical: ClinicalModel | None = None
    decision: Decision | None = None
    centre: float = 0.0
    scale: float = 1.0

    @property
    def networks(self) -> list[Network]:
        """The networks of all parts, in order."""
        return [network for part in self.parts for network in part]

    def combine(
        self, objective: Objective, scores: Tensor, inputs: pd.DataFrame | None = None
    ) -> Tensor:
        """The calibrated scores (n, outputs) from each network's (networks, n, outputs)."""
        parts = [part.mean(0) for part in scores.split([len(part) for part in self.parts])]
        if self.clinical is not None:
            parts.append(self.clinical(objective, inputs))
        return self.centre + self.scale * self.stack(objective, torch.stack(parts))


@dataclass(frozen=True)
class Model:
    """All that is needed to predict new slides. It names no patient or slide.

    `auxiliary` names the further labels that it learnt from.
    """

    target: Target
    recipe: Recipe
    features: FeatureSpec
    folds: Sequence[FoldModel]
    familiarity: Familiarity
    coverage: float
    sensitivity: float
    auxiliary: Sequence[str] = ()

    @property
    def networks(self) -> list[Network]:
        """The networks of all folds, in order."""
        return [network for fold in self.folds for network in fold.networks]

    @property
    def reads_pixels(self) -> bool:
        """Whether the model has its own fine-tuned encoder, and so takes slides only."""
        return self.networks[0].backbone is not None

    @property
    def inputs(self) -> list[str]:
        """The clinical columns that the model needs."""
        clinical = self.folds[0].clinical
        return [column.name for column in clinical.columns] if clinical else []

    @property
    def decision(self) -> Decision | None:
        """For classes, the mean of the folds' thresholds."""
        decisions = [fold.decision for fold in self.folds if fold.decision]
        return mean_decision(decisions) if decisions else None

    def combine(self, scores: Tensor, inputs: pd.DataFrame | None = None) -> Tensor:
        """The mean over the folds (n, outputs), from each network's (networks, n, outputs)."""
        by_fold = scores.split([len(fold.networks) for fold in self.folds])
        combined = [
            fold.combine(self.target.objective, part, inputs)
            for fold, part in zip(self.folds, by_fold, strict=True)
        ]
        return torch.stack(combined).mean(0)


WEIGHTS = "weights.safetensors"


class _Fold(BaseModel):
    parts: list[list[AggregatorSettings]]
    stack: Stack
    clinical: ClinicalModel | None
    decision: Decision | None
    centre: float
    scale: float


class _Familiar(BaseModel):
    limit: float
    min_tiles: int


class ModelRecord(Record):
    """`model.json`: all of a model but its weights."""

    what = "model"
    remedy = "Copy the model's folder again."

    format_version: int = 2
    target: Target
    recipe: Recipe
    features: FeatureSpec
    reads_pixels: bool
    coverage: float
    sensitivity: float
    familiar: _Familiar
    folds: list[_Fold]
    auxiliary: list[str] = []
    trial_outputs: list[float] = []

    @classmethod
    def upgraded(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        if version == 1:
            with suppress(KeyError, TypeError):  # validation names what is damaged
                for settings in (s for f in content["folds"] for part in f["parts"] for s in part):
                    if settings["name"] == "kernel":
                        settings["name"] = LandmarkKernel.name
                encoder = content["recipe"]["encoder"]
                encoder["name"] = encoder["name"] and shared_name(encoder["name"])
        return content

    @classmethod
    def of_run(cls, run: Path) -> Self:
        """The record in a run's folder, or in its model's."""
        if not (path := model_folder(run) / "model.json").is_file():
            raise InputError(f"{run} holds no model. Give the folder that `histomark train` wrote.")
        return cls.load(path)


def save_model(model: Model, folder: Path) -> None:
    """Write the folder whole, or leave the old one."""
    weights = {
        f"{number}.{name}": value
        for number, network in enumerate(model.networks)
        for name, value in network.state_dict().items()
    }
    for name, array in asdict(model.familiarity.cloud).items():
        weights[f"cloud.{name}"] = torch.tensor(array)
    record = ModelRecord(
        familiar=_Familiar(limit=model.familiarity.limit, min_tiles=model.familiarity.min_tiles),
        folds=[
            _Fold(**vars(fold) | {"parts": [[n.settings for n in part] for part in fold.parts]})
            for fold in model.folds
        ],
        trial_outputs=_trial_outputs(model).tolist(),
        **{
            k: getattr(model, k)
            for k in ModelRecord.model_fields
            if k not in ("format_version", "familiar", "folds", "trial_outputs")
        },
    )
    with atomic_path(folder) as partial:
        record.save(partial / "model.json")
        write_weights(partial / WEIGHTS, weights)


def _trial_outputs(model: Model) -> Tensor:
    """What the user's own aggregators of the first fold make of fixed bags."""
    own = [part[0] for part in model.folds[0].parts if part[0].settings.name not in AGGREGATORS]
    found = [trial_outputs(network.aggregator, model.features.width).flatten() for network in own]
    return torch.cat([torch.zeros(0), *found])


def model_folder(run: Path) -> Path:
    """The model folder of a run. `run` may also be that folder itself."""
    return run if (run / "model.json").is_file() else run / "model"


def load_model(
    run: Path,
    device: torch.device,
    weights: str | Path | None = None,
    aggregators: Sequence[str] = (),
) -> Model:
    """Read the model of a run.

    A fine-tuned model is rebuilt on its original encoder, of which `weights` is a local copy.
    `aggregators` are the import paths that the user allows to be imported.
    """
    stored, folder = ModelRecord.of_run(run), model_folder(run)
    import_named(aggregators)
    try:
        model = _build(stored, load_file(folder / WEIGHTS), weights)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:200]
        other = ", or its aggregator's code has changed" * bool(stored.trial_outputs)
        raise InputError(
            f"The model in {folder} is damaged{other} ({cause}). Copy it again."
        ) from None
    then, now = torch.tensor(stored.trial_outputs), _trial_outputs(model)
    if then.shape != now.shape or not torch.allclose(then, now, TOLERANCE, TOLERANCE):
        raise InputError(
            f"The aggregator's code no longer gives the results that it gave when {folder} was "
            "trained. Use that version of the code, or train the model again."
        )
    for network in model.networks:
        network.to(device).eval()
    if any(isinstance(network.aggregator, LandmarkKernel) for network in model.networks):
        log.warning(
            "%s was saved by histomark 0.1.0, and holds its training slides' mean features. "
            "Train it again before you share it.",
            folder,
        )
    return model


def _build(stored: ModelRecord, tensors: dict[str, Tensor], weights: str | Path | None) -> Model:
    target, features, backbone = stored.target, stored.features, None
    if stored.reads_pixels:
        backbone = load_backbone(features.encoder_settings(str(weights) if weights else None))

    def network(settings: AggregatorSettings) -> Network:
        return Network(settings, features.width, target.objective.outputs, copy.deepcopy(backbone))

    folds = [
        FoldModel(**dict[str, Any](fold, parts=[[*map(network, part)] for part in fold.parts]))
        for fold in stored.folds
    ]
    cloud = Cloud(*(tensors[f"cloud.{field.name}"].numpy() for field in fields(Cloud)))
    familiarity = Familiarity(cloud, **dict(stored.familiar))
    aims = stored.coverage, stored.sensitivity
    model = Model(target, stored.recipe, features, folds, familiarity, *aims, stored.auxiliary)
    for number, built in enumerate(model.networks):
        built.load_state_dict({key: tensors[f"{number}.{key}"] for key in built.state_dict()})
    return model
