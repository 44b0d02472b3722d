"""How a type changes over time without breaking those who use it.

Every change of a type's definition makes a new version, which `lock.py` records. Start there. If `breaking_changes.py`
finds that the change breaks something, the user has to write a migration.

`record_migration.py` applies migrations to rows, in both directions, and `migration_check.py` tries a new one on all
existing data first. Decisions are stored as they were made. `decision_migration.py` brings them into the current
version each time that they are used, and `decision_rollback.py` does so for a version that was rolled back.

`history.py` gives all statements about an object in one version, by way of `translation.py`.
"""
