"""The objects of one type as a caller sees them: at the session's times, in the caller's version, and masked."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from forge_dagster.core.caching import cached_property
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import find_name, version_table
from forge_dagster.core.wording import suggest
from forge_dagster.ontology.model import PropertyDef, TypeModel, TypeVersion
from forge_dagster.ontology.objects.resolution import OBJECT_COLUMN
from forge_dagster.ontology.published import PublishedType
from forge_dagster.ontology.versions.record_migration import RecordMigrator, downgrade_sql
from forge_dagster.services.results import TextValues
from forge_dagster.services.session import Session

KeyAndValues = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class VisibleObjects:
    """A type's rows and properties. Ask for a property through `find`, which refuses a masked one."""

    session: Session
    model: TypeModel
    version: TypeVersion
    #: The query for the rows, in which masked values are NULL.
    sql: str
    #: The names of the version's masked properties.
    masked: tuple[str, ...]

    @classmethod
    def of(cls, session: Session, type_: str) -> Self:
        """Return the objects of the type that a user means, as in Product or Product@1, if the caller may read them."""
        name, at_sign, written = type_.partition("@")
        model = session.tables.object_type(name).model
        number = session.policy.readable_version(model)
        if at_sign:
            number = next((each.number for each in model.versions if each.readable and str(each.number) == written), 0)
        if not number:
            message = f"{model.name} has no version {written} that can be read."
            raise ForgeError(message, code=ErrorCode.NOT_FOUND, fields={"type": model.name})
        sql = session.table_sql(
            model.table if number == model.number and not at_sign else version_table(model.table, number)
        )
        version = model.versions[number - 1]
        masked = session.policy.mask_of(model.table).properties
        return cls(session, model, version, sql, tuple(name for name in version.columns if name in masked))

    @property
    def published(self) -> PublishedType:
        return self.session.tables.published[self.model.table]

    @property
    def key(self) -> PropertyDef:
        return self.version.get_property(self.version.keys[0])

    @property
    def properties(self) -> list[PropertyDef]:
        """The properties that are not masked, with the key first."""
        visible = [prop for prop in self.version.slots if prop.name not in self.masked]
        return sorted(visible, key=lambda prop: prop.name != self.key.name)

    @property
    def comparable(self) -> list[PropertyDef]:
        """Those of `properties` that can be searched, filtered and sorted, which a geometry cannot."""
        return [prop for prop in self.properties if not prop.property_type.is_wkb]

    def find(self, name: object, activity: str) -> PropertyDef:
        """Return the property that a user means. `activity`, such as "sort by", names its use in a refusal."""
        found = find_name(name, self.version.columns) if isinstance(name, str) else None
        if found is None:
            raise InvalidError(
                f'{self.model.name} has no property "{name}".',
                hint=suggest(str(name), (prop.name for prop in self.properties)),
                code=ErrorCode.UNKNOWN_COLUMN,
                fields={"table": self.model.table, "column": str(name)},
            )
        if found in self.masked:
            raise self.session.policy.refusal(f"{activity} {found} of {self.model.name}")
        return self.version.get_property(found)

    # Keys

    @cached_property
    def has_present_keys(self) -> bool:
        """Whether the objects have the same keys in this version as in the newest, by which all else knows them."""
        is_newest = self.version.number == self.model.number
        return is_newest or not RecordMigrator(self.session.engine, self.model, self.version.number).changes_keys

    def key_sql(self, key: str) -> str:
        return literal(key) if self.key.type == TEXT else f"TRY_CAST({literal(key)} AS {self.key.type})"

    def key_pairs_sql(self) -> str:
        """Return the query for each object's `own_key`, in this version, and its `present_key`, in the newest."""
        objects = self.published.objects_sql(self.session.time.valid)
        with_key = f"SELECT *, {ident(self.model.keys[0])} AS {OBJECT_COLUMN} FROM ({objects})"
        earlier = downgrade_sql(self.model, with_key, self.version.number, [OBJECT_COLUMN])
        return f"SELECT {ident(self.key.name)} AS own_key, {OBJECT_COLUMN} AS present_key FROM ({earlier})"

    def present_key(self, key: str) -> str:
        """Return the key in the newest version of the object that a user means, who may give an alias."""
        self.require_keys()
        if self.has_present_keys:
            return self.published.canonical_key(key)
        query = f"SELECT present_key::TEXT FROM ({self.key_pairs_sql()}) WHERE own_key = {self.key_sql(key)}"
        if (found := self.session.engine.value(query) or self._migrated_key(key)) is None:
            raise self.not_found(key)
        return str(found)

    def _migrated_key(self, key: str) -> str | None:
        """Return the present key for an alias or for an object that is gone, if `forward` needs only the old key."""
        engine, new_key = self.session.engine, self.model.keys[0]
        migrator = RecordMigrator(engine, self.model, self.version.number)
        if (
            migrator.sources.get(new_key) != frozenset([self.key.name])
            or engine.value(f"SELECT {self.key_sql(key)}::TEXT") != key
        ):
            return None
        [(values, _)] = migrator.migrate_values([{self.key.name: key}])
        return None if (migrated := values[new_key]) is None else self.published.canonical_key(migrated)

    def own_keys(self, present_keys: Collection[str]) -> dict[str, str]:
        """Return the key in this version for each of the newest version's keys whose object exists."""
        if self.has_present_keys:
            return {key: key for key in self.read(present_keys, ()) if key in present_keys}
        pairs = f"SELECT present_key::TEXT AS present_key, own_key::TEXT FROM ({self.key_pairs_sql()})"
        return dict(
            self.session.engine.rows(f"FROM ({pairs}) WHERE present_key IN {literal(list(present_keys))}::TEXT[]")
        )

    def require_keys(self) -> None:
        """Raise unless the caller may see the keys, and so look objects up by them."""
        self.session.policy.require_lookup(self.model.table)
        self.find(self.key.name, "see")

    def not_found(self, key: str) -> ForgeError:
        message = f'There is no {self.model.name} "{key}".'
        return ForgeError(message, code=ErrorCode.NOT_FOUND, fields={"type": self.model.name})

    def with_keys_sql(self, keys: Iterable[str]) -> str:
        """Return the query for the objects that have one of these keys."""
        typed = ", ".join(map(self.key_sql, dict.fromkeys(keys)))
        return f"FROM ({self.sql}) WHERE {ident(self.key.name)} IN ({typed or 'NULL'})"

    # Values

    def fetch(self, rows: str, properties: Sequence[PropertyDef], *, as_text: bool = False) -> list[KeyAndValues]:
        """Return the key as text and some values, for each of the rows that a query takes from `sql`."""
        names = [prop.name for prop in properties]
        columns = as_text_columns(properties) if as_text else map(ident, names)
        found = self.session.engine.rows(
            f"SELECT {', '.join([f'{ident(self.key.name)}::TEXT', *columns])} FROM ({rows})"
        )
        return [(key, dict(zip(names, values, strict=True))) for key, *values in found]

    def read(self, keys: Collection[str], properties: Sequence[PropertyDef]) -> dict[str, dict[str, Any]]:
        """Return some properties of the objects that have these keys, by key."""
        return dict(self.fetch(self.with_keys_sql(keys), properties)) if keys else {}

    def get(self, key: str) -> KeyAndValues:
        """Return the object that a user means, who may write its key in another way or give an alias."""
        self.require_keys()
        found = self.read([key], self.properties)
        # A cast would round 1.5 to the key 2.
        if key not in found:
            present = self.present_key(key)
            key = present if self.has_present_keys else self.own_keys([present]).get(present, key)
            found = self.read([key], self.properties)
        if key not in found:
            raise self.not_found(key)
        return key, found[key]

    def values_of(self, keys: Iterable[str], properties: Iterable[PropertyDef]) -> dict[str, TextValues]:
        """Return some properties of some objects as text, by key."""
        keys = list(keys)
        if not keys or self.key.name in self.masked:
            return {}
        columns = list({prop.name: prop for prop in (self.key, *properties)}.values())
        return dict(self.fetch(self.with_keys_sql(keys), columns, as_text=True))


def as_text_columns(properties: Iterable[PropertyDef]) -> list[str]:
    """Return a SELECT item for each property that gives its value as text, such as `"age"::TEXT AS "age"`."""
    return [f"{prop.as_text_sql(ident(prop.name))} AS {ident(prop.name)}" for prop in properties]
