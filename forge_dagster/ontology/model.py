"""An object type or a many-to-many link, compiled. It is stored with each state, which is read by it for ever."""

from itertools import takewhile
from typing import Literal

from pydantic import BaseModel, ConfigDict

from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.quoting import ident, literal
from forge_dagster.ontology.spec import FieldSpec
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


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class ReferenceTarget(_Stored):
    """The type that a reference points to, its key property, and whether that can become an alias."""

    name: str
    key: str
    merges: bool = False


class PropertyDef(_Stored):
    """A property. `kind` is its declared type and `type` DuckDB's. No mapping feeds a derived one."""

    name: str
    kind: str
    type: str
    unit: str | None = None
    scale: int | None = None
    #: Its bounds as SQL and in words, by the comparison that a value must not meet.
    bounds: dict[Literal["<", ">"], tuple[str, str]] = {}
    pattern: str | None = None
    values: tuple[str, ...] | None = None
    markings: tuple[str, ...] = ()
    unmark: tuple[str, ...] = ()
    derived: bool = False
    #: The properties that a derived one is made from.
    uses: tuple[str, ...] = ()
    fed_by: tuple[str, ...] = ()
    resolve: Literal["latest", "quality", "leading"] | None = None
    leading: tuple[str, ...] = ()
    target: ReferenceTarget | None = None
    #: Whether a mapping names the target by one of its records.
    by_record: bool = False
    #: The link that allows each target one such reference.
    one_to_one: str | None = None

    @property
    def value_column(self) -> str:
        """Its column among the records."""
        return ident(f"v_{self.name}")

    @property
    def arrival_column(self) -> str:
        """The column for its arrival, where that is before the row's."""
        return ident(f"at_{self.name}")

    @property
    def target_record_column(self) -> str:
        return ident(f"of_{self.name}")

    @property
    def stated_columns(self) -> tuple[str, ...]:
        """The columns that hold what a record says about it."""
        return (self.value_column, self.target_record_column) if self.by_record else (self.value_column,)

    def as_text_sql(self, value: str) -> str:
        return f"ST_AsText(ST_GeomFromWKB({value}))" if self.kind == "geometry" else f"{value}::TEXT"


class Constraint(_Stored):
    """What withholds an object once it is resolved. All but `check`, `says` and `property` is SQL."""

    check: str
    says: str
    property: str | None
    violation: str
    value: str
    reason: str
    #: The properties whose values it shows.
    uses: tuple[str, ...] = ()


class CompiledField(_Stored):
    """A feed whose SQL has its parameters filled in, and its change of unit."""

    feed: FieldSpec
    scaling: UnitScaling | None = None


class CompiledMapping(_Stored):
    """A mapping. `supplies` are by property, and `about` holds those of `valid_from`, `valid_to` and `quality`.

    `pinned` is the version of the type that it gives, if a migration lies between that and the present one.
    """

    name: str
    version: str
    dataset: str
    key: tuple[str, ...]
    supplies: dict[str, CompiledField]
    about: dict[str, CompiledField]
    pinned: int | None = None

    @property
    def record_id_sql(self) -> str:
        return f"{literal(self.name + ':')} || {composite_key_sql([ident(name) for name in self.key])}"

    @property
    def ends_with_next_row(self) -> bool:
        return "valid_from" in self.about and "valid_to" not in self.about


class Formula(_Stored):
    """SQL over the properties that it `uses`."""

    sql: str
    uses: tuple[str, ...]


class TypeVersion(_Stored):
    """One form of a type. `form` is its entry in the lock file.

    If it `migrates`, `forward` makes the next version's properties from its own, and `backward` its own from those.
    """

    number: int
    form: str
    keys: tuple[str, ...]
    slots: tuple[PropertyDef, ...]
    readable: bool = True
    migrates: bool = False
    forward: dict[str, Formula] = {}
    backward: dict[str, Formula] = {}

    @property
    def columns(self) -> dict[str, str]:
        return {prop.name: prop.type for prop in self.slots}

    @property
    def stored_properties(self) -> list[PropertyDef]:
        return [prop for prop in self.slots if not prop.derived]

    @property
    def storage_signatures(self) -> dict[str, object]:
        """For each stored property, what gives its values their meaning."""
        return {s.name: (s.kind, s.type, s.unit, s.target and s.target.name) for s in self.stored_properties}

    def get_property(self, name: str) -> PropertyDef:
        return next(prop for prop in self.slots if prop.name == name)


class TypeModel(TypeVersion):
    """The present version. `derivation` holds the aliases and SQL that lead in turn to the derived properties.

    `fingerprint` covers all but the mappings, and is blind to how SQL is laid out.
    """

    name: str
    fingerprint: str
    is_link: bool
    #: Whether records with different keys can be one object.
    merges: bool = False
    mappings: dict[str, CompiledMapping]
    derivation: tuple[tuple[str, str], ...] = ()
    constraints: tuple[Constraint, ...] = ()
    #: The properties and the dataset that its identity looks at.
    identifying: tuple[str, ...] = ()
    crosswalk: str | None = None
    earlier: tuple[TypeVersion, ...] = ()

    @property
    def table(self) -> str:
        return f"{'links' if self.is_link else 'objects'}.{self.name}"

    @property
    def versions(self) -> tuple[TypeVersion, ...]:
        return *self.earlier, self

    def at_version(self, number: int) -> "TypeModel":
        """An earlier version, as far as its records go."""
        return self.model_copy(update={**vars(self.versions[number - 1]), "earlier": self.earlier[: number - 1]})

    def last_shared_version(self, other: "TypeModel") -> int:
        """The last version up to which both store the same. They part where one was withdrawn or rewritten."""
        pairs = zip(self.versions, other.versions, strict=False)
        return sum(
            takewhile(bool, ((a.keys, a.storage_signatures) == (b.keys, b.storage_signatures) for a, b in pairs))
        )

    def descends_from(self, other: "TypeModel") -> bool:
        return self.last_shared_version(other) == other.number

    @property
    def key_properties(self) -> list[PropertyDef]:
        return [self.get_property(key) for key in self.keys]

    @property
    def references(self) -> list[PropertyDef]:
        """Those that can be in conflict. A link's ends cannot, since they are its key."""
        return [prop for prop in self.stored_properties if prop.target and prop.name not in self.keys]

    @property
    def record_columns(self) -> dict[str, str]:
        columns = dict(RECORD_COLUMNS)
        for prop in self.stored_properties:
            columns |= {f"v_{prop.name}": prop.type, f"at_{prop.name}": INSTANT}
            columns |= {f"of_{prop.name}": TEXT} if prop.by_record else {}
        return columns

    def has_value_sql(self, prop: PropertyDef, of: str = "") -> str:
        """The condition that a row states a value. A key that FORGE assigned is no statement of the record's."""
        if prop.name in self.keys and prop.kind == "text":
            return f"{of}{prop.value_column} <> {of}record"
        return f"{of}{prop.value_column} IS NOT NULL"

    def side_table(self, what: str) -> str:
        return side_table(what, self.name)

    @property
    def lookup_tables(self) -> list[str]:
        """The tables, besides its records, that tell which objects its rows are about and point to."""
        tables = [self.side_table("aliases")] if self.merges else []
        for prop in self.stored_properties:
            tables += [records_table(prop.target.name)] if prop.target and prop.by_record else []
            tables += [side_table("aliases", prop.target.name)] if prop.target and prop.target.merges else []
        return list(dict.fromkeys(tables))


def side_table(what: str, name: str) -> str:
    return f"forge.{what}_{name}"


def records_table(name: str) -> str:
    return f"records.{name}"


def composite_key_sql(parts: list[str]) -> str:
    """SQL for one text from several values, which no other values give. NULL counts as empty."""
    if len(parts) == 1:
        return f"coalesce({parts[0]}::TEXT, '')"
    escaped = (f"coalesce(replace(replace({part}::TEXT, '\\', '\\\\'), '|', '\\|'), '')" for part in parts)
    return " || '|' || ".join(escaped)


def is_arrival_column(column: str) -> bool:
    return column == "arrived" or column.startswith("at_")
