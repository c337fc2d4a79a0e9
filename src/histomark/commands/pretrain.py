"""`pretrain`: unlabelled slides in, an encoder out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import ValidationError

from histomark.cohorts.tcga import parse_barcode
from histomark.commands.inputs import slides_of
from histomark.encoders.dino.collapse import Variety, lasting_collapse
from histomark.encoders.dino.design import Design, choose_design
from histomark.encoders.dino.distillation import Distillation, distil
from histomark.encoders.dino.settings import SHAPE, DinoSettings
from histomark.encoders.dino.views import MultiCrop, Views
from histomark.encoders.table import pretraining_record
from histomark.errors import InputError, some
from histomark.options.declare import Changes, command, parse_changes
from histomark.options.pretraining import Pretrain
from histomark.options.regions import chosen_classes
from histomark.recipes.loading import load_recipe
from histomark.recipes.settings import Section, TileSettings, settings_error
from histomark.reports.notebook import Shown
from histomark.reports.pretraining import learned_little, write_report
from histomark.runtime.cores import available_cores
from histomark.runtime.files import read_csv, write_csv
from histomark.runtime.fingerprints import file_digest, fingerprint
from histomark.runtime.folder import RunFolder
from histomark.runtime.progress import log, progress, track
from histomark.runtime.tasks import refresh, run_slides
from histomark.runtime.workers.pool import HERE, Spread, Workers
from histomark.slides.annotations import regions_folder
from histomark.slides.sources import SlideSource
from histomark.tiling.streaming import TILES_PER_VISIT, TileListing, TileStream
from histomark.training.team import Team, join_team

PROBE_TILES = 256
MIN_TILES = 32
MAX_WORKERS = 12


class _Settings(Section):
    tiles: TileSettings
    dino: DinoSettings


@dataclass(frozen=True)
class Pretraining(Shown):
    """The encoder's folder `model/`, a row for each epoch and a row for each slide."""

    encoder: Path
    history: pd.DataFrame
    status: pd.DataFrame
    leads: bool = True
    """False in all but one of the processes that `torchrun` started."""

    @property
    def folder(self) -> Path:
        """The folder of the run."""
        return self.encoder.parent


@command(Pretrain)
def pretrain(o: Pretrain) -> Pretraining:
    chosen, regions = _choose_settings(o.recipe, o.settings, o.tile_um), regions_folder(o.regions)
    own = {o.out.resolve(), (o.out / "model").resolve()}
    if any(Path(given).resolve() in own for given in (o.start_from, o.weights) if given):
        raise InputError(f"{o.out} holds the encoder to start from. Choose another -o.")
    sources = slides_of(o)
    design = choose_design(chosen.dino, o.start_from, str(o.weights) if o.weights else None)
    if any(_is_tcga(source) for source in sources):
        design = replace(design, saw_tcga=True)
    training = o.pick("assume_mpp", "seed") | {
        "dino": chosen.dino.model_dump(),
        "slides": fingerprint(sorted((source.name, source.mpp or 0) for source in sources)),
        "start": design.start_revision,
        "regions": regions
        and fingerprint(sorted(map(file_digest, _files_in(regions))), *chosen_classes(regions)),
    }
    writes = (
        "model/config.json",
        "model/model.safetensors",
        "status.csv",
        "history.csv",
        "report.html",
        "tiles/{slide}.*",
    )
    folder = RunFolder.of(o, {"tiles": chosen.tiles.model_dump()}, cohort=training, writes=writes)
    with join_team(o.device) as team, ExitStack() as claimed:
        if chosen.dino.batch % (share := TILES_PER_VISIT * team.size):
            raise InputError(
                f"dino.batch = {chosen.dino.batch} must be a multiple of {share}, which is "
                f"{TILES_PER_VISIT} tiles for each process."
            )
        origin = Path(o.start_from).resolve().name if o.start_from else None
        run = _Run(folder, chosen, design, team, o.seed, origin)
        if not team.by_leader(lambda: run.begin(claimed)):
            listing = TileListing(
                o.out / "tiles", chosen.tiles, o.assume_mpp, regions, str(team.device)
            )
            count = _workers(team) if o.workers is None else o.workers
            with Spread(count, device="cpu").start() as workers:
                run.train(listing, sources, workers)
        return replace(team.by_leader(run.result), leads=team.leads)


@dataclass(frozen=True)
class _Run:
    folder: RunFolder
    settings: _Settings
    design: Design
    team: Team
    seed: int
    start: str | None

    @property
    def out(self) -> Path:
        return self.folder.path

    @property
    def encoder(self) -> Path:
        return self.out / "model"

    @property
    def checkpoint(self) -> Path:
        return self.out / f"checkpoint-{self.folder.run.digest[:12]}.pt"

    def begin(self, claimed: ExitStack) -> bool:
        """Claim the folder, and say whether it holds this run's finished encoder already."""
        claimed.enter_context(self.folder)
        finished = pretraining_record(self.encoder).get("run") == self.folder.run.digest
        if finished and (self.encoder / "model.safetensors").is_file():
            return True
        self.folder.clear("model/*")
        if self.checkpoint.exists():
            log.info("Going on from %s", self.checkpoint)
        return False

    def train(self, listing: TileListing, sources: Sequence[SlideSource], workers: Workers) -> None:
        """Find the tiles, train, and write the encoder."""
        dino, team = self.settings.dino, self.team
        status = _list_tiles(listing, sources, team, self.folder)
        counts, crop = status["tiles"].to_numpy(np.int64), MultiCrop(dino)
        stream = TileStream(listing, sources, counts, self.seed, crop.tile_px, crop)
        model = Distillation(self.design, dino, self.seed)

        def batches(steps: range) -> Iterator[Views]:
            visits = dino.batch // TILES_PER_VISIT
            mine = [range(s * visits + team.rank, (s + 1) * visits, team.size) for s in steps]
            if not team.leads:
                yield from stream.batches(mine, workers)
                return
            with progress(f"Epoch {steps.start // dino.steps + 1}", len(steps)) as advance:
                for views in stream.batches(mine, workers):
                    yield views
                    advance(1)

        def report() -> None:
            for failures in team.gather(stream.failures):
                for name, cause in failures.items():
                    failed = "failed", f"Could not always be read during training: {cause}"
                    status.loc[status["slide"] == name, ["status", "message"]] = failed
            team.by_leader(lambda: self._report(model, status))

        probe = stream.sample(PROBE_TILES, dino.input_px)
        distil(
            model,
            batches,
            probe,
            team=team,
            seed=self.seed,
            checkpoint=self.checkpoint,
            on_epoch=report,
        )
        if not team.by_leader(self.encoder.exists):
            report()  # the run had stopped between its last checkpoint and its encoder

    def result(self) -> Pretraining:
        history = read_csv(self.out / "history.csv", ["epoch", "loss", *Variety._fields])
        status = read_csv(self.out / "status.csv", ["tiles", "mpp"])
        history, status = history.astype({"epoch": int}), status.astype({"tiles": int})
        return Pretraining(self.encoder, history, status)

    def _report(self, model: Distillation, status: pd.DataFrame) -> None:
        """Report the epochs so far. Stop at a collapse, and after the last write the encoder."""
        dino, history = self.settings.dino, model.history()
        variety = Variety(*history[[*Variety._fields]].iloc[-1])
        epoch, loss = len(history) - 1, history["loss"].iloc[-1]
        line = "Epoch %d of %d: loss %.3f, spread %.3f, rank %.1f, information %.3f"
        log.info(line, epoch, dino.epochs, loss, *variety)
        finished = epoch == dino.epochs
        collapse = lasting_collapse(history, dino)
        tile_um = self.settings.tiles.size_um
        listed = dino.model_dump(exclude={*SHAPE} if self.start else None)
        write_csv(self.out / "status.csv", status)
        facts = {"start": self.start, "saw_tcga": self.design.saw_tcga, "probe": PROBE_TILES}
        write_report(
            self.out,
            history,
            status,
            dino,
            collapse=collapse,
            tile_um=tile_um,
            listed=listed,
            **facts,
        )
        if collapse:
            raise InputError(
                f"The encoder had collapsed by epoch {epoch}, so none was written: {collapse}. See "
                f"{self.out / 'report.html'}. Lower dino.learning_rate, raise "
                "dino.batch, or begin with --start-from dino-vits16."
            )
        if finished:
            if learned_little(history, dino):
                log.warning("The loss is not clearly below its start and an even guess's.")
            record = {
                "run": self.folder.run.digest,
                "start": self.design.start_revision,
                "tile_um": tile_um,
            }
            self.design.save(model.teacher.backbone, self.encoder, record | {"dino": listed})
            self.folder.clear("checkpoint-*")


def _choose_settings(recipe: str | Path, changes: Changes, tile_um: float | None) -> _Settings:
    given = parse_changes(changes) | ({} if tile_um is None else {"tiles.size_um": tile_um})
    if others := [key for key in given if not key.startswith(("dino.", "tiles."))]:
        raise InputError(f"Pretraining has dino.* and tiles.* settings, and not {some(others)}.")
    tiles = load_recipe(recipe, {k: v for k, v in given.items() if k.startswith("tiles.")}).tiles
    if tiles.stain != "none":
        raise InputError(
            "Pretraining learns from the slides' own colours. Add --set tiles.stain=none."
        )
    dino = {k.removeprefix("dino."): v for k, v in given.items() if k.startswith("dino.")}
    try:
        return _Settings.model_validate({"tiles": tiles, "dino": dino})
    except ValidationError as error:
        raise settings_error(error, _Settings, "--set") from None


def _list_tiles(
    listing: TileListing, sources: Sequence[SlideSource], team: Team, folder: RunFolder
) -> pd.DataFrame:
    """The status of every slide. The processes share the work, and the leader collects it."""
    if team.size > 1:
        mine = sources[team.rank :: team.size]
        for source in track(mine, "Finding tissue") if team.leads else mine:
            refresh(listing, folder, source)
        team.gather(None)
    status = team.by_leader(lambda: run_slides(listing, sources, folder, HERE))
    if (count := status["tiles"].sum()) < MIN_TILES:
        raise InputError(
            f"The slides gave {count} tiles, and pretraining needs at least {MIN_TILES}. "
            f"See {folder.path / 'status.csv'}."
        )
    return status


def _is_tcga(source: SlideSource) -> bool:
    return any(parse_barcode(name) for name in (source.name, source.path.name))


def _files_in(folder: Path) -> list[Path]:
    endings = (".geojson", ".json", ".xml", ".gz", ".zip")
    return [path for path in folder.iterdir() if path.suffix.lower() in endings]


def _workers(team: Team) -> int:
    """A GPU waits for its crops. A CPU needs its cores for the network."""
    if team.device.type == "cpu":
        return 0
    return min(MAX_WORKERS, max(1, available_cores() // team.on_node - 1))
