"""The `@transform` decorator. Users' files import it, so it imports next to nothing itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from forge_dagster.core.errors import InvalidError

F = TypeVar("F", bound=Callable[..., Any])
#: The attribute in which a function carries its declaration.
_ATTRIBUTE = "__forge_transform__"

#: "row", the columns of a group, or None if the function needs its whole inputs.
Per = Literal["row"] | tuple[str, ...] | None


@dataclass(frozen=True)
class TransformDeclaration:
    """The arguments of `@transform`, after validation."""

    reads: tuple[str, ...]
    lineage: Mapping[str, Sequence[str]]
    per: Per
    stateful: bool

    @property
    def group_columns(self) -> tuple[str, ...]:
        """The columns that `per` lists. It is empty if `per` is "row" or absent."""
        return self.per if isinstance(self.per, tuple) else ()


def transform(
    *misplaced: object,
    reads: Sequence[str] = (),
    lineage: Mapping[str, Sequence[str]] | None = None,
    per: Literal["row"] | Sequence[str] | None = None,
    stateful: bool = False,
) -> Callable[[F], F]:
    """Declare a function as the transform that writes the dataset of its name. It stays a plain function.

    Args:
        reads: The input datasets. Each arrives as the argument of its name, `objects.Order` as `objects_order`.
        lineage: For each output column, the `dataset.column`s whose values flow into it.
        per: A promise that each row of the first input, or each group with these columns' values, gives its own
            result. The function then receives only the changed ones.
        stateful: The function receives changed rows with `_change`, +1 or -1, and its last result as `previous`,
            which is None on a full build. It returns the whole new result.
    """
    if misplaced or not _are_names(reads):
        raise InvalidError("@transform needs a list of inputs.", hint='Write @transform(reads=["orders"]).')
    if lineage is not None and not (isinstance(lineage, Mapping) and all(map(_are_names, lineage.values()))):
        raise InvalidError("lineage maps columns to lists.", hint='Write lineage={"total": ["orders.amount"]}.')
    declaration = TransformDeclaration(tuple(reads), lineage or {}, _validate_per(per), stateful)
    if per and (stateful or not reads):
        raise InvalidError("per needs an input, and does not go with stateful.", hint="Remove one of them.")

    def declare(function: F) -> F:
        setattr(function, _ATTRIBUTE, declaration)
        return function

    return declare


def _validate_per(per: Literal["row"] | Sequence[str] | None) -> Per:
    if per is None:
        return None
    if per == "row":
        return "row"
    if not per or not _are_names(per):
        raise InvalidError(f"per cannot be {per!r}.", hint='Write per="row", or a list as in per=["customer_id"].')
    return tuple(per)


def declaration_of(value: object) -> TransformDeclaration | None:
    """Return the declaration of a function with `@transform`, and None for any other value."""
    declaration = getattr(value, _ATTRIBUTE, None) if callable(value) else None
    return declaration if isinstance(declaration, TransformDeclaration) else None


def _are_names(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
