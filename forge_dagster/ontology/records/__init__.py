"""The first step of a type: it maps the rows of datasets to the private table `records.Type`.

Start with `step.py`. For each mapping, `mapping_queries.py` converts and checks the rows. `reconciliation.py` then
decides what to store, given what was stored before.
"""
