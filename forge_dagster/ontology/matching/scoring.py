"""Scores pairs of records with Splink."""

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
    return f"(1 / (1 + pow(2, -({weight}))))"


def probability_to_weight(chance: float) -> float:
    return log2(chance / (1 - chance))


def _chance(bits: float) -> float:
    return 1 / (1 + 2**-bits)


def splink_settings(fields: Sequence[ComparedField], weights: Weights) -> dict[str, Any]:
    """Splink takes a level's bits as the ratio of two chances."""
    comparisons = []
    for field in scored_fields(fields):
        levels: list[dict[str, Any]] = [{"sql_condition": field.is_missing_sql, "is_null_level": True}]
        for grade in field.levels:
            bits = weights.levels[field.name][grade.name]
            chances = {"m_probability": _chance(bits), "u_probability": _chance(-bits)}
            levels.append({"sql_condition": grade.condition, **chances})
            if grade.name == SAME and weights.term_frequencies:
                levels[-1] |= {"tf_adjustment_column": field.column, "disable_tf_exact_match_detection": True}
        comparisons.append({"output_column_name": field.column, "comparison_levels": levels})
    return {
        "link_type": "dedupe_only",
        "probability_two_random_records_match": _chance(weights.prior),
        "comparisons": comparisons,
        "retain_matching_columns": True,
        "retain_intermediate_calculation_columns": True,
    }


@dataclass(frozen=True)
class Scorer:
    """`rows` names a table of normalised records with a `unique_id`, and `frequencies` the model's."""

    engine: Engine
    fields: Sequence[ComparedField]
    rows: str
    frequencies: str

    def score(self, pairs: str, weights: Weights, least: float | None = None) -> str:
        """A table of `l`, `r` and `weight`, and for each field its grade's number, -1 if missing, and its bits."""
        from splink import DuckDBAPI, Linker
        from splink.internals.exceptions import SplinkException

        engine, fields = self.engine, scored_fields(self.fields)
        engine.execute(MACROS)
        paired = f"SELECT unnest([join_key_l, join_key_r]) FROM {pairs}"
        rows = engine.materialize(f"FROM {self.rows} WHERE unique_id IN ({paired})")
        records = engine.materialize(with_tokens_sql(rows, fields, self.frequencies))
        logging.getLogger("splink").setLevel(logging.ERROR)
        database = DuckDBAPI(engine.connection)

        def handed(query: str, name: str) -> Any:
            engine.bind(f"_forge_{name}", query)
            return database.register(f"_forge_{name}")

        settings = splink_settings(fields, weights)
        linker = Linker(handed(f"FROM {records}", "records"), settings, log_level=None, validate_settings=False)
        tables: Any = linker.table_management
        for field in fields if weights.term_frequencies else ():
            shares = handed(self._shares(rows, field, weights), f"shares_{field.column}")
            tables.register_term_frequency_lookup(shares, field.column)
        tables.register_blocked_pairs_for_predict(handed(f"SELECT *, '0' AS match_key FROM {pairs}", "pairs"))
        picks = ["unique_id_l AS l", "unique_id_r AS r", "match_weight AS weight"]
        for name, grades in ((field.column, len(field.levels)) for field in fields):
            picks.append(f"if(gamma_{name} < 0, -1, {grades - 1} - gamma_{name})::TINYINT AS {name}_grade")
            picks.append(f"mw_{name}{f' + mw_tf_adj_{name}' * weights.term_frequencies} AS {name}_bits")
        try:
            predicted = linker.inference.predict(threshold_match_weight=least, warning_mode="never")
            return engine.materialize(f"SELECT {', '.join(picks)} FROM {predicted.physical_name}")
        except SplinkException as error:
            cause = error.__cause__ or error.__context__
            raise (SqlError(cause) if isinstance(cause, duckdb.Error) else error) from None
        finally:
            tables.delete_tables_created_by_splink_from_db()

    def _shares(self, rows: str, field: ComparedField, weights: Weights) -> str:
        """A level's bits are for a value as common as the average one in which two records agree.

        Two records that agree are two, even in a value that the model has never seen.
        """
        known = f"SELECT value, records FROM {self.frequencies} WHERE of = {literal(field.name)} AND value IS NOT NULL"
        total = (
            f"(SELECT greatest(records, 2) FROM {self.frequencies} WHERE of = {literal(field.name)} AND value IS NULL)"
        )
        agreeing = f"(SELECT greatest(sum(records * records), 4) FROM ({known})) / {total}"
        scale = literal(_chance(-weights.levels[field.name][SAME]))
        share = f"{scale} * greatest(records, 2) / greatest({agreeing}, 2) AS tf_{field.column}"
        values = f"SELECT DISTINCT {field.column} FROM {rows} WHERE {field.column} IS NOT NULL"
        return f"SELECT {field.column}, {share} FROM ({values}) LEFT JOIN ({known}) ON value = {field.column}"
