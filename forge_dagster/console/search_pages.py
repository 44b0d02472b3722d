"""The pages that list and search objects, and the lookups of values and labels that other pages share."""

from collections.abc import Sequence
from typing import NamedTuple

from starlette.exceptions import HTTPException

from forge_dagster.console.context import PAGE_SIZE, RequestContext, Row
from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.core.table_names import Namespace
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.pipeline.masking import MASK
from forge_dagster.services.session import Session
from forge_dagster.services.show import as_text_columns

_MAX_LISTED_COLUMNS = 7
_MAX_SEARCH_WORDS = 20
_RESULTS_PER_TYPE = 10
#: Besides its key, an object is shown with the first of these properties that has a value.
_LABEL_PROPERTIES = ("name", "title", "label")


def search(context: RequestContext) -> Row:
    """The first objects of each type that match the words in `q`."""
    if not context.params.get("q", "").strip():
        return {"found": []}
    results = [_find_objects(context, model, _RESULTS_PER_TYPE) for model in context.types]
    return {"found": [result for result in results if result["paged"].total]}


def objects(context: RequestContext) -> Row:
    """The objects of one type, filtered by the words in `q`."""
    model = published_model(context.session, context.require("type"))
    return {"found": _find_objects(context, model, PAGE_SIZE), "step": context.compiled.steps.get(model.table)}


def published_model(session: Session, name: str) -> TypeModel:
    """Return the object type that an address names."""
    published = session.tables.published.get(Namespace.OBJECTS.table(name))
    if published is None:
        raise HTTPException(404, f'There is no object type "{name}". It may not have been built yet.')
    return published.model


class _VisibleObjects(NamedTuple):
    """A type's masked rows, with the properties of the version that the visitor reads."""

    sql: str
    properties: Sequence[PropertyDef]
    key: PropertyDef


def _visible_objects(context: RequestContext, model: TypeModel) -> _VisibleObjects:
    sql = context.session.table_sql(model.table)
    version = model.versions[context.policy.readable_version(model) - 1]
    return _VisibleObjects(sql, version.slots, version.get_property(version.keys[0]))


def _find_objects(context: RequestContext, model: TypeModel, page_size: int) -> Row:
    """Return a page of the objects in whose values every word occurs. Masked values are NULL, so they never match."""
    rows, properties, key = _visible_objects(context, model)
    searched = [prop for prop in properties if not prop.property_type.is_wkb]
    listed = [key, *(prop for prop in searched if prop != key)][:_MAX_LISTED_COLUMNS]
    order = ident(key.name)
    if query := context.params.get("q", "").strip():
        text = f"lower(concat_ws(' ', {idents(prop.name for prop in searched)}))"
        words = query.split()[:_MAX_SEARCH_WORDS]
        has_all_words = " AND ".join(f"contains({text}, lower({literal(word)}))" for word in words)
        matches = f"SELECT {idents(prop.name for prop in listed)} FROM ({rows}) WHERE {has_all_words}"
        rows = f"FROM {context.engine.materialize(matches)}"
        # The object with exactly this key comes first.
        order = f"{ident(key.name)}::TEXT <> {literal(query)}, {order}"
    return {
        "model": model,
        "properties": listed,
        "paged": context.paged(rows, order, ", ".join(as_text_columns(listed)), page_size),
        "masked": context.policy.mask_of(model.table).properties,
    }


def current_values(context: RequestContext, model: TypeModel, keys: Sequence[str | None]) -> dict[str, Row]:
    """Return the values that some objects have now, as text and by key."""
    rows, properties, key = _visible_objects(context, model)
    typed_keys = ", ".join(f"TRY_CAST({literal(text)} AS {key.type})" for text in keys if text is not None)
    if not typed_keys:
        return {}
    columns = ", ".join(as_text_columns(properties))
    found = context.rows(f"SELECT {columns} FROM ({rows}) WHERE {ident(key.name)} IN ({typed_keys})")
    return {row[key.name]: row for row in found}


def label_of(values: Row) -> str | None:
    """Return the name to show for an object with these values, if it has one that is not masked."""
    return next((values[name] for name in _LABEL_PROPERTIES if values.get(name) not in (None, MASK)), None)


def labels_of(context: RequestContext, wanted: Sequence[tuple[str, str | None]]) -> dict[tuple[str, str], str | None]:
    """Return the labels of some objects, each given as its type and key."""
    labels = {}
    for model in context.types:
        keys = [key for type_, key in wanted if type_ == model.name]
        if keys and any(name in model.columns for name in _LABEL_PROPERTIES):
            for key, values in current_values(context, model, keys).items():
                labels[model.name, key] = label_of(values)
    return labels
