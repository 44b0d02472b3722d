"""An object type or a many-to-many link, compiled. It is stored with each state, which is read by it for ever."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from forge_dagster.datatypes import INSTANT, TEXT
from forge_dagster.quoting import ident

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


class Target(_Stored):
    """The type that a reference points to, its key property, and whether that can become an alias."""

    name: str
    key: str
    merges: bool = False


class Slot(_Stored):
    """A property. `kind` is its declared type and `type` DuckDB's. No mapping feeds a derived one."""

    name: str
    kind: str
    type: str
    unit: str | None = None
    markings: tuple[str, ...] = ()
    derived: bool = False
    fed_by: tuple[str, ...] = ()
    resolve: Literal["latest", "quality", "leading"] | None = None
    leading: tuple[str, ...] = ()
    target: Target | None = None
    #: Whether a mapping names the target by one of its records.
    by_record: bool = False
    #: The link that allows each target one such reference.
    one_to_one: str | None = None

    @property
    def value(self) -> str:
        """Its column among the records."""
        return ident(f"v_{self.name}")

    @property
    def own_arrival(self) -> str:
        """The column for its arrival, where that is before the row's."""
        return ident(f"at_{self.name}")

    @property
    def target_record(self) -> str:
        return ident(f"of_{self.name}")

    @property
    def given(self) -> tuple[str, ...]:
        """The columns that hold what a record says about it."""
        return (self.value, self.target_record) if self.by_record else (self.value,)

    def text(self, value: str) -> str:
        return f"ST_AsText(ST_GeomFromWKB({value}))" if self.kind == "geometry" else f"{value}::TEXT"


class Constraint(_Stored):
    """What withholds an object once it is resolved. All but `check`, `says` and `property` is SQL."""

    check: str
    says: str
    property: str | None
    violation: str
    value: str
    reason: str


class Origin(_Stored):
    """A mapping's version, and the dataset that it reads."""

    version: str
    dataset: str


class Model(_Stored):
    """`derivation` holds the aliases and SQL that lead, one after the other, to the derived properties.

    `fingerprint` covers all but the mappings, and is blind to how SQL is laid out.
    """

    name: str
    fingerprint: str
    is_link: bool
    #: Whether records with different keys can be one object.
    merges: bool = False
    keys: tuple[str, ...]
    slots: tuple[Slot, ...]
    mappings: dict[str, Origin]
    derivation: tuple[tuple[str, str], ...] = ()
    constraints: tuple[Constraint, ...] = ()

    @property
    def table(self) -> str:
        return f"{'links' if self.is_link else 'objects'}.{self.name}"

    @property
    def columns(self) -> dict[str, str]:
        return {slot.name: slot.type for slot in self.slots}

    @property
    def stored(self) -> list[Slot]:
        return [slot for slot in self.slots if not slot.derived]

    @property
    def key_slots(self) -> list[Slot]:
        return [next(slot for slot in self.slots if slot.name == key) for key in self.keys]

    @property
    def references(self) -> list[Slot]:
        """Those that can be in conflict. A link's ends cannot, since they are its key."""
        return [slot for slot in self.stored if slot.target and slot.name not in self.keys]

    @property
    def record_columns(self) -> dict[str, str]:
        columns = dict(RECORD_COLUMNS)
        for slot in self.stored:
            columns |= {f"v_{slot.name}": slot.type, f"at_{slot.name}": INSTANT}
            columns |= {f"of_{slot.name}": TEXT} if slot.by_record else {}
        return columns

    def states(self, slot: Slot, of: str = "") -> str:
        """The condition that a row states a value. A key that FORGE assigned is no statement of the record's."""
        if slot.name in self.keys and slot.kind == "text":
            return f"{of}{slot.value} <> {of}record"
        return f"{of}{slot.value} IS NOT NULL"

    def side_table(self, what: str) -> str:
        return side_table(what, self.name)

    @property
    def lookups(self) -> list[str]:
        """The tables, besides its records, that tell which objects its rows are about and point to."""
        tables = [self.side_table("aliases")] if self.merges else []
        for slot in self.stored:
            tables += [records_table(slot.target.name)] if slot.target and slot.by_record else []
            tables += [side_table("aliases", slot.target.name)] if slot.target and slot.target.merges else []
        return list(dict.fromkeys(tables))


def side_table(what: str, name: str) -> str:
    return f"forge.{what}_{name}"


def records_table(name: str) -> str:
    return f"records.{name}"


def joined_key(parts: list[str]) -> str:
    """SQL for one text from several values, which no other values give. NULL counts as empty."""
    if len(parts) == 1:
        return f"coalesce({parts[0]}::TEXT, '')"
    escaped = (f"coalesce(replace(replace({part}::TEXT, '\\', '\\\\'), '|', '\\|'), '')" for part in parts)
    return " || '|' || ".join(escaped)
