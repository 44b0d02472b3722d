"""Matching finds the records of a type that are the same object. A type asks for it under `identity`.

Each reason to merge two records is an *edge*: a person's confirmation, a row of the crosswalk, a shared identifier,
or a high score. The edges are clustered, and the result is a table of *aliases*, from a record's key to its object's.

Start with `builder`, which runs these stages in each build:

1. `features` normalises the compared values of each record. `comparison_kinds` says how for each kind of value, and
   is the place to add a kind. It builds on `comparisons`, `normalization` and `vocabularies`. Models of the first
   release use `first_edition` instead.
2. `matcher` chooses the pairs to compare (`blocking`, `large_blocks`), estimates weights once (`training`, kept by
   `stored_model`), and scores the pairs (`scoring`, with `grams` for texts). `rivals` then ranks them, and `edges`
   finds the edges that need no score.
3. `reclustering` groups the keys that a change can reach (`graph`, `clustering`), and picks each object's key.
4. `reports` lists the pairs to review, and logs merges and splits with their `causes`. `plausibility` warns of a result
   that is hard to believe.

`spec` is the YAML, and `compiler` validates it. `contradictions` validates a person's new decision, and `outcomes`
explains what it would do.
"""
