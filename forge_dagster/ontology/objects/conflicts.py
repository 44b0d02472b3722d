"""References that overlap in valid time where one is allowed: which stays in force, and which are open conflicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.quoting import literal
from forge_dagster.ontology.intervals import (
    END,
    START,
    merge_intervals_sql,
    nullable_bounds_sql,
    previous_end_sql,
    split_intervals_sql,
)
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.ontology.objects.claims import arrival_sql, precedence_terms
from forge_dagster.sql.engine import Engine, empty_table_sql, values_sql
from forge_dagster.store.records import Decision

#: The references that are not in force for a time, because another one is.
HELD_COLUMNS = {**dict.fromkeys(("object", "property", "record", "value"), TEXT), "since": INSTANT, "until": INSTANT}
_CANDIDATE = f'STRUCT("value" {TEXT}, "mapping" {TEXT}, record {TEXT}, arrived_at {INSTANT}, in_force BOOLEAN)'
CONFLICT_COLUMNS = {
    **dict.fromkeys(("id", "type", "object", "property"), TEXT),
    "candidates": f"{_CANDIDATE}[]",
    **dict.fromkeys(("valid_from", "valid_to"), INSTANT),
}
_DECISION_COLUMNS = {"id": "BIGINT", "object": TEXT, "chosen": TEXT, "seen": f"{TEXT}[]"}


@dataclass(frozen=True)
class ConflictDetector:
    """`decisions` are those in force about this type's references. `edited` is as in `Resolution`."""

    engine: Engine
    model: TypeModel
    decisions: Sequence[Decision]
    edited: Mapping[str, str]

    def detect(self, claims: str) -> tuple[str, str]:
        """The queries for what is held back and for the open conflicts."""
        held, conflicts = [empty_table_sql(HELD_COLUMNS)], [empty_table_sql(CONFLICT_COLUMNS)]
        for prop in self.model.references:
            rows = self._references(prop, self._with_edits(prop, claims))
            if contested := self._contested(rows, "object", "target", per_mapping=prop.resolve is not None):
                judged = self._judged(prop, contested, "object", "target")
                held.append(
                    f"SELECT object, {literal(prop.name)}, record, target, since, until FROM {judged} WHERE held"
                )
                conflicts.append(self._open(judged, "object", "target", self.model.name, prop.name))
            if prop.one_to_one and (judged_back := self._judged_backwards(prop, rows)):
                assert prop.target is not None
                held.append(self._losers(prop, judged_back, rows))
                conflicts.append(self._open(judged_back, "target", "object", prop.target.name, prop.one_to_one))
        group = ["object", "property", "record", "value"]
        return merge_intervals_sql(" UNION ALL ".join(held), group, "since", "until"), " UNION ALL ".join(conflicts)

    def _with_edits(self, prop: PropertyDef, claims: str) -> str:
        """An edit ends its object's other references, so it can only be in conflict with another object's."""
        if (edits := self.edited.get(prop.name)) is None:
            return claims
        first = f"SELECT object AS edited, min(since) AS ends FROM ({edits}) GROUP BY object"
        both = f"FROM ({claims}) c LEFT JOIN ({first}) ON edited = object::TEXT"
        cut_short = f"SELECT c.* REPLACE (least(valid_to, ends) AS valid_to) {both}"
        own = (
            f"SELECT c.object, mapping, record, since AS valid_from, until AS valid_to, arrived, value AS {prop.value_column} "
            f"FROM ({edits}) e JOIN (SELECT DISTINCT object FROM ({claims})) c ON c.object::TEXT = e.object"
        )
        return f"FROM ({cut_short}) WHERE {START} < {END} UNION ALL BY NAME {own}"

    @staticmethod
    def _references(prop: PropertyDef, claims: str) -> str:
        return (
            f"SELECT object, {prop.value_column} AS target, mapping, record, {arrival_sql(prop)} AS arrived, "
            f"row({', '.join(precedence_terms(prop))}, record) AS rank, {START} AS since, {END} AS until "
            f"FROM ({claims}) WHERE {prop.value_column} IS NOT NULL"
        )

    def _contested(self, rows: str, subject: str, choice: str, per_mapping: bool) -> str | None:
        """The rows of each subject that has several choices, and rows that overlap."""
        group = [subject, "mapping"] if per_mapping else [subject]
        torn = f"SELECT {subject} FROM ({rows}) GROUP BY {', '.join(group)} HAVING min({choice}) <> max({choice})"
        torn = self.engine.materialize(torn)
        if not self.engine.exists(f"FROM {torn}"):
            return None
        rows = self.engine.materialize(f"FROM ({rows}) SEMI JOIN {torn} USING ({subject})")
        overlapping = f"SELECT {subject} FROM {rows} QUALIFY {previous_end_sql(group, 'since', 'until')} > since"
        return f"FROM {rows} SEMI JOIN ({overlapping}) USING ({subject})"

    def _judged(self, prop: PropertyDef, rows: str, subject: str, choice: str) -> str:
        """A table of the rows in pieces: each `held` back or not, `open` or not, and whether its choice `wins`.

        An arena holds the rows that can be in conflict with each other. Between arenas, `resolve` chooses.
        """
        arena = "mapping" if prop.resolve else "''"
        pieces = self.engine.materialize(
            f"SELECT *, {arena} AS arena FROM ({split_intervals_sql(rows, [subject], 'since', 'until')})"
        )
        arenas = (
            f"SELECT {subject}, since, arena, list_sort(list(DISTINCT {choice}::TEXT)) AS choices, "
            f"arg_min({choice}::TEXT, (arrived, record, {choice})) AS first FROM {pieces} GROUP BY ALL"
        )
        # A decision's choice stays in force when a new candidate reopens its conflict.
        applies = "list_contains(choices, chosen) AND len(list_intersect(choices, seen)) > 1"
        decided = self._decided(prop, backwards=subject == "target")
        rulings = (
            f"SELECT a.*, coalesce(arg_max(chosen, id), first) AS holder, "
            "len(choices) > 1 AND list_has_all(arg_max(seen, id), choices) IS NOT TRUE AS open "
            f"FROM ({arenas}) a LEFT JOIN ({decided}) d ON d.object = a.{subject}::TEXT AND {applies} "
            f"GROUP BY a.{subject}, since, arena, choices, first"
        )
        ruled = (
            f"SELECT *, {choice}::TEXT <> holder AS held FROM {pieces} JOIN ({rulings}) USING ({subject}, since, arena)"
        )
        best = f"first_value({choice}) OVER (PARTITION BY {subject}, since ORDER BY held, rank, {choice})"
        return self.engine.materialize(f"SELECT *, NOT held AND {choice} = {best} AS wins FROM ({ruled})")

    def _judged_backwards(self, prop: PropertyDef, rows: str) -> str | None:
        """One to one: the objects whose winning references point to one target contend for it."""
        if (rivals := self._contested(rows, "target", "object", per_mapping=False)) is None:
            return None
        own = f"FROM {self.engine.materialize(f'FROM ({rows}) SEMI JOIN ({rivals}) USING (object)')}"
        forwards = self._judged(prop, own, "object", "target")
        winning = f"SELECT object, target, mapping, record, arrived, rank, since, until FROM {forwards} WHERE wins"
        return self._judged(prop, winning, "target", "object")

    @staticmethod
    def _losers(prop: PropertyDef, judged: str, rows: str) -> str:
        """An object that loses its target has none meanwhile. Its next best could be taken as well."""
        lost = f"SELECT object, since, until FROM {judged} GROUP BY object, since, until HAVING NOT bool_or(wins)"
        return (
            f"SELECT object, {literal(prop.name)}, record, target, l.since, l.until "
            f"FROM ({rows}) JOIN ({lost}) l USING (object)"
        )

    def _decided(self, prop: PropertyDef, backwards: bool) -> str:
        rows = (
            [decision.id, *(decision.about[key] for key in ("object", "chosen", "candidates"))]
            for decision in self.decisions
            if (decision.about["reference"], decision.about["property"] != prop.name) == (prop.name, backwards)
        )
        return values_sql(_DECISION_COLUMNS, rows)

    @staticmethod
    def _open(judged: str, subject: str, choice: str, type_: str, about: str) -> str:
        """One conflict for each set of candidates, whose id changes with it."""
        candidates = (
            f"SELECT {subject}::TEXT AS subject, choices, {choice}::TEXT AS value, mapping, record, "
            "min(arrived) AS arrived_at, bool_or(wins) AS in_force, min(since) AS since, max(until) AS until "
            f"FROM {judged} WHERE open GROUP BY ALL"
        )
        names = f"{literal(type_)}, subject, {literal(about)}"
        listed = "list(struct_pack(value, mapping, record, arrived_at, in_force) ORDER BY arrived_at, record, value)"
        bounds = nullable_bounds_sql("min(since)", "max(until)")
        return (
            f"SELECT 'c' || sha256(to_json(list_concat([{names}], choices))::TEXT)[:11], {names}, {listed}, {bounds} "
            f"FROM ({candidates}) GROUP BY subject, choices"
        )
