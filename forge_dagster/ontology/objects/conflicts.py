"""Finds references that contradict each other, decides which one stays in force, and lists the open conflicts.

An object has one target for a reference at a time. If two records give different targets for overlapping valid times,
the second must not silently replace the first. So the one that arrived first stays in force, and the other is *held*
back until a person decides. Where the property has a `resolve` rule, that rule chooses between mappings, and only the
records of one mapping can be in conflict.

A one-to-one link also allows each target only one object. That is the same problem with the roles swapped, so the code
speaks of a *subject* that has several *choices*, and runs in either direction.

The valid times of a subject's rows are split until any two are the same or disjoint. Each piece is then decided by
itself, and at the end the pieces are merged again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.quoting import literal
from forge_dagster.ontology.intervals import (
    END,
    FUTURE,
    START,
    merge_intervals_sql,
    nullable_bounds_sql,
    previous_end_sql,
    split_intervals_sql,
)
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.ontology.objects.claims import arrival_sql, precedence_terms
from forge_dagster.ontology.type_decisions import is_about_referrer
from forge_dagster.sql.engine import Engine, empty_table_sql, values_sql
from forge_dagster.store.records import Decision

#: The columns of the table of references that are not in force for a time, because another one is.
HELD_COLUMNS = {"object": TEXT, "property": TEXT, "record": TEXT, "value": TEXT, "since": INSTANT, "until": INSTANT}
#: The columns of the table of open conflicts.
CONFLICT_COLUMNS = {
    "id": TEXT,
    "type": TEXT,
    "object": TEXT,
    "property": TEXT,
    "candidates": f'STRUCT("value" {TEXT}, "mapping" {TEXT}, record {TEXT}, arrived_at {INSTANT}, in_force BOOLEAN)[]',
    "valid_from": INSTANT,
    "valid_to": INSTANT,
}
#: `seen` holds the candidates that there were when the decision was made.
_DECISION_COLUMNS = {"id": "BIGINT", "object": TEXT, "chosen": TEXT, "seen": f"{TEXT}[]"}


class _Direction(NamedTuple):
    """The column of the subject, and the column of which each subject may have one value at a time."""

    subject: str
    choice: str


_ONE_TARGET_PER_OBJECT = _Direction(subject="object", choice="target")
_ONE_OBJECT_PER_TARGET = _Direction(subject="target", choice="object")


@dataclass(frozen=True)
class ConflictDetector:
    """Finds the conflicts among the references of one type."""

    engine: Engine
    model: TypeModel
    #: The decisions about its conflicts that have not been undone.
    decisions: Sequence[Decision]
    #: From `TypeDecisions.edit_queries`.
    edit_queries: Mapping[str, str]
    #: From `TypeDecisions.removals_sql`.
    removals: str | None

    def detect(self, claims: str) -> tuple[str, str]:
        """Return the queries for the held references and for the open conflicts among these claims."""
        held = [empty_table_sql(HELD_COLUMNS)]
        conflicts = [empty_table_sql(CONFLICT_COLUMNS)]
        for prop in self.model.references:
            rows = self._until_removed_sql(_references_sql(prop, self._with_edits_sql(prop, claims)))
            if overlapping := self._find_overlaps(rows, _ONE_TARGET_PER_OBJECT, per_mapping=prop.resolve is not None):
                outcome = self._decide(prop, overlapping, _ONE_TARGET_PER_OBJECT)
                held.append(
                    f"SELECT object, {literal(prop.name)}, record, target, since, until FROM {outcome} WHERE held"
                )
                conflicts.append(_open_conflicts_sql(outcome, _ONE_TARGET_PER_OBJECT, self.model.name, prop.name))
            if prop.one_to_one and (shared := self._decide_shared_targets(prop, rows)):
                assert prop.target is not None
                held.append(_held_for_losers_sql(prop, shared, rows))
                conflicts.append(_open_conflicts_sql(shared, _ONE_OBJECT_PER_TARGET, prop.target.name, prop.one_to_one))
        group = ["object", "property", "record", "value"]
        return merge_intervals_sql(" UNION ALL ".join(held), group, "since", "until"), " UNION ALL ".join(conflicts)

    def _until_removed_sql(self, references: str) -> str:
        """Return the references cut off where their object is removed for good. That frees a one-to-one target."""
        if self.removals is None:
            return references
        for_good = f"FROM ({self.removals}) WHERE until = {FUTURE}"
        ends = f"SELECT object AS removed, min(since) AS ends FROM ({for_good}) GROUP BY object"
        cut = (
            f"SELECT r.* REPLACE (least(until, ends) AS until) FROM ({references}) r "
            f"LEFT JOIN ({ends}) ON removed = object::TEXT"
        )
        return f"FROM ({cut}) WHERE since < until"

    def _with_edits_sql(self, prop: PropertyDef, claims: str) -> str:
        """Return the claims with the edits of a reference added, and with an object's own cut off at its first edit.

        So an edit ends any conflict of its object, and can only be in conflict with another object's reference.
        """
        edits = self.edit_queries.get(prop.name)
        if edits is None:
            return claims
        first_edits = f"SELECT object AS edited, min(since) AS ends FROM ({edits}) GROUP BY object"
        shortened = (
            "SELECT c.* REPLACE (least(valid_to, ends) AS valid_to) "
            f"FROM ({claims}) c LEFT JOIN ({first_edits}) ON edited = object::TEXT"
        )
        edits_as_claims = (
            "SELECT c.object, mapping, record, since AS valid_from, until AS valid_to, arrived, "
            f"value AS {prop.value_column} "
            f"FROM ({edits}) e JOIN (SELECT DISTINCT object FROM ({claims})) c ON c.object::TEXT = e.object"
        )
        return f"FROM ({shortened}) WHERE {START} < {END} UNION ALL BY NAME {edits_as_claims}"

    def _find_overlaps(self, rows: str, direction: _Direction, *, per_mapping: bool) -> str | None:
        """Return the query for all rows of each subject that has several choices and rows that overlap.

        This is a cheap filter before the real work. It returns None if no subject ever has two choices.
        """
        subject, choice = direction
        group = [subject, "mapping"] if per_mapping else [subject]
        ambiguous = self.engine.materialize(
            f"SELECT {subject} FROM ({rows}) GROUP BY {', '.join(group)} HAVING min({choice}) <> max({choice})"
        )
        if not self.engine.exists(f"FROM {ambiguous}"):
            return None
        table = self.engine.materialize(f"FROM ({rows}) SEMI JOIN {ambiguous} USING ({subject})")
        overlapping = f"SELECT {subject} FROM {table} QUALIFY {previous_end_sql(group, 'since', 'until')} > since"
        return f"FROM {table} SEMI JOIN ({overlapping}) USING ({subject})"

    def _decide(self, prop: PropertyDef, rows: str, direction: _Direction) -> str:
        """Split the rows into pieces of valid time, decide each piece, and return the name of a table of them.

        It has these columns too: `choices` are the candidates, `held` says that another one is in force, `open` that no
        person has decided among all of them, and `wins` that this choice is the subject's value in the end.
        """
        subject, choice = direction
        # Only rows of the same scope can be in conflict. Between scopes, the `resolve` rule chooses.
        scope = "mapping" if prop.resolve else "''"
        pieces = self.engine.materialize(
            f"SELECT *, {scope} AS scope FROM ({split_intervals_sql(rows, [subject], 'since', 'until')})"
        )
        candidates = (
            f"SELECT {subject}, since, scope, list_sort(list(DISTINCT {choice}::TEXT)) AS choices, "
            f"arg_min({choice}::TEXT, (arrived, record, {choice})) AS first FROM {pieces} GROUP BY ALL"
        )
        # A decision's choice stays in force when a new candidate reopens its conflict.
        decision_applies = "list_contains(choices, chosen) AND len(list_intersect(choices, seen)) > 1"
        holders = (
            "SELECT a.*, coalesce(arg_max(chosen, id), first) AS holder, "
            "len(choices) > 1 AND list_has_all(arg_max(seen, id), choices) IS NOT TRUE AS open "
            f"FROM ({candidates}) a LEFT JOIN ({self._decisions_sql(prop, direction)}) d "
            f"ON d.object = a.{subject}::TEXT AND {decision_applies} "
            f"GROUP BY a.{subject}, since, scope, choices, first"
        )
        decided = (
            f"SELECT *, {choice}::TEXT <> holder AS held FROM {pieces} JOIN ({holders}) USING ({subject}, since, scope)"
        )
        best = f"first_value({choice}) OVER (PARTITION BY {subject}, since ORDER BY held, rank, {choice})"
        return self.engine.materialize(f"SELECT *, NOT held AND {choice} = {best} AS wins FROM ({decided})")

    def _decide_shared_targets(self, prop: PropertyDef, rows: str) -> str | None:
        """Decide between the objects of a one-to-one link whose winning references have the same target, if any do."""
        rivals = self._find_overlaps(rows, _ONE_OBJECT_PER_TARGET, per_mapping=False)
        if rivals is None:
            return None
        rows_of_rivals = self.engine.materialize(f"FROM ({rows}) SEMI JOIN ({rivals}) USING (object)")
        per_object = self._decide(prop, f"FROM {rows_of_rivals}", _ONE_TARGET_PER_OBJECT)
        winning = f"SELECT object, target, mapping, record, arrived, rank, since, until FROM {per_object} WHERE wins"
        return self._decide(prop, winning, _ONE_OBJECT_PER_TARGET)

    def _decisions_sql(self, prop: PropertyDef, direction: _Direction) -> str:
        rows = [
            [decision.id, decision.about["object"], decision.about["chosen"], decision.about["candidates"]]
            for decision in self.decisions
            if decision.about["reference"] == prop.name
            and is_about_referrer(decision) == (direction == _ONE_TARGET_PER_OBJECT)
        ]
        return values_sql(_DECISION_COLUMNS, rows)


def _references_sql(prop: PropertyDef, claims: str) -> str:
    """Return the query for each claim's `target`, with its `rank` under the property's `resolve` rule."""
    return (
        f"SELECT object, {prop.value_column} AS target, mapping, record, {arrival_sql(prop)} AS arrived, "
        f"row({', '.join(precedence_terms(prop))}, record) AS rank, {START} AS since, {END} AS until "
        f"FROM ({claims}) WHERE {prop.value_column} IS NOT NULL"
    )


def _held_for_losers_sql(prop: PropertyDef, outcome: str, rows: str) -> str:
    """Return the query that holds back all references of an object while it loses its target to another object.

    It does not fall back to its next best target, since that could be taken as well.
    """
    lost = f"SELECT object, since, until FROM {outcome} GROUP BY object, since, until HAVING NOT bool_or(wins)"
    return (
        f"SELECT object, {literal(prop.name)}, record, target, l.since, l.until "
        f"FROM ({rows}) JOIN ({lost}) l USING (object)"
    )


def _open_conflicts_sql(outcome: str, direction: _Direction, type_name: str, property_name: str) -> str:
    """Return the query for one conflict per subject and set of candidates. A new candidate gives it a new id."""
    subject, choice = direction
    candidates = (
        f"SELECT {subject}::TEXT AS subject, choices, {choice}::TEXT AS value, mapping, record, "
        "min(arrived) AS arrived_at, bool_or(wins) AS in_force, min(since) AS since, max(until) AS until "
        f"FROM {outcome} WHERE open GROUP BY ALL"
    )
    names = f"{literal(type_name)}, subject, {literal(property_name)}"
    conflict_id = f"'c' || sha256(to_json(list_concat([{names}], choices))::TEXT)[:11]"
    listed = "list(struct_pack(value, mapping, record, arrived_at, in_force) ORDER BY arrived_at, record, value)"
    bounds = nullable_bounds_sql("min(since)", "max(until)")
    return f"SELECT {conflict_id}, {names}, {listed}, {bounds} FROM ({candidates}) GROUP BY subject, choices"
