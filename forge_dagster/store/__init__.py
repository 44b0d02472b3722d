"""Where FORGE keeps its data: the ledger, the warehouse and the Iceberg catalog.

Start at `store.py`. A `Store` ties the three parts together, and `Store.commit` is how a build publishes.

- `ledger/` is the SQL database that names the state of every table. `records.py` has its rows as Python values.
- `warehouse/` holds the files, in a folder or on S3.
- `iceberg/` mirrors the ledger into an Iceberg catalog, so that other engines can read the same files.

`backup.py`, `move.py`, `integrity.py` and `history.py` look after a store as a whole.
"""
