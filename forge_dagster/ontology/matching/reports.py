"""The SQL for what matching tells people: pairs to review, merges and splits, and decisions that it cannot follow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching import rivals
from forge_dagster.ontology.matching.comparisons import ComparedField, scored_fields
from forge_dagster.ontology.matching.edges import decided_pairs_sql
from forge_dagster.ontology.matching.scoring import probability_sql
from forge_dagster.ontology.matching.spec import Match
from forge_dagster.sql.engine import empty_table_sql
from forge_dagster.store.records import Decision, active_decisions

_EVIDENCE_TYPE = f'STRUCT(property {TEXT}, left_value {TEXT}, right_value {TEXT}, "level" {TEXT}, weight DOUBLE)[]'
#: The stored columns of forge.reviews.
REVIEW_COLUMNS = {
    "id": TEXT,
    "type": TEXT,
    "left_record": TEXT,
    "right_record": TEXT,
    "probability": "DOUBLE",
    "evidence": _EVIDENCE_TYPE,
    "left_object": TEXT,
    "right_object": TEXT,
}
#: The stored columns of forge.merges.
MERGE_COLUMNS = {
    "type": TEXT,
    "event": TEXT,
    "object": TEXT,
    "left_record": TEXT,
    "right_record": TEXT,
    "method": TEXT,
    "probability": "DOUBLE",
    "threshold": "DOUBLE",
    "model": TEXT,
    "evidence": _EVIDENCE_TYPE,
    "decision": "BIGINT",
    "happened_at": INSTANT,
}


def evidence_sql(fields: Sequence[ComparedField], edge: str, left: str, right: str) -> str:
    """Return SQL for the list of what speaks for and against an edge. It is NULL for a decision or the crosswalk.

    `edge` is the alias of a table of edges, and `left` and `right` are those of its two records' features. An item is:

        {property: 'name', left_value: 'Meier', right_value: 'Meyer', level: 'one slip', weight: 7.2}

    There is one for each property. One for a property's detail, or for the pair's rank, is added where it applies.
    """

    def item(name: str, one: str, other: str, level: str, bits: str) -> str:
        return f"{{property: {name}, left_value: {one}, right_value: {other}, level: {level}, weight: {bits}::DOUBLE}}"

    def graded_item(number: int, name: str, one: str, other: str, levels: Sequence[str]) -> str:
        # Levels count from -1, and lists in SQL from 1.
        level = f"{literal(['missing', *levels])}[{edge}.grades[{number}] + 2]"
        return item(literal(name), one, other, level, f"{edge}.bits[{number}]")

    def if_graded(number: int, evidence: str) -> str:
        return f"if({edge}.grades[{number}] >= 0, {evidence}, NULL)"

    items = []
    for number, field in enumerate(scored_fields(fields), 1):
        shown = field.column if field.is_detail else f"{field.column}_given"
        levels = [level.name for level in field.levels]
        evidence = graded_item(number, field.property_name, f"{left}.{shown}", f"{right}.{shown}", levels)
        items.append(if_graded(number, evidence) if field.is_detail else evidence)
    rank = len(items) + 1
    items.append(if_graded(rank, graded_item(rank, rivals.RIVALS, "NULL::TEXT", "NULL::TEXT", rivals.LEVELS)))
    scored = f"list_filter([{', '.join(items)}], lambda item: item IS NOT NULL)"
    shared_key = item(f"{edge}.property", f"{edge}.value", f"{edge}.value", "'same'", "NULL")
    return f"CASE {edge}.method WHEN 'score' THEN {scored} WHEN 'key' THEN [{shared_key}] END"


def with_review_reason_sql(reviews: str, link_above: float) -> str:
    """Add to the stored reviews of a type the `reason` why each waits for a person."""
    outvoted = literal("other records of the two objects do not match each other")
    uncertain = literal("the probability is below link_above")
    return f"SELECT *, if(probability >= {literal(link_above)}, {outvoted}, {uncertain}) AS reason FROM ({reviews})"


@dataclass(frozen=True)
class MatchReports:
    """Writes those queries for one type, once its records have been clustered."""

    type_name: str
    match: Match | None
    fields: Sequence[ComparedField]
    #: The queries for the records' features, and for the edges.
    features: str
    edges: str
    #: A table of each `record` with its `object` and `mapping`.
    objects: str
    decisions: Sequence[Decision]

    def reviews_sql(self) -> str:
        """Return the query for the most probable pair of records between each two objects that could still be one."""
        if self.match is None:
            return empty_table_sql(REVIEW_COLUMNS)
        probability = probability_sql("weight")
        likely = self._with_objects(f"FROM ({self.edges}) WHERE {probability} >= {literal(self.match.never_below)}")
        rejected = f"SELECT one, other FROM ({self._decided_pairs_sql()}) WHERE kind = 'reject'"
        candidates = f"FROM ({likely}) ANTI JOIN ({rejected}) USING (one, other) WHERE one <> other"
        if self.match.distinct_within:
            # Two objects cannot be one if both have a record of a mapping without duplicates.
            distinct = literal(self.match.distinct_within)
            mappings = f"SELECT DISTINCT object, mapping FROM {self.objects} WHERE mapping IN {distinct}"
            shared_mapping = (
                f"FROM ({mappings}) a JOIN ({mappings}) b USING (mapping) WHERE a.object = p.one AND b.object = p.other"
            )
            candidates = f"FROM ({candidates}) p WHERE NOT EXISTS ({shared_mapping})"
        is_best = "row_number() OVER (PARTITION BY one, other ORDER BY weight DESC, left_record, right_record) = 1"
        values = {
            "id": f"'r' || sha256(to_json([{literal(self.type_name)}, one::TEXT, other::TEXT])::TEXT)[:11]",
            "left_object": "left_object::TEXT",
            "right_object": "right_object::TEXT",
        }
        return self._report_sql(REVIEW_COLUMNS, values, f"FROM ({candidates}) QUALIFY {is_best}")

    def events_sql(self, merges: str, splits: str | None, model_version: str | None, at: datetime) -> str:
        """Return the query for this build's rows in forge.merges.

        `causes` provides the queries for the merges and the splits. A first build has no splits.
        """
        events = (
            "SELECT *, 'merge' AS event "
            f"FROM ({merges}) JOIN (SELECT record AS left_record, object FROM {self.objects}) USING (left_record)"
        )
        if splits:
            split_events = (
                f"SELECT *, 'split' AS event FROM ({splits}) "
                f"LEFT JOIN (FROM ({self.edges}) WHERE method = 'score') USING (left_record, right_record)"
            )
            events = f"FROM ({split_events}) UNION ALL BY NAME {events}"
        threshold = self.match.link_above if self.match else None
        values = {
            "event": "event",
            "object": "e.object::TEXT",
            "method": "cause",
            "threshold": f"if(weight IS NULL, NULL, {literal(threshold)})",
            "model": f"if(weight IS NULL, NULL, {literal(model_version)})",
            "decision": "decision",
            "happened_at": literal(at),
        }
        return self._report_sql(MERGE_COLUMNS, values, events)

    def ignored_decisions_sql(self) -> str:
        """Return the query for rejected pairs that are one object and confirmed pairs that are not.

        New data can cause either, since records with the same primary key cannot be split.
        """
        subject = "'decision ' || id || ' on ' || left_record || ' and ' || right_record"
        reason = "if(kind = 'reject', 'these records give the same key', 'a rejected pair would merge with them')"
        is_ignored = "(one = other) = (kind = 'reject')"
        return f"SELECT 'decisions', {subject}, {reason} FROM ({self._decided_pairs_sql()}) WHERE {is_ignored}"

    def _decided_pairs_sql(self) -> str:
        return self._with_objects(decided_pairs_sql(active_decisions(self.decisions)))

    def _with_objects(self, pairs: str) -> str:
        """Add to pairs of records their `left_object` and `right_object`, and the two in order as `one` and `other`."""
        in_order = "least(a.object, b.object) AS one, greatest(a.object, b.object) AS other"
        return (
            f"SELECT p.*, a.object AS left_object, b.object AS right_object, {in_order} FROM ({pairs}) p "
            f"JOIN {self.objects} a ON a.record = left_record JOIN {self.objects} b ON b.record = right_record"
        )

    def _report_sql(self, columns: Mapping[str, str], values: Mapping[str, str], edges: str) -> str:
        """Return a query with a row for each edge `e`. `values` has the SQL of this report's own columns."""
        all_values = {
            "type": literal(self.type_name),
            "left_record": "left_record",
            "right_record": "right_record",
            "probability": probability_sql("weight"),
            "evidence": evidence_sql(self.fields, "e", "a", "b"),
            **values,
        }
        # The empty table gives the columns their names and types.
        return (
            f"{empty_table_sql(columns)} UNION ALL SELECT {', '.join(all_values[name] for name in columns)} "
            f"FROM ({edges}) e JOIN ({self.features}) a ON a.record = left_record "
            f"JOIN ({self.features}) b ON b.record = right_record"
        )
