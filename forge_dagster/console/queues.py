"""The pages that list what waits for people."""

from math import log2

from forge_dagster.console.desk import PAGE, Desk, Paged, Row
from forge_dagster.console.journal import notes
from forge_dagster.console.objects import labels_of, values_of
from forge_dagster.engine.session import constant
from forge_dagster.quoting import literal
from forge_dagster.specs.identity import Match
from forge_dagster.store.records import in_force
from forge_dagster.tables import DECIDED

_PAIR = dict.fromkeys(("type", "left_record", "right_record"), "VARCHAR")
_BY_CHANCE = "probability DESC, type, left_record, right_record"
_UPCOMING = 6


def open_reviews(desk: Desk) -> str:
    """A pair leaves as soon as it is decided."""
    pairs = (each for each in in_force(desk.decisions) if "records" in each.about)
    decided = ([each.dataset.removeprefix("records."), *each.about["records"]] for each in pairs)
    return f"FROM ({desk.table('forge.reviews')}) ANTI JOIN ({constant(_PAIR, decided)}) USING ({', '.join(_PAIR)})"


def open_conflicts(desk: Desk) -> str:
    published = desk.tables.published
    rulings = (each for each in in_force(desk.decisions) if each.kind == "conflict" and each.dataset in published)
    waiting = [each.about["conflict"] for each in rulings if each.id > published[each.dataset].state.notes[DECIDED]]
    return f"FROM ({desk.table('forge.conflicts')}) WHERE id IS NULL OR id NOT IN {literal(waiting)}::TEXT[]"


def counts(desk: Desk) -> dict[str, int]:
    """For every page's menu."""
    count = desk.engine.count
    return {
        "reviews": count(open_reviews(desk)),
        "conflicts": count(open_conflicts(desk)),
        "rejects": count(desk.table("forge.rejects")) + count(desk.table("forge.quarantine")),
        "decisions": sum(note.pending for note in notes(desk)),
    }


def overview(desk: Desk) -> Row:
    head = desk.tables.moment.head
    shown = {name: entry for name, entry in head.latest.items() if name in desk.plan.steps}
    stuck = (
        desk.plan.outline.nodes[name].dataset for name, each in shown.items() if each.status in ("failed", "blocked")
    )
    return {
        "types": [(model, head.states[model.table].rows, desk.plan.steps.get(model.table)) for model in desk.types],
        "built_at": max((entry.finished_at for entry in shown.values()), default=None),
        "stuck": list(dict.fromkeys(stuck)),
        "latest": [note for note, _ in zip(notes(desk), range(5), strict=False)],
    }


def reviews(desk: Desk) -> Row:
    """One pair to a page."""
    rows = f"FROM {desk.engine.table(open_reviews(desk))}"
    paged = desk.paged(rows, _BY_CHANCE, size=1)
    if not paged.rows:
        return {"paged": paged}
    [pair] = paged.rows
    published = desk.tables.published[f"objects.{pair['type']}"]
    model, frozen = published.model, published.state_of(published.model.side_table("model"))
    weights = [each["weight"] for each in pair["evidence"]]
    chance, objects = pair["probability"], values_of(desk, model, [pair["left_object"], pair["right_object"]])
    compared = {each["property"] for each in pair["evidence"]} | set(model.keys)
    left, right = (objects.get(pair[f"{side}_object"], {}) for side in ("left", "right"))
    return {
        "paged": paged,
        "pair": pair,
        "hidden": desk.hidden(model).properties,
        "match": frozen and Match.model_validate(frozen.notes["match"]),
        "prior": None if None in weights or not 0 < chance < 1 else log2(chance / (1 - chance)) - sum(weights),
        "others": [(name, left.get(name), right.get(name)) for name in left | right if name not in compared],
        "upcoming": desk.rows(f"{rows} ORDER BY {_BY_CHANCE} LIMIT {_UPCOMING} OFFSET {paged.number}"),
        "may": desk.may("confirm", model.table),
    }


def conflicts(desk: Desk) -> Row:
    rows = open_conflicts(desk)
    if "key" in desk.asked:
        key = literal(desk.asked["key"])
        rows = f"FROM ({rows}) WHERE object = {key} OR {key} IN [each.value FOR each IN candidates]"
    paged = desk.paged(rows, "type, object, property, id", size=20)
    for row in paged.rows:
        is_about = (m for m in desk.models.values() if m.name == row["type"] or row["property"].startswith("links."))
        model, slot = next((m, s) for m in is_about for s in m.references if row["property"] in (s.name, s.one_to_one))
        assert slot.target is not None
        row["of"] = slot.target.name if row["property"] == slot.name else model.name
        row["datasets"] = {name: origin.dataset for name, origin in model.mappings.items()}
        row["may"] = row["id"] is not None and desk.may("conflict", model.table)
    named = [(row["of"], each["value"]) for row in paged.rows for each in row["candidates"]]
    return {"paged": paged, "labels": labels_of(desk, named)}


def rejects(desk: Desk) -> Row:
    tables = {name: desk.table(f"forge.{name}") for name in ("rejects", "quarantine")}
    totals = {name: desk.engine.count(rows) for name, rows in tables.items()}
    shown = desk.asked.get("of", "rejects" if totals["rejects"] or not totals["quarantine"] else "quarantine")
    shown = shown if shown in tables else "rejects"
    secrets = {model.name: desk.hidden(model) for model in desk.models.values()}
    return {"paged": desk.paged(tables[shown], "ALL"), "totals": totals, "shown": shown, "secrets": secrets}


def decisions(desk: Desk) -> Row:
    every = list(notes(desk))
    number = min(max(desk.number("page"), 1), (max(len(every), 1) - 1) // PAGE + 1)
    return {"paged": Paged([], len(every), number, PAGE), "notes": every[(number - 1) * PAGE : number * PAGE]}
