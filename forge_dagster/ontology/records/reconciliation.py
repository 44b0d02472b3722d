"""From the mapped rows of some records, and their rows of before, to the rows that are stored."""

from dataclasses import dataclass, field
from datetime import datetime

from forge_dagster.core.datatypes import INSTANT, TEXT, TIMES
from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.ontology.intervals import END, FUTURE, PAST, START, merge_intervals_sql
from forge_dagster.ontology.model import TypeModel, is_arrival_column
from forge_dagster.ontology.records.mapping_changes import MappingChanges
from forge_dagster.ontology.values.conversion import limit_faults
from forge_dagster.sql.casts.dates import is_before_year_one
from forge_dagster.sql.engine import Engine

#: Of the refused rows, and of the records of withheld objects.
FAULT_COLUMNS = {**dict.fromkeys(("mapping", "record", "property", "value", "reason"), TEXT), "valid_from": INSTANT}
_SAME_START = "{0}.record = {1}.record AND {0}.valid_from IS NOT DISTINCT FROM {1}.valid_from"


@dataclass(frozen=True)
class RecordReconciler:
    """`before` is a query for the stored rows of the records at hand, in today's columns."""

    engine: Engine
    model: TypeModel
    arrival: datetime
    before: str | None
    revision: MappingChanges = field(default_factory=MappingChanges)

    def reconcile(self, judged: str) -> tuple[str, str]:
        """The queries for the rows to store, and for the faults. `judged` holds every row of each of its records."""
        engine = self.engine
        rows = f"FROM {engine.materialize(judged)}"
        rows = rows if self.model.is_link else self._refuse_second_keys(rows)
        refused = f"FROM ({rows}) WHERE faults IS NOT NULL"
        accepted = f"SELECT {idents(self._given)} FROM ({rows}) WHERE faults IS NULL"
        if engine.exists(refused):
            if self.before:
                accepted = f"{accepted} UNION ALL {self._kept(accepted, refused)}"
            accepted = self._bridging(accepted, refused)
        faults = f"SELECT mapping, record, valid_from, unnest(faults, recursive := true) FROM ({refused})"
        return self._with_arrivals(self._per_record(accepted)), f"SELECT {idents(FAULT_COLUMNS)} FROM ({faults})"

    @property
    def _given(self) -> list[str]:
        return [name for name in self.model.record_columns if not is_arrival_column(name)]

    @property
    def _key(self) -> tuple[str, str]:
        """The key's column, and the condition that the mapping gave it."""
        key = self.model.key_properties[0]
        return key.value_column, self.model.has_value_sql(key)

    def _refuse_second_keys(self, rows: str) -> str:
        """A record is of one object. Where its newest rows give several keys, the one that it had stays."""
        key, is_given = self._key
        keyed = f"SELECT record, {START} AS since, {key} AS key FROM ({rows}) WHERE faults IS NULL AND {is_given}"
        torn = self.engine.materialize(f"SELECT record FROM ({keyed}) GROUP BY record HAVING min(key) <> max(key)")
        if not self.engine.exists(f"FROM {torn}"):
            return rows
        newest = f"FROM ({keyed}) SEMI JOIN {torn} USING (record) QUALIFY since = max(since) OVER (PARTITION BY record)"
        had = f"(record, key) IN (SELECT record, {key} FROM ({self.before}))" if self.before else "false"
        chosen = f"SELECT record, since, arg_min(key, (NOT {had}, key)) AS key FROM ({newest}) GROUP BY record, since"
        reason = "'another row of this record gives the key ' || c.key::TEXT"
        fault = f"[{{property: {literal(self.model.keys[0])}, value: {key}::TEXT, reason: {reason}}}]"
        second = f"faults IS NULL AND {START} = c.since AND {key} <> c.key AND {is_given}"
        return (
            f"SELECT r.* REPLACE (if({second}, {fault}, faults) AS faults) "
            f"FROM ({rows}) r LEFT JOIN ({chosen}) c USING (record)"
        )

    def _kept(self, accepted: str, refused: str) -> str:
        """The stored rows that a refused one was to replace, if they still meet the type.

        It can end them sooner, as a history does with each version. What changed code made of them is dropped.
        """
        remade = ", ".join(
            f"if({self.revision.is_obsolete_sql(prop)}, NULL, {column}) AS {column}"
            for prop in self.model.stored_properties
            for column in prop.stated_columns
        )
        stored = f"SELECT * REPLACE ({remade}) FROM ({self.before}) WHERE NOT {self.revision.is_obsolete_sql(None)}"
        replaced = (
            f"EXISTS (FROM ({refused}) r WHERE r.record = p.record AND (r.record NOT IN (SELECT record FROM "
            f"({accepted})) OR NOT r.untimed AND r.valid_from IS NOT DISTINCT FROM p.valid_from))"
        )
        faults = [
            f"{self.model.has_value_sql(prop)} AND {fault}"
            for prop in self.model.stored_properties
            for fault, _ in limit_faults(prop, prop.value_column)
        ]
        # An earlier release took the year 0000 for 1 BC. Such a value must not stand in for its refused row.
        times = [
            "valid_from",
            "valid_to",
            *(prop.value_column for prop in self.model.stored_properties if prop.type in TIMES),
        ]
        faults += [is_before_year_one(f"p.{column}") for column in times]
        sound = " AND ".join(f"({fault}) IS NOT TRUE" for fault in faults) or "true"
        kept = f"FROM ({stored}) p ANTI JOIN ({accepted}) a ON {_SAME_START.format('p', 'a')}"
        ends = f"SELECT record, valid_from, max({END}) AS ends FROM ({refused}) WHERE NOT untimed GROUP BY ALL"
        end = f"nullif(least(e.ends, p.valid_to), {FUTURE}) AS valid_to"
        picks = ", ".join(end if name == "valid_to" else f"p.{ident(name)}" for name in self._given)
        return (
            f"SELECT {picks} FROM (SELECT p.* {kept} WHERE {replaced} AND {sound}) p "
            f"LEFT JOIN ({ends}) e ON {_SAME_START.format('p', 'e')}"
        )

    @staticmethod
    def _bridging(accepted: str, refused: str) -> str:
        """A row that ends where refused ones begin holds for their time too."""
        gaps = (
            f"SELECT record, valid_from, {END} AS valid_to FROM ({refused}) r ANTI JOIN ({accepted}) a "
            f"ON {_SAME_START.format('r', 'a')} WHERE NOT untimed AND valid_from IS NOT NULL"
        )
        return (
            f"SELECT a.* REPLACE (nullif(coalesce(g.valid_to, a.valid_to), {FUTURE}) AS valid_to) FROM ({accepted}) a "
            f"LEFT JOIN ({merge_intervals_sql(gaps, ['record'], 'valid_from', 'valid_to')}) g "
            "ON g.record = a.record AND g.valid_from = a.valid_to"
        )

    def _per_record(self, rows: str) -> str:
        """Each row with its record's newest key, and with the end that the next row gives it."""
        replaced = []
        if open_ended := [name for name, origin in self.model.mappings.items() if origin.ends_with_next_row]:
            later = f"PARTITION BY record ORDER BY {START} GROUPS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING"
            following = f"first_value(valid_from) OVER ({later})"
            replaced.append(f"if(mapping IN {literal(open_ended)}, {following}, valid_to) AS valid_to")
        if not self.model.is_link:
            key, is_given = self._key
            whole = "ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING"
            newest = f"last_value(if({is_given}, {key}, NULL) IGNORE NULLS)"
            replaced.append(f"coalesce({newest} OVER (PARTITION BY record ORDER BY {START} {whole}), {key}) AS {key}")
        return f"SELECT DISTINCT * {'REPLACE (' + ', '.join(replaced) + ')' if replaced else ''} FROM ({rows})"

    def _with_arrivals(self, rows: str) -> str:
        """A value that the record gave before, for some of the same time, arrived when it did then.

        So did one that only changed code has made. Old data must not become the latest by an edit.
        """
        now, slots = literal(self.arrival), self.model.stored_properties
        if self.before is None:
            return f"SELECT *, {now} AS arrived{''.join(f', NULL AS {s.arrival_column}' for s in slots)} FROM ({rows})"
        rows = self.engine.materialize(rows)
        exactly = "n.valid_from IS NOT DISTINCT FROM p.valid_from AND n.valid_to IS NOT DISTINCT FROM p.valid_to"
        meets = " AND ".join(
            f"coalesce({one}.valid_from, {PAST}) <= coalesce({other}.valid_to, {FUTURE})" for one, other in ("np", "pn")
        )
        overlaps = meets.replace("<=", "<")
        earlier, arrivals = [], []
        for prop in slots:
            then = f"coalesce(p.{prop.arrival_column}, p.arrived)"
            equal = " OR ".join(f"n.{column} = p.{column}" for column in prop.stated_columns)
            first = ", ".join(f"min(if(({equal}) AND {when}, {then}, NULL))" for when in (exactly, overlaps))
            remade = f"min(if({self.revision.is_changed_sql(prop, 'p.')} AND {exactly}, {then}, NULL))"
            earlier.append(f"coalesce({first}, {remade}) AS {prop.arrival_column}")
            filled = " OR ".join(f"{column} IS NOT NULL" for column in prop.stated_columns)
            arrivals.append(f"if({filled}, coalesce({prop.arrival_column}, {now}), NULL) AS {prop.arrival_column}")
        known = (
            f"SELECT n.rowid AS number, {', '.join(earlier)} FROM {rows} n "
            f"JOIN ({self.before}) p ON n.record = p.record AND {meets} GROUP BY n.rowid"
        )
        dated = f"SELECT n.*, {', '.join(arrivals)} FROM {rows} n LEFT JOIN ({known}) ON number = n.rowid"
        latest = f"greatest({', '.join(prop.arrival_column for prop in slots)})"
        sparse = ", ".join(f"nullif({prop.arrival_column}, {latest}) AS {prop.arrival_column}" for prop in slots)
        return f"SELECT * REPLACE ({sparse}), {latest} AS arrived FROM ({dated})"
