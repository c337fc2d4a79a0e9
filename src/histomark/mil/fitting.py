"""Fit one model for each outer fold, exactly or by gradient descent, on its training patients."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pydantic import Field, ValidationError, field_validator
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recompute

from histomark.arrays import Ints
from histomark.encoders.backbone import Backbone
from histomark.mil.aggregator import PooledAggregator
from histomark.mil.aggregators import find_aggregator, with_defaults
from histomark.mil.augmentation import augment
from histomark.mil.auxiliary import soften
from histomark.mil.bags import Bag, BagSource, FeatureBags, chunks, collate
from histomark.mil.clinical import fit_clinical
from histomark.mil.model import FoldModel
from histomark.mil.network import Network, group_means, score_slides
from histomark.mil.objectives import Objective
from histomark.mil.ridge import fit_linear
from histomark.mil.sampling import Sampler, WeightedSampler, make_sampler
from histomark.mil.splits import Splits
from histomark.mil.stacking import fit_stack
from histomark.recipes.settings import (
    AggregatorSettings,
    OptimiserSettings,
    Recipe,
    Section,
    settings_error,
)
from histomark.runtime.progress import progress, track
from histomark.runtime.workers.forks import can_fork, on_forks
from histomark.stats.decisions import fit_decision
from histomark.training.devices import VALUES_PER_THREAD, quick_products, threads_for
from histomark.training.loop import Step, fit, seeded


@dataclass(frozen=True)
class Examples:
    """`patient_of` numbers each slide's patient, and `targets` has a row for each patient.

    Stored features come with their `moments`. Pixels come with the `backbone` to start from, and
    may come with its `frozen` features.
    """

    sampler: Sampler
    width: int
    patient_of: NDArray[np.integer]
    targets: Tensor
    objective: Objective
    device: torch.device
    moments: Tensor | None = None
    backbone: Backbone | None = None
    frozen: FeatureBags | None = None
    summaries: dict[str, Tensor] = field(default_factory=dict)
    """Each pooled aggregator's summaries of all slides, which no fold changes."""

    @property
    def source(self) -> BagSource:
        """The slides."""
        return self.sampler.source

    def slides_of(self, patients: Ints) -> NDArray[np.intp]:
        """The slides of these patients."""
        return np.flatnonzero(np.isin(self.patient_of, patients))

    def score(self, networks: Sequence[Network], patients: Ints) -> Tensor:
        """Each network's scores (networks, patients, outputs): the mean over their slides."""
        slides = self.slides_of(patients)
        # Slides of like size go together, which leaves little padding.
        slides = slides[np.argsort(np.take(self.source.sizes, slides), kind="stable")]
        scores = score_slides(networks, self.objective, self.sampler, slides.tolist())
        return group_means(scores, torch.from_numpy(self.patient_of[slides]))


@dataclass(frozen=True)
class Fitted:
    """Networks to average, and scores for the training patients from fits that left them out.

    `held_out` is (training patients, outputs), and NaN for a patient whom no fit left out.
    """

    networks: list[Network]
    held_out: Tensor


class BlendOptions(Section):
    """Each part is an aggregator's name, or a table of its name and options."""

    parts: tuple[AggregatorSettings, ...] = Field(min_length=1)

    @field_validator("parts", mode="before")
    @classmethod
    def _named(cls, value: object) -> object:
        parts = re.findall(r"[\w.:-]+", value) if isinstance(value, str) else value
        if not isinstance(parts, list | tuple):
            return parts
        return [{"name": part} if isinstance(part, str) else part for part in parts]


def parts_of(settings: AggregatorSettings) -> list[AggregatorSettings]:
    """The aggregators to fit, with every option spelled out. Only a blend has several."""
    return [with_defaults(part) for part in named_parts(settings)]


def named_parts(settings: AggregatorSettings) -> list[AggregatorSettings]:
    """The aggregators as they were named, without looking for them."""
    if settings.name != "blend":
        return [settings]
    try:
        options = BlendOptions.model_validate(settings.model_extra)
    except ValidationError as error:
        raise settings_error(error, BlendOptions, "Aggregator 'blend'") from None
    return list(options.parts)


def fit_exactly(
    examples: Examples,
    settings: AggregatorSettings,
    patients: Ints,
    inner: NDArray[np.integer],
    seed: int,
) -> Fitted:
    """Fit on `patients`, whose inner folds are `inner`."""
    slides = examples.slides_of(patients)
    owners = torch.from_numpy(np.searchsorted(patients, examples.patient_of[slides]))
    with seeded(seed):
        network = Network(settings, examples.width, examples.objective.outputs).eval()
        aggregator = network.aggregator
        assert isinstance(aggregator, PooledAggregator)
        summaries = _summaries(examples, aggregator)[slides]
        aggregator.adapt(group_means(summaries, owners))
    fit = fit_linear(
        aggregator.expand(summaries),
        owners,
        examples.targets[patients],
        torch.from_numpy(inner),
        examples.objective,
    )
    aggregator.head.weight.data = fit.slope.T.contiguous()
    aggregator.head.bias.data = fit.intercept
    return Fitted([network.to(examples.device)], fit.held_out)


def _summaries(examples: Examples, aggregator: PooledAggregator) -> Tensor:
    key = f"{type(aggregator)} {aggregator.options}"
    if key not in examples.summaries:
        bags = (examples.source.read(slide) for slide in range(len(examples.patient_of)))
        batches = (collate(group, torch.device("cpu")) for group in chunks(bags))
        examples.summaries[key] = torch.cat([aggregator.summarise(batch) for batch in batches])
    return examples.summaries[key]


# Early stopping sees this many bags' worth of a large slide's tiles.
VALIDATION_BAGS = 4
# Small bags share a pass through the backbone, up to this many pixels.
MAX_PIXELS = 32 * 224**2
# A feature that hardly varies may wake up in fine-tuning, so it is not magnified without limit.
TUNED_SCALE_FLOOR = 0.5
# A checkpoint can take longer than an epoch on a small cohort.
SAVE_EVERY_S = 2.0

Draw = tuple[int, Ints | None, float]
"""A bag to train on: its slide, its tiles and its weight."""


def fit_by_gradient(
    examples: Examples,
    settings: AggregatorSettings,
    optimiser: OptimiserSettings,
    patients: Ints,
    inner: NDArray[np.integer],
    seed: int,
    checkpoints: Path | None = None,
) -> Fitted:
    """Train `optimiser.members` networks on `patients`, whose inner folds are `inner`."""
    objective, networks = examples.objective, []
    sums, counts = torch.zeros(len(patients), objective.outputs), torch.zeros(len(patients), 1)
    stages = [(examples, optimiser)]
    if examples.frozen is not None:
        stages.insert(0, _frozen_stage(examples, examples.frozen, optimiser))
    epochs = sum(schedule.epochs for _, schedule in stages)
    with progress(settings.name, optimiser.members * epochs) as advance:
        for member in range(optimiser.members):
            left_out = inner == member % (inner.max() + 1)
            with seeded(seed, member) as rng:
                network = Network(settings, examples.width, objective.outputs)
            for stage, (seen, schedule) in enumerate(stages):
                network.backbone = copy.deepcopy(seen.backbone)
                trainer = _Trainer(network, seen, schedule, patients[~left_out])
                checkpoint = checkpoints and checkpoints / f"{member}{'-tuned' * stage}.pt"
                trainer.run(patients[left_out], int(rng.integers(2**32)), checkpoint, advance)
            sums[left_out] += examples.score([network], patients[left_out])[0]
            counts[left_out] += 1
            networks.append(network)
    return Fitted(networks, sums / counts)


def _frozen_stage(
    examples: Examples, features: FeatureBags, optimiser: OptimiserSettings
) -> tuple[Examples, OptimiserSettings]:
    """The aggregator learns first. While its weights are random, they would mislead the encoder."""
    sampler = make_sampler(features, examples.sampler.settings)
    stored = replace(examples, sampler=sampler, moments=features.moments, backbone=None)
    return stored, optimiser.model_copy(update={"epochs": optimiser.frozen_epochs})


@dataclass(frozen=True)
class _Trainer:
    network: Network
    examples: Examples
    optimiser: OptimiserSettings
    patients: Ints

    def run(
        self,
        validation: Ints,
        seed: int,
        checkpoint: Path | None,
        advance: Callable[[int], None],
    ) -> None:
        network, examples, optimiser = self.network, self.examples, self.optimiser
        if examples.moments is not None:
            floor = 0.0 if examples.frozen is None else TUNED_SCALE_FLOOR
            network.standardise(examples.moments[examples.slides_of(self.patients)], floor)
        network.to(examples.device)
        quick = replace(examples, sampler=_validation_sampler(examples.sampler))

        def validate() -> float:
            scores = quick.score([network], validation)[0]
            return examples.objective.mean_loss(scores, examples.targets[validation])

        backbone = network.backbone.parameters() if network.backbone else ()
        tunes = network.backbone is not None and examples.frozen is not None
        # On a CPU that route compiles a kernel for each shape, which pays only if bags are alike.
        full_bags = np.median(examples.source.sizes) >= examples.sampler.settings.size
        with quick_products(examples.device, enabled=bool(full_bags)):
            history = fit(
                network,
                self._steps,
                optimiser,
                seed=seed,
                validate=validate if optimiser.patience else None,
                checkpoint=checkpoint,
                on_epoch=lambda _: advance(1),
                groups=[(backbone, optimiser.backbone_rate)],
                start_counts=tunes,
                save_every_s=SAVE_EVERY_S,
            )
        advance(max(0, optimiser.epochs - len(history)))
        if examples.objective.ranks_only:
            # Networks can be averaged and pooled only if they agree on where zero is.
            network.offset += quick.score([network], self.patients)[0].mean(0).to(examples.device)

    def _steps(self, rng: np.random.Generator) -> Iterator[Step]:
        """The updates of one epoch, in which every patient has the same weight."""
        examples = self.examples
        slide_counts = np.bincount(examples.patient_of)[examples.patient_of]
        draws: list[Draw] = []
        for slide in examples.slides_of(self.patients).tolist():
            bags = examples.sampler.draw(slide, rng)
            draws += [(slide, rows, 1 / (slide_counts[slide] * len(bags))) for rows in bags]
        # Even batches, so that no update rests on a last bag or two.
        count = -(-len(draws) // self.optimiser.batch)
        if not examples.objective.ranks_only:
            count = max(count, min(self.optimiser.min_updates, len(draws)))
        for numbers in np.array_split(rng.permutation(len(draws)), count):
            yield self._losses([draws[number] for number in numbers], len(self.patients) / count)

    def _losses(self, draws: list[Draw], batch_weight: float) -> Iterator[Tensor]:
        """The loss of one batch, in parts that fit in memory."""
        examples, sizes = self.examples, self.examples.source.sizes
        draws.sort(key=lambda draw: sizes[draw[0]] if draw[1] is None else len(draw[1]))
        owners = examples.patient_of[[slide for slide, _, _ in draws]]
        targets = examples.targets[owners].to(examples.device)
        weights = targets.new_tensor([weight / batch_weight for _, _, weight in draws])
        bags = (examples.source.read(slide, rows) for slide, rows, _ in draws)
        groups = chunks(bags)
        if examples.backbone is not None:
            groups = map(self._encode, chunks(bags, MAX_PIXELS // examples.backbone.input_px**2))
        parts: Iterator[Tensor] = map(self.network, groups)
        if examples.objective.ranks_only:
            parts = iter([torch.cat(list(parts))])
        start = 0
        for outputs in parts:
            rows = slice(start, start + len(outputs))
            yield examples.objective.loss(outputs, targets[rows], weights[rows])
            start = rows.stop

    def _encode(self, bags: list[Bag]) -> list[Bag]:
        """Bags of pixels as bags of features, augmented and encoded in one pass."""
        tiles = augment(
            torch.cat([bag.tiles for bag in bags]), self.examples.sampler.settings.augment
        )
        if self.examples.objective.ranks_only:
            # The whole batch waits for one loss, so activations are recomputed and not kept.
            encoded = recompute(lambda: self.network.encode(Bag(tiles)).tiles, use_reentrant=False)
        else:
            encoded = self.network.encode(Bag(tiles)).tiles
        features = encoded.split([len(bag) for bag in bags])
        return [replace(bag, tiles=own) for bag, own in zip(bags, features, strict=True)]


def _validation_sampler(sampler: Sampler) -> Sampler:
    """Reading every tile of every validation slide would take longer than the epoch did."""
    settings = sampler.settings
    if settings.predict != "whole":
        return sampler
    fewer = {"predict": "sampled", "draws": 1, "size": VALIDATION_BAGS * settings.size}
    quick = copy.copy(sampler)
    quick.settings = settings.model_copy(update=fewer)
    return quick


STRETCH_SPREAD = 1.0


@dataclass(frozen=True)
class Learner:
    """How each fold's model is made.

    `inputs` are the clinical columns that join the image, and `auxiliary` the further labels that
    only training sees.
    """

    recipe: Recipe
    coverage: float = 0.9
    sensitivity: float = 0.95
    inputs: pd.DataFrame | None = None
    checkpoints: Path | None = None
    auxiliary: pd.DataFrame | None = None

    def cross_validate(self, examples: Examples, splits: Splits) -> tuple[list[FoldModel], Tensor]:
        """The fold models, and each one's scores (folds, patients, outputs) for unseen patients.

        A fold's test patients have its model's scores, and its training patients those of the
        inner folds. The rest are NaN.
        """
        models = []
        shape = splits.count, len(splits.folds), examples.objective.outputs
        scores = torch.full(shape, torch.nan)
        sides = [splits.sides(fold) for fold in range(splits.count)]
        taught = [self._taught(examples, training, inner) for training, inner, _ in sides]
        parts = self._fit_parts(taught, sides, splits)
        for fold, (training, inner, tested) in enumerate(sides):
            model, scores[fold, training] = self._blend(examples, parts[fold], training, inner)
            by_network = examples.score(model.networks, tested)
            scores[fold, tested] = model.combine(examples.objective, by_network, self._of(tested))
            models.append(model)
        return models, scores

    def _taught(self, examples: Examples, patients: Ints, inner: NDArray[np.int64]) -> Examples:
        """The examples with the targets that one fold's networks learn."""
        centre, scale = examples.objective.units(examples.targets[patients])
        targets = (examples.targets - centre) / scale
        if self.auxiliary is not None:
            labels, share = self.auxiliary.iloc[patients], self.recipe.optimiser.auxiliary_share
            softened = soften(labels, targets[patients], inner, examples.objective, share)
            targets = torch.full((len(targets), examples.objective.outputs), torch.nan)
            targets[patients] = softened
        return replace(examples, targets=targets)

    def _fit_parts(
        self, taught: list[Examples], sides: list[tuple[Ints, Ints, Ints]], splits: Splits
    ) -> list[list[Fitted]]:
        """Each fold's parts. A process fits one at a time, where that uses more cores."""
        parts, first = parts_of(self.recipe.aggregator), taught[0]
        calls = {
            (fold, number): partial(
                self._fit_part, taught[fold], part, *sides[fold][:2], splits.fold_seed(fold), number
            )
            for number, part in reversed([*enumerate(parts)])
            for fold in range(splits.count)
        }
        kinds = [find_aggregator(part)[0] for part in parts]
        cores = torch.get_num_threads()
        forks = (
            can_fork()
            and first.backbone is None
            and first.device.type == "cpu"
            and not torch.cuda.is_available()
            and all(kind.__module__.startswith("histomark.") for kind in kinds)
            and min(cores, self._values(first) // VALUES_PER_THREAD) <= splits.count
        )
        with threads_for(0) if forks else nullcontext():
            # These fill `summaries`, so that the slides are read once and not by every process.
            pooled = [n for n, kind in enumerate(kinds) if issubclass(kind, PooledAggregator)]
            fitted = {(0, number): calls.pop((0, number))() for number in pooled}
            if forks and isinstance(first.sampler, WeightedSampler) and len(pooled) < len(parts):
                for slide in track(range(len(first.patient_of)), "Clustering"):
                    first.sampler.members(slide)
            results = on_forks([*calls.values()], cores if forks else 1)
            fitted |= zip(calls, track(results, "Models", len(calls)), strict=True)
        return [[fitted[fold, n] for n in range(len(parts))] for fold in range(splits.count)]

    def _blend(
        self, examples: Examples, parts: list[Fitted], patients: Ints, inner: NDArray[np.int64]
    ) -> tuple[FoldModel, Tensor]:
        objective = examples.objective
        centre, scale = objective.units(examples.targets[patients])
        targets = (examples.targets[patients] - centre) / scale
        held_out, prior = [part.held_out for part in parts], [1 / len(parts)] * len(parts)
        if self.auxiliary is not None:
            # Softened targets give timid scores, so the true ones decide how far to stretch them.
            blended = objective.scores(objective.unscore(torch.stack(held_out)).mean(0, True))
            (stretch,) = fit_stack(objective, blended, targets, [1.0], STRETCH_SPREAD).weights
            prior = [stretch * weight for weight in prior]
        clinical = None
        if self.inputs is not None:
            fit = fit_clinical(self._of(patients), targets, inner, objective)
            clinical, held_out, prior = fit.model, [*held_out, fit.held_out], [*prior, 1.0]
        stack = fit_stack(objective, torch.stack(held_out), targets, prior)
        scores = centre + scale * stack(objective, torch.stack(held_out))

        decision = None
        if objective.outputs > 1:
            known = ~scores[:, 0].isnan()
            truth, probabilities = targets[known, 0].long().numpy(), scores[known].double().numpy()
            decision = fit_decision(truth, probabilities, self.coverage, self.sensitivity)
        networks = [part.networks for part in parts]
        return FoldModel(networks, stack, clinical, decision, centre, scale), scores

    def _fit_part(
        self,
        examples: Examples,
        settings: AggregatorSettings,
        patients: Ints,
        inner: NDArray[np.int64],
        seed: int,
        number: int,
    ) -> Fitted:
        """A part gets the same seed as it would alone, so a blend holds that very model."""
        if issubclass(find_aggregator(settings)[0], PooledAggregator):
            with threads_for(len(patients) ** 2):
                return fit_exactly(examples, settings, patients, inner, seed)
        checkpoints = self.checkpoints and self.checkpoints / f"{seed}-{number}"
        with threads_for(self._values(examples)):
            return fit_by_gradient(
                examples, settings, self.recipe.optimiser, patients, inner, seed, checkpoints
            )

    def _values(self, examples: Examples) -> float:
        """How many numbers go into one update."""
        bag = min(self.recipe.bags.size, float(np.median(examples.source.sizes)))
        tile = examples.backbone.input_px**2 * 3 if examples.backbone else examples.width
        return self.recipe.optimiser.batch * bag * tile

    def _of(self, patients: Ints) -> pd.DataFrame | None:
        return None if self.inputs is None else self.inputs.iloc[patients]
