"""The `histomark` program: builds commands from `options`, prints, and sets the exit status."""

import atexit
import inspect
import logging
import os
import re
import sys
from collections.abc import Callable
from dataclasses import MISSING
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import histomark
from histomark.garbage import lasting_objects
from histomark.options.declare import GROUPS, Options, Parameter, parameters, sections
from histomark.options.table import COMMANDS
from histomark.runtime.workers.spare import start_spare

SOME_FAILED, BAD_INPUT = 1, 2
_FAMILIES = {"segmenter": "Train segmenters on annotations, and test them."}
_NO_MEMORY = re.compile(r"out of memory|allocate memory|not enough memory|Insufficient memory")

Outcome = tuple[str, int]
"""What to print, and the number of slides that failed."""


def program() -> None:
    """Run a command, and end without tearing the libraries down, which takes torch a second."""
    statuses: list[int] = []
    atexit.register(_leave, statuses)  # it runs after the libraries' own handlers
    try:
        main()
    except SystemExit as leaving:
        if isinstance(leaving.code, int):
            statuses.append(leaving.code)
        raise


def _leave(statuses: list[int]) -> None:
    for status in statuses:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def main() -> None:
    """Run a command. An expected error prints one message and no traceback."""
    try:
        build(only=sys.argv[1:])(prog_name="histomark")
    except Exception as error:
        message = str(error)
        if isinstance(error, MemoryError) or _NO_MEMORY.search(message):
            message = "There is not enough memory. Give the job more, or use fewer workers."
        elif not isinstance(error, histomark.HistomarkError | OSError):
            raise
        typer.echo(f"Error: {message}", err=True)
        sys.exit(BAD_INPUT)


def build(only: list[str] | None = None) -> typer.Typer:
    """The program. Given the words that were typed, only their command gets its options."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_start)
    families = {"": app}
    for function, declared in COMMANDS.items():
        opening = sections(declared)[""]
        for variant, summary in (declared.variants or {"": opening}).items():
            family, _, name = f"{declared.words} {variant}".strip().rpartition(" ")
            if family not in families:
                families[family] = typer.Typer(
                    no_args_is_help=True, help=_FAMILIES.get(family, opening)
                )
                app.add_typer(families[family], name=family)
            run = (
                _command(function, declared, variant)
                if only is None or name in only
                else lambda: None
            )
            families[family].command(name, help=summary, cls=_Grouped)(run)
    return app


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"histomark {version('histomark')}")
        raise typer.Exit


def _start(
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Log the traceback of each failed slide.")
    ] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Biomarkers from breast-cancer slides. For research use, not for diagnosis."""
    log = logging.getLogger("histomark")
    log.handlers, log.propagate = [_Stderr()], False
    log.setLevel(logging.DEBUG if verbose else logging.INFO)


def _command(function: str, declared: type[Options], variant: str) -> Callable[..., None]:
    taken = parameters(declared)
    fixed = {taken[0].name: variant} if variant else {}
    shown = [p for p in taken if p.name not in fixed and variant in (p.option.only or (variant,))]

    def run(**given: Any) -> None:
        if function.startswith("list_"):
            return typer.echo(_listing(function))
        if declared.preloads and given["workers"] != 0 and not given.get("scheduler"):
            start_spare(declared.preloads)
        with lasting_objects():
            call = getattr(histomark, function)
        result = call(**fixed, **given)
        message, failed = _OUTCOMES.get(function, _any_result)(result, given)
        if message:
            typer.echo(message)
        raise typer.Exit(SOME_FAILED if failed else 0)

    run.__dict__["__signature__"] = inspect.Signature(list(map(_parameter, shown)))
    return run


def _parameter(declared: Parameter) -> inspect.Parameter:
    option, default = declared.option, declared.field.default
    default = option.shell if option.shell is not MISSING else None if default == () else default
    if declared.flags:
        typed = typer.Option(
            ... if default is MISSING else default,
            *declared.flags,
            help=declared.help + " Repeatable." * declared.repeats,
            metavar=option.metavar,
            rich_help_panel=option.group,
        )
    else:
        typed = typer.Argument(... if default is MISSING else default, help=declared.help)
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(declared.name, kind, default=typed, annotation=declared.kind.typed)


class _Grouped(TyperCommand):
    """Lists a command's options under the headings of their groups."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows: dict[str, list[tuple[str, str]]] = {name: [] for name in ("Arguments", *GROUPS)}
        for parameter in self.get_params(ctx):
            group = getattr(parameter, "rich_help_panel", None) or GROUPS[-1]
            if row := parameter.get_help_record(ctx):
                rows["Arguments" if parameter.param_type_name == "argument" else group].append(row)
        for heading in filter(rows.get, rows):
            with formatter.section(heading):
                formatter.write_dl(rows[heading])


class _Stderr(logging.Handler):
    """Looks up the stream for each line, so that lines print above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def _any_result(result: Any, given: dict[str, Any]) -> Outcome:
    """A table of slides is counted, and any other result says what it is."""
    if "status" in getattr(result, "columns", ()):
        return _slides(result["status"], given["out"])
    see = f"\nSee {given['out'] / 'report.html'}" if (given["out"] / "report.html").exists() else ""
    return f"{result}{see}", getattr(result, "failed", 0)


def _slides(states: Any, out: Path, first: str = "") -> Outcome:
    counts = states.value_counts()
    parts = [f"{counts[name]} {name}" for name in ("ok", "no_tissue", "failed") if name in counts]
    see = out / ("report.html" if (out / "report.html").exists() else "status.csv")
    return f"{first}Slides: {', '.join(parts) or 'none'}. See {see}", counts.get("failed", 0)


def _listing(function: str) -> str:
    from histomark.commands.listings import encoder_rows, recipe_rows

    if function == "list_recipes":
        return _aligned(recipe_rows())
    return _aligned([row | {"gated": "yes" if row["gated"] else "no"} for row in encoder_rows()])


def _aligned(records: list[dict[str, Any]]) -> str:
    rows = [list(records[0]), *([*map(str, record.values())] for record in records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _calibrated(table: Any, given: dict[str, Any]) -> Outcome:
    wrong, out = int((~table["agrees"]).sum()), given["out"]
    advice = f"Look at {out / 'report.html'} first." if wrong else f"Use --calibration {out}"
    count = f"{len(table) - wrong} of {len(table)} controls get their own score."
    return f"{_aligned(table.to_dict('records'))}\n{count} {advice}", wrong


def _searched(found: Any, given: dict[str, Any]) -> Outcome:
    best, outcome = found.iloc[0], "A cut is not estimable for any readout"
    if found["cut"].notna().any():
        p = (
            f"adjusted p = {best['p_adjusted']:.3g}"
            if given["permutations"]
            else "no valid p-value"
        )
        outcome = f"First in rank: {best['readout']} >= {best['cut']:g}, {p}"
        if given["lock"]:
            outcome += f". The rule is for {given['lock']}, as asked"
    return f"{outcome}. See {given['out'] / 'report.html'}", 0


def _grouped(applied: Any, given: dict[str, Any]) -> Outcome:
    counts = applied.groups["group"].value_counts()
    parts = ", ".join(f"{count} {group}" for group, count in counts.items())
    see = given["out"] / ("report.html" if applied.metrics else "groups.csv")
    return f"Patients: {parts}. See {see}", 0


def _trained(result: dict[str, Any], given: dict[str, Any]) -> Outcome:
    score = result.get("validation_score")
    figure = "" if score is None else f"Validation {result['measure']}: {score:.3f}. "
    return f"{figure}The segmenter is in {given['out']}", result.get("failed", 0)


def _served(viewer: Any, _: dict[str, Any]) -> Outcome:
    viewer.wait()
    return "", 0


_OUTCOMES: dict[str, Callable[[Any, dict[str, Any]], Outcome]] = {
    "demo": lambda page, _: (f"Open {page}", 0),
    "score": lambda scores, given: _slides(
        scores["flags"].str.extract("^(failed|no_tissue): ")[0].fillna("ok"), given["out"]
    ),
    "calibrate": _calibrated,
    "view": _served,
    "panel": lambda table, given: (
        f"{table['subtype'].count()} of {len(table)} patients have a subtype. "
        f"See {given['out'] / 'panel.csv'}",
        0,
    ),
    "cutpoint": _searched,
    "apply": _grouped,
    "morphology": lambda found, given: _slides(found.status["status"], given["out"], f"{found}\n"),
    "pretrain": lambda made, given: (
        _slides(made.status["status"], given["out"]) if made.leads else ("", 0)
    ),
    "segmenter_train": _trained,
    "segmenter_test": lambda found, given: (
        f"{found.get('summary', '')} See {given['out'] / 'report.html'}".strip(),
        found["failed"],
    ),
}
