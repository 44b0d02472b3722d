"""`forge trace`: from one value of an object to the rows of the files that it came from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from forge_dagster.build.workspace import Workspace
from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core.errors import ForgeError, InvalidError
from forge_dagster.core.quoting import ident, idents, literal, same
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import InferredSchema
from forge_dagster.core.wording import suggest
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
from forge_dagster.ontology.masking import NOTHING_MASKED, mask_of_type
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.objects.resolution import claims_at_sql, instant_sql
from forge_dagster.ontology.published import PublishedType
from forge_dagster.pipeline.masking import MASK, mask_if
from forge_dagster.pipeline.recipe import SqlRecipe
from forge_dagster.services.access import AccessPolicy
from forge_dagster.services.point_in_time import PointInTime, TimeLike
from forge_dagster.services.query import access_of, open_read_engine
from forge_dagster.services.readable_tables import ReadableTables
from forge_dagster.services.results import TraceReport
from forge_dagster.services.winning_rows import WinningRows
from forge_dagster.sql.column_lineage.queries import may_reveal_row_count
from forge_dagster.sql.engine import Engine
from forge_dagster.transforms.python_recipe import PythonRecipe


def trace(
    workspace: Workspace,
    type_: str,
    key: str,
    name: str,
    times: tuple[TimeLike | None, TimeLike | None],
    most: int,
    role: str | None,
) -> TraceReport:
    """`times` are the valid and the known one."""
    ledger, (valid_at, known_at) = workspace.store.ledger, times
    with open_read_engine(workspace) as engine:
        tables = ReadableTables(engine, ledger, PointInTime.of(ledger, valid_at, known_at))
        published = tables.object_type(type_, known_at)
        access = access_of(workspace, role, engine)
        hidden = access.opening(published.model, tables) if access else NOTHING_MASKED
        model, key, instant = published.model, published.canonical_key(key), literal(tables.moment.valid)
        if (found := find_name(name, model.columns)) is None:
            raise InvalidError(f'{model.name} has no property "{name}".', hint=suggest(name, model.columns))
        claims = engine.materialize(published.object_claims_sql(key))
        if not engine.exists(f"FROM {claims}"):
            raise published.unknown_key_error(key)
        resolved = published.resolver.resolve_sql(claims_at_sql(f"FROM {claims}", instant))
        values = engine.rows(f"SELECT {model.get_property(found).as_text_sql(ident(found))} FROM ({resolved})")
        if not values:
            hint = f"forge show {model.name} {key} has its timeline, and --valid-at reads another time."
            raise ForgeError(f"{model.name} {key} does not exist at that time.", hint=hint)
        if found in hidden.properties:
            note = f"The role {role} may not see {found}, nor which rows it comes from."
            return TraceReport(model.name, key, found, MASK, False, [], [], {}, [], [], [note])
        made = Provenance.at(ledger, model.table, tables.moment.head.entry)
        assert made is not None
        walk = _Walk(workspace, engine, most, partial(access.masked_in_trace, tables=tables) if access else _nothing)
        walk.objects(made, claims, frozenset([found]), instant, 1)
        walk.finish()
        edits = [_told(edit, access, tables) for edit in walk.edits] if access else walk.edits
        for origin in walk.origins if access else ():
            is_marked = access and access.masked_columns(tables).of_column(f"raw.{origin['source']}", "_file")
            origin["file"] = mask_if(origin["file"], bool(is_marked))
    notes = list(dict.fromkeys(walk.notes))
    counts = dict(sorted(walk.counts.items()))
    value, path = values[0][0], walk.path[::-1]
    return TraceReport(
        model.name, key, found, value, not notes, walk.origins, walk.deliveries, counts, edits, path, notes
    )


def _nothing(table: str) -> set[str]:
    return set()


def _told(edit: dict[str, Any], access: AccessPolicy, tables: ReadableTables) -> dict[str, Any]:
    """The way may lead through a type that the role does not list."""
    model = next(each.model for each in tables.published.values() if each.model.name == edit["type"])
    hidden, is_closed = mask_of_type(access.masked_columns(tables), model), not access.allows(model.table, tables)
    masks = {"object": hidden.key, "reason": bool(hidden.properties) or hidden.record}
    return edit | {name: mask_if(edit[name], is_closed or mask) for name, mask in masks.items()}


@dataclass
class _Walk:
    """Visits each state once, after all that were made from it. `masked_in` tells the masked columns of a table."""

    workspace: Workspace
    engine: Engine
    most: int
    masked_in: Callable[[str], set[str]]
    origins: list[dict[str, Any]] = field(default_factory=list)
    deliveries: list[int] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    edits: list[dict[str, Any]] = field(default_factory=list)
    path: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _waiting: dict[tuple[int, str], tuple[Provenance, list[TracedRows]]] = field(default_factory=dict)
    _lines: dict[str, list[str]] = field(default_factory=dict)

    def objects(self, made: Provenance, claims: str, names: frozenset[str], instant: str, count: int) -> None:
        self._pass(made, names, count)
        winners = WinningRows(self.engine, made, claims, instant)
        for dataset, lead in winners.leads(names):
            self._await(dataset, lead)
        self.edits += winners.edits
        self.notes += winners.notes

    def finish(self) -> None:
        while self._waiting:
            made, leads = self._waiting.pop(max(self._waiting))
            by_columns: dict[frozenset[str], list[str]] = {}
            for lead in leads:
                by_columns.setdefault(lead.columns, []).append(f"({lead.condition})")
            merged = [TracedRows(made.table, columns, " OR ".join(each)) for columns, each in by_columns.items()]
            columns = frozenset().union(*by_columns)
            whole = TracedRows(made.table, columns, " OR ".join(lead.condition for lead in merged))
            if count := self.engine.count(self._rows(made, whole)):
                self._visit(made, merged, whole, count)
        for source, queries in sorted(self._lines.items()):
            lines = self.engine.materialize(" UNION ".join(f"SELECT DISTINCT * FROM ({query})" for query in queries))
            self.counts[source] = self.engine.count(f"FROM {lines}")
            first = self.engine.rows(
                f"SELECT file, line, delivery FROM {lines} ORDER BY delivery, line LIMIT {self.most}"
            )
            self.origins += [{"source": source, "file": file, "line": line} for file, line, _ in first]
            self.deliveries += [delivery for _, _, delivery in first]

    def _rows(self, made: Provenance, lead: TracedRows) -> str:
        return f"FROM ({self.engine.scan(made.state)}) WHERE {lead.condition}"

    def _await(self, made: Provenance, lead: TracedRows) -> None:
        self.notes += [lead.inexact_reason] if lead.inexact_reason else []
        self._waiting.setdefault((made.entry.id, made.table), (made, []))[1].append(lead)

    def _visit(self, made: Provenance, leads: Sequence[TracedRows], whole: TracedRows, count: int) -> None:
        recipe, engine = made.recipe, self.engine
        if isinstance(recipe, TypeModel):
            published = PublishedType(engine, made.ledger, made.state)
            keys = " AND ".join(
                f"o.{ident(s.name)} = c.{s.value_column if recipe.is_link else 'object'}" for s in recipe.key_properties
            )
            claims = engine.materialize(
                f"FROM ({published.claims_sql}) c SEMI JOIN ({self._rows(made, whole)}) o ON {keys}"
            )
            return self.objects(made, claims, whole.columns, instant_sql(published.instant), count)
        if recipe is None:
            return self._arrive(made.table.removeprefix("raw."), self._rows(made, whole))
        self._pass(made, whole.columns, count)
        if isinstance(recipe, SourceRecipe):
            return self._arrive(made.entry.dataset, self._raw_rows(made, recipe, whole))
        if isinstance(recipe, LookupRecipe):
            return self._arrive(made.table, self._lookup_rows(recipe, whole))
        if self._has_masked_count(made, recipe):
            self.notes.append(f"The trace ends at {made.table}: the rows behind it would give a masked count away.")
            return None
        for lead in leads:
            for earlier in self._through(made, recipe, lead):
                self._await(made.inputs[earlier.table], earlier)
        return None

    def _has_masked_count(self, made: Provenance, recipe: SqlRecipe | PythonRecipe) -> bool:
        """Whether a masked column may count rows that go into the dataset. Any column of a Python function may."""
        if not (hidden := self.masked_in(made.table)):
            return False
        if isinstance(recipe, PythonRecipe):
            return recipe.per != "row"
        inputs = {table: InferredSchema(made.inputs[table].state.columns) for table in recipe.inputs}
        return may_reveal_row_count(self.engine, recipe.query, inputs, hidden)

    def _through(self, made: Provenance, recipe: SqlRecipe | PythonRecipe, lead: TracedRows) -> Iterator[TracedRows]:
        inputs = {table: made.inputs[table].state for table in recipe.inputs}
        if isinstance(recipe, PythonRecipe):
            return PythonTracer(self.engine, recipe, inputs, made.state, self._key_of).trace_inputs(lead)
        leads = trace_query(self.engine, recipe.query, inputs, made.state, lead)
        return (
            replace(each, inexact_reason=each.inexact_reason and f"{made.table}: {each.inexact_reason}")
            for each in leads
        )

    @cached_property
    def _keys(self) -> dict[str, Sequence[str]]:
        """A key is an expectation, which no state records. So these are today's."""
        with suppress(ForgeError):
            compiled = self.workspace.compiled()
            recipes = compiled.lineage.recipes
            own = {name: each.source.key for name, each in recipes.items() if isinstance(each, SourceRecipe)}
            own |= {name: each.keys for name, each in recipes.items() if isinstance(each, TypeModel)}
            return {name: step.spec.key or own.get(name, ()) for name, step in compiled.steps.items()}
        return {}

    def _key_of(self, table: str) -> Sequence[str]:
        return self._keys.get(table, ())

    def _pass(self, made: Provenance, columns: frozenset[str], count: int) -> None:
        self.path.append(
            {
                "dataset": made.table,
                "columns": [name for name in made.state.columns if name in columns],
                "rows": count,
                "sql": made.recipe.query if isinstance(made.recipe, SqlRecipe) else None,
                "commit": made.run.commit,
                "dirty": made.run.dirty,
                "run": made.run.id,
                "inputs": {table: pin._asdict() for table, pin in made.pins.items()},
            }
        )

    def _arrive(self, source: str, rows: str) -> None:
        self._lines.setdefault(source, []).append(
            f"SELECT _file AS file, {LINE} AS line, {DELIVERY} AS delivery FROM ({rows})"
        )

    def _raw_rows(self, made: Provenance, recipe: SourceRecipe, lead: TracedRows) -> str:
        """A version in a history came with the first delivery that had it."""
        name = made.entry.dataset
        raw = made.inputs[f"raw.{name}"].state
        own = made.ledger.state_at(name, made.entry.id)
        rows, deliveries = scan_as_source(self.engine, raw), deliveries_in(made.ledger, name, raw, own)
        columns = {field.name: field.type for field in source_fields(raw)}
        if made.table == name:
            current = recipe.queries(columns | RAW_COLUMNS).current_rows_sql(
                rows, ordering.active_deliveries(recipe.source, deliveries)
            )
            return f"FROM ({current}) WHERE {lead.condition}"
        spans = ", ".join(
            f"({span.delivery.number}, {literal(span.start)}, {literal(span.end)}::TIMESTAMPTZ)"
            for span in ordering.active_periods(recipe.source, deliveries)
        )
        stating = f"{same(columns, 'r', 'h')} AND _forge_since <= h._from AND (h._from < _forge_until) IS NOT FALSE"
        dated = f"FROM ({rows}) JOIN (VALUES {spans}) spans({DELIVERY}, _forge_since, _forge_until) USING ({DELIVERY})"
        newest = f"PARTITION BY {idents(recipe.source.key, 'h')}, h._from ORDER BY _forge_since DESC, r.{LINE} DESC"
        return (
            f"SELECT r.* FROM ({dated}) r JOIN ({self._rows(made, lead)}) h "
            f"ON {stating} QUALIFY row_number() OVER ({newest}) = 1"
        )

    def _lookup_rows(self, recipe: LookupRecipe, lead: TracedRows) -> str:
        kept = self.workspace.store.fetch_raw_file(recipe.sha256)
        file = DataFile(self.engine, kept, recipe.file, recipe.read or ReadSettings(), recipe.columns)
        picks = f"{literal(recipe.file)} AS _file, {LINE}, 1 AS {DELIVERY}"
        return f"SELECT {picks} FROM {file.read(self.engine.materialize)} WHERE {lead.condition}"
