"""Carries out an erasure. `Cleaning` writes the clean files, and `commit` makes them the store's."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime

from forge_dagster.core.caching import cached_property
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import Namespace
from forge_dagster.core.tables import TableState, new_id
from forge_dagster.erasure.ledger_texts import DecisionCleaner, Words, emptied, without_values
from forge_dagster.erasure.raw_zone import RawZoneCleaner
from forge_dagster.erasure.states import StateCleaner, row_edit
from forge_dagster.erasure.sweep import is_approval_report, sweep, unnamed_raw_files
from forge_dagster.erasure.targets import Targets
from forge_dagster.ingest.queries import RAW_COLUMNS
from forge_dagster.ingest.raw_step import RawStep
from forge_dagster.ontology.model import records_table
from forge_dagster.pipeline.step import Step
from forge_dagster.sql.engine import Engine
from forge_dagster.store.catalog_tables import identity_table_of
from forge_dagster.store.history import History
from forge_dagster.store.ledger.rewriting import Rewrite, recorded_fetches, rewriting
from forge_dagster.store.records import ERASED, PRODUCTION, Decision, Entry, Erasure
from forge_dagster.store.store import Store


@contextmanager
def whole_store(store: Store, progress: Callable[[str], None]) -> Iterator[list[Store]]:
    """Keep out every build and fetch, on all branches. Yield the stores of the data branches."""
    with store.locked_with_branches(progress) as branches, ExitStack() as locks:
        for branch_name, source in sorted({(fetch.branch, fetch.source) for fetch in recorded_fetches(store.database)}):
            locks.enter_context(store.on_branch(branch_name).fetching(source, lambda: progress("waiting for a fetch")))
        yield branches


def finish(store: Store, branches: Sequence[Store], erasure: int) -> None:
    """Take a committed erasure through its last stage."""
    sweep(store, branches)
    store.erasures.advance(erasure, "finished")


class Cleaning:
    """Everything that an erasure changes. Making it writes files, but the ledger names none of them yet."""

    def __init__(
        self, engine: Engine, history: History, targets: Targets, steps: Mapping[str, Step], erased_at: datetime
    ) -> None:
        self._engine = engine
        self._erased_at = erased_at
        self.history = history
        self.tables = StateCleaner(engine, history, targets, steps, erased_at)
        #: The states that change, by id.
        self.states = self.tables.clean_all()
        sources = {step.source_name: step.source for step in steps.values() if isinstance(step, RawStep)}
        self.raw_zone = RawZoneCleaner(engine, history, self.tables.filters, sources)
        self.raw_zone.clean_all()
        self._decisions = DecisionCleaner(self.tables.types)
        #: The decisions that go, each once.
        self.decisions = list(
            {
                (decision.id, decision.decided_at): decision
                for branch in history.branches
                for decision in history.ledger(branch).decisions()
                if self._decisions.is_erased(branch, decision)
            }.values()
        )

    def current(self, table: str) -> TableState:
        """Return production's state of a table as it will be."""
        state = self.history.heads[PRODUCTION].states[table]
        return self.states.get(state.id, state)

    # Free text

    @cached_property
    def values(self) -> dict[str, set[str]]:
        """The texts in the erased rows, by source."""
        values: dict[str, set[str]] = {}
        for source, row_filter in self.tables.filters.items():
            for state in self.history.distinct_files(Namespace.RAW.table(source)):
                edit = row_edit(row_filter, list(state.columns))
                cells = (
                    f"if({edit.removes} OR {edit.changes.get(name, ('false',))[0]}, {ident(name)}::TEXT, NULL)"
                    for name in text_columns(state)
                )
                rows = f"FROM ({self._engine.scan(state)}) WHERE {edit.touches}"
                query = f"SELECT DISTINCT unnest([{', '.join(cells)}]) {rows}"
                values.setdefault(source, set()).update(value for (value,) in self._engine.rows(query) if value)
        return values

    @cached_property
    def words(self) -> Words:
        of_actions = (str(value) for decision in self.decisions for value in decision.about.get("set", {}).values())
        return Words([*(value for own in self.values.values() for value in own), *of_actions], self._occurs_elsewhere)

    @cached_property
    def _set_by_other_actions(self) -> str:
        erased = {(each.id, each.decided_at) for each in self.decisions}
        others = (
            each for each in self.history.ledger(PRODUCTION).decisions() if (each.id, each.decided_at) not in erased
        )
        return " ".join(str(value) for each in others for value in each.about.get("set", {}).values()).lower()

    def _occurs_elsewhere(self, word: str) -> bool:
        if word in self._set_by_other_actions:
            return True
        for table in map(Namespace.RAW.table, self.tables.filters):
            if table in self.history.heads[PRODUCTION].states:
                state = self.current(table)
                text = f"lower(concat_ws(' ', {', '.join(['NULL', *map(ident, text_columns(state))])}))"
                if self._engine.exists(f"FROM ({self._engine.scan(state)}) WHERE contains({text}, {literal(word)})"):
                    return True
        return False

    # What follows for builds and for the change feed

    @cached_property
    def to_build(self) -> dict[str, set[str]]:
        """By branch, the steps whose cleaned state is not quite what a full build would give."""
        types = [tables for tables in self.tables.types.values() if tables.needs_build]
        of_types = {records_table(each.name) for each in types} | {
            each.publications[-1].entry.dataset for each in types
        }
        found: dict[str, set[str]] = {}
        for branch, head in self.history.heads.items():
            for name, entry in head.in_force.items():
                state = head.states.get(name)
                if state is None or (name not in of_types and state.id not in self.states):
                    continue
                # A branch may have come to production's rows from other inputs.
                last = self.history.last_publication(name, state)
                has_other_inputs = last is not None and _input_versions(last.entry) != _input_versions(entry)
                if name in of_types or state.id in self.tables.incomplete or has_other_inputs:
                    found.setdefault(branch, set()).add(name)
        return found

    def touched_keys(self) -> dict[str, list[str]]:
        """Return the keys of the objects that are removed or changed, by their type's table."""
        keys = {
            name: tables.touched_keys | self._decisions.created_keys.get(name, set())
            for name, tables in self.tables.types.items()
        }
        return {Namespace.OBJECTS.table(name): sorted(own) for name, own in keys.items() if own}

    # Committing

    def commit(self, erasure: Erasure, keeps_keys: Callable[[str], bool] = lambda _: False) -> None:
        """Make the new files durable, and have the ledger name them in the place of the old ones."""
        store, history = self.history.store, self.history
        for path, local in self.raw_zone.new_files.items():
            draft = (store.warehouse.folder / path).with_name(new_id())
            draft.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(local, draft)
            store.warehouse.publish_as(draft, path)
        old_paths = {path for state in history.states.values() for path in state.paths}
        checksums = store.warehouse.publish(
            {path for state in self.states.values() for path in state.paths} - old_paths
        )
        self._remove_approval_reports()
        keys = {table: own if keeps_keys(table) else None for table, own in self.touched_keys().items()}
        entries, reason = list(self._changed_entries()), self.words.scrub(erasure.reason)
        changed_tables = {history.table_of[state_id] for state_id in self.states}
        with rewriting(store.database) as ledger:
            ledger.update_erasure(
                erasure.id, stage="committed", rows=sum(self.raw_zone.rows.values()), keys=keys, reason=reason
            )
            ledger.replace_states(history.recorded, self.states, checksums)
            for branch, entry in entries:
                ledger.replace_entry(branch, entry)
            self._rewrite_the_rest(ledger)
            ledger.disown_iceberg_tables([*changed_tables, *filter(None, map(identity_table_of, changed_tables))])

    def _rewrite_the_rest(self, ledger: Rewrite) -> None:
        for row_id, delivery in self.raw_zone.deliveries.items():
            ledger.replace_delivery(row_id, delivery)
        for fetch in self.raw_zone.fetches:
            ledger.replace_fetch(fetch)
        # They are read again, since people may have decided meanwhile.
        ledger.replace_decisions(self._clean_decision, dropped=[ERASED])

    def _clean_decision(self, branch: str, decision: Decision) -> Decision:
        if self._decisions.is_erased(branch, decision):
            return emptied(decision)
        return replace(decision, reason=self.words.scrub(decision.reason))

    def _changed_entries(self) -> Iterator[tuple[str, Entry]]:
        history = self.history
        types = (records_table(name) for name, tables in self.tables.types.items() if tables.is_affected)
        reached = history.downstream([*map(Namespace.RAW.table, self.tables.filters), *types])
        for branch, entry in history.entries:
            if entry.dataset not in reached:
                continue
            heads = [name for name, head in history.heads.items() if head.in_force.get(entry.dataset) == entry]
            new = without_values(entry, self.words, self._erased_at if heads else None)
            is_incomplete = any(
                each.entry is entry and each.state.id in self.tables.incomplete
                for each in history.publications[entry.dataset]
            )
            if is_incomplete or any(entry.dataset in self.to_build.get(name, ()) for name in heads):
                new = replace(new, outdated="an erasure has changed what it is made from")
            if new != entry:
                yield branch, new

    def _remove_approval_reports(self) -> None:
        """Remove the approved diffs whose samples show any of the erased words."""
        store = self.history.store
        for path in unnamed_raw_files(store, dict(store.warehouse.list_files("deliveries"))):
            if is_approval_report(store, path):
                # The file spells letters beyond ASCII as escapes.
                text = json.dumps(json.loads(store.warehouse.fetch(path).read_bytes()), ensure_ascii=False)
                if self.words.scrub(text) != text:
                    store.warehouse.remove([path])


def _input_versions(entry: Entry) -> dict[str, str]:
    return {table: pin.version for table, pin in entry.inputs.items()}


def text_columns(raw: TableState) -> list[str]:
    """Return the columns whose values may tell who somebody is. JSON may give a phone number as an integer."""
    return [name for name, type_ in raw.columns.items() if type_ in (TEXT, "BIGINT") and name not in RAW_COLUMNS]
