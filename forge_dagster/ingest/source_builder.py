"""Brings a source's tables up to date with its raw table.

Only the deliveries that became or ceased to be active since the last build can change a row. So an update compares the
rows of just those, or with a key, recomputes just the keys that they hold. That needs the earlier raw rows to be as
they were. If the columns, the withdrawals or the reading of old files have changed, the source is built in full.
"""

from collections.abc import Sequence
from dataclasses import replace

from forge_dagster.core.errors import ErrorCode, ForgeError, Location
from forge_dagster.core.quoting import equal_on, idents
from forge_dagster.core.table_names import Namespace
from forge_dagster.core.tables import LAST_DECISION_NOTE, TableState
from forge_dagster.ingest import source_warnings
from forge_dagster.ingest.columns import scan_as_source, source_fields
from forge_dagster.ingest.keys import has_repeated_keys, is_known_unique
from forge_dagster.ingest.notes import DELIVERY_COUNT_NOTE, READ_ID_NOTE, WITHDRAWN_NOTE
from forge_dagster.ingest.ordering import active_deliveries, except_deliveries
from forge_dagster.ingest.queries import delivery_rows_sql
from forge_dagster.ingest.recipes import SourceRecipe
from forge_dagster.ingest.withdrawal import deliveries_in, missing_from_raw, withdrawn_numbers, without_withdrawn
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.sql import changes
from forge_dagster.sql.writer import TableWriter
from forge_dagster.store.records import Delivery


class SourceBuilder:
    """One build of a source. `history_table` is set if its history is stored."""

    def __init__(
        self, name: str, location: Location, recipe: SourceRecipe, history_table: str | None, context: BuildContext
    ) -> None:
        self._name = name
        self._location = location
        self._source = recipe.source
        self._history_table = history_table
        self._context = context
        self._engine = context.engine
        self._writer = context.writer(name)
        self._previous = context.states.get(name)

        raw_table = Namespace.RAW.table(name)
        self._raw = context.states[raw_table]
        #: The raw table at the last build, if that can be built upon.
        self._old_raw = context.previous_inputs[raw_table] if context.previous_inputs else None
        self._raw_rows = scan_as_source(context.engine, self._raw)
        self._fields = source_fields(self._raw)
        self._queries = recipe.queries({field.name: field.type for field in self._fields})

        last_decision = None
        if self._previous and context.is_replay:
            last_decision = self._previous.notes.get(LAST_DECISION_NOTE, 0)
        self._decisions = context.store.ledger.decisions(name, last_decision)
        # An undone withdrawal takes effect once the raw table has made room for the delivery's columns again.
        self._withdrawn = {
            *withdrawn_numbers(self._decisions, context.store.root, self._source.path),
            *self._raw.notes.get(WITHDRAWN_NOTE, ()),
        }
        #: Every delivery in the raw table.
        self._accepted = deliveries_in(context.store.ledger, name, self._raw)
        #: Those that are not withdrawn, and the numbers of the others.
        self._deliveries = without_withdrawn(self._accepted, self._withdrawn)
        self._left_out = [delivery.number for delivery in except_deliveries(self._accepted, self._deliveries)]
        #: Of `_deliveries`, those that are active, and those that the last build had seen.
        self._active = active_deliveries(self._source, self._deliveries)
        seen_count = self._old_raw.notes[DELIVERY_COUNT_NOTE] if self._old_raw else 0
        self._seen = [delivery for delivery in self._deliveries if (delivery.number or 0) <= seen_count]

    def stage(self) -> StagedResult:
        if self._previous and self._old_raw and self._can_update(self._previous, self._old_raw):
            tables, incremental = self._update(self._previous, self._old_raw), True
        else:
            tables, incremental = self._rebuild(), False
        if self._decisions:
            state = tables[self._name]
            notes = {**state.notes, WITHDRAWN_NOTE: self._left_out, LAST_DECISION_NOTE: self._decisions[-1].id}
            tables[self._name] = state.with_notes(notes)
        return StagedResult(tables, incremental, warnings=self._warnings())

    def _can_update(self, previous: TableState, old_raw: TableState) -> bool:
        """Return whether the deliveries of the last build still have the same rows, types and withdrawals."""
        return (
            previous.fields == self._fields
            and previous.notes.get(WITHDRAWN_NOTE, []) == self._left_out
            and old_raw.fields == self._raw.fields
            and old_raw.notes.get(READ_ID_NOTE) == self._raw.notes.get(READ_ID_NOTE)
        )

    def _rebuild(self) -> dict[str, TableState]:
        if self._decisions:
            self._require_rows_of_active_deliveries()
        # The fields are the raw table's, so that its files can serve as they are if every row counts.
        state = TableState(self._fields, self._raw.last_field_id)
        if self._keeps_every_raw_row():
            state = replace(state, files=self._raw.files)
        else:
            state = self._writer.append(state, self._queries.current_rows_sql(self._raw_rows, self._active))
        return {self._name: self._writer.reuse_if_unchanged(state, self._previous), **self._rebuild_history()}

    def _require_rows_of_active_deliveries(self) -> None:
        if missing := missing_from_raw(self._engine, self._raw, self._active):
            number, path = missing[0].number or 0, missing[0].path
            raise ForgeError(
                f"Delivery {number}, {path}, counts again, but the raw table lacks its rows.",
                self._location,
                f"Run forge build {self._name}, which reads it again.",
                code=ErrorCode.NOT_BUILT,
                fields={"source": self._name, "delivery": number},
            )

    def _keeps_every_raw_row(self) -> bool:
        if len(self._active) < self._raw.notes[DELIVERY_COUNT_NOTE]:
            return False
        if not self._source.key:
            return True
        engine, key, deleted = self._engine, self._source.key, self._queries.deleted
        if deleted and engine.value(f"SELECT bool_or({deleted}) FROM ({self._raw_rows})"):
            return False
        return is_known_unique(self._raw, key) or not has_repeated_keys(engine, self._raw_rows, key)

    def _rebuild_history(self) -> dict[str, TableState]:
        table = self._history_table
        if table is None:
            return {}
        history = self._queries.history_sql(self._raw_rows, self._deliveries)
        return {table: TableWriter(self._engine, table).rewrite(history, self._context.states.get(table))}

    def _update(self, previous: TableState, old_raw: TableState) -> dict[str, TableState]:
        active_before = active_deliveries(self._source, self._seen)
        activated = except_deliveries(self._active, active_before)
        deactivated = except_deliveries(active_before, self._active)
        if self._source.key and self._source.mode == "append":
            if self._active == [*active_before, *activated] and not self._history_table:
                return {self._name: self._overwrite_keys(previous, activated)}
            return self._update_keys(previous, old_raw, deactivated)
        # Here the rows of one delivery do not depend on any other.
        removed = self._queries.current_rows_sql(self._scan_for(old_raw, deactivated), deactivated)
        added = self._queries.current_rows_sql(self._scan_for(self._raw, activated), activated)
        state = self._writer.apply_change(previous, changes.difference_sql(removed, added, previous.columns))
        return {self._name: state, **self._rebuild_history()}

    def _scan_for(self, raw: TableState, deliveries: Sequence[Delivery]) -> str:
        """Return the query for raw rows that include those of some deliveries. It skips files that cannot have any."""
        files = raw.files if deliveries else ()
        if self._old_raw and except_deliveries(deliveries, self._seen) == list(deliveries):
            # Files never change, so those that the last build had hold no row of a later delivery.
            old_paths = self._old_raw.paths
            files = tuple(file for file in files if file.path not in old_paths)
        return scan_as_source(self._engine, replace(raw, files=files))

    def _overwrite_keys(self, previous: TableState, latest: Sequence[Delivery]) -> TableState:
        """Apply deliveries that outrank all others. No earlier row can win one of their keys, so none is read."""
        key, rows = self._source.key, self._scan_for(self._raw, latest)
        keys = self._engine.materialize(f"SELECT DISTINCT {idents(key)} FROM ({delivery_rows_sql(rows, latest)})")
        return self._writer.replace_keys(previous, keys, key, self._queries.current_rows_sql(rows, latest))

    def _update_keys(
        self, previous: TableState, old_raw: TableState, deactivated: Sequence[Delivery]
    ) -> dict[str, TableState]:
        """Recompute the keys that a new or deactivated delivery holds, from all raw rows with those keys."""
        engine, key = self._engine, self._source.key
        new_deliveries = self._deliveries[len(self._seen) :]
        touched = (
            delivery_rows_sql(self._scan_for(self._raw, new_deliveries), new_deliveries),
            delivery_rows_sql(self._scan_for(old_raw, deactivated), deactivated),
        )
        keys = engine.materialize(" UNION ".join(f"SELECT {idents(key)} FROM ({rows})" for rows in touched))
        with_those_keys = f"SELECT r.* FROM ({self._raw_rows}) r SEMI JOIN {keys} k ON {equal_on(key, 'r', 'k')}"
        raw_rows = f"FROM {engine.materialize(with_those_keys)}"

        current = self._queries.current_rows_sql(raw_rows, self._active)
        tables = {self._name: self._writer.replace_keys(previous, keys, key, current)}
        if table := self._history_table:
            history = self._queries.history_sql(raw_rows, self._deliveries)
            tables[table] = TableWriter(engine, table).replace_keys(self._context.states[table], keys, key, history)
        return tables

    def _warnings(self) -> list[str]:
        left_out_before = self._previous.notes.get(WITHDRAWN_NOTE, ()) if self._previous else ()
        # What the last build had: the deliveries seen then, including those that have been withdrawn since.
        numbers_before = {delivery.number for delivery in self._seen} | self._withdrawn.difference(left_out_before)
        before = [delivery for delivery in self._accepted if delivery.number in numbers_before]
        # A fetch is stored only if it is news, even where it has the same bytes as an earlier one.
        files = [] if self._source.is_fetched else self._deliveries
        return [
            *source_warnings.late_files(self._engine, self._raw_rows, self._source, self._deliveries, self._seen),
            *source_warnings.duplicate_files(self._source, files, self._seen),
            *source_warnings.reactivated_files(self._source, self._deliveries, before),
        ]
