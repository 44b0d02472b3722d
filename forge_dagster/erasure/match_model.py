"""Finds the values in a type's match models that only erased records have.

A model counts how many records share each value and word. A count that others share stays as it is, so that their
scores do too.
"""

from collections.abc import Collection, Iterable

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching.features import term_frequencies_sql
from forge_dagster.ontology.matching.matcher import Matcher
from forge_dagster.ontology.matching.spec import Match
from forge_dagster.ontology.matching.stored_model import stored_weights
from forge_dagster.ontology.published import PublishedType
from forge_dagster.sql.engine import Engine, empty_table_sql
from forge_dagster.sql.keyed_hashes import text_table

#: A value that more records have is not tried against all the others.
_MAX_RECORDS_OF_RARE_VALUE = 20


def erased_frequencies(engine: Engine, states: Iterable[PublishedType], records: Collection[str]) -> tuple[str, bool]:
    """Return a table of the `of` and `value` of such counts, and whether the last model ranks pairs by their rivals.

    The states come oldest first, so the first with each model has the records that it was made from.
    """
    parts, seen, has_rivals = [empty_table_sql({"of": TEXT, "value": TEXT})], set(), False
    is_erased = f"record IN (FROM {text_table(engine, records)})"
    for published in states:
        model = published.pinned_state(published.model.side_table("model"))
        if model is None:
            continue
        weights = stored_weights(model)
        has_rivals = bool(weights.rivals)
        if model.version in seen:
            continue
        seen.add(model.version)
        feature_state = published.pinned_state(published.model.side_table("features"))
        assert feature_state is not None
        features = f"FROM ({engine.scan(feature_state)})"
        # What occurs once is not counted, so each record comes twice.
        erased = f"{features}, range(2) twice(_forge_copy) WHERE {is_erased}"
        matcher = Matcher(
            engine, published.model.name, Match.model_validate(model.notes["match"]), erased, weights.edition
        )
        all_blocks = weights.model_copy(update={"largest_block": 0})
        frequencies = matcher.frequencies_table(all_blocks)
        own = f"SELECT of, value, records // 2 AS own FROM {frequencies} WHERE value IS NOT NULL"
        counts = engine.materialize(f"FROM ({engine.scan(model)}) JOIN ({own}) USING (of, value)")
        parts.append(f"SELECT of, value FROM {counts} WHERE records <= own")
        # An earlier erasure may have removed the others.
        doubtful = (
            f"FROM {counts} WHERE records - own BETWEEN 1 AND {_MAX_RECORDS_OF_RARE_VALUE} AND NOT starts_with(of, '[')"
        )
        has_lost_records = feature_state.rows < weights.records
        if has_lost_records and engine.exists(doubtful):
            others = term_frequencies_sql(
                f"({features}, range(2) twice(_forge_copy) WHERE NOT {is_erased})", matcher.fields
            )
            labels = literal([name for field in matcher.fields for name in (field.name, f"{field.name}.words")])
            parts.append(
                f"SELECT of, value FROM ({doubtful} AND of IN {labels}) ANTI JOIN ({others}) USING (of, value)"
            )
    return engine.materialize(" UNION ALL ".join(f"FROM ({part})" for part in parts)), has_rivals
