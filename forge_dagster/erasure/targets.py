"""What an erasure removes, as values. The ledger gets only their keyed hashes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from forge_dagster.core.quoting import ident
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.ingest.suppression import RowFilter, RowScope, RowSelector
from forge_dagster.ontology.model import records_table
from forge_dagster.ontology.records.suppression import key_scope, record_scope
from forge_dagster.ontology.type_decisions import edit_mapping_and_record, is_creation
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.keyed_hashes import keyed_hash_sql, text_table
from forge_dagster.store.history import History
from forge_dagster.store.records import Suppression

#: Texts, each with the number of the object that it belongs to if that is known.
Owned = dict[str, int | None]


@dataclass
class Targets:
    """The rows of sources and the records of types to remove."""

    rows: dict[RowScope, Owned] = field(default_factory=dict)
    #: By the table of a type or link.
    records: dict[str, Owned] = field(default_factory=dict)
    #: The keys by which `forge readmit` finds an object again, by its type's table.
    keys: dict[str, Owned] = field(default_factory=dict)

    def filters(self, engine: Engine) -> dict[str, RowFilter]:
        """Return the filter of each source."""
        selectors: dict[str, list[RowSelector]] = {}
        for scope, values in self.rows.items():
            selectors.setdefault(scope.source, []).append(RowSelector(scope, text_table(engine, values)))
        return {source: RowFilter(own) for source, own in selectors.items()}

    def suppressions(self, engine: Engine, secret: str) -> Iterator[Suppression]:
        scopes: list[tuple[Mapping[str, Any], Owned]] = [(scope.to_dict(), own) for scope, own in self.rows.items()]
        scopes += [(record_scope(table), own) for table, own in self.records.items()]
        scopes += [(key_scope(table), own) for table, own in self.keys.items()]
        for scope, own in scopes:
            for value, digest in engine.rows(
                f"SELECT value, {keyed_hash_sql(secret, 'value')} FROM {text_table(engine, own)}"
            ):
                yield Suppression(scope, digest, own[value])

    @classmethod
    def recover(cls, engine: Engine, history: History, erasure: int) -> Self:
        """Find the targets of an erasure that has only been begun. The store still has the values behind its hashes."""
        log, targets = history.store.erasures, cls()
        secret = log.secret()

        def find(texts: list[str], digests: list[str]) -> Owned:
            is_wanted = f"{keyed_hash_sql(secret, 'value')} IN (FROM {text_table(engine, digests)})"
            queries = (f"SELECT DISTINCT value FROM ({query}) t(value) WHERE {is_wanted}" for query in texts)
            return {value: None for query in queries for (value,) in engine.rows(query)}

        for stored, digests in log.digests(erasure):
            if "source" in stored:
                scope = RowScope.from_dict(stored)
                targets.rows[scope] = find(list(_row_texts(engine, history, scope)), digests)
            elif stored == record_scope(table := stored["type"]):
                targets.records[table] = find(list(_record_names(engine, history, table)), digests)
        return targets


def _row_texts(engine: Engine, history: History, scope: RowScope) -> Iterator[str]:
    for state in history.distinct_files(Namespace.RAW.table(scope.source)):
        values = scope.text_sql({name: ident(name) for name in state.columns})
        yield f"SELECT {values} FROM ({engine.scan(state)})"


def _record_names(engine: Engine, history: History, table: str) -> Iterator[str]:
    for state in history.distinct_files(records_table(TableName.parse(table).name)):
        yield f"SELECT record FROM ({engine.scan(state)})"
    created = (
        each for branch in history.branches for each in history.ledger(branch).decisions(table) if is_creation(each)
    )
    yield f"FROM {text_table(engine, (edit_mapping_and_record(each)[1] for each in created))}"
