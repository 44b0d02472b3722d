"""Lineage between the fields of structs.

An edge between two columns may have a *route*, which narrows it to some of their fields:

    SELECT address.geo AS place                place is a copy of address.geo, so place.lat is address.geo.lat
    SELECT upper(address.city) AS city         city is computed from address.city, and from no other field
    SELECT {'town': address.city} AS label     label.town is a copy of address.city

A path passes through lists, so `lines.sku` is that field of every element of `lines`. Where a path is in doubt it is
cut short, and then stands for more fields.
"""

from typing import NamedTuple

from forge_dagster.core.datatypes import nested_parts

#: The names, in lower case, that lead to a field. The empty path stands for the whole column.
FieldPath = tuple[str, ...]
#: Longer paths are cut, or a recursive query could make them grow for ever.
_MAX_DEPTH = 8


class Route(NamedTuple):
    """Says that the field `into` of a column depends on the field `field` of another."""

    field: FieldPath = ()
    into: FieldPath = ()
    #: Whether it is that field unchanged, so that the same holds for each field inside it.
    is_copy: bool = False

    @property
    def computed(self) -> "Route":
        """The route into a value that is computed from this one's result."""
        return Route(self.field) if self.into or self.is_copy else self

    @property
    def reversed(self) -> "Route":
        return Route(self.into, self.field, self.is_copy)

    def after(self, earlier: "Route") -> "Route | None":
        """Return the route of `earlier` and then this one, or None if this one reads no field that the other feeds."""
        shared = min(len(self.field), len(earlier.into))
        if self.field[:shared] != earlier.into[:shared]:
            return None
        field = earlier.field + (self.field[shared:] if earlier.is_copy else ())
        into = self.into + (earlier.into[shared:] if self.is_copy else ())
        is_cut = max(len(field), len(into)) > _MAX_DEPTH
        return Route(field[:_MAX_DEPTH], into[:_MAX_DEPTH], self.is_copy and earlier.is_copy and not is_cut)

    def source_of(self, path: FieldPath) -> FieldPath | None:
        """Return the field that feeds the one at this path, or None if this route does not lead into that."""
        route = Route(path, is_copy=True).after(self)
        return None if route is None else route.field

    def within(self, source_type: str) -> "Route":
        """Return the route as far as the source's type has its fields. Only a struct is copied field by field."""
        field, field_type = known_part(source_type, self.field)
        return Route(field, self.into, self.is_copy and field == self.field and bool(struct_fields(field_type)))


WHOLE, COPY = Route(), Route(is_copy=True)


def struct_fields(type_: str) -> dict[str, str]:
    """Return the types of a struct's fields, or of those of a list's elements, by their names in lower case."""
    if not type_.startswith("STRUCT"):
        return {}
    kind, parts = nested_parts(type_)
    if kind == "list":
        return struct_fields(parts[0][1])
    return {name.lower(): part for name, part in parts}


def known_part(type_: str, path: FieldPath) -> tuple[FieldPath, str]:
    """Return as much of a path as a type has, and the type of the field there."""
    for depth, name in enumerate(path):
        fields = struct_fields(type_)
        if name not in fields:
            return path[:depth], type_
        type_ = fields[name]
    return path, type_
