"""The routes that read objects."""

from dataclasses import asdict, replace

from forge_dagster.api import inputs
from forge_dagster.api.call import Call, Json, Route, named
from forge_dagster.api.cursors import FeedCopy, FeedCursor, Moment
from forge_dagster.api.json_values import typed_values
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.wording import format_list
from forge_dagster.services.match_request import find_matches
from forge_dagster.services.objects.aggregates import ALL_OBJECTS, METRIC_FUNCTIONS, Metric, aggregate
from forge_dagster.services.objects.changes import Copy, changes_since, form_of
from forge_dagster.services.objects.history import statements_about
from forge_dagster.services.objects.links import LinkWay, link_directions, link_versions, read_linked
from forge_dagster.services.objects.listing import ObjectQuery, is_in_key_order, read_objects
from forge_dagster.services.objects.visible import VisibleObjects
from forge_dagster.services.session import Session
from forge_dagster.services.trace import trace_value


def get_object(call: Call, given: inputs.Times) -> Json:
    with call.open(given) as session:
        key, properties = call.objects(session).get(call.path["key"])
        return {"key": key, "properties": properties}


def search(call: Call, given: inputs.Search) -> Json:
    query = ObjectQuery(given.where, given.text, given.order_by, given.select)
    with call.open_page(given) as page:
        objects = call.objects(page.session)
        found = read_objects(objects, query, limit=page.limit, offset=page.offset, after_key=page.after_key)
        return page.answer(found, by_key=is_in_key_order(objects, query))


def aggregates(call: Call, given: inputs.Aggregation) -> Json:
    metrics = {name: _metric(name, written) for name, written in given.metrics.items()}
    with call.open_page(given) as page:
        rows = aggregate(
            call.objects(page.session),
            ObjectQuery(given.where, given.text),
            given.group_by,
            metrics or {"count": Metric("count", ALL_OBJECTS)},
            limit=page.limit,
            offset=page.offset,
        )
        return page.answer(rows)


def _metric(name: str, written: dict[str, str]) -> Metric:
    if len(written) != 1 or not written.keys() <= set(METRIC_FUNCTIONS):
        hint = f'Write it as in {{"sum": "amount"}}. The functions are {format_list(METRIC_FUNCTIONS, 10)}.'
        raise InvalidError(f"The metric {name} needs one function.", hint=hint, fields={"field": "metrics"})
    return Metric(*next(iter(written.items())))


def links(call: Call, given: inputs.LinkRead) -> Json:
    with call.open_page(given) as page:
        objects = call.objects(page.session)
        directions = link_directions(page.session, objects.model.name)
        name, at_sign, version = call.path["link"].partition("@")
        link = named(f"link of {objects.model.name} called", name, directions)
        own_version = None
        if at_sign:
            own_version = int(named(f"version of {link} called", version, map(str, link_versions(page.session, link))))
        direction = given.direction or directions[link][0]
        if direction not in directions[link]:
            raise InvalidError(f'{link} leads from {objects.model.name} only in the direction "{directions[link][0]}".')
        way = LinkWay(link, direction, own_version, given.version)
        found = read_linked(objects, call.path["key"], way, limit=page.limit, offset=page.offset)
        return page.answer(found)


def history(call: Call, given: inputs.PagedRead) -> Json:
    with call.open_page(given) as page:
        objects = call.objects(page.session)
        rows = statements_about(objects, call.path["key"], limit=page.limit, offset=page.offset)
        properties = {prop.name: prop.element for prop in objects.version.slots}
        values = typed_values(page.session.engine, [(properties[row["property"]], row["value"]) for row in rows])
        return page.answer([row | {"value": value} for row, value in zip(rows, values, strict=True)])


def trace(call: Call, given: inputs.TraceRead) -> Json:
    with call.open(given) as session:
        objects = call.objects(session)
        prop = objects.find(named("property", call.path["property"], objects.version.columns), "trace")
        key = objects.present_key(call.path["key"])
        version = objects.version.number
        report = trace_value(session, objects.model.name, key, prop.name, limit=given.limit, version=version).report
        if not objects.has_present_keys:
            report = replace(report, key=objects.get(call.path["key"])[0])
        texts = [each["value"] for each in report.values] if prop.many else [report.value]
        typed = typed_values(session.engine, [(prop.element, text) for text in texts])
    answer = asdict(report)
    deliveries = answer.pop("deliveries")
    origins = [origin | {"delivery": number} for origin, number in zip(report.origins, deliveries, strict=True)]
    if prop.many:
        answer["values"] = [each | {"value": value} for each, value in zip(report.values, typed, strict=True)]
    return answer | {"value": typed if prop.many else typed[0], "origins": origins}


def match(call: Call, given: inputs.MatchRequest) -> Json:
    texts = {name: inputs.as_text(value) for name, value in given.properties.items()}
    with call.open() as session:
        return {"items": list(map(vars, find_matches(call.objects(session), texts, given.limit)))}


def changes(call: Call, given: inputs.ChangeRead) -> Json:
    with call.open(given) as session:
        objects = call.objects(session)
        subject = objects.model.name
        cursor = FeedCursor.decode(given.since, subject) if given.since else FeedCursor(subject=subject)
        if cursor.goal:
            objects = _objects_of(session, subject, _to_copy(session, subject, cursor.goal))
        goal = cursor.goal or FeedCopy(moment=Moment.of(session), version=objects.version.number, form=form_of(objects))
        start = _with_erasures(objects, cursor.start) if cursor.start else None
        found = changes_since(objects, start, after_key=cursor.after_key, limit=given.limit + 1)
    items = [{name: value for name, value in vars(change).items() if value is not None} for change in found]
    if len(found) > given.limit:
        following = FeedCursor(subject=subject, start=cursor.start, goal=goal, after_key=found[-2].key)
    else:
        following = FeedCursor(subject=subject, start=goal)
    return {"items": items[: given.limit], "cursor": following.encode(), "has_more": following.goal is not None}


def _to_copy(session: Session, type_: str, given: FeedCopy) -> Copy:
    time = given.moment.to_time(session)
    if time is None or given.version > session.at(time).tables.object_type(type_).model.number:
        raise FeedCursor.error()
    return Copy(time, given.version, given.form)


def _with_erasures(objects: VisibleObjects, given: FeedCopy) -> Copy:
    session, model = objects.session, objects.model
    erased = session.workspace.store.erasures.keys_since(given.moment.erasure, model.table)
    if erased is None:
        message = "Objects have been erased since this cursor, and their keys with them."
        raise InvalidError(message, hint="Empty the copy, and start again without since.", fields={"field": "since"})
    return replace(_to_copy(session, model.name, given), erased=erased)


def _objects_of(session: Session, type_: str, copy: Copy) -> VisibleObjects:
    return VisibleObjects.of(session.at(copy.time), f"{type_}@{copy.version}")


ROUTES = [
    Route("POST", "/objects/{type}/search", search, inputs.Search),
    Route("POST", "/objects/{type}/aggregate", aggregates, inputs.Aggregation),
    Route("GET", "/objects/{type}/{key}", get_object, inputs.Times),
    Route("GET", "/objects/{type}/{key}/links/{link}", links, inputs.LinkRead),
    Route("GET", "/objects/{type}/{key}/history", history, inputs.PagedRead),
    Route("GET", "/objects/{type}/{key}/trace/{property}", trace, inputs.TraceRead),
    Route("GET", "/changes/{type}", changes, inputs.ChangeRead),
    Route("POST", "/match/{type}", match, inputs.MatchRequest),
]
