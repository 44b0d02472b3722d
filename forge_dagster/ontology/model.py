"""The compiled form of an object type or many-to-many link, from which all of its SQL is generated.

Each published state stores its `TypeModel` as JSON, and is read through that copy for ever. So the fields of these
classes are part of the store's format, and cannot be renamed. Some of them go into digests too, so before adding one
read `digest_forms.py` and `compiler/models.py`.

Records are stored wide, with one row for each stretch of valid time. After `RECORD_COLUMNS` come, for each property:

    v_NAME    its value, or with `many` the set of its values
    at_NAME   when the value arrived, or NULL if that is the row's `arrived`
    of_NAME   the id of the record that it points to, only for a reference that a mapping gives with `keyed_by`

A value's *arrival* is the start of the run that first took it from its record.
"""

import re
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict

from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import Namespace
from forge_dagster.ontology.property_types import PROPERTY_TYPES, PropertyType
from forge_dagster.ontology.spec import FieldSpec
from forge_dagster.ontology.values.sets import ELEMENT, SEPARATOR, transform_sql
from forge_dagster.ontology.values.units import UnitScaling

#: The columns that every table of records starts with. `arrived` is the latest arrival among the row's values.
RECORD_COLUMNS = {
    "mapping": TEXT,
    "record": TEXT,
    "valid_from": INSTANT,
    "valid_to": INSTANT,
    "quality": "DOUBLE",
    "arrived": INSTANT,
}
#: How the reason of every constraint ends. It is stored with the model.
WITHHELD_SUFFIX = ", so the object is withheld"


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class ReferenceTarget(_Stored):
    """The object type that a reference points to."""

    name: str
    #: Its key property.
    key: str
    #: Whether it merges records with different keys, so that a key can become an alias of another.
    merges: bool = False


class PropertyDef(_Stored):
    """A compiled property, or a parameter of an action."""

    name: str
    #: The name of its `PropertyType`, such as "number".
    kind: str
    #: The DuckDB type of its column. With `many` that is a list.
    type: str
    #: Whether it holds a set of values. See `values/sets.py`.
    many: bool = False
    unit: str | None = None
    scale: int | None = None
    #: The minimum under "<" and the maximum under ">", each as SQL and in words: ("0", "below the minimum of 0 kg").
    bounds: dict[Literal["<", ">"], tuple[str, str]] = {}
    pattern: str | None = None
    #: The values of an enum.
    values: tuple[str, ...] | None = None
    markings: tuple[str, ...] = ()
    unmark: tuple[str, ...] = ()
    #: Whether it is computed from other properties after resolving. No record stores it then.
    derived: bool = False
    #: The properties that a derived one is computed from.
    uses: tuple[str, ...] = ()
    #: The mappings that give it.
    fed_by: tuple[str, ...] = ()
    #: The declared rule for picking a value. None picks the latest too, but then references of different mappings
    #: can be in conflict.
    resolve: Literal["latest", "quality", "leading"] | None = None
    #: For the rule "leading": mappings, the most trusted first.
    leading: tuple[str, ...] = ()
    #: Set for a reference.
    target: ReferenceTarget | None = None
    #: Whether some mapping names the target by one of its records, with `keyed_by`.
    by_record: bool = False
    #: The table of the one-to-one link that this reference stores, if any. No two objects may then share a target.
    one_to_one: str | None = None

    @property
    def property_type(self) -> PropertyType:
        return PROPERTY_TYPES[self.kind]

    @property
    def is_number(self) -> bool:
        return self.kind in ("integer", "number")

    @property
    def element(self) -> "PropertyDef":
        """The property as it would be without `many`, which describes each single value."""
        return self.model_copy(update={"many": False, "type": self.type.removesuffix("[]")}) if self.many else self

    @property
    def value_column(self) -> str:
        """The quoted name of the records' column for its value."""
        return ident(f"v_{self.name}")

    @property
    def arrival_column(self) -> str:
        """The quoted name of the records' column for its arrival."""
        return ident(f"at_{self.name}")

    @property
    def target_record_column(self) -> str:
        """The quoted name of the records' column for the record that it points to."""
        return ident(f"of_{self.name}")

    @property
    def stated_columns(self) -> tuple[str, ...]:
        """The quoted names of the columns that hold what a record says about it."""
        return (self.value_column, self.target_record_column) if self.by_record else (self.value_column,)

    def as_text_sql(self, value: str) -> str:
        """Return SQL that shows a value of this property as text. A set becomes `a; b`, and an empty one NULL."""
        if self.many:
            return f"nullif(array_to_string({self.as_texts_sql(value)}, {literal(SEPARATOR)}), '')"
        return self.property_type.text_template.replace("{}", value)

    def as_texts_sql(self, values: str) -> str:
        """Return SQL for a set as the list of its values' texts."""
        return transform_sql(values, self.element.as_text_sql(ELEMENT))

    def encode_sql(self, value: str) -> str:
        """Return SQL for the text in which a decision stores a value. For a set that is a JSON array of texts."""
        return f"to_json({value}::TEXT[])::TEXT" if self.many else f"{value}::TEXT"

    def decode_sql(self, text: str) -> str:
        """Return SQL for the value that `encode_sql` has turned into a text."""
        return f"{text}::JSON::TEXT[]::{self.type}" if self.many else f"{text}::{self.type}"


class Constraint(_Stored):
    """A condition that a resolved object must meet, or it is withheld: a rule, `required`, or a valid derived value."""

    #: The name of its check, such as "required name".
    check: str
    #: Completes the sentence "Expected ...".
    says: str
    #: The property that it is about. None for a rule.
    property: str | None
    #: SQL that is true for an object which breaks it.
    violation: str
    #: SQL for the value to show in `forge.rejects`.
    value: str
    #: SQL for the reason to show there.
    reason: str
    #: The properties whose values it shows.
    uses: tuple[str, ...] = ()


class CompiledField(_Stored):
    """How a mapping computes one value."""

    #: The declaration, with the parameters in its SQL filled in.
    feed: FieldSpec
    #: Set if the value has to be converted to another unit.
    scaling: UnitScaling | None = None


class CompiledMapping(_Stored):
    """How the rows of one dataset become records."""

    name: str
    #: A digest of what it reads and computes.
    version: str
    dataset: str
    #: The columns that identify a record.
    key: tuple[str, ...]
    #: Its fields, by property.
    supplies: dict[str, CompiledField]
    #: Its fields for `valid_from`, `valid_to` and `quality`, as far as it has them.
    about: dict[str, CompiledField]
    #: The version of the type that it gives, if its rows must be migrated from there to the current one.
    pinned: int | None = None

    @property
    def record_id_sql(self) -> str:
        """SQL over a row of the dataset for the id of its record, such as `crm:17`."""
        return record_id_sql(self.name, [ident(name) for name in self.key])

    @property
    def ends_with_next_row(self) -> bool:
        """Whether a row is valid until the next row of its record begins."""
        return "valid_from" in self.about and "valid_to" not in self.about


class Formula(_Stored):
    """A SQL expression over the properties of an object."""

    sql: str
    #: The properties that it reads.
    uses: tuple[str, ...]


class TypeVersion(_Stored):
    """One version of a type, with the migration between it and the next version."""

    #: Counts from 1.
    number: int
    #: Its entry in the lock file, as YAML.
    form: str
    #: The key property, or both ends of a link.
    keys: tuple[str, ...]
    #: All of its properties, in the order of their declaration.
    slots: tuple[PropertyDef, ...]
    #: False if it is retired, or cannot be computed from the current version.
    readable: bool = True
    #: Whether a migration leads from it to the next version.
    migrates: bool = False
    #: Computes properties of the next version from its own. The others keep their values.
    forward: dict[str, Formula] = {}
    #: Computes its own properties from those of the next version.
    backward: dict[str, Formula] = {}

    @property
    def columns(self) -> dict[str, str]:
        """The columns of its objects, with their DuckDB types."""
        return {prop.name: prop.type for prop in self.slots}

    @property
    def stored_properties(self) -> list[PropertyDef]:
        """The properties that records store, which are all but the derived ones."""
        return [prop for prop in self.slots if not prop.derived]

    @property
    def stored_columns(self) -> dict[str, str]:
        """The part of `columns` that is not derived."""
        return {prop.name: prop.type for prop in self.stored_properties}

    @property
    def storage_signatures(self) -> dict[str, object]:
        """The type, unit and target of each stored property. Where two versions agree, a value means the same."""
        return {
            prop.name: (prop.kind, prop.type, prop.unit, prop.target and prop.target.name)
            for prop in self.stored_properties
        }

    def get_property(self, name: str) -> PropertyDef:
        return next(prop for prop in self.slots if prop.name == name)

    def stored_behind(self, names: Iterable[str]) -> list[PropertyDef]:
        """Return the named properties, with each derived one replaced by those that it is computed from."""
        wanted = set(names)
        while more := {used for name in wanted for used in self.get_property(name).uses} - wanted:
            wanted |= more
        return [prop for prop in self.stored_properties if prop.name in wanted]


class TypeModel(TypeVersion):
    """The current version of a type, with its mappings, its constraints and all earlier versions."""

    name: str
    #: A digest of everything but the mappings. The layout of SQL does not count.
    fingerprint: str
    is_link: bool
    #: Whether records with different keys can be one object.
    merges: bool = False
    mappings: dict[str, CompiledMapping]
    #: The columns to add, one after the other, to get the derived properties. Each is a name and its SQL.
    derivation: tuple[tuple[str, str], ...] = ()
    constraints: tuple[Constraint, ...] = ()
    #: The properties that matching looks at.
    identifying: tuple[str, ...] = ()
    #: The dataset that lists pairs of records which are the same object.
    crosswalk: str | None = None
    earlier: tuple[TypeVersion, ...] = ()

    @property
    def table(self) -> str:
        namespace = Namespace.LINKS if self.is_link else Namespace.OBJECTS
        return namespace.table(self.name)

    @property
    def noun(self) -> str:
        """What messages call one of its rows."""
        return "link" if self.is_link else "object"

    @property
    def versions(self) -> tuple[TypeVersion, ...]:
        """All versions, from the first to this one."""
        return *self.earlier, self

    def at_version(self, number: int) -> "TypeModel":
        """Return the model of an earlier version, for working with its records.

        The mappings, derivation and constraints remain those of the current version.
        """
        return self.model_copy(update={**vars(self.versions[number - 1]), "earlier": self.earlier[: number - 1]})

    def last_shared_version(self, other: "TypeModel") -> int:
        """Return the last version up to which two models store the same, or 0.

        Their histories part where a version was rolled back or rewritten.
        """
        shared = 0
        for mine, theirs in zip(self.versions, other.versions, strict=False):
            if mine.keys != theirs.keys or mine.storage_signatures != theirs.storage_signatures:
                break
            shared += 1
        return shared

    def descends_from(self, other: "TypeModel") -> bool:
        """Return whether the other model's current version is among this one's versions."""
        return self.last_shared_version(other) == other.number

    @property
    def has_sets(self) -> bool:
        """Whether records store a property with `many`, in this version or an earlier one."""
        return any(prop.many for version in self.versions for prop in version.stored_properties)

    @property
    def key_properties(self) -> list[PropertyDef]:
        return [self.get_property(key) for key in self.keys]

    @property
    def references(self) -> list[PropertyDef]:
        """The stored references that can be in conflict. A link's ends cannot, since they are its key."""
        return [prop for prop in self.stored_properties if prop.target and prop.name not in self.keys]

    @property
    def record_columns(self) -> dict[str, str]:
        """The columns of its table of records, with their DuckDB types."""
        columns = dict(RECORD_COLUMNS)
        for prop in self.stored_properties:
            columns[f"v_{prop.name}"] = prop.type
            columns[f"at_{prop.name}"] = INSTANT
            if prop.by_record:
                columns[f"of_{prop.name}"] = TEXT
        return columns

    @property
    def mapped_columns(self) -> dict[str, str]:
        """The part of `record_columns` that comes from mappings, which is all but the arrivals."""
        return {name: type_ for name, type_ in self.record_columns.items() if not is_arrival_column(name)}

    def defaults_to_record_id(self, prop: PropertyDef) -> bool:
        """Return whether this is a key for which a record that gives no value gets its own id."""
        return prop.name in self.keys and prop.property_type.is_free_text

    def has_value_sql(self, prop: PropertyDef, prefix: str = "") -> str:
        """Return the condition that a row of records gives a value. `prefix` is a table's alias with its dot.

        A key that FORGE has filled in with the record's id does not count.
        """
        if self.defaults_to_record_id(prop):
            return f"{prefix}{prop.value_column} <> {prefix}record"
        return f"{prefix}{prop.value_column} IS NOT NULL"

    @property
    def record_values_sql(self) -> str:
        """The select list that gives a row of records its values under the names of their properties."""
        return ", ".join(
            f"if({self.has_value_sql(prop)}, {prop.value_column}, NULL) AS {ident(prop.name)}"
            for prop in self.stored_properties
        )

    def side_table(self, content: str) -> str:
        return side_table(content, self.name)

    @property
    def lookup_tables(self) -> list[str]:
        """The tables that `KeyResolver` needs to tell which objects its records belong to and point to."""
        tables = []
        if self.merges:
            tables.append(self.side_table("aliases"))
        for prop in self.stored_properties:
            if prop.target and prop.by_record:
                tables.append(records_table(prop.target.name))
            if prop.target and prop.target.merges:
                tables.append(side_table("aliases", prop.target.name))
        return list(dict.fromkeys(tables))


def side_table(content: str, type_name: str) -> str:
    """Return the name of a private table that accompanies a type, such as `forge.refused_Customer`.

    `RecordStep.tables` and `ObjectStep.side_tables` say which there are.
    """
    return Namespace.FORGE.table(f"{content}_{type_name}")


def records_table(type_name: str) -> str:
    return Namespace.RECORDS.table(type_name)


def record_id_sql(mapping: str, key_parts: list[str]) -> str:
    """Return SQL for the id of a record: its mapping's name, a colon and its key."""
    return f"{literal(mapping + ':')} || {composite_key_sql(key_parts)}"


def composite_key_sql(parts: list[str]) -> str:
    """Return SQL that joins several values into one text, such as `plant|17`. NULL counts as empty.

    Bars and backslashes in the values are escaped, so different values never give the same text.
    """
    if len(parts) == 1:
        return f"coalesce({parts[0]}::TEXT, '')"
    escaped = (f"coalesce(replace(replace({part}::TEXT, '\\', '\\\\'), '|', '\\|'), '')" for part in parts)
    return " || '|' || ".join(escaped)


def composite_key(parts: Iterable[str]) -> str:
    """Return what `composite_key_sql` gives for several values."""
    return "|".join(part.replace("\\", "\\\\").replace("|", "\\|") for part in parts)


def split_composite_key(key: str) -> list[str]:
    """Return the values in a text that `composite_key` has made."""
    parts = re.findall(r"((?:\\.|[^\\|])*)\|", f"{key}|", re.DOTALL)
    return [re.sub(r"\\(.)", r"\1", part, flags=re.DOTALL) for part in parts]


def is_arrival_column(column: str) -> bool:
    """Return whether a column of records tells when values arrived."""
    return column == "arrived" or column.startswith("at_")
