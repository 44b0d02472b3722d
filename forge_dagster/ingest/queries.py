"""The queries that make a source's current rows and its history from its raw rows.

Both rest on one rule. Among the rows with one key in the active deliveries, the winner is the row from the latest
delivery, and within that the greatest by `order_by` and then by line. If the winner meets `deleted_when`, the key has
no row. The history is the same rule applied to every instant, with the deliveries that were active then.

An argument named `raw` is the query for the raw rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from forge_dagster.core.datatypes import INSTANT
from forge_dagster.core.quoting import Sql, equal_on, ident, idents, literal
from forge_dagster.ingest.ordering import active_periods
from forge_dagster.ingest.readers.cells import LINE
from forge_dagster.ingest.spec import Source
from forge_dagster.sql.engine import values_sql
from forge_dagster.sql.lookalikes import discriminators
from forge_dagster.store.records import Delivery

#: The column with the number of a raw row's delivery.
DELIVERY = "_delivery"
#: The columns that a raw table has besides those of its files, and those that a history has besides its source's.
RAW_COLUMNS = {"_file": "VARCHAR", LINE: "BIGINT", "_arrived_at": INSTANT, DELIVERY: "INTEGER"}
HISTORY_COLUMNS = {"_from": INSTANT, "_to": INSTANT}

_PRECEDING_ROWS = "ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
#: The `_to` of a version that has not ended. It compares better than NULL, which it becomes in the result.
_FOREVER = "'infinity'::TIMESTAMPTZ"


def delivery_rows_sql(raw: str, deliveries: Sequence[Delivery]) -> str:
    """Return the query for the raw rows of some deliveries."""
    numbers = [delivery.number or 0 for delivery in deliveries] or [0]
    # The bounds let DuckDB skip the row groups of other deliveries.
    bounds = f"{DELIVERY} BETWEEN {min(numbers)} AND {max(numbers)}"
    return f"FROM ({raw}) WHERE {bounds} AND {DELIVERY} IN {literal(numbers)}"


@dataclass(frozen=True)
class SourceQueries:
    """Writes the queries of one source."""

    source: Source
    #: The SQL of its `deleted_when`.
    deleted: str | None
    #: The columns to select, with their types.
    columns: Mapping[str, str]

    def current_rows_sql(self, raw: str, active: Sequence[Delivery]) -> str:
        """Return the query for the rows that these deliveries add up to. They must be in the source's order.

        With a key:

            SELECT id, amount FROM (
                FROM raw JOIN ranks USING (_delivery)
                QUALIFY row_number() OVER (PARTITION BY id ORDER BY _forge_rank DESC, _line DESC) = 1
            ) WHERE (status = 'deleted') IS NOT TRUE
        """
        rows = delivery_rows_sql(raw, active)
        if self.source.key:
            numbers = literal([delivery.number for delivery in active])
            ranks = f"SELECT unnest({numbers}::INTEGER[]) AS {DELIVERY}, unnest(range({len(active)})) AS _forge_rank"
            wins = self._is_first(f"PARTITION BY {self._key} ORDER BY _forge_rank DESC, {self._order_in_delivery}")
            rows = f"FROM ({rows}) JOIN ({ranks}) USING ({DELIVERY}) QUALIFY {wins}"
        return f"SELECT {idents(self.columns)} FROM ({rows}) WHERE {self._is_not_deleted}"

    def history_sql(self, raw: str, deliveries: Sequence[Delivery]) -> str:
        """Return the query for every version of each key, with `_from` and `_to`.

        Each delivery's row for a key starts out with the period in which that delivery was active. Periods of one key
        are then cut until none overlap, and neighbours with equal values are merged:

            delivery  active      id  amount          id  amount  _from  _to
            1         from May    7   10              7   10      May    July
            2         from June   7   10        ->    7   12      July   NULL
            3         from July   7   12
        """
        periods = active_periods(self.source, deliveries)
        period_rows = values_sql(
            {DELIVERY: "INTEGER", "_forge_rank": "BIGINT", **HISTORY_COLUMNS},
            ([period.delivery.number, period.rank, period.start, period.end or Sql(_FOREVER)] for period in periods),
        )
        wins = self._is_first(f"PARTITION BY {self._key}, {DELIVERY} ORDER BY {self._order_in_delivery}")
        versions = f"FROM ({raw}) JOIN ({period_rows}) USING ({DELIVERY}) QUALIFY {wins}"
        # Only one snapshot is active at a time, so those never overlap.
        if self.source.mode == "append":
            versions = self._end_at_permanent_successor(versions)
            has_several_paths = len({period.delivery.path for period in periods}) > 1
            if has_several_paths and any(period.end for period in periods):
                versions = self._resolve_overlaps(versions)
        return self._merge_equal_neighbours(f"FROM ({versions}) WHERE {self._is_not_deleted}")

    def _end_at_permanent_successor(self, versions: str) -> str:
        """End each version when a later delivery that is still active brings its key. This settles most overlaps."""
        later_deliveries = f"PARTITION BY {self._key} ORDER BY _forge_rank DESC {_PRECEDING_ROWS}"
        end = f"least(_to, min(if(_to = {_FOREVER}, _from, NULL)) OVER ({later_deliveries}))"
        return f"FROM (SELECT * REPLACE ({end} AS _to) FROM ({versions})) WHERE _from < _to"

    def _resolve_overlaps(self, versions: str) -> str:
        """Settle the overlaps with later deliveries that were replaced in turn.

        A row that a later file hid comes back if that file is replaced by one without its key. So for each key with
        an overlap, time is split at every start and end, and each piece goes to the highest rank that covers it.
        """
        key = self._key
        earlier_versions = f"PARTITION BY {key} ORDER BY _from, _forge_rank {_PRECEDING_ROWS}"
        by_rank = f"PARTITION BY {idents(self.source.key, 'p')}, p._from ORDER BY m._forge_rank DESC"
        return f"""
            WITH marked AS (
                SELECT *, bool_or(_forge_overlaps) OVER (PARTITION BY {key}) AS _forge_contested
                FROM (
                    SELECT *, (max(_to) OVER ({earlier_versions}) > _from) IS TRUE AS _forge_overlaps FROM ({versions})
                )
            ), pieces AS (
                SELECT {key}, _from, lead(_from) OVER (PARTITION BY {key} ORDER BY _from) AS _to
                FROM (SELECT DISTINCT {key}, unnest([_from, _to]) AS _from FROM marked WHERE _forge_contested)
            )
            FROM marked WHERE NOT _forge_contested
            UNION ALL
            SELECT m.* REPLACE (p._from AS _from, p._to AS _to)
            FROM pieces p JOIN marked m ON {equal_on(self.source.key, "p", "m")}
                AND m._from <= p._from AND p._from < m._to
            QUALIFY {self._is_first(by_rank)}
        """

    def _merge_equal_neighbours(self, versions: str) -> str:
        """Make one version of a row that was delivered again unchanged.

        A version starts after a gap or where a value differs, and the running count of such starts numbers them.
        """
        names = idents(self.columns)
        in_time = f"(PARTITION BY {self._key} ORDER BY _from)"
        values = f"row({', '.join([names, *discriminators(self.columns)])})"
        follows_gap = f"lag(_to) OVER {in_time} IS DISTINCT FROM _from"
        differs = f"lag({values}) OVER {in_time} IS DISTINCT FROM {values}"
        starts = f"SELECT {names}, _from, _to, ({follows_gap} OR {differs})::INTEGER AS _forge_starts FROM ({versions})"
        numbered = f"SELECT *, sum(_forge_starts) OVER {in_time} AS _forge_version FROM ({starts})"
        bounds = f"min(_from) AS _from, nullif(max(_to), {_FOREVER}) AS _to"
        return f"SELECT {names}, {bounds} FROM ({numbered}) GROUP BY {names}, _forge_version"

    def _is_first(self, window: str) -> str:
        """Return the condition that a row is the first in its window."""
        if discriminators(self.columns):
            # DuckDB turns `row_number() = 1` into an aggregate that loses the sign of -0.0. It does not see this.
            return f"row_number() OVER ({window}) // 2 = 0"
        return f"row_number() OVER ({window}) = 1"

    @property
    def _key(self) -> str:
        return idents(self.source.key)

    @property
    def _order_in_delivery(self) -> str:
        return ", ".join(f"{ident(name)} DESC NULLS LAST" for name in (*self.source.order_by, LINE))

    @property
    def _is_not_deleted(self) -> str:
        return f"{self.deleted} IS NOT TRUE" if self.deleted else "true"
