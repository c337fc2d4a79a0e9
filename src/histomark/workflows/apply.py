"""Group a cohort's patients by a locked rule and, where their outcomes are known, test it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histomark.cohorts.trials import Columns, Trial, read_trial
from histomark.cohorts.values import header_key, levels, meaning
from histomark.recipes.rule import RULE_FILE, Rule, load_rule
from histomark.reports.biomarkers import write_test_report
from histomark.runtime.errors import InputError
from histomark.runtime.files import read_csv, write_csv, write_json
from histomark.runtime.fingerprints import file_digest, fingerprint
from histomark.runtime.outputs import claim, clear
from histomark.stats.group_outcomes import compare_arms, compare_groups, reversed_outcomes
from histomark.workflows import trial_groups as shared

log = logging.getLogger("histomark")

RESULTS = ("metrics.json", *shared.RESULTS)
CONTROL_WORDS = {"control", "placebo", "standard", "soc", "observation", "none", "no", "0"}
# Two cohorts may number their patients alike. Their values then agree far less often than this.
SAME_PATIENTS = 0.9
UNCHECKED_PATIENTS = (
    "The rule is not in the folder of its search, so it was not checked that none of these "
    "patients chose it."
)


@dataclass(frozen=True, eq=False)
class Applied:
    """The content of `groups.csv` and, if there were outcomes, of `metrics.json`."""

    groups: pd.DataFrame
    metrics: dict[str, Any] | None


def apply(
    rule: str | Path,
    table: str | Path,
    out: str | Path,
    *,
    time: str | None = None,
    event: str | None = None,
    response: str | None = None,
    outcomes: str | Path | None = None,
    event_value: str | None = None,
    response_value: str | None = None,
    patient_column: str | None = None,
    where: Sequence[str] = (),
    arm: str | None = None,
    control: str | None = None,
    change: str | None = None,
    category: str | None = None,
    density: str | None = None,
    overwrite: bool = False,
) -> Applied:
    """Write `groups.csv` and, with outcomes, `metrics.json` and `report.html`.

    With no outcome named, the rule's own columns are used where the tables have them.
    """
    locked, table, out, where = load_rule(Path(rule)), Path(table), Path(out), shared.as_list(where)
    asked = Columns(time, event, response, change, category, arm)
    expect = [locked.readout, *locked.discovery.columns.values(), *asked.given.values()]
    everyone = read_trial(table, outcomes, expect=expect, patient_column=patient_column)
    name = everyone.table.column(locked.readout, remedy="The rule needs that readout.")
    unchecked = locked.check_scoring(table)
    trial = everyone.where(where)
    values = trial.readouts([name], locked.pool)[name]
    if values.isna().all():
        raise InputError(f"Column '{name}' of {table} has no value for any of these patients.")

    same_table = shared.column_fingerprint(trial, name) == locked.discovery.fingerprint
    columns = _columns(asked, locked, trial)
    if same_table:
        # Another cohort may use the same codes the other way round.
        event_value = event_value or _stored_value(locked, columns, "event")
        response_value = response_value or _stored_value(locked, columns, "response")
    try:
        known = trial.outcomes(columns, event_value, response_value)
    except InputError as error:
        if asked.given or outcomes or event_value or response_value:
            raise
        log.warning("The patients are grouped, but the rule is not tested. %s", error)
        columns, known = Columns(), pd.DataFrame(index=trial.ids)
    tested = bool(columns.time or columns.response)
    if not tested and (asked.given or outcomes):
        raise InputError(
            "Name the outcomes to test with --time COL --event COL, or --response COL."
        )
    shared.check_levels(known, columns)
    drawn = shared.read_density(trial, density, locked.pool)
    patients = shared.grouped(locked, values, known, drawn)
    control = _control(patients.dropna(subset="value"), columns, control, required=arm is not None)

    if (out / "cutpoints.csv").exists():
        raise InputError(f"{out} holds a search, whose report would be lost. Choose another -o.")
    shared.protect_inputs(out, RESULTS, trial)
    settings = {
        "rule": fingerprint(locked.model_dump()),
        "tables": [file_digest(rows.table.path) for rows in trial.sources],
        "columns": columns.given,
        "where": where,
        "density": density,
        "values": [event_value, response_value, control, patient_column],
    }
    claim(out, "apply", settings, results=RESULTS, overwrite=overwrite)
    clear(out, RESULTS)
    groups = shared.groups_table(patients)
    write_csv(out / "groups.csv", groups)
    trial = trial.without(values.index[values.isna()], f"no value for {name}")
    left_out = _untested(trial, patients, columns)
    write_csv(out / "left_out.csv", left_out)
    notes = shared.notes(trial, known)
    for note in (*unchecked, *notes[len(trial.notes) :]):
        log.warning("%s", note)
    if not tested:
        return Applied(groups, None)

    metrics = compare_groups(patients)
    if control is not None:
        metrics["interaction"] = compare_arms(patients, control)
    searched = _discovery_values(Path(rule))
    seen, doubts = _recognised(values.dropna(), searched)
    if same_table and (doubts or searched is None or not searched.index.isin(everyone.ids).any()):
        seen, doubts = len(trial.ids.intersection(_discovery_patients(everyone, locked))), []
    if seen:
        log.warning("%d of these patients chose the rule, so this test is not independent.", seen)
    metrics |= {"discovery_patients": seen, "reversed": reversed_outcomes(metrics, locked.benefit)}
    write_json(out / "metrics.json", metrics)
    summary = {
        "discovery_patients": seen,
        "columns": columns.given,
        "where": where,
        "density": name if drawn is None else drawn.name,
        "notes": [*doubts, *unchecked, *notes],
    }
    write_test_report(out, summary, metrics, left_out, locked, patients)
    return Applied(groups, metrics)


def _columns(asked: Columns, rule: Rule, trial: Trial) -> Columns:
    """Fill in the columns that the user did not name."""
    stored = {part: name for part, name in rule.discovery.columns.items() if trial.has(name)}
    if asked.time or asked.response:
        stored = {part: stored[part] for part in ("change", "category") if part in stored}
    elif not {"time", "event"} <= set(stored):
        stored = {part: name for part, name in stored.items() if part not in ("time", "event")}
    columns = Columns(**(stored | asked.given))
    if columns.arm is None and (columns.time or columns.response) and trial.has("arm"):
        return replace(columns, arm="arm")
    return columns


def _stored_value(rule: Rule, columns: Columns, part: str) -> str | None:
    names = {header_key(each.get(part, "")) for each in (rule.discovery.columns, columns.given)}
    return getattr(rule.discovery, f"{part}_value") if len(names) == 1 else None


def _control(
    patients: pd.DataFrame, columns: Columns, named: str | None, *, required: bool
) -> str | None:
    """Give the arm that the others are compared with, or None if there is no second arm."""
    if columns.arm is None:
        if named:
            raise InputError(f"--control '{named}' needs a column of arms. Name it with --arm.")
        return None
    arms = {meaning(arm): arm for arm in sorted(patients["arm"].dropna().unique())}
    has = f"Column '{columns.arm}' has the values {levels(patients['arm'])} in these patients."
    if named and meaning(named) not in arms:
        raise InputError(f"{has} --control '{named}' is not one of them.")
    if len(arms) < 2:
        if required:
            raise InputError(f"{has} An interaction needs two arms. Leave out --arm.")
        return None
    return arms[meaning(named) if named else min(arms, key=lambda arm: arm not in CONTROL_WORDS)]


def _untested(trial: Trial, patients: pd.DataFrame, columns: Columns) -> pd.DataFrame:
    """List who is left out, with those who have a group but are missing from a test."""
    for part in ("time", "event", "arm"):
        if part in patients:
            reason = f"grouped, but no value for {columns.given[part]}"
            trial = trial.without(patients.index[patients[part].isna()], reason)
    return trial.left_out


def _discovery_patients(trial: Trial, rule: Rule) -> pd.Index:
    """Give those of the rule's own table that it was chosen on. If in doubt, that is everyone."""
    try:
        return trial.where(rule.discovery.where).ids
    except InputError:
        return trial.ids


def _discovery_values(rule: Path) -> pd.Series | None:
    """Give the values of those who chose the rule, which its search lists beside it."""
    folder = rule if rule.is_dir() else rule.parent
    if not (folder / "cutpoints.csv").exists() or not (rule.is_dir() or rule.name == RULE_FILE):
        return None
    try:
        return read_csv(folder / "groups.csv", ["value"]).set_index("patient")["value"].dropna()
    except (OSError, ValueError, KeyError):
        return None


def _recognised(values: pd.Series, searched: pd.Series | None) -> tuple[int, list[str]]:
    """Count the patients who have both a name and a value from the search, and voice any doubt."""
    if searched is None:
        return 0, [UNCHECKED_PATIENTS]
    searched = searched[searched.index.isin(values.index)]
    # A table that is saved again may lose digits.
    equal = np.isclose(values[searched.index], searched, rtol=1e-4, atol=0)
    if searched.empty or equal.mean() >= SAME_PATIENTS:
        return len(searched), []
    if searched.index.str.startswith("line ").all():
        return 0, ["With no identifiers, patients who chose the rule may go unrecognised here."]
    return 0, [
        f"{len(searched)} of these patients have the identifier of one who chose the rule, though "
        "the values differ. If they are the same people, this is not an independent test."
    ]
