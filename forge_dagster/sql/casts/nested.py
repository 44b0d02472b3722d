"""SQL that converts a struct, list or map one plain value at a time. Those values are its *leaves*.

From STRUCT(n VARCHAR, tags VARCHAR[]) to STRUCT(n BIGINT, tags DATE[], note VARCHAR):

    if(x IS NULL, NULL, struct_pack(n := <x.n as BIGINT>, tags := list_transform(x.tags, lambda e: <e as DATE>),
                                    note := NULL))
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from forge_dagster.core.datatypes import nested_parts
from forge_dagster.core.quoting import ident, literal

#: Gives the SQL for a leaf in another type, from the SQL for the leaf, its type and that other type.
ConvertLeaf = Callable[[str, str, str], str]


class Leaves(NamedTuple):
    """All leaves at one place in a nested value."""

    #: The names of the fields that lead there.
    path: tuple[str, ...]
    #: SQL for the list of them.
    values: str
    value_type: str
    type_: str


def have_same_shape(one: str, other: str) -> bool:
    """Return whether two types are both structs, both lists or both maps."""
    return nested_parts(one)[0] == nested_parts(other)[0] != ""


def convert_nested(value: str, value_type: str, type_: str, convert_leaf: ConvertLeaf, depth: int = 0) -> str:
    """Return SQL for a value in another type. Fields are matched by name, and those that it lacks are NULL."""
    if value_type == type_:
        return value
    if not have_same_shape(value_type, type_):
        return convert_leaf(value, value_type, type_)
    kind, item = nested_parts(type_)[0], f"item{depth}"
    if kind == "list":
        [(_, old, new)] = _parts(value_type, type_)
        converted = convert_nested(item, old or new, new, convert_leaf, depth + 1)
        return f"list_transform({value}, lambda {item}: {converted})"
    owner = item if kind == "map" else value
    fields = []
    for name, old, new in _parts(value_type, type_):
        converted = convert_nested(_field(owner, name), old, new, convert_leaf, depth + 1) if old else f"NULL::{new}"
        fields.append(f"{ident(name)} := {converted}")
    packed = f"struct_pack({', '.join(fields)})"
    if kind == "map":
        return f"map_from_entries(list_transform(map_entries({value}), lambda {item}: {packed}))"
    return f"if({value} IS NULL, NULL, {packed})"


def leaves_to_convert(value: str, value_type: str, type_: str) -> Iterator[Leaves]:
    """Yield the leaves of a value that change their type."""
    return _leaves(Leaves((), f"[{value}]", value_type, type_))


def _leaves(outer: Leaves) -> Iterator[Leaves]:
    path, values, value_type, type_ = outer
    if value_type == type_:
        return
    if not have_same_shape(value_type, type_):
        yield outer
        return
    kind = nested_parts(type_)[0]
    if kind == "map":
        values = f"flatten(list_transform({values}, lambda item: map_entries(item)))"
    for name, old, new in _parts(value_type, type_):
        if old and kind == "list":
            yield from _leaves(Leaves(path, f"flatten({values})", old, new))
        elif old:
            fields = f"list_transform({values}, lambda item: {_field('item', name)})"
            yield from _leaves(Leaves((*path, name), fields, old, new))


def _parts(value_type: str, type_: str) -> list[tuple[str, str | None, str]]:
    """Return each part of `type_` with its name, its type in `value_type` if it is there, and its own type."""
    old_types = {name.lower(): part for name, part in nested_parts(value_type)[1]}
    return [(name, old_types.get(name.lower()), part) for name, part in nested_parts(type_)[1]]


def _field(value: str, name: str) -> str:
    return f"struct_extract({value}, {literal(name)})"
