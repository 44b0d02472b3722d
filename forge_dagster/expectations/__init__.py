"""Expectations: conditions on a dataset's rows, which are checked before the dataset is published.

Start with `kinds`. It has each kind that users can write under `expect`, and is the place to add a new one.

- `kinds`: the YAML of each kind, and the function that compiles it with the help of a `builder.CheckBuilder`.
- `compile`: compiles all expectations of one dataset.
- `base` and `checks`: what a compiled expectation is, and those that are checked by a SQL query.
- `gx`: those that Great Expectations checks.
- `evaluate`: runs them on a table, and reuses earlier results where it can.
- `fingerprint`: tells whether a stored result is still valid.
"""
