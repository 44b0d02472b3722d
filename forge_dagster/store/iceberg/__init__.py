"""Shows the ledger's tables in an Iceberg catalog, for other engines. Nothing here is imported until it is needed.

Start at `mirror.py`. `placement.py` decides where a snapshot's files lie, `manifests.py` writes the snapshot, and
`metadata.py` describes the table that it is added to. `catalogs.py` chooses between `sql_catalog.py` and
`rest_catalog.py`, which commit it. `addresses.py` then shows it to readers that use no catalog.

Importing pyiceberg takes as long as twenty small steps. So a build uses it only to talk to a REST catalog, and
otherwise writes the files of Iceberg's specification with fastavro and Pydantic. Readers get its client.
"""
