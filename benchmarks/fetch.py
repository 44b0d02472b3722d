"""What fetching a table from PostgreSQL costs, beside plain readers that copy it to Parquet.

It starts a server of its own, from the PATH or from the folder that FORGE_TEST_SERVERS names.
"""

import argparse
import os
import runpy
import shutil
import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
from measure import FORGE, Cost, print_table, run, write

PROJECT = """name: fetch
sources:
  orders:
    database: {url_env: ERP_URL, table: orders, cursor: updated_at, lookback: 10m}
    key: [id]
"""
TABLE = """
    DROP TABLE IF EXISTS orders;
    CREATE TABLE orders AS
    SELECT n::bigint AS id, abs(hashint4(n)) % 500000 AS buyer,
           (abs(hashint4(-n)) % 50000 / 100.0)::numeric(12, 2) AS total,
           (ARRAY['open', 'paid', 'shipped'])[1 + n % 3] AS status, md5(n::text) AS note,
           date '2024-01-01' + n % 365 AS due, timestamptz '2024-01-01' + n * interval '1 second' AS updated_at
    FROM generate_series(1, {rows}) n;
    CREATE INDEX ON orders (updated_at)
"""
#: Each gives `batches`, an Arrow stream.
READERS = {
    "ADBC": "import adbc_driver_postgresql.dbapi as adbc\n"
    "cursor = adbc.connect(url).cursor(); cursor.execute(query); batches = cursor.fetch_record_batch()",
    "ConnectorX": "import connectorx; batches = connectorx.read_sql(url, query, return_type='arrow_stream')",
}
PLAIN = """
import os, pyarrow.parquet
url, query = os.environ['ERP_URL'], 'SELECT * FROM orders'
{reader}
with pyarrow.parquet.ParquetWriter('plain.parquet', batches.schema) as writer:
    for batch in batches:
        writer.write_batch(batch)
"""


def measure(server: Any, rows: int) -> None:
    server.run(TABLE.format(rows=rows))
    server.run("VACUUM ANALYZE orders")
    costs: dict[str, list[Cost]] = {}
    with TemporaryDirectory() as temporary:
        folder = write(Path(temporary), {"forge.yaml": PROJECT})
        commands: dict[str, list[str | Path]] = {
            **{name: [sys.executable, "-c", PLAIN.format(reader=reader)] for name, reader in READERS.items()},
            "forge fetch": [FORGE, "fetch"],
            "Then forge build": [FORGE, "build"],
            "Then a fetch that finds nothing new": [FORGE, "fetch"],
        }
        for _ in range(3):
            shutil.rmtree(folder / ".forge", ignore_errors=True)
            for name, command in commands.items():
                costs.setdefault(name, []).append(run(folder, *command))
        totals = "SELECT count(*), sum(total), max(note) FROM"
        run(folder, FORGE, "query", f"{totals} orders", "--output", "forge.parquet")
        if duckdb.read_parquet(str(folder / "forge.parquet")).fetchall() != server.run(f"{totals} orders"):
            sys.exit("FORGE has other rows than PostgreSQL.")
    medians = {name: Cost(*map(statistics.median, zip(*each, strict=True))) for name, each in costs.items()}
    fastest = min(medians[name].seconds for name in READERS)
    print(f"{rows:,} rows. The fastest plain reader took {fastest:.1f} seconds.\n")
    table = ([name, cost.seconds / fastest, cost.memory] for name, cost in medians.items())
    print_table(["", "Elapsed time, to that", "GB resident"], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="+")
    sizes = parser.parse_args().rows
    with runpy.run_path(str(Path(__file__).parents[1] / "tests/support/servers.py"))["Postgres"]() as postgres:
        os.environ["ERP_URL"] = postgres.url().replace("forge@", f"forge:{postgres.secret}@")
        for size in sizes:
            measure(postgres, size)
