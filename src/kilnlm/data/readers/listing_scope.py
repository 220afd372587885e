"""One command's view of its sources: each is listed once, however often the command asks."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

_Result = TypeVar("_Result")


@dataclass
class _Scope:
    run_folders: frozenset[Path]
    results: dict[Hashable, Any] = field(default_factory=dict)


_scope: ContextVar[_Scope | None] = ContextVar("listing_scope", default=None)


@contextmanager
def listing_scope(run_folders: Iterable[str | Path | None] = ()) -> Iterator[None]:
    """`run_folders` are the run that the command trains, and the one that it branches from."""
    folders = frozenset(Path(folder).expanduser().resolve() for folder in run_folders if folder)
    token = _scope.set(_Scope(folders))
    try:
        yield
    finally:
        _scope.reset(token)


def once_in_scope(key: Hashable, compute: Callable[[], _Result]) -> _Result:
    scope = _scope.get()
    if scope is None:
        return compute()
    if key not in scope.results:
        scope.results[key] = compute()
    result: _Result = scope.results[key]
    return result


def run_folders_in_scope() -> frozenset[Path]:
    scope = _scope.get()
    return scope.run_folders if scope else frozenset()
