"""Every table that a query can name at one point in time, without any masks.

Some are stored and only scanned, such as datasets. Others are worked out when they are read: a source's history,
objects at another valid time or in an earlier version, statements, and the system tables.
"""

from collections.abc import Callable
from datetime import datetime
from functools import partial

from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.table_names import Namespace, TableName, find_name, is_private, unversioned, version_table
from forge_dagster.core.tables import ERASED_NOTE, TableState
from forge_dagster.core.wording import suggest
from forge_dagster.ingest.columns import scan_as_source
from forge_dagster.ingest.recipes import SourceRecipe
from forge_dagster.ingest.withdrawal import deliveries_in
from forge_dagster.lineage.recipes import recipe_of
from forge_dagster.ontology.links import ReferenceLink
from forge_dagster.ontology.live import LiveType, Overlays
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.published import PublishedType
from forge_dagster.ontology.statements import StatementHistory
from forge_dagster.ontology.versions.record_migration import downgrade_sql
from forge_dagster.services.point_in_time import PointInTime, TimeLike
from forge_dagster.services.system_tables import SystemTables, published_types
from forge_dagster.sql.engine import Engine
from forge_dagster.store.ledger.ledger import Ledger

#: By table name, a function that returns its query. Making a query can be costly, so only those in use are made.
TableQueries = dict[str, Callable[[], str]]


def linked_types(link: TypeModel) -> list[str]:
    """Return the object types at the two ends of a many-to-many link."""
    return [prop.target.name for prop in link.key_properties if prop.target]


class ReadableTables:
    """The tables at one point in time. Services reach them through a `Session`, which applies the access policy."""

    def __init__(self, engine: Engine, ledger: Ledger, time: PointInTime, overlays: Overlays | None = None) -> None:
        self.engine = engine
        self.ledger = ledger
        self.time = time
        self._overlays = overlays
        self._states = time.head.states

    def at(self, time: PointInTime) -> "ReadableTables":
        return ReadableTables(self.engine, self.ledger, time, self._overlays)

    @cached_property
    def published(self) -> dict[str, PublishedType]:
        """The object types and many-to-many links, by table."""
        published = published_types(self.engine, self.ledger, self.time.head)
        if (until := self.time.last_decision) is None:
            return published
        return {
            table: LiveType(self.engine, self.ledger, each.state, until=until, overlays=self._overlays)
            for table, each in published.items()
        }

    @cached_property
    def queries(self) -> TableQueries:
        """All tables. Where a stored table can also be worked out for the valid time, that replaces its scan."""
        queries: TableQueries = {}
        for table, state in self._states.items():
            is_source_with_key = "key" in state.notes.get("recipe", {}).get("source", ())
            if is_source_with_key:
                queries[Namespace.HISTORY.table(table)] = partial(self._history_sql, table)
        for table, state in self._states.items():
            if not is_private(table):
                queries[table] = partial(self._stored_sql, table, state)
        queries |= self._type_queries()
        queries |= self._reference_link_queries()
        return queries | SystemTables(self.engine, self.ledger, self.time, self.published).queries()

    def object_type(self, name: str, known_at: TimeLike | None = None) -> PublishedType:
        """Return the object type that a user means by a name. `known_at` is what the user gave, for the error."""
        types = [published.model.name for published in self.published.values() if not published.model.is_link]
        parsed = TableName.parse(name)
        bare_name = parsed.name if parsed.is_object_type and parsed.version is None else name
        if found := find_name(bare_name, types):
            return self.published[Namespace.OBJECTS.table(found)]
        message = f'There is no published object type "{name}".'
        hint = suggest(name, types) or "Run forge build."
        if known_at is not None:
            message = f'There was no object type "{name}" at {known_at}.'
            hint = suggest(name, types)
        raise InvalidError(message, hint=hint, code=ErrorCode.UNKNOWN_NAME, fields={"type": name})

    def table_of_type(self, name: str) -> str:
        """Return the table of the published object type or many-to-many link with exactly this name."""
        return next(table for table, published in self.published.items() if published.model.name == name)

    def columns_of_type(self, table: str) -> dict[str, str] | None:
        """Return the columns of a type's table in any version, without asking DuckDB. Any other table gives None."""
        published = self.published.get(unversioned(table))
        return published.model.versions[(TableName.parse(table).version or 0) - 1].columns if published else None

    def link_ends(self, table: str) -> list[str]:
        """Return the two object types that a link of either kind connects, or nothing if there is no such link."""
        if table in self.published:
            return linked_types(self.published[table].model)
        link = ReferenceLink.from_notes(self._states[table].notes) if table in self._states else None
        return list(link.between) if link else []

    def _statements_sql(self, table: str) -> str:
        return StatementHistory(self.published[table], self.time.head.entry).query(self.time.valid)

    def _stored_sql(self, table: str, state: TableState) -> str:
        erased_at = state.notes.get(ERASED_NOTE)
        if erased_at and self.time.known < datetime.fromisoformat(erased_at):
            message = f"This state of {table} was dropped by an erasure, since it could not be cleaned row by row."
            hint = f"It can be read from {erased_at[:19]} UTC on."
            raise InvalidError(message, hint=hint, code=ErrorCode.NOT_FOUND, fields={"table": table})
        return self.engine.scan(state)

    def _history_sql(self, source: str) -> str:
        state = self._states[source]
        raw = self.ledger.state(self.time.head.in_force[source].inputs[Namespace.RAW.table(source)].state)
        recipe = recipe_of(state)
        assert isinstance(recipe, SourceRecipe)
        deliveries = deliveries_in(self.ledger, source, raw, state)
        return recipe.queries(state.columns).history_sql(scan_as_source(self.engine, raw), deliveries)

    def _type_queries(self) -> TableQueries:
        queries: TableQueries = {}
        for table, published in self.published.items():
            model = published.model
            queries[table] = partial(published.objects_sql, self.time.valid)
            for version in model.versions:
                if version.readable:
                    queries[version_table(table, version.number)] = partial(
                        self._version_sql, published, version.number
                    )
            queries[Namespace.STATEMENTS.table(model.name)] = partial(self._statements_sql, table)
            if not model.is_link:
                queries[Namespace.IDENTITY.table(model.name)] = published.identity_sql
        return queries

    def _version_sql(self, published: PublishedType, number: int) -> str:
        return downgrade_sql(published.model, published.objects_sql(self.time.valid), number)

    def _reference_link_queries(self) -> TableQueries:
        """Read the links that references hold from the objects themselves, so that the two never disagree."""
        queries: TableQueries = {}
        for table, state in self._states.items():
            link = ReferenceLink.from_notes(state.notes)
            if link and link.table in self.published and self._states[link.table].columns.keys() >= set(link.columns):
                queries[table] = partial(self._reference_link_sql, link)
        return queries

    def _reference_link_sql(self, link: ReferenceLink) -> str:
        return link.links_sql(f"({self.published[link.table].objects_sql(self.time.valid)})")
