"""The pages that list what waits for people."""

from math import log2

from forge_dagster.console.context import PAGE_SIZE, Paged, RequestContext, Row
from forge_dagster.console.journal import notes
from forge_dagster.console.object_pages import labels_of, values_of
from forge_dagster.core.quoting import literal
from forge_dagster.core.tables import LAST_DECISION_NOTE
from forge_dagster.ontology.matching.spec import Match
from forge_dagster.sql.engine import values_sql
from forge_dagster.store.records import active_decisions

_PAIR = dict.fromkeys(("type", "left_record", "right_record"), "VARCHAR")
_BY_CHANCE = "probability DESC, type, left_record, right_record"
_UPCOMING = 6


def open_reviews(context: RequestContext) -> str:
    """A pair leaves as soon as it is decided."""
    pairs = (each for each in active_decisions(context.decisions) if "records" in each.about)
    decided = ([each.dataset.removeprefix("records."), *each.about["records"]] for each in pairs)
    return (
        f"FROM ({context.table('forge.reviews')}) ANTI JOIN ({values_sql(_PAIR, decided)}) USING ({', '.join(_PAIR)})"
    )


def open_conflicts(context: RequestContext) -> str:
    published = context.tables.published
    rulings = (
        each for each in active_decisions(context.decisions) if each.kind == "conflict" and each.dataset in published
    )
    waiting = [
        each.about["conflict"] for each in rulings if each.id > published[each.dataset].state.notes[LAST_DECISION_NOTE]
    ]
    return f"FROM ({context.table('forge.conflicts')}) WHERE id IS NULL OR id NOT IN {literal(waiting)}::TEXT[]"


def counts(context: RequestContext) -> dict[str, int]:
    """For every page's menu."""
    count = context.engine.count
    return {
        "reviews": count(open_reviews(context)),
        "conflicts": count(open_conflicts(context)),
        "rejects": count(context.table("forge.rejects")) + count(context.table("forge.quarantine")),
        "decisions": sum(note.pending for note in notes(context)),
    }


def overview(context: RequestContext) -> Row:
    head = context.tables.moment.head
    shown = {name: entry for name, entry in head.latest.items() if name in context.compiled.steps}
    stuck = (
        context.compiled.manifest.nodes[name].dataset
        for name, each in shown.items()
        if each.status in ("failed", "blocked")
    )
    return {
        "types": [
            (model, head.states[model.table].rows, context.compiled.steps.get(model.table)) for model in context.types
        ],
        "built_at": max((entry.finished_at for entry in shown.values()), default=None),
        "stuck": list(dict.fromkeys(stuck)),
        "latest": [note for note, _ in zip(notes(context), range(5), strict=False)],
    }


def reviews(context: RequestContext) -> Row:
    """One pair to a page."""
    rows = f"FROM {context.engine.materialize(open_reviews(context))}"
    paged = context.paged(rows, _BY_CHANCE, size=1)
    if not paged.rows:
        return {"paged": paged}
    [pair] = paged.rows
    published = context.tables.published[f"objects.{pair['type']}"]
    model, frozen = published.model, published.pinned_state(published.model.side_table("model"))
    weights = [each["weight"] for each in pair["evidence"]]
    chance, objects = pair["probability"], values_of(context, model, [pair["left_object"], pair["right_object"]])
    compared = {each["property"] for each in pair["evidence"]} | set(model.keys)
    left, right = (objects.get(pair[f"{side}_object"], {}) for side in ("left", "right"))
    return {
        "paged": paged,
        "pair": pair,
        "hidden": context.hidden(model).properties,
        "match": frozen and Match.model_validate(frozen.notes["match"]),
        "prior": None if None in weights or not 0 < chance < 1 else log2(chance / (1 - chance)) - sum(weights),
        "others": [(name, left.get(name), right.get(name)) for name in left | right if name not in compared],
        "upcoming": context.rows(f"{rows} ORDER BY {_BY_CHANCE} LIMIT {_UPCOMING} OFFSET {paged.number}"),
        "may": context.may("confirm", model.table),
    }


def conflicts(context: RequestContext) -> Row:
    rows = open_conflicts(context)
    if "key" in context.asked:
        key = literal(context.asked["key"])
        rows = f"FROM ({rows}) WHERE object = {key} OR {key} IN [each.value FOR each IN candidates]"
    paged = context.paged(rows, "type, object, property, id", size=20)
    for row in paged.rows:
        is_about = (m for m in context.models.values() if m.name == row["type"] or row["property"].startswith("links."))
        model, prop = next((m, s) for m in is_about for s in m.references if row["property"] in (s.name, s.one_to_one))
        assert prop.target is not None
        row["of"] = prop.target.name if row["property"] == prop.name else model.name
        row["datasets"] = {name: origin.dataset for name, origin in model.mappings.items()}
        row["may"] = row["id"] is not None and context.may("conflict", model.table)
    named = [(row["of"], each["value"]) for row in paged.rows for each in row["candidates"]]
    return {"paged": paged, "labels": labels_of(context, named)}


def rejects(context: RequestContext) -> Row:
    tables = {name: context.table(f"forge.{name}") for name in ("rejects", "quarantine")}
    totals = {name: context.engine.count(rows) for name, rows in tables.items()}
    shown = context.asked.get("of", "rejects" if totals["rejects"] or not totals["quarantine"] else "quarantine")
    shown = shown if shown in tables else "rejects"
    secrets = {model.name: context.hidden(model) for model in context.models.values()}
    return {"paged": context.paged(tables[shown], "ALL"), "totals": totals, "shown": shown, "secrets": secrets}


def decisions(context: RequestContext) -> Row:
    every = list(notes(context))
    number = min(max(context.number("page"), 1), (max(len(every), 1) - 1) // PAGE_SIZE + 1)
    return {
        "paged": Paged([], len(every), number, PAGE_SIZE),
        "notes": every[(number - 1) * PAGE_SIZE : number * PAGE_SIZE],
    }
