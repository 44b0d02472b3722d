"""The edges that need no score: shared identifiers, the crosswalk, and people's decisions.

An edge is a reason to take two records for one object.
"""

from collections.abc import Sequence
from typing import NamedTuple

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching.normalization import is_placeholder_sql
from forge_dagster.ontology.model import PropertyDef
from forge_dagster.sql.engine import Engine, empty_table_sql, values_sql
from forge_dagster.store.records import Decision

#: The stored table of edges. The left record sorts before the right one.
EDGE_COLUMNS = {
    "left_record": TEXT,
    "right_record": TEXT,
    # `key`, `crosswalk` or `score`.
    "method": TEXT,
    # For a score: its total in bits, and for each field the number of its level (-1 if missing) and its bits.
    "weight": "DOUBLE",
    "grades": "INTEGER[]",
    "bits": "DOUBLE[]",
    # For a key: the identifier that the records share.
    "property": TEXT,
    "value": TEXT,
}
#: The stored table of what could have merged or parted records, but was ignored. `kind` names the check that fails.
IGNORED_COLUMNS = {"kind": TEXT, "subject": TEXT, "reason": TEXT}
_DECIDED_PAIR_COLUMNS = {"id": "BIGINT", "kind": TEXT, "left_record": TEXT, "right_record": TEXT}


class EdgeQueries(NamedTuple):
    """What one source of edges gives."""

    #: A query with the `EDGE_COLUMNS`, by position.
    edges: str
    #: A query with the `IGNORED_COLUMNS`, by position.
    ignored: str


def shared_key_edges(
    engine: Engine, records: str, key: PropertyDef, identifiers: Sequence[PropertyDef], max_shared: int
) -> EdgeQueries:
    """Return the edges between records that share an identifier, such as a VAT number. Placeholders are ignored.

    Every pair of such records gets an edge, so that rejecting one pair does not part any others.
    """
    if not identifiers:
        return EdgeQueries(empty_table_sql(EDGE_COLUMNS), empty_table_sql(IGNORED_COLUMNS))
    is_placeholder = f"sharing > {max_shared} OR {is_placeholder_sql('value', identifier=True)}"
    values = _shared_values_sql(records, key, identifiers)
    shared = engine.materialize(f"SELECT *, {is_placeholder} AS is_placeholder FROM ({values})")
    edges = (
        f"WITH real AS (FROM {shared} WHERE NOT is_placeholder) "
        "SELECT a.record, b.record, 'key', NULL, NULL, NULL, property, value "
        "FROM real a JOIN real b USING (property, value) WHERE a.record < b.record"
    )
    reason = "sharing || ' records share it, so it merges none'"
    ignored = f"SELECT DISTINCT 'placeholders', property || ' ' || value, {reason} FROM {shared} WHERE is_placeholder"
    return EdgeQueries(edges, ignored)


def _shared_values_sql(records: str, key: PropertyDef, identifiers: Sequence[PropertyDef]) -> str:
    """Return the query for the values that records with different primary keys share, with one record for each key.

    property   value   record   sharing
    vat        DE1     crm:a    2
    vat        DE1     shop:x   2
    """
    values = " UNION ALL ".join(
        f"SELECT {literal(prop.name)} AS property, trim({_each_value_sql(prop)}) AS value, "
        f"record, {key.value_column} AS key FROM ({records})"
        for prop in identifiers
    )
    per_key = f"SELECT property, value, min(record) AS record FROM ({values}) WHERE value <> '' GROUP BY 1, 2, key"
    return f"SELECT *, count(*) OVER (PARTITION BY property, value) AS sharing FROM ({per_key}) QUALIFY sharing > 1"


def _each_value_sql(prop: PropertyDef) -> str:
    """Return SQL for a record's value as text. A set gives a row for each of its values."""
    return prop.element.as_text_sql(f"unnest({prop.value_column})" if prop.many else prop.value_column)


def crosswalk_edges(crosswalk: str, features: str) -> EdgeQueries:
    """Return an edge for each row of the crosswalk. A name in it that is no record's is ignored."""
    trimmed = f"SELECT trim(left_record::TEXT) AS one, trim(right_record::TEXT) AS other FROM ({crosswalk})"
    pairs = f"FROM ({trimmed}) WHERE one <> '' AND other <> ''"
    records = f"(SELECT record FROM ({features}))"
    edges = (
        "SELECT DISTINCT least(one, other), greatest(one, other), 'crosswalk', NULL, NULL, NULL, NULL, NULL "
        f"FROM ({pairs}) WHERE one <> other AND one IN {records} AND other IN {records}"
    )
    names = f"SELECT DISTINCT unnest([one, other]) AS name FROM ({pairs})"
    reason = "there is no such record. A record is named MAPPING:KEY"
    return EdgeQueries(edges, f"SELECT 'crosswalk', name, {literal(reason)} FROM ({names}) WHERE name NOT IN {records}")


def decided_pairs_sql(decisions: Sequence[Decision]) -> str:
    """Return the query for each decision's `id`, `kind`, `left_record` and `right_record`."""
    rows = ([decision.id, decision.kind, *decision.about["records"]] for decision in decisions)
    return values_sql(_DECIDED_PAIR_COLUMNS, rows)
