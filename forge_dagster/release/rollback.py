"""`forge rollback`: puts the previous release's code and tables back in force.

The ledger is append-only and files are never deleted. So a rollback only appends entries that name the states from
before the withdrawn release, and reads no rows. Deliveries and decisions that came since are kept, and the next build
applies them with the restored code.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from forge_dagster.build.erasures import finish_erasures
from forge_dagster.build.identity_tables import add_identity_tables
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import ErrorCode, ForgeError
from forge_dagster.core.reasons import Reason, ReasonCode
from forge_dagster.core.table_names import Namespace, TableName, is_private
from forge_dagster.core.tables import TableState, new_id
from forge_dagster.core.wording import format_list
from forge_dagster.ingest.landing.patterns import path_matches
from forge_dagster.ingest.withdrawal import UNMATCHED
from forge_dagster.release.results import RollbackReport
from forge_dagster.store.ledger.ledger import Head, Ledger, TableUpdates
from forge_dagster.store.records import PRODUCTION, Decision, Delivery, Entry, Release, Run, next_decision_id, now


def roll_back(workspace: Workspace, reason: str, progress: Callable[[str], None]) -> RollbackReport:
    """Withdraw the release that is in force. Rolling back again goes back one more release."""
    production = workspace.on_branch(PRODUCTION)
    store = production.store
    ledger = store.ledger
    latest = ledger.current_release()
    if latest is None:
        hint = "forge release makes the first release."
        raise ForgeError("Nothing has been released.", hint=hint, code=ErrorCode.NOT_FOUND)

    finish_erasures(workspace, progress)
    with store.locked(lambda: progress("waiting for another build")):
        withdrawn, target = _choose_releases(ledger, latest)
        head, person = ledger.head(), workspace.user_name
        run = Run.start(target.commit, dirty=False)
        restoration = _Restoration(ledger, head, ledger.head(withdrawn.after_entry), run, withdrawn.id)
        restored = list(restoration.entries())
        withdrawals = _withdrawals(ledger, list(restoration.unmatched_deliveries(workspace.root)), person, reason)
        rollback = Release(
            commit=target.commit,
            archive=target.archive,
            made_by=person,
            made_at=run.started_at,
            reason=reason,
            run=run.id,
            after_entry=head.entry,
            restores=target.id,
            id=latest.id + 1,
        )
        ledger.commit_rollback(rollback, run, restored, withdrawals)
        warnings = store.update_catalog_or_warn(partial(add_identity_tables, production))

    if withdrawals:
        paths = dict.fromkeys(decision.about["path"] for decision in withdrawals)
        warnings.append(f"Only the withdrawn path named {format_list(paths)}, whose rows no longer count.")
    datasets = tuple(
        table
        for _, tables in restored
        for table, state in tables.items()
        if not is_private(table) and _version(state) != _version(head.states.get(table))
    )
    return RollbackReport(target.id, target.commit, withdrawn.id, run.id, datasets, tuple(warnings))


def _choose_releases(ledger: Ledger, latest: Release) -> tuple[Release, Release]:
    """Return the release to withdraw, and the one that was in force before it. `latest` was read before the lock."""
    releases = {release.id: release for release in ledger.releases()}
    if max(releases) != latest.id:
        hint = "Look at forge releases, and try again."
        raise ForgeError("Another release or rollback came first.", hint=hint, code=ErrorCode.COMMIT_CONFLICT)
    withdrawn = releases[latest.effective_id]
    previous = releases.get(withdrawn.id - 1)
    if previous is None:
        raise ForgeError("The first release is in force, so there is none to go back to.", code=ErrorCode.NOT_FOUND)
    return withdrawn, releases[previous.effective_id]


def _withdrawals(ledger: Ledger, deliveries: list[Delivery], person: str, reason: str) -> list[Decision]:
    """Return the decisions that keep these deliveries out of their sources while no path matches them."""
    return [
        Decision(
            dataset=delivery.source,
            kind=UNMATCHED,
            about={"delivery": delivery.number, "path": delivery.path},
            decided_by=person,
            decided_at=now(),
            reason=reason,
            id=decision_id,
        )
        for decision_id, delivery in enumerate(deliveries, next_decision_id(ledger.decisions()))
    ]


def _version(state: TableState | None) -> str | None:
    return state.version if state else None


@dataclass(frozen=True)
class _Restoration:
    """Works out the ledger entries that lead from the present data back to an earlier head."""

    ledger: Ledger
    present: Head
    earlier: Head
    run: Run
    withdrawn_release: int

    def entries(self) -> Iterator[tuple[Entry, TableUpdates]]:
        """Yield an entry for each table that is removed, and then one for each dataset that is restored.

        Restored entries keep their original order, since that tells whether objects were built after their records.
        """
        run_id, instant = self.run.id, self.run.started_at
        reasons = (Reason(ReasonCode.ROLLED_BACK, detail=f"release {self.withdrawn_release} was rolled back"),)
        for table in self.present.states:
            if table not in self.earlier.states and self._dataset_of[table] not in self._kept_datasets:
                removal = Entry(
                    run_id, table, "removed", in_force=False, reasons=reasons, started_at=instant, finished_at=instant
                )
                yield removal, {table: None}
        for entry in sorted(self.earlier.in_force.values(), key=lambda entry: entry.id):
            if entry.dataset not in self.earlier.states or entry.dataset in self._kept_datasets:
                continue
            restored = replace(
                entry,
                run=run_id,
                status="failed" if entry.status == "failed" else "restored",
                reasons=reasons,
                started_at=instant,
                finished_at=instant,
                mode=None,
                warnings=(),
                restores=entry.id,
            )
            yield restored, self._restored_tables(entry.dataset)

    def unmatched_deliveries(self, root: Path) -> Iterator[Delivery]:
        """Yield the deliveries since the earlier head that the restored code's paths would not have matched."""
        already_there = len(self.ledger.deliveries(until=self.earlier.entry))
        for delivery in self.ledger.deliveries()[already_there:]:
            state = self.earlier.states.get(delivery.source)
            source = state.notes.get("recipe", {}).get("source") if state else None
            if delivery.number and source and not path_matches(root, source["path"], delivery.path):
                yield delivery

    @cached_property
    def _dataset_of(self) -> dict[str, str]:
        """For each table of either head, the dataset whose step wrote it."""
        states = self.present.states | self.earlier.states
        return {table: self.ledger.origin_of_state(state.id)[1].dataset for table, state in states.items()}

    @cached_property
    def _kept_datasets(self) -> set[str]:
        """The datasets that are not rolled back: raw tables, and the records of types that the release left alone.

        Readers never see such records directly, and the order of their arrivals and their last accepted values could
        not be built again.
        """

        @cache
        def has_same_code_upstream(dataset: str | None) -> bool:
            if dataset not in self.earlier.states or dataset not in self.present.states:
                return False
            old, new = self.earlier.in_force.get(dataset), self.present.in_force.get(dataset)
            if old is None or new is None or old.code != new.code:
                return False
            return all(has_same_code_upstream(self._dataset_of.get(table)) for table in new.inputs)

        kept = set()
        for table in self.present.states:
            namespace = TableName.parse(table).namespace
            if namespace is Namespace.RAW or (namespace is Namespace.RECORDS and has_same_code_upstream(table)):
                kept.add(table)
        return kept

    def _restored_tables(self, dataset: str) -> TableUpdates:
        """Return the earlier states of a dataset's tables, where they differ from the present ones."""
        tables = {}
        for table, state in self.earlier.states.items():
            if self._dataset_of[table] != dataset:
                continue
            present = self.present.states.get(table)
            if present and present.last_field_id > state.last_field_id:
                # A field id that the withdrawn schema has used must never be given to another column.
                state = replace(state, last_field_id=present.last_field_id, id=new_id())
            if state != present:
                tables[table] = state
        return tables
