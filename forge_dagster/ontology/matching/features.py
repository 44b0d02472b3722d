"""What is compared of each record, and how common each value and word is."""

from collections.abc import Sequence

from forge_dagster.core.quoting import literal
from forge_dagster.ontology.intervals import START
from forge_dagster.ontology.matching.comparisons import RARITY_BITS, ComparedField, compile_comparison, scored_fields
from forge_dagster.ontology.matching.spec import Comparison, Match
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.objects.claims import arrival_sql


def compared_fields(match: Match) -> list[ComparedField]:
    """A property that is only blocked on has no grades."""
    names = [f"f{number}" for number, each in enumerate(match.compare.values()) if each.kind == "name"]
    fields = [
        compile_comparison(name, each, f"f{number}", [other for other in names if other != f"f{number}"])
        for number, (name, each) in enumerate(match.compare.items())
    ]
    for name in dict.fromkeys(name for block in match.block or () for name in block if name not in match.compare):
        exact = compile_comparison(name, Comparison(kind="exact"), f"f{len(fields)}")
        fields.append(ComparedField(name, exact.column, exact.features))
    return fields


def features_sql(model: TypeModel, records: str, fields: Sequence[ComparedField]) -> str:
    """One row for each record: its own key, since when it has that, and the normal forms of its newest values."""
    key, slots = model.key_properties[0], {prop.name: prop for prop in model.stored_properties}
    picks = [
        f"min({key.value_column}) AS key",
        f"bool_or({model.has_value_sql(key)}) AS given",
        f"min({arrival_sql(key)}) AS since",
    ]
    for field in fields:
        prop = slots[field.name]
        text = prop.as_text_sql(prop.value_column)
        picks.append(f"arg_max({text}, ({START}, {arrival_sql(prop)}, {text})) AS {field.column}_given")
    return normalize_sql(
        f"SELECT record, mapping, {', '.join(picks)} FROM ({records}) GROUP BY record, mapping", fields
    )


def normalize_sql(given: str, fields: Sequence[ComparedField]) -> str:
    """`given` has each field's text. The result has all features but the tokens, which need frequencies."""
    stages = [list(field.features.items()) for field in fields]
    for depth in range(max(map(len, stages), default=0)):
        picks = (f"{stage[depth][1]} AS {stage[depth][0]}" for stage in stages if depth < len(stage))
        given = f"SELECT *, {', '.join(picks)} FROM ({given})"
    unused = [alias for field in fields for alias in field.features if not field.uses(alias)]
    return f"SELECT * EXCLUDE ({', '.join(unused)}) FROM ({given})" if unused else given


def term_frequencies_sql(rows: str, fields: Sequence[ComparedField]) -> str:
    """How many `records` have each `value` `of` a property, or of its words. NULL stands for any value.

    What occurs once is left out, and so counts the same as what was never seen.
    """
    terms = {field.name: field.column for field in scored_fields(fields)}
    terms |= {f"{field.name}.words": f"unnest({field.words})" for field in fields if field.words}
    counts = [
        f"SELECT {literal(of)} AS of, value, count(*) AS records FROM (SELECT {term} AS value FROM {rows}) "
        "WHERE value IS NOT NULL GROUP BY value HAVING count(*) > 1"
        for of, term in terms.items()
    ]
    counts += [f"SELECT {literal(field.name)}, NULL, count({field.column}) FROM {rows}" for field in fields]
    return " UNION ALL ".join(counts)


def with_tokens_sql(rows: str, fields: Sequence[ComparedField], frequencies: str) -> str:
    """A word weighs by its inverse document frequency. Twenty records are added, since few cannot tell what is rare."""
    query = f"FROM {rows}"
    for field in (field for field in fields if field.words):
        known = f"SELECT value, records FROM {frequencies} WHERE of = {literal(field.name + '.words')}"
        total = f"SELECT records FROM {frequencies} WHERE of = {literal(field.name)} AND value IS NULL"
        rarity = f"ln((({total}) + 20) / greatest(records, 2))"
        token = f"(hash(value) >> {RARITY_BITS + 1} << {RARITY_BITS})::BIGINT + ceil(8 * pow({rarity}, 2))::BIGINT"
        words = f"SELECT unique_id, unnest({field.words}) AS value FROM {rows}"
        tokens = (
            f"SELECT unique_id, list({token}) AS {field.column}_tokens FROM ({words}) "
            f"LEFT JOIN ({known}) USING (value) GROUP BY unique_id"
        )
        query = (
            f"SELECT *, _forge_mass({field.column}_tokens)::DOUBLE AS {field.column}_mass "
            f"FROM ({query}) LEFT JOIN ({tokens}) USING (unique_id)"
        )
    return query
