"""The queue of pairs that still need a person's decision, and the orders in which it can be worked through.

forge.reviews is as the last build left it. The queue leaves out what the decisions since then have settled: after
A = B and B = C nobody is asked about A and C, and neither after A = B and B ≠ C.
"""

from collections.abc import Sequence

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import literal
from forge_dagster.core.table_names import Namespace
from forge_dagster.core.tables import LAST_DECISION_NOTE
from forge_dagster.ontology.matching.edges import decided_pairs_sql
from forge_dagster.ontology.model import records_table
from forge_dagster.ontology.published import PublishedType
from forge_dagster.services.decision_kinds import MATCH_KINDS
from forge_dagster.services.matching import stored_graph
from forge_dagster.services.session import Session
from forge_dagster.sql.engine import empty_table_sql
from forge_dagster.store.records import Decision, active_decisions

_PAIR = "type, left_record, right_record"
#: The ORDER BY of each way through the queue.
ORDERS = {"likeliest": f"probability DESC, {_PAIR}", "teaching": f"teaches DESC, probability DESC, {_PAIR}"}


def open_reviews_sql(session: Session) -> str:
    """Return the query for the rows of forge.reviews that no decision settles, as the caller may see them."""
    decisions = [decision for decision in session.decisions if decision.kind in MATCH_KINDS]
    settled = [empty_table_sql({"type": TEXT, "left_record": TEXT, "right_record": TEXT})]
    for published in session.tables.published.values():
        if published.pinned_state(published.model.side_table("reviews")):
            settled += _settled_pairs(published, decisions)
    reviews = session.table_sql(Namespace.FORGE.table("reviews"))
    return f"FROM ({reviews}) ANTI JOIN ({' UNION ALL '.join(settled)}) USING ({_PAIR})"


def with_teaching_value_sql(reviews: str) -> str:
    """Add to a query of reviews how much each `teaches` the next training, which the order "teaching" needs.

    An answer teaches more the less sure the model is, and the more waiting pairs agree at the same levels, since it
    speaks for those too. Each further pair of such a kind teaches less, so that the kinds take turns.
    """
    kind = "PARTITION BY type, [item.level FOR item IN evidence]"
    doubt = "4 * probability * (1 - probability)"
    turn = f"row_number() OVER ({kind} ORDER BY {doubt} DESC, {_PAIR})"
    return f"SELECT *, {doubt} * sqrt(count(*) OVER ({kind})) / {turn} AS teaches FROM ({reviews})"


def _settled_pairs(published: PublishedType, decisions: Sequence[Decision]) -> list[str]:
    """Return a query for the reviews of a type that the next build will drop, if any decision waits for it."""
    name, engine = published.model.name, published.engine
    last_applied = published.records.notes[LAST_DECISION_NOTE]
    pending = [each for each in decisions if each.dataset == records_table(name) and each.id > last_applied]
    graph = stored_graph(published, decisions) if pending else None
    if graph is None:
        return []
    reviews = f"SELECT {_PAIR} FROM ({published.scan_pinned(published.model.side_table('reviews'))})"
    objects = graph.objects_around(f"SELECT unnest([left_record, right_record]) FROM ({reviews})")

    def with_objects(pairs: str) -> str:
        return (
            f"SELECT p.*, least(a.object, b.object) AS one, greatest(a.object, b.object) AS other FROM ({pairs}) p "
            f"JOIN {objects} a ON a.record = left_record JOIN {objects} b ON b.record = right_record"
        )

    rejected = with_objects(f"FROM ({decided_pairs_sql(active_decisions(graph.decisions))}) WHERE kind = 'reject'")
    is_distinct = f"mapping IN {literal(list(graph.distinct_within))}::TEXT[]"
    mappings = f"SELECT object, list(DISTINCT mapping) AS mappings FROM {objects} WHERE {is_distinct} GROUP BY object"
    # Two reviews that are now about the same two objects ask one question.
    is_repeated = f"row_number() OVER (PARTITION BY one, other ORDER BY {_PAIR}) > 1"
    settled = engine.materialize(
        f"SELECT {_PAIR} FROM ({with_objects(reviews)}) "
        f"LEFT JOIN ({mappings}) a ON a.object = one LEFT JOIN ({mappings}) b ON b.object = other "
        f"QUALIFY {is_repeated} OR one = other OR list_has_any(a.mappings, b.mappings) "
        f"OR [one, other] IN (SELECT [one, other] FROM ({rejected}))"
    )
    return [f"FROM {settled}"]
