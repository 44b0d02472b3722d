"""Warns of a result of matching that is hard to believe. Training has no labels, and cannot notice that by itself."""

from collections.abc import Sequence

from forge_dagster.ontology.matching.blocking import eligible_pairs_sql
from forge_dagster.ontology.matching.chance import share_beyond_chance
from forge_dagster.ontology.matching.comparisons import ComparedField
from forge_dagster.ontology.matching.matcher import Matcher
from forge_dagster.sql.engine import Engine

#: Fewer records, or fewer pairs with an equal rare value, prove nothing.
_MIN_RECORDS, _MIN_PAIRS = 100, 20
#: A value is rare if at most this many records have it.
_RARE = 3


def implausibilities(
    engine: Engine, matcher: Matcher, objects: str, type_name: str, distinct_within: Sequence[str]
) -> list[str]:
    """Return warnings about a table of each `record` with its `object`. They quote no value."""
    if matcher.record_count < _MIN_RECORDS:
        return []
    advice = f"Look at some with forge match explain, decide them, and run forge match train {type_name}."
    [(largest, keys)] = engine.rows(
        f"SELECT max(n), sum(n) FROM (SELECT count(DISTINCT key) AS n FROM {objects} GROUP BY object)"
    )
    if 2 * largest > keys >= _MIN_RECORDS:
        return [f"Matching has merged {largest:,} of {keys:,} records into one object. {advice}"]
    for field in matcher.fields:
        if field.is_detail or not field.levels or not (field.identifies or field.gram_text):
            continue
        equal, merged = _count_rare_pairs(engine, matcher.rows, field, objects, distinct_within)
        if equal < _MIN_PAIRS or 4 * merged >= equal:
            continue
        has_no_links = (
            largest == 1 and 10 * equal > matcher.record_count and (field.has_telling_words or distinct_within)
        )
        if has_no_links or (
            field is matcher.fields[0] and share_beyond_chance(engine, matcher.rows, field, distinct_within)
        ):
            pairs = f"{equal:,} pairs of records share a {field.name} that hardly any other record has"
            return [f"{pairs}, but matching has merged {merged:,} of them. {advice}"]
    return []


def _count_rare_pairs(
    engine: Engine, rows: str, field: ComparedField, objects: str, distinct_within: Sequence[str]
) -> tuple[int, int]:
    """Return how many pairs share a rare value, and how many of those are one object."""
    rare = (
        f"SELECT unique_id, object, {field.column} AS value FROM {rows} JOIN {objects} USING (record) "
        f"WHERE value IS NOT NULL AND NOT {field.column}_void QUALIFY count(*) OVER (PARTITION BY value) <= {_RARE}"
    )
    pairs = (
        f"WITH rare AS ({rare}) SELECT a.unique_id AS join_key_l, b.unique_id AS join_key_r, "
        "a.object = b.object AS is_merged FROM rare a JOIN rare b USING (value) WHERE a.unique_id < b.unique_id"
    )
    eligible = eligible_pairs_sql(pairs, rows, distinct_within)
    [(equal, merged)] = engine.rows(f"SELECT count(*), count(*) FILTER (is_merged) FROM ({eligible})")
    return equal, merged
