"""Write `reference.md` from the commands' own options: `make docs`."""

from dataclasses import MISSING
from pathlib import Path

from histomark.options.declare import parameters, sections
from histomark.options.table import COMMANDS

OPENING = """# Every command and option

`make docs` writes this page from the declarations that also give `--help` and the Python functions.
[Commands and Python](commands.md) says what all commands share.
"""


def row(parameter):
    option, default = parameter.option, parameter.field.default
    shown = "required" if default is MISSING else "" if default in (None, ()) else f"`{default}`"
    if option.shell is None and default is not None:
        shown = f"automatic (Python: {shown})"
    elif option.shell not in (MISSING, None, default):
        shown = f"`{option.shell}` (Python: {shown})"
    notes = " Repeatable." * parameter.repeats + f" For {', '.join(option.only)}." * bool(
        option.only
    )
    meaning = (parameter.help + notes).replace("<", "&lt;")
    flags = ", ".join(parameter.flags) or parameter.spelled
    return f"| `{flags}` | `{parameter.name}` | {shown} | {meaning} |"


def page():
    parts = [OPENING]
    for function, declared in COMMANDS.items():
        text = {key: " ".join(value.split()) for key, value in sections(declared).items()}
        parts.append(f"## `histomark {declared.words}`\n\n{text['']}\n")
        parts.append(
            f"- Writes: {text['Writes']}\n- `histomark.{function}` returns: {text['Returns']}\n"
        )
        if rows := [*map(row, parameters(declared))]:
            parts.append(
                "\n".join(
                    ["| Option | Python | Default | Meaning |", "|---|---|---|---|", *rows, ""]
                )
            )
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page(), encoding="utf-8")
