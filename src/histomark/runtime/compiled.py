"""Loops that numba compiles. It is imported when one first runs, which many commands never do."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class _Loop:
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function, self._options = function, options

    @functools.cached_property
    def _compiled(self) -> Any:
        import numba

        return numba.njit(self._function, cache=True, nogil=True, **self._options)

    def __getattr__(self, name: str) -> Any:
        """What numba asks of a loop that another one calls."""
        if name.startswith("__") or name == "_compiled":
            raise AttributeError(name)
        return getattr(self._compiled, name)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._compiled(*arguments, **named)


def compiled(**options: Any) -> Callable[[F], F]:
    """As `numba.njit`. The machine code is kept on disk, and lets other threads run."""
    return cast(Any, functools.partial(_Loop, options=options))
