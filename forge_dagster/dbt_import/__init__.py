"""`forge import dbt`: writes a FORGE project from the manifest of a compiled dbt project.

No Jinja is run. The SQL is what dbt compiled, with references, variables and the clock turned back into names. Whatever
that cannot undo is reported. Start with `importer`, which has FORGE check the result before anything is written.

    manifest      the parts of dbt's manifest.json that are read
    converter     goes through the nodes, and fills a `draft` of the files and the `report`
    names         what each node is called in FORGE
    queries       a node's SQL, helped by `templates` (what its Jinja did), `dialects` and `references`
    seeds, sources, snapshots, models, data_tests, unit_tests    one kind of node each
    stored_types  notes on what the types of stored tables may change
    comparison    compares the built tables with dbt's own
"""
