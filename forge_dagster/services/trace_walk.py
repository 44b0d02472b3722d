"""Walks from the value of an object back through the datasets to the raw rows.

The walk goes over stored states, not over today's code: each state knows the recipe and the input states that it was
built from. A visit to a state turns the wanted rows of that table into wanted rows of its inputs.

States are visited in descending order of their ledger entries. A state is always built after its inputs, so by the
time it is visited, everything that was built from it has added its wanted rows, and one visit is enough.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.quoting import equal_on, ident, idents, literal
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.core.tables import InferredSchema
from forge_dagster.ingest import ordering
from forge_dagster.ingest.columns import scan_as_source, source_fields
from forge_dagster.ingest.queries import DELIVERY, RAW_COLUMNS
from forge_dagster.ingest.readers.cells import LINE
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.recipes import LookupRecipe, SourceRecipe
from forge_dagster.ingest.withdrawal import deliveries_in
from forge_dagster.lineage.provenance import Provenance
from forge_dagster.lineage.python_trace import PythonTracer
from forge_dagster.lineage.row_tracing import trace_query
from forge_dagster.lineage.traced_rows import TracedRows
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.objects.resolution import instant_sql
from forge_dagster.ontology.published import PublishedType
from forge_dagster.pipeline.recipe import SqlRecipe
from forge_dagster.services.session import Session
from forge_dagster.services.winning_rows import WinningRows
from forge_dagster.sql.column_lineage.queries import may_reveal_row_count
from forge_dagster.transforms.python_recipe import PythonRecipe


class TraceWalk:
    """One trace. Call a `run` method, and then read the attributes and `places`. None of them is masked."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._engine = session.engine
        #: The datasets that were passed, from the object towards the sources.
        self.path: list[dict[str, Any]] = []
        #: The actions that set a value on the way.
        self.edits: list[dict[str, Any]] = []
        #: Why the trace is not exact.
        self.notes: list[str] = []
        #: For each lookup table that was reached: its build, and a table of its file's rows with their lines.
        self.lookups: dict[str, tuple[Provenance, str]] = {}
        #: The states still to visit with their wanted rows, by ledger entry and table.
        self._pending: dict[tuple[int, str], tuple[Provenance, list[TracedRows]]] = {}
        #: By source, the queries for the raw rows that were reached.
        self._raw_queries: dict[str, list[str]] = defaultdict(list)

    def run(
        self,
        published: PublishedType,
        objects: Provenance,
        claims: str,
        properties: frozenset[str],
        instant: str,
        only_value: str | None = None,
    ) -> None:
        """Follow some properties of the object whose claims are in the table `claims`, or one value of a set."""
        self._add_to_path(objects, properties, row_count=1)
        self._follow_claims(WinningRows(published, objects, claims, instant, only_value), properties)
        self._visit_all()

    def run_from_rows(self, dataset: Provenance, rows: TracedRows) -> None:
        """Follow some rows of a dataset."""
        self._request(dataset, rows)
        self._visit_all()

    def _visit_all(self) -> None:
        while self._pending:
            self._visit(*self._pending.pop(max(self._pending)))

    @cached_property
    def places(self) -> dict[str, str]:
        """By source, a table of the `file`, `line` and `delivery` of the rows that were reached."""
        return {
            source: self._engine.materialize(" UNION ".join(f"SELECT DISTINCT * FROM ({query})" for query in queries))
            for source, queries in sorted(self._raw_queries.items())
        }

    def _visit(self, build: Provenance, requests: list[TracedRows]) -> None:
        """Follow the wanted rows of one state one step further back."""
        by_columns = _merge_by_columns(build.table, requests)
        columns = frozenset(name for rows in by_columns for name in rows.columns)
        condition = " OR ".join(rows.condition for rows in by_columns)
        wanted = self._rows_sql(build, condition)
        row_count = self._engine.count(wanted)
        if not row_count:
            return
        recipe = build.recipe
        # Only raw tables have no recipe.
        if recipe is not None:
            self._add_to_path(build, columns, row_count)
        if recipe is None or isinstance(recipe, SourceRecipe | LookupRecipe):
            self.reach_origin(build, condition, columns)
        elif isinstance(recipe, TypeModel):
            self._visit_objects(build, recipe, wanted, columns)
        elif self._may_reveal_masked_count(build, recipe):
            self.notes.append(f"The trace ends at {build.table}: the rows behind it would give a masked count away.")
        else:
            for rows in by_columns:
                for input_rows in self._trace_transform(build, recipe, rows):
                    self._request(build.inputs[input_rows.table], input_rows)

    def _request(self, build: Provenance, rows: TracedRows) -> None:
        """Note that some rows of a state are wanted."""
        if rows.inexact_reason:
            self.notes.append(rows.inexact_reason)
        _, requests = self._pending.setdefault((build.entry.id, build.table), (build, []))
        requests.append(rows)

    def _rows_sql(self, build: Provenance, condition: str) -> str:
        return f"FROM ({self._engine.scan(build.state)}) WHERE {condition}"

    def _add_to_path(self, build: Provenance, columns: frozenset[str], row_count: int) -> None:
        self.path.append(
            {
                "dataset": build.table,
                "columns": [name for name in build.state.columns if name in columns],
                "rows": row_count,
                "sql": build.recipe.query if isinstance(build.recipe, SqlRecipe) else None,
                "commit": build.run.commit,
                "dirty": build.run.dirty,
                "run": build.run.id,
                "inputs": {table: pin._asdict() for table, pin in build.pins.items()},
            }
        )

    # Objects

    def _visit_objects(self, build: Provenance, model: TypeModel, wanted: str, columns: frozenset[str]) -> None:
        """Follow objects that a transform has read. They are resolved at an instant at which the stored rows hold."""
        published = PublishedType(self._engine, build.ledger, build.state)
        same_object = " AND ".join(
            f"o.{ident(prop.name)} = c.{prop.value_column if model.is_link else 'object'}"
            for prop in model.key_properties
        )
        claims = self._engine.materialize(f"FROM ({published.claims_sql}) c SEMI JOIN ({wanted}) o ON {same_object}")
        self._follow_claims(WinningRows(published, build, claims, instant_sql(published.instant)), columns)

    def _follow_claims(self, winners: WinningRows, properties: frozenset[str]) -> None:
        for dataset, rows in winners.dataset_rows(properties):
            self._request(dataset, rows)
        self.edits += winners.edits
        self.notes += winners.notes

    # Transforms

    def _may_reveal_masked_count(self, build: Provenance, recipe: SqlRecipe | PythonRecipe) -> bool:
        """Return whether a masked column of a dataset may count the input rows, which the trace would list."""
        masked = self._session.policy.masked_in_trace(build.table)
        if not masked:
            return False
        if isinstance(recipe, PythonRecipe):
            # Any column of a function that sees several rows may be their count.
            return recipe.per != "row"
        schemas = {table: InferredSchema(build.inputs[table].state.columns) for table in recipe.inputs}
        return may_reveal_row_count(self._engine, recipe.query, schemas, masked)

    def _trace_transform(
        self, build: Provenance, recipe: SqlRecipe | PythonRecipe, rows: TracedRows
    ) -> Iterator[TracedRows]:
        """Yield the rows of a transform's inputs that went into some rows of its result."""
        inputs = {table: build.inputs[table].state for table in recipe.inputs}
        if isinstance(recipe, PythonRecipe):
            yield from PythonTracer(self._engine, recipe, inputs, build.state, self._key_of).trace_inputs(rows)
            return
        for input_rows in trace_query(self._engine, recipe.query, inputs, build.state, rows):
            if input_rows.inexact_reason:
                yield replace(input_rows, inexact_reason=f"{build.table}: {input_rows.inexact_reason}")
            else:
                yield input_rows

    def _key_of(self, table: str) -> Sequence[str]:
        return self._declared_keys.get(table, ())

    @cached_property
    def _declared_keys(self) -> dict[str, Sequence[str]]:
        """The key of each dataset in today's code. A key is an expectation, which no state records."""
        try:
            compiled = self._session.workspace.compiled()
        except ForgeError:
            return {}
        keys: dict[str, Sequence[str]] = {}
        for name, step in compiled.steps.items():
            recipe = compiled.lineage.recipes.get(name)
            if step.spec.key:
                keys[name] = step.spec.key
            elif isinstance(recipe, SourceRecipe):
                keys[name] = recipe.source.key
            elif isinstance(recipe, TypeModel):
                keys[name] = recipe.keys
        return keys

    # Sources and lookup tables

    def reach_origin(self, build: Provenance, condition: str, columns: frozenset[str]) -> None:
        """Note the raw rows behind some rows of a source, a raw table or a lookup table."""
        if isinstance(build.recipe, SourceRecipe):
            self._add_raw_rows(build.entry.dataset, self._source_rows_sql(build, build.recipe, condition))
        elif isinstance(build.recipe, LookupRecipe):
            self._add_raw_rows(build.table, self._lookup_rows_sql(build, build.recipe, condition))
        else:
            self._add_raw_rows(TableName.parse(build.table).name, self._rows_sql(build, condition))

    def _add_raw_rows(self, source: str, rows: str) -> None:
        self._raw_queries[source].append(f"SELECT _file AS file, {LINE} AS line, {DELIVERY} AS delivery FROM ({rows})")

    def _source_rows_sql(self, build: Provenance, recipe: SourceRecipe, condition: str) -> str:
        """Return the query for the raw rows behind some rows of a source or of its history."""
        source = build.entry.dataset
        raw = build.inputs[Namespace.RAW.table(source)].state
        raw_rows = scan_as_source(self._engine, raw)
        deliveries = deliveries_in(build.ledger, source, raw, build.ledger.state_at(source, build.entry.id))
        columns = {field.name: field.type for field in source_fields(raw)}
        if build.table == source:
            active = ordering.active_deliveries(recipe.source, deliveries)
            current = recipe.queries(columns | RAW_COLUMNS).current_rows_sql(raw_rows, active)
            return f"FROM ({current}) WHERE {condition}"

        # A version in the history came with the first delivery that had it: the one that counted when it began.
        periods = ", ".join(
            f"({period.delivery.number}, {literal(period.start)}, {literal(period.end)}::TIMESTAMPTZ)"
            for period in ordering.active_periods(recipe.source, deliveries)
        )
        dated_rows = (
            f"FROM ({raw_rows}) JOIN (VALUES {periods}) periods({DELIVERY}, _forge_since, _forge_until) "
            f"USING ({DELIVERY})"
        )
        counted_then = "_forge_since <= h._from AND (h._from < _forge_until) IS NOT FALSE"
        newest = f"PARTITION BY {idents(recipe.source.key, 'h')}, h._from ORDER BY _forge_since DESC, r.{LINE} DESC"
        return (
            f"SELECT r.* FROM ({dated_rows}) r JOIN ({self._rows_sql(build, condition)}) h "
            f"ON {equal_on(columns, 'r', 'h')} AND {counted_then} QUALIFY row_number() OVER ({newest}) = 1"
        )

    def _lookup_rows_sql(self, build: Provenance, recipe: LookupRecipe, condition: str) -> str:
        """Return the query for some rows of a lookup table. It stores no line numbers, so its file is read again."""
        path = self._session.workspace.store.fetch_raw_file(recipe.sha256)
        file = DataFile(self._engine, path, recipe.file, recipe.read or ReadSettings(), recipe.columns)
        rows = file.read(self._engine.materialize)
        self.lookups.setdefault(build.table, (build, rows))
        return f"SELECT {literal(recipe.file)} AS _file, {LINE}, 1 AS {DELIVERY} FROM {rows} WHERE {condition}"


def _merge_by_columns(table: str, requests: Sequence[TracedRows]) -> list[TracedRows]:
    """Combine the requests for the same columns, so that each set of columns is traced only once."""
    conditions: dict[frozenset[str], list[str]] = defaultdict(list)
    for rows in requests:
        conditions[rows.columns].append(f"({rows.condition})")
    return [TracedRows(table, columns, " OR ".join(parts)) for columns, parts in conditions.items()]
