"""The `@transform` decorator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from forge_dagster.errors import InvalidError

F = TypeVar("F", bound=Callable[..., Any])
_MARK = "__forge_transform__"


@dataclass(frozen=True)
class Declaration:
    reads: tuple[str, ...]
    lineage: Mapping[str, Sequence[str]]


def transform(
    *misplaced: object, reads: Sequence[str] = (), lineage: Mapping[str, Sequence[str]] | None = None
) -> Callable[[F], F]:
    """Declare a function as the transform that writes the dataset of its name. It stays a plain function.

    Args:
        reads: The input datasets. Each arrives as the argument of its name, `objects.Order` as `objects_order`.
        lineage: For each output column, the `dataset.column`s whose values flow into it.
    """
    if misplaced or not _are_names(reads):
        raise InvalidError("@transform needs a list of inputs.", hint='Write @transform(reads=["orders"]).')
    if lineage is not None and not (isinstance(lineage, Mapping) and all(map(_are_names, lineage.values()))):
        raise InvalidError("lineage maps columns to lists.", hint='Write lineage={"total": ["orders.amount"]}.')

    def declare(function: F) -> F:
        setattr(function, _MARK, Declaration(tuple(reads), lineage or {}))
        return function

    return declare


def declaration_of(value: object) -> Declaration | None:
    found = getattr(value, _MARK, None) if callable(value) else None
    return found if isinstance(found, Declaration) else None


def _are_names(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
