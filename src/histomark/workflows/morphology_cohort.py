"""Compare the patients whose slides `morphology` has measured, and write the cohort's files."""

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from histomark.explanations.comparison import Comparison, compare_patients
from histomark.explanations.texture import TEXTURES
from histomark.reports.morphology import Study, headline, write_report
from histomark.runtime.errors import InputError
from histomark.runtime.files import read_csv, write_csv
from histomark.stats.group_tests import FALSE_DISCOVERY_RATE
from histomark.workflows.explained_cohort import ExplainedCohort
from histomark.workflows.morphology_slides import MeasureTiles, slide_record


@dataclass(frozen=True, eq=False)
class MorphologyResult:
    """The rows of `tests.csv`, `patients.csv` and `status.csv`, and the finding in a sentence.

    `status` has a shard's own slides. The other tables are empty while other shards have any left.
    """

    folder: Path
    tests: pd.DataFrame
    patients: pd.DataFrame
    status: pd.DataFrame
    finding: str

    def __str__(self) -> str:
        return self.finding


def compare_cohort(
    explained: ExplainedCohort,
    task: MeasureTiles,
    status: pd.DataFrame,
    *,
    by: str,
    clusters: int,
    per_cell: bool,
    umap: bool,
) -> MorphologyResult:
    """Write `tests.csv`, `patients.csv` and the report, from the `status` of every slide."""
    out, choice, records = task.out, task.choice, _records(status, explained)
    by_tile = by == "call" and choice.rule == "confident"
    records["group"], groups = _groups(records, explained, by)
    patients = _patients(records, out, by_tile)
    slides_of = records[records["tiles"] > 0].groupby("patient")["slide"]

    def measured(row: Hashable) -> tuple[pd.DataFrame, pd.DataFrame]:
        patient, group = patients.loc[row, ["patient", "group"]]
        return _measurements(out, slides_of.get_group(patient), group if by_tile else None)

    found = compare_patients(
        patients, measured, clusters=clusters, per_cell=per_cell, seed=choice.seed
    )
    study = Study(
        target=explained.model.target.name,
        groups=groups,
        choice=choice,
        cells_from=task.cells_from,
        texture_mpp=task.texture_mpp,
        by_call=by == "call",
        per_cell=per_cell,
        umap=umap,
    )
    tests, summaries = _tests_table(found, study), _patients_table(patients, found, groups)
    write_csv(out / "tests.csv", tests)
    write_csv(out / "patients.csv", summaries)
    records["preview"] = [slide_record(out, name).files["previews"] for name in records["slide"]]
    write_report(out, study, found, tests, patients, records, status)
    return MorphologyResult(out, tests, summaries, status, headline(study, tests, patients))


def _records(status: pd.DataFrame, explained: ExplainedCohort) -> pd.DataFrame:
    """A row for each slide that was read, with its patient's truth, call and site."""
    out, done = explained.out, status[status["status"] == "ok"]
    if not done["tiles"].sum():
        raise InputError(
            f"No tile could be measured. {status['slide'][0]}: {status['message'][0]} "
            f"See {out / 'status.csv'}."
        )
    sites, rows = explained.cohort.patients.get("site", {}), []
    owners = {case.name: case.patient for case in explained.cases}
    for name, tiles in zip(done["slide"], done["tiles"], strict=True):
        record, patient = slide_record(out, name).read(), owners[name]
        if pd.isna(site := sites.get(patient.name)):
            site = patient.earlier.get("site") or None
        own = {"patient": patient.name, "truth": patient.truth, "site": site}
        rows.append(
            own | {"slide": name, "tiles": tiles} | {k: record[k] for k in ("score", "call")}
        )
    return pd.DataFrame(rows)


def _groups(
    records: pd.DataFrame, explained: ExplainedCohort, by: str
) -> tuple[pd.Series, tuple[str, str]]:
    """Each slide's group (0, 1 or NaN), and the names of the two groups."""
    target = explained.model.target
    if target.classes:
        assert explained.output is not None
        first, *more = (name for k, name in enumerate(target.classes) if k != explained.output)
        wanted, values = target.classes[explained.output], records[by]
        group = (values == wanted).astype(float).where(values.notna())
        return group, (f"not {wanted}" if more else first, wanted)
    values = records["truth" if by == "truth" else "score"].astype(float)
    middle = values.groupby(records["patient"]).first().dropna().median()
    group = (values > middle).astype(float).where(values.notna())
    return group, (f"up to {middle:.3g}", f"above {middle:.3g}")


def _patients(records: pd.DataFrame, out: Path, by_tile: bool) -> pd.DataFrame:
    """The patients who have tiles. When tiles are grouped singly, one may be in both groups."""
    rows = records[records["tiles"] > 0]
    if by_tile:
        calls = [sorted(set(_tile_calls(_read_tiles(out, name)))) for name in rows["slide"]]
        rows = rows.assign(group=calls).explode("group").astype({"group": float})
    once = rows.drop_duplicates(["patient", "group"] if by_tile else "patient", ignore_index=True)
    return once[["patient", "site", "group"]]


def _read_tiles(out: Path, slide: str) -> pd.DataFrame:
    return read_csv(slide_record(out, slide).files["tiles"], ["tile", "tile_value", *TEXTURES])


def _tile_calls(tiles: pd.DataFrame) -> pd.Series:
    return (tiles["tile_value"] > 0.5).astype(float)


def _measurements(
    out: Path, slides: pd.Series, call: float | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """These slides' tiles and cells, or only those of the tiles with this call."""
    all_tiles, all_cells = [], []
    for name in slides:
        tiles = _read_tiles(out, name)
        cells = pd.read_parquet(slide_record(out, name).files["cells"])
        if call is not None:
            tiles = tiles[_tile_calls(tiles) == call]
        all_tiles.append(tiles)
        all_cells.append(cells[cells["tile"].isin(tiles["tile"])])
    return pd.concat(all_tiles, ignore_index=True), pd.concat(all_cells, ignore_index=True)


def _tests_table(found: Comparison, study: Study) -> pd.DataFrame:
    tests = found.tests.reset_index()
    if study.descriptive:
        tests = tests.drop(columns="q_within_sites", errors="ignore").assign(q_value=np.nan)
    tests.insert(2, "unit", [study.unit(subject) for subject in tests["subject"]])
    tests.insert(3, "group_0", study.groups[0])
    tests.insert(4, "group_1", study.groups[1])
    differs = tests["q_value"] <= FALSE_DISCOVERY_RATE
    return tests.assign(differs=differs, descriptive=study.descriptive)


def _patients_table(
    patients: pd.DataFrame, found: Comparison, groups: tuple[str, str]
) -> pd.DataFrame:
    names = [f"{subject}: {measure}" for subject, measure in found.summaries.columns]
    named = patients.assign(group=patients["group"].map(dict(enumerate(groups))))
    return named.join(found.summaries.set_axis(names, axis=1))
