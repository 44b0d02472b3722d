"""Validates the documents under ontology/, and compiles them to models, steps and checks.

Start with `ontology_steps.py`, which calls the others in this order: `versions.py` for the history of each type,
`mappings.py`, `models.py` and `object_checks.py`. `consumers.py` comes last, for queries, actions and roles.

Mistakes are collected in the context's diagnostics, so that one run reports all of them. Whatever depends on an
invalid declaration raises `AlreadyReportedError`, and adds no error of its own.
"""
