"""Matching finds the records of a type that are the same object. A type asks for it under `identity`.

Each reason to merge two records is an *edge*: a person's confirmation, a row of the crosswalk, a shared identifier,
or a high score. The edges are clustered, and the result is a table of *aliases*, from a record's key to its object's.

Start with `builder`, which runs these stages in each build:

1. `features` normalises the compared values of each record. `comparison_kinds` says how for each kind of value, and
   is the place to add a kind. It builds on `comparisons` and `normalization`.
2. `matcher` chooses the pairs to compare (`blocking`), estimates weights once (`training`, kept by `stored_model`),
   and scores the pairs (`scoring`). `edges` finds the edges that need no score.
3. `reclustering` groups the keys that a change can reach (`clustering`), and picks each object's key.
4. `reports` lists the pairs to review, and logs merges and splits.

`spec` is the YAML, `compiler` validates it, and `contradictions` validates a person's new decision.
"""
