"""Events and responses, coded as trials and registries keep them."""

import logging
import re

import pandas as pd
import scipy

from histomark.cohorts.codes import is_code
from histomark.cohorts.values import fold, levels, meaning, readings
from histomark.errors import InputError, some

log = logging.getLogger("histomark")

_YES_NO = dict.fromkeys(("1", "yes", "y", "true", "t"), 1.0)
_YES_NO |= dict.fromkeys(("0", "no", "n", "false", "f"), 0.0)
_DEATH = re.compile("dead|deceased|died|death|expired")
_EVENT = re.compile(
    rf"event|{_DEATH.pattern}|progress(ed|ion)|progressive disease|pd"
    r"|relapsed?|recurred|recurrence|recurred/progressed"
)
_NO_EVENT = re.compile(
    r"censor(ed)?|alive|living|lost to follow ?up|(event|disease|progression|relapse|recurrence)"
    rf" ?free|(no|not) ({_EVENT.pattern})"
)
# Under such a name, 1 and yes may mean that there was no event. Cancer registries give
# the living a vital status of 1, and trials give it to the dead.
_REVERSED_NAME = re.compile(r"cens|cnsr|alive|living|vital|surviv(ed|or|ing|al$)|free$|no.?event")
_CHANCE = 0.001
_CBIOPORTAL = re.compile(r"([01]) ?: ?(\D+)")

_REVERSED_RESPONSE_NAME = re.compile(r"non?.?resp|resistan|refractory|residual|progress")
_RESPONSE = re.compile(r"c?(cr|pr)|pcr|(complete|partial) (response|remission)|responder|response")
_NO_RESPONSE = re.compile(
    r"sd|pd|ne|nr|rd|non ?cr ?/? ?non ?pd|stable( disease)?|progressive( disease)?|progression"
    r"|(not |non ?|un|in)evaluable|not evaluated|(non ?|no )(responder|response|pcr)"
    r"|residual disease"
)


def event_indicator(values: pd.Series, event_value: str | None = None) -> pd.Series:
    """Code a named column of text as 1 for an event, 0 for censored and NaN for unknown.

    `event_value` names the value, or the values with commas between them, that mean an event.
    """
    if event_value is not None:
        return _named(values, event_value, "--event-value", "censored")
    reversible = _REVERSED_NAME.search(fold(str(values.name))) is not None
    codes = {cell: _event(str(cell), reversible) for cell in values.dropna().unique()}
    if None in codes.values():
        cause = (
            "Under that name, 1 could mark an event or a censored patient"
            if reversible
            else "It is not plain which of them is an event"
        )
        raise InputError(
            f"Column '{values.name}' has the values {levels(values)}. {cause}: "
            "name the event's value with --event-value VALUE."
        )
    return values.map(codes).astype(float)


def says_event(named: str) -> bool:
    """Say whether an event's value means that in any table, as "Dead" does and 1 does not."""
    return all(_event(part.strip(), reversible=True) == 1 for part in named.split(","))


def check_follow_up(times: pd.Series, events: pd.Series) -> None:
    """Refuse a pair of columns in which the outcome decides who lacks a value, and so is left out.

    Both are named, with NaN for unknown. `events` holds 1 and 0.
    """
    counts = [[(times.isna() & (events == e)).sum(), times[events == e].count()] for e in (0, 1)]
    (censored_lost, censored), (events_lost, timed) = counts
    wiped = (censored_lost > 1 and not censored and timed) or (events_lost > 1 and not timed)
    shares = [lost / max(lost + kept, 1) for lost, kept in counts]
    uneven = abs(shares[0] - shares[1]) > 0.05 and scipy.stats.fisher_exact(counts).pvalue < _CHANCE
    if times.notna().any() and (wiped or uneven):
        raise InputError(
            f"Column '{times.name}' is empty for {censored_lost} of the {censored_lost + censored} "
            f"patients without an event in '{events.name}', and for {events_lost} of the "
            f"{events_lost + timed} with one. Leaving them out would bias the result. Give one "
            "column with the time to the event or else to the last follow-up."
        )
    blank = (times.notna() & events.isna()).sum()
    if events.nunique() == 1 and blank > max(1, 0.05 * times.count()):
        raise InputError(
            f"Column '{events.name}' has one value, and is empty for {blank} patients who have a "
            f"time in '{times.name}'. Leaving them out would bias the result. Write for every "
            "patient whether the event happened."
        )


def response_indicator(values: pd.Series, response_value: str | None = None) -> pd.Series:
    """Code a named column of text as 1 for a response, 0 for none and NaN for unknown.

    Of the RECIST codes, CR and PR are responses. Not evaluable counts as no response.
    """
    if response_value is not None:
        return _named(values, response_value, "--response-value", "no response")
    reversible = _REVERSED_RESPONSE_NAME.search(fold(str(values.name))) is not None
    codes = {cell: _response(str(cell), reversible) for cell in values.dropna().unique()}
    if unread := [cell for cell, code in codes.items() if code is None]:
        raise InputError(
            f"Column '{values.name}' has the values {levels(values)}, and it is not plain whether "
            f"{some(unread)} is a response. Use RECIST codes (CR, PR, SD, PD, NE), "
            "or name the responses with --response-value A,B."
        )
    return values.map(codes).astype(float)


def _words(cell: str) -> str:
    return re.sub(r"[\s_-]+", " ", fold(cell)).removesuffix(".")


def _event(cell: str, reversible: bool) -> float | None:
    coded = _CBIOPORTAL.fullmatch(cell)
    number, word = coded.groups() if coded else (cell, cell)
    if _EVENT.fullmatch(_words(word)):
        return 1.0
    if _NO_EVENT.fullmatch(_words(word)):
        return 0.0
    return None if reversible else _YES_NO.get(meaning(number))


def _response(cell: str, reversible: bool) -> float | None:
    # "Partial response (PR)" is plain, and "PR (unconfirmed)" is not.
    words = re.sub(r" ?\(([cp]?(cr|pr)|sd|pd|ne|rd|confirmed)\)$", "", _words(cell))
    if _RESPONSE.fullmatch(words):
        return 1.0
    if _NO_RESPONSE.fullmatch(words):
        return 0.0
    return None if reversible else _YES_NO.get(meaning(cell))


def _named(values: pd.Series, named: str, option: str, otherwise: str) -> pd.Series:
    """Give 1 for the values that the user named, and 0 for the other known ones."""
    keys = values.map(lambda cell: meaning(str(cell)), na_action="ignore")
    present = set(keys.dropna())
    whole = meaning(named) in present
    wanted = {meaning(part) for part in ([named] if whole else named.split(","))}
    # A cohort in which nobody has had the event yet has a single value.
    if not wanted & present and len(present) > 1:
        raise InputError(
            f"{option} '{named}' is not in column '{values.name}'. Its values are {levels(values)}."
        )
    if absent := sorted(wanted - present):
        log.warning("%s: no patient has %s in column '%s'", option, some(absent), values.name)
    _check_rest(values, wanted, present - wanted, f"{option} '{named}'", otherwise)
    chosen = keys.isin(wanted)
    if len(present - wanted) > 1:
        log.warning(
            "In column '%s', these count as %s: %s", values.name, otherwise, levels(values[~chosen])
        )
    return chosen.astype(float).where(keys.notna())


def _check_rest(
    values: pd.Series, wanted: set[str], rest: set[str], given: str, otherwise: str
) -> None:
    """Refuse to count a code for unknown, or another word for death, among the other patients."""
    codes = [key for key in rest if len(rest) > 1 and any(map(is_code, readings(key).values()))]
    deaths = list(filter(_DEATH.fullmatch, rest)) if any(map(_DEATH.fullmatch, wanted)) else []
    if codes or deaths:
        remedy = "Empty the cells that mean unknown" if codes else "Name both, as A,B"
        raise InputError(
            f"Column '{values.name}' has the values {levels(values)}. With {given}, "
            f"{some(sorted(codes or deaths))} would count as {otherwise}. {remedy}."
        )
