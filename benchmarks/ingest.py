"""What taking in a clean CSV file costs, beside DuckDB's own copy of it to Parquet."""

import argparse
import shutil
import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
from measure import FORGE, Cost, print_table, run, write

#: About the bytes of a row.
ROW = 106
PROJECT = """name: ingest
sources:
  orders:
    path: orders.csv
    columns: {id: bigint, buyer: bigint, placed_at: timestamp, due: date, total: 'decimal(12,2)', weight: double}
"""
PLAIN = "import duckdb; duckdb.sql(\"COPY (FROM 'orders.csv') TO 'plain.parquet'\")"


def generate(folder: Path, gigabytes: float) -> None:
    """Each tenth note has a comma, and so stands in quotes."""
    duckdb.sql(f"""
        SELECT n AS id, hash(n, 'buyer') % 500000 AS buyer, TIMESTAMP '2024-01-01' + to_seconds(n) AS placed_at,
               DATE '2024-02-01' + (hash(n, 'due') % 365)::INT AS due,
               CAST((1 + hash(n, 'total') % 50000) * 0.01 AS DECIMAL(12, 2)) AS total,
               (hash(n, 'weight') % 9999) / 100 AS weight, ['Köln', 'Bonn', 'Gießen', 'Kiel'][1 + n % 4] AS town,
               md5(n::TEXT) || if(n % 10 = 0, ', urgent', ' as usual') AS note
        FROM range({int(gigabytes * 1e9 / ROW)}) r(n)
    """).write_csv(str(folder / "orders.csv"))


def measure(gigabytes: float) -> tuple[Cost, Cost]:
    with TemporaryDirectory() as temporary:
        folder = write(Path(temporary), {"forge.yaml": PROJECT})
        generate(folder, gigabytes)
        costs = []
        for _ in range(3):
            shutil.rmtree(folder / ".forge", ignore_errors=True)
            costs.append((run(folder, FORGE, "build"), run(folder, sys.executable, "-c", PLAIN)))
        run(folder, FORGE, "query", "FROM orders", "--output", "forge.parquet")
        totals = "SELECT count(*), sum(hash(id, buyer, placed_at, due, total::DOUBLE, weight, town, note))"
        if len({duckdb.sql(f"{totals} FROM '{folder}/{n}.parquet'").fetchall()[0] for n in ("forge", "plain")}) > 1:
            sys.exit("FORGE has other rows than plain DuckDB.")
    forge, plain = (Cost(*map(statistics.median, zip(*each, strict=True))) for each in zip(*costs, strict=True))
    return forge, plain


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gigabytes", type=float, nargs="+")
    results = ((size, *measure(size)) for size in parser.parse_args().gigabytes)
    rows = [
        [f"{size:g} GB", plain.cpu, forge.cpu / plain.cpu, plain.seconds, forge.seconds / plain.seconds, forge.memory]
        for size, forge, plain in results
    ]
    costs = ["DuckDB, CPU seconds", "FORGE, to that", "DuckDB, elapsed seconds", "FORGE, to that"]
    print_table(["File", *costs, "FORGE, GB resident"], rows)
