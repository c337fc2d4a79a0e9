"""A reviewer's corrections and sign-off: how they are stored, and how they change a slide's score.

A review is a log that only grows. Each correction names a place in level-0 pixels and never a row,
so it still applies when the cells are found again. `view` and `score --review` both score here.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import cv2
import numpy as np
import pandas as pd
import shapely
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator
from shapely.geometry.base import BaseGeometry

from histomark.arrays import Floats, Ints, Mask
from histomark.cytology.finder import CLASSES, FoundCells
from histomark.cytology.growth import grow_cells
from histomark.cytology.stains import default_stains
from histomark.cytology.table import Cells, SlideCells, measure_cells, read_cells, stream_cells
from histomark.errors import InputError, SlideError
from histomark.ihc.marker import Marker, SlideScore
from histomark.ihc.readouts import Areas, within_nests
from histomark.ihc.settings import MarkerSettings
from histomark.runtime.fingerprints import fingerprint
from histomark.runtime.records import Record
from histomark.slides.frames import Scale, overview_mask
from histomark.slides.masks import grown
from histomark.slides.reader import Slide
from histomark.slides.shapes import MAX_COORDINATE, repaired
from histomark.slides.tissue import find_tissue

REVIEW, LOGS = "review", "edits"
SAME_CELL_UM = 3.0
"""Two centres that lie closer than this are one cell."""

AREA_EDITS = ("include", "exclude", "check")
CELL_EDITS = ("classify", "add", "remove")
DECISIONS = {"accept": "accepted", "override": "overridden", "reject": "rejected"}
REVIEW_COLUMNS = ("review", "reviewer", "reviewed_at", "review_reason", "corrections")

_NUCLEUS_UM, _PATCH_UM, _PATCH_MPP = 3.0, 80.0, 0.5  # for measuring a cell that is added
_SEARCHED_UM, _COVER_UM = 50.0, 8.0
_SAME_LOOK = 8  # grey levels
_BLOCKS = 64

Coordinate = Annotated[float, Field(gt=-MAX_COORDINATE, lt=MAX_COORDINATE)]
Words = Annotated[str, StringConstraints(strip_whitespace=True, max_length=2000)]


class Event(BaseModel):
    """One step of a review. `points` hold one cell's centre, or the corners of an area.

    `target` is the step that is undone or redone. `call` is the result that was on screen at a
    sign-off, and `value` the one that overrides it. `cells` are those that the reviewer saw in an
    area that teaches them, each with its class.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    id: Annotated[str, StringConstraints(pattern=r"^[\w-]{1,64}$")]
    action: Literal[
        "include",
        "exclude",
        "check",
        "classify",
        "add",
        "remove",
        "undo",
        "redo",
        "accept",
        "override",
        "reject",
    ]
    reviewer: Words
    time: str = ""
    points: list[tuple[Coordinate, Coordinate]] = Field([], max_length=20_000)
    cell_class: str = ""
    cells: list[tuple[Coordinate, Coordinate, str]] = []
    target: str = ""
    call: str = ""
    value: Words = ""
    reason: Words = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        one_cell = self.action in CELL_EDITS and len(self.points) == 1
        if not self.reviewer:
            raise ValueError("Give the reviewer's name")
        if self.action in (*AREA_EDITS, *CELL_EDITS) and not one_cell:
            if self.action == "add":
                raise ValueError("A cell is added at one point")
            if len(self.points) < 3 or not self.area.area:
                raise ValueError("The outline encloses no area")
        if self.action in ("classify", "add") and self.cell_class not in CLASSES:
            raise ValueError(f"A cell's class is one of {', '.join(CLASSES)}")
        if self.action in ("override", "reject") and not self.reason:
            raise ValueError("Give a reason")
        if self.action == "override" and not self.value:
            raise ValueError("Give the result that replaces the computed one")
        return self

    @cached_property
    def area(self) -> BaseGeometry:
        """What the points enclose."""
        area = repaired(shapely.Polygon(self.points)).buffer(0)
        shapely.prepare(area)
        return area


class Review(Record):
    """`edits/<slide>.json`. `size` and `look` tell this slide from another of its name.

    `last_call` is the corrected result at the last step, and holds only for the automatic result
    whose digest is `basis`. It spares the worklist a rescoring, and no table uses it.
    """

    what = "review"
    remedy = "Restore it from a backup, or move it away to review that slide afresh."

    slide: str
    size: tuple[int, int] | None = None
    look: list[int] = []
    events: list[Event] = []
    basis: str = ""
    last_call: str = ""

    @property
    def edits(self) -> list[Event]:
        """The corrections that are in effect, in order."""
        return _in_effect(self.events)

    @property
    def redoable(self) -> str:
        """The correction that was undone last, unless a new one has been made since."""
        undone: list[str] = []
        for event in self.events:
            if event.action == "undo":
                undone.append(event.target)
            elif event.action == "redo":
                undone = [each for each in undone if each != event.target]
            elif event.action not in DECISIONS:
                undone = []
        return undone[-1] if undone else ""

    @property
    def decision(self) -> Event | None:
        """The latest sign-off."""
        return next((e for e in reversed(self.events) if e.action in DECISIONS), None)

    def state(self, call: str | None) -> str:
        """Where the review stands, given today's corrected result, or None if that is not known.

        A sign-off lapses when the corrections change, and an acceptance when its result does.
        """
        if (decision := self.decision) is None:
            return "corrected" if self.edits else "unreviewed"
        then = _in_effect(self.events[: [e.id for e in self.events].index(decision.id)])
        signed, now = ([e.id for e in each if e.action != "check"] for each in (then, self.edits))
        lapsed = signed != now or (decision.action == "accept" and call != decision.call)
        return "recheck" if lapsed and decision.action != "reject" else DECISIONS[decision.action]

    def of_slide(self, slide: Slide) -> Self:
        """The review, tied to this slide. One that was made on another is refused."""
        look = slide.read(0, 0, slide.width, slide.height, (8, 8))[..., 1].ravel().tolist()
        size = (slide.width, slide.height)
        if self.size is None:
            return self.model_copy(update={"size": size, "look": look})
        differences = (abs(then - now) for then, now in zip(self.look, look, strict=False))
        if self.size != size or max(differences, default=0) > _SAME_LOOK:
            raise SlideError(
                f"The review of '{self.slide}' was made on another slide of that name. Use that "
                f"slide, or move {LOGS}/{self.slide}.json out of the review's folder."
            )
        return self


def _in_effect(events: Sequence[Event]) -> list[Event]:
    last = {event.target: event.action for event in events if event.target}
    edits = (event for event in events if event.action in (*AREA_EDITS, *CELL_EDITS))
    return [edit for edit in edits if last.get(edit.id) != "undo"]


def review_folder(given: Path) -> Path:
    """The value of `--review`: the folder of reviews, or the one that was viewed."""
    for folder in (given, given / REVIEW):
        if (folder / LOGS).is_dir():
            return folder
    raise InputError(
        f"{given} holds no reviews. Give the folder that you opened with `histomark view`, after "
        "a slide has been corrected or signed off there."
    )


def review_path(folder: Path, name: str) -> Path:
    """Where a slide's log is kept."""
    return folder / LOGS / f"{name}.json"


def load_review(folder: Path, name: str) -> Review:
    """A slide's review, which is empty if it has none."""
    path = review_path(folder, name)
    review = Review.load(path) if path.exists() else Review(slide=name)
    return review.model_copy(update={"slide": name})  # it may have been renamed with its slide


def review_digest(folder: Path | None, name: str) -> str | None:
    """A digest that changes with every step of the slide's review."""
    if folder is None:
        return None
    return fingerprint([event.model_dump() for event in load_review(folder, name).events])


def changes_table(folder: Path, names: Iterable[str]) -> pd.DataFrame:
    """Who changed what and when: one row for each step, with its place in level-0 pixels."""
    rows = []
    for name in names:
        review = load_review(folder, name)
        standing = {event.id for event in (*review.edits, review.decision) if event}
        steps = {event.id: step for step, event in enumerate(review.events, 1)}
        for event in review.events:
            x, y = np.mean(event.points, axis=0).round(1) if event.points else (None, None)
            shape = "" if not event.points else "cell" if len(event.points) == 1 else "area"
            rows.append(
                event.model_dump()
                | {"slide": name, "step": steps[event.id], "of_step": steps.get(event.target)}
                | {"shape": shape, "x": x, "y": y, "in_effect": event.id in standing}
            )
    columns = ["slide", "step", "time", "reviewer", "action", "shape", "cell_class", "x", "y"]
    columns += ["of_step", "call", "value", "reason", "in_effect"]
    return pd.DataFrame(rows, columns=columns).astype({"of_step": "Int64"})


def scored_region(edits: Sequence[Event]) -> BaseGeometry | None:
    """What was included, or else everything, less what was excluded. None if neither was drawn."""
    included, excluded = ([e.area for e in edits if e.action == a] for a in ("include", "exclude"))
    if not (included or excluded):
        return None
    everything = shapely.box(*[-MAX_COORDINATE] * 2, *[MAX_COORDINATE] * 2)
    return shapely.union_all(included or [everything]).difference(shapely.union_all(excluded))


def call_text(value: Any) -> str:
    """A result as the reviewer sees and signs it. Empty if there is none."""
    if isinstance(value, str):
        return value
    return "" if pd.isna(value) else f"{value:.1f}"


@dataclass(frozen=True)
class Corrected:
    """Every cell that was found, and then each that was added, with its corrected class.

    `kept` cells count. `missed` corrections name a place where there is no cell any more.
    """

    table: pd.DataFrame
    xy: Floats
    kept: Mask
    removed: Mask
    changed: Mask
    added: list[Cells]
    areas: Areas
    outlined: bool
    missed: int

    @property
    def found(self) -> int:
        """The number of rows that the stored table has."""
        return len(self.table) - len(self.added)

    @cached_property
    def cells(self) -> pd.DataFrame:
        """The rows that count."""
        return self.table.copy(deep=False) if self.kept.all() else self.table[self.kept].copy(False)

    def batches(self, cells: pd.DataFrame, outline_path: Path) -> Iterator[Cells]:
        """`cells`, which may have gained columns, with their outlines: as `stream_cells` gives."""
        whole = cells if self.kept.all() else cells.reindex(self.table.index)
        for batch in stream_cells(whole, outline_path):
            yield batch.select(self.kept[batch.table.index])
        for row, added in enumerate(self.added, self.found):
            if self.kept[row]:
                yield replace(added, table=whole.iloc[[row]])


class Corrector:
    """Applies corrections to one slide's stored cells, and remembers what was slow to work out.

    It reads the columns that the marker scores, and those in `also`.
    """

    def __init__(
        self,
        cells_path: Path,
        record: SlideCells,
        slide: Slide | None,
        marker: Marker | None,
        scoring: MarkerSettings,
        also: Iterable[str] = (),
    ) -> None:
        self.record, self.slide, self.marker, self.scoring = record, slide, marker, scoring
        needed = ("x_um", "y_um", "cell_class", "piece", "in_epithelium", "cell_area_um2")
        columns = dict.fromkeys((*needed, *(marker.cell_columns if marker else ()), *also))
        self.table = read_cells(cells_path, columns)
        stored = self.table["cell_class"].astype("category")
        self.classes = list(dict.fromkeys([*CLASSES, *stored.cat.categories]))
        self.table["cell_class"] = stored.cat.set_categories(self.classes)
        self.mpp = record.mpp or 1.0
        self.xy = np.ascontiguousarray(self.table[["x_um", "y_um"]].to_numpy(float)) / self.mpp
        self._order = np.argsort(self.xy[:, 1])
        self._x, self._y = np.ascontiguousarray(self.xy[self._order].T)
        self._inside: dict[str, Ints] = {}
        self._measured: dict[tuple[float, float, str], Cells] = {}

    def in_box(self, left: float, top: float, right: float, bottom: float) -> Ints:
        """The stored rows whose centres lie in a level-0 box."""
        band = slice(*np.searchsorted(self._y, (top, bottom)))
        return self._order[band][(self._x[band] >= left) & (self._x[band] < right)]

    def in_area(self, area: BaseGeometry, added: Floats) -> Ints:
        """The rows whose centres lie in an area, among the stored cells and those at `added`."""
        if area.is_empty:
            return np.empty(0, int)
        if (key := fingerprint(area.wkb_hex)) not in self._inside:
            rows = self.in_box(*area.bounds)
            self._inside[key] = rows[_contains(area, self.xy[rows])].astype(np.int32)
        inside = np.flatnonzero(shapely.contains_xy(area, added)) + len(self.xy)
        return np.concatenate([self._inside[key], inside])

    def nearest(self, point: tuple[float, float], added: Floats, reach_um: float) -> Ints:
        """The row of the cell that is nearest to a point, or no row if none is within reach."""
        reach = reach_um / self.mpp
        rows = self.in_box(*np.subtract(point, reach), *np.add(point, reach))
        distance = np.hypot(*(np.vstack([self.xy[rows], added]) - point).T)
        rows = np.concatenate([rows, np.arange(len(added)) + len(self.xy)])
        closest = np.argsort(distance)[:1]
        return rows[closest[distance[closest] <= reach]]

    def correct(self, edits: Sequence[Event]) -> Corrected:
        """The cells and areas after these corrections."""
        table, xy, added, removed, touched, missed = self._edit_cells(edits)
        kept, included = ~removed, np.zeros(len(xy), bool)
        for edit in edits:
            if edit.action in ("include", "exclude"):
                rows = self.in_area(edit.area, xy[len(self.xy) :])
                included[rows] |= edit.action == "include"
                kept[rows] &= edit.action == "include"
        if outlined := any(edit.action == "include" for edit in edits):
            kept &= included
        if "in_epithelium" in table and touched.any():
            table["in_epithelium"] = self._in_epithelium(table, xy, touched, removed)
        areas = self._areas(table, xy, kept, edits)
        outlined |= self.record.outlined
        return Corrected(table, xy, kept, removed, touched, added, areas, outlined, missed)

    def score(self, corrected: Corrected, *, brief: bool = False) -> SlideScore:
        """The marker's score of the corrected cells, before any sign-off."""
        assert self.marker is not None
        flags = list(self.record.flags)
        if corrected.missed:
            flags.append(f"{corrected.missed} of the corrections now lie on no cell")
        return self.marker.score(
            corrected.cells,
            corrected.areas,
            self.scoring,
            outlined=corrected.outlined,
            flags=flags,
            brief=brief,
        )

    def reviewed(self, review: Review) -> tuple[Corrected, SlideScore]:
        """The corrected cells, and their score with the sign-off and the review's columns."""
        assert self.marker is not None
        if review.events and self.slide is None:
            raise SlideError("A review is tied to places on the slide. Give the slide too.")
        if review.events and self.slide is not None:
            review.of_slide(self.slide)
        corrected = self.correct(review.edits)
        scored = self.score(corrected)
        automatic = self.score(self.correct([]), brief=True) if review.edits else scored
        return corrected, signed_off(scored, automatic.summary, review, self.marker)

    def prepare(self) -> None:
        """Do now what would slow the first correction: find the tissue, and load compiled code."""
        if self.record.stroma_mm2 is not None:
            _ = self.searched
        _ = self._found_mm2
        self._measure(0, 0, CLASSES[0])

    @cached_property
    def searched(self) -> tuple[Mask, Scale]:
        """The tissue in which cells were looked for, on the slide's overview."""
        overview = self._pixels().overview()
        tissue = find_tissue(overview).mask
        stated_mm2 = (self.record.epithelium_mm2 or 0) + (self.record.stroma_mm2 or 0)
        if tissue.sum() * (overview.mpp / 1000) ** 2 > 1.01 * stated_mm2:
            # The slide was scored inside regions, which are not kept. Its cells show where.
            near = np.zeros_like(tissue)
            x, y = (self.xy / overview.scale).astype(int).clip(0, np.array(near.shape[::-1]) - 1).T
            near[y, x] = True
            tissue = tissue & grown(near, round(_SEARCHED_UM / overview.mpp))
        return tissue, overview.scale

    def _edit_cells(
        self, edits: Sequence[Event]
    ) -> tuple[pd.DataFrame, Floats, list[Cells], Mask, Mask, int]:
        before = self.table["cell_class"].cat.codes.to_numpy()
        codes = np.append(before, np.zeros(sum(e.action == "add" for e in edits), before.dtype))
        removed, places, missed = np.zeros(len(codes), bool), np.empty((0, 2)), 0
        added: list[Cells] = []
        for edit in (edit for edit in edits if edit.action in CELL_EDITS):
            if len(edit.points) > 1:
                rows = self.in_area(edit.area, places)
            elif not len(rows := self.nearest(edit.points[0], places, SAME_CELL_UM)):
                if edit.action != "add":
                    missed += edit.action == "classify"
                    continue
                rows = np.array([len(before) + len(added)])
                added.append(self._measure(*edit.points[0], edit.cell_class))
                places = np.vstack([places, edit.points])
            if edit.action != "classify":
                removed[rows] = edit.action == "remove"
            if edit.action != "remove":
                codes[rows] = self.classes.index(edit.cell_class)
        total, table = len(before) + len(added), self.table.copy(deep=False)
        if added:
            new = pd.concat([cell.table for cell in added]).reindex(columns=table.columns)
            table = pd.concat([table, new.astype(table.dtypes)], ignore_index=True)
        table["cell_class"] = pd.Categorical.from_codes(codes[:total], self.classes)
        touched = np.append(codes[: len(before)] != before, np.ones(len(added), bool))
        xy = np.vstack([self.xy, places]) if added else self.xy
        return table, xy, added, removed[:total], touched, missed

    def _measure(self, x: float, y: float, cell_class: str) -> Cells:
        """Grow a cell round a clicked centre, between its neighbours, and measure it."""
        if (x, y, cell_class) in self._measured:
            return self._measured[x, y, cell_class]
        slide, stain = self._pixels(), self.record.stain
        side, step = round(_PATCH_UM / _PATCH_MPP), _PATCH_MPP / self.mpp
        corner = np.round(np.array([x, y]) / step - side / 2) * step
        pixels = slide.read(corner[0], corner[1], side * step, side * step, (side, side))
        rows = self.in_box(*corner, *(corner + side * step))
        nuclei = np.zeros((side, side), np.int32)
        for label, centre in enumerate((np.vstack([self.xy[rows], [x, y]]) - corner) / step, 1):
            at = np.round(16 * (centre - 0.5)).astype(int).tolist()
            cv2.circle(nuclei, at, round(16 * _NUCLEUS_UM / _PATCH_MPP), label, -1, shift=4)
        names = [*self.table["cell_class"].iloc[rows], cell_class]
        classes = np.array([CLASSES.index(n) if n in CLASSES else 0 for n in names], np.uint8)
        stains = self.record.stains or default_stains(stain)
        cells = grow_cells(pixels, nuclei, classes, stain, stains, _PATCH_MPP)
        cell = measure_cells(
            pixels,
            FoundCells(cells, nuclei, classes),
            _PATCH_MPP,
            stain,
            stains,
            faint_od=self.scoring.ring_od,
            corner_um=(corner[0] * self.mpp, corner[1] * self.mpp),
        ).select(np.array([len(rows)]))
        neighbour = self.table["piece"].iloc[self.nearest((x, y), self.xy[:0], 4 * _PATCH_UM)]
        cell.table[["x_um", "y_um"]] = x * self.mpp, y * self.mpp
        cell.table["piece"] = next(iter(neighbour), 0)
        cell.table["in_epithelium"] = False
        self._measured[x, y, cell_class] = cell
        return cell

    def _in_epithelium(self, table: pd.DataFrame, xy: Floats, touched: Mask, removed: Mask) -> Mask:
        """A new tumour cell is in epithelium, and a new lymphocyte is if tumour surrounds it."""
        tumour = (table["cell_class"] == "tumour").to_numpy() & ~removed
        inside = np.where(touched, tumour, table["in_epithelium"].to_numpy(bool))
        squares = (xy * self.mpp // _SEARCHED_UM).astype(np.int64)
        x, y = (squares - squares.min(axis=0)).T
        near = np.zeros((y.max() + 1, x.max() + 1), bool)
        near[y[touched], x[touched]] = True
        asked = touched & (table["cell_class"] == "lymphocyte").to_numpy()
        around = tumour & grown(near, 2)[y, x]
        inside[asked] = within_nests(xy[asked] * self.mpp, xy[around] * self.mpp)
        return inside

    def _areas(self, table: pd.DataFrame, xy: Floats, kept: Mask, edits: Sequence[Event]) -> Areas:
        """Epithelium follows the tumour cells, and tissue the outlines."""
        record = self.record
        epithelium, stroma = np.array([record.epithelium_mm2, record.stroma_mm2], float).tolist()
        if not edits:
            return Areas(epithelium, stroma)
        tissue = epithelium + stroma
        if (region := scored_region(edits)) is not None and not math.isnan(tissue):
            mask, scale = self.searched
            inside = np.count_nonzero(mask & overview_mask(region, mask.shape, scale))
            tissue *= inside / max(int(np.count_nonzero(mask)), 1)
        cells_mm2, covered_mm2 = self._found_mm2
        tumour = (table["cell_class"] == "tumour").to_numpy() & kept
        if math.isclose(cells_mm2, epithelium, rel_tol=1e-4):
            epithelium = _cells_mm2(table, tumour)
        else:  # it was measured on a map, which is not kept
            now = _covered_mm2(xy[tumour] * self.mpp)
            epithelium = epithelium * now / covered_mm2 if covered_mm2 else epithelium + now
        return Areas(epithelium, float(np.maximum(tissue - epithelium, 0)))

    @cached_property
    def _found_mm2(self) -> tuple[float, float]:
        """The area of the stored tumour cells, and that which they cover."""
        tumour = (self.table["cell_class"] == "tumour").to_numpy()
        return _cells_mm2(self.table, tumour), _covered_mm2(self.xy[tumour] * self.mpp)

    def _pixels(self) -> Slide:
        if self.slide is None:
            raise SlideError("These corrections need the slide itself, and it is not open.")
        return self.slide


def _covered_mm2(xy_um: Floats) -> float:
    """The area of the squares that hold these centres, with the gaps between neighbours filled."""
    if not len(xy_um):
        return 0.0
    x, y = ((values / _COVER_UM).astype(np.int64) for values in xy_um.T)
    x, y = x - x.min() + 2, y - y.min() + 2
    held = np.zeros((y.max() + 3, x.max() + 3), np.uint8)
    held[y, x] = 1
    filled = cv2.morphologyEx(held, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    return np.count_nonzero(filled) * (_COVER_UM / 1000) ** 2


def _cells_mm2(table: pd.DataFrame, rows: Mask) -> float:
    if "cell_area_um2" not in table:
        return math.nan
    return float(np.nansum(table["cell_area_um2"].to_numpy()[rows], dtype=float)) / 1e6


def _contains(area: BaseGeometry, xy: Floats) -> Mask:
    """Which points lie in an area. Among many, only those near its edge are tested singly."""
    if len(xy) < 8 * _BLOCKS**2:
        return shapely.contains_xy(area, xy)
    low, high = np.reshape(area.bounds, (2, 2))
    step = (high - low) / _BLOCKS
    corners = low + step * np.indices((_BLOCKS, _BLOCKS)).reshape(2, -1).T
    blocks = shapely.box(*(corners - 1e-3).T, *(corners + step + 1e-3).T)
    whole, partly = shapely.contains_properly(area, blocks), shapely.intersects(area, blocks)
    block = ((xy - low) / step).astype(int).clip(0, _BLOCKS - 1) @ (_BLOCKS, 1)
    inside, unsure = whole[block], (partly & ~whole)[block]
    inside[unsure] = shapely.contains_xy(area, xy[unsure])
    return inside


def signed_off(
    scored: SlideScore, automatic: dict[str, Any], review: Review, marker: Marker
) -> SlideScore:
    """A score with the reviewer's decision applied, and with the columns that say who made it."""
    summary, readouts, pieces = dict(scored.summary), scored.readouts, scored.pieces
    computed = call_text(summary[marker.call])
    state, decision, note = review.state(computed), review.decision, ""
    if state == "rejected":
        summary, pieces = dict.fromkeys(summary), []
        readouts, note = dict.fromkeys(readouts, math.nan), "rejected by the reviewer"
    elif decision and state == "overridden" and decision.value != computed:
        # A group such as "HER2-low" was derived from the result that is overridden.
        summary |= {key: None for key, value in summary.items() if isinstance(value, str)}
        summary[marker.call] = decision.value if marker.categories else float(decision.value)
        note = f"overridden by the reviewer: the cells give {computed or 'no result'}"
    elif state == "recheck":
        note = "changed since it was signed off, so it needs a new sign-off"
    last = decision if state in DECISIONS.values() else next(reversed(review.events), None)
    who = (last.reviewer, last.time, last.reason) if last else ("", "", "")
    corrections = sum(edit.action != "check" for edit in review.edits)
    summary |= {f"automatic_{marker.call}": automatic[marker.call]}
    summary |= dict(zip(REVIEW_COLUMNS, (state, *who, corrections), strict=True))
    summary["flags"] = "; ".join(filter(None, [note, scored.summary["flags"]]))
    return replace(scored, summary=summary, readouts=readouts, pieces=pieces)
