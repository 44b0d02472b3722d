"""The pages that find objects, show one, and follow its values."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from starlette.exceptions import HTTPException

from forge_dagster.console.desk import PAGE, Desk, Row
from forge_dagster.console.journal import Note, notes
from forge_dagster.console.timeline import Timeline
from forge_dagster.engine.session import SqlError
from forge_dagster.errors import ForgeError, OutageError, RefusedError
from forge_dagster.lineage.markings import MASK
from forge_dagster.ontology.actions import CompiledAction
from forge_dagster.ontology.decided import ACTION
from forge_dagster.ontology.migration import Carrier, older
from forge_dagster.ontology.model import Model, Slot
from forge_dagster.ontology.resolution import holding
from forge_dagster.quoting import ident, idents, literal
from forge_dagster.readers.cells import LINE
from forge_dagster.run.show import ObjectReport
from forge_dagster.run.tables import Tables
from forge_dagster.sources.rows import DELIVERY, RAW_COLUMNS
from forge_dagster.specs.ontology import ENDS

_LISTED_COLUMNS, _FOUND_OF_EACH = 7, 10
#: An object goes by the first of these that its type has, besides its key.
_LABELS = ("name", "title", "label")


def _times(desk: Desk) -> tuple[str | None, str | None]:
    """What was known on a day is what was known by its end."""
    valid, known = (desk.asked.get(name, "").strip() or None for name in ("valid_at", "known_at"))
    if known and re.fullmatch(r"\d{4}-\d\d-\d\d", known):
        known = None if known == datetime.now(UTC).date().isoformat() else f"{known}T23:59:59.999999"
    return valid, known


def _type(desk: Desk, tables: Tables | None = None) -> Model:
    name = desk.require("type")
    if (published := (tables or desk.tables).published.get(f"objects.{name}")) is None:
        raise HTTPException(404, f'There is no object type "{name}". It may not have been built yet.')
    return published.model


def _readable(desk: Desk, model: Model) -> tuple[str, Sequence[Slot], Slot]:
    """A type's rows, with the properties and the key of the version that the visitor reads."""
    rows = desk.table(model.table)
    number = min(desk.access.role.versions[model.name], model.number) if desk.access else model.number
    version = model.versions[number - 1]
    return rows, version.slots, version.slot(version.keys[0])


def _as_text(slots: Sequence[Slot]) -> str:
    return ", ".join(f"{slot.text(ident(slot.name))} AS {ident(slot.name)}" for slot in slots)


def values_of(desk: Desk, model: Model, keys: Sequence[str | None]) -> dict[str, Row]:
    """Some objects as they are now."""
    rows, slots, key = _readable(desk, model)
    if not (typed := ", ".join(f"TRY_CAST({literal(each)} AS {key.type})" for each in keys if each is not None)):
        return {}
    found = desk.rows(f"SELECT {_as_text(slots)} FROM ({rows}) WHERE {ident(key.name)} IN ({typed})")
    return {row[key.name]: row for row in found}


def _label(row: Row) -> str | None:
    return next((row[name] for name in _LABELS if row.get(name) not in (None, MASK)), None)


def _found(desk: Desk, model: Model, size: int = PAGE) -> Row:
    """Each word must occur in some value. A masked one is NULL here, so it is never found."""
    rows, slots, key = _readable(desk, model)
    asked, searched = desk.asked.get("q", "").strip(), [slot for slot in slots if slot.kind != "geometry"]
    text = f"lower(concat_ws(' ', {', '.join(ident(slot.name) for slot in searched)}))"
    words = " AND ".join(f"contains({text}, lower({literal(word)}))" for word in asked.split()[:20])
    listed = [key, *(slot for slot in searched if slot != key)][:_LISTED_COLUMNS]
    order = f"{ident(key.name)}::TEXT <> {literal(asked)}, " * bool(asked) + ident(key.name)
    if words:
        rows = "FROM " + desk.engine.table(f"SELECT {idents(slot.name for slot in listed)} FROM ({rows}) WHERE {words}")
    paged = desk.paged(rows, order, _as_text(listed), size)
    return {"model": model, "slots": listed, "paged": paged, "hidden": desk.hidden(model).properties}


def search(desk: Desk) -> Row:
    found = [_found(desk, model, _FOUND_OF_EACH) for model in desk.types] if desk.asked.get("q", "").strip() else []
    return {"found": [each for each in found if each["paged"].total]}


def objects(desk: Desk) -> Row:
    model = _type(desk)
    return {"found": _found(desk, model), "step": desk.plan.steps.get(model.table)}


def one_object(desk: Desk) -> Row:
    """If there is none at the times asked for, the page says so and keeps its controls."""
    model, key, (valid, known) = _type(desk), desk.require("key"), _times(desk)
    try:
        report = desk.project.show(model.name, key, valid, known, role=desk.role)
    except (RefusedError, SqlError, OutageError):
        raise
    except ForgeError as error:
        return {"model": model, "key": key, "problem": error.problems[0], "status": 404}
    then = _type(desk, desk.at(valid, known)) if known else model
    records = {row["record"] for part in (report.properties, report.losers, report.timeline) for row in part}
    records |= {row[side] for row in report.merges for side in ("left_record", "right_record")}
    own = (each for each in notes(desk) if each.table == model.table)
    decided = [each for each in own if each.key == report.key or not records.isdisjoint(each.records)]
    linked = [(link["type"], each["key"]) for link in report.links for each in link["first"]]
    is_present = not valid and not known
    return {
        "model": then,
        "key": report.key,
        "report": report,
        "label": _label({row["property"]: row["value"] for row in report.properties}),
        "labels": labels_of(desk, linked) if is_present else {},
        "timeline": Timeline(report),
        "notes": decided[:20],
        "merges": _merges(report, decided, is_present and desk.may("reject", model.table)),
        "grounds": _grounds(desk, report),
        "actions": list(_actions(desk, model, report.key)) if is_present else [],
    }


def _actions(desk: Desk, model: Model, key: str) -> Iterator[tuple[CompiledAction, str]]:
    """Each with the object's key in the action's version, which a migration may have changed since."""
    published = desk.tables.published[model.table]
    for name, action in desk.plan.consumers.actions.items():
        if action.table != model.table or action.version > model.number or not desk.may(ACTION, model.table, name):
            continue
        [own] = model.versions[action.version - 1].keys
        if not Carrier(desk.engine, model, action.version).rekeys:
            yield action, key
        elif own not in desk.hidden(model).properties:
            resolved = published.resolution.resolved(
                holding(published.claims_of(key), literal(desk.tables.moment.valid))
            )
            rows = older(model, resolved, action.version)
            yield from (
                (action, each) for (each,) in desk.engine.rows(f"SELECT {ident(own)}::TEXT FROM ({rows})") if each
            )


def labels_of(desk: Desk, named: Sequence[tuple[str, str | None]]) -> dict[tuple[str, str], str | None]:
    """By type and key."""
    labels: dict[tuple[str, str], str | None] = {}
    for model in (each for each in desk.types if not set(_LABELS).isdisjoint(each.columns)):
        if keys := [key for type_, key in named if type_ == model.name]:
            labels |= {(model.name, key): _label(row) for key, row in values_of(desk, model, keys).items()}
    return labels


def _merges(report: ObjectReport, decided: Sequence[Note], may: bool) -> list[Row]:
    """A merge that stands is reversed by undoing its confirmation, or else by rejecting its pair."""
    standing = {each.records: each for each in decided if each.undone_by is None}
    last = {(row["left_record"], row["right_record"]): row for row in report.merges}
    rows = []
    for row in report.merges:
        pair = row["left_record"], row["right_record"]
        note = standing.get(tuple(sorted(pair)))
        stands = may and row["event"] == "merge" and last[pair] is row
        is_undone = row["decision"] is not None and note is None
        rows.append(
            {**row, "note": note, "reversible": stands and not is_undone and not (note and note.kind == "reject")}
        )
    return rows


def _grounds(desk: Desk, report: ObjectReport) -> dict[tuple[str, str, str], Row]:
    """The values and the threshold of each merge or split, by its records and time."""
    if not (records := [row["left_record"] for row in report.merges]):
        return {}
    own = (
        f"FROM ({desk.table('forge.merges')}) WHERE type = {literal(report.type)} AND left_record IN {literal(records)}"
    )
    rows = desk.rows(f"SELECT left_record, right_record, happened_at::TEXT AS at, threshold, evidence {own}")
    return {(row["left_record"], row["right_record"], row["at"]): row for row in rows}


def links(desk: Desk) -> Row:
    """All of one object's links of one kind and direction."""
    tables, far = desk.at(*_times(desk)), ENDS[desk.asked.get("direction") == "to"]
    table, near = f"links.{desk.require('link')}", ENDS[far == ENDS[0]]
    rows = f"FROM ({desk.table(table, tables)}) WHERE {near}::TEXT = {literal(desk.require('key'))}"
    own = tables.published.get(table)
    others = [slot for slot in own.model.slots if slot.name not in ENDS] if own else []
    picks = ", ".join(filter(None, [f"{far}::TEXT AS {far}", _as_text(others)]))
    paged = desk.paged(rows, far, picks)
    return {"paged": paged, "far": far, "others": others, "there": desk.require("type")}


def trace(desk: Desk) -> Row:
    model, (valid, known) = _type(desk), _times(desk)
    found = desk.project.trace(model.name, desk.require("key"), desk.require("property"), valid, known, role=desk.role)
    tables = desk.at(valid, known)
    sources = []
    for source, total in found.counts.items():
        places = [
            (each, n) for each, n in zip(found.origins, found.deliveries, strict=True) if each["source"] == source
        ]
        rows: dict[tuple[int, int], Row] = {}
        if (raw := f"raw.{source}") in tables.queries:
            lines = " OR ".join(f"({DELIVERY} = {number} AND {LINE} = {each['line']})" for each, number in places)
            read = desk.engine.sample(f"FROM ({desk.table(raw, tables)}) WHERE {lines}", len(places))
            rows = {(int(row[DELIVERY] or 0), int(row[LINE] or 0)): row for row in read}
        steps = (step for step in found.path if step["dataset"].removeprefix("history.") == source)
        sources.append(
            {
                "name": source,
                "total": total,
                "columns": [name for name in next(iter(rows.values()), ()) if name not in RAW_COLUMNS],
                "hidden": desk.masked_in_trace(raw, tables),
                "used": {name for step in steps for name in step["columns"]},
                "rows": [(each, rows.get((number, each["line"]), {})) for each, number in places],
            }
        )
    return {"trace": found, "sources": sources, "model": model}
