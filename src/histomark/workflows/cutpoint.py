"""Search a table's readouts for a cut that separates outcomes, and lock the best as a rule."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from histomark.cohorts.readout_columns import choose_readouts
from histomark.cohorts.trials import Columns, Trial, read_trial
from histomark.recipes.rule import RULE_FILE, Rule, scoring_beside
from histomark.reports.biomarkers import write_discovery_report
from histomark.runtime.errors import InputError, some
from histomark.runtime.files import write_csv
from histomark.runtime.fingerprints import file_digest
from histomark.runtime.outputs import claim, clear
from histomark.stats.cut_protocol import Protocol, discover
from histomark.stats.readout_filters import MAX_CORRELATION, MIN_PATIENTS
from histomark.workflows import trial_groups as shared

log = logging.getLogger("histomark")

RESULTS = ("cutpoints.csv", RULE_FILE, *shared.RESULTS)
MODEL_NOTE = (
    "These scores come from a cross-validation, in which other patients' labels trained each "
    "patient's model. If those labels are this outcome, the p-values here are too small."
)


def cutpoint(
    table: str | Path,
    out: str | Path,
    *,
    time: str | None = None,
    event: str | None = None,
    response: str | None = None,
    outcomes: str | Path | None = None,
    readouts: Sequence[str] = (),
    event_value: str | None = None,
    response_value: str | None = None,
    patient_column: str | None = None,
    where: Sequence[str] = (),
    pool: str = "mean",
    objective: str | None = None,
    benefit: str = "either",
    min_share: float = 0.2,
    bootstraps: int = 50,
    folds: int = 5,
    repeats: int = 300,
    permutations: int = 1200,
    lock: str | None = None,
    change: str | None = None,
    category: str | None = None,
    density: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write `cutpoints.csv`, `rule.json` and `report.html`, and return the first, best row first.

    The `objective` is the log-rank statistic where there are times, and else the response rate.
    """
    table, out, where = Path(table), Path(out), shared.as_list(where)
    columns = Columns(time, event, response, change, category)
    objective = objective or ("logrank" if time else "response")
    protocol = Protocol(
        objective, benefit, min_share, bootstraps, folds, repeats, permutations, seed
    )
    if not (time if objective == "logrank" else response):
        raise InputError(
            "A cut needs an outcome: --time COL --event COL for the log-rank objective, or "
            "--response COL for the response objective."
        )
    expect = list(columns.given.values())
    trial = read_trial(table, outcomes, expect=expect, patient_column=patient_column).where(where)
    trial, known = _with_outcomes(trial, columns, objective, event_value, response_value)
    taken = trial.identifiers | set(filter(None, map(trial.table.find, expect)))
    names, not_readouts = choose_readouts(trial.table, shared.as_list(readouts), taken)
    values = trial.readouts(names, pool)
    if not readouts:
        not_readouts |= _copies_of_outcomes(values, known)
        values = values.drop(columns=list(not_readouts), errors="ignore")
    if not_readouts:
        log.warning("Not searched, unless --readouts names them: %s", some(not_readouts, 12))
    if lock and (lock := trial.table.column(lock)) not in values:
        raise InputError(f"--lock '{lock}' is not among the readouts: {some(values)}.")
    trial = trial.without(values.index[values.isna().all(axis=1)], "no value for any readout")
    _check_size(trial, protocol)
    values, known = values.loc[trial.ids], known.loc[trial.ids]
    shared.protect_inputs(out, RESULTS, trial)
    drawn, scoring = shared.read_density(trial, density, pool), scoring_beside(table)

    coding = {
        "columns": columns.given,
        "event_value": event_value,
        "response_value": response_value,
    }
    origin = coding | {"where": where, "protocol": asdict(protocol), "patients": len(values)}
    settings = origin | {
        "tables": [file_digest(rows.table.path) for rows in trial.sources],
        "patient_column": patient_column,
        "pool": pool,
        "readouts": sorted(names),
        "lock": lock,
        "density": density,
        "scoring": scoring,
    }
    claim(out, "cutpoint", settings, results=RESULTS, overwrite=overwrite)
    found = discover(values, known.filter(["time", "event", "response"]), protocol)

    clear(out, RESULTS)
    write_csv(out / "cutpoints.csv", found.table)
    searched = found.bootstrap_cuts.shape[1]
    summary: dict[str, Any] = origin | {
        "searched": searched,
        "pool": pool,
        "events": int(known["event"].sum()) if time else None,
        "not_readouts": not_readouts,
        "notes": shared.notes(trial, known),
    }
    if {"fold", "tiles"} <= set(trial.table.frame):
        summary["notes"].append(MODEL_NOTE)
    best = found.table.set_index("readout").loc[lock or found.table["readout"][0]]
    if pd.isna(best["cut"]):
        write_csv(out / "left_out.csv", trial.left_out)
        if found.table["cut"].notna().any():
            raise InputError(f"--lock '{lock}' is {best['note']}. Choose from {out}/cutpoints.csv.")
        write_discovery_report(out, summary, found.table, values, trial.left_out)
        return found.table

    name = str(best.name)
    discovery = origin | {
        "where": [_without_identifiers(text, trial) for text in where],
        "fingerprint": shared.column_fingerprint(trial, name),
        "readouts_searched": searched,
        "p_adjusted": best["p_adjusted"] if permutations else None,
    }
    locked = {"readout": name, "cut": best["cut"], "benefit": best["benefit"], "pool": pool}
    rule = Rule.model_validate(locked | {"scoring": scoring, "discovery": discovery})
    rule.save(out)
    patients = shared.grouped(rule, values[name], known, drawn)
    if protocol.cross_validates:
        patients["held_out"] = found.held_out(name)
    left_out = trial.without(values.index[values[name].isna()], f"no value for {name}").left_out
    write_csv(out / "groups.csv", shared.groups_table(patients))
    write_csv(out / "left_out.csv", left_out)
    summary["density"] = name if drawn is None else drawn.name
    cuts = found.bootstrap_cuts[name]
    write_discovery_report(out, summary, found.table, values, left_out, rule, patients, cuts)
    return found.table


def _with_outcomes(
    trial: Trial,
    columns: Columns,
    objective: str,
    event_value: str | None,
    response_value: str | None,
) -> tuple[Trial, pd.DataFrame]:
    """Keep the patients whose outcome is known."""
    listing = trial.sources[-1]
    trial = trial.without(trial.ids.difference(listing.ids), f"not in {listing.table.path.name}")
    known = trial.outcomes(columns, event_value, response_value)
    shared.check_levels(known, columns)
    for part, name in columns.given.items():
        if part in ("time", "event", objective):
            trial = trial.without(known.index[known[part].isna()], f"no value for {name}")
    if len(trial.left_out):
        log.warning("Left out: %d patients or rows. See left_out.csv.", len(trial.left_out))
    return trial, known.loc[trial.ids]


def _without_identifiers(text: str, trial: Trial) -> str:
    """Keep a filter for the rule's record, but not values so rare that they may name patients."""
    column = text.partition("=")[0].strip()
    tables = [rows.table for rows in trial.sources if rows.table.find(column)]
    cells = [table.text(column).dropna() for table in tables]
    if any(4 * each.nunique() > len(trial.ids) for each in cells):
        return f"{column}=(withheld)"
    return text


def _copies_of_outcomes(values: pd.DataFrame, known: pd.DataFrame) -> dict[str, str]:
    """Find an outcome under another name, such as the same time in other units or rounded."""
    copies = {}
    for part, outcome in known.filter(["time", "event", "response", "change"]).items():
        for name, column in values.items():
            pair = pd.concat([column, outcome], axis=1, keys=["readout", "outcome"])
            if abs(pair.corr("spearman", MIN_PATIENTS).iloc[0, 1]) >= MAX_CORRELATION:
                copies[name] = f"it repeats the {part}"
    if len(copies) == values.shape[1]:
        raise InputError(f"The only readouts, {some(copies)}, repeat an outcome. Add a marker.")
    return copies


def _check_size(trial: Trial, protocol: Protocol) -> None:
    needed = max(MIN_PATIENTS, protocol.folds * protocol.cross_validates)
    if len(trial.ids) < needed:
        reasons = some(trial.left_out["reason"].unique(), 3)
        raise InputError(
            f"{trial.table.path} has {len(trial.ids)} patients with a readout and an outcome, and "
            f"this search needs {needed}."
            + (f" Others were left out: {reasons}." if reasons else "")
        )
