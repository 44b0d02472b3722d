"""Object types and links: how rows of datasets become records, and how records become objects at any point in time.

A type is built in two steps:

    rows of datasets --RecordStep--> records.Customer --ObjectStep--> objects.Customer

1. Each mapping converts and checks the rows of one dataset. All rows with one key are a *record*, such as `crm:17`.
2. Records with the same key, or ones that matching has merged, are one *object*. For each property, a rule picks one
   value among those that are valid now.

A many-to-many link is built in the same way, with its two ends as its key. "Type" in this package means either.

Start with `model.py`, the compiled type that everything else works from. Then read `records/` and `objects/`.

- `spec.py`, `consumer_spec.py`, `documents.py`: the YAML documents under ontology/.
- `property_types.py`: text, number, geometry and the other types of property. A new one is added here.
- `compiler/`: validates the documents, and turns them into models and steps.
- `values/`: converts single values, with their units and geometries.
- `records/`, `objects/`: the two steps.
- `writing.py`: writes a table whose columns are known.
- `matching/`: finds records with different keys that are one object.
- `versions/`: the lock file, breaking changes and migrations.
- `actions.py`, `type_decisions.py`, `creations.py`: edits, created and removed objects, and decided conflicts.
- `links.py`, `projection_steps.py`: links that are stored in a reference, and old versions as tables.
- `published.py`, `statements.py`, `masking.py`: reading a type once it is built.
- `live.py`: reading it with the actions that no build has applied yet.
"""
