"""The pages about what was not taken: values that a type refused, unreadable rows, and refused files."""

import time

from forge_dagster.console.context import RequestContext, Row
from forge_dagster.console.object_pages import traced_sources
from forge_dagster.ingest.spec import Source
from forge_dagster.services.pages import Page
from forge_dagster.services.rejects import open_quarantine_sql, refused_files, source_of, trace_reject

_REJECTS_PER_PAGE = 20
_PLACES_PER_SOURCE = 3
#: Each place takes a trace. Once a page has spent this long on them, its other rows only link to theirs.
_TRACING_SECONDS = 3


def reject_counts(context: RequestContext) -> dict[str, int]:
    """Return the number of rows under each tab."""
    return {
        "rejects": context.engine.count(context.system_table("rejects")),
        "quarantine": context.engine.count(open_quarantine_sql(context.session)),
        "files": len(list(refused_files(context.session))),
    }


def rejects(context: RequestContext) -> Row:
    """The tab that `of` names, or else the first one that has any rows."""
    totals = reject_counts(context)
    shown = context.params.get("of", "")
    if shown not in totals:
        shown = next((name for name, total in totals.items() if total), "rejects")
    values = {"totals": totals, "shown": shown}
    if shown == "files":
        return values | {"listed": Page.of(list(refused_files(context.session)), context.paging())}
    if shown == "quarantine":
        page = context.page_of(open_quarantine_sql(context.session), "ALL")
        steps = {name: _next_step(source_of(context.session, name)) for name in {row["source"] for row in page.items}}
        return values | {"listed": page, "next_steps": steps}

    page = context.page_of(context.system_table("rejects"), "ALL", size=_REJECTS_PER_PAGE)
    deadline = time.monotonic() + _TRACING_SECONDS
    for row in page.items:
        if row["record"] is not None and time.monotonic() < deadline:
            sources = trace_reject(context.session, row["type"], row["record"], row["property"])
            row["places"] = [place for rows in sources.values() for place in rows.places(_PLACES_PER_SOURCE)]
            row["next_step"] = _next_step_for(context, list(sources))
    masks = {model.name: context.policy.mask_of(table) for table, model in context.models.items()}
    return values | {"listed": page, "masks": masks}


def rejected_row(context: RequestContext) -> Row:
    """The raw rows behind one refused value."""
    type_, record = context.require("type"), context.require("record")
    sources = trace_reject(context.session, type_, record, context.params.get("property"))
    return {"sources": traced_sources(context, sources), "next_step": _next_step_for(context, list(sources))}


def _next_step_for(context: RequestContext, sources: list[str]) -> str:
    if len(sources) != 1:
        return "Correct the rows in their sources, or ask for the transform to be changed."
    return _next_step(source_of(context.session, sources[0]))


def _next_step(source: Source | None) -> str:
    """Return what takes a bad row off the list. That depends on how its source tells a correction from a new row."""
    if source is None:
        return "Correct the line in its file."
    if source.mode == "snapshot":
        return "Correct it in the source, and deliver a new export."
    if source.key:
        return f"Deliver the row again, corrected and with the same {' and '.join(source.key)}."
    if source.on_rewrite == "replace":
        return "Correct the line, and deliver the file again under the same name. In another file it is a new row."
    return "Have this delivery withdrawn, and deliver it again corrected. A corrected row alone is a new row."
