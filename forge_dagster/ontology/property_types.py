"""The types that a property or an action's parameter can have.

Everything that differs between them is in `PROPERTY_TYPES`. To add a type, add an entry there.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from typing import TYPE_CHECKING

from forge_dagster.core.datatypes import INSTANT, TEXT

if TYPE_CHECKING:
    from forge_dagster.sql.engine import Engine

#: Takes the SQL for an input value and its DuckDB type. Returns SQL for a struct with the `parsed` value and a `flaw`.
#: The flaw is NULL, or the reason to refuse the value, such as "this is not WKB".
Parser = Callable[["Engine", str, str], str]


@dataclass(frozen=True)
class PropertyType:
    """What FORGE has to know about one type of property."""

    #: What users write after `type:`. It is stored, so it never changes.
    name: str
    #: The DuckDB type of its values. None for a reference, which has the type of its target's key.
    storage: str | None

    #: The keys that its declaration may have, among min, max, unit, scale, pattern, values and to.
    settings: tuple[str, ...] = ()
    #: The keys that its declaration must have, each with the error for a missing one.
    required_settings: Mapping[str, str] = field(default_factory=dict)
    #: The Python types that YAML may give for min and max.
    bound_types: tuple[type, ...] = ()
    #: A valid min or max, for messages.
    bound_example: str = "10"
    #: The keys that a mapping may use for it, among unit, timezone, lon and keyed_by.
    mapping_settings: tuple[str, ...] = ()
    can_be_key: bool = True
    #: If it cannot have `many: true`, what to do instead.
    instead_of_many: str | None = None

    #: Replaces the exact cast to `storage`. A property with a parser cannot be derived.
    parser: Parser | None = None
    #: Whether an input of nothing but spaces means that there is no value.
    blank_is_null: bool = False
    #: Whether any text is a valid value. As a key, it can then take the id of a record that gives none.
    is_free_text: bool = False

    #: The SQL that shows a stored value as text, with {} for the value.
    text_template: str = "{}::TEXT"
    #: Whether values are stored as WKB. The console does not search them, and diffs show them as WKT.
    is_wkb: bool = False
    #: The Python type of an action's parameter in a typed form, such as Dagster's. `object` accepts anything.
    input_type: type = str


def _parse_geometry(engine: "Engine", value: str, value_type: str) -> str:
    # Shapely is slow to import, and most projects have no geometry.
    from forge_dagster.ontology.values.geometry import parse_geometry_sql

    return parse_geometry_sql(engine, value, value_type)


#: Messages list the types in this order, and suggest the first one that takes a setting.
PROPERTY_TYPES = {
    property_type.name: property_type
    for property_type in (
        PropertyType("text", TEXT, settings=("pattern",), is_free_text=True),
        PropertyType("integer", "BIGINT", settings=("min", "max"), bound_types=(int,), input_type=int),
        PropertyType(
            "number",
            "DOUBLE",
            settings=("min", "max", "unit", "scale"),
            bound_types=(int, Decimal),
            mapping_settings=("unit",),
            input_type=object,
        ),
        PropertyType("boolean", "BOOLEAN", input_type=bool),
        PropertyType("date", "DATE", settings=("min", "max"), bound_types=(date,), bound_example="2024-01-31"),
        PropertyType(
            "timestamp",
            INSTANT,
            settings=("min", "max"),
            bound_types=(date, datetime),
            bound_example="2024-01-31",
            mapping_settings=("timezone",),
        ),
        PropertyType(
            "enum",
            TEXT,
            settings=("values",),
            required_settings={"values": "An enum needs its values, as in values: [retail, trade]."},
            blank_is_null=True,
        ),
        PropertyType(
            "geometry",
            "BLOB",
            mapping_settings=("lon",),
            can_be_key=False,
            instead_of_many="Use one geometry of several parts, such as a MULTIPOINT",
            parser=_parse_geometry,
            text_template="ST_AsText(ST_GeomFromWKB({}))",
            is_wkb=True,
        ),
        PropertyType(
            "reference",
            None,
            settings=("to",),
            required_settings={"to": "A reference needs its target, as in to: Customer."},
            mapping_settings=("keyed_by",),
            can_be_key=False,
            instead_of_many="Declare a link with cardinality: many_to_many",
            blank_is_null=True,
            input_type=object,
        ),
    )
}
