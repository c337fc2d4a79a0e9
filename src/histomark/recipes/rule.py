"""A locked patient-selection rule, as `rule.json` stores it. It holds no identifiers."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, FiniteFloat, ValidationError

from histomark.runtime.errors import InputError
from histomark.runtime.files import read_json, write_json

FORMAT_VERSION = 1
RULE_FILE = "rule.json"
SCORING_FILE = "scoring.json"


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Origin(_Strict):
    """The search that gave a rule. `fingerprint` is of the readout's column in its table."""

    fingerprint: str
    where: list[str]
    patients: int
    readouts_searched: int
    p_adjusted: float | None
    columns: dict[str, str]
    event_value: str | None
    response_value: str | None
    protocol: dict[str, Any]


class Rule(_Strict):
    """A patient is positive if their slides' readout, pooled by `pool`, is at or above `cut`."""

    format_version: int = FORMAT_VERSION
    readout: str
    cut: FiniteFloat
    benefit: Literal["high", "low"]
    pool: Literal["mean", "median", "max", "min"]
    scoring: dict[str, Any] | None
    discovery: Origin

    def save(self, folder: Path) -> None:
        """Write `rule.json` there."""
        write_json(folder / RULE_FILE, self.model_dump())

    def check_scoring(self, table: Path) -> list[str]:
        """Refuse readouts that were scored with other settings. Say so if that cannot be known."""
        scoring = scoring_beside(table)
        if self.scoring is None:
            return []
        if scoring is None:
            return [
                f"There is no {SCORING_FILE} beside {table.name}, so it was not checked that these "
                "slides were scored as the rule's were."
            ]
        if changes := _changes(self.scoring, scoring):
            raise InputError(
                f"{table} was scored with other settings than the rule's, so the cut does not "
                f"carry over: {'; '.join(changes[:5])}. Score the slides again with the rule's."
            )
        return []


def load_rule(path: Path) -> Rule:
    """Read `rule.json`, or the one in the folder that `cutpoint` wrote."""
    path = path / RULE_FILE if path.is_dir() else path
    remedy = f"Give the {RULE_FILE} that `cutpoint` wrote."
    stored = _read_object(path, remedy)
    if (version := stored.get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version!r}, and this histomark reads rules of version "
            f"{FORMAT_VERSION}. {remedy} A rule from a newer histomark needs an upgrade."
        )
    try:
        return Rule.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is not a valid rule: '{key}': {first['msg']}. {remedy}") from None


def scoring_beside(table: Path) -> dict[str, Any] | None:
    """Give the settings that `score` recorded beside its readouts, if there are any."""
    path = table.with_name(SCORING_FILE)
    return _read_object(path, "Run `score` again to restore it.") if path.exists() else None


def _read_object(path: Path, remedy: str) -> dict[str, Any]:
    try:
        content = read_json(path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON ({error}). {remedy}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings. {remedy}")
    return content


def _changes(locked: dict[str, Any], now: dict[str, Any], prefix: str = "") -> list[str]:
    changes = []
    for key in locked | now:
        before, after = locked.get(key), now.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            changes += _changes(before, after, f"{prefix}{key}.")
        elif before != after:
            changes.append(f"{prefix}{key} is {after}, not {before}")
    return changes
