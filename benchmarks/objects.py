"""The CPU time of building objects from two sources, as a ratio to computing only the current ones in plain DuckDB."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
from measure import FORGE, median_cpu, print_table, run, write

PROJECT = {
    "forge.yaml": """
name: objects
sources:
  crm: {path: landing/crm/*.parquet, key: [id]}
  erp: {path: landing/erp/*.parquet, key: [id, changed_at]}
""",
    "ontology/customer.yaml": """
object: Customer
key: number
properties:
  number: {type: text}
  name: {type: text, required: true, resolve: {leading: [erp, crm]}}
  email: {type: text, pattern: '.+@.+'}
  town: {type: text}
  segment: {type: enum, values: [retail, trade]}
  weight: {type: number, unit: kg, min: 0, resolve: quality}
  credit: {type: number, scale: 2, resolve: {leading: [erp]}}
  visits: {type: integer}
  since: {type: date}
  active: {type: boolean}
---
mapping: crm
object: Customer
reads: crm
key: [id]
quality: 0.5
properties:
  {number: number, name: name, email: email, town: town, segment: segment, weight: weight, credit: credit,
   visits: visits, since: since, active: active}
---
mapping: erp
object: Customer
reads: erp
key: [id]
valid_from: changed_at
quality: 0.9
properties:
  {number: number, name: name, email: email, town: town, segment: segment, weight: {column: weight, unit: lb},
   credit: credit, visits: visits, since: since, active: active}
""",
}
#: The same rules by hand: the CRM is undated, so it is the latest wherever no rule prefers the ERP.
QUERY = """
    WITH rows AS (
        SELECT *, 0 AS erp FROM 'landing/crm/*.parquet'
        QUALIFY row_number() OVER (PARTITION BY id ORDER BY changed_at DESC) = 1
        UNION ALL
        SELECT * REPLACE (weight * 45359237 / 100000000 AS weight), 1 FROM 'landing/erp/*.parquet'
        QUALIFY row_number() OVER (PARTITION BY id ORDER BY changed_at DESC) = 1
    )
    SELECT number, arg_max(name, erp) AS name, arg_min(email, erp) AS email, arg_min(town, erp) AS town,
           arg_min(segment, erp) AS segment, arg_max(weight, erp) AS weight, arg_max(credit, erp) AS credit,
           arg_min(visits, erp) AS visits, arg_min(since, erp) AS since, arg_min(active, erp) AS active
    FROM rows GROUP BY number
"""
PLAIN = (sys.executable, "-c", f"import duckdb; duckdb.sql({QUERY!r}).write_parquet('plain.parquet')")


def deliver(folder: Path, size: int, delivery: int) -> None:
    """The first delivery has every record. A later one changes 0.7% of them, scattered, and adds 0.3%."""
    ids = f"FROM range({size}) t(i)"
    if delivery:
        ids += f" WHERE hash(i, {delivery}) % 1000 < 7 UNION ALL FROM range({size}, {size + size * 3 // 1000})"
    with duckdb.connect() as database:
        for seed, source in enumerate(("crm", "erp")):
            (folder / "landing" / source).mkdir(parents=True, exist_ok=True)
            h = [f"hash(i, {seed}, {delivery}, {n})" for n in range(10)]
            database.execute(f"""
                COPY (SELECT i + {seed * size * 2} AS id, 'C' || i AS number, 'Name ' || {h[0]} % 1000000 AS name,
                             if({h[1]} % 10 = 0, NULL, 'u' || {h[1]} % 100000000 || '@example.org') AS email,
                             'Town ' || {h[2]} % 5000 AS town, if({h[3]} % 3 = 0, 'trade', 'retail') AS segment,
                             if({h[4]} % 10 = 0, NULL, {h[4]} % 30000 / 100) AS weight,
                             ({h[5]} % 1000000 / 100)::DECIMAL(12, 2) AS credit, ({h[6]} % 500)::BIGINT AS visits,
                             DATE '2015-01-01' + ({h[7]} % 3000)::INTEGER AS since, {h[8]} % 5 > 0 AS active,
                             TIMESTAMPTZ '{2024 + delivery}-01-01' + to_seconds({h[9]} % 30000000) AS changed_at
                      FROM ({ids})) TO '{folder}/landing/{source}/{delivery}.parquet'""")


def compare(folder: Path) -> None:
    """A fast build counts only if it gives plain DuckDB's rows."""
    run(folder, FORGE, "query", "FROM objects.Customer", "--output", "found.parquet")
    found, expected = (f"FROM '{folder}/{name}.parquet'" for name in ("found", "plain"))
    if duckdb.sql(
        f"FROM (({found} EXCEPT ALL {expected}) UNION ALL ({expected} EXCEPT ALL {found})) LIMIT 1"
    ).fetchall():
        sys.exit("FORGE has other objects than plain DuckDB.")


def measure(size: int) -> list[float]:
    with TemporaryDirectory() as temporary:
        folder = write(Path(temporary), PROJECT)
        deliver(folder, size, 0)
        first = run(folder, FORGE, "build")
        deliver(folder, size, 1)
        changed, plain = run(folder, FORGE, "build").cpu, median_cpu(folder, *PLAIN)
        compare(folder)
    print(f"{size:,}: plain {plain:.1f}, first {first.cpu:.1f}, 1% {changed:.1f} CPU seconds; {first.memory:.1f} GB")
    return [first.cpu, first.cpu / plain, changed / first.cpu]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=int, nargs="+", help="In each source.")
    results = {size: measure(size) for size in parser.parse_args().records}
    smallest = results[min(results)][0]
    rows = ([f"{size:,}", *ratios, first / smallest] for size, (first, *ratios) in results.items())
    print_table(["Records in each source", "First build, to plain", "1% changed, to first", "First, to smallest"], rows)
