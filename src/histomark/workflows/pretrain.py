"""`pretrain`: unlabelled slides in, an encoder out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import ValidationError

from histomark.cohorts.slide_lists import resolve_slides
from histomark.cohorts.tcga import parse_barcode
from histomark.encoders.dino.collapse import Variety
from histomark.encoders.dino.design import Design, choose_design
from histomark.encoders.dino.distillation import Distillation, Views, distil
from histomark.encoders.dino.settings import SHAPE, DinoSettings
from histomark.encoders.dino.views import MultiCrop
from histomark.encoders.table import pretraining_record
from histomark.recipes.loading import Changes, load_recipe, parse_changes
from histomark.recipes.section import Section, settings_error
from histomark.recipes.tiles import TileSettings
from histomark.reports.pretraining import write_report
from histomark.runtime.cores import available_cores
from histomark.runtime.errors import InputError, some
from histomark.runtime.files import read_csv, write_csv
from histomark.runtime.fingerprints import file_digest, fingerprint
from histomark.runtime.outputs import claim, clear
from histomark.runtime.paths import Paths
from histomark.runtime.progress import log, progress, track
from histomark.runtime.runner import attempt, run_slides
from histomark.slides.annotations import regions_folder
from histomark.slides.pixel_size import check_assumed
from histomark.slides.sources import SlideSource
from histomark.tiling.streaming import TILES_PER_VISIT, TileListing, TileStream
from histomark.training.team import Team, join_team

PROBE_TILES = 256
MIN_TILES = 32
MAX_WORKERS = 12
RESULTS = (
    *("model", "checkpoint-*.pt"),
    *("status.csv", "history.csv", "report.html", "figures", "tiles"),
)


class _Settings(Section):
    tiles: TileSettings
    dino: DinoSettings


@dataclass(frozen=True)
class Pretraining:
    """The encoder's folder `model/`, a row for each epoch and a row for each slide."""

    encoder: Path
    history: pd.DataFrame
    status: pd.DataFrame
    leads: bool = True
    """False in all but one of the processes that `torchrun` started."""


def pretrain(
    slides: Paths,
    out: str | Path,
    *,
    start_from: str | Path | None = None,
    weights: str | Path | None = None,
    tile_um: float | None = None,
    recipe: str | Path = "linear",
    settings: Changes = (),
    assume_mpp: float | None = None,
    regions: str | Path | None = None,
    device: str = "auto",
    workers: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Pretraining:
    """Train an encoder with DINO, from random weights or from the encoder `start_from`.

    `settings` change `dino.*`, and the recipe's `tiles.*`. The same call again goes on from the
    last finished epoch. Under `torchrun` every process makes this call.
    """
    out, chosen = Path(out), _choose_settings(recipe, settings, tile_um)
    check_assumed(assume_mpp)
    own = {out.resolve(), (out / "model").resolve()}
    if any(Path(given).resolve() in own for given in (start_from, weights) if given):
        raise InputError(f"{out} holds the encoder to start from. Choose another -o.")
    folder, sources = regions_folder(regions), resolve_slides(slides)
    design = choose_design(
        chosen.dino, *(None if p is None else str(p) for p in (start_from, weights))
    )
    if any(_is_tcga(source) for source in sources):
        design = replace(design, saw_tcga=True)
    meaning = chosen.model_dump() | {
        "slides": fingerprint(sorted((source.name, source.mpp or 0) for source in sources)),
        "start": design.start_revision,
        "assume_mpp": assume_mpp,
        "regions": folder and fingerprint(sorted(map(file_digest, _files_in(folder)))),
        "seed": seed,
    }
    with join_team(device) as team:
        if chosen.dino.batch % (share := TILES_PER_VISIT * team.size):
            raise InputError(
                f"dino.batch = {chosen.dino.batch} must be a multiple of {share}, which is "
                f"{TILES_PER_VISIT} tiles for each process."
            )
        origin = Path(start_from).resolve().name if start_from else None
        run = _Run(out, chosen, design, team, fingerprint(meaning), seed, origin)
        if not team.by_leader(lambda: run.begin(meaning, overwrite)):
            listing = TileListing(out / "tiles", chosen.tiles, assume_mpp, folder, str(team.device))
            run.train(listing, sources, _workers(team) if workers is None else workers)
        return replace(team.by_leader(run.result), leads=team.leads)


@dataclass(frozen=True)
class _Run:
    out: Path
    settings: _Settings
    design: Design
    team: Team
    stamp: str
    seed: int
    start: str | None

    @property
    def encoder(self) -> Path:
        return self.out / "model"

    @property
    def checkpoint(self) -> Path:
        return self.out / f"checkpoint-{self.stamp[:12]}.pt"

    def begin(self, meaning: dict[str, Any], overwrite: bool) -> bool:
        """Claim the folder, and say whether it holds this run's finished encoder already."""
        claim(self.out, "pretrain", meaning, results=RESULTS, overwrite=overwrite)
        finished = pretraining_record(self.encoder).get("run") == self.stamp
        if finished and (self.encoder / "model.safetensors").is_file():
            return True
        clear(self.out, ["model", ".*.partial"])
        if self.checkpoint.exists():
            log.info("Going on from %s", self.checkpoint)
        else:  # the lists of tiles have their own fingerprints
            clear(self.out, [name for name in RESULTS if name != "tiles"])
        return False

    def train(self, listing: TileListing, sources: Sequence[SlideSource], workers: int) -> None:
        """Find the tiles, train, and write the encoder."""
        dino, team = self.settings.dino, self.team
        status = _list_tiles(listing, sources, team, self.out)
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
        """Report the epochs so far. After the last, write the encoder unless it has collapsed."""
        dino, history = self.settings.dino, model.history()
        variety = Variety(*history[[*Variety._fields]].iloc[-1])
        epoch, loss = len(history) - 1, history["loss"].iloc[-1]
        line = "Epoch %d of %d: loss %.3f, spread %.3f, rank %.1f, information %.3f"
        log.info(line, epoch, dino.epochs, loss, *variety)
        finished = epoch == dino.epochs
        collapse = variety.collapse() if finished else ""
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
                f"The encoder collapsed, so none was written: {collapse}. See "
                f"{self.out / 'report.html'}. Train for longer, lower dino.learning_rate, raise "
                "dino.batch, or begin with --start-from dino-vits16."
            )
        if finished:
            record = {"run": self.stamp, "start": self.design.start_revision, "tile_um": tile_um}
            self.design.save(model.teacher.backbone, self.encoder, record | {"dino": listed})
            self.checkpoint.unlink()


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
    listing: TileListing, sources: Sequence[SlideSource], team: Team, out: Path
) -> pd.DataFrame:
    """The status of every slide. The processes share the work, and the leader collects it."""
    if team.size > 1:
        mine = sources[team.rank :: team.size]
        for source in track(mine, "Finding tissue") if team.leads else mine:
            attempt(listing, source)
        team.gather(None)
    status = team.by_leader(lambda: run_slides(listing, sources, out, description="Slides"))
    if (count := status["tiles"].sum()) < MIN_TILES:
        raise InputError(
            f"The slides gave {count} tiles, and pretraining needs at least {MIN_TILES}. "
            f"See {out / 'status.csv'}."
        )
    return status


def _is_tcga(source: SlideSource) -> bool:
    return any(parse_barcode(name) for name in (source.name, source.path.name))


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.suffix.lower() in (".geojson", ".xml")]


def _workers(team: Team) -> int:
    """A GPU waits for its crops. A CPU needs its cores for the network."""
    if team.device.type == "cpu":
        return 0
    return min(MAX_WORKERS, max(1, available_cores() // team.on_node - 1))
