"""The ledger: the SQL database that records every build, and names the state of every table.

Start at `ledger.py`, which has all queries. `schema.py` defines the tables, `migrations.py` upgrades older ones, and
`branches.py` keeps data branches apart. `database.py` is the interface that `sqlite.py` and `postgres.py` implement.
"""
