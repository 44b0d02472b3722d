"""Decides which rows to store for some records, given their mapped rows and the rows that were stored before.

It always works on whole records, and one record's result never depends on another's. That is what makes incremental
and distributed builds give the same rows as a full one. In order:

1. A record belongs to one object. If its newest rows give several keys, all but one are refused.
2. A refused row does not erase what was known. The stored row that it would have replaced stays.
3. Where a refused row would have begun a new stretch of valid time, the row before it goes on.
4. Every row gets the record's newest key, and an end if that follows from the next row.
5. Every value gets its arrival. One that the record gave before keeps the arrival that it had.

An element that is refused of a set is only listed. Its row counts as accepted.

In the SQL, `a` is an accepted row, `r` a refused one, `n` a new one and `p` a previous one.
"""

from dataclasses import dataclass, field
from datetime import datetime

from forge_dagster.core.datatypes import INSTANT, TEXT, TIMES
from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.ontology.intervals import END, FUTURE, PAST, START, merge_intervals_sql
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.ontology.records.mapping_changes import MappingChanges
from forge_dagster.ontology.values.conversion import LEFT_OUT, limit_faults
from forge_dagster.sql.casts.dates import is_before_year_one
from forge_dagster.sql.engine import Engine

#: The columns of the table of refused values.
FAULT_COLUMNS = {
    "mapping": TEXT,
    "record": TEXT,
    "property": TEXT,
    "value": TEXT,
    "reason": TEXT,
    "valid_from": INSTANT,
}


@dataclass(frozen=True)
class RecordReconciler:
    """Reconciles the mapped rows of some records with their stored rows."""

    engine: Engine
    model: TypeModel
    #: The arrival of the values that are new.
    arrival: datetime
    #: The query for the stored rows of these records, in today's columns. None if nothing is stored.
    previous: str | None
    mapping_changes: MappingChanges = field(default_factory=MappingChanges)

    def reconcile(self, checked_rows: str) -> tuple[str, str]:
        """Return the queries for the rows to store and for the refused values.

        `checked_rows` comes from `MappingQueries.checked_rows_sql`, and has every row of each of its records.
        """
        rows = f"FROM {self.engine.materialize(checked_rows)}"
        if not self.model.is_link:
            rows = self._refuse_second_keys(rows)
        refused = f"FROM ({rows}) WHERE faults IS NOT NULL"
        accepted = f"SELECT {idents(self.model.mapped_columns)} FROM ({rows}) WHERE faults IS NULL"
        if self.engine.exists(refused):
            if self.previous:
                accepted = f"{accepted} UNION ALL {self._last_accepted_sql(accepted, refused)}"
            accepted = _extend_over_refused_sql(accepted, refused)
        to_store = self._with_arrivals_sql(self._with_keys_and_ends_sql(accepted))
        faults = f"SELECT mapping, record, valid_from, unnest(faults, recursive := true) FROM ({refused})"
        if self.model.has_sets:
            elements = f"unnest({LEFT_OUT}, recursive := true)"
            faults += f" UNION ALL SELECT mapping, record, valid_from, {elements} FROM ({rows})"
        return to_store, f"SELECT {idents(FAULT_COLUMNS)} FROM ({faults})"

    def _refuse_second_keys(self, rows: str) -> str:
        """Return the rows with a fault added wherever the newest rows of a record disagree about its key.

        The key that the record had before stays. If it is not among them, the least one does.
        """
        prop = self.model.key_properties[0]
        key, has_key = prop.value_column, self.model.has_value_sql(prop)
        keyed = f"SELECT record, {START} AS since, {key} AS key FROM ({rows}) WHERE faults IS NULL AND {has_key}"
        ambiguous = self.engine.materialize(f"SELECT record FROM ({keyed}) GROUP BY record HAVING min(key) <> max(key)")
        if not self.engine.exists(f"FROM {ambiguous}"):
            return rows
        newest = (
            f"FROM ({keyed}) SEMI JOIN {ambiguous} USING (record) QUALIFY since = max(since) OVER (PARTITION BY record)"
        )
        had_key = f"(record, key) IN (SELECT record, {key} FROM ({self.previous}))" if self.previous else "false"
        chosen = (
            f"SELECT record, since, arg_min(key, (NOT {had_key}, key)) AS key FROM ({newest}) GROUP BY record, since"
        )
        reason = "'another row of this record gives the key ' || c.key::TEXT"
        fault = f"[{{property: {literal(prop.name)}, value: {key}::TEXT, reason: {reason}}}]"
        has_second_key = f"faults IS NULL AND {START} = c.since AND {key} <> c.key AND {has_key}"
        return (
            f"SELECT r.* REPLACE (if({has_second_key}, {fault}, faults) AS faults) "
            f"FROM ({rows}) r LEFT JOIN ({chosen}) c USING (record)"
        )

    def _last_accepted_sql(self, accepted: str, refused: str) -> str:
        """Return the query for the stored rows that stay because the rows to replace them were refused.

        A stored row stays if a refused row has its start, or if the record has no accepted row at all. The refused row
        can still end it sooner, as happens when a history table closes one version to begin the next.
        """
        was_to_be_replaced = (
            f"EXISTS (FROM ({refused}) r WHERE r.record = p.record AND (r.record NOT IN (SELECT record FROM "
            f"({accepted})) OR NOT r.untimed AND r.valid_from IS NOT DISTINCT FROM p.valid_from))"
        )
        kept = (
            f"SELECT p.* FROM ({self._reusable_previous_sql()}) p "
            f"ANTI JOIN ({accepted}) a ON {_same_start_sql('p', 'a')} "
            f"WHERE {was_to_be_replaced} AND {self._is_still_valid_sql()}"
        )
        ends = f"SELECT record, valid_from, max({END}) AS ends FROM ({refused}) WHERE NOT untimed GROUP BY ALL"
        end = f"nullif(least(e.ends, p.valid_to), {FUTURE}) AS valid_to"
        selected = ", ".join(end if name == "valid_to" else f"p.{ident(name)}" for name in self.model.mapped_columns)
        return f"SELECT {selected} FROM ({kept}) p LEFT JOIN ({ends}) e ON {_same_start_sql('p', 'e')}"

    def _reusable_previous_sql(self) -> str:
        """Return the query for the stored rows, without the values and rows whose code has changed."""
        is_obsolete = self.mapping_changes.is_obsolete_sql
        cleared = ", ".join(
            f"if({is_obsolete(prop)}, NULL, {column}) AS {column}"
            for prop in self.model.stored_properties
            for column in prop.stated_columns
        )
        return f"SELECT * REPLACE ({cleared}) FROM ({self.previous}) WHERE NOT {is_obsolete(None)}"

    def _is_still_valid_sql(self) -> str:
        """Return the condition that the stored row `p` is within the limits that the type has today."""
        properties = self.model.stored_properties
        faults = [
            f"{self.model.has_value_sql(prop)} AND {fault.condition}"
            for prop in properties
            for fault in limit_faults(prop, prop.value_column)
        ]
        # An earlier release took the year 0000 for 1 BC. Such a value must not stand in for its refused row.
        times = ["valid_from", "valid_to", *(prop.value_column for prop in properties if prop.type in TIMES)]
        faults += [is_before_year_one(f"p.{column}") for column in times]
        return " AND ".join(f"({fault}) IS NOT TRUE" for fault in faults)

    def _with_keys_and_ends_sql(self, rows: str) -> str:
        """Return the distinct rows, each with its record's newest key, and ended by the next row where that applies."""
        replaced = []
        if open_ended := [name for name, mapping in self.model.mappings.items() if mapping.ends_with_next_row]:
            later = f"PARTITION BY record ORDER BY {START} GROUPS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING"
            next_start = f"first_value(valid_from) OVER ({later})"
            replaced.append(f"if(mapping IN {literal(open_ended)}, {next_start}, valid_to) AS valid_to")
        if not self.model.is_link:
            prop = self.model.key_properties[0]
            key = prop.value_column
            all_rows = f"PARTITION BY record ORDER BY {START} ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING"
            newest = f"last_value(if({self.model.has_value_sql(prop)}, {key}, NULL) IGNORE NULLS) OVER ({all_rows})"
            replaced.append(f"coalesce({newest}, {key}) AS {key}")
        replace = f"REPLACE ({', '.join(replaced)})" if replaced else ""
        return f"SELECT DISTINCT * {replace} FROM ({rows})"

    def _with_arrivals_sql(self, rows: str) -> str:
        """Return the rows with `arrived`, and with each value's own arrival where that is earlier."""
        now = literal(self.arrival)
        properties = self.model.stored_properties
        if self.previous is None:
            own_arrivals = ", ".join(f"NULL AS {prop.arrival_column}" for prop in properties)
            return f"SELECT *, {now} AS arrived, {own_arrivals} FROM ({rows})"

        table = self.engine.materialize(rows)
        old_arrivals = ", ".join(f"{self._old_arrival_sql(prop)} AS {prop.arrival_column}" for prop in properties)
        known = (
            f"SELECT n.rowid AS number, {old_arrivals} FROM {table} n "
            f"JOIN ({self.previous}) p ON n.record = p.record AND {_overlap_sql('<=')} GROUP BY n.rowid"
        )
        arrivals = []
        for prop in properties:
            has_value = " OR ".join(f"{column} IS NOT NULL" for column in prop.stated_columns)
            arrivals.append(f"if({has_value}, coalesce({prop.arrival_column}, {now}), NULL) AS {prop.arrival_column}")
        dated = f"SELECT n.*, {', '.join(arrivals)} FROM {table} n LEFT JOIN ({known}) ON number = n.rowid"
        latest = f"greatest({', '.join(prop.arrival_column for prop in properties)})"
        sparse = ", ".join(f"nullif({prop.arrival_column}, {latest}) AS {prop.arrival_column}" for prop in properties)
        return f"SELECT * REPLACE ({sparse}), {latest} AS arrived FROM ({dated})"

    def _old_arrival_sql(self, prop: PropertyDef) -> str:
        """Return an aggregate over the previous rows `p` for when the value in row `n` arrived, or NULL if it is new.

        A value that only changed code has made different is not new. Otherwise an edit of a mapping would make old
        data the latest.
        """
        same_value = " OR ".join(f"n.{column} = p.{column}" for column in prop.stated_columns)
        same_time = "n.valid_from IS NOT DISTINCT FROM p.valid_from AND n.valid_to IS NOT DISTINCT FROM p.valid_to"
        best_match_first = [
            f"({same_value}) AND {same_time}",
            f"({same_value}) AND {_overlap_sql('<')}",
            f"{self.mapping_changes.is_changed_sql(prop, 'p.')} AND {same_time}",
        ]
        arrival = f"coalesce(p.{prop.arrival_column}, p.arrived)"
        earliest = [f"min(if({match}, {arrival}, NULL))" for match in best_match_first]
        return f"coalesce({', '.join(earliest)})"


def _extend_over_refused_sql(accepted: str, refused: str) -> str:
    """Return the accepted rows, where one that ends as refused rows begin is valid for their time too."""
    gaps = (
        f"SELECT record, valid_from, {END} AS valid_to FROM ({refused}) r ANTI JOIN ({accepted}) a "
        f"ON {_same_start_sql('r', 'a')} WHERE NOT untimed AND valid_from IS NOT NULL"
    )
    return (
        f"SELECT a.* REPLACE (nullif(coalesce(g.valid_to, a.valid_to), {FUTURE}) AS valid_to) FROM ({accepted}) a "
        f"LEFT JOIN ({merge_intervals_sql(gaps, ['record'], 'valid_from', 'valid_to')}) g "
        "ON g.record = a.record AND g.valid_from = a.valid_to"
    )


def _same_start_sql(one: str, other: str) -> str:
    return f"{one}.record = {other}.record AND {one}.valid_from IS NOT DISTINCT FROM {other}.valid_from"


def _overlap_sql(operator: str) -> str:
    """Return the condition that the valid times of `n` and `p` overlap. With `<=` they may also just touch."""
    return (
        f"coalesce(n.valid_from, {PAST}) {operator} coalesce(p.valid_to, {FUTURE}) AND "
        f"coalesce(p.valid_from, {PAST}) {operator} coalesce(n.valid_to, {FUTURE})"
    )
