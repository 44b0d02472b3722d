"""Shows the ledger's tables in an Iceberg catalog, for other engines. Nothing here is imported until it is needed.

Start at `mirror.py`. `catalogs.py` chooses the catalog, `placement.py` decides where a snapshot's files lie,
`manifests.py` writes the snapshot with `avro.py`, and `commits.py` commits it. `fileio.py` is pyiceberg's access to the
warehouse.
"""
