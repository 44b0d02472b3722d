"""Every table that a query can name at one moment."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.quoting import literal
from forge_dagster.core.table_names import find_name, is_private, version_table
from forge_dagster.core.wording import suggest
from forge_dagster.ingest.columns import scan_as_source
from forge_dagster.ingest.raw_writer import QUARANTINE_COLUMNS, quarantine_table
from forge_dagster.ingest.recipes import SourceRecipe
from forge_dagster.ingest.withdrawal import deliveries_in
from forge_dagster.lineage.recipes import recipe_of
from forge_dagster.ontology.links import ReferenceLink
from forge_dagster.ontology.matching.reports import MERGE_COLUMNS, REVIEW_COLUMNS
from forge_dagster.ontology.objects.conflicts import CONFLICT_COLUMNS
from forge_dagster.ontology.published import PublishedType, is_object_state
from forge_dagster.ontology.statements import StatementHistory
from forge_dagster.ontology.versions.record_migration import downgrade_sql
from forge_dagster.services.outbox import read_outbox
from forge_dagster.services.point_in_time import PointInTime, TimeLike
from forge_dagster.sql.engine import Engine, empty_table_sql
from forge_dagster.store.ledger.ledger import Ledger

_RUNS = {
    **dict.fromkeys(("run", "dataset", "status", "mode", "reason", "commit"), TEXT),
    "dirty": "BOOLEAN",
    "rows": "BIGINT",
    "inputs": "JSON",
    "checks": "JSON",
    "error": TEXT,
    **dict.fromkeys(("started_at", "finished_at"), INSTANT),
    "match_model": TEXT,
}
_DELIVERIES = {
    "source": TEXT,
    "number": "INTEGER",
    "path": TEXT,
    "arrived_at": INSTANT,
    "rows": "BIGINT",
    "size": "BIGINT",
    "sha256": TEXT,
    "reading": "JSON",
    "error": TEXT,
}
_DECISIONS = {
    "id": "BIGINT",
    "kind": TEXT,
    "dataset": TEXT,
    "about": "JSON",
    "decided_by": TEXT,
    "decided_at": INSTANT,
    "reason": TEXT,
    "undone_by": TEXT,
    "undone_at": INSTANT,
    "undo_reason": TEXT,
}
_OUTBOX = {
    **dict.fromkeys(("id", "dataset", "action", "event"), TEXT),
    "decision": "BIGINT",
    "status": TEXT,
    "attempts": "INTEGER",
    **dict.fromkeys(("last_attempt_at", "next_attempt_at"), INSTANT),
    "error": TEXT,
}
_REJECTS = {
    **dict.fromkeys(("type", "record", "property", "value", "reason", "object", "mapping", "dataset"), TEXT),
    "valid_from": INSTANT,
}


class ReadableTables:
    def __init__(self, engine: Engine, ledger: Ledger, moment: PointInTime) -> None:
        self.moment = moment
        self._engine, self._ledger, self._head = engine, ledger, moment.head

    @cached_property
    def published(self) -> dict[str, PublishedType]:
        """Object types and many-to-many links."""
        states = self._head.states.items()
        return {
            name: PublishedType(self._engine, self._ledger, state) for name, state in states if is_object_state(state)
        }

    @cached_property
    def queries(self) -> dict[str, Callable[[], str]]:
        states = self._head.states
        keyed = [name for name, state in states.items() if "key" in state.notes.get("recipe", {}).get("source", ())]
        return {
            **{f"history.{name}": partial(self._history, name) for name in keyed},
            **{name: partial(self._engine.scan, state) for name, state in states.items() if not is_private(name)},
            **dict(self._ontology()),
            "forge.runs": self._runs,
            "forge.deliveries": self._deliveries,
            "forge.quarantine": self._quarantine,
            "forge.rejects": self._rejects,
            "forge.conflicts": partial(self._of_all_types, "conflicts", CONFLICT_COLUMNS),
            "forge.reviews": partial(self._of_all_types, "reviews", REVIEW_COLUMNS),
            "forge.merges": self._merges,
            "forge.decisions": self._decisions,
            "forge.outbox": self._outbox,
        }

    def object_type(self, type_: str, known_at: TimeLike | None) -> PublishedType:
        types = [table.removeprefix("objects.") for table in self.published if table.startswith("objects.")]
        if name := find_name(type_.removeprefix("objects."), types):
            return self.published[f"objects.{name}"]
        if known_at is not None:
            raise InvalidError(f'There was no object type "{type_}" at {known_at}.', hint=suggest(type_, types))
        raise InvalidError(
            f'There is no published object type "{type_}".', hint=suggest(type_, types) or "Run forge build."
        )

    def statements(self, table: str, only: str | None = None) -> str:
        return StatementHistory(self._engine, self._ledger, table, self._head.entry, only).query(self.moment.valid)

    def _ontology(self) -> Iterator[tuple[str, Callable[[], str]]]:
        for table, published in self.published.items():
            namespace, _, name = table.partition(".")
            yield table, partial(published.objects_sql, self.moment.valid)
            for version in (each for each in published.model.versions if each.readable):
                yield version_table(table, version.number), partial(self._version, published, version.number)
            yield f"statements.{name}", partial(self.statements, table)
            if namespace == "objects":
                yield f"identity.{name}", published.identity_sql
        for table, state in self._head.states.items():
            via = ReferenceLink.from_notes(state.notes)
            if via and via.table in self.published and self._head.states[via.table].columns.keys() >= set(via.columns):
                yield table, partial(self._links, via)

    def _version(self, published: PublishedType, number: int) -> str:
        return downgrade_sql(published.model, published.objects_sql(self.moment.valid), number)

    def _links(self, via: ReferenceLink) -> str:
        """Read from the objects themselves, so that the two never disagree."""
        return via.links_sql(f"({self.published[via.table].objects_sql(self.moment.valid)})")

    def _history(self, name: str) -> str:
        state = self._head.states[name]
        raw = self._ledger.state(self._head.in_force[name].inputs[f"raw.{name}"].state)
        recipe = recipe_of(state)
        assert isinstance(recipe, SourceRecipe)
        return recipe.queries(state.columns).history_sql(
            scan_as_source(self._engine, raw), deliveries_in(self._ledger, name, raw, state)
        )

    def _quarantine(self) -> str:
        parts = [empty_table_sql({"source": TEXT, **QUARANTINE_COLUMNS})]
        for name in (table.removeprefix("raw.") for table in self._head.states if table.startswith("raw.")):
            if state := self._head.states.get(quarantine_table(name)):
                parts.append(f"SELECT {literal(name)}, * FROM ({self._engine.scan(state)})")
        return " UNION ALL ".join(parts)

    def _rejects(self) -> str:
        parts = [empty_table_sql(_REJECTS)]
        for published in self.published.values():
            model = published.model
            datasets = " ".join(f"WHEN {literal(name)} THEN {literal(o.dataset)}" for name, o in model.mappings.items())
            origin = f"{literal(model.name)} AS type, CASE mapping {datasets} END AS dataset"
            listed = published.scan_pinned(model.side_table("refused")), published.withheld_sql(self.moment.valid)
            parts += [f"SELECT *, {origin} FROM ({rows})" for rows in listed if rows and datasets]
        return f"SELECT {', '.join(_REJECTS)} FROM ({' UNION ALL BY NAME '.join(parts)})"

    def _of_all_types(self, what: str, columns: Mapping[str, str]) -> str:
        listed = (published.scan_pinned(published.model.side_table(what)) for published in self.published.values())
        return " UNION ALL ".join(f"FROM ({rows})" for rows in (empty_table_sql(columns), *listed) if rows)

    def _merges(self) -> str:
        """A rollback takes a type's log back with its objects. What it held until then is listed as withdrawn."""
        standing = self._of_all_types("merges", MERGE_COLUMNS)
        parts = [f"SELECT *, NULL::{INSTANT} AS withdrawn_at FROM ({standing})"]
        for each in self._ledger.releases():
            if each.restores and each.after_entry < self._head.entry:
                before = ReadableTables(
                    self._engine, self._ledger, replace(self.moment, head=self._ledger.head(each.after_entry))
                )
                gone = f"FROM ({before._of_all_types('merges', MERGE_COLUMNS)}) EXCEPT FROM ({standing})"
                parts.append(f"SELECT *, {literal(each.made_at)} FROM ({gone})")
        rows = " UNION ALL ".join(parts)
        return f"SELECT * REPLACE (min(withdrawn_at) AS withdrawn_at) FROM ({rows}) GROUP BY ALL" if parts[1:] else rows

    def _decisions(self) -> str:
        rows: dict[int, dict[str, Any]] = {}
        for each in self._ledger.decisions():
            if each.decided_at > self.moment.known:
                continue
            if each.undoes is None:
                rows[each.id] = vars(each) | {"dataset": each.dataset.replace("records.", "objects.")}
            elif each.undoes in rows:
                undone = {"undone_by": each.decided_by, "undone_at": each.decided_at, "undo_reason": each.reason}
                rows[each.undoes] = rows[each.undoes] | undone
        return self._from_rows(list(rows.values()), _DECISIONS)

    def _outbox(self) -> str:
        return self._from_rows([each.to_row() for each in read_outbox(self._ledger, self.moment.known)], _OUTBOX)

    def _runs(self) -> str:
        rows: dict[tuple[str, str], dict[str, Any]] = {}
        for run, entry in self._ledger.history(until=self._head.entry):
            row = {
                **vars(run),
                **vars(entry),
                "reason": entry.reason,
                "inputs": {table: pin._asdict() for table, pin in entry.inputs.items()},
            }
            row["match_model"] = next(
                (pin.version for t, pin in entry.inputs.items() if t.startswith("forge.model_")), None
            )
            verdict = {"checks": [check.summary() for check in entry.checks], "finished_at": entry.finished_at}
            failure = {"status": "failed", "error": entry.error} if entry.error else {}
            rows[run.id, entry.dataset] = rows.get((run.id, entry.dataset), row) | verdict | failure
        return self._from_rows(list(rows.values()), _RUNS)

    def _deliveries(self) -> str:
        return self._from_rows([vars(item) for item in self._ledger.deliveries(until=self._head.entry)], _DELIVERIES)

    def _from_rows(self, rows: list[dict[str, Any]], columns: Mapping[str, str]) -> str:
        file = self._engine.temporary_folder() / "rows.json"
        file.write_text(json.dumps([{name: row.get(name) for name in columns} for row in rows], default=str))
        options = f"format = 'array', columns = {literal(columns)}, hive_partitioning = false"
        return f"FROM read_json({literal(file)}, {options})"
