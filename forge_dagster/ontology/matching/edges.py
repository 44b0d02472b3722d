"""The reasons to take two records for one object, other than scores."""

from collections.abc import Sequence

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching.normalization import is_placeholder_sql
from forge_dagster.ontology.model import PropertyDef
from forge_dagster.sql.engine import empty_table_sql, values_sql
from forge_dagster.store.records import Decision

#: `method` is `key`, `crosswalk` or `score`. The left record sorts before the right one.
EDGE_COLUMNS = {
    **dict.fromkeys(("left_record", "right_record", "method"), TEXT),
    "weight": "DOUBLE",
    "grades": "INTEGER[]",
    "bits": "DOUBLE[]",
    **dict.fromkeys(("property", "value"), TEXT),
}
#: What was not followed. `kind` names its check.
IGNORED_COLUMNS = dict.fromkeys(("kind", "subject", "reason"), TEXT)
_PAIR_COLUMNS = {"id": "BIGINT", "kind": TEXT, "left_record": TEXT, "right_record": TEXT}


def _identifiers(records: str, key: PropertyDef, slots: Sequence[PropertyDef]) -> str:
    """Each value that several keys share, with one record for each of them."""
    values = " UNION ALL ".join(
        f"SELECT {literal(prop.name)} AS property, trim({prop.as_text_sql(prop.value_column)}) AS value, record, {key.value_column} AS key "
        f"FROM ({records})"
        for prop in slots
    )
    per_key = f"SELECT property, value, min(record) AS record FROM ({values}) WHERE value <> '' GROUP BY 1, 2, key"
    return f"SELECT *, count(*) OVER (PARTITION BY property, value) AS sharing FROM ({per_key}) QUALIFY sharing > 1"


def shared_key_edges(records: str, key: PropertyDef, slots: Sequence[PropertyDef], most: int) -> tuple[str, str]:
    """The edges and the placeholders. Every pair is an edge, so that a rejected one parts no others."""
    if not slots:
        return empty_table_sql(EDGE_COLUMNS), empty_table_sql(IGNORED_COLUMNS)
    shared = _identifiers(records, key, slots)
    placeholder = f"(sharing > {most} OR {is_placeholder_sql('value', identifier=True)})"
    edges = (
        f"WITH real AS (FROM ({shared}) WHERE NOT {placeholder}) "
        "SELECT a.record, b.record, 'key', NULL, NULL, NULL, property, value "
        "FROM real a JOIN real b USING (property, value) WHERE a.record < b.record"
    )
    reason = "sharing || ' records share it, so it merges none'"
    doubts = f"SELECT DISTINCT 'placeholders', property || ' ' || value, {reason} FROM ({shared}) WHERE {placeholder}"
    return edges, doubts


def crosswalk_edges(crosswalk: str, features: str) -> tuple[str, str]:
    """The edges, and the names that are no record's."""
    named = f"SELECT trim(left_record::TEXT) AS one, trim(right_record::TEXT) AS other FROM ({crosswalk})"
    named, known = f"FROM ({named}) WHERE one <> '' AND other <> ''", f"(SELECT record FROM ({features}))"
    edges = (
        "SELECT DISTINCT least(one, other), greatest(one, other), 'crosswalk', NULL, NULL, NULL, NULL, NULL "
        f"FROM ({named}) WHERE one <> other AND one IN {known} AND other IN {known}"
    )
    names = f"SELECT DISTINCT unnest([one, other]) AS name FROM ({named})"
    reason = "there is no such record. A record is named MAPPING:KEY"
    return edges, f"SELECT 'crosswalk', name, {literal(reason)} FROM ({names}) WHERE name NOT IN {known}"


def decided_pairs_sql(decisions: Sequence[Decision]) -> str:
    return values_sql(_PAIR_COLUMNS, ([each.id, each.kind, *each.about["records"]] for each in decisions))
