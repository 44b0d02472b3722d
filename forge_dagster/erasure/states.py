"""Makes the cleaned form of every state. Each is made on demand, after those that it was built from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from forge_dagster.core.quoting import ident
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.core.tables import ERASED_NOTE, TableState
from forge_dagster.erasure.replay import Replayed, Replayer
from forge_dagster.erasure.table_files import Edit, rewrite_states
from forge_dagster.erasure.targets import Targets
from forge_dagster.erasure.type_tables import TypeTables, type_name_of
from forge_dagster.ingest.queries import RAW_COLUMNS
from forge_dagster.ingest.raw_writer import quarantine_table
from forge_dagster.ingest.suppression import RowFilter
from forge_dagster.ontology.published import is_object_state
from forge_dagster.pipeline.step import Step
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine
from forge_dagster.store.history import History


def row_edit(row_filter: RowFilter, columns: Sequence[str]) -> Edit:
    """Return the edit for rows of a source that have these columns."""
    row = {name: ident(name) for name in columns}
    blanks = {
        name: (f"{row_filter.blanks_sql(name, row)} AND {ident(name)} IS NOT NULL", "NULL")
        for name in row_filter.blanked_columns(columns)
    }
    return Edit(row_filter.removes_sql(row), blanks)


def erased_in_quarantine_sql(history: History, source: str, row_filter: RowFilter) -> str:
    """Return the condition for the rows of a source's quarantine that go."""
    raw = history.states_of(Namespace.RAW.table(source))
    columns = {name: type_ for state in raw[-1:] for name, type_ in state.columns.items() if name not in RAW_COLUMNS}
    return row_filter.bad_row_sql('"row"', columns)


class StateCleaner:
    """Call `clean_all`, and then read the attributes."""

    def __init__(
        self, engine: Engine, history: History, targets: Targets, steps: Mapping[str, Step], erased_at: datetime
    ) -> None:
        self._engine = engine
        self._history = history
        self._targets = targets
        self._erased_at = erased_at
        self._replayer = Replayer(engine, history.store, steps)
        self.filters = targets.filters(engine)
        self.types: dict[str, TypeTables] = {}
        #: The tables that could not be computed again, and so have lost all rows of some states.
        self.emptied: set[str] = set()
        #: The ids of the states that no longer show what was known at their time.
        self.dropped: set[str] = set()
        #: The ids of the states that a build has to make anew if they are current.
        self.incomplete: set[str] = set()

        self._cleaned: dict[str, TableState] = {}
        #: By table and content version.
        self._replays: dict[tuple[str, str], Replayed] = {}
        #: The query for the change of each state whose rows are known to change.
        self._changes: dict[str, str] = {}
        #: The states that have lost their rows.
        self._failed: set[str] = set()
        #: The transforms and types of which some state had to be computed again.
        self._recomputed: set[str] = set()

    def clean_all(self) -> dict[str, TableState]:
        """Return each state that has changed, by its id."""
        history = self._history
        for source, row_filter in self.filters.items():
            self._clean_source(source, row_filter)
        for state_id in history.states:
            self.cleaned(state_id)
        for table in self._recomputed:
            self._remove_dead_rows(table)
        views = [state for state in self._cleaned.values() if state.view]
        self._cleaned |= {state.id: self._with_cleaned_tables(state) for state in views}
        return {state_id: state for state_id, state in self._cleaned.items() if state != history.states[state_id]}

    def cleaned(self, state_id: str) -> TableState:
        if state_id not in self._cleaned:
            state, table = self._history.states[state_id], self._history.table_of[state_id]
            if name := type_name_of(table):
                self.type_tables(name)
                # Only if a type was once made from its own objects is it still at work.
                return self._cleaned.get(state_id, state)
            self._cleaned[state_id] = self._clean(table, state)
        return self._cleaned[state_id]

    def change_sql(self, state_id: str) -> str | None:
        cleaned, state = self.cleaned(state_id), self._history.states[state_id]
        if state.view and cleaned != state and state_id not in self._failed:
            return changes.difference_sql(self._engine.scan(state), self._engine.scan(cleaned), state.columns)
        return self._changes.get(state_id)

    def type_tables(self, name: str) -> TypeTables:
        if name not in self.types:
            named = {
                each
                for table, own in self._targets.records.items()
                if TableName.parse(table).name == name
                for each in own
            }
            tables = self.types[name] = TypeTables(self._engine, self._history, self, name, named)
            tables.find_changed_records()
            self._cleaned |= tables.clean_private_tables()
        return self.types[name]

    def _clean_source(self, source: str, row_filter: RowFilter) -> None:
        engine, raw, quarantine = self._engine, Namespace.RAW.table(source), quarantine_table(source)
        # A source may share the files of its raw table. Under its name there may also have been a transform.
        own = [each.state for each in self._history.publications[source] if _kind(each.state) == "source"]
        versions = {state.version for state in own}
        states = self._history.states_of(raw) + [
            each for each in self._history.states_of(source) if each.version in versions
        ]
        history = Namespace.HISTORY.table(source)
        for table, group in ((raw, states), (history, self._history.states_of(history))):
            self._cleaned |= rewrite_states(engine, table, group, lambda columns: row_edit(row_filter, columns))
            for state in group:
                if self._cleaned[state.id].files != state.files:
                    edit = row_edit(row_filter, list(state.columns))
                    touched = f"FROM ({engine.scan(state)}) WHERE {edit.touches}"
                    self._changes[state.id] = changes.difference_sql(touched, edit.apply_sql(touched), state.columns)
        bad_rows = Edit(erased_in_quarantine_sql(self._history, source, row_filter))
        self._cleaned |= rewrite_states(engine, quarantine, self._history.states_of(quarantine), lambda _: bad_rows)

    def _clean(self, table: str, state: TableState) -> TableState:
        if state.view:
            if self._failed.intersection(each.id for each in state.view.tables.values()):
                self._failed.add(state.id)
            return self._with_cleaned_tables(state)
        publication = self._history.last_publication(table, state)
        if (
            publication is None
            or state.expired
            or _kind(state) in ("source", "lookup")
            or TableName.parse(table).is_raw
        ):
            return state
        if is_object_state(state):
            cleaned = self.type_tables(TableName.parse(table).name).clean_objects(replace(publication, state=state))
            if cleaned.change and cleaned.change != state.change:
                self._changes[state.id] = self._engine.scan_change(cleaned.change)
            if cleaned != state or self.types[TableName.parse(table).name].is_affected:
                self._recomputed.add(table)
            return cleaned

        pins = {name: pin.state for name, pin in publication.entry.inputs.items() if pin.state in self._history.states}
        inputs = {name: self.cleaned(state_id) for name, state_id in pins.items()}
        if all(_has_same_rows(inputs[name], self._history.states[state_id]) for name, state_id in pins.items()):
            return state
        self._recomputed.add(table)
        if (table, state.version) not in self._replays:
            has_failed = not self._failed.isdisjoint(pins.values())
            replay = (
                Replayer.failed(state) if has_failed else self._replayer.replay(table, state, publication.entry, inputs)
            )
            self._replays[table, state.version] = replay
        return self._apply(table, state, self._replays[table, state.version])

    def _apply(self, table: str, state: TableState, replayed: Replayed) -> TableState:
        cleaned = self._replayer.apply(table, state, replayed)
        if replayed.has_failed:
            self._failed.add(state.id)
            self.emptied.add(table)
        if replayed.change:
            self._changes[state.id] = f"FROM {replayed.change}"
        else:
            self.incomplete.add(state.id)
        if replayed.is_row_by_row:
            return cleaned
        self.dropped.add(state.id)
        return replace(cleaned, notes={**state.notes, ERASED_NOTE: self._erased_at.isoformat()})

    def _with_cleaned_tables(self, state: TableState) -> TableState:
        assert state.view is not None
        known = self._history.states
        tables = {
            name: self.cleaned(each.id).only_rows() if each.id in known else each
            for name, each in state.view.tables.items()
        }
        return replace(state, view=replace(state.view, tables=tables))

    def _remove_dead_rows(self, table: str) -> None:
        """So far the erased rows are only marked as deleted. Changes and stored stages go too, and are not missed."""
        states = [replace(self._cleaned[state.id], change=None) for state in self._history.states_of(table)]
        objects = [state for state in states if is_object_state(state)]
        states = [replace(state, auxiliary={}) for state in states if not is_object_state(state)]
        if objects:
            states += self.types[TableName.parse(table).name].with_clean_identity(objects)
        self._cleaned |= rewrite_states(self._engine, table, states, None)


def _kind(state: TableState) -> str | None:
    kind: str | None = state.notes.get("recipe", {}).get("kind")
    return kind


def _has_same_rows(one: TableState, other: TableState) -> bool:
    if one.view and other.view:
        return all(_has_same_rows(each, other.view.tables[name]) for name, each in one.view.tables.items())
    return not one.expired and (one.files, one.deletes) == (other.files, other.deletes)
