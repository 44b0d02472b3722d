"""Finding objects, for any interface. Each function takes a `Session` and plain data, and returns plain data.

Start with `visible.py`, the objects of a type as a caller sees them.

- `listing` filters, sorts, pages and exports them. `filters` turns its `where` and `order_by` into SQL.
- `search` also finds old keys and former values. `terms` says when a value contains a word.
- `links` pages through an object's links, and finds the objects that refer to it.
- `aggregates` counts and sums them up. `history` lists the statements about one, and `changes` is the change feed.
- `labels` looks up the names under which objects and records are shown.
"""
