"""The pages about one object: the object itself, its links, and the trace of one of its values."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from forge_dagster.console.action_forms import offers_on_object
from forge_dagster.console.context import RequestContext, Row
from forge_dagster.console.merges import merge_rows
from forge_dagster.console.timeline import Timeline
from forge_dagster.core.errors import AccessDeniedError, ForgeError, OutageError
from forge_dagster.ontology.model import TypeModel
from forge_dagster.services.journal import JournalEntry, with_details
from forge_dagster.services.objects.labels import label_of, labels_of, objects_of_records
from forge_dagster.services.objects.links import Direction, Referrers, link_properties, linked_objects, referrers
from forge_dagster.services.pages import Paging
from forge_dagster.services.results import ObjectReport
from forge_dagster.services.trace import trace_value
from forge_dagster.services.trace_rows import RawRows, TracedSource
from forge_dagster.sql.engine import SqlError

_MAX_DECISIONS = 20
_FIRST_REFERRERS = Paging(size=5)
_RAW_ROWS_PER_PAGE = 20


def one_object(context: RequestContext) -> Row:
    """One object. If it was not known at the requested time, the page says so and shows its history as of now."""
    model = context.requested_type()
    key = context.require("key")
    try:
        report = context.project.show(model.name, key, *context.times, role=context.role)
    except (AccessDeniedError, SqlError, OutageError):
        raise
    except ForgeError as error:
        return {"model": model, "key": key, "problem": error.problems[0], "status": 404} | _history_now(context, model)

    session = context.session_then
    # Nothing can be decided about the past.
    is_now = not any(context.times)
    owners = objects_of_records(session, model.name, _records_in(report))
    decisions = _decisions_about(context, model, report, owners)
    referring = list(referrers(session, model.name, report.key, _FIRST_REFERRERS))
    model = session.tables.published[model.table].model
    return {
        "model": model,
        "key": report.key,
        "report": report,
        "label": label_of({row["property"]: row["value"] for row in report.properties}),
        "labels": labels_of(session, [*_named_objects(model, report, owners), *_keys_of(referring)]),
        "referring": referring,
        "timeline": Timeline(report),
        "entries": with_details(context.session, decisions[:_MAX_DECISIONS]),
        "merges": merge_rows(context, model, report, owners, is_now=is_now),
        "may_erase": is_now and context.session.policy.can_erase(model.table),
        "actions": list(offers_on_object(context, model, report.key)) if is_now and report.status != "absent" else [],
    }


def erase(context: RequestContext) -> Row:
    """What erasing an object would change, with the form that does it."""
    model, key = context.requested_type(), context.require("key")
    report = context.project.erase(model.name, key, dry_run=True, role=context.role)
    return {"model": model, "key": key, "report": report}


def _history_now(context: RequestContext, model: TypeModel) -> Row:
    if any(context.times):
        with suppress(ForgeError):
            return {"timeline": Timeline(context.project.show(model.name, context.require("key"), role=context.role))}
    return {}


def _records_in(report: ObjectReport) -> set[str]:
    records = {row["record"] for row in (*report.properties, *report.losers, *report.timeline)}
    records |= {row[side] for row in report.merges for side in ("left_record", "right_record")}
    return set(filter(None, records))


def _keys_of(referring: Sequence[Referrers]) -> list[tuple[str, str | None]]:
    return [(each.type, item["key"]) for each in referring for item in each.page.items]


def _named_objects(model: TypeModel, report: ObjectReport, owners: Mapping[str, str]) -> list[tuple[str, str | None]]:
    """Return the other objects that the report leads to: by a link, a reference or a split."""
    targets = {prop.name: prop.target.name for prop in model.slots if prop.target}
    return [
        *((link["type"], other["key"]) for link in report.links for other in link["first"]),
        *((targets[row["property"]], row["value"]) for row in report.properties if row["property"] in targets),
        *((model.name, key) for key in owners.values() if key != report.key),
    ]


def _decisions_about(
    context: RequestContext, model: TypeModel, report: ObjectReport, owners: Mapping[str, str]
) -> list[JournalEntry]:
    """Return the decisions about an object, about its edits under an old key, and about the records that it has."""
    records = {record for record, key in owners.items() if key == report.key}
    entries = [entry for entry in context.journal if entry.table == model.table]
    edits = context.session.tables.published[model.table].type_decisions.edits if entries else []
    own_edits = {edit.decision.id for edit in edits if edit.object == report.key}
    return [
        entry
        for entry in entries
        if (model.name, report.key) in entry.objects or entry.id in own_edits or not records.isdisjoint(entry.records)
    ]


def links(context: RequestContext) -> Row:
    """All of one object's links of one kind and direction."""
    session, link = context.session_then, context.require("link")
    direction: Direction = "to" if context.params.get("direction") == "to" else "from"
    linked = linked_objects(session, link, direction, context.require("key"), context.paging())
    labels = labels_of(session, ((linked.type, item["key"]) for item in linked.page.items))
    return {"linked": linked, "properties": link_properties(session, link), "labels": labels}


def trace(context: RequestContext) -> Row:
    """The trace of one value, with the raw rows that it ends in."""
    model, (_, known_at) = context.requested_type(), context.times
    key, name = context.require("key"), context.require("property")
    found = trace_value(context.session_then, model.name, key, name, known_at=known_at)
    return {"trace": found.report, "sources": traced_sources(context, found.sources), "model": model}


def traced_sources(context: RequestContext, sources: Mapping[str, RawRows]) -> list[TracedSource]:
    """Return the first rows of each source. `page` and `delivery` apply to the one that `source` names."""
    described = []
    for name, rows in sources.items():
        if name == context.params.get("source"):
            described.append(rows.describe(context.paging(_RAW_ROWS_PER_PAGE), context.number("delivery", 0) or None))
        else:
            described.append(rows.describe(Paging(size=_RAW_ROWS_PER_PAGE)))
    return described
