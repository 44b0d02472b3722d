"""Recognises values that must not be stored, by hashes that are made with the store's secret."""

from collections.abc import Iterable, Sequence

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import literal
from forge_dagster.sql.engine import Engine


def tuple_sql(values: Sequence[str]) -> str:
    """Return SQL for several values as one text, without the spaces around each. It is NULL if all are missing."""
    texts = [f"nullif(trim({value}::TEXT), '')" for value in values]
    if len(texts) == 1:
        return texts[0]
    return f"if(coalesce({', '.join(texts)}) IS NULL, NULL, to_json([{', '.join(texts)}])::TEXT)"


def keyed_hash_sql(secret: str, text: str) -> str:
    return f"sha256({literal(secret)} || {text})"


def text_table(engine: Engine, texts: Iterable[str]) -> str:
    """Return a table with the texts in its column `value`. They do not appear in the log of statements."""
    table = engine.materialize(f"SELECT NULL::{TEXT} AS value WHERE false")
    engine.rows(f"INSERT INTO {table} SELECT DISTINCT unnest(?::{TEXT}[])", list(texts))
    return table
