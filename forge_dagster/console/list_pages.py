"""The pages that search and list objects, and the download of a list.

A list's address holds its whole query: `q`, `where` as JSON, `order`, and `show.NAME` for each chosen column.
"""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, RedirectResponse, Response

from forge_dagster.console.action_forms import offers_on_list
from forge_dagster.console.context import RequestContext, Row
from forge_dagster.console.formatting import address
from forge_dagster.core.errors import AccessDeniedError, InvalidError
from forge_dagster.services.objects.labels import labels_of
from forge_dagster.services.objects.listing import ObjectQuery, export_objects, list_objects
from forge_dagster.services.objects.search import search_objects
from forge_dagster.services.objects.visible import VisibleObjects

_DEFAULT_COLUMNS = 7
_HITS_PER_TYPE = 10
_COLUMN_PREFIX = "show."
#: The operators that the form offers, with their words. The last two stand for `is_null`.
_OPERATORS = {
    "eq": "is",
    "ne": "is not",
    "contains": "contains",
    "gte": "is at least",
    "lte": "is at most",
    "gt": "is above",
    "lt": "is below",
    "in": "is one of",
    "empty": "is empty",
    "filled": "is not empty",
}


def search(context: RequestContext) -> Row:
    """The first objects of each type that match `q`, or with `type` all of that one."""
    text, session = context.params.get("q", ""), context.session_then
    if context.params.get("type"):
        models, paging = [context.requested_type()], context.paging()
    else:
        published = (model for model in context.types if model.table in session.tables.published)
        models = [model for model in published if not session.policy.mask_of(model.table).key]
        paging = context.paging(_HITS_PER_TYPE)
    pages = {model.name: search_objects(session, model.name, text, paging) for model in models}
    hits = [(type_, hit.key) for type_, page in pages.items() for hit in page.items]
    return {"found": {type_: page for type_, page in pages.items() if page.total}, "labels": labels_of(session, hits)}


def objects(context: RequestContext) -> Row | Response:
    """The objects of one type. A query that cannot be run is shown with its error, so that it can be mended."""
    model, session = context.requested_type(), context.session_then
    conditions = _conditions(context)
    if "operator" in context.params:
        return _with_new_condition(context, conditions)

    visible = VisibleObjects.of(session, model.name)
    query = _query(context)
    columns = query.select or [prop.name for prop in visible.comparable[:_DEFAULT_COLUMNS]]
    values = {
        "model": model,
        "step": context.compiled.steps.get(model.table),
        "visible": visible,
        "columns": [prop for name in columns if (prop := visible.find(name, "see")) != visible.key],
        "operators": _OPERATORS,
        "actions": [] if any(context.times) else list(offers_on_list(context, model)),
        "filters": [
            (_describe(condition), _where_text(conditions[:position] + conditions[position + 1 :]))
            for position, condition in enumerate(conditions)
        ],
    }
    try:
        page = list_objects(session, model.name, replace(query, select=columns), context.paging())
    except AccessDeniedError:
        raise
    except InvalidError as error:
        return values | {"problem": error.problems[0], "status": 400}
    references = [prop for prop in visible.properties if prop.name in columns]
    targets = [(p.target.name, item["properties"].get(p.name)) for p in references if p.target for item in page.items]
    return values | {"listed": page, "labels": labels_of(session, targets)}


def download(context: RequestContext) -> Response:
    """All objects of a list as a file, with the chosen columns, or without a choice with all."""
    model, file_format = context.requested_type(), context.params.get("format", "xlsx")
    with NamedTemporaryFile(delete=False) as file:
        path = Path(file.name)
    try:
        export_objects(context.session_then, model.name, _query(context), file_format, path)
    except BaseException:
        path.unlink()
        raise
    return FileResponse(path, filename=f"{model.name}.{file_format}", background=BackgroundTask(path.unlink))


def _query(context: RequestContext) -> ObjectQuery:
    params = context.params
    chosen = [name.removeprefix(_COLUMN_PREFIX) for name in params if name.startswith(_COLUMN_PREFIX)]
    order_by = [params["order"]] if params.get("order") else []
    return ObjectQuery({"and": _conditions(context)}, params.get("q", ""), order_by, chosen or None)


def _conditions(context: RequestContext) -> list[Any]:
    """Return the parts of the filter, all of which must hold."""
    try:
        where = json.loads(context.params.get("where") or "{}")
        # JSON can spell half of a character, which no page can show.
        json.dumps(where, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise HTTPException(400, "The filter in this address is not valid JSON.") from None
    match where:
        case {"and": [*parts], **others} if not others:
            return list(parts)
    return [where] if where else []


def _where_text(conditions: list[Any]) -> str | None:
    return json.dumps({"and": conditions}, separators=(",", ":")) if conditions else None


def _with_new_condition(context: RequestContext, conditions: list[Any]) -> Response:
    """Redirect to the list whose `where` includes the condition from the form."""
    name, operator, value = context.require("property"), context.require("operator"), context.params.get("value", "")
    test: Row = {operator: value.strip()}
    if operator in ("empty", "filled"):
        test = {"is_null": operator == "empty"}
    elif operator == "in":
        test = {"in": [each.strip() for each in value.split(",")]}
    kept = {key: text for key, text in context.params.items() if key not in ("type", "property", "operator", "value")}
    where = _where_text([*conditions, {name: test}])
    return RedirectResponse(address(f"/objects/{context.require('type')}", **(kept | {"where": where})), 303)


def _describe(condition: Any) -> str:
    """Return a condition in words, such as "city is Bonn". One that the form cannot make stays JSON."""
    if isinstance(condition, dict) and len(condition) == 1:
        [(name, test)] = condition.items()
        if isinstance(test, dict) and len(test) == 1:
            [(operator, value)] = test.items()
            if operator == "is_null":
                return f"{name} {_OPERATORS['empty' if value else 'filled']}"
            if operator in _OPERATORS:
                text = ", ".join(map(str, value)) if isinstance(value, list) else value
                return f"{name} {_OPERATORS[operator]} {text}"
    return json.dumps(condition)
