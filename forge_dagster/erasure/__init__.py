"""Removes rows and records from everything that the store holds, on all branches and in all earlier states.

`services/erasure/` finds out what to remove, as `Targets`. Start here with `run.py`, which then works in three stages:

1. It records the erasure with keyed hashes of the targets. From then on, any writer can take the work up again.
2. It writes clean copies of all files that hold any of it, and one transaction makes the ledger name those instead.
   States keep their ids and content versions, so whatever pins them stays valid, and nothing becomes stale.
3. It deletes every file that the ledger no longer names (`sweep.py`).

Sources and records are cleaned by their keys (`states.py`, `changed_records.py`, `type_tables.py`). Nothing tells which
rows of a transform came from a person, so its query is run again on the cleaned inputs of each state (`replay.py`).
`table_files.py` rewrites the tables' files, `raw_zone.py` the kept deliveries, and `ledger_texts.py` the decisions,
errors and samples.
"""
