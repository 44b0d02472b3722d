"""The pages that find objects, show one, and follow its values."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from starlette.exceptions import HTTPException

from forge_dagster.console.context import PAGE_SIZE, RequestContext, Row
from forge_dagster.console.journal import Note, notes
from forge_dagster.console.timeline import Timeline
from forge_dagster.core.errors import AccessDeniedError, ForgeError, OutageError
from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.ingest.queries import DELIVERY, RAW_COLUMNS
from forge_dagster.ingest.readers.cells import LINE
from forge_dagster.ontology.actions import CompiledAction
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.ontology.objects.resolution import claims_at_sql
from forge_dagster.ontology.spec import LINK_ENDS
from forge_dagster.ontology.type_decisions import ACTION
from forge_dagster.ontology.versions.record_migration import RecordMigrator, downgrade_sql
from forge_dagster.pipeline.masking import MASK
from forge_dagster.services.readable_tables import ReadableTables
from forge_dagster.services.results import ObjectReport
from forge_dagster.sql.engine import SqlError

_LISTED_COLUMNS, _FOUND_OF_EACH = 7, 10
#: An object goes by the first of these that its type has, besides its key.
_LABELS = ("name", "title", "label")


def _times(context: RequestContext) -> tuple[str | None, str | None]:
    """What was known on a day is what was known by its end."""
    valid, known = (context.asked.get(name, "").strip() or None for name in ("valid_at", "known_at"))
    if known and re.fullmatch(r"\d{4}-\d\d-\d\d", known):
        known = None if known == datetime.now(UTC).date().isoformat() else f"{known}T23:59:59.999999"
    return valid, known


def _type(context: RequestContext, tables: ReadableTables | None = None) -> TypeModel:
    name = context.require("type")
    if (published := (tables or context.tables).published.get(f"objects.{name}")) is None:
        raise HTTPException(404, f'There is no object type "{name}". It may not have been built yet.')
    return published.model


def _readable(context: RequestContext, model: TypeModel) -> tuple[str, Sequence[PropertyDef], PropertyDef]:
    """A type's rows, with the properties and the key of the version that the visitor reads."""
    rows = context.table(model.table)
    number = min(context.access.role.versions[model.name], model.number) if context.access else model.number
    version = model.versions[number - 1]
    return rows, version.slots, version.get_property(version.keys[0])


def _as_text(slots: Sequence[PropertyDef]) -> str:
    return ", ".join(f"{prop.as_text_sql(ident(prop.name))} AS {ident(prop.name)}" for prop in slots)


def values_of(context: RequestContext, model: TypeModel, keys: Sequence[str | None]) -> dict[str, Row]:
    """Some objects as they are now."""
    rows, slots, key = _readable(context, model)
    if not (typed := ", ".join(f"TRY_CAST({literal(each)} AS {key.type})" for each in keys if each is not None)):
        return {}
    found = context.rows(f"SELECT {_as_text(slots)} FROM ({rows}) WHERE {ident(key.name)} IN ({typed})")
    return {row[key.name]: row for row in found}


def _label(row: Row) -> str | None:
    return next((row[name] for name in _LABELS if row.get(name) not in (None, MASK)), None)


def _found(context: RequestContext, model: TypeModel, size: int = PAGE_SIZE) -> Row:
    """Each word must occur in some value. A masked one is NULL here, so it is never found."""
    rows, slots, key = _readable(context, model)
    asked, searched = context.asked.get("q", "").strip(), [prop for prop in slots if prop.kind != "geometry"]
    text = f"lower(concat_ws(' ', {', '.join(ident(prop.name) for prop in searched)}))"
    words = " AND ".join(f"contains({text}, lower({literal(word)}))" for word in asked.split()[:20])
    listed = [key, *(prop for prop in searched if prop != key)][:_LISTED_COLUMNS]
    order = f"{ident(key.name)}::TEXT <> {literal(asked)}, " * bool(asked) + ident(key.name)
    if words:
        rows = "FROM " + context.engine.materialize(
            f"SELECT {idents(prop.name for prop in listed)} FROM ({rows}) WHERE {words}"
        )
    paged = context.paged(rows, order, _as_text(listed), size)
    return {"model": model, "slots": listed, "paged": paged, "hidden": context.hidden(model).properties}


def search(context: RequestContext) -> Row:
    found = (
        [_found(context, model, _FOUND_OF_EACH) for model in context.types]
        if context.asked.get("q", "").strip()
        else []
    )
    return {"found": [each for each in found if each["paged"].total]}


def objects(context: RequestContext) -> Row:
    model = _type(context)
    return {"found": _found(context, model), "step": context.compiled.steps.get(model.table)}


def one_object(context: RequestContext) -> Row:
    """If there is none at the times asked for, the page says so and keeps its controls."""
    model, key, (valid, known) = _type(context), context.require("key"), _times(context)
    try:
        report = context.project.show(model.name, key, valid, known, role=context.role)
    except (AccessDeniedError, SqlError, OutageError):
        raise
    except ForgeError as error:
        return {"model": model, "key": key, "problem": error.problems[0], "status": 404}
    then = _type(context, context.at(valid, known)) if known else model
    records = {row["record"] for part in (report.properties, report.losers, report.timeline) for row in part}
    records |= {row[side] for row in report.merges for side in ("left_record", "right_record")}
    own = (each for each in notes(context) if each.table == model.table)
    decided = [each for each in own if each.key == report.key or not records.isdisjoint(each.records)]
    linked = [(link["type"], each["key"]) for link in report.links for each in link["first"]]
    is_present = not valid and not known
    return {
        "model": then,
        "key": report.key,
        "report": report,
        "label": _label({row["property"]: row["value"] for row in report.properties}),
        "labels": labels_of(context, linked) if is_present else {},
        "timeline": Timeline(report),
        "notes": decided[:20],
        "merges": _merges(report, decided, is_present and context.may("reject", model.table)),
        "grounds": _grounds(context, report),
        "actions": list(_actions(context, model, report.key)) if is_present else [],
    }


def _actions(context: RequestContext, model: TypeModel, key: str) -> Iterator[tuple[CompiledAction, str]]:
    """Each with the object's key in the action's version, which a migration may have changed since."""
    published = context.tables.published[model.table]
    for name, action in context.compiled.consumers.actions.items():
        if action.table != model.table or action.version > model.number or not context.may(ACTION, model.table, name):
            continue
        [own] = model.versions[action.version - 1].keys
        if not RecordMigrator(context.engine, model, action.version).changes_keys:
            yield action, key
        elif own not in context.hidden(model).properties:
            resolved = published.resolver.resolve_sql(
                claims_at_sql(published.object_claims_sql(key), literal(context.tables.moment.valid))
            )
            rows = downgrade_sql(model, resolved, action.version)
            yield from (
                (action, each) for (each,) in context.engine.rows(f"SELECT {ident(own)}::TEXT FROM ({rows})") if each
            )


def labels_of(context: RequestContext, named: Sequence[tuple[str, str | None]]) -> dict[tuple[str, str], str | None]:
    """By type and key."""
    labels: dict[tuple[str, str], str | None] = {}
    for model in (each for each in context.types if not set(_LABELS).isdisjoint(each.columns)):
        if keys := [key for type_, key in named if type_ == model.name]:
            labels |= {(model.name, key): _label(row) for key, row in values_of(context, model, keys).items()}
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


def _grounds(context: RequestContext, report: ObjectReport) -> dict[tuple[str, str, str], Row]:
    """The values and the threshold of each merge or split, by its records and time."""
    if not (records := [row["left_record"] for row in report.merges]):
        return {}
    own = f"FROM ({context.table('forge.merges')}) WHERE type = {literal(report.type)} AND left_record IN {literal(records)}"
    rows = context.rows(f"SELECT left_record, right_record, happened_at::TEXT AS at, threshold, evidence {own}")
    return {(row["left_record"], row["right_record"], row["at"]): row for row in rows}


def links(context: RequestContext) -> Row:
    """All of one object's links of one kind and direction."""
    tables, far = context.at(*_times(context)), LINK_ENDS[context.asked.get("direction") == "to"]
    table, near = f"links.{context.require('link')}", LINK_ENDS[far == LINK_ENDS[0]]
    rows = f"FROM ({context.table(table, tables)}) WHERE {near}::TEXT = {literal(context.require('key'))}"
    own = tables.published.get(table)
    others = [prop for prop in own.model.slots if prop.name not in LINK_ENDS] if own else []
    picks = ", ".join(filter(None, [f"{far}::TEXT AS {far}", _as_text(others)]))
    paged = context.paged(rows, far, picks)
    return {"paged": paged, "far": far, "others": others, "there": context.require("type")}


def trace(context: RequestContext) -> Row:
    model, (valid, known) = _type(context), _times(context)
    found = context.project.trace(
        model.name, context.require("key"), context.require("property"), valid, known, role=context.role
    )
    tables = context.at(valid, known)
    sources = []
    for source, total in found.counts.items():
        places = [
            (each, n) for each, n in zip(found.origins, found.deliveries, strict=True) if each["source"] == source
        ]
        rows: dict[tuple[int, int], Row] = {}
        if (raw := f"raw.{source}") in tables.queries:
            lines = " OR ".join(f"({DELIVERY} = {number} AND {LINE} = {each['line']})" for each, number in places)
            read = context.engine.sample(f"FROM ({context.table(raw, tables)}) WHERE {lines}", len(places))
            rows = {(int(row[DELIVERY] or 0), int(row[LINE] or 0)): row for row in read}
        steps = (step for step in found.path if step["dataset"].removeprefix("history.") == source)
        sources.append(
            {
                "name": source,
                "total": total,
                "columns": [name for name in next(iter(rows.values()), ()) if name not in RAW_COLUMNS],
                "hidden": context.masked_in_trace(raw, tables),
                "used": {name for step in steps for name in step["columns"]},
                "rows": [(each, rows.get((number, each["line"]), {})) for each, number in places],
            }
        )
    return {"trace": found, "sources": sources, "model": model}
