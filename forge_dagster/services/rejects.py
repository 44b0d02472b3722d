"""What FORGE has not taken and somebody still has to correct: values, rows and whole files, each with its place.

- A type refuses a value, or withholds an object. That lasts while the mapping's dataset has the row.
- A source puts an unreadable row into quarantine. `forge.quarantine` keeps it for ever, so this module works out which
  of those rows have been corrected since.
- A source refuses a whole file. That lasts until a build finds it corrected or gone.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ErrorCode, ForgeError, Problem
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import Namespace, TableName, find_name
from forge_dagster.core.tables import INTERNAL_PREFIX, TableState
from forge_dagster.ingest import ordering
from forge_dagster.ingest.queries import DELIVERY
from forge_dagster.ingest.raw_writer import quarantine_table
from forge_dagster.ingest.recipes import SourceRecipe
from forge_dagster.ingest.spec import Source
from forge_dagster.ingest.withdrawal import deliveries_in
from forge_dagster.lineage.provenance import Provenance
from forge_dagster.lineage.recipes import recipe_of
from forge_dagster.lineage.traced_rows import RowHashes, TracedRows, row_hash_sql
from forge_dagster.ontology.model import CompiledMapping, TypeModel
from forge_dagster.ontology.records.mapping_queries import MappingQueries
from forge_dagster.pipeline.masking import MASK, mask_if
from forge_dagster.services.session import Session
from forge_dagster.services.trace_rows import RawRows
from forge_dagster.services.trace_walk import TraceWalk
from forge_dagster.services.winning_rows import columns_used
from forge_dagster.sql.engine import empty_table_sql

_HASH = f"{INTERNAL_PREFIX}hash"


@dataclass(frozen=True)
class RefusedFile:
    """A problem that keeps a file out of its source. Its texts may be MASK."""

    source: str
    file: str | None
    line: int | None
    message: str
    hint: str


def source_of(session: Session, name: str) -> Source | None:
    """Return the declaration with which a source was last built, or None if it is no source or was never built."""
    state = session.time.head.states.get(name)
    recipe = recipe_of(state) if state else None
    return recipe.source if isinstance(recipe, SourceRecipe) else None


def refused_files(session: Session) -> Iterator[RefusedFile]:
    """Yield why the last build of each source refused files. A reason may quote anything, so any mask hides it."""
    masked = session.policy.masked_columns
    for name, entry in sorted(session.time.head.latest.items()):
        table = TableName.parse(name)
        if not table.is_raw or entry.status != "failed" or not entry.error:
            continue
        for problem in entry.problems or [Problem(entry.error)]:
            place = problem.location
            file = mask_if(place.file, bool(masked.of_column(name, "_file"))) if place else None
            message, hint = (problem.message, problem.hint) if masked.is_empty else (MASK, "")
            yield RefusedFile(table.name, file, place.line if place else None, message, hint)


def open_quarantine_sql(session: Session) -> str:
    """Return the query for the rows of forge.quarantine that have not been corrected, as the caller may see them."""
    states = session.time.head.states
    corrected = [empty_table_sql({"source": TEXT, "delivery": "INTEGER", "line": "BIGINT"})]
    for table in map(TableName.parse, states):
        if table.is_raw and (quarantine := states.get(quarantine_table(table.name))) and quarantine.rows:
            corrected += _corrected_rows(session, table.name, quarantine)
    rows = session.table_sql(Namespace.FORGE.table("quarantine"))
    return f"FROM ({rows}) ANTI JOIN ({' UNION ALL '.join(corrected)}) USING (source, delivery, line)"


def _corrected_rows(session: Session, name: str, quarantine: TableState) -> list[str]:
    """Return queries for the bad rows whose delivery is replaced or withdrawn, or whose key has come again since."""
    source, states = source_of(session, name), session.time.head.states
    if source is None:
        return []
    raw = states[Namespace.RAW.table(name)]
    active = ordering.active_deliveries(source, deliveries_in(session.ledger, name, raw, states[name]))
    numbers = f"{literal([delivery.number for delivery in active])}::INTEGER[]"
    rows = f"SELECT {literal(name)}, delivery, line FROM ({session.engine.scan(quarantine)}) q"
    queries = [f"{rows} WHERE delivery NOT IN {numbers}"]
    if source.key and source.mode == "append":
        # A row that could be split into cells is kept as a JSON object of them.
        cells = 'if(json_valid(q."row"), q."row", NULL)::JSON'
        same_key = []
        for column in (find_name(each, raw.columns) or each for each in source.key):
            pointer = literal("/" + column.replace("~", "~0").replace("/", "~1"))
            same_key.append(f"r.{ident(column)} = TRY_CAST({cells} ->> {pointer} AS {raw.columns[column]})")
        later = f"FROM ({session.engine.scan(raw)}) WHERE {DELIVERY} IN {numbers}"
        queries.append(f"{rows} SEMI JOIN ({later}) r ON {' AND '.join(same_key)} AND r.{DELIVERY} > q.delivery")
    return queries


def trace_reject(session: Session, type_: str, record: str, property_name: str | None) -> dict[str, RawRows]:
    """Return, by source, the raw rows behind a row of forge.rejects. Raise unless the caller can see that row."""
    engine = session.engine
    rejects = session.table_sql(Namespace.FORGE.table("rejects"))
    mapping_name = engine.value(
        f"SELECT mapping FROM ({rejects}) WHERE type = {literal(type_)} AND record = {literal(record)} "
        f"AND property IS NOT DISTINCT FROM {literal(property_name)}"
    )
    if mapping_name is None:
        message = f'{type_} has no such rejected row of the record "{record}". It may have been corrected.'
        raise ForgeError(message, code=ErrorCode.NOT_FOUND, fields={"type": type_})

    table = session.tables.table_of_type(type_)
    model = session.tables.published[table].model
    mapping = model.mappings[mapping_name]
    build = Provenance.at(session.ledger, table, session.time.head.entry)
    assert build is not None
    dataset = build.inputs[mapping.dataset]
    walk = TraceWalk(session)
    walk.run_from_rows(dataset, _refused_rows(session, model, mapping, dataset.state, record, property_name))
    return {source: RawRows(session, walk, source) for source in walk.places}


def _refused_rows(
    session: Session, model: TypeModel, mapping: CompiledMapping, dataset: TableState, record: str, name: str | None
) -> TracedRows:
    """Return the record's rows that have this fault. If none has, as when its object breaks a rule, return all."""
    engine, columns = session.engine, dataset.columns
    condition = f"{mapping.record_id_sql} = {literal(record)}"
    row_hash = {_HASH: row_hash_sql(map(ident, columns), columns.values())}
    queries = MappingQueries(engine, model, mapping, columns)
    faulty = queries.checked_rows_sql(f"FROM ({engine.scan(dataset)}) WHERE {condition}", along=row_hash)
    faults = queries.all_faults_sql
    has_fault = f"len([1 FOR fault IN {faults} IF fault.property IS NOT DISTINCT FROM {literal(name)}]) > 0"
    hashes = engine.materialize(f"SELECT {_HASH} FROM ({faulty}) WHERE {has_fault}")
    if engine.exists(f"FROM {hashes}"):
        condition = RowHashes(hashes, list(columns.values())).matches_columns(columns)
    return TracedRows(mapping.dataset, columns_used(engine, model, mapping, name or "", columns), condition)
