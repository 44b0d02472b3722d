"""The objects of one type as a caller sees them: at the session's times, in the caller's version, and masked."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import find_name
from forge_dagster.core.wording import suggest
from forge_dagster.ontology.model import PropertyDef, TypeModel, TypeVersion
from forge_dagster.services.results import TextValues
from forge_dagster.services.session import Session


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
        """Return the objects of the type that a user means by a name. Raise if the caller may not read them."""
        model = session.tables.object_type(type_).model
        sql = session.table_sql(model.table)
        version = model.versions[session.policy.readable_version(model) - 1]
        masked = session.policy.mask_of(model.table).properties
        return cls(session, model, version, sql, tuple(name for name in version.columns if name in masked))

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

    def with_keys_sql(self, keys: Iterable[str]) -> str:
        """Return the query for the objects that have one of these keys."""
        typed = [f"TRY_CAST({literal(key)} AS {self.key.type})" for key in dict.fromkeys(keys)]
        return f"FROM ({self.sql}) WHERE {ident(self.key.name)} IN ({', '.join(typed) or 'NULL'})"

    def values_of(self, keys: Iterable[str], properties: Iterable[PropertyDef]) -> dict[str, TextValues]:
        """Return some properties of some objects as text, by key."""
        keys = list(keys)
        if not keys or self.key.name in self.masked:
            return {}
        columns = ", ".join(as_text_columns({prop.name: prop for prop in (self.key, *properties)}.values()))
        rows = self.session.engine.sample(f"SELECT {columns} FROM ({self.with_keys_sql(keys)})", len(keys))
        return {str(row[self.key.name]): row for row in rows}


def as_text_columns(properties: Iterable[PropertyDef]) -> list[str]:
    """Return a SELECT item for each property that gives its value as text, such as `"age"::TEXT AS "age"`."""
    return [f"{prop.as_text_sql(ident(prop.name))} AS {ident(prop.name)}" for prop in properties]
