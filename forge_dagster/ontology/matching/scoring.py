"""Scores pairs of records. No other module imports Splink.

A pair's *weight* is the binary logarithm of the odds that it is a match. It is the sum of the model's prior and of the
bits of each field's level. So 0 is a probability of 0.5, and 3.2 is about 0.9.

Splink takes longer to load than a small build takes to run. So a small number of pairs is scored by plain SQL that does
the same arithmetic in the same order, and gives the same weights.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import log2
from typing import Any

import duckdb

from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching.comparisons import MACROS, SAME, ComparedField, scored_fields
from forge_dagster.ontology.matching.features import with_tokens_sql
from forge_dagster.ontology.matching.grams import similarities_table
from forge_dagster.ontology.matching.spec import Weights
from forge_dagster.sql.engine import Engine, SqlError

#: Fewer pairs than this are scored without loading Splink.
MIN_SPLINK_PAIRS = 50_000
#: A pair below this probability is not stored, and counts as 0 in the average between two groups.
NEGLIGIBLE_PROBABILITY = 0.02


def probability_sql(weight: str) -> str:
    """Return SQL for the probability that a weight stands for."""
    return f"(1 / (1 + pow(2, -({weight}))))"


def probability_to_weight(probability: float) -> float:
    return log2(probability / (1 - probability))


def _weight_to_probability(weight: float) -> float:
    return 1 / (1 + 2**-weight)


def splink_settings(fields: Sequence[ComparedField], weights: Weights) -> dict[str, Any]:
    """Return the settings with which Splink gives each level the bits that `weights` has for it."""
    return {
        "link_type": "dedupe_only",
        "probability_two_random_records_match": _weight_to_probability(weights.prior),
        "comparisons": [_splink_comparison(field, weights) for field in scored_fields(fields)],
        "retain_matching_columns": True,
        "retain_intermediate_calculation_columns": True,
    }


def _splink_comparison(field: ComparedField, weights: Weights) -> dict[str, Any]:
    levels: list[dict[str, Any]] = [{"sql_condition": field.is_missing_sql, "is_null_level": True}]
    for level in field.levels:
        bits = weights.levels[field.name][level.name]
        # Splink takes no bits, but two probabilities. Any two whose ratio is 2 ** bits will do.
        settings = {
            "sql_condition": level.condition,
            "m_probability": _weight_to_probability(bits),
            "u_probability": _weight_to_probability(-bits),
        }
        if level.name == SAME and weights.term_frequencies:
            settings |= {"tf_adjustment_column": field.column, "disable_tf_exact_match_detection": True}
        levels.append(settings)
    return {"output_column_name": field.column, "comparison_levels": levels}


@dataclass(frozen=True)
class Scorer:
    """Scores on FORGE's own DuckDB connection, with pairs and term frequencies that FORGE provides."""

    engine: Engine
    fields: Sequence[ComparedField]
    #: A table of the records with their features and a `unique_id`.
    rows: str
    #: The match model's table of frequencies.
    frequencies: str

    def score(self, pairs: str, weights: Weights, min_weight: float | None = None, use_splink: bool = True) -> str:
        """Score a table of `join_key_l` and `join_key_r`, and return a table of the pairs that reach `min_weight`.

        It has the two ids as `l` and `r`, their `weight`, and for each field such as f0 the columns `f0_bits` and
        `f0_level`. Levels count from 0, and -1 means that a value is missing. A text also has `f0_share`, which tells
        how far its similarity is on the way to the next level.
        """
        engine = self.engine
        engine.execute(MACROS)
        texts = [field for field in scored_fields(self.fields) if field.gram_text]
        others = replace(self, fields=[field for field in scored_fields(self.fields) if not field.gram_text])
        paired_ids = f"SELECT unnest([join_key_l, join_key_r]) FROM {pairs}"
        paired_rows = engine.materialize(f"FROM {self.rows} WHERE unique_id IN ({paired_ids})")
        records = engine.materialize(with_tokens_sql(paired_rows, others.fields, self.frequencies))
        is_large = use_splink and engine.count(f"FROM {pairs}") >= MIN_SPLINK_PAIRS
        score_others = others._score_with_splink if is_large else others._score_with_sql
        if not texts:
            return score_others(records, pairs, weights, min_weight)

        query = f"FROM {score_others(records, pairs, weights, None)}"
        for field in texts:
            text_scores = self._text_scores_sql(paired_rows, pairs, field, weights)
            added = f"weight + {field.column}_bits AS weight"
            query = f"SELECT * REPLACE ({added}) FROM ({query}) JOIN ({text_scores}) USING (l, r)"
        if min_weight is not None:
            query = f"FROM ({query}) WHERE weight >= {literal(min_weight)}"
        return engine.materialize(query)

    def _text_scores_sql(self, rows: str, pairs: str, field: ComparedField, weights: Weights) -> str:
        """Return the query for the level, share and bits of a text in each pair.

        Between two levels the bits rise in a straight line, as Winkler proposed, so that the more similar of two
        candidates always scores higher. Splink has no such comparison.
        """
        name, steps = field.column, len(field.levels) - 1
        similarities = similarities_table(self.engine, rows, pairs, field, self.frequencies)
        lookup = self._frequency_lookup_sql(rows, field, weights)
        values = f"SELECT unique_id, {name}, {name}_void, tf_{name} FROM {rows} LEFT JOIN ({lookup}) USING ({name})"
        step = f"least(floor(similarity * {steps}), {steps - 1})"
        levels = (
            f"SELECT join_key_l AS l, join_key_r AS r, tf_{name}_l AS tf_{name}, "
            f"CASE WHEN {field.is_missing_sql} THEN -1 WHEN {name}_l = {name}_r THEN 0 ELSE 1 + {step} END::TINYINT "
            f"AS {name}_level, if({name}_level > 0, similarity * {steps} - {step}, 0) AS {name}_share "
            f"FROM {_both_sides_sql(similarities, f'FROM ({values})')}"
        )
        terms = [interpolated_bits_sql(field, weights), *_rarity_terms(field, weights)]
        return f"SELECT l, r, {name}_level, {name}_share, {' + '.join(terms)} AS {name}_bits FROM ({levels})"

    def _score_with_sql(self, records: str, pairs: str, weights: Weights, min_weight: float | None) -> str:
        """Find each pair's levels, and then add up their bits."""
        fields = scored_fields(self.fields)
        rows = f"FROM {records}"
        kept = ["unique_id_l AS l", "unique_id_r AS r", *map(_level_sql, fields)]
        if weights.term_frequencies:
            for field in filter(_has_frequencies, fields):
                lookup = self._frequency_lookup_sql(records, field, weights)
                rows += f" LEFT JOIN ({lookup}) USING ({field.column})"
                kept.append(f"greatest(tf_{field.column}_l, tf_{field.column}_r) AS tf_{field.column}")
            rows = f"FROM {self.engine.materialize(rows)}"
        levels = self.engine.materialize(f"SELECT {', '.join(kept)} FROM {_both_sides_sql(pairs, rows)}")

        terms = [_double_sql(probability_to_weight(_weight_to_probability(weights.prior)))]
        columns = []
        for field in fields:
            bits = _bits_terms(field, weights)
            terms += bits
            columns += [f"{field.column}_level", f"{' + '.join(bits)} AS {field.column}_bits"]
        scored = f"SELECT l, r, {' + '.join(terms)} AS weight, {', '.join(columns)} FROM {levels}"
        if min_weight is not None:
            scored += f" WHERE weight >= {literal(min_weight)}"
        return self.engine.materialize(scored)

    def _score_with_splink(self, records: str, pairs: str, weights: Weights, min_weight: float | None) -> str:
        from splink import DuckDBAPI, Linker
        from splink.internals.exceptions import SplinkException

        engine, fields = self.engine, scored_fields(self.fields)
        logging.getLogger("splink").setLevel(logging.ERROR)
        database = DuckDBAPI(engine.connection)

        def register(name: str, query: str) -> Any:
            engine.bind(f"_forge_{name}", query)
            return database.register(f"_forge_{name}")

        settings = splink_settings(fields, weights)
        linker = Linker(register("records", f"FROM {records}"), settings, log_level=None, validate_settings=False)
        tables: Any = linker.table_management
        if weights.term_frequencies:
            for field in filter(_has_frequencies, fields):
                lookup = register(f"frequencies_{field.column}", self._frequency_lookup_sql(records, field, weights))
                tables.register_term_frequency_lookup(lookup, field.column)
        tables.register_blocked_pairs_for_predict(register("pairs", f"SELECT *, '0' AS match_key FROM {pairs}"))
        try:
            predicted = linker.inference.predict(threshold_match_weight=min_weight, warning_mode="never")
            return engine.materialize(f"SELECT {_result_columns_sql(fields, weights)} FROM {predicted.physical_name}")
        except SplinkException as error:
            cause = error.__cause__ or error.__context__
            if isinstance(cause, duckdb.Error):
                raise SqlError(cause) from None
            raise error from None
        finally:
            tables.delete_tables_created_by_splink_from_db()

    def _frequency_lookup_sql(self, rows: str, field: ComparedField, weights: Weights) -> str:
        """Return the query for each value's term frequency, from which Splink adds log2(u / frequency) bits.

        The frequencies are scaled so that nothing is added for a value as common as the average one in which two
        records agree. A value that the model has never seen counts as occurring twice, as it does in the pair.
        """
        of_field = f"FROM {self.frequencies} WHERE of = {literal(field.name)}"
        counts = f"SELECT value, records {of_field} AND value IS NOT NULL"
        total = f"(SELECT greatest(records, 2) {of_field} AND value IS NULL)"
        average_count = f"(SELECT greatest(sum(records * records), 4) FROM ({counts})) / {total}"
        u = literal(_weight_to_probability(-weights.levels[field.name][SAME]))
        frequency = f"{u} * greatest(records, 2) / greatest({average_count}, 2) AS tf_{field.column}"
        values = f"SELECT DISTINCT {field.column} FROM {rows} WHERE {field.column} IS NOT NULL"
        return f"SELECT {field.column}, {frequency} FROM ({values}) LEFT JOIN ({counts}) ON value = {field.column}"


def interpolated_bits_sql(field: ComparedField, weights: Weights) -> str:
    """Return SQL for the bits of a pair's level, without rarity. A text is on its way from there to the next level."""
    name, bits = field.column, [weights.levels[field.name][level.name] for level in field.levels]
    # After the last step of similarity comes the first level, that of equal values.
    low, high = (f"({literal(each)}::DOUBLE[])[{name}_level + 1]" for each in (bits, [*bits[1:], bits[0]]))
    between = f"{low} + {name}_share * ({high} - {low})" if field.gram_text else low
    return f"if({name}_level < 0, 0, {between})"


def _has_frequencies(field: ComparedField) -> bool:
    return field.levels[0].name == SAME


def _both_sides_sql(pairs: str, rows: str) -> str:
    """Return the join of a table of pairs with the columns of their two records, which end in _l and _r."""
    left, right = (f"SELECT COLUMNS('(.+)') AS '\\1_{side}' {rows}" for side in "lr")
    return f"{pairs} JOIN ({left}) ON unique_id_l = join_key_l JOIN ({right}) ON unique_id_r = join_key_r"


def _level_sql(field: ComparedField) -> str:
    """Return the column with a pair's level: CASE WHEN <missing> THEN -1 WHEN f0_l = f0_r THEN 0 ... ELSE 3 END."""
    *tested, _ = field.levels
    cases = " ".join(f"WHEN {level.condition} THEN {number}" for number, level in enumerate(tested))
    return f"CASE WHEN {field.is_missing_sql} THEN -1 {cases} ELSE {len(tested)} END::TINYINT AS {field.column}_level"


def _bits_terms(field: ComparedField, weights: Weights) -> list[str]:
    """Return SQL for the bits of a pair's level, and for what the rarity of an equal value adds to them."""
    level, bits = f"{field.column}_level", weights.levels[field.name]
    cases = []
    for number, each in enumerate(field.levels):
        m, u = _weight_to_probability(bits[each.name]), _weight_to_probability(-bits[each.name])
        cases.append(f"WHEN {number} THEN {_double_sql(log2(m / u))}")
    return [f"CASE {level} {' '.join(cases)} ELSE 0 END", *_rarity_terms(field, weights)]


def _rarity_terms(field: ComparedField, weights: Weights) -> list[str]:
    if not weights.term_frequencies or not _has_frequencies(field):
        return []
    u = _weight_to_probability(-weights.levels[field.name][SAME])
    return [f"if({field.column}_level = 0, coalesce({_double_sql(log2(u))} - log2(tf_{field.column}), 0), 0)"]


def _double_sql(number: float) -> str:
    """Write a number as Splink does. DuckDB reads it as a decimal first, which can change its last bit."""
    return f"CAST({number} AS DOUBLE)"


def _result_columns_sql(fields: Sequence[ComparedField], weights: Weights) -> str:
    """Return the select list for Splink's predictions. It numbers levels from the last, and calls them gamma."""
    columns = ["unique_id_l AS l", "unique_id_r AS r", "match_weight AS weight"]
    for field in fields:
        name, last_level = field.column, len(field.levels) - 1
        columns.append(f"if(gamma_{name} < 0, -1, {last_level} - gamma_{name})::TINYINT AS {name}_level")
        bits = f"mw_{name} + mw_tf_adj_{name}" if weights.term_frequencies and _has_frequencies(field) else f"mw_{name}"
        columns.append(f"{bits} AS {name}_bits")
    return ", ".join(columns)
