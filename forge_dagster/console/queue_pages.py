"""The overview, and the pages that list what waits for people: reviews, conflicts, rejected rows and decisions."""

from itertools import islice
from math import log2

from forge_dagster.console.context import PAGE_SIZE, Paged, RequestContext, Row
from forge_dagster.console.journal import journal_entries
from forge_dagster.console.search_pages import current_values, labels_of
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import literal
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.core.tables import LAST_DECISION_NOTE
from forge_dagster.ontology.matching.spec import Match
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.services.decision_kinds import CONFLICT, MATCH_KINDS
from forge_dagster.sql.engine import values_sql
from forge_dagster.store.records import active_decisions

_PAIR_COLUMNS = dict.fromkeys(("type", "left_record", "right_record"), TEXT)
_LIKELIEST_FIRST = "probability DESC, type, left_record, right_record"
_UPCOMING_REVIEWS = 6
_LATEST_DECISIONS = 5
_CONFLICTS_PER_PAGE = 20


def _open_reviews_sql(context: RequestContext) -> str:
    """Return forge.reviews without the pairs that are decided. The table itself has them until the next build."""
    decided = [
        [TableName.parse(decision.dataset).name, *decision.about["records"]]
        for decision in active_decisions(context.decisions)
        if decision.kind in MATCH_KINDS
    ]
    decided_sql = values_sql(_PAIR_COLUMNS, decided)
    return f"FROM ({context.system_table('reviews')}) ANTI JOIN ({decided_sql}) USING ({', '.join(_PAIR_COLUMNS)})"


def _open_conflicts_sql(context: RequestContext) -> str:
    """Return forge.conflicts without those whose decision waits for the next build. A masked one has no id."""
    published = context.session.tables.published
    decided = [
        decision.about["conflict"]
        for decision in active_decisions(context.decisions)
        if decision.kind == CONFLICT
        and decision.dataset in published
        and decision.id > published[decision.dataset].state.notes[LAST_DECISION_NOTE]
    ]
    return f"FROM ({context.system_table('conflicts')}) WHERE id IS NULL OR id NOT IN {literal(decided)}::TEXT[]"


def menu_counts(context: RequestContext) -> dict[str, int]:
    """Return how much waits on each page, for the menu."""
    count = context.engine.count
    return {
        "reviews": count(_open_reviews_sql(context)),
        "conflicts": count(_open_conflicts_sql(context)),
        "rejects": count(context.system_table("rejects")) + count(context.system_table("quarantine")),
        "decisions": sum(entry.pending for entry in journal_entries(context)),
    }


def overview(context: RequestContext) -> Row:
    """The object types, the latest decisions, and the datasets whose last build did not succeed."""
    head = context.session.time.head
    steps = context.compiled.steps
    last_builds = {name: entry for name, entry in head.latest.items() if name in steps}
    stuck = [
        context.compiled.manifest.nodes[name].dataset
        for name, entry in last_builds.items()
        if entry.status in ("failed", "blocked")
    ]
    return {
        "types": [(model, head.states[model.table].rows, steps.get(model.table)) for model in context.types],
        "built_at": max((entry.finished_at for entry in last_builds.values()), default=None),
        "stuck": list(dict.fromkeys(stuck)),
        "latest": list(islice(journal_entries(context), _LATEST_DECISIONS)),
    }


def reviews(context: RequestContext) -> Row:
    """The pairs of records that may be one object, one pair to a page."""
    rows = f"FROM {context.engine.materialize(_open_reviews_sql(context))}"
    paged = context.paged(rows, _LIKELIEST_FIRST, size=1)
    if not paged.rows:
        return {"paged": paged}
    [pair] = paged.rows
    published = context.session.tables.published[Namespace.OBJECTS.table(pair["type"])]
    model = published.model
    match_model = published.pinned_state(model.side_table("model"))
    return {
        "paged": paged,
        "pair": pair,
        "masked": context.policy.mask_of(model.table).properties,
        "match": Match.model_validate(match_model.notes["match"]) if match_model else None,
        "prior": _prior_of(pair),
        "others": _values_not_compared(context, model, pair),
        "upcoming": context.rows(f"{rows} ORDER BY {_LIKELIEST_FIRST} LIMIT {_UPCOMING_REVIEWS} OFFSET {paged.number}"),
        "may_decide": context.policy.can_decide_matches(model.table),
    }


def _prior_of(pair: Row) -> float | None:
    """Return the bits that a pair had before its evidence, unless some of that is masked."""
    weights = [evidence["weight"] for evidence in pair["evidence"]]
    probability = pair["probability"]
    if None in weights or not 0 < probability < 1:
        return None
    return float(log2(probability / (1 - probability)) - sum(weights))


def _values_not_compared(context: RequestContext, model: TypeModel, pair: Row) -> list[tuple[str, object, object]]:
    """Return the other properties of a pair's two objects, each with its left and its right value."""
    objects = current_values(context, model, [pair["left_object"], pair["right_object"]])
    left = objects.get(pair["left_object"], {})
    right = objects.get(pair["right_object"], {})
    left_out = {evidence["property"] for evidence in pair["evidence"]} | set(model.keys)
    return [(name, left.get(name), right.get(name)) for name in left | right if name not in left_out]


def conflicts(context: RequestContext) -> Row:
    """The open conflicts: all of them, or those that the object with the given `key` is part of."""
    rows = _open_conflicts_sql(context)
    if "key" in context.params:
        key = literal(context.params["key"])
        rows = f"FROM ({rows}) WHERE object = {key} OR {key} IN [c.value FOR c IN candidates]"
    paged = context.paged(rows, "type, object, property, id", size=_CONFLICTS_PER_PAGE)
    for row in paged.rows:
        model, reference = _reference_in_conflict(context, row)
        assert reference.target is not None
        row["candidate_type"] = reference.target.name if row["property"] == reference.name else model.name
        row["datasets"] = {name: mapping.dataset for name, mapping in model.mappings.items()}
        row["may_decide"] = context.policy.can_resolve_conflict(model.table, reference.name)
    candidates = [(row["candidate_type"], candidate["value"]) for row in paged.rows for candidate in row["candidates"]]
    return {"paged": paged, "labels": labels_of(context, candidates)}


def _reference_in_conflict(context: RequestContext, conflict: Row) -> tuple[TypeModel, PropertyDef]:
    """Return the reference property that a conflict is about, and the type that has it.

    Where several objects compete for one target, the conflict is listed under the target and names the one-to-one link.
    """
    return next(
        (model, reference)
        for model in context.models.values()
        for reference in model.references
        if conflict["property"] == reference.one_to_one
        or (conflict["type"], conflict["property"]) == (model.name, reference.name)
    )


def rejects(context: RequestContext) -> Row:
    """The rows that a type refused, or with `of=quarantine` those that could not be read from their files."""
    tables = {name: context.system_table(name) for name in ("rejects", "quarantine")}
    totals = {name: context.engine.count(rows) for name, rows in tables.items()}
    default = "quarantine" if totals["quarantine"] and not totals["rejects"] else "rejects"
    shown = context.params.get("of", default)
    if shown not in tables:
        shown = "rejects"
    masks = {model.name: context.policy.mask_of(table) for table, model in context.models.items()}
    return {"paged": context.paged(tables[shown], "ALL"), "totals": totals, "shown": shown, "masks": masks}


def decisions(context: RequestContext) -> Row:
    """All decisions, the newest first."""
    entries = list(journal_entries(context))
    number = context.page_number(len(entries), PAGE_SIZE)
    start = (number - 1) * PAGE_SIZE
    return {"paged": Paged([], len(entries), number, PAGE_SIZE), "entries": entries[start : start + PAGE_SIZE]}
