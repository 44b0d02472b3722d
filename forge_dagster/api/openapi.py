"""The OpenAPI document. It is made for each request, from what the caller may use of the project as it is then."""

from collections.abc import Mapping
from typing import Any

from forge_dagster.api import inputs, schemas
from forge_dagster.api.call import Call, Json, Route
from forge_dagster.api.decision_routes import IDEMPOTENCY_HEADER
from forge_dagster.api.problems import PROBLEM_TYPE
from forge_dagster.api.query_routes import ARROW_STREAM
from forge_dagster.api.schemas import (
    BOOLEAN,
    INTEGER,
    STRING,
    Schema,
    closed_record,
    described,
    list_of,
    nullable,
    of_input,
    one_of_texts,
    page_of,
    record,
    reference,
)
from forge_dagster.api.surface import (
    ActionSurface,
    LinkSurface,
    LinkVersionSurface,
    QuerySurface,
    Surface,
    VersionSurface,
)
from forge_dagster.ontology.model import PropertyDef
from forge_dagster.ontology.parameters import Parameters
from forge_dagster.services.objects.aggregates import ALL_OBJECTS, ARITHMETIC_FUNCTIONS, METRIC_FUNCTIONS
from forge_dagster.services.objects.filters import COMPARISONS, MAX_VALUES
from forge_dagster.version import __version__

PREFIX = "/api/v1"
_PROBLEMS = {
    "401": "The token is missing, unknown, expired or revoked.",
    "403": "The role may not do this.",
    "404": "There is no such thing.",
    "409": "The decision is refused, and nothing has changed.",
    "413": "The body is too large.",
    "422": "The request is invalid, or asks for too much.",
    "429": "The caller makes too many requests.",
    "503": "The store or the project cannot be read at the moment.",
}


def openapi_document(surface: Surface) -> Json:
    document = _Document()
    for version in surface.versions:
        document.add_schemas(version)
        document.add_object_paths(version, _component(version), f"{version.type}@{version.number}")
        if version.is_default:
            document.add_object_paths(version, version.type, version.type)
            document.schemas[f"{version.type}_Object"] = reference(f"{_component(version)}_Object")
    for action in surface.actions:
        document.add_action(action)
    for query in surface.queries:
        document.add_query(query)
    document.add_decision_paths()
    problem = {PROBLEM_TYPE: {"schema": reference("Problem")}}
    return {
        "openapi": "3.1.0",
        "info": {"title": surface.project, "version": __version__},
        "servers": [{"url": PREFIX}],
        "security": [{"token": []}],
        "paths": document.paths,
        "components": {
            "schemas": document.schemas,
            "responses": {status: {"description": text, "content": problem} for status, text in _PROBLEMS.items()},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _component(version: VersionSurface) -> str:
    return f"{version.type}_v{version.number}"


class _Document:
    """The paths and the schemas, as they grow."""

    def __init__(self) -> None:
        self.paths: dict[str, Json] = {}
        self.schemas: dict[str, Schema] = dict(schemas.COMMON)

    def _get(self, path: str, name: str, summary: str, form: type[inputs.Input], answer: Schema) -> Json:
        operation = self._operation("get", path, name, summary, answer)
        for field, schema in of_input(form)["properties"].items():
            # A query string has no null.
            value = schema["anyOf"][0] if "anyOf" in schema else schema
            parameter = {"name": field, "in": "query", "schema": value}
            operation["parameters"].append(described(parameter, schema.get("description")))
        return operation

    def _post(self, path: str, name: str, summary: str, body: Schema, answer: Schema) -> Json:
        operation = self._operation("post", path, name, summary, answer)
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": body}}}
        return operation

    def _operation(self, method: str, path: str, name: str, summary: str, answer: Schema) -> Json:
        variables = [part[1:-1] for part in path.split("/") if part.startswith("{")]
        success = {"description": "The answer.", "content": {"application/json": {"schema": answer}}}
        statuses = [status for status in _PROBLEMS if method == "post" or status not in ("409", "413")]
        operation: Json = {
            "operationId": name,
            "summary": summary,
            "parameters": [
                {"name": each, "in": "path", "required": True, "schema": STRING | {"minLength": 1}}
                for each in variables
            ],
            "responses": {"200": success} | {each: {"$ref": f"#/components/responses/{each}"} for each in statuses},
        }
        self.paths.setdefault(path, {})[method] = operation
        return operation

    # Objects

    def add_schemas(self, version: VersionSurface) -> None:
        name = _component(version)
        values = _values(version.properties, version.descriptions)
        # With select, any property may be missing.
        self.schemas[name] = described(record(values, ()), version.description)
        key = STRING if version.has_keys else {"type": "null"}
        self.schemas[f"{name}_Object"] = record({"key": key, "properties": reference(name)})
        where = reference(f"{name}_Where")
        combinations = {"and": list_of(where), "or": list_of(where), "not": where}
        conditions = {prop.name: _condition(prop) for prop in version.properties}
        self.schemas[f"{name}_Where"] = closed_record(combinations | conditions)

    def add_object_paths(self, version: VersionSurface, label: str, segment: str) -> None:
        """Add the operations on one version. `segment` names it in paths, and `label` in the operations' ids."""
        name, base = _component(version), f"/objects/{segment}"
        item, where = reference(f"{name}_Object"), reference(f"{name}_Where")
        names = [prop.name for prop in version.properties]
        comparable = [prop for prop in version.properties if not prop.property_type.is_wkb]
        single_valued = [prop for prop in comparable if not prop.many]
        sortable = [prop.name for prop in single_valued]

        order_by = list_of(one_of_texts([*sortable, *(f"-{each}" for each in sortable)]))
        search = of_input(inputs.Search, where=where, order_by=order_by, select=list_of(one_of_texts(names)))
        self._post(f"{base}/search", f"search_{label}", f"Find {segment} objects", search, page_of(item))
        groups, metrics = list_of(one_of_texts([prop.name for prop in comparable])), _metrics(single_valued)
        aggregation = of_input(inputs.Aggregation, where=where, group_by=groups, metrics=metrics)
        rows = page_of({"type": "object", "additionalProperties": True})
        self._post(f"{base}/aggregate", f"aggregate_{label}", f"Count and sum up {segment}", aggregation, rows)
        if version.has_keys:
            self._add_key_paths(version, label, segment)
        if version.can_match:
            stored = closed_record(_values([prop for prop in version.properties if not prop.derived]))
            body = of_input(inputs.MatchRequest, properties=stored)
            answer = record({"items": list_of(reference("Match"))})
            self._post(f"/match/{segment}", f"match_{label}", f"Find the likeliest {segment} objects", body, answer)

    def _add_key_paths(self, version: VersionSurface, label: str, segment: str) -> None:
        name, one = _component(version), f"/objects/{segment}/{{key}}"
        self._get(one, f"get_{label}", f"Read one {segment}", inputs.Times, reference(f"{name}_Object"))
        statements = page_of(reference("Statement"))
        self._get(f"{one}/history", f"history_{label}", "List what was stated about it", inputs.PagedRead, statements)
        summary = "Tell where a value comes from"
        trace = self._get(f"{one}/trace/{{property}}", f"trace_{label}", summary, inputs.TraceRead, reference("Trace"))
        trace["parameters"][1]["schema"] = one_of_texts([prop.name for prop in version.properties])
        for link in version.links:
            summary = link.description or f"List its {link.other_type} objects"
            path, operation = f"{one}/links/{link.name}", f"links_{label}_{link.name}"
            newest = link.versions[-1] if link.versions else None
            self._get(path, operation, summary, inputs.LinkRead, _linked_page(link, newest))
            for each in link.versions:
                page = _linked_page(link, each)
                self._get(f"{path}@{each.number}", f"{operation}_v{each.number}", summary, inputs.LinkRead, page)

        change = {
            "key": STRING,
            "change": one_of_texts(["added", "changed", "removed", "merged"]),
            "properties": reference(name),
            "into": described(STRING, "The object that a merged one is now a part of."),
        }
        feed = {
            "items": list_of(record(change, ["key", "change"])),
            "cursor": described(STRING, "Send it as since to get the changes that follow."),
            "has_more": described(BOOLEAN, "Whether more changes are waiting already."),
        }
        self._get(f"/changes/{segment}", f"changes_{label}", f"Follow {segment}", inputs.ChangeRead, record(feed))

    # Actions and queries

    def add_action(self, surface: ActionSurface) -> None:
        action, name = surface.action, surface.action.spec.action
        one_key: Schema = {"type": ["string", "integer"]}
        key = {"anyOf": [STRING, list_of(one_key)]} if action.spec.link else one_key
        body = of_input(inputs.ActionRequest, key=key, parameters=_arguments(action.parameters))
        body["required"] = ["key"] * action.needs_key + ["parameters"] * bool(action.parameters.required)
        answer = {
            "decision": described(nullable(INTEGER), "The id to undo it by. It is null after a dry run."),
            **dict.fromkeys(("action", "type", "key"), STRING),
            "effect": one_of_texts([action.effect or "edits"]),
            "set": record(_values(surface.sets), ()),
            "notification": described(nullable(STRING), "Pending if a webhook is called, or skipped on a branch."),
        }
        summary = action.spec.description or f"Run {name}"
        operation = self._post(f"/actions/{name}", f"run_{name}", summary, body, record(answer))
        header = {"name": IDEMPOTENCY_HEADER, "in": "header", "schema": STRING}
        operation["parameters"].append(described(header, "A request that repeats it acts only once."))

    def add_query(self, surface: QuerySurface) -> None:
        spec, parameters = surface.query.spec, surface.query.parameters
        body = of_input(inputs.QueryRun, parameters=_arguments(parameters))
        body["required"] = ["parameters"] * bool(parameters.required)
        answer = record({"items": list_of(schemas.row_of(surface.columns or {}) | {"additionalProperties": True})})
        summary = spec.description or f"Run {spec.query}"
        operation = self._post(f"/queries/{spec.query}", f"query_{spec.query}", summary, body, answer)
        operation["responses"]["200"]["content"][ARROW_STREAM] = {}

    def add_decision_paths(self) -> None:
        decided = reference("Decided")
        reviews, conflicts, decisions = (page_of(reference(name)) for name in ("Review", "Conflict", "Decision"))
        self._get("/reviews", "list_reviews", "List the pairs that wait for a person", inputs.ReviewRead, reviews)
        self._post("/reviews", "decide_review", "Confirm or reject a pair", of_input(inputs.PairDecision), decided)
        self._get("/conflicts", "list_conflicts", "List the open conflicts", inputs.QueueRead, conflicts)
        choice = of_input(inputs.ConflictDecision)
        self._post("/conflicts/{id}", "resolve_conflict", "Choose a candidate", choice, decided)
        self._get("/decisions", "list_decisions", "List the decisions, the newest first", inputs.QueueRead, decisions)
        undo = self._post(
            "/decisions/{id}/undo", "undo_decision", "Undo a decision", of_input(inputs.Reasoned), decided
        )
        undo["parameters"][0]["schema"] = INTEGER | {"minimum": 1}


def _linked_page(link: LinkSurface, version: LinkVersionSurface | None) -> Schema:
    own = _values(version.properties, version.descriptions) if version else {}
    return page_of({"allOf": [reference(f"{link.other_type}_Object"), record({"link": record(own)})]})


def _values(properties: list[PropertyDef], descriptions: Mapping[str, str] | None = None) -> dict[str, Schema]:
    texts = descriptions or {}
    return {
        prop.name: described(nullable(schemas.of_property(prop)), texts.get(prop.name), schemas.about_property(prop))
        for prop in properties
    }


def _condition(prop: PropertyDef) -> Schema:
    operands: dict[str, Any] = {"is_null": BOOLEAN}
    if not prop.property_type.is_wkb:
        value = schemas.of_property(prop.element)
        operands |= dict.fromkeys(COMPARISONS, value)
        operands |= {"in": list_of(value) | {"maxItems": MAX_VALUES}, "contains": STRING}
    return closed_record(operands) | {"minProperties": 1}


def _metrics(properties: list[PropertyDef]) -> Schema:
    functions = {}
    for function in METRIC_FUNCTIONS:
        names = [prop.name for prop in properties if prop.is_number or function not in ARITHMETIC_FUNCTIONS]
        if names:
            functions[function] = one_of_texts([*names, ALL_OBJECTS] if function == "count" else names)
    metric = closed_record(functions) | {"minProperties": 1, "maxProperties": 1}
    return {"type": "object", "additionalProperties": metric}


def _arguments(parameters: Parameters) -> Schema:
    fields = {}
    for name, parameter in parameters.items():
        value, spec = schemas.of_property(parameter), parameters.specs[name]
        default = spec.default and f"By default {spec.default}."
        schema = value if spec.required else nullable(value)
        fields[name] = described(schema, spec.description, schemas.about_property(parameter), default)
    return closed_record(fields, parameters.required)


def serve_document(call: Call, _: inputs.Input) -> Json:
    with call.open() as session:
        return openapi_document(Surface.of(session))


ROUTES = [Route("GET", "/openapi.json", serve_document, inputs.Input)]
