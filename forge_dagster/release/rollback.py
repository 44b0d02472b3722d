"""`forge rollback`: new entries that name the states from before the release in force. It reads no rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.reasons import Reason, ReasonCode
from forge_dagster.core.table_names import is_private
from forge_dagster.core.tables import TableState, new_id
from forge_dagster.core.wording import format_list
from forge_dagster.ingest.landing.patterns import path_matches
from forge_dagster.ingest.withdrawal import UNMATCHED
from forge_dagster.release.results import RollbackReport
from forge_dagster.store.ledger.ledger import Head, Ledger, TableUpdates
from forge_dagster.store.records import PRODUCTION, Decision, Delivery, Entry, Release, Run, next_decision_id, now


def roll_back(workspace: Workspace, reason: str, progress: Callable[[str], None]) -> RollbackReport:
    store = workspace.on_branch(PRODUCTION).store
    ledger = store.ledger
    if (seen := ledger.current_release()) is None:
        raise ForgeError("Nothing has been released.", hint="forge release makes the first release.")
    with store.locked(lambda: progress("waiting for another build")):
        releases = {each.id: each for each in ledger.releases()}
        if max(releases) != seen.id:
            raise ForgeError("Another release or rollback came first.", hint="Look at forge releases, and try again.")
        withdrawn = releases[seen.restores or seen.id]
        if (before := releases.get(withdrawn.id - 1)) is None:
            raise ForgeError("The first release is in force, so there is none to go back to.")
        target = releases[before.restores or before.id]
        head, then, run = ledger.head(), ledger.head(withdrawn.after_entry), Run.start(target.commit, False)
        restoration = _Restoration(ledger, head, then, run, f"release {withdrawn.id} was rolled back")
        restored, who = list(restoration.entries()), workspace.user_name
        decided = [
            Decision(
                each.source, UNMATCHED, {"delivery": each.number, "path": each.path}, who, now(), reason, id=number
            )
            for number, each in enumerate(restoration.unmatched(workspace.root), next_decision_id(ledger.decisions()))
        ]
        made = Release(target.commit, target.archive, who, run.started_at, reason, run.id, head.entry, target.id)
        ledger.commit_rollback(replace(made, id=seen.id + 1), run, restored, decided)
        warnings = tuple(store.update_catalog_or_warn())
    if paths := dict.fromkeys(each.about["path"] for each in decided):
        warnings += (f"Only the withdrawn path named {format_list(paths)}, whose rows no longer count.",)
    moved = (
        table
        for _, tables in restored
        for table, state in tables.items()
        if not is_private(table) and _version(state) != _version(head.states.get(table))
    )
    return RollbackReport(target.id, target.commit, withdrawn.id, run.id, tuple(moved), warnings)


def _version(state: TableState | None) -> str | None:
    return state.version if state else None


@dataclass(frozen=True)
class _Restoration:
    """From `head` back to `then`."""

    ledger: Ledger
    head: Head
    then: Head
    run: Run
    reason: str

    @cached_property
    def _writers(self) -> dict[str, str]:
        states = self.head.states | self.then.states
        return {table: self.ledger.origin_of_state(state.id)[1].dataset for table, state in states.items()}

    @cached_property
    def _kept(self) -> set[str]:
        """The raw zone stays. So do the records of a type that the release left alone, which no reader sees by
        themselves: the order of their arrivals and their last accepted values could not be built again.
        """

        @cache
        def is_untouched(dataset: str | None) -> bool:
            old, new = (
                head.in_force.get(dataset or "") if dataset in head.states else None for head in (self.then, self.head)
            )
            if old is None or new is None or old.code != new.code:
                return False
            return all(is_untouched(self._writers.get(table)) for table in new.inputs)

        records = (name for name in self.head.states if name.startswith("records.") and is_untouched(name))
        return {*records, *(name for name in self.head.states if name.startswith("raw."))}

    def entries(self) -> Iterator[tuple[Entry, TableUpdates]]:
        """In their first order, which tells whether objects have followed their records."""
        instant = self.run.started_at
        reasons = (Reason(ReasonCode.ROLLED_BACK, detail=self.reason),)
        blank = Entry(self.run.id, "", "removed", False, reasons, instant, instant)
        for table in self.head.states:
            if table not in self.then.states and self._writers[table] not in self._kept:
                yield replace(blank, dataset=table), {table: None}
        for entry in sorted(self.then.in_force.values(), key=lambda each: each.id):
            if entry.dataset in self.then.states and entry.dataset not in self._kept:
                own = (table for table in self.then.states if self._writers[table] == entry.dataset)
                tables = {
                    table: state for table in own if (state := self._restored(table)) != self.head.states.get(table)
                }
                again = replace(entry, run=self.run.id, reasons=reasons, started_at=instant, finished_at=instant)
                status = entry.status if entry.status == "failed" else "restored"
                yield replace(again, status=status, mode=None, warnings=(), restores=entry.id), tables

    def unmatched(self, root: Path) -> Iterator[Delivery]:
        """The deliveries since then that the restored code would not have taken."""
        for each in self.ledger.deliveries()[len(self.ledger.deliveries(until=self.then.entry)) :]:
            state = self.then.states.get(each.source)
            source = state.notes.get("recipe", {}).get("source") if state else None
            if each.number and source and not path_matches(root, source["path"], each.path):
                yield each

    def _restored(self, table: str) -> TableState:
        """A field id that the withdrawn schema has used is never given again."""
        state = self.then.states[table]
        used = self.head.states.get(table, state).last_field_id
        return replace(state, last_field_id=used, id=new_id()) if used > state.last_field_id else state
