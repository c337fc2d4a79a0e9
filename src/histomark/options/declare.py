"""Declare an option once: one field holds its type, default, bounds and help.

The command line, the Python function, its docstring and the reference page all come from it.
"""

import functools
import inspect
import math
import operator
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Generic,
    NamedTuple,
    ParamSpec,
    Self,
    TypeVar,
    dataclass_transform,
    get_args,
    get_origin,
)

from histomark.errors import InputError
from histomark.garbage import rare_collections
from histomark.options.frames import DataFrame, as_table

Given = TypeVar("Given")
Held = TypeVar("Held")
Declared = TypeVar("Declared", bound="Options")
P = ParamSpec("P")

GROUPS = ("Main", "Method", "Validation", "Table", "Slides", "Figures", "Running")
"""The headings of `--help`, in order."""

Paths = str | Path | DataFrame | Iterable[str | Path | DataFrame]
Changes = Mapping[str, Any] | Iterable[str]
"""Settings to change: `{"optimiser.epochs": 5}`, or `["optimiser.epochs=5"]`."""


def as_paths(given: Paths) -> list[Path]:
    """One path or several, as a list."""
    return [as_table(path) for path in _several(given)]


def parse_changes(changes: Changes) -> dict[str, Any]:
    """Changes by dotted key. Values typed as text are converted when the settings are validated."""
    if isinstance(changes, Mapping):
        return {setting_key(key): value for key, value in changes.items()}
    parsed = {}
    for change in _several(changes):
        key, equals, value = change.partition("=")
        if not equals:
            raise InputError(f"--set '{change}' has no value. Write section.key=value.")
        parsed[setting_key(key)] = value.strip()
    return parsed


def setting_key(key: str) -> str:
    """A setting's name, however it was typed."""
    return key.strip().lower().replace("-", "_")


def _several(given: Any) -> list[Any]:
    is_one = isinstance(given, str | Path | int | float) or hasattr(given, "columns")
    return [given] if is_one else list(given)


def _distinct(names: Iterable[object]) -> list[str]:
    return list(dict.fromkeys(filter(None, (str(name).strip() for name in names))))


def _names(given: Any) -> list[str]:
    return _distinct(part for text in _several(given) for part in str(text).split(","))


class Takes(Generic[Given, Held]):
    """Tells a type checker that a field takes one type, and then holds another."""

    if TYPE_CHECKING:

        def __get__(self, options: object, owner: type) -> Held: ...

        def __set__(self, options: object, value: Given) -> None: ...


class Kind(NamedTuple):
    """An option's type on the command line, and what turns a given value into the held one."""

    typed: Any
    convert: Callable[[Any], Any]


File = Annotated[Takes[str | Path, Path], Kind(Path, Path)]
MaybeFile = Annotated[Takes[str | Path | None, Path | None], Kind(Path, Path)]
TableFile = Annotated[Takes[str | Path | DataFrame, Path], Kind(Path, as_table)]
MaybeTable = Annotated[Takes[str | Path | DataFrame | None, Path | None], Kind(Path, as_table)]
Files = Annotated[Takes[Paths | None, list[Path]], Kind(list[Path], as_paths)]
Name = Annotated[Takes[str | Path, str], Kind(str, str)]
"""A name from a table, or a path."""
MaybeName = Annotated[Takes[str | Path | None, str | None], Kind(str, str)]
Texts = Annotated[
    Takes[str | Iterable[str], list[str]], Kind(list[str], lambda v: _distinct(_several(v)))
]
Names = Annotated[Takes[str | Iterable[str | int], list[str]], Kind(list[str], _names)]
"""Like `Texts`, and each may be a list with commas."""
Numbers = Annotated[
    Takes[float | Iterable[float], list[float]],
    Kind(list[float], lambda v: [*map(float, _several(v))]),
]
Settings = Annotated[Takes[Changes, dict[str, Any]], Kind(list[str], parse_changes)]
_PLAIN: dict[type, Callable[[Any], Any]] = {int: operator.index, float: float, str: str, bool: bool}


class Option(NamedTuple):
    """What a field says of itself. `low` and `high` are allowed, and `above` and `below` are not.

    `flags` replaces the flag that the field's name would give. `shell` is the command line's
    default where that differs. `only` names the `variants` of its command that take the option.
    """

    help: str
    group: str = "Main"
    metavar: str | None = None
    flags: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    low: float | None = None
    high: float | None = None
    above: float | None = None
    below: float | None = None
    shell: Any = MISSING
    only: tuple[str, ...] = ()

    @property
    def allowed(self) -> str:
        """The values that may be given, in words. Empty if any will do."""
        if self.choices:
            return " or ".join(filter(None, [", ".join(self.choices[:-1]), self.choices[-1]]))
        if self.low is not None and self.high is not None:
            return f"a number from {self.low:,} to {self.high:,}"
        words = {"of at least": self.low, "above": self.above, "below": self.below}
        limits = [f"{word} {limit:,}" for word, limit in words.items() if limit is not None]
        return f"a number {' and '.join(limits)}" if limits else ""

    def accepts(self, value: Any) -> bool:
        """Whether a converted value is among the choices, and within the bounds."""
        if self.choices:
            return value in self.choices
        tests = operator.ge, operator.le, operator.gt, operator.lt
        limits = zip(tests, (self.low, self.high, self.above, self.below), strict=True)
        is_nan = isinstance(value, float) and math.isnan(value)
        return not is_nan and all(test(value, limit) for test, limit in limits if limit is not None)


def option(default: Any, help: str, group: str = "Main", **details: Any) -> Any:
    """A field with a default. `details` are those of `Option`."""
    return field(default=default, metadata={"": Option(help, group, **details)})


def required(help: str, **details: Any) -> Any:
    """A field that must be given. Before `KW_ONLY` and with no `flags`, it is an argument."""
    return field(metadata={"": Option(help, **details)})


class Parameter(NamedTuple):
    """One field of a command, as each interface needs it."""

    field: "Field[Any]"
    option: Option
    kind: Kind

    @property
    def name(self) -> str:
        """The keyword in Python."""
        return self.field.name

    @property
    def flags(self) -> tuple[str, ...]:
        """The flags on the command line. An argument has none."""
        return self.option.flags or (f"--{self.name.replace('_', '-')}",) * (
            self.field.kw_only is True
        )

    @property
    def spelled(self) -> str:
        """Its name on the command line."""
        return self.flags[0] if self.flags else self.name.upper()

    @property
    def repeats(self) -> bool:
        """Whether it takes several values."""
        return get_origin(self.kind.typed) is list

    @property
    def help(self) -> str:
        """Its meaning, with the values that it allows."""
        allowed = self.option.allowed
        return self.option.help + (f" Give {allowed}." if allowed else "")

    def checked(self, value: Any) -> Any:
        """The value as the command holds it."""
        if value is None and not self.repeats and None in (self.field.default, self.option.shell):
            return None
        try:
            held = self.kind.convert(() if value is None else value)
            held = held.strip().lower().replace("&", "") if self.option.choices else held
            if value is None and not self.repeats:
                raise TypeError
            if self.option.accepts(held):
                return held
        except (TypeError, ValueError):
            pass
        wanted = self.option.allowed or f"a value of the type {self.kind.typed.__name__}"
        raise InputError(f"{self.spelled} is {value!r}. Give {wanted}.")


@dataclass_transform(field_specifiers=(required,))
class Options:
    """A command's options, or a group that commands inherit. Values are checked when it is made.

    A command's docstring has a summary line, any details, and then the sections Writes, Returns
    and Example. `words` are the command's own on the command line. With `variants`, its first
    field is a further word there, and each such word has its own summary. `preloads` are the
    modules that its first worker imports while the command itself starts.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    words: ClassVar[str]
    preloads: ClassVar[list[str]]
    variants: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls, words: str = "", preloads: str = "") -> None:
        cls.words, cls.preloads = words, preloads.split()

    def __new__(cls, *_: Any, **__: Any) -> Self:
        _complete(cls)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for parameter in parameters(type(self)):
            value = parameter.checked(getattr(self, parameter.name))
            object.__setattr__(self, parameter.name, value)

    def pick(self, *names: str) -> dict[str, Any]:
        """These options, by name."""
        return {name: getattr(self, name) for name in names}

    def given(self, group: "type[Options]") -> list[str]:
        """The flags of an inherited group that have a value."""
        return [p.spelled for p in parameters(group) if getattr(self, p.name)]


def _complete(declared: type) -> None:
    """Make it a dataclass on first use. Making them all at import would slow `--help` down."""
    for each in reversed(declared.__mro__[:-2]):
        if "__dataclass_fields__" not in vars(each):
            dataclass(frozen=True, eq=False, repr=False, match_args=False)(each)


def parameters(declared: type[Options]) -> list[Parameter]:
    """A command's fields in the order of its help: by group, and its own before inherited ones."""
    _complete(declared)
    found = []
    for each in fields(declared):
        if get_origin(each.type) is Annotated:
            kind = get_args(each.type)[1]
        else:
            plain: Any = (*get_args(each.type), each.type)[0]
            kind = Kind(plain, _PLAIN[plain])
        found.append(Parameter(each, each.metadata[""], kind))
    own = vars(declared).get("__annotations__", ())
    return sorted(
        found, key=lambda p: (p.field.kw_only, GROUPS.index(p.option.group), p.name not in own)
    )


def sections(declared: type[Options]) -> dict[str, str]:
    """A command's docstring by heading. The opening is under ""."""
    parts = re.split(r"\n\n(\w+):\n", inspect.cleandoc(declared.__doc__ or ""))
    return dict(zip(["", *parts[1::2]], map(textwrap.dedent, parts[::2]), strict=True))


def command(
    declared: Callable[P, Declared],
) -> Callable[[Callable[[Declared], Held]], Callable[P, Held]]:
    """Turn a function of a command's options into the public one, which takes them as keywords."""
    kind: Any = declared

    def publish(run: Callable[[Declared], Held]) -> Callable[P, Held]:
        @functools.wraps(run, assigned=("__module__", "__name__", "__qualname__"))
        def function(*args: P.args, **kwargs: P.kwargs) -> Held:
            try:
                with rare_collections():
                    return run(declared(*args, **kwargs))
            except InputError as error:
                _name_keywords(error, kind)
                raise

        function.__doc__ = _docstring(kind)
        function.__dict__["__signature__"] = _signature(kind, run)
        return function

    return publish


def _signature(declared: type[Options], run: Callable[..., object]) -> inspect.Signature:
    _complete(declared)
    stated, shown = inspect.signature(declared.__init__).parameters, []
    for parameter in parameters(declared):
        taken = parameter.field.type
        if get_origin(taken) is Annotated:
            taken = get_args(get_args(taken)[0])[0]
        shown.append(stated[parameter.name].replace(annotation=taken))
    return inspect.Signature(shown, return_annotation=run.__annotations__["return"])


def _docstring(declared: type[Options]) -> str:
    parts = sections(declared)
    listed = [
        textwrap.fill(f"{p.name}: {p.help}", 92, subsequent_indent="    ")
        for p in parameters(declared)
    ]
    opening, parts = parts.pop(""), {"Parameters": "\n".join(listed)} | parts
    return "\n\n".join(
        [opening, *(f"{k}:\n{textwrap.indent(v, '    ')}" for k, v in parts.items())]
    )


def _name_keywords(error: InputError, declared: type[Options]) -> None:
    """Messages name options by their flags. Give a Python caller the keywords too."""
    named = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", str(error)))
    pairs = [f"{flag} is `{p.name}`" for p in parameters(declared) for flag in named & {*p.flags}]
    if pairs and not hasattr(error, "__notes__"):
        error.add_note(f"In Python, {', and '.join(pairs)}.")
