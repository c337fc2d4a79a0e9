"""A student learns to give, from any view of a tile, the answer of its own running average."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from histomark.encoders.backbone import Backbone
from histomark.encoders.dino.collapse import Variety, measure_variety
from histomark.encoders.dino.design import Design
from histomark.encoders.dino.library import (
    DINOLoss,
    DINOProjectionHead,
    KoLeoLoss,
    cosine_schedule,
)
from histomark.encoders.dino.settings import DinoSettings
from histomark.encoders.dino.views import GLOBAL_VIEWS, Views
from histomark.recipes.settings import OptimiserSettings
from histomark.training.loop import Step, fit, seeded
from histomark.training.optimiser import Optimiser
from histomark.training.team import Team

MEASURES = ("loss", *Variety._fields)
FINAL_RATE = 0.01
"""The last learning rate, as a share of the highest."""


@dataclass(frozen=True)
class Rates:
    """The values that change from one update to the next."""

    learning_rate: float
    weight_decay: float
    teacher_momentum: float


def rates_at(step: int, settings: DinoSettings) -> Rates:
    """Cosine schedules over the whole run. The learning rate first rises in a straight line."""
    total = settings.epochs * settings.steps
    warm = int(settings.warm_up * total)
    if step < warm:
        share = (step + 1) / warm
    else:
        share = cosine_schedule(step - warm, total - warm, 1.0, FINAL_RATE)
    decay = cosine_schedule(step, total, settings.weight_decay, settings.final_weight_decay)
    momentum = cosine_schedule(step, total, settings.teacher_momentum, 1.0)
    return Rates(float(share * settings.learning_rate), float(decay), float(momentum))


class _Pupil(nn.Module):
    def __init__(self, backbone: Backbone, settings: DinoSettings) -> None:
        super().__init__()
        self.backbone, self.standardises = backbone, settings.standardise
        if self.standardises:
            # Standardising undoes the last scale and shift, and Adam would follow rounding errors.
            backbone.network.norm.requires_grad_(False)
        width = backbone.width
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of weight_norm
            self.head = DINOProjectionHead(
                width, settings.head_width, min(256, settings.head_width), settings.prototypes
            )

    def forward(self, views: list[Tensor], team: Team) -> tuple[list[Tensor], Tensor]:
        """This process's prototype scores for each view, and the features of all processes.

        Those are (views, processes, tiles, D). Views of one size share a pass.
        """
        groups = filter(None, (views[:GLOBAL_VIEWS], views[GLOBAL_VIEWS:]))
        cuda = views[0].is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        with torch.autocast("cuda", torch.bfloat16, enabled=cuda):
            features = torch.cat([self.backbone(torch.cat(group)) for group in groups])
        # The scores are divided by a small temperature, so the head keeps all its digits.
        shared = self.standard(team.stack(features.unflatten(0, (len(views), -1))).transpose(0, 1))
        return list(self.head(shared[:, team.rank])), shared

    def standard(self, features: Tensor) -> Tensor:
        """Features (..., D) as the head takes them.

        Tiles of one stain look alike, so a new network gives them nearly the same features. The
        teacher then answers evenly for all, and a student has nothing to learn from that.
        """
        if not self.standardises:
            return features
        rows = nn.functional.batch_norm(features.flatten(0, -2), None, None, training=True)
        return rows.view(features.shape)


class Distillation(nn.Module):
    """Student, teacher, centre and history: all that a checkpoint must hold."""

    step: Tensor
    measures: Tensor

    def __init__(self, design: Design, settings: DinoSettings, seed: int) -> None:
        super().__init__()
        self.settings = settings
        with seeded(seed):
            self.student = _Pupil(design.build(settings.drop_path), settings)
            self.teacher = _Pupil(design.build(), settings).requires_grad_(False)
        self.teacher.load_state_dict(self.student.state_dict())
        self.loss: Any = DINOLoss(settings.prototypes, teacher_temp=settings.teacher_temperature)
        self.register_buffer("step", torch.tensor(0))
        self.register_buffer("measures", torch.zeros(settings.epochs + 1, len(MEASURES)))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.teacher.eval()
        return self

    def forward(self, views: list[Tensor], team: Team) -> tuple[Tensor, Tensor]:
        """DINO's loss, and the penalty on tiles whose features crowd together."""
        with torch.no_grad():
            targets, _ = self.teacher(views[:GLOBAL_VIEWS], team)
        scores, features = self.student(views, team)
        crowding = [KoLeoLoss()(view.flatten(0, 1)) for view in features[:GLOBAL_VIEWS]]
        return self.loss(targets, scores), self.settings.koleo * torch.stack(crowding).sum()

    @torch.no_grad()
    def start_centre(self, views: list[Tensor], team: Team) -> None:
        """Centre the teacher on the first batch.

        From a centre of zero it would begin by favouring the same prototypes for all tiles.
        """
        self.loss.center[:] = torch.cat(self.teacher(views[:GLOBAL_VIEWS], team)[0]).mean(0)
        team.average([self.loss.center])

    @torch.no_grad()
    def follow_student(self, momentum: float) -> None:
        """Move the teacher a little towards the student."""
        pairs = zip(self.teacher.parameters(), self.student.parameters(), strict=True)
        for teacher, student in pairs:
            teacher.lerp_(student, 1 - momentum)

    @torch.no_grad()
    def variety(self, tiles: Tensor) -> Variety:
        """How well the teacher tells these tiles apart."""
        features = torch.cat([self.teacher.backbone(part) for part in tiles.split(32)])
        scores = self.teacher.head(self.teacher.standard(features)) - self.loss.center[0]
        return measure_variety(features, (scores / self.loss.teacher_temp).softmax(1))

    def history(self) -> pd.DataFrame:
        """One row for each finished epoch, after epoch 0, which is the untrained network."""
        done = self.measures[: int(self.step) // self.settings.steps + 1].tolist()
        table = pd.DataFrame(done, columns=[*MEASURES])
        table.insert(0, "epoch", range(len(table)))
        return table


def distil(
    model: Distillation,
    batches: Callable[[range], Iterable[Views]],
    probe: NDArray[np.uint8],
    *,
    team: Team,
    seed: int,
    checkpoint: Path,
    on_epoch: Callable[[], None],
) -> None:
    """Train to the last epoch, from the checkpoint if there is one.

    `batches` gives this process's share of the views of the numbered updates. The tiles of
    `probe` are measured after each epoch.
    """
    settings = model.to(team.device).settings

    def measure(epoch: int, loss: Tensor) -> None:
        team.average([loss])
        variety = model.variety(torch.from_numpy(probe).to(team.device))
        model.measures[epoch] = torch.tensor([float(loss), *variety])

    def steps(_: np.random.Generator) -> Iterator[Step]:
        first, total = int(model.step), torch.zeros((), device=team.device)
        for views in batches(range(first, first + settings.steps)):
            pixels = [torch.from_numpy(view).to(team.device) for view in views]
            if model.step == 0:
                model.start_centre(pixels, team)
            loss, crowding = model(pixels, team)
            if model.step == 0:
                measure(0, loss.detach().clone())
            yield [loss + crowding]
            model.follow_student(rates_at(int(model.step), settings).teacher_momentum)
            model.step += 1
            total += loss.detach()
        measure(first // settings.steps + 1, total / settings.steps)

    def before_update(optimiser: Optimiser) -> None:
        step = int(model.step)
        if step < settings.epochs * settings.steps // 100:  # prototypes wait for the rest to settle
            model.student.head.last_layer.zero_grad()
        team.average([p.grad for p in model.student.parameters() if p.grad is not None])
        rates, (matrices, vectors) = rates_at(step, settings), optimiser.param_groups
        matrices.update(lr=rates.learning_rate, weight_decay=rates.weight_decay)
        vectors.update(lr=rates.learning_rate, weight_decay=0.0)

    fit(
        model,
        steps,
        OptimiserSettings(name="adamw", epochs=settings.epochs),
        seed=seed * team.size + team.rank,
        checkpoint=checkpoint,
        on_epoch=lambda _: on_epoch(),
        groups=[([p for p in model.student.parameters() if p.ndim > 1], 1.0)],
        before_update=before_update,
        saves=team.leads,
    )
