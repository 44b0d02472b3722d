"""Explains to a steward why two records end up together or apart, and what a decision about them would not achieve.

Each function clusters the stored graph under the decisions so far, including those that no build has applied yet. Its
sentences name records and decisions, and never a value.
"""

from dataclasses import replace
from typing import NamedTuple

from forge_dagster.core.quoting import literal
from forge_dagster.core.wording import format_list
from forge_dagster.ontology.matching.edges import decided_pairs_sql
from forge_dagster.ontology.matching.graph import MatchGraph
from forge_dagster.ontology.matching.scoring import probability_sql
from forge_dagster.store.records import Decision, active_decisions, next_decision_id


class Obstacle(NamedTuple):
    """What keeps two objects from becoming one, and what a steward can do about it."""

    reason: str
    way_out: str


class _Sides(NamedTuple):
    """The objects of two records, each as a query for its `record`s with their `mapping`."""

    left: str
    right: str
    are_one: bool

    @staticmethod
    def of(graph: MatchGraph, left: str, right: str) -> "_Sides | None":
        """Return None if one of the records no longer exists."""
        objects = graph.objects_around(f"SELECT unnest({literal([left, right])})")
        labels = dict(
            graph.engine.rows(f"SELECT record, object FROM {objects} WHERE record IN {literal([left, right])}")
        )
        if len(labels) < 2:
            return None
        one, other = (f"SELECT record, mapping FROM {objects} WHERE object = {labels[each]}" for each in (left, right))
        return _Sides(one, other, labels[left] == labels[right])

    @property
    def is_across_sql(self) -> str:
        """The condition that `left_record` and `right_record` lie on different sides."""
        one, other = f"(SELECT record FROM ({self.left}))", f"(SELECT record FROM ({self.right}))"
        return f"(left_record IN {one} AND right_record IN {other} OR left_record IN {other} AND right_record IN {one})"


def why_cannot_join(graph: MatchGraph, confirmation: Decision) -> Obstacle | None:
    """Return why a new confirmation would tear records out of its two objects, instead of joining those."""
    has_rejections = any(decision.kind == "reject" for decision in active_decisions(graph.decisions))
    if not has_rejections and not graph.distinct_within:
        return None
    left, right = confirmation.about["records"]
    before = _Sides.of(graph, left, right)
    if before is None or before.are_one:
        return None
    obstacle = _find_obstacle(graph, before, left, right)
    if obstacle is None:
        return None
    confirmed = graph.with_decisions([*graph.decisions, replace(confirmation, id=next_decision_id(graph.decisions))])
    members = f"SELECT record FROM ({before.left}) UNION ALL SELECT record FROM ({before.right})"
    after = confirmed.objects_around(members)
    is_torn = graph.engine.value(f"SELECT count(DISTINCT object) > 1 FROM {after} WHERE record IN ({members})")
    return obstacle if is_torn else None


def _find_obstacle(graph: MatchGraph, sides: _Sides, left: str, right: str) -> Obstacle | None:
    """Return a rejection between two objects, or else two of their records that `distinct_within` keeps apart."""
    engine = graph.engine
    pairs = decided_pairs_sql(active_decisions(graph.decisions))
    on_left = f"left_record IN (SELECT record FROM ({sides.left}))"
    rejections = engine.rows(
        f"SELECT id, if({on_left}, left_record, right_record), if({on_left}, right_record, left_record) "
        f"FROM ({pairs}) WHERE kind = 'reject' AND {sides.is_across_sql} ORDER BY id LIMIT 1"
    )
    if rejections:
        [(number, one, other)] = rejections
        fact, way_out = f"{one} and {other} were rejected in decision {number}", f"Undo decision {number}, or first"
    else:
        duplicates = engine.rows(
            f"SELECT mapping, a.record, b.record FROM ({sides.left}) a JOIN ({sides.right}) b USING (mapping) "
            f"WHERE mapping IN {literal(list(graph.distinct_within))}::TEXT[] ORDER BY ALL LIMIT 1"
        )
        if not duplicates:
            return None
        [(mapping, one, other)] = duplicates
        fact = f"{one} and {other} are both from {mapping}, which is in distinct_within"
        way_out = f"If these two are duplicates after all, confirm {one} and {other}. Otherwise first"
    companions = [(record, mate) for record, mate in ((left, one), (right, other)) if record != mate]
    if not companions:
        return Obstacle(fact, "")
    facts = [f"{record} is one object with {mate}" for record, mate in companions]
    splits = " or ".join(f"{record} and {mate}" for record, mate in companions)
    return Obstacle(f"{', '.join(facts)}, and {fact}", f"{way_out} reject {splits}.")


def why_apart(graph: MatchGraph, left: str, right: str) -> str | None:
    """Return why two records are in different objects although their score reaches `link_above`."""
    sides = _Sides.of(graph, left, right)
    if sides is None or sides.are_one:
        return None
    if obstacle := _find_obstacle(graph, sides, left, right):
        return obstacle.reason
    engine = graph.engine
    likely = f"FROM ({graph.edges}) WHERE {probability_sql('weight')} > 0.5"
    pairs = (
        "SELECT least(a.record, b.record) AS left_record, greatest(a.record, b.record) AS right_record "
        f"FROM ({sides.left}) a, ({sides.right}) b"
    )
    [(unlikely, example)] = engine.rows(
        "SELECT count(*), min(left_record || ' and ' || right_record) "
        f"FROM ({pairs}) ANTI JOIN ({likely}) USING (left_record, right_record)"
    )
    total = engine.count(pairs)
    reason = f"their objects have {total:,} pairs of records between them, of which {total - unlikely:,} likely match"
    return f"{reason}. {example} do not" if example else reason


def why_undo_changes_nothing(graph: MatchGraph, undone: Decision) -> str | None:
    """Return why a pair stays as a decision left it, given a graph in which that decision is undone.

    Undoing a rejection only lets the records merge. So it is worth a word only if another decision prevents that.
    """
    left, right = undone.about["records"]
    sides = _Sides.of(graph, left, right)
    if sides is None:
        return None
    pairs = decided_pairs_sql(active_decisions(graph.decisions))
    if undone.kind == "reject":
        obstacle = None if sides.are_one else _find_obstacle(graph, sides, left, right)
        return obstacle and f"{left} and {right} stay apart: {obstacle.reason}."
    if not sides.are_one:
        return None
    without_confirmations = graph.with_decisions([each for each in graph.decisions if each.kind != "confirm"])
    by_data = _Sides.of(without_confirmations, left, right)
    if by_data and by_data.are_one:
        cause = "their data merges them too"
    else:
        inside = f"kind = 'confirm' AND left_record IN (SELECT record FROM ({sides.left}))"
        numbers = [
            str(number) for (number,) in graph.engine.rows(f"SELECT id FROM ({pairs}) WHERE {inside} ORDER BY 1")
        ]
        cause = f"they are also joined by way of decision{'s' * (len(numbers) > 1)} {format_list(numbers, 8)}"
    return f"{left} and {right} stay one object: {cause}."
