"""Fuzzy matching of one type's records: makes a model, and gives the pairs that it scores highly enough to matter."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from forge_dagster.core.errors import ForgeError
from forge_dagster.core.quoting import literal
from forge_dagster.core.wording import pluralize
from forge_dagster.ontology.matching.blocking import Blocker, pair_budget, propose_rules, rule_label
from forge_dagster.ontology.matching.comparisons import ComparedField, scored_fields
from forge_dagster.ontology.matching.edges import EDGE_COLUMNS
from forge_dagster.ontology.matching.features import compared_fields, term_frequencies_sql
from forge_dagster.ontology.matching.scoring import Scorer, probability_to_weight
from forge_dagster.ontology.matching.spec import Match, Weights
from forge_dagster.sql.engine import Engine, empty_table_sql

#: A pair below this probability counts as 0 in a group's average, and is not kept.
NEGLIGIBLE = 0.02
#: Without `max_pairs`: the most pairs that one value may give, and how far all may exceed the budget.
MOST_PAIRS_OF_VALUE, OVER_BUDGET = 2_000_000, 10
#: So many records with a value that the model takes for unique have outgrown it.
SURGE = 20


@dataclass(frozen=True)
class MatchModel:
    """`frequencies` names a table, with the blocks that are too large. `shortfall` says why weights are defaults."""

    weights: Weights
    frequencies: str
    shortfall: str = ""


class Matcher:
    """`features` is a query for every record's normal forms."""

    def __init__(self, engine: Engine, name: str, match: Match, features: str) -> None:
        self._engine, self._name, self._match = engine, name, match
        self.fields = compared_fields(match)
        self._graded = scored_fields(self.fields)
        self.rows = engine.materialize(
            f"SELECT row_number() OVER (ORDER BY record) - 1 AS unique_id, * FROM ({features})"
        )
        self._pairs: str | None = None

    @cached_property
    def record_count(self) -> int:
        return self._engine.count(f"FROM {self.rows}")

    @cached_property
    def mappings(self) -> list[str]:
        """Those that have records."""
        return [name for (name,) in self._engine.rows(f"SELECT DISTINCT mapping FROM {self.rows} ORDER BY 1")]

    def model_from_weights(self, weights: Weights) -> MatchModel:
        """Weights from a file, with the frequencies of today's records."""
        sizes = self._blocks(weights).block_sizes_table() if not self._match.block else None
        return MatchModel(weights, self._frequencies(sizes, weights.largest_block))

    def train(self) -> MatchModel:
        from forge_dagster.ontology.matching import training

        weights, sizes = training.default_weights(self._name, self.fields, self.record_count), None
        if not self._match.block:
            weights = weights.model_copy(update={"blocks": tuple(propose_rules(self._graded))})
            blocks = self._blocks(weights)
            sizes = blocks.block_sizes_table()
            largest = blocks.largest_block_within_budget(sizes, self._match.max_pairs or pair_budget(self.record_count))
            weights = weights.model_copy(update={"largest_block": largest})
        model = MatchModel(weights, self._frequencies(sizes, weights.largest_block))
        if self.record_count < training.MIN_RECORDS:
            return MatchModel(
                weights, model.frequencies, f"{pluralize(self.record_count, 'record')} are too few to train on"
            )
        if len(self._graded) - len(self.empty_fields) < 2:
            return MatchModel(weights, model.frequencies, "training needs two properties with values")
        self._pairs = self.blocked_pairs(model, None)
        weights, enough = training.train(self.scorer(model), weights, self._pairs, self._match.distinct_within)
        return MatchModel(
            weights, model.frequencies, "" if enough else "the records hold too few duplicates to train on"
        )

    @cached_property
    def empty_fields(self) -> list[str]:
        [counts] = self._engine.rows(f"SELECT {', '.join(f'count({f.column})' for f in self._graded)} FROM {self.rows}")
        return [field.name for field, count in zip(self._graded, counts, strict=True) if not count]

    def find_surged_value(self, model: MatchModel) -> tuple[str, int] | None:
        """A property with a value that has become far more common than the model knows, and its records."""
        known = f"SELECT of, value, records AS known FROM {model.frequencies}"
        counts = " UNION ALL ".join(
            f"SELECT {literal(field.name)} AS of, {field.column} AS value, count(*) AS records FROM {self.rows} "
            f"WHERE NOT {field.column}_void AND value IS NOT NULL GROUP BY value HAVING count(*) >= {SURGE}"
            for field in self._graded
        )
        growth = max(1, self.record_count / max(model.weights.records, 1))
        surged = f"FROM ({counts}) LEFT JOIN ({known}) USING (of, value) "
        surged += f"WHERE records >= {SURGE * growth / 2} * greatest(known, 2)"
        return next(iter(self._engine.rows(f"SELECT of, records FROM ({surged}) ORDER BY 2 DESC, 1 LIMIT 1")), None)

    def scorer(self, model: MatchModel) -> Scorer:
        return Scorer(self._engine, self.fields, self.rows, model.frequencies)

    def pairs_to_score(self, model: MatchModel, touched: str | None) -> str:
        """A table of those to score: of all records, or of the records in a table."""
        if touched:
            touched = self._engine.materialize(f"FROM {self.rows} SEMI JOIN {touched} USING (record)")
        return self._pairs or self.blocked_pairs(model, touched)

    def score_edges(self, model: MatchModel, pairs: str) -> str:
        if not self._engine.exists(f"FROM {pairs}"):
            return empty_table_sql(EDGE_COLUMNS)
        least = probability_to_weight(max(min(NEGLIGIBLE, self._match.never_below), 1e-6)) - 1e-6
        return self.edges_sql(self.scorer(model).score(pairs, model.weights, least))

    def edges_sql(self, scored: str) -> str:
        grades, bits = (", ".join(f"{field.column}_{part}" for field in self._graded) for part in ("grade", "bits"))
        return (
            "SELECT a.record AS left_record, b.record AS right_record, 'score' AS method, round(weight, 9) AS weight, "
            f"[{grades}]::INTEGER[] AS grades, [round(each, 2) FOR each IN [{bits}]] AS bits, "
            "NULL::TEXT AS property, NULL::TEXT AS value "
            f"FROM {scored} JOIN {self.rows} a ON a.unique_id = l JOIN {self.rows} b ON b.unique_id = r"
        )

    def blocked_pairs(self, model: MatchModel, touched: str | None) -> str:
        """A table of the pairs to score. They are counted before they are made."""
        blocks, closed = self._blocks(model.weights), f"FROM {model.frequencies}"
        members = blocks.members_table(closed, touched)
        pairs = f"SELECT count(*) * (count(*) - 1) // 2 AS pairs FROM {members} GROUP BY block"
        [(most, total)] = self._engine.rows(f"SELECT coalesce(max(pairs), 0), coalesce(sum(pairs), 0) FROM ({pairs})")
        limit = self._match.max_pairs
        if limit and self._match.block:
            too_many = total > limit
        else:
            too_many = total > OVER_BUDGET * max(limit or 0, pair_budget(self.record_count), 1_000_000)
            too_many |= most > max(MOST_PAIRS_OF_VALUE, model.weights.largest_block**2)
        if too_many:
            raise self._explosion(blocks, closed, total)
        return self._engine.materialize(blocks.pairs_sql(members, touched, self._match.distinct_within))

    def _explosion(self, blocks: Blocker, closed: str, total: int) -> ForgeError:
        sizes = f"FROM {blocks.block_sizes_table()} ANTI JOIN ({closed}) USING (of, value)"
        [(rule, value, records)] = self._engine.rows(f"{sizes} ORDER BY records DESC, of, value LIMIT 1")
        what, redacted = (
            f"The blocks would give {total:,} pairs: {records:,} records share {shared} in the block {rule}."
            for shared in (f'"{value}"', "one value")
        )
        if self._match.block:
            location = self._match.at("block", [rule_label(each) for each in self._match.block].index(rule))
            hint = "Map that value to NULL, add a property to the block, or set max_pairs."
        else:
            location = self._match.at()
            hint = f"The data has outgrown its match model. Run forge match train {self._name}."
        error = ForgeError(what, location, hint)
        error.redacted = f"{redacted} {hint}"
        return error

    def _blocks(self, weights: Weights) -> Blocker:
        return Blocker(self._engine, self.fields, self._match.block or weights.blocks, self.rows)

    def _frequencies(self, sizes: str | None, largest: int) -> str:
        closed = f" UNION ALL FROM {sizes} WHERE records > {largest}" if sizes else ""
        return self._engine.materialize(term_frequencies_sql(self.rows, self.fields) + closed)


def evidence_sql(fields: Sequence[ComparedField], edge: str, left: str, right: str) -> str:
    """SQL for what speaks for and against an edge's pair. `left` and `right` are its records' features."""

    def entry(name: str, one: str, other: str, level: str, bits: str) -> str:
        return f"{{property: {name}, left_value: {one}, right_value: {other}, level: {level}, weight: {bits}::DOUBLE}}"

    scored = [
        entry(
            literal(field.name),
            f"{left}.{field.column}_given",
            f"{right}.{field.column}_given",
            f"{literal(['missing', *(grade.name for grade in field.levels)])}[{edge}.grades[{number}] + 2]",
            f"{edge}.bits[{number}]",
        )
        for number, field in enumerate(scored_fields(fields), 1)
    ]
    shared = entry(f"{edge}.property", f"{edge}.value", f"{edge}.value", "'same'", "NULL")
    return f"CASE {edge}.method WHEN 'score' THEN [{', '.join(scored)}] WHEN 'key' THEN [{shared}] END"
