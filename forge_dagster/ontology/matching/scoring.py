"""Scores pairs of records with Splink. No other module imports it.

A pair's *weight* is the binary logarithm of the odds that it is a match. It is the sum of the model's prior and of the
bits of each field's level. So 0 is a probability of 0.5, and 3.2 is about 0.9.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from math import log2
from typing import Any

import duckdb

from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching.comparisons import MACROS, SAME, ComparedField, scored_fields
from forge_dagster.ontology.matching.features import with_tokens_sql
from forge_dagster.ontology.matching.spec import Weights
from forge_dagster.sql.engine import Engine, SqlError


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
    """Runs Splink on FORGE's own DuckDB connection, with pairs and term frequencies that FORGE provides."""

    engine: Engine
    fields: Sequence[ComparedField]
    #: A table of the records with their features and a `unique_id`.
    rows: str
    #: The match model's table of frequencies.
    frequencies: str

    def score(self, pairs: str, weights: Weights, min_weight: float | None = None) -> str:
        """Score a table of `join_key_l` and `join_key_r`, and return a table of the pairs that reach `min_weight`.

        It has the two ids as `l` and `r`, their `weight`, and for each field such as f0 the columns `f0_bits` and
        `f0_level`. Levels count from 0, and -1 means that a value is missing.
        """
        from splink import DuckDBAPI, Linker
        from splink.internals.exceptions import SplinkException

        engine, fields = self.engine, scored_fields(self.fields)
        engine.execute(MACROS)
        paired_ids = f"SELECT unnest([join_key_l, join_key_r]) FROM {pairs}"
        paired_rows = engine.materialize(f"FROM {self.rows} WHERE unique_id IN ({paired_ids})")
        records = engine.materialize(with_tokens_sql(paired_rows, fields, self.frequencies))
        logging.getLogger("splink").setLevel(logging.ERROR)
        database = DuckDBAPI(engine.connection)

        def register(name: str, query: str) -> Any:
            engine.bind(f"_forge_{name}", query)
            return database.register(f"_forge_{name}")

        settings = splink_settings(fields, weights)
        linker = Linker(register("records", f"FROM {records}"), settings, log_level=None, validate_settings=False)
        tables: Any = linker.table_management
        if weights.term_frequencies:
            for field in fields:
                lookup = register(
                    f"frequencies_{field.column}", self._frequency_lookup_sql(paired_rows, field, weights)
                )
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


def _result_columns_sql(fields: Sequence[ComparedField], weights: Weights) -> str:
    """Return the select list for Splink's predictions. It numbers levels from the last, and calls them gamma."""
    columns = ["unique_id_l AS l", "unique_id_r AS r", "match_weight AS weight"]
    for field in fields:
        name, last_level = field.column, len(field.levels) - 1
        columns.append(f"if(gamma_{name} < 0, -1, {last_level} - gamma_{name})::TINYINT AS {name}_level")
        bits = f"mw_{name} + mw_tf_adj_{name}" if weights.term_frequencies else f"mw_{name}"
        columns.append(f"{bits} AS {name}_bits")
    return ", ".join(columns)
