"""Compares texts by their character n-grams, and finds each text's nearest neighbours.

The n-grams of a text are the runs of three and of four characters in each of its words, with a space on either side of
the word. Each is weighted by its rarity (TF-IDF), and the *similarity* of two texts is the cosine of their vectors.
That is tolerant of typing errors, endings and word order.

To find neighbours, a text looks up its rarest n-grams, until these lead to `NEIGHBOURS` other records. It is paired
with each record that has one of them. Unlike "the ten most similar", that depends only on the two texts and the frozen
frequencies, so a new record changes no other record's pairs.
"""

from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching.comparisons import ComparedField
from forge_dagster.ontology.matching.features import SMOOTHING_RECORDS
from forge_dagster.sql.engine import Engine

#: How many records the n-grams that a text looks up may lead to, counting each once for each n-gram.
NEIGHBOURS = 60
#: Neighbours are found by the 4-grams in this many characters at the start of a text.
_NEIGHBOUR_LENGTH = 120
_PAIRS_AT_ONCE = 20_000


def _grams_sql(rows: str, text: str, lengths: tuple[int, ...] = (3, 4)) -> str:
    """Return the query for each record's distinct n-grams, as `unique_id` and `value`."""
    padded = f"SELECT unique_id, ' ' || {text} || ' ' AS text FROM {rows} WHERE {text} IS NOT NULL"
    runs = ", ".join(
        f"[substr(text, i, {length}) FOR i IN range(1, length(text) - {length - 2})]" for length in lengths
    )
    grams = f"SELECT unique_id, unnest(list_distinct(list_concat({runs}))) AS value FROM ({padded})"
    return f"FROM ({grams}) WHERE value NOT LIKE '_% %_'"


def _label(field: ComparedField) -> str:
    return literal(f"{field.name}.grams")


def gram_frequencies_sql(rows: str, field: ComparedField) -> str:
    """Return the query for how many records have each n-gram, in the columns of `term_frequencies_sql`."""
    assert field.gram_text
    grams = _grams_sql(rows, field.gram_text)
    return f"SELECT {_label(field)} AS of, value, count(*) AS records FROM ({grams}) GROUP BY value HAVING count(*) > 1"


def _with_frequency_sql(grams: str, field: ComparedField, frequencies: str) -> str:
    """Add how many `records` have each n-gram. One that the model has never seen counts as being in the pair alone."""
    counts = f"SELECT value, records AS known FROM {frequencies} WHERE of = {_label(field)}"
    return f"SELECT unique_id, value, greatest(known, 2) AS records FROM ({grams}) LEFT JOIN ({counts}) USING (value)"


def neighbour_members_sql(rows: str, field: ComparedField, frequencies: str) -> str:
    """Return the query for the rare n-grams of each record, and for whether it `looks_up` the n-gram or only has it."""
    grams = _grams_sql(rows, f"left({field.gram_text}, {_NEIGHBOUR_LENGTH})", lengths=(4,))
    rare = f"FROM ({_with_frequency_sql(grams, field, frequencies)}) WHERE records <= {NEIGHBOURS}"
    reached = "sum(records - 1) OVER (PARTITION BY unique_id ORDER BY records, value)"
    return f"SELECT unique_id, value, {reached} <= {NEIGHBOURS} AS looks_up FROM ({rare})"


def similarities_table(engine: Engine, rows: str, pairs: str, field: ComparedField, frequencies: str) -> str:
    """Return a table of `join_key_l`, `join_key_r` and the `similarity` of the pair's texts, from 0 to 1.

    The weights are whole numbers, so that a pair's similarity does not depend on the order in which they are added.
    """
    import numpy as np
    import pyarrow as pa
    from scipy.sparse import csr_array

    assert field.gram_text
    total = f"SELECT records FROM {frequencies} WHERE of = {literal(field.name)} AND value IS NULL"
    squared_rarity = f"ceil(8 * pow(ln((({total}) + {SMOOTHING_RECORDS}) / records), 2))::INTEGER"
    grams = _with_frequency_sql(_grams_sql(rows, field.gram_text), field, frequencies)
    entries = engine.arrow(f"SELECT unique_id::INTEGER, (hash(value) >> 34)::INTEGER, {squared_rarity} FROM ({grams})")
    records, columns, weights = (column.to_numpy() for column in entries.columns)
    size = engine.value(f"SELECT coalesce(max(unique_id), 0) + 1 FROM {rows}")
    vectors = csr_array((weights, (records, columns)), shape=(size, 1 << 30))
    masses = np.maximum(np.bincount(records, weights, size), 1)

    ids = engine.arrow(f"SELECT join_key_l, join_key_r FROM {pairs}")
    left, right = (column.to_numpy() for column in ids.columns)
    shared = np.zeros(len(left))
    for start in range(0, len(left), _PAIRS_AT_ONCE):
        some = slice(start, start + _PAIRS_AT_ONCE)
        # An n-gram weighs the same in both texts, so the minimum is its weight if both have it, and 0 otherwise.
        shared[some] = vectors[left[some]].minimum(vectors[right[some]]).sum(axis=1)
    similarity = shared / np.sqrt(masses[left] * masses[right])
    return engine.load_arrow(ids.append_column("similarity", pa.array(similarity)))
