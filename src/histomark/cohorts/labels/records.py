"""The JSON file beside a table of labels, which says how they were made and holds their cuts."""

from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from histomark.runtime.errors import InputError
from histomark.runtime.files import read_json

FORMAT_VERSION = 1

Rule = TypeVar("Rule", bound=BaseModel)


def record_path(table: Path) -> Path:
    """Give the record that belongs to a table of labels."""
    return table.with_suffix(".json")


def read_rule(path: Path, kind: str, form: type[Rule]) -> Rule:
    """Read the cuts or medians of an earlier `labels <kind>`, from its record or beside its CSV."""
    path = record_path(path) if path.suffix.lower() == ".csv" else path
    remedy = f"Give --reference the JSON file that `labels {kind}` wrote beside its CSV."
    try:
        record: dict[str, Any] = read_json(path)
        version, made_by, rule = record["format_version"], record["kind"], record["rule"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is missing, or is not a record of labels. {remedy}") from None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version!r}, and this histomark reads {FORMAT_VERSION}. "
            "Make the reference labels again, or upgrade histomark."
        )
    if made_by != kind:
        raise InputError(f"{path} was written by `labels {made_by}`. {remedy}")
    try:
        return form.model_validate(rule)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{path} holds no usable cuts or medians ({'.'.join(map(str, problem['loc']))}: "
            f"{problem['msg']}). {remedy}"
        ) from None


def label_caveats(table: str | Path, column: str) -> list[str]:
    """Give what a model's report should say about this column, if `labels` made the table."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return [str(read_json(record_path(Path(table)))["caveats"][column.casefold()])]
    return []
