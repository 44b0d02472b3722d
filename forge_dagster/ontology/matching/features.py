"""The SQL that prepares records for comparing: their normalised values, and how common each value and word is."""

from collections.abc import Sequence
from dataclasses import replace

from forge_dagster.core.quoting import literal
from forge_dagster.ontology.intervals import START
from forge_dagster.ontology.matching.comparison_kinds import KINDS, ComparisonOptions, compare_exact
from forge_dagster.ontology.matching.comparisons import RARITY_BITS, ComparedField, apply_template, scored_fields
from forge_dagster.ontology.matching.spec import Match
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.objects.claims import arrival_sql

#: Added to the number of records when rarities are computed, since a few records cannot tell what is rare.
_SMOOTHING_RECORDS = 20


def compared_fields(match: Match) -> list[ComparedField]:
    """Return a field for each compared property, and then one without levels for each that is only blocked on."""
    columns = {name: f"f{number}" for number, name in enumerate(match.compare)}
    fields = []
    for name, comparison in match.compare.items():
        siblings = [
            columns[other] for other in columns if other != name and match.compare[other].kind == comparison.kind
        ]
        template = KINDS[comparison.kind].make_template(ComparisonOptions(comparison.parse_tolerance(), siblings))
        fields.append(apply_template(template, name, columns[name]))

    blocked_on = dict.fromkeys(name for rule in match.block or () for name in rule)
    unscored = replace(compare_exact(ComparisonOptions()), levels=())
    for name in blocked_on:
        if name not in match.compare:
            fields.append(apply_template(unscored, name, f"f{len(fields)}"))
    return fields


def features_sql(model: TypeModel, records: str, fields: Sequence[ComparedField]) -> str:
    """Return the query for one row for each record, with the features of its latest values.

    A row also has the record's own `key`, whether that was `given` by the source or assigned by FORGE, and `since`
    when the record has had it. These decide which key an object keeps in a merge.
    """
    key = model.key_properties[0]
    properties = {prop.name: prop for prop in model.stored_properties}
    columns = [
        f"min({key.value_column}) AS key",
        f"bool_or({model.has_value_sql(key)}) AS given",
        f"min({arrival_sql(key)}) AS since",
    ]
    for field in fields:
        prop = properties[field.name]
        text = prop.as_text_sql(prop.value_column)
        columns.append(f"arg_max({text}, ({START}, {arrival_sql(prop)}, {text})) AS {field.column}_given")
    latest = f"SELECT record, mapping, {', '.join(columns)} FROM ({records}) GROUP BY record, mapping"
    return normalize_sql(latest, fields)


def normalize_sql(given: str, fields: Sequence[ComparedField]) -> str:
    """Add each field's features to a query that has its text, such as `f0_given`. Tokens are added later.

    A feature may use those before it, so there is one SELECT for every field's first feature, one for the second...

        SELECT *, ... AS f0, ... AS f1_void FROM (SELECT *, ... AS f0_folded, ... AS f1 FROM (...))
    """
    features_by_field = [[f"{sql} AS {column}" for column, sql in field.features.items()] for field in fields]
    query = given
    for depth in range(max(map(len, features_by_field), default=0)):
        columns = (features[depth] for features in features_by_field if depth < len(features))
        query = f"SELECT *, {', '.join(columns)} FROM ({query})"
    if unneeded := [column for field in fields for column in field.features if not field.needs_column(column)]:
        return f"SELECT * EXCLUDE ({', '.join(unneeded)}) FROM ({query})"
    return query


def term_frequencies_sql(rows: str, fields: Sequence[ComparedField]) -> str:
    """Return the query for how many records have each value and each word.

        of           value       records
        name         ada berg    2
        name.words   berg        17
        name         NULL        950      all records that have a name

    What occurs once is left out, and so counts the same as what was never seen.
    """
    terms = {field.name: field.column for field in scored_fields(fields)}
    terms |= {f"{field.name}.words": f"unnest({field.words})" for field in fields if field.words}
    counts = [
        f"SELECT {literal(label)} AS of, value, count(*) AS records FROM (SELECT {term} AS value FROM {rows}) "
        "WHERE value IS NOT NULL GROUP BY value HAVING count(*) > 1"
        for label, term in terms.items()
    ]
    totals = [f"SELECT {literal(field.name)}, NULL, count({field.column}) FROM {rows}" for field in fields]
    return " UNION ALL ".join(counts + totals)


def with_tokens_sql(rows: str, fields: Sequence[ComparedField], frequencies: str) -> str:
    """Add the features `tokens` and `mass` of each field that has words to a table of records.

    A token is one integer that holds both a word's hash and its squared rarity, so that intersecting two lists of
    tokens gives the shared words with their weights. The rarity is the inverse document frequency.
    """
    query = f"FROM {rows}"
    for field in fields:
        if not field.words:
            continue
        word_counts = f"SELECT value, records FROM {frequencies} WHERE of = {literal(field.name + '.words')}"
        total = f"SELECT records FROM {frequencies} WHERE of = {literal(field.name)} AND value IS NULL"
        rarity = f"ln((({total}) + {_SMOOTHING_RECORDS}) / greatest(records, 2))"
        token = f"(hash(value) >> {RARITY_BITS + 1} << {RARITY_BITS})::BIGINT + ceil(8 * pow({rarity}, 2))::BIGINT"
        words = f"SELECT unique_id, unnest({field.words}) AS value FROM {rows}"
        tokens = (
            f"SELECT unique_id, list({token}) AS {field.column}_tokens FROM ({words}) "
            f"LEFT JOIN ({word_counts}) USING (value) GROUP BY unique_id"
        )
        query = (
            f"SELECT *, _forge_mass({field.column}_tokens)::DOUBLE AS {field.column}_mass "
            f"FROM ({query}) LEFT JOIN ({tokens}) USING (unique_id)"
        )
    return query
