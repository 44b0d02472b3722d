"""The workload: a year of orders that are deduplicated, joined, summed by day and ranked by customer."""

from pathlib import Path

import duckdb

#: In the order of building. A name in braces is an input.
QUERIES = {
    "valid_orders": """
        WITH newest AS (
            SELECT * FROM {orders} QUALIFY row_number() OVER (PARTITION BY id ORDER BY changed_at DESC) = 1
        )
        SELECT id, buyer, placed_at, CAST(placed_at AS DATE) AS placed_on, total, lower(trim(state)) AS state,
               changed_at
        FROM newest WHERE lower(trim(state)) <> 'void'""",
    "located_orders": """
        SELECT v.id, v.buyer, v.placed_at, v.placed_on, v.total, v.changed_at, b.area
        FROM {valid_orders} AS v LEFT JOIN {buyers} AS b ON b.id = v.buyer""",
    "area_days": """
        SELECT placed_on, area, sum(total) AS turnover, count(*) AS orders
        FROM {located_orders} GROUP BY placed_on, area""",
    "last_orders": """
        SELECT buyer, id, placed_at, total FROM {located_orders}
        QUALIFY row_number() OVER (PARTITION BY buyer ORDER BY placed_at DESC, id DESC) = 1""",
}
SOURCES = {"orders": "landing/orders/*.parquet", "buyers": "landing/buyers.parquet"}
#: Besides these, each buyer of a valid order must exist.
UNIQUE = {"valid_orders": "id", "last_orders": "buyer"}
NOT_NULL = {"valid_orders": "id", "area_days": "turnover"}


def deliver(folder: Path, orders: int) -> None:
    (folder / "landing/orders").mkdir(parents=True)
    buyers = orders // 20
    duckdb.sql(
        f"SELECT n AS id, 'Buyer ' || n AS name, 'Area ' || hash(n) % 8 AS area FROM range({buyers}) r(n)"
    ).write_parquet(str(folder / SOURCES["buyers"]))
    duckdb.sql(f"""
        SELECT n AS id, CAST(hash(n, 'buyer') % {buyers} AS BIGINT) AS buyer,
               TIMESTAMP '2024-01-01' + to_seconds(n * 86400 * 366 // {orders}) AS placed_at,
               CAST((1 + hash(n, 'total') % 50000) * 0.01 AS DECIMAL(12, 2)) AS total,
               CASE WHEN hash(n, 'state') % 100 < 2 THEN 'Void' ELSE 'Settled ' END AS state, placed_at AS changed_at
        FROM range({orders}) r(n)
    """).write_parquet(str(folder / "landing/orders/0.parquet"))


def deliver_change(folder: Path, share: float, number: int = 1) -> None:
    """Half of the rows are new orders, a fifth late ones, and the rest updates from all over the year."""
    year = f"read_parquet('{folder}/landing/orders/0.parquet')"
    [(orders,)] = duckdb.sql(f"SELECT count(*) FROM {year}").fetchall()
    duckdb.sql(f"""
        WITH drawn AS (
            SELECT *, hash(id, {number}, 'lot') % 100 AS lot, DATE '2025-01-01' + to_days({number}) AS today
            FROM {year} WHERE hash(id, {number}, 'drawn') % 1000000 < {share * 1_000_000}
        )
        SELECT
            if(lot < 70, id + {number * orders}, id) AS id,
            if(lot BETWEEN 70 AND 72, (buyer + 7) % {orders // 20}, buyer) AS buyer,
            CASE WHEN lot < 50 THEN today - to_seconds(id % 86400)
                 WHEN lot < 70 THEN today - to_days(id % 100)
                 WHEN lot BETWEEN 73 AND 77 THEN placed_at - INTERVAL 6 WEEK
                 ELSE placed_at END AS placed_at,
            CAST(if(lot > 80, total + 0.5, total) AS DECIMAL(12, 2)) AS total,
            if(lot BETWEEN 78 AND 80, 'void', state) AS state,
            today AS changed_at
        FROM drawn
    """).write_parquet(str(folder / f"landing/orders/{number}.parquet"))
