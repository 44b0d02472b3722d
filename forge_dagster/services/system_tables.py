"""The tables under `forge.`, in which FORGE reports on its own work.

None of them is stored as such. Runs, deliveries, decisions and the outbox come from the ledger. The others are unions
of the private tables that each source or object type keeps.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.quoting import literal
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.ingest.raw_writer import QUARANTINE_COLUMNS, quarantine_table
from forge_dagster.ontology.matching.reports import MERGE_COLUMNS, REVIEW_COLUMNS, with_review_reason_sql
from forge_dagster.ontology.matching.spec import Match
from forge_dagster.ontology.model import side_table
from forge_dagster.ontology.objects.conflicts import CONFLICT_COLUMNS
from forge_dagster.ontology.published import PublishedType, is_object_state
from forge_dagster.services.decision_kinds import decided_table
from forge_dagster.services.outbox import read_outbox
from forge_dagster.services.point_in_time import PointInTime
from forge_dagster.sql.engine import Engine, empty_table_sql
from forge_dagster.store.ledger.ledger import Head, Ledger
from forge_dagster.store.records import ERASED, Entry, Run

_RUN_COLUMNS = {
    **dict.fromkeys(("run", "dataset", "status", "mode", "reason", "commit"), TEXT),
    "dirty": "BOOLEAN",
    "rows": "BIGINT",
    "inputs": "JSON",
    "checks": "JSON",
    "error": TEXT,
    **dict.fromkeys(("started_at", "finished_at"), INSTANT),
    "match_model": TEXT,
}
_DELIVERY_COLUMNS = {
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
_DECISION_COLUMNS = {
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
_OUTBOX_COLUMNS = {
    **dict.fromkeys(("id", "dataset", "action", "event"), TEXT),
    "decision": "BIGINT",
    "status": TEXT,
    "attempts": "INTEGER",
    **dict.fromkeys(("last_attempt_at", "next_attempt_at"), INSTANT),
    "error": TEXT,
}
_ERASURE_COLUMNS = {
    "id": "BIGINT",
    "subject": TEXT,
    "objects": "BIGINT",
    "rows": "BIGINT",
    "erased_by": TEXT,
    "erased_at": INSTANT,
    "reason": TEXT,
    "stage": TEXT,
    "lifted_by": TEXT,
    "lifted_at": INSTANT,
}
_REJECT_COLUMNS = {
    **dict.fromkeys(("type", "record", "property", "value", "reason", "object", "mapping", "dataset"), TEXT),
    "valid_from": INSTANT,
}


def published_types(engine: Engine, ledger: Ledger, head: Head) -> dict[str, PublishedType]:
    """Return the object types and many-to-many links at a head of the ledger, by table."""
    return {
        table: PublishedType(engine, ledger, state) for table, state in head.states.items() if is_object_state(state)
    }


@dataclass(frozen=True)
class SystemTables:
    """Makes the queries of the system tables at one point in time."""

    engine: Engine
    ledger: Ledger
    time: PointInTime
    types: Mapping[str, PublishedType]

    def queries(self) -> dict[str, Callable[[], str]]:
        """Return the function that makes each table's query. A new table also needs a mask in `access/masking_sql`."""
        by_name = {
            "runs": self._runs,
            "deliveries": self._deliveries,
            "quarantine": self._quarantine,
            "rejects": self._rejects,
            "conflicts": self._conflicts,
            "reviews": self._reviews,
            "merges": self._merges,
            "decisions": self._decisions,
            "outbox": self._outbox,
            "erasures": self._erasures,
        }
        return {Namespace.FORGE.table(name): query for name, query in by_name.items()}

    def _runs(self) -> str:
        """One row for each run and dataset. A later entry of the same run updates only the checks and the outcome."""
        rows: dict[tuple[str, str], dict[str, Any]] = {}
        for run, entry in self.ledger.history(until=self.time.head.entry):
            row = rows.setdefault((run.id, entry.dataset), _run_row(run, entry))
            row["checks"] = [check.summary() for check in entry.checks]
            row["finished_at"] = entry.finished_at
            if entry.error:
                row |= {"status": "failed", "error": entry.error}
        return self._rows_sql(rows.values(), _RUN_COLUMNS)

    def _deliveries(self) -> str:
        return self._rows_sql(map(vars, self.ledger.deliveries(until=self.time.head.entry)), _DELIVERY_COLUMNS)

    def _quarantine(self) -> str:
        states = self.time.head.states
        parts = [empty_table_sql({"source": TEXT, **QUARANTINE_COLUMNS})]
        for table in map(TableName.parse, states):
            if table.is_raw and (state := states.get(quarantine_table(table.name))):
                parts.append(f"SELECT {literal(table.name)}, * FROM ({self.engine.scan(state)})")
        return " UNION ALL ".join(parts)

    def _rejects(self) -> str:
        """The rows that mappings refused, and the objects that are withheld at the valid time."""
        parts = [empty_table_sql(_REJECT_COLUMNS)]
        for published in self.types.values():
            model = published.model
            if not model.mappings:
                continue
            cases = " ".join(
                f"WHEN {literal(name)} THEN {literal(mapping.dataset)}" for name, mapping in model.mappings.items()
            )
            origin = f"{literal(model.name)} AS type, CASE mapping {cases} END AS dataset"
            refused = published.scan_pinned(model.side_table("refused"))
            withheld = published.withheld_sql(self.time.valid)
            parts += [f"SELECT *, {origin} FROM ({rows})" for rows in (refused, withheld) if rows]
        return f"SELECT {', '.join(_REJECT_COLUMNS)} FROM ({' UNION ALL BY NAME '.join(parts)})"

    def _conflicts(self) -> str:
        return _union_of_side_tables(self.types, "conflicts", CONFLICT_COLUMNS)

    def _reviews(self) -> str:
        parts = [empty_table_sql({**REVIEW_COLUMNS, "reason": TEXT})]
        for published in self.types.values():
            reviews = published.scan_pinned(published.model.side_table("reviews"))
            match_model = published.pinned_state(published.model.side_table("model"))
            if reviews and match_model:
                parts.append(
                    with_review_reason_sql(reviews, Match.model_validate(match_model.notes["match"]).link_above)
                )
        return " UNION ALL ".join(f"FROM ({rows})" for rows in parts)

    def _merges(self) -> str:
        """The log of merges and splits.

        A rollback takes a type's log back together with its objects. What the log held until then is still listed,
        with the time of the first rollback that removed it as `withdrawn_at`.
        """
        current = _union_of_side_tables(self.types, "merges", MERGE_COLUMNS)
        parts = [f"SELECT *, NULL::{INSTANT} AS withdrawn_at FROM ({current})"]
        for release in self.ledger.releases():
            if release.restores and release.after_entry < self.time.head.entry:
                types_before = published_types(self.engine, self.ledger, self.ledger.head(release.after_entry))
                before = _union_of_side_tables(types_before, "merges", MERGE_COLUMNS)
                parts.append(f"SELECT *, {literal(release.made_at)} FROM (FROM ({before}) EXCEPT FROM ({current}))")
        if len(parts) == 1:
            return parts[0]
        return f"SELECT * REPLACE (min(withdrawn_at) AS withdrawn_at) FROM ({' UNION ALL '.join(parts)}) GROUP BY ALL"

    def _decisions(self) -> str:
        """One row for each decision. The ledger stores an undo as a decision of its own, which is folded in here."""
        rows: dict[int, dict[str, Any]] = {}
        for decision in self.ledger.decisions():
            if decision.decided_at > self.time.known or decision.kind == ERASED:
                continue
            if decision.undoes is None:
                rows[decision.id] = vars(decision) | {"dataset": decided_table(decision)}
            elif decision.undoes in rows:
                rows[decision.undoes] |= {
                    "undone_by": decision.decided_by,
                    "undone_at": decision.decided_at,
                    "undo_reason": decision.reason,
                }
        return self._rows_sql(rows.values(), _DECISION_COLUMNS)

    def _erasures(self) -> str:
        known = (erasure for erasure in self.ledger.erasures() if erasure.erased_at <= self.time.known)
        return self._rows_sql(map(vars, known), _ERASURE_COLUMNS)

    def _outbox(self) -> str:
        return self._rows_sql((entry.to_row() for entry in read_outbox(self.ledger, self.time.known)), _OUTBOX_COLUMNS)

    def _rows_sql(self, rows: Iterable[Mapping[str, Any]], columns: Mapping[str, str]) -> str:
        """Hand rows from Python to the engine, by way of a temporary JSON file."""
        file = self.engine.temporary_folder() / "rows.json"
        file.write_text(json.dumps([{name: row.get(name) for name in columns} for row in rows], default=str))
        options = f"format = 'array', columns = {literal(columns)}, hive_partitioning = false"
        return f"FROM read_json({literal(file)}, {options})"


def _run_row(run: Run, entry: Entry) -> dict[str, Any]:
    match_model = entry.inputs.get(side_table("model", TableName.parse(entry.dataset).name))
    return {
        **vars(run),
        **vars(entry),
        "reason": entry.reason,
        "inputs": {table: pin._asdict() for table, pin in entry.inputs.items()},
        "match_model": match_model.version if match_model else None,
    }


def _union_of_side_tables(types: Mapping[str, PublishedType], name: str, columns: Mapping[str, str]) -> str:
    """Return the rows of one private table, such as "conflicts", of all the types that have it."""
    parts = [empty_table_sql(columns)]
    for published in types.values():
        if rows := published.scan_pinned(published.model.side_table(name)):
            parts.append(rows)
    return " UNION ALL ".join(f"FROM ({rows})" for rows in parts)
