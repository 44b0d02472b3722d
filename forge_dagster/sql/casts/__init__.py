"""SQL that converts a value to another type exactly, or else gives NULL.

DuckDB's own casts round, truncate and guess: `'2.7'::BIGINT` is 3. These never change a value, and they understand
numbers and dates as people write them. Start with `values.py`, which uses `numbers.py`, `dates.py` and
`nested.py`. `amounts.py` takes currencies and brackets off a number first.
"""
