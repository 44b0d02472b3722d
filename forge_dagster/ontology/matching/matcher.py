"""Fuzzy matching for one type: makes a match model, chooses the pairs of records to compare, and scores them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import ErrorCode, ForgeError
from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching import rivals
from forge_dagster.ontology.matching.blocking import (
    SMALL_BLOCK,
    WHOLE_RECORD,
    Blocker,
    pair_budget,
    propose_rules,
    rule_label,
)
from forge_dagster.ontology.matching.comparison_kinds import EDITION
from forge_dagster.ontology.matching.comparisons import scored_fields
from forge_dagster.ontology.matching.edges import EDGE_COLUMNS, decided_pairs_sql
from forge_dagster.ontology.matching.features import compared_fields, term_frequencies_sql
from forge_dagster.ontology.matching.grams import gram_frequencies_sql
from forge_dagster.ontology.matching.large_blocks import blocks_of_matches
from forge_dagster.ontology.matching.scoring import NEGLIGIBLE_PROBABILITY, Scorer, probability_to_weight
from forge_dagster.ontology.matching.spec import Match, Weights
from forge_dagster.sql.engine import Engine, empty_table_sql
from forge_dagster.store.records import Decision, active_decisions

#: Unless the user sets both `block` and `max_pairs`, a build is refused if one block gives more pairs than this,
MAX_PAIRS_OF_ONE_BLOCK = 2_000_000
#: or if all blocks together give this many times the budget.
MAX_TIMES_BUDGET = 10
#: Blocks are narrowed to what the matches need only if that saves time, and the sample has enough matches to show it.
MIN_PAIRS_TO_NARROW = 1_000_000
MIN_MATCHES_TO_NARROW = 500
#: Fewer equal records than this are no news. Records that have only a common surname are equal too.
MIN_COPIES = 100
#: A value that the model takes for unique has surged once this many records have it.
SURGE_RECORDS = 20


@dataclass(frozen=True)
class MatchModel:
    """All that a pair's score depends on, besides its two records. It is made once and then frozen."""

    weights: Weights
    #: A table of how common each value and word is. It also lists the blocks that are too large to be used.
    frequencies: str
    #: Why the weights are defaults, and not trained. Empty if they are trained.
    shortfall: str = ""


class SurgedValue(NamedTuple):
    """Says that many records now share a value of this property."""

    property: str
    records: int


class Matcher:
    """Matches the records of one type. `features` is the query for each record's features, of the model's `edition`.

    With a frozen model, `pairs_to_score` gives the candidates of some records, and `score_edges` scores any pairs.
    """

    def __init__(self, engine: Engine, type_name: str, match: Match, features: str, edition: int = EDITION) -> None:
        self._engine = engine
        self._type_name = type_name
        self._match = match
        self.fields = compared_fields(match, edition)
        self._scored_fields = scored_fields(self.fields)
        self._main_fields = [field for field in self._scored_fields if not field.is_detail]
        #: A table of the features, with the records numbered in sorted order as `unique_id`.
        self.rows = engine.materialize(
            f"SELECT row_number() OVER (ORDER BY record) - 1 AS unique_id, * FROM ({features})"
        )
        #: The table of all blocked pairs, if training has made it already.
        self._all_pairs: str | None = None

    @cached_property
    def record_count(self) -> int:
        return self._engine.count(f"FROM {self.rows}")

    @cached_property
    def mappings(self) -> list[str]:
        """The mappings that have records."""
        return [name for (name,) in self._engine.rows(f"SELECT DISTINCT mapping FROM {self.rows} ORDER BY 1")]

    @cached_property
    def empty_fields(self) -> list[str]:
        """The compared properties for which no record has a value."""
        count_values = ", ".join(f"count({field.column})" for field in self._main_fields)
        [counts] = self._engine.rows(f"SELECT {count_values} FROM {self.rows}")
        return [field.name for field, count in zip(self._main_fields, counts, strict=True) if not count]

    def model_from_weights(self, weights: Weights) -> MatchModel:
        """Return a model with the weights from a file, and the frequencies of today's records."""
        return self._with_blocks_of_matches(MatchModel(weights, self.frequencies_table(weights)))

    def frequencies_table(self, weights: Weights) -> str:
        """Return a table of how many records have each value, each word and each block that is too large."""
        return self._frequencies_table(
            None if self._match.block else self._blocker(weights).block_sizes_table(), weights
        )

    def train(self, decisions: Sequence[Decision] = ()) -> MatchModel:
        """Return a model that is trained on the records, or has default weights if they do not suffice for that.

        Confirmed and rejected pairs among the `decisions` serve as labels.
        """
        # Training needs NumPy, which builds with a frozen model can do without.
        from forge_dagster.ontology.matching.training import trainer

        model, block_sizes = self._with_blocks(trainer.default_weights(self._type_name, self.fields, self.record_count))
        members, pairs = self._members_and_pairs(model, None)
        self._all_pairs, labelled = pairs, self.labelled_pairs(decisions)
        with self._engine.scratch():
            weights, shortfall, matches = trainer.train(
                self.scorer(model), model.weights, pairs, labelled, self._match.distinct_within
            )
            largest_block = self._largest_useful_block(weights, members, pairs, matches)
        self._engine.execute(f"DROP TABLE {members}")
        frequencies = model.frequencies
        if largest_block < weights.largest_block:
            self._forget_all_pairs()
            weights = weights.model_copy(update={"largest_block": largest_block})
            frequencies = self._frequencies_table(block_sizes, weights)
        return self._with_blocks_of_matches(MatchModel(weights, frequencies, shortfall))

    def _largest_useful_block(self, weights: Weights, members: str, pairs: str, matches: str | None) -> int:
        """Return a lower limit for the size of blocks if the large ones add many pairs, but no match to the sample."""
        count = self._engine.count
        if self._match.block or self._match.max_pairs or matches is None:
            return weights.largest_block
        if count(f"FROM {pairs}") < MIN_PAIRS_TO_NARROW or count(f"FROM {matches}") < MIN_MATCHES_TO_NARROW:
            return weights.largest_block
        return max(SMALL_BLOCK, 2 * self._blocker(weights).largest_block_needed(members, matches))

    def labelled_pairs(self, decisions: Sequence[Decision]) -> str:
        """Return a table of the decided pairs whose records still exist, each with whether it `is_match`."""
        ids = "a.unique_id, b.unique_id"
        return self._engine.materialize(
            f"SELECT least({ids}) AS join_key_l, greatest({ids}) AS join_key_r, kind = 'confirm' AS is_match "
            f"FROM ({decided_pairs_sql(active_decisions(decisions))}) "
            f"JOIN {self.rows} a ON a.record = left_record JOIN {self.rows} b ON b.record = right_record"
        )

    def _with_blocks(self, weights: Weights) -> tuple[MatchModel, str | None]:
        """Return a model with these weights. Unless the user wrote blocking rules, choose some that fit the budget.

        In that case it comes with the table of the blocks' sizes.
        """
        if self._match.block:
            return self.model_from_weights(weights), None
        weights = weights.model_copy(update={"blocks": tuple(propose_rules(self._scored_fields))})
        blocker = self._blocker(weights)
        block_sizes = blocker.block_sizes_table()
        budget = self._match.max_pairs or pair_budget(self.record_count)
        weights = weights.model_copy(update={"largest_block": blocker.largest_block_within_budget(block_sizes, budget)})
        return MatchModel(weights, self._frequencies_table(block_sizes, weights)), block_sizes

    def _frequencies_table(self, block_sizes: str | None, weights: Weights) -> str:
        parts = [term_frequencies_sql(self.rows, self.fields)]
        parts += [gram_frequencies_sql(self.rows, field) for field in self.fields if field.gram_text]
        if block_sizes:
            parts.append(f"FROM {block_sizes} WHERE records > {weights.largest_block}")
        return self._engine.materialize(" UNION ALL ".join(parts))

    def _with_blocks_of_matches(self, model: MatchModel) -> MatchModel:
        """Return a model that no longer leaves out the large blocks whose records match each other."""
        match = self._match
        if match.block or match.max_pairs or model.weights.edition == 1:
            return model
        kept = blocks_of_matches(self._blocker(model.weights), self.scorer(model), model.weights, match.distinct_within)
        if not self._engine.exists(f"FROM {kept}"):
            return model
        self._forget_all_pairs()
        frequencies = self._engine.materialize(f"FROM {model.frequencies} ANTI JOIN {kept} USING (of, value)")
        return replace(model, frequencies=frequencies)

    def _forget_all_pairs(self) -> None:
        """Free the pairs that training has made, once the blocks have changed."""
        if self._all_pairs:
            self._engine.execute(f"DROP TABLE {self._all_pairs}")
        self._all_pairs = None

    def count_uncompared_copies(self, model: MatchModel) -> int:
        """Return the size of the largest group of records that are equal in everything, and too many to be compared."""
        left_out = f"SELECT value FROM {model.frequencies} WHERE of = {literal(rule_label((WHOLE_RECORD,)))}"
        if not self._engine.exists(left_out):
            return 0
        has_value = " OR ".join(
            f"NOT {field.column}_void" for field in self._main_fields if field.identifies or field.gram_text
        )
        rows = f"(FROM {self.rows} WHERE {has_value or 'true'})"
        copies = self._blocker(model.weights).block_values_sql((WHOLE_RECORD,), rows)
        sizes = f"SELECT count(*) AS n FROM ({copies}) SEMI JOIN ({left_out}) USING (value) GROUP BY value"
        return int(self._engine.value(f"SELECT coalesce(max(n), 0) FROM ({sizes}) WHERE n >= {MIN_COPIES}"))

    def find_surged_value(self, model: MatchModel) -> SurgedValue | None:
        """Look for a value that is ten times as common as when the model was made, allowing for overall growth.

        The model still takes it for rare, and so gives too many bits to the records that share it.
        """
        counts = " UNION ALL ".join(
            f"SELECT {literal(field.name)} AS of, {field.column} AS value, count(*) AS records FROM {self.rows} "
            f"WHERE NOT {field.column}_void AND value IS NOT NULL GROUP BY value HAVING count(*) >= {SURGE_RECORDS}"
            for field in self._main_fields
        )
        frozen_counts = f"SELECT of, value, records AS known FROM {model.frequencies}"
        growth = max(1, self.record_count / max(model.weights.records, 1))
        surged = (
            f"FROM ({counts}) LEFT JOIN ({frozen_counts}) USING (of, value) "
            f"WHERE records >= {SURGE_RECORDS * growth / 2} * greatest(known, 2)"
        )
        worst = self._engine.rows(f"SELECT of, records FROM ({surged}) ORDER BY 2 DESC, 1 LIMIT 1")
        return SurgedValue(*worst[0]) if worst else None

    def pairs_to_score(self, model: MatchModel, changed_records: str | None) -> str:
        """Return a table of the pairs that involve one of the records in a table, or of all pairs if that is None."""
        if self._all_pairs:
            return self._all_pairs
        if changed_records is None:
            return self.blocked_pairs(model, None)
        changed_rows = self._engine.materialize(f"FROM {self.rows} SEMI JOIN {changed_records} USING (record)")
        return self.blocked_pairs(model, changed_rows)

    def blocked_pairs(self, model: MatchModel, changed_rows: str | None) -> str:
        """Return a table of the pairs that the model's blocks give. Raise before making them if there are too many."""
        members, pairs = self._members_and_pairs(model, changed_rows)
        self._engine.execute(f"DROP TABLE {members}")
        return pairs

    def _members_and_pairs(self, model: MatchModel, changed_rows: str | None) -> tuple[str, str]:
        blocker = self._blocker(model.weights)
        members = blocker.members_table(model.frequencies, changed_rows)
        sizes = f"SELECT count(*) AS size, count_if(NOT looks_up) AS idle FROM {members} GROUP BY block"
        per_block = f"SELECT (size * (size - 1) - idle * (idle - 1)) // 2 AS pairs FROM ({sizes})"
        [(most, total)] = self._engine.rows(
            f"SELECT coalesce(max(pairs), 0), coalesce(sum(pairs), 0) FROM ({per_block})"
        )
        if self._are_too_many(model, total, most):
            raise self._too_many_pairs_error(blocker, f"FROM {model.frequencies}", total)
        return members, self._engine.materialize(blocker.pairs_sql(members, changed_rows, self._match.distinct_within))

    def _blocker(self, weights: Weights) -> Blocker:
        return Blocker(self._engine, self.fields, self._match.block or weights.blocks, self.rows)

    def _are_too_many(self, model: MatchModel, total: int, most_of_one_block: int) -> bool:
        max_pairs = self._match.max_pairs
        if max_pairs and self._match.block:
            return total > max_pairs
        if total > MAX_TIMES_BUDGET * max(max_pairs or 0, pair_budget(self.record_count), 1_000_000):
            return True
        return most_of_one_block > max(MAX_PAIRS_OF_ONE_BLOCK, model.weights.largest_block**2)

    def _too_many_pairs_error(self, blocker: Blocker, excluded: str, total: int) -> ForgeError:
        """Return an error that names the largest block, and the value that its records share."""
        blocks = f"FROM {blocker.block_sizes_table()} ANTI JOIN ({excluded}) USING (of, value)"
        [(label, value, records)] = self._engine.rows(f"{blocks} ORDER BY records DESC, of, value LIMIT 1")
        if self._match.block:
            location = self._match.at("block", [rule_label(rule) for rule in self._match.block].index(label))
            hint = "Map that value to NULL, add a property to the block, or set max_pairs."
        else:
            location = self._match.at()
            hint = f"The data has outgrown its match model. Run forge match train {self._type_name}."

        def message(shared: str) -> str:
            return f"The blocks would give {total:,} pairs: {records:,} records share {shared} in the block {label}."

        fields = {"type": self._type_name, "block": label, "pairs": total}
        error = ForgeError(message(f'"{value}"'), location, hint, code=ErrorCode.LIMIT_EXCEEDED, fields=fields)
        error.redacted = f"{message('one value')} {hint}"
        return error

    def scorer(self, model: MatchModel) -> Scorer:
        return Scorer(self._engine, self.fields, self.rows, model.frequencies)

    def score_edges(self, model: MatchModel, pairs: str) -> str:
        """Score a table of pairs, and return the query for the edges that can matter, before `rivals` ranks them."""
        if not self._engine.exists(f"FROM {pairs}"):
            return empty_table_sql(EDGE_COLUMNS)
        # A probability of 0 has no weight, and rounding must not lose a pair that is exactly at the threshold.
        min_probability = max(min(NEGLIGIBLE_PROBABILITY, self._match.never_below), 1e-6)
        min_weight = probability_to_weight(min_probability) - rivals.most_bits(model.weights) - 1e-6
        return self.edges_sql(self.scorer(model).score(pairs, model.weights, min_weight))

    def edges_sql(self, scored: str) -> str:
        """Return the query that turns a table from `Scorer.score` into the `EDGE_COLUMNS`."""
        levels = ", ".join(f"{field.column}_level" for field in self._scored_fields)
        bits = ", ".join(f"{field.column}_bits" for field in self._scored_fields)
        return (
            "SELECT a.record AS left_record, b.record AS right_record, 'score' AS method, round(weight, 9) AS weight, "
            f"[{levels}]::INTEGER[] AS grades, [round(each, 2) FOR each IN [{bits}]] AS bits, "
            "NULL::TEXT AS property, NULL::TEXT AS value "
            f"FROM {scored} JOIN {self.rows} a ON a.unique_id = l JOIN {self.rows} b ON b.unique_id = r"
        )
