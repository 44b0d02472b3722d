"""Tells what an erasure changes, and where the erased data may still be."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import TableName
from forge_dagster.core.tables import TableState
from forge_dagster.core.wording import format_list, pluralize
from forge_dagster.erasure.run import Cleaning, text_columns
from forge_dagster.services.results import ErasedTable, ErasureReport
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.keyed_hashes import text_table
from forge_dagster.store.records import PRODUCTION

_ALWAYS_OUT_OF_REACH = (
    "The landing files and the systems that they come from.",
    "Backups, until forge backup updates them.",
    "Git, with lookup tables, tests and approvals.",
    "Dagster's stored logs and samples, exports, and whatever has read the data.",
)
_ON_SERVERS = (
    "PostgreSQL's write-ahead log, replicas and backups.",
    "Earlier versions of objects, if the bucket keeps them.",
)
#: A value with fewer characters is too likely to be somebody else's as well.
_MIN_TELLING_LENGTH = 8


def report_on(
    engine: Engine,
    cleaning: Cleaning,
    erasure: int | None,
    subject: str,
    objects: int,
    left: Sequence[str],
    *,
    shows_names: bool,
) -> ErasureReport:
    """Without `shows_names`, the names of records and files are left out. They may be marked."""
    history, types = cleaning.history, cleaning.tables.types
    states: dict[str, list[str]] = defaultdict(list)
    old_paths: dict[str, set[str]] = defaultdict(set)
    new_paths: set[str] = set()
    for state_id, state in history.states.items():
        new_paths |= cleaning.states.get(state_id, state).paths
        if state_id in cleaning.states and not state.view:
            states[history.table_of[state_id]].append(state_id)
            old_paths[history.table_of[state_id]] |= state.paths
    dropped = cleaning.tables.dropped
    tables = (
        ErasedTable(
            table,
            tuple(ids),
            tuple(each for each in ids if each in dropped),
            tuple(sorted(old_paths[table] - new_paths)),
        )
        for table, ids in sorted(states.items())
    )
    warnings = [
        f"{table} could not be computed again, so its earlier states lose all rows. "
        "Objects that were made from those may keep values."
        for table in sorted(cleaning.tables.emptied)
    ]
    warnings += [
        f"{pluralize(len(own.records.also_gone), 'record')} of {name} cannot exist without these rows, and so go too."
        for name, own in types.items()
        if objects and own.records.also_gone
    ]
    store = history.store
    moved = (
        [f"The copy that forge store move has left in {store.folder}."]
        if store.shared_settings and store.embedded_database.exists()
        else []
    )
    deliveries = (f"{each.source}: {each.path}" for each in cleaning.raw_zone.deliveries.values())
    return ErasureReport(
        erasure=erasure,
        subject=subject,
        objects=objects,
        records=tuple(sorted(each for own in types.values() for each in own.records.gone)) if shows_names else (),
        rows={source: rows for source, rows in cleaning.raw_zone.rows.items() if rows},
        deliveries=tuple(dict.fromkeys(deliveries)) if shows_names else (),
        decisions=tuple(decision.id for decision in cleaning.decisions),
        tables=tuple(tables),
        out_of_reach=(*_ALWAYS_OUT_OF_REACH, *(_ON_SERVERS if store.shared_settings else ()), *moved),
        warnings=(*left, *warnings, *_other_holders(engine, cleaning)),
    )


def _other_holders(engine: Engine, cleaning: Cleaning) -> Iterator[str]:
    """Yield a sentence for each source that keeps a telling value of the erased rows, such as an address."""
    tables = map(TableName.parse, cleaning.history.heads[PRODUCTION].states)
    raw = {table.name: cleaning.current(str(table)) for table in tables if table.is_raw}
    for source, values in cleaning.values.items():
        telling = {value for value in values if len(value) >= _MIN_TELLING_LENGTH}
        held = {name: _find_cells(engine, state, telling) for name, state in raw.items() if name != source}
        if not any(held.values()):
            continue
        # A value that other rows of the same source have, such as a town, tells nothing.
        common = {value for _, value, _ in _find_cells(engine, raw[source], telling)} if source in raw else set()
        for name, cells in held.items():
            if rare := [(column, count) for column, value, count in cells if value not in common]:
                amount = pluralize(sum(count for _, count in rare), "cell")
                columns = format_list(sorted({column for column, _ in rare}))
                yield f"{name} keeps {amount} with an erased value, in {columns}. To erase those, use --source {name}."


def _find_cells(engine: Engine, raw: TableState, values: set[str]) -> list[tuple[str, str, int]]:
    """Return the column, the value and the number of a raw table's cells that have one of some values."""
    if not values or not (columns := text_columns(raw)):
        return []
    wanted = text_table(engine, values)
    cells = " UNION ALL ".join(
        f"SELECT {literal(name)}, {ident(name)}::TEXT AS _forge_cell FROM ({engine.scan(raw)}) "
        f"WHERE _forge_cell IN (FROM {wanted})"
        for name in columns
    )
    return engine.rows(f"SELECT name, value, count(*) FROM ({cells}) cells(name, value) GROUP BY ALL")
