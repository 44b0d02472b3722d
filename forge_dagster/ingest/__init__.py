"""Brings files into tables: sources, with their raw zone and history, and lookup tables.

    landing file --RawStep--> archived bytes and raw.NAME --SourceStep--> NAME and history.NAME

Each new content under a path is a *delivery*. `RawStep` archives its bytes and appends its rows to the raw table,
which never loses any. `SourceStep` then works out which deliveries are *active*, and the source's rows from those.
So a replaced or withdrawn delivery can always count again.

Start with `compiler.py`, which turns a `Source` from `spec.py` into these two steps, and then read:

- `raw_step.py` and `delivery_loader.py` for how a file is accepted or refused;
- `source_step.py`, `ordering.py` and `queries.py` for how deliveries add up to rows;
- `landing/` for where files come from, and `readers/` for how their bytes become rows;
- `fetching/` for how the rows of a database or a function become such a file;
- `shortcuts.py` for how many small CSV files, or a large one, are loaded faster;
- `splicing/` for how a Parquet file gets into the raw table without being encoded again.
"""
