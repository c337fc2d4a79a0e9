"""The reports of `cutpoint` and `apply`."""

import math
import re
from pathlib import Path
from typing import Any

import pandas as pd

from histomark.reports import biomarker_figures as draw
from histomark.reports import trial_manuscript
from histomark.reports.manuscript import forest_figure
from histomark.reports.page import figures_together, write_page
from histomark.reports.survival import kaplan_meier_figure
from histomark.stats.intervals import Estimate
from histomark.trials.discovery import Search
from histomark.trials.effects import Interaction
from histomark.trials.groups import Grouping
from histomark.trials.outcomes import GROUPS, Arms, compare_arms, compare_groups, reversed_outcomes
from histomark.trials.protocol import Discovery
from histomark.trials.tables import Trial
from histomark.trials.testing import Findings, Validation

NOT_ESTIMABLE = "not estimable"
TOP_RULES = 5
OVERLAPPING_RULES = 3

Figures = dict[str, str]


@figures_together
def write_discovery_report(
    out: Path, search: Search, found: Discovery, grouping: Grouping | None
) -> None:
    """Write `report.html` for a search. With no `grouping` it says that nothing was estimable.

    The groups get no ordinary intervals, which do not hold in the patients who chose the cut.
    """
    ranked = found.table.dropna(subset="cut").set_index("readout", drop=False)
    content: dict[str, Any] = {"notes": search.notes, "rule": None}
    if grouping:
        rule, patients = grouping.rule, grouping.evaluable
        top, groups = _top_rules(ranked, rule.readout), compare_groups(patients)
        arms = None if search.control is None else compare_arms(patients, search.control)
        figures = _search_figures(out, search, found, grouping, top)
        content = _of_groups(out, grouping, arms, figures, intervals=False) | {
            "groups": groups,
            "top": top.to_dict("records"),
            "locked": ranked.loc[rule.readout].to_dict(),
            "reversed": reversed_outcomes(arms or groups, rule.benefit),
            "notes": [*search.notes, *grouping.notes],
        }
    _write(
        out / "report.html",
        "cutpoint.html",
        (grouping or search).trial,
        search=search,
        searched=found.searched,
        columns=search.columns,
        where=search.options.where,
        ranked=ranked.to_dict("records"),
        unranked=found.table[found.table["cut"].isna()],
        manuscript=trial_manuscript.of_search(out, search, found, grouping),
        **content,
    )


@figures_together
def write_test_report(out: Path, validation: Validation, findings: Findings) -> None:
    """Write `report.html` for a locked rule's test."""
    grouping = validation.grouping
    rule, curve = grouping.rule, findings.curve
    figures = {"rates": draw.rates_figure(out, {rule.readout: findings.groups})}
    if curve and not curve.refusal:
        values = grouping.evaluable["value"].rename(rule.readout)
        figures["curve"] = draw.effect_curve_figure(
            out, curve, values, rule.cut, validation.cohort.control
        )
    _write(
        out / "report.html",
        "apply.html",
        grouping.trial,
        findings=findings,
        groups=findings.groups,
        cohort=validation.cohort,
        verdict=findings.interaction and interaction_verdict(findings.interaction),
        columns=grouping.columns,
        where=validation.options.where,
        notes=findings.notes,
        manuscript=trial_manuscript.of_test(out, validation, findings),
        **_of_groups(out, grouping, findings.arms, figures | _forests(out, findings)),
    )


def interaction_verdict(interaction: Interaction) -> str:
    """Say "shown" or "not shown", or "borderline" where the p and the interval disagree."""
    ratios = interaction.hazard_ratios.values()
    tests = {interaction.p < 0.05}
    if len(ratios) == 1:
        tests |= {not ratio.low <= 1 <= ratio.high for ratio in ratios}
    return "borderline" if len(tests) > 1 else "shown" if all(tests) else "not shown"


def p_text(p: float | None) -> str:
    """A p-value to two figures, or three where that would hide its side of 0.05."""
    if p is None or math.isnan(p):
        return NOT_ESTIMABLE
    return f"{p:.3g}" if 0.0495 <= p < 0.0505 else f"{p:.2g}"


def _top_rules(ranked: pd.DataFrame, locked: str) -> pd.DataFrame:
    """Give the locked readout, then the best of each kind. A kind's names differ in parameters."""
    ranked = ranked.loc[[locked, *ranked.index.drop(locked)]]
    kinds = ranked.index.map(lambda name: re.sub(r"_([a-z]*\d[^_]*|mean|median)(?=_|$)", "", name))
    best = ranked[~kinds.duplicated()]
    return (best if len(best) >= OVERLAPPING_RULES else ranked).head(TOP_RULES)


def _search_figures(
    out: Path, search: Search, found: Discovery, grouping: Grouping, top: pd.DataFrame
) -> Figures:
    rule, patients, values = grouping.rule, grouping.evaluable, search.values[top.index]
    calls = values.ge(top["cut"]).where(values.notna()).astype(float)
    compared = {
        name: compare_groups(search.outcomes.assign(positive=calls[name])) for name in calls
    }
    figures = {"rates": draw.rates_figure(out, compared, intervals=False)}
    held_out = patients.get("held_out", pd.Series())
    if grouping.columns.time and held_out.notna().any() and not rule.predictive:
        name = "survival_cross_validated"
        figures["cross_validated"] = _curves(out, name, grouping, _by_group(held_out), bands=False)
    if search.protocol.bootstraps:
        cuts = found.bootstrap_cuts[rule.readout]
        figures["cuts"] = draw.cut_spread_figure(out, values[rule.readout], cuts, rule.cut)
    shared = calls.iloc[:, :OVERLAPPING_RULES].dropna()
    if shared.shape[1] > 1 and len(shared):
        favoured = shared.eq(top["benefit"][shared.columns] == "high")
        figures["overlap"] = draw.overlap_figure(out, favoured)
    return figures


def _forests(out: Path, findings: Findings) -> Figures:
    """Draw the adjusted model's terms, the subgroups, and the treatment's effect in each group."""
    terms = findings.model.terms if findings.model and findings.adjusted else []
    arms = findings.arms
    tables = {
        "adjusted": [(term.name, term.hazard_ratio, f"p = {p_text(term.p)}") for term in terms],
        "subgroups": [
            (f"{row.column}: {row.level}", row.hazard_ratio, f"{row.events}/{row.patients}")
            for row in findings.subgroups
        ],
        "treatment": [
            (
                f"{row.arm} against {arms.control}, if {row.group}",
                row.survival.hazard_ratio,
                f"{row.survival.events}/{row.survival.followed}",
            )
            for row in arms.treatment_effects or []
        ]
        if arms
        else [],
    }
    labels = {
        "adjusted": "Adjusted hazard ratio",
        "subgroups": "Hazard ratio, positive to negative",
        "treatment": "Hazard ratio of treatment",
    }
    figures = {}
    for name, rows in tables.items():
        table = pd.DataFrame([{"label": a, **ratio.as_dict(), "detail": b} for a, ratio, b in rows])
        if rows and table["value"].notna().any():
            figures[name] = forest_figure(out, f"forest_{name}", table, labels[name], 1, ratio=True)
    return figures


def _of_groups(
    out: Path, grouping: Grouping, arms: Arms | None, figures: Figures, *, intervals: bool = True
) -> dict[str, Any]:
    """What both pages show of a rule's groups. It draws what the outcomes at hand allow."""
    rule, patients, name = grouping.rule, grouping.evaluable, grouping.density_name
    if grouping.columns.time:
        curves = {"survival": _by_group(patients["positive"])}
        for group, code in GROUPS.items() if arms else ():
            given = patients["arm"].where(patients["positive"] == code)
            curves[f"survival_by_arm_{group}"] = {
                a: given == a for a in (arms.arms if arms else ())
            }
        followed = patients[["time", "event"]].notna().all(axis=1)
        for key, members in curves.items():
            if any((member & followed).any() for member in members.values()):
                figures[key] = _curves(out, key, grouping, members, bands=intervals)
    density = patients["density"].rename(name)
    drawn, rank_sum_p = patients[density.notna()], None
    if "change" in drawn and drawn["change"].notna().any():
        figures["waterfall"] = draw.waterfall_figure(out, patients, name)
    if "category" in drawn and drawn["category"].notna().any():
        levels = patients["category"].rename(grouping.columns.category)
        figures["category"] = draw.spread_figure(out, "density_by_category", density, levels)
    if "response" in drawn and drawn["response"].nunique() == 2:
        from scipy.stats import mannwhitneyu  # slow to import, and survival does not need it

        levels = patients["response"].map({1: "Responders", 0: "Non-responders"}).rename(None)
        figures["responders"] = draw.spread_figure(out, "density_by_response", density, levels)
        rank_sum_p = mannwhitneyu(
            *(rows for _, rows in drawn.groupby("response")["density"])
        ).pvalue
        above = rule.benefit == "high" or name != rule.readout
        figures["response"] = draw.response_curve_figure(
            out, density, patients["response"], above=above
        )
    shown = {"rule": rule, "arms": arms, "figures": figures, "intervals": intervals}
    return shown | {"density": name, "rank_sum_p": rank_sum_p}


def _by_group(calls: pd.Series) -> dict[str, pd.Series]:
    return {group.capitalize(): calls == code for group, code in GROUPS.items()}


def _curves(
    out: Path, name: str, grouping: Grouping, members: dict[str, pd.Series], *, bands: bool
) -> str:
    groups = {}
    for label, member in members.items():
        rows = grouping.evaluable[member].dropna(subset=["time", "event"])
        groups[f"{label} ({len(rows)})"] = (rows["time"], rows["event"])
    return kaplan_meier_figure(out, name, groups, str(grouping.columns.time), bands=bands)


def _write(path: Path, template: str, trial: Trial, **content: Any) -> None:
    rule = content["rule"]
    write_page(
        path,
        template,
        rule_text=f"{rule.readout} ≥ {rule.cut:g}" if rule else "",
        lost_patients=trial.lost_patients,
        lost_rows=trial.lost_rows,
        show={"p": p_text, "ratio": _ratio, "share": _share, "median": _median},
        **content,
    )


def _ratio(ratio: Estimate | float) -> str:
    value = ratio.value if isinstance(ratio, Estimate) else ratio
    return _figure(ratio, "{:.2f}") if 0 < value < math.inf else NOT_ESTIMABLE


def _share(share: Estimate | float) -> str:
    return _figure(share, "{:.0%}")


def _figure(figure: Estimate | float, form: str) -> str:
    estimate = figure if isinstance(figure, Estimate) else Estimate(figure)
    if math.isnan(estimate.value):
        return NOT_ESTIMABLE
    value, low, high = map(form.format, (estimate.value, estimate.low, estimate.high))
    return value if math.isnan(estimate.low + estimate.high) else f"{value} ({low} to {high})"


def _median(median: Estimate | float) -> str:
    times = (median if isinstance(median, Estimate) else Estimate(median)).as_dict()
    shown = ["not reached" if math.isnan(time) else f"{time:.5g}" for time in times.values()]
    return shown[0] if math.isnan(times["low"]) else "{} ({} to {})".format(*shown)
