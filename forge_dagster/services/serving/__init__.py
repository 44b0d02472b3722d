"""What a server keeps between requests, so that the same services answer in milliseconds.

A command opens DuckDB, compiles the project and reads the ledger for one call. A server does each once, and again only
when it has changed. It also shows actions at once: its sessions are *live*.

Start with `server.py`, which gives each request a `Workspace` that is pinned to one position of the ledger.

- `engines.py`: one DuckDB database, whose connections the requests borrow.
- `resident.py`: copies of the objects and their records in memory, with indexes.
- `overlays.py`: the objects that actions have changed since the last build.
"""
