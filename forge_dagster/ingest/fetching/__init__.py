"""Fetches a source's rows from a database or a function, and stores them as a delivery.

    database or function --Reader--> extract --new_rows--> Parquet in the raw zone, and a `Fetch` in the ledger

A fetch only stores. The next build finds the file through `landing/fetched.py` and loads it like any other, so nothing
but a fetch needs the database.

Start with `fetcher.py`, and then read:

- `database.py` and `cursor.py` for which rows of a table are asked for;
- `postgres.py` and `any_database.py` for how they are read;
- `function.py` and `dlt_resource.py` for sources that are Python code;
- `values.py` and `extract.py` for how rows get their types;
- `new_rows.py` for how rows that were fetched before are told from new ones.
"""
