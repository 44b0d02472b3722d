"""The queries for a source's current rows and for its history, over its raw rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from forge_dagster.core.datatypes import INSTANT
from forge_dagster.core.quoting import Sql, ident, idents, literal, same
from forge_dagster.ingest.ordering import active_periods
from forge_dagster.ingest.readers.cells import LINE
from forge_dagster.ingest.spec import Source
from forge_dagster.sql.engine import values_sql
from forge_dagster.sql.lookalikes import discriminators
from forge_dagster.store.records import Delivery

DELIVERY = "_delivery"
RAW_COLUMNS = {"_file": "VARCHAR", LINE: "BIGINT", "_arrived_at": INSTANT, DELIVERY: "INTEGER"}
HISTORY_COLUMNS = {"_from": INSTANT, "_to": INSTANT}
#: In a raw state's notes: an id that changes whenever the kept files are read again, which may change old rows.
READ_ID = "reading"
_BEFORE = "ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
_OPEN = "'infinity'::TIMESTAMPTZ"


def delivery_rows_sql(raw: str, deliveries: Sequence[Delivery]) -> str:
    """The bounds let DuckDB skip the row groups of other deliveries."""
    numbers = [delivery.number or 0 for delivery in deliveries] or [0]
    return (
        f"FROM ({raw}) WHERE {DELIVERY} BETWEEN {min(numbers)} AND {max(numbers)} AND {DELIVERY} IN {literal(numbers)}"
    )


@dataclass(frozen=True)
class SourceQueries:
    """`deleted` is the SQL of `deleted_when`, and `columns` are the source's own."""

    source: Source
    deleted: str | None
    columns: Mapping[str, str]

    @property
    def _kept(self) -> str:
        return f"{self.deleted} IS NOT TRUE" if self.deleted else "true"

    def _first(self, partition: str, order: str = "") -> str:
        within = ", ".join(f"{ident(name)} DESC NULLS LAST" for name in (*self.source.order_by, LINE))
        return self._is_first(f"PARTITION BY {partition} ORDER BY {order}{within}")

    def _is_first(self, window: str) -> str:
        """DuckDB turns `row_number() = 1` into an aggregate that loses the sign of -0.0, so floats go another way."""
        return f"row_number() OVER ({window}) {'// 2 = 0' if discriminators(self.columns) else '= 1'}"

    def current_rows_sql(self, raw: str, counting: Sequence[Delivery]) -> str:
        rows = delivery_rows_sql(raw, counting)
        if self.source.key:
            numbers = literal([delivery.number for delivery in counting])
            ranks = f"SELECT unnest({numbers}::INTEGER[]) AS {DELIVERY}, unnest(range({len(counting)})) AS _forge_rank"
            latest = self._first(idents(self.source.key), "_forge_rank DESC, ")
            rows = f"FROM ({rows}) JOIN ({ranks}) USING ({DELIVERY}) QUALIFY {latest}"
        return f"SELECT {idents(self.columns)} FROM ({rows}) WHERE {self._kept}"

    def history_sql(self, raw: str, deliveries: Sequence[Delivery]) -> str:
        """At each instant a key has the row that `current` would give from the deliveries dated up to then."""
        key, found = idents(self.source.key), active_periods(self.source, deliveries)
        columns = {DELIVERY: "INTEGER", "_forge_rank": "BIGINT", **HISTORY_COLUMNS}
        dated = values_sql(columns, ([s.delivery.number, s.rank, s.start, s.end or Sql(_OPEN)] for s in found))
        versions = f"FROM ({raw}) JOIN ({dated}) USING ({DELIVERY}) QUALIFY {self._first(f'{key}, {DELIVERY}')}"
        if self.source.mode == "append":
            versions = self._cut_by_lasting_rows(versions)
            if any(span.end for span in found) and len({span.delivery.path for span in found}) > 1:
                versions = self._cut_by_replaced_rows(versions)
        return self._joined(f"FROM ({versions}) WHERE {self._kept}")

    def _cut_by_lasting_rows(self, versions: str) -> str:
        """A row ends for good when a later delivery that is never replaced brings its key."""
        later = f"PARTITION BY {idents(self.source.key)} ORDER BY _forge_rank DESC {_BEFORE}"
        end = f"least(_to, min(if(_to = {_OPEN}, _from, NULL)) OVER ({later}))"
        return f"FROM (SELECT * REPLACE ({end} AS _to) FROM ({versions})) WHERE _from < _to"

    def _cut_by_replaced_rows(self, versions: str) -> str:
        """A row that a later file hid comes back if that file is replaced by one without its key."""
        key = idents(self.source.key)
        earlier = f"PARTITION BY {key} ORDER BY _from, _forge_rank {_BEFORE}"
        latest = f"PARTITION BY {idents(self.source.key, 'p')}, p._from ORDER BY m._forge_rank DESC"
        return f"""
            WITH marked AS (
                SELECT *, bool_or(_forge_overlaps) OVER (PARTITION BY {key}) AS _forge_contested
                FROM (SELECT *, (max(_to) OVER ({earlier}) > _from) IS TRUE AS _forge_overlaps FROM ({versions}))
            ), pieces AS (
                SELECT {key}, _from, lead(_from) OVER (PARTITION BY {key} ORDER BY _from) AS _to
                FROM (SELECT DISTINCT {key}, unnest([_from, _to]) AS _from FROM marked WHERE _forge_contested)
            )
            FROM marked WHERE NOT _forge_contested
            UNION ALL
            SELECT m.* REPLACE (p._from AS _from, p._to AS _to)
            FROM pieces p JOIN marked m ON {same(self.source.key, "p", "m")} AND m._from <= p._from AND p._from < m._to
            QUALIFY {self._is_first(latest)}
        """

    def _joined(self, versions: str) -> str:
        """A row that is delivered again unchanged stays one version."""
        names, window = idents(self.columns), f"(PARTITION BY {idents(self.source.key)} ORDER BY _from)"
        values = f"row({', '.join([names, *discriminators(self.columns)])})"
        differs = f"lag({values}) OVER {window} IS DISTINCT FROM {values}"
        starts = f"lag(_to) OVER {window} IS DISTINCT FROM _from OR {differs}"
        marked = f"SELECT {names}, _from, _to, ({starts})::INTEGER AS _forge_starts FROM ({versions})"
        numbered = f"SELECT *, sum(_forge_starts) OVER {window} AS _forge_version FROM ({marked})"
        bounds = f"min(_from) AS _from, nullif(max(_to), {_OPEN}) AS _to"
        return f"SELECT {names}, {bounds} FROM ({numbered}) GROUP BY {names}, _forge_version"
