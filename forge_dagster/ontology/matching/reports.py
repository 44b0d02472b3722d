"""The rows of forge.reviews and forge.merges, and the decisions that cannot be followed."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching.comparisons import ComparedField
from forge_dagster.ontology.matching.edges import decided_pairs_sql
from forge_dagster.ontology.matching.matcher import evidence_sql
from forge_dagster.ontology.matching.scoring import probability_sql
from forge_dagster.ontology.matching.spec import Match
from forge_dagster.sql.engine import empty_table_sql
from forge_dagster.store.records import Decision, active_decisions

_EVIDENCE = f'STRUCT(property {TEXT}, left_value {TEXT}, right_value {TEXT}, "level" {TEXT}, weight DOUBLE)[]'
_PAIR = dict.fromkeys(("left_record", "right_record"), TEXT)
REVIEW_COLUMNS = {
    **dict.fromkeys(("id", "type"), TEXT),
    **_PAIR,
    "probability": "DOUBLE",
    "evidence": _EVIDENCE,
    **dict.fromkeys(("left_object", "right_object"), TEXT),
}
MERGE_COLUMNS = {
    **dict.fromkeys(("type", "event", "object"), TEXT),
    **_PAIR,
    "method": TEXT,
    **dict.fromkeys(("probability", "threshold"), "DOUBLE"),
    "model": TEXT,
    "evidence": _EVIDENCE,
    "decision": "BIGINT",
    "happened_at": INSTANT,
}


@dataclass(frozen=True)
class MatchReports:
    """`objects` names a table of each `record` with its `object` and `mapping`. The others are queries."""

    name: str
    match: Match | None
    fields: Sequence[ComparedField]
    features: str
    edges: str
    objects: str
    decisions: Sequence[Decision]

    def reviews_sql(self) -> str:
        """The best pair of records for each two objects that could still be one."""
        if self.match is None:
            return empty_table_sql(REVIEW_COLUMNS)
        likely = f"FROM ({self.edges}) WHERE {probability_sql('weight')} >= {literal(self.match.never_below)}"
        rejected = f"SELECT one, other FROM ({self._between(decided_pairs_sql(active_decisions(self.decisions)))}) WHERE kind = 'reject'"
        apart = f"FROM ({self._between(likely)}) ANTI JOIN ({rejected}) USING (one, other) WHERE one <> other"
        if self.match.distinct_within:
            distinct = literal(self.match.distinct_within)
            own = f"SELECT DISTINCT object, mapping FROM {self.objects} WHERE mapping IN {distinct}"
            both = f"FROM ({own}) a JOIN ({own}) b USING (mapping) WHERE a.object = p.one AND b.object = p.other"
            apart = f"FROM ({apart}) p WHERE NOT EXISTS ({both})"
        best = "row_number() OVER (PARTITION BY one, other ORDER BY weight DESC, left_record, right_record) = 1"
        name = literal(self.name)
        return self._with_features(
            f"'r' || sha256(to_json([{name}, one::TEXT, other::TEXT])::TEXT)[:11], {name}, left_record, right_record, "
            f"{probability_sql('weight')}, {evidence_sql(self.fields, 'e', 'a', 'b')}, left_object::TEXT, right_object::TEXT",
            f"FROM ({apart}) QUALIFY {best}",
            REVIEW_COLUMNS,
        )

    def events_sql(self, merging: str, splits: str, model: str | None, at: datetime) -> str:
        merges = (
            "SELECT *, 'merge' AS event, if(decision IS NULL, method, 'decision') AS cause "
            f"FROM {merging} JOIN (SELECT record AS left_record, object FROM {self.objects}) USING (left_record)"
        )
        parted = (
            f"SELECT *, 'split' AS event, if(decision IS NULL, 'data', 'decision') AS cause FROM ({splits}) "
            f"LEFT JOIN (FROM ({self.edges}) WHERE method = 'score') USING (left_record, right_record)"
        )
        threshold = literal(self.match.link_above if self.match else None)
        return self._with_features(
            f"{literal(self.name)}, event, e.object::TEXT, left_record, right_record, cause, {probability_sql('weight')}, "
            f"if(weight IS NULL, NULL, {threshold}), if(weight IS NULL, NULL, {literal(model)}), "
            f"{evidence_sql(self.fields, 'e', 'a', 'b')}, decision, {literal(at)}",
            f"FROM ({parted}) UNION ALL BY NAME {merges}",
            MERGE_COLUMNS,
        )

    def ignored_decisions_sql(self) -> str:
        """Data can come to contradict a decision, since records with one primary key cannot be split."""
        reason = "if(kind = 'reject', 'these records give the same key', 'a rejected pair would merge with them')"
        subject = "'decision ' || id || ' on ' || left_record || ' and ' || right_record"
        pairs = self._between(decided_pairs_sql(active_decisions(self.decisions)))
        return f"SELECT 'decisions', {subject}, {reason} FROM ({pairs}) WHERE (one = other) = (kind = 'reject')"

    def _between(self, pairs: str) -> str:
        both = "least(a.object, b.object) AS one, greatest(a.object, b.object) AS other"
        return (
            f"SELECT p.*, a.object AS left_object, b.object AS right_object, {both} FROM ({pairs}) p "
            f"JOIN {self.objects} a ON a.record = left_record JOIN {self.objects} b ON b.record = right_record"
        )

    def _with_features(self, picks: str, edges: str, columns: dict[str, str]) -> str:
        return (
            f"{empty_table_sql(columns)} UNION ALL SELECT {picks} FROM ({edges}) e "
            f"JOIN ({self.features}) a ON a.record = left_record JOIN ({self.features}) b ON b.record = right_record"
        )
