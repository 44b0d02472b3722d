"""The pages about one object: the object itself, its links, and the trace of one of its values."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

from starlette.exceptions import HTTPException

from forge_dagster.console.context import RequestContext, Row
from forge_dagster.console.journal import JournalEntry, journal_entries
from forge_dagster.console.search_pages import label_of, labels_of, published_model
from forge_dagster.console.timeline import Timeline
from forge_dagster.core.errors import AccessDeniedError, ForgeError, OutageError
from forge_dagster.core.quoting import literal
from forge_dagster.core.table_names import Namespace
from forge_dagster.ingest.queries import DELIVERY, RAW_COLUMNS
from forge_dagster.ingest.readers.cells import LINE
from forge_dagster.ontology.spec import LINK_ENDS
from forge_dagster.services.actions import available_actions
from forge_dagster.services.decision_kinds import REJECT
from forge_dagster.services.point_in_time import PointInTime
from forge_dagster.services.results import ObjectReport, TraceReport
from forge_dagster.services.session import Session
from forge_dagster.services.show import as_text_columns, link_properties
from forge_dagster.sql.engine import SqlError

_MAX_DECISIONS = 20


def _requested_times(context: RequestContext) -> tuple[str | None, str | None]:
    """Return the valid time and the known time of a request. What was known on a day is what was known by its end."""
    valid_at = context.params.get("valid_at", "").strip() or None
    known_at = context.params.get("known_at", "").strip() or None
    if known_at == datetime.now(UTC).date().isoformat():
        return valid_at, None
    if known_at and re.fullmatch(r"\d{4}-\d\d-\d\d", known_at):
        return valid_at, f"{known_at}T23:59:59.999999"
    return valid_at, known_at


def _session_at(context: RequestContext, valid_at: str | None, known_at: str | None) -> Session:
    return context.session.at(PointInTime.of(context.session.ledger, valid_at, known_at))


def one_object(context: RequestContext) -> Row:
    """One object. If there is none at the requested times, the page says so and keeps the controls for the times."""
    model = published_model(context.session, context.require("type"))
    key = context.require("key")
    valid_at, known_at = _requested_times(context)
    try:
        report = context.project.show(model.name, key, valid_at, known_at, role=context.role)
    except (AccessDeniedError, SqlError, OutageError):
        raise
    except ForgeError as error:
        return {"model": model, "key": key, "problem": error.problems[0], "status": 404}

    decisions = _decisions_about(context, model.table, report)
    # Nothing can be decided about the past, and today's labels might mislead there.
    is_now = not valid_at and not known_at
    linked = [(link["type"], other["key"]) for link in report.links for other in link["first"]]
    return {
        "model": published_model(_session_at(context, valid_at, known_at), model.name) if known_at else model,
        "key": report.key,
        "report": report,
        "label": label_of({row["property"]: row["value"] for row in report.properties}),
        "labels": labels_of(context, linked) if is_now else {},
        "timeline": Timeline(report),
        "entries": decisions[:_MAX_DECISIONS],
        "merges": _merges(report, decisions, may_decide=is_now and context.policy.can_decide_matches(model.table)),
        "merge_details": _merge_details(context, report),
        "actions": list(available_actions(context.session, context.compiled, model.table, report.key))
        if is_now
        else [],
    }


def _decisions_about(context: RequestContext, table: str, report: ObjectReport) -> list[JournalEntry]:
    """Return the decisions about an object, or about any of its records."""
    records = {row["record"] for row in (*report.properties, *report.losers, *report.timeline)}
    records |= {row[side] for row in report.merges for side in ("left_record", "right_record")}
    return [
        entry
        for entry in journal_entries(context)
        if entry.table == table and (entry.key == report.key or not records.isdisjoint(entry.records))
    ]


def _merges(report: ObjectReport, decisions: Sequence[JournalEntry], *, may_decide: bool) -> list[Row]:
    """Add to each merge and split the decision in force about its pair, and whether the visitor can reverse it.

    A merge is reversed by undoing its confirmation if it has one, and otherwise by rejecting its pair.
    """
    in_force = {entry.records: entry for entry in decisions if entry.undone_by is None}
    last_events = {(row["left_record"], row["right_record"]): row for row in report.merges}
    rows = []
    for row in report.merges:
        pair = row["left_record"], row["right_record"]
        entry = in_force.get(tuple(sorted(pair)))
        is_still_merged = row["event"] == "merge" and last_events[pair] is row
        # Either of these means that the next build splits the pair anyway.
        confirmation_is_undone = row["decision"] is not None and entry is None
        is_rejected = entry is not None and entry.kind == REJECT
        reversible = may_decide and is_still_merged and not confirmation_is_undone and not is_rejected
        rows.append({**row, "entry": entry, "reversible": reversible})
    return rows


def _merge_details(context: RequestContext, report: ObjectReport) -> dict[tuple[str, str, str], Row]:
    """Return the evidence and the threshold of each merge and split, by its two records and its time."""
    left_records = [row["left_record"] for row in report.merges]
    if not left_records:
        return {}
    rows = context.rows(
        "SELECT left_record, right_record, happened_at::TEXT AS at, threshold, evidence "
        f"FROM ({context.system_table('merges')}) "
        f"WHERE type = {literal(report.type)} AND left_record IN {literal(left_records)}"
    )
    return {(row["left_record"], row["right_record"], row["at"]): row for row in rows}


def links(context: RequestContext) -> Row:
    """All of one object's links of one kind and direction."""
    session = _session_at(context, *_requested_times(context))
    table = Namespace.LINKS.table(context.require("link"))
    if table not in session.tables.queries:
        raise HTTPException(404, f"There is no table {table}.")
    own_end, other_end = LINK_ENDS if context.params.get("direction") == "to" else LINK_ENDS[::-1]
    rows = f"FROM ({session.table_sql(table)}) WHERE {own_end}::TEXT = {literal(context.require('key'))}"
    properties = link_properties(session, table)
    columns = ", ".join([f"{other_end}::TEXT AS {other_end}", *as_text_columns(properties)])
    return {
        "paged": context.paged(rows, other_end, columns),
        "other_end": other_end,
        "other_type": context.require("type"),
        "properties": properties,
    }


def trace(context: RequestContext) -> Row:
    """The trace of one value, with the raw rows that it ends in."""
    model = published_model(context.session, context.require("type"))
    valid_at, known_at = _requested_times(context)
    key = context.require("key")
    report = context.project.trace(model.name, key, context.require("property"), valid_at, known_at, role=context.role)
    session = _session_at(context, valid_at, known_at)
    return {
        "trace": report,
        "sources": [_traced_source(session, report, name) for name in report.counts],
        "model": model,
    }


def _traced_source(session: Session, report: TraceReport, source: str) -> Row:
    """Return what the page shows of one source: each origin with the masked values of its raw row."""
    origins = {
        (delivery, origin["line"]): origin
        for origin, delivery in zip(report.origins, report.deliveries, strict=True)
        if origin["source"] == source
    }
    raw_table = Namespace.RAW.table(source)
    raw_rows: dict[tuple[int, int], Row] = {}
    # A lookup table has no raw table, so only its file and line are shown.
    if raw_table in session.tables.queries:
        wanted = " OR ".join(f"({DELIVERY} = {delivery} AND {LINE} = {line})" for delivery, line in origins)
        for row in session.engine.sample(f"FROM ({session.table_sql(raw_table)}) WHERE {wanted}", len(origins)):
            raw_rows[int(row[DELIVERY] or 0), int(row[LINE] or 0)] = row
    first_row = next(iter(raw_rows.values()), {})
    own_steps = [step for step in report.path if step["dataset"] in (source, Namespace.HISTORY.table(source))]
    return {
        "name": source,
        "total": report.counts[source],
        "columns": [name for name in first_row if name not in RAW_COLUMNS],
        "masked": session.policy.masked_in_trace(raw_table),
        "used": {name for step in own_steps for name in step["columns"]},
        "rows": [(origin, raw_rows.get(position, {})) for position, origin in origins.items()],
    }
