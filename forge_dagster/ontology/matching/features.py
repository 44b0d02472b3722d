"""The SQL that prepares records for comparing: their normalised values, and how common each value and word is."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import literal
from forge_dagster.ontology.intervals import START
from forge_dagster.ontology.matching import first_edition
from forge_dagster.ontology.matching.comparison_kinds import EDITION, KINDS, ComparisonOptions, compare_exact
from forge_dagster.ontology.matching.comparisons import (
    RARITY_BITS,
    ComparedField,
    Lookup,
    apply_template,
    scored_fields,
)
from forge_dagster.ontology.matching.spec import Match
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.objects.claims import arrival_sql
from forge_dagster.sql.engine import Engine, empty_table_sql

#: Added to the number of records when rarities are computed, since a few records cannot tell what is rare.
SMOOTHING_RECORDS = 20


def compared_fields(match: Match, edition: int = EDITION) -> list[ComparedField]:
    """Return a field for each compared property, and for each detail of one. `edition` is that of the match model.

    They are followed by a field without levels for each property that is only blocked on.
    """
    columns = {name: f"f{number}" for number, name in enumerate(match.compare)}
    fields = []
    for name, comparison in match.compare.items():
        siblings = [
            columns[other] for other in columns if other != name and match.compare[other].kind == comparison.kind
        ]
        make_template = KINDS[comparison.kind].make_template
        if edition == 1:
            make_template = first_edition.TEMPLATES.get(comparison.kind, make_template)
        template = make_template(ComparisonOptions(comparison.parse_tolerance(), siblings))
        fields.append(apply_template(template, name, columns[name]))
        for key, detail in template.details.items():
            with_text = replace(detail, features={"given": f"{columns[name]}_given", **detail.features})
            fields.append(apply_template(with_text, f"{name}.{key}", f"{columns[name]}{key}"))

    blocked_on = dict.fromkeys(name for rule in match.block or () for name in rule)
    unscored = replace(compare_exact(ComparisonOptions()), levels=())
    for name in blocked_on:
        if name not in match.compare:
            fields.append(apply_template(unscored, name, f"f{len({field.property_name for field in fields})}"))
    return fields


def features_sql(engine: Engine, model: TypeModel, records: str, fields: Sequence[ComparedField]) -> str:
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
        if field.is_detail:
            continue
        prop = properties[field.name]
        text = prop.as_text_sql(prop.value_column)
        columns.append(f"arg_max({text}, ({START}, {arrival_sql(prop)}, {text})) AS {field.column}_given")
    latest = f"SELECT record, mapping, {', '.join(columns)} FROM ({records}) GROUP BY record, mapping"
    return normalize_sql(engine, latest, fields)


def normalize_sql(engine: Engine, given: str, fields: Sequence[ComparedField]) -> str:
    """Add each field's features to a query that has its text, such as `f0_given`. Tokens are added later.

    The features of a record depend on nothing but its own values, so this serves any set of records, stored or not.
    A feature may use those before it, so there is one SELECT for every field's first feature, one for the second...

        SELECT *, ... AS f0, ... AS f1_void FROM (SELECT *, ... AS f0_folded, ... AS f1 FROM (...))
    """
    features_by_field = [list(field.features.items()) for field in fields]
    query = given
    for depth in range(max(map(len, features_by_field), default=0)):
        layer = dict(features[depth] for features in features_by_field if depth < len(features))
        lookups = {column: feature for column, feature in layer.items() if isinstance(feature, Lookup)}
        columns = (f"{lookups[name].argument if name in lookups else sql} AS {name}" for name, sql in layer.items())
        query = f"SELECT *, {', '.join(columns)} FROM ({query})"
        if lookups:
            query = _with_lookups_sql(engine, engine.materialize(query), lookups)
    unneeded = [column for field in fields for column in field.features if not field.needs_column(column)]
    if unneeded:
        return f"SELECT * EXCLUDE ({', '.join(unneeded)}) FROM ({query})"
    return query


def _with_lookups_sql(engine: Engine, table: str, lookups: Mapping[str, Lookup]) -> str:
    """Return the query for a table in which each of some columns has a lookup's result in place of its argument."""
    results, joins = [], []
    for column, lookup in lookups.items():
        arguments = engine.rows(f"SELECT DISTINCT {column} FROM {table} WHERE {column} IS NOT NULL")
        found = [(argument, result) for (argument,) in arguments if (result := lookup.function(argument))]
        answers = engine.materialize(empty_table_sql({"argument": TEXT, "result": TEXT}))
        if found:
            # A parameter keeps the values out of the log, and JSON spares a small build the import of Arrow.
            pairs = """SELECT unnest(from_json(?, '[["TEXT"]]')) AS pair"""
            engine.rows(f"INSERT INTO {answers} SELECT pair[1], pair[2] FROM ({pairs})", json.dumps(found))
        results.append(f"{answers}.result AS {column}")
        joins.append(f"LEFT JOIN {answers} ON {answers}.argument = t.{column}")
    return f"SELECT t.* REPLACE ({', '.join(results)}) FROM {table} t {' '.join(joins)}"


def term_frequencies_sql(rows: str, fields: Sequence[ComparedField]) -> str:
    """Return the query for how many records have each value and each word.

        of           value       records
        name         ada berg    2
        name.words   berg        17
        name         NULL        950      all records that have a name

    What occurs once is left out, and so counts the same as what was never seen.
    """
    terms = {field.name: field.column for field in scored_fields(fields) if not field.is_detail}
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
        rarity = f"ln((({total}) + {SMOOTHING_RECORDS}) / greatest(records, 2))"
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
