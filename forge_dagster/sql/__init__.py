"""Everything that runs or analyses SQL, on DuckDB.

Running it: start at `engine.py`, the DuckDB connection that reads table states. `writer.py` stages new states as
Parquet files, and `changes.py` computes the differences between sets of rows.

Analysing users' SQL: start at `statement.py`. `tree.py` gives access to the syntax tree of DuckDB's own parser,
`determinism.py` checks that a query is repeatable, and `column_lineage/` finds where each column comes from.

`casts/` generates the SQL that converts text to typed values.
"""
