"""Finds out what caused each merge and split of a build, for the log in forge.merges.

Where more than one cause is possible, it clusters again without one of them. A split is due to a decision if the
records would have stayed together without the new decisions. A merge or split is a *correction* if the present
clustering makes it from the very data on which an earlier release did not.
"""

from collections.abc import Mapping
from typing import Any

from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching.edges import decided_pairs_sql
from forge_dagster.ontology.matching.graph import MatchGraph
from forge_dagster.ontology.matching.reclustering import IdentitySnapshot

#: The notes of a state of aliases. The first release, whose clustering could tear objects apart, wrote none.
ALIAS_NOTES = {"clustering": 2}


def is_clustered_as_now(alias_notes: Mapping[str, Any]) -> bool:
    return alias_notes.get("clustering") == ALIAS_NOTES["clustering"]


def would_cluster_differently(graph: MatchGraph, aliases: str) -> bool:
    """Return whether a stored graph now gives other objects than the query of its stored aliases holds."""
    stored = IdentitySnapshot(f"FROM {graph.records}", aliases).objects_sql
    found = graph.objects_around(f"SELECT record FROM {graph.records}")
    both = f"SELECT DISTINCT s.object AS was, f.object FROM ({stored}) s JOIN {found} f USING (record)"
    return bool(
        graph.engine.value(f"SELECT count(*) > least(count(DISTINCT was), count(DISTINCT object)) FROM ({both})")
    )


def merges_with_causes_sql(merging_edges: str, earlier: MatchGraph | None) -> str:
    """Add its `cause` to each edge in a table. `earlier` is the graph that an earlier release has clustered, if any."""
    usual_cause = "if(decision IS NULL, method, 'decision')"
    if earlier is None:
        return f"SELECT *, {usual_cause} AS cause FROM {merging_edges}"
    return (
        f"SELECT *, if(together, 'correction', {usual_cause}) AS cause FROM ({_together_sql(merging_edges, earlier)})"
    )


def splits_with_causes_sql(
    graph: MatchGraph, splits: str, parts: str, last_applied: int, earlier: MatchGraph | None
) -> str:
    """Return the query for each split with its `cause` and `decision`. `Reclusterer.splits` provides the two tables.

    `last_applied` is the id of the last decision that the previous build knew.
    """
    engine = graph.engine
    uncaused = f"SELECT *, 'data' AS cause, NULL::BIGINT AS decision FROM {splits}"
    if not engine.exists(f"FROM {splits}"):
        return uncaused
    if earlier:
        correction = "if(NOT together, 'correction', 'data') AS cause, NULL::BIGINT AS decision"
        uncaused = f"SELECT * EXCLUDE (together), {correction} FROM ({_together_sql(splits, earlier)})"
    new_decisions = [decision for decision in graph.decisions if decision.id > last_applied]
    if not new_decisions:
        return uncaused

    without_them = graph.with_decisions([decision for decision in graph.decisions if decision.id <= last_applied])
    # An undo is logged under the decision that it takes back, which is the one that forge.decisions lists.
    listed_ids = literal([decision.undoes or decision.id for decision in new_decisions])
    new_ids = literal([decision.id for decision in new_decisions])
    decided = (
        f"SELECT d.id, {listed_ids}[list_position({new_ids}, d.id)] AS listed, left_record AS one, "
        "right_record AS other, [a.was, b.was] AS objects, [a.object, b.object] AS parts "
        f"FROM ({decided_pairs_sql(new_decisions)}) d "
        f"LEFT JOIN {parts} a ON a.record = left_record LEFT JOIN {parts} b ON b.record = right_record"
    )
    # The decision to name is one about a pair across the split, or else one about the object, or else the latest.
    is_across = "coalesce(objects = [object, object] AND parts[1] <> parts[2] AND list_contains(parts, part), false)"
    nearest = (
        f"SELECT *, {is_across} AS is_across FROM ({_together_sql(engine.materialize(uncaused), without_them)}), "
        f"({decided}) QUALIFY row_number() OVER (PARTITION BY object, part "
        "ORDER BY is_across DESC, list_contains(objects, object) DESC NULLS LAST, id DESC) = 1"
    )
    return (
        "SELECT object, if(is_across, one, left_record) AS left_record, "
        "if(is_across, other, right_record) AS right_record, if(is_across OR together, 'decision', cause) AS cause, "
        f"if(is_across OR together, listed, NULL) AS decision FROM ({nearest})"
    )


def _together_sql(pairs: str, graph: MatchGraph) -> str:
    """Add to a table of pairs whether a graph puts them `together`. That is NULL if it lacks one of the records."""
    objects = graph.objects_around(f"SELECT unnest([left_record, right_record]) FROM {pairs}")
    return (
        f"SELECT p.*, a.object = b.object AS together FROM {pairs} p "
        f"LEFT JOIN {objects} a ON a.record = left_record LEFT JOIN {objects} b ON b.record = right_record"
    )
