"""Follows rows of a mapping's dataset back to the sources, and tells by which column a source is joined to them."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import TableName, find_name
from forge_dagster.ingest.queries import HISTORY_COLUMNS, RAW_COLUMNS
from forge_dagster.ingest.recipes import LookupRecipe, SourceRecipe
from forge_dagster.lineage.provenance import Provenance
from forge_dagster.lineage.traced_rows import TracedRows
from forge_dagster.ontology.model import CompiledMapping
from forge_dagster.ontology.published import PublishedType
from forge_dagster.services.session import Session
from forge_dagster.services.trace_walk import TraceWalk
from forge_dagster.sql.keyed_hashes import tuple_sql

#: How many other records have to show that a source is joined in by the record's key.
_WITNESSES = 3


class SourceRows(NamedTuple):
    """Where a trace has reached a source."""

    source: str
    #: The source's own key, all of its columns, and those that were followed.
    key: Sequence[str]
    all_columns: Sequence[str]
    columns: Sequence[str]
    rows: str
    #: Whether a column that FORGE adds was followed too, such as the name of the file.
    by_place: bool


class WalkToSources(TraceWalk):
    """Ends at the current rows of sources. Which raw rows those were makes no difference."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.reached: list[SourceRows] = []
        self.lookup_files: set[str] = set()

    def reach_origin(self, build: Provenance, condition: str, columns: frozenset[str]) -> None:
        if isinstance(build.recipe, LookupRecipe):
            self.lookup_files.add(build.recipe.file)
            return
        key = build.recipe.source.key if isinstance(build.recipe, SourceRecipe) else ()
        own = [name for name in build.state.columns if name not in RAW_COLUMNS and name not in HISTORY_COLUMNS]
        rows = self._engine.materialize(f"FROM ({self._engine.scan(build.state)}) WHERE {condition}")
        followed = [name for name in own if name in columns]
        by_place = not columns.isdisjoint(RAW_COLUMNS)
        self.reached.append(SourceRows(TableName.parse(build.table).name, key, own, followed, f"FROM {rows}", by_place))


def has_expired(build: Provenance) -> bool:
    return build.state.expired or any(map(has_expired, build.inputs.values()))


def mapped_datasets(published: PublishedType) -> Iterator[tuple[CompiledMapping, Provenance]]:
    """Yield each mapping of a published type, with the build of the dataset that it has read."""
    _, entry = published.ledger.origin_of_state(published.state.id)
    build = Provenance.at(published.ledger, published.model.table, entry.id)
    for mapping in published.model.mappings.values():
        if build and (dataset := build.inputs.get(mapping.dataset)):
            yield mapping, dataset


def row_text_sql(columns: Sequence[str]) -> str:
    """Return SQL for some columns of a row as the one text by which an erasure knows it."""
    return tuple_sql(list(map(ident, columns)))


def trace_to_sources(session: Session, dataset: Provenance, columns: Collection[str], condition: str) -> WalkToSources:
    """Follow some columns of the dataset's rows that meet a condition."""
    walk = WalkToSources(session)
    names = frozenset(find_name(name, dataset.state.columns) or name for name in columns)
    walk.run_from_rows(dataset, TracedRows(dataset.table, names, condition))
    return walk


class JoinedSources:
    """The source rows behind some `columns` of the records that meet a `condition`."""

    def __init__(
        self, session: Session, mapping: CompiledMapping, dataset: Provenance, columns: Collection[str], condition: str
    ) -> None:
        self._session = session
        self._engine = session.engine
        self._mapping = mapping
        self._dataset = dataset
        self._columns = columns
        self._condition = condition
        walk = trace_to_sources(session, dataset, columns, condition) if columns else WalkToSources(session)
        self.reached, self._is_exact = walk.reached, not walk.notes

    def column_with_key(self, reached: SourceRows) -> str | None:
        """Return the column by which a source's rows belong to these records alone, if there is one.

        An employer's number may equal its employee's by chance. So the same must hold for some other records, and no
        other record may have a value from such a row.
        """
        candidates = self._columns_with_key(reached, self._condition) if self._is_exact else []
        for witness in self._witnesses() if candidates else ():
            for theirs in self._rows_behind(witness, reached.source):
                candidates = [name for name in self._columns_with_key(theirs, witness) if name in candidates]
        if not candidates:
            return None
        value = row_text_sql(candidates[:1])
        for theirs in self._rows_behind(f"NOT ({self._condition})", reached.source):
            if self._engine.exists(f"{theirs.rows} WHERE {value} IN (SELECT {value} {reached.rows})"):
                return None
        return candidates[0]

    def _rows_behind(self, condition: str, source: str) -> list[SourceRows]:
        walk = trace_to_sources(self._session, self._dataset, self._columns, condition)
        return [each for each in walk.reached if each.source == source]

    def _witnesses(self) -> Iterator[str]:
        """Yield the condition for each of a few other records. Those with the most values are joined to most rows."""
        record, rows = self._mapping.record_id_sql, self._engine.scan(self._dataset.state)
        filled = " + ".join(f"max(({ident(name)} IS NOT NULL)::INTEGER)" for name in self._columns)
        others = f"SELECT {record} FROM ({rows}) WHERE NOT ({self._condition}) GROUP BY {record}"
        for (name,) in self._engine.rows(f"{others} ORDER BY {filled} DESC, hash({record}) LIMIT {_WITNESSES}"):
            yield f"{record} = {literal(name)}"

    def _columns_with_key(self, reached: SourceRows, condition: str) -> list[str]:
        """Return the columns in which each of a source's rows has the key of one of the dataset's rows."""
        rows = self._engine.scan(self._dataset.state)
        keys = self._engine.materialize(f"SELECT {row_text_sql(self._mapping.key)} FROM ({rows}) WHERE {condition}")
        tests = (f"bool_and(({row_text_sql([name])} IN (FROM {keys})) IS TRUE)" for name in reached.all_columns)
        [results] = self._engine.rows(f"SELECT {', '.join(tests)} {reached.rows}")
        return [name for name, has_key in zip(reached.all_columns, results, strict=True) if has_key]
